"""One worker process: assembling the application, and running it in uvicorn on the shared listener."""

import gc
import resource
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp

from nearkin import limits
from nearkin.embed.hardware import set_process_count
from nearkin.errors import NearkinError
from nearkin.processes import send_progress
from nearkin.server.config import ServerConfig
from nearkin.server.error_responses import HttpError, convert_validation_errors, make_error_response
from nearkin.server.http.access_control import AccessControl
from nearkin.server.http.direct_search import DirectSearchHandler
from nearkin.server.http.middleware import RequestMiddleware
from nearkin.server.http.protocol import HttpProtocol
from nearkin.server.http.routing import FastRoute
from nearkin.server.logs import configure_logging
from nearkin.server.routes import (
    evaluation_routes,
    gallery_routes,
    group_routes,
    image_routes,
    item_routes,
    openapi,
    page_routes,
    search_routes,
    status_routes,
)
from nearkin.server.workers.worker_state import WorkerState

_ROUTERS = (
    search_routes.router,
    image_routes.router,
    group_routes.router,
    evaluation_routes.router,
    item_routes.router,
    gallery_routes.router,
    status_routes.router,
    status_routes.probe_router,
    openapi.router,
)
"""In the order of /docs."""
_ERROR_CODE_BY_STATUS = {404: "not_found", 405: "wrong_method"}
_CORS_EXPOSED_HEADERS = ("ETag", "Picture-Size", "Retry-After", "X-Request-Id")
_MAX_OPEN_FILES = 65_536


def run_worker(config: ServerConfig, listener: socket.socket, runtime_directory: Path) -> None:
    """Serve until SIGTERM or SIGINT. The event loop sends the supervisor a heartbeat every second."""
    listener.set_inheritable(False)
    configure_logging()
    _raise_open_file_limit()
    # A light search waits at most this long for a thread with a heavy one to release the GIL.
    sys.setswitchinterval(0.0005)
    set_process_count(config.workers)
    worker = WorkerState(config, runtime_directory)
    app, direct_handler = create_app(worker), DirectSearchHandler(worker, AccessControl(config))
    gc.freeze()  # Later collections skip the objects of imported modules.
    gc.enable()

    async def send_heartbeat() -> None:
        send_progress("heartbeat", 0, 0)

    settings = uvicorn.Config(
        app,
        workers=config.workers,
        http=partial(HttpProtocol, direct_handler),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS,
        callback_notify=send_heartbeat,
        timeout_notify=0,
    )
    uvicorn.Server(settings).run([listener])


def create_app(worker: WorkerState) -> ASGIApp:
    """Return the ASGI application of one worker."""

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.galleries.start()
        yield
        worker.galleries.stop()

    api = FastAPI(
        title="nearkin",
        version=version("nearkin"),
        description="Nearest-neighbour search with k-reciprocal re-ranking. Lower distances are better.",
        lifespan=run_lifespan,
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (NearkinError, RequestValidationError, HTTPException, Exception), _handle_exception
        ),
    )
    api.state.worker, api.state.access = worker, AccessControl(worker.config)
    for router in _ROUTERS:
        api.include_router(router)
    page_routes.mount_page(api)
    fast_routes = [route for router in _ROUTERS for route in router.routes if isinstance(route, FastRoute)]
    app = RequestMiddleware(api, worker, api.state.access, fast_routes)
    if not worker.config.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=worker.config.cors_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=_CORS_EXPOSED_HEADERS,
    )


async def _handle_exception(request: Request, error: Exception) -> Response:
    """Give FastAPI's errors the same format as all others."""
    if isinstance(error, RequestValidationError):
        error = convert_validation_errors(error.errors())
    elif isinstance(error, HTTPException):
        # FastAPI wraps any exception that is raised while it reads a form, including our body limits.
        if isinstance(error.__cause__, NearkinError | ClientDisconnect):
            raise error.__cause__
        code = _ERROR_CODE_BY_STATUS.get(error.status_code, "invalid_input")
        request_line = f"{request.method} {request.scope['path']:.100}"
        message = f"{request_line}: {error.detail}; /docs lists the routes and their bodies"
        error = HttpError(error.status_code, code, message, error.headers)
    if not isinstance(error, NearkinError):
        # The middleware logs and answers it. Without this handler, Starlette would first send a plain 500.
        raise error
    return make_error_response(error, request.state.request_id, request.scope)


def _raise_open_file_limit() -> None:
    """Raise the soft limit, often 1,024: a gallery holds about twenty descriptors, and a connection one."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(_MAX_OPEN_FILES, hard_limit)
    if soft_limit < new_limit:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
