"""Where a request's work runs: light searches on the event loop, everything else in bounded thread queues.

Searches with equal options that arrive in one iteration of the loop, or during a scan, run as one batch.
No search ever waits for a batch to fill.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from nearkin import limits
from nearkin.gallery.filters import Filter
from nearkin.gallery.search.plan import SearchPlan, plan_search
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.search import SearchBody
from nearkin.server.error_responses import make_overload_error
from nearkin.server.monitoring import Metrics
from nearkin.server.workers.batching import (
    MAX_LIGHT_POOL,
    get_batch_key,
    prepare_query_batch,
    search_to_json,
)
from nearkin.warmup import is_compiling

MAX_LIGHT_VALUES = 1 << 24
"""The vector components that a request may read on the event loop. They take about a millisecond."""
_MAX_LIGHT_HITS = 100
_MAX_LIGHT_EXPLAINED_HITS = 20
_MAX_LIGHT_FILTER_RANGES = 32


class ThreadQueue:
    """A bounded queue with its own threads. Cancelling a request drops its work unless that has started."""

    def __init__(self, name: str, thread_count: int) -> None:
        self._name, self._executor = name, ThreadPoolExecutor(thread_count, name)
        self._request_count = 0

    async def run[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` in one of the threads. Raise 429 when the queue is full."""
        with self.reserve_slot():
            return await self.run_step(function)

    @contextmanager
    def reserve_slot(self, admitted: bool = False) -> Iterator[None]:
        """Reserve a slot for several steps. Raise 429 when the queue is full, unless `admitted`."""
        if self._request_count >= limits.QUEUED_SEARCHES and not admitted:
            raise make_overload_error(self._name)
        self._request_count += 1
        try:
            yield
        finally:
            self._request_count -= 1

    async def run_step[Result](self, function: Callable[[], Result]) -> Result:
        """Run one step of a request that holds a slot. Other requests run before its next step."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)


class ResultReceiver(Protocol):
    """The part of `asyncio.Future` through which a queued search is completed."""

    def cancelled(self) -> bool: ...

    def set_result(self, content: bytes, /) -> None: ...

    def set_exception(self, error: Exception, /) -> None: ...


@dataclass(slots=True)
class _Batch:
    """Queued searches that share a plan."""

    snapshot: Snapshot
    plan: SearchPlan
    bodies: list[SearchBody] = field(default_factory=list)
    receivers: list[ResultReceiver] = field(default_factory=list)


class SearchScheduler:
    """One worker's queues for searches, and for other work that must not block the event loop."""

    def __init__(self, metrics: Metrics) -> None:
        self.batches = ThreadQueue("batches", 1)
        self.parsing = ThreadQueue("large bodies", 1)
        self.writes = ThreadQueue("writes", 1)
        self._heavy_requests = ThreadQueue("heavy requests", 4)
        self._metrics = metrics
        self._light_batches: dict[Hashable, _Batch] = {}
        self._scan_batches: dict[Hashable, _Batch] = {}
        self._queued_count = 0
        self._scan_executor = ThreadPoolExecutor(1, "scan")
        self._scan_task: asyncio.Task[None] | None = None

    async def run_in_thread[Result](self, function: Callable[[], Result]) -> Result:
        """Run the work of one query or one image in a thread."""
        return await self._heavy_requests.run(function)

    def check_capacity(self) -> None:
        """Raise 429 when the queue of searches is full."""
        if self._queued_count >= limits.QUEUED_SEARCHES:
            raise make_overload_error("searches")

    async def search(self, snapshot: Snapshot, body: SearchBody) -> bytes:
        """Run one search, and return the JSON of its response."""
        future = asyncio.Future[bytes]()
        if self.try_submit(snapshot, body, future):
            return await future
        batch = _Batch(snapshot, plan_search(snapshot, body), [body])
        return (await self.run_in_thread(lambda: self._search_batch(batch)))[0]

    def try_submit(self, snapshot: Snapshot, body: SearchBody, receiver: ResultReceiver) -> bool:
        """Add a search to a batch. Return False for a heavy search, which must run alone."""
        self.check_capacity()
        key = snapshot, get_batch_key(body)
        batch = self._light_batches.get(key) or self._scan_batches.get(key) or self._open_batch(key, body)
        if not batch:
            return False
        batch.bodies.append(body)
        batch.receivers.append(receiver)
        self._queued_count += 1
        return True

    def run_light_batches(self) -> None:
        """Run the queued light searches now. Otherwise they run in the next iteration of the event loop."""
        batches, self._light_batches = self._light_batches, {}
        for batch in batches.values():
            self._queued_count -= len(batch.bodies)
            _deliver_outcomes(batch, self._compute_outcomes(batch))

    def _open_batch(self, key: tuple[Snapshot, Hashable], body: SearchBody) -> _Batch | None:
        if is_compiling():
            return None
        snapshot, batch_key = key
        plan, is_light = _plan_and_classify(snapshot, batch_key, body)
        batch = _Batch(snapshot, plan)
        if is_light:
            if not self._light_batches:
                asyncio.get_running_loop().call_soon(self.run_light_batches)
            self._light_batches[key] = batch
        elif _is_ranking_light(plan) and not plan.filter and (plan.options.exact or snapshot.index.is_exact):
            self._scan_batches[key] = batch
            self._scan_task = self._scan_task or asyncio.create_task(self._run_scan_batches())
        else:
            return None
        return batch

    async def _run_scan_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while self._scan_batches:
            batch = self._scan_batches.pop(next(iter(self._scan_batches)))
            self._queued_count -= len(batch.bodies)
            if not all(receiver.cancelled() for receiver in batch.receivers):
                outcomes = await loop.run_in_executor(self._scan_executor, self._compute_outcomes, batch)
                _deliver_outcomes(batch, outcomes)
        self._scan_task = None

    def _compute_outcomes(self, batch: _Batch) -> list[bytes | Exception]:
        """Return the JSON or the exception of each search, so that an invalid query fails alone."""
        try:
            return [*self._search_batch(batch)]
        except Exception as error:  # The request's own task raises it.
            if len(batch.bodies) == 1:
                return [error]
        return [
            self._compute_outcomes(_Batch(batch.snapshot, batch.plan, [body]))[0] for body in batch.bodies
        ]

    def _search_batch(self, batch: _Batch) -> list[bytes]:
        queries = prepare_query_batch(batch.snapshot, batch.bodies)
        return search_to_json(batch.snapshot, batch.plan, queries, self._metrics)


def _deliver_outcomes(batch: _Batch, outcomes: list[bytes | Exception]) -> None:
    for receiver, outcome in zip(batch.receivers, outcomes, strict=True):
        if receiver.cancelled():
            continue
        if isinstance(outcome, bytes):
            receiver.set_result(outcome)
        else:
            receiver.set_exception(outcome)


def _plan_and_classify(snapshot: Snapshot, batch_key: Hashable, body: SearchBody) -> tuple[SearchPlan, bool]:
    """Return a search's plan, and whether it is light. Both are cached for searches without a filter.

    The cache is the snapshot's, so that it keeps no outdated generation open.
    """
    cached: tuple[SearchPlan, bool] | None = snapshot.search_plans.get(batch_key)
    if cached and cached[0].catalogue is snapshot.catalogue:
        return cached
    plan = plan_search(snapshot, body)
    classified = plan, _is_ranking_light(plan) and _is_retrieval_light(snapshot, plan)
    if isinstance(batch_key, tuple) and not plan.filter:
        if len(snapshot.search_plans) >= snapshot.corpus.cache_capacity:
            snapshot.search_plans.clear()
        snapshot.search_plans[batch_key] = classified
    return classified


def _is_ranking_light(plan: SearchPlan) -> bool:
    options = plan.options
    max_hits = _MAX_LIGHT_EXPLAINED_HITS if options.explain else _MAX_LIGHT_HITS
    if options.offset + options.k > max_hits or options.group_by or plan.verified_count:
        return False
    return plan.method.required_neighbour_count <= MAX_LIGHT_POOL


def _is_retrieval_light(snapshot: Snapshot, plan: SearchPlan) -> bool:
    options = plan.options
    # `explain` scans the gallery for each hit's original rank.
    is_exact = options.exact or options.explain
    vector_count = snapshot.index.estimate_cost(options.offset + options.k, snapshot.live_subset, is_exact)
    if plan.filter:
        if not _is_indexed_filter(plan.filter):
            return False
        if subset := snapshot.get_subset(plan.filter):
            # In the worst case, every matching row is scanned.
            vector_count += subset.count_in_range(slice(0, snapshot.row_count))
    may_move_query = not plan.method.keeps_plain_order and plan.method is not snapshot.get_search_method(None)
    if options.max_distance is not None and may_move_query:
        vector_count += snapshot.row_count
    return vector_count * snapshot.dimension <= MAX_LIGHT_VALUES


def _is_indexed_filter(condition: Filter) -> bool:
    """Return whether a few index lookups evaluate the filter. Some operators read every id or value."""
    range_count = sum(len(part.ranges) for part in condition.walk())
    return not condition.requires_scan and range_count <= _MAX_LIGHT_FILTER_RANGES
