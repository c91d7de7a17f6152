"""When a compaction starts."""

import time
from types import SimpleNamespace

import pytest

import reference
from nearkin import Gallery
from nearkin.gallery.writes import compaction_policy
from nearkin.gallery.writes.compaction_policy import CompactionPolicy
from nearkin.store.filesystem import lock_directory

VECTORS = reference.make_clustered_vectors(300, 4)[0]


@pytest.fixture
def clock(monkeypatch):
    """The policy's clock, which a test advances by adding to `seconds`."""
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = lambda: clock.seconds
    clock.time = lambda: time.time() + clock.seconds
    monkeypatch.setattr(compaction_policy, "time", clock)
    return clock


@pytest.fixture
def gallery(tmp_path):
    Gallery.build(VECTORS[:10], tmp_path, k1=3)
    return Gallery.open(tmp_path, auto_compact=False)


def test_compaction_waits_for_a_bulk_load_the_lock_and_the_backoff(gallery, clock):
    policy = CompactionPolicy(gallery._reader)
    assert not policy.should_start()
    gallery.put([*range(10, 300)], VECTORS[10:])
    clock.seconds += 0.5
    assert not policy.should_start()
    clock.seconds += 0.5
    with lock_directory(gallery.path):
        assert not policy.should_start()
    assert policy.should_start()

    policy.record_outcome(OSError("disk error"))
    clock.seconds += 30
    assert (policy.should_start(), policy.failure) == (False, "compaction failed: disk error")
    clock.seconds += 40
    assert policy.should_start()
    gallery.compact()
    assert len(gallery) == 300
    assert (policy.should_start(), policy.failure) == (False, None)


def test_old_write_of_another_process_starts_a_compaction(gallery, clock):
    policy = CompactionPolicy(gallery._reader)
    Gallery.open(gallery.path, auto_compact=False).delete("1")
    assert not policy.should_start()
    clock.seconds += compaction_policy.MAX_WRITE_AGE_SECONDS + 1
    assert policy.should_start()
