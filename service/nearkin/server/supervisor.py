"""The supervisor: it starts the workers, replaces those that exit or hang, and stops them."""

import gc
import ipaddress
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nearkin import limits
from nearkin.errors import InputError, NearkinError, UnavailableError
from nearkin.local_keys import generate_key_file
from nearkin.processes import JobProcess
from nearkin.server.config import ServerConfig, format_local_url
from nearkin.server.logs import configure_logging, log_event
from nearkin.store.gallery_root import GalleryRoot
from nearkin.store.manifest import compute_fingerprint, read_manifest, verify_files
from nearkin.store.write_log import verify_log

_BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_POLL_INTERVAL_SECONDS = 0.1
_STARTUP_TIMEOUT_SECONDS = 600
_UNRESPONSIVE_SECONDS = 10
"""At shutdown, a worker without a heartbeat for this long is killed, since it would keep the port open."""


def serve(config: ServerConfig, host: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT, and return when the requests in flight have finished."""
    with _bind_listener(host, port) as listener, tempfile.TemporaryDirectory(prefix="nearkin-") as directory:
        config = replace(
            config,
            verified_fingerprints=_verify_galleries(config),
            is_loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback,
        )
        # The workers already use every CPU, so BLAS threads would only contend.
        os.environ.update(dict.fromkeys(_BLAS_THREAD_VARIABLES, "1"))
        configure_logging()
        signals, workers = _capture_stop_signals(), list[_Worker]()
        try:
            # The key file is removed while this server still owns the port.
            with _ensure_api_key(config, listener) as config:
                _print_banner(config, listener)
                while not signals:
                    workers[:] = [worker for worker in workers if worker.poll_alive()]
                    while len(workers) < config.workers:
                        workers.append(_Worker(config, listener, Path(directory)))
                    time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            _stop_workers(workers, listener)


class _Worker:
    """The supervisor's handle of one worker process."""

    def __init__(self, config: ServerConfig, listener: socket.socket, runtime_directory: Path) -> None:
        self.process = JobProcess("worker", pass_fds=[listener.fileno()])
        self.process.submit(
            partial(_start_worker, config, listener.fileno(), runtime_directory), exit_after=True
        )
        self._has_started, self._missed_heartbeats = False, 0

    def poll_alive(self) -> bool:
        """Return whether the process runs, after killing it if it hangs. Call it once per poll interval."""
        # Polls are counted instead of seconds, so that resuming from system sleep kills no worker.
        self._missed_heartbeats += 1
        if self.process.poll_progress():
            self._has_started, self._missed_heartbeats = True, 0
        timeout_seconds = limits.STUCK_SECONDS if self._has_started else _STARTUP_TIMEOUT_SECONDS
        if self._missed_heartbeats * _POLL_INTERVAL_SECONDS > timeout_seconds:
            log_event("error", f"worker [{self.process.pid}] is stuck", seconds=timeout_seconds)
            self.process.kill()
        exit_code = self.process.exit_code
        if exit_code is None:
            return True
        if 0 < exit_code < 128 and not self._has_started:
            raise UnavailableError("a worker could not start; the log above has the cause")
        log_event("warning", f"worker [{self.process.pid}] died", exit=exit_code)
        self.process.close()
        return False

    def request_stop(self) -> None:
        """Ask the worker to close its listener and drain its requests, or kill it if it is unresponsive."""
        if self._missed_heartbeats * _POLL_INTERVAL_SECONDS > _UNRESPONSIVE_SECONDS:
            self.process.kill()
        else:
            self.process.terminate()


def _start_worker(config: ServerConfig, listener_descriptor: int, runtime_directory: Path) -> None:
    """Import the application inside the worker's process, and run it."""
    gc.disable()  # Imports allocate many objects and little garbage. `run_worker` enables it again.
    from nearkin.server.app import run_worker

    run_worker(config, socket.socket(fileno=listener_descriptor), runtime_directory)


@contextmanager
def _ensure_api_key(config: ServerConfig, listener: socket.socket) -> Iterator[ServerConfig]:
    """Yield `config`, with a generated read-write key if it has no key."""
    if config.write_keys or config.read_keys:
        yield config
        return
    with generate_key_file(listener) as (key, path):
        yield replace(config, write_keys=(key,), generated_key_file=path)


def _print_banner(config: ServerConfig, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    names = list(config.galleries)
    if config.root:
        names.append(f"the galleries in {config.root}")
    lines = [f"Serving {', '.join(names)} at http://{f'[{host}]' if ':' in host else host}:{port}"]
    if config.generated_key_file:
        is_read_open = config.is_loopback or config.allow_anonymous
        lines += [
            f"{'Writes' if is_read_open else 'All requests'} require the key in {config.generated_key_file}",
            "It lasts until the server stops. Set NEARKIN_API_KEY for a permanent key.",
            f"Open the page with that key: {format_local_url(host, port)}/#key={config.write_keys[0]}",
        ]
    print("\n".join(lines), file=sys.stderr, flush=True)


def _capture_stop_signals() -> list[int]:
    """Return a list to which each SIGINT, SIGTERM and SIGHUP is appended."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup` ignores SIGHUP.
            signal.signal(number, lambda number, _: signals.append(number))
    return signals


def _stop_workers(workers: list[_Worker], listener: socket.socket) -> None:
    """Close the port, so that a proxy fails over to another replica, and drain the requests in flight."""
    listener.close()
    for worker in workers:
        worker.request_stop()
    deadline = time.monotonic() + limits.SHUTDOWN_SECONDS + 5
    for worker in workers:
        worker.process.wait(max(deadline - time.monotonic(), 0))
        worker.process.close()


def _bind_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.socket(family, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:  # `read_local_key` relies on "::" accepting IPv4 too.
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((host, port))
        listener.listen(2048)
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host}:{port} ({error}); choose another --port or --host"
        ) from error
    return listener


def _verify_galleries(config: ServerConfig) -> tuple[str, ...]:
    """Verify checksums once for all workers, and return the fingerprints. A damaged PATH raises."""
    fingerprints = [_verify_gallery(directory) for directory in config.galleries.values()]
    if config.root:
        root = GalleryRoot(config.root)
        for name in root.list_names():
            with suppress(NearkinError, OSError):  # The workers report the damage, and serve the others.
                if root.has_gallery(name):
                    fingerprints.append(_verify_gallery(root.directory / name))
    return tuple(fingerprints)


def _verify_gallery(directory: Path) -> str:
    manifest = read_manifest(directory)
    fingerprint = compute_fingerprint(directory, manifest)
    verify_files(directory, manifest)
    verify_log(directory, manifest)
    return fingerprint
