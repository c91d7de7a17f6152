"""Thread pools whose threads use one BLAS thread each.

Matrix products and the kernels between them then both use every CPU.
"""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from nearkin.compute.cgroups import get_cpu_limit
from nearkin.core import ProgressCallback, ignore_progress

_thread_state = threading.local()


class _BlasLimit:
    """The reference-counted, process-wide limit of one BLAS thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._limiter: Any = None

    def acquire(self) -> None:
        with self._lock:
            if self._limiter is None:
                self._limiter = _get_blas_controller().limit(limits=1)
            self._reference_count += 1

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._limiter.restore_original_limits()
                self._limiter = None

    def reset_after_fork(self) -> None:
        """Discard the references of the parent's threads, one of which may have held the lock."""
        self._lock, self._reference_count = threading.Lock(), 0


_blas_limit = _BlasLimit()
os.register_at_fork(after_in_child=_blas_limit.reset_after_fork)


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, under its affinity and its cgroup quotas."""
    return math.ceil(min(os.process_cpu_count() or 1, get_cpu_limit()))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run each matrix product of this process on its calling thread only."""
    _blas_limit.acquire()
    try:
        yield
    finally:
        _blas_limit.release()


def split_range(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into nearly equal slices of at most `max_size`."""
    chunk_count = math.ceil(count / max(max_size, 1))
    return [slice(count * i // chunk_count, count * (i + 1) // chunk_count) for i in range(chunk_count)]


def split_for_threads(count: int, max_size: int, min_size: int = 1) -> list[slice]:
    """Split `range(count)` into slices of at most `max_size`: one for each CPU, if each gets `min_size`."""
    return split_range(count, min(max_size, max(min_size, math.ceil(count / get_cpu_count()))))


def map_in_threads[T, R](
    function: Callable[[T], R],
    tasks: Sequence[T],
    progress: ProgressCallback = ignore_progress,
    step: str = "",
) -> list[R]:
    """Return `function` of each task, in order, and report each to `progress` as a unit of `step`.

    A nested call runs on the calling thread.
    """
    if _should_run_serially(tasks):
        return [function(task) for task in tasks]
    results = []
    with closing(stream_in_threads(function, tasks, max_pending=len(tasks))) as stream:
        for result in stream:
            results.append(result)
            progress(step, len(results), len(tasks))
    return results


def stream_in_threads[T, R](function: Callable[[T], R], tasks: Sequence[T], max_pending: int) -> Generator[R]:
    """Yield `function` of each task, in order, with at most `max_pending` results buffered.

    The caller must close the generator.
    """
    if _should_run_serially(tasks):
        yield from map(function, tasks)
        return
    pool = ThreadPoolExecutor(min(get_cpu_count(), len(tasks)), initializer=_mark_as_pool_thread)
    pending: deque[Future[R]] = deque()
    with limit_blas_threads():
        try:
            for task in tasks:
                pending.append(pool.submit(function, task))
                if len(pending) > max_pending:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _should_run_serially(tasks: Sized) -> bool:
    return len(tasks) <= 1 or getattr(_thread_state, "is_pool_thread", False)


def _mark_as_pool_thread() -> None:
    _thread_state.is_pool_thread = True
