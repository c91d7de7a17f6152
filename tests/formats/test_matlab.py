import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_equal
from scipy.io import savemat

from nearkin.errors import InputError, LimitError
from nearkin.formats.matlab import read_mat
from nearkin.formats.pickles import read_pickle

GND = [{"easy": np.array([[1.0, 2.0]]), "hard": np.empty((0, 0))}, {"easy": np.array([[3.0]]), "hard": "x"}]
PLAIN = {"X": np.arange(6.0).reshape(2, 3), "user": "é", "cfg": {"name": "oxford"}}


@pytest.mark.parametrize("version", ["5", "7", "7.3"])
def test_versions_give_the_same_values(tmp_path, save_mat73, version):
    path = tmp_path / "a.mat"
    if version == "7.3":
        save_mat73(path, PLAIN | {"gnd": tuple(GND), "imlist": ["007", "b "]})
    else:
        gnd = np.array([tuple(item.values()) for item in GND], [("easy", object), ("hard", object)])
        names = np.array(["007", "b "], object)
        savemat(path, PLAIN | {"gnd": gnd, "imlist": names}, do_compression=version == "7")
    assert_equal(read_mat(path), PLAIN | {"gnd": GND, "imlist": ["007", "b "]})


def test_char_matrices_lose_their_padding_and_sparse_has_no_plain_form(tmp_path):
    savemat(tmp_path / "a.mat", {"names": ["a", "long"], "sparse": scipy.sparse.eye(3)})
    assert read_mat(tmp_path / "a.mat") == {"names": ["a", "long"], "sparse": None}


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("name", ["X", "long_name"])
def test_large_matrices_are_not_copied(tmp_path, is_compressed, name):
    values = np.random.default_rng(0).integers(0, 9, (513, 1025)).astype(np.float32)
    savemat(
        tmp_path / "a.mat", {"a": "b", name: values, "c": values[:200] * 1j}, do_compression=is_compressed
    )
    actual = read_mat(tmp_path / "a.mat")
    assert_equal(actual, {"a": "b", name: values, "c": values[:200] * 1j})
    assert isinstance(actual[name], np.memmap) != is_compressed


def test_unknown_value_type_is_caught_before_scipy(tmp_path, write_file):
    savemat(tmp_path / "a.mat", {"X": np.ones((2, 2))})
    content = bytearray((tmp_path / "a.mat").read_bytes())
    content[-40] = 200
    with pytest.raises(InputError, match="invalid type"):
        read_mat(write_file("b.mat", bytes(content)))


def test_nesting_is_limited(tmp_path, save_mat73):
    value = np.ones((1, 1))
    for _ in range(40):
        value = {"inner": value}
    savemat(tmp_path / "a.mat", value)
    for path in (tmp_path / "a.mat", save_mat73(tmp_path / "b.mat", value)):
        with pytest.raises(LimitError, match="nested"):
            read_mat(path)


def test_published_ground_truth_equals_its_pickle(data):
    mat, pkl = (
        read_mat(data / "revisited/gnd_roxford5k.mat"),
        read_pickle(data / "revisited/gnd_roxford5k.pkl"),
    )
    assert mat["imlist"] == pkl["imlist"]
    assert [(item["hard"].ravel() - 1).tolist() for item in mat["gnd"]] == [
        item["hard"] for item in pkl["gnd"]
    ]
