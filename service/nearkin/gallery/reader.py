"""Following a gallery directory that any process may write to, rebuild, compact or move."""

import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nearkin.errors import DamagedError, NearkinError
from nearkin.gallery.replay import replay_records
from nearkin.gallery.snapshot import Snapshot
from nearkin.index.index_files import ShardHost, open_local_index
from nearkin.paths import path_exists
from nearkin.store.log_records import ItemBatch, LogRecord
from nearkin.store.manifest import (
    MANIFEST_FILE,
    FileSignature,
    Manifest,
    compute_fingerprint,
    get_file_signature,
    get_file_signatures,
    read_manifest,
    verify_files,
)
from nearkin.store.write_log import (
    HEAD_FILE,
    LOG_START,
    LogHead,
    LogPosition,
    LogReplacedError,
    WriteLog,
    encode_head,
)

REOPEN_INTERVAL_SECONDS = 0.25
"""How often the manifest and the log are opened by name, to see changes that NFS or an open file hides."""
# A fast refresh, which runs on a server's event loop, stays within these limits.
_MAX_FAST_REFRESH_BYTES = 1 << 16
_MAX_FAST_REFRESH_ITEMS = 4
_MAX_FAST_REFRESH_GALLERY_ROWS = 200_000


@dataclass(frozen=True, slots=True)
class _ReaderState:
    snapshot: Snapshot
    manifest_signature: FileSignature
    file_signatures: list[FileSignature]
    """Of the generation's files, when their checksums were verified."""
    log: WriteLog | None = None
    position: LogPosition = LOG_START
    head: LogHead | None = None
    head_content: bytes = b""
    """The content of the head that `snapshot` is up to date with."""
    reopen_time: float = 0.0
    """When to open the files by name again."""

    def has_unread_writes(self) -> bool:
        return self.head is not None and self.head.read() != self.head_content


class GalleryReader:
    """Provides the newest snapshot of a gallery directory."""

    def __init__(
        self, directory: Path, host: ShardHost | None = None, verified_fingerprints: Collection[str] = ()
    ) -> None:
        """Open the gallery. Checksums are verified unless the generation is in `verified_fingerprints`."""
        self.directory, self._host, self._verified_fingerprints = directory, host, verified_fingerprints
        self._manifest_path = str(directory / MANIFEST_FILE)
        self._lock = threading.Lock()
        self.load_error: str | None = None
        """Why the published version is not the one in use, if it is not."""
        self.corruption_error: str | None = None
        """How the files of the version in use are damaged, if they are. Nothing is answered from them."""
        self._state = self._load_state(None)

    @property
    def outage(self) -> str | None:
        """Why the remote shards cannot answer at present, if they cannot."""
        return self._host.outage if self._host else None

    @property
    def cached_snapshot(self) -> Snapshot:
        """The last snapshot, without any disk access."""
        return self._state.snapshot

    def get_snapshot(self) -> Snapshot:
        """Return a snapshot with every write that was acknowledged before this call."""
        return self.get_snapshot_if_current() or self._refresh().snapshot

    def get_snapshot_if_current(self) -> Snapshot | None:
        """Return the cached snapshot if it is up to date. This takes two system calls, and never blocks."""
        state = self._state
        if (
            self.corruption_error
            or get_file_signature(self._manifest_path) != state.manifest_signature
            or time.monotonic() > state.reopen_time
        ):
            return None
        try:
            return None if state.has_unread_writes() else state.snapshot
        except OSError:  # On NFS, another machine may have removed the file.
            return None

    def try_fast_refresh(self) -> Snapshot | None:
        """Return the newest snapshot if a short replay produces it, and no other thread is refreshing."""
        if self.corruption_error or self.load_error or not self._lock.acquire(blocking=False):
            return None
        try:
            with suppress(NearkinError, OSError):  # `get_snapshot` hits the error again, and handles it.
                # If the manifest has changed, `get_snapshot_if_current` detects that below.
                if time.monotonic() > self._state.reopen_time:
                    self._read_manifest_signature()
                self._state = _replay_log(self._state, only_if_fast=True)
        finally:
            self._lock.release()
        return self.get_snapshot_if_current()

    def get_interim_snapshot(self) -> Snapshot | None:
        """Return the old snapshot while a new version loads, as long as it lacks no acknowledged write."""
        state = self._state
        with suppress(NearkinError, OSError):
            if self.corruption_error or state.has_unread_writes():
                return None
            manifest = read_manifest(self.directory)
            if manifest.generation == state.snapshot.manifest.generation:
                return None
            if (
                manifest.request.read_only
                or LogHead(self.directory / manifest.generation).read_record_count() == manifest.carried
            ):
                return state.snapshot
        return None

    def get_published_state(self) -> tuple[Snapshot, LogPosition]:
        """Return the published version, which is the only one that may be changed, and the end of its log.

        It includes a write whose process died before it could count it in the head.
        """
        state = self._refresh()
        if self.load_error:
            raise DamagedError(
                f"nothing can be changed until the published version is repaired: {self.load_error}"
            )
        return state.snapshot, state.position

    def apply_committed_record(
        self, generation: Path, record: LogRecord, start: LogPosition, end: LogPosition
    ) -> None:
        """Replay a record that this process has just appended, which avoids reading it back."""
        with self._lock:
            state = self._state
            if state.position == start and state.log and state.log.generation == generation:
                snapshot = replay_records(state.snapshot, [record])
                head_content = encode_head(end.record_count)
                self._state = replace(state, snapshot=snapshot, position=end, head_content=head_content)

    def audit_files(self) -> str | None:
        """Retry a version that failed to load, and check the files in use. Report one that is missing."""
        with self._lock:
            if self.load_error or self.corruption_error:
                self._reload(reuse_snapshot=not self.corruption_error)
            state = self._state
            manifest = state.snapshot.manifest
            signatures = get_file_signatures(self.directory, manifest)
            pairs = zip(signatures, state.file_signatures, strict=True)
            if not self.corruption_error and any(new and new != old for new, old in pairs):
                self._reverify_files(state, signatures)
            if not path_exists(self._manifest_path):
                return f"{self._manifest_path} is missing"
            # Removed files stay mapped and valid, but a restart would not find them.
            names = [*manifest.files, HEAD_FILE] if state.log else manifest.files
            paths = (self.directory / manifest.generation / name for name in names)
            missing_path = next((path for path in paths if not path_exists(path)), None)
            if missing_path and not self.load_error and not self._has_manifest_changed(state):
                return f"{missing_path} is missing"
            return None

    def _reverify_files(self, state: _ReaderState, signatures: list[FileSignature]) -> None:
        try:
            verify_files(self.directory, state.snapshot.manifest)
            self._state = replace(state, file_signatures=signatures)
        except DamagedError as error:
            # A newer version may have removed the files during the verification.
            if self.load_error or not self._has_manifest_changed(state):
                self.corruption_error = str(error)

    def _read_manifest_signature(self) -> FileSignature:
        with suppress(OSError):
            # An NFS client answers `stat` from its cache, and queries the server at each `open`.
            os.close(os.open(self._manifest_path, os.O_RDONLY))
        return get_file_signature(self._manifest_path)

    def _has_manifest_changed(self, state: _ReaderState) -> bool:
        return self._read_manifest_signature() != state.manifest_signature

    def _refresh(self) -> _ReaderState:
        with self._lock:
            has_error = self.load_error or self.corruption_error
            should_retry = has_error and time.monotonic() > self._state.reopen_time
            if should_retry or self._has_manifest_changed(self._state):
                self._reload(reuse_snapshot=not self.corruption_error)
            elif not self.corruption_error:
                self._follow_log()
            if self.corruption_error:
                raise DamagedError(self.corruption_error)
            return self._state

    def _follow_log(self) -> None:
        state = self._state
        try:
            self._state = _replay_log(state)
        except (DamagedError, OSError) as error:
            # A newer version, or a copy of the directory, may have replaced the log.
            self._reload(reuse_snapshot=False)
            with suppress(OSError):
                if self.load_error and (isinstance(error, LogReplacedError) or state.has_unread_writes()):
                    self.corruption_error = str(error)

    def _reload(self, reuse_snapshot: bool) -> None:
        signature, state, start_time = self._read_manifest_signature(), self._state, time.monotonic()
        try:
            self._state = self._load_state(state if reuse_snapshot else None)
            self.load_error = self.corruption_error = None
        except (NearkinError, OSError) as error:
            # The old version stays in use, with whatever can still be read of its log.
            with suppress(NearkinError, OSError):
                state = _replay_log(state)
            now = time.monotonic()
            # A retry reads every file, so the delay keeps retries below a tenth of the time.
            reopen_time = now + REOPEN_INTERVAL_SECONDS + 10 * (now - start_time)
            self._state = replace(state, manifest_signature=signature, reopen_time=reopen_time)
            self.load_error = str(error)

    def _load_state(self, previous: _ReaderState | None) -> _ReaderState:
        while True:
            signature = self._read_manifest_signature()
            try:
                manifest = read_manifest(self.directory)
                if previous and get_file_signatures(self.directory, manifest) == previous.file_signatures:
                    with suppress(LogReplacedError):
                        snapshot = previous.snapshot.with_manifest(manifest)
                        return _replay_log(replace(previous, snapshot=snapshot, manifest_signature=signature))
                return self._open_generation(manifest, signature)
            except NearkinError, OSError, RuntimeError:
                # A newer version may have removed the files while they were being opened.
                if self._read_manifest_signature() == signature:
                    raise

    def _open_generation(self, manifest: Manifest, manifest_signature: FileSignature) -> _ReaderState:
        generation = self.directory / manifest.generation
        file_signatures = get_file_signatures(self.directory, manifest)
        if compute_fingerprint(self.directory, manifest) not in self._verified_fingerprints:
            verify_files(self.directory, manifest)
        snapshot = Snapshot.open(generation, manifest, self._host.open if self._host else open_local_index)
        log = None if manifest.request.read_only else WriteLog(generation)
        return _replay_log(_ReaderState(snapshot, manifest_signature, file_signatures, log))


def _replay_log(state: _ReaderState, only_if_fast: bool = False) -> _ReaderState:
    """Replay the records after `state`. With `only_if_fast`, return `state` itself if that would be slow."""
    now = time.monotonic()
    reopen_time = now + REOPEN_INTERVAL_SECONDS
    if not state.log:
        return replace(state, reopen_time=reopen_time)
    if only_if_fast and state.log.path.stat().st_size - state.position.offset > _MAX_FAST_REFRESH_BYTES:
        return state
    head = state.head
    if head and only_if_fast and now <= state.reopen_time:
        reopen_time = state.reopen_time
    else:
        head = LogHead(state.log.generation)
    acknowledged_count = head.read_record_count()
    records, position = state.log.read(state.position, acknowledged_count)
    if only_if_fast and not _is_fast_to_replay(state.snapshot, records):
        return state
    return _ReaderState(
        replay_records(state.snapshot, records),
        state.manifest_signature,
        state.file_signatures,
        state.log,
        position,
        head,
        encode_head(acknowledged_count),
        reopen_time,
    )


def _is_fast_to_replay(snapshot: Snapshot, records: list[LogRecord]) -> bool:
    batches = [record for record in records if isinstance(record, ItemBatch)]
    if not batches:
        return True
    item_count = sum(len(batch.ids) + len(batch.deleted) for batch in batches)
    return item_count <= _MAX_FAST_REFRESH_ITEMS and snapshot.row_count <= _MAX_FAST_REFRESH_GALLERY_ROWS
