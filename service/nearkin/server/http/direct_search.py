"""The fast path of `POST /search`, from the protocol straight to the scheduler.

An ASGI request costs a task, an event, a timer and several coroutines: more than the search itself. This path
needs none of them, and handles only the common case, a light search that succeeds. Any other request falls
back to the ASGI application, so each error response is produced in one place.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from nearkin import limits
from nearkin.errors import NearkinError
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.search import SearchBody
from nearkin.server.http.access_control import AccessControl
from nearkin.server.http.routing import parse_gallery_parameter
from nearkin.server.workers.worker_state import WorkerState

_PATH = "/search"
_RESPONSE_HEADERS = (
    b"content-type: application/json\r\ncontent-length: %d\r\n"
    b"x-request-id: %b\r\nx-content-type-options: nosniff\r\n"
)
_validate_search_json = SearchBody.__pydantic_validator__.validate_json
_UNSUPPORTED_HEADERS = frozenset((b"content-encoding", b"expect", b"origin"))


class Connection(Protocol):
    """What a direct search needs of its `HttpProtocol`."""

    def send_direct_response(self, headers: bytes, content: bytes) -> bool: ...

    def fall_back_to_asgi(self) -> None: ...


@dataclass(slots=True)
class DirectSearch:
    """One request on the fast path. The scheduler completes it as it would a future."""

    worker: WorkerState
    connection: Connection
    headers: dict[bytes, bytes]
    query_string: bytes
    start_time: float
    body: bytes = b""
    parse_seconds: float = 0.0
    is_complete: bool = False
    is_abandoned: bool = False

    def cancelled(self) -> bool:
        """Return whether the ASGI application has taken the request over."""
        return self.is_abandoned

    def set_result(self, content: bytes) -> None:
        """Send the response, and record the request."""
        recorder = self.worker.recorder
        request_id = recorder.get_request_id(self.headers)
        was_sent = self.connection.send_direct_response(
            _RESPONSE_HEADERS % (len(content), request_id), content
        )
        self.worker.metrics.parse.observe(self.parse_seconds)
        recorder.record_request(request_id, "POST", _PATH, 200 if was_sent else None, self.start_time)

    def set_exception(self, _: Exception) -> None:
        """Have the ASGI application repeat the search and report its error."""
        self.connection.fall_back_to_asgi()


class DirectSearchHandler:
    """Selects the requests that can take the fast path, and submits them to the scheduler."""

    def __init__(self, worker: WorkerState, access: AccessControl) -> None:
        self._worker, self._access = worker, access
        self._searches_by_query_string: dict[bytes, list[DirectSearch]] = {}

    def accept_request(
        self, connection: Connection, url: bytes, header_list: list[tuple[bytes, bytes]]
    ) -> DirectSearch | None:
        """Start a direct search for the head of a POST request, or return None if it does not qualify."""
        path, _, query_string = url.partition(b"?")
        if path != b"/search" or b"#" in query_string:
            return None
        start_time, headers = time.perf_counter(), dict(header_list)
        if (
            len(headers) < len(header_list)
            or b"host" not in headers
            or not _UNSUPPORTED_HEADERS.isdisjoint(headers)
            or not 0 < int(headers.get(b"content-length", 0)) <= limits.SEARCH_BODY_BYTES
        ):
            return None
        try:
            self._access.get_permission(headers)
        except NearkinError:
            return None
        return DirectSearch(self._worker, connection, headers, query_string, start_time)

    def submit_search(self, search: DirectSearch) -> None:
        """Queue a search whose body is complete, to run with the others of this iteration of the loop."""
        search.is_complete = True
        if not self._searches_by_query_string:
            asyncio.get_running_loop().call_soon(self._run_searches)
        self._searches_by_query_string.setdefault(search.query_string, []).append(search)

    def _run_searches(self) -> None:
        """Run the queued searches. One snapshot serves a gallery's, since all arrived before it is taken."""
        searches_by_query_string, self._searches_by_query_string = self._searches_by_query_string, {}
        for query_string, searches in searches_by_query_string.items():
            snapshot = self._find_snapshot(query_string)
            for search in searches:
                if not (search.is_abandoned or (snapshot and self._try_schedule(snapshot, search))):
                    search.connection.fall_back_to_asgi()
        self._worker.scheduler.run_light_batches()

    def _find_snapshot(self, query_string: bytes) -> Snapshot | None:
        try:
            return self._worker.galleries.get_gallery(
                parse_gallery_parameter(query_string)
            ).get_snapshot_nowait()
        except Exception:  # The ASGI application meets the same error, and reports it.
            return None

    def _try_schedule(self, snapshot: Snapshot, search: DirectSearch) -> bool:
        try:
            start_time = time.perf_counter()
            body = _validate_search_json(search.body)
            search.parse_seconds = time.perf_counter() - start_time
            return body.text is None and self._worker.scheduler.try_submit(snapshot, body, search)
        except Exception:  # As above.
            return False
