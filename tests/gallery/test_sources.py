"""A build only reads its source, and the gallery then needs nothing of it."""

import json
import os
import pickle
import shutil
from pathlib import Path

import faiss
import h5py
import numpy as np
import pytest
from faiss.contrib.ondisk import merge_ondisk
from scipy.io import savemat

import reference
from nearkin import Gallery
from nearkin.errors import InputError
from nearkin.gallery.build import indexing
from read_only_guard import assert_only_read

VECTORS = reference.make_clustered_vectors(400)[0]
LABELS = np.arange(400) * 3 + 7_000_000


def write_index_file(directory, kind):
    index = faiss.index_factory(16, kind)
    index.train(VECTORS)
    index.add_with_ids(VECTORS, LABELS)
    faiss.write_index(index, str(directory / "source.index"))


def write_on_disk_index(directory, kind="IVF8,Flat", lists="lists.ivfdata"):
    index = faiss.index_factory(16, kind)
    index.train(VECTORS)
    blocks = [str(directory / f"block{part}") for part in range(2)]
    for part, path in enumerate(blocks):
        block = faiss.clone_index(index)
        block.add_with_ids(VECTORS[part::2].copy(), LABELS[part::2].copy())
        faiss.write_index(block, path)
    merge_ondisk(index, blocks, str(directory / lists))
    faiss.write_index(index, str(directory / "source.index"))


def write_hdf5(directory):
    with h5py.File(directory / "source.h5", "w") as file:
        file["vectors"] = VECTORS


def write_parquet(directory):
    arrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(
        arrow.table({"vector": list(VECTORS)}), directory / "source.parquet"
    )


def write_fvecs(directory):
    np.hstack([np.full((400, 1), 16, np.int32), VECTORS.view(np.int32)]).tofile(directory / "source.fvecs")


def write_shards(directory):
    (directory / "source").mkdir()
    for number, part in enumerate(np.split(VECTORS, 4)):
        np.save(directory / "source" / f"part-{number}.npy", part)


def write_workbook(directory):
    pytest.importorskip("openpyxl")
    pytest.importorskip("pandas").DataFrame(VECTORS).add_prefix("f").to_excel(
        directory / "source.xlsx", index=False
    )


def write_fbin(directory):
    (directory / "source.fbin").write_bytes(np.uint32(VECTORS.shape).tobytes() + VECTORS.tobytes())


def write_safetensors(directory):
    pytest.importorskip("safetensors.numpy").save_file({"vectors": VECTORS}, directory / "source.safetensors")


SOURCES = {
    "npy": lambda directory: np.save(directory / "source.npy", VECTORS),
    "npz": lambda directory: np.savez(directory / "source.npz", vectors=VECTORS),
    "mat": lambda directory: savemat(directory / "source.mat", {"X": VECTORS.T, "Q": VECTORS[:5].T}),
    "csv": lambda directory: np.savetxt(directory / "source.csv", VECTORS, delimiter=","),
    "json": lambda directory: (directory / "source.json").write_text(json.dumps(VECTORS.tolist())),
    "hdf5": write_hdf5,
    "parquet": write_parquet,
    "fvecs": write_fvecs,
    "fbin": write_fbin,
    "safetensors": write_safetensors,
    "pickle": lambda directory: (directory / "source.pkl").write_bytes(pickle.dumps(VECTORS)),
    "xlsx": write_workbook,
    "shards": write_shards,
    "id map": lambda directory: write_index_file(directory, "IDMap,HNSW8"),
    "ivf": lambda directory: write_index_file(directory, "IVF8,SQ8"),
    "on disk": write_on_disk_index,
    "on disk, behind a transform": lambda directory: write_on_disk_index(directory, "RR16,IVF8,SQ8"),
}


def search_top_ids(gallery):
    return [[hit.id for hit in hits] for hits in gallery.search_batch(VECTORS[:20], rerank="none", k=3)]


@pytest.mark.parametrize("kind", SOURCES)
def test_source_is_only_read_and_can_then_be_removed(kind, tmp_path):
    (directory := tmp_path / "user_files").mkdir()
    SOURCES[kind](directory)
    with assert_only_read(directory):
        gallery = Gallery.build(next(directory.glob("source*")), tmp_path / "gallery", k1=5)
        before = search_top_ids(gallery)
        gallery.put(["new"], VECTORS[:1] + 100)
    if (directory / "source.index").exists():
        assert [hits[0] for hits in before] == [str(label) for label in LABELS[:20]]
    shutil.rmtree(directory)
    gallery = Gallery.open(gallery.path)
    gallery.verify()
    assert search_top_ids(gallery) == before
    gallery.compact()
    assert [hits[0] for hits in search_top_ids(gallery)] == [hits[0] for hits in before]


def test_on_disk_lists_are_found_beside_a_moved_index_or_named_in_the_error(tmp_path):
    (directory := tmp_path / "first").mkdir()
    write_on_disk_index(directory)
    directory = directory.rename(tmp_path / "moved")
    assert Gallery.build(directory / "source.index").search(VECTORS[5], rerank="none")[0].id == str(LABELS[5])
    os.truncate(directory / "lists.ivfdata", 5000)
    with pytest.raises(InputError, match=r"lists\.ivfdata has 5,000 bytes"):
        Gallery.build(directory / "source.index")
    (directory / "lists.ivfdata").unlink()
    with pytest.raises(
        InputError, match=r"keeps its inverted lists in .*lists\.ivfdata, which does not exist"
    ):
        Gallery.build(directory / "source.index")


@pytest.mark.parametrize("lists_state", ["restored", "removed"])
def test_gallery_stored_with_external_lists_works_without_them(lists_state, tmp_path, monkeypatch, caplog):
    """Release 0.1 stored the index as it came, naming the user's file."""
    (directory := tmp_path / "user_files").mkdir()
    write_on_disk_index(directory)
    with monkeypatch.context() as patch:
        patch.setattr(indexing, "_save_index", lambda _, path: shutil.copy(directory / "source.index", path))
        expected = search_top_ids(Gallery.build(directory / "source.index", tmp_path / "gallery", k1=5))
    assert [hits[0] for hits in expected] == [str(label) for label in LABELS[:20]]
    if lists_state == "removed":
        (directory / "lists.ivfdata").unlink()
    with assert_only_read(directory):
        caplog.clear()
        gallery = Gallery.open(tmp_path / "gallery")
        assert "run `nearkin compact`" in caplog.text
        assert search_top_ids(gallery) == expected
        gallery.compact()
        caplog.clear()
        assert search_top_ids(Gallery.open(tmp_path / "gallery")) == expected
    assert not caplog.text
    assert b"ivfdata" not in next(Path(tmp_path, "gallery").rglob("*.faiss")).read_bytes()
