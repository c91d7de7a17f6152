"""Directories in which one set of vectors is split over numbered .npy or Parquet files."""

import errno
import re
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from nearkin.core import Metadata
from nearkin.errors import InputError, NoSpaceError
from nearkin.formats import parquet
from nearkin.formats.file_validation import format_names, translate_read_errors
from nearkin.formats.vector_file import VectorFile
from nearkin.paths import is_directory, list_directory

SUFFIXES = (".npy", *parquet.SUFFIXES)

_HASH = re.compile(r"(?<![0-9a-z])(?=[0-9]*[a-f-])[0-9a-f]{8}[0-9a-f-]{8,}(?![0-9a-z])")
_DIGITS = re.compile(r"([0-9]+)")
_CHUNK_VALUES = 1 << 22


def has_shards(directory: Path) -> bool:
    """Return whether a directory, or one directly below it, holds .npy or Parquet files."""
    return bool(list_files(directory, SUFFIXES) or _list_shard_subdirectories(directory))


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List the files with `suffixes` in natural order, except hidden ones and Spark's `_metadata`."""
    with translate_read_errors(directory, "a readable directory"):
        paths = [path for path in list_directory(directory, "[!._]*") if path.suffix.lower() in suffixes]
        files = [path for path in paths if not is_directory(path)]
    return sorted(
        files, key=lambda file: (_DIGITS.sub(lambda digits: digits[0].zfill(30), file.name), file.name)
    )


def list_shards(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List the shards of a directory in the order of their numbers, so that part 2 precedes part 10."""
    shards = list_files(directory, suffixes)
    names_by_pattern = {
        _DIGITS.sub("0", _HASH.sub("0", shard.name)): shard.name for shard in reversed(shards)
    }
    if len(names_by_pattern) > 1:
        raise InputError(
            f"{directory.name} holds {format_names(sorted(names_by_pattern.values()))}, which are not "
            "numbered parts of one set; give one file, or a directory with one set"
        )
    return shards


def read_shards(directory: Path, read_shard: Callable[[Path], VectorFile]) -> VectorFile:
    """Concatenate the shards of a directory. The vectors are memory-mapped from a temporary file.

    If each file holds one vector, its name is the id.
    """
    files = list_files(directory, SUFFIXES)
    if not files:
        subdirectories = [
            str(Path(directory.name, path.name)) for path in _list_shard_subdirectories(directory)
        ]
        raise InputError(
            f"{directory.name or directory} is a directory without shards; "
            f"give {' or '.join(['a file', *subdirectories[:4]])}"
        )
    has_file_per_item = all(
        file.suffix.lower() == ".npy" and len(read_shard(file).vectors) == 1 for file in files
    )
    if not has_file_per_item:
        files = list_shards(directory, SUFFIXES)
    try:
        with tempfile.TemporaryFile() as output:
            result = _concatenate_shards(files, read_shard, output)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise NoSpaceError(
            f"the shards of {directory.name} do not fit in {tempfile.gettempdir()}; "
            "set TMPDIR to a larger disk"
        ) from error
    if has_file_per_item:
        return VectorFile(result.vectors, [file.stem for file in files])
    if result.ids is None:
        _check_shard_numbers(directory, files)
    return result


def _concatenate_shards(
    files: list[Path], read_shard: Callable[[Path], VectorFile], output: IO[bytes]
) -> VectorFile:
    first = read_shard(files[0])
    dtype, dimension = first.vectors.dtype, first.vectors.shape[1]
    ids: list[str] = []
    metadata: list[Metadata] = []
    for file in files:
        shard = first if file == files[0] else read_shard(file)
        vectors = shard.vectors
        if vectors.shape[1] != dimension or not np.can_cast(vectors.dtype, dtype):
            raise InputError(
                f"{file.name} has vectors of {vectors.shape[1]} {vectors.dtype.name}, and {files[0].name} of "
                f"{dimension} {dtype.name}; shards must have one dimension and type"
            )
        if (shard.ids is None) != (first.ids is None):
            raise InputError(f"only one of {files[0].name} and {file.name} has ids; give ids in all or none")
        for chunk in np.array_split(vectors, 1 + vectors.size // _CHUNK_VALUES):
            output.write(chunk.astype(dtype, copy=False).tobytes())
        metadata += shard.metadata or [{}] * len(vectors)
        ids += shard.ids or []
    output.flush()
    matrix = np.memmap(output, dtype, "r", shape=(len(metadata), dimension))
    return VectorFile(matrix, ids or None, metadata if any(metadata) else None, metric=first.metric)


def _check_shard_numbers(directory: Path, shards: list[Path]) -> None:
    """Reject a gap in consecutively numbered shards, which would shift the number of every later row."""
    for column in zip(*(_DIGITS.findall(_HASH.sub("", shard.name)) for shard in shards), strict=False):
        numbers = np.array(list(map(float, column)))
        steps = np.diff(numbers)
        # Large steps are the numbers of each shard's first row.
        if (steps > 1).any() and 1 <= steps.min() < 10:
            missing_number = int(numbers[np.argmax(steps > 1)]) + 1
            raise InputError(
                f"{directory.name} lacks shard {missing_number}; fetch it, or number the shards without a gap"
            )


def _list_shard_subdirectories(directory: Path) -> list[Path]:
    subdirectories = []
    for path in filter(is_directory, list_directory(directory, "[!.]*")):
        # This only finds what to suggest, so an unreadable directory such as lost+found is no error.
        with suppress(InputError):
            if list_files(path, SUFFIXES):
                subdirectories.append(path)
    return subdirectories
