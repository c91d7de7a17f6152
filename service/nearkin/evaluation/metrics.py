"""Scores from the ranks of positives alone, for many queries at once.

Each metric returns one value for each query. The j-th positive found (from 0) is at rank r
(from 0), and n counts all of a query's positives, found or not. Values for n = 0 mean nothing.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nearkin.core import Doubles, Mask, Offsets

type Integers = NDArray[np.int64]

RECALL_STEPS = 20
CMC_RANKS = 50


def compute_offsets(sizes: NDArray[np.number | np.bool_] | list[int]) -> Offsets:
    """Return where each segment of a ragged array starts, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def get_segment_ids(offsets: Offsets) -> Integers:
    """Return the segment that each value of a ragged array belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def get_local_indexes(offsets: Offsets) -> Integers:
    """Return the position of each value of a ragged array within its segment."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


@dataclass(frozen=True)
class RankedPositives:
    """The positives that rankings hold, by query and then by rank, with ignored items removed."""

    query: Integers
    rank: Integers
    grade: Integers
    positive_counts: Integers
    """n of each query."""
    judged_query: Integers
    judged_grade: Integers
    """The query and grade of every positive, found or not."""

    @cached_property
    def offsets(self) -> Offsets:
        """Where each query's found positives start."""
        return np.searchsorted(self.query, np.arange(len(self.positive_counts) + 1))

    @cached_property
    def ordinal(self) -> Integers:
        """j of each positive found."""
        return get_local_indexes(self.offsets)

    @cached_property
    def precision(self) -> Doubles:
        """The precision at each positive found."""
        return (self.ordinal + 1) / (self.rank + 1)

    @cached_property
    def divisor(self) -> Integers:
        """n, or 1 for a query without positives."""
        return np.maximum(self.positive_counts, 1)

    @cached_property
    def first_rank(self) -> Doubles:
        """The rank of the first positive; infinite when none is found."""
        return self._select_ranks(self.offsets[:-1], np.diff(self.offsets) > 0)

    @cached_property
    def last_rank(self) -> Doubles:
        """The rank of the last positive; infinite when one is not found."""
        return self._select_ranks(self.offsets[1:] - 1, np.diff(self.offsets) == self.divisor)

    def sum_by_query(self, values: Doubles | Mask) -> Doubles:
        """Sum `values`, one for each positive found, by query."""
        return np.bincount(self.query, values, len(self.positive_counts)).astype(np.float64, copy=False)

    def _select_ranks(self, indexes: Integers, is_known: Mask) -> Doubles:
        ranks = np.full(len(self.positive_counts), np.inf)
        ranks[is_known] = self.rank[indexes[is_known]]
        return ranks


def compute_average_precision(hits: RankedPositives) -> Doubles:
    """Average precision: Σ (j + 1) / (r + 1), over n."""
    return hits.sum_by_query(hits.precision) / hits.divisor


def compute_trapezoid_average_precision(hits: RankedPositives) -> Doubles:
    """Average precision by trapezoids (Philbin et al., CVPR 2007).

    Σ ((j + 1) / (r + 1) + j / r) / 2, over n, where j / r is 1 at r = 0.
    """
    previous_precision = np.where(hits.rank == 0, 1.0, hits.ordinal / np.maximum(hits.rank, 1))
    return hits.sum_by_query(hits.precision + previous_precision) / (2 * hits.divisor)


def compute_average_precision_at(hits: RankedPositives, k: int) -> Doubles:
    """AP@k: Σ (j + 1) / (r + 1) for r < k, over min(n, k) (Weyand et al., CVPR 2020)."""
    return hits.sum_by_query(hits.precision * (hits.rank < k)) / np.minimum(hits.divisor, k)


def compute_average_precision_at_r(hits: RankedPositives) -> Doubles:
    """AP@R: Σ (j + 1) / (r + 1) for r < n, over n (Musgrave et al., ECCV 2020)."""
    return hits.sum_by_query(hits.precision * (hits.rank < hits.positive_counts[hits.query])) / hits.divisor


def compute_r_precision(hits: RankedPositives) -> Doubles:
    """R-precision: the fraction of positives among the first n."""
    return hits.sum_by_query(hits.rank < hits.positive_counts[hits.query]) / hits.divisor


def compute_precision_at(hits: RankedPositives, k: int) -> Doubles:
    """Precision at k: the fraction of positives among the first k."""
    return hits.sum_by_query(hits.rank < k) / k


def compute_capped_precision_at(hits: RankedPositives, k: int) -> Doubles:
    """Precision at k, with k capped at the rank of the last positive (Radenović et al., CVPR 2018)."""
    return hits.sum_by_query(hits.rank < k) / np.minimum(hits.last_rank + 1, k)


def compute_hit_rate_at(hits: RankedPositives, k: int) -> Doubles:
    """Rank-k accuracy: 1 if a positive is among the first k."""
    return (hits.first_rank < k).astype(np.float64)


def compute_neighbour_recall_at(hits: RankedPositives, k: int) -> Doubles:
    """Recall at k: the fraction of the true k nearest among the first k, with k capped at n.

    A neighbour's grade is its true rank from 1. Tied neighbours share the best of their ranks.
    """
    depth = np.minimum(hits.divisor, k)
    query_depth = depth[hits.query]
    return hits.sum_by_query((hits.rank < query_depth) & (hits.grade <= query_depth)) / depth


def compute_reciprocal_rank(hits: RankedPositives) -> Doubles:
    """Reciprocal rank: 1 / (r + 1) of the first positive."""
    return 1 / (hits.first_rank + 1)


def compute_inverse_negative_penalty(hits: RankedPositives) -> Doubles:
    """Inverse negative penalty: n / (r + 1) of the last positive (Ye et al., TPAMI 2021)."""
    return hits.positive_counts / (hits.last_rank + 1)


def compute_ndcg_at(hits: RankedPositives, k: int) -> Doubles:
    """NDCG at k: Σ grade / log2(r + 2) for r < k, over the same sum for the best possible ranking."""
    order = np.lexsort((-hits.judged_grade, hits.judged_query))
    best_rank = get_local_indexes(compute_offsets(hits.positive_counts))
    best_gain = hits.judged_grade[order] * (best_rank < k) / np.log2(best_rank + 2)
    best = np.bincount(hits.judged_query, best_gain, len(hits.positive_counts))
    gain: Doubles = hits.sum_by_query(hits.grade * (hits.rank < k) / np.log2(hits.rank + 2))
    return gain / np.maximum(best, 1)


def compute_cmc_curves(hits: RankedPositives) -> Doubles:
    """Return the CMC curves, Q x CMC_RANKS: `compute_hit_rate_at` for k = 1, 2, ..."""
    return (hits.first_rank[:, None] <= np.arange(CMC_RANKS)).astype(np.float64)


def compute_precision_recall_curves(hits: RankedPositives) -> Doubles:
    """Return precision-recall curves, Q x (RECALL_STEPS + 1): the best precision from each recall on."""
    step = (hits.ordinal + 1) * RECALL_STEPS // hits.positive_counts[hits.query]
    best = np.zeros((len(hits.positive_counts), RECALL_STEPS + 1))
    np.maximum.at(best.ravel(), hits.query * (RECALL_STEPS + 1) + step, hits.precision)
    return np.maximum.accumulate(best[:, ::-1], axis=1)[:, ::-1]


def compute_global_precision(distances: Doubles, is_positive: Mask) -> Doubles:
    """Return the precision at each pair, in one ranking of all queries' pairs. Positives come last in a tie.

    Micro-AP is its sum over the positive pairs, divided by the number of all positives (Douze et al., 2021).
    """
    order = np.lexsort((is_positive, distances))
    precision = np.empty(len(order))
    precision[order] = np.cumsum(is_positive[order]) / np.arange(1, len(order) + 1)
    return precision
