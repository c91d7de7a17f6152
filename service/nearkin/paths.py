"""Path queries that raise I/O errors.

Since Python 3.14, `Path.exists`, `is_file`, `is_dir` and `is_symlink` return False on any `OSError`, and
`Path.glob` skips a directory that it cannot read. An unreadable file would then be treated as missing, and be
overwritten or left out. tests/test_paths.py bans those methods in the package.
"""

import errno
import fnmatch
import os
import stat
from pathlib import Path

_MISSING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def stat_path(path: Path | str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    """Return the status of `path`, or None if nothing exists there. Raise any other `OSError`."""
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116 (pathlib doubles the cost)
    except ValueError:  # The name has a null byte or cannot be encoded, so no file has it.
        return None
    except OSError as error:
        if error.errno in _MISSING_ERRNOS:
            return None
        raise


def path_exists(path: Path | str, *, follow_symlinks: bool = True) -> bool:
    """Return whether anything exists at `path`."""
    return stat_path(path, follow_symlinks=follow_symlinks) is not None


def is_file(path: Path | str) -> bool:
    """Return whether `path` is a regular file, or a symbolic link to one."""
    status = stat_path(path)
    return status is not None and stat.S_ISREG(status.st_mode)


def is_directory(path: Path | str) -> bool:
    """Return whether `path` is a directory, or a symbolic link to one."""
    status = stat_path(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_symlink(path: Path | str) -> bool:
    """Return whether `path` is a symbolic link."""
    status = stat_path(path, follow_symlinks=False)
    return status is not None and stat.S_ISLNK(status.st_mode)


def list_directory(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the sorted entries of `directory` that match the glob `pattern`, or none if it is missing."""
    try:
        names = os.listdir(directory)  # noqa: PTH208 (a directory of images may have millions of entries)
    except FileNotFoundError, NotADirectoryError:
        return []
    return [directory / name for name in sorted(fnmatch.filter(names, pattern))]
