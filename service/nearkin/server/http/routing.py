"""Route classes, and the dependencies that endpoints declare.

An endpoint declares its JSON body as the parameter `body`, from which FastAPI derives the schema. FastAPI
would parse that body on the event loop, through Python objects, and only with a JSON content type, which
`curl -d` does not send. So these routes parse it themselves, and pass the validated model to FastAPI.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from functools import cached_property, lru_cache
from typing import Annotated, Any, get_args, get_type_hints
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Query, Request, Security, params
from fastapi.routing import APIRoute
from fastapi.security import APIKeyHeader, HTTPBearer
from pydantic import BaseModel
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.datastructures import MutableHeaders
from starlette.responses import Response

from nearkin.errors import InputError
from nearkin.server.error_responses import ERROR_RESPONSES
from nearkin.server.http.json_bodies import parse_json, parse_json_incrementally
from nearkin.server.http.uploads import JsonField
from nearkin.server.workers.served_gallery import ServedGallery
from nearkin.server.workers.worker_state import WorkerState

type FastEndpoint = Callable[[Any, WorkerState, Any], Awaitable[bytes]]
"""Its last argument is the `ServedGallery` for a search, and the requested gallery name for a write."""

NPY_REQUEST_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/x-npy": {"schema": {"type": "string", "format": "binary"}}},
    }
}
"""The `openapi_extra` of a route that also accepts a `.npy` file, for which its `body` is None."""
_NPY_MAGIC = b"\x93NUMPY"
_MAX_BYTES_PARSED_ON_LOOP = 1 << 18
# The middleware checks keys. These only declare them in the schema.
_SECURITY_SCHEMES = [
    Security(HTTPBearer(scheme_name="bearer", auto_error=False)),
    Security(APIKeyHeader(name="api-key", scheme_name="api-key", auto_error=False)),
]


class _TextConvertor(PathConvertor):
    """The `{name:text}` of a path. Starlette's `path` stops at a line break, and reads "a\\n" as "a"."""

    regex = "(?s:.*)"


register_url_convertor("text", _TextConvertor())


async def require_write_permission(request: Request) -> None:
    """Raise `HttpError` unless the request has a read-write key."""
    request.app.state.access.require_write_permission(dict(request.scope["headers"]))


async def _get_worker(request: Request) -> WorkerState:
    worker: WorkerState = request.app.state.worker
    return worker


REQUIRES_WRITE = [Depends(require_write_permission)]
"""The `dependencies` of a route that requires a read-write key."""
WorkerDependency = Annotated[WorkerState, Depends(_get_worker)]
GalleryName = Annotated[str | None, Query(description="A name or an alias. Default: the default gallery.")]


async def _get_served_gallery(worker: WorkerDependency, gallery: GalleryName = None) -> ServedGallery:
    return worker.galleries.get_gallery(gallery)


GalleryDependency = Annotated[ServedGallery, Depends(_get_served_gallery)]


class JsonRoute(APIRoute):
    """A route that rejects unknown query parameters, and parses a large body off the event loop."""

    @cached_property
    def body_model(self) -> type[BaseModel] | None:
        """The type of the endpoint's parameter `body`, if it has one."""
        return _find_model(get_type_hints(self.endpoint).get("body"))

    @cached_property
    def query_parameters(self) -> list[str]:
        """The parameters that the endpoint annotates with `Query`, and `gallery`, which any route accepts."""
        return list(dict.fromkeys(["gallery", *self._find_parameters(params.Query)]))

    @cached_property
    def field_paths(self) -> dict[str, str]:
        """The dotted path of each field of the request, by the field's name, for error messages."""
        paths = _list_field_paths(self.body_model, "")
        for name, json_field in self._find_parameters(JsonField).items():
            paths |= _list_field_paths(json_field.model, f"{name}.")
        return paths | {name: name for name in self._find_parameters(params.Form)}

    @cached_property
    def is_write(self) -> bool:
        """Whether the route requires a read-write key."""
        return REQUIRES_WRITE[0] in self.dependencies

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return FastAPI's handler, wrapped in the checks and the parser."""
        call_fastapi = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            _validate_query_parameters(request.query_params, self.query_parameters)
            if self.is_write:
                await require_write_permission(request)  # FastAPI would check only after reading the body.
            if self.body_model:
                request = await self._parse_request(request, self.body_model)
            elif not request.headers.get("content-type", "").lower().startswith("multipart/"):
                await request.body()  # A disconnect is only detected once the body has been read.
            return await call_fastapi(request)

        return handle_request

    async def _parse_request(self, request: Request, model: type[BaseModel]) -> Request:
        content = await request.body() or b"{}"
        if self.openapi_extra is NPY_REQUEST_BODY and content.startswith(_NPY_MAGIC):
            return _ParsedRequest(request, content, None)
        return _ParsedRequest(request, content, await _parse_body(request.app.state.worker, model, content))

    def _find_parameters[Marker](self, marker_type: type[Marker]) -> dict[str, Marker]:
        """Return the endpoint's parameters that are annotated with a `marker_type`, with that marker."""
        return {
            name: marker
            for name, hint in get_type_hints(self.endpoint, include_extras=True).items()
            for marker in get_args(hint)
            if isinstance(marker, marker_type)
        }


class FastRoute(JsonRoute):
    """A route that the middleware calls directly, since FastAPI's layers cost more than a search."""

    async def call_endpoint(self, worker: WorkerState, query_string: bytes, content: bytes) -> bytes:
        """Call the endpoint with the arguments that FastAPI would pass, and return the response's JSON."""
        endpoint: FastEndpoint = self.endpoint
        name, model = parse_gallery_parameter(query_string), self.body_model or BaseModel
        if self.is_write:
            return await endpoint(await _parse_body(worker, model, content), worker, name)
        served = worker.galleries.get_gallery(name)
        worker.scheduler.check_capacity()
        start_time = time.perf_counter()
        body = parse_json(model, content)
        parse_seconds = time.perf_counter() - start_time
        response_content = await endpoint(body, worker, served)
        worker.metrics.parse.observe(parse_seconds)  # The stage histograms count only successful queries.
        return response_content


class _ParsedRequest(Request):
    def __init__(self, request: Request, content: bytes, body: BaseModel | None) -> None:
        super().__init__(request.scope, request.receive)
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        self._content, self._parsed_body = content, body

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> BaseModel | None:
        return self._parsed_body


def make_router(tag: str) -> APIRouter:
    """Return a router whose routes are subject to access control."""
    return APIRouter(
        tags=[tag], route_class=JsonRoute, responses=ERROR_RESPONSES, dependencies=_SECURITY_SCHEMES
    )


def add_fast_route[Endpoint: FastEndpoint](
    router: APIRouter, path: str, method: str = "POST", **options: Any
) -> Callable[[Endpoint], Endpoint]:
    """Decorate the endpoint of a `FastRoute`. It is a `FastEndpoint`, which returns JSON."""

    def register_endpoint(endpoint: Endpoint) -> Endpoint:
        router.add_api_route(path, endpoint, methods=[method], route_class_override=FastRoute, **options)
        return endpoint

    return register_endpoint


@lru_cache(maxsize=64)
def parse_gallery_parameter(query_string: bytes) -> str | None:
    """Return the `gallery` of a query string that may have no other parameter."""
    parameters = dict(parse_qsl(query_string.decode("latin-1"), keep_blank_values=True))
    _validate_query_parameters(parameters, ["gallery"])
    return parameters.get("gallery")


def _validate_query_parameters(names: Iterable[str], known_names: Collection[str]) -> None:
    """Reject unknown parameters: a misspelt `gallery` must not send a write to the default gallery."""
    for name in names:
        if name not in known_names:
            raise InputError(
                f"unknown query parameter {name!r:.60}; this route takes {', '.join(known_names)}"
            )


async def _parse_body(worker: WorkerState, model: type[BaseModel], content: bytes) -> BaseModel:
    if len(content) <= _MAX_BYTES_PARSED_ON_LOOP:
        return parse_json(model, content)
    return await worker.scheduler.parsing.run(lambda: parse_json_incrementally(model, content))


def _find_model(annotation: object) -> type[BaseModel] | None:
    """Return the model of an annotation such as `Model` or `Model | None`."""
    for member in get_args(annotation) or [annotation]:
        if isinstance(member, type) and issubclass(member, BaseModel):
            return member
    return None


def _list_field_paths(model: type[BaseModel] | None, prefix: str) -> dict[str, str]:
    """Map the fields of `model` and of its nested models to their paths. An outer field takes precedence."""
    if model is None:
        return {}
    nested_paths: dict[str, str] = {}
    paths: dict[str, str] = {}
    for name, field in model.model_fields.items():
        name = field.alias or name
        paths[name] = prefix + name
        nested_paths |= _list_field_paths(_find_model(field.annotation), f"{prefix}{name}.")
    return nested_paths | paths
