"""The view of a gallery that re-ranking methods read."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nearkin.compute.parallel import split_range
from nearkin.compute.ragged import Entries, RaggedArray, make_entries
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Rows
from nearkin.errors import InputError
from nearkin.index.flat import FlatIndex
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset
from nearkin.rerank.reciprocal.joint_encoding import JointEncoding
from nearkin.rerank.reciprocal.neighbourhoods import EncodingParameters, Neighbourhoods, get_nearest_others

PRECOMPUTED_FILE = "precomputed"
"""The name of the file in which a build stores what its default method precomputes."""
_SEARCH_BATCH_SIZE = 4096
_MAX_CACHED_LIST_WIDTHS = 8


@dataclass(eq=False)
class Corpus:
    """The vectors that queries are ranked against, and the data that is stored about them."""

    vector_store: VectorStore
    index: NeighbourIndex
    live_subset: RowSubset | None = None
    """None if no row is deleted."""
    stored_neighbourhoods: Neighbourhoods | None = None
    """None for vectors that belong to no gallery."""
    precomputed_lists: dict[Hashable, RaggedArray] = field(default_factory=dict)
    """What the build stored for the default method, by precomputation key, until a write outdates it."""
    graph: RaggedArray | None = None
    """Neighbour lists that replace those of `stored_neighbourhoods`, such as the longer ones of a build."""
    _searched_lists: dict[int, RaggedArray] = field(default_factory=dict, init=False)
    _search_lock: threading.Lock = field(default_factory=threading.Lock, init=False)
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_vectors(cls, vector_store: VectorStore) -> Corpus:
        """Create a corpus that has no stored data, and is searched by a scan."""
        return Corpus(vector_store, FlatIndex(vector_store, slice(0, vector_store.row_count)))

    @cached_property
    def size(self) -> int:
        """The number of live items."""
        if self.live_subset:
            return self.live_subset.count_in_range(slice(0, self.vector_store.row_count))
        return self.vector_store.row_count

    @property
    def live_rows(self) -> Rows:
        """The rows of the live items, in ascending order."""
        if self.live_subset:
            return self.live_subset.rows
        return np.arange(self.vector_store.row_count, dtype=np.int32)

    @property
    def cameras(self) -> Rows | None:
        """Each row's camera code, if the gallery was built with cameras."""
        return self.stored_neighbourhoods.cameras if self.stored_neighbourhoods else None

    @property
    def stored_lists(self) -> RaggedArray:
        """Each item's stored neighbour list, starting with the item itself. Deletes shorten the lists."""
        if self.graph is not None:
            return self.graph
        if self.stored_neighbourhoods and not self.stored_neighbourhoods.parameters.smooth:
            return self.stored_neighbourhoods.encoding.neighbours
        return RaggedArray.create_empty()

    @property
    def cache_capacity(self) -> int:
        """The size limit of a cache whose values may each hold a row mask."""
        return min(256, 4 + 4_000_000 // (self.vector_store.row_count + 1))

    def get_cached[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the value that `create` returned for `key`, and call it if there is none."""
        value: T | None = self._cache.get(key)
        if value is None:
            value = create()
            if len(self._cache) >= self.cache_capacity:
                self._cache.clear()
            self._cache[key] = value
        return value

    def find_neighbours(self, rows: Rows, k: int) -> Entries:
        """Return a (rows, k) table of each item's nearest other items, padded with row −1."""
        table = get_nearest_others(self.stored_lists, rows, k)
        return self._search_neighbours(rows, k) if table is None else table

    def search_neighbour_lists(self, rows: Rows, k: int) -> RaggedArray:
        """Search for the k nearest of `rows`, and return the neighbour lists of all rows searched so far."""
        if not len(rows):
            return self._searched_lists.get(k, RaggedArray.create_empty())
        with self._search_lock:
            lists = self._searched_lists.get(k, RaggedArray.create_empty())
            rows = np.unique(rows)
            rows = rows[np.diff(lists.select_rows(rows).offsets) == 0]
            for chunk in split_range(len(rows), _SEARCH_BATCH_SIZE):
                table = np.hstack(
                    [make_entries(rows[chunk, None], 0), self._search_neighbours(rows[chunk], k)]
                )
                lists = lists.replace_lists(
                    rows[chunk], RaggedArray.from_table(table), self.vector_store.row_count
                )
            self._searched_lists[k] = lists
            if len(self._searched_lists) > _MAX_CACHED_LIST_WIDTHS:
                del self._searched_lists[next(iter(self._searched_lists))]
        return lists

    def get_neighbourhoods(self, parameters: EncodingParameters, use_cameras: bool) -> Neighbourhoods:
        """Return the gallery's encoding under `parameters`. A search can use only the stored one."""
        stored = self.stored_neighbourhoods
        assert stored is not None
        self.validate_cameras(use_cameras)
        if parameters != stored.parameters:
            k1, k2, smooth = stored.parameters
            raise InputError(
                f"this gallery is encoded with k1 = {k1}, k2 = {k2} and smooth = {smooth}, and the search "
                f"asks for {parameters.k1}, {parameters.k2} and {parameters.smooth}; use the pool method, "
                "which takes any k1 and k2, or change the gallery's with `nearkin build --k1 --k2` or "
                "`nearkin tune --apply`"
            )
        return stored

    def validate_cameras(self, use_cameras: bool) -> None:
        """Raise `InputError` if `use_cameras` is set and the gallery was built without cameras."""
        if use_cameras and self.cameras is None:
            raise InputError(
                "this gallery was built without cameras; omit `cameras`, or give its items the metadata "
                "field `camera` and build it again with --cameras"
            )

    def get_joint_encoding(self, k1: int, k2: int) -> JointEncoding:
        """Return the encoding of the gallery together with all queries. Only an `OfflineCorpus` has one."""
        raise InputError(
            "joint needs all queries at once, so only evaluate offers it; search with gallery or pool"
        )

    def _search_neighbours(self, rows: Rows, k: int) -> Entries:
        table = self.index.search(self.vector_store.get_vectors(rows), k, 1, self.live_subset)
        # A stable sort moves each item's own entry to the end, where it is cut off.
        order = np.argsort(table["row"] == rows[:, None], axis=1, kind="stable")
        return np.take_along_axis(table, order[:, :k], axis=1)
