"""One replica of a shard, in a process that Ray runs and restarts."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nearkin.compute.ragged import Entries
from nearkin.core import Floats
from nearkin.distributed.ray_connection import load_ray
from nearkin.index.flat import FlatIndex
from nearkin.index.neighbour_index import RowSubset

ray = load_ray()

LEASE_SECONDS = 15.0
"""Servers share replicas. A replica exits when no server has contacted it for this long."""
_MAX_CACHED_SUBSETS = 64
_SUBSET_CACHE_BYTES = 256 << 20
_SUBSET_BYTES_PER_ROW = 5


class ShardRequest(NamedTuple):
    """The arguments of `NeighbourIndex.search`, with the subset replaced by a digest of the shard's part."""

    queries: Floats
    k: int
    extra: int
    exact: bool
    subset_digest: bytes | None = None
    subset_bits: bytes | None = None
    """That part, as a bit for each row. It is sent only to a replica that has not cached the digest."""


class ShardActor:
    """Searches one shard for any server, and exits when its lease expires."""

    def __init__(self, open_shard: Callable[[], FlatIndex], name: str, sibling_names: list[str]) -> None:
        """The shard is opened lazily: Ray never restarts an actor whose constructor fails."""
        self._open_shard = open_shard
        self._shard: FlatIndex | None = None
        self._first_row = 0
        self._subsets: dict[bytes, RowSubset] = {}
        self._lock = threading.Lock()
        self._last_contact_time = time.monotonic()
        threading.Thread(target=self._wait_for_expiry, args=(name, sibling_names), daemon=True).start()

    @ray.method(concurrency_group="pings")  # type: ignore[untyped-decorator]
    def check_health(self) -> None:
        """Return once the shard can be searched. This call does not queue behind searches."""
        self._get_shard()

    @ray.method(concurrency_group="pings")  # type: ignore[untyped-decorator]
    def has_lease(self) -> bool:
        """Return whether a server has made contact within `LEASE_SECONDS`."""
        return time.monotonic() - self._last_contact_time < LEASE_SECONDS

    def search(self, request: ShardRequest) -> Entries | None:
        """Search the shard. Return None to request the bits of a subset that is not cached."""
        shard = self._get_shard()
        subset = None
        if request.subset_digest:
            subset = self._get_subset(request.subset_digest, request.subset_bits, shard.row_count)
            if not subset:
                return None
        # Arrays arrive read-only, and kernels take writable queries.
        table = shard.search(request.queries.copy(), request.k, request.extra, subset, request.exact)
        table["row"][table["row"] >= 0] += self._first_row
        return table

    def _get_shard(self) -> FlatIndex:
        """Renew the lease, and return the shard with local rows, which keep its masks short."""
        with self._lock:
            self._last_contact_time = math.inf
            try:
                if not self._shard:
                    shard = self._open_shard()
                    local_shard = shard.with_local_rows()
                    # This loads the kernels.
                    local_shard.search(local_shard.vectors.get_vectors(np.zeros(4, np.int32)), 1)
                    self._shard, self._first_row = local_shard, shard.row_range.start
                return self._shard
            finally:
                self._last_contact_time = time.monotonic()

    def _get_subset(self, digest: bytes, bits: bytes | None, row_count: int) -> RowSubset | None:
        """Return the subset `digest` from an LRU cache, or else decode and cache `bits` if they were sent."""
        with self._lock:
            subset = self._subsets.pop(digest, None)
            if not subset and bits:
                subset = RowSubset(
                    np.unpackbits(np.frombuffer(bits, np.uint8), count=row_count).view(np.bool_)
                )
            if subset:
                capacity = min(
                    _MAX_CACHED_SUBSETS, _SUBSET_CACHE_BYTES // (_SUBSET_BYTES_PER_ROW * row_count)
                )
                if len(self._subsets) > capacity:
                    del self._subsets[next(iter(self._subsets))]
                self._subsets[digest] = subset
            return subset

    def _wait_for_expiry(self, name: str, sibling_names: list[str]) -> None:
        """Remove all replicas of this shard once none has a lease, even if this one lost its own earlier."""
        while self.has_lease() or any(map(_has_remote_lease, sibling_names)):
            time.sleep(1)
        # A sibling that is waiting for a node cannot remove itself.
        for replica_name in (*sibling_names, name):
            with suppress(ValueError):
                ray.util.remove_placement_group(ray.util.get_placement_group(replica_name))


def _has_remote_lease(actor_name: str) -> bool:
    try:
        return bool(ray.get(ray.get_actor(actor_name).has_lease.remote(), timeout=2))
    except ray.exceptions.RayError, ValueError:
        return False
