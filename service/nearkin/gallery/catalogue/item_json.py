"""The ids and metadata of many rows as one JSON array, with no Python step for each row.

One call of the JSON parser then creates all their Python objects, and a response needs no parsing at all.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.intrinsics import prefetch
from nearkin.core import Offsets, Rows
from nearkin.kernels import inline_kernel, internal_kernel, kernel

type Bytes = NDArray[np.uint8]

_SEPARATOR = b",\n"
"""Compact JSON has no line feed, so this occurs only between the elements of the array."""
_QUOTE, _BACKSLASH, _SPACE, _OPENING_BRACKET, _CLOSING_BRACKET = b'"\\ []'
_ESCAPE_PREFIX, _HEX_DIGITS = b"\\u00", b"0123456789abcdef"
_ESCAPE_LENGTH = len(_ESCAPE_PREFIX) + 2


def split_elements(array_json: bytes) -> list[bytes]:
    """Return the JSON of each element of an array from `serialize_items` or `join_elements`."""
    return array_json[1:-1].split(_SEPARATOR) if len(array_json) > 2 else []


def join_elements(elements: list[bytes]) -> bytes:
    """Return the array of `elements`, in the form of `serialize_items`."""
    return b"[%b]" % _SEPARATOR.join(elements)


@kernel
def serialize_items(
    ids: Bytes, id_offsets: Offsets, metadata: Bytes, metadata_offsets: Offsets, rows: Rows, ids_only: bool
) -> Bytes:
    """Return a JSON array with each row's id and then its metadata.

    A row past the end has empty ones, and trailing rows of −1 are omitted.
    """
    while len(rows) and rows[-1] < 0:
        rows = rows[:-1]
    capacity = 2
    for row in rows:
        capacity += _ESCAPE_LENGTH * (_prefetch_string(ids, id_offsets, row) + 1)
        if not ids_only:
            capacity += _prefetch_string(metadata, metadata_offsets, row)
    out = np.empty(capacity, np.uint8)
    out[0], size = _OPENING_BRACKET, np.int64(1)
    for index, row in enumerate(rows):
        if index:
            size = _append_bytes(_SEPARATOR, out, size)
        size = _append_quoted(_get_string(ids, id_offsets, row), out, size)
        if not ids_only:
            size = _append_bytes(_SEPARATOR, out, size)
            size = _append_bytes(_get_string(metadata, metadata_offsets, row), out, size)
    out[size] = _CLOSING_BRACKET
    return out[: size + 1]


@inline_kernel
def _get_string(data: Bytes, offsets: Offsets, row: np.int32) -> Bytes:
    return data[offsets[row] : offsets[row + 1]] if row + 1 < len(offsets) else data[:0]


@internal_kernel
def _prefetch_string(data: Bytes, offsets: Offsets, row: np.int32) -> int:
    """Start loading the string of `row`, and return its length."""
    string = _get_string(data, offsets, row)
    prefetch(string)
    return len(string)


@internal_kernel
def _append_bytes(data: Bytes | bytes, out: Bytes, size: np.int64) -> np.int64:
    for index in range(len(data)):
        out[np.uint64(size + index)] = data[index]
    return size + len(data)


@internal_kernel
def _append_quoted(text: Bytes, out: Bytes, size: np.int64) -> np.int64:
    """Append UTF-8 `text` to `out[:size]` as a JSON string, and return the new size."""
    out[size] = _QUOTE
    size += 1
    for byte in text:
        if byte >= _SPACE and byte != _QUOTE and byte != _BACKSLASH:
            out[np.uint64(size)] = byte
            size += 1
        else:
            size = _append_bytes(_ESCAPE_PREFIX, out, size) + 2
            out[size - 2], out[size - 1] = _HEX_DIGITS[byte >> 4], _HEX_DIGITS[byte & 15]
    out[size] = _QUOTE
    return size + 1
