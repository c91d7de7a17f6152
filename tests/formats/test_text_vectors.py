import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from nearkin.errors import InputError, LimitError
from nearkin.formats.vectors import read_vectors

VALUES = [[0.5, -1.25, 3.0], [0.25, 2.5, 1e-05], [1.5, 0.75, 2.0]]
IDS = ["007", "1e5", "a b.jpg"]
MATRIX_TEXT = "0.5,-1.25,3.0\n0.25,2.5,1e-05\n1.5,0.75,2.0\n"


def prepend_column(labels, text=MATRIX_TEXT):
    return "".join(f"{label},{line}\n" for label, line in zip(labels, text.splitlines(), strict=True))


def use_decimal_commas(text):
    return text.replace(",", ";").replace(".", ",").replace(",jpg", ".jpg")


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (MATRIX_TEXT, None),
        ("\ufeff" + MATRIX_TEXT.replace("\n", ",\r\n,,,\r\n"), None),
        (MATRIX_TEXT.replace(",", "   "), None),
        (MATRIX_TEXT.replace(",", " , "), None),
        (use_decimal_commas(MATRIX_TEXT), None),
        ("# my features of 2024\n" + MATRIX_TEXT.replace(",", " "), None),
        ("# a,b,c\n" + MATRIX_TEXT + "# the end\n", None),
        ("x,y,z\n" + MATRIX_TEXT, None),
        ("0,1,2\n" + MATRIX_TEXT, None),
        (",0,1,2\n" + prepend_column("012"), None),
        (" 0 1 2\n" + prepend_column("012").replace(",", " "), None),
        ("Unnamed: 0,f0,f1,f2\n" + prepend_column("012"), None),
        (",0,1,2\n" + prepend_column(IDS), IDS),
        (prepend_column(IDS), IDS),
        (prepend_column(["7", "8", "9"]), ["7", "8", "9"]),
        (prepend_column(IDS).replace(",", "\t"), IDS),
        ("Features, March 2024\n\nID,f0,f1,f2\n" + prepend_column(IDS), IDS),
        ("sep=;\n" + use_decimal_commas("id,f0,f1,f2\n" + prepend_column(IDS)), IDS),
        (",filename,1,2,3\n" + prepend_column("012", prepend_column(IDS)), IDS),
        ("id,f0,f1,f2\n" + prepend_column(IDS).replace("\n", "\nid,f0,f1,f2\n", 1), IDS),
        ('"V1","V2","V3"\n' + prepend_column(IDS), IDS),
        ("id,embedding\n" + prepend_column(IDS, "".join(f'"{row}"\n' for row in VALUES)), IDS),
        ("id,embedding\n" + prepend_column(IDS, "".join(f"{np.array(row)}\n" for row in VALUES)), IDS),
    ],
)
def test_tables_as_people_save_them(write_file, text, ids):
    file = read_vectors(write_file("a.CSV", text))
    assert (file.vectors.tolist(), file.ids, file.metadata) == (VALUES, ids, None)


def test_other_columns_are_metadata(write_file):
    file = read_vectors(write_file("a.csv", 'f1,year,f0,path,tag\n1,2020,2,"a,b",x\n3,2021,4,007,\n'))
    assert (file.vectors.tolist(), file.ids) == ([[2, 1], [4, 3]], ["a,b", "007"])
    assert file.metadata == [{"year": 2020, "tag": "x"}, {"year": 2021}]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("0.5\n1.5\n", {}, [[0.5, 1.5]]),
        ("0,1,2\n3,4,5\n", {}, [[0, 1, 2], [3, 4, 5]]),
        ("0,1,2\n3,4,5\n", {"id_count": 3}, [[0, 3], [1, 4], [2, 5]]),
        ("7,1,2\n8,4,5\n9,0,0\n", {"dimension": 2}, [[1, 2], [4, 5], [0, 0]]),
        ("0.0 0.25 0.5\n1.0 1.25 1.5\n", {}, [[0, 0.25, 0.5], [1, 1.25, 1.5]]),
        ("1,0.5\n0,0.25\n", {}, [[1, 0.5], [0, 0.25]]),
    ],
)
def test_numbers_without_a_header(write_file, text, options, expected):
    assert read_vectors(write_file("a.txt", text), **options).vectors.tolist() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MATRIX_TEXT.replace("0.5", "#DIV/0!", 1), "line 1: value 1 .*#DIV/0!"),
        (MATRIX_TEXT.replace("-1.25", "(1.25)"), r"line 1: value 2 .*\(1.25\)"),
        (MATRIX_TEXT.replace("2.5,", ","), "line 2: value 2 of the vector is missing"),
        (MATRIX_TEXT * 40 + "1,2\n", "line 121: value 3 of the vector is missing"),
        (MATRIX_TEXT + "1,2,3,4\n", "line 4 has 4 cells where 3"),
        ("0.5,1.5\n" + MATRIX_TEXT, "line 1: value 3"),
        ('id,v\na,"[1, 2]"\nb,"[1, 2, 3]"\n', "line 3: the vector has 3 values"),
        (MATRIX_TEXT + '"a,1,2\n' + MATRIX_TEXT, "line 4: a quote is never closed"),
        ("id,f0,f1\n", "no rows of numbers"),
        ("id,f0,f0\na,1,2\n", "2 columns named 'f0'"),
        (MATRIX_TEXT.encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_tables_name_the_cause(write_file, text, cause):
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        read_vectors(write_file("a.csv", text))


@given(
    matrix=arrays(float, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.floats(-1e30, 1e30)),
    separator=st.sampled_from(",;\t|"),
    id=st.text("07e5.,; \"'#é", min_size=1).map(str.strip).filter(bool),
    point=st.sampled_from(".,"),
)
def test_any_table_round_trips(tmp_path_factory, matrix, separator, id, point):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(["id", *(f"d{index}" for index in range(matrix.shape[1]))])
        writer.writerows([id, *(repr(value).replace(".", point) for value in row)] for row in matrix.tolist())
    file = read_vectors(path)
    assert (file.vectors.tolist(), file.ids) == (matrix.tolist(), [id] * len(matrix))
    np.savetxt(path, matrix, delimiter=separator.replace("|", " "))
    # A float from 2**53 on is an integer, which beside fractions may be an id.
    assert read_vectors(path, id_column="0").vectors.tolist() == matrix.tolist()


RECORDS = [{"id": id, "vector": vector} for id, vector in zip(IDS, VALUES, strict=True)]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (json.dumps(VALUES, indent=2), None),
        ("\n\n".join(map(json.dumps, VALUES)), None),
        (json.dumps(RECORDS), IDS),
        ("\r\n".join(map(json.dumps, RECORDS)), IDS),
        (json.dumps({"items": RECORDS}, indent=1), IDS),
        (json.dumps({"ids": IDS, "embeddings": VALUES}), IDS),
        (json.dumps(dict(zip(IDS, VALUES, strict=True))), IDS),
        (json.dumps({"id": dict(enumerate(IDS)), "embedding": dict(enumerate(VALUES))}), IDS),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.JSONL"])
def test_json_forms(write_file, name, text, ids):
    file = read_vectors(write_file(name, text))
    assert (file.vectors.tolist(), file.ids, file.metadata) == (VALUES, ids, None)


def test_one_json_vector(write_file):
    assert read_vectors(write_file("a.json", "[1, 2.5]")).vectors.tolist() == [[1, 2.5]]
    record = {"id": 7, "vector": [1, 2], "metadata": {"box": [1, 2], "note": "[" * 50}, "sizes": [3, 4]}
    file = read_vectors(write_file("a.json", json.dumps(record)))
    assert (file.vectors.tolist(), file.ids) == ([[1, 2]], ["7"])
    assert file.metadata == [{"box": [1, 2], "note": "[" * 50, "sizes": [3, 4]}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[1, 2], [3]]", "row 1 has 1 values, and row 0 has 2"),
        ('[1, "2"]', "row 0 has no vector"),
        ("[[1, 2], [true, 2]]", "row 1 has no vector"),
        ('{"vector": [1]}\n{"id": "b"}', "row 1 has no vector"),
        ('{"id": "a", "vector": [1]}\n{"vector": [2]}', "row 1 has no id"),
        ('{"id": 1.5, "vector": [1]}', "the id 1.5"),
        ('{"id": "a"}', "keys are id"),
        ("[1]\n\n[NaN]", "line 3, column 2.*NaN"),
        ("[]", "no vectors"),
    ],
)
def test_bad_json_names_the_cause(write_file, text, cause):
    with pytest.raises(InputError, match=rf"a\.json.*{cause}"):
        read_vectors(write_file("a.json", text))


@pytest.mark.parametrize("depth", [33, 100_000])
def test_json_nesting_is_limited(write_file, depth):
    with pytest.raises(LimitError, match="32 levels"):
        read_vectors(write_file("a.json", "[" * depth + "1" + "]" * depth))


@pytest.mark.parametrize(
    ("last", "ids"), [("Total,2.25,2.0,5.0", IDS), ("Summe:,2.3,2,5", IDS), ("total,1,1,1", [*IDS, "total"])]
)
def test_a_total_row_is_not_an_item(write_file, last, ids):
    assert read_vectors(write_file("a.csv", f"id,f0,f1,f2\n{prepend_column(IDS)}{last}\n")).ids == ids


def test_splits_and_other_ids_are_not_dimensions(write_file):
    file = read_vectors(write_file("a.csv", "a,b,is_query,shop_id\n0.5,1.5,1,17\n"))
    assert (file.vectors.tolist(), file.metadata) == ([[0.5, 1.5]], [{"is_query": 1, "shop_id": 17}])


@pytest.mark.parametrize("text", ['a,b\n1,"3,000"\n2,5\n', "a;b\n1;3.000\n2;5\n", "a;b\n1,5;3.000\n2,5;5\n"])
def test_thousands_are_not_taken_for_fractions(write_file, text):
    with pytest.raises(InputError, match=r"3[.,]000"):
        read_vectors(write_file("a.csv", text))


POINTS = [
    {"id": 7, "vector": [1, 2], "payload": {"shop": "north"}},
    {"id": 8, "vector": [3, 4], "payload": None},
]
PAYLOADS = [{"shop": "north"}, None]


@pytest.mark.parametrize(
    "document",
    [
        POINTS,
        {"points": [point | {"vector": {"image": point["vector"]}} for point in POINTS]},
        {"result": {"points": POINTS, "next_page_offset": None}, "status": "ok", "time": 0.01},
        {"batch": {"ids": [7, 8], "vectors": [[1, 2], [3, 4]], "payloads": PAYLOADS}},
        {
            "ids": ["7", "8"],
            "embeddings": [[1, 2], [3, 4]],
            "documents": [None, None],
            "metadatas": PAYLOADS,
            "uris": None,
            "included": ["embeddings", "metadatas"],
        },
    ],
)
def test_exports_of_qdrant_and_chroma(write_file, document):
    file = read_vectors(write_file("a.json", json.dumps(document)))
    assert (file.ids, file.vectors.tolist()) == (["7", "8"], [[1, 2], [3, 4]])
    assert file.metadata == [{"shop": "north"}, {}]


def test_a_sparse_vector_beside_the_dense_one_is_skipped(write_file):
    vector = {"": [1, 2], "words": {"indices": [5], "values": [0.5]}}
    assert read_vectors(write_file("a.json", json.dumps([{"id": 7, "vector": vector}]))).vectors.tolist() == [
        [1, 2]
    ]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("3,0.5,0.25\n7,0.1,0.75\n3,0.9,0.35\n9,0.2,0.45\n", 1),
        ("3;0,5;0,25\n3;0,1;0,75\n", 1),
        ("".join(f"{row % 60},0.5,0.25\n" for row in range(61)), 1),
        ("0,0.5,0.25\n" * 60 + "1,0.5,0.25\n", 1),
        ("0.5,0.25,3\n0.1,0.75,7\n0.9,0.35,3\n", 3),
        ("1,4,0.5,0.25\n2,4,0.1,0.75\n3,5,0.9,0.35\n", 2),
        ("3.0,0.5,0.25\n7.0,0.1,0.75\n3.0,0.9,0.35\n", 1),
        ("a.jpg 4 0.5 0.25\nb.jpg 5 0.1 0.75\n", 2),
        ("".join(f"{row // 2}.0" + ",0.5" * 11 + "\n" for row in range(12)), 1),
    ],
)
def test_integers_beside_fractions_are_never_silently_a_dimension(write_file, text, column):
    with pytest.raises(InputError, match=rf"a\.csv has no header, and its column {column} .*--id-column"):
        read_vectors(write_file("a.csv", text))


def test_an_option_or_the_dimension_resolves_an_integer_column(write_file):
    path = write_file("a.csv", "3,0.5,0.25\n7,0.1,0.75\n3,0.9,0.35\n")
    for options in ({"id_column": "1"}, {"dimension": 2}):
        file = read_vectors(path, **options)
        assert (file.ids, file.vectors[0].tolist()) == (["3", "7", "3"], [0.5, 0.25])
    for options in ({"id_column": "0"}, {"dimension": 3}):
        file = read_vectors(path, layout="rows", **options)
        assert (file.ids, file.vectors[0].tolist()) == (None, [3, 0.5, 0.25])


@pytest.mark.parametrize("constant", [0, 1])
def test_a_constant_first_value_is_a_dimension(write_file, constant):
    file = read_vectors(write_file("a.csv", f"{constant},0.5,0.25\n" * 4))
    assert (file.ids, file.vectors.tolist()) == (None, [[constant, 0.5, 0.25]] * 4)


@pytest.mark.parametrize("form", ["{id}\t{spaces}", "{id},{spaces}", "{id}\t{commas}", '{id};"[[{commas}]]"'])
def test_a_vector_in_one_cell_needs_no_brackets(write_file, form):
    lines = [
        form.format(id=id, spaces=" ".join(map(str, row)), commas=",".join(map(str, row)))
        for id, row in zip("abc", VALUES, strict=True)
    ]
    file = read_vectors(write_file("a.txt", "\n".join(lines)))
    assert (file.ids, file.vectors.tolist()) == (list("abc"), VALUES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,embedding,price\na,tensor([0.5 0.25]),3\n", "'embedding' does not hold lists of numbers"),
        ("a.jpg 0.5,0.25,1.5\nb.jpg 0.1,0.75,2.5\n", "may be an id and a value"),
    ],
)
def test_an_unreadable_vector_is_not_replaced_by_other_columns(write_file, text, cause):
    with pytest.raises(InputError, match=cause):
        read_vectors(write_file("a.csv", text))


def test_a_cell_may_hold_a_vector_of_the_largest_dimension(write_file):
    path = write_file("a.csv", f'id,vector\na,"{[0.123456] * 32_768}"\n')
    assert read_vectors(path).vectors.shape == (1, 32_768)
