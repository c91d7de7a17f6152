"""Every type of index through the same operations."""

import faiss
import numpy as np
import pytest

import reference
from nearkin import Gallery
from nearkin.errors import InputError
from nearkin.index import faiss_factory
from reference import get_hit_rows

from .agreement import measure_agreement

SIZE = 600
VECTORS, QUERIES = np.split(reference.make_clustered_vectors(SIZE + 200)[0], [SIZE])
EXACT = ["Flat", "IVF8,Flat", "HNSW8"]
LOSSY = ["PQ8x4np", "IVF8,PQ8x4np", "OPQ8,IVF8,PQ8x4np", "PQ8x4fs", "IVF8,PQ8x4fs", "HNSW8,SQ8"]
CASES = [(factory, source) for factory in EXACT + LOSSY for source in ("factory", "file", "id map")]
CASES += [(factory, "own ids") for factory in EXACT + LOSSY if "IVF" in factory]
CASES.remove(("OPQ8,IVF8,PQ8x4np", "factory"))  # Its full training takes seconds, and PCA is the same path.
CASES.append(("PCA16,IVF8,Flat", "factory"))


def save_index(factory, source, path, metric):
    index = faiss.index_factory(
        16, factory, faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    )
    if factory.startswith("OPQ"):
        rotation = faiss.downcast_VectorTransform(index.chain.at(0))
        rotation.niter = rotation.niter_pq_0 = 1
    index.train(VECTORS)
    labels = np.arange(SIZE) if source == "file" else np.random.default_rng(0).permutation(SIZE) * 7 + 2**40
    outer = faiss.IndexIDMap(index) if source == "id map" else index
    outer.add(VECTORS) if source == "file" else outer.add_with_ids(VECTORS, labels)
    faiss.write_index(outer, str(path))
    return [*map(str, labels)]


def assert_agrees_with_exact_search(gallery):
    for options in ({"rerank": "none"}, {}, {"k": 100}):
        # Enough hits that chance alone does not cross the threshold.
        queries = QUERIES[: 2000 // options.get("k", 10)]
        assert measure_agreement(gallery, queries, **options) >= 0.99
        hit_lists = gallery.search_batch(queries, **options)
        assert {len(hits) for hits in hit_lists} == {options.get("k", 10)}
        assert hit_lists[:4] == [gallery.search(query, **options) for query in QUERIES[:4]]


@pytest.mark.parametrize(("factory", "source"), CASES)
def test_build_search_write_and_compact(factory, source, tmp_path):
    metric, options = "ip" if source == "id map" else "l2", {"k1": 8, "out": tmp_path / "gallery"}
    if source == "factory":
        ids, gallery = (
            [*map(str, range(SIZE))],
            Gallery.build(VECTORS, metric=metric, index=factory, **options),
        )
    else:
        ids = save_index(factory, source, tmp_path / "index.bin", metric)
        gallery = Gallery.build(tmp_path / "index.bin", **options)
    info, is_lossy = gallery.info(), factory in LOSSY and source != "factory"
    assert (info.metric, info.size, info.approximate_vectors) == (metric, SIZE, is_lossy)
    assert info.recall >= 0.99 and "scan" not in info.index
    stored_vectors = np.array([gallery.get(id).vector for id in ids])
    assert np.square(stored_vectors - VECTORS).mean() <= 0.3 * is_lossy
    assert_agrees_with_exact_search(gallery)

    deleted_ids = [hit.id for hit in gallery.search(QUERIES[0])]
    gallery.delete(deleted_ids)
    gallery.put([f"new{i}" for i in range(30)], VECTORS[:30] + 0.1)
    assert_agrees_with_exact_search(gallery)
    gallery.compact()
    assert_agrees_with_exact_search(gallery)
    assert (gallery.info().index, len(gallery)) == (info.index, SIZE + 20)
    assert not any(id in gallery for id in deleted_ids)


def test_bad_indexes(tmp_path):
    save_index("HNSW8", "file", path := tmp_path / "cut.faiss", "l2")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="not a complete FAISS index"):
        Gallery.build(path)
    with pytest.raises(InputError, match="invalid index"):
        Gallery.build(VECTORS, index="Nonsense")
    with pytest.raises(InputError, match="cannot build this index over 5 items"):
        Gallery.build(VECTORS[:5], index="IVF64,Flat")
    with pytest.raises(InputError, match="cannot search"):
        Gallery.build(VECTORS, index="IVF8,RQ4x4fs_Nrq2x4", metric="l2")


@pytest.mark.parametrize("index", [None, "HNSW8"])
def test_shards_give_the_results_of_one_gallery(index):
    options = {"k1": 8, "index": index, "metadata": [{"odd": row % 2} for row in range(SIZE)]}
    unsharded, sharded = Gallery.build(VECTORS, **options), Gallery.build(VECTORS, shards=3, **options)
    for search_options in ({}, {"filter": {"odd": 1}}, {"rerank": "pool", "k": 300}):
        assert sharded.search_batch(QUERIES[:40], exact=True, **search_options) == unsharded.search_batch(
            QUERIES[:40], exact=True, **search_options
        )
    assert_agrees_with_exact_search(sharded)
    assert get_hit_rows(sharded.search(VECTORS[-1], rerank="none"))[0] == SIZE - 1


@pytest.mark.parametrize(
    "factory",
    [
        *("HNSW0", "HNSW1", "HNSW01,SQ8", "HNSW100000000", "IVF4_HNSW1,Flat", "Flat,Refine(HNSW1)", "NSG16"),
        *(
            "IVF0,Flat",
            "IVF2000000000,Flat",
            "IVF2M,Flat",
            "IMI2x0,Flat",
            "IMI2x14,Flat",
            "PQ4x0",
            "PQ4x4fs_0",
        ),
        *("RQ0x4", "RQ2x30", "OPQ4_0,Flat", "RR0,Flat", "Pad1000000000,Flat", "ZnLattice0x4_2", "HNSW8\0"),
    ],
)
def test_factory_strings_that_crash_faiss_are_rejected(factory, tmp_path):
    with pytest.raises(InputError, match="invalid index"):
        Gallery.create(tmp_path / "gallery", 16, index=factory)


@pytest.mark.parametrize(
    "factory",
    ["HNSW2", "IVF1,Flat", "IVF1k_HNSW32,SQfp16", "IMI2x10,PQ8", "PRQ2x32x4", "L2norm,OPQ4_8,PQ4x16"],
)
def test_factory_strings_at_the_limits_are_accepted(factory):
    assert faiss_factory.validate_factory_string(factory, 16) == factory


@pytest.mark.parametrize(
    "factory", ["HNSW1", "IVF1024,Flat", "ZnLattice2x4_2", "RCQ1x2", "IVF8,RQ4x4fs_Nrq2x4"]
)
def test_compaction_survives_an_index_that_cannot_be_built(factory, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        # Earlier releases stored any string that FAISS could parse.
        patch.setattr(faiss_factory, "_validate_factory_components", lambda factory: None)
        Gallery.create(tmp_path, 16, metric="l2", index=factory)
    monkeypatch.setattr(faiss_factory, "MAX_FLAT_VALUES", 0)
    gallery = Gallery.open(tmp_path, auto_compact=False)
    gallery.put(range(SIZE), VECTORS)
    gallery.delete(["7"])
    gallery.compact()
    assert f"using the automatic index in place of {factory}" in caplog.text
    assert (gallery.info().pending_changes, len(gallery)) == (0, SIZE - 1)
    assert measure_agreement(gallery, QUERIES) >= 0.99
