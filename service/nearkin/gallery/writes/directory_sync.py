"""Following a directory of images: embedding new and changed files, and deleting removed files' items."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from nearkin.compute.vector_store import prepare_vectors
from nearkin.core import Floats, ProgressCallback
from nearkin.embed.bulk import ImageFile, LocalFeatureSpool, embed_files
from nearkin.embed.embedder import Embedder
from nearkin.embed.image_directory import derive_metadata, scan_directory
from nearkin.embed.image_lookup import ImageNameIndex
from nearkin.embed.images import open_image
from nearkin.embed.recipe import Recipe
from nearkin.errors import ConflictError, InputError, NearkinError, NotFoundError
from nearkin.gallery.build.build_options import format_images_path
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.writes.compaction import compact_gallery
from nearkin.gallery.writes.mutations import RebuiltError, commit_record, validate_writable
from nearkin.paths import is_directory, is_symlink, list_directory
from nearkin.store.item_validation import encode_metadata
from nearkin.store.log_records import ItemBatch
from nearkin.store.source_files import ORIGIN_UNKNOWN, SourceFiles

_FILES_PER_WRITE = 1024
"""An interrupted sync keeps the batches that it has committed, so it loses at most this many embeddings."""
_MAX_UNCONFIRMED_REMOVALS = 20
_MIN_MOVED_SIMILARITY = 0.99
"""A file with the size and mtime of a removed one is that file if their vectors have this cosine."""


@dataclass
class SyncReport:
    """What a sync did, or in a dry run would do. Items are listed by id: the file's relative path."""

    directory: str
    dry_run: bool
    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unchanged: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    """Each file or item that was left as it is although it differs, with the reason."""


@dataclass(frozen=True)
class _FileChange:
    id: str
    state: int
    """The id's state when the sync was planned."""
    fingerprint: int
    is_new: bool
    moved_from: str | None = None


class _EmbeddedFile(NamedTuple):
    change: _FileChange
    vector: Floats
    local_features: bytes


def sync_directory(
    reader: GalleryReader, directory: Path | None, dry_run: bool, force: bool, progress: ProgressCallback
) -> SyncReport:
    """Bring the items that came from a directory up to date. See `Gallery.sync_directory`."""
    snapshot = reader.get_snapshot()
    validate_writable(snapshot.manifest)
    directory = _resolve_directory(reader.directory, snapshot, directory)
    fingerprints, errors = scan_directory(directory)
    # The name of an unreadable subdirectory may not be UTF-8.
    skipped = {path.encode(errors="backslashreplace").decode(): error for path, error in errors.items()}
    report = SyncReport(str(directory), dry_run, skipped=skipped)
    live_ids = [id for id in snapshot.list_ids() if id is not None]
    source_files = _load_source_files(snapshot)
    live_states = dict(zip(live_ids, source_files.get_states(live_ids), strict=True))
    if snapshot.manifest.request.images and not len(source_files.states):
        _validate_id_scheme(directory, live_ids, fingerprints)
    removed_states = _plan_removals(live_states, fingerprints, report)
    changes = _plan_changes(fingerprints, source_files.get_states(fingerprints), live_states, report)
    changes = _detect_moves(changes, removed_states)
    if not force:
        lost_ids = removed_states.keys() - {change.moved_from for change in changes}
        _validate_removals(directory, lost_ids, sum(state > 0 for state in live_states.values()))
    if dry_run:
        for change in changes:
            _record_change(report, change)
        report.removed = list(removed_states)
        return report
    images = format_images_path(reader.directory, directory)
    if images != snapshot.manifest.request.images:
        compact_gallery(
            reader, progress, update=lambda items, request: (items, replace(request, images=images))
        )
    _embed_changes(reader, snapshot, directory, changes, report, progress)
    report.removed = _remove_items(reader, _exclude_skipped_moves(removed_states, changes, report))
    return report


def _resolve_directory(gallery_directory: Path, snapshot: Snapshot, directory: Path | None) -> Path:
    request = snapshot.manifest.request
    if not request.embedding:
        raise InputError("this gallery records no model; build it from a directory of images")
    if directory is None:
        if not request.images:
            raise InputError("this gallery records no directory of images; give the directory to sync with")
        directory = gallery_directory / request.images
    if not is_directory(directory):
        raise NotFoundError(
            f"{directory} is not a directory, so nothing was changed; "
            "mount its disk, or give the directory that now holds the images"
        )
    return directory.resolve()


def _validate_id_scheme(directory: Path, ids: Iterable[str], paths: Iterable[str]) -> None:
    """Reject a gallery whose ids abbreviate their files' paths, since each file would be added again."""
    index = ImageNameIndex(paths)
    for id in ids:
        if (path := index.find_one(id)) not in (None, id):
            raise InputError(
                f"the item {id!r:.200} shows {path!r:.200}, but sync needs ids that are paths relative to "
                f"{directory}; build the gallery from that directory"
            )


def _plan_removals(
    live_states: dict[str, int], fingerprints: dict[str, int], report: SyncReport
) -> dict[str, int]:
    """Return the state of each item whose file is gone. An unreadable file or directory is not gone."""
    unreadable_paths = set(report.skipped)
    removed_states = {}
    for id, state in live_states.items():
        if state <= 0 or id in fingerprints:
            continue
        if unreadable_paths and not unreadable_paths.isdisjoint((id, *map(str, PurePosixPath(id).parents))):
            continue
        if state == ORIGIN_UNKNOWN:
            report.skipped[id] = "it has no file, but may have been put as a vector; delete it if it was not"
        else:
            removed_states[id] = state
    return removed_states


def _plan_changes(
    fingerprints: dict[str, int], states: Sequence[int], live_states: dict[str, int], report: SyncReport
) -> list[_FileChange]:
    changes = []
    for (id, fingerprint), state in zip(fingerprints.items(), states, strict=True):
        if state == fingerprint:
            report.unchanged += 1
        elif state <= 0 and id in live_states:
            report.skipped[id] = "the item of this id was put, and does not come from the file"
        elif state == -fingerprint or -ORIGIN_UNKNOWN <= state < 0:
            report.skipped[id] = "its item was deleted; rename the file to add it again"
        else:
            changes.append(_FileChange(id, state, fingerprint, is_new=state <= 0))
    return changes


def _detect_moves(changes: list[_FileChange], removed_states: dict[str, int]) -> list[_FileChange]:
    """Pair each new file with the one removed item that has its fingerprint, if there is one."""
    state_counts = Counter(removed_states.values())
    ids_by_state = {state: id for id, state in removed_states.items() if state_counts[state] == 1}
    return [
        replace(change, moved_from=ids_by_state.get(change.fingerprint)) if change.is_new else change
        for change in changes
    ]


def _validate_removals(directory: Path, lost_ids: set[str], tracked_count: int) -> None:
    """Reject removals that are more likely to mean an unmounted disk or the wrong directory."""
    counts_by_parent: Counter[Path] = Counter()
    for parent, item_count in Counter(id.rpartition("/")[0] for id in lost_ids).items():
        path = directory / parent
        while not (is_directory(path) or is_symlink(path)) and path != directory:
            path = path.parent
        counts_by_parent[path] += item_count
    for path, item_count in counts_by_parent.items():
        if not is_directory(path):
            raise _make_removal_error(f"{path} is a broken link", item_count, tracked_count)
        if item_count > _MAX_UNCONFIRMED_REMOVALS and not list_directory(path):
            raise _make_removal_error(f"{path} is empty", item_count, tracked_count)
    if lost_ids and (
        len(lost_ids) == tracked_count or len(lost_ids) > max(tracked_count // 2, _MAX_UNCONFIRMED_REMOVALS)
    ):
        raise _make_removal_error(f"their files are not in {directory}", len(lost_ids), tracked_count)


def _make_removal_error(cause: str, removed_count: int, tracked_count: int) -> ConflictError:
    return ConflictError(
        f"sync would remove {removed_count:,} of {tracked_count:,} items, because {cause}, so nothing was "
        "changed; check that the disk is mounted, or pass --force (force=True) if the files were deleted"
    )


def _embed_changes(
    reader: GalleryReader,
    snapshot: Snapshot,
    directory: Path,
    changes: list[_FileChange],
    report: SyncReport,
    progress: ProgressCallback,
) -> None:
    # A corrupt file is tried again by every sync, and alone it is no reason to load the model.
    for index, change in enumerate(changes):
        try:
            open_image(directory / change.id)
        except NearkinError as error:
            report.skipped[change.id] = str(error).replace(str(directory / change.id), "it")
        else:
            changes = changes[index:]
            break
    else:
        return
    embedder = Embedder(Recipe.from_json(snapshot.manifest.request.embedding or {}))
    for start in range(0, len(changes), _FILES_PER_WRITE):
        chunk = changes[start : start + _FILES_PER_WRITE]

        def report_progress(step: str, done_count: int, _: int, start: int = start) -> None:
            progress(step, start + done_count, len(changes))

        files = [ImageFile(directory / change.id) for change in chunk]
        spool = LocalFeatureSpool() if snapshot.catalogue.has_local_features else None
        vectors, errors = embed_files(embedder, files, None, report_progress, spool)
        report.skipped |= {chunk[index].id: message for index, message in errors.items()}
        embedded_files = [
            _EmbeddedFile(change, vectors[index], spool.get(index) if spool else b"")
            for index, change in enumerate(chunk)
            if index not in errors
        ]
        _commit_changes(reader, snapshot, embedded_files, report)


def _commit_changes(
    reader: GalleryReader, planned: Snapshot, embedded_files: list[_EmbeddedFile], report: SyncReport
) -> None:
    """Write one batch. An id that another writer has touched since the snapshot `planned` is skipped."""

    def create_batch(snapshot: Snapshot) -> ItemBatch | None:
        if snapshot.manifest.vector_type != planned.manifest.vector_type:
            raise RebuiltError("the gallery was rebuilt with another model or metric meanwhile; sync again")
        states = _load_source_files(snapshot).get_states(file.change.id for file in embedded_files)
        files = [
            file
            for file, state in zip(embedded_files, states, strict=True)
            if state == file.change.state and file.change.is_new == (snapshot.get_row(file.change.id) is None)
        ]
        if not files:
            return None
        return ItemBatch(
            ids=[file.change.id for file in files],
            metadata=[_choose_metadata(snapshot, file) for file in files],
            vectors=prepare_vectors(
                [file.vector for file in files], snapshot.metric, snapshot.dimension, "image {}".format
            ),
            local_features=[file.local_features for file in files],
            source_fingerprints=[file.change.fingerprint for file in files],
        )

    batch = commit_record(reader, create_batch)
    written_ids = set(batch.ids if batch else ())
    for change, _, _ in embedded_files:
        if change.id in written_ids:
            _record_change(report, change)
        else:
            report.skipped[change.id] = "its item was written during the sync"


def _choose_metadata(snapshot: Snapshot, file: _EmbeddedFile) -> bytes:
    """Return the item's current metadata, that of its previous path, or that which its path implies."""
    id, previous_id = file.change.id, file.change.moved_from
    if (row := snapshot.get_row(id)) is not None:
        return snapshot.catalogue.get_metadata(row)
    metadata = derive_metadata(id)
    if previous_id is not None and (row := snapshot.get_row(previous_id)) is not None:
        previous_vector = snapshot.raw_vectors.copy_vector(row)
        norms = np.linalg.norm(previous_vector) * np.linalg.norm(file.vector)
        if previous_vector @ file.vector >= _MIN_MOVED_SIMILARITY * norms:
            derived_fields = derive_metadata(previous_id).items()
            fields = snapshot.get_metadata(row).items()
            metadata |= {name: value for name, value in fields if (name, value) not in derived_fields}
    return encode_metadata(metadata, id)


def _exclude_skipped_moves(
    removed_states: dict[str, int], changes: list[_FileChange], report: SyncReport
) -> dict[str, int]:
    """Keep each item whose fingerprint a skipped new file has, so that a later sync can move its metadata."""
    skipped_fingerprints = {
        change.fingerprint for change in changes if change.is_new and change.id in report.skipped
    }
    for id, state in removed_states.items():
        if state in skipped_fingerprints:
            report.skipped[id] = "its file was moved, and the new path was skipped"
    return {id: state for id, state in removed_states.items() if state not in skipped_fingerprints}


def _remove_items(reader: GalleryReader, states_by_id: dict[str, int]) -> list[str]:
    """Delete the items whose state has not changed since the sync was planned, and return their ids."""

    def create_batch(snapshot: Snapshot) -> ItemBatch | None:
        states = _load_source_files(snapshot).get_states(states_by_id)
        ids = [id for id, state in zip(states_by_id, states, strict=True) if state == states_by_id[id]]
        return ItemBatch(deleted=ids, source_fingerprints=()) if ids else None

    batch = commit_record(reader, create_batch) if states_by_id else None
    return list(batch.deleted) if isinstance(batch, ItemBatch) else []


def _record_change(report: SyncReport, change: _FileChange) -> None:
    (report.added if change.is_new else report.updated).append(change.id)


def _load_source_files(snapshot: Snapshot) -> SourceFiles:
    return snapshot.catalogue.load_source_files(snapshot.manifest.request)
