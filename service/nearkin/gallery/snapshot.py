"""An immutable version of a gallery, which searches and evaluations read."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import ArrayLike

from nearkin.compute.ragged import RaggedArray
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.core import Floats, Mask, Metadata, Metric, Rows
from nearkin.errors import NotFoundError
from nearkin.gallery.catalogue import Catalogue
from nearkin.gallery.filters import Filter
from nearkin.gallery.whitening import RAW_VECTORS, Whitening
from nearkin.index.flat import FlatIndex
from nearkin.index.index_files import IndexOpener, open_local_index, open_vector_store
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset
from nearkin.index.sharded import extend_index
from nearkin.rerank.corpus import PRECOMPUTED_FILE, Corpus
from nearkin.rerank.method import Method, Settings
from nearkin.rerank.reciprocal.neighbourhoods import EncodingParameters, Neighbourhoods
from nearkin.rerank.settings import Rerank, RerankBody, RerankLike, resolve_method
from nearkin.store.manifest import Manifest
from nearkin.store.staging import load_array
from nearkin.store.stored_items import StoredItems

_MAX_CACHED_METHODS = 256


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A generation with the first `record_count` records of its log. Rows are only added or marked deleted.

    A patch copies the snapshot with its caches, so a cached value that depends on metadata must be checked.
    """

    manifest: Manifest
    vector_store: VectorStore
    """The vectors that are searched, which are whitened if the gallery has a `whitening`."""
    catalogue: Catalogue
    stored_index: NeighbourIndex
    """The index over the stored rows."""
    neighbourhoods: Neighbourhoods
    precomputed: RaggedArray | None = None
    """What the build stored for the default method, if that method precomputes."""
    whitening: Whitening | None = None
    unwhitened_store: VectorStore | None = None
    """The `raw_vectors` of a gallery that has a `whitening`."""
    live_subset: RowSubset | None = None
    """None if no row is deleted."""
    record_count: int = 0
    """The log records that it contains, including patches."""
    patch_count: int = 0
    change_count: int = 0
    """Rows added or removed by those records."""
    oldest_write_time: float = 0.0
    """The time of the first of those records."""
    resolved_methods: dict[RerankBody | None, Method] = field(default_factory=dict)
    """Settings that have been resolved against the manifest's defaults. Writes keep this cache."""
    search_plans: dict[Hashable, Any] = field(default_factory=dict, init=False)
    """The cache of `plan_keyword_search` and of the server's scheduler."""
    _subsets: dict[Filter, tuple[Mask, RowSubset]] = field(default_factory=dict, init=False)
    _search_methods: dict[RerankBody | None, Method] = field(default_factory=dict, init=False)

    @classmethod
    def open(
        cls, generation: Path, manifest: Manifest, open_index: IndexOpener = open_local_index
    ) -> Snapshot:
        """Map a generation's files, as they were before any write."""
        index = open_index(generation, manifest)
        vector_store = (
            index.vectors if isinstance(index, FlatIndex) else open_vector_store(generation, manifest)
        )
        load = partial(load_array, generation)
        parameters = EncodingParameters.from_settings(manifest.rerank)
        neighbourhoods = Neighbourhoods.load(load, vector_store, parameters, manifest.files)
        precomputed = None
        if f"{PRECOMPUTED_FILE}.npy" in manifest.files:
            precomputed = RaggedArray.from_arrays(load(f"{PRECOMPUTED_FILE}.offsets"), load(PRECOMPUTED_FILE))
        catalogue = Catalogue(StoredItems(generation))
        whitening, raw_store = Whitening.load(generation, manifest), None
        if whitening:
            raw_store = VectorStore.from_array(load(RAW_VECTORS), manifest.request.metric)
        return cls(
            manifest, vector_store, catalogue, index, neighbourhoods, precomputed, whitening, raw_store
        )

    def with_manifest(self, manifest: Manifest) -> Snapshot:
        """Return the same items under a new manifest of the same generation."""
        return replace(self, manifest=manifest, resolved_methods={})

    @property
    def raw_vectors(self) -> VectorStore:
        """The vectors as users send and get them. Without a `whitening`, this is `vector_store`."""
        return self.unwhitened_store or self.vector_store

    @cached_property
    def index(self) -> NeighbourIndex:
        """The index over all rows, including the added ones."""
        return extend_index(self.stored_index, self.vector_store)

    @cached_property
    def corpus(self) -> Corpus:
        """The view that re-ranking methods read."""
        lists: dict[Hashable, RaggedArray] = {}
        default = self._get_resolved_method(None)
        if self.precomputed and default.precomputes and not self.change_count:
            lists[default.get_precomputation_key()] = self.precomputed
        return Corpus(self.vector_store, self.index, self.live_subset, self.neighbourhoods, lists)

    @cached_property
    def row_count(self) -> int:
        """The number of rows, including deleted ones."""
        return self.vector_store.row_count

    @cached_property
    def size(self) -> int:
        """The number of live items."""
        if self.live_subset:
            return self.live_subset.count_in_range(slice(0, self.row_count))
        return self.row_count

    @property
    def live_rows(self) -> Rows:
        """The rows of the live items, in ascending order."""
        if self.live_subset:
            return self.live_subset.rows
        return np.arange(self.row_count, dtype=np.int32)

    @property
    def dimension(self) -> int:
        """The length of each raw vector. Whitened ones may be shorter."""
        return self.manifest.dimension

    @property
    def metric(self) -> Metric:
        """How vectors are compared."""
        return self.manifest.request.metric

    @property
    def version(self) -> str:
        """A string that changes with every write, build and tuning."""
        if self.record_count:
            return f"{self.manifest.version}+{self.record_count}"
        return self.manifest.version

    @property
    def recall(self) -> float:
        """The agreement with exact search that the build measured."""
        return self.manifest.recall

    @property
    def has_row_number_ids(self) -> bool:
        """Whether ids are only row numbers, so that row r has the id `str(r)`."""
        added_rows = range(len(self.vector_store.base), self.row_count)
        return self.manifest.request.numbered and all(self.get_id(row).isdecimal() for row in added_rows)

    @property
    def defaults(self) -> Settings:
        """The re-ranking settings of a search that sets none."""
        return self.manifest.rerank

    @property
    def reason(self) -> str:
        """The reason for the default settings."""
        return self.manifest.reason

    def prepare_queries(
        self, values: ArrayLike, describe_row: Callable[[int], str] = "query {}".format
    ) -> Floats:
        """Validate a caller's query vectors, and return a float32 copy in the space of `vector_store`."""
        manifest = self.manifest
        vectors = prepare_vectors(values, manifest.request.metric, manifest.dimension, describe_row)
        return self.whitening.apply(vectors) if self.whitening else vectors

    def resolve_method(self, rerank: RerankLike) -> Method:
        """Return the method that `rerank` requests, with the gallery's defaults for omitted settings."""
        if isinstance(rerank, Method):
            return rerank
        return resolve_method(Rerank.parse(rerank), self.defaults)

    def get_search_method(self, rerank: RerankBody | None) -> Method:
        """Return the method that `rerank` requests, always as the same object, if a search can run it."""
        method = self._search_methods.get(rerank)
        if method is None:
            method = self._get_resolved_method(rerank)
            method.prepare(self.corpus)
            if len(self._search_methods) > _MAX_CACHED_METHODS:
                self._search_methods.clear()
            self._search_methods[rerank] = method
        return method

    def _get_resolved_method(self, rerank: RerankBody | None) -> Method:
        method = self.resolved_methods.get(rerank)
        if method is None:
            if len(self.resolved_methods) > _MAX_CACHED_METHODS:
                self.resolved_methods.clear()
            method = self.resolved_methods[rerank] = self.resolve_method(rerank)
        return method

    def list_ids(self) -> list[str | None]:
        """Return each row's id, or None for a deleted row."""
        ids: list[str | None] = [*self.catalogue.list_ids()]
        if self.live_subset:
            for row in np.flatnonzero(~self.live_subset.mask):
                ids[row] = None
        return ids

    def get_id(self, row: int) -> str:
        """Return a row's id."""
        return self.catalogue.get_id(row)

    def get_metadata(self, row: int) -> Metadata:
        """Return a row's metadata, which the caller may change."""
        metadata: Metadata = orjson.loads(self.catalogue.get_metadata(row))
        return metadata

    def get_row(self, id: str) -> int | None:
        """Return the row of the live item with `id`, if there is one."""
        row = self.catalogue.get_latest_row(id)
        if row is None or (self.live_subset and not self.live_subset.mask[row]):
            return None
        return row

    def require_row(self, id: str) -> int:
        """Return the row of the live item with `id`, or raise `NotFoundError`."""
        row = self.get_row(id)
        if row is None:
            raise NotFoundError(
                f"no item has the id {id!r:.200}; ids are matched exactly, including letter case and suffix"
            )
        return row

    def get_subset(self, condition: Filter | RowSubset | None) -> RowSubset | None:
        """Return the live rows that match `condition`, or None for all rows."""
        if not isinstance(condition, Filter):
            return condition or self.live_subset
        mask = self.catalogue.match_filter(condition)
        # This cache survives patches. A subset stays valid as long as its mask is the same object.
        cached_mask, subset = self._subsets.get(condition, (None, None))
        if cached_mask is not mask:
            if len(self._subsets) >= self.corpus.cache_capacity:
                self._subsets.clear()
            subset = RowSubset(mask)
            if self.live_subset:
                subset = RowSubset(mask & self.live_subset.mask)
            self._subsets[condition] = mask, subset
        return subset
