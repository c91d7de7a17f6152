"""Reading what earlier releases stored differently.

Format 1 (nearkin 0.1) has an SQLite database as its write log, and no time of the last compacted write.
Format 2 (nearkin 0.2) has no shared patches and no whitening, so format 3 reads its log as it is.
Both describe their index with positional lists, and their HNSW index has no projection.

Reading changes no file. The first write converts the log and stores the manifest in the newest format, and
the generation's other files keep their layout until the next compaction.
"""

import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import xxhash

from nearkin.errors import DamagedError
from nearkin.paths import path_exists
from nearkin.store.log_records import ItemBatch

SQLITE_LOG_FILE = "writes.sqlite"
_SQLITE_WAL_FILE = f"{SQLITE_LOG_FILE}-wal"
_RECOVERY_HINT = "restore the gallery from a backup"

type _SqliteRow = tuple[object, object, object]


def upgrade_manifest_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a manifest of format 1 or 2 as the newest format has them, but for `format`."""
    if fields["format"] == 1 and not fields["request"].get("read_only"):
        fields = fields | {"last_write": None}
    if "efforts" in fields:
        fields = _upgrade_index_fields(fields)
    return fields


def _upgrade_index_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace `efforts` and `walks` by `index_type` and `search_parameters`.

    An element of `efforts` is [k, search_width, oversampling]. Format 2 appends [margin, decay_start,
    reference_distance], where only the automatic HNSW index has a margin.
    """
    fields = dict(fields)
    stored_lists, is_refined = fields.pop("efforts"), fields.pop("walks", False)
    if any(len(values) > 3 and values[3] for values in stored_lists):
        index_type, columns = "hnsw", {"k": 0, "margin": 3, "decay_start": 4, "reference_distance": 5}
    else:
        index_type, columns = "faiss", {"k": 0, "search_width": 1, "oversampling": 2}
        if "index-0.faiss" not in fields["files"]:
            index_type = "flat"
        elif is_refined:
            index_type = "faiss_refined"
    parameters = [{name: values[column] for name, column in columns.items()} for values in stored_lists]
    return fields | {"index_type": index_type, "search_parameters": parameters}


def has_sqlite_log(generation: Path) -> bool:
    """Return whether `generation` has a write log of format 1."""
    return path_exists(generation / SQLITE_LOG_FILE)


def read_sqlite_log(generation: Path, acknowledged_count: int) -> list[ItemBatch]:
    """Return every batch of a format 1 log, which must hold at least `acknowledged_count`."""
    path = generation.absolute() / SQLITE_LOG_FILE
    description = f"{path} (with {_SQLITE_WAL_FILE})"
    try:
        rows = _read_rows(path)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise DamagedError(f"{description} cannot be read ({error}); {_RECOVERY_HINT}") from error
    if len(rows) < acknowledged_count:
        raise DamagedError(
            f"{description} holds {len(rows)} of {acknowledged_count} acknowledged writes; {_RECOVERY_HINT}"
        )
    return [_decode_batch(description, number, row) for number, row in enumerate(rows, 1)]


def remove_sqlite_log(generation: Path) -> None:
    """Remove the files of a format 1 log. The database goes last, so an interrupted removal is retried."""
    for name in (f"{SQLITE_LOG_FILE}-shm", _SQLITE_WAL_FILE, SQLITE_LOG_FILE):
        (generation / name).unlink(missing_ok=True)


def _read_rows(path: Path) -> list[_SqliteRow]:
    wal_path = path.with_name(_SQLITE_WAL_FILE)
    if not path_exists(wal_path):
        return _select_batches(f"{path.as_uri()}?immutable=1")
    # To read a write-ahead file, SQLite writes beside it and shares memory through the volume.
    with tempfile.TemporaryDirectory(prefix="nearkin-") as scratch:
        # In this order, a checkpoint between the two copies loses nothing.
        with suppress(FileNotFoundError):
            shutil.copyfile(wal_path, Path(scratch, _SQLITE_WAL_FILE))
        shutil.copyfile(path, Path(scratch, SQLITE_LOG_FILE))
        return _select_batches(Path(scratch, SQLITE_LOG_FILE).as_uri())


def _select_batches(uri: str) -> list[_SqliteRow]:
    with closing(sqlite3.connect(uri, uri=True)) as database:
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return []
        return database.execute("SELECT items, vectors, checksum FROM batches ORDER BY number").fetchall()


def _decode_batch(description: str, number: int, row: _SqliteRow) -> ItemBatch:
    items, vector_bytes, checksum = row
    if not (
        isinstance(items, bytes)
        and isinstance(vector_bytes, bytes)
        and checksum == xxhash.xxh3_64_hexdigest(vector_bytes, xxhash.xxh3_64_intdigest(items, number))
    ):
        raise DamagedError(f"write {number} in {description} does not match its checksum; {_RECOVERY_HINT}")
    deleted, ids, metadata, dimension, write_time = orjson.loads(items)
    vectors = np.frombuffer(vector_bytes, np.float32).reshape(-1, dimension)
    return ItemBatch(deleted, ids, [text.encode() for text in metadata], vectors, time=write_time)
