"""The types of a text table's columns: ids, numbers, booleans, dates and lists. Also rows of totals."""

import csv
import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, time
from pathlib import Path

import numpy as np

from nearkin.errors import InputError
from nearkin.formats.file_validation import truncate_text
from nearkin.formats.json_files import parse_json
from nearkin.formats.vector_file import mark_verbatim

COMMA_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
"""1,234 may be a thousand or a fraction, unless another cell shows which."""

_POINT_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_GROUPED_INTEGER = re.compile(r"[+-]?[1-9][0-9]{0,2}([\s,.'][0-9]{3})+")
_QUANTITY = re.compile(r"-?[$€£¥] ?-?[0-9][0-9.,]*|-?[0-9][0-9.,]*(\s?[$€£¥%]| [A-Za-z]{1,3})")
_ANY_NUMBER = re.compile(r"[+-]?(([0-9]++([.,][0-9]*+)?|[.,][0-9]++)(e[+-]?[0-9]++)?|nan|inf|infinity)", re.I)
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
# An exponent needs a sign or a point before it, as programs write it, so that a code such as 1e5 stays text.
_DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)?\.[0-9]+([eE][+-]?[0-9]{1,3})?|[0-9][eE][+-][0-9]{1,3})")
_GROUPED_DECIMAL = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(?P<mark>[\s,.'])[0-9]{3}((?P=mark)[0-9]{3})*(?!(?P=mark))[.,][0-9]+"
)
_FLOAT_ID = re.compile(r"-?(0|[1-9][0-9]{0,14})\.0|-?[0-9]\.[0-9]{18}e\+(0[0-9]|1[0-4])")
"""An integer as pandas or `np.savetxt` writes it from a column of floats."""

_FLOAT = r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?"
_NUMBER_LIST = re.compile(
    rf"[\[{{(]++\s*+{_FLOAT}[,\s][-+.,0-9e\s]*+[\]}})]++|(?=.*\.){_FLOAT}(?:(?:, *+| ++){_FLOAT}){{2,}}+"
    rf"|(?=.*\..*\.){_FLOAT}(?:, *+| ++){_FLOAT}",
    re.I,
)
_LIST_PUNCTUATION = str.maketrans("[]{}(),", " " * 7)
_POSTGRES_ARRAY = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*+"(?!:))*+\}')

_BOOLEANS = {"true": True, "false": False}
_POSTGRES_BOOLEANS = {"t": True, "f": False}
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "#div/0!", "#value!"})

_DATE = re.compile(
    r"(?P<day>[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}|[0-9]{1,2}[-/. ]\w{1,9}[-/. ][0-9]{4}"
    r"|\w+ [0-9]{1,2}, [0-9]{4}|[0-9]{1,2}/[0-9]{1,2}/[0-9]{2})(?P<time>[ T].*)?"
)
_DAY_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_TIME = re.compile(
    r" (?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(:(?P<second>[0-9]{2})(?P<fraction>\.[0-9]+)?)?"
    r"( ?(?P<period>[AP])M)?(?P<zone>Z|[+-][0-9]{2}(:[0-9]{2})?)?",
    re.I,
)
_DATE_COLUMN = re.compile(r"date|datum|taken|created|updated|modified|[_ ](at|on)$", re.I)
_SERIAL_DAY = re.compile(r"[2-5][0-9]{4}([.,][0-9]+)?")
_TOTAL = re.compile(r"((grand |sub)?totals?|totale|totaal|sum|summe|somme|gesamt\w*|合计|合計|итого):?", re.I)
_logger = logging.getLogger("nearkin")


def is_number(cell: str) -> bool:
    """Return whether a cell can be a value of a vector, with a decimal point or comma."""
    return _ANY_NUMBER.fullmatch(cell) is not None


def is_integer(cell: str) -> bool:
    """Return whether a cell is only digits, after an optional minus sign."""
    return cell.removeprefix("-").isdecimal()


def is_missing(cell: str) -> bool:
    """Return whether a cell marks a missing value in a column that is not text."""
    return cell.lower() in _MISSING


def count_numbers(cell: str) -> int:
    """Count the numbers of a cell: one, several in a list such as `[0.5, 1]`, or none."""
    if is_number(cell):
        return 1
    return len(split_number_list(cell)) if _NUMBER_LIST.fullmatch(cell) else 0


def split_number_list(cell: str) -> list[str]:
    """Split a list of numbers, as JSON, NumPy, PostgreSQL or pgvector writes it."""
    return cell.translate(_LIST_PUNCTUATION).split()


def parse_ids(cells: list[str]) -> list[str]:
    """Return a column of ids as written, unless they are all integers written as floats, such as 7.0."""
    if all(_FLOAT_ID.fullmatch(cell) and float(cell).is_integer() for cell in cells):
        return [str(int(float(cell))) for cell in cells]
    return cells


def infer_values(path: Path, name: str, cells: Sequence[str], separator: str) -> list[object]:
    """Convert the column `name` to the one type that all its cells have, or else keep it as text."""
    description = f"{path.name}: the column {truncate_text(name)!r}"
    distinct_cells = [cell for cell in dict.fromkeys(cells) if not is_missing(cell)]
    values = (
        _parse_booleans(distinct_cells)
        or _parse_lists(path, distinct_cells)
        or _parse_numbers(description, distinct_cells, separator)
        or _parse_dates(description, distinct_cells)
    )
    if _DATE_COLUMN.search(name) and values and all(map(_SERIAL_DAY.fullmatch, distinct_cells)):
        _logger.warning(
            "%s stays numbers, though %s may be a spreadsheet's serial day; write dates as 2024-01-31",
            description,
            distinct_cells[0],
        )
    # NA and None may be words, but a column of only NaN or NULL has no values.
    if values or all(cell.lower() in ("", "nan", "null") for cell in cells):
        return [values.get(cell) for cell in cells]
    return [cell or None for cell in cells]


def is_total_row(labels: Collection[str], numbers: np.ndarray) -> bool:
    """Return whether the last row of `numbers` has one of `labels` such as Total, and sums the other rows."""
    if not any(map(_TOTAL.fullmatch, labels)):
        return False
    rows, last_row = np.nan_to_num(numbers[:-1]), numbers[-1]
    # A spreadsheet saves each value as it is displayed, rounded.
    tolerance = 0.01 * np.sqrt((rows**2).sum(axis=0))
    is_sum = np.abs(rows.sum(axis=0) - last_row) <= tolerance
    return len(rows) > 0 and 2 * is_sum.sum() >= max(np.isfinite(last_row).sum(), 1)


def has_total_row(columns: Collection[list[str]], separator: str) -> bool:
    """Return whether the last row of a text table is a total."""
    labels = [cell for column in columns for cell in column[-1:]]
    if not any(map(_TOTAL.fullmatch, labels)):
        return False
    numbers = []
    for column in columns:
        texts = _normalize_numbers(column, separator)
        values = {cell: float(text) for cell, text in texts.items() if _is_canonical_number(text)}
        numbers.append([values.get(cell, math.nan) for cell in column])
    return is_total_row(labels, np.array(numbers).T)


def list_ambiguous_decimals(cells: list[str], separator: str) -> list[str]:
    """List cells such as 1.234, which may be thousands between semicolons if no other cell has a point."""
    cells_with_point = [cell for cell in cells if "." in cell]
    is_ambiguous = separator == ";" and all(map(_POINT_THOUSANDS.fullmatch, cells_with_point))
    return cells_with_point if is_ambiguous else []


def _parse_booleans(cells: list[str]) -> Mapping[str, object]:
    values = {cell: _POSTGRES_BOOLEANS.get(cell, _BOOLEANS.get(cell.lower())) for cell in cells}
    return {} if None in values.values() else values


def _parse_lists(path: Path, cells: list[str]) -> Mapping[str, object]:
    """Parse a column of JSON arrays or objects, of Python lists as pandas writes them, or of SQL arrays."""
    if not all(cell[0] in "[{" for cell in cells):
        return {}
    # Without a comma anywhere, `{name}` may be a template or a GUID.
    if all(map(_POSTGRES_ARRAY.fullmatch, cells)) and any("," in cell and ":" not in cell for cell in cells):
        return _parse_postgres_arrays(cells)
    with suppress(InputError):
        return {
            cell: mark_verbatim(parse_json(cell if '"' in cell else cell.replace("'", '"'), path))
            for cell in cells
        }
    return {}


def _parse_postgres_arrays(cells: list[str]) -> Mapping[str, object]:
    arrays = {
        cell: next(csv.reader([cell[1:-1]], escapechar="\\", skipinitialspace=True), []) for cell in cells
    }
    elements = list({element for array in arrays.values() for element in array} - {"NULL"})
    values = _parse_booleans(elements) or {element: element for element in elements}
    if all(map(_is_canonical_number, elements)):
        values = _parse_numbers("", elements, ",")
    return {
        cell: [values[element] for element in array if element in values] for cell, array in arrays.items()
    }


def _parse_numbers(description: str, cells: list[str], separator: str) -> Mapping[str, object]:
    texts = _normalize_numbers(cells, separator)
    if all(map(_INTEGER.fullmatch, texts.values())):
        return {cell: int(text) for cell, text in texts.items()}
    invalid_cells = [cell for cell, text in texts.items() if not _is_canonical_number(text)]
    invalid_cells = invalid_cells or list_ambiguous_decimals(cells, separator)
    if not invalid_cells:
        return {cell: float(text) for cell, text in texts.items()}
    is_mostly_numeric = 2 * len(invalid_cells) <= len(cells)
    is_formatted = any(
        all(map(pattern.fullmatch, invalid_cells)) for pattern in (_GROUPED_INTEGER, _QUANTITY)
    )
    # Codes such as 007 are text on purpose.
    if is_formatted or (is_mostly_numeric and not invalid_cells[0].isdigit()):
        _logger.warning(
            "%s stays text, because %r is not a plain number", description, truncate_text(invalid_cells[0])
        )
    return {}


def _is_canonical_number(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text) or (_DECIMAL.fullmatch(text) and math.isfinite(float(text))))


def _normalize_numbers(cells: list[str], separator: str) -> dict[str, str]:
    """Rewrite each cell with an ASCII minus and a decimal point. A thousands separator needs a fraction."""
    has_decimal_comma = separator != "," and any(
        "," in cell and not COMMA_THOUSANDS.fullmatch(cell) for cell in cells
    )
    texts = {}
    for cell in cells:
        text = cell.replace("−", "-")
        grouped = _GROUPED_DECIMAL.fullmatch(text)
        if grouped:
            text = text.replace(grouped["mark"], "")
        texts[cell] = text.replace(",", ".") if has_decimal_comma or grouped else text
    return texts


def _parse_dates(description: str, cells: list[str]) -> Mapping[str, object]:
    """Rewrite dates such as 31/01/2024 in ISO 8601, if the column as a whole has only one interpretation."""
    if not cells or not all(map(_DATE.fullmatch, cells)):
        return {}
    matches = list(filter(None, map(_DATE.fullmatch, cells)))
    days = _parse_days({match["day"] for match in matches})
    values = {}
    for match in matches:
        iso_time = _parse_time(match["time"] or "")
        if match["day"] not in days or iso_time is None:
            _logger.warning(
                "%s stays text, because %r is an ambiguous or invalid date; write dates as 2024-01-31",
                description,
                truncate_text(match[0]),
            )
            return {}
        values[match[0]] = days[match["day"]] + iso_time
    return values


def _parse_days(days: set[str]) -> dict[str, str]:
    """Map days to ISO 8601. Those of one shape must share a format, and are omitted if it is ambiguous."""
    days_by_shape = defaultdict(list)
    for day in days:
        shape = re.sub(r"[^\W\d]+", "month", re.sub(r"\b[0-9]{1,2}\b", "0", day))
        days_by_shape[re.sub("[0-9]{4}", "year", shape)].append(day)
    iso_days: dict[str, str] = {}
    for group in days_by_shape.values():
        interpretations = set()
        for day_format in _DAY_FORMATS:
            with suppress(ValueError):
                interpretations.add(tuple(datetime.strptime(day, day_format).date() for day in group))
        if len(interpretations) == 1:
            iso_days.update(zip(group, map(str, interpretations.pop()), strict=True))
    return iso_days


def _parse_time(text: str) -> str | None:
    """Return the ISO 8601 form of what follows a day, such as `T14:05:00` for ` 2:05 PM`, or else None."""
    if not text or text[0] == "T":
        return text
    match = _TIME.fullmatch(text)
    if not match:
        return None
    hour, zone = int(match["hour"]), match["zone"] or ""
    if match["period"]:
        hour = hour % 12 + 12 * (match["period"].upper() == "P")
    try:
        clock_time = time(hour, int(match["minute"]), int(match["second"] or 0))
    except ValueError:
        return None
    return f"T{clock_time}{match['fraction'] or ''}{zone}{':00' * (len(zone) == 3)}"
