"""The approximate k-NN graph, with and without a projection, against distances in float64."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import reference
from nearkin import Gallery
from nearkin.compute.chunks import WorkerPool
from nearkin.compute.ragged import RaggedArray
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.core import ignore_progress
from nearkin.distributed.task_serialization import deserialize_task, serialize_task
from nearkin.index import knn_graph
from nearkin.index.flat import scan_rows
from nearkin.index.graph_refinement import refine_candidates
from nearkin.store.staging import stage_generation
from nearkin.store.staging_runner import StagingRunner

SIZE, DIMENSION = 3000, 96


@pytest.fixture
def axis_counts(monkeypatch):
    """The number of axes in which each graph was built, or None without a projection."""
    counts, choose_projection = [], knn_graph.choose_projection

    def record_projection(*arguments):
        projection = choose_projection(*arguments)
        counts.append(projection and projection.axes.shape[1])
        return projection

    monkeypatch.setattr(knn_graph, "MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(knn_graph, "choose_projection", record_projection)
    return counts


def make_low_rank_vectors(group_size=20):
    """Return groups that vary along 24 oblique axes, with a little noise on all and a nonzero mean."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(DIMENSION, 24)))[0]
    points = rng.normal(size=(SIZE // group_size, 24)).repeat(group_size, 0) + 0.4 * rng.normal(
        size=(SIZE, 24)
    )
    return points @ basis.T + 0.01 * rng.normal(size=(SIZE, DIMENSION)) + 0.2


def make_distant_groups():
    """Return 12 groups that have nearly all variance between them, and differ within along other axes."""
    rng = np.random.default_rng(0)
    centres = 30 * rng.normal(size=(12, DIMENSION))
    return centres.repeat(SIZE // 12, 0) + rng.normal(size=(SIZE, DIMENSION))


def build_and_verify_graph(vectors, metric, width, min_recall):
    vectors = prepare_vectors(vectors, metric)
    graph = knn_graph.build_knn_graph(VectorStore.from_array(vectors, metric), width)
    doubles = vectors.astype(float)
    distances = cdist(doubles[::10], doubles, "sqeuclidean") if metric == "l2" else -doubles[::10] @ doubles.T
    rows, values = graph.table["row"][::10], graph.table["value"][::10]
    assert rows[:, 0].tolist() == [*range(0, SIZE, 10)]
    assert values[:, 1:] == pytest.approx(np.take_along_axis(distances, rows[:, 1:], 1), rel=1e-4, abs=1e-4)
    assert (np.diff(values[:, 1:]) >= 0).all()
    distances[np.arange(len(distances)), rows[:, 0]] = np.inf
    true_rows = distances.argsort(axis=1)[:, :width]
    recalls = [np.isin(expected, actual).mean() for expected, actual in zip(true_rows, rows, strict=True)]
    assert np.mean(recalls) >= min_recall
    return graph, vectors


@pytest.mark.parametrize("metric", reference.METRICS)
def test_a_projection_keeps_the_neighbours_and_their_exact_distances(axis_counts, metric):
    graph, vectors = build_and_verify_graph(make_low_rank_vectors(), metric, 32, 0.98)
    assert axis_counts == [32]
    # An IVF index is built from the partitions, so their centroids must be in the original space.
    centroids = graph.partitions.centroids
    distances = cdist(vectors, centroids) if metric == "l2" else -vectors @ centroids.T
    assert (distances.argmin(axis=1) == graph.partitions.assignments).mean() > 0.99


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_no_projection_is_used_where_it_would_lose_neighbours(axis_counts, metric):
    build_and_verify_graph(make_distant_groups(), metric, 32, 0.98)
    assert axis_counts == [None]


def test_identical_vectors_have_no_principal_axes(axis_counts):
    graph = knn_graph.build_knn_graph(
        VectorStore.from_array(np.ones((1200, DIMENSION), np.float32), "l2"), 32
    )
    assert graph.recall == 1 and not graph.table["value"].any()


@pytest.mark.parametrize("shards", [1, 2])
def test_groups_of_a_hundred_are_reranked_with_long_lists(axis_counts, shards):
    vectors = make_low_rank_vectors(group_size=100)
    build_and_verify_graph(vectors, "cosine", 88, 0.99)
    gallery = Gallery.build(vectors, k1=80, shards=shards)
    assert gallery.info().rerank["k1"] == 80 and gallery.info().graph_recall >= 0.99
    assert {int(hit.id) // 100 for hit in gallery.search(id="250", k=99)} == {2}


def test_chunks_that_are_serialized_as_for_ray_give_the_same_graph(axis_counts, tmp_path):
    task_sizes = []

    class SerializingPool(WorkerPool):
        is_remote = True

        def map_chunks(self, function, chunks):
            task_sizes.append(len(data := serialize_task(function)))
            yield from map(deserialize_task(data), chunks)

    with stage_generation(tmp_path) as staged:
        vectors = staged.save_array("vectors", prepare_vectors(make_low_rank_vectors(), "cosine"))
        vector_store = VectorStore.from_array(vectors, "cosine")
        runner = StagingRunner(staged, ignore_progress, SerializingPool(), out_of_core=True)
        assert np.array_equal(
            knn_graph.build_knn_graph_in_chunks(runner, vector_store, 32).table,
            knn_graph.build_knn_graph(vector_store, 32).table,
        )
        assert [path.name for path in staged.path.iterdir()] == ["vectors.npy"]
    assert axis_counts == [32, 32] and max(task_sizes) < vectors.nbytes / 50


@pytest.mark.parametrize("metric", reference.METRICS)
def test_the_reported_recall_is_that_of_the_graph(metric, monkeypatch):
    vectors = reference.make_clustered_vectors(10_060, 24, group_size=50, noise=0.4)[0][:5000]
    vectors[:100] = vectors[0]
    vector_store = VectorStore.from_array(prepare_vectors(vectors, metric), metric)
    true_table = knn_graph.build_knn_graph(vector_store, 20).table
    monkeypatch.setattr(knn_graph, "MAX_EXACT_ROWS", 1000)
    graph = knn_graph.build_knn_graph(vector_store, 20)
    assert graph.table["row"][:, 0].tolist() == list(range(5000))
    recall = (graph.table["value"][:, 1:] <= true_table["value"][:, -1:]).mean()
    assert recall >= 0.98 and graph.recall == pytest.approx(recall, abs=0.01)


@pytest.mark.parametrize("metric", reference.METRICS)
def test_refinement_finds_a_group_from_one_member(metric):
    vectors = reference.make_clustered_vectors(2040, 64, group_size=25, noise=0.5)[0]
    vectors = prepare_vectors(reference.normalize(vectors), metric)
    vector_store, queries = VectorStore.from_array(vectors[:2000], metric), vectors[2000:]
    graph = RaggedArray.from_table(knn_graph.build_knn_graph(vector_store, 32).table)
    true_table = scan_rows(vector_store, queries, 10, slice(0, 2000))
    candidate_rows = np.full((len(queries), 10), -1)
    candidate_rows[:, 0] = true_table["row"][:, 9]
    assert refine_candidates(vector_store, graph, queries, candidate_rows, 10).tolist() == true_table.tolist()
