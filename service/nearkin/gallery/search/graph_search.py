"""The common search in one kernel call: graph search, scoring and selection for each query of a batch.

It composes the kernels that `execution.rank_queries` calls one at a time, and gives the same hits. It applies
to the methods `gallery` and `none` on the automatic index, for the first two tiers of the ranking.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin import limits
from nearkin.compute.box import Box
from nearkin.compute.ragged import ENTRY, Entries
from nearkin.core import Floats, Mask, Offsets, Rows
from nearkin.gallery.search.hit_selection import Selection
from nearkin.index.hnsw.beam_search import get_workspace, search_graph
from nearkin.index.neighbour_index import NO_MASK, RowSubset
from nearkin.kernels import bind_kernel, internal_kernel, kernel, load_numba
from nearkin.rerank.corpus import Corpus
from nearkin.rerank.method import Method
from nearkin.rerank.methods.whole_gallery import GalleryMethod
from nearkin.rerank.queries import QueryBatch, remove_rows, widen_search
from nearkin.rerank.reciprocal.neighbourhoods import get_list_width
from nearkin.rerank.reciprocal.query_encoding import ScoringBuffers, get_scoring_buffers, score_query
from nearkin.rerank.scores import Blend
from nearkin.rerank.selection import (
    HIT,
    TIERS,
    HitTable,
    convert_raw_distance,
    list_tiers,
    look_up_ranks,
    scale_blend,
    select_tier,
    sort_hits,
)

_MAX_HIT_COUNT = TIERS[1]
_CLOCK_MONOTONIC = time.CLOCK_MONOTONIC

_types = load_numba().types
_clock_gettime = _types.ExternalFunction("clock_gettime", _types.int32(_types.int32, _types.intp))


class _Program(NamedTuple):
    """The steps of a search. Step 0 finds the nearest rows for scoring, and step i fills tier i."""

    index_plans: tuple[Box, Box, Box]
    widths: tuple[int, int, int]
    """The rows that each step searches for, or 0 if it uses those of the previous step."""
    tier_ends: tuple[int, int, int]
    step_count: int
    scoring_context: Box
    reranks: bool
    blend: Blend
    mask: Mask


class _Buffers(NamedTuple):
    """One thread's working memory."""

    scoring: ScoringBuffers
    workspace: Offsets
    nearest: Entries
    tiers: HitTable
    timespec: Offsets


class _ThreadState(threading.local):
    """This thread's boxed `_Buffers`, and the number of rows that they suffice for."""

    buffers: Box
    row_count = -1

    def allocate_buffers(self, row_count: int) -> None:
        nearest = np.empty(max(get_list_width(limits.K1), _MAX_HIT_COUNT) + 1, ENTRY)
        tiers, timespec = np.empty(_MAX_HIT_COUNT, HIT), np.zeros(2, np.int64)
        buffers = _Buffers(get_scoring_buffers(row_count), get_workspace(row_count), nearest, tiers, timespec)
        self.buffers, self.row_count = _box_buffers(buffers), row_count


_thread_state = _ThreadState()


@dataclass(frozen=True, slots=True)
class GraphSearch:
    """A search of one corpus with fixed options, ready to run on any batch of queries."""

    program: Box
    row_count: int
    start: int
    page_size: int
    max_distance: float

    def run(self, queries: QueryBatch) -> HitTable:
        """Return each query's hits."""
        hits = np.empty((len(queries.vectors), self.page_size), HIT)
        queries.timing.first_stage += _search_queries(*self._list_arguments(queries, hits))
        return hits

    def bind(self, queries: QueryBatch, hits: HitTable) -> Callable[[], float]:
        """Return a function for this thread that fills `hits` for the current content of `queries`."""
        return bind_kernel(_search_queries, *self._list_arguments(queries, hits))

    def _list_arguments(self, queries: QueryBatch, hits: HitTable) -> tuple[Any, ...]:
        if _thread_state.row_count < self.row_count:
            _thread_state.allocate_buffers(self.row_count + self.row_count // 4)
        arrays = queries.vectors, queries.details, queries.excluded_rows
        return self.program, _thread_state.buffers, *arrays, self.start, self.max_distance, hits


def create_graph_search(
    corpus: Corpus, method: Method, selection: Selection, excluded_count: int
) -> GraphSearch | None:
    """Return the search for queries that exclude `excluded_count` rows, if one kernel call can run it."""
    subset = selection.subset
    if method.reranks and (not isinstance(method, GalleryMethod) or method.changes_queries):
        return None
    if selection.grouping or selection.exact_ranks or selection.stop > _MAX_HIT_COUNT or excluded_count > 1:
        return None
    if corpus.index.get_kernel_plan(TIERS[0], 0, subset) is None:
        return None
    tiers = tuple(list_tiers(selection.stop, is_exact=False))
    program = corpus.get_cached(
        (method, subset, tiers, excluded_count),
        lambda: _create_program(corpus, method, subset, tiers, excluded_count),
    )
    page_size = max(selection.stop - selection.start, 0)
    return GraphSearch(
        program, corpus.vector_store.row_count, selection.start, page_size, selection.max_distance
    )


def _create_program(
    corpus: Corpus, method: Method, subset: RowSubset | None, tiers: tuple[int, ...], excluded_count: int
) -> Box:
    """Return the boxed `_Program`. Its searches are those that `QueryBatch.find_nearest` would run."""
    assert corpus.stored_neighbourhoods is not None
    if isinstance(method, GalleryMethod):
        encoder = method.get_encoder(corpus)
        searches = [(encoder.search_k, encoder.search_extra, corpus.live_subset)]
    else:
        # The kernel has one signature, so it gets a scoring context that it does not read.
        encoder = GalleryMethod(**corpus.stored_neighbourhoods.parameters._asdict()).get_encoder(corpus)
        searches = [(0, 0, subset)]
    searched_k = searches[0][0] if subset is corpus.live_subset else 0
    for tier_end in (*tiers, 0)[:2]:
        searches.append((tier_end if tier_end > searched_k else 0, 0, subset))
    plans, widths = [], []
    for k, extra, rows in searches:
        widened_k, widened_extra = widen_search(k, extra, excluded_count)
        plans.append(corpus.index.get_kernel_plan(widened_k or TIERS[0], widened_extra, rows))
        widths.append(widened_k + widened_extra if k else 0)
    steps = tuple(widths), (0, *tiers, 0)[:3], 1 + len(tiers)
    mask = subset.mask if subset else NO_MASK
    arguments = *plans, steps, encoder.context, method.reranks, tuple(method.get_blend()), mask
    return _box_program(*arguments)  # type: ignore[arg-type]


@kernel
def _box_program(
    scoring_plan: Box,
    first_plan: Box,
    second_plan: Box,
    steps: tuple[tuple[int, int, int], tuple[int, int, int], int],
    scoring_context: Box,
    reranks: bool,
    blend: tuple[float, float, float, float],
    mask: Mask,
) -> Box:
    index_plans = scoring_plan, first_plan, second_plan
    return Box(
        _Program(index_plans, steps[0], steps[1], steps[2], scoring_context, reranks, Blend(*blend), mask)
    )


@kernel
def _box_buffers(buffers: _Buffers) -> Box:
    return Box(buffers)


@internal_kernel
def _read_clock(timespec: Offsets) -> float:
    """Return the monotonic clock in seconds. Python's clocks are not available in a kernel."""
    _clock_gettime(_CLOCK_MONOTONIC, timespec.ctypes.data)
    return float(timespec[0] + 1e-9 * timespec[1])


@kernel
def _search_queries(
    program_box: Box,
    buffers_box: Box,
    vectors: Floats,
    details: NDArray[np.void],
    excluded_rows: Rows,
    start: int,
    max_distance: float,
    hits: HitTable,
) -> float:
    """Fill `hits` with each query's ranking from `start` on. Return the seconds spent in graph search."""
    program, buffers = program_box.value, buffers_box.value
    context, slots, search_seconds = program.scoring_context.value, buffers.scoring.sums, 0.0
    vector_store, stop = program.index_plans[0].value.graph.vectors, start + hits.shape[1]
    for i in range(len(vectors)):
        vector, vector_scale = vectors[i], details[i].vector_scale
        nearest, score_count, scale = buffers.nearest[:0], 0, 1.0
        for step in range(program.step_count):
            width = program.widths[step]
            if width:
                search_seconds -= _read_clock(buffers.timespec)
                search_graph(
                    program.index_plans[step].value, vector, buffers.workspace, buffers.nearest[:width]
                )
                search_seconds += _read_clock(buffers.timespec)
                remove_rows(buffers.nearest[:width], excluded_rows[i])
                nearest = buffers.nearest[: width - excluded_rows.shape[1]]
            if step:
                select_tier(
                    vector_store,
                    vector,
                    vector_scale,
                    excluded_rows[i],
                    nearest,
                    buffers.scoring.scores[:score_count],
                    scale_blend(program.blend, scale, 1.0),
                    program.mask,
                    max_distance,
                    buffers.tiers[: program.tier_ends[step]],
                    program.tier_ends[step - 1],
                    slots,
                )
            elif program.reranks:
                score_count, _, scale = score_query(
                    context, vector, details[i].row, details[i].camera, nearest, buffers.scoring
                )

        page = hits[i]
        for index in range(len(page)):
            page[index] = buffers.tiers[start + index]
        sort_hits(page)
        if program.reranks:
            look_up_ranks(nearest[: max(stop, TIERS[0])], page, slots)
        for index, hit in enumerate(page):
            hit.original_distance = convert_raw_distance(vector_store, hit.raw_distance, vector_scale)
            if not program.reranks:
                hit.distance, hit.original_rank = hit.original_distance, start + index + 1
    return search_seconds
