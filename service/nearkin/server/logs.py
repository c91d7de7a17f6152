"""Structured logs: one JSON object a line, on standard error."""

import asyncio
import logging
import os
import select
import sys
import time
from contextlib import suppress

import orjson

_REQUEST_LINE = (
    b'{"time":%.3f,"level":"info","event":"request","request_id":"%b",'
    b'"method":"%b","route":"%b","status":%d,"ms":%.2f}\n'
)
_LINES_PER_WRITE = select.PIPE_BUF // 256
"""A write of up to PIPE_BUF bytes to a pipe is atomic, so the lines of two workers never interleave."""


def log_event(level: str, event: str, **fields: object) -> None:
    """Write one log line."""
    line = {"time": round(time.time(), 3), "level": level, "event": event, **fields}
    sys.stderr.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE).decode())


class AccessLog:
    """Buffers the log lines of requests, and writes them once per iteration of the event loop."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []

    def add_request(
        self, request_id: bytes, method: bytes, route: bytes, status: int, seconds: float
    ) -> None:
        """Log one request. The byte strings must need no escaping in JSON."""
        if not self._lines:
            asyncio.get_running_loop().call_soon(self._flush)
        self._lines.append(_REQUEST_LINE % (time.time(), request_id, method, route, status, seconds * 1000))

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        with suppress(OSError):  # A full log volume must not fail requests.
            for start in range(0, len(lines), _LINES_PER_WRITE):
                os.write(2, b"".join(lines[start : start + _LINES_PER_WRITE]))


class _JsonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        event = self.format(record).encode(errors="replace").decode()
        log_event(record.levelname.lower(), event, source=record.name)


def configure_logging() -> None:
    """Send the warnings of `logging` and `warnings` to the same log."""
    logging.basicConfig(level=logging.WARNING, handlers=[_JsonHandler()], format="%(message)s", force=True)
    logging.captureWarnings(True)
