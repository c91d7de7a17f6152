"""Writing a generation: the part that a build and a compaction share."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin.compute.chunks import WorkerPool
from nearkin.compute.parallel import split_range
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, ProgressCallback
from nearkin.gallery.build.indexing import IndexPlan, calibrate_indexes, write_indexes
from nearkin.gallery.build.reranking_data import write_reranking_data
from nearkin.gallery.build.resources import plan_code_bits
from nearkin.gallery.whitening import RAW_VECTORS, Whitening
from nearkin.store.manifest import BuildRequest, Manifest
from nearkin.store.staging import StagedGeneration
from nearkin.store.staging_runner import StagingRunner
from nearkin.store.stored_items import StoredItems

BLOCK_ROWS = 16_384
"""The number of vectors that are held in memory while a generation is written."""


@dataclass(frozen=True)
class GenerationContents:
    """Validated items, in row order."""

    ids: Sequence[str]
    metadata: Sequence[bytes]
    dimension: int
    blocks: Iterable[Floats]
    index: Any = None
    """An imported FAISS index. It is filled again unless `index_is_populated`."""
    index_is_populated: bool = False
    allow_index_fallback: bool = False
    """Use the automatic index if the requested one cannot be built over these items."""
    get_local_features: Callable[[int], bytes] | None = None
    """Returns a row's encoded local features. None if the gallery keeps none."""
    whitening: Whitening | None = None
    """If there is one, `blocks` are stored as the raw vectors, and their whitened form is searched."""


def write_generation(
    staged: StagedGeneration,
    contents: GenerationContents,
    request: BuildRequest,
    progress: ProgressCallback,
    workers: WorkerPool | None = None,
) -> Manifest:
    """Write every file but the log, locally or on `workers`. The manifest lists all files in `staged`."""
    size = len(contents.ids)
    directory, workers = staged.path.absolute(), workers or WorkerPool()
    out_of_core = workers.is_remote or request.shards > 1
    k1 = request.rerank.get("k1", 20)
    code_bits = plan_code_bits(directory, size, contents.dimension, k1, request.shards, workers, out_of_core)
    vector_store = VectorStore.from_array(_write_vectors(staged, contents), request.metric)
    StoredItems.save(staged, contents.ids, contents.metadata)
    if contents.get_local_features:
        StoredItems.save_local_features(staged, len(contents.ids), contents.get_local_features)

    runner = StagingRunner(staged, progress, workers, out_of_core)
    settings, reason, graph = write_reranking_data(runner, vector_store, contents.metadata, request.rerank)
    plan = IndexPlan(
        directory,
        vector_store,
        contents.dimension,
        request,
        code_bits,
        contents.index,
        contents.index_is_populated,
        contents.allow_index_fallback,
    )
    if request.shards == 1:
        plan = replace(plan, partitions=graph.partitions, knn_table=graph.table)
    graph_recall = graph.recall
    del graph
    index_name, index_type = write_indexes(plan, workers, progress)
    del plan
    runner.close()

    manifest = Manifest(
        request=request,
        generation=staged.name,
        version=generate_version(),
        size=size,
        dimension=contents.dimension,
        origin=vector_store.distance_offset,
        index=index_name,
        index_type=index_type,
        search_parameters=[],
        recall=1.0,
        graph_recall=round(graph_recall, 4),
        rerank=settings,
        reason=request.reason or reason,
        files=staged.compute_checksums(),
        whitened_by=contents.whitening.training_set.field if contents.whitening else None,
    )
    # Calibration maps the vectors again, and two mappings would both count as resident memory.
    del vector_store
    return calibrate_indexes(directory, manifest, workers, progress)


def _write_vectors(staged: StagedGeneration, contents: GenerationContents) -> Floats:
    """Store the vectors, and return those that are searched."""
    row_count, whitening = len(contents.ids), contents.whitening
    name = RAW_VECTORS if whitening else "vectors"
    vectors = staged.stream_array(name, (row_count, contents.dimension), np.float32, contents.blocks)
    if not whitening:
        return vectors
    whitening.save(staged)
    blocks = (whitening.apply(vectors[block]) for block in split_range(row_count, BLOCK_ROWS))
    return staged.stream_array("vectors", (row_count, whitening.dimension), np.float32, blocks)


def generate_version() -> str:
    """Return a random name for a new version of a gallery."""
    return secrets.token_hex(4)
