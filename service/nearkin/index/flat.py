"""Exact search: a matrix product selects candidates, and each is rescored individually.

The last bits of the product depend on the shape of the batch. Those of the rescoring do not, so a query's
result is the same alone and in any batch.
"""

import copy
import threading
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.parallel import get_cpu_count, map_in_threads, split_for_threads, split_range
from nearkin.compute.ragged import ENTRY, Entries, set_entry
from nearkin.compute.top_k import (
    Heaps,
    create_heaps,
    drain_heaps,
    insert_sorted,
    merge_top_k,
    pack_key,
    push_block_columns,
    push_block_rows,
    push_bounded,
)
from nearkin.compute.vector_store import VectorStore, compute_raw_distance, compute_raw_distances, get_vector
from nearkin.core import Doubles, Floats, ProgressCallback, Rows, ignore_progress
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset
from nearkin.kernels import no_alloc_kernel

EXTRA_CANDIDATES = 6
"""Candidates beyond k, for near-ties that the rounding of the matrix product may have swapped."""
_BLOCK_ROWS = 1024
_MAX_PAIRWISE_QUERIES = 3
_MAX_PAIRWISE_VALUES = 8192
"""Up to this many queries, or values in them, a matrix product is slower than a distance for each pair."""


class FlatIndex(NeighbourIndex):
    """An exact scan of the rows `row_range` of `vectors`. Approximate indexes extend it."""

    def __init__(self, vectors: VectorStore, row_range: slice) -> None:
        self.vectors = vectors
        self.row_range = row_range
        self.row_count: int = row_range.stop - row_range.start

    @property
    def is_exact(self) -> bool:
        """True: every search is an exact scan."""
        return True

    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        """See `NeighbourIndex.search`."""
        rows = subset.get_rows_in_range(self.row_range) if subset else self.row_range
        return scan_rows(self.vectors, queries, k + extra, rows)

    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        """See `NeighbourIndex.estimate_cost`."""
        return self.count_matches(subset)

    def count_matches(self, subset: RowSubset | None) -> int:
        """Return the number of this index's rows that are in `subset`."""
        return subset.count_in_range(self.row_range) if subset else self.row_count

    def with_local_rows(self) -> Self:
        """Return this index with its rows numbered from 0, so that a mask needs only `row_count` values."""
        index = copy.copy(self)
        index.vectors = self.vectors.with_vectors(self.vectors.get_vectors(self.row_range))
        index.row_range = slice(0, self.row_count)
        return index


def scan_rows(vector_store: VectorStore, queries: Floats, k: int, rows: Rows | slice) -> Entries:
    """Return the exact (queries, k) nearest among `rows`, which are in ascending order."""
    if isinstance(rows, slice):
        rows = np.arange(rows.start, rows.stop, dtype=np.int32)
    if len(queries) <= max(_MAX_PAIRWISE_QUERIES, min(_MAX_PAIRWISE_VALUES // queries.shape[1], 16)):
        return _scan_pairwise(vector_store, queries, k, rows)
    if len(queries) < 128 * get_cpu_count() and len(rows) > 16 * _BLOCK_ROWS:
        # There are too few queries for every CPU, so the threads split the rows.
        parts = [rows[chunk] for chunk in split_for_threads(len(rows), len(rows))]
        tables = map_in_threads(lambda part: _scan_with_product(vector_store, queries, k, part), parts)
        return merge_top_k(tables, k)
    batches = [queries[chunk] for chunk in split_for_threads(len(queries), 512, 128)]
    tables = map_in_threads(lambda batch: _scan_with_product(vector_store, batch, k, rows), batches)
    return np.concatenate(tables)


def rescore_candidates(
    vector_store: VectorStore, queries: Floats, candidate_rows: NDArray[np.integer], k: int
) -> Entries:
    """Return the k nearest of each query's `candidate_rows` by exact raw distance. Row −1 is skipped."""
    table = np.empty((len(queries), k), ENTRY)
    _rescore_into(vector_store, queries, candidate_rows.astype(np.int32, order="C"), table)
    return table


def compute_exact_knn(
    vector_store: VectorStore, k: int, progress: ProgressCallback = ignore_progress
) -> tuple[Entries, Doubles]:
    """Return each row's k nearest, which may include itself, and its largest raw distance.

    Each pair of rows is multiplied once.
    """
    row_count = vector_store.row_count
    rows = np.arange(row_count, dtype=np.int32)
    heaps = create_heaps(row_count, k + EXTRA_CANDIDATES)
    max_distances = np.full(row_count, -np.inf)
    blocks = split_range(row_count, _BLOCK_ROWS)
    locks = [threading.Lock() for _ in blocks]

    def compare_blocks(pair: tuple[int, int]) -> None:
        i, j = pair
        first, second = blocks[i], blocks[j]
        distances = compute_raw_distances(
            vector_store.get_vectors(first), vector_store.get_vectors(second), vector_store.is_l2
        )
        with locks[i]:
            push_block_rows(distances, rows[first], rows[second], heaps)
            np.maximum(max_distances[first], distances.max(axis=1), out=max_distances[first])
        if i != j:
            with locks[j]:
                push_block_columns(distances, rows[first], rows[second], heaps)
                np.maximum(max_distances[second], distances.max(axis=0), out=max_distances[second])

    def rescore_block(block: slice) -> Entries:
        queries = vector_store.get_vectors(block).copy()
        return _select_exact_top_k(vector_store, queries, candidates[block], k, rows)

    # Pairs are ordered by diagonal, so that threads rarely contend for a lock.
    pairs = [(i, i + diagonal) for diagonal in range(len(blocks)) for i in range(len(blocks) - diagonal)]
    map_in_threads(compare_blocks, pairs, progress, "Finding neighbours")
    candidates = drain_heaps(heaps)
    return np.concatenate([np.empty((0, k), ENTRY), *map_in_threads(rescore_block, blocks)]), max_distances


def _scan_pairwise(vector_store: VectorStore, queries: Floats, k: int, rows: Rows) -> Entries:
    heaps = create_heaps(len(queries), k)
    _push_pairwise_distances(vector_store, queries, rows, heaps)
    return drain_heaps(heaps)


def _scan_with_product(vector_store: VectorStore, queries: Floats, k: int, rows: Rows) -> Entries:
    heaps = create_heaps(len(queries), k + EXTRA_CANDIDATES)
    heap_indices = np.arange(len(queries), dtype=np.int32)
    for chunk in split_range(len(rows), 2 * _BLOCK_ROWS):
        vectors = _get_sorted_vectors(vector_store, rows[chunk])
        distances = compute_raw_distances(queries, vectors, vector_store.is_l2)
        push_block_rows(distances, heap_indices, rows[chunk], heaps)
    return _select_exact_top_k(vector_store, queries, drain_heaps(heaps), k, rows)


def _get_sorted_vectors(vector_store: VectorStore, rows: Rows) -> Floats:
    """Return the vectors of ascending `rows`, without a copy if they are consecutive."""
    first, last = int(rows[0]), int(rows[-1])
    if last - first == len(rows) - 1:
        return vector_store.get_vectors(slice(first, last + 1))
    return vector_store.get_vectors(rows)


def _select_exact_top_k(
    vector_store: VectorStore, queries: Floats, candidates: Entries, k: int, rows: Rows
) -> Entries:
    """Return the exact k nearest among `rows`, given k + EXTRA_CANDIDATES from a matrix product.

    If even the last candidate is within the product's rounding error of the k-th, as among many duplicates,
    an omitted row may be nearer. Such queries are compared with every row.
    """
    rescored = rescore_candidates(vector_store, queries, candidates["row"], k + EXTRA_CANDIDATES)
    table, distances = rescored[:, :k].copy(), rescored["value"]
    if len(rows) > k + EXTRA_CANDIDATES:
        errors = np.abs(distances - candidates["value"]).max(axis=1)
        ambiguous = np.flatnonzero(distances[:, -1] - distances[:, k - 1] <= 4 * errors)
        for chunk in split_range(len(ambiguous), 16):
            table[ambiguous[chunk]] = _scan_pairwise(vector_store, queries[ambiguous[chunk]], k, rows)
    return table


@no_alloc_kernel
def _rescore_into(vector_store: VectorStore, queries: Floats, candidate_rows: Rows, table: Entries) -> None:
    """Fill `table`. The candidates are nearly sorted, which suits an insertion sort."""
    for i in range(len(queries)):
        entries, count = table[i], 0
        for row in candidate_rows[i]:
            if row >= 0:
                distance = compute_raw_distance(queries[i], get_vector(vector_store, row), vector_store.is_l2)
                insert_sorted(entries, count, row, distance)
                count += 1
        for index in range(count, len(entries)):
            set_entry(entries, index, -1, np.inf)


@no_alloc_kernel
def _push_pairwise_distances(vector_store: VectorStore, queries: Floats, rows: Rows, heaps: Heaps) -> None:
    for row in rows:
        vector = get_vector(vector_store, row)
        for i in range(len(queries)):
            push_bounded(
                heaps[i], pack_key(compute_raw_distance(queries[i], vector, vector_store.is_l2), row)
            )
