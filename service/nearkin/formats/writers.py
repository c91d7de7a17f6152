"""Writing vector files that `read_vectors` reads back unchanged."""

import errno
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from nearkin.errors import InputError, NoSpaceError
from nearkin.formats.vector_file import VectorFile, to_json_value

_MAX_MAT_VARIABLE_BYTES = 1 << 31


def write_vectors(path: Path, file: VectorFile) -> None:
    """Atomically write a .npz, or a .mat with `X` and `Q` as D x N."""
    write = {".mat": _write_mat, ".npz": _write_npz}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"cannot write {path.name}; give a name that ends in .mat or .npz")
    with open_atomic(path) as stream:
        write(stream, file)


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file for writing, which replaces `path` once it is complete and on disk."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with temporary_path.open("xb") as stream:
            try:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
    except OSError as error:
        error_class = NoSpaceError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise error_class(f"cannot write {path}: {error.strerror}") from error


def _write_mat(stream: IO[bytes], file: VectorFile) -> None:
    from scipy.io import savemat

    variables: dict[str, object] = {}
    for name, prefix, side in (("X", "", file), ("Q", "query_", file.queries)):
        if side is not None:
            vectors = side.vectors
            if vectors.dtype.char == "e":  # MATLAB has no half precision.
                vectors = vectors.astype(np.float32)
            if vectors.nbytes >= _MAX_MAT_VARIABLE_BYTES:
                raise InputError(f"{vectors.nbytes:,} bytes of vectors exceed a .mat's 2 GiB; write a .npz")
            variables |= {name: vectors.T, **_encode_ids_and_metadata(prefix, side, object)}
    savemat(stream, variables, oned_as="column")


def _write_npz(stream: IO[bytes], file: VectorFile) -> None:
    arrays: dict[str, Any] = {}
    for name, prefix, side in (("vectors", "", file), ("queries", "query_", file.queries)):
        if side is not None:
            arrays |= {name: side.vectors, **_encode_ids_and_metadata(prefix, side, str)}
            if side.neighbors is not None:
                arrays["neighbors"] = side.neighbors
    if file.metric is not None:
        arrays["metric"] = file.metric
    np.savez(stream, **arrays)


def _encode_ids_and_metadata(prefix: str, file: VectorFile, id_dtype: type) -> dict[str, object]:
    """Return the ids as an array of `id_dtype`, and the metadata as one JSON list."""
    variables: dict[str, object] = {}
    if file.ids is not None:
        variables[prefix + "ids"] = np.array(file.ids, id_dtype)
    if file.metadata is not None:
        variables[prefix + "metadata"] = json.dumps(to_json_value(file.metadata), separators=(",", ":"))
    return variables
