"""Starting servers on loopback, and generating load with wrk."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from nearkin.local_keys import read_local_key

NEARKIN = [sys.executable, "-m", "nearkin"]


@dataclass(frozen=True)
class LoadResult:
    """The measurements of one load run."""

    rate: float
    """Responses with status 200 per second."""
    median: float
    p99: float
    """Latencies, in milliseconds."""
    rejected: int = 0
    failed: int = 0


class Server:
    """A running server, and HTTP requests to it."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.process, self.port, self.seconds_to_ready = process, port, 0.0

    def send_request(self, method: str, path: str, body: Any = None) -> Any:
        """Send one request, and return the JSON of its response."""
        return next(self.send_requests(method, path, [body]))

    def send_requests(self, method: str, path: str, bodies: Iterable[Any]) -> Iterator[Any]:
        """Send each body over one connection, and yield the responses. Bytes are sent unchanged."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.connect()
        headers = {"Content-Type": "application/json"}
        for body in bodies:
            if "api-key" not in headers and (key := read_local_key(connection.sock)):
                headers["api-key"] = key
            content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request(method, path, content, headers)
            response = connection.getresponse()
            if (content := response.read()) and response.status >= 300:
                raise ConnectionError(f"{method} {path}: {response.status} {content[:300]!r}")
            yield json.loads(content)

    def run_load(self, path: str, bodies: Sequence[Any], connections: int, seconds: int) -> LoadResult:
        """POST `bodies` in a cycle, for `seconds`."""
        with tempfile.NamedTemporaryFile("w") as file:
            file.writelines(json.dumps(body) + "\n" for body in bodies)
            file.flush()
            script, url = Path(__file__).with_name("bodies.lua"), f"http://127.0.0.1:{self.port}{path}"
            flags = ["-t1", f"-c{connections}", f"-d{seconds}", "--timeout", "30", "-s", str(script)]
            output = subprocess.check_output(["wrk", *flags, url, "--", file.name], text=True)
        return LoadResult(**json.loads(output.splitlines()[-1]))

    def list_processes(self) -> list[psutil.Process]:
        """Return the server's process and its descendants."""
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]


@contextmanager
def start_server(
    build_command: Callable[[str], Sequence[Any]], probe: Callable[[Server], Any]
) -> Iterator[Server]:
    """Run a server until the block ends. `build_command` gets a free port; `probe` raises until it is ready.

    The server's output goes to a file, as that of a service does.
    """
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        start_time, arguments = time.perf_counter(), [*map(str, build_command(str(port)))]
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        server = Server(process, port)
        try:
            while not server.seconds_to_ready:
                try:
                    probe(server)
                    server.seconds_to_ready = time.perf_counter() - start_time
                except OSError:
                    if process.poll() is not None:
                        log.seek(0)
                        raise SystemExit(log.read().decode()) from None
                    time.sleep(0.02)
            yield server
        finally:
            process.terminate()
            process.wait()


def serve_gallery(gallery: Path, *flags: str) -> AbstractContextManager[Server]:
    """Serve a gallery until the block ends."""
    command = [*NEARKIN, "serve", gallery, *flags]
    return start_server(
        lambda port: [*command, "--port", port], lambda server: server.send_request("GET", "/readyz")
    )


def run_measured(command: Sequence[Any]) -> tuple[float, int, str]:
    """Return a command's seconds, peak resident bytes and output. Mapped pages count once they are read."""
    metered_command = [sys.executable, Path(__file__).with_name("meter.py"), *map(str, command)]
    output, _, last_line = subprocess.check_output(metered_command, text=True).rstrip().rpartition("\n")
    seconds, peak_bytes = last_line.split()
    return float(seconds), int(peak_bytes), output.strip()


def measure_medians(*functions: Callable[[], Any], rounds: int = 5) -> list[float]:
    """Return each function's median seconds. The runs are interleaved, so that noise affects all equally."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, durations in zip(functions, samples, strict=True):
            start_time = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start_time)
    return [sorted(durations[1:])[rounds // 2] for durations in samples]


def start_table(*header: str) -> Callable[..., None]:
    """Print the header of a Markdown table, and return a function that prints one row."""

    def print_row(*cells: Any) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print()
    print_row(*header)
    print("|---" + "|--:" * (len(header) - 1) + "|")
    return print_row
