"""Kills each change of a root just before one of its file operations after another. A test runs this file.

For each kill it prints a line of JSON: the change, what the root then held, and what it held after a retry.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from nearkin import Gallery, NearkinError
from nearkin.store.gallery_root import GalleryRoot

OPERATIONS = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}
CHANGES = {
    "make": lambda root: Gallery.create(root.get_unused_directory("new"), 2),
    "alias": lambda root: root.set_alias("live", "second"),
    "unalias": lambda root: root.remove_alias("live"),
    "drop": lambda root: root.drop_gallery("second"),
}


def run_until_killed(change, root, operation_count):
    def count_operation(event, _):
        nonlocal operation_count
        operation_count -= event in OPERATIONS
        if operation_count < 0 and event in OPERATIONS:
            os.kill(os.getpid(), signal.SIGKILL)

    child = os.fork()
    if not child:
        sys.addaudithook(count_operation)
        change(root)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def read_root_state(root):
    names = filter(root.has_gallery, root.list_names())
    return {
        name: len(Gallery.open(root.directory / name, auto_compact=False)) for name in names
    } | root.list_aliases()


def main(directory):
    start, root = directory / "start", GalleryRoot(directory / "root")
    for size, name in enumerate(["first", "second"], 1):
        Gallery.create(start / name, 2).put([*"ab"[:size]], [[1, 2], [2, 1]][:size])
    GalleryRoot(start).set_alias("live", "first")
    for name, change in CHANGES.items():
        # Most operations of creating and dropping are alike: one for each of a generation's files.
        for operation_count in itertools.count(0, {"make": 7, "drop": 2}.get(name, 1)):
            shutil.rmtree(root.directory, ignore_errors=True)
            shutil.copytree(start, root.directory, symlinks=True)
            if not run_until_killed(change, root, operation_count):
                break
            after_kill = read_root_state(root)
            root.finish_drops()
            with suppress(NearkinError):
                change(root)
            generations = len(list(root.directory.glob("[!l]*/data-*")))
            print(json.dumps([name, after_kill, read_root_state(root), generations]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
