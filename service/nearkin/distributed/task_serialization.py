"""Pickling a task so that its memory-mapped arrays are sent as paths on the shared volume, not as data."""

import io
import mmap
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def serialize_task(function: Callable[..., object]) -> bytes:
    """Pickle `function`, with a reference in place of each view of a mapped file."""
    buffer = io.BytesIO()
    _TaskPickler(buffer).dump(function)
    return buffer.getvalue()


def deserialize_task(data: bytes) -> Callable[..., Any]:
    """Unpickle a task that the cluster's own build serialized. Its mapped arrays are read-only."""
    function: Callable[..., Any] = pickle.loads(data)
    return function


class _TaskPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        memmap = _find_memmap(value)
        if memmap is None or not value.size:
            return _restore_array, (value.tobytes(), value.shape, value.dtype, value.flags.writeable)
        # Changes in place must reach the volume before another machine reads it.
        memmap.flush()
        offset = memmap.offset + value.ctypes.data - memmap.ctypes.data
        return _map_array, (memmap.filename, offset, value.shape, value.dtype, value.strides)


def _find_memmap(array: object) -> np.memmap | None:
    """Return the `np.memmap` of which `array` is a view, if any."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _restore_array(data: bytes, shape: tuple[int, ...], dtype: np.dtype, is_writable: bool) -> NDArray[Any]:
    """Plain pickling would make every array writable, which to numba is another type."""
    array: NDArray[Any] = np.frombuffer(data, dtype).reshape(shape).copy()
    array.setflags(write=is_writable)
    return array


def _map_array(
    path: str, offset: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)
