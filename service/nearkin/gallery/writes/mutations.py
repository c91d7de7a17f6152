"""Putting, patching and deleting items. Each write is one record, committed under the log's lock."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import orjson
from numpy.typing import ArrayLike

from nearkin import limits
from nearkin.compute.vector_store import prepare_vectors
from nearkin.core import Metadata
from nearkin.errors import DamagedError, InputError, LimitError, NoSpaceError, ReadOnlyError, UnavailableError
from nearkin.gallery.filters import validate_write_filter
from nearkin.gallery.listing import find_matching_rows
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.snapshot import Snapshot
from nearkin.store.filesystem import is_directory_locked, lock_directory, translate_storage_errors
from nearkin.store.item_validation import (
    apply_merge_patch,
    encode_metadata,
    validate_ids_or_filter,
    validate_patches,
)
from nearkin.store.log_records import ItemBatch, LogRecord, MetadataPatch, SharedPatch
from nearkin.store.manifest import Manifest
from nearkin.store.staging import list_generations, remove_orphaned_generations
from nearkin.store.write_log import LogHead, LogPosition, WriteLog

type RecordFactory = Callable[[Snapshot], LogRecord | None]
"""Creates a write's record from the newest snapshot, or returns None if there is nothing to write."""

_commit_precondition: ContextVar[Callable[[], None] | None] = ContextVar("commit_precondition", default=None)


class RebuiltError(UnavailableError):
    """The gallery got another model, dimension or metric while a write was being prepared."""


def put_items(
    reader: GalleryReader,
    manifest: Manifest,
    ids: list[str],
    vectors: ArrayLike,
    metadata: Sequence[Metadata | None] | None,
    thumbnails: Sequence[bytes] = (),
    local_features: Sequence[bytes] = (),
) -> None:
    """Add or replace items, whose `vectors` were computed for the version that `manifest` describes."""
    prepared = prepare_vectors(vectors, manifest.request.metric, manifest.dimension, "item {}".format)
    if metadata is None:
        metadata = [None] * len(ids)
    if not len(ids) == len(prepared) == len(metadata):
        raise InputError(
            f"there are {len(ids)} ids, {len(prepared)} vectors and {len(metadata)} metadata; "
            "give as many of each"
        )
    encoded_metadata = list(map(encode_metadata, metadata, ids, strict=True))

    def create_batch(snapshot: Snapshot) -> ItemBatch:
        if snapshot.manifest.vector_type != manifest.vector_type:
            raise RebuiltError(
                "the gallery has just been rebuilt with another model, dimension or metric, "
                "and nothing was written; write again"
            )
        return ItemBatch((), ids, encoded_metadata, prepared, thumbnails, local_features)

    commit_record(reader, create_batch)


def delete_items(
    reader: GalleryReader, ids: Sequence[str] | str | None, filter: Mapping[str, Any] | None, missing_ok: bool
) -> int:
    """Delete the items that have `ids` or match `filter`, and return their number."""
    id_list = validate_ids_or_filter(ids, filter)
    if filter is not None:
        validate_write_filter(filter)

    def create_batch(snapshot: Snapshot) -> ItemBatch | None:
        rows_by_id = _find_rows_by_id(snapshot, id_list, filter, missing_ok)
        return ItemBatch(deleted=list(rows_by_id)) if rows_by_id else None

    batch = commit_record(reader, create_batch)
    return len(batch.deleted) if isinstance(batch, ItemBatch) else 0


def patch_items(
    reader: GalleryReader,
    ids: Sequence[str] | str | None,
    metadata: Metadata | Sequence[Metadata] | None,
    filter: Mapping[str, Any] | None,
    missing_ok: bool,
) -> int:
    """Merge `metadata` into the items that have `ids` or match `filter`, and return their number."""
    id_list = validate_ids_or_filter(ids, filter)
    if filter is not None:
        validate_write_filter(filter)
    shared_patch, patches_by_id = validate_patches(id_list, metadata)
    item_count = 0

    def create_patch(snapshot: Snapshot) -> LogRecord | None:
        nonlocal item_count
        rows_by_id = _find_rows_by_id(snapshot, id_list, filter, missing_ok)
        item_count = len(rows_by_id)
        if patches_by_id:
            return _create_merged_patch(dict(_iter_changes(snapshot, rows_by_id, patches_by_id)))
        return _create_shared_patch(snapshot, rows_by_id, shared_patch)

    commit_record(reader, create_patch)
    return item_count


def validate_writable(manifest: Manifest) -> None:
    """Raise `ReadOnlyError`, with the reason, if the gallery rejects writes."""
    if manifest.request.read_only:
        raise ReadOnlyError(f"this gallery takes no writes: {manifest.request.read_only}")


@contextmanager
def require_precondition(validate: Callable[[], None]) -> Iterator[None]:
    """Call `validate` under the log's lock before each commit of this thread. It aborts one by raising."""
    token = _commit_precondition.set(validate)
    try:
        yield
    finally:
        _commit_precondition.reset(token)


def commit_record(reader: GalleryReader, create_record: RecordFactory) -> LogRecord | None:
    """Append the record that `create_record` returns, and return it once it is durable.

    No other write comes between the snapshot and the record. `create_record` may be called more than once.
    """
    try:
        return _append_record(reader, create_record)
    except NoSpaceError:
        if len(list_generations(reader.directory)) < 2 or is_directory_locked(reader.directory):
            raise
    # The staged generation of a killed compaction may be what fills the disk.
    with translate_storage_errors(reader.directory), lock_directory(reader.directory):
        remove_orphaned_generations(reader.directory)
    return _append_record(reader, create_record)


def _append_record(reader: GalleryReader, create_record: RecordFactory) -> LogRecord | None:
    # A stale manifest is detected under the lock, but a read-only gallery has no log to lock.
    manifest = reader.cached_snapshot.manifest
    if manifest.request.read_only:
        manifest = reader.get_snapshot().manifest
    while True:
        validate_writable(manifest)
        log = WriteLog(reader.directory / manifest.generation)
        try:
            with translate_storage_errors(reader.directory), log.lock():
                snapshot, start = reader.get_published_state()
                if snapshot.manifest.generation == manifest.generation:
                    if validate := _commit_precondition.get():
                        validate()
                    record = create_record(snapshot)
                    if record is None:
                        _sync_unacknowledged_records(log, start)
                        return None
                    start = log.upgrade_format(snapshot.manifest, start)
                    end = log.append(start, [record])
                    break
        except FileNotFoundError as error:
            snapshot, _ = reader.get_published_state()
            if snapshot.manifest.generation == manifest.generation:
                raise DamagedError(
                    f"{error.filename} is missing; restore the gallery from a backup"
                ) from error
        # Another generation was published before this one's lock was acquired.
        manifest = snapshot.manifest
    reader.apply_committed_record(log.generation, record, start, end)
    return record


def _sync_unacknowledged_records(log: WriteLog, end: LogPosition) -> None:
    """Sync a record whose process died before syncing it, since it may be why a write is a no-op."""
    if end.offset and LogHead(log.generation).read_record_count() < end.record_count:
        log.append(end, [])


def _iter_changes(
    snapshot: Snapshot, rows_by_id: Mapping[str, int], patches_by_id: Mapping[str, Metadata]
) -> Iterator[tuple[str, bytes]]:
    """Yield the id and the validated new metadata of each item that its patch changes."""
    for id, row in rows_by_id.items():
        old_metadata = snapshot.catalogue.get_metadata(row)
        new_metadata = encode_metadata(apply_merge_patch(orjson.loads(old_metadata), patches_by_id[id]), id)
        if new_metadata != old_metadata:
            yield id, new_metadata


def _create_merged_patch(metadata_by_id: Mapping[str, bytes]) -> MetadataPatch | None:
    if not metadata_by_id:
        return None
    return MetadataPatch(list(metadata_by_id), list(metadata_by_id.values()))


def _create_shared_patch(
    snapshot: Snapshot, rows_by_id: Mapping[str, int], patch: Metadata
) -> LogRecord | None:
    """Return a record that holds `patch` once, or the merged metadata if that fits one item's limit."""
    encoded_patch = encode_metadata(patch, "the patch")
    # A compaction stores each item's own copy, so a larger patch could keep any compaction from finishing.
    if len(encoded_patch) * len(rows_by_id) > limits.PATCH_BYTES:
        raise LimitError(
            f"the patch has {len(encoded_patch):,} bytes for each of {len(rows_by_id):,} items; "
            f"the limit is {limits.PATCH_BYTES:,} in all"
        )
    # Merging what a replay will parse gives both record types the same result.
    patches_by_id = dict.fromkeys(rows_by_id, orjson.loads(encoded_patch))
    changed_ids, metadata_by_id, merged_bytes = [], {}, 0
    for id, new_metadata in _iter_changes(snapshot, rows_by_id, patches_by_id):
        changed_ids.append(id)
        merged_bytes += len(new_metadata)
        if merged_bytes <= limits.METADATA_BYTES:
            metadata_by_id[id] = new_metadata
    if merged_bytes <= limits.METADATA_BYTES:
        return _create_merged_patch(metadata_by_id)
    return SharedPatch(changed_ids, encoded_patch)


def _find_rows_by_id(
    snapshot: Snapshot, ids: list[str] | None, filter: Mapping[str, Any] | None, missing_ok: bool
) -> dict[str, int]:
    if ids is None:
        return {snapshot.get_id(row): row for row in find_matching_rows(snapshot, filter).tolist()}
    if missing_ok:
        ids = [id for id in ids if snapshot.get_row(id) is not None]
    return {id: snapshot.require_row(id) for id in ids}
