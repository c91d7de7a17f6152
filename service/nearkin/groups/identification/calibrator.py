"""The cached measurements of an enrolment: thresholds, and the temperature of the confidence."""

import threading
from dataclasses import dataclass

import numpy as np

from nearkin.core import Rows
from nearkin.groups.identification.enrolment import Enrolment
from nearkin.groups.identification.matcher import Matcher
from nearkin.groups.identification.threshold_models import (
    COHORT_SIZE,
    MIN_COHORT_IDENTITIES,
    MIN_DISTANCE,
    CohortModel,
    SpreadModel,
    sample_probes,
)

_MIN_PROBES, _MAX_PROBES = 1 << 12, 1 << 15
_PROBES_PER_FALSE_ALARM = 16
"""Probes are added until this many of them are expected to pass the threshold."""
_MAX_CACHED_THRESHOLDS = 1024
_MAX_DRIFT = 1 / 64
"""The fraction of the enrolment that may change before it is calibrated again."""
_MAX_UNSEEN_IDENTITIES = 10
_TEMPERATURES = 0.85 * np.exp(np.linspace(-2.5, 1.5, 41))
"""The temperatures to try, as multiples of the impostors' runner-up gap."""
_PRIOR_COSTS = 2 * np.log(_TEMPERATURES / 0.85) ** 2
"""Their negative log prior, which decides where few identities have a second item."""
_MIN_CLASS_SIZE, _MAX_CLASS_ACCEPTANCE = 24, 0.5
"""Labels are classes if they have this many items, of which a smaller fraction passes at a rate of 1%."""


@dataclass(frozen=True)
class Calibration:
    """What every query needs, whatever its rate and its number of views."""

    reference_distance: float | None
    """The constant that scores are relative to, or None if they are relative to the cohort."""
    temperature: float
    """T, such that the probability of a candidate is proportional to its distance to the power of −1 / T."""
    labels_are_classes: bool


class Calibrator:
    """Measures an enrolment on demand. It also serves later enrolments, while they differ little."""

    def __init__(self, enrolment: Enrolment, unlabelled_rows: Rows) -> None:
        self._codes, self._identity_count = enrolment.codes, enrolment.identity_count
        self._unlabelled_rows = unlabelled_rows
        self.uses_cohort = enrolment.identity_count >= MIN_COHORT_IDENTITIES
        # The items of one identity are correlated, so each identity is one independent trial.
        self.supported_rate = 1 / min(max(enrolment.identity_count, 1), _MAX_PROBES)
        self._models: dict[tuple[int, int], CohortModel | SpreadModel] = {}
        self._min_margins: dict[tuple[float, int], float] = {}
        self._calibration: Calibration | None = None
        self._lock = threading.RLock()

    def is_valid_for(self, enrolment: Enrolment, unlabelled_count: int) -> bool:
        """Return whether another enrolment with the same row numbers is close enough to the measured one."""
        measured_count = len(self._unlabelled_rows)
        if not self.uses_cohort and abs(unlabelled_count - measured_count) > _MAX_DRIFT * measured_count:
            return False
        shared_count = min(len(self._codes), len(enrolment.codes))
        changed_count = np.count_nonzero(self._codes[:shared_count] != enrolment.codes[:shared_count])
        changed_count += np.count_nonzero(enrolment.codes[shared_count:] >= 0)
        return bool(
            changed_count <= _MAX_DRIFT * enrolment.sizes.sum()
            and abs(enrolment.identity_count - self._identity_count) <= _MAX_DRIFT * self._identity_count
        )

    def is_ready(self, rate: float, view_count: int) -> bool:
        """Return whether `get_min_margin` and `get_calibration` would return without measuring."""
        return self._calibration is not None and (
            (view_count, self._count_probes(rate)) in self._models or not self.uses_cohort
        )

    def get_min_margin(self, matcher: Matcher, rate: float, view_count: int) -> float:
        """Return the margin that `rate` of the impostors with `view_count` views exceed."""
        margin = self._min_margins.get((rate, view_count))
        if margin is None:
            margin = self._get_model(matcher, view_count, self._count_probes(rate)).estimate_min_margin(rate)
            if len(self._min_margins) > _MAX_CACHED_THRESHOLDS:
                self._min_margins.clear()
            self._min_margins[rate, view_count] = margin
        return margin

    def get_calibration(self, matcher: Matcher) -> Calibration:
        """Return the calibration, which the first call measures."""
        if self._calibration is None:
            with self._lock:
                self._calibration = self._calibration or _calibrate(
                    matcher, self._get_model(matcher, 1, _MIN_PROBES)
                )
        return self._calibration

    def _get_model(self, matcher: Matcher, view_count: int, probe_count: int) -> CohortModel | SpreadModel:
        key = (view_count, probe_count) if self.uses_cohort else (1, 0)
        with self._lock:
            if key not in self._models:
                self._models[key] = (
                    CohortModel.measure(matcher, view_count, probe_count, self.supported_rate)
                    if self.uses_cohort
                    else SpreadModel.measure(matcher, self._unlabelled_rows)
                )
            return self._models[key]

    @staticmethod
    def _count_probes(rate: float) -> int:
        probe_count = _MIN_PROBES
        while probe_count < _MAX_PROBES and probe_count * rate < _PROBES_PER_FALSE_ALARM:
            probe_count *= 2
        return probe_count


def count_unseen_identities(identity_count: int) -> int:
    """Return how many identities like the last of the cohort represent all further ones in a confidence."""
    return min(max(identity_count - COHORT_SIZE - 1, 0), _MAX_UNSEEN_IDENTITIES)


def _calibrate(matcher: Matcher, model: CohortModel | SpreadModel) -> Calibration:
    """Match items with only themselves left out, and fit the temperature that best predicts a correct match.

    The impostors' runner-up gap is the prior: where chance matches thin out as exp(−x / gap), the odds of an
    identity grow as exp(x / gap).
    """
    enrolment, temperatures = matcher.enrolment, model.runner_up_gap * _TEMPERATURES
    reference_distance = model.reference_distance if isinstance(model, SpreadModel) else None
    probes, rows = sample_probes(matcher, 1, 2, _MIN_PROBES // 2)
    costs, labels_are_classes = _PRIOR_COSTS.copy(), False
    if len(probes):
        matches = matcher.match(probes, COHORT_SIZE + 1, rows)
        best_codes = np.take_along_axis(matches.codes, matches.distances.argmin(axis=1)[:, None], axis=1)
        is_correct = (best_codes == enrolment.codes[rows])[:, 0]
        distances = np.sort(matches.distances, axis=1) + MIN_DISTANCE
        log_ratios = np.log(distances / distances[:, :1])
        unseen_count = count_unseen_identities(enrolment.identity_count)
        for index, temperature in enumerate(temperatures):
            odds = np.exp(-log_ratios / temperature)
            confidences = 1 / (odds.sum(axis=1) + unseen_count * odds[:, -1])
            # The constant keeps a few wrong labels from deciding the fit.
            costs[index] -= np.log(np.where(is_correct, confidences, 1 - confidences) + 1e-3).sum()
        margins = np.log((reference_distance or distances[:, 1:].mean(axis=1)) / distances[:, 0])
        acceptance = np.mean(margins > model.estimate_min_margin(0.01))
        labels_are_classes = bool(
            enrolment.median_size >= _MIN_CLASS_SIZE and acceptance < _MAX_CLASS_ACCEPTANCE
        )
    return Calibration(reference_distance, float(temperatures[costs.argmin()]), labels_are_classes)
