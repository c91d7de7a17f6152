"""`HnswIndex`: planning searches of the automatic index, and linking added rows into it."""

import copy
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import faiss
import numpy as np
import xxhash

from nearkin.compute.box import Box
from nearkin.compute.parallel import map_in_threads, split_for_threads
from nearkin.compute.ragged import ENTRY, Entries
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, Rows
from nearkin.index.calibration import ApproximateIndex, SearchParameters
from nearkin.index.hnsw.beam_search import (
    SearchRule,
    create_graph_box,
    create_plan,
    get_workspace,
    search_queries,
)
from nearkin.index.hnsw.graph import LINK_COUNT, Graph, select_links
from nearkin.index.hnsw.quantization import encode_added_rows
from nearkin.index.neighbour_index import NO_MASK, RowSubset

_MIN_MARGIN = 0.22
"""The margin at which calibration starts, for k = 10. It keeps queries from another domain above 0.95."""
_EASY_QUERY_MARGIN = 0.08
"""The margin of a query whose neighbours are much nearer than those of the calibration queries."""
_MAX_EASY_DEPTH, _MIN_DEEP_MARGIN_RATIO = 32, 0.8
"""A deeper search reaches past the query's group. Near results then indicate a dense region, not an easy
query, and the margin keeps at least this fraction."""
_MAX_MARGIN = 8.0
_MAX_FAR_MARGIN = 1.0
"""A wider margin for far queries would make every unknown identity scan a large gallery."""
_LINK_SEARCHES = (10, 32), (128, 128), (512, 512)
"""The k and the number of candidates of the searches for the links of an added row."""
_MIN_LINKS = 6
"""An added row with fewer links has only clusters of near-duplicates as candidates, and searches deeper."""
_MIN_QUERIES_PER_THREAD = 256
_MAX_CACHED_PLANS = 16
_MAX_COPIED_BYTES = 16 << 20
"""If all codes take more, they exceed the CPU cache, and a scan reads scattered ones at a third of the speed.
A plan then copies those of a filter's rows, up to this size."""
_NO_ROWS = np.empty(0, np.int32)

# The time for one row beyond reading its bytes, as an equivalent number of bytes.
_EXACT_OVERHEAD = 200
_SCAN_OVERHEAD = 80
_VISIT_OVERHEAD = 800


@dataclass(frozen=True)
class HnswParameters(SearchParameters):
    """The search parameters of an `HnswIndex`. `SearchRule` defines them."""

    margin: float
    decay_start: float = 1.0
    reference_distance: float = 0.0
    residual_margin: float = 0.12

    @property
    def long_search_margin(self) -> float:
        """The margin that would stop a long search at the same point, with a `decay_start` of 1."""
        return self.margin * math.sqrt(self.decay_start)

    def scale_to_depth(self, k: int) -> HnswParameters:
        """Return parameters with about the same recall for another `k`. A deeper search needs less margin."""
        return replace(self, k=k, margin=round(self.margin * (self.k / k) ** 0.25, 3))


class HnswIndex(ApproximateIndex[HnswParameters]):
    """The automatic index. A search traverses its graph, or scans its codes where that is cheaper."""

    is_adaptive = True

    def __init__(
        self,
        vectors: VectorStore,
        row_range: slice,
        faiss_index: faiss.Index,
        parameters: Sequence[HnswParameters],
    ) -> None:
        super().__init__(vectors, row_range, faiss_index, parameters)
        self._graph = Graph.from_faiss(faiss_index, vectors.with_vectors(vectors.get_vectors(row_range)))
        self._graph_box = create_graph_box(self._graph)
        self._plans: dict[tuple[int, RowSubset | None], Box] = {}
        # Versions of a gallery share the edges of their added rows. These fields track them.
        self._link_lock = threading.Lock()
        self._linked_row_count = self.row_count
        self._last_duplicates: dict[bytes, int] = {}

    def __copy__(self) -> Self:
        index = object.__new__(type(self))
        index.__dict__.update(self.__dict__, _plans={})
        return index

    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        """See `NeighbourIndex.search`."""
        if exact:
            return super().search(queries, k, extra, subset)
        plan, table = self._get_plan(k, subset), np.empty((len(queries), k + extra), ENTRY)

        def search_chunk(chunk: slice) -> None:
            search_queries(plan, queries[chunk], get_workspace(self.row_count), table[chunk])

        if len(queries) <= _MIN_QUERIES_PER_THREAD:
            search_queries(plan, queries, get_workspace(self.row_count), table)
        else:
            map_in_threads(search_chunk, split_for_threads(len(queries), _MIN_QUERIES_PER_THREAD))
        if self.row_range.start:
            rows = table["row"]
            np.add(rows, self.row_range.start, out=rows, where=rows >= 0)
        return table

    def get_kernel_plan(self, k: int, extra: int = 0, subset: RowSubset | None = None) -> Box | None:
        """See `NeighbourIndex.get_kernel_plan`. The kernel takes `extra` from the length of its output."""
        return None if self.row_range.start else self._get_plan(k, subset)

    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        """See `NeighbourIndex.estimate_cost`."""
        match_count = self.count_matches(subset)
        if exact:
            return match_count
        depth = self._estimate_depth(k, match_count)
        parameters, scan_cost = self.get_parameters(depth), self._get_row_costs()[0] * match_count
        if parameters is None:
            return scan_cost + k
        return min(self._estimate_traversal_cost(parameters, depth), scan_cost) + k

    def estimate_search_cost(self, parameters: HnswParameters, depth: int) -> float:
        """See `ApproximateIndex`. A hard query costs several times as much."""
        rescored_count = depth * (1 + (parameters.residual_margin / 0.2) ** 2)
        return self._estimate_traversal_cost(parameters, depth) + rescored_count

    def get_initial_parameters(
        self, k: int, previous: HnswParameters | None, kth_distance: float
    ) -> HnswParameters:
        """See `ApproximateIndex`. Under `ip`, estimates of different queries are not comparable."""
        reference_distance = 0.0
        if self.vectors.is_l2:
            reference_distance = kth_distance
        elif self.vectors.is_normalized:
            reference_distance = max(2 + 2 * kth_distance, 0.0)
        parameters = previous or HnswParameters(10, _MIN_MARGIN)
        return replace(parameters.scale_to_depth(k), reference_distance=reference_distance)

    def list_next_parameters(
        self, parameters: HnswParameters, factor: float, for_far_queries: bool
    ) -> list[HnswParameters]:
        """Widen the margin, delay its decay, or rescore more candidates."""
        options = []
        if parameters.long_search_margin * factor <= (_MAX_FAR_MARGIN if for_far_queries else _MAX_MARGIN):
            options.append(replace(parameters, margin=round(parameters.margin * factor, 3)))
            options.append(replace(parameters, decay_start=round(parameters.decay_start * factor**2, 2)))
        if self._graph.codes.residual_rms and parameters.residual_margin < 1 and not for_far_queries:
            options.append(replace(parameters, residual_margin=round(parameters.residual_margin * factor, 3)))
        return options

    def with_added_rows(self, vectors: VectorStore) -> HnswIndex:
        """Return an index that also finds the rows of `vectors.tail`. This one does not change."""
        with self._link_lock:
            graph = self._graph = self._graph.with_vectors(vectors)
            graph_box, first_row = create_graph_box(graph), self._linked_row_count
            encode_added_rows(graph.codes, first_row, vectors.tail[first_row - len(vectors.base) :].copy())
            for row in range(first_row, vectors.row_count):
                graph.link_added_row(row, self._select_added_links(vectors, graph_box, row))
                self._linked_row_count = row + 1
        index = copy.copy(self)
        index.vectors, index.row_range = vectors, slice(0, vectors.row_count)
        index.row_count, index._graph_box = vectors.row_count, graph_box
        return index

    def _select_added_links(self, vectors: VectorStore, graph_box: Box, row: int) -> Rows:
        """Select the links of an added row among the earlier rows, deleted or not.

        The links then depend only on the order of the rows, so every process computes the same. A duplicate
        of an added row links only to the previous one, or the first would collect all their edges.
        """
        query = vectors.copy_vector(row)[None]
        digest = xxhash.xxh3_128_digest(query.data)
        duplicate_row, self._last_duplicates[digest] = self._last_duplicates.get(digest, row), row
        if duplicate_row < row:
            return np.array([duplicate_row] + [-1] * (LINK_COUNT - 1), np.int32)
        for k, candidate_count in _LINK_SEARCHES:
            margin = self.parameters[0].scale_to_depth(k).margin
            rule = SearchRule(k, row, margin, margin, 0.0, 1.0, 0.0, self._count_max_visits(row), 0)
            plan = create_plan(graph_box, tuple(rule), NO_MASK, _NO_ROWS, False)
            candidates = np.empty((1, candidate_count), ENTRY)
            search_queries(plan, query, get_workspace(row), candidates)
            links: Rows = select_links(vectors, row, candidates)[0]
            if links[_MIN_LINKS - 1] >= 0:
                break
        return links

    def _get_plan(self, k: int, subset: RowSubset | None) -> Box:
        plan = self._plans.get((k, subset))
        if plan is None:
            if len(self._plans) >= _MAX_CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[k, subset] = self._create_plan(k, subset and subset.slice_rows(self.row_range))
        return plan

    def _create_plan(self, k: int, subset: RowSubset | None) -> Box:
        """Return a boxed `SearchPlan`. The rows of `subset` are numbered from this shard's first."""
        match_count = subset.count if subset else self.row_count
        # Recall was calibrated for the first parameters' k, and a shallower search would fall below it.
        k = max(int(k), self.parameters[0].k)
        depth = self._estimate_depth(k, match_count)
        parameters = self.get_parameters(depth)
        max_visits = self._count_max_visits(match_count)
        if parameters is None or (
            self._count_planned_visits(parameters, depth) >= max_visits and not self.is_calibrating
        ):
            max_visits = 0
        parameters = (parameters or self.parameters[-1]).scale_to_depth(depth if max_visits else k)
        # A filter may exclude a query's whole group. The query then needs the margin of a far query for k.
        unfiltered = (self.get_parameters(k) or parameters).scale_to_depth(k)
        long_search_margin = max(parameters.long_search_margin, unfiltered.long_search_margin)
        min_margin = min(_EASY_QUERY_MARGIN, parameters.margin)
        if depth > _MAX_EASY_DEPTH:
            min_margin = max(min_margin, _MIN_DEEP_MARGIN_RATIO * parameters.margin)
        rule = SearchRule(
            k=k,
            row_count=self.row_count,
            margin=parameters.margin,
            min_margin=min_margin,
            reference_distance=float(parameters.reference_distance),
            decay_start=(long_search_margin / parameters.margin) ** 2,
            residual_margin=float(unfiltered.residual_margin),
            max_visits=max_visits,
            max_skipped=2 * self.parameters[-1].k,
        )
        mask = subset.mask if subset else NO_MASK
        scan_rows = subset.rows if subset and not max_visits else _NO_ROWS
        values = self._graph.codes.values
        copies_codes = len(scan_rows) * values.shape[1] <= _MAX_COPIED_BYTES < values.nbytes
        return create_plan(self._graph_box, tuple(rule), mask, scan_rows, copies_codes)

    def _estimate_depth(self, k: int, match_count: int) -> int:
        """Return the expected rank of the k-th match among all rows."""
        return k * self.row_count // max(match_count, 1)

    def _count_visits(self, parameters: HnswParameters, depth: int) -> float:
        """Estimate the number of rows that a search for the `depth` nearest visits."""
        return 1000 * math.sqrt(parameters.margin * parameters.long_search_margin) + 14 * depth

    def _count_planned_visits(self, parameters: HnswParameters, depth: int) -> float:
        """Return `_count_visits`, or more if calibration needed long searches, and so delayed the decay."""
        return max(self._count_visits(parameters, depth), 100 * parameters.decay_start)

    def _count_max_visits(self, match_count: int) -> int:
        """Return the number of visits that cost as much as a scan of `match_count` rows."""
        scan_cost, visit_cost = self._get_row_costs()
        return int(match_count * scan_cost / visit_cost)

    def _estimate_traversal_cost(self, parameters: HnswParameters, depth: int) -> float:
        return self._get_row_costs()[1] * self._count_visits(parameters, depth)

    def _get_row_costs(self) -> tuple[float, float]:
        """Return the cost of scanning and of visiting one row."""
        code_size, exact_cost = len(self._graph.codes.steps), 4 * self.vectors.dimension + _EXACT_OVERHEAD
        return (code_size + _SCAN_OVERHEAD) / exact_cost, (code_size + _VISIT_OVERHEAD) / exact_cost
