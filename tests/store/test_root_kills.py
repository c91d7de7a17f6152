"""Killing each change of a root before each of its file operations."""

import json
import subprocess
import sys

from store import root_changes

BEFORE = {"first": 1, "second": 2, "live": "first"}
AFTER = {
    "make": BEFORE | {"new": 0},
    "alias": BEFORE | {"live": "second"},
    "unalias": {"first": 1, "second": 2},
    "drop": {"first": 1, "live": "first"},
}


def test_killed_root_change_is_atomic_and_can_be_retried(tmp_path):
    process = subprocess.run(
        [sys.executable, root_changes.__file__, tmp_path], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    outcomes = set()
    for change, after_kill, after_retry, generations in map(json.loads, process.stdout.splitlines()):
        assert after_kill in (BEFORE, AFTER[change])
        assert after_retry == AFTER[change]
        assert generations == len(AFTER[change].keys() - {"live"})
        outcomes.add((change, after_kill == BEFORE))
    assert outcomes == {(change, absent) for change in AFTER for absent in (True, False)}
