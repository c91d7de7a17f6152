"""Selection of the k smallest raw distances: bounded max-heaps, a min-heap and sorted insertion.

A distance and its row are packed into one int64 *key*, so that a tie always goes to the lower row.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.ragged import ENTRY, Entries, set_entry
from nearkin.core import Floats, Rows
from nearkin.kernels import inline_kernel, internal_kernel, kernel, no_alloc_kernel

type Keys = NDArray[np.int64]
type Heaps = NDArray[np.int64]
"""(heap count, k) keys, of which each row is a max-heap."""

EMPTY_KEY = 0x7F800000_FFFFFFFF
"""The key of an infinite distance and row −1."""
_RUN_LENGTH = 32
"""The number of distances that are compared with a bound at once. Most runs have none below it."""


def create_heaps(heap_count: int, k: int) -> Heaps:
    """Return `heap_count` empty max-heaps of k keys each."""
    return np.full((heap_count, k), EMPTY_KEY, np.int64)


def drain_heaps(heaps: Heaps) -> Entries:
    """Convert `heaps` in place to a table of entries, nearest first."""
    heaps.sort(axis=1)
    table = heaps.view(ENTRY)
    _unpack_keys(heaps.reshape(-1), table.reshape(-1))
    return table


def merge_top_k(tables: list[Entries], k: int) -> Entries:
    """Merge tables for the same queries over disjoint rows into each query's k nearest."""
    table = np.concatenate(tables, axis=1)
    heaps = create_heaps(len(table), k)
    _push_entries(table, heaps)
    return drain_heaps(heaps)


@inline_kernel
def pack_key(distance: float | np.floating, row: int | np.integer) -> np.int64:
    """Pack a distance and a row into an integer that sorts by distance, and then by row."""
    bits = np.int64(np.float32(distance).view(np.int32))
    if bits < 0:
        # A float is a sign and a magnitude, so the bits of negative ones sort in reverse.
        bits = -(bits & 0x7FFFFFFF)
    return np.int64((bits << 32) | row)


@inline_kernel
def unpack_distance(key: int | np.int64) -> np.float32:
    """Return the distance of `key`. Its row is `np.int32(key)`."""
    bits = key >> 32
    if bits < 0:
        bits = -bits | 0x80000000
    return np.int32(bits).view(np.float32)


@internal_kernel
def push_bounded(heap: Keys, key: np.int64) -> None:
    """Replace the largest key of the max-heap `heap` by `key`, if that is smaller."""
    if key >= heap[0]:
        return
    last, index = len(heap) - 1, 0
    while 2 * index < last:
        child = 2 * index + 1
        # Select the larger child without a branch, which would be mispredicted half the time.
        child += heap[np.uint64(min(child + 1, last))] > heap[np.uint64(child)]
        if heap[np.uint64(child)] <= key:
            break
        heap[np.uint64(index)] = heap[np.uint64(child)]
        index = child
    heap[np.uint64(index)] = key


@internal_kernel
def push_min_heap(heap: Keys, size: int, key: np.int64) -> int:
    """Add `key` to the min-heap `heap[:size]`, and return the new size."""
    index = size
    while index > 0:
        parent = (index - 1) >> 1
        if heap[np.uint64(parent)] <= key:
            break
        heap[np.uint64(index)] = heap[np.uint64(parent)]
        index = parent
    heap[np.uint64(index)] = key
    return size + 1


@internal_kernel
def pop_min_heap(heap: Keys, size: int) -> int:
    """Remove the smallest key from the min-heap `heap[:size]`, and return the new size."""
    size -= 1
    key = heap[np.uint64(size)]
    index, child = 0, 1
    while child < size:
        # Select the smaller child without a branch. `heap[size]` is `key` itself, so reading it is harmless.
        child += heap[np.uint64(child + 1)] < heap[np.uint64(child)]
        if heap[np.uint64(child)] >= key:
            break
        heap[np.uint64(index)] = heap[np.uint64(child)]
        index, child = child, 2 * child + 1
    heap[np.uint64(index)] = key
    return size


@inline_kernel
def insert_sorted(entries: Entries, count: int, row: int | np.integer, value: float | np.floating) -> None:
    """Insert an entry into `entries`, which is sorted by value and row. The last entry may be dropped.

    `count` is the number of earlier insertions.
    """
    index = min(count, len(entries))
    while index:
        previous = entries[index - 1]
        if not (previous.value > value or (previous.value == value and previous.row > row)):
            break
        if index < len(entries):
            set_entry(entries, index, previous.row, previous.value)
        index -= 1
    if index < len(entries):
        set_entry(entries, index, row, value)


@kernel
def push_block_rows(block: Floats, heap_indices: Rows, rows: Rows, heaps: Heaps) -> None:
    """Push each `block[i, j]`, the raw distance of `rows[j]`, onto heap `heap_indices[i]`."""
    passing_indices = np.empty(_RUN_LENGTH + 1, np.int64)
    # At least 2k groups, in whole vector registers.
    minima = np.empty((heaps.shape[1] + 15) // 16 * 32, np.float32)
    for i in range(len(block)):
        _push_distances(block[i], rows, heaps[heap_indices[i]], passing_indices, minima)


@no_alloc_kernel
def _push_distances(
    raw_distances: Floats, rows: Rows, heap: Keys, passing_indices: NDArray[np.int64], minima: Floats
) -> None:
    bound = unpack_distance(heap[0])
    if bound == np.inf and len(minima) <= min(len(raw_distances), 256):
        bound = _compute_initial_bound(raw_distances, len(heap), minima)
    for start in range(0, len(raw_distances), _RUN_LENGTH):
        run = raw_distances[start : start + _RUN_LENGTH]
        has_passing = False
        for j in range(len(run)):
            has_passing |= run[j] <= bound
        if has_passing:
            # Branchless compaction of the indices that pass.
            count = 0
            for j in range(len(run)):
                passing_indices[count] = j
                count += run[j] <= bound
            for j in range(count):
                push_bounded(heap, pack_key(run[passing_indices[j]], rows[start + passing_indices[j]]))
            bound = min(bound, unpack_distance(heap[0]))


@no_alloc_kernel
def _compute_initial_bound(raw_distances: Floats, k: int, minima: Floats) -> np.float32:
    """Return an upper bound on the k-th smallest distance: the k-th smallest minimum of 2k or more groups."""
    group_count = len(minima)
    for j in range(group_count):
        minima[j] = raw_distances[j]
    for start in range(group_count, len(raw_distances), group_count):
        run = raw_distances[start : start + group_count]
        for j in range(len(run)):
            # Unlike `min`, which checks for NaN, this is one vector instruction.
            minima[j] = run[j] if run[j] < minima[j] else minima[j]
    bound = np.float32(np.inf)
    for j in range(group_count):
        value, rank = minima[j], np.int32(0)
        for i in range(group_count):
            rank = np.int32(rank + (minima[i] <= value))
        if rank >= k:
            bound = min(bound, value)
    return bound


@kernel
def push_block_columns(block: Floats, rows: Rows, heap_indices: Rows, heaps: Heaps) -> None:
    """Push each `block[i, j]`, the raw distance of `rows[i]`, onto heap `heap_indices[j]`."""
    bounds = np.empty(len(heap_indices), np.float32)
    for j in range(len(heap_indices)):
        bounds[j] = unpack_distance(heaps[heap_indices[j], 0])
    for i in range(len(block)):
        _push_row_to_heaps(block[i], rows[i], heap_indices, heaps, bounds)


@no_alloc_kernel
def _push_row_to_heaps(
    raw_distances: Floats, row: int, heap_indices: Rows, heaps: Heaps, bounds: Floats
) -> None:
    for start in range(0, len(raw_distances), _RUN_LENGTH):
        run, run_bounds = raw_distances[start : start + _RUN_LENGTH], bounds[start : start + _RUN_LENGTH]
        has_passing = False
        for j in range(len(run)):
            has_passing |= run[j] <= run_bounds[j]
        if has_passing:
            for j in range(len(run)):
                if run[j] <= run_bounds[j]:
                    heap = heaps[heap_indices[start + j]]
                    push_bounded(heap, pack_key(run[j], row))
                    run_bounds[j] = unpack_distance(heap[0])


@kernel
def select_smallest(block: Floats, k: int) -> Entries:
    """Return the k smallest distances in each row of `block`, with their columns."""
    table, keys = np.empty((len(block), k), ENTRY), np.empty(block.shape[1] + 1, np.int64)
    minima = np.empty(min(-(-k // 16) * 32, block.shape[1]), np.float32)
    _fill_smallest(block, minima, keys, table)
    return table


@no_alloc_kernel
def _fill_smallest(block: Floats, minima: Floats, keys: Keys, table: Entries) -> None:
    """Collect the distances up to a bound on the k-th, and write each at its rank.

    A key's rank is the count of smaller keys, which needs no branch that could be mispredicted.
    """
    k = table.shape[1]
    for i in range(len(block)):
        distances, count = block[i], np.uint64(0)
        bound = _compute_initial_bound(distances, k, minima)
        for j in range(len(distances)):
            keys[count] = j
            count += np.uint64(distances[j] <= bound)
        # Many may tie at the bound. Of those, only the first k can be among the smallest.
        key_count = tie_count = 0
        for column in keys[:count]:
            keys[key_count] = pack_key(distances[np.uint64(column)], column)
            is_tie = distances[np.uint64(column)] == bound
            tie_count += is_tie
            key_count += not (is_tie and tie_count > k)
        for key in keys[:key_count]:
            rank = 0
            for other in range(key_count):
                rank += keys[other] < key
            if rank < k:
                set_entry(table[i], rank, np.int32(key), unpack_distance(key))


@no_alloc_kernel
def _push_entries(table: Entries, heaps: Heaps) -> None:
    for i in range(len(table)):
        for entry in table[i]:
            if entry.row >= 0:
                push_bounded(heaps[i], pack_key(entry.value, entry.row))


@no_alloc_kernel
def _unpack_keys(keys: Keys, entries: Entries) -> None:
    for i in range(len(keys)):
        key = keys[i]
        set_entry(entries, i, np.int32(key), unpack_distance(key))
