"""Each method, as a search serves it, against its reference implementation."""

import functools

import numpy as np
import pytest

import reference
from nearkin import Gallery, Rerank
from nearkin.evaluation.ranking import Ranker
from reference import assert_ranking, get_hit_rows

SIZE = 200
VECTORS, QUERIES = np.split(reference.make_clustered_vectors(SIZE + 6)[0], [SIZE])
STEPS = {"similarity": "cosine", "feedback": 2, "guard": 0.16, "keep_nearest": True}
every_metric = pytest.mark.parametrize("name", reference.METRICS)


def make_paper_settings(k1, k2):
    return {"k1": k1, "k2": k2, "lambda": 0.3}


@functools.cache
def build_gallery(name, k1=10, k2=3):
    return Gallery.build(VECTORS, metric=name, rerank=make_paper_settings(k1, k2)), reference.Metric(
        name, VECTORS
    )


def encode_reference(gallery, metric, k1=10, k2=3, smooth=0, cameras=None):
    return reference.GalleryEncoding(
        metric, gallery.get_snapshot().neighbourhoods.scale_rows, k1, k2, smooth, cameras
    )


@every_metric
@pytest.mark.parametrize(("k1", "k2"), [(20, 6), (7, 1), (5, 5), (1, 1), (40, 4)])
def test_gallery(name, k1, k2):
    gallery, metric = build_gallery(name, k1, k2)
    oracle = encode_reference(gallery, metric, k1, k2)
    for lambda_ in (0, 0.3, 1):
        for row, query in enumerate(QUERIES):
            by_vector, by_id = (
                oracle.rerank_vector(metric.prepare_query(query), lambda_),
                oracle.rerank_item(row, lambda_),
            )
            for k in (5, SIZE):
                options = {"k": k, "rerank": {"lambda": lambda_}}
                assert_ranking(gallery.search(query, **options), by_vector, k=k)
                assert_ranking(gallery.search(id=str(row), **options), by_id, row, k)


@every_metric
@pytest.mark.parametrize("feedback", [1, 4])
def test_feedback(name, feedback):
    gallery, metric = build_gallery(name)
    oracle, options = encode_reference(gallery, metric), {"k": 50, "rerank": {"feedback": feedback}}
    for row, query in enumerate(QUERIES):
        expected = oracle.rerank_vector(metric.prepare_query(query), 0.3, feedback=feedback)
        assert np.abs(expected - oracle.rerank_vector(metric.prepare_query(query), 0.3)).max() > 0.01
        assert_ranking(gallery.search(query, **options), expected, k=50)
        assert_ranking(
            gallery.search(id=str(row), **options), oracle.rerank_item(row, 0.3, feedback=feedback), row, 50
        )


@every_metric
def test_the_default_steps(name):
    gallery, metric = Gallery.build(VECTORS, metric=name, k1=10, k2=3), reference.Metric(name, VECTORS)
    oracle = encode_reference(gallery, metric)
    for row, query in enumerate(QUERIES):
        assert_ranking(
            gallery.search(query, k=50),
            oracle.rerank_vector(metric.prepare_query(query), 0.3, **STEPS),
            k=50,
            atol=1e-4,
        )
        assert_ranking(
            gallery.search(id=str(row), k=50), oracle.rerank_item(row, 0.3, **STEPS), row, 50, 1e-4
        )
        hits = gallery.search(query, k=50, rerank=make_paper_settings(10, 3))
        assert_ranking(hits, oracle.rerank_vector(metric.prepare_query(query), 0.3), k=50)


@every_metric
@pytest.mark.parametrize(("k1", "k2"), [(20, 6), (5, 3)])
def test_cameras(name, k1, k2):
    cameras = [row % 4 or None for row in range(SIZE)]
    metadata, metric = [{"camera": camera} for camera in cameras], reference.Metric(name, VECTORS)
    gallery = Gallery.build(
        VECTORS, metric=name, metadata=metadata, k1=k1, k2=k2, rerank={"cameras": True, **STEPS}
    )
    oracle, oracle_without_cameras = (
        encode_reference(gallery, metric, k1, k2, cameras=cameras),
        encode_reference(gallery, metric, k1, k2),
    )
    for row, query in enumerate(QUERIES):
        vector = metric.prepare_query(query)
        for camera_name, camera in ((None, None), (2, 2), ("2", 2), ("a new one", 9)):
            expected = oracle.rerank_vector(vector, 0.3, camera, **STEPS)
            assert_ranking(gallery.search(query, k=50, camera=camera_name), expected, k=50, atol=1e-4)
        assert_ranking(
            gallery.search(id=str(row), k=50), oracle.rerank_item(row, 0.3, **STEPS), row, 50, 1e-4
        )
        hits = gallery.search(query, k=50, camera=2, rerank={"cameras": False})
        assert_ranking(hits, oracle_without_cameras.rerank_vector(vector, 0.3, **STEPS), k=50, atol=1e-4)
        assert_ranking(
            gallery.search(query, k=50, rerank=make_paper_settings(k1, k2)),
            oracle_without_cameras.rerank_vector(vector, 0.3),
            k=50,
        )


@every_metric
def test_guard(name):
    gallery, metric = build_gallery(name)
    oracle, options, changed = encode_reference(gallery, metric), {"k": 50, "rerank": {"guard": 0.05}}, 0
    for row, query in enumerate(QUERIES):
        vector = metric.prepare_query(query)
        for arguments, excluded_row, final, distances in (
            (
                {"vector": query},
                None,
                functools.partial(oracle.rerank_vector, vector),
                metric.compute_distances(vector),
            ),
            (
                {"id": str(row)},
                row,
                functools.partial(oracle.rerank_item, row),
                oracle.encoded.distances[row],
            ),
        ):
            jaccard = oracle.apply_guard(final(0), distances, 0.05, excluded_row)
            changed += (jaccard < final(0) - 0.01).any()
            assert_ranking(
                gallery.search(**arguments, **options), 0.7 * jaccard + 0.3 * final(1), excluded_row, 50, 1e-4
            )
    assert changed


@every_metric
@pytest.mark.parametrize("size", [4, 50])
def test_pool_and_what_lies_beyond_it(name, size):
    gallery, metric = build_gallery(name)
    rerank = Rerank("pool", k1=9, k2=4, lambda_=0.2, pool=size)
    for row, query in enumerate(QUERIES):
        expected = reference.rerank_pool(metric, metric.prepare_query(query), 9, 4, 0.2, size)
        assert_ranking(gallery.search(query, k=80, rerank=rerank), expected, k=80)
        expected = reference.rerank_pool(metric, metric.vectors[row], 9, 4, 0.2, size, row)
        assert_ranking(gallery.search(id=str(row), k=80, rerank=rerank), expected, row, 80)


@every_metric
@pytest.mark.parametrize("by_row", [False, True])
def test_joint(name, by_row):
    gallery, metric = build_gallery(name)
    if by_row:
        encoded = reference.SetEncoding(metric.compute_pairwise_distances(metric.vectors), 12, 4)
        queries, expected_distances = (
            np.arange(6),
            [encoded.compute_member_distances(row, 0.3) for row in range(6)],
        )
    else:
        queries, expected_distances = (
            QUERIES,
            reference.rerank_joint(metric, [*map(metric.prepare_query, QUERIES)], 12, 4, 0.3),
        )
    ranker = Ranker(gallery.get_snapshot(), queries, [Rerank("joint", k1=12, k2=4, lambda_=0.3)])
    for i, final in enumerate(expected_distances):
        targets = np.delete(np.arange(SIZE), [i] * by_row)
        ranks = ranker.compute_ranks(i, i + 1, [0, len(targets)], targets)[0]
        assert sorted(ranks) == list(range(len(targets)))
        np.testing.assert_allclose(final[targets], np.sort(final[targets])[ranks], atol=1e-5)


@every_metric
def test_alpha_qe(name):
    gallery, metric = build_gallery(name)
    oracle, settings = encode_reference(gallery, metric), {"neighbours": 5, "alpha": 2}
    for query in QUERIES:
        expanded = reference.expand_alpha_qe(metric, metric.prepare_query(query), 5, 2)
        for rerank, expected in [
            (Rerank("alpha_qe", **settings), metric.compute_distances(expanded)),
            (Rerank("gallery", expand="alpha_qe", **settings), oracle.rerank_vector(expanded, 0.3)),
            (
                Rerank("pool", expand="alpha_qe", **settings),
                reference.rerank_pool(metric, expanded, 10, 3, 0.3, 100),
            ),
        ]:
            hits = gallery.search(query, k=30, rerank=rerank)
            assert_ranking(hits, expected, k=30)
            originals = [hit.original_distance for hit in hits]
            np.testing.assert_allclose(
                originals, metric.compute_original_distances(query)[get_hit_rows(hits)], atol=1e-4
            )


@every_metric
def test_superglobal(name):
    gallery, metric = build_gallery(name)
    oracle = encode_reference(gallery, metric)
    for query in QUERIES:
        rows, distances, expanded = reference.rerank_superglobal(
            metric, metric.prepare_query(query), 40, 9, 0.15
        )
        expected = distances.max() + metric.compute_distances(metric.prepare_query(query))
        expected[rows] = distances
        assert_ranking(gallery.search(query, k=60, rerank=Rerank("superglobal", pool=40)), expected, k=60)
        expanded_hits = gallery.search(query, k=60, rerank=Rerank("gallery", expand="superglobal", pool=40))
        assert_ranking(expanded_hits, oracle.rerank_vector(expanded, 0.3), k=60)


@every_metric
def test_smoothing(name, tmp_path):
    gallery, metric = (
        Gallery.build(VECTORS, tmp_path, metric=name, rerank=make_paper_settings(10, 3)),
        reference.Metric(name, VECTORS),
    )
    gallery.set_defaults({"smooth": 3}, "a test")
    oracle = encode_reference(gallery, metric, smooth=3)
    for row, query in enumerate(QUERIES):
        assert_ranking(
            gallery.search(query, k=50), oracle.rerank_vector(metric.prepare_query(query), 0.3), k=50
        )
        assert_ranking(gallery.search(id=str(row), k=50), oracle.rerank_item(row, 0.3), row, 50)


@every_metric
@pytest.mark.parametrize("length", [1e-6, 1, 1e6])
@pytest.mark.parametrize("sign", [1, -1])
def test_lambda_one_is_the_plain_order(name, length, sign):
    """The items have no negative number, so every dot product has the sign of `sign`."""
    vectors, query = np.abs(VECTORS), np.abs(QUERIES[0]) * np.float32(sign * length)
    gallery = Gallery.build(vectors, metric=name, k1=10)
    plain = gallery.search(query, k=SIZE, rerank="none")
    assert_ranking(plain, reference.Metric(name, vectors).compute_original_distances(query))
    if name == "ip":
        assert get_hit_rows(plain) == reference.argsort_stable(-(vectors.astype(float) @ query)).tolist()
    for method in ("gallery", "pool"):
        hits = gallery.search(query, k=SIZE, rerank={"method": method, "lambda": 1})
        assert get_hit_rows(hits) == get_hit_rows(plain)
        assert [hit.original_rank for hit in hits] == list(range(1, SIZE + 1))


@pytest.mark.parametrize("two_clusters", [False, True])
def test_l2_far_from_the_origin(two_clusters):
    vectors, queries = VECTORS + 5000, QUERIES + 5000
    if two_clusters:
        vectors[::2] -= 10_000
    gallery, metric = (
        Gallery.build(vectors, metric="l2", rerank=make_paper_settings(10, 3)),
        reference.Metric("l2", vectors),
    )
    oracle = encode_reference(gallery, metric)
    for query, hits in zip(queries, gallery.search_batch(queries, k=20), strict=True):
        assert_ranking(hits, oracle.rerank_vector(query, 0.3), k=20)
        assert_ranking(
            gallery.search(query, rerank={"method": "pool", "pool": 60}),
            reference.rerank_pool(metric, query, 10, 3, 0.3, 60),
            k=10,
        )


@every_metric
@pytest.mark.parametrize("size", [1, 2, 5])
def test_tiny_galleries(name, size):
    gallery, metric = (
        Gallery.build(VECTORS[:size], metric=name, rerank=make_paper_settings(20, 6)),
        reference.Metric(name, VECTORS[:size]),
    )
    oracle, query = encode_reference(gallery, metric, 20, 6), metric.prepare_query(QUERIES[0])
    assert_ranking(gallery.search(QUERIES[0]), oracle.rerank_vector(query, 0.3))
    assert_ranking(gallery.search(id="0"), oracle.rerank_item(0, 0.3), 0)
    assert_ranking(
        gallery.search(QUERIES[0], rerank="pool"), reference.rerank_pool(metric, query, 20, 6, 0.3, 100)
    )


@pytest.mark.parametrize("name", ["l2", "ip"])
def test_heavy_duplicates(name):
    """Small whole numbers make every product exact, so the reference meets the same ties."""
    vectors = np.round(4 * VECTORS[:6])[np.random.default_rng(0).integers(6, size=SIZE)]
    gallery, metric = (
        Gallery.build(vectors, metric=name, rerank=make_paper_settings(10, 3)),
        reference.Metric(name, vectors),
    )
    oracle = encode_reference(gallery, metric)
    for row in (0, 1, 150):
        assert_ranking(gallery.search(id=str(row), k=SIZE), oracle.rerank_item(row, 0.3), row)
        assert_ranking(gallery.search(vectors[row], k=SIZE), oracle.rerank_vector(metric.vectors[row], 0.3))
