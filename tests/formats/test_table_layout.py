"""The one detector of separators and headers, as each kind of reader uses it."""

import pytest

from nearkin.errors import InputError
from nearkin.formats.table_layout import detect_layout
from nearkin.formats.tables import read_headerless_columns, read_ids, read_metadata, read_table
from nearkin.formats.vectors import read_vectors


@pytest.mark.parametrize(
    ("text", "separator", "header", "first_row"),
    [
        ("0,5 1,5\n2,5 3,5\n", " ", None, ["0,5", "1,5"]),
        ("Prices, in euro\nsku;price\na;1,5\nb;2,5\n", ";", ["sku", "price"], ["a", "1,5"]),
        ("sku,tags\na,x;y\nb,y;z\n", ",", None, ["sku", "tags"]),
        ("name first,age\nA B,5\nC D,6\n", ",", ["name first", "age"], ["A B", "5"]),
        ("sku,2023,2024\na,1,2\n", ",", None, ["sku", "2023", "2024"]),
        ("sku,type\na,image\nb,video\n", ",", None, ["sku", "type"]),
        ("sku,note,price\na,x,\nb,y,\nc,z,5\n", ",", ["sku", "note", "price"], ["a", "x", ""]),
        ("Owner,lab\nDate,today\n\nfile,price\na,1\nb,2\n", ",", ["file", "price"], ["a", "1"]),
        (",Sizes,\nsku,width,height\na,1,2\nb,3,4\n", ",", ["sku", "width", "height"], ["a", "1", "2"]),
        (
            "2\nimage_name item_id\na.jpg id_1\nb.jpg id_1\n",
            " ",
            ["image_name", "item_id"],
            ["a.jpg", "id_1"],
        ),
        ("q1 Q0 d1 1 0.5 id\nq1 Q0 d2 2 0.4 id\n", " ", None, ["q1", "Q0", "d1", "1", "0.5", "id"]),
        (" id | price\n----+------\n a | 1\n(1 row)\n", "|", ["id", "price"], ["a", "1"]),
    ],
)
def test_layouts(write_file, text, separator, header, first_row):
    layout = detect_layout(write_file("a.txt", text))
    assert (layout.separator, layout.header, next(layout.iter_rows()).cells) == (separator, header, first_row)


@pytest.mark.parametrize("read", [read_vectors, read_metadata, read_table, read_ids])
@pytest.mark.parametrize("second_row", [",px,px", "-,px,", "(text),(px),(px)", "string,float,double"])
def test_a_row_of_units_is_named(write_file, read, second_row):
    path = write_file("a.csv", f"id,f0,f1\n{second_row}\na,0.5,1.5\nb,2.5,3.5\n")
    with pytest.raises(InputError, match=r"a\.csv, line 2 is a row of units or a second header"):
        read(path)


@pytest.mark.parametrize("first_row", ["a,XL,", "a,n/a,unknown", "a.jpg,left,right"])
def test_a_first_item_with_text_is_not_a_row_of_units(write_file, first_row):
    path = write_file("a.csv", f"id,size,count\n{first_row}\nb,38,1\nc,40,2\n")
    assert len(read_metadata(path)) == 3


def test_errors_count_the_lines_of_a_multiline_cell(write_file):
    with pytest.raises(InputError, match="line 4 has 3 cells"):
        read_table(write_file("a.csv", 'id,note\na,"two\nlines"\nb,x,y\n'))


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("title", ["", "Query list\n\n", "# pid and path\n"])
def test_headerless_columns(write_file, separator, title):
    path = write_file("a.txt", title + "0001,q/a.jpg\n0001,q/b.jpg\n-1,q/c.jpg\n".replace(",", separator))
    assert read_headerless_columns(path) == [["0001", "0001", "-1"], ["q/a.jpg", "q/b.jpg", "q/c.jpg"]]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("header", ["", "pid,path\n"])
def test_ids_from_a_list_of_identities_and_paths(write_file, name, header):
    path = write_file(name, header + "0001,q/a.jpg\n0001,q/b.jpg\n-1,q/c.jpg\n")
    assert read_ids(path) == read_ids(path, "2") == ["q/a.jpg", "q/b.jpg", "q/c.jpg"]


def test_the_first_item_of_a_headerless_table_is_not_its_header(write_file):
    with pytest.raises(InputError, match=r"has no header: its first row has the id 'a\.jpg'"):
        read_metadata(write_file("a.csv", "a.jpg,cat\nb.jpg,dog\n"), ids=["a.jpg", "b.jpg"])
