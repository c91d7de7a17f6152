"""Files that are damaged, are not data, unpack to too much, or refer to other files."""

import gzip
import json
import pickle
import random
import shutil

import h5py
import numpy as np
import pytest
import safetensors.numpy
from scipy.io import savemat

from nearkin.errors import InputError, LimitError, NotFoundError
from nearkin.formats.archives import read_text_files
from nearkin.formats.matlab import read_mat
from nearkin.formats.pickles import read_pickle
from nearkin.formats.tables import read_ids, read_metadata, read_table
from nearkin.formats.text_files import read_lines
from nearkin.formats.vectors import read_vectors

READERS = [read_vectors, read_pickle, read_mat, read_table, read_ids, read_lines, read_text_files]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("\n\n<!DOCTYPE html>\n<html>", "is an HTML page"),
        ("<html><body>404", "is an HTML page"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "is a Git LFS pointer"),
    ],
)
def test_placeholder_files_are_named(write_file, read, content, cause):
    with pytest.raises(InputError, match=rf"a\.pkl {cause}"):
        read(write_file("a.pkl", content))


def test_missing_file_and_directory(tmp_path):
    with pytest.raises(NotFoundError, match="does not exist"):
        read_vectors(tmp_path / "a.npy")
    with pytest.raises(InputError, match="is a directory"):
        read_vectors(tmp_path)


def save_hdf5(path, array):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=array, compression="gzip")


def save_parquet(path, array):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"vector": list(array)}), path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npz", np.savez_compressed),
        ("a.mat", lambda path, array: savemat(path, {"X": array}, do_compression=True)),
        ("a.mat", save_hdf5),
        ("a.h5", save_hdf5),
        ("a.parquet", save_parquet),
    ],
)
def test_only_files_that_unpack_far_beyond_their_size_are_rejected(tmp_path, small_unpack_limit, name, save):
    features = np.random.default_rng(0).random((1000, 200)).round(2)
    save(path := tmp_path / name, features)
    np.testing.assert_array_equal(read_vectors(path, layout="rows").vectors, features)
    save(path, np.zeros_like(features))
    with pytest.raises(LimitError, match="unpacks to more"):
        read_vectors(path, layout="rows")


def test_parquet_dictionaries_count_as_unpacked(tmp_path, small_unpack_limit):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"id": ["a" * 1000] * 1000}), tmp_path / "a.parquet")
    with pytest.raises(LimitError, match="unpacks to more"):
        read_table(tmp_path / "a.parquet")


@pytest.mark.parametrize("name", ["a.h5", "a.mat"])
@pytest.mark.parametrize("mechanism", ["link", "storage", "virtual"])
def test_hdf5_cannot_reach_other_files(tmp_path, matrix, name, mechanism):
    other = str(tmp_path / "other.h5")
    save_hdf5(other, matrix)
    with h5py.File(tmp_path / name, "w") as file:
        if mechanism == "link":
            file["Z"], file["X"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/Z/X")
        elif mechanism == "storage":
            file.create_dataset("X", (5, 3), "u1", external=[(other, 0, 15)])
        else:
            layout = h5py.VirtualLayout((5, 3), "f4")
            layout[:] = h5py.VirtualSource(other, "X", (5, 3))
            file.create_virtual_dataset("X", layout)
    with pytest.raises(InputError, match="other file"):
        read_vectors(tmp_path / name)


def write_valid_file(directory, name):
    """Write a small valid file in the format of `name`, and return it with its reader."""
    path, matrix = directory / name, np.arange(12, dtype=np.float32).reshape(4, 3) / 8
    arrays = {"X": matrix.T, "ids": np.array(list("abcd"), object), "cfg": {"n": 1}}
    records = [{"id": str(row), "vector": vector} for row, vector in enumerate(matrix.tolist())]
    match path.suffix:
        case ".npy":
            np.save(path, matrix)
        case ".npz":
            np.savez(path, X=matrix, ids=arrays["ids"])
        case ".mat":
            savemat(path, arrays, do_compression=name == "packed.mat")
        case ".fvecs":
            np.hstack([np.full((4, 1), 3, np.int32), matrix.view(np.int32)]).tofile(path)
        case ".safetensors":
            safetensors.numpy.save_file({"X": matrix}, path)
        case ".parquet":
            save_parquet(path, matrix)
        case ".h5":
            save_hdf5(path, matrix)
        case ".csv":
            path.write_text('id,f0,f1,tag\na,0.5,1e-3,"x,y"\n007,-2,3.5,\n')
        case ".jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        case ".pkl":
            path.write_bytes(pickle.dumps(arrays, int(path.stem)))
            return path, read_pickle
        case _:
            (directory / "lists").mkdir()
            (directory / "lists/a.txt").write_text("one\ntwo\n")
            kind = "zip" if path.suffix == ".zip" else "gztar"
            shutil.move(shutil.make_archive(directory / "lists", kind, directory / "lists"), path)
            return path, read_text_files
    return path, read_metadata if path.stem == "table" else read_vectors


def mutate_bytes(content, rng):
    offset, kind = rng.randrange(len(content)), rng.randrange(5)
    byte = bytes([rng.choice([0, 1, 255, rng.randrange(256), rng.choice(content)])])
    if kind == 0:
        return content[:offset]
    return content[:offset] + byte * (kind != 1) + content[offset + (kind != 2) :]


VALID_FILES = (
    "a.npy a.npz a.mat packed.mat a.fvecs a.safetensors a.parquet a.h5 a.csv table.csv a.jsonl table.jsonl "
    "0.pkl 2.pkl 5.pkl a.zip a.tgz"
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", VALID_FILES.split())
def test_corruption_gives_one_line_that_names_the_file(tmp_path, name):
    path, read = write_valid_file(tmp_path, name)
    read(path)
    content, rng, messages = path.read_bytes(), random.Random(0), []
    for _ in range(80):
        path.write_bytes(mutate_bytes(content, rng))
        try:
            read(path)
        except InputError as error:
            messages.append(str(error))
    assert messages
    for message in messages:
        assert message.startswith(name) and message.isprintable() and str(tmp_path) not in message


@pytest.mark.parametrize("read", [read_vectors, read_table, read_ids, read_lines])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (random.Random(0).randbytes(500), "binary data"),
        (np.arange(9).tobytes(), "binary data"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data"),
        (gzip.compress(b"id\na\n"), "compressed with gzip"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "Excel 97 workbook"),
        ("id,a\nb,1\n".encode("utf-16"), "save it as UTF-8"),
        ("id,a\nb,1\n".encode("utf-16-le"), "save it as UTF-8"),
        ("id,a\né,1\n".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_is_not_utf8_text_is_rejected(write_file, read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(write_file("a.csv", content))
