"""Checks that every reader shares: the kind of file, its unpacked size and nesting, and one-line errors."""

import errno
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nearkin import limits
from nearkin.errors import InputError, LimitError, NearkinError, NotFoundError

_MAX_COMPRESSION_RATIO = 20
"""Features compress about 2 to 10 times, a decompression bomb about 1,000 times."""

_HTML = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)?<(!doctype html|html|head)\b", re.I | re.S
)


@contextmanager
def translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert whatever a parser raises on a corrupt file into an error that names the file and the cause."""
    try:
        yield
    except NearkinError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise LimitError(f"{path.name} needs more memory than there is, or is damaged") from error
        if isinstance(error, PermissionError):
            raise InputError(f"{path.name} may not be read by this user; check its permissions") from error
        cause = truncate_text(str(error).replace(str(path), path.name), 200) or type(error).__name__
        raise InputError(f"{path.name} is damaged or is not {format_name}: {cause}") from error


def validate_file(path: Path) -> None:
    """Reject a missing or empty file, a directory, an HTML page or a Git LFS pointer, naming which it is."""
    with translate_read_errors(path, "a readable file"):
        try:
            mode = path.stat().st_mode
        except FileNotFoundError, NotADirectoryError:
            raise NotFoundError(f"{path} does not exist; check the path") from None
    if stat.S_ISDIR(mode):
        raise InputError(f"{path.name or path} is a directory; give a file")
    if not stat.S_ISREG(mode):
        raise InputError(f"{path.name} is a pipe or a device; give a file")
    head = read_head(path)
    if not head and path.suffix.lower() in (".jsonl", ".ndjson"):
        raise InputError(
            f"{path.name} is empty; save it again, or create an empty gallery with "
            "`nearkin build --dimension D`"
        )
    if not head:
        raise InputError(f"{path.name} is empty; save or download it again")
    if _HTML.match(head):
        raise InputError(
            f"{path.name} is an HTML page, not data; download the raw file, not the page about it"
        )
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path.name} is a Git LFS pointer, not the data; fetch it with `git lfs pull`")


def read_head(path: Path) -> bytes:
    """Read the first bytes of a file, which identify its format."""
    with translate_read_errors(path, "a readable file"), path.open("rb") as file:
        return file.read(1024)


def check_depth(path: Path, depth: int) -> None:
    """Reject a file whose content is nested deeper than the limit."""
    if depth > limits.NESTING:
        raise LimitError(f"{path.name} is nested more than {limits.NESTING} levels deep; flatten it")


class UnpackBudget:
    """The number of bytes that a file may unpack to: a fixed limit, or more if the file itself is large."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.total_bytes = max(limits.UNPACKED_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
        self.remaining_bytes = self.total_bytes

    def consume(self, byte_count: int) -> None:
        """Subtract `byte_count`, and raise `LimitError` once the budget is exceeded."""
        self.remaining_bytes -= byte_count
        if self.remaining_bytes < 0:
            raise LimitError(
                f"{self.path.name} unpacks to more than the limit of {self.total_bytes / limits.MIB:,.0f} "
                "MiB; if it is valid, save it without compression"
            )


def truncate_text(value: object, max_length: int = 40) -> str:
    """Shorten text from a file, and replace its control characters, for a one-line message."""
    text = str(value)
    line = "".join(character if character.isprintable() else " " for character in text[:max_length]).strip()
    return line + "..." if len(text) > max_length else line


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """List the first `max_count` of `names`, for a message."""
    names = list(names)
    text = ", ".join(truncate_text(name, 60) for name in names[:max_count]) or "nothing"
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text
