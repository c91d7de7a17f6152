"""Stores this directory's galleries, with their items and search results. Run it with nearkin 0.1.0 only.

All data is synthetic. The archives are committed, because no later release can write format 1.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import faiss
import numpy as np

from nearkin import Gallery

TIMES = ["2024-05-01 08:00:00", "2024-05-01T15:00:00", "2024-05-01T10:00:00+02:00", "2024-05-01T06:00-05:00"]


def generate_clustered(row_count, dimension, seed=0):
    random = np.random.default_rng(seed)
    centroids = np.random.default_rng(1).normal(size=(12, dimension))
    return (centroids[np.arange(row_count) % 12] + 0.5 * random.normal(size=(row_count, dimension))).astype(
        np.float32
    )


def generate_sparse(row_count, seed=0):
    """Wide enough to get an index, and of few distinct numbers, so that the archive stays small."""
    random = np.random.default_rng(seed)
    centroids = np.random.default_rng(1).random((60, 512)) < 0.05
    return (4 * centroids[np.arange(row_count) % 60] + (random.random((row_count, 512)) < 0.01)).astype(
        np.float32
    )


def generate_metadata(row_count, first_row=0):
    return [
        {
            "label": row % 12,
            "seen": TIMES[row % 4],
            "site": {"city": "Tromsø"},
            "tags": [f"t{row % 3}", "all"],
        }
        for row in range(first_row, first_row + row_count)
    ]


def build_gallery(directory, vectors, **options):
    ids = [f"item/{row}" for row in range(len(vectors))]
    Gallery.build(vectors, directory, ids=ids, metadata=generate_metadata(len(ids)), **options)
    return Gallery.open(directory, auto_compact=False)


def apply_writes(gallery, vectors):
    gallery.put([f"new/{row}" for row in range(8)], vectors[:8], generate_metadata(8, 500))
    gallery.put(["item/3", "new/1"], vectors[8:10], [{"label": 99}, None])
    gallery.delete(["item/5", "new/2"])
    return gallery


def create_pending(directory):
    gallery = apply_writes(build_gallery(directory, generate_clustered(96, 8)), generate_clustered(10, 8, 2))
    gallery.follower.log.close()
    return gallery


def create_wal(directory):
    return apply_writes(
        build_gallery(directory, generate_clustered(96, 8), metric="ip"), generate_clustered(10, 8, 2)
    )


def create_compacted(directory):
    gallery = apply_writes(build_gallery(directory, generate_clustered(96, 8)), generate_clustered(10, 8, 2))
    gallery.compact()
    return gallery


def create_tuned(directory):
    gallery = build_gallery(directory, generate_clustered(96, 8))
    gallery.set_defaults({"k1": 7, "k2": 3, "lambda": 0.5, "smooth": 2, "feedback": 2}, "tuned on labels")
    return apply_writes(gallery, generate_clustered(10, 8, 2))


def create_sharded(directory):
    return build_gallery(directory, generate_clustered(96, 8), shards=2, index="HNSW8", metric="l2")


def create_imported(directory):
    index, vectors = faiss.index_factory(8, "IVF2,Flat"), generate_clustered(96, 8)
    index.train(vectors)
    index.add_with_ids(vectors, 7000 + np.arange(96))
    faiss.write_index(index, str(source := directory.with_suffix(".faiss")))
    metadata = {str(7000 + row): fields for row, fields in enumerate(generate_metadata(96))}
    return Gallery.build(source, directory, metadata=metadata)


def create_ivf(directory):
    gallery = apply_writes(
        build_gallery(directory, generate_sparse(2100), metric="l2", k1=4, k2=2), generate_sparse(10, 2)
    )
    assert gallery.info().index.startswith("IVF"), gallery.info()
    return gallery


def collect_facts(gallery, queries):
    items = [gallery.get(id) for id in gallery.get_snapshot().ids() if id]

    def collect_hits(**options):
        results = gallery.search_batch(queries, k=8, **options)
        return [[[hit.id, hit.distance, hit.original_distance] for hit in hits] for hits in results]

    info = gallery.info()
    return {
        "info": {name: getattr(info, name) for name in ("metric", "index", "shards", "rerank", "reason")},
        "items": [[item.id, item.vector.tolist(), item.metadata] for item in items],
        "queries": queries.tolist(),
        "default": collect_hits(),
        "plain": collect_hits(rerank="none"),
        "filtered": collect_hits(filter={"label": {"lt": 4}}),
    }


GALLERY_FACTORIES = (
    create_pending,
    create_wal,
    create_compacted,
    create_tuned,
    create_sharded,
    create_imported,
    create_ivf,
)

if __name__ == "__main__":
    for create_gallery in GALLERY_FACTORIES:
        name = create_gallery.__name__.removeprefix("create_")
        with tempfile.TemporaryDirectory() as scratch:
            gallery, archived = create_gallery(Path(scratch, "live")), Path(scratch, "archived")
            shutil.copytree(gallery.path, archived / "gallery")
            queries = generate_clustered(4, 8, 3)
            if create_gallery is create_ivf:
                queries = generate_sparse(4, 3) + 0.1 * generate_clustered(4, 512, 3)
            (archived / "facts.json").write_text(json.dumps(collect_facts(gallery, queries)))
            with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
                archive.add(archived, ".")
