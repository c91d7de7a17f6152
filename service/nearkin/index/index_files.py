"""Opening the vectors and the indexes of a stored generation."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import faiss

from nearkin.compute.parallel import get_cpu_count
from nearkin.compute.ragged import RaggedArray
from nearkin.compute.vector_store import VectorStore
from nearkin.index.calibration import ApproximateIndex
from nearkin.index.faiss_api import limit_faiss_threads
from nearkin.index.faiss_import import rebuild_on_disk_lists
from nearkin.index.faiss_index import FaissIndex, FaissParameters
from nearkin.index.flat import FlatIndex
from nearkin.index.hnsw.hnsw_index import HnswIndex, HnswParameters
from nearkin.index.neighbour_index import NeighbourIndex
from nearkin.index.sharded import combine_shards
from nearkin.store.manifest import Manifest
from nearkin.store.staging import load_array

type IndexOpener = Callable[[Path, Manifest], NeighbourIndex]
"""Opens the index of the generation in a directory."""


class ShardHost(Protocol):
    """A service outside this process, such as a Ray cluster, that holds a gallery's shards."""

    @property
    def outage(self) -> str | None:
        """The reason why the shards cannot be searched at present, or None."""

    def open(self, generation: Path, manifest: Manifest) -> NeighbourIndex:
        """Start serving the shards of `generation`, and return the index over them."""


def get_shard_ranges(row_count: int, shard_count: int) -> list[slice]:
    """Return the row range of each shard."""
    return [
        slice(row_count * shard // shard_count, row_count * (shard + 1) // shard_count)
        for shard in range(shard_count)
    ]


def get_index_filename(shard: int) -> str:
    """Return the name of the FAISS file of `shard`."""
    return f"index-{shard}.faiss"


def open_vector_store(generation: Path, manifest: Manifest) -> VectorStore:
    """Map the vectors of `generation`."""
    return VectorStore.from_array(load_array(generation, "vectors"), manifest.request.metric, manifest.origin)


def open_local_index(generation: Path, manifest: Manifest) -> NeighbourIndex:
    """Open all shards of `generation` in this process."""
    return combine_shards(
        [open_shard(generation, manifest, shard) for shard in range(manifest.request.shards)]
    )


def open_shard(generation: Path, manifest: Manifest, shard: int) -> FlatIndex:
    """Open one shard: with its approximate index if calibration found parameters for one."""
    if manifest.search_parameters:
        return open_approximate_shard(generation, manifest, shard)
    row_range = get_shard_ranges(manifest.size, manifest.request.shards)[shard]
    return FlatIndex(open_vector_store(generation, manifest), row_range)


def open_approximate_shard(generation: Path, manifest: Manifest, shard: int) -> ApproximateIndex[Any]:
    """Open one shard with its approximate index, calibrated or not."""
    vector_store = open_vector_store(generation, manifest)
    row_range = get_shard_ranges(manifest.size, manifest.request.shards)[shard]
    path = generation / get_index_filename(shard)
    faiss_index = rebuild_on_disk_lists(path, vector_store.base) if manifest.request.imported else None
    faiss_index = faiss_index or map_faiss_index(path)
    if manifest.index_type == "hnsw":
        hnsw_parameters = [HnswParameters(**fields) for fields in manifest.search_parameters]
        return HnswIndex(vector_store, row_range, faiss_index, hnsw_parameters)
    knn_graph = None
    if manifest.index_type == "faiss_refined":
        knn_graph = RaggedArray.from_arrays(
            load_array(generation, "neighbours.offsets"), load_array(generation, "neighbours")
        )
    faiss_parameters = [FaissParameters(**fields) for fields in manifest.search_parameters]
    return FaissIndex(vector_store, row_range, faiss_index, faiss_parameters, knn_graph)


def map_faiss_index(path: Path) -> faiss.Index:
    """Memory-map a FAISS index, so that processes share it. Adding to a mapped index aborts the process."""
    # Reading some indexes computes tables.
    with limit_faiss_threads(get_cpu_count()):
        return faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC)
