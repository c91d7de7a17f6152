"""Running many searches at once. Searches with equal options share one plan and one call of the pipeline.

A response can be far larger than its request, so a batch is answered one window of queries at a time.
"""

import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

from nearkin import limits
from nearkin.compute.parallel import split_range
from nearkin.core import Floats
from nearkin.errors import LimitError, NearkinError
from nearkin.gallery.search.execution import find_hits
from nearkin.gallery.search.hits import serialize_results
from nearkin.gallery.search.plan import SearchPlan, plan_search
from nearkin.gallery.search.preparation import prepare_body_query, prepare_queries
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.base import decode_vector
from nearkin.models.search import QueryOptions, SearchBody, SearchOptions
from nearkin.rerank.queries import QueryBatch
from nearkin.rerank.settings import split_geometric
from nearkin.server.monitoring import Metrics

MAX_LIGHT_POOL = 128
"""Up to this many candidates, a re-ranking method takes about as long as the first stage."""
_WINDOW_COST = 2_560
_VERIFIED_HIT_COST = 100
_get_shared_options = attrgetter(
    *(SearchOptions.model_fields.keys() - QueryOptions.model_fields - {"filter"})
)


def get_batch_key(body: SearchBody) -> Hashable:
    """Return a key that is equal for searches that can share a plan and a `QueryBatch`."""
    if body.vectors is not None or body.ids is not None or body.unlike or body.text is not None:
        return id(body)
    # The repr of a filter distinguishes 1 from True, which equality does not.
    query_form = body.vector is None, body.id is None, body.camera is None
    return query_form, repr(body.filter), _get_shared_options(body)


def prepare_query_batch(snapshot: Snapshot, bodies: Sequence[SearchBody]) -> QueryBatch:
    """Prepare the queries of searches that have the same batch key."""
    first = bodies[0]
    if len(bodies) == 1:
        return prepare_body_query(snapshot, first)
    if first.vector is not None and first.id is None and first.camera is None:
        return prepare_queries(snapshot, [decode_vector(body.vector or "") for body in bodies])
    others = [prepare_body_query(snapshot, body) for body in bodies[1:]]
    return prepare_body_query(snapshot, first).concatenate(others)


def search_to_json(
    snapshot: Snapshot, plan: SearchPlan, queries: QueryBatch, metrics: Metrics
) -> list[bytes]:
    """Search, record the time of each stage, and return the JSON of each query's response."""
    start_time, earlier_seconds = time.perf_counter(), queries.timing.first_stage
    responses = serialize_results(snapshot, find_hits(snapshot, plan, queries), plan.options.explain)
    total_seconds, query_count = time.perf_counter() - start_time, len(responses)
    first_stage_seconds = queries.timing.first_stage - earlier_seconds
    metrics.first_stage.observe(first_stage_seconds / query_count, query_count)
    metrics.rerank.observe((total_seconds - first_stage_seconds) / query_count, query_count)
    return responses


def search_requests(
    snapshot: Snapshot, bodies: Sequence[SearchBody], metrics: Metrics
) -> Iterator[list[bytes]]:
    """Yield the responses of a batch window by window, and an empty list wherever the caller may pause.

    An invalid query raises before the first response.
    """
    first_index_by_key: dict[Hashable, int] = {}
    # A group is identified by the index of its first search, whose options stand for all of them.
    groups = [first_index_by_key.setdefault(get_batch_key(body), index) for index, body in enumerate(bodies)]
    group_sizes = Counter(groups)
    _validate_hit_count([(bodies[group], size) for group, size in group_sizes.items()], snapshot.size)
    try:
        costs = {group: _estimate_cost(snapshot, bodies[group]) for group in group_sizes}
        windows = _split_windows([costs[group] for group in groups])
        for window in windows[1:]:
            for _ in _prepare_window(snapshot, bodies, groups, window):
                yield []
        for window in windows:
            responses: dict[int, bytes] = {}
            for indices, plan, queries in _prepare_window(snapshot, bodies, groups, window):
                responses.update(zip(indices, search_to_json(snapshot, plan, queries, metrics), strict=True))
                yield []
            yield [responses[index] for index in window]
    except NearkinError:
        _raise_first_error(snapshot, bodies, groups)
        raise


def search_vectors(
    snapshot: Snapshot, vectors: Floats, options: SearchOptions, metrics: Metrics
) -> Iterator[list[bytes]]:
    """Yield the responses for `vectors`, which share `options`, window by window."""
    _validate_hit_count([(options, len(vectors))], snapshot.size)
    plan, queries = plan_search(snapshot, options), prepare_queries(snapshot, vectors, options)
    for window in split_range(len(queries), max(_WINDOW_COST // _estimate_cost(snapshot, options), 1)):
        yield search_to_json(snapshot, plan, queries.select(window), metrics)


def _prepare_window(
    snapshot: Snapshot, bodies: Sequence[SearchBody], groups: list[int], window: range
) -> Iterator[tuple[list[int], SearchPlan, QueryBatch]]:
    """Yield the indices, the plan and the queries of each group in `window`."""
    indices_by_group: dict[int, list[int]] = {}
    for index in window:
        indices_by_group.setdefault(groups[index], []).append(index)
    for indices in indices_by_group.values():
        plan = plan_search(snapshot, bodies[indices[0]])
        snapshot.get_subset(plan.filter)  # Raises for a field that no item has.
        yield indices, plan, prepare_query_batch(snapshot, [bodies[index] for index in indices])


def _raise_first_error(snapshot: Snapshot, bodies: Sequence[SearchBody], groups: list[int]) -> None:
    """Raise the error of the first invalid query, with that query's index in the message."""
    for index in range(len(bodies)):
        try:
            next(_prepare_window(snapshot, bodies, groups, range(index, index + 1)))
        except NearkinError as error:
            raise type(error)(f"query {index}: {error}") from None


def _split_windows(costs: list[int]) -> list[range]:
    """Split a batch into ranges of about `_WINDOW_COST`, which bounds their time and memory."""
    windows, start, window_cost = [], 0, 0
    for index, cost in enumerate(costs):
        window_cost += cost
        if window_cost >= _WINDOW_COST or index == len(costs) - 1:
            windows.append(range(start, index + 1))
            start, window_cost = index + 1, 0
    return windows


def _estimate_cost(snapshot: Snapshot, options: SearchOptions) -> int:
    """Estimate the time and memory of one query, in units of one hit without re-ranking."""
    cost = max(options.offset + options.k, 10)
    if options.explain or options.group_by:
        cost *= 10
    rerank, verified_count = split_geometric(options.rerank)
    cost += _VERIFIED_HIT_COST * verified_count
    pool_size = snapshot.get_search_method(rerank).required_neighbour_count
    if pool_size > MAX_LIGHT_POOL:
        cost += pool_size
    return cost


def _validate_hit_count(searches: Sequence[tuple[SearchOptions, int]], gallery_size: int) -> None:
    """Reject a batch that requests too many hits. `searches` pairs options with their number of queries."""
    total_hits = explained_hits = verified_hits = 0
    for options, query_count in searches:
        hit_count = query_count * min(options.k + options.offset, gallery_size)
        total_hits += hit_count
        explained_hits += hit_count * options.explain
        verified_hits += query_count * min(split_geometric(options.rerank)[1], gallery_size)
    for name, hit_count, limit in (
        ("hits", total_hits, limits.BATCH_HITS),
        ("explained hits", explained_hits, limits.BATCH_EXPLAINED),
        ("verified hits", verified_hits, limits.BATCH_EXPLAINED),
    ):
        if hit_count > limit:
            raise LimitError(f"the batch requests {hit_count} {name}; the limit is {limit}, so split it")
