"""Excel workbooks, as the text that each cell would have in a CSV file."""

import re
import warnings
from datetime import date, datetime, time
from pathlib import Path

from nearkin.errors import InputError
from nearkin.formats.archives import open_zip
from nearkin.formats.file_validation import UnpackBudget, read_head

SUFFIXES = (".xlsx", ".xlsm")

_BYTES_PER_CELL = 64


def read_worksheets(path: Path) -> dict[str, list[list[str]]]:
    """Read the rows of each visible worksheet, by its title. A formula gives its saved result."""
    import openpyxl

    if not read_head(path).startswith(b"PK"):
        raise InputError(
            f"{path.name} is not an .xlsx workbook, or has a password; save it again as .xlsx or CSV"
        )
    open_zip(path).close()
    budget = UnpackBudget(path)
    worksheets: dict[str, list[list[str]]] = {}
    # openpyxl warns of unknown styles and extensions, which hold no values.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        for worksheet in workbook.worksheets:
            if worksheet.sheet_state != "visible":
                continue
            # Programs other than Excel often state wrong dimensions, which would truncate the rows.
            worksheet.reset_dimensions()
            rows = worksheets[worksheet.title] = []
            for cells in worksheet.iter_rows():
                budget.consume(_BYTES_PER_CELL * (1 + len(cells)))
                rows.append([_format_cell(cell.value, cell.number_format) for cell in cells])
    return worksheets


def _format_cell(value: object, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time() and "h" not in number_format.lower():
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if type(value) is int and re.fullmatch("00+", number_format):
        # The format 000 shows 7 as 007, and so does the CSV that Excel saves.
        return str(value).zfill(len(number_format))
    return str(value)
