"""Writing a gallery's items, page by page, to a file that a build reads back as the same items."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from nearkin.core import Floats, Metadata, Metric
from nearkin.errors import InputError, LimitError, import_extra
from nearkin.formats.vector_file import VectorFile
from nearkin.formats.writers import open_atomic
from nearkin.paths import path_exists

_PAGE_VALUES = 1 << 21
_MAX_PAGE_ITEMS = 4096
_MAX_NPY_CHARACTERS = (1 << 29) - 1
"""The longest text that a NumPy array can hold."""


@dataclass
class _Export:
    """The items to write, as they arrive."""

    path: Path
    source: Iterable[VectorFile]
    dimension: int
    metric: Metric
    item_count: int = 0

    def iter_pages(self) -> Iterator[tuple[list[str], Floats, list[Metadata]]]:
        """Yield the ids, vectors and metadata of each page that has any, and count them."""
        for page in self.source:
            ids = page.ids or []
            if not ids:
                continue
            if page.vectors.shape != (len(ids), self.dimension):
                raise InputError(
                    "the gallery was rebuilt with another dimension during the export; export it again"
                )
            self.item_count += len(ids)
            yield ids, np.ascontiguousarray(page.vectors, np.float32), page.metadata or [{}] * len(ids)


def get_page_size(dimension: int) -> int:
    """Return how many items to pass to `write_export` at a time."""
    return max(min(_PAGE_VALUES // dimension, _MAX_PAGE_ITEMS), 1)


def write_export(
    path: Path, pages: Iterable[VectorFile], dimension: int, metric: Metric, overwrite: bool = False
) -> int:
    """Write pages of items in the format that the suffix names, and return how many items there were.

    Only one page is in memory at a time. The file is written atomically.
    """
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise InputError(f"cannot export to {path.name}; give a name that ends in .npz, .parquet or .jsonl")
    if path_exists(path) and not overwrite:
        raise InputError(f"{path} exists already; choose another name, or pass --overwrite")
    export = _Export(path, pages, dimension, metric)
    with open_atomic(path) as stream:
        write(stream, export)
    return export.item_count


def _write_json_lines(stream: IO[bytes], export: _Export) -> None:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    for page in export.iter_pages():
        for id, vector, metadata in zip(*page, strict=True):
            item = {"id": id, "vector": vector, "metadata": metadata, "metric": export.metric}
            stream.write(orjson.dumps(item, option=options))


def _write_parquet(stream: IO[bytes], export: _Export) -> None:
    """Write a row group for each page. Metadata is JSON text, since its fields and types may vary by item."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    schema = arrow.schema(
        {
            "id": arrow.string(),
            "vector": arrow.list_(arrow.float32(), export.dimension),
            "metadata": arrow.string(),
        },
        metadata={"metric": export.metric},
    )
    # Vectors hardly compress, and a file that did would count as a zip bomb when it is read.
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    with parquet.ParquetWriter(stream, schema, **options) as writer:
        for ids, vectors, metadata in export.iter_pages():
            lists = arrow.FixedSizeListArray.from_arrays(vectors.reshape(-1), export.dimension)
            texts = [orjson.dumps(fields).decode() for fields in metadata]
            writer.write_table(arrow.table([ids, lists, texts], schema=schema))


def _write_npz(stream: IO[bytes], export: _Export) -> None:
    """Write the arrays of `write_vectors`. They go to temporary files first: each starts with its shape."""
    with ExitStack() as stack:
        vectors, ids, metadata = (
            stack.enter_context(tempfile.TemporaryFile(dir=export.path.parent)) for _ in range(3)
        )
        max_id_length = _write_temporary_files(export, vectors, ids, metadata)
        character_count = metadata.tell() // 4
        archive = stack.enter_context(zipfile.ZipFile(stream, "w"))

        def open_member(name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
            file = archive.open(f"{name}.npy", "w", force_zip64=True)
            header: Any = {"descr": dtype, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            return file

        for temporary_file in (vectors, ids, metadata):
            temporary_file.seek(0)
        with open_member("vectors", "<f4", (export.item_count, export.dimension)) as file:
            shutil.copyfileobj(vectors, file)
        with open_member("ids", f"<U{max_id_length}", (export.item_count,)) as file:
            for line in ids:
                file.write(np.array(orjson.loads(line), f"<U{max_id_length}").tobytes())
        with open_member("metadata", f"<U{character_count}", ()) as file:
            shutil.copyfileobj(metadata, file)
        with open_member("metric", f"<U{len(export.metric)}", ()) as file:
            file.write(export.metric.encode("utf-32-le"))


def _write_temporary_files(export: _Export, vectors: IO[bytes], ids: IO[bytes], metadata: IO[bytes]) -> int:
    """Write raw vectors, a line of ids for each page, and one JSON list. Return the longest id's length."""
    max_id_length, separator = 1, ""
    metadata.write("[".encode("utf-32-le"))
    for page_ids, page_vectors, page_metadata in export.iter_pages():
        vectors.write(page_vectors.data)
        ids.write(orjson.dumps(page_ids) + b"\n")
        max_id_length = max(max_id_length, *map(len, page_ids))
        metadata.write((separator + orjson.dumps(page_metadata).decode()[1:-1]).encode("utf-32-le"))
        separator = ","
        if any(id.endswith("\0") for id in page_ids):
            raise InputError("an id ends in a NUL, which NumPy would drop; export to .parquet or .jsonl")
        if metadata.tell() // 4 >= _MAX_NPY_CHARACTERS:
            raise LimitError(
                f"the metadata exceeds the {_MAX_NPY_CHARACTERS:,} characters that a .npz can hold; "
                "export to .parquet or .jsonl"
            )
    metadata.write("]".encode("utf-32-le"))
    return max_id_length


_WRITERS: dict[str, Callable[[IO[bytes], _Export], None]] = {
    ".npz": _write_npz,
    ".parquet": _write_parquet,
    ".pq": _write_parquet,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
