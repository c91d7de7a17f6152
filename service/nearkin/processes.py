"""The job runner: calling functions in a child process.

Server workers, evaluations, compactions and isolated models all start here. The child is a new interpreter
that imports only what unpickling a call needs. `multiprocessing` would also import the user's main module.
"""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Self, cast

from nearkin.core import ProgressCallback, ignore_progress
from nearkin.errors import NearkinError, NoSpaceError, UnavailableError

_BACKGROUND_NICENESS = 10
_MAX_OUTPUT_BYTES = 2000
_CHILD_PROGRAM = f"from {__name__} import serve_calls; serve_calls()"

_parent_connection: Connection | None = None
_send_lock = threading.Lock()


class JobCrashedError(UnavailableError):
    """A job's process exited, or the job raised an exception that is not a `NearkinError`."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details
        """For logs: the end of the output, or a traceback without the message, which may quote input."""


class JobProcess:
    """A child process that runs one call at a time.

    It is killed when this object is closed or collected, and receives SIGTERM if the parent dies. SIGTERM
    raises `SystemExit` in the call, so that it can clean up. SIGINT is ignored: the parent handles it.
    """

    def __init__(
        self,
        name: str,
        *,
        background: bool = False,
        max_memory_bytes: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Start the process.

        Args:
            name: identifies it in error messages and in `ps`.
            background: lower its priority, make the OOM killer choose it first, and capture its output.
            max_memory_bytes: the limit of its data segment.
            pass_fds: descriptors that it inherits under the same numbers.
        """
        self.name = name
        self._connection, child_connection = Pipe()
        self._output = tempfile.TemporaryFile() if background else None  # noqa: SIM115 (closed by _release)
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_PROGRAM, f"nearkin-{name}", str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[descriptor, *pass_fds],
            )
        self._finalizer = weakref.finalize(
            self, _release, os.getpid(), self._process, self._connection, self._output
        )
        self._send((background, max_memory_bytes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        """The process id."""
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        """The exit status, negative for a signal, or None while the process runs."""
        return self._process.poll()

    def call[T](self, function: Callable[[], T], progress: ProgressCallback = ignore_progress) -> T:
        """Run `function` in the process and return its result. Bind its arguments with `functools.partial`.

        `progress` receives the function's calls of `send_progress`. A `NearkinError` is raised again here.
        Any other failure, a signal from another thread included, raises `JobCrashedError`.
        """
        self.submit(function)
        while True:
            match self._receive():
                case "progress", report:
                    progress(*report)
                case "error", error:
                    raise error
                case _, result:
                    return cast(T, result)

    def submit(self, function: Callable[[], object], *, exit_after: bool = False) -> None:
        """Start `function` in the process without waiting for it.

        With `exit_after`, it is the process's main function: the process exits when it returns, or with a
        traceback and status 1 when it raises.
        """
        self._send((function, exit_after))

    def poll_progress(self) -> bool:
        """Discard the progress reports of a submitted function, and return whether there were any."""
        has_reported = False
        with suppress(EOFError, OSError):
            while self._connection.poll():
                self._connection.recv()
                has_reported = True
        return has_reported

    def terminate(self) -> None:
        """Send SIGTERM. Any thread may call it."""
        self._process.terminate()

    def kill(self) -> None:
        """Send SIGKILL, and wait for the process to exit. Any thread may call it."""
        self._process.kill()
        self._process.wait()

    def wait(self, timeout_seconds: float | None = None) -> None:
        """Wait until the process has exited, or until the timeout."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_seconds)

    def close(self) -> None:
        """Kill the process, and close its descriptors."""
        self._finalizer()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # The process has exited, which `_receive` and `exit_code` report.
            self._connection.send(message)

    def _receive(self) -> tuple[str, Any]:
        try:
            return cast(tuple[str, Any], self._connection.recv())
        except EOFError, OSError:
            exit_code, output = self._process.wait(), b""
        if self._output and not self._output.closed:
            size = os.fstat(self._output.fileno()).st_size
            output = os.pread(self._output.fileno(), _MAX_OUTPUT_BYTES, max(size - _MAX_OUTPUT_BYTES, 0))
        raise JobCrashedError(
            f"the {self.name} process exited with status {exit_code}", output.decode(errors="replace")
        )


def send_progress(step: str, done: int, total: int) -> None:
    """Report progress from inside a `JobProcess` to its parent. Pass it to a job as its `progress`."""
    _send_to_parent("progress", (step, int(done), int(total)))


def serve_calls() -> None:
    """Run the parent's calls until it closes the connection. This is the child's main function."""
    global _parent_connection
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    _parent_connection = connection = Connection(int(sys.argv[2]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_terminate_with_parent, name="nearkin-parent-watch", daemon=True).start()
    with suppress(EOFError):
        _apply_limits(*connection.recv())
        while True:
            function, exit_after = connection.recv()
            if exit_after:
                function()
                return
            _send_to_parent(*_run_call(function))


def _run_call(function: Callable[[], object]) -> tuple[str, object]:
    try:
        return "result", function()
    except NearkinError as error:
        return "error", error
    except MemoryError:
        return "error", NoSpaceError("the job ran out of memory; run it with the command line")
    except Exception as error:  # Unpickling a library's exception would import that library in the parent.
        name = type(error).__name__
        details = "".join([*traceback.format_tb(error.__traceback__), name])
        return "error", JobCrashedError(f"the job failed with {name}", details)


def _send_to_parent(kind: str, payload: object) -> None:
    assert _parent_connection, "only the child of a JobProcess has a parent to report to"
    with _send_lock, suppress(ConnectionError):  # The parent is gone, and SIGTERM follows.
        _parent_connection.send((kind, payload))


def _terminate_with_parent() -> None:
    os.read(0, 1)  # The parent never writes to this pipe, so the read returns when it exits.
    signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGTERM)


def _apply_limits(background: bool, max_memory_bytes: int | None) -> None:
    if max_memory_bytes:
        with suppress(OSError, ValueError):  # macOS rejects the limit, and so does a lower hard limit.
            resource.setrlimit(resource.RLIMIT_DATA, (max_memory_bytes, max_memory_bytes))
    if background:
        os.nice(_BACKGROUND_NICENESS)
        with suppress(OSError):  # Only Linux has the file.
            Path("/proc/self/oom_score_adj").write_text("1000")


def _release(
    parent_pid: int, process: subprocess.Popen[bytes], connection: Connection, output: IO[bytes] | None
) -> None:
    if os.getpid() == parent_pid:  # A forked copy of the parent must leave the process alone.
        process.kill()
        process.wait()
    for handle in (connection, process.stdin, output):
        if handle:
            handle.close()
