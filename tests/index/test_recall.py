"""Searches of indexed galleries against exact ones, and exact ones against the reference implementation."""

import numpy as np
import pytest

import reference
from nearkin import Gallery
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.core import ignore_progress
from nearkin.gallery.build import generation
from nearkin.index import knn_graph
from nearkin.index.faiss_factory import build_ivf_sq4
from nearkin.index.faiss_index import FaissIndex, FaissParameters
from nearkin.index.flat import scan_rows
from nearkin.index.neighbour_index import compute_recall

from .agreement import compute_agreement, measure_agreement

VECTORS, GROUPS = reference.make_clustered_vectors(10_060, 24, group_size=50, noise=0.4)
QUERIES = VECTORS[10_000:]
METADATA = [{"group": int(group), "row": row} for row, group in enumerate(GROUPS)]


@pytest.fixture(scope="module", params=["built", "written"])
def gallery(request, tmp_path_factory):
    size = 10_000 if request.param == "built" else 8500
    gallery = Gallery.build(
        VECTORS[:size], tmp_path_factory.mktemp("indexed"), k1=10, metadata=METADATA[:size]
    )
    gallery.put([*range(size, 10_000)], VECTORS[size:10_000], METADATA[size:10_000])
    assert gallery.info().index.startswith("HNSW") and gallery.info().recall >= 0.99
    return gallery


@pytest.mark.parametrize("rerank", ["none", "gallery"])
@pytest.mark.parametrize(
    ("k", "condition"),
    [
        (10, None),
        (100, None),
        (700, None),
        (2000, None),
        (10, {"row": {"gte": 5000}}),
        (10, {"group": {"lt": 100}}),
        (10, {"group": {"lt": 40}}),
        (30, {"group": 7}),
        (10, {"row": {"in": [5, 9999]}}),
    ],
    ids=str,
)
def test_large_k_and_filters_keep_the_recall(gallery, rerank, k, condition):
    options, queries = {"k": k, "filter": condition, "rerank": rerank}, QUERIES[: 60 if k < 500 else 5]
    assert measure_agreement(gallery, queries, **options) >= 0.99
    assert gallery.search_batch(queries, **options) == [gallery.search(query, **options) for query in queries]


def test_probed_lists_with_too_few_rows_still_give_k_results():
    vector_store = VectorStore.from_array(prepare_vectors(VECTORS[:10_000], "cosine"), "cosine")
    faiss_index = build_ivf_sq4(vector_store, None, ignore_progress)
    index = FaissIndex(vector_store, slice(0, 10_000), faiss_index, [FaissParameters(k=500, search_width=1)])
    assert (index.search(prepare_vectors(QUERIES, "cosine"), 500)["row"] >= 0).all()


@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize("copy_count", [1, 150])
def test_a_scan_is_exact_alone_and_in_a_batch(metric, copy_count):
    vectors = np.tile(VECTORS[: 4500 // copy_count], (copy_count, 1))[:-3]
    vector_store, rows = (
        VectorStore.from_array(prepare_vectors(vectors, metric), metric),
        slice(0, len(vectors)),
    )
    reference_metric, queries = reference.Metric(metric, vectors), prepare_vectors(QUERIES, metric)
    for query, nearest in zip(queries, scan_rows(vector_store, queries, 12, rows), strict=True):
        assert (
            nearest["row"].tolist()
            == reference.argsort_stable(reference_metric.compute_distances(query))[:12].tolist()
        )
        assert nearest.tolist() == scan_rows(vector_store, query[None], 12, rows)[0].tolist()


def test_a_gallery_on_the_approximate_graph(monkeypatch):
    expected = Gallery.build(VECTORS[:9000], k1=20, index="Flat").search_batch(QUERIES)
    monkeypatch.setattr(knn_graph, "MAX_EXACT_ROWS", 1000)
    gallery = Gallery.build(VECTORS[:9000], k1=20)
    assert 0.98 <= gallery.info().graph_recall < 1
    assert compute_agreement(gallery.search_batch(QUERIES), expected) >= 0.95


@pytest.mark.parametrize(("code_bits", "index_name"), [(8, "HNSW16,SQ8"), (4, "IVF565,SQ4")])
def test_groups_that_span_many_partitions(code_bits, index_name, monkeypatch):
    monkeypatch.setattr(generation, "plan_code_bits", lambda *_: code_bits)
    monkeypatch.setattr(knn_graph, "MAX_EXACT_ROWS", 1000)
    vectors = reference.make_clustered_vectors(20_100, 96, group_size=20, noise=0.8)[0]
    gallery = Gallery.build(vectors[100:])
    snapshot = gallery.get_snapshot()
    assert gallery.info().index == index_name and snapshot.index.estimate_cost(10) < snapshot.size / 6
    rows, vector_store = np.arange(0, snapshot.size, 100, dtype=np.int32), snapshot.vector_store
    stored_table = snapshot.neighbourhoods.encoding.neighbours.select_rows(rows).items.reshape(len(rows), -1)
    true_table = scan_rows(vector_store, vector_store.get_vectors(rows), 11, slice(0, snapshot.size))
    assert compute_recall(stored_table[:, 1:11], true_table[:, 1:]) >= 0.98
    assert measure_agreement(gallery, vectors[:100]) >= 0.99
