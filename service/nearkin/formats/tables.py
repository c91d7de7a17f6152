"""Tables of metadata or labels, and lists of ids."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nearkin.core import Metadata
from nearkin.errors import InputError
from nearkin.formats import json_files, parquet, workbooks
from nearkin.formats.arrays import read_npy
from nearkin.formats.field_names import FILENAME_PATTERN, ID_COLUMNS, is_row_index, normalize_name
from nearkin.formats.file_validation import (
    format_names,
    read_head,
    translate_read_errors,
    truncate_text,
    validate_file,
)
from nearkin.formats.metadata_join import match_id_column
from nearkin.formats.record_files import MissingColumnError, read_json_columns
from nearkin.formats.shard_directories import list_shards
from nearkin.formats.sheets import trim_cells
from nearkin.formats.table_layout import TableLayout, detect_layout
from nearkin.formats.text_files import read_lines
from nearkin.formats.type_inference import has_total_row, infer_values, parse_ids
from nearkin.formats.vector_file import build_metadata, to_ids
from nearkin.paths import is_directory

TYPED_SUFFIXES = (*json_files.SUFFIXES, *parquet.SUFFIXES, *workbooks.SUFFIXES)
"""The suffixes of tables that are not delimited text."""

_WHOLE_LINE = "0"
_LIST_SEPARATOR = re.compile(r"[\s,;]+")
_FILENAME_FIRST = re.compile(rf"(?P<name>{FILENAME_PATTERN})[\s,;].+", re.I)
_NUMBER_FIRST = re.compile(
    rf"(?P<number>-?[0-9]{{1,18}}+)(?P<gap>[\s,;]++)(?P<name>{FILENAME_PATTERN})", re.I
)
_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_logger = logging.getLogger("nearkin")


@dataclass(frozen=True)
class Table:
    """Columns of equal length, by name."""

    columns: dict[str, list[Any]]
    separator: str | None = None
    """The separator of a text table, whose cells are all text. None for formats that have types."""
    line_numbers: Sequence[int] = ()
    """The line of each row of a text table."""


def read_table(path: Path, expected_columns: Collection[str] = ("id",)) -> Table:
    """Read a table with a header.

    Args:
        path: Delimited text, a workbook, Parquet or a directory of Parquet shards, JSON or JSON Lines.
        expected_columns: The table must have one of these, if there are any. They are returned under these
            names, whatever their letter case and punctuation in the file.
    """
    if is_directory(path) and (shards := list_shards(path, parquet.SUFFIXES)):
        return _concatenate_tables(path, [read_table(shard, expected_columns) for shard in shards])
    validate_file(path)
    with translate_read_errors(path, "a table"):
        if path.suffix.lower() in parquet.SUFFIXES or read_head(path).startswith(parquet.MAGIC + b"\x15"):
            table = Table(parquet.read_parquet_columns(path))
        elif path.suffix.lower() in json_files.SUFFIXES:
            table = Table(read_json_columns(path, expected_columns or ID_COLUMNS))
        else:
            table = _read_text_table(path, expected_columns)
        table = replace(table, columns=_rename_expected_columns(path, table.columns, expected_columns))
        if "id" in expected_columns and "id" in table.columns:
            table.columns["id"] = _get_ids(path, table, "id")
        return table


def read_headerless_columns(path: Path) -> list[list[str]]:
    """Read the columns of delimited text whose first row is data. Titles and comments are skipped."""
    layout = detect_layout(path)
    # What looks like a header is data too, unless a blank line sets it apart as a title.
    if not layout.sample_rows or layout.sample_rows[0].line_number == layout.start_line + 1:
        layout = replace(layout, header=None)
    rows = [row.cells for row in layout.iter_rows()]
    return [list(column) for column in zip(*rows, strict=True)]


def read_ids(path: Path, id_column: str | None = None) -> list[str]:
    """Read ids in their order: one on each line, a column of a table, a JSON list or a NumPy array.

    Args:
        path: The file, or a directory of Parquet shards.
        id_column: The name of the column, or its number from 1. In a list without a header, "0" is the line.
    """
    if not is_directory(path):
        validate_file(path)
    with translate_read_errors(path, "a list of ids"):
        values = _read_plain_ids(path, id_column)
        ids = (
            _get_ids(path, *_read_id_table(path, id_column, None)) if values is None else to_ids(values, path)
        )
    if not ids:
        raise InputError(f"{path.name} holds no ids; expected one on each line")
    return ids


def read_metadata(
    path: Path, id_column: str | None = None, ids: Sequence[str] | None = None
) -> dict[str, Metadata]:
    """Read each id's fields. A text column gets the type that all its cells have. Empty cells are omitted.

    Args:
        path: A table, as for `read_table`.
        id_column: The column that holds the ids.
        ids: The ids that the table describes. Without `id_column`, the column that holds them is used.
    """
    table, id_column = _read_id_table(path, id_column, ids)
    columns = {
        name: infer_values(path, name, column, table.separator) if table.separator else column
        for name, column in table.columns.items()
        if name != id_column and (name.lower() == "index" or not is_row_index(name))
    }
    table_ids = _get_ids(path, table, id_column)
    if not table_ids:
        _logger.warning("%s has a header but no rows, so it gives no metadata", path.name)
    metadata: dict[str, Metadata] = {}
    for id, fields in zip(table_ids, build_metadata(path, columns, len(table_ids)), strict=True):
        if metadata.setdefault(id, fields) != fields:
            raise InputError(f"{path.name} has two different rows for the id {truncate_text(id)!r}; keep one")
    return metadata


def _read_id_table(path: Path, id_column: str | None, ids: Sequence[str] | None) -> tuple[Table, str]:
    """Read a table, and return it with the name of its id column."""
    if id_column is not None:
        return read_table(path, [id_column]), id_column
    table = read_table(path, ())
    if sum(name.lower() == "id" for name in table.columns) > 1:
        raise InputError(f"{path.name} has two columns named 'id'; keep one")
    return table, match_id_column(path, table.columns, ids or ())


def _get_ids(path: Path, table: Table, id_column: str) -> list[str]:
    column = table.columns[id_column]
    if table.separator is None:
        return to_ids(column, path)
    if "" in column:
        row = column.index("")
        hint = "fill it in, or remove the line" + " if it holds units or a second header" * (row == 0)
        raise InputError(f"{path.name}, line {table.line_numbers[row]} has no id; {hint}")
    return parse_ids(column)


def _read_text_table(path: Path, expected_columns: Collection[str]) -> Table:
    layout = detect_layout(path, expected_columns).with_header()
    if not layout.header or (expected_columns and not layout.has_expected_column):
        first_row = truncate_text(layout.separator.join(layout.header or ()), 60)
        raise MissingColumnError(
            path, expected_columns or ["id"], f"it starts with {first_row!r}; add a header row"
        )
    columns: dict[str, list[str]] = {name: [] for name in layout.get_column_names()}
    line_numbers = []
    for line_number, cells in layout.iter_rows():
        line_numbers.append(line_number)
        for column, cell in zip(columns.values(), cells, strict=True):
            column.append(cell)
    if has_total_row(columns.values(), layout.separator):
        columns = {name: column[:-1] for name, column in columns.items()}
    return Table(columns, layout.separator, line_numbers)


def _concatenate_tables(directory: Path, tables: list[Table]) -> Table:
    names = tables[0].columns.keys()
    if any(table.columns.keys() != names for table in tables):
        raise InputError(f"the shards of {directory.name} do not all have the same columns")
    return Table({name: [cell for table in tables for cell in table.columns[name]] for name in names})


def _rename_expected_columns(
    path: Path, columns: dict[str, list[Any]], expected_columns: Collection[str]
) -> dict[str, list[Any]]:
    expected_names = {normalize_name(name): name for name in expected_columns}
    renamed_columns: dict[str, list[Any]] = {}
    for name, column in columns.items():
        new_name = expected_names.get(normalize_name(name), name)
        if new_name in renamed_columns:
            raise InputError(f"{path.name} has two columns named {new_name!r}; keep one")
        renamed_columns[new_name] = column
    if expected_columns and renamed_columns.keys().isdisjoint(expected_columns):
        raise MissingColumnError(path, expected_columns, f"it has {format_names(columns)}")
    return renamed_columns


def _read_plain_ids(path: Path, id_column: str | None) -> Sequence[object] | None:
    """Read ids that are not selected by a column's name. Return None for a table with a header."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        values = read_npy(path).ravel().tolist()
    elif suffix in json_files.SUFFIXES:
        values = json_files.read_json(path)
        if not isinstance(values, list) or any(isinstance(value, dict) for value in values):
            return None
    elif is_directory(path) or suffix in parquet.SUFFIXES or (id_column and not id_column.isdigit()):
        return None
    else:
        return _read_text_ids(path, id_column)
    if id_column is not None:
        raise MissingColumnError(path, [id_column], "it is a plain list")
    return list(values)


def _read_text_ids(path: Path, id_column: str | None) -> list[str] | None:
    layout = detect_layout(path)
    if id_column == _WHOLE_LINE:
        return _read_id_lines(layout)
    if layout.has_id_column and id_column is None:
        return None
    if id_column is None:
        return parse_ids(_detect_line_ids(path, _read_id_lines(layout)))
    if layout.has_id_column:
        rows = [row.cells for row in layout.iter_rows()]
    else:
        rows = list(map(_split_id_line, _read_id_lines(layout)))
    for cells in rows:
        if len(cells) < int(id_column) or len(cells) != len(rows[0]):
            line = truncate_text(" ".join(cells), 60)
            detail = f"its line {line!r} has {len(cells)} cells, and its first has {len(rows[0])}"
            raise MissingColumnError(path, [id_column], detail)
    return parse_ids([cells[int(id_column) - 1] for cells in rows])


def _read_id_lines(layout: TableLayout) -> list[str]:
    """Read the lines of a list. The cells of a CSV file or a workbook are unquoted, and joined by tabs."""
    path = layout.sheet.path
    if path.suffix.lower() in (".csv", ".tsv", *workbooks.SUFFIXES) and layout.separator != " ":
        rows = (trim_cells(row.cells) for row in layout.sheet.iter_rows())
        return ["\t".join(cells) for cells in rows if cells and not cells[0].startswith("```")]
    lines = read_lines(path)
    # R quotes every id, and CSV writers those that have a space.
    if path.suffix.lower() in (".csv", ".tsv") or all(re.fullmatch('"[^"]+"', line) for line in lines):
        return [re.sub('^"([^"]+)"$', r"\1", line) for line in lines]
    return lines


def _split_id_line(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("\t")] if "\t" in line else _LIST_SEPARATOR.split(line)


def _detect_line_ids(path: Path, lines: list[str]) -> list[str]:
    """Return the id on each line: its file name beside other columns, or else the line. Reject ambiguity."""
    if not lines:
        return lines
    if filenames := _extract_filenames(lines):
        _logger.warning(
            "%s has several columns; the ids are its file names, such as %r",
            path.name,
            truncate_text(filenames[0], 100),
        )
        return filenames
    if _may_have_columns(lines):
        raise InputError(
            f"{path.name} has no column named id, and lines such as {truncate_text(lines[0], 60)!r} may be "
            "several columns; give --id-column 1 for the first, and so on, or --id-column 0 for whole lines"
        )
    return lines


def _extract_filenames(lines: list[str]) -> list[str]:
    """Return the file names of lines such as `a.jpg 7` (MSMT17), `1 birds/a.jpg` (CUB) or `7,a.jpg`."""
    filenames: list[str] = []
    if all(map(_FILENAME_FIRST.fullmatch, lines)):
        filenames = [match["name"] for match in map(_FILENAME_FIRST.fullmatch, lines) if match]
    elif all(map(_NUMBER_FIRST.fullmatch, lines)):
        matches = [match for match in map(_NUMBER_FIRST.fullmatch, lines) if match]
        numbers = [match["number"] for match in matches]
        is_sequence = any(numbers == [str(row + start) for row in range(len(lines))] for start in (0, 1))
        # `12 cats.jpg` may be one file name, but hardly `12,cats.jpg` or `12 photos/cats.jpg`.
        is_delimited = all(match["gap"] != " " or "/" in match["name"] for match in matches)
        if is_sequence or (is_delimited and len(lines) > 1):
            filenames = [match["name"] for match in matches]
    # File names that repeat, as those of several boxes in one image do, need the rest of their lines.
    return filenames if len(set(filenames)) == len(filenames) else []


def _may_have_columns(lines: list[str]) -> bool:
    """Return whether every line has a tab, or has a distinct first word and an integer at one end."""
    if all("\t" in line for line in lines):
        return True
    width = len(_split_id_line(lines[0]))
    if width == 1 or len(lines) < 3:
        return False
    rows = list(map(_split_id_line, lines))
    if any(len(cells) != width for cells in rows) or len({cells[0] for cells in rows}) < len(rows):
        return False
    return any(all(_INTEGER.fullmatch(cells[end]) for cells in rows) for end in (0, -1))
