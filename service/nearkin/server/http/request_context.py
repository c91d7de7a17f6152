"""One request and its response: body limits, gzip decoding, common headers and disconnect detection."""

import asyncio
import zlib
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from nearkin import limits
from nearkin.server.error_responses import HttpError, make_overload_error

_JSON_HEADER = (b"content-type", b"application/json")
_NOSNIFF_HEADER = (b"x-content-type-options", b"nosniff")
_GZIP_WINDOW_BITS = zlib.MAX_WBITS + 16
_DECODED_CHUNK_BYTES = 1 << 18


@dataclass(slots=True)
class BufferedBytes:
    """The total size of the request bodies that one worker holds."""

    total: int = 0


class RequestContext:
    """Wraps the ASGI `receive` and `send` of one request."""

    def __init__(
        self, request_id: bytes, receive: Receive, send: Send, max_body_bytes: int, buffered: BufferedBytes
    ) -> None:
        self.request_id = request_id
        self.status = 0
        """The response's status code, or 0 until the response has started."""
        self.is_disconnected = False
        self._receive, self._send = receive, send
        self._max_body_bytes, self._buffered = max_body_bytes, buffered
        self._body_bytes = 0
        self._body_started = self._body_complete = self._response_complete = False
        self._disconnect_watcher: asyncio.Task[None] | None = None

    def prepare_body(self, headers: dict[bytes, bytes]) -> None:
        """Reject a body whose declared size or encoding is not allowed, and set up gzip decoding."""
        content_length = int(headers.get(b"content-length", 0))
        if content_length > limits.SEARCH_BODY_BYTES:
            self._validate_large_body(content_length)
        encoding = headers.get(b"content-encoding")
        if encoding is None or encoding.lower() in (b"", b"identity"):
            return
        if encoding.lower() not in (b"gzip", b"x-gzip"):
            message = f"the body's Content-Encoding is {encoding.decode('latin-1')!r:.60}; send gzip, or none"
            raise HttpError(415, "invalid_input", message, {"Accept-Encoding": "gzip"})
        self._receive = _GzipDecoder(self._receive, self._max_body_bytes).receive

    async def receive(self) -> Message:
        """Return the next chunk of the body. The size limit also applies to chunked and gzip bodies."""
        if self._body_complete:
            return await self._receive()
        if self._body_started:
            message = await _receive_with_timeout(self._receive)
        else:
            # Until the body starts, the protocol's idle timeout applies.
            message = await self._receive()
        chunk_bytes = len(message.get("body", b""))
        self._body_started, self._body_complete = True, not message.get("more_body")
        self._body_bytes += chunk_bytes
        self._buffered.total += chunk_bytes
        if self._body_bytes > limits.SEARCH_BODY_BYTES:
            self._validate_large_body(self._body_bytes)
        return message

    async def read_body(self) -> bytes:
        """Return the whole body."""
        chunks = []
        while not self._body_complete:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunks.append(message["body"])
        return b"".join(chunks)

    async def send(self, message: Message) -> None:
        """Send a part of the response, adding the headers that every response has."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id), _NOSNIFF_HEADER]
        else:
            self._response_complete = not message.get("more_body")
        await self._send(message)

    async def send_json(self, content: bytes) -> None:
        """Send a complete JSON response with status 200."""
        headers = [_JSON_HEADER, (b"content-length", b"%d" % len(content))]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.send({"type": "http.response.body", "body": content})

    def cancel_on_disconnect(self, handler: asyncio.Task[None]) -> None:
        """Cancel `handler` if the client disconnects. One that is reading the body notices by itself."""
        if self._body_complete and not self._disconnect_watcher:
            self._disconnect_watcher = asyncio.create_task(self._wait_for_disconnect(handler))

    def close(self) -> None:
        """Release the request's share of the buffered bytes, and stop watching the client."""
        self._buffered.total -= self._body_bytes
        if self._disconnect_watcher:
            self._disconnect_watcher.cancel()

    async def _wait_for_disconnect(self, handler: asyncio.Task[None]) -> None:
        await self._receive()  # After the body, the only ASGI message is `http.disconnect`.
        if not self._response_complete:
            self.is_disconnected = True
            handler.cancel()

    def _validate_large_body(self, body_bytes: int) -> None:
        _validate_body_size(body_bytes, self._max_body_bytes)
        if self._buffered.total > limits.QUEUED_BYTES:
            raise make_overload_error("large bodies")


class _GzipDecoder:
    """Decodes a gzip body in bounded chunks, so that the size limit applies before memory is allocated."""

    def __init__(self, receive: Receive, max_body_bytes: int) -> None:
        self._receive, self._max_body_bytes = receive, max_body_bytes
        self._decompressor, self._member_count = zlib.decompressobj(_GZIP_WINDOW_BITS), 1
        self._pending_input, self._encoded_bytes, self._has_more_input = b"", 0, True

    async def receive(self) -> Message:
        if self._pending_input:
            await asyncio.sleep(0)  # Yield to other requests between two chunks.
        else:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return message
            self._pending_input, self._has_more_input = message["body"], message.get("more_body", False)
            self._encoded_bytes += len(self._pending_input)
            _validate_body_size(self._encoded_bytes, self._max_body_bytes)
        chunk = self._decode_chunk()
        has_more = self._has_more_input or bool(self._pending_input)
        if not has_more and self._encoded_bytes and not self._decompressor.eof:
            raise HttpError(400, "invalid_input", "the gzip body is truncated; send all of it")
        return {"type": "http.request", "body": chunk, "more_body": has_more}

    def _decode_chunk(self) -> bytes:
        if self._decompressor.eof and self._pending_input:
            self._start_member()
        try:
            chunk = self._decompressor.decompress(self._pending_input, _DECODED_CHUNK_BYTES)
        except zlib.error as error:
            message = f"the body's Content-Encoding is gzip, but it cannot be decompressed ({error})"
            raise HttpError(400, "invalid_input", message) from None
        self._pending_input = self._decompressor.unused_data or self._decompressor.unconsumed_tail
        return chunk

    def _start_member(self) -> None:
        """Start the next of the concatenated members that RFC 1952 allows. Each has a fixed cost."""
        self._member_count += 1
        if self._member_count > limits.GZIP_MEMBERS:
            message = f"the gzip body has more than {limits.GZIP_MEMBERS:,} members; compress it as one"
            raise HttpError(413, "too_large", message)
        self._decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS)


def _validate_body_size(body_bytes: int, max_body_bytes: int) -> None:
    if body_bytes > max_body_bytes:
        message = (
            f"the body has {body_bytes:,} bytes or more; this route takes {max_body_bytes:,}, so send less"
        )
        raise HttpError(413, "too_large", message)


async def _receive_with_timeout(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            return await receive()
    except TimeoutError:
        message = f"no data of the body arrived for {limits.BODY_SECONDS} seconds; send the request again"
        raise HttpError(408, "timeout", message) from None
