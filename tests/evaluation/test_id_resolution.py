import pytest

from nearkin.errors import InputError
from nearkin.evaluation.datasets.market1501 import Market1501
from nearkin.evaluation.id_resolution import IdResolver


def find_rows(names, ids):
    return IdResolver.from_ids(ids, "the ids").find_names(names).tolist()


@pytest.mark.parametrize(
    ("names", "ids", "rows"),
    [
        (["a", "b.jpg", "x"], ["jpg/b.JPG", "jpg/a.jpg.jpg"], [1, 0, -1]),
        (["/data/set/a.png", "set\\b.png"], ["b", "a"], [1, 0]),
        (["a"], ["a.jpg", "a"], [1]),
        (["cat/1", "dog/1"], ["train/dog/1.jpg", "train/cat/1.jpg"], [1, 0]),
        (["cat/1.jpg", "cat/2.jpg"], ["dog/1.jpg", "cat/2.jpg"], [-1, 1]),
        (["old/cat/1.jpg", "old/2.jpg"], ["new/dog/1.jpg", "new/cat/1.jpg", "new/2.jpg"], [1, 2]),
        (["a.png"], ["x/a.jpg", "x/a.png"], [1]),
        (["my%20dog"], ["my dog.jpg"], [0]),
        (["é/café"], ["e\u0301/cafe\u0301.jpg"], [0]),
        (["007", "1.5", "1e5"], ["7", "1", "100000"], [0, -1, -1]),
        (["007", "08"], ["7", "008"], [-1, -1]),
    ],
)
def test_names_are_found_with_or_without_directory_and_extension(names, ids, rows):
    assert find_rows(names, ids) == rows


@pytest.mark.parametrize(
    ("names", "ids"),
    [(["1"], ["cat/1.jpg", "dog/1.jpg"]), (["a"], ["a.jpg", "a.png"]), (["cat/1", "dog/1"], ["1.jpg"])],
)
def test_an_ambiguous_name_is_an_error(names, ids):
    with pytest.raises(InputError, match="both"):
        find_rows(names, ids)


def test_thousands_of_names_that_share_a_stem_as_in_in_shop():
    ids = [f"WOMEN/id_{product}/01_front.jpg" for product in range(5000)]
    assert find_rows([f"img/{id}" for id in ids[::-1]], ids) == [*range(5000)][::-1]


def test_market_names():
    names = [
        "0001_c1s1_001051_00.jpg",
        "test/-1_c3s2_1_00.jpg.jpg",
        "0000_c6s1_1.jpg",
        "0120_c015_f1",
        "a_c1",
        "",
    ]
    labels = Market1501().parse_names(names)
    assert labels.identities == ["1", "-1", "0", "120", "", ""]
    assert labels.cameras == ["1", "3", "6", "15", "", ""]
