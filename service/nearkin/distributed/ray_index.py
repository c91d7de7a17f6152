"""The index over shards on Ray: it searches one replica of each shard, and merges the results."""

import math
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from nearkin.compute.ragged import Entries
from nearkin.compute.top_k import merge_top_k
from nearkin.core import Floats
from nearkin.distributed.ray_connection import load_ray
from nearkin.distributed.replicas import Replica, ReplicaSet, ShardSpec
from nearkin.distributed.shard_actor import ShardRequest
from nearkin.errors import UnavailableError
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset

ray = load_ray()

START_TIMEOUT_SECONDS = 120.0
_POLL_SECONDS = 0.5


@dataclass
class _ShardCall:
    """A search of one shard, which fails over from replica to replica until one answers."""

    replica_set: ReplicaSet
    request: ShardRequest
    subset_bits: bytes | None
    tried_replicas: list[Replica] = field(default_factory=list)
    pending_reply: Any = None

    def send(self) -> None:
        """Send the request to a replica that has not received it."""
        self.tried_replicas.append(self.replica_set.choose_replica(self.tried_replicas))
        self.pending_reply = self.tried_replicas[-1].actor.search.remote(self.request)

    def wait_for_table(self) -> Entries:
        """Return the result. A search has no timeout while its replica passes health checks."""
        while True:
            replica = self.tried_replicas[-1]
            try:
                table: Entries | None = ray.get(self.pending_reply, timeout=_POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                if replica.error:
                    self.send()
            except ray.exceptions.RayError as error:
                replica.record_error(error)
                self.send()
            else:
                if table is not None:
                    return table
                request = self.request._replace(subset_bits=self.subset_bits)
                self.pending_reply = replica.actor.search.remote(request)


class RayIndex(NeighbourIndex):
    """An index over shards whose replicas are Ray actors."""

    def __init__(self, specs: Sequence[ShardSpec], replica_count: int) -> None:
        """Start or find the replicas, and return when every shard can be searched."""
        self.shards = [ReplicaSet(spec, number, replica_count) for number, spec in enumerate(specs)]
        self._row_ranges = [spec.row_range for spec in specs]
        self._packed_subsets = weakref.WeakKeyDictionary[RowSubset, list[tuple[bytes, bytes]]]()
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.outage:
            if time.monotonic() > deadline:
                memory_gib = max(spec.memory_bytes for spec in specs) / 2**30
                raise UnavailableError(
                    f"{self.outage}; each node needs nearkin, the gallery at the same path, and "
                    f"{memory_gib:.2f} GiB of Ray's memory for each replica"
                )
            time.sleep(0.05)
            for shard in self.shards:
                shard.poll()
        released = threading.Event()
        self.release = weakref.finalize(self, released.set)
        """Stop renewing the replicas' leases. They exit unless another server uses them."""
        threading.Thread(
            target=_poll_shards, args=(self.shards, released), name="shards", daemon=True
        ).start()

    @property
    def outage(self) -> str | None:
        """The reason why a shard cannot be searched at present, or None."""
        return next(filter(None, (shard.outage for shard in self.shards)), None)

    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        """See `NeighbourIndex.search`."""
        calls = [
            _ShardCall(shard, ShardRequest(queries, k, extra, exact, digest), bits)
            for shard, (digest, bits) in zip(self.shards, self._pack_subset(subset), strict=True)
        ]
        for call in calls:
            call.send()
        return merge_top_k([call.wait_for_table() for call in calls], k + extra)

    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        """Return infinity, since a search waits for the network."""
        return math.inf

    def _pack_subset(self, subset: RowSubset | None) -> Sequence[tuple[bytes | None, bytes | None]]:
        """Return each shard's part of `subset`, as its digest and its bits."""
        if not subset:
            return [(None, None)] * len(self.shards)
        parts = self._packed_subsets.get(subset)
        if parts is None:
            bitsets = (np.packbits(subset.mask[row_range]).tobytes() for row_range in self._row_ranges)
            parts = self._packed_subsets[subset] = [(xxhash.xxh3_128_digest(bits), bits) for bits in bitsets]
        return parts


def _poll_shards(shards: Sequence[ReplicaSet], released: threading.Event) -> None:
    while not released.wait(_POLL_SECONDS):
        for shard in shards:
            shard.poll()
