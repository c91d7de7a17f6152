from datetime import date, datetime

import openpyxl
import pytest

from nearkin.errors import InputError, LimitError
from nearkin.formats.tables import read_ids, read_metadata
from nearkin.formats.vectors import read_vectors

ROWS = [["id", "f0", "f1"], ["a", 1, 2.5], [7, 3, 1e-7], ["c", 2, 5]]


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_the_table_is_found_among_titles_notes_and_totals(tmp_path):
    book = make_workbook(
        notes=[["Made by hand"]], data=[["Features"], [], *ROWS, ["Total", 6, 7.5]], old=ROWS
    )
    book["data"]["A5"].number_format = "000"
    book["old"].sheet_state = "hidden"
    book.save(path := tmp_path / "a.XLSX")
    file = read_vectors(path)
    assert (file.ids, file.vectors.tolist()) == (["a", "007", "c"], [row[1:] for row in ROWS[1:]])
    assert read_ids(path) == file.ids


def test_cells_keep_their_meaning(tmp_path):
    row = ["007", 19.99, True, date(2024, 2, 1), datetime(2024, 2, 1, 14, 5), "#DIV/0!"]
    rows = [["id", "price", "sold", "day", "seen", "ratio"], row, ["b", *[None] * 4, 2]]
    make_workbook(data=rows).save(tmp_path / "a.xlsx")
    assert read_metadata(tmp_path / "a.xlsx") == {
        "007": {"price": 19.99, "sold": True, "day": "2024-02-01", "seen": "2024-02-01T14:05:00"},
        "b": {"ratio": 2},
    }


@pytest.mark.parametrize("read", [read_vectors, read_metadata])
def test_two_sheets_with_tables_are_rejected(tmp_path, read):
    make_workbook(gallery=ROWS, queries=ROWS).save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="each of the sheets gallery, queries"):
        read(tmp_path / "a.xlsx")


def test_a_far_cell_counts_towards_the_limit(tmp_path, small_unpack_limit):
    book = make_workbook(data=ROWS)
    book["data"]["ZZ900"] = 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(LimitError, match="unpacks to more"):
        read_vectors(tmp_path / "a.xlsx")
