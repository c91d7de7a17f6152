"""Vectors in CSV, TSV, plain text and workbooks. The first rows determine the role of each column."""

import re
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from nearkin.errors import InputError
from nearkin.formats import workbooks
from nearkin.formats.file_validation import truncate_text
from nearkin.formats.record_files import (
    build_vector_file,
    find_column,
    select_id_column,
    select_vector_columns,
)
from nearkin.formats.table_layout import TableLayout, detect_layout
from nearkin.formats.type_inference import (
    COMMA_THOUSANDS,
    count_numbers,
    infer_values,
    is_integer,
    is_number,
    is_total_row,
    list_ambiguous_decimals,
    parse_ids,
    split_number_list,
)
from nearkin.formats.vector_file import VectorFile

SUFFIXES = (".csv", ".tsv", ".txt", *workbooks.SUFFIXES)

_NO_ID_COLUMN = "0"
_BATCH_CELLS = 1 << 16
_MIN_FLOAT_LABEL_SHAPE = 10
"""With fewer rows or columns, integers written as floats (3.0) are suspect only if they are out of range."""
# Beside decimal commas a point separates thousands, so it must not parse as a decimal point.
_SWAP_DECIMAL_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class _ColumnRoles:
    """Which columns of a table hold what."""

    names: list[str]
    id_column: str | None
    """The id column, if the caller requested it or the table has no header."""
    vector_indexes: list[int]
    """The columns of the vector's values, or the one column that holds them as a list."""
    is_list: bool
    has_decimal_comma: bool


def read_text_vectors(
    path: Path, dimension: int | None, id_column: str | None
) -> VectorFile | dict[str, np.ndarray]:
    """Read the items of a table, or a plain matrix, whose orientation is for the caller to determine."""
    expected_columns = [id_column] if id_column and not id_column.isdigit() else []
    layout = detect_layout(path, expected_columns, _count_row_numbers)
    if not _count_row_numbers(layout):
        raise InputError(f"{path.name} has no rows of numbers at its start; expected one vector on each line")
    roles = _assign_column_roles(layout, id_column)
    matrix, columns = _read_columns(layout, roles)
    may_have_labels = layout.header is None and not roles.is_list and id_column != _NO_ID_COLUMN
    id_column = roles.id_column
    if may_have_labels and _has_integer_ids(layout, roles, matrix, dimension):
        matrix, id_column = matrix[:, 1:], roles.names[0]
    elif 0 in roles.vector_indexes:
        columns.pop(roles.names[0], None)
    if not columns:
        if layout.header and len(roles.vector_indexes) > 1:
            return VectorFile(matrix)
        return {"vectors": matrix[:, 0] if matrix.shape[1] == 1 else matrix}
    if is_total_row([cells[-1] for cells in columns.values()], matrix):
        matrix, columns = matrix[:-1], {name: cells[:-1] for name, cells in columns.items()}
    id_column = select_id_column(columns) if id_column is None else id_column
    values = {
        name: parse_ids(cells) if name == id_column else infer_values(path, name, cells, layout.separator)
        for name, cells in columns.items()
    }
    return build_vector_file(path, matrix, values, id_column)


def _count_row_numbers(layout: TableLayout) -> int:
    """Count the numbers of the fullest of the first data rows, those in lists included."""
    return max((sum(map(count_numbers, row.cells)) for row in layout.sample_rows[:10]), default=0)


def _get_sample_column(layout: TableLayout, index: int) -> list[str]:
    return [cells[index] for _, cells in layout.sample_rows if index < len(cells) and cells[index]]


def _assign_column_roles(layout: TableLayout, id_column: str | None) -> _ColumnRoles:
    path, names = layout.sheet.path, layout.get_column_names()
    samples = {name: _get_sample_column(layout, index) for index, name in enumerate(names)}
    numeric_names = {
        name for name, cells in samples.items() if 2 * sum(map(is_number, cells)) >= max(len(cells), 1)
    }
    lengths = {name: count_numbers(cells[0]) for name, cells in samples.items() if cells}
    list_lengths = {name: length for name, length in lengths.items() if length > 1}
    if layout.header:
        id_column = id_column and find_column(path, names, id_column)
        candidates = [name for name in names if name != id_column]
        vector_names = select_vector_columns(path, candidates, numeric_names, list_lengths)
    else:
        lists = [name for name, length in list_lengths.items() if length >= len(numeric_names)][:1]
        if id_column is not None:
            id_column = (
                None if id_column == _NO_ID_COLUMN else find_column(path, names, f"column {id_column}")
            )
        elif len(names) > 1 and lists != names[:1]:
            first_cells = samples[names[0]]
            has_ids = _are_text_ids(path, first_cells) or (bool(lists) and all(map(is_integer, first_cells)))
            id_column = names[0] if has_ids else None
        vector_names = lists or [name for name in names if name != id_column]
    is_list = vector_names[0] in list_lengths
    cells = [] if is_list else [cell for name in vector_names for cell in samples[name]]
    indexes = {name: index for index, name in enumerate(names)}
    vector_indexes = [indexes[name] for name in vector_names]
    return _ColumnRoles(names, id_column, vector_indexes, is_list, _has_decimal_comma(layout, cells))


def _are_text_ids(path: Path, cells: list[str]) -> bool:
    """Return whether the first column of a table without a header holds text or zero-padded numbers."""
    if cells and all(re.search(r"\S\s-?[0-9]+\.[0-9]+(e[+-][0-9]+)?$", cell) for cell in cells):
        raise InputError(
            f"{path.name} has cells such as {truncate_text(cells[0])!r}, which may be an id and a value; "
            "use one separator throughout, or give --id-column 1"
        )
    if 2 * sum(map(is_number, cells)) < max(len(cells), 1):
        return True
    if any(is_number(cell) and not cell.isalnum() for cell in cells):
        return False
    return any(re.match("0[0-9]", cell) or not is_number(cell) for cell in cells)


def _has_integer_ids(
    layout: TableLayout, roles: _ColumnRoles, matrix: np.ndarray, dimension: int | None
) -> bool:
    """Return whether the first column of a matrix without a header holds ids. Raise if that is ambiguous.

    Integers at the edge of a matrix of fractions are ids or labels. Only a first column of distinct ones is
    certainly the ids.
    """
    row_count, column_count = matrix.shape
    if dimension == column_count:
        return False
    is_integral = (matrix == np.trunc(matrix)).all(axis=0)
    # A constant 0 is a dead unit, and a constant 1 a bias term.
    is_label = is_integral & ~(matrix == 0).all(axis=0) & ~(matrix == 1).all(axis=0)
    is_written_as_integer = {
        index: all(map(is_integer, _get_sample_column(layout, roles.vector_indexes[index])))
        for index in np.flatnonzero(is_integral).tolist()
    }
    may_have_ids = roles.id_column is None and is_written_as_integer.get(0, False)
    if may_have_ids and dimension == column_count - 1:
        return True
    fraction_count = column_count - is_integral.sum()
    if row_count < 2 or fraction_count < 2:
        return False
    if min(matrix.shape) < _MIN_FLOAT_LABEL_SHAPE:
        magnitudes = np.abs(matrix).max(axis=0)
        is_out_of_range = magnitudes > 2 * magnitudes[~is_integral].max()
        is_label &= is_out_of_range | [
            is_written_as_integer.get(index, False) for index in range(column_count)
        ]
    if is_label.sum() > fraction_count or not is_label[[0, -1]].any():
        return False
    has_distinct_ids = may_have_ids and len(np.unique(matrix[:, 0])) == row_count > 2
    label_indexes = np.flatnonzero(is_label)[int(has_distinct_ids) :]
    if not label_indexes.size:
        return True
    number = roles.vector_indexes[label_indexes[0]] + 1
    raise InputError(
        f"{layout.sheet.path.name} has no header, and its column {number} holds integers among columns of "
        "fractions, so it may be ids, labels or a dimension; add a header such as id,label,f0,f1, or give "
        f"--id-column {number} if it holds ids, or --id-column 0 if every column is a dimension"
    )


def _has_decimal_comma(layout: TableLayout, cells: list[str]) -> bool:
    """Return whether the vectors' `cells` have decimal commas. Raise if a point may separate thousands."""
    ambiguous_cells = list_ambiguous_decimals(cells, layout.separator)
    if ambiguous_cells and any(map(is_integer, cells)):
        raise InputError(
            f"{layout.sheet.path.name}: {ambiguous_cells[0]} may be a fraction or have a thousands "
            "separator; save the table without them, or with commas between its cells"
        )
    cells_with_comma = [cell for cell in cells if "," in cell]
    if not cells or len(cells_with_comma) < sum("." in cell for cell in cells):
        return False
    if layout.separator == ";" or not all(map(COMMA_THOUSANDS.fullmatch, cells_with_comma)):
        return True
    # Among integers, 1,234 is more likely a thousand.
    return bool(cells_with_comma) and not any(map(is_integer, cells))


def _read_columns(layout: TableLayout, roles: _ColumnRoles) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Read the vectors as a matrix, and the other columns as text, with the first if there is no header."""
    text_indexes = set(range(layout.width)) - set(roles.vector_indexes)
    if layout.header is None:
        text_indexes.add(0)
    columns: dict[int, list[str]] = {index: [] for index in sorted(text_indexes)}
    blocks: list[np.ndarray] = []
    batch_size = 1 + _BATCH_CELLS // _count_row_numbers(layout)
    for rows in batched(layout.iter_rows(strip=False), batch_size, strict=False):
        for index, column in columns.items():
            column.extend(cells[index].strip() for _, cells in rows)
        if roles.is_list:
            vectors = [split_number_list(cells[roles.vector_indexes[0]]) or [""] for _, cells in rows]
        else:
            vectors = [[cells[index] for index in roles.vector_indexes] for _, cells in rows]
        dimension = blocks[0].shape[1] if blocks else len(vectors[0])
        try:
            blocks.append(_parse_floats(vectors, roles.has_decimal_comma).reshape(len(rows), dimension))
        except ValueError:
            for row, vector in zip(rows, vectors, strict=True):
                location = f"{layout.sheet.path.name}, line {row.line_number}"
                _validate_vector(location, vector, dimension, roles.has_decimal_comma)
            raise
    return np.concatenate(blocks), {roles.names[index]: column for index, column in columns.items()}


def _parse_floats(rows: list[list[str]], has_decimal_comma: bool) -> np.ndarray:
    if has_decimal_comma:
        rows = [[cell.translate(_SWAP_DECIMAL_MARKS) for cell in cells] for cells in rows]
    return np.array(rows, float)


def _validate_vector(location: str, cells: list[str], dimension: int, has_decimal_comma: bool) -> None:
    for number, cell in enumerate(cells, 1):
        if not cell.strip():
            raise InputError(f"{location}: value {number} of the vector is missing")
        try:
            _parse_floats([[cell]], has_decimal_comma)
        except ValueError:
            raise InputError(
                f"{location}: value {number} of the vector is {truncate_text(cell)!r}, "
                "not a number like the others"
            ) from None
    if len(cells) != dimension:
        raise InputError(f"{location}: the vector has {len(cells)} values, and those above it {dimension}")
