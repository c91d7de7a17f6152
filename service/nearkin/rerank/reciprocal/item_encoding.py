"""The k-reciprocal encoding of a set of items, as a sequence of steps that an `EncodingWriter` runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from nearkin.compute.chunks import ChunkRunner
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, as_readonly, get_list, get_zeroed_buffer
from nearkin.compute.vector_store import (
    VectorStore,
    compute_raw_distance,
    compute_raw_distances,
    fill_raw_distances,
    get_vector,
)
from nearkin.core import Doubles, Floats, Offsets, Rows
from nearkin.kernels import internal_kernel, kernel
from nearkin.rerank.reciprocal.steps import (
    InvertedIndex,
    average_vectors,
    compute_norm,
    convert_to_weights,
    count_entries,
    count_max_members,
    expand_set,
    find_reciprocal_set,
    halve_k1,
)

type ListArrays = tuple[Offsets, Entries]
"""The offsets and the entries of consecutive lists."""
type EncodingStep = Callable[[Rows], ListArrays]
"""Computes one list for each of the given rows."""
type ScaleFunction = Callable[[Rows], Doubles]
"""Returns the scale s of each of the given rows: its largest distance, by which its distances are divided."""

RELATIVE_ROUNDING_ERROR = 1e-6
"""A distance below this fraction of the distance offset is treated as zero."""
_SELECTED_SCALE_ROWS, _RANDOM_SCALE_ROWS = 12, 64
"""On learned embeddings, both come about as near to the exact scale."""
_SCALE_SAMPLE_SIZE = 512
_NO_MATRIX = np.empty((0, 0), np.float32)


class Encoding(NamedTuple):
    """The per-item lists that a query is encoded against. `k1` and `k2` are clamped to the item count."""

    k1: int
    k2: int
    neighbours: RaggedArray
    """Each row's neighbour list: the row itself, then at least k1 others if the set has that many."""
    half_sets: RaggedArray
    """R(row, k1 / 2)."""
    weights: RaggedArray
    """V."""


class EncodingWriter(Protocol):
    """Runs encoding steps: for all rows in a build, or for the changed rows after a write."""

    def write_lists(self, name: str, step: EncodingStep) -> RaggedArray:
        """Run `step`, and return the lists of all rows. `name` is that of their file."""

    def write_inverted_index(self, prefix: str, step: EncodingStep) -> InvertedIndex:
        """Run the step that computes W, and return the inverted index. `prefix` starts its file names."""


@dataclass(frozen=True)
class FullWriter:
    """The `EncodingWriter` for all rows. `runner` decides where steps run and where lists are stored."""

    runner: ChunkRunner
    row_count: int

    def write_lists(self, name: str, step: EncodingStep) -> RaggedArray:
        """Run `step` on all rows, chunk by chunk, and return their lists."""
        return self.runner.compute_lists(name, "Encoding", partial(_run_on_chunk, step), self.row_count)

    def write_inverted_index(self, prefix: str, step: EncodingStep) -> InvertedIndex:
        """Run the step that computes W on all rows, and transpose its lists."""
        averaged = self.write_lists(f"{prefix}averaged", step)
        postings = self.runner.transpose_lists(f"{prefix}postings", averaged, self.row_count)
        return InvertedIndex(averaged, postings, as_readonly(compute_norms(averaged)))


def encode_items(
    writer: EncodingWriter,
    vector_store: VectorStore,
    neighbours: RaggedArray,
    get_scales: ScaleFunction,
    k1: int,
    k2: int,
) -> tuple[Encoding, InvertedIndex]:
    """Encode the items of `vector_store` from their neighbour lists. A deleted row has an empty list."""
    half_sets = writer.write_lists("halves", partial(_compute_half_sets, neighbours, k1))
    weights = writer.write_lists(
        "weights", partial(_compute_weights, vector_store, neighbours, half_sets, get_scales, k1)
    )
    inverted_index = writer.write_inverted_index(
        "", partial(_compute_averages, neighbours, weights, k2, vector_store.row_count)
    )
    return Encoding(k1, k2, neighbours, half_sets, weights), inverted_index


def select_scale_rows(vector_store: VectorStore, rows: Rows) -> Rows:
    """Select the few of `rows` over which scales are estimated, so that no query needs a scan.

    Each is the row of a seeded sample that adds most to the scales of that sample. A gallery no larger than
    the sample is encoded again after each write, so it takes random rows, which cost nothing to select.
    """
    is_small = len(rows) <= _SCALE_SAMPLE_SIZE
    sample_size = min(_RANDOM_SCALE_ROWS, len(rows)) if is_small else _SCALE_SAMPLE_SIZE
    sample: Rows = np.sort(np.random.default_rng(0).choice(rows, sample_size, replace=False))
    if is_small:
        return sample
    vectors = vector_store.get_vectors(sample)
    distances = compute_raw_distances(vectors, vectors, vector_store.is_l2)
    max_distances, is_selected = distances.min(axis=0), np.zeros(len(sample), np.bool_)
    for _ in range(_SELECTED_SCALE_ROWS):
        gains = np.maximum(distances - max_distances, 0).sum(axis=1, dtype=np.float64)
        index = np.where(is_selected, -1, gains).argmax()
        max_distances, is_selected[index] = np.maximum(max_distances, distances[index]), True
    return sample[is_selected]


def _run_on_chunk(step: EncodingStep, chunk: slice) -> ListArrays:
    return step(np.arange(chunk.start, chunk.stop, dtype=np.int32))


def _compute_half_sets(neighbours: RaggedArray, k1: int, rows: Rows) -> ListArrays:
    return compute_reciprocal_sets(neighbours, rows, halve_k1(k1))


def _compute_weights(
    vector_store: VectorStore,
    neighbours: RaggedArray,
    half_sets: RaggedArray,
    get_scales: ScaleFunction,
    k1: int,
    rows: Rows,
) -> ListArrays:
    scales, marks = get_scales(rows), get_zeroed_buffer(vector_store.row_count)
    return compute_item_weights(vector_store, _NO_MATRIX, neighbours, half_sets, rows, scales, k1, marks)


def _compute_averages(
    neighbours: RaggedArray, weights: RaggedArray, k2: int, row_count: int, rows: Rows
) -> ListArrays:
    return compute_item_averages(neighbours, weights, rows, k2, get_zeroed_buffer(row_count))


@internal_kernel
def compute_scale(max_raw_distance: float, distance_offset: float) -> float:
    """Return the scale s for a largest raw distance, or 1 if all distances are zero."""
    max_distance = distance_offset + max_raw_distance
    return max_distance if max_distance > RELATIVE_ROUNDING_ERROR * distance_offset else 1.0


@kernel
def compute_scales(max_raw_distances: Doubles, distance_offset: float) -> Doubles:
    """Return the scale s of each row whose largest raw distance is known."""
    scales = np.empty(len(max_raw_distances))
    for i in range(len(scales)):
        scales[i] = compute_scale(max_raw_distances[i], distance_offset)
    return scales


@internal_kernel
def estimate_scale(vector_store: VectorStore, vector: Floats, scale_rows: Rows) -> float:
    """Return the scale s of `vector`, taken over `scale_rows`."""
    max_raw_distance = -np.inf
    for row in scale_rows:
        raw_distance = compute_raw_distance(vector, get_vector(vector_store, row), vector_store.is_l2)
        max_raw_distance = max(max_raw_distance, float(raw_distance))
    return compute_scale(max_raw_distance, vector_store.distance_offset)


@kernel
def estimate_scales(vector_store: VectorStore, scale_rows: Rows, rows: Rows) -> Doubles:
    """Return the scale s of each of `rows`, taken over `scale_rows`."""
    scales = np.empty(len(rows))
    for i in range(len(rows)):
        scales[i] = estimate_scale(vector_store, get_vector(vector_store, rows[i]), scale_rows)
    return scales


@kernel
def compute_reciprocal_sets(neighbours: RaggedArray, rows: Rows, k: int) -> ListArrays:
    """Return R(row, k) for each of `rows`."""
    offsets = np.zeros(len(rows) + 1, np.int64)
    out = np.empty(len(rows) * (k + 1), ENTRY)
    for i, row in enumerate(rows):
        nearest = get_list(neighbours, row)[: k + 1]
        offsets[i + 1] = offsets[i] + find_reciprocal_set(neighbours, nearest, row, k, out[offsets[i] :])
    return offsets, out[: offsets[-1]]


@kernel
def compute_item_weights(
    vector_store: VectorStore,
    matrix: Floats,
    neighbours: RaggedArray,
    half_sets: RaggedArray,
    rows: Rows,
    scales: Doubles,
    k1: int,
    marks: Floats,
) -> ListArrays:
    """Return V for each of `rows`. Raw distances are read from `matrix`, or computed if that is empty."""
    offsets = np.zeros(len(rows) + 1, np.int64)
    out = np.empty(len(rows) * min(count_max_members(k1), len(marks) + 1), ENTRY)
    for i, row in enumerate(rows):
        members = out[offsets[i] :]
        member_count = find_reciprocal_set(neighbours, get_list(neighbours, row)[: k1 + 1], row, k1, members)
        count = expand_set(half_sets, members, member_count, np.bool_(False), marks)
        if len(matrix):
            for added in members[member_count:count]:
                added.value = matrix[row, added.row]
        else:
            fill_raw_distances(vector_store, get_vector(vector_store, row), members[member_count:count])
        convert_to_weights(members[:count], row, vector_store.distance_offset, scales[i])
        offsets[i + 1] = offsets[i] + count
    return offsets, out[: offsets[-1]]


@kernel
def compute_item_averages(
    neighbours: RaggedArray, weights: RaggedArray, rows: Rows, k2: int, sums: Floats
) -> ListArrays:
    """Return W for each of `rows`: the mean of V over the first `k2` entries of its neighbour list."""
    capacity = 1
    for row in rows:
        capacity += min(count_entries(weights, get_list(neighbours, row)[:k2]), len(sums))
    offsets = np.zeros(len(rows) + 1, np.int64)
    out = np.empty(capacity, ENTRY)
    for i, row in enumerate(rows):
        nearest, offsets[i + 1] = get_list(neighbours, row)[:k2], offsets[i]
        if len(nearest):
            vector = get_list(weights, nearest[0].row)
            offsets[i + 1] += average_vectors(vector, nearest[1:], weights, out[offsets[i] :], sums)
    return offsets, out[: offsets[-1]]


@kernel
def compute_norms(vectors: RaggedArray) -> Floats:
    """Return the Euclidean norm of each sparse vector of an unpatched ragged array."""
    norms = np.empty(len(vectors.offsets) - 1, np.float32)
    for row in range(len(norms)):
        norms[row] = compute_norm(get_list(vectors, row))
    return norms
