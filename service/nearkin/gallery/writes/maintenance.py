"""Tuning, backing up and verifying a gallery while it is in use."""

import fcntl
import shutil
from dataclasses import replace
from pathlib import Path

from nearkin.core import ProgressCallback
from nearkin.errors import DamagedError
from nearkin.gallery.build.generation import generate_version
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.writes.compaction import compact_gallery, validate_compactable
from nearkin.rerank.reciprocal.neighbourhoods import EncodingParameters
from nearkin.rerank.settings import Rerank, merge_defaults, resolve_method, validate_default_method
from nearkin.store.filesystem import lock_directory, translate_storage_errors
from nearkin.store.manifest import BuildRequest, read_manifest, replace_manifest, verify_files
from nearkin.store.staging import block_writes, stage_generation, validate_destination
from nearkin.store.write_log import WriteLog, read_log, verify_log
from nearkin.store.write_protection import get_last_write_time, validate_restorable


def set_defaults(reader: GalleryReader, rerank: Rerank, reason: str, progress: ProgressCallback) -> None:
    """Store re-ranking defaults: in the manifest, or in a new generation if they need other files."""

    def update_request(request: BuildRequest) -> BuildRequest:
        return replace(request, rerank=settings, reason=reason)

    validate_compactable(reader.get_snapshot())
    with translate_storage_errors(reader.directory), lock_directory(reader.directory):
        snapshot, _ = reader.get_published_state()
        settings = merge_defaults(rerank.to_json(), snapshot.defaults)
        method = resolve_method(Rerank(), settings)
        validate_default_method(method)
        neighbourhoods = snapshot.neighbourhoods
        needs_new_files = (
            EncodingParameters.from_settings(settings) != neighbourhoods.parameters
            or (settings.get("cameras") and neighbourhoods.cameras is None)
            or method.precomputes
        )
        if not needs_new_files:
            manifest = replace(
                snapshot.manifest,
                request=update_request(snapshot.manifest.request),
                rerank=settings,
                reason=reason,
                version=generate_version(),
            )
            with block_writes(reader.directory):
                replace_manifest(reader.directory, manifest)
            return
    compact_gallery(reader, progress, update=lambda contents, request: (contents, update_request(request)))


def back_up_gallery(
    directory: Path, output_directory: Path, overwrite: bool, discard_writes: bool = False
) -> None:
    """Copy a gallery with every write that was acknowledged before this call."""
    is_same_directory = output_directory.resolve() == directory.resolve()
    validate_destination(output_directory, (overwrite or discard_writes) and not is_same_directory)
    read_manifest(directory)
    with lock_directory(directory, mode=fcntl.LOCK_SH), stage_generation(output_directory) as staged:
        manifest = read_manifest(directory)
        request = manifest.request
        records, _ = read_log(directory, manifest)
        if not request.read_only:
            WriteLog.create(staged.path, records)
        last_write_time = get_last_write_time(manifest, records)
        if not discard_writes:
            validate_restorable(output_directory, last_write_time)
        verify_files(directory, manifest)
        for name in manifest.files:
            shutil.copyfile(directory / manifest.generation / name, staged.path / name)
        if request.images:
            request = replace(request, images=str(directory.resolve() / request.images))
        backup_manifest = replace(
            manifest,
            request=request,
            generation=staged.name,
            carried=len(records),
            inherited_write=last_write_time,
            is_backup=True,
            numbering=manifest.lineage,
        )
        staged.sync_files()
        with staged.block_writes():
            if not discard_writes:
                validate_restorable(output_directory, last_write_time)
            staged.publish(backup_manifest)


def verify_gallery(directory: Path) -> None:
    """Verify every stored file. Raise `DamagedError`, naming those that differ from what was written."""
    manifest = read_manifest(directory)
    try:
        verify_files(directory, manifest)
        verify_log(directory, manifest)
    except DamagedError, FileNotFoundError:
        if read_manifest(directory).generation == manifest.generation:
            raise
        verify_gallery(directory)  # A compaction removed the files meanwhile.
