"""Embed many image files in parallel, with a cache from which an interrupted run resumes."""

import json
import os
import sqlite3
import tempfile
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from nearkin.core import Floats, ProgressCallback
from nearkin.embed.embedder import Embedder
from nearkin.embed.images import Box, open_image
from nearkin.embed.local_features import extract_local_features
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, NearkinError

PROGRESS_LABEL = "Embedding images"


class _Embedding(NamedTuple):
    vector: Floats
    local_features: bytes | None
    """None if they were not requested."""


type BatchResults = dict[int, _Embedding | str]
"""Maps a row to its embedding or its error message."""


@dataclass(frozen=True)
class ImageFile:
    """An image file, and the region of it to embed."""

    path: Path
    box: Box | None = None

    def compute_cache_key(self) -> str:
        """Return a key that changes whenever the file or the box does."""
        status = self.path.stat()
        box = None if self.box is None else [float(edge) for edge in self.box]
        return json.dumps([str(self.path), box, status.st_size, status.st_mtime_ns, status.st_ino])


class LocalFeatureSpool:
    """The encoded local features of many images by row, in an unnamed temporary file in `directory`."""

    def __init__(self, directory: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (closed by the finalizer)
        self._spans: dict[int, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def put(self, row: int, local_features: bytes) -> None:
        """Store the features of `row`."""
        self._spans[row] = len(local_features), self._file.tell()
        self._file.write(local_features)
        self._file.flush()

    def get(self, row: int) -> bytes:
        """Return the features of `row`. They are empty if none were stored."""
        return os.pread(self._file.fileno(), *self._spans.get(row, (0, 0)))


def embed_files(
    embedder: Embedder,
    files: Sequence[ImageFile],
    cache_path: Path | None,
    progress: ProgressCallback,
    spool: LocalFeatureSpool | None = None,
) -> tuple[Floats, dict[int, str]]:
    """Return a vector for each file, and the error message of each failed row, whose vector is zero.

    With a `spool`, each image's local features are extracted into it.
    """
    vectors = np.zeros((len(files), embedder.dimension), np.float32)
    errors: dict[int, str] = {}
    uncached_keys: dict[int, str] = {}

    def store_embedding(row: int, embedding: _Embedding) -> None:
        vectors[row] = embedding.vector
        if spool and embedding.local_features:
            spool.put(row, embedding.local_features)

    with _open_cache(cache_path, embedder.recipe) as cache:
        for row, file in enumerate(files):
            try:
                key = file.compute_cache_key()
            except OSError as error:
                errors[row] = f"it cannot be opened ({error.strerror})"
                continue
            cached = cache.get(key) if cache else None
            if cached is None or (spool and cached.local_features is None):
                uncached_keys[row] = key
            else:
                store_embedding(row, cached)
        done_count = len(files) - len(uncached_keys)
        progress(PROGRESS_LABEL, done_count, len(files))
        with closing(_embed_batches(embedder, files, list(uncached_keys), spool is not None)) as batches:
            for batch in batches:
                new_entries = []
                for row, result in batch.items():
                    if isinstance(result, str):
                        errors[row] = result
                    else:
                        store_embedding(row, result)
                        new_entries.append((uncached_keys[row], result))
                if cache:
                    cache.put(new_entries)
                done_count += len(batch)
                progress(PROGRESS_LABEL, done_count, len(files))
    return vectors, errors


def _embed_batches(
    embedder: Embedder, files: Sequence[ImageFile], rows: list[int], with_local_features: bool
) -> Generator[BatchResults]:
    """Yield the results batch by batch, in order, with a bounded number of batches in flight."""
    in_flight: deque[Future[BatchResults]] = deque()
    with embedder.enter_bulk_mode() as thread_count:
        pool = ThreadPoolExecutor(thread_count, "embed")
        try:
            for start in range(0, len(rows), embedder.batch_size):
                batch = {row: files[row] for row in rows[start : start + embedder.batch_size]}
                in_flight.append(pool.submit(_embed_batch, embedder, batch, with_local_features))
                if len(in_flight) > 2 * thread_count:
                    yield in_flight.popleft().result()
            yield from (future.result() for future in in_flight)
        finally:
            pool.shutdown(cancel_futures=True)


def _embed_batch(embedder: Embedder, files: dict[int, ImageFile], with_local_features: bool) -> BatchResults:
    results: BatchResults = {}
    inputs, local_features = {}, {}
    for row, file in files.items():
        try:
            image = open_image(file.path, file.box)
            inputs[row] = embedder.preprocess(image)
        except NearkinError as error:
            results[row] = str(error).replace(str(file.path), "it")
            continue
        if with_local_features:
            local_features[row] = extract_local_features(image)
    for row, vector in zip(inputs, embedder.embed_preprocessed(list(inputs.values())), strict=True):
        if np.isfinite(vector).all() and vector.any():
            results[row] = _Embedding(vector, local_features.get(row))
        else:
            results[row] = "the model outputs a zero or non-finite vector for it"
    return results


class _EmbeddingCache:
    """Embeddings by key in SQLite. Entries of other recipes are ignored."""

    def __init__(self, database: sqlite3.Connection, recipe: Recipe) -> None:
        self._database = database
        self._recipe_hash = xxhash.xxh3_128_hexdigest(json.dumps(recipe.to_json(), sort_keys=True).encode())
        database.execute("PRAGMA journal_mode = WAL")  # With synchronous = NORMAL, a commit needs no fsync.
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute(
            "CREATE TABLE IF NOT EXISTS embeddings (recipe, key, vector, features, PRIMARY KEY (recipe, key))"
        )

    def get(self, key: str) -> _Embedding | None:
        query = "SELECT vector, features FROM embeddings WHERE recipe = ? AND key = ?"
        record = self._database.execute(query, (self._recipe_hash, key)).fetchone()
        if record is None:
            return None
        return _Embedding(np.frombuffer(record[0], "<f4"), record[1])

    def put(self, entries: Iterable[tuple[str, _Embedding]]) -> None:
        records = [
            (self._recipe_hash, key, vector.astype("<f4").tobytes(), features)
            for key, (vector, features) in entries
        ]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?, ?)", records)


@contextmanager
def _open_cache(path: Path | None, recipe: Recipe) -> Iterator[_EmbeddingCache | None]:
    """Open or create the cache file at `path`. Yield None if there is no path."""
    if path is None:
        yield None
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as database:
            yield _EmbeddingCache(database, recipe)
    except (sqlite3.Error, PermissionError, FileExistsError, NotADirectoryError) as error:
        raise InputError(
            f"cannot use the embedding cache {path} ({error}): delete that file if it is corrupt, or choose "
            "an output directory that is writable and has free space"
        ) from error
