"""MATLAB files of versions 5 to 7.3, as the same plain values.

SciPy reads versions 5 to 7, but it decompresses without a limit and trusts a file's type codes and sizes, so
that a corrupt file can crash it. The structure is therefore validated first. Such a file is a 128-byte header
and data elements, each a type, a size and its content. The content of a matrix is further elements: flags,
shape, name and values. Version 7.3 is HDF5.
"""

import io
import math
import struct
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from nearkin.formats import hdf5
from nearkin.formats.arrays import MIN_MAPPED_BYTES, map_bytes
from nearkin.formats.file_validation import (
    UnpackBudget,
    check_depth,
    read_head,
    translate_read_errors,
    validate_file,
)

_HEADER_SIZE = 128
_MATRIX, _COMPRESSED = 14, 15
_NUMERIC_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_VALUE_TYPES = frozenset({*_NUMERIC_DTYPES, 16, 17, 18})
_NUMERIC_CLASSES = range(6, 16)
_CELL, _STRUCT, _OBJECT, _CHAR, _SPARSE, _FUNCTION, _OPAQUE = 1, 2, 3, 4, 5, 16, 17
_COMPLEX_FLAG = 0x800
_CHUNK_SIZE = 1 << 16


def read_mat(path: Path) -> dict[str, Any]:
    """Read the variables of a .mat file.

    Numbers are arrays of two or more axes, in MATLAB's orientation. One struct is a dict; struct arrays and
    cells are flat lists, in MATLAB's order. Text is a str, or a list of them for a char matrix. Sparse
    matrices, objects and function handles are None.
    """
    validate_file(path)
    head = read_head(path)
    with translate_read_errors(path, "a MATLAB file"):
        if hdf5.MAGIC in (head[:8], head[512:520]):
            return _read_v73(path)
        if head[126:128] not in (b"IM", b"MI"):
            raise ValueError("it has no MATLAB header; save it with -v7 or -v7.3")
        return _read_v5(path, "<" if head[126:128] == b"IM" else ">")


def _read_v73(path: Path) -> dict[str, Any]:
    budget = UnpackBudget(path)
    with hdf5.open_hdf5(path) as file:
        variables = hdf5.iter_children(path, file)
        return {name: _convert_hdf5_node(node, budget, 1) for name, node in variables if name[0] != "#"}


def _convert_hdf5_node(node: hdf5.Node, budget: UnpackBudget, depth: int) -> Any:
    """Read a variable of version 7.3, which has its axes reversed and MATLAB's class in an attribute."""
    path = budget.path
    check_depth(path, depth)
    matlab_class = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
    if "MATLAB_sparse" in node.attrs or "MATLAB_object_decode" in node.attrs:
        return None
    if hdf5.is_group(node):
        budget.consume(hdf5.BYTES_PER_NODE)
        fields = dict(hdf5.iter_children(path, node))
        values = {name: _convert_hdf5_node(field, budget, depth + 1) for name, field in fields.items()}
        # The fields of a struct array are lists of references that have no class.
        if fields and all(
            isinstance(values[name], list) and "MATLAB_class" not in field.attrs
            for name, field in fields.items()
        ):
            return _unwrap_single(
                [dict(zip(values, item, strict=True)) for item in zip(*values.values(), strict=True)]
            )
        return values
    if node.attrs.get("MATLAB_empty"):
        return {"char": "", "cell": [], "struct": []}.get(matlab_class, np.empty((0, 0)))
    array = hdf5.read_dataset(node, budget)
    if array.dtype.hasobject:
        file = node.file
        targets = (hdf5.validate_node(path, file[reference]) for reference in array.ravel())
        return [_convert_hdf5_node(target, budget, depth + 1) for target in targets]
    if matlab_class == "char":
        rows = np.atleast_2d(array.T)
        return _convert_char_rows([row.astype("<u2").tobytes().decode("utf-16-le") for row in rows])
    return array.T


def _read_v5(path: Path, byte_order: str) -> dict[str, Any]:
    """Validate every variable. Large real matrices are returned as views, and SciPy reads the rest."""
    from scipy.io import loadmat

    budget, content = UnpackBudget(path), map_bytes(path)
    large_matrices: dict[str, np.ndarray] = {}
    scipy_parts, offset = [content[:_HEADER_SIZE].data], _HEADER_SIZE
    while offset < len(content):
        tag = content[offset : offset + 8].tobytes().ljust(8, b"\xff")
        element_type, size = struct.unpack(byte_order + "II", tag)
        element, offset = content[offset : offset + 8 + size], offset + 8 + size
        if offset > len(content):
            raise ValueError("it is truncated")
        if element_type == _COMPRESSED:
            element = _decompress_element(element[8:].data, budget)
        (element_type, matrix), *extra_elements = _split_elements(element.data, byte_order)
        if extra_elements or element_type != _MATRIX:
            raise ValueError("a variable is not a matrix")
        _validate_matrix(matrix, byte_order, budget, 1)
        if large_matrix := _get_large_matrix(element, byte_order):
            large_matrices |= large_matrix
        else:
            scipy_parts.append(element.data)
    with warnings.catch_warnings(action="ignore"):
        variables = loadmat(io.BytesIO(b"".join(scipy_parts)))
    return large_matrices | {
        name: _convert_scipy_value(value) for name, value in variables.items() if not name.startswith("__")
    }


def _decompress_element(compressed: memoryview, budget: UnpackBudget) -> np.ndarray:
    decompressor, content = zlib.decompressobj(), bytearray()
    for start in range(0, len(compressed), _CHUNK_SIZE):
        chunk = decompressor.decompress(compressed[start : start + _CHUNK_SIZE])
        budget.consume(len(chunk))
        content += chunk
    return np.frombuffer(content, np.uint8)


def _get_large_matrix(element: np.ndarray, byte_order: str) -> dict[str, np.ndarray]:
    """Return a large real matrix, by name, as a view of its element. SciPy would copy it."""
    parts = _split_elements(element[8:].data, byte_order)
    if len(element) < MIN_MAPPED_BYTES or len(parts) != 4:
        return {}
    (_, flags), (_, shape), (_, name), (value_type, values) = parts
    matlab_class = struct.unpack(byte_order + "II", flags)[0] & 0xFF
    if matlab_class not in _NUMERIC_CLASSES or value_type not in _NUMERIC_DTYPES:
        return {}
    start = np.frombuffer(values, np.uint8).ctypes.data - element.ctypes.data
    array = element[start : start + len(values)].view(byte_order + _NUMERIC_DTYPES[value_type])
    return {bytes(name).decode(): array.reshape(np.frombuffer(shape, byte_order + "u4"), order="F")}


def _split_elements(content: memoryview, byte_order: str) -> list[tuple[int, memoryview]]:
    """List each element's type and content. In one of up to 4 bytes, the size and the type share a word."""
    elements, offset, tag = [], 0, struct.Struct(byte_order + "II")
    while offset < len(content):
        element_type, size = tag.unpack_from(content, offset)
        start, end = offset + 8, offset + 8 + size + -size % 8
        if element_type >> 16:
            element_type, size, start, end = element_type & 0xFFFF, element_type >> 16, offset + 4, offset + 8
        if start + size > min(len(content), end) or (
            element_type != _MATRIX and element_type not in _VALUE_TYPES
        ):
            raise ValueError("an element has an invalid type or size")
        elements.append((element_type, content[start : start + size]))
        offset = end
    return elements


def _validate_matrix(content: memoryview, byte_order: str, budget: UnpackBudget, depth: int) -> None:
    """Check that a matrix has exactly the elements that SciPy will read, given its class and shape."""
    check_depth(budget.path, depth)
    elements = _split_elements(content, byte_order)
    if not elements:
        return
    values = [part for element_type, part in elements if element_type != _MATRIX]
    matrices = [part for element_type, part in elements[len(values) :] if element_type == _MATRIX]
    flags, _ = struct.unpack(byte_order + "II", values[0])
    matlab_class, is_complex = flags & 0xFF, bool(flags & _COMPLEX_FLAG)
    if matlab_class == _OPAQUE:
        expected_counts = 4, 1
    else:
        shape = struct.unpack(f"{byte_order}{len(values[1]) // 4}I", values[1])
        item_count = math.prod(shape)
        if len(shape) < 2:
            raise ValueError("a matrix has no shape")
        if matlab_class in (_STRUCT, _OBJECT):
            (name_length,) = struct.unpack(byte_order + "I", values[-2])
            field_count = len(values[-1]) // max(name_length, 1)
            expected_counts = 5 + (matlab_class == _OBJECT), item_count * field_count
        else:
            counts = {_CELL: (3, item_count), _CHAR: (4, 0), _SPARSE: (6 + is_complex, 0), _FUNCTION: (3, 1)}
            expected_counts = counts.get(matlab_class, (4 + is_complex, 0))
        if matlab_class != _SPARSE and item_count > len(content):
            budget.consume(64 * item_count)
    if (len(values), len(matrices)) != expected_counts or len(values) + len(matrices) != len(elements):
        raise ValueError("a matrix does not have the elements that its class and shape require")
    for matrix in matrices:
        _validate_matrix(matrix, byte_order, budget, depth + 1)


def _convert_scipy_value(value: object) -> Any:
    if type(value) is not np.ndarray:
        return None
    if names := value.dtype.names:
        return _unwrap_single(
            [{name: _convert_scipy_value(item[name]) for name in names} for item in value.ravel("F")]
        )
    if value.dtype.hasobject:
        return [_convert_scipy_value(item) for item in value.ravel("F")]
    if value.dtype.kind == "U":
        return _convert_char_rows(value.ravel().tolist())
    return value


def _convert_char_rows(rows: list[str]) -> str | list[str]:
    """Return one row as a str, and the rows of a char matrix without their padding."""
    return [row.rstrip(" ") for row in rows] if len(rows) > 1 else "".join(rows)


def _unwrap_single[T](items: list[T]) -> T | list[T]:
    return items[0] if len(items) == 1 else items
