"""Positions in the ranking of the whole gallery, from a matrix of raw distances and a method's scores.

Ranks are counted, so no ranking is ever sorted. A key packs a raw distance and a row into one integer, and
so orders rows as the plain ranking does.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.ragged import Entries
from nearkin.compute.top_k import pack_key, unpack_distance
from nearkin.core import Doubles, Floats, Integer, Offsets, Rows
from nearkin.kernels import internal_kernel, kernel, no_alloc_kernel
from nearkin.rerank.scores import Blend, ScoredRows
from nearkin.rerank.selection import blend_scored, blend_unscored, scale_blend

_BLOCK_SIZE = 32
"""Distances that are tested at once with vector instructions. Most blocks hold none below a threshold."""
_BUCKETS_PER_THRESHOLD = 16


@no_alloc_kernel
def blend_matrix(
    matrix: Floats, scored_rows: ScoredRows, blend: Blend, distance_offset: float, out: Floats
) -> None:
    """Fill `out` with the final distance from each query to each row. `matrix` has the raw distances."""
    for i in range(len(matrix)):
        raw_distances, distances = matrix[i], out[i]
        query_blend = scale_blend(blend, scored_rows.scales[i], scored_rows.ceilings[i])
        for row in range(len(distances)):
            distance = blend_unscored(query_blend, distance_offset + raw_distances[row])
            distances[row] = distance if raw_distances[row] < np.inf else np.inf
        for entry in scored_rows.entries[scored_rows.offsets[i] : scored_rows.offsets[i + 1]]:
            if raw_distances[entry.row] < np.inf:
                distances[entry.row] = blend_scored(
                    query_blend, entry.value, distance_offset + raw_distances[entry.row]
                )


@kernel
def count_ranks(
    matrix: Floats,
    scored_rows: ScoredRows,
    blend: Blend,
    distance_offset: float,
    offsets: Offsets,
    targets: Rows,
    slots: Floats,
    ranks: Rows,
) -> None:
    """Fill `ranks` with the 0-based rank of each target. The targets of query i start at `offsets[i]`.

    `matrix` has each query's raw distance to every row, infinite for excluded rows.
    """
    for i in range(len(matrix)):
        start, stop = offsets[i], offsets[i + 1]
        if start < stop:
            scores = scored_rows.entries[scored_rows.offsets[i] : scored_rows.offsets[i + 1]]
            query_blend = scale_blend(blend, scored_rows.scales[i], scored_rows.ceilings[i])
            _count_query_ranks(
                matrix[i], scores, query_blend, distance_offset, targets[start:stop], slots, ranks[start:stop]
            )


@kernel
def _count_query_ranks(
    raw_distances: Floats,
    scores: Entries,
    blend: Blend,
    distance_offset: float,
    targets: Rows,
    slots: Floats,
    ranks: Rows,
) -> None:
    """Write each target's rank: the scored rows that precede it, plus the unscored rows that do.

    Unscored rows keep their plain order, so those that precede a target have keys below some threshold.
    """
    distances, keys, count = np.empty(len(scores)), np.empty(len(scores), np.int64), 0
    for entry in scores:
        if raw_distances[entry.row] < np.inf:
            distances[count] = blend_scored(blend, entry.value, distance_offset + raw_distances[entry.row])
            keys[count] = pack_key(raw_distances[entry.row], entry.row)
            count += 1
            slots[entry.row] = count
    thresholds = np.empty(len(targets), np.int64)
    for i, row in enumerate(targets):
        key = pack_key(raw_distances[row], row)
        unscored_distance = blend_unscored(blend, distance_offset + raw_distances[row])
        distance = distances[int(slots[row]) - 1] if slots[row] else unscored_distance
        ranks[i] = _count_preceding(distances[:count], keys[:count], distance, key)
        if distance >= unscored_distance:
            thresholds[i] = key
        elif distance > blend.unscored_offset:
            equivalent_distance = (distance - blend.unscored_offset) / blend.unscored_distance_weight
            thresholds[i] = pack_key(equivalent_distance - distance_offset, 0)
        else:
            thresholds[i] = pack_key(-np.inf, 0)
    for key in keys[:count]:
        slots[np.int32(key)], raw_distances[np.int32(key)] = 0, np.inf
    _add_counts_below(raw_distances, thresholds, ranks)
    for key in keys[:count]:
        raw_distances[np.int32(key)] = unpack_distance(key)


@internal_kernel
def _count_preceding(distances: Doubles, keys: NDArray[np.int64], distance: float, key: Integer) -> int:
    count = 0
    for i in range(len(distances)):
        count += (distances[i] < distance) | ((distances[i] == distance) & (keys[i] < key))
    return count


@kernel
def _add_counts_below(raw_distances: Floats, thresholds: NDArray[np.int64], ranks: Rows) -> None:
    """Add to each rank the number of rows whose keys are below its threshold."""
    order = np.argsort(thresholds)
    histogram = np.zeros(len(thresholds) + 1, np.int32)
    buckets = np.empty(_BUCKETS_PER_THRESHOLD * len(thresholds), np.int32)
    _fill_histogram(raw_distances, thresholds[order], buckets, histogram)
    total = 0
    for i in range(len(order)):
        total += histogram[i]
        ranks[order[i]] += total


@internal_kernel
def _fill_histogram(
    raw_distances: Floats, thresholds: NDArray[np.int64], buckets: Rows, histogram: Rows
) -> None:
    """Count in `histogram[i]` the keys from sorted threshold i − 1 up to, and excluding, threshold i.

    The range of the thresholds is divided into equal `buckets`, each of which gets the index of its first
    threshold. That replaces a binary search.
    """
    index = 0
    while index < len(thresholds) and unpack_distance(thresholds[index]) == -np.inf:
        index += 1
    if index == len(thresholds):
        return
    low, high = unpack_distance(thresholds[index]), unpack_distance(thresholds[-1])
    factor = np.float32(min((len(buckets) - 2) / (float(high) - low), 1e30))  # type: ignore[arg-type]
    for bucket in range(len(buckets)):
        while index < len(thresholds) and int((unpack_distance(thresholds[index]) - low) * factor) < bucket:
            index += 1
        buckets[bucket] = index
    for start in range(0, len(raw_distances), _BLOCK_SIZE):
        block, has_candidate = raw_distances[start : start + _BLOCK_SIZE], False
        for j in range(len(block)):
            has_candidate |= block[j] <= high
        if not has_candidate:
            continue
        for j in range(len(block)):
            if block[j] <= high:
                index = buckets[np.uint32(max(block[j] - low, np.float32(0)) * factor)]
                key = pack_key(block[j], start + j)
                while index < len(thresholds) and thresholds[index] <= key:
                    index += 1
                histogram[index] += 1
