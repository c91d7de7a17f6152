"""Errors as HTTP responses: one body format, one table of status codes, and request fields in messages."""

import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from pydantic import BaseModel, Field
from starlette.responses import Response
from starlette.types import Scope

from nearkin import errors
from nearkin.errors import NearkinError
from nearkin.server.logs import log_event

_FLAG_OR_QUOTATION = re.compile(
    r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|(?<![\w./-])--(?P<flag>[a-z][a-z0-9-]*+)(?!\.?\w)"""
)


class HttpError(NearkinError):
    """An error of the HTTP layer, which carries its own status code."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


class ErrorDetail(BaseModel):
    """Why a request failed."""

    code: str = Field(description="For programs, such as `invalid_input`, `not_found` or `overloaded`.")
    message: str = Field(description="What was received, what was expected and how to fix it.")
    request_id: str


class ErrorReply(BaseModel):
    """The body of every error response."""

    error: ErrorDetail


STATUS_BY_ERROR_CODE = {
    errors.InputError.code: 422,
    errors.LimitError.code: 422,
    errors.NotFoundError.code: 404,
    errors.ReadOnlyError.code: 409,
    errors.MissingExtraError.code: 409,
    errors.ConflictError.code: 409,
    errors.DamagedError.code: 503,
    errors.UnavailableError.code: 503,
    errors.NoSpaceError.code: 507,
}

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorReply, "description": description}
    for status, description in {
        400: "The body cannot be read",
        401: "The API key is missing or invalid",
        403: "The key is read-only, or the origin or the model is not allowed",
        404: "No such gallery or id",
        408: "The body timed out",
        409: "The gallery or installation does not support the request, or the name is in use",
        413: "The body exceeds its size limit",
        415: "The body has a Content-Encoding other than gzip",
        422: "Invalid input",
        429: "The queue is full: retry after `Retry-After` seconds",
        503: "The gallery is unavailable",
        507: "Out of disk space or memory",
    }.items()
}
"""The OpenAPI `responses` that every route shares."""


def make_overload_error(queue_name: str) -> HttpError:
    """Return the 429 error of a full queue."""
    return HttpError(429, "overloaded", f"too many {queue_name} are queued; retry in a second")


def report_exception(error: Exception, request_id: str) -> NearkinError:
    """Return the error to show the client. An unexpected exception is logged, and replaced."""
    if isinstance(error, NearkinError):
        return error
    # The exception's message is omitted, since it may quote the request.
    frames = traceback.format_tb(error.__traceback__)
    log_event("error", type(error).__name__, request_id=request_id, traceback=frames)
    return NearkinError("internal server error; the server's log has the traceback under this request id")


def serialize_error(error: NearkinError, request_id: str, scope: Scope) -> bytes:
    """Return `error` as the JSON of an `ErrorReply`, worded for the route that `scope` matched."""
    message = str(error).encode(errors="backslashreplace").decode()
    message = replace_flags(message, getattr(scope.get("route"), "field_paths", {}))
    return orjson.dumps({"error": {"code": error.code, "message": message, "request_id": request_id}})


def make_error_response(error: NearkinError, request_id: str, scope: Scope) -> Response:
    """Return `error` as a response, with its status code and headers."""
    status, headers = STATUS_BY_ERROR_CODE.get(error.code, 500), None
    if isinstance(error, HttpError):
        status, headers = error.status, error.headers
    if status in (429, 503):
        headers = {"Retry-After": "1"}
    return Response(serialize_error(error, request_id, scope), status, headers, "application/json")


def replace_flags(message: str, field_paths: Mapping[str, str]) -> str:
    """Replace each command-line flag in `message` with the request field of the same name.

    The library's messages name flags, such as `--id-column`. `field_paths` maps `id_column` to its path in
    the request, such as `options.id_column`. Quoted values and commands in backticks are left unchanged.
    """

    def replace_match(match: re.Match[str]) -> str:
        path = match["flag"] and field_paths.get(match["flag"].replace("-", "_"))
        return f"`{path}`" if path else match[0]

    return _FLAG_OR_QUOTATION.sub(replace_match, message)


def convert_validation_errors(details: Sequence[Mapping[str, Any]]) -> errors.InputError:
    """Summarize pydantic's errors in one line. For a union, report the alternative that matched deepest."""
    messages_by_field: dict[str, tuple[int, str]] = {}
    for detail in details[:50]:
        path = [*map(str, detail["loc"])]
        if detail["type"] != "extra_forbidden":
            # The alternatives of a union appear in the path as `list[float]` and `str`.
            path = [part for part in path if part not in ("list[float]", "str", "body")]
        field = ".".join(path)
        if "vector" in path:
            field = ".".join(path[: path.index("vector") + 1])
        if field not in messages_by_field or len(path) > messages_by_field[field][0]:
            message = f"{'.'.join(path) or 'the body':.200} {_describe_validation_error(detail)}"
            messages_by_field[field] = len(path), message
    return errors.InputError("; ".join(message for _, message in list(messages_by_field.values())[:3]))


def _describe_validation_error(detail: Mapping[str, Any]) -> str:
    if detail["type"] == "extra_forbidden":
        return "is not a known field; /docs lists the fields"
    if detail["type"] == "json_invalid":
        return f"is not valid JSON: {detail['ctx']['error']}"
    if detail["type"] in ("missing", "too_long", "too_short"):
        return f"is invalid: {detail['msg'].lower()}"
    expected = detail["msg"].removeprefix("Value error, ").replace("Input", "it")
    return f"is {detail['input']!r:.60}: {expected}"
