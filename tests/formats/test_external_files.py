"""Files as data sets, libraries and databases write them, and the same values in different formats."""

import json
import pickle
from datetime import UTC, datetime
from pathlib import PurePosixPath

import faiss
import h5py
import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

from nearkin import Gallery
from nearkin.errors import InputError
from nearkin.formats.tables import read_ids, read_metadata
from nearkin.formats.vectors import read_queries, read_vectors


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def save_parquet(path, columns):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table(columns), path)
    return path


@pytest.mark.parametrize("has_training_set", [False, True])
def test_disc21_descriptors(tmp_path, matrix, has_training_set):
    arrays = {
        "query": matrix[:2],
        "query_ids": [b"Q0", b"Q1"],
        "reference": matrix,
        "reference_ids": list("abcde"),
    }
    if has_training_set:
        arrays |= {"train": -matrix, "train_ids": list("vwxyz"), "train_labels": range(5)}
    file = read_vectors(save_hdf5(tmp_path / "descriptors.h5", arrays))
    assert (file.ids, file.metadata, file.queries.ids) == (list("abcde"), None, ["Q0", "Q1"])
    assert_array_equal(file.vectors, matrix)
    assert_array_equal(file.queries.vectors, matrix[:2])


@pytest.mark.parametrize("item_count", [1, 5])
def test_hloc_global_features(tmp_path, matrix, item_count):
    ids = ["db/1.jpg", "db/2.jpg", "query/day/1.jpg", "query/night/1.jpg", "top.jpg"][:item_count]
    arrays = {f"{id}/global_descriptor": row.astype("f2") for id, row in zip(ids, matrix, strict=False)}
    path = save_hdf5(tmp_path / "global-feats.h5", arrays | {f"{id}/image_size": [640, 480] for id in ids})
    for file in (read_vectors(path), read_queries(path, dimension=3)):
        assert (file.ids, file.metadata) == (ids, [{"image_size": [640, 480]}] * item_count)
        assert_array_equal(file.vectors, matrix[:item_count].astype("f2"), strict=True)


def test_hloc_local_features_are_named(tmp_path):
    arrays = {"db/1.jpg/descriptors": np.ones((256, 9)), "db/1.jpg/keypoints": np.ones((9, 2))}
    with pytest.raises(InputError, match=r"local features.*global-feats"):
        read_vectors(save_hdf5(tmp_path / "feats.h5", arrays))


@pytest.mark.parametrize("suffix", ["", "/features"])
def test_hdf5_with_a_dataset_or_group_for_each_item(tmp_path, matrix, suffix):
    ids = [f"{letter}.jpg" for letter in "abcde"]
    arrays = {id + suffix: row[None] for id, row in zip(ids, matrix, strict=True)}
    file = read_vectors(save_hdf5(tmp_path / "a.h5", arrays))
    assert (file.ids, file.vectors.tolist()) == (ids, matrix.tolist())


@pytest.mark.parametrize(
    ("paths", "ids", "fields"),
    [
        (list("abcde"), list("abcde"), {}),
        ([None] * 5, None, {}),
        (list("aabcd"), None, {"image": {"path": "a"}}),
    ],
)
@pytest.mark.parametrize("shape", [(5, 3), (5, 1, 3)])
def test_hugging_face_parquet(tmp_path, matrix, small_unpack_limit, paths, ids, fields, shape):
    # The images alone would exceed the limit on unpacked size, so they must not be read.
    images = [{"bytes": bytes([row]) * 400_000, "path": path} for row, path in enumerate(paths)]
    columns = {"image": images, "label": range(5), "embeddings": matrix.reshape(shape).tolist()}
    file = read_vectors(save_parquet(tmp_path / "train.parquet", columns))
    assert (file.ids, file.metadata[0], file.vectors.tolist()) == (
        ids,
        {"label": 0, **fields},
        matrix.tolist(),
    )


@pytest.mark.parametrize(
    ("content", "ids", "identities"),
    [
        ({"encodings": ..., "names": list("aabcd")}, None, list("aabcd")),
        ({"encodings": ..., "names": list("abcde")}, list("abcde"), list("abcde")),
        ({"embeddings": ..., "names": list("aaabb")}, None, list("aaabb")),
        (
            {"encodings": ..., "names": list("aaabb"), "paths": [*map(PurePosixPath, "vwxyz")]},
            list("vwxyz"),
            list("aaabb"),
        ),
        ({"embeddings": ..., "names": list("aabcd")}, list("aabcd"), []),
        ({"encodings": ..., "names": ["a.jpg"] * 5}, ["a.jpg"] * 5, []),
    ],
)
def test_names_beside_face_encodings(write_file, matrix, content, ids, identities):
    content = {name: list(matrix) if value is ... else value for name, value in content.items()}
    file = read_vectors(write_file("encodings.pickle", pickle.dumps(content)))
    assert (file.ids, [row["identity"] for row in file.metadata or ()]) == (ids, identities)
    assert_array_equal(file.vectors, matrix)


@pytest.mark.parametrize(
    ("cameras", "expected"),
    [({}, {"label": 7}), ({"qc": [2, 2], "gc": [2] * 5}, {"identity": 7, "camera": 2})],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_file_of_a_reid_script(tmp_path, matrix, cameras, expected, is_zip):
    torch = pytest.importorskip("torch")
    arrays = {"qf": matrix[:2], "ql": [7, 8], "gf": matrix, "gl": [7, 7, 8, 8, 9], **cameras}
    content = {name: torch.tensor(array) for name, array in arrays.items()}
    content |= {"shape": content["gf"].shape, "dtype": torch.float32, "device": torch.device("cuda", 1)}
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    file = read_vectors(tmp_path / "a.pth")
    assert file.metadata[0] == file.queries.metadata[0] == expected
    assert (file.vectors.tolist(), file.queries.vectors.tolist()) == (matrix.tolist(), matrix[:2].tolist())


POSTGRES_TEXT = (
    "id\tembedding\tsold\tprice\ttags\tnote\tseen\n"
    '1\t[0.5,1]\tt\t\\N\t{red,"dark blue"}\t"Big" C:\\\\x\\ttab\\nline\t2024-01-31 10:00:00+00\n'
    "2\t[2,3.5]\tf\t19.90\t{}\t\\N\t\\N\n"
    "\\.\n"
)
POSTGRES_CSV = (
    "id,embedding,sold,price,tags,note,seen\n"
    '1,"[0.5,1]",t,,"{red,""dark blue""}","""Big"" C:\\x\ttab\nline",2024-01-31 10:00:00+00\n'
    '2,"[2,3.5]",f,19.90,{},,\n'
)


@pytest.mark.parametrize("text", [POSTGRES_TEXT, POSTGRES_CSV])
def test_postgres_copy(write_file, text):
    path = write_file("items.tsv", text)
    first = {"sold": True, "tags": ["red", "dark blue"], "note": '"Big" C:\\x\ttab\nline'}
    file = read_vectors(path)
    assert (file.ids, file.vectors.tolist()) == (["1", "2"], [[0.5, 1], [2, 3.5]])
    assert file.metadata == [
        first | {"seen": "2024-01-31T10:00:00+00:00"},
        {"sold": False, "price": 19.9, "tags": []},
    ]
    gallery = Gallery.build(path)
    for condition in ({"sold": True}, {"price": {"gte": 5}}, {"tags": "red"}):
        assert gallery.count(condition) == 1


def test_postgres_copy_without_a_header(write_file):
    file = read_vectors(write_file("items.tsv", "1\t[0.5,1]\tt\t\\N\n2\t[2,3.5]\tf\t7\n"))
    assert (file.ids, file.metadata) == (["1", "2"], [{"column 3": True}, {"column 3": False, "column 4": 7}])


@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("form", ["{}\t\\N\t{}\tt\n", "{}\t{}\t\\N\timage\n", "{}\t{}\t\\N\t\\N\n"])
def test_a_first_row_with_nulls_is_not_a_header(write_file, form, first_id):
    text = form.format(first_id, "[0.5,1]") + form.format(2, "[2,3]").replace("image", "video")
    file = read_vectors(write_file("a.tsv", text))
    assert (file.ids, file.vectors.tolist()) == ([str(first_id), "2"], [[0.5, 1], [2, 3]])


def test_backslashes_outside_postgres_copy_are_kept(write_file):
    path = write_file("a.tsv", "id\tprice\nphotos\\new.jpg\t1\nphotos\\old.jpg\t\\N\n")
    assert read_metadata(path) == {"photos\\new.jpg": {"price": 1}, "photos\\old.jpg": {}}


def test_one_table_gives_the_same_items_in_every_format(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    columns = {
        "id": [7.0, 8.0, 10.0],
        "vector": [[0.5, 1.5], [2.5, 3.5], [1e-120, 0.25]],
        "sold": [True, False, True],
        "weight": [0.5, 1e-120, 2.5],
        "tags": [["a", "b c"], ["a"], []],
        "seen": [datetime(2024, 1, day, 14, 5, tzinfo=UTC) for day in (1, 2, 31)],
    }
    frame = pandas.DataFrame(columns)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    columns["seen"] = [time.isoformat() for time in columns["seen"]]
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    (tmp_path / "records.json").write_text(json.dumps(records))
    (tmp_path / "columns.json").write_text(json.dumps(columns))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(columns))
    workbook = openpyxl.Workbook()
    for row in [columns, *(record.values() for record in records)]:
        workbook.active.append([str(value) if isinstance(value, list) else value for value in row])
    workbook.save(tmp_path / "a.xlsx")
    expected = [{name: record[name] for name in ("sold", "weight", "tags", "seen")} for record in records]
    for path in tmp_path.iterdir():
        file = read_vectors(path)
        assert (file.ids, file.vectors.tolist(), file.metadata) == (
            ["7", "8", "10"],
            columns["vector"],
            expected,
        )


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize(
    "text", ["7\n10\n", "7.0\n10.0\n", "id\n7\n10\n", '"7"\n"10"\n', f"{7:.18e}\n{10:.18e}\n"]
)
def test_one_id_list_in_every_spelling(write_file, name, text):
    assert read_ids(write_file(name, text)) == ["7", "10"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2024-01-31", "31/01/2024", "31 Jan 2024"], ["2024-01-31"] * 3),
        (["31.01.2024", "31.01.2024 14:05"], ["2024-01-31", "2024-01-31T14:05:00"]),
        (["t", "TRUE", "False"], [True, True, False]),
        (["f", "m"], ["f", "m"]),
        (["{1,2}", "{3}"], [[1, 2], [3]]),
        (["{name}", "{title}"], ["{name}", "{title}"]),
        (["[draft]", "[1]"], ["[draft]", "[1]"]),
        (["NaN", "NULL"], [None, None]),
    ],
)
def test_one_value_in_several_spellings(write_file, cells, expected):
    path = write_file("a.csv", "id;value\n" + "".join(f"{row};{cell}\n" for row, cell in enumerate(cells)))
    assert [fields.get("value") for fields in read_metadata(path).values()] == expected


@pytest.mark.parametrize(
    ("filenames", "cause"),
    [
        (["index.faiss", "index.pkl"], r"is a LangChain FAISS store; give its index\.faiss"),
        (["chroma.sqlite3"], "is a Chroma database"),
        (["meta.json", "collection"], "is a Qdrant database"),
        (["dataset_info.json", "state.json", "data-00000-of-00001.arrow"], "Hugging Face .*to_parquet"),
        (["features.h5", "notes.txt"], r"but features\.h5; give the file that holds the vectors"),
    ],
)
def test_a_directory_of_another_program_is_identified(tmp_path, write_file, filenames, cause):
    for filename in filenames:
        write_file(filename, "x")
    with pytest.raises(InputError, match=cause):
        Gallery.build(tmp_path)


def test_a_binary_faiss_index_is_identified(tmp_path):
    index = faiss.IndexBinaryFlat(16)
    index.add(np.ones((3, 2), np.uint8))
    faiss.write_index_binary(index, str(tmp_path / "codes.index"))
    with pytest.raises(InputError, match=r"binary FAISS index.*unpackbits"):
        Gallery.build(tmp_path / "codes.index")
