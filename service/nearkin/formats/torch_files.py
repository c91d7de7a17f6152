"""Files of `torch.save`, read without PyTorch and without running anything that they name.

Such a file is a pickle whose tensors refer to storages of raw numbers. Since PyTorch 1.6 the pickle and the
storages are members of a zip archive. In the legacy format, the storages follow the pickle.
"""

import io
import mmap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from nearkin.formats.archives import open_zip
from nearkin.formats.arrays import convert_bfloat16, get_member_bytes, map_bytes
from nearkin.formats.file_validation import read_head
from nearkin.formats.pickles import (
    CallPlaceholder,
    GlobalPlaceholder,
    PlaceholderResolver,
    RestrictedUnpickler,
)

_STORAGE_DTYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": "<u2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
_DTYPE_NAMES = {
    "bool",
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
}
_FUNCTION_NAMES = {"_rebuild_tensor_v2", "_rebuild_parameter", "Size", "device"}
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


def read_torch(path: Path) -> Any:
    """Read a file of `torch.save`, or a plain pickle, with a memory-mapped NumPy array for each tensor.

    A `torch.Size` becomes a tuple, and a dtype or a device its name.
    """
    if read_head(path).startswith(b"PK"):
        return _read_zip_format(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        document = _TensorUnpickler(stream, path).load()
        if document == _LEGACY_MAGIC_NUMBER:
            return _read_legacy_format(path, stream)
        no_storages: dict[str, np.ndarray] = {}
        return _TensorResolver(path, no_storages.__getitem__).resolve(document, 0)


def _read_zip_format(path: Path) -> Any:
    content = map_bytes(path)
    with open_zip(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise ValueError("it is a zip archive without tensors")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        document = _TensorUnpickler(io.BytesIO(archive.read(members["data.pkl"])), path).load()
        get_storage = cache(lambda key: get_member_bytes(content, archive, members[f"data/{key}"]))
        return _TensorResolver(path, get_storage).resolve(document, 0)


def _read_legacy_format(path: Path, stream: mmap.mmap) -> Any:
    """Read what follows the magic number: four more pickles, then each storage's length and values."""
    unpicklers = [_TensorUnpickler(stream, path) for _ in range(4)]
    _version, _system_info, document, keys = [unpickler.load() for unpickler in unpicklers]
    content, start, storages = map_bytes(path), stream.tell(), {}
    for key in keys:
        value_count = int.from_bytes(content[start : start + 8].tobytes(), "little")
        dtype = np.dtype(_STORAGE_DTYPES[unpicklers[2].storage_types[key]])
        stop = start + 8 + value_count * dtype.itemsize
        storages[key], start = content[start + 8 : stop], stop
    return _TensorResolver(path, storages.__getitem__).resolve(document, 0)


class _TensorUnpickler(RestrictedUnpickler):
    allowed_names: ClassVar = RestrictedUnpickler.allowed_names | {
        "torch": {*_FUNCTION_NAMES, *_DTYPE_NAMES, *_STORAGE_DTYPES}
    }

    def __init__(self, stream: IO[bytes] | mmap.mmap, path: Path) -> None:
        super().__init__(stream, path)
        self.storage_types: dict[str, str] = {}

    def persistent_load(self, reference: Any) -> CallPlaceholder:
        """Return a placeholder for a storage, whose reference is ("storage", type, key, device, length)."""
        _, storage_type, key, *_ = reference
        if not isinstance(key, str):
            raise ValueError("a tensor has no storage")
        self.storage_types[key] = storage_type.name
        return CallPlaceholder("storage", (storage_type.name, key))


class _TensorResolver(PlaceholderResolver):
    def __init__(self, path: Path, get_storage: Callable[[str], np.ndarray]) -> None:
        super().__init__(path)
        self.get_storage = get_storage

    def rebuild_value(self, value: object, depth: int) -> Any:
        match value:
            case GlobalPlaceholder(name) if name in _DTYPE_NAMES:
                return name
            case CallPlaceholder("_rebuild_parameter" | "Size" | "device", arguments):
                return self.resolve(arguments[0], depth)
            case CallPlaceholder("_rebuild_tensor_v2", (storage, offset, shape, strides, *_)):
                return self._build_tensor(storage, offset, shape, strides)
        return super().rebuild_value(value, depth)

    def _build_tensor(
        self, storage: CallPlaceholder, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> np.ndarray:
        """Build a tensor as a view of its storage. `offset` and `strides` count values, not bytes."""
        storage_type, key = storage.arguments
        dtype = np.dtype(_STORAGE_DTYPES[storage_type])
        content = self.get_storage(key)
        last_index = int(offset) + sum(
            (int(size) - 1) * int(stride) for size, stride in zip(shape, strides, strict=True)
        )
        if 0 in shape:
            return np.empty(shape, dtype)
        if min(offset, *shape, *strides, 0) < 0 or (last_index + 1) * dtype.itemsize > len(content):
            raise ValueError("a tensor extends outside its storage")
        byte_strides = [stride * dtype.itemsize for stride in strides]
        tensor = np.ndarray(shape, dtype, content, offset * dtype.itemsize, byte_strides)
        self.budget.consume(tensor.nbytes)
        return convert_bfloat16(tensor) if storage_type == "BFloat16Storage" else tensor
