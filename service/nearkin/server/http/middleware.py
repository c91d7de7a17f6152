"""The steps that every ASGI request passes: its id, authorization, body limits, errors and recording."""

import asyncio
import time
from collections.abc import Iterable
from typing import cast

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from nearkin import limits
from nearkin.server.error_responses import HttpError, make_error_response, report_exception
from nearkin.server.http.access_control import AccessControl, Permission
from nearkin.server.http.request_context import BufferedBytes, RequestContext
from nearkin.server.http.routing import FastRoute
from nearkin.server.http.uploads import require_closing_boundary
from nearkin.server.monitoring import PROBE_PATHS
from nearkin.server.workers.worker_state import WorkerState

_PUBLIC_PATHS = (*PROBE_PATHS, "/", "/docs", "/openapi.json", "/favicon.ico")
_MAX_BODY_BYTES = {
    "/search/batch": limits.BODY_BYTES,
    "/identify/batch": limits.BODY_BYTES,
    "/rerank": limits.BODY_BYTES,
    "/items": limits.BODY_BYTES,
    "/items/delete": limits.BODY_BYTES,
    "/search/image": limits.IMAGE_BYTES,
    "/identify/image": limits.IMAGE_BYTES,
    "/embed": limits.IMAGE_BYTES,
    "/preview": limits.IMAGE_BYTES,
    "/evaluate": limits.UPLOAD_BYTES,
    "/tune": limits.UPLOAD_BYTES,
    "/fit/truth": limits.UPLOAD_BYTES,
}
"""By path. Other routes have the smallest limit, `SEARCH_BODY_BYTES`."""
_RECORDED_METHODS = ("POST", "GET", "HEAD", "PUT", "PATCH", "DELETE")
_DISCONNECT_POLL_SECONDS = 0.1


class RequestMiddleware:
    """The ASGI middleware around the FastAPI application. It calls the endpoints of `fast_routes` itself."""

    def __init__(
        self, app: ASGIApp, worker: WorkerState, access: AccessControl, fast_routes: Iterable[FastRoute]
    ) -> None:
        self._app, self._worker, self._access = app, worker, access
        self._fast_routes = {
            (method, route.path): route for route in fast_routes for method in route.methods or ()
        }
        self._buffered = BufferedBytes()
        self._tasks_in_flight: dict[RequestContext, asyncio.Task[None]] = {}
        self._is_poll_scheduled = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, headers, recorder = time.perf_counter(), dict(scope["headers"]), self._worker.recorder
        max_body_bytes = _MAX_BODY_BYTES.get(scope["path"], limits.SEARCH_BODY_BYTES)
        context = RequestContext(
            recorder.get_request_id(headers), receive, send, max_body_bytes, self._buffered
        )
        self._tasks_in_flight[context] = cast(asyncio.Task[None], asyncio.current_task())
        self._schedule_disconnect_poll()
        try:
            await self._handle_request(scope, headers, context)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            if not context.is_disconnected:
                raise
        except Exception as error:
            await _send_error(error, scope, context)
        finally:
            del self._tasks_in_flight[context]
            context.close()
            method = scope["method"] if scope["method"] in _RECORDED_METHODS else "other"
            route = getattr(scope["route"], "path_format", "other")
            recorder.record_request(context.request_id, method, route, context.status, start_time)

    async def _handle_request(
        self, scope: Scope, headers: dict[bytes, bytes], context: RequestContext
    ) -> None:
        fast_route = scope["route"] = self._fast_routes.get((scope["method"], scope["path"]))
        permission = self._get_permission(scope["path"], headers)
        context.prepare_body(headers)
        if fast_route:
            if fast_route.is_write:
                self._access.require_write_permission(headers)
            content = await context.read_body()
            await context.send_json(
                await fast_route.call_endpoint(self._worker, scope["query_string"], content)
            )
            return
        scope["state"] = {"request_id": context.request_id.decode(), "permission": permission}
        receive: Receive = context.receive
        if headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
            receive = require_closing_boundary(receive)
        await self._app(scope, receive, context.send)

    def _get_permission(self, path: str, headers: dict[bytes, bytes]) -> Permission:
        try:
            return self._access.get_permission(headers)
        except HttpError:
            if path in _PUBLIC_PATHS or path.startswith("/static/"):
                return Permission.NONE
            raise

    def _schedule_disconnect_poll(self) -> None:
        if not self._is_poll_scheduled:
            self._is_poll_scheduled = True
            asyncio.get_running_loop().call_later(_DISCONNECT_POLL_SECONDS, self._watch_disconnects)

    def _watch_disconnects(self) -> None:
        """Cancel slow requests when their clients disconnect. Most finish first, and need no watcher task."""
        self._is_poll_scheduled = False
        for context, task in self._tasks_in_flight.items():
            context.cancel_on_disconnect(task)
        if self._tasks_in_flight:
            self._schedule_disconnect_poll()


async def _send_error(error: Exception, scope: Scope, context: RequestContext) -> None:
    """Send an error response, unless the response has started. Log an unexpected exception."""
    request_id = context.request_id.decode()
    error = report_exception(error, request_id)
    if not context.status:
        await make_error_response(error, request_id, scope)(scope, context.receive, context.send)
