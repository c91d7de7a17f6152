"""A sharded build runs in chunks, with or without Ray."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import reference
from nearkin import Gallery
from nearkin.compute import chunks
from nearkin.compute.ragged import as_readonly
from nearkin.distributed.task_serialization import deserialize_task, serialize_task
from nearkin.errors import MissingExtraError, NoSpaceError
from nearkin.gallery.build import resources
from nearkin.index import knn_graph

VECTORS = reference.make_clustered_vectors(3000)[0]
VECTORS[:12] = VECTORS[0]


def get_checksums(gallery):
    files = gallery.get_snapshot().manifest.files
    return {name: file for name, file in files.items() if not name.endswith(".faiss")}


@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize(
    ("size", "exact_rows", "options"),
    [(3000, 3000, {}), (3000, 1000, {"k1": 30}), (500, 500, {"k2": 40}), (4, 4, {"k1": 20})],
)
def test_chunks_give_the_files_of_an_unsharded_build(monkeypatch, metric, size, exact_rows, options):
    monkeypatch.setattr(knn_graph, "MAX_EXACT_ROWS", exact_rows)
    unsharded = Gallery.build(VECTORS[:size], metric=metric, **options)
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 450)
    sharded = Gallery.build(VECTORS[:size], metric=metric, shards=4, **options)
    assert get_checksums(sharded) == get_checksums(unsharded)
    assert sharded.info().rerank == unsharded.info().rerank
    assert sharded.info().graph_recall == unsharded.info().graph_recall


def test_a_build_in_chunks_never_holds_the_neighbourhoods(monkeypatch):
    monkeypatch.setattr(knn_graph, "MAX_EXACT_ROWS", 100)
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 500)
    vectors = reference.make_clustered_vectors(30_000, group_size=60)[0]
    Gallery.build(vectors[:1000], shards=2, k1=40)
    tracemalloc.start()
    try:
        gallery = Gallery.build(vectors, shards=2, k1=40, index="Flat")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(size for size, _ in get_checksums(gallery).values()) / 3


def test_a_task_is_serialized_without_its_mapped_arrays(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS)
    mapped = np.asarray(np.load(tmp_path / "vectors.npy", mmap_mode="r+"))
    mapped[7] = 1
    views = [
        mapped,
        mapped[5:900, :3],
        mapped.reshape(-1)[3:],
        mapped[:0],
        as_readonly(np.arange(4)),
        np.arange(4),
    ]
    data = serialize_task(views)
    assert len(data) < 2000 < mapped.nbytes
    for original, restored in zip(views, deserialize_task(data), strict=True):
        assert np.array_equal(original, restored)
    assert [array.flags.writeable for array in deserialize_task(data)[-2:]] == [False, True]


def test_shards_let_a_larger_build_fit(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "get_available_memory", lambda: 1 << 29)
    with pytest.raises(NoSpaceError, match="nearkin build --shards"):
        resources.plan_code_bits(tmp_path, 500_000, 8, 20, 1, chunks.WorkerPool(), False)
    assert resources.plan_code_bits(tmp_path, 500_000, 8, 20, 4, chunks.WorkerPool(), True) == 8


def test_ray_is_imported_only_on_request(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS[:200])
    script = """
import sys
import nearkin.server.app, nearkin.server.supervisor, nearkin.cli.main
assert len(nearkin.Gallery.build(sys.argv[1], shards=4).search(id="7")) == 10
assert not {"ray", "nearkin.distributed"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "vectors.npy"], check=True)


def test_the_missing_extra_is_named(monkeypatch, tmp_path):
    gallery = Gallery.build(VECTORS[:200], shards=2)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r"\.\[cluster\]"):
        Gallery.open(gallery.path, ray="127.0.0.1:6379")
    with pytest.raises(MissingExtraError, match=r"\.\[cluster\]"):
        Gallery.build(VECTORS[:200], tmp_path / "new", shards=2, ray="127.0.0.1:6379")
