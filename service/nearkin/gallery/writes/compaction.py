"""Compaction: building the next generation from the live items, while writes continue."""

import logging
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nearkin.compute.parallel import split_range
from nearkin.core import ProgressCallback, Rows, ignore_progress
from nearkin.errors import NearkinError, ReadOnlyError
from nearkin.gallery.build.builder import QUERIES_FILE
from nearkin.gallery.build.generation import (
    BLOCK_ROWS,
    GenerationContents,
    generate_version,
    write_generation,
)
from nearkin.gallery.build.indexing import FLAT_INDEX_NAME
from nearkin.gallery.catalogue import Catalogue
from nearkin.gallery.listing import sort_by_serial
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.writes.compaction_policy import (
    CompactionPolicy,
    is_compaction_due,
)
from nearkin.index.faiss_import import read_stored_index
from nearkin.index.index_files import get_index_filename
from nearkin.rerank.reciprocal.camera_encoding import read_camera_codes
from nearkin.store.log_records import ItemBatch, LogRecord
from nearkin.store.manifest import BuildRequest, Manifest, verify_files
from nearkin.store.staging import StagedGeneration, stage_generation
from nearkin.store.stored_items import StoredItems
from nearkin.store.write_log import WriteLog, read_log
from nearkin.store.write_protection import get_last_write_time

POLL_INTERVAL_SECONDS = 2.0
_logger = logging.getLogger("nearkin")

type BuildUpdater = Callable[[GenerationContents, BuildRequest], tuple[GenerationContents, BuildRequest]]
type BatchConverter = Callable[[ItemBatch], ItemBatch]


def compact_gallery(
    reader: GalleryReader,
    progress: ProgressCallback,
    only_if_due: bool = False,
    update: BuildUpdater | None = None,
) -> None:
    """Build and publish the next generation. `update` changes what it is built from."""
    validate_compactable(reader.get_snapshot())
    with stage_generation(reader.directory) as staged:
        snapshot, _ = reader.get_published_state()
        if only_if_due and not is_compaction_due(snapshot):
            return
        if only_if_due and _has_only_metadata_changes(snapshot):
            manifest = _rewrite_metadata(staged, reader.directory, snapshot)
        else:
            contents, request = collect_contents(staged, reader.directory, snapshot)
            if update:
                contents, request = update(contents, request)
            manifest = write_generation(staged, contents, request, progress)
        publish_with_later_writes(staged, manifest, reader, snapshot)


def validate_compactable(snapshot: Snapshot) -> None:
    """Reject a gallery that may not be compacted or tuned. A sharded one may, though it rejects writes."""
    request = snapshot.manifest.request
    if request.read_only and request.shards == 1:
        raise ReadOnlyError(f"this gallery cannot be changed: {request.read_only}")


def list_surviving_rows(snapshot: Snapshot) -> Rows:
    """Return the live rows in the order in which the next generation stores them."""
    return sort_by_serial(snapshot, snapshot.live_rows)


def collect_contents(
    staged: StagedGeneration, directory: Path, snapshot: Snapshot
) -> tuple[GenerationContents, BuildRequest]:
    """Return the arguments of `write_generation` for a snapshot of the gallery in `directory`.

    The files that `write_generation` does not write are stored in `staged` now.
    """
    manifest = snapshot.manifest
    generation, request = directory / manifest.generation, manifest.request
    if QUERIES_FILE in manifest.files:
        shutil.copyfile(generation / QUERIES_FILE, staged.path / QUERIES_FILE)
    contents = _collect_items(staged, snapshot)
    if request.imported and manifest.index_type == "faiss":
        contents = replace(contents, index=read_stored_index(generation / get_index_filename(0)))
    elif request.imported and request.index != FLAT_INDEX_NAME:
        request = replace(request, index=None, imported=False)
    return contents, replace(request, numbered=snapshot.has_row_number_ids)


def publish_with_later_writes(
    staged: StagedGeneration,
    manifest: Manifest,
    reader: GalleryReader,
    snapshot: Snapshot,
    convert_batch: BatchConverter | None = None,
    validate: Callable[[], None] | None = None,
) -> None:
    """Publish a generation that was built from `snapshot`, with the writes that `reader` has taken since.

    The reader's gallery must have been locked since before the snapshot. `convert_batch` adapts a batch's
    vectors to the new generation. `validate` runs with writes to the staged gallery blocked, and may raise.
    """

    def convert_record(record: LogRecord) -> LogRecord:
        if convert_batch and isinstance(record, ItemBatch) and record.ids:
            return convert_batch(record)
        return record

    source = snapshot.manifest
    staged.sync_files()
    records, end = read_log(reader.directory, source)
    # Converting can be slow, so writers wait only for the records that arrive during it.
    later_records = list(map(convert_record, records[snapshot.record_count :]))
    with staged.block_writes():
        if validate:
            validate()
        if end.offset:
            records += WriteLog(reader.directory / source.generation).read(end)[0]
        else:
            records, _ = read_log(reader.directory, source)  # A format 1 log may have been converted since.
        later_records += map(convert_record, records[snapshot.record_count + len(later_records) :])
        if not manifest.request.read_only:
            WriteLog.create(staged.path, later_records)
        elif later_records:
            raise ReadOnlyError(
                f"{reader.directory} took writes meanwhile, which a read-only gallery cannot carry over; "
                "stop the writes, and build again"
            )
        inherited_write = source.inherited_write
        if not staged.gallery_directory.samefile(reader.directory):
            inherited_write = get_last_write_time(source, records)
        manifest = replace(
            manifest,
            carried=len(later_records),
            last_write=get_last_write_time(source, records[: snapshot.record_count]),
            inherited_write=inherited_write,
            numbering=source.lineage,
        )
        staged.publish(manifest)


@dataclass(frozen=True)
class _MetadataView(Sequence[bytes]):
    """The metadata of `rows`, read on demand. A list would hold a shared patch once for each item."""

    catalogue: Catalogue
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.catalogue.get_metadata(self.rows[index])

    def __iter__(self) -> Iterator[bytes]:
        return map(self.catalogue.get_metadata, self.rows)


def _collect_items(staged: StagedGeneration, snapshot: Snapshot) -> GenerationContents:
    """Return the live items, and store their serials, thumbnails, sources and past fields in `staged`."""
    catalogue, rows = snapshot.catalogue, list_surviving_rows(snapshot)
    row_list = rows.tolist()
    serials = np.append(np.sort(catalogue.get_serials(snapshot.live_rows)), catalogue.next_serial)
    StoredItems.save_history(staged, serials, catalogue.fields.get_hashes())
    catalogue.load_source_files(snapshot.manifest.request).save(staged)
    if catalogue.has_thumbnails:
        StoredItems.save_thumbnails(staged, len(rows), lambda index: catalogue.get_thumbnail(row_list[index]))

    def get_local_features(index: int) -> bytes:
        return catalogue.get_local_features(row_list[index])

    return GenerationContents(
        [catalogue.get_id(row) for row in row_list],
        _MetadataView(catalogue, row_list),
        snapshot.dimension,
        (snapshot.raw_vectors.get_vectors(rows[block]) for block in split_range(len(rows), BLOCK_ROWS)),
        allow_index_fallback=True,
        get_local_features=get_local_features if catalogue.has_local_features else None,
        whitening=snapshot.whitening,
    )


def _has_only_metadata_changes(snapshot: Snapshot) -> bool:
    """Return whether the index and the neighbourhoods are still valid. The latter depend on the cameras."""
    if snapshot.change_count:
        return False
    cameras = snapshot.neighbourhoods.cameras
    if cameras is None:
        return True
    metadata = _MetadataView(snapshot.catalogue, range(snapshot.row_count))
    return np.array_equal(cameras, read_camera_codes(metadata))


def _rewrite_metadata(staged: StagedGeneration, directory: Path, snapshot: Snapshot) -> Manifest:
    """Write a generation that differs only in its metadata, so that no ranking changes."""
    source = snapshot.manifest
    contents = _collect_items(staged, snapshot)
    StoredItems.save(staged, contents.ids, contents.metadata)
    new_files = staged.compute_checksums()
    for name in source.files.keys() - new_files.keys():
        shutil.copyfile(directory / source.generation / name, staged.path / name)
    verify_files(directory, source)
    files = source.files | new_files
    return replace(source, generation=staged.name, version=generate_version(), files=files, is_backup=False)


class BackgroundCompactor:
    """Runs the compactions of an open gallery in a thread. Its polling stops when it is collected."""

    def __init__(self, reader: GalleryReader) -> None:
        self._reader = reader
        self._policy = CompactionPolicy(reader)
        self._compaction_thread: threading.Thread | None = None
        self._polling_thread: threading.Thread | None = None
        if not reader.cached_snapshot.manifest.request.read_only:
            self._start_polling()

    def after_write(self) -> None:
        """Poll at once if the last write made a compaction due."""
        self._start_polling()
        if is_compaction_due(self._reader.cached_snapshot):
            self.poll()

    def poll(self) -> None:
        """Start a compaction if the policy says so, and none is running."""
        if self._compaction_thread and self._compaction_thread.is_alive():
            return
        # The directory may be gone, and no thread starts while the interpreter shuts down.
        with suppress(OSError, RuntimeError):
            if self._policy.should_start():
                thread = threading.Thread(
                    target=self._run_compaction, name="nearkin-compaction", daemon=False
                )
                thread.start()
                self._compaction_thread = thread

    def _start_polling(self) -> None:
        # A forked child has none of its parent's threads.
        if not (self._polling_thread and self._polling_thread.is_alive()):
            self._polling_thread = threading.Thread(
                target=_poll_until_collected, args=[weakref.ref(self)], name="nearkin-poll", daemon=True
            )
            self._polling_thread.start()

    def _run_compaction(self) -> None:
        try:
            compact_gallery(self._reader, ignore_progress, only_if_due=True)
            self._reader.get_snapshot()
        except (NearkinError, OSError, RuntimeError) as error:
            self._policy.record_outcome(error)
            _logger.warning("compaction failed, and the gallery stays as it was: %s", error)
        else:
            self._policy.record_outcome(None)


def _poll_until_collected(reference: weakref.ref[BackgroundCompactor]) -> None:
    while True:
        time.sleep(POLL_INTERVAL_SECONDS)
        compactor = reference()
        if compactor is None:
            return
        compactor.poll()
        del compactor
