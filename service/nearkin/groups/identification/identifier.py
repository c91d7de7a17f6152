"""Ranking the enrolled identities for queries, and the threshold above which the first is accepted."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self, override

import numpy as np

from nearkin.compute.ragged import Entries
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.core import Doubles, Floats, Rows
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.whitening import Whitening
from nearkin.groups.identification.calibrator import Calibration, Calibrator, count_unseen_identities
from nearkin.groups.identification.enrolment import Enrolment
from nearkin.groups.identification.matcher import Matcher
from nearkin.groups.identification.threshold_models import COHORT_SIZE, MIN_DISTANCE
from nearkin.index.flat import rescore_candidates
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset

_CALIBRATED_VIEW_COUNTS = (1, 2, 4)
_MIN_NOISE_FRACTION = 1 / 3
"""Averaging away real variation also shrinks an impostor's scatter, which offsets all but this fraction."""
_FILTER_RATE_FACTOR, _MAX_FILTER_RATE = 0.5, 0.15
"""An impostor's best match is rarely among the few identities of a filter, so the rate can be higher."""
_NO_ROWS = np.empty(0, np.int32)


class QueryViews(NamedTuple):
    """One query, summarized over its views."""

    mean: Floats
    view_count: int = 1
    noise_variance: float = 0.0
    """The part of a view's variance whose removal brings the mean closer to every identity alike."""
    excluded_rows: Rows = _NO_ROWS
    """The items that the query consists of, which do not count as enrolled."""

    @classmethod
    def from_vectors(cls, vectors: Floats, excluded_rows: Rows = _NO_ROWS) -> Self:
        """Summarize prepared (views, dimension) vectors."""
        if len(vectors) == 1:
            return cls(vectors[0], 1, 0.0, excluded_rows)
        mean = vectors.mean(axis=0)
        deviations = (vectors - mean).astype(np.float64)
        # Noise, as between video frames, is the flat part of the spectrum. Centring zeroes one eigenvalue.
        eigenvalues = np.linalg.eigvalsh(deviations @ deviations.T)[1:]
        noise_variance = max(eigenvalues[0], _MIN_NOISE_FRACTION * eigenvalues.mean())
        return cls(mean, len(vectors), float(noise_variance), excluded_rows)


class RankedIdentities(NamedTuple):
    """One query's candidates, best first."""

    codes: list[int]
    scores: list[float]
    """1 − distance / reference distance: 1 for a perfect match, and near 0 for a chance one."""
    distances: list[float]
    items: list[list[tuple[int, float]]]
    """Each candidate's nearest rows with their raw distances, padded with row −1."""


@dataclass(frozen=True)
class _RawDistanceIndex(NeighbourIndex):
    """Searches a whitened gallery, and returns the distances between the raw vectors.

    A whitening is fitted on the enrolled items, so thresholds that were measured in its space would not hold.
    """

    whitened_index: NeighbourIndex
    whitening: Whitening
    raw_vectors: VectorStore

    @override
    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        candidates = self.whitened_index.search(
            self.whitening.apply(queries), k, 2 * extra + k, subset, exact
        )
        return rescore_candidates(self.raw_vectors, queries, candidates["row"], k + extra)

    @override
    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        return self.whitened_index.estimate_cost(k, subset, exact)


class Identifier:
    """Identifies queries among the items of one snapshot.

    Args:
        snapshot: the gallery.
        codes: each row's identity as an integer from 0, or −1 for a row that is not enrolled.
        calibrator: that of an earlier snapshot of the same generation, which is reused if it is still valid.
    """

    def __init__(self, snapshot: Snapshot, codes: Rows, calibrator: Calibrator | None = None) -> None:
        enrolment = Enrolment.from_codes(codes, snapshot.live_subset)
        unlabelled_rows = snapshot.live_rows[enrolment.codes[snapshot.live_rows] < 0]
        if calibrator is None or not calibrator.is_valid_for(enrolment, len(unlabelled_rows)):
            calibrator = Calibrator(enrolment, unlabelled_rows)
        self.calibrator, self._metric = calibrator, snapshot.metric
        index = snapshot.index
        if snapshot.whitening:
            index = _RawDistanceIndex(index, snapshot.whitening, snapshot.raw_vectors)
        self._gallery_matcher = self._matcher = Matcher(snapshot.raw_vectors, index, enrolment)
        self._max_view_count = max(enrolment.median_size, 1) if calibrator.uses_cohort else 1

    def restrict_candidates(self, subset: RowSubset | None) -> Self:
        """Return an identifier that names only the rows of `subset`, with the whole gallery's calibration."""
        matcher, identifier = self._gallery_matcher, copy(self)
        enrolment = Enrolment.from_codes(matcher.enrolment.codes, subset)
        identifier._matcher = Matcher(matcher.vectors, matcher.index, enrolment)
        return identifier

    @property
    def identity_count(self) -> int:
        """The number of identities that can be named."""
        return self._matcher.enrolment.identity_count

    @property
    def calibration(self) -> Calibration:
        """The gallery's calibration, which is measured on first use."""
        return self.calibrator.get_calibration(self._gallery_matcher)

    def rank_identities(self, queries: Sequence[QueryViews], count: int) -> list[RankedIdentities]:
        """Return at least `count` candidates for each query, if there are as many.

        The first six do not depend on `count`. All queries must exclude the same number of rows.
        """
        if not self.identity_count or not queries:
            return [RankedIdentities([], [], [], []) for _ in queries]
        means = np.array([query.mean for query in queries])
        excluded_rows = np.array([query.excluded_rows for query in queries])
        cohorts = matches = self._matcher.match(means, max(count, COHORT_SIZE + 1), excluded_rows)
        if self._matcher is not self._gallery_matcher and self.calibrator.uses_cohort:
            cohorts = self._gallery_matcher.match(means, COHORT_SIZE + 1, excluded_rows)
        candidate_lists = zip(*(array.tolist() for array in matches), strict=True)
        cohort_lists = zip(cohorts.codes.tolist(), cohorts.distances.tolist(), strict=True)
        return [
            self._rank_candidates(query, codes, distances, items, *cohort)
            for query, (codes, distances, items), cohort in zip(
                queries, candidate_lists, cohort_lists, strict=True
            )
        ]

    def find_best_identities(self, queries: Floats | Sequence[Floats]) -> tuple[Rows, Doubles]:
        """Return each query's best identity and its score. A query is a vector, or a matrix of views."""
        dimension = self._matcher.vectors.dimension
        views = [
            QueryViews.from_vectors(prepare_vectors(query, self._metric, dimension)) for query in queries
        ]
        codes, scores = np.full(len(views), -1, np.int32), np.full(len(views), -np.inf)
        for index, ranking in enumerate(self.rank_identities(views, 1)):
            if ranking.codes:
                codes[index], scores[index] = ranking.codes[0], ranking.scores[0]
        return codes, scores

    def get_threshold(self, rate: float, view_count: int = 1) -> float:
        """Return the score that `rate` of the impostors exceed, or infinity if no score can be trusted."""
        if not self.identity_count:
            return math.inf
        margin = self.calibrator.get_min_margin(
            self._gallery_matcher, *self._get_threshold_key(rate, view_count)
        )
        # A perfect match passes at any rate.
        return margin if margin == math.inf else min(-math.expm1(-margin), 1 - 1e-9)

    def compute_confidence(self, ranking: RankedIdentities) -> float:
        """Return the probability that the first candidate is right, if the query shows an enrolled one."""
        if not ranking.codes:
            return 0.0
        exponent, distances = 1 / self.calibration.temperature, ranking.distances[: COHORT_SIZE + 1]
        odds = [(distances[0] / distance) ** exponent for distance in distances]
        return 1 / math.fsum([*odds, count_unseen_identities(self.identity_count) * odds[-1]])

    def estimate_cost(self, count: int, rate: float, view_count: int) -> float:
        """Return about how many vectors one query reads, which is infinite if it must calibrate first."""
        if not self.calibrator.is_ready(*self._get_threshold_key(rate, view_count)):
            return math.inf
        return sum(matcher.estimate_cost(count) for matcher in {self._matcher, self._gallery_matcher})

    def _get_threshold_key(self, rate: float, view_count: int) -> tuple[float, int]:
        """Return the rate in the whole gallery that gives `rate` under the filter, and the probes' views."""
        identity_ratio = self._gallery_matcher.enrolment.identity_count / max(self.identity_count, 1)
        gallery_rate = max(rate, min(_FILTER_RATE_FACTOR * identity_ratio * rate, _MAX_FILTER_RATE))
        return gallery_rate, self._count_probe_views(view_count)

    def _count_probe_views(self, view_count: int) -> int:
        """Return the number of views of the probes that represent a query with `view_count` views."""
        if view_count == 1:
            return 1
        return max(
            count for count in _CALIBRATED_VIEW_COUNTS if count <= min(view_count, self._max_view_count)
        )

    def _rank_candidates(
        self,
        query: QueryViews,
        codes: list[int],
        distances: list[float],
        items: list[list[tuple[int, float]]],
        cohort_codes: list[int],
        cohort_distances: list[float],
    ) -> RankedIdentities:
        # A mean of more views than the probes had is closer to every identity, by the noise that it loses.
        removed_fraction = 1 / self._count_probe_views(query.view_count) - 1 / query.view_count
        offset = query.noise_variance * removed_fraction + MIN_DISTANCE
        distances = [distance + offset for distance in distances if distance < math.inf]
        if not distances:
            return RankedIdentities([], [], [], [])
        # Later candidates cannot overtake the first six, so that the answer does not depend on their number.
        last_distance = max(distances[: COHORT_SIZE + 1])
        distances[COHORT_SIZE + 1 :] = [max(later, last_distance) for later in distances[COHORT_SIZE + 1 :]]
        order = sorted(range(len(distances)), key=distances.__getitem__)
        distances.sort()
        reference = self.calibration.reference_distance
        if reference is None:
            cohort = zip(cohort_distances[: COHORT_SIZE + 1], cohort_codes, strict=False)
            others = sorted(distance for distance, code in cohort if code not in (-1, codes[order[0]]))
            reference = (
                offset + sum(others[:COHORT_SIZE]) / len(others[:COHORT_SIZE]) if others else distances[0]
            )
        scores = [1 - distance / reference for distance in distances]
        return RankedIdentities([codes[i] for i in order], scores, distances, [items[i] for i in order])
