"""k-reciprocal encoding of a pool: the query and its candidates are the whole set."""

from typing import NamedTuple

import numpy as np

from nearkin.compute.ragged import (
    ENTRY,
    Entries,
    RaggedArray,
    get_list,
    get_work_buffer,
    get_zeroed_buffer,
    make_entries,
    wrap_ragged,
)
from nearkin.compute.top_k import select_smallest
from nearkin.compute.vector_store import VectorStore, compute_pairwise_raw_distances, get_vector
from nearkin.core import Doubles, Floats, Rows
from nearkin.kernels import kernel, no_alloc_kernel, simd_kernel
from nearkin.rerank.reciprocal.item_encoding import (
    compute_item_weights,
    compute_reciprocal_sets,
    compute_scales,
)
from nearkin.rerank.reciprocal.steps import average_vectors, clamp_k1_k2, compute_jaccard, halve_k1


class EncodedPool(NamedTuple):
    """The result for one query. In the encoded set, the query is member 0 and the candidates follow."""

    jaccard: Floats
    """J from the query to each candidate."""
    scaled_distances: Doubles
    """d̂ from the query to each candidate."""
    scale: float
    columns: Rows
    """The columns of the query's W. No other column contributes to Eq. 10."""
    averaged: Floats
    """(members, columns): each member's W in those columns."""

    def list_shared_neighbours(self, pool: Rows, rows: Rows) -> list[Entries]:
        """List the candidates that each of `rows` shares with the query. A row outside `pool` shares none."""
        lists = []
        for row in rows:
            encoded = self.averaged[1:][pool == row].sum(axis=0)
            weights = np.minimum(self.averaged[0], encoded) * (self.columns > 0)
            order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
            lists.append(make_entries(pool[self.columns[order] - 1], weights[order]))
        return lists


def encode_pool(vector_store: VectorStore, query: Floats, pool: Rows, k1: int, k2: int) -> EncodedPool:
    """Encode `query` and the rows of `pool` as one set, and compare the query with each candidate."""
    members = get_work_buffer("pool", len(pool) + 1, len(query))
    members[0] = query
    _gather_vectors(vector_store, pool, members[1:])
    return encode_members(vector_store, members, k1, k2)


def encode_members(vector_store: VectorStore, members: Floats, k1: int, k2: int) -> EncodedPool:
    """Encode the vectors `members`, of which the first is the query, under the metric of `vector_store`."""
    size = len(members)
    out = get_work_buffer("pool_distances", size, size)
    matrix = compute_pairwise_raw_distances(members, vector_store.is_l2, out)
    matrix.reshape(-1)[:: size + 1] = -np.inf
    k1, k2 = clamp_k1_k2(k1, k2, size - 1)
    table = select_smallest(matrix, k1 + 1)
    return EncodedPool(*_encode_set(vector_store, matrix, table, halve_k1(k1), k2, get_zeroed_buffer(size)))


@no_alloc_kernel
def _gather_vectors(vector_store: VectorStore, rows: Rows, out: Floats) -> None:
    for index, row in enumerate(rows):
        member, vector = out[index], get_vector(vector_store, row)
        for i in range(len(vector)):
            member[i] = vector[i]


@kernel
def _encode_set(
    vector_store: VectorStore, matrix: Floats, table: Entries, half_k1: int, k2: int, marks: Floats
) -> tuple[Floats, Doubles, float, Rows, Floats]:
    """Run all steps in one kernel: at 100 candidates, a Python call per step would double the time."""
    size, k1 = len(table), table.shape[1] - 1
    rows, offsets = np.empty(size, np.int32), np.zeros(size + 1, np.int64)
    for row in range(size):
        rows[row], offsets[row + 1] = row, (row + 1) * (k1 + 1)
    scales = compute_scales(_compute_row_maxima(matrix), vector_store.distance_offset)
    neighbours = wrap_ragged((offsets, table.reshape(-1)))
    half_sets = wrap_ragged(compute_reciprocal_sets(neighbours, rows, half_k1))
    weights = wrap_ragged(
        compute_item_weights(vector_store, matrix, neighbours, half_sets, rows, scales, k1, marks)
    )
    encoded = np.empty(size + 1, ENTRY)
    count = average_vectors(get_list(weights, 0), get_list(neighbours, 0)[1:k2], weights, encoded, marks)
    columns = np.empty(count, np.int32)
    for index in range(count):
        columns[index] = encoded[index].row
    dense = _densify_columns(weights, columns)
    averaged, jaccard = np.zeros(dense.shape, np.float32), np.empty(size, np.float32)
    _average_and_compare(dense, table, k2, averaged, jaccard)
    scaled_distances = np.empty(size)
    for row in range(size):
        scaled_distances[row] = max(vector_store.distance_offset + matrix[0, row], 0.0) / scales[0]
    return jaccard[1:], scaled_distances[1:], scales[0], columns, averaged[:, :count]


@kernel
def _compute_row_maxima(matrix: Floats) -> Doubles:
    """Return the maximum of each row of a symmetric matrix. Reducing over columns instead vectorises."""
    maxima = np.full(len(matrix), -np.inf, np.float32)
    for matrix_row in matrix:
        for column in range(len(matrix_row)):
            maxima[column] = matrix_row[column] if matrix_row[column] > maxima[column] else maxima[column]
    return maxima.astype(np.float64)


@kernel
def _densify_columns(weights: RaggedArray, columns: Rows) -> Floats:
    """Return every V as a dense row over `columns`, padded with zeros to a multiple of 16."""
    size, width = len(weights.offsets) - 1, len(columns) // 16 * 16 + 16
    # All other columns are written to the last element, which is then cleared.
    indexes = np.full(size, width - 1, np.uint32)
    for index, column in enumerate(columns):
        indexes[column] = index
    dense = np.zeros((size, width), np.float32)
    for row in range(size):
        for i in range(weights.offsets[row], weights.offsets[row + 1]):
            dense[row, indexes[np.uint32(weights.items[i].row)]] = weights.items[i].value
        dense[row, width - 1] = 0
    return dense


@simd_kernel
def _average_and_compare(weights: Floats, table: Entries, k2: int, averaged: Floats, jaccard: Floats) -> None:
    """Eq. 11 and 10 over dense rows: compute each member's W, and compare it with the query's."""
    factor = np.float32(1 / k2)
    for row in range(len(weights)):
        encoded, sum_of_minima = averaged[row], np.float32(0)
        for neighbour in table[row, :k2]:
            neighbour_weights = weights[neighbour.row]
            for column in range(len(encoded)):
                encoded[column] += factor * neighbour_weights[column]
        query = averaged[0]
        for column in range(len(encoded)):
            sum_of_minima += encoded[column] if encoded[column] < query[column] else query[column]
        jaccard[row] = compute_jaccard(sum_of_minima)
