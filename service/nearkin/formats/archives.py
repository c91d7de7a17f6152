"""Directories and archives of text files. Archives are read in memory, and never extracted."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import IO, cast

from nearkin import limits
from nearkin.errors import InputError, LimitError
from nearkin.formats.file_validation import (
    UnpackBudget,
    read_head,
    translate_read_errors,
    truncate_text,
    validate_file,
)
from nearkin.formats.text_files import ENCODING, make_encoding_error
from nearkin.paths import is_directory, is_file

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")

_DECOMPRESSORS: dict[bytes, Callable[..., io.BufferedIOBase]] = {
    b"\x1f\x8b\x08": gzip.GzipFile,
    b"BZh": bz2.BZ2File,
    b"\xfd7z": lzma.LZMAFile,
}
_MAX_MEAN_TAR_HEADER_BYTES = 5 * tarfile.BLOCKSIZE
"""A member with a pax header takes three blocks."""
_MAX_GLOBAL_PAX_CHARACTERS = 1024
"""tarfile applies the global header to every member again. `git archive` writes 47 characters."""


def is_directory_or_archive(path: Path) -> bool:
    """Return whether `path` is a directory, or has the suffix of a zip or tar archive."""
    return is_directory(path) or path.name.lower().endswith(SUFFIXES)


def read_text_files(path: Path) -> dict[str, str]:
    """Read every .txt file at any depth, keyed and sorted by base name (`a_good.txt`)."""
    texts: dict[str, str] = {}
    with translate_read_errors(path, "a directory, zip or tar archive"):
        for name, content in _iter_members(path):
            try:
                text = content.decode(ENCODING)
            except UnicodeDecodeError as error:
                raise make_encoding_error(truncate_text(name, 100)) from error
            if texts.setdefault(name, text) != text:
                raise InputError(
                    f"{path.name} holds two different files named {truncate_text(name, 100)}; keep one"
                )
    if not texts:
        raise InputError(f"{path.name} holds no .txt files")
    return dict(sorted(texts.items()))


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip archive that is within the limits, and whose members cannot exceed their stated sizes."""
    archive = zipfile.ZipFile(path)
    try:
        members = archive.infolist()
        _check_member_count(path, len(members))
        UnpackBudget(path).consume(sum(member.file_size for member in members))
        # zipfile bounds the output of deflate, but decompresses whole bzip2 and LZMA blocks.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise InputError(f"{path.name} uses an unsupported compression method; zip it again with deflate")
        if any(member.flag_bits & 1 for member in members):
            raise InputError(f"{path.name} is encrypted; zip it again without a password")
    except InputError:
        archive.close()
        raise
    return archive


def _iter_members(path: Path) -> Iterator[tuple[str, bytes]]:
    if is_directory(path):
        return _iter_directory_files(path)
    validate_file(path)
    if zipfile.is_zipfile(path) or path.suffix.lower() == ".zip":
        return _iter_zip_members(path)
    return _iter_tar_members(path)


def _get_text_filename(member_name: str) -> str | None:
    """Return the base name of a .txt file, unless it is hidden, as macOS's `._` files are."""
    path = PureWindowsPath(member_name)
    is_hidden = any(part.startswith(".") and part != ".." for part in path.parts)
    return None if is_hidden or path.suffix.lower() != ".txt" else path.name


def _check_member_count(path: Path, member_count: int) -> None:
    if member_count > limits.ARCHIVE_MEMBERS:
        raise LimitError(f"{path.name} holds more than {limits.ARCHIVE_MEMBERS:,} files; keep only the lists")


def _iter_directory_files(directory: Path) -> Iterator[tuple[str, bytes]]:
    def raise_error(error: OSError) -> None:
        raise error

    file_count = 0
    for parent, subdirectories, filenames in directory.walk(on_error=raise_error):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for name in filter(_get_text_filename, filenames):
            file_count += 1
            _check_member_count(directory, file_count)
            if is_file(parent / name):
                yield name, (parent / name).read_bytes()


def _iter_zip_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with open_zip(path) as archive:
        for member in archive.infolist():
            name, is_link = _get_text_filename(member.filename), member.external_attr >> 28 == 0xA
            if name and not member.is_dir() and not is_link:
                with archive.open(member) as file:
                    yield name, file.read(member.file_size + 1)


class _MeteredTarStream:
    """A decompressed tar archive that charges each byte to a budget before it is read or skipped.

    tarfile holds extended headers (long names, pax records, sparse maps) in memory, whatever their size.
    Counting the bytes that it reads between two members bounds them all, however it splits its reads.
    """

    def __init__(self, stream: io.BufferedIOBase, path: Path) -> None:
        self.stream, self.budget = stream, UnpackBudget(path)
        self.tell, self.seekable = stream.tell, stream.seekable
        self.last_block = b""
        self.is_reading_header = True
        self.remaining_header_bytes = limits.TAR_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if size < 0:
            raise ValueError("a header states a negative size")
        self.budget.consume(size)
        if self.is_reading_header:
            self.remaining_header_bytes -= size
            if self.remaining_header_bytes < 0:
                raise _make_header_error(self.budget.path)
        self.last_block = self.stream.read(size)
        return self.last_block

    def seek(self, offset: int) -> int:
        if offset < self.tell():
            raise ValueError("a header states a negative size")
        self.budget.consume(offset - self.tell())
        return self.stream.seek(offset)

    def read_member_header(self, archive: tarfile.TarFile) -> tarfile.TarInfo | None:
        """Read the next member's headers, within what the earlier members have left of the limit."""
        self.is_reading_header = True
        self.remaining_header_bytes = min(
            self.remaining_header_bytes + _MAX_MEAN_TAR_HEADER_BYTES, limits.TAR_HEADER_BYTES
        )
        member = archive.next()
        self.is_reading_header = False
        if sum(len(key + value) for key, value in archive.pax_headers.items()) > _MAX_GLOBAL_PAX_CHARACTERS:
            raise _make_header_error(self.budget.path)
        return member


def _make_header_error(path: Path) -> LimitError:
    return LimitError(
        f"{path.name} has tar headers past the limit of {limits.TAR_HEADER_BYTES:,} bytes, or an oversized "
        "global header; pack it again without extended attributes, or as a zip"
    )


def _iter_tar_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with _DECOMPRESSORS.get(read_head(path)[:3], Path.open)(path, "rb") as file:
        stream = _MeteredTarStream(file, path)
        # `stream=True` keeps tarfile from caching every member's headers.
        with tarfile.TarFile(fileobj=cast(IO[bytes], stream), stream=True) as archive:
            for member_count in count(1):
                member = stream.read_member_header(archive)
                if member is None:
                    break
                _check_member_count(path, member_count)
                name = _get_text_filename(member.name)
                if name and member.isfile() and not member.issparse():
                    content = io.BytesIO()
                    shutil.copyfileobj(cast(IO[bytes], archive.extractfile(member)), content)
                    yield name, content.getvalue()
        # tarfile takes a corrupt header for the end of the archive, after which a valid one has only zeros.
        if len(stream.last_block) < tarfile.BLOCKSIZE:
            raise ValueError("it is truncated")
        while stream.last_block:
            if stream.last_block.strip(b"\0"):
                raise ValueError("a member's header is unreadable")
            stream.read(tarfile.RECORDSIZE)
