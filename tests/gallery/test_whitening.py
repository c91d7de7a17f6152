"""Fitting a whitening, and using the gallery afterwards."""

import numpy as np
import pytest
import scipy.linalg

import reference
from nearkin import Gallery
from nearkin.compute.vector_store import VectorStore
from nearkin.errors import InputError, ReadOnlyError
from nearkin.gallery.whitening import TrainingSet, learn_whitening

CLASS_COUNT = 40


def generate_items(items_per_class, seed, dimension=160):
    """Return vectors and labels. Six strong directions, such as pose, are independent of the class."""
    shared = np.random.default_rng(0)
    centroids, pose_axes = shared.normal(size=(CLASS_COUNT, dimension)), shared.normal(size=(6, dimension))
    random, labels = np.random.default_rng(seed), np.arange(CLASS_COUNT * items_per_class) % CLASS_COUNT
    noise = 0.7 * random.normal(size=(len(labels), dimension))
    return (centroids[labels] + random.normal(size=(len(labels), 6)) @ pose_axes + noise).astype("f4"), labels


VECTORS, LABELS = generate_items(6, seed=1)
QUERIES, QUERY_LABELS = generate_items(2, seed=2)


def build_gallery(directory, labels=LABELS, **options):
    metadata = None if labels is None else [{"label": int(label)} for label in labels]
    Gallery.build(VECTORS, directory, metadata=metadata, **options)
    return Gallery.open(directory, auto_compact=False)


def measure_first_hit_rate(gallery):
    first_hits = [hits[0] for hits in gallery.search_batch(QUERIES, k=1)]
    return np.mean([hit.metadata["label"] for hit in first_hits] == QUERY_LABELS)


def test_map_matches_its_formula():
    vectors, labels = generate_items(6, seed=1, dimension=24)
    rows = np.arange(len(vectors), dtype=np.int32)
    whitening = learn_whitening(
        VectorStore.from_array(vectors, "l2"), rows, TrainingSet(rows, labels, "label")
    )

    unit = reference.normalize(vectors.astype(float))
    within = sum(np.cov(unit[labels == label].T) for label in range(CLASS_COUNT))
    regularizer = 0.2 * (0.1 + 24 / (len(unit) - CLASS_COUNT)) * np.eye(24)
    centred = unit - unit.mean(axis=0)
    whitened = centred @ scipy.linalg.inv(scipy.linalg.sqrtm(within * 24 / within.trace() + regularizer))
    total = np.cov(whitened.T)
    total = total * 24 / total.trace() + 1e-3 * np.eye(24)
    damping = scipy.linalg.sqrtm(total @ scipy.linalg.inv(total + 0.5 * np.eye(24)))
    expected, actual = reference.normalize(whitened @ damping), whitening.apply(vectors)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-4)
    np.testing.assert_array_equal(whitening.apply(vectors[7:8])[0], actual[7])


@pytest.mark.parametrize("metric", reference.METRICS)
def test_fit_gains_and_users_keep_the_raw_vectors(metric, tmp_path):
    gallery = build_gallery(tmp_path / "gallery", metric=metric)
    other_handle = Gallery.open(gallery.path, auto_compact=False)
    raw_hits, raw_vector = gallery.search(QUERIES[0]), gallery.get("3").vector
    assert measure_first_hit_rate(gallery) < 0.8

    result = gallery.fit_whitening()
    assert (result.applied, result.by) == (True, "label")
    assert result.map_before < 0.7 < 0.95 < result.map_after
    assert (other_handle.info().dimension, other_handle.info().fitted_on) == (160, "the labels in 'label'")
    assert other_handle.get_snapshot().vector_store.dimension == 128

    gallery.put(["new"], QUERIES[:1], [{"label": 0, "added": True}])
    expected_vector = reference.normalize(QUERIES[:1])[0] if metric == "cosine" else QUERIES[0]
    for _ in range(2):
        assert measure_first_hit_rate(other_handle) > 0.95
        assert other_handle.search(QUERIES[0], k=1, rerank="none")[0].id == "new"
        assert other_handle.search(id="0", k=1, filter={"added": True})[0].id == "new"
        assert other_handle.search(vectors=QUERIES[[1, 41]], k=1)[0].metadata == {"label": 1}
        assert other_handle.rerank(["5", "2", "7"], QUERIES[2])[0].id == "2"
        np.testing.assert_allclose(other_handle.get("new").vector, expected_vector, atol=1e-6)
        np.testing.assert_array_equal(other_handle.get("3").vector, raw_vector)
        gallery.compact()
    gallery.export(tmp_path / "items.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "items.npz")["vectors"][3], raw_vector)

    gallery.delete("new")
    assert not gallery.fit_whitening(reset=True).applied
    assert other_handle.info().fitted_on is None
    assert other_handle.search(QUERIES[0]) == raw_hits
    assert not list(gallery.path.glob("*/whitening*")) + list(gallery.path.glob("*/raw_vectors*"))


def test_whitening_survives_backups_shards_and_concurrent_writes(tmp_path):
    gallery = build_gallery(tmp_path / "gallery", index="HNSW8")
    written_ids = []

    def put_once_staged(*_):
        if not written_ids and len(list(gallery.path.glob("data-*"))) == 2:
            written_ids.append("during")
            gallery.put(written_ids, QUERIES[:1], [{"label": 0}])

    assert gallery.fit_whitening(progress=put_once_staged).applied
    assert gallery.search(QUERIES[0], k=1, rerank="none")[0].id == "during"
    gallery.backup(tmp_path / "copy")
    sharded = Gallery.build(gallery, tmp_path / "sharded", shards=2)
    for copy in (Gallery.open(tmp_path / "copy", auto_compact=False), sharded):
        copy.verify()
        assert copy.info().index == "HNSW8"
        assert measure_first_hit_rate(copy) > 0.95
    assert sharded.fit_whitening().applied


def test_fit_is_not_applied_without_a_gain_and_learns_from_new_labels(tmp_path):
    gallery = build_gallery(tmp_path, np.random.default_rng(0).permutation(LABELS))
    version = gallery.info().version
    result = gallery.fit_whitening()
    assert (result.applied, gallery.info().version) == (False, version)
    assert result.map_after < 0.1  # Scoring the fitted items themselves would show a gain.
    assert gallery.fit_whitening(force=True).applied
    gallery.patch([*range(len(LABELS))], [{"label": int(label)} for label in LABELS])
    assert gallery.fit_whitening().applied
    assert measure_first_hit_rate(gallery) > 0.95


def test_clusters_are_used_only_when_forced(tmp_path):
    gallery = build_gallery(tmp_path, labels=None)
    result = gallery.fit_whitening()
    assert (result.applied, result.map_after, gallery.info().fitted_on) == (False, None, None)
    assert gallery.fit_whitening(force=True).applied
    assert gallery.info().fitted_on == "clusters"


def test_invalid_fits_are_rejected(tmp_path):
    gallery = build_gallery(tmp_path / "gallery", np.arange(len(VECTORS)))
    for options, expected_message in [
        ({"by": "lable"}, "did you mean 'label'"),
        ({"by": "label"}, "two items that share one"),
        ({"by": 3}, "by is 3"),
        ({"reset": True, "force": True}, "reset removes"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            gallery.fit_whitening(**options)
    with pytest.raises(InputError, match="0 items"):
        Gallery.create(tmp_path / "empty", 4).fit_whitening(force=True)
    with pytest.raises(ReadOnlyError, match="on the fly"):
        Gallery.build(VECTORS).fit_whitening()


def test_identical_vectors_fit_without_a_gain(tmp_path):
    gallery = Gallery.build(np.ones((6, 3)), tmp_path, metadata=[{"label": row % 2} for row in range(6)])
    assert not gallery.fit_whitening().applied
    assert gallery.fit_whitening(force=True).applied
    assert np.isfinite([hit.distance for hit in gallery.search([1, 2, 3])]).all()


def test_index_and_candidate_vectors_use_the_whitened_space(tmp_path):
    gallery = build_gallery(tmp_path)
    gallery.fit_whitening(force=True)
    ids = [str(row) for row in range(30)]
    expected = gallery.rerank(ids, QUERIES[0], rerank="pool")
    actual = gallery.rerank(ids, QUERIES[0], vectors=VECTORS[:30], rerank="pool")
    assert [hit.id for hit in actual] == [hit.id for hit in expected]
    # 64 divides the 128 whitened dimensions, and not the 160 raw ones.
    assert Gallery.build(gallery, tmp_path, index="PQ64x4np").info().index == "PQ64x4np"
