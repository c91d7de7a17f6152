import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.core import ignore_progress
from nearkin.errors import InputError
from nearkin.formats.vectors import read_vectors
from nearkin.gallery.build.sources import SourceOptions, read_source

VECTORS = np.arange(72, dtype=np.float16).reshape(24, 3)


def test_shards_are_joined_by_their_numbers(tmp_path):
    for number, part in enumerate(np.split(VECTORS, 12)):
        np.save(tmp_path / f"img_emb_{number}.npy", part)
    (tmp_path / "._img_emb_0.npy").write_bytes(b"\0")
    vectors = read_vectors(tmp_path, id_count=3).vectors
    assert isinstance(vectors, np.memmap)
    assert_array_equal(vectors, VECTORS, strict=True)


def test_a_file_for_each_vector_gives_its_name(tmp_path):
    for name, vector in zip(["cat.jpg", "dog"], VECTORS, strict=False):
        np.save(tmp_path / f"{name}.npy", vector)
    file = read_vectors(tmp_path)
    assert (file.ids, file.vectors.tolist()) == (["cat.jpg", "dog"], VECTORS[:2].tolist())


def test_parquet_shards_as_vectors_and_as_ids(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    names = [f"{row}.jpg" for row in range(24)]
    for directory in ("img_emb", "metadata", "both"):
        (tmp_path / directory).mkdir()
    for number, digest in enumerate(["0a1b2c3d4e5f6a7b", "ffe45c3d4e5f6a70"]):
        rows = slice(12 * number, 12 * number + 12)
        columns = {"image_path": names[rows], "row": range(24)[rows]}
        np.save(tmp_path / f"img_emb/img_emb_{number}.npy", VECTORS[rows])
        parquet.write_table(arrow.table(columns), tmp_path / f"metadata/metadata_{number}.parquet")
        columns["embedding"] = VECTORS[rows].tolist()
        parquet.write_table(arrow.table(columns), tmp_path / f"both/train-{number}-of-2-{digest}.parquet")
    external_tables = SourceOptions(ids=tmp_path / "metadata", metadata=tmp_path / "metadata")
    for directory, options in (("img_emb", external_tables), ("both", SourceOptions())):
        file = read_source(tmp_path / directory, options, None, ignore_progress).file
        assert (file.ids, file.metadata) == (names, [{"row": row} for row in range(24)])
        assert_array_equal(file.vectors, VECTORS)
    with pytest.raises(InputError, match=r"without shards.*/img_emb"):
        read_source(tmp_path, SourceOptions(), None, ignore_progress)


@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        ({"gallery": VECTORS, "queries": VECTORS}, "not numbered parts of one set"),
        ({"a_0": VECTORS, "a_1": VECTORS, "a_3": VECTORS}, "lacks shard 2"),
        ({"a_0": VECTORS, "a_1": VECTORS[:, :2]}, r"a_1\.npy has vectors of 2 float16"),
        ({"a_0": VECTORS, "a_1": VECTORS.astype(float)}, "one dimension and type"),
    ],
)
def test_files_that_are_not_one_set(tmp_path, shards, cause):
    for name, array in shards.items():
        np.save(tmp_path / f"{name}.npy", array)
    with pytest.raises(InputError, match=cause):
        read_vectors(tmp_path)
