"""`rerank_features` and `rerank_distances` against reference implementations and against a gallery."""

import gc
import tracemalloc

import numpy as np
import pytest

import reference
from nearkin import Gallery, rerank_distances, rerank_features
from nearkin.errors import InputError

ITEMS, QUERIES = np.split(reference.make_clustered_vectors(230)[0], [200])
ITEM_CAMERAS, QUERY_CAMERAS = np.arange(200) % 4, np.arange(30) % 3
PAPER = {"k1": 10, "k2": 3, "lambda_": 0.3}


def compute_matrices(queries, items, name="l2"):
    metric = reference.Metric(name, np.concatenate([queries, items]))
    matrix = metric.compute_pairwise_distances(metric.vectors).astype(np.float32)
    count = len(queries)
    return matrix[:count, count:], matrix[:count, :count], matrix[count:, count:]


def search_all_items(gallery, **options):
    distances, ids = gallery.search_arrays(QUERIES, len(ITEMS), **options)
    return np.take_along_axis(distances, ids.astype(int).argsort(axis=1), axis=1)


@pytest.mark.parametrize("name", ["l2", "cosine"])
@pytest.mark.parametrize("settings", [(20, 6, 0.3), (5, 1, 0.0), (7, 12, 0.5), (1, 1, 1.0), (45, 9, 0.1)])
def test_distances_follow_the_authors_steps(name, settings):
    matrices = compute_matrices(QUERIES, ITEMS, name)
    distances = rerank_distances(*matrices, *settings)
    assert distances.dtype == np.float32
    np.testing.assert_allclose(distances, reference.rerank_matrices(*matrices, *settings), atol=1e-5)


@pytest.mark.parametrize("convert", [np.asfortranarray, np.float64, np.ndarray.tolist])
def test_asymmetric_matrices_with_any_diagonal(convert):
    random = np.random.default_rng(0)
    matrices = [
        matrix + random.uniform(0, 12, matrix.shape).astype(np.float32)
        for matrix in compute_matrices(QUERIES, ITEMS)
    ]
    expected = reference.rerank_matrices(*matrices, 20, 6, 0.3)
    np.testing.assert_allclose(rerank_distances(*map(convert, matrices)), expected, atol=1e-5)


@pytest.mark.parametrize(("query_count", "item_count"), [(1, 1), (1, 5), (4, 2), (0, 3), (3, 0)])
def test_sets_smaller_than_k1(query_count, item_count):
    queries, items = QUERIES[:query_count], ITEMS[:item_count]
    matrices = compute_matrices(queries, items)
    expected = reference.rerank_matrices(*matrices, 20, 6, 0.3)
    np.testing.assert_allclose(rerank_distances(*matrices), expected, atol=1e-5)
    for method in ("gallery", "joint"):
        distances = rerank_features(queries, items, method=method)
        assert distances.shape == (query_count, item_count) and np.isfinite(distances).all()


def test_identical_items_give_finite_distances():
    distances = rerank_distances(np.zeros((3, 50)), np.zeros((3, 3)), np.zeros((50, 50)))
    assert np.isfinite(distances).all()


@pytest.mark.parametrize("name", reference.METRICS)
@pytest.mark.parametrize(
    "settings",
    [{}, PAPER, {"k1": 30, "smooth": 2}, *({"method": name} for name in ("none", "pool", "diffusion"))],
    ids=str,
)
def test_features_give_the_distances_of_a_gallery(name, settings):
    gallery = Gallery.build(ITEMS, metric=name, rerank=settings)
    distances = rerank_features(QUERIES, ITEMS, metric=name, **settings)
    np.testing.assert_allclose(distances, search_all_items(gallery), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", reference.METRICS)
def test_joint_features(name):
    metric = reference.Metric(name, ITEMS)
    expected = reference.rerank_joint(metric, [*map(metric.prepare_query, QUERIES)], 10, 3, 0.2)
    distances = rerank_features(QUERIES, ITEMS, metric=name, method="joint", k1=10, k2=3, lambda_value=0.2)
    np.testing.assert_allclose(distances, expected, atol=1e-5)


def test_cameras_as_in_a_gallery():
    cameras = {"query_cameras": QUERY_CAMERAS, "gallery_cameras": ITEM_CAMERAS.tolist()}
    gallery = Gallery.build(ITEMS, metadata=[{"camera": camera} for camera in ITEM_CAMERAS.tolist()])
    distances = rerank_features(QUERIES, ITEMS, **cameras)
    np.testing.assert_allclose(distances, search_all_items(gallery, camera=QUERY_CAMERAS), atol=1e-4)
    without_cameras = rerank_features(QUERIES, ITEMS)
    assert np.abs(distances - without_cameras).max() > 0.01
    np.testing.assert_array_equal(rerank_features(QUERIES, ITEMS, **cameras, cameras=False), without_cameras)


def test_joint_features_with_cameras():
    metric = reference.Metric("cosine", np.concatenate([ITEMS, QUERIES]))
    encoded = reference.SetEncoding(metric.compute_pairwise_distances(metric.vectors), 10, 3)
    w = (encoded.w + reference.CameraEncoding(encoded, [*ITEM_CAMERAS, *QUERY_CAMERAS]).w) / 2
    jaccard = np.array([reference.compare_encodings(query, w[:200], "jaccard") for query in w[200:]])
    distances = rerank_features(
        QUERIES, ITEMS, method="joint", query_cameras=QUERY_CAMERAS, gallery_cameras=ITEM_CAMERAS, **PAPER
    )
    np.testing.assert_allclose(distances, 0.7 * jaccard + 0.3 * encoded.scaled[200:, :200], atol=1e-5)


def test_tensors_as_training_code_holds_them():
    torch = pytest.importorskip("torch")
    queries, items = (torch.tensor(array, requires_grad=True).bfloat16() for array in (QUERIES, ITEMS))
    arrays = [tensor.detach().float().numpy() for tensor in (queries, items)]
    np.testing.assert_array_equal(
        rerank_features(queries, items, gallery_cameras=list(torch.tensor(ITEM_CAMERAS))),
        rerank_features(*arrays, gallery_cameras=ITEM_CAMERAS),
    )
    matrices = compute_matrices(QUERIES, ITEMS)
    tensors = [torch.tensor(matrix, requires_grad=True) for matrix in matrices]
    np.testing.assert_array_equal(rerank_distances(*tensors), rerank_distances(*matrices))


def test_repeated_calls_keep_no_memory_without_garbage_collection():
    matrices = compute_matrices(QUERIES, ITEMS)

    def run_epoch():
        rerank_features(QUERIES, ITEMS)
        rerank_features(QUERIES, ITEMS, method="joint")
        rerank_distances(*matrices)

    run_epoch()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            run_epoch()
        snapshot = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(trace.size for trace in snapshot.traces) < ITEMS.nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query_features": QUERIES[:, :3]}, "query feature 0 has 3 dimensions"),
        ({"gallery_features": ITEMS * np.nan}, "gallery feature 0 .*NaN"),
        ({"query_cameras": QUERY_CAMERAS}, "requires gallery_cameras"),
        ({"gallery_cameras": QUERY_CAMERAS}, r"gallery_cameras has shape \(30,\); expected \(200,\)"),
        ({"gallery_cameras": ITEM_CAMERAS, "method": "pool"}, "the method is pool"),
        ({"k3": 1}, "no setting 'k3'"),
    ],
)
def test_invalid_features(arguments, message):
    with pytest.raises(InputError, match=message):
        rerank_features(**{"query_features": QUERIES, "gallery_features": ITEMS} | arguments)


def test_invalid_matrices():
    q_g, q_q, g_g = compute_matrices(QUERIES, ITEMS)
    for arguments, message in [
        ((q_g, g_g, q_q), r"q_q has shape \(200, 200\); expected \(30, 30\)"),
        ((q_g[0], q_q, g_g), "q_g has shape"),
        ((q_g, q_q, np.where(g_g > 50, np.nan, g_g)), "g_g has NaN"),
        ((q_g, q_q, g_g, 0), "k1 is 0"),
    ]:
        with pytest.raises(InputError, match=message):
            rerank_distances(*arguments)
