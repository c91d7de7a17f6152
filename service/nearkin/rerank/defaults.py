"""Choosing a gallery's default settings from its neighbour lists, without labels.

In a group of g items, an item's g − 1 nearest are also near each other, and longer lists add unrelated items.
So cohesion peaks at the group size, or stays high if groups are larger than the lists. Without groups it is
low and rises slowly. k1 follows the peak, and λ falls as the evidence for groups grows.
"""

from dataclasses import dataclass

import numpy as np

from nearkin.compute.ragged import Entries
from nearkin.rerank.cohesion import Cohesion, measure_cohesion
from nearkin.rerank.method import Settings
from nearkin.rerank.methods.k_reciprocal import KReciprocal
from nearkin.rerank.methods.whole_gallery import get_default_steps

_MAX_DEPTH, _MIN_DEPTH = 32, 6
_MIN_ITEMS_PER_NEIGHBOUR = 5
"""Lists that hold more than a fifth of the gallery overlap in any distribution."""
_MAX_K1 = 20
_PLATEAU_RATIO, _HIGH_RATIO, _DROP_RATIO = 0.95, 0.85, 0.8
"""Fractions of the peak: above the first is its plateau, above the second cohesion is still high, and below
the third the groups have ended."""
_NOISE_FLOOR = 0.02
"""Added to the cohesion that a peak is compared with, so that noise near zero is not a peak."""
_PROMINENCE_RANGE = (0.0, 0.2)
"""A peak's relative height above longer lists, from no evidence to full evidence."""
_HEIGHT_RANGE = (0.32, 0.42)
"""The same for cohesion itself. Random points in 8 or more dimensions stay below the lower bound."""
_PAIR_RATIO_RANGE = (0.93, 1.1)
"""Without pairs, the nearest neighbour is mutual at most 0.9 times as often as the two nearest are. Pairs
must exceed the first ratio, or the second against full evidence of larger groups."""
_COVERAGE_FACTOR, _MAX_COVERAGE_LAMBDA = 6, 0.8
"""λ is at least this factor times the fraction of the gallery in one list, up to the maximum."""
_PAIR_K1, _PAIR_LAMBDA = 3, 0.8
_LARGE_GROUP_SETTINGS: Settings = {"similarity": "jaccard", "feedback": 4}
"""If a W covers only a part of its group, more of them are averaged, and the cosine gains nothing."""


@dataclass(frozen=True)
class _GroupEstimate:
    """What one cohesion curve indicates about the groups."""

    peak_cohesion: float
    plateau_end: int
    """The largest list length on the peak's plateau."""
    high_end: int
    """The largest list length at which cohesion is still high."""
    evidence: float
    """From 0 to 1."""
    description: str


def choose_k2(k1: int) -> int:
    """Return the k2 that suits `k1`: the paper's 6 for 20, 4 for 10, 3 for 5 and 2 for 3."""
    return min(k1, round(1.33 * k1**0.5))


def get_explicit_defaults(requested: Settings) -> Settings | None:
    """Return default settings that need no measurement, if `requested` has k1 or k2."""
    if "k1" not in requested and "k2" not in requested:
        return None
    paper = KReciprocal()
    return _make_settings(requested.get("k1") or max(paper.k1, requested["k2"]), paper.lambda_)


def choose_defaults(table: Entries) -> tuple[Settings, str]:
    """Return default settings and the reason for them.

    `table` has each row's neighbour list, which starts with the row itself and is padded with −1.
    """
    size = len(table)
    depth = min(_MAX_DEPTH, table.shape[1] - 1, size // _MIN_ITEMS_PER_NEIGHBOUR)
    if depth < _MIN_DEPTH:
        min_size = _MIN_DEPTH * _MIN_ITEMS_PER_NEIGHBOUR
        reason = f"plain order: it takes {min_size} items to find groups, and the build had {size}"
        return _make_settings(_PAIR_K1, 1.0), reason
    curves = measure_cohesion(table, depth)
    groups = max((_estimate_groups(curve, size) for curve in curves), key=lambda estimate: estimate.evidence)
    mutual = curves[0].mutual
    if mutual[1] > mutual[2] * np.interp(groups.evidence, (0, 1), _PAIR_RATIO_RANGE):
        reason = f"pairs: {mutual[1]:.0%} of the items are the nearest of their own nearest"
        return _make_settings(_PAIR_K1, _PAIR_LAMBDA), reason

    # Groups of low cohesion spread over longer lists than compact ones of the same size. If images cluster
    # by camera, cohesion peaks early and then falls slowly, which `high_end` covers.
    length_factor = float(np.interp(groups.peak_cohesion, (0.1, 0.5), (2.2, 1.1)))
    k1 = min(max(round(length_factor * groups.plateau_end) + 2, groups.high_end), _MAX_K1)
    lambda_ = _choose_lambda(k1, groups.evidence, size)
    if lambda_ > 0.9:
        return _make_settings(_PAIR_K1, 1.0), f"plain order, since no groups were found: {groups.description}"
    settings = _make_settings(k1, lambda_)
    if groups.plateau_end == _MAX_DEPTH:
        settings = {**settings, **_LARGE_GROUP_SETTINGS}
    finding = "groups" if groups.evidence == 1 else "signs of groups"
    group_size = f"about {groups.plateau_end + 1}" if groups.plateau_end < depth else f"more than {depth}"
    return settings, f"{finding} of {group_size}: {groups.description}"


def _make_settings(k1: int, lambda_: float) -> Settings:
    return {"method": "gallery", "k1": k1, "k2": choose_k2(k1), "lambda": lambda_, **get_default_steps(k1)}


def _choose_lambda(k1: int, evidence: float, size: int) -> float:
    # Longer lists lower the variance of the Jaccard distance, so it can take more weight.
    min_lambda = float(np.interp(k1, (4, 8), (0.45, 0.3)))
    coverage_lambda = min(_COVERAGE_FACTOR * k1 / size, _MAX_COVERAGE_LAMBDA)
    # With the nearest items kept on top, needless re-ranking costs less than missing weak groups does.
    confidence = float(np.interp(evidence, (0, 0.15, 1), (0, 0.65, 1)))
    return round(20 * max(1 - (1 - min_lambda) * confidence, coverage_lambda)) / 20


def _estimate_groups(cohesion: Cohesion, size: int) -> _GroupEstimate:
    """Analyse the first peak of a cohesion curve. A later peak would be a cluster of groups."""
    shared = cohesion.shared[2:]
    drops = np.flatnonzero(
        shared + _NOISE_FLOOR < _DROP_RATIO * (np.maximum.accumulate(shared) + _NOISE_FLOOR)
    )
    before_drop = shared[: drops[0]] if len(drops) else shared
    peak = int(before_drop.argmax())
    height, trough = float(before_drop[peak]), peak + int(shared[peak:].argmin())
    plateau_end = 2 + int(np.flatnonzero(before_drop >= _PLATEAU_RATIO * height)[-1])
    high_end = 2 + int(np.flatnonzero(before_drop >= _HIGH_RATIO * height)[-1])

    prominence = (height - 2 * cohesion.error[peak + 2] - shared[trough]) / (shared[trough] + _NOISE_FLOOR)
    chance = (peak + 2) / (size - 1)
    adjusted_height = (height - chance) / (1 - chance)
    evidence = max(
        np.interp(prominence, _PROMINENCE_RANGE, (0, 1)), np.interp(adjusted_height, _HEIGHT_RANGE, (0, 1))
    )

    description = f"neighbours share at most {height:.0%} of their lists, at k = {peak + 2}"
    if trough > peak:
        description += f", and {shared[trough]:.0%} at k = {trough + 2}"
    if cohesion.gallery_fraction < 1:
        description += (
            f", among the {cohesion.gallery_fraction:.1%} of items that stand out from the background"
        )
    return _GroupEstimate(height, plateau_end, high_end, float(evidence), description)
