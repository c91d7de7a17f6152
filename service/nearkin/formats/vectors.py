"""Vectors from a file of any supported format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from nearkin.core import Layout
from nearkin.errors import InputError
from nearkin.formats import arrays, hdf5, json_files, parquet, text_vectors
from nearkin.formats.containers import Container, ReadOptions
from nearkin.formats.file_validation import format_names, read_head, translate_read_errors, validate_file
from nearkin.formats.matlab import read_mat
from nearkin.formats.record_files import MissingColumnError, extract_vectors, read_json_vectors
from nearkin.formats.shard_directories import list_files, read_shards
from nearkin.formats.torch_files import read_torch
from nearkin.formats.vector_file import VectorFile
from nearkin.paths import is_directory, path_exists

__all__ = ["SUFFIXES", "VectorFile", "check_source_directory", "read_matrix", "read_queries", "read_vectors"]


@dataclass(frozen=True)
class _Format:
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path, ReadOptions], VectorFile | Mapping[str, object]]
    """Returns the items if the file has a record for each, and otherwise its named arrays."""
    magic: bytes | None = None


_MATLAB = _Format("a MATLAB file", (".mat",), lambda path, _: read_mat(path), b"MATLAB ")
_TORCH = _Format(
    "a pickle or a file of torch.save",
    (".pt", ".pth", ".pkl", ".pickle"),
    lambda path, options: extract_vectors(path, read_torch(path), options.id_column),
)
_TEXT_TABLE = _Format(
    "a table",
    text_vectors.SUFFIXES,
    lambda path, options: text_vectors.read_text_vectors(path, options.dimension, options.id_column),
)
_FORMATS = (
    _Format("a NumPy file", (".npy",), lambda path, _: {"array": arrays.read_npy(path)}, b"\x93NUMPY"),
    _Format("a NumPy archive", (".npz",), lambda path, _: arrays.read_npz(path), b"PK\x03\x04"),
    _MATLAB,
    _Format("an HDF5 file", (".h5", ".hdf5", ".hdf"), lambda path, _: hdf5.read_hdf5(path), hdf5.MAGIC),
    _Format("a TEXMEX file", (*arrays.TEXMEX_DTYPES,), lambda path, _: VectorFile(arrays.read_texmex(path))),
    _Format(
        "a Big ANN file", (*arrays.BIG_ANN_DTYPES,), lambda path, _: VectorFile(arrays.read_big_ann(path))
    ),
    _Format(
        "a Parquet file",
        parquet.SUFFIXES,
        lambda path, options: parquet.read_parquet_vectors(path, options.id_column),
        parquet.MAGIC,
    ),
    _Format("a safetensors file", (".safetensors",), lambda path, _: arrays.read_safetensors(path)),
    _TORCH,
    _TEXT_TABLE,
    _Format("JSON", json_files.SUFFIXES, lambda path, options: read_json_vectors(path, options.id_column)),
)

SUFFIXES = tuple(suffix for file_format in _FORMATS for suffix in file_format.suffixes)

_EXPORT_HINT = "export its items as docs/guides/moving.md shows"
_FOREIGN_DIRECTORIES = {
    ("index.faiss", "index.pkl"): (
        "a LangChain FAISS store; give its index.faiss for the vectors alone, or, with ids and metadata, "
        + _EXPORT_HINT
    ),
    ("chroma.sqlite3",): f"a Chroma database; {_EXPORT_HINT}",
    ("meta.json", "collection"): f"a Qdrant database; {_EXPORT_HINT}",
    ("dataset_info.json", "state.json"): "a Hugging Face dataset in Arrow format; save it with to_parquet",
}
"""What a directory is, by the entries that it has."""


def read_vectors(
    path: Path,
    *,
    layout: Layout | None = None,
    id_count: int | None = None,
    dimension: int | None = None,
    id_column: str | None = None,
) -> VectorFile:
    """Read vectors as N x D, with whatever ids, metadata and queries their file has.

    Args:
        path: A file, or a directory of shards.
        layout: Whether each row or each column of a matrix is a vector.
        id_count: The number of ids that the caller has. Like `dimension`, it only helps to distinguish N x D
            from D x N: vectors that do not match it are still returned.
        dimension: The gallery's dimension.
        id_column: The column of a table that holds the ids.
    """
    return _read_file(path, ReadOptions(layout, id_count, dimension, id_column), Container.read_gallery)


def read_queries(
    path: Path, *, layout: Layout | None = None, id_count: int | None = None, dimension: int | None = None
) -> VectorFile:
    """Read a file's queries if it has any, or else its vectors. See `read_vectors` for the arguments."""
    return _read_file(path, ReadOptions(layout, id_count, dimension), Container.read_queries)


def read_matrix(path: Path, names: Sequence[str] = ("neighbors",)) -> np.ndarray:
    """Read a matrix as it is stored: the first of `names` that the file has, or else its only matrix."""
    file_format = _detect_format(path)
    with translate_read_errors(path, file_format.name):
        content = file_format.read(path, ReadOptions())
        return (
            content.vectors
            if isinstance(content, VectorFile)
            else Container(path, content).read_matrix(names)
        )


def check_source_directory(directory: Path) -> None:
    """Explain a directory without images or shards: another engine's store, or vector files."""
    for entries, description in _FOREIGN_DIRECTORIES.items():
        if all(path_exists(directory / entry) for entry in entries):
            raise InputError(f"{directory} is {description}")
    suffixes = {".faiss", ".index", *SUFFIXES} - {".txt"}
    if files := list_files(directory, suffixes):
        raise InputError(
            f"{directory} holds no images and no .npy or Parquet shards, but "
            f"{format_names(file.name for file in files)}; give the file that holds the vectors"
        )


def _read_file(
    path: Path, options: ReadOptions, read_container: Callable[[Container, ReadOptions], VectorFile]
) -> VectorFile:
    if options.layout not in (None, *get_args(Layout)):
        raise InputError(f"layout is {options.layout!r}; choose rows or columns")
    if is_directory(path):
        # The id count and the dimension could transpose one shard that happens to match, and not the others.
        shard_options = ReadOptions(options.layout, id_column=options.id_column)
        return read_shards(path, lambda shard: _read_file(shard, shard_options, read_container))
    file_format = _detect_format(path)
    with translate_read_errors(path, file_format.name):
        content = file_format.read(path, options)
        if not isinstance(content, VectorFile):
            if file_format is _TEXT_TABLE:  # Its reader has applied the option.
                options = replace(options, id_column=None)
            return read_container(Container(path, content, is_matlab=file_format is _MATLAB), options)
    if options.id_column is not None and content.ids is None:
        raise MissingColumnError(path, [options.id_column], "it holds no ids")
    return content


def _detect_format(path: Path) -> _Format:
    """Detect a file's format by its suffix. A binary format's magic number overrides another's suffix."""
    validate_file(path)
    suffix, head = path.suffix.lower(), read_head(path)
    file_format = next((candidate for candidate in _FORMATS if suffix in candidate.suffixes), None)
    if file_format is None and head.startswith(b"PK") and b"/data.pkl" in head:
        return _TORCH
    if file_format is None or file_format.magic:
        matches = (
            candidate for candidate in _FORMATS if candidate.magic and head.startswith(candidate.magic)
        )
        file_format = next(matches, file_format)
    if file_format is None:
        raise InputError(f"{path.name} is not a known kind of vector file; give one of {', '.join(SUFFIXES)}")
    return file_format
