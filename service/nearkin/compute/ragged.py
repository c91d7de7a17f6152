"""Ragged arrays of (row, value) entries with copy-on-write updates, and the array helpers that they need."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core import Floats, Offsets, Rows
from nearkin.kernels import inline_kernel, kernel

ENTRY = np.dtype([("row", np.int32), ("value", np.float32)])
type Entries = NDArray[Any]
"""An array of `ENTRY`. A *table* is a 2-D one whose short rows are padded with row −1."""

_MAX_RESERVED_ENTRIES = 1 << 22
_MAX_CACHED_BUFFER_SIZE = 1 << 22

_thread_buffers = threading.local()


def as_readonly[A: NDArray[Any]](array: A) -> A:
    """Return a read-only view. Numba compiles separate code for writable and for read-only arrays."""
    view = array.view()
    view.setflags(write=False)
    return view


def make_entries(rows: NDArray[Any], values: NDArray[Any] | float) -> Entries:
    """Pair `rows` with `values`."""
    entries = np.empty(rows.shape, ENTRY)
    entries["row"], entries["value"] = rows, values
    return entries


def append_amortized[A: NDArray[Any]](array: A, appended: A, capacity: int = 0) -> A:
    """Return the concatenation of `array` and `appended`, in the unused capacity behind `array` if it fits.

    Holders of `array` never read past its end, so they see no change. Only the newest view may be extended.
    A new buffer has at least `capacity` elements, and uses memory only as it is filled.
    """
    size = len(array) + len(appended)
    buffer = array.base
    if not isinstance(buffer, np.ndarray) or buffer.shape[1:] != appended.shape[1:] or len(buffer) < size:
        buffer = np.empty((max(2 * size, capacity), *appended.shape[1:]), appended.dtype)
        if len(array):
            buffer[: len(array)] = array
    buffer[len(array) : size] = appended
    return as_readonly(buffer[:size])  # type: ignore[return-value]


def get_zeroed_buffer(size: int) -> Floats:
    """Return this thread's array of at least `size` zeros. The caller must restore the zeros."""
    zeros: Floats | None = getattr(_thread_buffers, "zeros", None)
    if zeros is None or len(zeros) < size:
        zeros = _thread_buffers.zeros = np.zeros(size + size // 4, np.float32)
    return zeros


def get_work_buffer(name: str, row_count: int, column_count: int) -> Floats:
    """Return this thread's uninitialized float32 array `name`, valid until the next call for that name.

    A new array of some megabytes costs a page fault for each 4 kB, as much as the arithmetic on it.
    The buffer is also aligned to a cache line, which makes matrix products a fifth faster.
    """
    size = row_count * column_count
    buffer: Floats | None = getattr(_thread_buffers, name, None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size + 16, np.float32)
        buffer = buffer[-buffer.ctypes.data % 64 // 4 :]
        if size <= _MAX_CACHED_BUFFER_SIZE:
            setattr(_thread_buffers, name, buffer)
    return buffer[:size].reshape(row_count, column_count)


_NO_SLOTS = as_readonly(np.empty(0, np.int32))
_NO_OFFSETS = as_readonly(np.zeros(1, np.int64))
_NO_ENTRIES = as_readonly(np.empty(0, ENTRY))


class RaggedArray(NamedTuple):
    """One list of entries for each row.

    List i is `items[offsets[i]:offsets[i + 1]]`, unless `slots[i]` is the index of a newer one in the patch.
    """

    offsets: Offsets
    items: Entries
    slots: Rows = _NO_SLOTS
    patch_offsets: Offsets = _NO_OFFSETS
    patch_items: Entries = _NO_ENTRIES

    @classmethod
    def from_arrays(cls, offsets: Offsets, items: Entries) -> RaggedArray:
        """Wrap `offsets` and `items`, without a patch."""
        return cls(as_readonly(offsets), as_readonly(items))

    @classmethod
    def create_empty(cls) -> RaggedArray:
        """Return an array of zero lists."""
        return cls(_NO_OFFSETS, _NO_ENTRIES)

    @classmethod
    def from_table(cls, table: Entries) -> RaggedArray:
        """Convert an (n, k) table, dropping its padding."""
        row_count, width = table.shape
        if not table.size or table["row"][:, -1].min() >= 0:
            return cls.from_arrays(np.arange(row_count + 1) * width, table.reshape(-1))
        is_present = table["row"] >= 0
        return cls.from_arrays(np.concatenate([[0], is_present.sum(axis=1).cumsum()]), table[is_present])

    @classmethod
    def concatenate(cls, parts: Sequence[tuple[Offsets, Entries]]) -> RaggedArray:
        """Concatenate the lists of several (offsets, items) pairs."""
        if not parts:
            return cls.create_empty()
        if len(parts) == 1:
            return cls.from_arrays(*parts[0])
        lengths = np.concatenate([[0], *(np.diff(offsets) for offsets, _ in parts)])
        return cls.from_arrays(lengths.cumsum(), np.concatenate([items for _, items in parts]))

    def copy_list(self, row: int) -> Entries:
        """Return a copy of the list of `row`."""
        return _copy_lists(self, np.array([row], np.int32))[1]

    def select_rows(self, rows: Rows) -> RaggedArray:
        """Return a copy of the lists of `rows`, without a patch."""
        return RaggedArray.from_arrays(*_copy_lists(self, rows))

    def replace_lists(self, rows: Rows, lists: RaggedArray, row_count: int) -> RaggedArray:
        """Return a new version with `row_count` lists, in which list `rows[i]` is list i of `lists`."""
        first_slot = len(self.patch_offsets) - 1
        slots = np.empty(row_count, np.int32)
        slots[: len(self.slots)] = self.slots
        slots[len(self.slots) :] = -1
        slots[rows] = np.arange(first_slot, first_slot + len(rows), dtype=np.int32)
        offsets = append_amortized(self.patch_offsets, lists.offsets[1:] + self.patch_offsets[-1])
        # Replaced lists accumulate in the patch. At this size, merging it costs no more than writing it did.
        max_patch_size = 2 * len(self.items) + 100_000
        capacity = min(max_patch_size + max_patch_size // 8, _MAX_RESERVED_ENTRIES)
        items = append_amortized(self.patch_items, lists.items, capacity)
        patched = RaggedArray(self.offsets, self.items, as_readonly(slots), offsets, items)
        if len(items) > max_patch_size:
            return patched.select_rows(np.arange(row_count, dtype=np.int32))
        return patched


@kernel
def wrap_ragged(parts: tuple[Offsets, Entries]) -> RaggedArray:
    """Wrap (offsets, items) inside a kernel, as `RaggedArray.from_arrays` does outside."""
    offsets, items = parts
    # A kernel can make an array read-only only by unifying its type with that of a read-only one.
    return RaggedArray(
        offsets if len(offsets) else _NO_OFFSETS,
        items if len(items) else _NO_ENTRIES,
        _NO_SLOTS,
        _NO_OFFSETS,
        _NO_ENTRIES,
    )


@inline_kernel
def get_list(lists: RaggedArray, row: int | np.integer) -> Entries:
    """Return a view of the list of `row` inside a kernel. A row past the last has an empty list."""
    index = np.uint32(row)
    if index < len(lists.slots) and lists.slots[index] >= 0:
        slot = lists.slots[index]
        return lists.patch_items[lists.patch_offsets[slot] : lists.patch_offsets[slot + 1]]
    if index + 1 < len(lists.offsets):
        return lists.items[lists.offsets[index] : lists.offsets[np.uint32(index + 1)]]
    return lists.items[:0]


@inline_kernel
def set_entry(
    entries: Entries, index: int | np.integer, row: int | np.integer, value: float | np.floating
) -> None:
    """Write one entry. With an unsigned index, numba omits its check for a negative one."""
    entries[np.uint64(index)].row = row
    entries[np.uint64(index)].value = value


@kernel
def _copy_lists(lists: RaggedArray, rows: Rows) -> tuple[Offsets, Entries]:
    offsets = np.zeros(len(rows) + 1, np.int64)
    for i in range(len(rows)):
        offsets[i + 1] = offsets[i] + len(get_list(lists, rows[i]))
    items = np.empty(offsets[-1], ENTRY)
    for i in range(len(rows)):
        for j, entry in enumerate(get_list(lists, rows[i])):
            set_entry(items, offsets[i] + j, entry.row, entry.value)
    return offsets, items


@kernel
def transpose_into(lists: RaggedArray, column_count: int, out: Entries) -> Offsets:
    """Sort the entries of unpatched `lists` by column into `out`, and return each column's offset.

    The entry (column, value) in the list of a row becomes (row, value) in the list of that column.
    """
    offsets = np.zeros(column_count + 1, np.int64)
    for entry in lists.items:
        offsets[entry.row + 1] += 1
    ends = np.zeros(column_count, np.int64)
    for column in range(column_count):
        ends[column] = offsets[column]
        offsets[column + 1] += offsets[column]
    for row in range(len(lists.offsets) - 1):
        for entry in lists.items[lists.offsets[row] : lists.offsets[row + 1]]:
            set_entry(out, ends[entry.row], row, entry.value)
            ends[entry.row] += 1
    return offsets
