"""Delimited text and worksheets as rows of text cells, before any row or column has a meaning."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from nearkin.errors import InputError
from nearkin.formats import workbooks
from nearkin.formats.file_validation import UnpackBudget
from nearkin.formats.text_files import iter_lines

SEPARATORS = ("\t", ";", ",", "|", " ")
"""In order of preference. A space stands for any run of spaces and tabs."""

_SAMPLE_ROWS = 50
_SAMPLE_LINES = 400
"""More than `_SAMPLE_ROWS`, because a quoted cell may span lines."""
_BYTES_PER_CELL = 64
_MAX_CELL_CHARACTERS = 1 << 30
_END_MARKER = "\0"
"""Follows the last line. No text file contains it, so it ends up inside a cell only if a quote is open."""

_SQL_NULL = r"\N"
_COPY_NULL = re.compile(r"(^|\t)\\N(\t|$)", re.M)
_COPY_ESCAPE = re.compile(r"\\[\\bfnrtvN.]")
_COPY_CHARACTERS = {r"\\": "\\", r"\b": "\b", r"\f": "\f", r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\v": "\v"}


class Row(NamedTuple):
    """The cells of a row, and the number of the line on which it starts."""

    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """A worksheet, or a text file as one separator splits it."""

    path: Path
    separator: str
    sample: list[Row]
    """The first rows that are not blank, untrimmed."""
    iter_rows: Callable[[], Iterator[Row]]
    title: str = ""


def open_sheets(path: Path) -> list[Sheet]:
    """List the visible worksheets of a workbook, or a text file as split by each separator that it has."""
    if path.suffix.lower() in workbooks.SUFFIXES:
        return [
            Sheet(path, "\t", _sample_rows(_enumerate_rows(rows)), partial(_enumerate_rows, rows), title)
            for title, rows in workbooks.read_worksheets(path).items()
        ]
    # The limit is global, and its default of 131,072 is less than a cell that holds a long vector.
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    lines = list(islice(iter_lines(path), _SAMPLE_LINES))
    text = "".join(lines)
    UnpackBudget(path).consume(_BYTES_PER_CELL * sum(map("".join(lines[:_SAMPLE_ROWS]).count, SEPARATORS)))
    separators = [separator for separator in SEPARATORS if separator in text or separator == ","]
    return [_open_text_sheet(path, lines, separator, _is_copy_format(text)) for separator in separators]


def trim_cells(cells: Iterable[str]) -> list[str]:
    """Strip each cell, and drop the trailing empty ones."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _open_text_sheet(path: Path, lines: list[str], separator: str, is_copy_format: bool) -> Sheet:
    split_lines = partial(_split_lines, path, separator, is_copy_format and separator == "\t")
    return Sheet(path, separator, _sample_rows(split_lines(lines)), lambda: split_lines(iter_lines(path)))


def _is_copy_format(text: str) -> bool:
    r"""Return whether `text` is in the text format of PostgreSQL's COPY: it has `\N`, and valid escapes."""
    return bool(_COPY_NULL.search(text)) and "\\" not in _COPY_ESCAPE.sub("", text)


def _split_lines(path: Path, separator: str, is_copy_format: bool, lines: Iterable[str]) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(
        chain(lines, [_END_MARKER]),
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if is_copy_format else csv.QUOTE_MINIMAL,
    )
    line_number = 1
    for cells in reader:
        if cells == [_END_MARKER]:
            return
        if cells and cells[-1].endswith(_END_MARKER):
            raise InputError(f"{path.name}, line {line_number}: a quote is never closed")
        if _SQL_NULL in cells:
            cells = ["" if cell == _SQL_NULL else cell for cell in cells]
        if is_copy_format:
            cells = [_COPY_ESCAPE.sub(_decode_copy_escape, cell) for cell in cells]
        yield Row(line_number, cells)
        line_number = reader.line_num + 1


def _decode_copy_escape(match: re.Match[str]) -> str:
    return _COPY_CHARACTERS.get(match[0], match[0])


def _enumerate_rows(rows: list[list[str]]) -> Iterator[Row]:
    return (Row(line_number, cells) for line_number, cells in enumerate(rows, 1))


def _sample_rows(rows: Iterator[Row]) -> list[Row]:
    sample: list[Row] = []
    # The sampled lines may end inside a quoted cell.
    with suppress(InputError):
        sample.extend(islice((row for row in rows if any(map(str.strip, row.cells))), _SAMPLE_ROWS))
    return sample
