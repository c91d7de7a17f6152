"""An imported index has at least the recall that it has in FAISS, or is rejected."""

import faiss
import numpy as np
import pytest

import reference
from nearkin import Gallery
from nearkin.errors import InputError

VECTORS, QUERIES = np.split(
    reference.make_clustered_vectors(800, 32, group_size=30)[0] * np.linspace(2, 0.5, 32, dtype="f4"), [600]
)
ACCEPTED = {
    "PCA32,Flat": False,
    "PCA16,Flat": True,
    "Pad40,Flat": False,
    "IVF8,SQ4": True,
    "IVF8,PQ8x4fsr": True,
    "RQ2x4": True,
    "HNSW8,PQ8x4np": True,
    "IVF8,PQ8x4np,RFlat": False,
    "IVF8,RaBitQfs,RFlat": False,
    "PCAW16,IVF8,Flat,RFlat": False,
    "IVF8,PQ8x4fs,Refine(SQ8)": True,
}
"""For each factory string, whether the vectors are approximate."""
REJECTED = {
    "PCAW16,Flat": "rescales its vectors with a PCAMatrix",
    "PCAW32,IVF8,Flat": "rescales its vectors with a PCAMatrix",
    "PCA16,L2norm,Flat": "rescales its vectors with a NormalizationTransform",
    "IVF8,RaBitQfs": "is an IndexIVFRaBitQFastScan, whose codes do not decode to",
    "IVF8,RaBitQ4": "is an IndexIVFRaBitQ,",
    "HNSW8,RaBitQ": "is an IndexRaBitQ,",
    "EDEN": "is an IndexEDEN,",
    "LSH": "is an IndexLSH,",
}


def save_index(factory, path, metric=faiss.METRIC_L2):
    index = faiss.index_factory(32, factory, metric)
    index.train(VECTORS)
    index.add(VECTORS)
    if (ivf := faiss.try_extract_index_ivf(index)) is not None:
        ivf.nprobe = 4
    faiss.write_index(index, str(path))
    return index


def search_rows(gallery):
    return [[int(hit.id) for hit in hits] for hits in gallery.search_batch(QUERIES, rerank="none")]


def compute_recall(actual_rows, true_rows):
    return np.mean(
        [
            len(set(actual) & set(expected)) / 10
            for actual, expected in zip(actual_rows, true_rows, strict=True)
        ]
    )


@pytest.mark.parametrize("factory", ACCEPTED)
def test_recall_is_no_lower_than_in_faiss(factory, tmp_path):
    index = save_index(factory, tmp_path / "a.index")
    gallery, true_rows = Gallery.build(tmp_path / "a.index", k1=5), faiss.knn(QUERIES, VECTORS, 10)[1]
    # Rounding, and ties among equal codes, move a few hits either way.
    assert (
        compute_recall(search_rows(gallery), true_rows)
        >= compute_recall(index.search(QUERIES, 10)[1], true_rows) - 0.01
    )
    assert gallery.info().approximate_vectors == ACCEPTED[factory]
    if not ACCEPTED[factory]:
        assert gallery.get("7").vector == pytest.approx(VECTORS[7], abs=1e-3)


@pytest.mark.parametrize("factory", REJECTED)
def test_an_index_that_would_lose_recall_is_rejected(factory, tmp_path):
    save_index(factory, tmp_path / "a.index")
    with pytest.raises(InputError, match=f"{REJECTED[factory]}.*build from the original vectors"):
        Gallery.build(tmp_path / "a.index")


@pytest.mark.parametrize("metric", [faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT])
@pytest.mark.parametrize("factory", ["L2norm,Flat", "L2norm,IVF4,Flat"])
def test_an_index_that_normalises_makes_a_cosine_gallery(factory, metric, tmp_path):
    index = save_index(factory, tmp_path / "a.index", metric)
    gallery = Gallery.build(tmp_path / "a.index", tmp_path / "gallery", k1=5)
    assert gallery.info().metric == "cosine"
    assert compute_recall(search_rows(gallery), index.search(QUERIES, 10)[1]) >= 0.99
    gallery.put(["600"], 50 * QUERIES[:1])
    assert gallery.search(QUERIES[0], rerank="none")[0].id == "600"


def test_a_binary_index_is_rejected_by_name(tmp_path):
    index = faiss.IndexBinaryFlat(32)
    index.add(np.packbits(VECTORS > 0, axis=1))
    faiss.write_index_binary(index, str(tmp_path / "a.index"))
    with pytest.raises(InputError, match=r"binary FAISS index.*unpackbits"):
        Gallery.build(tmp_path / "a.index")


def test_a_cagra_graph_is_rebuilt_at_compaction(tmp_path, caplog):
    index = faiss.IndexHNSWCagra(32, 8)
    index.add(VECTORS)
    index.base_level_only = True
    faiss.write_index(index, str(tmp_path / "a.index"))
    gallery = Gallery.build(tmp_path / "a.index", tmp_path / "gallery", k1=5)
    gallery.delete(["599"])
    gallery.compact()
    assert gallery.info().index == "IndexHNSWCagra" and not caplog.records
    assert compute_recall(search_rows(gallery), faiss.knn(QUERIES, VECTORS[:599], 10)[1]) >= 0.99


def test_an_index_that_cannot_be_rebuilt_is_replaced_with_a_warning(tmp_path, caplog):
    save_index("NSG16", tmp_path / "a.index")
    gallery = Gallery.build(tmp_path / "a.index", tmp_path / "gallery", k1=5)
    assert gallery.info().index.startswith("IndexNSGFlat")
    for remaining_count in (120, 100):
        gallery.delete([str(row) for row in range(remaining_count, len(gallery))])
        gallery.compact()
        assert (gallery.info().index, len(gallery)) == ("Flat", remaining_count)
    assert caplog.text.count("using the automatic index in place of IndexNSGFlat") == 1
