"""Ids and metadata that are passed beside the vectors."""

import json

import h5py
import numpy as np
import pytest

from nearkin.core import ignore_progress
from nearkin.errors import InputError
from nearkin.formats.tables import read_ids
from nearkin.gallery.build.sources import SourceOptions, read_source

VECTORS = np.arange(1.0, 61).reshape(20, 3)
NAMES = [f"photos/{row}.jpg" for row in range(20)]
ROW_METADATA = [{"row": row} for row in range(20)]


def read_items(source=VECTORS, **options):
    return read_source(source, SourceOptions(**options), None, ignore_progress)


def join_lines(*rows):
    return "".join(f"{row}\n" for row in rows)


def format_table(keys, header="id"):
    return join_lines(f"{header},row", *(f"{key},{row}" for row, key in enumerate(keys)))


@pytest.mark.parametrize(
    ("ids", "keys"),
    [
        (None, range(20)),
        (None, range(1, 21)),
        (None, [f"{row:03}" for row in range(1, 21)]),
        ([f"{row:02}" for row in range(20)], range(20)),
        (range(1, 21), [f"{row:04}" for row in range(1, 21)]),
        (range(100, 120), [f"{row}.0" for row in range(100, 120)]),
        (NAMES, [name.replace("/", "\\") for name in NAMES]),
        ([f"e\u0301{row}" for row in range(20)], [f"é{row}" for row in range(20)]),
        (NAMES, [*NAMES, "deleted.jpg"]),
    ],
)
def test_each_item_gets_its_row(write_file, ids, keys):
    assert read_items(ids=ids, metadata=write_file("m.csv", format_table(keys))).file.metadata == ROW_METADATA


@pytest.mark.parametrize(
    ("ids", "keys", "cause"),
    [
        (None, range(20, 0, -1), "it has '20', and the gallery has '0'.*--ids"),
        (None, range(1, 31), "it has '20', and the gallery has '0'.*--ids"),
        (None, range(0, 40, 2), "only 10 of the 20.*--ids"),
        (None, NAMES, "no id of m.csv.*'photos/0.jpg'.*'0'.*--ids"),
        (range(1, 21), range(20), "counts from 0"),
        (NAMES, [*NAMES[:2], *(f"{row}.jpg" for row in range(2, 20))], "only 2 .*'2.jpg'.*'photos/2.jpg'"),
        (["07", "007", *NAMES[2:]], ["7", *NAMES[2:]], "07, 007, 7 could each be"),
    ],
)
def test_a_table_that_only_appears_to_match_is_rejected(write_file, ids, keys, cause):
    with pytest.raises(InputError, match=cause):
        read_items(ids=ids, metadata=write_file("m.csv", format_table(keys)))


def test_a_table_may_cover_some_items(write_file, caplog):
    assert (
        read_items(ids=NAMES, metadata=write_file("m.csv", format_table(NAMES[:2]))).file.metadata
        == ROW_METADATA[:2] + [{}] * 18
    )
    assert "no row for 18 of the 20 items, such as 'photos/2.jpg'" in caplog.text


@pytest.mark.parametrize("name", ["path", "Image Path", "sku", ""])
def test_the_column_that_holds_the_ids_is_found(write_file, name):
    text = join_lines(f"{name},image_id", *(f"{NAMES[row]},{row}" for row in reversed(range(20))))
    actual = read_items(ids=NAMES, metadata=write_file("m.csv", text)).file.metadata
    assert actual == [{"image_id": row} for row in range(20)]


def test_row_labels_are_not_taken_for_ids_that_are_numbers(write_file):
    path = write_file("m.csv", join_lines(",sku,row", *(f"{row},{row + 3},{row}" for row in range(20))))
    assert read_items(ids=range(3, 23), metadata=path).file.metadata == ROW_METADATA


def test_two_columns_of_ids_need_the_flag(write_file):
    path = write_file("m.csv", join_lines("left,right", *map(",".join, zip(NAMES, NAMES[::-1], strict=True))))
    with pytest.raises(InputError, match=r"'left' and 'right'.*--id-column"):
        read_items(ids=NAMES, metadata=path)
    assert read_items(ids=NAMES, metadata=path, id_column="Right").file.metadata[0] == {"left": NAMES[-1]}
    with pytest.raises(InputError, match="no column named 'rigt'"):
        read_items(ids=NAMES, metadata=path, id_column="rigt")


def test_the_stated_column_applies_to_each_file_that_has_it(write_file):
    source = write_file("v.csv", "code,a,b\n17,0.5,1.5\n18,2.5,3.5\n")
    for header in ("code", "id"):
        file = read_items(
            source, metadata=write_file("m.csv", format_table([18, 17], header)), id_column="code"
        ).file
        assert (file.ids, file.vectors.tolist()) == (["17", "18"], [[0.5, 1.5], [2.5, 3.5]])
        assert file.metadata == [{"row": 1}, {"row": 0}]
    with pytest.raises(InputError, match="--id-column code cannot apply"):
        read_items(id_column="code")


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
@pytest.mark.parametrize(
    ("header", "form"),
    [
        ([], "{name} {label}"),
        ([], "{name},{label},3"),
        ([], "{number} {name}"),
        ([], "{name}\tcat"),
        (["20", "image_name item_id evaluation_status"], "{name:40} id_{label} query"),
        (["label,path"], "{label},{name}"),
    ],
)
def test_ids_from_lists_with_several_columns(write_file, name, header, form):
    rows = [form.format(name=name, number=row + 1, label=row // 4) for row, name in enumerate(NAMES)]
    assert read_ids(write_file(name, join_lines(*header, *rows))) == NAMES


def test_a_list_with_a_header_takes_the_flag(write_file):
    path = write_file("Ebay_test.txt", join_lines("image_id class_id path", "1 1 a.JPG", "2 1 b.JPG"))
    assert (read_ids(path), read_ids(path, "path")) == (["1", "2"], ["a.JPG", "b.JPG"])


@pytest.mark.parametrize(
    "ids",
    [
        ["IMG 001.jpg", "my cat.jpg", "b c.jpg"],
        ["01 Intro.jpg", "02 Hall.jpg", "03 Roof.jpg"],
        ["item 1", "item 2", "item 3"],
        ["a.jpg 0", "a.jpg 1", "b.jpg 0"],
        ["red image", "blue image", "green image"],
    ],
)
@pytest.mark.parametrize("name", ["ids.txt", "ids.csv"])
def test_ids_with_spaces_stay_whole(write_file, name, ids):
    assert read_ids(write_file(name, join_lines(*ids))) == ids


def test_a_list_with_two_interpretations_needs_the_flag(write_file):
    path = write_file("ids.txt", join_lines("Apollo 11", "Area 51", "Route 66"))
    with pytest.raises(InputError, match="--id-column 1"):
        read_ids(path)
    assert read_ids(path, "1") == ["Apollo", "Area", "Route"]
    assert read_ids(path, "0") == ["Apollo 11", "Area 51", "Route 66"]


def test_fields_beside_the_file_are_added_to_those_of_the_file(write_file):
    source = write_file("v.json", json.dumps([{"id": 7, "vector": [1, 2], "a": 1, "b": 1}]))
    assert read_items(source, metadata={7: {"b": 2}}).file.metadata == [{"a": 1, "b": 2}]


@pytest.mark.parametrize(("distance", "metric"), [("euclidean", "l2"), (b"angular", "cosine"), ("dot", "ip")])
def test_ann_benchmarks_states_its_metric_and_neighbours(tmp_path, distance, metric):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file.attrs["distance"] = distance
        file["train"], file["test"] = VECTORS, VECTORS[:2]
        file["neighbors"], file["distances"] = [[0, 1], [1, 2]], np.zeros((2, 2))
    assert read_items(path).metric == metric
    assert read_items(path).file.queries.neighbors.tolist() == [[0, 1], [1, 2]]
    assert read_items(path, metric="l2").metric == "l2"
    with h5py.File(path, "a") as file:
        file.attrs["distance"] = "hamming"
    with pytest.raises(InputError, match=r"'hamming'.*--metric"):
        read_items(path)
