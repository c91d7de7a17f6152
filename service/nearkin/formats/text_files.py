"""UTF-8 text files."""

from collections.abc import Iterator
from pathlib import Path

from nearkin.errors import InputError
from nearkin.formats.file_validation import read_head, translate_read_errors, validate_file

ENCODING = "utf-8-sig"

_BINARY_SIGNATURES = {
    b"PK\x03\x04": "is a workbook or an archive, not text; name it .xlsx, or save the table as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel 97 workbook, or has a password; save it as .xlsx or CSV",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"%PDF-": "is a PDF document, not a text file; give the data as CSV",
}


def iter_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, each with its line terminator."""
    validate_file(path)
    head = read_head(path)
    for signature, cause in _BINARY_SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"{path.name} {cause}")
    with translate_read_errors(path, "text"), path.open(encoding=ENCODING) as file:
        try:
            for line in file:
                if "\0" in line:
                    raise make_encoding_error(path.name)
                yield line
        except UnicodeDecodeError as error:
            raise make_encoding_error(path.name) from error


def read_lines(path: Path) -> list[str]:
    """Read the lines that are not blank, stripped."""
    return list(filter(None, map(str.strip, iter_lines(path))))


def make_encoding_error(filename: str) -> InputError:
    """Return the error for a file that is not UTF-8 text."""
    return InputError(
        f"{filename} holds binary data, or text that is not UTF-8; check that it is the right file, "
        "and save it as UTF-8"
    )
