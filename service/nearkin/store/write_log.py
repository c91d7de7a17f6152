"""The write log: the records written since a generation was built, appended to one file.

Each record ends with a checksum that is seeded with the previous one. So a position identifies one history,
and a reader detects a log that was replaced by another. Files are opened by name for each use, which follows
a moved directory and makes an NFS client query its server.

A small head file counts the acknowledged records. Every search reads it to detect other processes' writes,
and it distinguishes a truncated log from a record that a crash left incomplete.
"""

import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from nearkin.errors import DamagedError
from nearkin.paths import path_exists
from nearkin.store.filesystem import (
    lock_directory,
    open_descriptor,
    read_at,
    sync_descriptor,
    sync_path,
    write_at,
)
from nearkin.store.log_records import LogRecord, decode_record, encode_record
from nearkin.store.manifest import FORMAT_VERSION, Manifest, read_manifest, replace_manifest
from nearkin.store.older_formats import SQLITE_LOG_FILE, has_sqlite_log, read_sqlite_log, remove_sqlite_log

HEAD_FILE = "writes.head"
LOG_FILE = "writes.log"
_RECORD_HEADER = struct.Struct("<4sdQ")
"""A record's tag, its time and the length of its body."""
_CHECKSUM = struct.Struct("<Q")
_HEAD = struct.Struct("<QQ")
_RECOVERY_HINT = "restore the gallery from a backup"


class LogPosition(NamedTuple):
    """A position in a log: the number of records before it, their bytes, and the last one's checksum."""

    record_count: int = 0
    offset: int = 0
    checksum: int = 0


LOG_START = LogPosition()


class LogReplacedError(DamagedError):
    """The log no longer holds the records that were read from it, and must be read from its start."""


class LogHead:
    """A generation's head file, held open so that polling for new writes takes one system call."""

    def __init__(self, generation: Path) -> None:
        self._path = f"{generation}/{HEAD_FILE}"
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            raise DamagedError(f"{self._path} is missing; {_RECOVERY_HINT}") from None
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read(self) -> bytes:
        """Return the file's content, which changes with each write."""
        return os.pread(self._descriptor, 2 * _HEAD.size, 0)

    def read_record_count(self) -> int:
        """Return the number of acknowledged records."""
        # The first read may be torn by another process's write.
        for _ in range(2):
            content = self.read()
            record_count = int.from_bytes(content[:8], "little")
            if content == encode_head(record_count):
                return record_count
        raise DamagedError(f"{self._path} does not match its checksum; {_RECOVERY_HINT}")


def encode_head(record_count: int) -> bytes:
    """Return the head file's content after `record_count` records."""
    return _HEAD.pack(record_count, xxhash.xxh3_64_intdigest(str(record_count).encode()))


class WriteLog:
    """The write log of one generation. It holds no file open."""

    def __init__(self, generation: Path) -> None:
        self.generation = generation
        self.path = generation / LOG_FILE
        self._head_path = generation / HEAD_FILE

    @classmethod
    def create(cls, generation: Path, records: Sequence[LogRecord] = ()) -> WriteLog:
        """Create the log of a staged generation, whose publication will sync it."""
        log = cls(generation)
        log.path.write_bytes(_frame_records(records, LOG_START)[0])
        log._head_path.write_bytes(encode_head(len(records)))
        return log

    def lock(self) -> AbstractContextManager[None]:
        """Exclude every other writer."""
        return lock_directory(self.generation, HEAD_FILE)

    def read(
        self, start: LogPosition = LOG_START, acknowledged_count: int | None = None
    ) -> tuple[list[LogRecord], LogPosition]:
        """Return the complete records after `start`, and the position after them.

        They include any that the head does not count: it is not synced, so a power failure can set it back.
        `acknowledged_count` is the head's count, if the caller has just read it.
        """
        if acknowledged_count is None:
            acknowledged_count = LogHead(self.generation).read_record_count()
        try:
            with open_descriptor(self.path) as descriptor:
                records, end = self._read_records(descriptor, start)
        except FileNotFoundError:
            return self._read_format_1(start, acknowledged_count)
        if end.record_count < acknowledged_count:
            raise DamagedError(
                f"{self.path} holds {end.record_count} of {acknowledged_count} acknowledged writes; "
                + _RECOVERY_HINT
            )
        return records, end

    def append(self, end: LogPosition, records: Sequence[LogRecord]) -> LogPosition:
        """Append `records` durably, with one sync, and return the new end.

        Call it with the log locked, read up to `end`, and upgraded.
        """
        data, new_end = _frame_records(records, end)
        # Both are opened first, so that they belong to one directory even while that is being replaced.
        with (
            open_descriptor(self.path, os.O_WRONLY) as log_descriptor,
            open_descriptor(self._head_path, os.O_WRONLY) as head_descriptor,
        ):
            if os.fstat(log_descriptor).st_size > end.offset:
                os.ftruncate(log_descriptor, end.offset)
            try:
                write_at(log_descriptor, data, end.offset)
                sync_descriptor(log_descriptor)
                write_at(head_descriptor, encode_head(new_end.record_count), 0)
            except OSError:
                with suppress(OSError):
                    os.ftruncate(log_descriptor, end.offset)
                raise
        return new_end

    def read_oldest_write_time(self) -> float:
        """Return the time of the first record without reading its body, or 0 if there is none."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            header = file.read(_RECORD_HEADER.size)
            if len(header) == _RECORD_HEADER.size and LogHead(self.generation).read_record_count():
                return float(_RECORD_HEADER.unpack(header)[1])
        return 0.0

    def upgrade_format(self, manifest: Manifest, end: LogPosition) -> LogPosition:
        """Convert the manifest and the log to the newest format, and return the log's `end` after that.

        Call it with the log locked. A crash at any point leaves a complete log, and the next call resumes.
        """
        if manifest.format < FORMAT_VERSION:
            # This comes first, so that a process of an older release stops using the log.
            replace_manifest(self.generation.parent, manifest)
        if manifest.last_write is not None:  # The generation is newer than format 1.
            return end
        if not path_exists(self.path):
            pending_path = self.generation / f"{LOG_FILE}.new"
            data, _ = _frame_records(self.read()[0], LOG_START)
            pending_path.write_bytes(data)
            sync_path(pending_path)
            pending_path.replace(self.path)
        elif not has_sqlite_log(self.generation):
            return end
        sync_path(self.generation)
        remove_sqlite_log(self.generation)
        return self.read()[1]

    def _read_records(self, descriptor: int, position: LogPosition) -> tuple[list[LogRecord], LogPosition]:
        """Read from `position` up to the first incomplete record."""
        file_size = os.fstat(descriptor).st_size
        if position.record_count:
            previous_checksum = os.pread(descriptor, _CHECKSUM.size, max(position.offset - _CHECKSUM.size, 0))
            if previous_checksum != _CHECKSUM.pack(position.checksum):
                raise LogReplacedError(f"{self.path} has lost writes that it held; {_RECOVERY_HINT}")
        records = []
        while position.offset < file_size:
            header = os.pread(descriptor, _RECORD_HEADER.size, position.offset)
            if len(header) < _RECORD_HEADER.size:
                break
            tag, write_time, body_length = _RECORD_HEADER.unpack(header)
            body_offset = position.offset + _RECORD_HEADER.size
            end_offset = body_offset + body_length + _CHECKSUM.size
            if end_offset > file_size:
                break
            data = read_at(descriptor, end_offset - body_offset, body_offset)
            body = data[:body_length]
            checksum = _compute_record_checksum(header, body, position.checksum)
            if data[body_length:] != _CHECKSUM.pack(checksum):
                break
            position = LogPosition(position.record_count + 1, end_offset, checksum)
            records.append(decode_record(tag, body, write_time))
        return records, position

    def _read_format_1(
        self, start: LogPosition, acknowledged_count: int
    ) -> tuple[list[LogRecord], LogPosition]:
        if start.offset:
            raise LogReplacedError(f"{self.path} is missing; {_RECOVERY_HINT}")
        if start.record_count >= max(acknowledged_count, 1):
            return [], start
        try:
            if has_sqlite_log(self.generation):
                batches = read_sqlite_log(self.generation, acknowledged_count)
                return [*batches[start.record_count :]], LogPosition(len(batches))
        except DamagedError, FileNotFoundError:
            if not path_exists(self.path):
                raise
        if path_exists(self.path):  # Another process has just converted it.
            return self.read(start)
        if acknowledged_count:
            raise DamagedError(f"{self.path} (in format 1, {SQLITE_LOG_FILE}) is missing; {_RECOVERY_HINT}")
        return [], start


def read_log(directory: Path, manifest: Manifest) -> tuple[list[LogRecord], LogPosition]:
    """Return all records of a gallery's log, and its end. A read-only gallery has none."""
    if manifest.request.read_only:
        return [], LOG_START
    return WriteLog(directory / manifest.generation).read()


def verify_log(directory: Path, manifest: Manifest) -> None:
    """Raise `DamagedError` unless the gallery's log holds every acknowledged write."""
    read_log(directory, manifest)


@contextmanager
def lock_published_log(directory: Path) -> Iterator[Manifest]:
    """Block writes to a gallery and the publication of other versions, and yield its manifest."""
    manifest = read_manifest(directory)
    while True:
        generation = manifest.generation
        with ExitStack() as lock:
            with suppress(FileNotFoundError):  # A compaction has just removed it.
                lock.enter_context(WriteLog(directory / generation).lock())
            manifest = read_manifest(directory)
            if manifest.generation == generation:
                yield manifest
                return


def _frame_records(records: Sequence[LogRecord], start: LogPosition) -> tuple[bytes, LogPosition]:
    """Return the bytes of `records` as they follow `start`, and the position after them."""
    frames, checksum = [], start.checksum
    for record in records:
        tag, body = encode_record(record)
        header = _RECORD_HEADER.pack(tag, record.time, len(body))
        checksum = _compute_record_checksum(header, body, checksum)
        frames += [header, body, _CHECKSUM.pack(checksum)]
    data = b"".join(frames)
    return data, LogPosition(start.record_count + len(records), start.offset + len(data), checksum)


def _compute_record_checksum(header: bytes, body: bytes, previous_checksum: int) -> int:
    return xxhash.xxh3_64_intdigest(body, xxhash.xxh3_64_intdigest(header, previous_checksum))
