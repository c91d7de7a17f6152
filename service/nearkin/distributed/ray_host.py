"""Hosting the shards of a gallery's current generation on a Ray cluster."""

import logging
from functools import partial
from pathlib import Path

import xxhash

from nearkin.distributed.ray_connection import connect
from nearkin.distributed.ray_index import RayIndex
from nearkin.distributed.replicas import ShardSpec
from nearkin.errors import InputError
from nearkin.index.index_files import get_index_filename, get_shard_ranges, open_local_index, open_shard
from nearkin.index.neighbour_index import NeighbourIndex
from nearkin.store.manifest import Manifest

_logger = logging.getLogger("nearkin")


class RayHost:
    """The `ShardHost` that runs `replica_count` replicas of each shard on the cluster at `address`."""

    def __init__(self, address: str, replica_count: int) -> None:
        if replica_count < 1:
            raise InputError(f"replicas is {replica_count}; each shard needs at least 1")
        connect(address)
        self._replica_count = replica_count
        self._index: RayIndex | None = None

    @property
    def outage(self) -> str | None:
        """The reason why the shards cannot be searched at present, or None."""
        index = self._index
        return index.outage if index else None

    def open(self, generation: Path, manifest: Manifest) -> NeighbourIndex:
        """Start the replicas of `generation`. Once they can be searched, release the previous ones."""
        index = None
        if manifest.request.shards == 1:
            _logger.warning("%s has one shard, so it is served without Ray", generation.parent)
        else:
            index = RayIndex(_create_shard_specs(generation.resolve(), manifest), self._replica_count)
        previous_index, self._index = self._index, index
        if previous_index:
            previous_index.release()
        return index or open_local_index(generation, manifest)


def _create_shard_specs(generation: Path, manifest: Manifest) -> list[ShardSpec]:
    specs = []
    for shard, row_range in enumerate(get_shard_ranges(manifest.size, manifest.request.shards)):
        name = f"{xxhash.xxh3_64_hexdigest(bytes(generation))}-{shard}"
        if manifest.search_parameters:
            memory_bytes = manifest.files[get_index_filename(shard)][0]
        else:
            memory_bytes = 4 * manifest.dimension * (row_range.stop - row_range.start)
        specs.append(
            ShardSpec(name, row_range, partial(open_shard, generation, manifest, shard), memory_bytes)
        )
    return specs
