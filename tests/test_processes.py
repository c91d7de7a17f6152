"""The job runner."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from nearkin.core import validate_metric
from nearkin.errors import InputError, NoSpaceError
from nearkin.processes import JobCrashedError, JobProcess, send_progress


def test_one_process_returns_results_progress_and_errors():
    reports = []
    with JobProcess("test", background=True, max_memory_bytes=8 << 30) as process:
        assert process.call(os.getpid) == process.pid != os.getpid()
        assert process.call(partial(os.nice, 0)) == min(os.nice(0) + 10, 19)
        process.call(partial(send_progress, "Step", 1, 2), lambda *report: reports.append(report))
        with pytest.raises(InputError, match="dot"):
            process.call(partial(validate_metric, "dot"))
        with pytest.raises(JobCrashedError, match="ValueError") as crash:
            process.call(partial(int, "private input"))
        if sys.platform == "linux":
            with pytest.raises(NoSpaceError):
                process.call(partial(bytearray, 9 << 30))
        os.kill(process.pid, signal.SIGINT)
        assert process.call(partial(abs, -3)) == 3
    assert reports == [("Step", 1, 2)]
    assert "private" not in f"{crash.value} {crash.value.details}"
    assert process.exit_code == -signal.SIGKILL


def test_exit_is_reported_with_its_status_and_output():
    with JobProcess("test", background=True) as process, pytest.raises(JobCrashedError) as crash:
        process.call(partial(sys.exit, "last words"))
    assert str(crash.value) == "the test process exited with status 1"
    assert crash.value.details == "last words\n"


def test_another_thread_cancels_a_call():
    with JobProcess("test") as process:
        threading.Timer(0.1, process.kill).start()
        with pytest.raises(JobCrashedError, match="status -9"):
            process.call(signal.pause)


ORPHANING_PROGRAM = """
import os, signal
from nearkin.processes import JobProcess
process = JobProcess("test", background=True)
print(process.call(os.getpid), flush=True)
process.submit(signal.pause)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_process_exits_when_its_parent_is_killed():
    pid = int(subprocess.run([sys.executable, "-c", ORPHANING_PROGRAM], stdout=subprocess.PIPE).stdout)
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
