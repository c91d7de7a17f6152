"""The k-NN graph: each row's nearest rows, across all shards.

It is exact for a small gallery. In a large one, each row is compared with the members of its nearest k-means
partitions, and then with the neighbours of its nearest neighbours. If a PCA projection preserves the
neighbours, those two steps work in it, and their candidates are rescored exactly.
"""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from nearkin.compute.chunks import MAX_CHUNK_ROWS, ChunkRunner
from nearkin.compute.parallel import limit_blas_threads
from nearkin.compute.ragged import Entries, RaggedArray, set_entry
from nearkin.compute.top_k import merge_top_k
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, ProgressCallback, Rows, ignore_progress
from nearkin.index.flat import compute_exact_knn, rescore_candidates, scan_rows
from nearkin.index.graph_refinement import add_reverse_neighbours, refine_candidates
from nearkin.index.kmeans import Partitions, choose_partition_count, find_nearest_centroids, train_centroids
from nearkin.index.neighbour_index import compute_recall
from nearkin.index.pca import Projection, fit_projection
from nearkin.kernels import no_alloc_kernel

MAX_EXACT_ROWS = 40_000
TARGET_RECALL = 0.99
MAX_PROBES = 48
"""Bounds the work for each row. If that misses TARGET_RECALL, the gallery reports the recall it reached."""
MAX_CHUNK_VALUES = 1 << 24
"""The vector components in the rows that one thread compares with their partitions at a time."""
_VALIDATION_ROWS = 1000
_REFINEMENT_EXPANSIONS = 6
"""Refining a row's list visits the lists of this many of its nearest."""

_PROJECTION_DIMENSIONS = (32, 64, 96, 128, 192, 256)
_PROJECTION_RECALL = 0.995
"""The fraction of the true neighbours that a projection must keep among the candidates."""
_PROJECTION_TEST_ROWS = 250
_PROJECTION_TEST_DEPTH = 3
"""A projection is tested on this many times as many true neighbours as a list holds."""


@dataclass(frozen=True)
class KnnGraph:
    """The neighbour lists of all rows, their measured recall, and the k-means partitions if there are any."""

    table: Entries
    """(rows, width + 1): each row itself, then its nearest."""
    recall: float
    partitions: Partitions | None = None


def is_approximate(row_count: int) -> bool:
    """Return whether the graph of `row_count` rows is approximate."""
    return row_count > MAX_EXACT_ROWS


def build_knn_graph(
    vector_store: VectorStore, width: int, progress: ProgressCallback = ignore_progress
) -> KnnGraph:
    """Find each row's `width` nearest, in this process's memory."""
    return build_knn_graph_in_chunks(ChunkRunner(progress), vector_store, width)


def build_knn_graph_in_chunks(runner: ChunkRunner, vector_store: VectorStore, width: int) -> KnnGraph:
    """Find each row's `width` nearest, with `runner` processing the chunks."""
    row_count = vector_store.row_count
    if not is_approximate(row_count):
        table = compute_exact_knn(vector_store, width + 1, runner.progress)[0]
        move_self_first(table, np.arange(row_count, dtype=np.int32), vector_store.distance_offset)
        return KnnGraph(runner.share_array(table), 1.0)
    sample = _choose_validation_rows(row_count)
    deep_table = _find_true_neighbours(runner, vector_store, sample, _PROJECTION_TEST_DEPTH * width)
    true_table = deep_table[:, : width + 1]
    projection = choose_projection(vector_store, sample, deep_table, width)
    if projection is None:
        table, partitions = _find_approximate_neighbours(runner, vector_store, width, sample, true_table)
    else:
        project = partial(_project_chunk, vector_store, projection)
        projected = vector_store.with_vectors(runner.compute_array("Projecting", project, row_count))
        table, partitions = _find_approximate_neighbours(
            runner, projected, _count_candidates(width), sample, true_table
        )
        del projected
        rescore = partial(_rescore_chunk, vector_store, table, width)
        table = runner.compute_array("Rescoring neighbours", rescore, row_count)
        del rescore
        centroids = runner.share_array(projection.reverse_transform(partitions.centroids))
        partitions = replace(partitions, centroids=centroids)
    add_reverse_neighbours(table)
    return KnnGraph(table, compute_recall(table[sample][:, 1:], true_table[:, 1:]), partitions)


@no_alloc_kernel
def move_self_first(table: Entries, rows: Rows, distance_offset: float) -> None:
    """Put each of `rows` first in its own list, at distance 0, even among duplicates and under `ip`."""
    for i in range(len(rows)):
        neighbours, index = table[i], 0
        while index < len(neighbours) - 1 and neighbours[index].row != rows[i]:
            index += 1
        for j in range(index, 0, -1):
            set_entry(neighbours, j, neighbours[j - 1].row, neighbours[j - 1].value)
        set_entry(neighbours, 0, rows[i], -distance_offset)


def choose_projection(
    vector_store: VectorStore, sample: Rows, true_table: Entries, width: int
) -> Projection | None:
    """Return the smallest projection to at most half the dimensions that keeps the `width` nearest, if any.

    `true_table` has the exact neighbours of `sample`. Explained variance would be a poor criterion: if groups
    are far apart, the axes that separate their members have almost none of it.
    """
    axis_counts = [count for count in _PROJECTION_DIMENSIONS if count <= vector_store.dimension // 2]
    if not axis_counts or true_table["row"].min() < 0:
        return None
    projection = fit_projection(vector_store, axis_counts[-1], is_centred=vector_store.is_l2)
    with limit_blas_threads():
        recalls = [
            _measure_projection_recalls(
                vector_store, projection, sample[i], true_table[i], width, axis_counts
            )
            for i in range(0, len(sample), max(len(sample) // _PROJECTION_TEST_ROWS, 1))
        ]
    for axis_count, recall in zip(axis_counts, np.mean(recalls, axis=0), strict=True):
        if recall >= _PROJECTION_RECALL:
            return projection.truncate_axes(axis_count)
    return None


def _measure_projection_recalls(
    vector_store: VectorStore,
    projection: Projection,
    row: int,
    true_neighbours: Entries,
    width: int,
    axis_counts: list[int],
) -> Floats:
    """Return, for each of `axis_counts`, the recall of the candidates of `row`."""
    query = projection.transform(vector_store.copy_vector(row))
    neighbours = projection.transform(vector_store.get_vectors(true_neighbours["row"].copy()))
    terms = np.square(neighbours - query) if vector_store.is_l2 else -neighbours * query
    raw_distances = terms.cumsum(axis=1)[:, np.array(axis_counts) - 1]
    candidates = raw_distances.argsort(axis=0)[: _count_candidates(width) + 1]
    # A tie with the last true neighbour counts as found.
    true_distances = true_neighbours["value"]
    found_counts = np.count_nonzero(true_distances[candidates] <= true_distances[width], axis=0)
    recalls: Floats = np.minimum(found_counts / np.float32(width + 1), 1)
    return recalls


def _count_candidates(width: int) -> int:
    """Return the number of candidates to find in a projection, for lists of `width` true neighbours."""
    return width + width // 4


def _choose_validation_rows(row_count: int) -> Rows:
    """Return the seeded rows on which recall is measured. k-means is not trained on them."""
    rows = np.random.default_rng(1).choice(row_count, min(_VALIDATION_ROWS, row_count // 4), replace=False)
    return np.sort(rows).astype(np.int32)


def _find_true_neighbours(
    runner: ChunkRunner, vector_store: VectorStore, sample: Rows, width: int
) -> Entries:
    scan = partial(_scan_chunk, vector_store, sample, width + 1)
    with closing(runner.run("Sampling neighbours", scan, vector_store.row_count, MAX_CHUNK_ROWS)) as tables:
        return reduce(lambda merged, table: merge_top_k([merged, table], width + 1), tables)


def _find_approximate_neighbours(
    runner: ChunkRunner, vector_store: VectorStore, width: int, sample: Rows, true_table: Entries
) -> tuple[Entries, Partitions]:
    """Find each row's nearest in its partitions, and then among their neighbours."""
    table, partitions = _search_partitions(runner, vector_store, width, sample, true_table)
    add_reverse_neighbours(table)
    offsets = runner.share_array(np.arange(vector_store.row_count + 1) * (width + 1))
    refine = partial(_refine_chunk, vector_store, RaggedArray.from_arrays(offsets, table.reshape(-1)))
    return runner.compute_array("Refining neighbours", refine, vector_store.row_count), partitions


def _search_partitions(
    runner: ChunkRunner, vector_store: VectorStore, width: int, sample: Rows, true_table: Entries
) -> tuple[Entries, Partitions]:
    """Partition the rows, and find each row's nearest in as many partitions as `sample` needs."""
    row_count = vector_store.row_count
    rows = np.arange(row_count, dtype=np.int32)
    runner.progress("Grouping vectors", 0, len(runner.split_rows(row_count)))
    training_rows = np.setdiff1d(rows, sample, assume_unique=True)
    centroids = train_centroids(vector_store, training_rows, choose_partition_count(row_count))
    centroids = runner.share_array(centroids)
    assign = partial(find_nearest_centroids, vector_store, centroids, MAX_PROBES)
    probes = runner.compute_array("Grouping vectors", assign, row_count)
    partitions = Partitions.from_assignments(centroids, runner.share_array(probes[:, 0].copy()))
    partitions = replace(partitions, members=runner.share_array(partitions.members))
    probes = probes[:, : _choose_probe_count(probes, sample, true_table)]

    # Rows of one partition probe mostly the same partitions, so rows are processed in partition order.
    search = partial(_search_chunk, vector_store, partitions, probes, width)
    table = runner.compute_array(
        "Finding neighbours", search, row_count, MAX_CHUNK_VALUES // vector_store.dimension
    )
    del search, probes
    positions = np.empty(row_count, np.int32)
    positions[partitions.members] = rows
    gather = partial(_gather_chunk, table, runner.share_array(positions))
    return runner.compute_array("Sorting neighbours", gather, row_count), partitions


def _choose_probe_count(probes: Rows, sample: Rows, true_table: Entries) -> int:
    """Return how many of the nearest partitions contain TARGET_RECALL of the true neighbours of `sample`."""
    true_partitions = probes[true_table["row"][:, 1:], :1]
    recalls = (true_partitions == probes[sample, None, :]).mean(axis=(0, 1)).cumsum()
    return max(min(int(np.searchsorted(recalls, TARGET_RECALL)) + 1, MAX_PROBES), 2)


def _project_chunk(vector_store: VectorStore, projection: Projection, chunk: slice) -> Floats:
    return projection.transform(vector_store.get_vectors(chunk))


def _scan_chunk(vector_store: VectorStore, sample: Rows, k: int, chunk: slice) -> Entries:
    return scan_rows(vector_store, vector_store.get_vectors(sample), k, chunk)


def _search_chunk(
    vector_store: VectorStore, partitions: Partitions, probes: Rows, width: int, chunk: slice
) -> Entries:
    rows = partitions.members[chunk].copy()
    table = partitions.find_neighbours(vector_store, rows, probes[rows], width + 1)
    move_self_first(table, rows, vector_store.distance_offset)
    return table


def _gather_chunk(table: Entries, positions: Rows, chunk: slice) -> Entries:
    return table.take(positions[chunk], axis=0)


def _refine_chunk(vector_store: VectorStore, knn_graph: RaggedArray, chunk: slice) -> Entries:
    """Refine the lists of the rows `chunk`. The lists of `knn_graph` include their padding."""
    candidate_rows = knn_graph.items.reshape(vector_store.row_count, -1)["row"][chunk].astype(np.int64)
    queries = vector_store.get_vectors(chunk).copy()
    table = refine_candidates(vector_store, knn_graph, queries, candidate_rows, _REFINEMENT_EXPANSIONS)
    move_self_first(table, np.arange(chunk.start, chunk.stop, dtype=np.int32), vector_store.distance_offset)
    return table


def _rescore_chunk(vector_store: VectorStore, candidates: Entries, width: int, chunk: slice) -> Entries:
    queries = vector_store.get_vectors(chunk).copy()
    table = rescore_candidates(vector_store, queries, candidates["row"][chunk], width + 1)
    move_self_first(table, np.arange(chunk.start, chunk.stop, dtype=np.int32), vector_store.distance_offset)
    return table
