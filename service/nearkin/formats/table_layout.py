"""Detection of a text table's separator, header and first data row. Every reader of tables uses it.

Each separator or worksheet gives one candidate layout, from the first rows, and the best candidate wins. The
sniffers of `csv`, pandas, pyarrow and DuckDB are not used: they take a decimal comma for a separator, and
DuckDB's drops the rows above a row of another length.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nearkin.core import UNKNOWN_LABELS
from nearkin.errors import InputError
from nearkin.formats.field_names import FILENAME_PATTERN, ID_COLUMNS, list_id_columns, normalize_name
from nearkin.formats.file_validation import (
    UnpackBudget,
    format_names,
    translate_read_errors,
    truncate_text,
)
from nearkin.formats.sheets import SEPARATORS, Row, Sheet, open_sheets, trim_cells
from nearkin.formats.type_inference import count_numbers, is_integer, is_missing, is_number

_MIN_COUNTING_HEADER_WIDTH = 8
"""From this width on, a first row of 0, 1, 2, ... is a header even above integers."""
_MAX_FULL_WIDTH_TITLE_ROWS = 2

_DECORATION = re.compile(r"```\w*|sep=.?|\\\.|\(\d+ rows?\)|[:+ ]*-{3}[-:+ ]*")
"""A Markdown fence or rule, Excel's `sep=` line, the end marker of COPY, or psql's rule or footer."""
_SPECIAL_FIRST_CHARACTERS = frozenset(("", "#", "`", "\\", "(", ":"))
_BRACKETED = re.compile(r"[(\[].*[)\]]")
_DECIMAL_COMMA_NUMBER = re.compile(r"[+-]?[0-9]+,[0-9]+(e[+-]?[0-9]+)?", re.I)
_FILENAME = re.compile(rf"(?!.*\s){FILENAME_PATTERN}", re.I)


@dataclass(frozen=True)
class TableLayout:
    """Where the table of a sheet starts, and what its header is."""

    sheet: Sheet
    width: int
    header: list[str] | None
    """The cells of the header row, or None if the first row is data."""
    start_line: int
    """The line of the header, or of the first data row. The lines above it are titles."""
    sample_rows: list[Row]
    """The first data rows, trimmed."""
    has_expected_column: bool = False
    has_id_column: bool = False
    """Whether the header has a conventional id name, such as `filename`."""

    @property
    def separator(self) -> str:
        """The character between cells. It is a tab for a worksheet."""
        return self.sheet.separator

    @property
    def is_named(self) -> bool:
        """Whether the header has an expected or a conventional column name."""
        return self.has_expected_column or self.has_id_column

    def with_header(self) -> TableLayout:
        """Return the layout in which the first row is the header, for a table that must have one."""
        if self.header is not None or not self.sample_rows:
            return self
        header, *rows = self.sample_rows
        return replace(self, width=len(header.cells), header=header.cells, sample_rows=rows)

    def get_column_names(self) -> list[str]:
        """Return the header's names, or `column 1`, `column 2`, ... Only the first name may be blank."""
        names = [
            cell or f"column {number}" for number, cell in enumerate(self.header or [""] * self.width, 1)
        ]
        if self.header is None:
            return names
        names[0] = self.header[0].lstrip("# ")  # np.savetxt starts its header with a `#`.
        name, repeat_count = Counter(names).most_common(1)[0]
        if repeat_count > 1:
            raise InputError(
                f"{self.sheet.path.name} has {repeat_count} columns named {truncate_text(name)!r}; "
                "give each a different name"
            )
        if self.sample_rows and _is_second_header(names, self.sample_rows):
            line_number, cells = self.sample_rows[0]
            raise InputError(
                f"{self.sheet.path.name}, line {line_number} is a row of units or a second header "
                f"({format_names(filter(None, cells), 3)}); remove it, so that one header row remains"
            )
        return names

    def iter_rows(self, strip: bool = True) -> Iterator[Row]:
        """Yield the data rows, padded to `width`, without blank rows, comments and repeats of the header.

        Without `strip`, cells may keep the spaces around them, which is faster for thousands of columns.
        """
        budget, header = UnpackBudget(self.sheet.path), self.header or []
        special_characters = _SPECIAL_FIRST_CHARACTERS | {cell[:1] for cell in header[:1]}
        for line_number, cells in self.sheet.iter_rows():
            if line_number < self.start_line + bool(header):
                continue
            is_plain = len(cells) == self.width and cells[0].lstrip()[:1] not in special_characters
            if strip or not is_plain or cells[0].startswith("---"):
                cells = trim_cells(cells)
                if not cells or cells == header or _is_comment(cells, self.separator, self.width):
                    continue
                if len(cells) > self.width:
                    raise self._make_width_error(line_number, len(cells))
                budget.consume(8 * (self.width - len(cells)))
                cells += [""] * (self.width - len(cells))
            yield Row(line_number, cells)

    def _make_width_error(self, line_number: int, cell_count: int) -> InputError:
        hint = f"put quotes around a cell that holds {self.separator!r}"
        return InputError(
            f"{self.sheet.path.name}, line {line_number} has {cell_count} cells where {self.width} are "
            f"expected; {'give each column a name' if self.sheet.title else hint}"
        )


def detect_layout(
    path: Path,
    expected_columns: Collection[str] = (),
    score_worksheet: Callable[[TableLayout], int] = lambda layout: layout.is_named,
) -> TableLayout:
    """Detect the layout of delimited text or of a workbook.

    Args:
        path: The file.
        expected_columns: Names that mark a row as the header, in any letter case and punctuation.
        score_worksheet: Rates a worksheet. A second one with over half the best score is an error.
    """
    expected_names = set(map(normalize_name, expected_columns))
    with translate_read_errors(path, "a table"):
        layouts = [_find_table(sheet, expected_names) for sheet in open_sheets(path)]
        if not layouts[0].sheet.title:
            return max(layouts, key=_score_separator)
    layouts = [layout for layout in layouts if layout.has_expected_column] or layouts
    best = max(layouts, key=lambda layout: (score_worksheet(layout), len(layout.sample_rows)))
    titles = [layout.sheet.title for layout in layouts if 2 * score_worksheet(layout) > score_worksheet(best)]
    if len(titles) > 1:
        raise InputError(
            f"{path.name} has a table on each of the sheets {format_names(titles)}; hide all but one of them"
        )
    return best


def _score_separator(layout: TableLayout) -> tuple[int, ...]:
    """Rank a separator by known column names, then by the rows that it splits into equally many cells.

    Spaces rank below the other separators, because titles and text cells have them too.
    """
    rows = [row.cells for row in layout.sheet.sample if row.line_number >= layout.start_line]
    regular_count = sum(len(trim_cells(cells)) <= layout.width <= len(cells) for cells in rows)
    is_regular = layout.width > 1 and 2 * regular_count >= len(layout.sample_rows) + bool(layout.header)
    if layout.separator == "," and not layout.is_named:
        is_regular &= 2 * sum(map(_has_only_decimal_commas, rows)) <= len(rows)
    is_delimited = layout.separator != " "
    return (
        layout.is_named and is_regular,
        layout.is_named and is_delimited,
        is_regular,
        is_delimited,
        regular_count if is_regular else layout.separator == ",",
        -SEPARATORS.index(layout.separator),
    )


def _has_only_decimal_commas(cells: list[str]) -> bool:
    """Return whether a row that was split at commas is `0,5 1,5` or `a;0,5`, under another separator."""
    tokens = re.split(r"[\t;| ]+", ",".join(cells).strip())
    return len(tokens) > 1 and all(_DECIMAL_COMMA_NUMBER.fullmatch(token) for token in tokens if "," in token)


def _find_table(sheet: Sheet, expected_names: set[str]) -> TableLayout:
    """Find the header of one sheet: a row that has `id` or an expected name, or else its first row."""
    separator = sheet.separator
    rows = [Row(line_number, trim_cells(cells)) for line_number, cells in sheet.sample]
    content_rows = [row for row in rows if not _is_comment(row.cells, separator, 2)]
    if not content_rows:
        return TableLayout(sheet, 1, None, 1, [])
    width = _get_typical_width(content_rows)
    header = _find_named_header(rows, width, separator, expected_names)
    if header is None:
        table_rows = content_rows[_find_first_row(content_rows, width, separator) :]
        header = _find_unnamed_header(table_rows, rows, width, separator)
        if header is None:
            start_line = table_rows[0].line_number
            if len({len(row.cells) for row in sheet.sample if row.line_number >= start_line}) == 1:
                width = max(len(row.cells) for row in table_rows)  # The last columns may be sparse.
            return TableLayout(sheet, width, None, start_line, table_rows)
    data_rows = [row for row in content_rows if row.line_number > header.line_number]
    data_rows = [row for row in data_rows if row.cells != header.cells]
    names = _list_header_names(header.cells, data_rows, separator)
    return TableLayout(
        sheet,
        len(header.cells),
        header.cells,
        header.line_number,
        data_rows,
        has_expected_column=not names.isdisjoint(expected_names),
        has_id_column=not names.isdisjoint(ID_COLUMNS),
    )


def _get_typical_width(rows: list[Row]) -> int:
    """Return the most common cell count. Rows of one or two cells weigh less, since titles are such rows."""
    row_counts = Counter(len(row.cells) for row in reversed(rows))
    return max(row_counts, key=lambda width: row_counts[width] * min(width, 3))


def _has_full_width(cells: list[str], width: int, separator: str) -> bool:
    """Return whether a row spans the table. A header may be longer, where the last columns are sparse."""
    return len(cells) == width or (len(cells) > width and separator != " ")


def _find_named_header(rows: list[Row], width: int, separator: str, expected_names: set[str]) -> Row | None:
    """Find the row with the most expected names, or an id name, unless it is in the middle of a table."""
    best_row, best_score, rows_above = None, (0, False), 0
    for index, row in enumerate(rows):
        if index and row.line_number > rows[index - 1].line_number + 1:
            rows_above = 0
        cells = _strip_comment_mark(row.cells, separator)
        is_full_width = _has_full_width(cells, width, separator)
        if is_full_width or (len(cells) > 1 and separator != " "):
            names = _list_header_names(cells, rows[index + 1 : index + 2], separator)
            # Words such as `name` and `image` are also values, so they count only at the top of a block.
            has_id_name = "id" in names or (
                not rows_above and not names.isdisjoint(ID_COLUMNS) and _differs_from_rows_below(rows[index:])
            )
            score = 3 * len(names & expected_names) + has_id_name + ("id" in names), is_full_width
            if score[0] and score > best_score:
                best_row, best_score = Row(row.line_number, cells), score
        rows_above = rows_above + 1 if is_full_width and not _is_comment(row.cells, separator, 2) else 0
        if rows_above > _MAX_FULL_WIDTH_TITLE_ROWS:
            break
    return best_row


def _differs_from_rows_below(rows: list[Row]) -> bool:
    """Return whether the first row has words where the next rows have numbers or file names."""
    return _has_text_above_numbers(rows) or any(
        _FILENAME.fullmatch(cell) for row in rows[1:2] for cell in row.cells
    )


def _list_header_names(cells: list[str], rows_below: list[Row], separator: str) -> set[str]:
    """Return the normalised cells that may be column names. A word that recurs in the next row is a value."""
    numbers = list(filter(is_number, cells))
    if not all(map(is_integer, numbers)) or any(map(_is_filename_or_list, cells)):
        return set()
    if separator == " " and (any(re.search("[,;|]", cell) for cell in cells) or len(numbers) == 1):
        return set()
    next_cells = rows_below[0].cells if rows_below and rows_below[0].cells != cells else []
    values = {cell for cell, next_cell in zip(cells, next_cells, strict=False) if cell == next_cell}
    return {normalize_name(cell) for cell in set(cells) - values - set(numbers)}


def _find_first_row(rows: list[Row], width: int, separator: str) -> int:
    """Return the index of the first row below the titles."""
    index = next(index for index, row in enumerate(rows) if _has_full_width(row.cells, width, separator))
    if _is_title_above_header(rows[index:], width):
        return index + 1
    if not _has_text_above_numbers(rows[index:]) and not list_id_columns(filter(None, rows[index].cells)):
        while index and _is_incomplete_data_row(rows[index - 1].cells, width, separator):
            index -= 1
    return index


def _is_title_above_header(rows: list[Row], width: int) -> bool:
    """Return whether the first row, though it spans the table, is a title or names groups of columns."""
    if len(rows) < 3 or len(rows[1].cells) < width or list_id_columns(filter(None, rows[0].cells)):
        return False
    first, second = rows[:2]
    if not all(first.cells[1:]) and all(cell[:1].isalpha() for cell in second.cells):
        return True
    is_set_apart = second.line_number > first.line_number + 1 or len(first.cells) != len(second.cells)
    has_id_column = bool(list_id_columns(filter(None, second.cells)))
    return (is_set_apart or has_id_column) and _has_text_above_numbers(rows[1:])


def _is_incomplete_data_row(cells: list[str], width: int, separator: str) -> bool:
    """Distinguish a data row that lacks some values from a title, which may hold a number or two."""
    if cells[0].startswith("# "):
        return False
    if _FILENAME.fullmatch(cells[0]) or (is_number(cells[0]) and separator != " "):
        return True
    has_only_numbers = all(map(is_number, cells[1:])) and (len(cells) > 2 or is_number(cells[0]))
    number_counts = list(map(count_numbers, cells))
    return has_only_numbers or 2 * sum(number_counts) > width or max(number_counts) > 1


def _find_unnamed_header(table_rows: list[Row], rows: list[Row], width: int, separator: str) -> Row | None:
    """Find a header without an expected name: the table's first row, or a shorter or commented row above."""
    first = table_rows[0]
    if len(table_rows) > 1 and _is_counting_header(first.cells, table_rows[1:]):
        # pandas omits the name of its index when it separates by spaces.
        return Row(first.line_number, [""] * (len(first.cells) == width - 1) + first.cells)
    names = _list_header_names(first.cells, table_rows[1:], separator)
    if _has_text_above_numbers(table_rows) or not names.isdisjoint(ID_COLUMNS):
        return first
    if first is rows[0]:
        return None
    line_number, cells = rows[rows.index(first) - 1]
    uncommented_cells = _strip_comment_mark(cells, separator)
    if len(uncommented_cells) == width and not any(map(is_number, uncommented_cells)):
        return Row(line_number, uncommented_cells)
    # R omits the name of its row labels.
    is_one_short = len(cells) == width - 1 > 1 and line_number == first.line_number - 1
    if is_one_short and not is_number(first.cells[0]) and not list_id_columns(cells):
        return Row(line_number, ["", *cells])
    return None


def _is_counting_header(cells: list[str], rows_below: list[Row]) -> bool:
    """Return whether a row of numbers is the header that pandas writes for unnamed columns: 0, 1, 2, ..."""
    numbers = list(filter(is_number, cells))
    # A blank first cell is the name of pandas' index.
    words = [cell for index, cell in enumerate(cells) if not is_number(cell) and (cell or not index)]
    sequence = list(map(str, range(len(numbers) + 1)))
    if (
        numbers in ([], ["1"])
        or numbers not in (sequence[:-1], sequence[1:])
        or any(map(count_numbers, words))
    ):
        return False
    is_long = len(numbers) >= _MIN_COUNTING_HEADER_WIDTH
    if list_id_columns(words) or (is_long and not words and numbers[0] == "0"):
        return True
    if numbers[0] != "0" and not is_long:
        return False
    # The indexes count from the end, because the header may omit the name of the row labels.
    indexes = [index - len(cells) for index, cell in enumerate(cells) if is_number(cell)]
    return not any(
        -index <= len(row.cells) and is_integer(row.cells[index])
        for row in rows_below
        for index in indexes[:_MIN_COUNTING_HEADER_WIDTH]
    )


def _list_cells_above_numbers(rows: list[Row]) -> list[str]:
    """List the first row's values in the columns that hold mostly numbers, or lists of them, below it."""
    cells = []
    for index, cell in enumerate(rows[0].cells):
        if not is_missing(cell) and cell.lower() not in UNKNOWN_LABELS:
            column = [row.cells[index] for row in rows[1:10] if index < len(row.cells) and row.cells[index]]
            if 2 * sum(count_numbers(value) > 0 for value in column) >= max(len(column), 1):
                cells.append(cell)
    return cells


def _has_text_above_numbers(rows: list[Row]) -> bool:
    """Return whether the first row has text in most of the numeric columns, as a header does."""
    if any(map(_is_filename_or_list, rows[0].cells)):
        return False
    if all(map(is_number, rows[0].cells[1:])) and len(rows[0].cells) > 1:
        return False
    cells = _list_cells_above_numbers(rows)
    return 2 * sum(not count_numbers(cell) for cell in cells) > len(cells)


def _is_second_header(names: list[str], rows: list[Row]) -> bool:
    """Return whether the first row below the header holds units or types, and not an item."""
    cells = rows[0].cells
    if any(map(count_numbers, cells)) or any(map(_FILENAME.fullmatch, cells)):
        return False
    id_index = names.index(next(iter(list_id_columns(names)), names[0]))
    has_id = id_index < len(cells) and any(map(str.isalnum, cells[id_index]))
    word_count = len(_list_cells_above_numbers(rows))
    if all(map(_BRACKETED.fullmatch, filter(None, cells))):
        return word_count > 0 or not has_id
    return word_count > has_id and (len(rows) > 2 or not has_id)


def _is_filename_or_list(cell: str) -> bool:
    """Return whether a cell is a value that no header has."""
    return bool(_FILENAME.fullmatch(cell)) or count_numbers(cell) > 1


def _is_comment(cells: list[str], separator: str, width: int) -> bool:
    """Distinguish a comment or a decoration from a row whose id starts with `#`, which has more cells."""
    if all(map(_DECORATION.fullmatch, filter(None, cells))) and (width > 1 or cells[0].startswith("```")):
        return True
    if separator == " ":
        return cells[0] == "#"
    return cells[0].startswith("#") and len(cells) == 1 < width


def _strip_comment_mark(cells: list[str], separator: str) -> list[str]:
    return cells[1:] if separator == " " and cells[0] == "#" else cells
