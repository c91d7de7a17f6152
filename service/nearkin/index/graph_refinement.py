"""Refining candidates along the k-NN graph: the neighbours of a near row are often near too.

In many dimensions, a group spans many k-means partitions. The probed partitions then need to contain only one
of its members, and the graph gives the others.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, get_list, get_zeroed_buffer, set_entry
from nearkin.compute.top_k import insert_sorted
from nearkin.compute.vector_store import VectorStore, compute_raw_distance, get_vector
from nearkin.core import Floats, Rows
from nearkin.kernels import no_alloc_kernel

_UNVISITED, _VISITED, _EXPANDED = 0, 1, 2


def refine_candidates(
    vector_store: VectorStore,
    knn_graph: RaggedArray,
    queries: Floats,
    candidate_rows: NDArray[np.int64],
    expansion_count: int,
) -> Entries:
    """Return a table of the shape of `candidate_rows`, with the nearest rows that a greedy search finds.

    The search ends when it has visited the neighbours of each of the `expansion_count` nearest.
    """
    table = np.empty(candidate_rows.shape, ENTRY)
    degree = max(int(knn_graph.offsets[1]), 32)
    visited_rows = np.empty(table.shape[1] + (2 * expansion_count + 16) * degree, np.int32)
    states = get_zeroed_buffer(vector_store.row_count)
    _refine_into(
        vector_store, knn_graph, queries, candidate_rows, expansion_count, states, visited_rows, table
    )
    return table


@no_alloc_kernel
def _refine_into(
    vector_store: VectorStore,
    knn_graph: RaggedArray,
    queries: Floats,
    candidate_rows: NDArray[np.int64],
    expansion_count: int,
    states: Floats,
    visited_rows: Rows,
    table: Entries,
) -> None:
    """Fill `table`. `states` is `_UNVISITED` for every row, before and after."""
    for i in range(len(queries)):
        nearest = table[i]
        for index in range(len(nearest)):
            set_entry(nearest, index, -1, np.inf)
        visited_count = scored_count = 0
        for row in candidate_rows[i]:
            if row >= 0:
                visited_rows[visited_count], states[row] = row, _VISITED
                visited_count += 1
        while True:
            for index in range(scored_count, visited_count):
                vector = get_vector(vector_store, visited_rows[index])
                distance = compute_raw_distance(queries[i], vector, vector_store.is_l2)
                insert_sorted(nearest, index, visited_rows[index], distance)
            scored_count, next_row = visited_count, -1
            for entry in nearest[:expansion_count]:
                if entry.row >= 0 and states[entry.row] == _VISITED:
                    next_row = entry.row
                    break
            if next_row < 0:
                break
            neighbours = get_list(knn_graph, next_row)
            if visited_count + len(neighbours) > len(visited_rows):
                break
            states[next_row] = _EXPANDED
            for entry in neighbours:
                if entry.row >= 0 and states[entry.row] == _UNVISITED:
                    visited_rows[visited_count], states[entry.row] = entry.row, _VISITED
                    visited_count += 1
        for row in visited_rows[:visited_count]:
            states[row] = _UNVISITED


def add_reverse_neighbours(table: Entries) -> None:
    """Insert each row into the lists of its neighbours, if it is nearer than their last entries."""
    _insert_reverse_entries(table, table["value"][:, -1].copy())


@no_alloc_kernel
def _insert_reverse_entries(table: Entries, last_distances: Floats) -> None:
    """`last_distances` mirrors the last column of `table`, and avoids a cache miss for most entries."""
    for row in range(len(table)):
        for entry in table[row, 1:]:
            if entry.row < 0 or entry.value >= last_distances[entry.row]:
                continue
            neighbour_list, is_listed = table[entry.row], False
            for index in range(len(neighbour_list)):
                is_listed |= neighbour_list[index].row == row
            if not is_listed:
                insert_sorted(neighbour_list[1:], len(neighbour_list), row, entry.value)
                last_distances[entry.row] = neighbour_list[-1].value
