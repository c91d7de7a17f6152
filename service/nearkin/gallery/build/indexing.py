"""Writing a generation's FAISS indexes, and calibrating them."""

import errno
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss

from nearkin.compute.chunks import WorkerPool
from nearkin.compute.parallel import get_cpu_count
from nearkin.compute.ragged import Entries
from nearkin.compute.top_k import merge_top_k
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, ProgressCallback, ignore_progress
from nearkin.errors import InputError
from nearkin.index.calibration import ApproximateIndex, SearchParameters, calibrate
from nearkin.index.faiss_api import create_search_parameters, describe_faiss_error, limit_faiss_threads
from nearkin.index.faiss_factory import build_ivf_sq4, create_empty_index, fill_index, needs_index
from nearkin.index.hnsw.construction import build_hnsw, describe_hnsw
from nearkin.index.index_files import (
    get_index_filename,
    get_shard_ranges,
    map_faiss_index,
    open_approximate_shard,
)
from nearkin.index.kmeans import Partitions
from nearkin.index.knn_graph import is_approximate
from nearkin.store.filesystem import sync_path
from nearkin.store.manifest import BuildRequest, IndexType, Manifest

FLAT_INDEX_NAME = "Flat"

_logger = logging.getLogger("nearkin")


@dataclass(frozen=True)
class IndexPlan:
    """The inputs of a generation's indexes."""

    directory: Path
    vectors: VectorStore
    raw_dimension: int
    """It decides whether there is an index, so that a fit never replaces one by a slower scan."""
    request: BuildRequest
    code_bits: int
    """The bits for each dimension in the automatic index."""
    imported: faiss.Index | None = None
    """An imported FAISS index. It is refilled unless `is_imported_filled`."""
    is_imported_filled: bool = False
    allow_fallback: bool = False
    """Use the automatic index if the requested one cannot be built, so that a compaction always succeeds."""
    partitions: Partitions | None = None
    knn_table: Entries | None = None
    """The partitions and the table of the k-NN graph, if the gallery has only one shard."""


class IndexDescription(NamedTuple):
    """The manifest's `index` and `index_type`."""

    name: str
    index_type: IndexType


def write_indexes(plan: IndexPlan, workers: WorkerPool, progress: ProgressCallback) -> IndexDescription:
    """Write the index of each shard, unless searches are to scan."""
    request, row_count = plan.request, plan.vectors.row_count
    is_needed = request.index or needs_index(row_count // request.shards, plan.raw_dimension)
    if request.index == FLAT_INDEX_NAME or not row_count or not is_needed:
        return IndexDescription(FLAT_INDEX_NAME, "flat")
    # An imported index cannot be sent to another machine.
    workers = WorkerPool() if plan.imported else workers
    write = partial(_write_shard_index, plan, ignore_progress if workers.is_remote else progress)
    descriptions = []
    try:
        for description in workers.map(write, range(request.shards)):
            descriptions.append(description)
            progress("Writing indexes", len(descriptions), request.shards)
    except InputError as error:
        if not (plan.allow_fallback and request.index):
            raise
        _logger.warning("using the automatic index in place of %s: %s", request.index, error)
        _remove_index_files(plan.directory, request.shards)
        return write_indexes(
            replace(plan, request=replace(request, index=None), imported=None), workers, progress
        )
    return descriptions[-1]


def calibrate_indexes(
    directory: Path, manifest: Manifest, workers: WorkerPool, progress: ProgressCallback
) -> Manifest:
    """Return `manifest` with search parameters. An automatic index that a scan would beat is removed."""
    if manifest.index_type == "flat":
        return manifest
    shard_count = manifest.request.shards
    open_shard = partial(open_approximate_shard, directory, manifest)
    shards = [open_shard(shard) for shard in range(shard_count)]

    def search(parameters: SearchParameters | None, queries: Floats, k: int) -> Entries:
        # A remote task opens its shard itself.
        get_shard = open_shard if workers.is_remote else shards.__getitem__
        tables = workers.map(partial(_search_shard, get_shard, parameters, queries, k), range(shard_count))
        return merge_top_k([*tables], k)

    is_requested = manifest.index == manifest.request.index
    calibrated, recall = calibrate(shards, search, is_requested, progress)
    if calibrated or is_requested:
        search_parameters = [asdict(parameters) for parameters in calibrated]
        return replace(manifest, search_parameters=search_parameters, recall=round(recall, 4))
    removed_names = _remove_index_files(directory, shard_count)
    files = {name: file for name, file in manifest.files.items() if name not in removed_names}
    return replace(manifest, index=FLAT_INDEX_NAME, index_type="flat", files=files)


def _search_shard(
    get_shard: Callable[[int], ApproximateIndex[Any]],
    parameters: SearchParameters | None,
    queries: Floats,
    k: int,
    shard: int,
) -> Entries:
    index = get_shard(shard).with_trial_parameters(parameters)
    return index.search(queries.copy(), k, exact=parameters is None)


def _write_shard_index(plan: IndexPlan, progress: ProgressCallback, shard: int) -> IndexDescription:
    request, path = plan.request, plan.directory / get_index_filename(shard)
    row_range = get_shard_ranges(plan.vectors.row_count, request.shards)[shard]
    vector_store = plan.vectors.with_vectors(plan.vectors.get_vectors(row_range))
    with limit_faiss_threads(get_cpu_count()):
        if request.index:
            index = plan.imported or create_empty_index(request.index, vector_store)
            _save_index(index if plan.is_imported_filled else fill_index(index, vector_store, progress), path)
            _validate_searchable(path, request.index, vector_store)
            return IndexDescription(request.index, "faiss")
        if plan.code_bits == 8:
            index = build_hnsw(vector_store, plan.knn_table, progress)
            _save_index(index, path)
            return IndexDescription(describe_hnsw(index), "hnsw")
        index = build_ivf_sq4(vector_store, plan.partitions, progress)
        _save_index(index, path)
        is_refined = request.shards == 1 and is_approximate(vector_store.row_count)
        return IndexDescription(f"IVF{index.nlist},SQ4", "faiss_refined" if is_refined else "faiss")


def _validate_searchable(path: Path, name: str, vector_store: VectorStore) -> None:
    """Raise `InputError` for an index that FAISS can build, but cannot read back or search."""
    try:
        index = map_faiss_index(path)
        index.search(vector_store.copy_vector(0)[None], 1, params=create_search_parameters(index, 1))
    except RuntimeError as error:
        raise InputError(
            f"FAISS cannot search a stored {name} ({describe_faiss_error(error)}); choose another index type"
        ) from error


def _save_index(index: faiss.Index, path: Path) -> None:
    """Write and sync an index. On a cluster, only the machine that wrote the file can sync it."""
    # FAISS raises the same error for a read-only volume as for a full one.
    path.touch()
    try:
        faiss.write_index(index, str(path))
    except RuntimeError as error:
        if "serialize" in str(error):
            raise InputError(f"FAISS cannot store this index ({describe_faiss_error(error)})") from error
        raise OSError(errno.ENOSPC, str(error)) from error
    sync_path(path)


def _remove_index_files(directory: Path, shard_count: int) -> list[str]:
    names = [get_index_filename(shard) for shard in range(shard_count)]
    for name in names:
        (directory / name).unlink(missing_ok=True)
    return names
