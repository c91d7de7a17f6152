"""Asserting that a directory is only read."""

import ctypes
import os
import sys
from contextlib import contextmanager, suppress

import pytest

IN_CLOSE_WRITE = 8


@contextmanager
def assert_only_read(directory):
    """Fail if a file in `directory` is changed or, on Linux, even opened for writing."""

    def read_state():
        return {
            path: (path.read_bytes(), path.stat().st_mtime_ns)
            for path in directory.rglob("*")
            if path.is_file()
        }

    initial_state, inotify_descriptor = read_state(), None
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        inotify_descriptor = libc.inotify_init1(os.O_NONBLOCK)
        for watched_directory in (directory, *(path for path in directory.rglob("*") if path.is_dir())):
            assert libc.inotify_add_watch(inotify_descriptor, bytes(watched_directory), IN_CLOSE_WRITE) >= 0
    try:
        yield
        if inotify_descriptor is not None:
            with suppress(BlockingIOError):
                pytest.fail(f"opened for writing: {os.read(inotify_descriptor, 4096)}")
        assert read_state() == initial_state
    finally:
        if inotify_descriptor is not None:
            os.close(inotify_descriptor)
