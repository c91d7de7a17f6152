"""Running the chunks of a build as Ray tasks."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from nearkin.compute.chunks import WorkerPool
from nearkin.compute.parallel import map_in_threads, split_range
from nearkin.distributed.ray_connection import connect, get_worker_nodes, load_ray, summarize_error
from nearkin.distributed.task_serialization import deserialize_task, serialize_task
from nearkin.errors import InputError, NearkinError, UnavailableError

_UNRESERVED_CPUS = 0.25
"""Left free on each node, so that a build can run beside the replicas of the version that it replaces."""
_MAX_CHUNKS_PER_THREAD = 4
"""In one task. More would save little overhead, and their results are buffered in the building process."""


class RayWorkerPool(WorkerPool):
    """The nodes of the Ray cluster at `address`. A task reserves a whole node, and Ray retries a lost one."""

    is_remote = True

    def __init__(self, address: str) -> None:
        connect(address)
        nodes = get_worker_nodes().values()
        if not nodes:
            raise UnavailableError("no node of the Ray cluster has a CPU; add one that has")
        self.memory = int(min(node.get("memory", 0) for node in nodes))
        cpus = min(node["CPU"] for node in nodes)
        self._node_count, self._threads_per_node = len(nodes), max(int(cpus), 1)
        make_remote = load_ray().remote(num_cpus=cpus - _UNRESERVED_CPUS, scheduling_strategy="SPREAD")
        self._remote_function = make_remote(_run_task)

    @property
    def thread_count(self) -> int:
        """The number of chunks that run concurrently."""
        return self._node_count * self._threads_per_node

    def map[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> Generator[R]:
        """Yield `function` of each task, in order, with a bounded number of results buffered."""
        ray, serialized_function = load_ray(), serialize_task(function)
        pending: deque[Any] = deque()
        try:
            for task in tasks:
                pending.append(self._remote_function.remote(serialized_function, task))
                if len(pending) > 2 * self._node_count:
                    yield ray.get(pending.popleft())
            while pending:
                yield ray.get(pending.popleft())
        except ray.exceptions.RayError as error:
            raise _convert_remote_error(error) from error
        finally:
            for reference in pending:
                with suppress(ray.exceptions.RayError):
                    ray.cancel(reference, force=True)

    def map_chunks[T, R](self, function: Callable[[T], R], chunks: Sequence[T]) -> Generator[R]:
        """Yield `function` of each chunk, in order. A task gets enough chunks for its node's threads."""
        chunks_per_thread = min(max(len(chunks) // self.thread_count, 1), _MAX_CHUNKS_PER_THREAD)
        batches = [
            chunks[part] for part in split_range(len(chunks), chunks_per_thread * self._threads_per_node)
        ]
        with closing(self.map(partial(map_in_threads, function), batches)) as batch_results:
            for results in batch_results:
                yield from results


def _run_task(serialized_function: bytes, task: object) -> object:
    return deserialize_task(serialized_function)(task)


def _convert_remote_error(error: Exception) -> Exception:
    """Return the error that the task would have raised in this process, if that one names the cause."""
    cause = getattr(error, "cause", None)
    if isinstance(cause, FileNotFoundError | ImportError):
        return InputError(
            f"a Ray node cannot run the build ({summarize_error(error)}); each needs this release of "
            "nearkin, and the gallery's directory at the same path"
        )
    if isinstance(cause, NearkinError | OSError | RuntimeError):
        return cause
    return UnavailableError(f"the Ray cluster could not finish the build: {summarize_error(error)}")
