"""Building the automatic index.

FAISS would search the graph for every row that it inserts, which takes longer than the rest of a build. The
build already has the k-NN graph, so the base level is derived from that. FAISS inserts only the *landmarks*,
about a tenth of the rows, whose graph becomes the upper levels.
"""

from contextlib import closing

import faiss
import numpy as np

from nearkin.compute.parallel import (
    get_cpu_count,
    limit_blas_threads,
    map_in_threads,
    split_for_threads,
    split_range,
    stream_in_threads,
)
from nearkin.compute.ragged import Entries, as_readonly
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, Mask, ProgressCallback, Rows
from nearkin.index.faiss_api import unwrap_transforms
from nearkin.index.hnsw.graph import LINK_COUNT, select_links
from nearkin.index.hnsw.quantization import (
    choose_code_projection,
    compute_code_bounds,
    compute_coordinates,
    get_faiss_metric,
    wrap_in_projection,
)
from nearkin.index.pca import Projection
from nearkin.kernels import internal_kernel, no_alloc_kernel

_FACTORY_STRING = f"HNSW{LINK_COUNT},SQ8"
_EF_CONSTRUCTION = 80
"""FAISS's default of 40 finds too few candidates outside a cluster of near-duplicates."""
_BLOCK_ROWS = 8192
_COVER_RANK = 4
_COVER_FACTOR = 2.0
"""A landmark covers a row at up to this many times the squared distance of that row's 4th neighbour."""


def build_hnsw(
    vector_store: VectorStore, knn_table: Entries | None, progress: ProgressCallback
) -> faiss.Index:
    """Build the index over all rows of `vector_store`, within the caller's limit on FAISS threads.

    `knn_table` has each row itself and then its nearest. Without it, FAISS inserts every row.
    """
    projection = choose_code_projection(vector_store)
    bounds = compute_code_bounds(vector_store, projection)
    index = _create_empty_index(vector_store, bounds)
    rows = np.arange(vector_store.row_count, dtype=np.int32)
    if knn_table is None:
        _add_rows(index, vector_store, projection, rows, progress, "Indexing")
        return wrap_in_projection(index, projection)

    is_landmark = np.zeros(len(rows), np.bool_)
    order = np.random.default_rng(0).permutation(rows)
    _select_landmarks(as_readonly(knn_table), vector_store.distance_offset, order, is_landmark)
    landmarks = rows[is_landmark]
    landmark_index = _create_empty_index(vector_store, bounds)
    _add_rows(landmark_index, vector_store, projection, landmarks, progress, "Indexing landmarks")
    _set_levels(
        index.hnsw, _build_base_level(vector_store, knn_table, progress), landmark_index.hnsw, landmarks
    )
    del landmark_index
    _add_rows(index.storage, vector_store, projection, rows, progress, "Indexing")
    index.ntotal = len(rows)
    return wrap_in_projection(index, projection)


def describe_hnsw(index: faiss.Index) -> str:
    """Return the name of an index from `build_hnsw`, in the form of a FAISS factory string."""
    code_size = unwrap_transforms(index).d
    return f"PCA{code_size},{_FACTORY_STRING}" if code_size < index.d else _FACTORY_STRING


def _create_empty_index(vector_store: VectorStore, bounds: Floats) -> faiss.Index:
    index = faiss.index_factory(bounds.shape[1], _FACTORY_STRING, get_faiss_metric(vector_store))
    index.hnsw.efConstruction = _EF_CONSTRUCTION
    index.train(bounds)
    return index


def _add_rows(
    index: faiss.Index,
    vector_store: VectorStore,
    projection: Projection | None,
    rows: Rows,
    progress: ProgressCallback,
    step: str,
) -> None:
    def project_chunk(chunk: slice) -> Floats:
        return compute_coordinates(projection, vector_store.get_vectors(rows[chunk]))

    blocks = stream_in_threads(project_chunk, split_range(len(rows), _BLOCK_ROWS), get_cpu_count())
    with limit_blas_threads(), closing(blocks):
        for block in blocks:
            index.add(block)
            progress(step, index.ntotal, len(rows))


def _build_base_level(vector_store: VectorStore, knn_table: Entries, progress: ProgressCallback) -> Rows:
    """Return (rows, 2 × LINK_COUNT) links: those that each row selects, and then reverse ones."""
    links = np.full((len(knn_table), 2 * LINK_COUNT), -1, np.int32)

    def fill_chunk(chunk: slice) -> None:
        links[chunk, :LINK_COUNT] = select_links(vector_store, chunk.start, knn_table[chunk])

    map_in_threads(fill_chunk, split_for_threads(len(links), _BLOCK_ROWS), progress, "Linking neighbours")
    selected_counts = np.count_nonzero(links >= 0, axis=1).astype(np.int32)
    _add_reverse_links(links, selected_counts, selected_counts.copy(), np.full(len(links), -1, np.int32))
    return links


@no_alloc_kernel
def _add_reverse_links(links: Rows, selected_counts: Rows, link_counts: Rows, last_sources: Rows) -> None:
    """Add the reverse of each selected link where a slot is free, the shortest links first.

    Every row must be reachable. If its nearest neighbour has no free slot, the previous row with the same
    nearest neighbour links to it instead.
    """
    for rank in range(LINK_COUNT):
        for row in range(len(links)):
            if rank >= selected_counts[row]:
                continue
            target = links[row, rank]
            is_linked = _add_link(links, link_counts, target, row)
            if not rank:
                if not is_linked and last_sources[target] >= 0:
                    _add_link(links, link_counts, last_sources[target], row)
                last_sources[target] = row


@internal_kernel
def _add_link(links: Rows, link_counts: Rows, source: np.int32, target: int) -> bool:
    """Link `source` to `target` if it has a free slot. Return whether the link now exists."""
    for index in range(link_counts[source]):
        if links[source, index] == target:
            return True
    if link_counts[source] == links.shape[1]:
        return False
    links[source, link_counts[source]] = target
    link_counts[source] += 1
    return True


@no_alloc_kernel
def _select_landmarks(knn_table: Entries, distance_offset: float, order: Rows, is_landmark: Mask) -> None:
    """Mark rows, in `order`, until each is a landmark or has one among its near neighbours.

    A cluster of near-duplicates lists little but its own members. It gets its own landmark, whose links on
    the upper levels keep it reachable.
    """
    for row in order:
        neighbours = knn_table[row]
        radius = _COVER_FACTOR * max(distance_offset + neighbours[_COVER_RANK].value, 0)
        is_covered = False
        for entry in neighbours[1:]:
            is_covered |= (
                entry.row >= 0 and is_landmark[entry.row] and distance_offset + entry.value <= radius
            )
        is_landmark[row] = not is_covered


def _set_levels(hnsw: faiss.HNSW, base_links: Rows, landmark_hnsw: faiss.HNSW, landmarks: Rows) -> None:
    """Give the empty `hnsw` the level `base_links`, and above it all levels of `landmark_hnsw`."""
    row_count, width = base_links.shape
    landmark_level_offsets = faiss.vector_to_array(landmark_hnsw.cum_nneighbor_per_level)
    level_offsets = np.concatenate([[0], width + landmark_level_offsets[:-1]])
    levels = np.ones(row_count, np.int32)
    levels[landmarks] += faiss.vector_to_array(landmark_hnsw.levels)
    offsets = np.concatenate([[0], level_offsets[levels].cumsum()])

    # Each row has `width` slots on the base level, followed by its slots in `landmark_hnsw`.
    slot_counts = np.stack([np.full(row_count, width), np.diff(offsets) - width], axis=1)
    is_base_slot = np.repeat(np.tile([True, False], row_count), slot_counts.reshape(-1))
    upper_links = faiss.vector_to_array(landmark_hnsw.neighbors)
    hnsw.neighbors.resize(int(offsets[-1]))
    links = faiss.rev_swig_ptr(hnsw.neighbors.data(), hnsw.neighbors.size())
    links[is_base_slot] = base_links.reshape(-1)
    links[~is_base_slot] = np.where(upper_links >= 0, landmarks[upper_links], -1)

    faiss.copy_array_to_vector(level_offsets.astype(np.int32), hnsw.cum_nneighbor_per_level)
    faiss.copy_array_to_vector(levels, hnsw.levels)
    faiss.copy_array_to_vector(offsets.astype(np.uint64), hnsw.offsets)
    hnsw.entry_point = int(landmarks[landmark_hnsw.entry_point])
    hnsw.max_level = landmark_hnsw.max_level + 1
