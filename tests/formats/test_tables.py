import json

import numpy as np
import pytest

from nearkin.errors import InputError
from nearkin.formats.tables import read_ids, read_metadata, read_table
from nearkin.formats.vectors import read_vectors

IDS = ["007", "1e5", "a b.jpg"]
CLEAN = "id,label\n007,cat\n1e5,dog\na b.jpg,\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " ; ").replace("id", "ID").replace("label", "Label"),
        CLEAN.replace(",", "\t").replace("\n", "\t\n\t\n"),
        "The label of each id\n\n" + CLEAN,
        "# " + CLEAN + "# the end\n",
        CLEAN.replace("1e5", "id,label\n1e5"),
        'id  label\n007\tcat\n1e5 dog\n"a b.jpg"\n',
    ],
)
def test_tables_as_people_save_them(write_file, text):
    assert read_table(write_file("a.csv", text), ("id", "label")).columns == {
        "id": IDS,
        "label": ["cat", "dog", ""],
    }


@pytest.mark.parametrize(
    "text",
    [
        '[{"ID": "007", "n": 1}, {"ID": 8, "n": 2.5}]',
        '{"id": "007", "n": 1}\n{"id": 8, "n": 2.5}\n',
        '{"items": [{"id": "007", "n": 1}, {"id": 8, "n": 2.5}]}',
        '{"id": ["007", 8], "n": [1, 2.5]}',
        '{"id": {"0": "007", "1": 8}, "n": {"1": 2.5, "0": 1}}',
        '{"007": {"n": 1}, "8": {"n": 2.5}}',
    ],
)
def test_json_tables_keep_their_types(write_file, text):
    assert read_table(write_file("a.json", text)).columns == {"id": ["007", "8"], "n": [1, 2.5]}


def test_parquet_table(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"Id": [7, 8], "code": ["1", None]}), path := tmp_path / "a.parquet")
    assert read_metadata(path) == {"7": {"code": "1"}, "8": {}}
    assert read_ids(path) == ["7", "8"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "2.5", "1e-05", "NaN"], [1.0, 2.5, 1e-05, None]),
        (["1,5", "1,250", "−2", "1.234,5"], [1.5, 1.25, -2.0, 1234.5]),
        (["1,234.5", "2"], [1234.5, 2.0]),
        (["TRUE", "false"], [True, False]),
        (["1,250", "3"], ["1,250", "3"]),
        (["007", "8"], ["007", "8"]),
        (["1e5", "8"], ["1e5", "8"]),
        (["1" * 20], ["1" * 20]),
        (["NA", "EU"], ["NA", "EU"]),
    ],
)
def test_metadata_is_typed_by_column(write_file, cells, expected):
    text = ";id;value\n" + "".join(f"{row};{row:03};{cell}\n" for row, cell in enumerate(cells))
    rows = {f"{row:03}": {} if value is None else {"value": value} for row, value in enumerate(expected)}
    assert json.dumps(read_metadata(write_file("a.csv", text))) == json.dumps(rows)


def test_nested_metadata_is_merged(write_file):
    path = write_file("a.jsonl", '{"id": "a", "metadata": {"tags": ["x"], "gone": null}, "n": "1"}')
    assert read_metadata(path) == {"a": {"tags": ["x"], "n": "1"}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("code,label\na,b\n", "no column named 'id'; it has code, label; name one with --id-column"),
        ("id,label\na,b,c\n", "line 2 has 3 cells where 2"),
        ("id,ID\na,b\n", "two columns"),
        ("id,label\n,b\n", "line 2 has no id"),
        ("id,label\na,1\na,2\n", "two different rows for the id 'a'"),
        ('id,label\na,"b\nc,d\n', "line 2: a quote is never closed"),
        ("id,label\né,b\n".encode("latin-1"), "not UTF-8"),
        (b"PK\x03\x04", "save the table as CSV"),
    ],
)
def test_bad_tables_name_the_cause(write_file, content, cause):
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        read_metadata(write_file("a.csv", content))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff007\r\n\r\n 1e5 \r\na b.jpg"),
        ("a.csv", '007\n1e5\n"a b.jpg"\n'),
        ("a.csv", "ID\n007\n1e5\na b.jpg\n"),
        ("a.TSV", CLEAN.replace(",", "\t")),
        ("a.json", json.dumps(IDS)),
        ("a.jsonl", "\n".join(json.dumps({"id": id}) for id in IDS)),
    ],
)
def test_ids(write_file, name, text):
    assert read_ids(write_file(name, text)) == IDS


@pytest.mark.parametrize("title", ["sep=,\n", "Report\nMarch 2024\n\n"])
def test_one_column_of_ids_below_a_title(write_file, title):
    assert read_ids(write_file("a.csv", title + "filename\na.jpg\nb.jpg\n")) == ["a.jpg", "b.jpg"]


def test_a_table_without_rows_gives_a_warning(write_file, caplog):
    assert read_metadata(write_file("a.csv", "id,label\n")) == {}
    assert "a.csv has a header but no rows" in caplog.text


def test_ids_from_arrays_and_from_nothing(tmp_path, write_file):
    np.save(tmp_path / "a.npy", IDS)
    assert read_ids(tmp_path / "a.npy") == IDS
    with pytest.raises(InputError, match="no ids"):
        read_ids(write_file("a.txt", "\n \n"))
    with pytest.raises(InputError, match="no column named id"):
        read_ids(write_file("a.csv", "a,1\nb,2\n"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["31/01/2024", "01/02/2024"], ["2024-01-31", "2024-02-01"]),
        (["1/31/2024 2:05 PM", "1/2/2024 9:00 AM"], ["2024-01-31T14:05:00", "2024-01-02T09:00:00"]),
        (["01.02.2024"], ["2024-02-01"]),
        (["2024/02/01"], ["2024-02-01"]),
        (["1 Feb 2024", ""], ["2024-02-01", None]),
        (["2024-02-01T10:00:00+01:00"], ["2024-02-01T10:00:00+01:00"]),
    ],
)
def test_dates_become_iso_text(write_file, cells, expected):
    text = "id;day\n" + "".join(f"{row};{cell}\n" for row, cell in enumerate(cells))
    assert [fields.get("day") for fields in read_metadata(write_file("a.csv", text)).values()] == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["01/02/2024", "03/04/2024"],
        ["1.200", "3"],
        ["1,200", "3"],
        ["$5", "$6"],
        ["(5)", "6"],
        ["1 200", "3 400"],
    ],
)
def test_an_ambiguous_column_stays_text_and_is_named(write_file, caplog, cells):
    path = write_file("a.csv", f"id;value\na;{cells[0]}\nb;{cells[1]}\n")
    assert [fields["value"] for fields in read_metadata(path).values()] == cells
    assert "the column 'value' stays text" in caplog.text and repr(cells[0]) in caplog.text


@pytest.mark.parametrize(("last", "ids"), [("Total;;4,0", ["a", "b"]), ("total;word;9", ["a", "b", "total"])])
def test_a_total_row_is_dropped_if_it_is_the_sum(write_file, last, ids):
    assert read_table(write_file("a.csv", f"id;label;price\na;x;1,5\nb;y;2,5\n{last}\n")).columns["id"] == ids


def test_a_spreadsheets_serial_days_give_a_warning(write_file, caplog):
    path = write_file("a.csv", "id,Date,count\na,45366,45366\n")
    assert read_metadata(path) == {"a": {"Date": 45366, "count": 45366}}
    assert ["'Date' stays numbers" in message for message in caplog.messages] == [True]


def test_float32_keeps_its_digits(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    single = arrow.float32()
    columns = {
        "id": ["a"],
        "price": arrow.array([19.99], single),
        "sizes": arrow.array([[0.1]], arrow.list_(single)),
        "metadata": arrow.array(
            [{"weight": 0.3, "code": "1"}], arrow.struct({"weight": single, "code": "str"})
        ),
    }
    parquet.write_table(arrow.table(columns), tmp_path / "a.parquet")
    expected = {"price": 19.99, "sizes": [0.1], "weight": 0.3, "code": "1"}
    assert read_metadata(tmp_path / "a.parquet") == {"a": expected}


def test_tables_longer_than_a_batch(write_file, monkeypatch):
    monkeypatch.setattr("nearkin.formats.text_vectors._BATCH_CELLS", 100)
    rows = [f"{row:03},{row},0.5" for row in range(600)]
    path = write_file("a.csv", "\n".join(["id,f0,f1", *rows[:300], "", "# half", *rows[300:]]))
    assert read_table(path).columns["id"] == read_vectors(path).ids == [row[:3] for row in rows]
    assert read_vectors(path).vectors.tolist() == [[row, 0.5] for row in range(600)]
    rows[255] += ",,,y"
    with pytest.raises(InputError, match="line 257 has 6 cells"):
        read_table(write_file("a.csv", "\n".join(["id,f0,f1", *rows])))
