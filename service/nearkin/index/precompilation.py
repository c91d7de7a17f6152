"""Loading the index kernels that a toy gallery is too small to reach."""

import numpy as np

from nearkin.compute.ragged import RaggedArray
from nearkin.compute.top_k import merge_top_k
from nearkin.compute.vector_store import VectorStore
from nearkin.core import ignore_progress
from nearkin.index.faiss_api import limit_faiss_threads
from nearkin.index.flat import compute_exact_knn
from nearkin.index.graph_refinement import add_reverse_neighbours, refine_candidates
from nearkin.index.hnsw.construction import build_hnsw
from nearkin.index.hnsw.hnsw_index import HnswIndex, HnswParameters
from nearkin.index.kmeans import train_centroids


def load_index_kernels() -> None:
    """Run the steps of a k-NN graph, and build, extend and search an HNSW index, all on toy vectors."""
    vectors = np.random.default_rng(0).standard_normal((1100, 4), np.float32)
    vector_store = VectorStore.from_array(vectors, "l2")
    table = compute_exact_knn(vector_store, 8)[0]
    train_centroids(vector_store, np.arange(64, dtype=np.int32), 2)
    add_reverse_neighbours(table)
    merge_top_k([table], 2)
    refine_candidates(vector_store, RaggedArray.from_table(table), vectors[:1], np.zeros((1, 2), np.int64), 1)
    index = build_toy_index(vector_store)
    index.with_added_rows(vector_store.append_vectors(vectors[:1])).search(vectors[:1], 10)


def build_toy_index(vector_store: VectorStore) -> HnswIndex:
    """Return an uncalibrated automatic index over a few hundred vectors."""
    table = compute_exact_knn(vector_store, 8)[0]
    with limit_faiss_threads(1):
        faiss_index = build_hnsw(vector_store, table, ignore_progress)
    return HnswIndex(vector_store, slice(0, vector_store.row_count), faiss_index, [HnswParameters(10, 0.2)])
