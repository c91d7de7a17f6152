"""Combining indexes over disjoint rows: a gallery's shards, or its stored and its added rows."""

from collections.abc import Sequence

from nearkin.compute.ragged import Entries
from nearkin.compute.top_k import merge_top_k
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats
from nearkin.index.flat import FlatIndex
from nearkin.index.hnsw.hnsw_index import HnswIndex
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset


class ShardedIndex(NeighbourIndex):
    """Searches several indexes over disjoint rows in turn, and merges their results."""

    def __init__(self, shards: Sequence[NeighbourIndex]) -> None:
        self.shards = shards

    @property
    def is_exact(self) -> bool:
        """Whether every shard is exact."""
        return all(shard.is_exact for shard in self.shards)

    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        """See `NeighbourIndex.search`."""
        tables = [shard.search(queries, k, extra, subset, exact) for shard in self.shards]
        return merge_top_k(tables, k + extra)

    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        """Return the sum of the shards' costs."""
        return sum(shard.estimate_cost(k, subset, exact) for shard in self.shards)


def combine_shards(shards: Sequence[NeighbourIndex]) -> NeighbourIndex:
    """Return one index over all `shards`."""
    return shards[0] if len(shards) == 1 else ShardedIndex(shards)


def extend_index(stored_index: NeighbourIndex, vector_store: VectorStore) -> NeighbourIndex:
    """Return an index over all rows of `vector_store`, given the index over its `base`.

    `HnswIndex` links the added rows into its graph. With any other index, they are scanned.
    """
    if not len(vector_store.tail):
        return stored_index
    if isinstance(stored_index, HnswIndex):
        return stored_index.with_added_rows(vector_store)
    if stored_index.is_exact:
        return FlatIndex(vector_store, slice(0, vector_store.row_count))
    added_rows = slice(len(vector_store.base), vector_store.row_count)
    return ShardedIndex([stored_index, FlatIndex(vector_store, added_rows)])
