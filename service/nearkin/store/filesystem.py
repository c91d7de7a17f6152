"""Syncing, locking and storage errors, portable to Linux, macOS, NFS and bind mounts."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nearkin.errors import NoSpaceError, ReadOnlyError

LOCK_FILE = "nearkin-lock"
_MAX_TRANSFER_BYTES = 1 << 30
"""One system call transfers less than 2 GiB."""
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM)
_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)


@contextmanager
def translate_storage_errors(directory: Path) -> Iterator[None]:
    """Translate the `OSError` of a full or read-only volume into an error that names `directory`."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE_ERRNOS:
            raise NoSpaceError(
                f"the disk of {directory} is full, and nothing was changed; free some space"
            ) from error
        if error.errno in _READ_ONLY_ERRNOS:
            raise ReadOnlyError(
                f"{directory} is read-only for this process; mount it writable to change it"
            ) from error
        raise


@contextmanager
def open_descriptor(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Open a file as a bare descriptor.

    A file object makes several more system calls, and in a busy server each one releases the GIL.
    """
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_at(descriptor: int, length: int, offset: int) -> bytes:
    """Read `length` bytes at `offset`, or up to the end of the file."""
    chunks = [os.pread(descriptor, min(length, _MAX_TRANSFER_BYTES), offset)]
    bytes_read = len(chunks[0])
    while chunks[-1] and bytes_read < length:
        chunk_length = min(length - bytes_read, _MAX_TRANSFER_BYTES)
        chunks.append(os.pread(descriptor, chunk_length, offset + bytes_read))
        bytes_read += len(chunks[-1])
    return b"".join(chunks)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    """Write all of `data` at `offset`."""
    bytes_written = 0
    while bytes_written < len(data):
        chunk = memoryview(data)[bytes_written : bytes_written + _MAX_TRANSFER_BYTES]
        bytes_written += os.pwrite(descriptor, chunk, offset + bytes_written)


def sync_path(path: Path) -> None:
    """Make a file, or the entries of a directory, durable."""
    with open_descriptor(path) as descriptor:
        sync_descriptor(descriptor)


def sync_descriptor(descriptor: int) -> None:
    """Make an open file durable.

    On macOS, `fsync` stops at the drive's cache and `F_FULLFSYNC` flushes it. Volumes that lack the
    latter, such as SMB shares, reject it with one of `_UNSUPPORTED_ERRNOS`.
    """
    full_sync = getattr(fcntl, "F_FULLFSYNC", None)
    if full_sync is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    os.fsync(descriptor)


@contextmanager
def lock_directory(directory: Path, name: str = LOCK_FILE, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Lock `directory` against every other thread, process and NFS client.

    The lock is `flock` on the file `name`, since NFS forwards only the locks of files. The directory itself
    is locked too, which works where the file cannot be created, and excludes a process of nearkin 0.1.
    """
    with _hold_flock(os.open(directory, os.O_RDONLY), mode), ExitStack() as locks:
        descriptor = _open_lock_file(directory / name, is_shared=bool(mode & fcntl.LOCK_SH))
        if descriptor is not None:
            locks.enter_context(_hold_flock(descriptor, mode))
        yield


def is_directory_locked(directory: Path) -> bool:
    """Return whether the lock of `directory` is held, as it is throughout a build or compaction."""
    try:
        with lock_directory(directory, mode=fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


@contextmanager
def _hold_flock(descriptor: int, mode: int) -> Iterator[None]:
    """Lock `descriptor`, and on exit unlock and close it."""
    try:
        fcntl.flock(descriptor, mode)
        try:
            yield
        finally:
            # Closing is not enough: a child that was forked meanwhile shares the lock.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _open_lock_file(path: Path, is_shared: bool) -> int | None:
    """Open a lock file for writing, which NFS requires for an exclusive lock, or else for reading.

    The holder of a shared lock only reads the gallery, so it creates no file.
    """
    access_modes = [os.O_RDWR, os.O_RDONLY]
    if is_shared:
        access_modes = [os.O_RDONLY]
    elif path.name == LOCK_FILE:
        # On Docker Desktop's bind mounts, a lock on the descriptor that created the file excludes nobody.
        with suppress(OSError):
            path.touch(exist_ok=False)
    for access_mode in access_modes:
        try:
            return os.open(path, access_mode)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno not in _READ_ONLY_ERRNOS:
                raise
    return None
