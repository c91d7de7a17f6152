"""The setting `smooth`: every vector, including the query, is first averaged with its nearest neighbours."""

from dataclasses import dataclass

import numpy as np

from nearkin.compute.parallel import map_in_threads, split_for_threads
from nearkin.compute.ragged import Entries, RaggedArray
from nearkin.compute.vector_store import VectorStore, normalize_rows
from nearkin.core import Floats, Rows
from nearkin.index.flat import rescore_candidates, scan_rows
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset

_OVERFETCH_FACTOR = 4


def smooth_vectors(vector_store: VectorStore, vectors: Floats, nearest: Rows) -> Floats:
    """Return the mean of each vector and the items in its row of `nearest`, which is padded with −1."""

    def smooth_chunk(chunk: slice) -> Floats:
        # In float64 the summation order has no effect, so items with the same neighbours tie exactly.
        sums, is_present = vectors[chunk].astype(np.float64), nearest[chunk] >= 0
        for rows, mask in zip(nearest[chunk].T, is_present.T, strict=True):
            sums[mask] += vector_store.get_vectors(rows[mask])
        means: Floats = (sums / (1 + is_present.sum(axis=1, keepdims=True))).astype(np.float32)
        return normalize_rows(means) if vector_store.is_normalized else means

    chunks = split_for_threads(len(vectors), 4096, 1024)
    return np.concatenate([vectors[:0], *map_in_threads(smooth_chunk, chunks)])


def smooth_vector_store(vector_store: VectorStore, neighbours: RaggedArray, smooth: int) -> VectorStore:
    """Average each vector of `vector_store` with its `smooth` nearest. `neighbours` must be unpatched."""
    indexes = neighbours.offsets[:-1, None] + np.arange(1, smooth + 1)
    is_listed = indexes < neighbours.offsets[1:, None]
    nearest = np.full(indexes.shape, -1, np.int32)
    nearest[is_listed] = neighbours.items["row"][indexes[is_listed]]
    vectors = vector_store.get_vectors(slice(0, vector_store.row_count))
    return vector_store.with_vectors(smooth_vectors(vector_store, vectors, nearest))


@dataclass(frozen=True)
class SmoothedIndex(NeighbourIndex):
    """A `NeighbourIndex` over smoothed vectors. They lie near the originals, so it uses their index."""

    vector_store: VectorStore
    original_index: NeighbourIndex

    @property
    def is_exact(self) -> bool:
        """Whether every search is a scan, which holds if it does for `original_index`."""
        return self.original_index.is_exact

    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        """Overfetch among the original vectors, and keep the rows whose smoothed vectors are nearest."""
        if exact or self.is_exact:
            rows = subset.rows if subset else slice(0, self.vector_store.row_count)
            return scan_rows(self.vector_store, queries, k + extra, rows)
        candidates = self.original_index.search(
            queries, _OVERFETCH_FACTOR * k, _OVERFETCH_FACTOR * extra, subset
        )
        return rescore_candidates(self.vector_store, queries, candidates["row"], k + extra)

    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        """Estimate the cost of a search, which is that of finding its candidates."""
        return self.original_index.estimate_cost(_OVERFETCH_FACTOR * k, subset, exact)
