"""Searching any FAISS index with the fixed parameters that calibration has chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import faiss
import numpy as np

from nearkin.compute.parallel import map_in_threads, split_for_threads
from nearkin.compute.ragged import Entries, RaggedArray
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats
from nearkin.index.calibration import ApproximateIndex, SearchParameters
from nearkin.index.faiss_api import (
    create_search_parameters,
    get_candidate_index,
    get_search_width,
    limit_faiss_threads,
)
from nearkin.index.flat import rescore_candidates
from nearkin.index.graph_refinement import refine_candidates
from nearkin.index.neighbour_index import RowSubset

_MAX_BATCH_SIZE = 16
"""From 20 queries, FAISS may use a matrix product, whose rounding would make results depend on the batch."""


@dataclass(frozen=True)
class FaissParameters(SearchParameters):
    """The search parameters of a `FaissIndex`."""

    search_width: int
    """`nprobe` for IVF, or `efSearch` for HNSW."""
    oversampling: float = 1.0
    """The number of candidates to rescore for each result, which compensates for lossy codes."""

    def count_candidates(self, result_count: int) -> int:
        """Return the number of candidates to rescore for `result_count` results."""
        return int(result_count * self.oversampling) + 4

    def count_expansions(self, depth: int) -> int:
        """Return the number of nearest candidates whose neighbours graph refinement visits."""
        return int(depth * self.oversampling) + 14


class FaissIndex(ApproximateIndex[FaissParameters]):
    """A FAISS index that the user named or imported, or the compact IVF index.

    With `knn_graph`, the neighbour lists of an unsharded gallery, candidates are refined along that graph.
    """

    def __init__(
        self,
        vectors: VectorStore,
        row_range: slice,
        faiss_index: faiss.Index,
        parameters: Sequence[FaissParameters],
        knn_graph: RaggedArray | None = None,
    ) -> None:
        super().__init__(vectors, row_range, faiss_index, parameters)
        self._knn_graph = knn_graph
        candidate_index = get_candidate_index(faiss_index)
        self._is_hnsw = isinstance(candidate_index, faiss.IndexHNSW)
        self._list_count = candidate_index.nlist if isinstance(candidate_index, faiss.IndexIVF) else 0
        self._native_parameters: dict[int, faiss.SearchParameters | None] = {}

    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        """See `NeighbourIndex.search`."""
        depth, parameters = self._plan_search(k, subset, exact)
        if parameters is None:
            return super().search(queries, k, extra, subset)
        if len(queries) <= _MAX_BATCH_SIZE:
            return self._search_batch(queries, k, extra, subset, depth, parameters)
        tables = map_in_threads(
            lambda chunk: self._search_batch(queries[chunk], k, extra, subset, depth, parameters),
            split_for_threads(len(queries), _MAX_BATCH_SIZE),
        )
        return np.concatenate(tables)

    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        """See `NeighbourIndex.estimate_cost`."""
        depth, parameters = self._plan_search(k, subset, exact)
        if parameters is None:
            return self.count_matches(subset)
        return self.estimate_search_cost(parameters, depth)

    def estimate_search_cost(self, parameters: FaissParameters, depth: int) -> float:
        """See `ApproximateIndex`. A code is at most a quarter of a vector, and is read sequentially."""
        cost = 2 * depth * parameters.oversampling
        if self._list_count:
            probed_fraction = min(parameters.search_width / self._list_count, 1)
            cost += self._list_count + probed_fraction * self.row_count / 3
        elif self._is_hnsw:
            cost += 16 * parameters.search_width
        else:
            cost += self.row_count / 3
        if self._knn_graph:
            # Refinement keeps its candidates sorted, at a quadratic cost.
            expansion_count = parameters.count_expansions(depth)
            cost += 20 * expansion_count + expansion_count**2 / 50
        return cost

    def get_initial_parameters(
        self, k: int, previous: FaissParameters | None, kth_distance: float
    ) -> FaissParameters:
        """Start from the index's own setting, which for an imported index is the user's choice."""
        if previous is None:
            return FaissParameters(k, max(get_search_width(self.faiss_index), 1))
        if self._knn_graph:
            # Refinement needs a fixed number of candidates, independent of k.
            return replace(
                previous, k=k, oversampling=max(round(previous.oversampling * previous.k / k, 2), 1.0)
            )
        return replace(previous, k=k)

    def list_next_parameters(
        self, parameters: FaissParameters, factor: float, for_far_queries: bool
    ) -> list[FaissParameters]:
        """Search more of the index, or rescore more candidates."""
        width, options = parameters.search_width, []
        if width < self._list_count or (self._is_hnsw and width < self.row_count):
            options.append(replace(parameters, search_width=int(width * factor) + 1))
        if parameters.k * parameters.oversampling < self.row_count:
            options.append(replace(parameters, oversampling=round(parameters.oversampling * factor, 2)))
        return options

    def _plan_search(
        self, k: int, subset: RowSubset | None, exact: bool
    ) -> tuple[int, FaissParameters | None]:
        """Return the search depth and its parameters, which are None for a scan."""
        if exact:
            return k, None
        if subset is None:
            return k, self.get_parameters(k)
        match_count = self.count_matches(subset)
        excluded_fraction = 1 - match_count / self.row_count
        padded_k = k + 3 * math.sqrt(k * excluded_fraction) * excluded_fraction
        depth = int(padded_k * self.row_count / max(match_count, 1))
        parameters = self.get_parameters(depth)
        if parameters and self.estimate_search_cost(parameters, depth) < match_count:
            return depth, parameters
        return depth, None

    def _search_batch(
        self,
        queries: Floats,
        k: int,
        extra: int,
        subset: RowSubset | None,
        depth: int,
        parameters: FaissParameters,
    ) -> Entries:
        """Search without `subset` to `depth`, and rescore the candidates that are in it.

        Only matches within the calibrated depth count, so the recall holds however they are distributed.
        A query with fewer than k of them is retried with the next parameters, and finally with a scan.
        """
        match_count = self.count_matches(subset)
        candidate_count = parameters.count_candidates(depth + extra * self.row_count // match_count)
        labels = self._find_candidates(queries, min(candidate_count, self.row_count), depth, parameters)
        is_match = labels >= 0
        if subset:
            is_match &= subset.mask[self.row_range][labels]
        is_rescored = is_match & (is_match.cumsum(axis=1) <= parameters.count_candidates(k + extra))
        candidate_rows = np.where(is_rescored, labels + self.row_range.start, -1)
        table = rescore_candidates(self.vectors, queries, candidate_rows, k + extra)
        is_incomplete = is_match[:, : parameters.count_candidates(parameters.k)].sum(axis=1) < k
        if not self.is_calibrating and is_incomplete.any():
            retried, deeper = queries[is_incomplete], self.get_parameters(parameters.k + 1)
            if deeper and self.estimate_search_cost(deeper, deeper.k) < match_count:
                table[is_incomplete] = self._search_batch(retried, k, extra, subset, deeper.k, deeper)
            else:
                table[is_incomplete] = super().search(retried, k, extra, subset)
        return table

    def _find_candidates(
        self, queries: Floats, candidate_count: int, depth: int, parameters: FaissParameters
    ) -> np.ndarray:
        """Return (queries, candidate_count) FAISS labels, nearest first and padded with −1."""
        width = parameters.search_width
        if width not in self._native_parameters:
            self._native_parameters[width] = create_search_parameters(self.faiss_index, width)
        native_parameters = self._native_parameters[width]
        with limit_faiss_threads(1):
            labels: np.ndarray = self.faiss_index.search(queries, candidate_count, params=native_parameters)[
                1
            ]
        if not self._knn_graph:
            return labels
        expansion_count = parameters.count_expansions(depth)
        return refine_candidates(self.vectors, self._knn_graph, queries, labels, expansion_count)["row"]
