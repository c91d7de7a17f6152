"""Formats that are a header and raw numbers: .npy, .npz, safetensors, TEXMEX and Big ANN.

They are memory-mapped. NumPy cannot map a member of a .npz, and the safetensors package copies each tensor,
so for those two this module finds the offset itself.
"""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from nearkin.errors import InputError
from nearkin.formats.archives import open_zip
from nearkin.formats.json_files import parse_json
from nearkin.formats.pickles import parse_pickle

TEXMEX_DTYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
BIG_ANN_DTYPES = {".fbin": "<f4", ".f16bin": "<f2", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1"}

MIN_MAPPED_BYTES = 1 << 20
"""Smaller arrays of a MATLAB or HDF5 file are read: there can be thousands, and a map holds a descriptor."""

_SAFETENSORS_DTYPES = {
    "BF16": "<u2",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class LazyArray:
    """An array of a container file that is read only if it is selected."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]


def load_array(array: np.ndarray | LazyArray) -> np.ndarray:
    """Return the values of an array of a container file."""
    return array.load() if isinstance(array, LazyArray) else array


def map_array(path: Path, dtype: np.dtype, shape: tuple[int, ...], offset: int) -> np.ndarray:
    """Memory-map the read-only array that starts at byte `offset` of a file."""
    if min(offset, *shape, 0) < 0:
        raise ValueError("an array has an invalid shape or offset")
    end, file_size = offset + math.prod(shape) * dtype.itemsize, path.stat().st_size
    if end > file_size:
        raise ValueError(f"it is truncated, with {file_size:,} of {end:,} bytes")
    return map_bytes(path)[offset:end].view(dtype).reshape(shape)


def map_bytes(path: Path) -> np.ndarray:
    """Memory-map a whole file as read-only bytes."""
    return np.memmap(path, np.uint8, "r")


def get_member_bytes(content: np.ndarray, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Return the bytes of a zip member: a view of the archive's mapped `content`, unless it is compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return np.frombuffer(archive.read(member), np.uint8)
    # The member follows its local header: 30 bytes, which end in the lengths of a name and an extra field.
    name_length, extra_length = struct.unpack_from("<HH", content.data, member.header_offset + 26)
    start = member.header_offset + 30 + name_length + extra_length
    member_bytes = content[start : start + member.file_size]
    if zlib.crc32(member_bytes.data) != member.CRC:
        raise ValueError(f"the checksum of {member.filename} is wrong")
    return member_bytes


def convert_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Convert the uint16 bit patterns of bfloat16 values to float32, whose upper halves they are."""
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)


def read_npy(path: Path) -> np.ndarray:
    """Memory-map a .npy file."""
    try:
        array: np.ndarray = npy.open_memmap(path, "r")
    except ValueError as error:
        if "Python objects" not in str(error):
            cause = str(error).replace("mmap length is greater than file size", "it is truncated")
            raise ValueError(cause) from error
        raise InputError(
            f"{path.name} holds pickled Python objects; save an array of numbers or text, "
            "as np.stack(vectors) or ids.astype(str) gives"
        ) from error
    return array


def read_npz(path: Path) -> dict[str, LazyArray]:
    """List the arrays of a .npz file by name."""
    arrays = {}
    with open_zip(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    shape, _, dtype = _read_npy_header(file)
                name = member.filename.removesuffix(".npy")
                arrays[name] = LazyArray(shape, dtype, partial(_load_npz_member, path, member))
    return arrays


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _load_npz_member(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, is_fortran_order, dtype = _read_npy_header(file)
        header_size = file.tell()
        if dtype.hasobject:
            return np.asarray(parse_pickle(file.read(member.file_size), path))
        if header_size + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"the size of {member.filename} does not match its shape")
        if member.compress_type != zipfile.ZIP_STORED:
            file.seek(0)
            return npy.read_array(file)
        values = get_member_bytes(map_bytes(path), archive, member)[header_size:].view(dtype)
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def read_safetensors(path: Path) -> dict[str, LazyArray | None]:
    """List the tensors of a safetensors file by name. A tensor of an unsupported type is None."""
    header_size = int(map_array(path, np.dtype("<u8"), (1,), 0)[0])
    header = parse_json(map_array(path, np.dtype("u1"), (header_size,), 8).tobytes().decode(), path)
    header.pop("__metadata__", None)
    arrays: dict[str, LazyArray | None] = dict.fromkeys(header)
    for name, tensor in header.items():
        if tensor["dtype"] in _SAFETENSORS_DTYPES:
            dtype, shape = np.dtype(_SAFETENSORS_DTYPES[tensor["dtype"]]), tuple(map(int, tensor["shape"]))
            arrays[name] = LazyArray(shape, dtype, partial(_load_safetensor, path, tensor, 8 + header_size))
    return arrays


def _load_safetensor(path: Path, tensor: dict[str, Any], data_offset: int) -> np.ndarray:
    start, stop = tensor["data_offsets"]
    dtype = np.dtype(_SAFETENSORS_DTYPES[tensor["dtype"]])
    values = map_array(path, dtype, tuple(tensor["shape"]), data_offset + start)
    if start < 0 or stop - start != values.nbytes:
        raise ValueError("the size of a tensor does not match its shape")
    return convert_bfloat16(values) if tensor["dtype"] == "BF16" else values


def read_texmex(path: Path) -> np.ndarray:
    """Memory-map a TEXMEX file, in which each vector is its dimension as an int32, then its values."""
    dtype, file_size = np.dtype(TEXMEX_DTYPES[path.suffix.lower()]), path.stat().st_size
    dimension = int(map_array(path, np.dtype("<i4"), (1,), 0)[0])
    record_size = 4 + dimension * dtype.itemsize
    if dimension < 1 or file_size % record_size:
        raise ValueError(
            f"its {file_size:,} bytes are not whole vectors of the {dimension:,} values it starts with"
        )
    records = map_bytes(path).reshape(-1, record_size)
    invalid_rows = np.flatnonzero(records[:, :4].view("<i4") != dimension)
    if invalid_rows.size:
        raise ValueError(f"row {invalid_rows[0]} does not have the {dimension} values of row 0")
    return records[:, 4:].view(dtype)


def read_big_ann(path: Path) -> np.ndarray:
    """Memory-map a file of the Big ANN benchmarks: the row and column counts as uint32, then the values."""
    suffix = path.suffix.lower()
    row_count, column_count = map_array(path, np.dtype("<u4"), (2,), 0).tolist()
    values = map_array(path, np.dtype(BIG_ANN_DTYPES[suffix]), (row_count, column_count), 8)
    trailing_size = path.stat().st_size - 8 - values.nbytes
    # In ground truth, a distance may follow for each neighbour.
    if not values.size or (trailing_size and (suffix, trailing_size) != (".ibin", values.nbytes)):
        raise ValueError(
            f"its size does not match the {row_count:,} x {column_count:,} values that its header states"
        )
    return values
