"""Scoring queries against a gallery's stored encoding. A query never enters the stored lists."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.box import Box
from nearkin.compute.intrinsics import prefetch
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, get_list, get_zeroed_buffer, set_entry
from nearkin.compute.top_k import insert_sorted
from nearkin.compute.vector_store import VectorStore, fill_raw_distances
from nearkin.core import Doubles, Floats, Offsets, Rows
from nearkin.kernels import internal_kernel, kernel
from nearkin.rerank.reciprocal.camera_encoding import (
    NO_CAMERA,
    NO_CAMERA_ENCODING,
    CameraEncoding,
    average_camera_weights,
    compute_camera_weights,
)
from nearkin.rerank.reciprocal.item_encoding import RELATIVE_ROUNDING_ERROR, Encoding, estimate_scale
from nearkin.rerank.reciprocal.neighbourhoods import MIN_LIST_WIDTH, MIN_SEARCH_DEPTH, Neighbourhoods
from nearkin.rerank.reciprocal.steps import (
    NO_ROW,
    InvertedIndex,
    append_list,
    average_pair,
    average_vectors,
    convert_to_weights,
    copy_entries,
    expand_set,
    find_reciprocal_set,
    list_shared_columns,
    prefetch_lists,
    write_cosine_distances,
    write_jaccard_distances,
)
from nearkin.rerank.scores import ScoredRows

_thread_state = threading.local()


class ScoringOptions(NamedTuple):
    """The settings of the method `gallery` that are not part of the stored encoding."""

    scale_only: bool
    """At λ = 1 no row needs a score."""
    cosine: bool
    feedback: int
    guard: float
    keep_nearest: bool


class ScoringContext(NamedTuple):
    """Everything that `score_query` reads."""

    vector_store: VectorStore
    scale_rows: Rows
    encoding: Encoding
    inverted_index: InvertedIndex
    """With cameras, the index that includes the camera-aware W."""
    by_camera: CameraEncoding
    """`NO_CAMERA_ENCODING` without cameras."""
    options: ScoringOptions


class ScoringBuffers(NamedTuple):
    """One thread's working memory for `score_query`. Each array has an element per row, and a spare one."""

    sums: Floats
    """All zero between calls."""
    weights: Entries
    """The query's V."""
    encoded: Entries
    """The query's W."""
    scores: Entries
    """(row, J) for the items whose W shares a column with the query's."""
    temporary: Entries


def get_scoring_buffers(row_count: int) -> ScoringBuffers:
    """Return this thread's buffers for at least `row_count` rows. Only pages that are written take memory."""
    buffers: ScoringBuffers | None = getattr(_thread_state, "buffers", None)
    if buffers is None or len(buffers.sums) < row_count:
        sums = get_zeroed_buffer(row_count)
        buffers = _thread_state.buffers = ScoringBuffers(sums, *np.empty((4, len(sums) + 1), ENTRY))
    return buffers


class QueryEncoder:
    """Encodes queries and compares them with a gallery's items, under one set of options."""

    def __init__(self, neighbourhoods: Neighbourhoods, options: ScoringOptions, use_cameras: bool) -> None:
        encoding, inverted_index = neighbourhoods.encoding, neighbourhoods.inverted_index
        by_camera = NO_CAMERA_ENCODING
        if use_cameras and neighbourhoods.by_camera:
            by_camera, inverted_index = neighbourhoods.by_camera
        self.vector_store = neighbourhoods.vector_store
        self._averaged = inverted_index.averaged
        self.context = _box_context(
            ScoringContext(
                self.vector_store, neighbourhoods.scale_rows, encoding, inverted_index, by_camera, options
            )
        )
        """The boxed `ScoringContext`."""
        width = 0 if options.scale_only else max(encoding.k1, by_camera.width, MIN_SEARCH_DEPTH)
        # The tail of a short list has little effect on the hits, so it does not need the calibrated recall.
        self.search_k = min(width, MIN_SEARCH_DEPTH if width <= MIN_LIST_WIDTH else encoding.k1)
        self.search_extra = width - self.search_k
        """With `search_k`, the arguments of the index search whose result `score` takes."""

    def score(self, vectors: Floats, details: NDArray[np.void], nearest: Entries) -> ScoredRows:
        """Return each query's J to the items whose W shares a column with its own."""
        buffers = get_scoring_buffers(self.vector_store.row_count)
        offsets, entries, scales, _ = _score_queries(self.context, vectors, details, nearest, buffers)
        return ScoredRows(offsets, entries, scales, np.ones(len(vectors)))

    def list_shared_neighbours(
        self, vectors: Floats, details: NDArray[np.void], nearest: Entries, rows: Rows
    ) -> list[Entries]:
        """List the columns that the W of each of `rows` shares with the W of a single query."""
        buffers = get_scoring_buffers(self.vector_store.row_count)
        encoded = buffers.encoded[: _score_queries(self.context, vectors, details, nearest, buffers)[3]]
        return [list_shared_columns(encoded, self._averaged.copy_list(row)) for row in rows]


@kernel
def _box_context(context: ScoringContext) -> Box:
    return Box(context)


@kernel
def _score_queries(
    box: Box, vectors: Floats, details: NDArray[np.void], nearest: Entries, buffers: ScoringBuffers
) -> tuple[Offsets, Entries, Doubles, int]:
    """Return the offsets, entries and scales of `ScoredRows`, and the length of the last query's W."""
    context, scales = box.value, np.empty(len(vectors))
    offsets, entries, encoded_count = np.zeros(len(vectors) + 1, np.int64), np.empty(0, ENTRY), 0
    for i in range(len(vectors)):
        score_count, encoded_count, scales[i] = score_query(
            context, vectors[i], details[i].row, details[i].camera, nearest[i], buffers
        )
        entries = append_list(entries, offsets, i, buffers.scores[:score_count])
    return offsets, entries[: offsets[-1]], scales, encoded_count


@internal_kernel
def score_query(
    context: ScoringContext, vector: Floats, row: int, camera: int, nearest: Entries, buffers: ScoringBuffers
) -> tuple[int, int, float]:
    """Fill `buffers` for one query. Return the lengths of its `scores` and of its W, and its scale.

    `row` is `NO_ROW` unless the query is an item. `nearest` may be padded, and does not contain `row`.
    """
    encoding, inverted_index, options = context.encoding, context.inverted_index, context.options
    sums, weights, encoded, scores, temporary = buffers
    while len(nearest) and nearest[-1].row < 0:
        nearest = nearest[:-1]
    # These loads complete while the scale is computed.
    for entry in nearest[: encoding.k1]:
        prefetch(get_list(encoding.neighbours, entry.row)[encoding.k1 : encoding.k1 + 1])
    prefetch_lists(encoding.half_sets, nearest[: encoding.k1])
    prefetch_lists(encoding.weights, nearest[: encoding.k2])
    scale = estimate_scale(context.vector_store, vector, context.scale_rows)
    if options.scale_only:
        return 0, 0, scale

    if row == NO_ROW:
        weight_count, encoded_count = _encode_vector(context, vector, camera, nearest, scale, buffers)
    else:
        weight_count = copy_entries(get_list(encoding.weights, row), weights)
        encoded_count = copy_entries(get_list(inverted_index.averaged, row), encoded)
        if context.by_camera.width:
            weight_count = average_pair(weights, weight_count, get_list(context.by_camera.weights, row), sums)
    count: int = np.int64(0)  # type: ignore[assignment]
    for is_feedback_pass in range(1 + (options.feedback > 0)):
        if is_feedback_pass:
            # Eq. 11 relies on the nearest items by plain distance. Those of lowest J are more often relevant.
            best = temporary[: _select_lowest(scores[:count], row, temporary[: options.feedback])]
            prefetch_lists(inverted_index.averaged, best)
            encoded_count = average_vectors(
                weights[:weight_count], best, inverted_index.averaged, encoded, sums
            )
        postings, columns = inverted_index.postings, encoded[:encoded_count]
        prefetch_lists(postings, columns)
        if options.cosine:
            count = write_cosine_distances(columns, postings, inverted_index.norms, scores, sums)
        else:
            count = write_jaccard_distances(columns, postings, scores, sums)

    if options.guard:
        rank, distance_offset = (encoding.k2 + 1) // 2 + (row != NO_ROW), context.vector_store.distance_offset
        for entry in nearest[: encoding.k2]:
            lead = _compute_lead(encoding.neighbours, entry.row, entry.value, rank, distance_offset)
            # The cap on J is 1 up to a quarter of `guard`, which is chance level, and 0 from `guard` on.
            count = _cap_score(scores, count, entry.row, max(4 / 3 * (1 - lead / options.guard), 0.0))
    if options.keep_nearest and len(nearest):
        count = _cap_score(scores, count, nearest[0].row, 0.0)
    return count, encoded_count, scale


@internal_kernel
def _encode_vector(
    context: ScoringContext,
    vector: Floats,
    camera: int,
    nearest: Entries,
    scale: float,
    buffers: ScoringBuffers,
) -> tuple[int, int]:
    """Write the V and W of a query that is not an item, and return their lengths.

    An item is reciprocal if the query is no farther from it than its k1-th neighbour is. With a camera, each
    vector is the mean of the paper's and the camera-aware one.
    """
    encoding, by_camera, vector_store = context.encoding, context.by_camera, context.vector_store
    sums, weights, encoded, camera_weights, camera_encoded = buffers
    k1, k2, row, distance_offset = encoding.k1, encoding.k2, np.int32(NO_ROW), vector_store.distance_offset
    member_count = find_reciprocal_set(encoding.neighbours, nearest[:k1], row, k1, weights)
    weight_count = expand_set(encoding.half_sets, weights, member_count, np.bool_(False), sums)
    fill_raw_distances(vector_store, vector, weights[member_count:weight_count])
    convert_to_weights(weights[:weight_count], row, distance_offset, scale)
    encoded_count = average_vectors(
        weights[:weight_count], nearest[: k2 - 1], encoding.weights, encoded, sums
    )
    if not by_camera.width or camera == NO_CAMERA:
        return weight_count, encoded_count

    cameras, width = by_camera.cameras, by_camera.width
    count = compute_camera_weights(
        encoding.neighbours, k1, cameras, width, nearest, row, camera, scale, distance_offset, camera_weights
    )
    weight_count = average_pair(weights, weight_count, camera_weights[:count], sums)
    count = average_camera_weights(
        k2, by_camera, camera_weights[:count], nearest, camera, camera_encoded, sums
    )
    return weight_count, average_pair(encoded, encoded_count, camera_encoded[:count], sums)


@internal_kernel
def _select_lowest(scores: Entries, excluded_row: int, out: Entries) -> int:
    """Fill `out` with the entries of lowest J, and return their count.

    Items of one group often tie. J is rounded so that the row breaks such a tie, not the summation order.
    """
    count = 0
    for entry in scores:
        rounded = np.rint(entry.value * np.float32(1e4))
        if entry.row != excluded_row and (count < len(out) or rounded <= out[-1].value):
            insert_sorted(out, count, entry.row, rounded)
            count += 1
    return min(count, len(out))


@internal_kernel
def _compute_lead(
    neighbours: RaggedArray, row: int, raw_distance: float, rank: int, distance_offset: float
) -> float:
    """Return the fraction by which the query is nearer to `row` than the neighbour of `row` at `rank` is."""
    neighbour_list = get_list(neighbours, row)
    if rank >= len(neighbour_list):
        return 0.0
    radius = distance_offset + neighbour_list[rank].value
    if radius <= RELATIVE_ROUNDING_ERROR * distance_offset:
        return 0.0
    return float(1 - (distance_offset + raw_distance) / radius)


@internal_kernel
def _cap_score(scores: Entries, count: int, row: int, cap: float) -> int:
    """Limit the J of `row` in `scores[:count]` to `cap`, appending the row if necessary."""
    if cap >= 1:
        return count
    for entry in scores[:count]:
        if entry.row == row:
            entry.value = min(entry.value, cap)
            return count
    set_entry(scores, count, row, cap)
    return count + 1
