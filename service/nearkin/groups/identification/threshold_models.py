"""The acceptance threshold of identification, estimated from the gallery alone.

A query's *margin* is log(reference distance / distance to the best identity), and it is accepted above a
threshold. An enrolled item that is matched without its own identity serves as an impostor.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin.compute.vector_store import compute_squared_norms
from nearkin.core import Doubles, Floats, Rows
from nearkin.groups.identification.enrolment import REPRESENTATIVE_COUNT
from nearkin.groups.identification.matcher import Matcher

COHORT_SIZE = 5
"""The number of identities after the best one whose mean distance is the reference."""
MIN_COHORT_IDENTITIES = 32
"""With fewer identities the cohort varies too much, and the reference is a constant."""
MIN_DISTANCE = 1e-30
"""Replaces a distance of 0, whose logarithm is needed."""

_MISLABEL_RATIO = 1.5
_MIN_TAIL_SIZE = 40
_ERROR_FACTOR, _MAX_ERROR_FACTOR = 1.6, 3.0
"""The standard errors that are added to the threshold at the lowest supported rate, and at most."""
_BEYOND_SAMPLE_MARGIN = math.log(2)
"""Matching twice as closely as any impostor did suffices, at a rate that the sample can measure."""
_BULK_RATES, _MAX_TAIL_RATIO = (0.25, 0.08), 1.45
"""The tail may be at most this many times as wide as the margins between these two rates imply."""
_COPY_MARGIN = math.log(1e3)
"""An impostor with this margin is an image that is enrolled twice, so its identity is left out."""

_BASE_RATE = 0.01
_GENUINE_QUANTILE, _IMPOSTOR_QUANTILE = 0.82, 0.2
_IMPOSTOR_WEIGHT = 0.18
"""How far the threshold moves from the genuine quantile toward the impostor quantile."""
_IMPOSTOR_TAIL_FACTOR = 3.5
"""The threshold is at least this many times (median − quantile) below the impostors' median."""
_MIN_IMPOSTOR_FRACTION = 0.35
"""Without genuine pairs, or if they are near copies, accept this fraction of the impostor quantile."""
_SAMPLING_MARGIN = 0.2
"""Added to the genuine quantile if there are no impostors, since a few items understate the spread."""
_UNLABELLED_SAMPLE_SIZE = 512
_COPY_FRACTION = 1e-5
"""With only one image to go by, accept distances up to this fraction of its squared norm."""
_DEFAULT_RUNNER_UP_GAP = 0.2


def sample_probes(matcher: Matcher, view_count: int, min_size: int, count: int) -> tuple[Floats, Rows]:
    """Return up to `count` seeded means of `view_count` items of one identity, and the rows of each."""
    enrolment = matcher.enrolment
    eligible = np.flatnonzero((enrolment.representatives >= 0) & (enrolment.sizes[:, None] >= min_size))
    chosen = np.random.default_rng(0).choice(eligible, min(count, len(eligible)), replace=False)
    codes, columns = np.divmod(np.sort(chosen)[:, None], REPRESENTATIVE_COUNT)
    column_counts = np.minimum(enrolment.sizes[codes], REPRESENTATIVE_COUNT)
    rows = enrolment.representatives[codes, (columns + np.arange(view_count)) % column_counts]
    means = np.zeros((len(rows), matcher.vectors.dimension), np.float32)
    for view_rows in rows.T:
        means += matcher.vectors.get_vectors(view_rows.copy()) / np.float32(view_count)
    return means, rows


def _match_impostors(matcher: Matcher, view_count: int, count: int) -> tuple[Rows, Doubles]:
    """Match probes without their own identity. Return their identities and their sorted distances.

    A mislabelled item would match all probes of its true identity, so such matches are left out.
    """
    probes, rows = sample_probes(matcher, view_count, view_count, count)
    codes = matcher.enrolment.codes[rows[:, 0]]
    matches = matcher.match_as_impostors(probes, COHORT_SIZE + 1, codes)
    matched_rows = matches.items["row"][np.arange(len(rows)), matches.distances.argmin(axis=1), 0]
    involved_rows = np.column_stack([rows, matched_rows])
    mislabelled_rows = _find_mislabelled_rows(matcher, np.unique(involved_rows))
    is_valid = ~np.isin(involved_rows, mislabelled_rows).any(axis=1)
    return codes[is_valid], np.sort(matches.distances[is_valid], axis=1) + MIN_DISTANCE


def _find_mislabelled_rows(matcher: Matcher, rows: Rows) -> Rows:
    """Return those of `rows` that are much closer to another identity than to the rest of their own."""
    codes = matcher.enrolment.codes
    rows = rows[(rows >= 0) & (matcher.enrolment.sizes[codes[rows]] > 2)]
    if not len(rows):
        return rows
    matches = matcher.match(matcher.vectors.get_vectors(rows), COHORT_SIZE + 1, rows[:, None].copy())
    is_genuine = matches.codes == codes[rows, None]
    genuine_distances = np.min(matches.distances, axis=1, where=is_genuine, initial=np.inf)
    genuine_distances = np.minimum(genuine_distances, np.max(matches.distances, axis=1))
    # The second-nearest item must agree, since the nearest may itself be the mislabelled one.
    best_items = matches.items[np.arange(len(rows)), matches.distances.argmin(axis=1)]
    second_distances = np.full(len(rows), np.inf)
    has_second = best_items["row"][:, 1] >= 0
    differences = matcher.vectors.get_vectors(rows[has_second])
    differences -= matcher.vectors.get_vectors(best_items["row"][has_second, 1])
    second_distances[has_second] = compute_squared_norms(differences)
    return rows[
        (genuine_distances > _MISLABEL_RATIO * matches.distances.min(axis=1))
        & (genuine_distances > second_distances)
    ]


@dataclass(frozen=True)
class CohortModel:
    """The margins of impostors among many identities, where the reference is the cohort's mean distance."""

    margins: Doubles
    """In descending order."""
    codes: Rows
    """The identity that each impostor was taken from."""
    runner_up_gap: float
    """The mean of log(second distance / first distance)."""
    supported_rate: float

    @classmethod
    def measure(cls, matcher: Matcher, view_count: int, probe_count: int, supported_rate: float) -> Self:
        """Match up to `probe_count` means of `view_count` items as impostors."""
        codes, distances = _match_impostors(matcher, view_count, probe_count)
        margins = np.log(distances[:, 1:].mean(axis=1) / distances[:, 0])
        copied_codes = codes[(margins > _COPY_MARGIN) | (distances[:, 0] <= MIN_DISTANCE)]
        order = np.argsort(-margins, kind="stable")
        order = order[~np.isin(codes[order], copied_codes)]
        return cls(margins[order], codes[order], _compute_runner_up_gap(distances[order]), supported_rate)

    def estimate_min_margin(self, rate: float) -> float:
        """Estimate the margin that `rate` of all impostors exceed, erring upward if the sample is small.

        The margins above a high quantile are modelled as exponential (peaks over threshold).
        """
        margins, count = self.margins, len(self.margins)
        if count < 3:
            return math.inf
        tail_size = min(max(int(rate * count), min(_MIN_TAIL_SIZE, count // 2)), count - 1)
        scale = float(np.mean(margins[:tail_size] - margins[tail_size]))
        extrapolation = max(math.log((tail_size + 1) / (count + 1)) - math.log(rate), 0.0)
        # Two look-alikes each match the other, and the items of one identity match the same one.
        independent_count = min(tail_size / 2, len(np.unique(self.codes[:tail_size])))
        error = math.sqrt((1 + extrapolation**2) / independent_count)
        error_factor = min(_ERROR_FACTOR * math.sqrt(self.supported_rate / rate), _MAX_ERROR_FACTOR)
        estimate = margins[tail_size] + scale * (extrapolation + error_factor * error)
        # Families of look-alikes make the tail seem wide, though it ends just above their margins.
        beyond_sample = margins[0] + _BEYOND_SAMPLE_MARGIN + scale * max(-math.log(rate * count), 0.0)
        return float(min(estimate, beyond_sample, self._bound_tail(rate)))

    def _bound_tail(self, rate: float) -> float:
        """Bound the margin from the bulk of the sample, which a few mislabelled items do not move."""
        high_rate, low_rate = _BULK_RATES
        if rate >= low_rate / 2:
            return math.inf
        low_margin, high_margin = np.quantile(self.margins, (1 - high_rate, 1 - low_rate))
        scale = (high_margin - low_margin) / math.log(high_rate / low_rate)
        return float(high_margin + _MAX_TAIL_RATIO * scale * math.log(low_rate / rate))


@dataclass(frozen=True)
class SpreadModel:
    """A distance threshold for few identities, from their spread and from any impostors that there are."""

    reference_distance: float
    base_margin: float
    """The threshold at `_BASE_RATE`."""
    margin_slope: float
    """How much the threshold falls as the logarithm of the rate rises."""
    runner_up_gap: float

    @classmethod
    def measure(cls, matcher: Matcher, unlabelled_rows: Rows) -> Self:
        """Match each identity's items with that identity, and them and `unlabelled_rows` as impostors."""
        genuine_rows = sample_probes(matcher, 1, 2, MIN_COHORT_IDENTITIES * REPRESENTATIVE_COUNT)[1][:, 0]
        genuine = np.empty(0)
        if len(genuine_rows):
            genuine = np.log(matcher.compute_genuine_distances(genuine_rows) + MIN_DISTANCE)
        # From here on, distances are logarithms.
        spread = float(np.quantile(genuine, _GENUINE_QUANTILE)) if len(genuine) else -math.inf
        labelled_impostors, runner_up_gap = _measure_labelled_impostors(matcher, spread)
        impostors = np.concatenate(
            [labelled_impostors, _measure_unlabelled(matcher, unlabelled_rows, spread)]
        )
        if not len(impostors):
            first_row = matcher.enrolment.representatives[:, 0].max(keepdims=True)
            squared_norm = compute_squared_norms(matcher.vectors.get_vectors(first_row))[0] + MIN_DISTANCE
            threshold = max(spread + _SAMPLING_MARGIN, math.log(_COPY_FRACTION * squared_norm))
            margin = -math.log(_MIN_IMPOSTOR_FRACTION)
            slope = (spread - float(np.median(genuine))) / 3 if len(genuine) else 0.0
            reference = (
                threshold + margin if threshold == spread + _SAMPLING_MARGIN else math.log(2 * squared_norm)
            )
            return cls(math.exp(reference), reference - threshold, slope, runner_up_gap)
        near, median = np.quantile(impostors, (_IMPOSTOR_QUANTILE, 0.5)).tolist()
        if near <= math.log(MIN_DISTANCE):
            return cls(math.exp(median), math.inf, 0.0, runner_up_gap)
        threshold = near + math.log(_MIN_IMPOSTOR_FRACTION)
        if len(genuine):
            threshold = max(threshold, spread + _IMPOSTOR_WEIGHT * (near - spread))
        # Where identities overlap, their spread says nothing, and only the impostors count.
        tail = median - _IMPOSTOR_TAIL_FACTOR * (median - near)
        # Look-alikes are a second mode and no tail, so the extrapolation ends near the closest impostor.
        threshold = min(threshold, max(tail, float(impostors.min()) - _BEYOND_SAMPLE_MARGIN))
        slope = (near - threshold) / math.log(_IMPOSTOR_QUANTILE / _BASE_RATE) / 2
        return cls(math.exp(median), median - threshold, slope, runner_up_gap)

    def estimate_min_margin(self, rate: float) -> float:
        """Estimate the margin that at most `rate` of all impostors exceed."""
        return self.base_margin - self.margin_slope * math.log(rate / _BASE_RATE)


def _measure_labelled_impostors(matcher: Matcher, spread: float) -> tuple[Doubles, float]:
    """Return the log distances of enrolled items to the nearest other identity, and the runner-up gap."""
    if matcher.enrolment.identity_count < 2:
        return np.empty(0), _DEFAULT_RUNNER_UP_GAP
    codes, distances = _match_impostors(matcher, 1, MIN_COHORT_IDENTITIES * REPRESENTATIVE_COUNT)
    impostors = np.log(distances[:, 0])
    # One object under two names is no evidence about impostors, unless most identities are that close.
    overlapping_codes = [code for code in np.unique(codes) if np.median(impostors[codes == code]) < spread]
    if 2 * len(overlapping_codes) < matcher.enrolment.identity_count:
        impostors = impostors[~np.isin(codes, overlapping_codes)]
    return impostors, _compute_runner_up_gap(distances[np.isfinite(distances[:, 1])])


def _measure_unlabelled(matcher: Matcher, rows: Rows, spread: float) -> Doubles:
    """Return the log distances of the unlabelled `rows` that probably show no enrolled identity."""
    if not len(rows):
        return np.empty(0)
    rows = np.random.default_rng(0).choice(rows, min(len(rows), _UNLABELLED_SAMPLE_SIZE), replace=False)
    no_rows = np.empty((len(rows), 0), np.int32)
    distances = matcher.match(matcher.vectors.get_vectors(rows), COHORT_SIZE + 1, no_rows).distances
    log_distances: Doubles = np.log(distances.min(axis=1) + MIN_DISTANCE)
    impostors = log_distances[log_distances > spread]
    # If most are genuine, so are most of the rest.
    return impostors if 2 * len(impostors) > len(rows) else np.empty(0)


def _compute_runner_up_gap(sorted_distances: Doubles) -> float:
    if not len(sorted_distances):
        return _DEFAULT_RUNNER_UP_GAP
    return max(float(np.mean(np.log(sorted_distances[:, 1] / sorted_distances[:, 0]))), 1e-3)
