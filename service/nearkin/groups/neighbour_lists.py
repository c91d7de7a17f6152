"""The neighbour lists among the items that a job covers, reusing the stored lists where they are valid."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nearkin.compute.parallel import map_in_threads, split_range
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, get_list, set_entry
from nearkin.compute.vector_store import VectorStore, compute_squared_norms
from nearkin.core import Floats, Mask, ProgressCallback, Rows
from nearkin.gallery.snapshot import Snapshot
from nearkin.index.knn_graph import build_knn_graph, is_approximate, move_self_first
from nearkin.index.neighbour_index import RowSubset
from nearkin.kernels import kernel
from nearkin.rerank.reciprocal.neighbourhoods import MIN_SEARCH_DEPTH

LIST_WIDTH = 32

_MAX_SEARCHED_FRACTION = 0.25
"""If a larger fraction of the stored lists is too short, building all lists again is faster."""
_GRAPH_COST = 10_000
"""It is also faster if the searches would read more than this many vectors for each item."""
_PAIR_SAMPLE_SIZE = 4000
_COSINE_TOLERANCE, _EUCLIDEAN_TOLERANCE = 1e-6, 1e-7
"""Vectors this close are equal up to rounding. The second is a fraction of the unrelated distance."""


@dataclass(frozen=True)
class NeighbourLists:
    """Items, numbered from 0, and the nearest neighbours of each among them."""

    vectors: VectorStore
    table: Entries
    """(items, width + 1): each item itself, then its neighbours with their raw distances, padded with −1."""

    @classmethod
    def build(cls, vectors: VectorStore, width: int, progress: ProgressCallback) -> Self:
        """Find the `width` nearest neighbours of each of `vectors`."""
        return cls(vectors, build_knn_graph(vectors, width, progress).table)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def squared_distance_factor(self) -> float:
        """The squared Euclidean distance for a distance of 1, under `cosine` or `l2`."""
        return 2.0 if self.vectors.is_normalized else 1.0

    def copy_vectors(self) -> Floats:
        """Return a writable copy of all vectors."""
        return self.vectors.get_vectors(np.arange(len(self), dtype=np.int32))

    def get_distances(self, width: int = LIST_WIDTH) -> Floats:
        """Return the (items, width) distances to the neighbours. Those of padding are infinite."""
        raw_distances = self.table["value"][:, 1 : width + 1]
        distances: Floats = np.maximum(raw_distances + np.float32(self.vectors.distance_offset), 0)
        return distances

    def get_squared_distances(self, width: int) -> Floats:
        """Return `get_distances` as squared Euclidean distances."""
        return self.get_distances(width) * np.float32(self.squared_distance_factor)

    def sample_pair_distances(self) -> Floats:
        """Return the squared Euclidean distances of seeded random pairs, or a 0 if there is no pair."""
        if len(self) < 2:
            return np.zeros(1, np.float32)
        random = np.random.default_rng(0)
        firsts = random.integers(len(self), size=_PAIR_SAMPLE_SIZE, dtype=np.int32)
        seconds = (firsts + random.integers(1, len(self), size=_PAIR_SAMPLE_SIZE, dtype=np.int32)) % len(self)
        return compute_squared_norms(self.vectors.get_vectors(firsts) - self.vectors.get_vectors(seconds))

    def estimate_unrelated_distance(self) -> float:
        """Return the distance of two unrelated items: the upper quartile over random pairs."""
        return float(np.quantile(self.sample_pair_distances(), 0.75)) / self.squared_distance_factor

    def find_components(self, is_linked: Mask) -> Rows:
        """Return each item's connected component, where `is_linked[i, j]` joins item i to its neighbour j."""
        items, ranks = np.nonzero(is_linked)
        return find_components(len(self), items, self.table["row"][items, ranks + 1])

    def find_equal_vectors(self) -> Rows:
        """Return a label for each item, which the items with an equal vector share."""
        tolerance = _COSINE_TOLERANCE
        if self.vectors.is_l2:
            tolerance = _EUCLIDEAN_TOLERANCE * self.estimate_unrelated_distance()
        return self.find_components(self.get_distances() <= tolerance)

    def select_distinct(self, labels: Rows, progress: ProgressCallback) -> NeighbourLists:
        """Return the lists among the first items of each of `labels`, which are numbered without gaps.

        Equal vectors fill each other's lists, and would hide every other neighbour.
        """
        first_items = np.unique(labels, return_index=True)[1].astype(np.int32)
        if np.array_equal(first_items, np.arange(len(self))):
            return self
        return self.build(_select_rows(self.vectors, first_items), LIST_WIDTH, progress)


def find_components(node_count: int, sources: NDArray[np.integer], targets: NDArray[np.integer]) -> Rows:
    """Number the connected components of a graph, in the order of their first nodes."""
    edges = coo_array((np.ones(len(sources), np.bool_), (sources, targets)), shape=(node_count, node_count))
    labels: Rows = connected_components(edges, directed=False)[1]
    return labels


def find_neighbours(snapshot: Snapshot, rows: Rows, width: int, progress: ProgressCallback) -> NeighbourLists:
    """Find the `width` nearest neighbours of each of the live `rows` among them, in the gallery's metric."""
    vectors = _select_rows(snapshot.vector_store, rows)
    table = _reuse_stored_lists(snapshot, rows, width, progress)
    return NeighbourLists.build(vectors, width, progress) if table is None else NeighbourLists(vectors, table)


def find_euclidean_neighbours(
    snapshot: Snapshot, vectors: VectorStore, rows: Rows, progress: ProgressCallback
) -> NeighbourLists:
    """Find the neighbours of `rows` among them, by the snapshot's searched or raw `vectors`."""
    if vectors is snapshot.vector_store and snapshot.metric != "ip":
        return find_neighbours(snapshot, rows, LIST_WIDTH, progress)
    return NeighbourLists.build(_select_rows(as_euclidean(vectors), rows), LIST_WIDTH, progress)


def as_euclidean(vectors: VectorStore) -> VectorStore:
    """Return `vectors` with `l2` in place of `ip`, under which a vector may not be its own nearest."""
    return vectors if vectors.is_normalized else vectors._replace(is_l2=True, distance_offset=0.0)


def _select_rows(vectors: VectorStore, rows: Rows) -> VectorStore:
    if np.array_equal(rows, np.arange(vectors.row_count)):
        return vectors
    return vectors.with_vectors(vectors.get_vectors(rows))


def _reuse_stored_lists(
    snapshot: Snapshot, rows: Rows, width: int, progress: ProgressCallback
) -> Entries | None:
    """Restrict the stored lists to `rows`, and search for those that become too short, if they are few."""
    stored, vectors = snapshot.neighbourhoods, snapshot.vector_store
    if stored.parameters.smooth or len(rows) <= width:
        return None
    if len(vectors.tail) and not is_approximate(len(rows)):
        # An added row reaches only the lists of its own neighbours, and exact lists are cheap at this size.
        return None
    # The extra last element maps the padding, row −1, to itself.
    row_items = np.full(snapshot.row_count + 1, -1, np.int32)
    row_items[rows] = np.arange(len(rows), dtype=np.int32)
    table = _restrict_lists(stored.encoding.neighbours, rows, row_items, width)
    short_items = np.flatnonzero(table["row"][:, -1] < 0).astype(np.int32)
    subset, k = RowSubset(row_items[:-1] >= 0), min(MIN_SEARCH_DEPTH, width)
    search_cost = len(short_items) * snapshot.index.estimate_cost(k, subset)
    if search_cost > len(rows) * _GRAPH_COST or len(short_items) > _MAX_SEARCHED_FRACTION * len(rows):
        return None

    def search_chunk(chunk: slice) -> None:
        items = short_items[chunk]
        lists = snapshot.index.search(vectors.get_vectors(rows[items]), k, width + 1 - k, subset)
        lists["row"] = row_items[lists["row"]]
        move_self_first(lists, items, vectors.distance_offset)
        table[items] = lists

    map_in_threads(search_chunk, split_range(len(short_items), 512), progress, "Finding neighbours")
    return table


@kernel
def _restrict_lists(lists: RaggedArray, rows: Rows, row_items: Rows, width: int) -> Entries:
    """Return the lists of `rows` as a padded table of items, without the rows whose `row_items` is −1."""
    table = np.empty((len(rows), width + 1), ENTRY)
    for item in range(len(rows)):
        count = 0
        for entry in get_list(lists, rows[item]):
            if count <= width and row_items[entry.row] >= 0:
                set_entry(table[item], count, row_items[entry.row], entry.value)
                count += 1
        for rank in range(count, width + 1):
            set_entry(table[item], rank, -1, np.inf)
    return table
