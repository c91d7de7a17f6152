"""Protecting acknowledged writes when a build, a restore or an alias switch replaces their gallery.

A record keeps its time wherever it is copied, so within a lineage the time identifies the write.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nearkin.errors import ConflictError, DamagedError, InputError, NearkinError
from nearkin.paths import stat_path
from nearkin.store.log_records import ItemBatch, LogRecord
from nearkin.store.manifest import Manifest, read_manifest
from nearkin.store.staging import list_generations
from nearkin.store.stored_items import ByteStringArray
from nearkin.store.write_log import LogHead, WriteLog, lock_published_log, read_log


def get_last_write_time(manifest: Manifest, records: Sequence[LogRecord]) -> float | None:
    """Return the time of a gallery's newest write, given the `records` of its log."""
    if records:
        return records[-1].time
    return manifest.last_write


def validate_no_writes_lost(directory: Path, new_ids: Sequence[str] | None = None) -> None:
    """Reject a build over a gallery that has taken writes since it was built from its source.

    Call it before the work, and again with writes blocked. Pass `new_ids` once they are known: format 1 did
    not record compacted writes, but those changed the ids or their order.
    """
    manifest = _try_read_manifest(directory)
    generations = list_generations(directory)
    if manifest:
        generations = [directory / manifest.generation]
    hint = (
        f"give {directory} itself as the SOURCE to keep its items, run `nearkin sync` to follow a directory "
        "of images, or pass --discard-writes"
    )
    if (manifest and manifest.last_write) or any(map(_has_writes, generations)):
        raise InputError(
            f"{directory} has taken writes since it was built, and building over it would undo them; {hint}"
        )
    is_format_1 = manifest is not None and manifest.last_write is None
    if is_format_1 and new_ids is not None and _has_other_ids(generations[0], new_ids):
        raise InputError(
            f"{directory} has other items than the source, and nearkin 0.1, which stored it, "
            f"did not record whether they were written since its build; {hint}"
        )


def validate_restorable(directory: Path, copy_write_time: float | None) -> None:
    """Reject a copy, whose newest write has `copy_write_time`, over a gallery with writes that it lacks.

    An earlier backup may be replaced, and so may a gallery whose manifest or log is damaged.
    """
    manifest = _try_read_manifest(directory)
    if manifest is None or manifest.request.read_only:
        return
    try:
        records, _ = read_log(directory, manifest)
    except DamagedError:
        return
    # Format 1 did not mark its backups.
    is_backup = manifest.is_backup or manifest.format == 1
    if is_backup and len(records) == manifest.carried:
        return
    last_write_time = get_last_write_time(manifest, records)
    if last_write_time and last_write_time != copy_write_time:
        raise InputError(
            f"{directory} has taken writes that the copy may lack, and replacing it would undo them; "
            "choose another directory, or pass --discard-writes"
        )


@contextmanager
def carry_over_writes(source: Path, target: Path) -> Iterator[None]:
    """Give the gallery `target` the writes of `source` that it lacks, and block writes to both meanwhile.

    Raise `ConflictError` if it lacks writes that it cannot be given. Galleries of different lineages share no
    history, so nothing is carried between them.
    """
    with ExitStack() as locks:
        try:
            source_manifest = locks.enter_context(lock_published_log(source))
            target_manifest = locks.enter_context(lock_published_log(target))
            if source_manifest.lineage == target_manifest.lineage:
                _append_missing_records(source, source_manifest, target, target_manifest)
        except DamagedError as error:
            raise _create_conflict_error(source, target, f"a file is damaged ({error})") from error
        yield


def _append_missing_records(
    source: Path, source_manifest: Manifest, target: Path, target_manifest: Manifest
) -> None:
    source_records, _ = read_log(source, source_manifest)
    target_records, target_end = read_log(target, target_manifest)
    source_times = [source_manifest.last_write, *(record.time for record in source_records)]
    target_times = [target_manifest.last_write, *(record.time for record in target_records)]
    if not source_times[-1] or source_times[-1] in (target_manifest.inherited_write, *target_times):
        return
    if target_times[-1] not in source_times:
        reason = f"{source.name!r} has compacted them, or {target.name!r} has writes of its own"
        raise _create_conflict_error(source, target, reason)
    missing_records = source_records[source_times.index(target_times[-1]) :]
    if target_manifest.request.read_only:
        raise _create_conflict_error(source, target, f"{target.name!r} is read-only")
    has_vectors = any(isinstance(record, ItemBatch) and record.ids for record in missing_records)
    if has_vectors and source_manifest.vector_type != target_manifest.vector_type:
        raise _create_conflict_error(source, target, "their vectors have another model, dimension or metric")
    log = WriteLog(target / target_manifest.generation)
    log.append(log.upgrade_format(target_manifest, target_end), missing_records)


def _create_conflict_error(source: Path, target: Path, reason: str) -> ConflictError:
    return ConflictError(
        f"{source.name!r} may have writes that {target.name!r} lacks, and they cannot be carried over: "
        f"{reason}; pause writes and build {target.name!r} from {source.name!r} again, "
        "or switch with --discard-writes"
    )


def _try_read_manifest(directory: Path) -> Manifest | None:
    with suppress(NearkinError):
        return read_manifest(directory)
    return None


def _has_writes(generation: Path) -> bool:
    log = WriteLog(generation)
    with suppress(NearkinError):
        return LogHead(generation).read_record_count() > 0 or bool(log.read()[0])
    status = stat_path(log.path)
    return status is not None and status.st_size > 0


def _has_other_ids(generation: Path, ids: Sequence[str]) -> bool:
    with suppress(OSError, ValueError, EOFError):
        return ByteStringArray(generation, "ids").to_list() != [id.encode() for id in ids]
    return True
