"""Processing many rows in chunks, so that the same code runs in memory, out of core or on a cluster.

A step is a function of a slice of rows, and runs on one thread. To be sent to another machine, it must be a
`functools.partial` of a module-level function, and its large arrays must be memory-mapped: a gallery's own
arrays, and those that the runner has returned.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nearkin.compute.parallel import get_cpu_count, split_range, stream_in_threads
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, transpose_into
from nearkin.core import Offsets, ProgressCallback, ignore_progress

DEFAULT_CHUNK_ROWS = 8192
MAX_CHUNK_ROWS = 65_536
"""The largest chunk size that a step may request, which bounds the memory of a chunk."""
MIN_CHUNK_ROWS = 1024
"""Fewer rows than this do not repay the overhead of a thread."""


class WorkerPool:
    """Runs tasks on this process's threads. A subclass sends them to other machines."""

    is_remote = False
    memory: int | None = None
    """The bytes available to a task, if it runs on another machine."""

    @property
    def thread_count(self) -> int:
        """The number of chunks that run concurrently."""
        return get_cpu_count()

    def map[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> Generator[R]:
        """Yield `function` of each task, in order. Each task may use all CPUs of its machine."""
        yield from map(function, tasks)

    def map_chunks[T, R](self, function: Callable[[T], R], chunks: Sequence[T]) -> Generator[R]:
        """Yield `function` of each chunk, in order, with a bounded number of results buffered."""
        return stream_in_threads(function, chunks, max_pending=2 * get_cpu_count())


class ChunkRunner:
    """Runs steps chunk by chunk, and stores their results in memory. A subclass stores them in files."""

    def __init__(
        self, progress: ProgressCallback = ignore_progress, workers: WorkerPool | None = None
    ) -> None:
        self.progress, self.workers = progress, workers or WorkerPool()

    def split_rows(self, row_count: int, max_rows: int | None = None) -> list[slice]:
        """Split `row_count` rows into chunks of at most `max_rows`. Zero rows give one empty chunk."""
        rows_per_thread = max(math.ceil(row_count / self.workers.thread_count), MIN_CHUNK_ROWS)
        chunk_size = min(rows_per_thread, max_rows or DEFAULT_CHUNK_ROWS, MAX_CHUNK_ROWS)
        return split_range(row_count, chunk_size) or [slice(0, 0)]

    def run[R](
        self, step: str, function: Callable[[slice], R], row_count: int, max_rows: int | None = None
    ) -> Generator[R]:
        """Yield `function` of each chunk of `row_count` rows, and report it as a unit of `step`."""
        chunks = self.split_rows(row_count, max_rows)
        with closing(self.workers.map_chunks(function, chunks)) as results:
            for completed, result in enumerate(results, 1):
                self.progress(step, completed, len(chunks))
                yield result

    def compute_array(
        self,
        step: str,
        function: Callable[[slice], NDArray[Any]],
        row_count: int,
        max_rows: int | None = None,
    ) -> NDArray[Any]:
        """Run a step that returns an array for each chunk, and return their writable concatenation."""
        with closing(self.run(step, function, row_count, max_rows)) as blocks:
            first = next(blocks)
            return self._store_array((row_count, *first.shape[1:]), first.dtype, chain([first], blocks))

    def compute_lists(
        self, name: str, step: str, function: Callable[[slice], tuple[Offsets, Entries]], row_count: int
    ) -> RaggedArray:
        """Run a step that returns a list for each row, and return all lists. Their file name is `name`."""
        with closing(self.run(step, function, row_count)) as parts:
            return self._store_lists(name, parts)

    def transpose_lists(self, name: str, lists: RaggedArray, column_count: int) -> RaggedArray:
        """Return the inverted index of unpatched `lists`. A build stores it as `name`.

        It is computed in this process, since the entries of a chunk may belong to any column.
        """
        chunks = split_range(len(lists.items), DEFAULT_CHUNK_ROWS)
        blocks = (np.zeros(chunk.stop - chunk.start, ENTRY) for chunk in chunks)
        items = self._store_array(lists.items.shape, ENTRY, blocks)
        return self._store_lists(name, [(transpose_into(lists, column_count, items), items)])

    def share_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return `array` in a form that every worker can read without receiving a copy."""
        if not self.workers.is_remote:
            return array
        return self._store_array(array.shape, array.dtype, [array])

    def _store_array(
        self, shape: tuple[int, ...], dtype: DTypeLike, blocks: Iterable[NDArray[Any]]
    ) -> NDArray[Any]:
        array, start = np.empty(shape, dtype), 0
        for block in blocks:
            array[start : start + len(block)] = block
            start += len(block)
        return array

    def _store_lists(self, name: str, parts: Iterable[tuple[Offsets, Entries]]) -> RaggedArray:
        return RaggedArray.concatenate(list(parts))
