"""Stores this directory's galleries, with their items and search results. Run it with nearkin 0.2.0 only.

All data is synthetic. The archives are committed, because later releases cannot write format 2.
"""

import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from nearkin import Gallery

TIMES = ["2024-05-01 08:00:00", "2024-05-01T15:00:00", "2024-05-01T10:00:00+02:00", "2024-05-01T06:00-05:00"]


def generate_clustered(row_count, dimension=8, seed=0):
    random = np.random.default_rng(seed)
    centroids = np.random.default_rng(1).normal(size=(12, dimension))
    noise = 0.5 * random.normal(size=(row_count, dimension))
    return (centroids[np.arange(row_count) % 12] + noise).astype(np.float32)


def generate_sparse(row_count, seed=0):
    """Wide enough to get an index, with few distinct values, so that the archive stays small."""
    random = np.random.default_rng(seed)
    centroids = np.random.default_rng(1).random((300, 512)) < 0.05
    noise = random.random((row_count, 512)) < 0.01
    return (4 * centroids[np.arange(row_count) % 300] + noise).astype(np.float32)


def generate_metadata(row_count, first_row=0):
    return [
        {
            "label": row % 12,
            "seen": TIMES[row % 4],
            "site": {"city": "Tromsø"},
            "tags": [f"t{row % 3}", "all"],
            "variants": [{"size": "SML"[row % 3], "stock": row % 2}, {"size": "XL", "stock": 0}],
        }
        for row in range(first_row, first_row + row_count)
    ]


def build_gallery(directory, vectors, metadata=None, **options):
    ids = [f"item/{row}" for row in range(len(vectors))]
    Gallery.build(vectors, directory, ids=ids, metadata=metadata or generate_metadata(len(ids)), **options)
    return Gallery.open(directory, auto_compact=False)


def apply_writes(gallery, vectors):
    gallery.put([f"new/{row}" for row in range(8)], vectors[:8], generate_metadata(8, 500))
    gallery.put(["item/3", "new/1"], vectors[8:10], [{"label": 99}, None])
    gallery.delete(["item/5", "new/2"])
    gallery.patch(["item/7", "new/3"], [{"site": {"floor": 2}}, {"tags": None, "label": 1}])
    gallery.patch(filter={"label": 2}, metadata={"reviewed": True})
    return gallery


def create_written(directory):
    return apply_writes(build_gallery(directory, generate_clustered(96)), generate_clustered(10, seed=2))


def create_compacted(directory):
    """Has serial numbers, a field that no item has any more, thumbnails, and writes after the compaction."""
    from nearkin.gallery.writes import edits

    gallery, vectors = create_written(directory), generate_clustered(3, seed=4)
    thumbnail = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(thumbnail, "JPEG")
    manifest = gallery.snapshot().manifest
    edits.put(gallery.reader, manifest, ["image/0"], vectors[:1], None, [thumbnail.getvalue()])
    gallery.put(["removed"], vectors[1:2], [{"former": 1}])
    gallery.delete("removed")
    gallery.compact()
    edits.put(gallery.reader, manifest, ["image/1"], vectors[2:], None, [thumbnail.getvalue()])
    gallery.patch("item/9", {"label": 3})
    return gallery


def create_cameras(directory):
    metadata = [fields | {"camera": row // 12 % 3} for row, fields in enumerate(generate_metadata(96))]
    gallery = build_gallery(directory, generate_clustered(96), metadata, rerank={"cameras": True})
    assert gallery.info().rerank["cameras"]
    gallery.put(["new/0"], generate_clustered(1, seed=2), [{"label": 0, "camera": 1}])
    return gallery


def create_diffusion(directory):
    gallery = build_gallery(directory, generate_clustered(96), rerank="diffusion")
    assert "precomputed.npy" in gallery.snapshot().manifest.files
    return gallery


def create_sharded(directory):
    return build_gallery(directory, generate_clustered(96), shards=2, index="HNSW8", metric="l2")


def create_automatic(directory):
    gallery = build_gallery(directory, generate_sparse(2100), metric="l2", k1=4, k2=2)
    assert gallery.info().index.startswith("HNSW"), gallery.info()
    return apply_writes(gallery, generate_sparse(10, seed=2))


def create_automatic_sharded(directory):
    gallery = build_gallery(directory, generate_sparse(4200), metric="l2", k1=4, k2=2, shards=2)
    assert gallery.info().index.startswith("HNSW"), gallery.info()
    return gallery


def collect_facts(gallery, queries):
    def collect_hits(**options):
        results = gallery.search_batch(queries, k=8, **options)
        return [[[hit.id, hit.distance, hit.original_distance] for hit in hits] for hits in results]

    info = gallery.info()
    facts = {
        "info": {name: getattr(info, name) for name in ("metric", "index", "shards", "rerank", "reason")},
        "items": [[item.id, item.vector.tolist(), item.metadata] for item in gallery.items(vectors=True)],
        "cursor": gallery.page(limit=10).next,
        "queries": queries.tolist(),
        "default": collect_hits(),
        "plain": collect_hits(rerank="none"),
        "filtered": collect_hits(filter={"label": {"lt": 4}}),
    }
    if info.rerank.get("cameras"):
        facts["with_camera"] = collect_hits(camera=1)
    return facts


def store_gallery(create_gallery):
    name = create_gallery.__name__.removeprefix("create_")
    with tempfile.TemporaryDirectory() as scratch:
        gallery, archived = create_gallery(Path(scratch, "live")), Path(scratch, "archived")
        shutil.copytree(gallery.path, archived / "gallery")
        queries = generate_clustered(4, seed=3)
        if name.startswith("automatic"):
            queries = generate_sparse(4, seed=3) + 0.1 * generate_clustered(4, 512, seed=3)
        (archived / "facts.json").write_text(json.dumps(collect_facts(gallery, queries)))
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
            archive.add(archived, ".")


if __name__ == "__main__":
    for create_gallery in (
        create_written,
        create_compacted,
        create_cameras,
        create_diffusion,
        create_sharded,
        create_automatic,
        create_automatic_sharded,
    ):
        store_gallery(create_gallery)
