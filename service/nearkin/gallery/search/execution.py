"""Running a planned search on prepared queries: search, score, select, and then present."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nearkin.compute.parallel import map_in_threads, split_for_threads
from nearkin.compute.vector_store import VectorStore, compute_raw_distance, get_vector
from nearkin.core import Doubles, Floats, Mask, ProgressCallback, ignore_progress
from nearkin.errors import InputError
from nearkin.gallery.search.graph_search import create_graph_search
from nearkin.gallery.search.hit_selection import Grouping, Selection
from nearkin.gallery.search.hits import SearchResults, present_arrays, present_results
from nearkin.gallery.search.plan import SearchPlan
from nearkin.gallery.search.verification import regroup_hits, verify_hits
from nearkin.gallery.snapshot import Snapshot
from nearkin.index.neighbour_index import RowSubset
from nearkin.kernels import kernel
from nearkin.models.search import Hit, IdArray
from nearkin.rerank.method import Method
from nearkin.rerank.queries import QueryBatch, Scores
from nearkin.rerank.selection import (
    TIERS,
    HitTable,
    add_original_fields,
    convert_raw_distance,
    create_empty_hits,
    list_tiers,
    select_hits,
    slice_page,
)

_SCAN_MARGIN = 32
"""A scan keeps this many rows beyond those it needs. They give the original rank of most promoted hits."""
_DEEPENING_FACTOR = 32
_MIN_CHUNK_QUERIES = 64
_MAX_CHUNK_QUERIES, _MAX_CHUNK_HITS = 256, 1_000_000
"""The most that one thread takes from a batch at a time."""


def run_search(snapshot: Snapshot, plan: SearchPlan, queries: QueryBatch) -> list[list[Hit]]:
    """Return the hits of each query."""
    return present_results(snapshot, find_hits(snapshot, plan, queries), plan.options.explain)


def run_batch_search(
    snapshot: Snapshot, plan: SearchPlan, queries: QueryBatch, progress: ProgressCallback
) -> list[list[Hit]]:
    """Return the hits of any number of queries, in bounded memory and on all CPUs."""
    parts = _map_chunks(lambda chunk: run_search(snapshot, plan, chunk), plan, queries, progress)
    return [hits for part in parts for hits in part]


def run_array_search(snapshot: Snapshot, plan: SearchPlan, queries: QueryBatch) -> tuple[Doubles, IdArray]:
    """Return the (queries, k) distances and ids of the hits, padded with infinity and None."""
    if len(queries) <= _MIN_CHUNK_QUERIES:
        table = find_hits(snapshot, plan, queries).table if len(queries) else create_empty_hits(0, 0)
    else:
        table = np.concatenate(
            _map_chunks(lambda chunk: find_hits(snapshot, plan, chunk).table, plan, queries)
        )
    return present_arrays(snapshot, table, plan.options.k)


def find_hits(snapshot: Snapshot, plan: SearchPlan, queries: QueryBatch) -> SearchResults:
    """Return the rows and distances of each query's hits."""
    if plan.verified_count:
        return _find_verified_hits(snapshot, plan, queries)
    excluded_count = queries.excluded_rows.shape[1]
    if excluded_count not in plan.graph_searches and not plan.options.exact:
        selection = create_selection(snapshot, plan)
        plan.graph_searches[excluded_count] = create_graph_search(
            snapshot.corpus, plan.method, selection, excluded_count
        )
    if graph_search := plan.graph_searches.get(excluded_count):
        return SearchResults(graph_search.run(queries), plan.method, queries, None)
    queries.exact = plan.options.exact
    return rank_queries(queries, plan.method, create_selection(snapshot, plan))


def create_selection(snapshot: Snapshot, plan: SearchPlan) -> Selection:
    """Evaluate the filter and the grouping of `plan`."""
    options, grouping = plan.options, None
    if options.group_by is not None:
        field_codes = snapshot.catalogue.get_field_codes(options.group_by)
        grouping = Grouping(field_codes, options.group_size, options.exclude_own_group)
    return Selection(
        options.offset,
        max(min(options.offset + options.k, snapshot.size), 1),
        snapshot.get_subset(plan.filter),
        math.inf if options.max_distance is None else options.max_distance,
        grouping,
        options.explain,
    )


def rank_queries(queries: QueryBatch, method: Method, selection: Selection) -> SearchResults:
    """Score `queries` with `method`, and select their hits."""
    start, stop, subset, grouping = selection.start, selection.stop, selection.subset, selection.grouping
    if grouping and grouping.exclude_own_group and not queries.details["item_count"].all():
        raise InputError("exclude_own_group requires a query by id or ids; a vector belongs to no group")
    if queries.is_exact and method.reranks and subset is queries.corpus.live_subset:
        queries.find_nearest(max(stop, method.required_neighbour_count) + _SCAN_MARGIN)
    scores = method.score(queries)

    if grouping or (scores.queries is not queries and selection.max_distance < math.inf):
        hits = create_empty_hits(len(queries), stop)
        for index in range(len(queries)):
            query_hits = _select_query_hits(queries, scores, index, method, selection)
            hits[index, : len(query_hits)] = query_hits
    else:
        hits = select_hits(scores, method.get_blend(), stop, subset, selection.max_distance)
    if start or grouping or hits.shape[1] != stop or stop > TIERS[0]:
        hits = slice_page(hits, start, stop)

    _add_original_fields(queries, hits, selection)
    if not method.reranks:
        hits["distance"] = hits["original_distance"]
        if not grouping and not selection.exact_ranks:
            hits["original_rank"] = np.arange(start + 1, start + 1 + hits.shape[1])
    return SearchResults(hits, method, queries, scores)


def _find_verified_hits(snapshot: Snapshot, plan: SearchPlan, queries: QueryBatch) -> SearchResults:
    """Verify the first hits of each query's ungrouped ranking, then group them and cut the page."""
    if plan.image_features is None and not queries.details["item_count"].all():
        raise InputError("geometric requires a query by image or by id; a vector has no local features")
    queries.exact = plan.options.exact
    selection, catalogue = create_selection(snapshot, plan), snapshot.catalogue
    start, stop, grouping = selection.start, selection.stop, selection.grouping
    depth = max(min(plan.verified_count, snapshot.size), 1)
    results = rank_queries(queries, plan.method, replace(selection, start=0, stop=depth, grouping=None))
    other_hits = create_empty_hits(len(queries), 0)
    if grouping or stop > max(start, depth):
        other_selection = replace(selection, start=0 if grouping else max(start, depth))
        other_hits = rank_queries(queries, plan.method, other_selection).table

    table, verifications = create_empty_hits(len(queries), max(stop - start, 0)), []
    for index in range(len(queries)):
        query_rows = queries.excluded_rows[index, : queries.details["item_count"][index]]
        views = list(map(catalogue.get_local_features, query_rows.tolist()))
        if plan.image_features is not None:
            views.append(plan.image_features)
        hits, outcomes = verify_hits(catalogue, views, results.table[index])
        if grouping:
            page = regroup_hits(grouping, hits, other_hits[index], stop, query_rows)[start:]
        else:
            page = np.concatenate([hits[start:stop], other_hits[index]])
        table[index, : len(page)] = page
        verifications.append(outcomes)
    return results._replace(table=table, verifications=verifications)


def _map_chunks[T](
    function: Callable[[QueryBatch], T],
    plan: SearchPlan,
    queries: QueryBatch,
    progress: ProgressCallback = ignore_progress,
) -> list[T]:
    """Apply `function` to consecutive chunks of `queries`, in threads."""
    max_size = min(_MAX_CHUNK_QUERIES, _MAX_CHUNK_HITS // (plan.options.offset + plan.options.k))
    chunks = split_for_threads(len(queries), max_size, min(max_size, _MIN_CHUNK_QUERIES))

    def report_progress(_: str, done_count: int, total_count: int) -> None:
        if done_count < total_count:
            progress("Searching", chunks[done_count].start, len(queries))

    results = map_in_threads(lambda chunk: function(queries.select(chunk)), chunks, report_progress)
    progress("Searching", len(queries), len(queries))
    return results


def _select_query_hits(
    queries: QueryBatch, scores: Scores, index: int, method: Method, selection: Selection
) -> HitTable:
    """Select the hits of the query at `index`, for the cases in which each query needs its own subsets."""
    subset, max_distance, details = selection.subset, selection.max_distance, queries.details[index]
    if scores.queries is not queries and max_distance < math.inf:
        # The limit applies to the distance from the unexpanded query, which `select_hits` does not compute.
        mask = _mask_near_rows(
            queries.vector_store, queries.vectors[index], details["vector_scale"], max_distance
        )
        subset = subset or queries.corpus.live_subset
        subset, max_distance = RowSubset(mask & subset.mask if subset else mask), math.inf

    def find_best(hit_count: int, rows: RowSubset | None) -> HitTable:
        hits = select_hits(scores.select_query(index), method.get_blend(), hit_count, rows, max_distance)
        return hits[0, :hit_count]

    if not selection.grouping:
        return find_best(selection.stop, subset)
    query_rows = queries.excluded_rows[index, : details["item_count"]]
    return selection.grouping.select_hits(find_best, selection.stop, subset, query_rows)


def _add_original_fields(queries: QueryBatch, hits: HitTable, selection: Selection) -> None:
    """Set each hit's distance and rank in the plain order of the unexpanded queries.

    An index gives the ranks of the rows that it was asked for. A scan is deepened until it gives them all.
    """
    depth = list_tiers(selection.stop, queries.is_exact)[-1]
    if not queries.is_exact:
        if depth <= TIERS[-1] and not selection.exact_ranks:
            nearest = queries.find_nearest(depth, 0, selection.subset)
            add_original_fields(queries, nearest, max(selection.stop, TIERS[0]), hits)
            return
        queries, depth = replace(queries, exact=True), max(depth, TIERS[-1])
    indexes, pending_hits = np.arange(len(hits)), hits
    while True:
        nearest = queries.find_nearest(depth, 0, selection.subset)
        unranked_count = add_original_fields(queries, nearest, nearest.shape[1], pending_hits)
        if pending_hits is not hits:
            hits[indexes] = pending_hits
        if not unranked_count:
            return
        pending = np.flatnonzero(
            ((pending_hits["original_rank"] == 0) & (pending_hits["row"] >= 0)).any(axis=1)
        )
        queries, indexes, pending_hits = queries.select(pending), indexes[pending], pending_hits[pending]
        depth = min(_DEEPENING_FACTOR * nearest.shape[1], queries.vector_store.row_count)


@kernel
def _mask_near_rows(
    vector_store: VectorStore, vector: Floats, vector_scale: float, max_distance: float
) -> Mask:
    mask = np.empty(len(vector_store.base) + len(vector_store.tail), np.bool_)
    for row in range(len(mask)):
        raw_distance = compute_raw_distance(vector, get_vector(vector_store, row), vector_store.is_l2)
        mask[row] = convert_raw_distance(vector_store, raw_distance, vector_scale) <= max_distance
    return mask
