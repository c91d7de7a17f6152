"""Long jobs on a served gallery: running, queueing and cancelling them, and limiting compactions."""

import asyncio
import fcntl
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

import orjson
import xxhash
from pydantic import BaseModel

from nearkin import limits
from nearkin.core import ProgressCallback, ignore_progress
from nearkin.errors import InputError, NearkinError
from nearkin.gallery.build.resources import get_available_memory
from nearkin.local_gallery import Gallery, open_reader
from nearkin.processes import JobCrashedError, JobProcess, send_progress
from nearkin.server.error_responses import make_overload_error
from nearkin.server.logs import log_event
from nearkin.store.manifest import compute_fingerprint

type JobFunction = Callable[..., object]
"""Called with a gallery and the keyword argument `progress`."""

_PROGRESS_INTERVAL_SECONDS = 0.2
_SLOT_POLL_SECONDS = 0.1
_MIN_MEMORY_LIMIT_BYTES = 2 << 30


class CompactionSlots:
    """A semaphore of `CONCURRENT_COMPACTIONS` slots, shared by all workers through file locks.

    The operating system releases the slot of a worker that dies.
    """

    def __init__(self, runtime_directory: Path) -> None:
        self._directory = runtime_directory

    def try_acquire(self, gallery_directory: Path) -> ExitStack | None:
        """Return a slot to use in a `with` statement, or None if all are taken or this gallery has one."""
        digest = xxhash.xxh3_64_hexdigest(bytes(gallery_directory))
        with ExitStack() as locks:
            if gallery_lock := self._try_lock(f"gallery-{digest}"):
                locks.enter_context(gallery_lock)
                for index in range(limits.CONCURRENT_COMPACTIONS):
                    if slot_lock := self._try_lock(f"compaction-{index}"):
                        locks.enter_context(slot_lock)
                        return locks.pop_all()
        return None

    def _try_lock(self, name: str) -> IO[bytes] | None:
        file = (self._directory / f"{name}.lock").open("ab")
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        file.close()
        return None


class GalleryJob:
    """One call of a `JobFunction`. The `run_` methods block and return JSON; any thread may cancel them."""

    def __init__(self, function: JobFunction, progress: ProgressCallback = ignore_progress) -> None:
        self.progress = progress
        self._function = function
        self._cancelled = threading.Event()
        self._stop_process: Callable[[], None] | None = None
        self._throttled_progress = _throttle_progress(progress)

    def cancel(self) -> None:
        """Stop the job's process, or its thread at the next progress report."""
        self._cancelled.set()
        if stop_process := self._stop_process:
            stop_process()

    def run_in_thread(self, gallery: Gallery) -> bytes:
        """Run the function in the calling thread."""
        return _serialize_result(self._function(gallery, progress=self._report_progress))

    def run_in_process(self, gallery: Gallery, reads_uploads: bool) -> bytes:
        """Run the function in a background process that may use half of the available memory."""
        with JobProcess("job", background=True, max_memory_bytes=_compute_memory_limit()) as process:
            self._stop_process = process.kill
            return self._call_in_process(process, gallery, reads_uploads)

    def run_compaction(self, gallery: Gallery, slots: CompactionSlots, reads_uploads: bool) -> bytes:
        """Wait for a compaction slot, and run the function in a background process."""
        while not (slot := slots.try_acquire(gallery.path)):
            self._report_progress("Waiting for other compactions", 0, 0)
            time.sleep(_SLOT_POLL_SECONDS)
        return self.run_in_slot(gallery, slot, reads_uploads)

    def run_in_slot(self, gallery: Gallery, slot: ExitStack, reads_uploads: bool = False) -> bytes:
        """Run the function in a background process, and release `slot` after that process has exited.

        If it `reads_uploads`, it has the memory limit of `run_in_process`.
        """
        max_memory_bytes = _compute_memory_limit() if reads_uploads else None
        with slot, JobProcess("compaction", background=True, max_memory_bytes=max_memory_bytes) as process:
            self._stop_process = process.terminate  # SIGTERM lets it remove its unfinished generation.
            return self._call_in_process(process, gallery, reads_uploads)

    def _call_in_process(self, process: JobProcess, gallery: Gallery, reads_uploads: bool) -> bytes:
        self._raise_if_cancelled()
        fingerprint = compute_fingerprint(gallery.path, gallery.get_snapshot().manifest)
        try:
            # The process is closed first, so that it cannot write to the directory during the removal.
            with tempfile.TemporaryDirectory(prefix="nearkin-job-") as temporary_directory, process:
                call = partial(_open_and_run, self._function, gallery.path, fingerprint, temporary_directory)
                return process.call(call, self.progress)
        except JobCrashedError as error:
            self._raise_if_cancelled()
            log_event("error", "job crashed", cause=str(error), details=error.details)
            if reads_uploads:
                raise InputError(
                    "the uploads made their reader crash or run out of memory; check or save them again"
                ) from None
            raise NearkinError(f"{error}; the server's log has the details") from None

    def _report_progress(self, step: str, done: int, total: int) -> None:
        self._raise_if_cancelled()
        self._throttled_progress(step, done, total)

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError


class JobQueue:
    """A bounded queue of long jobs, which run one at a time."""

    def __init__(self, name: str) -> None:
        self._name, self._executor = name, ThreadPoolExecutor(1, name)
        self._tasks: set[asyncio.Task[bytes]] = set()

    def start_job(self, job: GalleryJob, run: Callable[[], bytes]) -> asyncio.Task[bytes]:
        """Queue `run`, one of the methods of `job`, or raise 429. Cancelling the task cancels the job."""
        if len(self._tasks) > limits.QUEUED_EVALUATIONS:
            raise make_overload_error(self._name)
        if self._tasks:
            job.progress(f"Waiting for earlier {self._name} ({len(self._tasks)})", 0, 0)
        task = asyncio.create_task(self._run_job(job, run))
        self._tasks.add(task)
        task.add_done_callback(self._remove_task)
        return task

    async def _run_job(self, job: GalleryJob, run: Callable[[], bytes]) -> bytes:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, run)
        except asyncio.CancelledError:
            job.cancel()
            raise

    def _remove_task(self, task: asyncio.Task[bytes]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # If the client is gone, asyncio would log the unretrieved error's message.


def _compute_memory_limit() -> int:
    return max(get_available_memory() // 2, _MIN_MEMORY_LIMIT_BYTES)


def _open_and_run(
    function: JobFunction, directory: Path, fingerprint: str, temporary_directory: str
) -> bytes:
    """Run `function` inside a job's process. The worker has verified the generation with `fingerprint`.

    The worker removes `temporary_directory`, since a killed job cannot remove its own temporary files.
    """
    # TMPDIR would also move the fallback kernel cache, which this module's imports have located by now.
    tempfile.tempdir = temporary_directory
    gallery = Gallery(open_reader(directory, verified_fingerprints=[fingerprint]))
    return _serialize_result(function(gallery, progress=_throttle_progress(send_progress)))


def _serialize_result(result: object) -> bytes:
    if isinstance(result, BaseModel):
        return result.model_dump_json().encode()
    return orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)


def _throttle_progress(progress: ProgressCallback) -> ProgressCallback:
    """Return a callback that forwards at most one report per `_PROGRESS_INTERVAL_SECONDS`."""
    last_report_time = 0.0

    def report_progress(step: str, done: int, total: int) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time >= _PROGRESS_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            progress(step, done, total)

    return report_progress
