"""Estimating the memory and disk space of a build before it starts."""

import shutil
from pathlib import Path

import psutil

from nearkin.compute import cgroups
from nearkin.compute.chunks import MAX_CHUNK_ROWS, WorkerPool
from nearkin.errors import NoSpaceError

_GIB = 1 << 30
_ITEM_BYTES = 300
"""The memory of an id and its metadata while they are indexed."""
_INDEX_OVERHEAD_BYTES = {8: 160, 4: 8}
"""What the index stores beside each code, by the code's bits: HNSW links, or an inverted list's id."""


def get_available_memory() -> int:
    """Return the machine's available memory, capped by the limits of this process's control groups."""
    return int(min(psutil.virtual_memory().available, cgroups.get_available_memory()))


def plan_code_bits(
    directory: Path,
    row_count: int,
    dimension: int,
    k1: int,
    shard_count: int,
    workers: WorkerPool,
    out_of_core: bool,
) -> int:
    """Choose the bits per dimension in the index: 8, or 4 if 8 would not fit in memory.

    Raise `NoSpaceError` for a build that fits neither way, or not on the disk of `directory`, which exists.
    `out_of_core` says that the kNN graph is built in files.
    """
    # A row has about 10 k1 entries of 8 bytes in its neighbour list, R, V, W and the inverted index together.
    neighbourhood_bytes = 80 * max(k1, 4) + 100
    # The graph is built from two tables of candidates, each row's nearest partitions, and a projection.
    graph_bytes = 20 * max(k1 + 8, 32) + 200 + min(2 * dimension, 1024)
    resident_rows = min(row_count, MAX_CHUNK_ROWS) if out_of_core else row_count
    shape = f"{row_count:,} × {dimension}"
    if workers.memory is None:
        free_memory, item_memory, location = get_available_memory(), row_count * _ITEM_BYTES, ""
    else:
        free_memory, item_memory, location = workers.memory, 0, " on each Ray node"
    for code_bits in (8, 4):
        index_bytes = dimension * code_bits // 8 + _INDEX_OVERHEAD_BYTES[code_bits]
        # The neighbourhoods are on disk before the index is built, and the vectors are mapped throughout.
        index_memory = row_count * index_bytes * 2 // shard_count
        required_memory = max(resident_rows * graph_bytes, index_memory) + item_memory
        if required_memory <= free_memory:
            break
    else:
        raise NoSpaceError(
            f"building {shape} needs about {required_memory / _GIB:.1f} GiB of memory{location}, and "
            f"{free_memory / _GIB:.1f} GiB are free; free some, or use more shards "
            "(`nearkin build --shards`) or a smaller k1"
        )
    # The intermediate files are removed before the index is written.
    row_bytes = 4 * dimension + neighbourhood_bytes + max(index_bytes, out_of_core * graph_bytes)
    required_disk, free_disk = row_count * row_bytes, shutil.disk_usage(directory).free
    if required_disk > free_disk:
        raise NoSpaceError(
            f"{shape} needs about {required_disk / _GIB:.2f} GiB on the disk of {directory}, and "
            f"{free_disk / _GIB:.2f} GiB are free; free some, or choose another directory"
        )
    return code_bits
