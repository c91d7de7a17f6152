"""Uvicorn's HTTP/1.1 protocol, with the changes that its settings cannot make.

- A search that arrives complete is offered to `DirectSearchHandler` before an ASGI task is created for it.
- A request that offers an upgrade keeps its body. Java's client and `curl --http2` offer `h2c` on each one.
- The request head has a size limit and an idle timeout.
- A URL may be as long as that limit, for a listing's filter. Uvicorn's URL parser stops at 64 KiB.
- The response head and body are sent in one write. A proxy that has forwarded the head cannot retry on
  another replica, so a worker that died between two writes would fail the search.
- A burst of new connections is spread over the workers.

Only this module depends on uvicorn's internals, which is why pyproject.toml bounds its version.
"""

import asyncio
import time
from collections import deque
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from nearkin import limits
from nearkin.server.http.direct_search import DirectSearch, DirectSearchHandler

_BURST_INTERVAL_SECONDS = 0.005
_last_accept_time, _recent_pause_times = deque([0.0], 1), deque([0.0] * 32, 32)


class HttpProtocol(HttpToolsProtocol):
    """One client connection."""

    parser: httptools.HttpRequestParser

    def __init__(self, direct_handler: DirectSearchHandler, **options: Any) -> None:
        super().__init__(**options)
        self._direct_handler = direct_handler
        self._direct_search: DirectSearch | None = None
        """The current request, while it bypasses ASGI."""
        self._head_bytes = 0
        """Bytes received since the last request ended, until the next one's body starts."""
        self._last_activity_time = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the idle timer."""
        super().connection_made(transport)
        self._socket_transport, self._coalescing_transport = transport, _CoalescingTransport(transport)
        self.transport = cast(asyncio.Transport, self._coalescing_transport)
        self._idle_timer = self.loop.call_later(limits.IDLE_SECONDS, self._close_if_idle)
        if self.config.workers > 1 and len(self.connections) > 1:
            _throttle_accept()

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop the idle timer."""
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        """Feed the parser, which calls the `on_` methods."""
        self._last_activity_time = time.monotonic()
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            while data:
                data = self._feed_parser(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        if self._head_bytes > limits.HEAD_BYTES:
            self.send_400_response(f"The request's URL and headers may take {limits.HEAD_BYTES:,} bytes.")
        elif (search := self._direct_search) and search.body and not search.is_complete:
            self.fall_back_to_asgi()  # The application accounts for partial bodies, and times them out.

    def on_message_begin(self) -> None:
        """Reset the request state. Uvicorn orders pipelined responses, so it takes over a pending search."""
        if self._direct_search:
            self.fall_back_to_asgi()
        self.url, self.headers, self.expect_100_continue = b"", [], False

    def on_headers_complete(self) -> None:
        """Start the request, unless it must be parsed again without its upgrade offer."""
        parser = self.parser
        if parser.should_upgrade():
            return
        if (
            parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and not self.flow.write_paused
            and (self.cycle is None or self.cycle.response_complete)
        ):
            self._direct_search = self._direct_handler.accept_request(self, self.url, self.headers)
        if not self._direct_search:
            self._start_asgi_request()

    def on_body(self, body: bytes) -> None:
        """Pass on a chunk of the body."""
        self._head_bytes = 0
        if self._direct_search:
            self._direct_search.body += body
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        """Mark the end of the body."""
        if self._direct_search:
            self._head_bytes = 0
            self._direct_handler.submit_search(self._direct_search)
        elif not self.parser.should_upgrade():
            self._head_bytes = 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """Send a buffered response head that no body followed."""
        self._last_activity_time = time.monotonic()
        self._coalescing_transport.flush()
        super().on_response_complete()

    def shutdown(self) -> None:
        """Close the connection after the current request."""
        if self._direct_search:
            self.fall_back_to_asgi()
        super().shutdown()

    def send_direct_response(self, headers: bytes, content: bytes) -> bool:
        """Answer the direct search with status 200. Return False if the client has disconnected."""
        self._direct_search = None
        if self._socket_transport.is_closing():
            return False
        parts = [b"HTTP/1.1 200 OK\r\n"]
        for header in self.server_state.default_headers:
            parts.append(b"%b: %b\r\n" % header)
        parts += headers, b"\r\n", content
        self._socket_transport.write(b"".join(parts))
        return True

    def fall_back_to_asgi(self) -> None:
        """Abandon the direct search, and replay what has arrived of it to the ASGI application."""
        search, self._direct_search = self._direct_search, None
        assert search
        search.is_abandoned = True
        if self._socket_transport.is_closing():
            return
        self._start_asgi_request()
        if search.body:
            super().on_body(search.body)
        if search.is_complete:
            super().on_message_complete()

    def _start_asgi_request(self) -> None:
        url, headers, expect_100_continue = self.url, self.headers, self.expect_100_continue
        super().on_message_begin()
        self.headers += headers
        self.expect_100_continue = expect_100_continue
        self.url, _, query_string = url.partition(b"?")
        super().on_headers_complete()
        self.scope["query_string"] = query_string.partition(b"#")[0]

    def _feed_parser(self, data: bytes) -> bytes:
        """Parse `data`. The parser stops at an upgrade offer, so return the input for its replacement."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":
                raise httptools.HttpParserError from None
            lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _close_if_idle(self) -> None:
        """Close a connection that has waited `IDLE_SECONDS` for its client, or else check again later.

        Rescheduling one timer is cheaper than cancelling and creating one for each request.
        """
        remaining_seconds = limits.IDLE_SECONDS
        has_response_pending = self.cycle is not None and not self.cycle.response_complete
        if self._head_bytes or not has_response_pending:
            remaining_seconds -= time.monotonic() - self._last_activity_time  # type: ignore[assignment]
        if remaining_seconds > 0:
            self._idle_timer = self.loop.call_later(remaining_seconds, self._close_if_idle)
        else:
            self.transport.close()


def _throttle_accept() -> None:
    """Sleep briefly after each connection of a burst, for at most 2% of the time.

    Otherwise the worker that has a CPU would accept a client's whole connection pool, and idle the others.
    """
    now = time.monotonic()
    if now - _last_accept_time[0] < _BURST_INTERVAL_SECONDS and now - _recent_pause_times[0] > 1:
        _recent_pause_times.append(now)
        time.sleep(0.02 / len(_recent_pause_times))
    _last_accept_time.append(now)


class _CoalescingTransport:
    """Buffers the head of a 200 response until its body is written, unless the body is streamed."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            head, self._head = self._head, b""
            self._transport.writelines((head, data))
        elif data[:12] == b"HTTP/1.1 200" and b"content-length" in data:
            self._head = data
        else:
            self._transport.write(data)

    def flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
