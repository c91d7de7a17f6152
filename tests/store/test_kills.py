"""Killing a writer at random moments, against a model of what it acknowledged."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from nearkin import Gallery
from nearkin.errors import InputError
from servers import wait_until
from store import random_writer


def assert_cursor_resumes(gallery, page, items, steps):
    """A cursor from before `steps` gives the rest of the items that survived them all."""
    remaining_ids = list(items)[len(page.items) :]
    for step in steps:
        items = random_writer.apply_step_to_model(items, step)
        remaining_ids = [id for id in remaining_ids if id in items]
    if page.next and any(random_writer.generate_step(step)[0] == "build" for step in steps):
        with pytest.raises(InputError, match="built again"):
            gallery.page(cursor=page.next)
    elif page.next:
        assert [item.id for item in gallery.page(cursor=page.next).items] == remaining_ids


def test_random_kills_lose_nothing_and_split_no_batch(tmp_path):
    """NEARKIN_KILLS sets the number of kills."""
    directory, delays = tmp_path / "gallery", random.Random(0)
    searcher = Gallery.create(directory, 3, metric="l2", k1=3)
    items, next_step = {}, 0
    command = [sys.executable, random_writer.__file__, str(directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        for _ in range(int(os.environ.get("NEARKIN_KILLS", 10))):
            # A handle that is open already learns of an unacknowledged write only a moment later.
            page, before = Gallery.open(directory).page(limit=3), items
            print(next_step, file=parent.stdin, flush=True)
            child = int(parent.stdout.readline())
            try:
                deadline = time.monotonic() + delays.uniform(0, 0.2)
                while time.monotonic() < deadline:
                    searcher.search([1, 2, 3])
                    time.sleep(0.003)
            finally:
                os.kill(child, signal.SIGKILL)
            steps = []
            while not (line := parent.stdout.readline()).startswith("ended"):
                steps.append(int(line))
                items, next_step = random_writer.apply_step_to_model(items, int(line)), int(line) + 1
            assert line.split() == ["ended", str(-signal.SIGKILL)]

            gallery = Gallery.open(directory)
            gallery.verify()
            actual_items = {item.id: item.metadata for item in gallery.items()}
            assert list(actual_items.items()) in (
                list(items.items()),
                list(random_writer.apply_step_to_model(items, next_step).items()),
            )
            assert {hit.id: hit.metadata for hit in gallery.search([1, 2, 3], k=100)} == actual_items
            for id, fields in actual_items.items():
                assert gallery.get(id).vector.tolist() == random_writer.generate_vector(id, fields["step"])
            assert_cursor_resumes(gallery, page, before, steps + [next_step] * (actual_items != items))
            items, next_step = actual_items, next_step + 1
    searcher.compact()
    assert len(searcher) == len(items)
    # An automatic compaction may still have a generation staged.
    wait_until(lambda: len(list(directory.glob("data-*"))) == 1)
