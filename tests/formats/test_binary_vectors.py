import json
import struct

import h5py
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.io import loadmat, savemat

from nearkin.errors import InputError
from nearkin.formats.vectors import VectorFile, read_matrix, read_queries, read_vectors
from nearkin.formats.writers import write_vectors

IDS = ["007", "1e5", "a b.jpg", "é/x.png", "NA"]


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "longdouble", "u1", ">i8"])
@pytest.mark.parametrize("order", "CF")
def test_npy_is_mapped_as_it_is(tmp_path, dtype, order):
    array = np.arange(15).reshape(5, 3).astype(dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    vectors = read_vectors((tmp_path / "a.npy").rename(tmp_path / "A.NPY")).vectors
    assert isinstance(vectors, np.memmap)
    assert_array_equal(vectors, array, strict=True)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((3, 5), {}, (3, 5)),
        ((3, 5), {"layout": "columns"}, (5, 3)),
        ((3, 5), {"id_count": 5}, (5, 3)),
        ((3, 5), {"dimension": 3}, (5, 3)),
        ((3, 5), {"id_count": 5, "dimension": 5}, (3, 5)),
        ((3, 5), {"id_count": 5, "layout": "rows"}, (3, 5)),
        ((3, 5), {"id_count": 4, "dimension": 4}, (3, 5)),
        ((3,), {"layout": "columns"}, (1, 3)),
        ((5, 3, 1, 1), {}, (5, 3)),
    ],
)
def test_options_determine_the_layout(tmp_path, shape, options, expected):
    np.save(tmp_path / "a.npy", np.ones(shape))
    assert read_vectors(tmp_path / "a.npy", **options).vectors.shape == expected


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}], object), "pickled"),
        (np.ones((2, 3), complex), "complex128"),
        (np.ones((2, 3, 4)), "2 x 3 x 4"),
        (np.ones((0, 3)), "no vectors"),
        (np.array(["a", "b"]), "no matrix of real numbers"),
    ],
)
def test_npy_without_vectors(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=rf"a\.npy.*{cause}"):
        read_vectors(tmp_path / "a.npy")


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        (".npz", lambda path, arrays: np.savez(path, **arrays)),
        (".npz", lambda path, arrays: np.savez_compressed(path, **arrays)),
        (".mat", savemat),
        (".mat", lambda path, arrays: savemat(path, arrays, do_compression=True)),
        (".h5", save_hdf5),
        (".safetensors", lambda path, arrays: safetensors.numpy.save_file(arrays, path)),
    ],
)
class TestContainers:
    @pytest.mark.parametrize(
        "names",
        [
            ("X", "Q", "ids"),
            ("train", "test", "train_ids"),
            ("Gallery_Feats", "qf", "imlist"),
            ("a", "Q", "id"),
        ],
    )
    @pytest.mark.parametrize("orient", [np.array, lambda array: array.T.copy()])
    def test_conventional_names(self, tmp_path, matrix, suffix, save, names, orient):
        arrays = dict(zip(names, (orient(matrix), orient(matrix[:2]), np.arange(10, 15)), strict=True))
        save(path := tmp_path / f"a{suffix}", arrays)
        file = read_vectors(path)
        assert_array_equal(file.vectors, matrix, strict=True)
        assert file.ids == ["10", "11", "12", "13", "14"]
        assert_array_equal(file.queries.vectors, matrix[:2])
        assert_array_equal(read_queries(path).vectors, matrix[:2])

    def test_only_matrix(self, tmp_path, matrix, suffix, save):
        save(path := tmp_path / f"a{suffix}", {"pool5": matrix, "times": np.ones(9), "labels": np.arange(5)})
        file = read_queries(path)
        assert_array_equal(file.vectors, matrix)
        assert file.metadata[4] == {"label": 4}

    def test_several_matrices_are_listed(self, tmp_path, matrix, suffix, save):
        save(path := tmp_path / f"a{suffix}", {"one": matrix, "two": matrix})
        with pytest.raises(InputError, match=r"one \(5 x 3 float32\), two \(5 x 3 float32\)"):
            read_vectors(path)

    def test_mismatched_arrays(self, tmp_path, matrix, suffix, save):
        save(path := tmp_path / f"a{suffix}", {"gallery_f": matrix, "ids": np.arange(4)})
        with pytest.raises(InputError, match="5 vectors but 4 ids"):
            read_vectors(path)
        save(path := tmp_path / f"b{suffix}", {"X": matrix, "Q": np.ones((7, 8))})
        with pytest.raises(InputError, match="differ in dimension"):
            read_vectors(path)


@pytest.mark.parametrize("kind", [str, object, bytes])
def test_npz_text_ids(tmp_path, matrix, kind):
    ids = np.array([id.encode() for id in IDS] if kind is bytes else IDS, kind)
    np.savez(tmp_path / "a.npz", features=matrix, paths=ids)
    file = read_vectors(tmp_path / "a.npz")
    assert file.ids == IDS
    assert isinstance(file.vectors, np.memmap)


def test_npz_checksum(tmp_path, write_file, matrix):
    np.savez(tmp_path / "a.npz", matrix)
    content = (tmp_path / "a.npz").read_bytes().replace(matrix[2].tobytes(), bytes(12))
    with pytest.raises(InputError, match=r"b\.npz is damaged"):
        read_vectors(write_file("b.npz", content))


def test_mat_conventions(tmp_path, matrix):
    path, square = tmp_path / "a.mat", matrix[:3]
    savemat(path, {"X": square.T, "Q": 2 * square.T})
    assert_array_equal(read_vectors(path).vectors, square)
    assert_array_equal(read_vectors(path).queries.vectors, 2 * square)
    savemat(path, {"Q": matrix.T})
    assert_array_equal(read_queries(path).vectors, matrix)
    savemat(path, {"feats": matrix})
    with pytest.raises(InputError, match="--layout"):
        read_vectors(path)
    assert_array_equal(read_vectors(path, dimension=3).vectors, matrix)
    assert_array_equal(read_vectors(path, layout="columns").vectors, matrix.T)


def test_reid_result_has_identities_and_cameras(tmp_path, matrix):
    gallery = {"gallery_f": matrix, "gallery_label": [-1, 0, 7, 7, 9], "gallery_cam": [1, 2, 3, 4, 5]}
    savemat(tmp_path / "a.mat", gallery | {"query_f": matrix[:1], "query_label": [7.0], "query_cam": [2]})
    file = read_vectors(tmp_path / "a.mat")
    assert file.metadata[0] == {"identity": -1, "camera": 1}
    assert json.dumps(file.queries.metadata) == '[{"identity": 7, "camera": 2}]'


def test_large_mat73_is_mapped(tmp_path, save_mat73):
    vectors = np.random.default_rng(0).random((600, 512), np.float32)
    ids = [f"{row:03}" for row in range(2)]
    file = read_vectors(save_mat73(tmp_path / "a.mat", {"X": vectors.T, "Q": vectors[:2].T, "qimlist": ids}))
    assert isinstance(file.vectors, np.memmap)
    assert_array_equal(file.vectors, vectors)
    assert file.queries.ids == ids


def test_hdf5_groups_and_text(tmp_path, matrix):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("gallery/features", data=matrix, compression="gzip")
        file["gallery/names"], file["query/features"], file["query/loop"] = IDS, matrix[:2], file["/"]
    file = read_vectors(tmp_path / "a.hdf5")
    assert (file.ids, file.queries.ids) == (IDS, None)
    assert_array_equal(file.vectors, matrix)
    assert_array_equal(file.queries.vectors, matrix[:2])


@pytest.mark.parametrize(("suffix", "code"), [(".fvecs", "f"), (".ivecs", "i"), (".BVECS", "B")])
def test_texmex(write_file, suffix, code):
    first, second = struct.pack(f"<i3{code}", 3, 1, 2, 3), struct.pack(f"<i3{code}", 3, 4, 5, 6)
    vectors = read_vectors(write_file("a" + suffix, first + second), dimension=2).vectors
    assert isinstance(vectors, np.memmap)
    assert vectors.tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(InputError, match="not whole vectors"):
        read_vectors(write_file("b" + suffix, first + second[:-1]))
    with pytest.raises(InputError, match="row 1"):
        read_vectors(write_file("c" + suffix, first + b"\2" + second[1:]))


def test_bfloat16(write_file):
    header = json.dumps({"__metadata__": {}, "e": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}})
    values = struct.pack("<4H", 0x3F80, 0xC020, 0x3E20, 0)
    path = write_file("a.safetensors", struct.pack("<Q", len(header)) + header.encode() + values)
    assert read_vectors(path).vectors.tolist() == [[1, -2.5], [0.15625, 0]]


def test_magic_number_overrides_the_suffix(tmp_path, write_file, matrix):
    np.savez(tmp_path / "a.npz", matrix)
    for name in ("b.npy", "upload"):
        assert_array_equal(read_vectors(write_file(name, (tmp_path / "a.npz").read_bytes())).vectors, matrix)
    with pytest.raises(InputError, match=r"not a known kind.*\.npy"):
        read_vectors(write_file("a.bin", b"123"))


class TestParquet:
    @pytest.fixture
    def save(self, tmp_path):
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

        def save(columns):
            parquet.write_table(arrow.table(columns), tmp_path / "a.parquet", row_group_size=2)
            return tmp_path / "a.parquet"

        return save

    def test_list_column(self, save, matrix):
        days = np.array(["2024-02-01"] * 5, "datetime64[D]")
        others = {"box": [[1, 2]] * 5, "day": days, "score": [0.5, None, np.nan, 1, 2]}
        file = read_vectors(save({"ID": IDS, "embedding": list(matrix), **others}))
        assert_array_equal(file.vectors, matrix, strict=True)
        assert file.ids == IDS
        assert file.metadata[0] == {"box": [1, 2], "day": "2024-02-01", "score": 0.5}
        assert file.metadata[1] == file.metadata[2] == {"box": [1, 2], "day": "2024-02-01"}

    def test_column_for_each_dimension(self, save, matrix):
        columns = {"f2": matrix[:, 1], "f10": matrix[:, 2], "f1": matrix[:, 0]}
        file = read_vectors(
            save({"__index_level_0__": IDS, "year": range(5), "box": [[1, 2]] * 5, **columns})
        )
        assert_array_equal(file.vectors, matrix, strict=True)
        assert (file.ids, file.metadata[3]) == (IDS, {"year": 3, "box": [1, 2]})

    @pytest.mark.parametrize(
        ("column", "cause"),
        [
            ([[1.0, 2], [3.0]], "row 1"),
            ([[1.0], None], "row 1"),
            ([[1.0, None]], "missing"),
            (["a"], "does not hold lists of numbers"),
        ],
    )
    def test_bad_column(self, save, column, cause):
        with pytest.raises(InputError, match=cause):
            read_vectors(save({"vector": column}))


@pytest.mark.parametrize("name", ["a.mat", "a.NPZ"])
@given(
    ids=st.lists(st.text(st.characters(min_codepoint=32, codec="utf-8"), min_size=1), min_size=1, max_size=4),
    dimension=st.integers(1, 4),
    queries=st.integers(0, 4),
    has_ids=st.booleans(),
)
def test_written_vectors_round_trip(tmp_path_factory, name, ids, dimension, queries, has_ids):
    def make_side(ids):
        vectors = np.arange(len(ids) * dimension, dtype=np.float16).reshape(-1, dimension)
        return (vectors, ids, [{"name": id, "n": [1.5]} for id in ids]) if has_ids else (vectors, None, None)

    file = VectorFile(*make_side(ids), VectorFile(*make_side(["q"] * queries)) if queries else None)
    write_vectors(path := tmp_path_factory.mktemp("written") / name, file)
    result = read_vectors(path)
    for actual, expected in [
        (result, file),
        (result.queries, file.queries),
        (read_queries(path), file.queries),
    ]:
        if expected:
            assert_array_equal(actual.vectors.astype(np.float16), expected.vectors, strict=True)
            assert (actual.ids, actual.metadata) == (expected.ids, expected.metadata)
    assert list(path.parent.iterdir()) == [path]


def test_written_mat_matches_the_benchmark_scripts(tmp_path, matrix):
    write_vectors(tmp_path / "a.mat", VectorFile(matrix, queries=VectorFile(matrix[:2])))
    assert_array_equal(loadmat(tmp_path / "a.mat")["X"], matrix.T)
    assert_array_equal(loadmat(tmp_path / "a.mat")["Q"], matrix[:2].T)
    for name in ("a.csv", "missing/a.npz"):
        with pytest.raises(InputError, match="cannot write"):
            write_vectors(tmp_path / name, VectorFile(matrix))


def test_published_files(data):
    expected = loadmat(path := data / "market1501/pytorch_result.mat")
    file = read_vectors(path)
    assert_array_equal(file.queries.vectors, expected["query_f"])
    assert [row["identity"] for row in file.metadata] == expected["gallery_label"][0].tolist()
    assert file.ids == expected["gallery_path"].tolist()
    file = read_vectors(data / "revisited/paris_subset_dinov2.mat")
    assert (file.vectors.shape, file.queries.vectors.shape) == ((1261, 384), (13, 384))
    sift = data / "sift/siftsmall_query.fvecs"
    assert_array_equal(read_vectors(sift).vectors, np.fromfile(sift, np.float32).reshape(100, 129)[:, 1:])


@pytest.mark.parametrize(
    ("suffix", "code"), [(".fbin", "f"), (".u8bin", "B"), (".i8bin", "b"), (".ibin", "i")]
)
def test_big_ann(write_file, suffix, code):
    content = struct.pack(f"<2I6{code}", 2, 3, *range(6))
    vectors = read_vectors(write_file("a" + suffix, content), dimension=2).vectors
    assert isinstance(vectors, np.memmap)
    assert vectors.tolist() == [[0, 1, 2], [3, 4, 5]]
    for damaged, cause in ((content[:-1], "truncated"), (content + b"\0", "does not match the 2 x 3")):
        with pytest.raises(InputError, match=cause):
            read_vectors(write_file("b" + suffix, damaged))


def test_a_matrix_is_read_as_it_is_stored(tmp_path):
    ranks = np.arange(6).reshape(2, 3)
    savemat(tmp_path / "a.mat", {"X": ranks})
    np.savez(tmp_path / "a.npz", neighbors=ranks, distances=ranks / 2)
    for name in ("a.mat", "a.npz"):
        assert_array_equal(read_matrix(tmp_path / name), ranks)
    with pytest.raises(InputError, match="name the matrix ranks"):
        read_matrix(tmp_path / "a.npz", ["ranks"])
