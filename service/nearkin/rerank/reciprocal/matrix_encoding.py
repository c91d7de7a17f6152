"""k-reciprocal encoding from distance matrices, with the steps of the authors' code as torchreid has them.

Those steps differ from the other encodings in this package. Distances are squared first, and read down the
columns, since the matrices need not be symmetric. Reciprocity is membership in both lists, an item need not
be first in its own list, Eq. 4 is strict, and k2 may exceed k1.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.chunks import ChunkRunner
from nearkin.compute.parallel import map_in_threads, split_for_threads, split_range
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, get_zeroed_buffer, set_entry
from nearkin.compute.top_k import create_heaps, drain_heaps, push_block_columns, push_block_rows
from nearkin.core import Doubles, Floats, Offsets, Rows
from nearkin.errors import InputError
from nearkin.kernels import kernel, no_alloc_kernel
from nearkin.rerank.reciprocal.item_encoding import (
    FullWriter,
    ListArrays,
    compute_item_averages,
    compute_scales,
)
from nearkin.rerank.reciprocal.steps import (
    InvertedIndex,
    append_list,
    convert_to_weights,
    copy_entries,
    count_max_members,
    expand_set,
    halve_k1,
)

_BLOCK_VALUES = 1 << 18
"""The distances that are squared at a time: few enough to stay in the CPU cache."""


class BlockMatrix:
    """The distances among all members of a set, as three matrices. Items come first, and then queries."""

    def __init__(
        self, query_gallery: NDArray[Any], query_query: NDArray[Any], gallery_gallery: NDArray[Any]
    ) -> None:
        self.query_count, self.item_count = query_gallery.shape
        self.size = self.query_count + self.item_count
        self._blocks = (
            ("g_g", gallery_gallery, 0, 0),
            ("q_g", query_gallery.T, 0, self.item_count),
            ("q_g", query_gallery, self.item_count, 0),
            ("q_q", query_query, self.item_count, self.item_count),
        )
        """Each block's argument name, values, first row and first column."""

    def find_nearest(self, k: int) -> tuple[Entries, Doubles]:
        """Return the `k` smallest squared distances in each column with their rows, and the largest."""
        heaps, maxima = create_heaps(self.size, k), np.zeros(self.size, np.float32)
        members = np.arange(self.size, dtype=np.int32)

        def scan_columns(name: str, values: NDArray[Any], rows: Rows, columns: Rows) -> None:
            # A transposed matrix is read along its contiguous axis.
            is_transposed = abs(values.strides[0]) < abs(values.strides[1])
            if is_transposed:
                values = values.T
            for chunk in split_range(len(values), max(_BLOCK_VALUES // values.shape[1], 1)):
                with np.errstate(over="ignore"):
                    block = np.square(values[chunk], dtype=np.result_type(values, np.float32), order="C")
                    block = block.astype(np.float32, copy=False)
                block_maxima = block.max(axis=int(is_transposed))
                if not np.isfinite(block_maxima).all():
                    raise InputError(f"{name} has NaN, infinity or a value whose square overflows float32")
                owners = columns[chunk] if is_transposed else columns
                owner_maxima = maxima[owners[0] : owners[-1] + 1]
                np.maximum(owner_maxima, block_maxima, out=owner_maxima)
                if is_transposed:
                    push_block_rows(block, owners, rows, heaps)
                else:
                    push_block_columns(block, rows[chunk], owners, heaps)

        for name, values, first_row, first_column in self._blocks:
            rows, columns = members[first_row:][: values.shape[0]], members[first_column:][: values.shape[1]]
            tasks = [
                (name, values[:, part], rows, columns[part])
                for part in split_for_threads(len(columns), 4096, 256)
            ]
            map_in_threads(lambda task: scan_columns(*task), tasks)
        return drain_heaps(heaps), maxima.astype(np.float64)

    def get_squares(self, rows: Rows, columns: Rows) -> Floats:
        """Return the squared distance at each pair of `rows` and `columns`."""
        squares = np.empty(len(rows), np.float32)
        for _, values, first_row, first_column in self._blocks:
            block_rows, block_columns = rows - first_row, columns - first_column
            mask = (block_rows >= 0) & (block_rows < values.shape[0])
            mask &= (block_columns >= 0) & (block_columns < values.shape[1])
            squares[mask] = np.square(values[block_rows[mask], block_columns[mask]], dtype=np.float64)
        return squares


def encode_matrix(matrix: BlockMatrix, k1: int, k2: int) -> tuple[InvertedIndex, Doubles]:
    """Return the W of all members of `matrix`, and their scales."""
    size = matrix.size
    table, maxima = matrix.find_nearest(min(max(k1 + 1, k2), size))
    scales = compute_scales(maxima, 0.0)
    half_sets = RaggedArray.from_arrays(*_find_mutual_sets(table, halve_k1(k1) + 1))
    offsets, entries = _expand_sets(*_find_mutual_sets(table, k1 + 1), half_sets, k1, get_zeroed_buffer(size))
    owners = np.arange(size, dtype=np.int32).repeat(np.diff(offsets))
    entries["value"] = matrix.get_squares(entries["row"], owners)
    _convert_sets_to_weights(offsets, entries, scales)

    neighbours, weights = RaggedArray.from_table(table), RaggedArray.from_arrays(offsets, entries)

    def average_weights(rows: Rows) -> ListArrays:
        if k2 == 1:  # W is the member's own V, even if it is not first in its list.
            return weights.select_rows(rows)[:2]
        return compute_item_averages(neighbours, weights, rows, k2, get_zeroed_buffer(size))

    return FullWriter(ChunkRunner(), size).write_inverted_index("", average_weights), scales


@kernel
def _find_mutual_sets(table: Entries, length: int) -> ListArrays:
    """Eq. 3: for each member, return those among its first `length` that have it among theirs."""
    length = min(length, table.shape[1])
    offsets, out, count = np.zeros(len(table) + 1, np.int64), np.empty(len(table) * length + 1, ENTRY), 0
    for member in range(len(table)):
        for entry in table[member, :length]:
            is_mutual = False
            for rank in range(length):
                is_mutual |= table[entry.row, rank].row == member
            set_entry(out, count, entry.row, 0)
            count += is_mutual
        offsets[member + 1] = count
    return offsets, out[:count]


@kernel
def _expand_sets(
    offsets: Offsets, entries: Entries, half_sets: RaggedArray, k1: int, marks: Floats
) -> ListArrays:
    """Eq. 4: return R* for each set R in `offsets` and `entries`."""
    size = len(offsets) - 1
    members = np.empty(min(count_max_members(k1), size + 1), ENTRY)
    expanded_offsets, expanded = np.zeros(size + 1, np.int64), np.empty(0, ENTRY)
    for i in range(size):
        count = copy_entries(entries[offsets[i] : offsets[i + 1]], members)
        count = expand_set(half_sets, members, count, np.bool_(True), marks)
        expanded = append_list(expanded, expanded_offsets, i, members[:count])
    return expanded_offsets, expanded[: expanded_offsets[-1]]


@no_alloc_kernel
def _convert_sets_to_weights(offsets: Offsets, entries: Entries, scales: Doubles) -> None:
    # No entry has this row, so a member's weight for itself follows from the matrix's diagonal.
    absent_row = np.int32(len(scales))
    for i in range(len(scales)):
        convert_to_weights(entries[offsets[i] : offsets[i + 1]], absent_row, 0.0, scales[i])
