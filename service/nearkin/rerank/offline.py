"""Ranking the whole gallery for a known set of queries, as evaluation and `rerank_features` do."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nearkin.compute.parallel import map_in_threads, split_for_threads
from nearkin.compute.ragged import Entries, RaggedArray
from nearkin.compute.top_k import create_heaps, drain_heaps, push_block_rows
from nearkin.compute.vector_store import VectorStore, compute_raw_distances
from nearkin.core import Floats, ProgressCallback, Rows
from nearkin.index.flat import EXTRA_CANDIDATES, rescore_candidates
from nearkin.index.neighbour_index import RowSubset
from nearkin.rerank.corpus import Corpus
from nearkin.rerank.method import Method
from nearkin.rerank.methods.whole_gallery import GalleryMethod
from nearkin.rerank.queries import QueryBatch
from nearkin.rerank.reciprocal.joint_encoding import JointEncoding
from nearkin.rerank.reciprocal.neighbourhoods import (
    EncodingParameters,
    Neighbourhoods,
    build_neighbour_lists,
    get_list_width,
    get_nearest_others,
)
from nearkin.rerank.reciprocal.smoothing import smooth_vector_store


class OfflineCorpus(Corpus):
    """A corpus that builds encodings on demand: for any k1, k2 and smooth, and jointly with the queries."""

    def __init__(
        self,
        corpus: Corpus,
        queries: Floats | Rows,
        methods: Sequence[Method],
        progress: ProgressCallback,
        *,
        has_changes: bool = False,
        joint_cameras: Rows | None = None,
    ) -> None:
        """Wrap `corpus` for `methods`. With `has_changes`, writes have patched its stored lists.

        `joint_cameras` has the camera codes of the items and then of the queries, for the joint encoding.
        """
        stored = corpus.stored_neighbourhoods
        super().__init__(
            corpus.vector_store, corpus.index, corpus.live_subset, stored, corpus.precomputed_lists
        )
        self._queries, self._methods, self._progress = queries, methods, progress
        self._joint_cameras = joint_cameras
        self._reusable = None if has_changes else stored
        self._neighbourhoods = {stored.parameters: stored} if stored else {}
        self._graphs: dict[int, tuple[VectorStore, RaggedArray]] = {}
        self._joint_encodings: dict[tuple[int, int], JointEncoding] = {}

    def find_neighbours(self, rows: Rows, k: int) -> Entries:
        """Return each item's nearest other items, from the lists built here if they are long enough."""
        table = get_nearest_others(self._graphs[0][1], rows, k) if 0 in self._graphs else None
        return super().find_neighbours(rows, k) if table is None else table

    def get_neighbourhoods(self, parameters: EncodingParameters, use_cameras: bool) -> Neighbourhoods:
        """Return the gallery's encoding under `parameters`, and build it on first use."""
        self.validate_cameras(use_cameras)
        encoded = self._neighbourhoods.get(parameters)
        if encoded is None:
            encoded = Neighbourhoods.build(*self._get_graph(parameters.smooth), self.live_rows, parameters)
        if use_cameras and self.cameras is not None and encoded.cameras is None:
            encoded = encoded.with_cameras(self.cameras)
        self._neighbourhoods[parameters] = encoded
        return encoded

    def get_joint_encoding(self, k1: int, k2: int) -> JointEncoding:
        """Return the encoding of the gallery and all queries as one set, and build it on first use."""
        if (k1, k2) not in self._joint_encodings:
            self._joint_encodings[k1, k2] = JointEncoding(
                self.vector_store, self.live_rows, self._queries, k1, k2, self._progress, self._joint_cameras
            )
        return self._joint_encodings[k1, k2]

    def _get_graph(self, smooth: int) -> tuple[VectorStore, RaggedArray]:
        """Return the vectors under `smooth`, with neighbour lists that are long enough for all methods."""
        if smooth in self._graphs:
            return self._graphs[smooth]
        methods = [method for method in self._methods if isinstance(method, GalleryMethod)]
        width = get_list_width(max((method.k1 for method in methods if method.smooth == smooth), default=0))
        stored = self._reusable
        if stored and smooth == stored.parameters.smooth and width <= get_list_width(stored.parameters.k1):
            self._graphs[smooth] = stored.vector_store, stored.encoding.neighbours
        else:
            vector_store = self.vector_store
            if smooth:
                vector_store = smooth_vector_store(vector_store, self._get_graph(0)[1], smooth)
            lists = build_neighbour_lists(vector_store, self.live_rows, width, self._progress)
            self._graphs[smooth] = vector_store, lists
        return self._graphs[smooth]


@dataclass(slots=True, eq=False)
class DenseQueryBatch(QueryBatch):
    """Queries that keep their distances to all rows, so that one matrix product serves search and ranking."""

    exact: bool = True
    hidden_rows: Rows = field(default_factory=lambda: np.empty(0, np.int32))
    """Rows that are excluded from every ranking, but not from the neighbourhoods."""
    _distances: tuple[Floats, Floats] | None = field(default=None, init=False)

    def get_raw_distances(self) -> Floats:
        """Return the (queries, rows) raw distances. Deleted, excluded and hidden rows are at infinity."""
        return self._get_distances()[0]

    def _get_distances(self) -> tuple[Floats, Floats]:
        """Return `get_raw_distances`, and the raw distances to the hidden rows."""
        if self._distances is None:
            vector_store, live_subset = self.vector_store, self.corpus.live_subset
            matrix = np.empty((len(self), vector_store.row_count), np.float32)

            def fill_columns(rows: slice) -> None:
                vectors = vector_store.get_vectors(rows)
                compute_raw_distances(self.vectors, vectors, vector_store.is_l2, matrix[:, rows])

            blocks = split_for_threads(len(vector_store.base), 8192, 1024)
            if len(vector_store.tail):
                blocks.append(slice(len(vector_store.base), vector_store.row_count))
            map_in_threads(fill_columns, blocks)
            if live_subset:
                matrix[:, ~live_subset.mask] = np.inf
            np.put_along_axis(matrix, self.excluded_rows, np.inf, axis=1)
            self._distances = matrix, matrix.take(self.hidden_rows, axis=1)
            matrix[:, self.hidden_rows] = np.inf
        return self._distances

    def _search(self, k: int, extra: int, subset: RowSubset | None) -> Entries:
        matrix, hidden_distances = self._get_distances()
        heaps, owners = (
            create_heaps(len(self), k + extra + EXTRA_CANDIDATES),
            np.arange(len(self), dtype=np.int32),
        )
        push_block_rows(matrix, owners, np.arange(self.vector_store.row_count, dtype=np.int32), heaps)
        push_block_rows(hidden_distances, owners, self.hidden_rows, heaps)
        table = drain_heaps(heaps)
        candidates = np.where(table["value"] < np.inf, table["row"], -1)
        return rescore_candidates(self.vector_store, self.vectors, candidates, k + extra)
