"""The search kernel of the HNSW index: from a query to its nearest rows, with exact distances.

1. The query is projected and quantized (`quantization`).
2. A greedy descent through the upper levels finds an entry point.
3. A best-first search expands the nearest row that it has not expanded yet. It stops when that row is farther
   than the k-th nearest by a margin, as in distance-adaptive beam search. A query near a group stops early,
   and one to which many rows are about equally near continues. Unlike in that method, the margin decays in a
   long search, or a query from another domain would visit every row.
4. If a scan of the codes is cheaper, or the search has already cost as much, the scan replaces steps 2 and 3.
5. The best candidates, and all that estimation errors may have kept out of the first k, are rescored exactly.
"""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin import limits
from nearkin.compute.box import Box
from nearkin.compute.intrinsics import compute_integer_dots, prefetch, prefetch_row
from nearkin.compute.ragged import Entries, set_entry
from nearkin.compute.top_k import (
    EMPTY_KEY,
    Keys,
    pack_key,
    pop_min_heap,
    push_bounded,
    push_min_heap,
    unpack_distance,
)
from nearkin.compute.vector_store import VectorStore, compute_raw_distance, get_vector
from nearkin.core import Boolean, Floats, Integer, Mask, Real, Rows
from nearkin.index.hnsw.graph import LINK_COUNT, Graph
from nearkin.index.hnsw.quantization import Codes, QuantizedQuery, get_code, quantize_query
from nearkin.kernels import inline_kernel, internal_kernel, kernel, no_alloc_kernel

type Workspace = NDArray[np.int64]

_MARGIN_VISITS = 400
"""`SearchRule.margin` applies to a search that has visited this many rows."""
_EXPANDED_SLOTS = 4 * LINK_COUNT
"""An expansion follows a row's lowest levels. Links above the base level are long ones."""
_MIN_BATCH_SIZE = 20
_SCAN_BATCH_SIZE = 128
_PREFETCHED_VALUES = 32
"""Fetching the start of every vector first overlaps their page table lookups."""
_RESCORING_DEVIATIONS = 2.5
_SCAN_ERROR_FACTOR = 3.0
"""A scan keeps candidates up to this multiple of the error bound, in case the observed errors are larger."""

_thread_state = threading.local()


class SearchRule(NamedTuple):
    """What one search must find, and when it stops."""

    k: int
    """The number of results that need the calibrated recall."""
    row_count: int
    """Rows from this one on belong to a later version of the gallery, and are ignored."""
    margin: float
    """A fraction of the k-th estimate."""
    min_margin: float
    reference_distance: float
    """Below this k-th estimate, a query is easy, and its margin shrinks towards `min_margin`."""
    decay_start: float
    """The margin starts to decay after this multiple of `_MARGIN_VISITS`."""
    residual_margin: float
    """See `quantize_query`."""
    max_visits: int
    """Beyond this many visited rows, a scan is cheaper. 0 means that the search scans at once."""
    max_skipped: int
    """Beyond this many expanded rows outside the mask, the search is deeper than was calibrated."""


class SearchPlan(NamedTuple):
    """Everything that `search_graph` needs, apart from the query."""

    graph: Graph
    rule: SearchRule
    mask: Mask
    """The rows that may be returned. Empty for all."""
    scan_rows: Rows
    """The same rows as a list, or empty. It spares a scan the pass over `mask`."""
    scan_values: NDArray[np.uint8]
    """A contiguous copy of the codes of `scan_rows`, or empty."""


class _Estimator(NamedTuple):
    """The inputs of one query's estimates."""

    codes: Codes
    vectors: VectorStore
    query: Floats
    quantized: QuantizedQuery


class _Buffers(NamedTuple):
    """The parts of a workspace."""

    visited: NDArray[np.int64]
    """A bit for each row."""
    batch_rows: Rows
    batch_keys: Keys
    """The rows that are being estimated, and the keys of those that pass the bound."""
    nearest: Keys
    widest: Keys
    """Max-heaps of the k nearest matches, and of as many as will be returned."""
    frontier: Keys
    candidates: Keys
    """Every match that has passed the bound."""


def get_workspace(row_count: int) -> Workspace:
    """Return this thread's memory for searching `row_count` rows. Only used pages are resident."""
    size = 6 * row_count + limits.DIMENSION + 8 * _SCAN_BATCH_SIZE
    workspace: Workspace | None = getattr(_thread_state, "workspace", None)
    if workspace is None or len(workspace) < size:
        workspace = _thread_state.workspace = np.empty(size + size // 4, np.int64)
    return workspace


@kernel
def create_graph_box(graph: Graph) -> Box:
    """Return `graph` in a `Box`."""
    return Box(graph)


@kernel
def create_plan(
    graph_box: Box, rule_fields: tuple[float, ...], mask: Mask, scan_rows: Rows, copies_codes: bool
) -> Box:
    """Return a boxed `SearchPlan`. The rule is a plain tuple, whose type numba infers much faster."""
    graph = graph_box.value
    scan_values = np.empty((len(scan_rows) * copies_codes, len(graph.codes.steps)), np.uint8)
    for index in range(len(scan_values)):
        for j, value in enumerate(get_code(graph.codes, scan_rows[index])):
            scan_values[index, j] = value
    return Box(SearchPlan(graph, SearchRule(*rule_fields), mask, scan_rows, scan_values))  # type: ignore[arg-type]


@kernel
def search_queries(plan_box: Box, queries: Floats, workspace: Workspace, table: Entries) -> None:
    """Fill each row of `table` with the result of one of `queries`."""
    plan = plan_box.value
    for i in range(len(queries)):
        search_graph(plan, queries[i], workspace, table[i])


@no_alloc_kernel
def search_graph(plan: SearchPlan, query: Floats, workspace: Workspace, out: Entries) -> None:
    """Fill `out` with the nearest matching rows and their exact raw distances, sorted and padded."""
    graph, rule, dimension = plan.graph, plan.rule, len(query)
    floats = workspace[: (dimension + 1) // 2].view(np.float32)[:dimension]
    integers = workspace[(dimension + 1) // 2 : dimension + 1].view(np.int16)[:dimension]
    quantized = quantize_query(
        graph.codes, query, graph.vectors.is_l2, rule.residual_margin, floats, integers
    )
    buffers = _split_workspace(workspace[dimension + 1 :], plan, len(out))
    estimator = _Estimator(graph.codes, graph.vectors, query, quantized)

    candidate_count = -1
    if rule.max_visits:
        candidate_count = _traverse_graph(plan, estimator, buffers)
    if candidate_count < 0:
        candidate_count = _scan_codes(plan, estimator, buffers)

    result_count, results = _rescore(estimator, buffers, candidate_count), buffers.frontier
    for i in range(len(out)):
        key = EMPTY_KEY
        if result_count:
            key = results[0]
            result_count = pop_min_heap(results, result_count)
        set_entry(out, i, np.int32(key), unpack_distance(key))


@inline_kernel
def _rescore(estimator: _Estimator, buffers: _Buffers, candidate_count: int) -> int:
    """Run step 5. Leave the exact keys as a min-heap in `buffers.frontier`, and return their count.

    The first round uses the calibrated error bound. Later ones use the errors observed for this query.
    """
    vectors, query, quantized = estimator.vectors, estimator.query, estimator.quantized
    candidates, nearest = buffers.candidates, buffers.nearest
    bound = _compute_candidate_bound(quantized, nearest[0], buffers.widest[0], 1.0)
    _reset_heaps(buffers.nearest, buffers.widest)
    count = 0
    error_sum: Real = 0.0
    squared_error_sum: Real = 0.0
    while True:
        # Branchless partition of the remaining candidates.
        stop = count
        for i in range(count, candidate_count):
            key = candidates[np.uint64(i)]
            candidates[np.uint64(i)], candidates[np.uint64(stop)] = candidates[np.uint64(stop)], key
            stop += _get_estimate(key) <= bound  # type: ignore[assignment]
        if stop == count:
            return count
        for i in range(count, stop):
            prefetch(get_vector(vectors, np.int32(candidates[i]))[:_PREFETCHED_VALUES])
        for i in range(count, stop):
            prefetch_row(vectors.base, np.int32(candidates[min(i + 1, stop - 1)]))
            row = np.int32(candidates[i])
            distance = compute_raw_distance(query, get_vector(vectors, row), vectors.is_l2)
            push_bounded(nearest, pack_key(distance, row))
            push_min_heap(buffers.frontier, i, pack_key(distance, row))
            error = _get_estimate(candidates[i]) - (quantized.raw_factor * distance + quantized.raw_offset)
            error_sum += error
            squared_error_sum += error * error
        count = stop
        mean_error = error_sum / count
        deviation = np.sqrt(max(squared_error_sum / count - mean_error**2, 0.0))
        kth_distance = quantized.raw_factor * unpack_distance(nearest[0]) + quantized.raw_offset
        bound = kth_distance + mean_error + _RESCORING_DEVIATIONS * deviation


@inline_kernel
def _split_workspace(workspace: Workspace, plan: SearchPlan, width: int) -> _Buffers:
    row_count = plan.rule.row_count
    # Any number of added rows may link to one row.
    batch_size = _SCAN_BATCH_SIZE + row_count - len(plan.graph.codes.values)
    k = min(plan.rule.k, row_count)
    rows_start = row_count // 64 + 1
    keys_start = rows_start + batch_size // 2 + 1
    nearest_start = keys_start + batch_size + 4
    widest_start = nearest_start + k
    frontier_start = widest_start + min(width, row_count)
    candidates_start = frontier_start + row_count
    nearest = workspace[nearest_start:widest_start]
    return _Buffers(
        workspace[:rows_start],
        workspace[rows_start:keys_start].view(np.int32),
        workspace[keys_start:nearest_start],
        nearest,
        workspace[widest_start:frontier_start] if min(width, row_count) > k else nearest,
        workspace[frontier_start:candidates_start],
        workspace[candidates_start:],
    )


@inline_kernel
def _traverse_graph(plan: SearchPlan, estimator: _Estimator, buffers: _Buffers) -> int:
    """Run steps 2 and 3. Return the number of candidates, or −1 if a scan must replace the search."""
    graph, rule, mask, frontier = plan.graph, plan.rule, plan.mask, buffers.frontier
    quantized, nearest, widest = estimator.quantized, buffers.nearest, buffers.widest
    _reset_heaps(buffers.nearest, buffers.widest)
    for i in range(len(buffers.visited)):
        buffers.visited[i] = 0
    entry_row = _find_entry_row(plan, estimator, buffers)
    batch_size = _append_if_unvisited(entry_row, buffers.visited, buffers.batch_rows, 0)
    # Re-ranking reads the results beyond the k-th, so half of those are expanded too.
    min_expansions = (len(buffers.nearest) + len(buffers.widest)) // 2
    frontier_size = candidate_count = visit_count = expansion_count = skipped_count = 0
    bound, expanded_key = np.inf, EMPTY_KEY
    while True:
        rows = buffers.batch_rows[:batch_size]
        key_count = _estimate_rows(estimator, rows, plan.scan_values[:0], bound, buffers.batch_keys)
        for i in range(key_count):
            key = buffers.batch_keys[i]
            heap_key = _get_heap_key(estimator.codes.biases, quantized.max_overestimate, key)
            # Ties go to the lower row, so the rest of such a chain cannot be results either.
            if _is_next_duplicate(key, expanded_key, len(estimator.codes.values)) and heap_key > widest[0]:
                continue
            frontier_size = push_min_heap(frontier, frontier_size, key)
            prefetch_row(graph.offsets, np.int32(key))
            if not len(mask) or mask[np.uint32(key)]:
                buffers.candidates[np.uint64(candidate_count)] = key
                candidate_count += 1
                _push_match(nearest, widest, heap_key)
        visit_count += batch_size
        if visit_count > rule.max_visits or skipped_count > rule.max_skipped:
            return -1
        limit = _compute_expansion_limit(rule, quantized, _get_estimate(buffers.nearest[0]), visit_count)
        bound = max(limit, _get_estimate(buffers.widest[0]))  # type: ignore[assignment]
        if not frontier_size:
            return candidate_count if bound < np.inf else -1

        # Several rows are expanded together, so that the cache misses for their links' codes overlap.
        expanded_key, batch_size, initial_size = frontier[0], 0, frontier_size
        while frontier_size and batch_size < _MIN_BATCH_SIZE:
            if expansion_count >= min_expansions and _get_estimate(frontier[0]) > limit:
                break
            row = np.int32(frontier[0])
            frontier_size = pop_min_heap(frontier, frontier_size)
            if len(mask) and not mask[row]:
                skipped_count += 1
            else:
                expansion_count += 1
            batch_size = _append_unvisited_links(graph, row, rule.row_count, buffers, batch_size)
        if frontier_size == initial_size:
            return candidate_count
        # The top of the heap has the rows that are most likely to be expanded next.
        for i in range(min(frontier_size, 3)):
            if np.int32(frontier[i]) < len(estimator.codes.values):
                prefetch(graph.links[graph.offsets[np.uint32(frontier[i])] :][: 2 * LINK_COUNT])


@inline_kernel
def _find_entry_row(plan: SearchPlan, estimator: _Estimator, buffers: _Buffers) -> np.int32:
    """Descend greedily through the levels above the base level, and return the nearest row found."""
    graph = plan.graph
    row, level, best_key = np.int32(graph.entry_row), graph.top_level, EMPTY_KEY
    while level:
        batch_size, first_slot = 0, graph.offsets[row]
        for slot in range(graph.level_offsets[level], graph.level_offsets[level + 1]):
            buffers.batch_rows[np.uint64(batch_size)] = link = graph.links[np.uint64(first_slot + slot)]
            batch_size += link >= 0
        previous_key, bound = best_key, np.float64(_get_estimate(best_key))
        rows = buffers.batch_rows[:batch_size]
        for i in range(_estimate_rows(estimator, rows, plan.scan_values[:0], bound, buffers.batch_keys)):
            best_key = min(best_key, buffers.batch_keys[i])
        if best_key == previous_key:
            level -= 1
        else:
            row = np.int32(best_key)
    return row


@inline_kernel
def _scan_codes(plan: SearchPlan, estimator: _Estimator, buffers: _Buffers) -> int:
    """Estimate every matching row, and return the number of candidates."""
    mask, scan_rows, batch_rows = plan.mask, plan.scan_rows, buffers.batch_rows
    _reset_heaps(buffers.nearest, buffers.widest)
    total = len(scan_rows) if len(scan_rows) else plan.rule.row_count
    start = candidate_count = 0
    while start < total:
        # The first batches are small, since the bound is still loose.
        stop, batch_size = min(start + min(start + 32, _SCAN_BATCH_SIZE), total), 0
        for i in range(start, stop):
            batch_rows[np.uint64(batch_size)] = scan_rows[np.uint64(i)] if len(scan_rows) else i
            batch_size += len(scan_rows) > 0 or not len(mask) or mask[np.uint64(i)]
        quantized, nearest, widest = estimator.quantized, buffers.nearest, buffers.widest
        bound = _compute_candidate_bound(quantized, nearest[0], widest[0], _SCAN_ERROR_FACTOR)
        values = plan.scan_values[start:stop]
        for i in range(_estimate_rows(estimator, batch_rows[:batch_size], values, bound, buffers.batch_keys)):
            buffers.candidates[np.uint64(candidate_count)] = key = buffers.batch_keys[i]
            candidate_count += 1
            _push_match(
                nearest, widest, _get_heap_key(estimator.codes.biases, quantized.max_overestimate, key)
            )
        start = stop
    return candidate_count


@no_alloc_kernel
def _estimate_rows(
    estimator: _Estimator, rows: Rows, values: NDArray[np.uint8], bound: float, keys: Keys
) -> int:
    """Write the keys of the `rows` whose estimates are within `bound` to `keys`, and return their count.

    `values` is a copy of their codes, or empty.
    """
    codes, vectors, query, quantized = estimator
    biases, last = codes.biases, len(rows) - 1
    for i in range(len(rows)):
        prefetch(_get_batch_code(codes, rows, values, i))
        prefetch_row(biases, rows[i])
    for i in range(0, len(rows), 4):
        quad = (
            _get_batch_code(codes, rows, values, i),
            _get_batch_code(codes, rows, values, min(i + 1, last)),
            _get_batch_code(codes, rows, values, min(i + 2, last)),
            _get_batch_code(codes, rows, values, min(i + 3, last)),
        )
        dots = compute_integer_dots(quad, quantized.weights)
        for lane in range(4):
            keys[np.uint64(i + lane)] = np.int32(dots[lane] - quantized.mid_dot)
    key_count = 0
    for i in range(len(rows)):
        row = np.uint32(rows[i])
        if _has_usable_code(biases, row):
            estimate = biases[row] + quantized.offset - quantized.scale * keys[i]
        else:
            raw_distance = compute_raw_distance(query, get_vector(vectors, row), vectors.is_l2)
            estimate = quantized.raw_factor * raw_distance + quantized.raw_offset
        rounded = np.float32(estimate if estimate > 0 else 0.0)
        # Branchless compaction: a branch here would often be mispredicted.
        keys[np.uint64(key_count)] = _pack_estimate(rounded, row)
        key_count += rounded <= bound  # type: ignore[assignment]
    return key_count


@inline_kernel
def _get_batch_code(codes: Codes, rows: Rows, values: NDArray[np.uint8], index: int) -> NDArray[np.uint8]:
    return values[np.uint64(index)] if len(values) else get_code(codes, rows[np.uint64(index)])


@internal_kernel
def _push_match(nearest: Keys, widest: Keys, heap_key: np.int64) -> None:
    push_bounded(nearest, heap_key)
    if len(widest) > len(nearest):
        push_bounded(widest, heap_key)


@internal_kernel
def _get_heap_key(biases: Floats, max_overestimate: float, key: np.int64) -> np.int64:
    """Return the key with which a row tightens the bounds: no more than the estimate of a duplicate would."""
    if _has_usable_code(biases, np.uint32(key)):
        return key
    return _pack_estimate(np.float32(_get_estimate(key) + max_overestimate), np.uint32(key))


@internal_kernel
def _is_next_duplicate(key: np.int64, expanded_key: Integer, stored_count: int) -> bool:
    """Return whether `key` follows the expanded row in a chain of added duplicates."""
    return bool(key >> 32 == expanded_key >> 32 and np.int32(key) > np.int32(expanded_key) >= stored_count)


@inline_kernel
def _append_unvisited_links(
    graph: Graph, row: np.int32, row_count: int, buffers: _Buffers, count: int
) -> int:
    """Append the unvisited links of `row` to `batch_rows[:count]`, and mark them. Return the new count."""
    stored_count, visited, out = len(graph.codes.values), buffers.visited, buffers.batch_rows
    new_count = count
    if row < stored_count:
        start = graph.offsets[np.uint32(row)]
        for slot in range(start, min(graph.offsets[np.uint32(row + 1)], start + _EXPANDED_SLOTS)):
            new_count = _append_if_unvisited(graph.links[np.uint64(slot)], visited, out, new_count)
    else:
        for edge in range((row - stored_count) * LINK_COUNT, (row - stored_count + 1) * LINK_COUNT):
            new_count = _append_if_unvisited(graph.added_edges[edge, 0], visited, out, new_count)
    if row_count > stored_count:
        edge = graph.first_added_edges[row]
        while 0 <= edge < (row_count - stored_count) * LINK_COUNT:
            new_count = _append_if_unvisited(
                np.int32(stored_count + edge // LINK_COUNT), visited, out, new_count
            )
            edge = graph.added_edges[edge, 1]
    return new_count


@internal_kernel
def _append_if_unvisited(row: np.int32, visited: NDArray[np.int64], out: Rows, count: int) -> int:
    """Append `row` to `out[:count]` unless it is −1 or visited, and mark it. Return the new count."""
    if row < 0:
        return count
    word_index, bit = np.uint32(row >> 6), 1 << (row & 63)
    word = visited[word_index]
    visited[word_index] = word | bit
    out[np.uint64(count)] = row
    return count + ((word & bit) == 0)  # type: ignore[no-any-return]


@internal_kernel
def _compute_expansion_limit(
    rule: SearchRule, quantized: QuantizedQuery, kth_estimate: np.float32, visit_count: int
) -> float:
    """Return the estimate up to which rows are expanded, after `visit_count` visits."""
    if kth_estimate == np.inf:
        return np.inf
    margin = rule.margin
    if kth_estimate < rule.reference_distance:
        shrunk_margin = margin * (kth_estimate / rule.reference_distance) ** 3
        margin = max(shrunk_margin, rule.min_margin)  # type: ignore[assignment]
    # The margin starts wide, is constant from `_MARGIN_VISITS` until `decay_start`, and then decays.
    progress = visit_count / _MARGIN_VISITS
    if progress > 1:
        progress = max(progress / rule.decay_start, 1.0)
    error = _compute_error_bound(quantized, kth_estimate)
    return float(kth_estimate + error + kth_estimate * margin / np.sqrt(progress))


@internal_kernel
def _compute_candidate_bound(
    quantized: QuantizedQuery, kth_key: np.int64, last_key: np.int64, error_factor: float
) -> float:
    """Return the estimate up to which a row may be among the k nearest, or is needed to fill the result."""
    if last_key == EMPTY_KEY:
        return np.inf
    kth_estimate = _get_estimate(kth_key)
    bound = kth_estimate + error_factor * _compute_error_bound(quantized, kth_estimate)
    return float(max(bound, _get_estimate(last_key)))


@internal_kernel
def _compute_error_bound(quantized: QuantizedQuery, estimate: np.float32) -> float:
    """Return the amount by which the estimate of an equally near row may exceed `estimate`."""
    return float(np.sqrt(quantized.error_intercept + quantized.error_slope * estimate))


@internal_kernel
def _has_usable_code(biases: Floats, row: np.uint32) -> Boolean:
    return biases[row] < np.inf  # type: ignore[no-any-return]


@internal_kernel
def _reset_heaps(nearest: Keys, widest: Keys) -> None:
    for heap in (nearest, widest):
        for i in range(len(heap)):
            heap[i] = EMPTY_KEY


@internal_kernel
def _pack_estimate(estimate: np.float32, row: np.uint32) -> np.int64:
    """Return `pack_key(estimate, row)`. The bits of a non-negative float need no reordering."""
    return (np.int64(np.float32(estimate).view(np.int32)) << 32) | row


@internal_kernel
def _get_estimate(key: Integer) -> np.float32:
    return np.int32(key >> 32).view(np.float32)
