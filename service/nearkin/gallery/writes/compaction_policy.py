"""When to compact. A server and an open `Gallery` follow the same policy."""

import os
import time
from contextlib import suppress

from nearkin.errors import NearkinError
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.snapshot import Snapshot
from nearkin.store.filesystem import is_directory_locked
from nearkin.store.manifest import read_manifest
from nearkin.store.write_log import WriteLog

# These bound the time and memory of the replay with which a process opens the gallery.
MAX_CHANGED_ROWS = 20_000
MAX_BATCHES = 5_000
MAX_PATCHES = 50_000
MAX_PATCHED_ITEMS = 500_000
MAX_WRITTEN_BYTES = 256 << 20

MAX_WRITE_AGE_SECONDS = 3600
"""Bounds how long a deleted item stays on disk."""
_MIN_CHANGED_ROWS = 64
_BULK_LOAD_ROWS_PER_SECOND = 400
_RATE_WINDOW_SECONDS = 0.25
_COOLDOWN_SECONDS = 1.0
_FAILURE_BACKOFF_SECONDS = 60.0


def is_compaction_due(snapshot: Snapshot) -> bool:
    """Return whether the writes since the last compaction have reached a threshold of size or age."""
    max_changed_rows = min(max(snapshot.manifest.size // 4, _MIN_CHANGED_ROWS), MAX_CHANGED_ROWS)
    return snapshot.record_count > 0 and (
        snapshot.change_count >= max_changed_rows
        or snapshot.record_count - snapshot.patch_count >= MAX_BATCHES
        or snapshot.patch_count >= MAX_PATCHES
        or snapshot.catalogue.patched_item_count >= MAX_PATCHED_ITEMS
        or snapshot.catalogue.written_bytes >= MAX_WRITTEN_BYTES
        or _is_overdue(snapshot.oldest_write_time)
    )


class CompactionPolicy:
    """Decides when a compaction of one gallery starts. The caller runs it, and records its outcome."""

    def __init__(self, reader: GalleryReader) -> None:
        self.failure: str | None = None
        """The error of the last compaction, for as long as another is due."""
        self._reader = reader
        self._earliest_start = 0.0
        self._window_start = time.monotonic()
        self._window_change_count = reader.cached_snapshot.change_count

    def should_start(self) -> bool:
        """Return whether a compaction is due and can start now. This replays nothing."""
        snapshot, directory = self._reader.cached_snapshot, self._reader.directory
        is_bulk_load = self._measure_write_rate(snapshot) >= _BULK_LOAD_ROWS_PER_SECOND
        if not self._has_overdue_write():
            if not is_compaction_due(snapshot):
                self.failure = None
                return False
            if is_bulk_load and snapshot.change_count < MAX_CHANGED_ROWS:
                return False  # The load would make another compaction due before this one had finished.
        if time.monotonic() < self._earliest_start or not os.access(directory, os.W_OK):
            return False
        return not is_directory_locked(directory)

    def record_outcome(self, error: BaseException | None) -> None:
        """Record that a compaction has finished, or failed with `error`, which delays the next one."""
        self.failure = None
        self._earliest_start = time.monotonic() + _COOLDOWN_SECONDS
        if error:
            self.failure = f"compaction failed: {error}"
            self._earliest_start += _FAILURE_BACKOFF_SECONDS

    def _measure_write_rate(self, snapshot: Snapshot) -> float:
        """Return the rows changed per second in the current window, and start another if it is over."""
        now = time.monotonic()
        elapsed_seconds = now - self._window_start
        changed_rows = snapshot.change_count - self._window_change_count
        if elapsed_seconds >= _RATE_WINDOW_SECONDS:
            self._window_start, self._window_change_count = now, snapshot.change_count
        return changed_rows / max(elapsed_seconds, _RATE_WINDOW_SECONDS)

    def _has_overdue_write(self) -> bool:
        """Read the age from the log, which also has other processes' writes that were not replayed here."""
        directory = self._reader.directory
        with suppress(NearkinError, OSError):  # The reader reports a damaged gallery.
            log = WriteLog(directory / read_manifest(directory).generation)
            return _is_overdue(log.read_oldest_write_time())
        return False


def _is_overdue(write_time: float) -> bool:
    return write_time > 0 and time.time() - write_time > MAX_WRITE_AGE_SECONDS
