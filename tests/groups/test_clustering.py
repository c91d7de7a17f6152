import itertools

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import DBSCAN

import reference as twins
from groups.synthetic_identities import as_sets, load_market, make_blobs, make_metadata, make_partition
from nearkin import Gallery
from nearkin.errors import InputError
from nearkin.groups import context_rows
from nearkin.groups.clustering.agreement import score_clusters


@pytest.mark.parametrize(
    "sizes",
    [[1], [1] * 12, [5] * 3, [12] * 2, [2] * 100, [4] * 60, [30] * 10, [100] * 3, [600] * 3, [1] * 300],
    ids=lambda sizes: f"{len(sizes)}x{sizes[0]}",
)
def test_groups_of_any_size_need_no_setting(sizes):
    vectors, groups = make_blobs(sizes, 64)
    assert as_sets(Gallery.build(vectors).cluster()) == make_partition(groups)


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
@pytest.mark.parametrize("sizes", [[1, 2, 3, 8, 20, 40] * 5, [1] * 400 + [3] * 15], ids=["mixed", "singles"])
def test_groups_of_uneven_sizes(metric, sizes):
    vectors, groups = make_blobs(sizes, 128)
    result = Gallery.build(1000 * vectors, metric=metric).cluster()
    assert as_sets(result) == make_partition(groups)
    assert [len(ids) for ids in result] == sorted(sizes, reverse=True)
    assert result.scores is None


def test_exact_copies_neither_split_nor_hide_their_groups():
    vectors, groups = make_blobs([6] * 40, 64)
    rows = np.concatenate([np.arange(240), np.arange(240), np.zeros(700, int)])
    assert as_sets(Gallery.build(vectors[rows]).cluster()) == make_partition(groups[rows])
    assert len(Gallery.build(np.ones((50, 3))).cluster()) == 1


def test_the_resolution_makes_clusters_finer():
    gallery = Gallery.build(make_blobs([10] * 60, 16, noise=0.8)[0])
    counts = [len(gallery.cluster(resolution=resolution)) for resolution in (0.01, 0.5, 1, 2, 100)]
    assert counts == sorted(set(counts))


def test_scores_are_those_of_their_definitions():
    vectors, groups = make_blobs([6] * 30, 16, noise=0.7)
    metadata = [{"label": "none" if row % 2 else "some"} for row in range(180)]
    for row in range(20, 180):
        metadata[row]["identity"] = int(groups[row])
    gallery = Gallery.build(vectors, metadata=metadata)
    assert gallery.cluster().scores is None
    result = gallery.cluster(by="identity")
    cluster_numbers = {int(id): number for number, ids in enumerate(result) for id in ids}
    rows = range(20, 180)
    same_cluster = np.array([[cluster_numbers[a] == cluster_numbers[b] for b in rows] for a in rows])
    same_label = groups[20:, None] == groups[20:]
    both = same_cluster & same_label
    pairs = [(both.sum() - 160) / (side.sum() - 160) for side in (same_cluster, same_label)]
    bcubed = [np.mean(both.sum(axis=1) / side.sum(axis=1)) for side in (same_cluster, same_label)]
    scores = result.scores
    assert (scores.by, scores.labelled, scores.labels) == ("identity", 160, 30)
    for score, (precision, recall) in ((scores.pairwise, pairs), (scores.bcubed, bcubed)):
        assert 0.2 < score.f < 0.95
        assert (score.precision, score.recall) == pytest.approx((precision, recall))
        assert score.f == pytest.approx(2 / (1 / precision + 1 / recall))
    assert gallery.cluster(by="label").scores.labels == 2


@pytest.mark.parametrize("kept", [0.5, 0.995])
def test_writes_and_filters_give_what_a_new_build_gives(tmp_path, kept):
    vectors = make_blobs([8] * 100, noise=0.9)[0]
    ids, shown = [f"n{row}" for row in range(800)], np.random.default_rng(0).random(800) < kept
    metadata = [{"shown": flag} for flag in shown.tolist()]
    Gallery.build(vectors[:760], tmp_path / "live", ids=ids[:760], metadata=metadata[:760])
    live = Gallery.open(tmp_path / "live", auto_compact=False)
    live.put([*ids[760:], "gone"], vectors[[*range(760, 800), 5]], [*metadata[760:], {"shown": True}])
    live.put(ids[:1], vectors[:1], metadata[:1])
    live.delete("gone")
    fresh = Gallery.build(vectors[shown], ids=list(itertools.compress(ids, shown)))
    unfiltered = Gallery.build(vectors, ids=ids).cluster()
    assert live.cluster().clusters == unfiltered.clusters
    shown_ids = set(itertools.compress(ids, shown))
    expected_sets = {cluster & shown_ids for cluster in as_sets(unfiltered)} - {frozenset()}
    assert as_sets(live.cluster(filter={"shown": True})) == expected_sets
    actual, expected_result = live.jaccard(k1=10, filter={"shown": True}), fresh.jaccard(k1=10)
    np.testing.assert_allclose(actual.toarray(), expected_result.toarray(), atol=1e-5)


def test_no_items(tmp_path):
    empty = Gallery.create(tmp_path / "empty", 4)
    assert (empty.cluster().clusters, empty.duplicates().clusters, empty.jaccard().shape) == ([], [], (0, 0))
    some = Gallery.build(np.eye(3), metadata=make_metadata([1, 2, 3]))
    assert some.cluster(filter={"identity": 9}).clusters == []
    assert some.jaccard(filter={"identity": 1}).shape == (1, 1)


@pytest.mark.parametrize(("metric", "k1", "k2"), [("cosine", 20, 6), ("l2", 5, 1), ("ip", 40, 6)])
def test_jaccard_is_the_papers(metric, k1, k2):
    vectors = twins.make_clustered_vectors(64)[0]
    distances = twins.Metric(metric, vectors)
    encoded = twins.SetEncoding(distances.compute_pairwise_distances(distances.vectors), k1, k2)
    expected = np.array([encoded.compute_member_distances(row, 0) for row in range(64)])
    matrix = Gallery.build(vectors, metric=metric).jaccard(k1=k1, k2=k2).tocoo()
    dense = np.ones((64, 64))
    dense[matrix.row, matrix.col] = matrix.data
    np.testing.assert_allclose(dense, expected, atol=1e-5)
    assert matrix.nnz == np.count_nonzero(expected < 1)


@pytest.mark.filterwarnings("error")
def test_dbscan_takes_the_matrix():
    vectors, groups = make_blobs([8] * 30)
    gallery = Gallery.build(vectors)
    whole, cut = gallery.jaccard(), gallery.jaccard(max_distance=0.5)
    assert cut.nnz == np.count_nonzero(whole.data <= 0.5) < whole.nnz
    for matrix in (whole, cut):
        assert make_partition(DBSCAN(eps=0.5, metric="precomputed").fit_predict(matrix)) == make_partition(
            groups
        )


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("cluster", {"resolution": 0}),
        ("cluster", {"by": "colour"}),
        ("cluster", {"seed_by": "colour"}),
        ("cluster", {"must_link_by": "colour"}),
        ("duplicates", {"max_distance": float("nan")}),
        ("jaccard", {"k1": 0}),
        ("jaccard", {"k2": 9, "k1": 4}),
    ],
)
def test_bad_options(job, options):
    with pytest.raises(InputError, match="colour|" + next(iter(options))):
        getattr(Gallery.build(np.eye(3)), job)(**options)


def test_market(data):
    vectors, people = load_market(data, "gallery")
    four = np.loadtxt(data / "market1501/rows_4_per_identity.txt", int)
    for rows, minimum in ((np.flatnonzero(people > 0), 0.896), (four, 0.875)):
        gallery = Gallery.build(vectors[rows], metadata=make_metadata(people[rows]), index="Flat")
        assert gallery.cluster().scores.bcubed.f >= minimum


def test_market_with_one_image_of_each_person_stays_single(data):
    vectors, people = load_market(data, "gallery")
    rows = np.unique(people, return_index=True)[1][2:]
    assert Gallery.build(vectors[rows], metadata=make_metadata(people[rows])).cluster().scores.bcubed.f > 0.96


def test_market_with_skewed_sizes_beats_average_linkage_in_hindsight(data):
    vectors, people = load_market(data, "gallery")
    random, counts = np.random.default_rng(11), np.bincount(people[people > 0])
    by_size = np.argsort(-counts, kind="stable")[:500]
    sizes = np.maximum(200 // np.arange(1, 501), 1)
    rows = np.concatenate(
        [
            random.permutation(np.flatnonzero(people == one))[:size]
            for one, size in zip(by_size, sizes, strict=True)
        ]
    )
    tree = linkage(vectors[rows].astype(float), "average", "cosine")
    cuts = (fcluster(tree, threshold, "distance") for threshold in np.arange(0.2, 0.45, 0.01))
    best = max(score_clusters(cut, people[rows], "person").bcubed.f for cut in cuts)
    assert (
        Gallery.build(vectors[rows], metadata=make_metadata(people[rows])).cluster().scores.bcubed.f >= best
    )


@pytest.mark.parametrize(("dimension", "noise"), [(96, 0.5), (256, 0.75)])
def test_pairs_survive_among_groups_of_hundreds(dimension, noise):
    vectors, labels = make_blobs([400, 150, 60, *[12] * 5, *[3] * 20, *[2] * 25, *[1] * 80], dimension, noise)
    assert as_sets(Gallery.build(vectors).cluster()) == make_partition(labels)


@pytest.mark.parametrize("context_size", [32_768, 512])
def test_a_filter_keeps_one_identity_whole(monkeypatch, context_size):
    monkeypatch.setattr(context_rows, "_CONTEXT_SIZE", context_size)
    vectors, labels = make_blobs([15] * 60, 64, 0.5)
    gallery = Gallery.build(vectors, metadata=make_metadata(labels))
    for selected in ([7], [7, 8]):
        expected = {ids for ids in make_partition(labels) if labels[int(min(ids))] in selected}
        assert as_sets(gallery.cluster(filter={"identity": {"in": selected}})) == expected


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
def test_must_link_groups_recover_identities_that_single_frames_do_not(metric):
    tracklet_vectors, labels = make_blobs([3] * 40, 64, 0.3)
    tracklets = np.random.default_rng(0).permutation(np.repeat(np.arange(120), 12))
    frames = tracklet_vectors[tracklets] + 1.8 * np.random.default_rng(1).normal(size=(len(tracklets), 64))
    gallery = Gallery.build(frames, metadata=make_metadata(tracklets, "tracklet"), metric=metric)
    expected = make_partition(labels[tracklets])
    assert as_sets(gallery.cluster()) != expected
    assert as_sets(gallery.cluster(must_link_by="tracklet")) == expected


def test_seeds_stay_together_stay_apart_and_attract_their_neighbours():
    vectors, labels = make_blobs([10] * 30, 64)
    vectors, labels = np.concatenate([vectors, vectors[labels == 2][:1]]), np.append(labels, 2)
    first, second, *_, last = (np.flatnonzero(labels == label) for label in (0, 1, 2))
    names = {first[0]: "joined", second[0]: "joined", last[0]: "one twin", last[-1]: "other twin"}
    metadata = [{"name": names.get(row, "unknown")} for row in range(len(labels))]
    clusters = as_sets(Gallery.build(vectors, metadata=metadata).cluster(seed_by="name"))
    assert frozenset(map(str, [*first, *second])) in clusters
    assert not any({str(last[0]), str(last[-1])} <= cluster for cluster in clusters)
    assert len(clusters & make_partition(labels)) == 27


def test_contradicting_constraints_are_rejected():
    metadata = [{"tracklet": 1, "name": "a"}, {"tracklet": 1, "name": "b"}, {}]
    with pytest.raises(InputError, match=r"'0'.*'tracklet'.*'name'"):
        Gallery.build(np.eye(3), metadata=metadata).cluster(must_link_by="tracklet", seed_by="name")
