"""Selecting the best hits from a method's scores.

An index visits more rows for a larger k, so a deep search may find rows that a shallow one missed.
To keep pages disjoint and free of gaps, a query's ranking is built in fixed tiers: the best 10 from a search
for 10, then the best of the rest from a search for 100, and so on. Every page is a slice of that ranking.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.intrinsics import prefetch
from nearkin.compute.ragged import Entries, get_zeroed_buffer
from nearkin.compute.vector_store import VectorStore, compute_raw_distance, get_vector
from nearkin.core import Floats, Mask, Real, Rows
from nearkin.index.neighbour_index import NO_MASK, RowSubset
from nearkin.kernels import internal_kernel, no_alloc_kernel
from nearkin.rerank.queries import QueryBatch, Scores
from nearkin.rerank.reciprocal.neighbourhoods import MIN_SEARCH_DEPTH
from nearkin.rerank.scores import Blend, ScoredRows

HIT = np.dtype(
    [
        ("row", np.int32),
        ("raw_distance", np.float32),  # From the query after any expansion.
        ("distance", np.float64),
        ("original_distance", np.float64),
        ("original_rank", np.int64),  # From 1, or 0 if it is unknown.
    ]
)
type HitTable = NDArray[Any]
"""(queries, hits) of `HIT`, or one row of such a table: best first, and padded with row −1."""

TIERS = (MIN_SEARCH_DEPTH, 100, 1000)
"""The rank at which each tier ends. Hits beyond the last come from a scan."""
_PADDING = np.array([[(-1, np.inf, np.inf, np.inf, 0)]], HIT)
_EXCLUDED = -1


def create_empty_hits(query_count: int, hit_count: int) -> HitTable:
    """Return a table that holds only padding."""
    return _PADDING.repeat(query_count * hit_count).reshape(query_count, hit_count)


def list_tiers(hit_count: int, is_exact: bool) -> list[int]:
    """Return the ends of the tiers that hold the first `hit_count` hits. An exact search needs only one."""
    if is_exact:
        return [hit_count]
    for index, end in enumerate(TIERS):
        if hit_count <= end:
            return [*TIERS[: index + 1]]
    return [*TIERS, hit_count]


def select_hits(
    scores: Scores, blend: Blend, hit_count: int, subset: RowSubset | None, max_distance: float
) -> HitTable:
    """Return at least the first `hit_count` hits of each query, tier by tier.

    A hit must be in `subset`, and have an original distance of at most `max_distance`.
    """
    queries, tiers = scores.queries, list_tiers(hit_count, scores.queries.is_exact)
    hits, start = np.empty((len(queries), tiers[-1]), HIT), 0
    for stop in tiers:
        if stop > TIERS[-1] and not queries.is_exact:
            queries = replace(queries, exact=True)
        _select_tiers(
            queries.vector_store,
            queries.vectors,
            queries.details,
            queries.excluded_rows,
            queries.find_nearest(stop, 0, subset),
            scores.rows,
            blend,
            subset.mask if subset else NO_MASK,
            max_distance,
            hits,
            start,
            stop,
            get_zeroed_buffer(queries.vector_store.row_count),
        )
        start = stop
    return hits


def slice_page(hits: HitTable, start: int, stop: int) -> HitTable:
    """Return each query's hits from `start` to `stop`, sorted: a later tier may hold a better hit."""
    page = hits[:, start:stop].copy()
    _sort_pages(page)
    return page


def add_original_fields(queries: QueryBatch, nearest: Entries, max_rank: int, hits: HitTable) -> int:
    """Set each hit's `original_distance`, and its `original_rank` if it is in `nearest[:, :max_rank]`.

    Returns the number of hits without a rank.
    """
    slots = get_zeroed_buffer(queries.vector_store.row_count)
    return _add_original_fields(
        queries.vector_store, queries.vectors, queries.details, nearest, max_rank, hits, slots
    )


@internal_kernel
def scale_blend(blend: Blend, scale: float, ceiling: float) -> Blend:
    """Fold a query's `scale` and `ceiling` into `blend`, so that it applies to the unscaled distance d."""
    return Blend(
        blend.score_weight,
        blend.distance_weight / scale,
        blend.unscored_offset * ceiling,
        blend.unscored_distance_weight / scale,
    )


@internal_kernel
def blend_scored(blend: Blend, score: float, distance: float) -> float:
    """Return the final distance of a scored row. `blend` comes from `scale_blend`."""
    return blend.score_weight * score + blend.distance_weight * max(distance, 0.0)


@internal_kernel
def blend_unscored(blend: Blend, distance: float) -> float:
    """Return the final distance of an unscored row. `blend` comes from `scale_blend`."""
    return blend.unscored_offset + blend.unscored_distance_weight * max(distance, 0.0)


@internal_kernel
def convert_raw_distance(vector_store: VectorStore, raw_distance: Real, vector_scale: float) -> float:
    """Return the `original_distance` for a raw distance from a query that was scaled by `vector_scale`."""
    if vector_store.is_l2:
        return float(raw_distance)
    if vector_store.is_normalized:
        return max(1.0 + float(raw_distance), 0.0)
    return 1.0 + float(raw_distance) / vector_scale


@internal_kernel
def select_tier(
    vector_store: VectorStore,
    vector: Floats,
    vector_scale: float,
    excluded_rows: Rows,
    nearest: Entries,
    scores: Entries,
    blend: Blend,
    mask: Mask,
    max_distance: float,
    hits: HitTable,
    start: int,
    slots: Floats,
) -> None:
    """Fill `hits[start:]` with one query's best rows that are not in `hits[:start]`.

    Those rows are among its `scores` and its `nearest`. `blend` comes from `scale_blend`. While the kernel
    runs, `slots` holds each scored row's 1-based index in `scores`, or `_EXCLUDED`.
    """
    tier, offset = hits[start:], vector_store.distance_offset
    for hit in tier:
        hit.row, hit.distance = -1, np.inf
    if start and hits[start - 1].row < 0:
        return
    for index in range(len(scores)):
        slots[np.uint32(scores[index].row)] = index + 1
    _set_slots(excluded_rows, hits[:start], np.float32(_EXCLUDED), slots)

    count: int = np.int64(0)  # type: ignore[assignment]
    min_other_distance = 0.0
    for entry in nearest:
        if entry.row < 0:
            break
        min_other_distance, slot = offset + entry.value, int(slots[entry.row])
        if (
            slot != _EXCLUDED
            and convert_raw_distance(vector_store, entry.value, vector_scale) <= max_distance
        ):
            if slot:
                distance = blend_scored(blend, scores[slot - 1].value, min_other_distance)
                slots[entry.row] = _EXCLUDED
            else:
                distance = blend_unscored(blend, min_other_distance)
            count = _insert_hit(tier, count, entry.row, entry.value, distance)

    # The remaining scored rows are at least as far as all of `nearest`. That bounds their final distance, so
    # only those that could enter the tier need their vector read. The first pass prefetches the likeliest.
    prefetch_budget = len(tier)
    for is_measuring in range(2):
        for entry in scores:
            if blend_scored(blend, entry.value, min_other_distance) > tier[-1].distance:
                continue
            if slots[entry.row] == _EXCLUDED or (len(mask) and not mask[entry.row]):
                continue
            row_vector = get_vector(vector_store, entry.row)
            if not is_measuring:
                prefetch(row_vector[: 64 * (prefetch_budget > 0)])
                prefetch_budget -= 1
                continue
            raw_distance = compute_raw_distance(vector, row_vector, vector_store.is_l2)
            if convert_raw_distance(vector_store, raw_distance, vector_scale) <= max_distance:
                distance = blend_scored(blend, entry.value, offset + float(raw_distance))
                count = _insert_hit(tier, count, entry.row, raw_distance, distance)

    _set_slots(excluded_rows, hits[:start], np.float32(0), slots)
    for entry in scores:
        slots[np.uint32(entry.row)] = 0


@internal_kernel
def sort_hits(hits: HitTable) -> None:
    """Sort one query's hits in place. They are nearly sorted, which suits an insertion sort."""
    for count in range(1, len(hits)):
        if hits[count].row >= 0:
            _insert_hit(
                hits[: count + 1], count, hits[count].row, hits[count].raw_distance, hits[count].distance
            )


@internal_kernel
def look_up_ranks(nearest: Entries, hits: HitTable, slots: Floats) -> int:
    """Set each hit's `original_rank` to its 1-based index in `nearest`, or 0. Return the number of zeros."""
    for index in range(len(nearest)):
        if nearest[index].row >= 0:
            slots[nearest[index].row] = index + 1
    unranked_count = 0
    for hit in hits:
        hit.original_rank = int(slots[hit.row]) if hit.row >= 0 else 0
        unranked_count += hit.row >= 0 and not hit.original_rank
    for entry in nearest:
        if entry.row >= 0:
            slots[entry.row] = 0
    return unranked_count


@no_alloc_kernel
def _select_tiers(
    vector_store: VectorStore,
    vectors: Floats,
    details: NDArray[np.void],
    excluded_rows: Rows,
    nearest: Entries,
    scored_rows: ScoredRows,
    blend: Blend,
    mask: Mask,
    max_distance: float,
    hits: HitTable,
    start: int,
    stop: int,
    slots: Floats,
) -> None:
    for i in range(len(vectors)):
        select_tier(
            vector_store,
            vectors[i],
            details[i].vector_scale,
            excluded_rows[i],
            nearest[i],
            scored_rows.entries[scored_rows.offsets[i] : scored_rows.offsets[i + 1]],
            scale_blend(blend, scored_rows.scales[i], scored_rows.ceilings[i]),
            mask,
            max_distance,
            hits[i][:stop],
            start,
            slots,
        )


@no_alloc_kernel
def _sort_pages(hits: HitTable) -> None:
    for i in range(len(hits)):
        sort_hits(hits[i])


@no_alloc_kernel
def _add_original_fields(
    vector_store: VectorStore,
    vectors: Floats,
    details: NDArray[np.void],
    nearest: Entries,
    max_rank: int,
    hits: HitTable,
    slots: Floats,
) -> int:
    unranked_count = 0
    for i in range(len(hits)):
        unranked_count += look_up_ranks(nearest[i][:max_rank], hits[i], slots)
        for hit in hits[i]:
            if hit.original_rank:
                raw_distance = nearest[i, hit.original_rank - 1].value
            elif hit.row >= 0:
                raw_distance = compute_raw_distance(
                    vectors[i], get_vector(vector_store, hit.row), vector_store.is_l2
                )
            else:
                break
            hit.original_distance = convert_raw_distance(vector_store, raw_distance, details[i].vector_scale)
    return unranked_count


@internal_kernel
def _set_slots(rows: Rows, hits: HitTable, value: np.float32, slots: Floats) -> None:
    for row in rows:
        slots[row] = value
    for hit in hits:
        slots[hit.row] = value


@internal_kernel
def _insert_hit(hits: HitTable, count: int, row: int, raw_distance: Real, distance: float) -> int:
    """Insert a hit into `hits[:count]`, ordered by distance, raw distance and row. Return the new count."""
    index = count
    while index:
        previous = hits[index - 1]
        if (previous.distance, previous.raw_distance, previous.row) < (distance, raw_distance, row):
            break
        if index < len(hits):
            hits[index] = previous
        index -= 1
    if index < len(hits):
        hits[index].row, hits[index].raw_distance, hits[index].distance = row, raw_distance, distance
    return min(count + 1, len(hits))
