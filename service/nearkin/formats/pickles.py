"""Pickles as plain data.

Nothing that a pickle names is imported or called, not even NumPy's `__setstate__`, which trusts its input.
The few allowed names become placeholders, and arrays are rebuilt from validated parts.

The base class is the standard library's pure-Python unpickler, because its opcode handlers can be replaced
and it allocates only what it has read. It is private, so check this module before raising `requires-python`.
"""

import io
import mmap
import pickle
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, ClassVar, cast

import numpy as np

from nearkin.errors import InputError
from nearkin.formats.file_validation import (
    UnpackBudget,
    check_depth,
    translate_read_errors,
    truncate_text,
    validate_file,
)

_NUMPY_NAMES = {"dtype", "ndarray", "_reconstruct", "scalar", "_frombuffer", "matrix"}
_MAPPING_NAMES = {"dict", "OrderedDict", "defaultdict"}
_BUILTIN_NAMES = {
    "set",
    "frozenset",
    "list",
    "tuple",
    "dict",
    "bytes",
    "bytearray",
    "complex",
    "int",
    "float",
}
_PATH_NAMES = {"PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath"}
_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_BYTES_PER_ITEM = 64
_MAX_KEY_ITEMS = 1_000


def read_pickle(path: Path) -> Any:
    """Read a pickle of containers, numbers, text, and NumPy arrays and scalars. Reject anything else."""
    validate_file(path)
    with translate_read_errors(path, "a pickle"):
        return parse_pickle(path.read_bytes(), path)


def parse_pickle(content: bytes, path: Path) -> Any:
    """Rebuild the plain data of a pickle that is part of the file `path`."""
    return PlaceholderResolver(path).resolve(RestrictedUnpickler(io.BytesIO(content), path).load(), 0)


@dataclass(frozen=True, slots=True)
class GlobalPlaceholder:
    """A class, function or constant that a pickle names."""

    name: str


@dataclass(slots=True, eq=False)
class CallPlaceholder:
    """A call that builds an array or a part of one, deferred until the whole pickle is read."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def _to_bytes(value: object) -> bytes:
    """Return raw content as bytes. Python 2 wrote it as `str`, which is read as Latin-1."""
    if isinstance(value, str):
        return value.encode("latin-1")
    if isinstance(value, bytes):
        return value
    raise ValueError(f"expected bytes, got {type(value).__name__}")


def _validate_keys[T: Iterable[object]](keys: T) -> T:
    """Reject a large tuple as a key, because hashing it recurses without a limit."""
    for key in keys:
        parts = [key]
        for part in parts:
            if isinstance(part, tuple):
                parts.extend(part)
                if len(parts) > _MAX_KEY_ITEMS:
                    raise ValueError("a key is too large")
    return keys


def _with_key_validation(opcode: bytes, key_slice: slice) -> Callable[[RestrictedUnpickler], None]:
    """Wrap the standard handler of `opcode`, to validate the keys that it takes from the stack."""

    def load(unpickler: RestrictedUnpickler) -> None:
        _validate_keys(unpickler.stack[key_slice])
        pickle._Unpickler.dispatch[opcode[0]](cast(pickle.Unpickler, unpickler))

    return load


class RestrictedUnpickler(pickle._Unpickler):
    """Reads a pickle with a `CallPlaceholder` for each array."""

    allowed_names: ClassVar[dict[str, set[str]]] = {
        "numpy": _NUMPY_NAMES,
        "builtins": _BUILTIN_NAMES,
        "__builtin__": _BUILTIN_NAMES,
        "collections": _MAPPING_NAMES,
        "pathlib": _PATH_NAMES,
        "_codecs": {"encode"},
    }
    """The globals that a pickle may name, by package."""
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes] | mmap.mmap, path: Path) -> None:
        super().__init__(cast(IO[bytes], stream), encoding="latin-1")
        self.path = path
        self.budget = UnpackBudget(path)

    def load(self) -> Any:
        """Read the next pickle of the stream."""
        try:
            return super().load()
        except EOFError:
            raise ValueError("it is truncated") from None
        except KeyError as error:
            raise ValueError(f"it has an unknown opcode ({error})") from None

    def find_class(self, module: str, name: str) -> GlobalPlaceholder:
        """Return a placeholder for an allowed name, and reject any other."""
        if name not in self.allowed_names.get(module.partition(".")[0], ()):
            raise InputError(
                f"{self.path.name} asks for {truncate_text(f'{module}.{name}', 80)}, and a pickle is read "
                "only as plain data; save it with only lists, dicts, numbers, text and NumPy arrays"
            )
        return GlobalPlaceholder(name)

    def _load_reduce(self) -> None:
        arguments = self.stack.pop()
        function = self.stack[-1]
        if not isinstance(function, GlobalPlaceholder) or not isinstance(arguments, tuple):
            raise ValueError("it calls something that is not a function")
        self.stack[-1] = self._evaluate_call(function.name, arguments)

    def _evaluate_call(self, name: str, arguments: tuple[Any, ...]) -> object:
        if name not in _BUILTIN_NAMES | _MAPPING_NAMES | {"encode"}:
            return CallPlaceholder(name, arguments)
        if name == "complex":
            return complex(*arguments)
        content: Any = arguments[0] if arguments and name != "defaultdict" else b""
        if name in ("encode", "bytes", "bytearray"):
            self.budget.consume(len(content))
            return _to_bytes(content)
        self.budget.consume(len(content) * _BYTES_PER_ITEM)
        if name in _MAPPING_NAMES:
            return dict(_validate_keys([tuple(pair) for pair in content]))
        return {"set": set, "frozenset": frozenset}[name](_validate_keys(content))

    def _load_build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], CallPlaceholder):
            self.stack[-1].state = state
        elif state:
            self._reject_object()

    def _load_bytearray(self) -> None:
        size = int.from_bytes(self.read(8), "little")
        self.stack.append(self.read(size))

    def _reject_object(self) -> None:
        raise InputError(f"{self.path.name} holds Python objects; save it with only plain data")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.REDUCE[0]: _load_reduce,
        pickle.BUILD[0]: _load_build,
        pickle.BYTEARRAY8[0]: _load_bytearray,
        pickle.READONLY_BUFFER[0]: lambda self: None,
        pickle.SETITEM[0]: _with_key_validation(pickle.SETITEM, slice(-2, -1)),
        pickle.SETITEMS[0]: _with_key_validation(pickle.SETITEMS, slice(0, None, 2)),
        pickle.DICT[0]: _with_key_validation(pickle.DICT, slice(0, None, 2)),
        pickle.ADDITEMS[0]: _with_key_validation(pickle.ADDITEMS, slice(None)),
        pickle.FROZENSET[0]: _with_key_validation(pickle.FROZENSET, slice(None)),
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX, _reject_object),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _reject_object),
    }


class PlaceholderResolver:
    """Replaces placeholders by values. A shared value is built once, but each use consumes the budget."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.budget = UnpackBudget(path)
        self.cache: dict[int, tuple[Any, int, int]] = {}
        """The result, unpacked size and nesting height of each resolved value, by its `id`."""
        self.max_depth = 0

    def resolve(self, value: object, depth: int) -> Any:
        """Return `value`, which is nested `depth` levels deep, without placeholders."""
        if type(value) in _SCALAR_TYPES:
            if isinstance(value, str | bytes):
                self.budget.consume(len(value))
            return value
        if id(value) in self.cache:
            result, size, height = self.cache[id(value)]
            self.budget.consume(size)
        else:
            check_depth(self.path, depth + 1)
            remaining_bytes, outer_max_depth = self.budget.remaining_bytes, self.max_depth
            self.max_depth = depth + 1
            result = self.rebuild_value(value, depth + 1)
            height, self.max_depth = self.max_depth - depth, outer_max_depth
            self.cache[id(value)] = result, remaining_bytes - self.budget.remaining_bytes, height
        self.max_depth = max(self.max_depth, depth + height)
        check_depth(self.path, self.max_depth)
        return result

    def rebuild_value(self, value: object, depth: int) -> Any:
        """Build the container, path, NumPy array or NumPy scalar that `value` describes."""
        if isinstance(value, CallPlaceholder):
            if value.name in _PATH_NAMES:
                return str(PurePosixPath(*(self.resolve(part, depth) for part in value.arguments)))
            return self._build_numpy_value(value, depth)
        if not isinstance(value, dict | list | tuple | set | frozenset):
            raise ValueError("expected data, got a class or function")
        self.budget.consume(_BYTES_PER_ITEM * (1 + len(value)))
        if isinstance(value, dict):
            return {self.resolve(key, depth): self.resolve(item, depth) for key, item in value.items()}
        return type(value)([self.resolve(item, depth) for item in value])

    def _build_numpy_value(self, call: CallPlaceholder, depth: int) -> object:
        if call.name == "dtype":
            return _build_dtype(call).name
        if call.name == "scalar":
            dtype_call, content = call.arguments
            dtype = _build_dtype(dtype_call)
            if not dtype.itemsize:
                return dtype.type()
            return self._build_flat_array(dtype, content, depth).reshape(())[()]
        if call.name == "_frombuffer":
            content, dtype_call, shape, order, *axes = call.arguments
            values = self._build_flat_array(_build_dtype(dtype_call), content, depth)
            if order == "K":
                return values.reshape(shape).transpose(axes[0])
            return values.reshape(shape, order=order)
        if call.name == "_reconstruct":
            shape, dtype_call, is_fortran_order, content = call.state[-4:]
            values = self._build_flat_array(_build_dtype(dtype_call), content, depth)
            return values.reshape(
                shape, order="F" if is_fortran_order and not isinstance(content, list) else "C"
            )
        raise ValueError(f"expected data, got a call of {call.name}")

    def _build_flat_array(self, dtype: np.dtype, content: object, depth: int) -> np.ndarray:
        """Build a 1-D array. Objects come only from a list: bytes would be taken for pointers."""
        if dtype.hasobject:
            if not isinstance(content, list):
                raise ValueError("an array of objects has no list of items")
            return np.fromiter(self.resolve(content, depth), object, len(content))
        buffer = _to_bytes(content)
        self.budget.consume(len(buffer))
        array = np.frombuffer(buffer, dtype).astype(dtype.newbyteorder("="))
        if dtype.kind == "U" and (array.view(np.uint32) > 0x10FFFF).any():
            raise ValueError("an array of text holds invalid code points")
        return array


def _build_dtype(call: object) -> np.dtype:
    """Build a simple dtype from its code and byte order. The rest of its state, such as flags, is ignored."""
    if not isinstance(call, CallPlaceholder) or call.name != "dtype":
        raise ValueError("an array has no dtype")
    code, byte_order = call.arguments[0], call.state[1]
    if not isinstance(code, str) or not re.fullmatch(r"[biufcSUO]\d{1,7}", code):
        raise ValueError("it holds an array of records or dates; save numbers, text or lists")
    if code[0] == "O":
        return np.dtype(object)
    return np.dtype(code).newbyteorder(">" if byte_order == ">" else "<")
