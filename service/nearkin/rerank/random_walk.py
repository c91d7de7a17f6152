"""Random walks on the graph of mutual neighbours: the columns of (I − αS)⁻¹ that `diffusion` sums.

A column is solved on the first rows that a breadth-first search from its seed visits. Yang et al. take the
seed's plain nearest instead, which would cost a deep search for each item. As in their late truncation, S is
normalised by the degrees of the whole graph. A row's edges are computed on its first visit, so the cost of a
column does not depend on the size of the gallery.
"""

from typing import NamedTuple

import numpy as np

from nearkin.compute.parallel import split_range
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, get_list, get_zeroed_buffer, set_entry
from nearkin.compute.vector_store import VectorStore, compute_raw_distance, get_vector
from nearkin.core import Doubles, Floats, Integer, Mask, Offsets, Rows
from nearkin.index.neighbour_index import NO_MASK
from nearkin.kernels import inline_kernel, internal_kernel, kernel
from nearkin.rerank.corpus import Corpus

_TOLERANCE = 1e-5
"""The residual norm at which conjugate gradients stop. It starts at 1."""
_MAX_EDGES_IN_MEMORY = 16_000_000


class WalkParameters(NamedTuple):
    """The settings of a walk, as `Diffusion` describes them."""

    neighbours: int
    gamma: float
    damping: float
    reach: int


class _NeighbourGraph(NamedTuple):
    """The neighbour lists that edges are computed from."""

    vector_store: VectorStore
    live_mask: Mask
    stored_lists: RaggedArray
    searched_lists: RaggedArray
    """The lists of rows whose stored lists are too short."""
    is_missing: Mask
    """Set for the visited rows that have neither list."""


class _EdgeCache(NamedTuple):
    """The edges of the visited rows, each row's in a slot of its own."""

    slots: Floats
    """For each row of the gallery, its 1-based slot, or 0."""
    rows: Rows
    """The row in each slot."""
    table: Entries
    """(slots, neighbours) of (row, affinity)."""
    counts: Rows
    degrees: Doubles
    """The sum of the affinities in each slot."""


def diffuse_seeds(corpus: Corpus, seeds: Rows, parameters: WalkParameters) -> RaggedArray:
    """Return each seed's column, as (row, similarity) entries for the rows that it reaches."""
    degree, reach = max(min(parameters.neighbours, corpus.size - 1), 0), min(parameters.reach, corpus.size)
    parameters = parameters._replace(neighbours=degree, reach=reach)
    chunk_size = max(len(seeds), 1)
    if corpus.size * degree > _MAX_EDGES_IN_MEMORY:
        chunk_size = _MAX_EDGES_IN_MEMORY // (reach * degree)
    chunks = split_range(len(seeds), chunk_size)
    return RaggedArray.concatenate([_diffuse_chunk(corpus, seeds[chunk], parameters) for chunk in chunks])


def _diffuse_chunk(corpus: Corpus, seeds: Rows, parameters: WalkParameters) -> tuple[Offsets, Entries]:
    """Walk from `seeds`. Repeat after searching for any neighbour lists that the walks were missing."""
    row_count, missing_rows = corpus.vector_store.row_count, seeds[:0]
    live_mask = corpus.live_subset.mask if corpus.live_subset else NO_MASK
    while True:
        searched_lists = corpus.search_neighbour_lists(missing_rows, parameters.neighbours)
        graph = _NeighbourGraph(
            corpus.vector_store, live_mask, corpus.stored_lists, searched_lists, np.zeros(row_count, np.bool_)
        )
        slots, positions = get_zeroed_buffer(2 * row_count)[: 2 * row_count].reshape(2, row_count)
        is_complete, offsets, entries = _compute_columns(graph, seeds.copy(), parameters, slots, positions)
        if is_complete:
            return offsets, entries
        missing_rows = np.flatnonzero(graph.is_missing).astype(np.int32)


@kernel
def _compute_columns(
    graph: _NeighbourGraph, seeds: Rows, parameters: WalkParameters, slots: Floats, positions: Floats
) -> tuple[bool, Offsets, Entries]:
    """Return whether all neighbour lists were available, and if so the columns of `seeds`.

    During a seed's walk, `positions` holds each visited row's 1-based index in the queue.
    """
    capacity, reach = min(len(slots), len(seeds) * parameters.reach), parameters.reach
    table = np.empty((capacity, parameters.neighbours), ENTRY)
    edges = _EdgeCache(
        slots, np.empty(capacity, np.int32), table, np.empty(capacity, np.int32), np.empty(capacity)
    )
    offsets, entries = np.zeros(len(seeds) + 1, np.int64), np.empty(len(seeds) * reach, ENTRY)
    queue, slot_count, is_complete = np.empty(reach, np.int32), np.int64(0), True
    for i, seed in enumerate(seeds):
        queue[0], positions[seed] = seed, 1
        head, count = 0, 1
        while head < count:
            row = queue[head]
            if not slots[row]:
                is_complete &= _compute_edges(graph, row, parameters, edges, slot_count)
                slot_count += 1
            for edge in _get_edges(edges, row):
                if count < reach and not positions[edge.row]:
                    queue[count], positions[edge.row] = edge.row, count + 1
                    count += 1
            head += 1
        offsets[i + 1] = offsets[i]
        if is_complete:
            starts, transitions = _compute_transitions(edges, queue[:count], positions, parameters.damping)
            for index, similarity in enumerate(_solve_column(starts, transitions)):
                if np.float32(similarity) > 0:
                    set_entry(entries, offsets[i + 1], queue[index], similarity)
                    offsets[i + 1] += 1
        for row in queue[:count]:
            positions[row] = 0
    for row in edges.rows[:slot_count]:
        slots[row] = 0
    return is_complete, offsets, entries[: offsets[-1]]


@inline_kernel
def _get_edges(edges: _EdgeCache, row: int) -> Entries:
    slot = int(edges.slots[row]) - 1
    return edges.table[slot, : edges.counts[slot]]


@internal_kernel
def _compute_edges(
    graph: _NeighbourGraph, row: int, parameters: WalkParameters, edges: _EdgeCache, slot: Integer
) -> bool:
    """Fill `slot` with the mutual neighbours of `row`, each weighted by its cosine to the power γ.

    Returns whether all the required neighbour lists were available.
    """
    neighbour_list = _get_neighbour_list(graph, row, parameters.neighbours)
    count, degree, is_complete = 0, 0.0, len(neighbour_list) > 0
    for entry in neighbour_list[1:]:
        if len(graph.live_mask) and not graph.live_mask[entry.row]:
            continue
        reverse_list, is_mutual = _get_neighbour_list(graph, entry.row, parameters.neighbours), False
        is_complete &= len(reverse_list) > 0
        for index in range(len(reverse_list)):
            is_mutual |= reverse_list[index].row == row
        if not is_mutual:
            continue
        affinity = np.float32(
            _compute_cosine(graph.vector_store, row, entry.row, entry.value) ** parameters.gamma
        )
        if affinity > 0:
            set_entry(edges.table[slot], count, entry.row, affinity)
            count += 1
            degree += float(affinity)
    edges.slots[row], edges.rows[slot] = slot + 1, row
    edges.counts[slot], edges.degrees[slot] = count, degree
    return is_complete


@inline_kernel
def _get_neighbour_list(graph: _NeighbourGraph, row: int, k: int) -> Entries:
    """Return `row` and its k nearest. If they are unknown, return no entries and mark the row as missing."""
    neighbour_list = get_list(graph.stored_lists, row)
    if len(neighbour_list) <= k:
        neighbour_list = get_list(graph.searched_lists, row)
    if not len(neighbour_list):
        graph.is_missing[row] = True
    return neighbour_list[: k + 1]


@internal_kernel
def _compute_cosine(vector_store: VectorStore, row: int, other_row: int, raw_distance: float) -> float:
    """Return the cosine of two rows from their raw distance, or 0 if it is negative or a norm is zero."""
    if vector_store.is_normalized:
        return max(-float(raw_distance), 0.0)
    first, second = get_vector(vector_store, row), get_vector(vector_store, other_row)
    first_square = -np.float64(compute_raw_distance(first, first, np.bool_(False)))
    second_square = -np.float64(compute_raw_distance(second, second, np.bool_(False)))
    product = -np.float64(raw_distance)
    if vector_store.is_l2:
        product = (first_square + second_square - raw_distance) / 2
    if product <= 0 or not first_square or not second_square:
        return 0.0
    return float(min(product / np.sqrt(first_square * second_square), 1.0))


@kernel
def _compute_transitions(
    edges: _EdgeCache, rows: Rows, positions: Floats, damping: float
) -> tuple[Offsets, Entries]:
    """Return αS among `rows`, indexed by queue position, where S = D^(−1/2) A D^(−1/2)."""
    starts, entries = np.zeros(len(rows) + 1, np.int64), np.empty(len(rows) * edges.table.shape[1], ENTRY)
    factors = np.zeros(len(rows))
    for index, row in enumerate(rows):
        degree = edges.degrees[int(edges.slots[row]) - 1]
        if degree:
            factors[index] = np.sqrt(damping / degree)
    count = 0
    for index, row in enumerate(rows):
        for edge in _get_edges(edges, row):
            other_index = int(positions[edge.row]) - 1
            if other_index >= 0:
                set_entry(entries, count, other_index, factors[index] * edge.value * factors[other_index])
                count += 1
        starts[index + 1] = count
    return starts, entries


@kernel
def _solve_column(starts: Offsets, transitions: Entries) -> Doubles:
    """Solve (I − αS) f = (1, 0, 0, ...) by conjugate gradients. Unsigned indexes skip numba's sign test."""
    size = len(starts) - 1
    solution, residual, direction, product = np.zeros(size), np.zeros(size), np.zeros(size), np.empty(size)
    residual[0] = direction[0] = squared_norm = 1.0
    for _ in range(2 * size):
        curvature = 0.0
        for i in range(size):
            total = direction[i]
            for j in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                total -= transitions[j].value * direction[np.uint32(transitions[j].row)]
            product[i] = total
            curvature += direction[i] * total
        step, previous_squared_norm, squared_norm = squared_norm / curvature, squared_norm, 0.0
        for i in range(size):
            solution[i] += step * direction[i]
            residual[i] -= step * product[i]
            squared_norm += residual[i] ** 2
        if squared_norm < _TOLERANCE**2:
            break
        for i in range(size):
            direction[i] = residual[i] + squared_norm / previous_squared_norm * direction[i]
    return solution
