"""The steps of k-reciprocal encoding for one item or query. Equations are numbered as in the paper.

A neighbour list holds (row, raw distance) entries, nearest first. An item's list starts with the item itself.
V and W are sparse vectors of (column, weight) entries, where a column is a row of the gallery.

Most steps write to `out` and return the entry count, so that their callers allocate nothing. `marks` and
`sums` hold a zero for each row, on entry and on return. Some loops write every entry but advance the count
only for those that they keep, which avoids an unpredictable branch. `out` then needs one spare entry.
"""

from typing import NamedTuple

import numpy as np

from nearkin.compute.intrinsics import prefetch
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, get_list, set_entry
from nearkin.core import Boolean, Floats, Integer, Offsets
from nearkin.kernels import internal_kernel, kernel

NO_ROW = -1
"""The row of a query that is not an item of the gallery."""

_ADDED, _MEMBER = np.float32(1), np.float32(2)
_MIN_TERM = np.float32(1e-30)
"""A zero in `sums` means that the row has not been visited, so no term may underflow to zero."""
_MIN_WEIGHT = np.float32(1e-26)


class InvertedIndex(NamedTuple):
    """The W of all items, by row and by column."""

    averaged: RaggedArray
    postings: RaggedArray
    norms: Floats
    """The Euclidean norm of each W."""


def clamp_k1_k2(k1: int, k2: int, other_item_count: int) -> tuple[int, int]:
    """Limit `k1` to `other_item_count`, and `k2` to `k1`."""
    k1 = max(min(k1, other_item_count), 0)
    return k1, min(k2, max(k1, 1))


def halve_k1(k1: int) -> int:
    """Return k1 / 2, with halves rounded to even as in the authors' code."""
    return round(k1 / 2)


@internal_kernel
def count_max_members(k1: int) -> int:
    """Return an upper bound on the size of R*: each member adds at most a third of its half-size set."""
    return (k1 + 1) * (2 + (k1 // 2 + 2) // 3) + 1


@internal_kernel
def is_within_radius(last_row: int, last_distance: float, row: Integer, raw_distance: float) -> bool:
    """Tell whether `row` belongs in a neighbour list that ends with `last_row`. The lower row wins a tie."""
    return (raw_distance < last_distance) | ((raw_distance == last_distance) & (row <= last_row))  # type: ignore[return-value]


@internal_kernel
def find_reciprocal_set(neighbours: RaggedArray, nearest: Entries, row: Integer, k: int, out: Entries) -> int:
    """Eq. 3: write R(row, k), the entries of `nearest` that have `row` among their own k nearest."""
    count = 0
    for entry in nearest:
        neighbour_list = get_list(neighbours, entry.row)
        if len(neighbour_list):
            last = neighbour_list[min(k, len(neighbour_list) - 1)]
            set_entry(out, count, entry.row, entry.value)
            count += is_within_radius(last.row, last.value, row, entry.value) | (entry.row == row)
    return count


@internal_kernel
def expand_set(
    half_sets: RaggedArray, out: Entries, member_count: int, strict: Boolean, marks: Floats
) -> int:
    """Eq. 4: grow R, the first `member_count` entries of `out`, to R*. Added entries have no distance yet.

    A member j adds R(j, k1 / 2) if at least two thirds of that set lie in R, as in the paper and in pyvisim.
    With `strict` it takes more than two thirds, as in the authors' code and in torchreid.
    """
    count = member_count
    for member in out[:member_count]:
        marks[np.uint32(member.row)] = _MEMBER
    for member in out[:member_count]:
        half_set, overlap = get_list(half_sets, member.row), 0
        for entry in half_set:
            overlap += marks[np.uint32(entry.row)] == _MEMBER
        if overlap < len(half_set) and 3 * overlap >= 2 * len(half_set) + strict:
            for entry in half_set:
                row = np.uint32(entry.row)
                set_entry(out, count, row, 0)
                count += marks[row] == 0
                marks[row] = max(marks[row], _ADDED)
    for entry in out[:count]:
        marks[np.uint32(entry.row)] = 0
    return count


@internal_kernel
def convert_to_weights(members: Entries, row: Integer, distance_offset: float, scale: float) -> None:
    """Eq. 7: turn the raw distances of `members` into the V of `row`, in place.

    A query's weight for itself, exp(0), counts in the sum but has no column.
    """
    total = 1.0 if row == NO_ROW else 0.0
    for member in members:
        scaled = max(distance_offset + member.value, 0.0) / scale
        member.value = 1 if member.row == row else max(np.exp(np.float32(-scaled)), _MIN_WEIGHT)
        total += member.value
    for member in members:
        member.value /= total


@internal_kernel
def add_vector(vector: Entries, out: Entries, count: Integer, sums: Floats) -> int:
    """Add a sparse vector to `sums`, and append its new columns to the first `count` entries of `out`."""
    for entry in vector:
        column = np.uint32(entry.row)
        out[np.uint64(count)].row = column
        count += sums[column] == 0
        sums[column] += entry.value
    return count  # type: ignore[return-value]


@internal_kernel
def collect_sums(columns: Entries, divisor: Integer, sums: Floats) -> None:
    """Set the value of each entry of `columns` to its sum over `divisor`, and zero that sum."""
    for entry in columns:
        entry.value = sums[np.uint32(entry.row)] / np.float32(divisor)
        sums[np.uint32(entry.row)] = 0


@internal_kernel
def average_vectors(
    vector: Entries, others: Entries, vectors: RaggedArray, out: Entries, sums: Floats
) -> int:
    """Eq. 11: write the mean of `vector` and of the `vectors` of the rows in `others`."""
    count, term_count = add_vector(vector, out, np.int64(0), sums), 1
    for other in others:
        other_vector = get_list(vectors, other.row)
        term_count += len(other_vector) > 0  # A deleted item has an empty vector.
        count = add_vector(other_vector, out, count, sums)
    collect_sums(out[:count], term_count, sums)
    return count


@internal_kernel
def average_pair(out: Entries, count: int, other: Entries, sums: Floats) -> int:
    """Replace the sparse vector `out[:count]` by the mean of itself and `other`."""
    count = add_vector(other, out, add_vector(out[:count], out, np.int64(0), sums), sums)
    collect_sums(out[:count], np.int64(2), sums)
    return count


@internal_kernel
def compute_jaccard(sum_of_minima: np.float32) -> float:
    """Eq. 10: return J from the sum of the element-wise minima of two W, each of which sums to 1."""
    intersection = min(sum_of_minima, np.float32(1))
    return 1 - intersection / (2 - intersection)  # type: ignore[return-value]


@kernel
def compute_jaccard_distances(encoded: Entries, postings: RaggedArray, sums: Floats) -> Entries:
    """Return (row, J) for each item whose W shares a column with `encoded`. All other items have J = 1."""
    out = np.empty(min(prefetch_lists(postings, encoded), len(sums)) + 1, ENTRY)
    return out[: write_jaccard_distances(encoded, postings, out, sums)]


@internal_kernel
def write_jaccard_distances(encoded: Entries, postings: RaggedArray, out: Entries, sums: Floats) -> int:
    """Write what `compute_jaccard_distances` returns."""
    count = 0
    for column in encoded:
        weight = column.value
        for posting in get_list(postings, column.row):
            row = np.uint32(posting.row)
            out[np.uint64(count)].row = row
            count += sums[row] == 0
            sums[row] += min(weight, posting.value)
    for entry in out[:count]:
        entry.value = compute_jaccard(sums[np.uint32(entry.row)])
        sums[np.uint32(entry.row)] = 0
    return count


@internal_kernel
def write_cosine_distances(
    encoded: Entries, postings: RaggedArray, norms: Floats, out: Entries, sums: Floats
) -> int:
    """Write (row, 1 − cosine) for each item whose W shares a column with `encoded`."""
    count = 0
    for column in encoded:
        weight = column.value
        for posting in get_list(postings, column.row):
            row = np.uint32(posting.row)
            out[np.uint64(count)].row = row
            count += sums[row] == 0
            sums[row] += weight * posting.value + _MIN_TERM
    norm = compute_norm(encoded)
    for entry in out[:count]:
        row = np.uint32(entry.row)
        entry.value = max(1 - sums[row] / (norm * norms[row] + _MIN_TERM), 0)
        sums[row] = 0
    return count


@internal_kernel
def compute_norm(vector: Entries) -> np.float32:
    """Return the Euclidean norm of a sparse vector."""
    total = np.float32(0)
    for entry in vector:
        total += entry.value * entry.value
    return np.float32(np.sqrt(total))


@internal_kernel
def prefetch_lists(lists: RaggedArray, entries: Entries) -> int:
    """Prefetch the lists of the rows in `entries`, to overlap cache misses. Return their total length."""
    total = 0
    for entry in entries:
        row_list = get_list(lists, entry.row)
        prefetch(row_list)
        total += len(row_list)
    return total


@internal_kernel
def count_entries(lists: RaggedArray, entries: Entries) -> int:
    """Return the total length of the lists of the rows in `entries`."""
    total = 0
    for entry in entries:
        total += len(get_list(lists, entry.row))
    return total


@internal_kernel
def copy_entries(entries: Entries, out: Entries) -> int:
    """Copy `entries` to the start of `out`."""
    for i in range(len(entries)):
        set_entry(out, i, entries[i].row, entries[i].value)
    return len(entries)


@kernel
def append_list(items: Entries, offsets: Offsets, index: int, entries: Entries) -> Entries:
    """Store `entries` as list `index` of a ragged array under construction, and return its `items`.

    `items` is reallocated at twice the required size when it is full.
    """
    offsets[index + 1] = offsets[index] + len(entries)
    if offsets[index + 1] > len(items):
        larger = np.empty(2 * offsets[index + 1], ENTRY)
        copy_entries(items[: offsets[index]], larger)
        items = larger
    copy_entries(entries, items[offsets[index] :])
    return items


def list_shared_columns(first: Entries, second: Entries) -> Entries:
    """Return the columns that two W have in common, each with the smaller weight, by descending weight."""
    _, first_indexes, second_indexes = np.intersect1d(
        first["row"], second["row"], assume_unique=True, return_indices=True
    )
    shared: Entries = first[first_indexes]
    shared["value"] = np.minimum(shared["value"], second["value"][second_indexes])
    return shared[np.argsort(-shared["value"], kind="stable")]
