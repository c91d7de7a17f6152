"""Real `nearkin` processes for tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

COMMAND = [sys.executable, "-m", "nearkin"]


def make_environment(overrides=None):
    """Return the environment without its NEARKIN_ variables. A PYTHONPATH in `overrides` is prepended."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NEARKIN_")}
    merged = inherited | (overrides or {})
    if "PYTHONPATH" in inherited and merged["PYTHONPATH"] != inherited["PYTHONPATH"]:
        merged["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
    return merged


def run_nearkin(*arguments, env=None, check=True, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=make_environment(env), **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def wait_until(condition, timeout_seconds=60):
    """Return the first true value of `condition()`. Polling backs off, to leave the CPU to what it awaits."""
    start_time = time.monotonic()
    while not (value := condition()):
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < timeout_seconds, f"still false after {timeout_seconds} s"
        time.sleep(min(0.02 + elapsed_seconds / 20, 0.5))
    return value


def open_client(url, headers=None):
    limits = httpx.Limits(keepalive_expiry=70)
    return httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False, limits=limits)


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    key_headers: dict
    """The header with the key that the server generated. Empty if it has configured keys."""
    client: httpx.Client
    """Sends `key_headers`."""
    anonymous_client: httpx.Client
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def workers(self):
        return self.find_child_processes("nearkin-worker")

    def find_child_processes(self, argument):
        """Return the server's descendants that have `argument` in their command line."""
        processes = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if argument in child.cmdline():
                    processes.append(child)
        return processes


@contextmanager
def run_server(*arguments, env=None, workers=1, wait_until_ready=True, launcher=()):
    """Run `nearkin serve` on a free port. The first start may compile the kernels.

    `launcher` is a command that ends by executing its arguments.
    """
    with tempfile.NamedTemporaryFile("a") as output:
        command = [*COMMAND, "serve", "--port", "0", "--workers", str(workers), *map(str, arguments)]
        process = subprocess.Popen(
            [*launcher, *command], stdout=output, stderr=output, env=make_environment(env)
        )
        log_file = Path(output.name)

        def poll_running(condition):
            assert process.poll() is None, log_file.read_text()
            return condition

        try:
            banner = wait_until(
                lambda: poll_running(
                    re.search(r"http://\S+:(\d+)\n(?s:.*#key=(\w+))?", log_file.read_text())
                ),
                300,
            )
            url, key_headers = f"http://127.0.0.1:{banner[1]}", {"api-key": banner[2]} if banner[2] else {}
            with open_client(url, key_headers) as client, open_client(url) as anonymous_client:
                if wait_until_ready:
                    wait_until(lambda: poll_running(client.get("/readyz").status_code == 200), 300)
                yield Server(process, url, key_headers, client, anonymous_client, log_file)
        finally:
            process.terminate()
            process.wait(90)
