"""The automatic index against plain NumPy, on the queries and vectors that are hard for it."""

from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import reference
from nearkin import Gallery
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.core import ignore_progress
from nearkin.index import faiss_factory
from nearkin.index.calibration import calibrate
from nearkin.index.hnsw import hnsw_index
from nearkin.index.hnsw.construction import build_hnsw, describe_hnsw
from nearkin.index.hnsw.hnsw_index import HnswIndex
from nearkin.index.hnsw.quantization import compute_coordinates, load_codes, quantize_query
from nearkin.index.knn_graph import build_knn_graph
from nearkin.index.neighbour_index import RowSubset
from nearkin.index.pca import Projection

SIZE = 6000
VECTORS, GROUPS = reference.make_clustered_vectors(SIZE + 300, 32, group_size=20, noise=0.5)
ITEMS, QUERIES = VECTORS[:SIZE], VECTORS[SIZE:]
IMPOSTORS = reference.make_clustered_vectors(300, 32, group_size=1, seed=1, noise=0.5)[0]


@pytest.fixture(autouse=True)
def prefer_traversal(monkeypatch):
    """With so few and short codes, most searches would scan them and leave the graph untested."""
    monkeypatch.setattr(hnsw_index, "_VISIT_OVERHEAD", 150)


def embed_in_subspace(vectors, seed=0):
    """Map 32 dimensions into 150, with a small residual, so that the index chooses a projection."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(150, 32)))[0]
    return vectors @ basis.T + 0.08 * np.random.default_rng(seed).normal(size=(len(vectors), 150)) + 0.1


def build_index(vectors, metric="cosine", use_knn_graph=True):
    """Return a calibrated index, and the recall that it reports."""
    vector_store = VectorStore.from_array(prepare_vectors(vectors, metric), metric)
    knn_table = build_knn_graph(vector_store, 32).table if use_knn_graph else None
    index = HnswIndex(
        vector_store, slice(0, len(vectors)), build_hnsw(vector_store, knn_table, ignore_progress), []
    )

    def search(parameters, queries, k):
        return index.with_trial_parameters(parameters).search(queries, k, exact=parameters is None)

    index.parameters, recall = calibrate([index], search, False, ignore_progress)
    return index, recall


def measure_recall(index, queries, k=10, mask=None):
    """Return the fraction of results that are no farther than the true k-th."""
    vector_store = index.vectors
    queries = prepare_vectors(queries, "cosine" if vector_store.is_normalized else "l2")
    vectors = vector_store.get_vectors(slice(0, vector_store.row_count)).astype(float)
    if vector_store.is_l2:
        distances = cdist(queries, vectors, "sqeuclidean")
    else:
        distances = -queries.astype(float) @ vectors.T
    if mask is not None:
        distances[:, ~mask] = np.inf
    rows = index.search(queries, k, 0, None if mask is None else RowSubset(mask))["row"]
    assert all(len(set(query_rows)) == k and query_rows.min() >= 0 for query_rows in rows)
    thresholds = np.partition(distances, k - 1, axis=1)[:, [k - 1]]
    return (np.take_along_axis(distances, rows, axis=1) <= thresholds + 1e-6 * np.abs(thresholds)).mean()


def make_video_frames(images, frame_count, seed=0):
    frames = reference.normalize(images).repeat(frame_count, axis=0)
    return frames + np.random.default_rng(seed).normal(scale=0.1 / frames.shape[1] ** 0.5, size=frames.shape)


@pytest.fixture(scope="module")
def index():
    return build_index(ITEMS)[0]


@pytest.fixture(scope="module")
def projected_index():
    index = build_index(embed_in_subspace(ITEMS))[0]
    assert describe_hnsw(index.faiss_index) == "PCA64,HNSW16,SQ8"
    return index


@pytest.mark.parametrize("is_projected", [False, True])
@pytest.mark.parametrize(
    ("metric", "use_knn_graph"), [("cosine", True), ("l2", True), ("ip", True), ("l2", False)]
)
def test_known_and_unknown_identities_get_the_reported_recall(metric, use_knn_graph, is_projected):
    transform = embed_in_subspace if is_projected else lambda vectors, seed: vectors
    index, reported_recall = build_index(transform(ITEMS, 0), metric, use_knn_graph)
    assert describe_hnsw(index.faiss_index).startswith("PCA") == is_projected
    assert index.estimate_cost(10) < SIZE / 6
    for queries in (QUERIES, IMPOSTORS):
        recall = measure_recall(index, transform(queries, 1))
        assert recall >= 0.99 and reported_recall == pytest.approx(recall, abs=0.01)
    assert measure_recall(index, transform(QUERIES, 1) * 3 + 2) >= 0.95


def test_isotropic_vectors_get_no_projection():
    vectors = prepare_vectors(np.random.default_rng(0).normal(size=(1500, 256)), "cosine")
    faiss_index = build_hnsw(VectorStore.from_array(vectors, "cosine"), None, ignore_progress)
    assert describe_hnsw(faiss_index) == "HNSW16,SQ8"


@pytest.mark.parametrize("is_added", [False, True])
def test_a_rare_class_outside_the_principal_axes_is_found(projected_index, is_added):
    rng = np.random.default_rng(3)
    rare = rng.normal(size=(8, 150)).repeat(15, axis=0) + 0.3 * rng.normal(size=(120, 150))
    is_query = np.arange(120) % 15 < 3
    if is_added:
        added = prepare_vectors(rare[~is_query], "cosine")
        index = projected_index.with_added_rows(projected_index.vectors.append_vectors(added))
    else:
        index = build_index(np.concatenate([embed_in_subspace(ITEMS), rare[~is_query] / 2]))[0]
        assert describe_hnsw(index.faiss_index).startswith("PCA")
    assert measure_recall(index, rare[is_query]) >= 0.99


def test_added_near_duplicates_do_not_hide_a_stored_row(projected_index):
    """An outlier has its exact distance, and a stored row's estimate from itself is not zero."""
    queries = projected_index.vectors.base[:20].copy()
    added = prepare_vectors(make_video_frames(queries, 12) + 9 * queries.repeat(12, axis=0), "cosine")
    index = projected_index.with_added_rows(projected_index.vectors.append_vectors(added))
    assert index.search(queries, 10)["row"][:, 0].tolist() == [*range(20)]


@pytest.mark.parametrize("frame_count", [12, 50])
def test_a_gallery_of_video_frames(frame_count):
    first_rows = np.unique(GROUPS[:SIZE], return_index=True)[1]
    index, reported_recall = build_index(make_video_frames(ITEMS[first_rows], frame_count)[:SIZE])
    recall = measure_recall(index, QUERIES)
    assert recall >= 0.99 and reported_recall == pytest.approx(recall, abs=0.01)


@pytest.mark.parametrize(
    "mask",
    [np.arange(SIZE) % 2 == 0, GROUPS[:SIZE] % 4 > 0, ITEMS[:, 0] > -0.5, ITEMS[:, 0] > 1.5],
    ids=["at random", "whole groups", "a region", "a small region"],
)
def test_filters_keep_the_recall(index, projected_index, mask):
    assert measure_recall(index, QUERIES, mask=mask) >= 0.99
    assert measure_recall(projected_index, embed_in_subspace(QUERIES, 1), mask=mask) >= 0.99


def test_a_scan_of_copied_codes_finds_the_same_rows(projected_index, monkeypatch):
    stored = HnswIndex(
        projected_index.vectors, slice(0, SIZE), projected_index.faiss_index, projected_index.parameters
    )
    queries = prepare_vectors(embed_in_subspace(QUERIES, 1), "cosine")
    index, mask = (
        stored.with_added_rows(stored.vectors.append_vectors(queries)),
        np.arange(SIZE + 300) % 15 == 0,
    )
    expected = index.search(queries, 10, subset=RowSubset(mask))
    monkeypatch.setattr(hnsw_index, "_MAX_COPIED_BYTES", 100_000)
    assert (expected["row"] >= SIZE).any()
    assert np.array_equal(index.search(queries, 10, subset=RowSubset(mask)), expected)


def test_short_rows_are_found_under_ip_when_a_filter_leaves_only_them():
    norms = np.random.default_rng(0).lognormal(sigma=0.4, size=(SIZE, 1))
    index = build_index(ITEMS * norms, "ip")[0]
    assert measure_recall(index, QUERIES) >= 0.99
    assert measure_recall(index, QUERIES, mask=norms[:, 0] < 1.3) >= 0.99


@pytest.mark.parametrize("match_count", [0, 3, 30])
def test_a_table_is_padded_only_when_the_matches_run_out(index, match_count):
    subset = RowSubset(np.arange(SIZE) < match_count)
    table = index.search(prepare_vectors(QUERIES[:2], "cosine"), 10, 24, subset)
    assert np.sort(table["row"]).tolist() == [[-1] * (34 - match_count) + [*range(match_count)]] * 2


def test_k_may_exceed_the_row_count(index):
    rows = index.search(prepare_vectors(QUERIES[:1], "cosine"), 10 * SIZE, 5)["row"][0]
    assert sorted(rows[:SIZE]) == [*range(SIZE)] and set(rows[SIZE:]) == {-1}


@pytest.mark.parametrize(("k", "extra"), [(1, 0), (10, 24), (100, 0), (2000, 0)])
def test_a_query_has_the_same_exact_distances_alone_and_in_a_batch(projected_index, k, extra):
    queries = prepare_vectors(embed_in_subspace(QUERIES[: 300 if k < 1000 else 3], 1), "cosine")
    table = projected_index.search(queries, k, extra)
    assert table.tolist() == [projected_index.search(query[None], k, extra)[0].tolist() for query in queries]
    assert (np.diff(table["value"]) >= 0).all()
    dots = np.einsum("qd,qkd->qk", queries, projected_index.vectors.base[table["row"]])
    assert np.abs(table["value"] + dots).max() < 1e-6


def make_ill_conditioned_vectors(case, is_projected):
    """Return items and queries under `l2` that 8-bit codes could rank wrongly."""
    vectors = embed_in_subspace(VECTORS[3000:]) if is_projected else VECTORS[3000:].copy()
    if case == "one wide dimension":
        vectors[:, 0] *= 50
    elif case == "one far row":
        vectors[0] *= 1000
    elif case == "constant and sparse dimensions":
        vectors = np.maximum(vectors - 0.5, 0)
        vectors[:, :4] = 7
    elif case == "many copies":
        vectors[:3000] = vectors[np.arange(3000) // 150]
    elif case == "one vector":
        vectors[:3000] = vectors[0]
    else:
        scale, shift = case
        vectors = vectors * scale + shift
    return vectors[:3000], vectors[3000:3100]


@pytest.mark.parametrize("is_projected", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        *("one wide dimension", "one far row", "constant and sparse dimensions", "many copies", "one vector"),
        *((1e16, 0), (1e-14, 0), (1, 1e5)),
    ],
    ids=str,
)
def test_vectors_that_are_hard_to_quantize(case, is_projected):
    items, queries = make_ill_conditioned_vectors(case, is_projected)
    index = build_index(items, "l2")[0]
    for k in (10, 200):
        assert measure_recall(index, queries, k) >= 0.99


@pytest.mark.parametrize("is_projected", [False, True])
@pytest.mark.parametrize("metric", reference.METRICS)
def test_estimates_are_distances_to_the_codes_that_faiss_decodes(metric, is_projected):
    vectors = prepare_vectors(embed_in_subspace(VECTORS[:601]) if is_projected else VECTORS[:601], metric)
    vector_store, query = VectorStore.from_array(vectors[:600], metric), vectors[600]
    faiss_index = build_hnsw(vector_store, None, ignore_progress)
    codes = load_codes(faiss_index, vector_store)
    buffers = np.empty(len(query), np.float32), np.empty(len(query), np.int16)
    quantized = quantize_query(codes, query, metric == "l2", 0.1, *buffers)
    dots = codes.values.astype(int) @ buffers[1][: len(codes.steps)] - quantized.mid_dot
    estimates = codes.biases + quantized.offset - quantized.scale * dots

    coordinates, unexplained = query.astype(float), 0
    if is_projected:
        matrix = faiss.vector_to_array(faiss.downcast_VectorTransform(faiss_index.chain.at(1)).A)
        projection = Projection(codes.centre, matrix.reshape(-1, len(query))[:-1].T)
        coordinates = compute_coordinates(projection, query[None])[0].astype(float)
        unexplained = (1 - 0.25**2) * coordinates[-1] ** 2
        coordinates[-1] *= 0.25
    decoded = (faiss_index.index if is_projected else faiss_index).reconstruct_n(0, 600)
    if metric == "ip":
        expected = np.linalg.norm(query) * np.linalg.norm(vectors[:600], axis=1).max() - decoded @ coordinates
    else:
        expected = np.square(decoded - coordinates).sum(axis=1) + unexplained
    assert estimates == pytest.approx(expected, abs=3e-4 * expected.max())


def test_faiss_alone_can_search_the_saved_index(index, projected_index):
    for built in (index, projected_index):
        faiss_index = faiss.deserialize_index(faiss.serialize_index(built.faiss_index))
        parameters = faiss.SearchParametersHNSW(efSearch=128)
        rows = faiss_index.search(built.vectors.base[:500], 1, params=parameters)[1]
        assert (rows[:, 0] == np.arange(500)).mean() >= 0.99


@pytest.mark.parametrize("case", ["members", "new groups", "video frames"])
def test_added_rows_are_found_through_the_graph(case):
    others = reference.make_clustered_vectors(1800, 32, group_size=20, seed=2, noise=0.5)[0]
    items, added, queries = ITEMS, others[:1500], others[1500:]
    if case == "members":
        items, added, queries = ITEMS[:4800], ITEMS[4800:], QUERIES
    elif case == "video frames":
        added = make_video_frames(others[:125] + 1, 12)
        queries = queries + 1
    stored_index, added = build_index(items)[0], prepare_vectors(added, "cosine")
    index = stored_index.with_added_rows(stored_index.vectors.append_vectors(added))
    assert measure_recall(index, queries) >= 0.99
    assert (index.search(added, 1)["row"][:, 0] == len(items) + np.arange(len(added))).all()


def test_added_rows_get_the_codes_that_faiss_gives_stored_ones(index, projected_index):
    for stored_index in (index, projected_index):
        copy = HnswIndex(
            stored_index.vectors, slice(0, SIZE), stored_index.faiss_index, stored_index.parameters
        )
        added = np.concatenate([copy.vectors.base[:200], -50 * copy.vectors.base[:1]])
        codes = copy.with_added_rows(copy.vectors.append_vectors(added))._graph.codes
        is_coded = np.isfinite(codes.biases[SIZE : SIZE + 200])
        assert is_coded.mean() > 0.8 and np.isinf(codes.biases[SIZE + 200])
        assert np.abs(codes.added_values[:200].astype(int) - codes.values[:200])[is_coded].max() <= 1
        assert codes.biases[SIZE : SIZE + 200][is_coded] == pytest.approx(
            codes.biases[:200][is_coded], rel=0.02
        )


def test_added_duplicates_form_a_chain_and_tie_by_row(index):
    query = prepare_vectors(IMPOSTORS[:1], "cosine")
    stored_index = HnswIndex(index.vectors, index.row_range, index.faiss_index, index.parameters)
    extended = stored_index.with_added_rows(index.vectors.append_vectors(query.repeat(2000, axis=0)))
    targets = stored_index._graph.added_edges[:, 0]
    assert np.bincount(targets[targets >= 0]).max() == 1
    assert extended.search(query, 10, 5)["row"].tolist() == [[*range(SIZE, SIZE + 15)]]
    for first_live_row in (SIZE + 100, SIZE + 1990):
        rows = np.arange(SIZE + 2000)
        subset = RowSubset((rows < SIZE) | (rows >= first_live_row))
        assert extended.search(query, 10, 0, subset)["row"].tolist() == [[*rows[first_live_row:][:10]]]


def test_the_results_of_a_version_depend_only_on_its_rows(index):
    added = prepare_vectors(IMPOSTORS.repeat(4, axis=0) + VECTORS[:1200] / 4, "cosine")
    queries = prepare_vectors(IMPOSTORS, "cosine")
    versions = [index.vectors]
    for batch in np.split(added, [1, 300, 1100]):
        versions.append(versions[-1].append_vectors(batch))

    def search_version(stored_index, version):
        return stored_index.with_added_rows(version).search(queries, 10, 24).tolist()

    sequential, concurrent = (
        HnswIndex(index.vectors, index.row_range, index.faiss_index, index.parameters) for _ in range(2)
    )
    expected = [search_version(sequential, version) for version in versions]
    assert [search_version(sequential, version) for version in versions] == expected
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda version: search_version(concurrent, version), versions[::-1])] == expected[
            ::-1
        ]


def test_shards_return_the_rows_of_the_gallery(monkeypatch):
    monkeypatch.setattr(faiss_factory, "MAX_FLAT_VALUES", 0)
    gallery = Gallery.build(ITEMS, shards=2, k1=8)
    index, queries = gallery.get_snapshot().index, prepare_vectors(QUERIES, "cosine")
    assert gallery.info().index == "HNSW16,SQ8"
    for mask in (np.ones(SIZE, bool), ITEMS[:, 0] > -1, ITEMS[:, 0] > 1.5):
        true_rows = np.argsort(np.where(mask, -queries @ reference.normalize(ITEMS).T, np.inf))[:, :10]
        rows = index.search(queries, 10, 0, RowSubset(mask))["row"]
        assert (rows[:, :, None] == true_rows[:, None, :]).any(axis=2).mean() >= 0.99
    # A Ray actor holds a shard with local rows.
    shard = index.shards[1]
    local_rows = shard.with_local_rows().search(queries, 10)["row"]
    assert (local_rows + shard.row_range.start).tolist() == shard.search(queries, 10)["row"].tolist()
