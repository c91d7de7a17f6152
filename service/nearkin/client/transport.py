"""Sending requests to one server, retrying where that is safe, and raising the errors of `Gallery`."""

import copy
import io
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import sleep
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

import orjson
import urllib3
from urllib3 import exceptions

from nearkin import errors
from nearkin.client.connections import ConnectError, create_pool_manager
from nearkin.core import ProgressCallback
from nearkin.errors import AccessError, InputError, NearkinError, UnavailableError

_NDJSON = "application/x-ndjson"
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_UNSTREAMED_BYTES = 1 << 16
_MAYBE_APPLIED = "the change may have been made, so check before repeating it"

_ERRORS_BY_CODE: dict[str, type[NearkinError]] = {
    **{cls.code: cls for cls in vars(errors).values() if isinstance(cls, type) and hasattr(cls, "code")},
    "forbidden": AccessError,
    "overloaded": UnavailableError,
    "timeout": UnavailableError,
}
_ERRORS_BY_PROXY_STATUS: dict[int, type[NearkinError]] = {
    **dict.fromkeys((401, 403, 407), AccessError),
    413: errors.LimitError,
    **dict.fromkeys((408, 429, 502, 503, 504), UnavailableError),
}


@dataclass(frozen=True, slots=True)
class Request:
    """One call of a route."""

    method: str
    route: str
    body: bytes | None = None
    parameters: Mapping[str, object] = field(default_factory=dict)
    """The query parameters. Those that are None are omitted. `gallery` defaults to the transport's."""
    content_type: str = "application/json"
    is_write: bool = False
    is_idempotent: bool = True
    """Whether sending it twice has the effect and the reply of sending it once."""


class _AttemptError(Exception):
    """A transient failure of one attempt. `maybe_applied` is False if the server changed nothing."""

    def __init__(
        self, message: str, *, maybe_applied: bool, retryable: bool = True, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.maybe_applied, self.retryable, self.retry_after = maybe_applied, retryable, retry_after


class Transport:
    """The connections to one server. Threads may share them, and a forked process opens its own."""

    def __init__(
        self, url: str, api_key: str | None, gallery: str | None, timeout: float, retries: int
    ) -> None:
        self.url, gallery_in_url = _parse_url(url)
        self.gallery = gallery or gallery_in_url
        self._timeout, self._retries = timeout, retries
        self._headers = _build_key_header(api_key)
        self._pools_by_pid: dict[int, urllib3.PoolManager] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pools_by_pid": {}}

    def copy_for_gallery(self, gallery: str) -> Transport:
        """Return a transport that shares these connections, and sends its requests to `gallery`."""
        transport = copy.copy(self)
        transport.gallery, transport._pools_by_pid = gallery, self._pools_by_pid
        return transport

    def close(self) -> None:
        """Close the connections. The next request opens a new one."""
        if pool := self._pools_by_pid.pop(os.getpid(), None):
            pool.clear()

    def send(self, request: Request, progress: ProgressCallback | None = None) -> Any:
        """Send a request, and return the JSON of its reply. A job, which has `progress`, has no timeout."""
        attempt, maybe_applied = 0, False
        try:
            while True:
                try:
                    with self._translate_errors():
                        return self._send_once(request, progress)
                except _AttemptError as error:
                    maybe_applied |= error.maybe_applied
                    sleep(self._compute_backoff(request, error, attempt))
                attempt += 1
        except NearkinError as error:
            # The error of the last attempt says nothing about the earlier ones.
            if maybe_applied and request.is_write:
                raise type(error)(f"{error}; {_MAYBE_APPLIED}") from error.__cause__
            raise

    def _compute_backoff(self, request: Request, error: _AttemptError, attempt: int) -> float:
        """Return the seconds to wait before the next attempt, or raise if there is to be none."""
        delay = error.retry_after
        if delay is None:
            delay = _INITIAL_BACKOFF_SECONDS * 2**attempt
        is_safe = error.retryable and (request.is_idempotent or not error.maybe_applied)
        if not is_safe or attempt >= self._retries or delay > self._timeout:
            raise UnavailableError(str(error)) from error.__cause__
        # Jitter keeps clients that were rejected together from retrying together.
        return delay * random.uniform(1, 1.2)

    def _send_once(self, request: Request, progress: ProgressCallback | None) -> Any:
        parameters = {"gallery": self.gallery, **request.parameters}
        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        headers = {**self._headers, "Content-Type": request.content_type}
        if progress:
            headers["Accept"] = _NDJSON
        body: bytes | io.BytesIO | None = request.body
        if request.body and len(request.body) > _MAX_UNSTREAMED_BYTES:
            # A file is sent block by block, so the timeout bounds each block and not the whole upload.
            body, headers["Content-Length"] = io.BytesIO(request.body), str(len(request.body))
        response = self._get_pool().urlopen(
            request.method,
            f"{self.url}{request.route}?{query}".removesuffix("?"),
            body=body,
            headers=headers,
            timeout=urllib3.Timeout(connect=self._timeout, read=None if progress else self._timeout),
            retries=False,
            # A redirect would send the key to another host.
            redirect=False,
            preload_content=not progress,
        )
        if progress and response.headers.get("Content-Type", "").startswith(_NDJSON):
            # Closing the connection early, as Ctrl-C does, cancels the job.
            with response:
                return self._read_job_result(response, progress)
        if response.status < 300:
            with suppress(orjson.JSONDecodeError):
                return orjson.loads(response.data)
        raise self._parse_error(response)

    def _read_job_result(self, response: urllib3.BaseHTTPResponse, progress: ProgressCallback) -> Any:
        for line in response:
            event = orjson.loads(line)
            if "progress" in event:
                progress(*(event["progress"][name] for name in ("step", "done", "total")))
            elif "error" in event:
                raise _ERRORS_BY_CODE.get(event["error"]["code"], NearkinError)(event["error"]["message"])
            else:
                return event["result"]
        raise _AttemptError(f"{self.url} ended its reply before the job finished", maybe_applied=True)

    def _parse_error(self, response: urllib3.BaseHTTPResponse) -> NearkinError | _AttemptError:
        """Return the error for a reply that holds no result."""
        try:
            error = orjson.loads(response.data)["error"]
            error_class, message = _ERRORS_BY_CODE.get(error["code"], NearkinError), error["message"]
            maybe_applied = False
        except orjson.JSONDecodeError, LookupError, TypeError:
            error_class = _ERRORS_BY_PROXY_STATUS.get(response.status, NearkinError)
            message = f"{self.url} answered {response.status} {response.reason}, which is no nearkin reply"
            if response.get_redirect_location():
                message += f"; it redirects to {response.get_redirect_location()!r:.200}"
            maybe_applied = response.status != 429
        if error_class is not UnavailableError:
            return error_class(message)
        retry_after = None
        with suppress(exceptions.InvalidHeader):
            retry_after = urllib3.Retry().get_retry_after(response)
        return _AttemptError(message, maybe_applied=maybe_applied, retry_after=retry_after)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ConnectError as error:
            raise _AttemptError(f"no server answers at {self.url} ({error})", maybe_applied=False) from error
        except exceptions.HTTPError as error:
            cause = error.args[-1]
            if isinstance(error, exceptions.ReadTimeoutError) or isinstance(cause, TimeoutError):
                message = (
                    f"{self.url} did not answer within {self._timeout:g} s, and may still be processing "
                    "the request; give connect a larger timeout"
                )
                raise _AttemptError(message, maybe_applied=True, retryable=False) from error
            if isinstance(error, exceptions.SSLError) or isinstance(cause, exceptions.SSLError):
                raise UnavailableError(f"the TLS connection to {self.url} failed: {cause}") from error
            raise _AttemptError(f"lost the connection to {self.url} ({cause})", maybe_applied=True) from error

    def _get_pool(self) -> urllib3.PoolManager:
        pid = os.getpid()
        if pid not in self._pools_by_pid:
            self._pools_by_pid[pid] = create_pool_manager(self.url)
        return self._pools_by_pid[pid]


def _parse_url(url: str) -> tuple[str, str | None]:
    """Split a URL into the prefix of every route and the value of `?gallery=`.

    The errors do not quote the URL, which may hold a password.
    """
    if "://" not in url:
        url = f"http://{url}"
    try:
        parts = urlsplit(url)
        urllib3.util.parse_url(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("invalid url: expected http(s)://HOST[:PORT], such as http://localhost:8000")
    parameters = parse_qs(parts.query)
    if "@" in parts.netloc or parameters.keys() - {"gallery"}:
        raise InputError("invalid url: only a host, a path and ?gallery=NAME are allowed; keys go in api_key")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}", parameters.get("gallery", [None])[0]


def _build_key_header(api_key: str | None) -> dict[str, Any]:
    key = (api_key or "").strip()
    if not key.isprintable():
        raise InputError("api_key contains a line break or a control character; give one key")
    if not key:
        return {}
    return {"Authorization": f"Bearer {key}".encode()}
