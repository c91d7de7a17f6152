"""Answering a request with the result of a long job, optionally preceded by a stream of its progress."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import orjson
from fastapi import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from nearkin.server.error_responses import report_exception, serialize_error
from nearkin.server.workers.gallery_jobs import GalleryJob, JobFunction
from nearkin.server.workers.served_gallery import ServedGallery
from nearkin.server.workers.worker_state import WorkerState

_NDJSON = "application/x-ndjson"
JOB_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": f"With `Accept: {_NDJSON}`: lines of `progress`, then one of `result` or `error`.",
        "content": {_NDJSON: {}},
    }
}
"""The OpenAPI `responses` of a route that runs a job."""
_MAX_ITEMS_IN_THREAD = 5_000
"""On a gallery of up to this size, starting a process takes longer than the job."""


async def run_job(
    request: Request,
    served: ServedGallery,
    function: JobFunction,
    *,
    reads_uploads: bool = False,
    is_compaction: bool = False,
) -> Response:
    """Queue `function(gallery, progress=...)`, and respond with its result.

    Args:
        request: selects, by its Accept header, whether progress is streamed.
        served: the gallery.
        function: a picklable callable that returns a model, a dataclass or plain values.
        reads_uploads: always use a process, since an uploaded file may crash its reader.
        is_compaction: the job rewrites the gallery. It takes a compaction slot, and continues if the client
            disconnects. Any other job is cancelled then.
    """
    worker: WorkerState = request.app.state.worker
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def queue_progress(step: str, done: int, total: int) -> None:
        line = orjson.dumps({"progress": {"step": step, "done": int(done), "total": int(total)}}) + b"\n"
        loop.call_soon_threadsafe(lines.put_nowait, line)

    gallery, snapshot = await served.get_gallery(), await served.get_snapshot()
    job = GalleryJob(function, queue_progress)
    if snapshot.size <= _MAX_ITEMS_IN_THREAD and not reads_uploads:
        queue, run = worker.small_jobs, partial(job.run_in_thread, gallery)
    elif is_compaction:
        queue = worker.compactions
        run = partial(job.run_compaction, gallery, worker.compaction_slots, reads_uploads)
    else:
        queue, run = worker.jobs, partial(job.run_in_process, gallery, reads_uploads)
    task = (worker.compactions if is_compaction else queue).start_job(job, run)
    if _NDJSON in request.headers.get("accept", ""):
        task.add_done_callback(lambda _: lines.put_nowait(b""))
        return _ProgressResponse(request, task, lines, cancel_on_close=not is_compaction)
    return Response(await (asyncio.shield(task) if is_compaction else task), media_type="application/json")


class _ProgressResponse(StreamingResponse):
    """Streams a job's progress lines, then its result or its error. An empty line ends `lines`."""

    def __init__(
        self, request: Request, task: asyncio.Task[bytes], lines: asyncio.Queue[bytes], cancel_on_close: bool
    ) -> None:
        self._task, self._cancel_on_close = task, cancel_on_close
        super().__init__(self._generate_lines(request, lines), media_type=_NDJSON)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._cancel_on_close:
                self._task.cancel()

    async def _generate_lines(self, request: Request, lines: asyncio.Queue[bytes]) -> AsyncIterator[bytes]:
        while line := await lines.get():
            yield line
        try:
            yield b'{"result":%b}\n' % self._task.result()
        except Exception as error:  # The status has been sent, so the last line must carry the error.
            request_id = request.state.request_id
            yield serialize_error(report_exception(error, request_id), request_id, request.scope) + b"\n"
