"""The HNSW graph as kernels see it, and the selection of its links."""

from typing import NamedTuple

import faiss
import numpy as np

from nearkin.compute.ragged import Entries, as_readonly
from nearkin.compute.vector_store import VectorStore, compute_raw_distance, get_vector
from nearkin.core import Offsets, Rows
from nearkin.index.faiss_api import unwrap_transforms
from nearkin.index.hnsw.quantization import Codes, load_codes, wrap_faiss_vector
from nearkin.kernels import no_alloc_kernel

LINK_COUNT = 16
"""HNSW's M: the links that a row selects. The base level has as many slots again for reverse links."""
_PRUNING_FACTOR = 1.15
"""A candidate is pruned if its squared distance to a selected link is this many times smaller.

This is α of the Vamana graph. HNSW's own rule, 1, leaves too few links from a short list of neighbours.
"""


class Graph(NamedTuple):
    """The codes and links of one shard, with its rows numbered from 0. It shares the FAISS index's memory."""

    vectors: VectorStore
    codes: Codes
    links: Rows
    offsets: Offsets
    """Stored row r has the slots `links[offsets[r]:offsets[r + 1]]`, level by level. An empty one is −1."""
    level_offsets: Rows
    """The first slot of each level, within the slots of a row."""
    entry_row: int
    top_level: int
    added_edges: Rows
    """(edges, 2): each edge's target, and the next edge with the same target, or −1.

    Edge e starts at added row number e // LINK_COUNT. A search follows it in both directions.
    """
    first_added_edges: Rows
    """For each row, the first added edge whose target it is, or −1. Empty until a row is added."""

    @classmethod
    def from_faiss(cls, index: faiss.Index, vectors: VectorStore) -> Graph:
        """Return a view of `index`, which must outlive it."""
        hnsw = unwrap_transforms(index).hnsw
        return cls(
            vectors=vectors,
            codes=load_codes(index, vectors),
            links=wrap_faiss_vector(hnsw.neighbors),
            offsets=wrap_faiss_vector(hnsw.offsets).view(np.int64),
            level_offsets=faiss.vector_to_array(hnsw.cum_nneighbor_per_level),
            entry_row=hnsw.entry_point,
            top_level=hnsw.max_level,
            added_edges=np.empty((0, 2), np.int32),
            first_added_edges=np.empty(0, np.int32),
        )

    def with_vectors(self, vectors: VectorStore) -> Graph:
        """Return a graph with capacity for the rows of `vectors.tail`. It may share this one's arrays."""
        if len(vectors.tail) * LINK_COUNT <= len(self.added_edges):
            return self._replace(vectors=vectors)
        capacity = 2 * len(vectors.tail) + 1024
        added_edges = np.full((capacity * LINK_COUNT, 2), -1, np.int32)
        added_edges[: len(self.added_edges)] = self.added_edges
        first_added_edges = np.full(len(vectors.base) + capacity, -1, np.int32)
        first_added_edges[: len(self.first_added_edges)] = self.first_added_edges
        codes = self.codes.with_capacity(capacity)
        return self._replace(
            vectors=vectors, codes=codes, added_edges=added_edges, first_added_edges=first_added_edges
        )

    def link_added_row(self, row: int, links: Rows) -> None:
        """Record the `links` of the added `row`. Concurrent searches of earlier rows ignore them."""
        first_edge = (row - len(self.vectors.base)) * LINK_COUNT
        _append_edges(self.added_edges, self.first_added_edges, first_edge, links)


def select_links(vector_store: VectorStore, first_row: int, candidates: Entries) -> Rows:
    """Return (rows, LINK_COUNT) links in diverse directions, padded with −1.

    `candidates[i]` has the candidates of row `first_row + i`, nearest first.
    """
    links = np.full((len(candidates), LINK_COUNT), -1, np.int32)
    _prune_candidates(vector_store, first_row, as_readonly(candidates), links)
    return links


@no_alloc_kernel
def _prune_candidates(vector_store: VectorStore, first_row: int, candidates: Entries, links: Rows) -> None:
    for i in range(len(candidates)):
        row_vector, link_count = get_vector(vector_store, first_row + i), 0
        for candidate in candidates[i]:
            if candidate.row < 0 or candidate.row == first_row + i or link_count == LINK_COUNT:
                continue
            vector = get_vector(vector_store, candidate.row)
            distance = compute_raw_distance(row_vector, vector, True)
            for link in links[i, :link_count]:
                link_distance = compute_raw_distance(vector, get_vector(vector_store, link), True)
                if _PRUNING_FACTOR * link_distance <= distance:
                    break
            else:
                links[i, link_count] = candidate.row
                link_count += 1


@no_alloc_kernel
def _append_edges(edges: Rows, first_edges: Rows, first_edge: int, targets: Rows) -> None:
    """Append each edge to the linked list of its target, which thus stays in ascending order."""
    for index in range(len(targets)):
        edge, target = first_edge + index, targets[index]
        edges[edge, 0] = target
        if target < 0:
            continue
        last_edge = first_edges[target]
        if last_edge < 0:
            first_edges[target] = edge
            continue
        while edges[last_edge, 1] >= 0:
            last_edge = edges[last_edge, 1]
        edges[last_edge, 1] = edge
