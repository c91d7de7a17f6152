"""Incremental updates: the neighbourhoods that added and removed rows affect are encoded again.

Rows whose k1 nearest change get a new R, V and W. Rows that would change only through another row's list
keep their encoding until the next compaction.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from nearkin.compute.ragged import (
    ENTRY,
    Entries,
    RaggedArray,
    as_readonly,
    get_list,
    get_zeroed_buffer,
    set_entry,
)
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, Integer, Mask, Offsets, Rows
from nearkin.kernels import internal_kernel, kernel
from nearkin.rerank.reciprocal.item_encoding import EncodingStep, compute_norms, encode_items, estimate_scales
from nearkin.rerank.reciprocal.neighbourhoods import Neighbourhoods, get_list_width
from nearkin.rerank.reciprocal.steps import InvertedIndex

type NeighbourSearch = Callable[[Rows, int], Entries]
"""Returns a table with a neighbour list for each given row: the row itself, then its k nearest live rows."""

_SEARCH_DEPTH_FACTOR = 3
"""A written row is looked up in the lists of its 3 × k1 nearest. Farther rows almost never list it."""


def update_neighbourhoods(
    old: Neighbourhoods,
    vector_store: VectorStore,
    live_mask: Mask,
    removed_rows: Rows,
    cameras: Rows | None,
    search_neighbours: NeighbourSearch,
) -> Neighbourhoods:
    """Return the neighbourhoods of `vector_store`, which holds the rows of `old` and then the added ones.

    `cameras` has the camera codes of all those rows, if the gallery was built with cameras.
    """
    row_count = vector_store.row_count
    neighbours, changed_rows = _update_lists(old, row_count, live_mask, removed_rows, search_neighbours)
    if vector_store.distance_offset < old.vector_store.distance_offset:
        # Under `ip`, the item of largest norm was removed. Every weight patched since depends on that norm.
        patched_rows = np.flatnonzero(old.encoding.weights.slots >= 0)
        changed_rows = np.union1d(changed_rows, patched_rows).astype(np.int32)
    writer = _PatchWriter(old, changed_rows, row_count)
    get_scales = partial(estimate_scales, vector_store, old.scale_rows)
    encoding, inverted_index = encode_items(
        writer, vector_store, neighbours, get_scales, old.encoding.k1, old.encoding.k2
    )
    new = replace(old, vector_store=vector_store, encoding=encoding, inverted_index=inverted_index)
    return new if cameras is None else new.with_cameras(cameras, writer)


class _PatchWriter:
    """The `EncodingWriter` that runs each step on the changed rows, and patches the old lists."""

    def __init__(self, old: Neighbourhoods, changed_rows: Rows, row_count: int) -> None:
        self._changed_rows, self._row_count = changed_rows, row_count
        self._lists = {"halves": old.encoding.half_sets, "weights": old.encoding.weights}
        self._inverted_indexes = {"": old.inverted_index}
        if old.by_camera:
            self._lists["camera_weights"] = old.by_camera[0].weights
            self._inverted_indexes["camera_"] = old.by_camera[1]

    def write_lists(self, name: str, step: EncodingStep) -> RaggedArray:
        new_lists = RaggedArray.from_arrays(*step(self._changed_rows))
        return self._lists[name].replace_lists(self._changed_rows, new_lists, self._row_count)

    def write_inverted_index(self, prefix: str, step: EncodingStep) -> InvertedIndex:
        old, rows, row_count = self._inverted_indexes[prefix], self._changed_rows, self._row_count
        new_vectors = RaggedArray.from_arrays(*step(rows))
        columns, offsets, entries = _rebuild_postings(old, new_vectors, rows, get_zeroed_buffer(row_count))
        norms = np.empty(row_count, np.float32)
        norms[: len(old.norms)] = old.norms
        norms[rows] = compute_norms(new_vectors)
        postings = old.postings.replace_lists(columns, RaggedArray.from_arrays(offsets, entries), row_count)
        averaged = old.averaged.replace_lists(rows, new_vectors, row_count)
        return InvertedIndex(averaged, postings, as_readonly(norms))


def _update_lists(
    old: Neighbourhoods,
    row_count: int,
    live_mask: Mask,
    removed_rows: Rows,
    search_neighbours: NeighbourSearch,
) -> tuple[RaggedArray, Rows]:
    """Return the new neighbour lists, and the rows whose first k1 neighbours have changed."""
    k1, width, first_added_row = old.encoding.k1, get_list_width(old.encoding.k1), old.vector_store.row_count
    written_rows = np.concatenate([np.arange(first_added_row, row_count, dtype=np.int32), removed_rows])
    nearest = search_neighbours(written_rows, max(_SEARCH_DEPTH_FACTOR * k1, width))
    rows, table, is_reordered = _merge_written_rows(
        old.encoding.neighbours, nearest, first_added_row, live_mask, width, k1, get_zeroed_buffer(row_count)
    )
    # Removals shorten a list. One with fewer than k1 neighbours is searched again.
    is_short = table["row"][:, k1] < 0
    if is_short.any():
        table[is_short] = search_neighbours(rows[is_short], width)
    written_table = nearest[:, : width + 1].copy()
    written_table["row"][row_count - first_added_row :] = -1
    lists = RaggedArray.from_table(np.concatenate([written_table, table], dtype=ENTRY))
    neighbours = old.encoding.neighbours.replace_lists(np.concatenate([written_rows, rows]), lists, row_count)
    return neighbours, np.concatenate([written_rows, rows[is_reordered]])


@kernel
def _merge_written_rows(
    neighbours: RaggedArray,
    nearest: Entries,
    first_added_row: int,
    live_mask: Mask,
    width: int,
    k1: int,
    slots: Floats,
) -> tuple[Rows, Entries, Mask]:
    """Insert added rows into the lists of the older rows among their `nearest`, and drop removed rows.

    Returns the rows whose lists change, their new lists, and whether each change is within the first k1.
    While the kernel runs, `slots` holds each visited row's 1-based index in the result.
    """
    rows = np.empty(min(nearest.size, first_added_row), np.int32)
    table, first_changes = np.empty((len(rows), width + 1), ENTRY), np.empty(len(rows), np.int64)
    count = 0
    for neighbour_list in nearest:
        written_row = neighbour_list[0].row
        for entry in neighbour_list[1:]:
            if not 0 <= entry.row < first_added_row:
                continue
            if not slots[entry.row]:
                rows[count] = entry.row
                first_changes[count] = _copy_live(get_list(neighbours, entry.row), live_mask, table[count])
                count += 1
                slots[entry.row] = count
            i = int(slots[entry.row]) - 1
            if live_mask[written_row]:
                first_changes[i] = min(
                    first_changes[i], _insert_neighbour(table[i], written_row, entry.value)
                )
    is_reordered, changed_count = np.empty(count, np.bool_), 0
    for i in range(count):
        slots[rows[i]] = 0
        if first_changes[i] <= width:
            rows[changed_count], is_reordered[changed_count] = rows[i], first_changes[i] <= k1
            for index in range(width + 1):
                set_entry(table[changed_count], index, table[i, index].row, table[i, index].value)
            changed_count += 1
    return rows[:changed_count], table[:changed_count], is_reordered[:changed_count]


@internal_kernel
def _copy_live(neighbour_list: Entries, live_mask: Mask, out: Entries) -> int:
    """Copy the live rows of a list to `out`, and pad it. Return the first changed index, or `len(out)`."""
    count, first_change = 0, len(out)
    for entry in neighbour_list[: len(out)]:
        if live_mask[entry.row]:
            set_entry(out, count, entry.row, entry.value)
            count += 1
        else:
            first_change = min(first_change, count)
    for index in range(count, len(out)):
        set_entry(out, index, -1, np.inf)
    return first_change


@internal_kernel
def _insert_neighbour(neighbour_list: Entries, row: int, raw_distance: float) -> int:
    """Insert `row` into a padded list. Return its index, or the list's length if it is too far."""
    count = len(neighbour_list)
    while neighbour_list[count - 1].row < 0:
        count -= 1
    # A row beyond the last entry is not appended, because unlisted rows may be nearer.
    if count == 1 or raw_distance >= neighbour_list[count - 1].value:
        return len(neighbour_list)
    index = min(count, len(neighbour_list) - 1)
    while index > 1 and neighbour_list[index - 1].value > raw_distance:
        set_entry(neighbour_list, index, neighbour_list[index - 1].row, neighbour_list[index - 1].value)
        index -= 1
    set_entry(neighbour_list, index, row, raw_distance)
    return index


@kernel
def _rebuild_postings(
    old: InvertedIndex, new_vectors: RaggedArray, changed_rows: Rows, marks: Floats
) -> tuple[Rows, Offsets, Entries]:
    """Return the columns of the old and new W of `changed_rows`, and the new postings of those columns."""
    new_entries, max_column_count = new_vectors.items, len(new_vectors.items)
    for row in changed_rows:
        max_column_count += len(get_list(old.averaged, row))
    columns = np.empty(max_column_count, np.int32)
    column_count: Integer = np.int64(0)
    for i, row in enumerate(changed_rows):
        column_count = _number_columns(get_list(old.averaged, row), columns, column_count, marks)
        column_count = _number_columns(get_list(new_vectors, i), columns, column_count, marks)

    # `column_indexes` takes over the numbering, which frees `marks` to flag the changed rows.
    column_indexes, added_counts = np.empty(len(new_entries), np.int64), np.zeros(column_count, np.int64)
    for i in range(len(new_entries)):
        column_indexes[i] = int(marks[new_entries[i].row]) - 1
        added_counts[column_indexes[i]] += 1
    capacity = len(new_entries) + 1
    for column in columns[:column_count]:
        marks[column] = 0
        capacity += len(get_list(old.postings, column))

    offsets, ends = np.zeros(column_count + 1, np.int64), np.empty(column_count, np.int64)
    out = np.empty(capacity, ENTRY)
    for row in changed_rows:
        marks[row] = 1
    for i in range(column_count):
        ends[i] = offsets[i] + _copy_unmarked(get_list(old.postings, columns[i]), marks, out[offsets[i] :])
        offsets[i + 1] = ends[i] + added_counts[i]
    for i, row in enumerate(changed_rows):
        marks[row] = 0
        for j in range(new_vectors.offsets[i], new_vectors.offsets[i + 1]):
            set_entry(out, ends[column_indexes[j]], row, new_entries[j].value)
            ends[column_indexes[j]] += 1
    return columns[:column_count], offsets, out[: offsets[-1]]


@internal_kernel
def _number_columns(vector: Entries, columns: Rows, count: Integer, numbers: Floats) -> Integer:
    """Append the unnumbered columns of `vector` to `columns[:count]`, and number them from 1."""
    for entry in vector:
        if not numbers[entry.row]:
            columns[count] = entry.row
            count += 1
            numbers[entry.row] = count
    return count


@internal_kernel
def _copy_unmarked(entries: Entries, marks: Floats, out: Entries) -> int:
    count = 0
    for entry in entries:
        set_entry(out, count, entry.row, entry.value)
        count += marks[entry.row] == 0
    return count
