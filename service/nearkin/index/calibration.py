"""Finding the cheapest search parameters with which an approximate index reaches the target recall.

A gallery's own rows are poor test queries: each has itself and its group nearby, which a real query may lack.
Calibration therefore derives its queries from them.

A *near query* is a row that is moved part of the way to the nearest other groups, along a direction in which
its neighbourhood varies. On people, video frames and pixels, an index has about the same recall for those as
for real queries. *Far queries* are near no row. Some are drawn from a Gaussian with the gallery's mean and
covariance, like unknown identities in a gallery whose groups are far apart. Others are rows with permuted
dimensions, like queries from another domain.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import faiss
import numpy as np

from nearkin.compute.ragged import Entries
from nearkin.compute.vector_store import VectorStore, compute_raw_distances, normalize_rows
from nearkin.core import Doubles, Floats, ProgressCallback
from nearkin.index.flat import FlatIndex
from nearkin.index.neighbour_index import compute_recall

ADAPTIVE_TARGET_RECALL = 0.994
"""For near queries: the promised 0.99 plus twice the standard error of the measurement."""
FIXED_TARGET_RECALL = 0.996
"""The same for an index that does the same work for every query."""
GAUSSIAN_TARGET_RECALL = 0.996
"""Higher, since these queries are few and only resemble unknown identities."""
PERMUTED_TARGET_RECALL = 0.97
_QUERY_COUNTS = {10: 1000, 32: 500, 128: 200, 512: 50, 1024: 25}
"""The number of near queries for each k that gets its own parameters. Deeper searches scan."""
_FAR_QUERY_COUNT = 300
_EARLY_STOP_RECALL = 0.95
"""Below this recall on the first fifth of the queries, the others are skipped."""

_SAMPLE_SIZE = 1024
_NEIGHBOURHOOD_SIZE = 16
"""A row's neighbourhood is its nearest rows in the sample: about the nearest 1.5% of the gallery."""
_NEAR_DUPLICATE_RATIO = 0.1
"""Rows within this fraction of the median squared distance are excluded from a neighbourhood."""
_GLOBAL_DIRECTION_WEIGHT = 0.1
_SQUARED_SHIFT_RANGE = 0.3, 1.0
"""The squared shift of a near query, as a fraction of the squared distance to its neighbourhood."""


@dataclass(frozen=True)
class SearchParameters:
    """The base of each index's parameter class. A manifest stores one instance for each calibrated depth."""

    k: int
    """The number of results for which these parameters reach the target recall."""


class ApproximateIndex[P: SearchParameters](FlatIndex):
    """An index that is stored as a FAISS index, with `parameters` in ascending order of k."""

    is_adaptive: ClassVar[bool] = False
    """Whether a search does more work for a harder query."""

    def __init__(
        self, vectors: VectorStore, row_range: slice, faiss_index: faiss.Index, parameters: Sequence[P]
    ) -> None:
        super().__init__(vectors, row_range)
        self.faiss_index = faiss_index
        self.parameters = parameters
        self.is_calibrating = False

    @property
    def is_exact(self) -> bool:
        """False: only a search with `exact` is guaranteed to scan."""
        return False

    def get_parameters(self, depth: int) -> P | None:
        """Return the cheapest parameters that find the `depth` nearest, or None if none were calibrated."""
        for parameters in self.parameters:
            if parameters.k >= depth:
                return parameters
        return None

    def with_trial_parameters(self, parameters: P | None) -> Self:
        """Return a copy for calibration, which uses `parameters` even where it would choose a scan."""
        index = copy.copy(self)
        index.parameters, index.is_calibrating = [parameters] if parameters else [], True
        return index

    @abstractmethod
    def estimate_search_cost(self, parameters: P, depth: int) -> float:
        """Estimate the cost of finding the `depth` nearest with `parameters`, in exact distances."""

    @abstractmethod
    def get_initial_parameters(self, k: int, previous: P | None, kth_distance: float) -> P:
        """Return the parameters at which calibration for `k` starts.

        `previous` are those of the next smaller k. `kth_distance` is the median raw distance of the near
        queries' k-th neighbours.
        """

    @abstractmethod
    def list_next_parameters(self, parameters: P, factor: float, for_far_queries: bool) -> list[P]:
        """Return the alternatives that do about `factor` times as much work: none at the index's limit."""


type TrialSearch[P] = Callable[[P | None, Floats, int], Entries]
"""Searches all shards for (parameters, queries, k). The parameters are None for an exact search."""


def calibrate[P: SearchParameters](
    shards: Sequence[ApproximateIndex[P]],
    search: TrialSearch[P],
    is_requested: bool,
    progress: ProgressCallback,
) -> tuple[list[P], float]:
    """Return the parameters for each depth, and the recall of the top 10. With no parameters, searches scan.

    Only an index that the user `is_requested` may cost more than an exact scan.
    """
    first_shard, vector_store = shards[0], shards[0].vectors
    max_cost = 20 * vector_store.row_count + 50_000 if is_requested else vector_store.row_count
    queries = generate_near_queries(vector_store, max(_QUERY_COUNTS.values()))
    true_table = search(None, queries, min(max(_QUERY_COUNTS), vector_store.row_count))
    near_tuner = _Tuner(shards, search, queries, true_table, max_cost)
    target = ADAPTIVE_TARGET_RECALL if first_shard.is_adaptive else FIXED_TARGET_RECALL
    calibrated: list[P] = []
    top_10_recall = 1.0
    for completed, k in enumerate(_QUERY_COUNTS, 1):
        kth_distance = float(np.median(true_table["value"][:, :k][:, -1]))
        parameters = first_shard.get_initial_parameters(
            k, calibrated[-1] if calibrated else None, kth_distance
        )
        parameters, recall = near_tuner.tune_to_recall(parameters, target)
        if recall < target:
            progress("Calibrating", len(_QUERY_COUNTS), len(_QUERY_COUNTS))
            break
        if not calibrated:
            # Only an adaptive index can do more work for far queries without doing so for all.
            if first_shard.is_adaptive:
                for generate_queries, far_target in (
                    (generate_gaussian_queries, GAUSSIAN_TARGET_RECALL),
                    (generate_permuted_queries, PERMUTED_TARGET_RECALL),
                ):
                    far_queries = generate_queries(vector_store, _FAR_QUERY_COUNT)
                    far_table = search(None, far_queries, k)
                    far_tuner = _Tuner(shards, search, far_queries, far_table, max_cost, has_far_queries=True)
                    parameters = far_tuner.tune_to_recall(parameters, far_target)[0]
                recall = near_tuner.measure_recall(parameters)
            top_10_recall = recall
        calibrated.append(parameters)
        progress("Calibrating", completed, len(_QUERY_COUNTS))
    return calibrated, top_10_recall


@dataclass(frozen=True)
class _Tuner[P: SearchParameters]:
    """A greedy search over parameters, for `queries` whose exact neighbours are `true_table`."""

    shards: Sequence[ApproximateIndex[P]]
    search: TrialSearch[P]
    queries: Floats
    true_table: Entries
    max_cost: float
    has_far_queries: bool = False

    def tune_to_recall(self, parameters: P, target: float) -> tuple[P, float]:
        """Repeatedly take the step with the best recall gain for its cost. Return the result and its recall.

        The recall is below `target` if the index's limit or `max_cost` is reached first.
        """
        if self.estimate_cost(parameters) >= self.max_cost:
            return parameters, 0.0
        recall = self.measure_recall(parameters)
        while recall < target:
            # The step grows from 1.1 just below the target, to 2 at six times the permitted miss rate.
            factor = min(0.92 + 0.18 * (1 - recall) / (1 - target), 2)
            options = self.shards[0].list_next_parameters(parameters, factor, self.has_far_queries)
            recalls = {
                option: self.measure_recall(option)
                for option in options
                if self.estimate_cost(option) < self.max_cost
            }
            if not recalls:
                break
            cost = self.estimate_cost(parameters)
            gains = {
                option: max(recalls[option] - recall, 0) / (self.estimate_cost(option) - cost + 1)
                for option in recalls
            }
            # If no option gains anything, the first is taken, until it reaches its limit.
            parameters = max(gains, key=gains.__getitem__)
            recall = recalls[parameters]
        return parameters, recall

    def estimate_cost(self, parameters: P) -> float:
        """Estimate the cost of one search of all shards."""
        return sum(shard.estimate_search_cost(parameters, parameters.k) for shard in self.shards)

    def measure_recall(self, parameters: P) -> float:
        """Return the fraction of the true `parameters.k` nearest that a search finds."""
        k, query_count = parameters.k, min(_QUERY_COUNTS[parameters.k], len(self.queries))
        table = self.search(parameters, self.queries[: query_count // 5], k)
        if compute_recall(table, self.true_table[: len(table), :k]) >= _EARLY_STOP_RECALL:
            table = np.concatenate(
                [table, self.search(parameters, self.queries[len(table) : query_count], k)]
            )
        return compute_recall(table, self.true_table[: len(table), :k])


def generate_near_queries(vector_store: VectorStore, query_count: int) -> Floats:
    """Return `query_count` seeded queries, each a row that is shifted within its neighbourhood."""
    rng, row_count = np.random.default_rng(0), vector_store.row_count
    origins = vector_store.get_vectors(rng.integers(row_count, size=query_count, dtype=np.int32))
    sample_rows = rng.choice(row_count, min(_SAMPLE_SIZE, row_count), replace=False)
    sample = vector_store.get_vectors(np.sort(sample_rows).astype(np.int32))

    distances = np.maximum(compute_raw_distances(origins, sample, is_l2=True), 0)
    medians = np.median(distances, axis=1, keepdims=True)
    distances = np.where(distances < _NEAR_DUPLICATE_RATIO * medians, medians, distances)
    neighbourhoods = np.argsort(distances, axis=1, kind="stable")[:, :_NEIGHBOURHOOD_SIZE]
    scales = np.median(np.take_along_axis(distances, neighbourhoods, axis=1), axis=1, keepdims=True)

    weights = np.zeros(distances.shape)
    np.put_along_axis(weights, neighbourhoods, _draw_mixing_weights(rng, neighbourhoods.shape), axis=1)
    # A neighbourhood of identical vectors gives no direction, so the whole sample contributes too.
    directions = (weights + _GLOBAL_DIRECTION_WEIGHT * _draw_mixing_weights(rng, distances.shape)) @ sample
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), np.finfo(float).tiny)

    shifts = np.sqrt(rng.uniform(*_SQUARED_SHIFT_RANGE, (query_count, 1)) * scales)
    queries: Floats = (origins + shifts * directions).astype(np.float32)
    return normalize_rows(queries) if vector_store.is_normalized else queries


def generate_gaussian_queries(vector_store: VectorStore, query_count: int) -> Floats:
    """Return `query_count` seeded queries with the mean and covariance of a sample of the rows."""
    rng = np.random.default_rng(2)
    sample = vector_store.get_vectors(rng.integers(vector_store.row_count, size=_SAMPLE_SIZE, dtype=np.int32))
    weights = _draw_mixing_weights(rng, (query_count, len(sample))) + 1 / len(sample)
    queries: Floats = (weights @ sample).astype(np.float32)
    return normalize_rows(queries) if vector_store.is_normalized else queries


def generate_permuted_queries(vector_store: VectorStore, query_count: int) -> Floats:
    """Return `query_count` seeded queries, each a row with its dimensions permuted."""
    rng = np.random.default_rng(1)
    rows = rng.integers(vector_store.row_count, size=query_count, dtype=np.int32)
    queries: Floats = rng.permuted(vector_store.get_vectors(rows), axis=1)
    return queries


def _draw_mixing_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> Doubles:
    """Draw rows of weights that sum to 0, which combine vectors into a direction as long as their spread."""
    weights = rng.standard_normal(shape) / shape[1] ** 0.5
    centred_weights: Doubles = weights - weights.mean(axis=1, keepdims=True)
    return centred_weights
