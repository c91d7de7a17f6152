"""From a task and a source of ranks to each query's scores, and from those to the parts of a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray

from nearkin.core import Doubles, Mask, Offsets, ProgressCallback, Rows
from nearkin.errors import InputError
from nearkin.evaluation import metrics
from nearkin.evaluation.id_resolution import ABSENT
from nearkin.evaluation.metrics import (
    Integers,
    RankedPositives,
    compute_offsets,
    get_local_indexes,
    get_segment_ids,
)
from nearkin.evaluation.protocols import (
    FALSE_ALARM_CURVE,
    JUNK,
    MAX_GRADE,
    MICRO_AP,
    EvaluationProtocol,
    ReportSubset,
)
from nearkin.evaluation.reports import Change, Curves, QueryScores, Scores
from nearkin.evaluation.task import Targets, Task

MIN_CHANGE = 1e-9
"""A query's score must differ by more than this to count as changed."""

# One sort orders a chunk: its keys hold the query (15 bits), the rank (32) and the grade (16).
_QUERY_SHIFT, _RANK_SHIFT, _RANK_MASK = 48, 16, 0xFFFF_FFFF
_MAX_CHUNK_QUERIES = 1 << 15
_MAX_CHUNK_TARGETS = 1 << 19
_MAX_CHUNK_RANKS = 1 << 24
_MICRO_AP_PAIR_COUNT = 500_000
"""The nearest pairs that DISC21's descriptor track scores."""
_RESAMPLE_COUNT = 2000
_MAX_RESAMPLE_BATCH = 1 << 20
_CURVE_POINTS = {
    "cmc": np.arange(1.0, metrics.CMC_RANKS + 1),
    "precision_recall": np.arange(metrics.RECALL_STEPS + 1) / metrics.RECALL_STEPS,
    "open_set": np.array(FALSE_ALARM_CURVE),
}


class RankSource(Protocol):
    """The rankings of those queries of a task that have a source, under each of some settings."""

    @property
    def chunk_size(self) -> int:
        """The maximum number of queries to request at once."""

    def compute_ranks(self, start: int, stop: int, offsets: Offsets, targets: Rows) -> NDArray[np.int32]:
        """Return the (settings, targets) ranks of the targets of the queries from `start` to `stop`."""

    def find_nearest_pairs(self, count: int) -> list[tuple[Integers, Integers, Doubles]]:
        """Return the queries, rows and distances of the `count` nearest pairs of all, for each setting."""


@dataclass(frozen=True)
class SubsetScores:
    """The scores of each query in one report subset, under each setting."""

    is_member: Mask
    is_counted: Mask
    """The members that are in the means: as a rule, those with positives."""
    values: dict[str, Doubles]
    """A (settings, queries) array for each score."""
    curve_sums: Doubles
    """The sum of the counted queries' curves, for each setting."""

    @property
    def skipped_count(self) -> int:
        """The number of members that are not in the means."""
        return int((self.is_member & ~self.is_counted).sum())


@dataclass(frozen=True)
class TaskScores:
    """The scores of each query of a task, by subset. Setting 0 is the baseline, and the last is re-ranked."""

    protocol: EvaluationProtocol
    query_ids: Sequence[str]
    sources: Rows
    subsets: dict[str, SubsetScores]

    @classmethod
    def concatenate(cls, trials: Sequence[Self]) -> Self:
        """Join the queries of several `trials`."""
        subsets = {}
        for name, first in trials[0].subsets.items():
            parts = [trial.subsets[name] for trial in trials]
            subsets[name] = SubsetScores(
                np.concatenate([part.is_member for part in parts]),
                np.concatenate([part.is_counted for part in parts]),
                {score: np.hstack([part.values[score] for part in parts]) for score in first.values},
                np.sum([part.curve_sums for part in parts], axis=0),
            )
        query_ids = [id for trial in trials for id in trial.query_ids]
        sources = np.concatenate([trial.sources for trial in trials])
        return cls(trials[0].protocol, query_ids, sources, subsets)

    def get_main_values(self, subset: str) -> Doubles:
        """Return the (settings, counted queries) values of the main score."""
        return self.subsets[subset].values[self.protocol.main_score][:, self.subsets[subset].is_counted]

    def compute_means(self, setting: int) -> dict[str, Scores]:
        """Average each score of each subset over its queries, under one setting."""
        means = {}
        for name, subset in self.subsets.items():
            count = int(subset.is_counted.sum())
            scores = {
                score: float(values[setting, subset.is_counted].mean()) if count else None
                for score, values in subset.values.items()
            }
            means[name] = cast(Scores, {**scores, "queries": count})
        return means

    def compute_changes(self) -> dict[str, Change]:
        """Compare the last setting with the first, for each subset that has queries."""
        values = {
            name: self.get_main_values(name)
            for name, subset in self.subsets.items()
            if subset.is_counted.any()
        }
        return {name: self.compute_change(name, values[name][-1] - values[name][0]) for name in values}

    def compute_change(self, subset: str, differences: Doubles) -> Change:
        """Return the mean of the queries' `differences`, with its seeded 95% bootstrap interval."""
        count, generator = len(differences), np.random.default_rng(0)
        step = max(1, _MAX_RESAMPLE_BATCH // count)
        resampled_means = [
            differences[generator.integers(count, size=(min(step, _RESAMPLE_COUNT - start), count))].mean(
                axis=1
            )
            for start in range(0, _RESAMPLE_COUNT, step)
        ]
        low, high = np.quantile(np.concatenate(resampled_means), (0.025, 0.975))
        gained, lost = int((differences > MIN_CHANGE).sum()), int((differences < -MIN_CHANGE).sum())
        return Change(
            score=self.protocol.main_score,
            difference=differences.mean(),
            low=low,
            high=high,
            gained=gained,
            lost=lost,
            unchanged=count - gained - lost,
            skipped=self.subsets[subset].skipped_count,
        )

    def compute_curves(self, include_reranked: bool) -> Curves:
        """Average the queries' curves."""

        def compute_mean_curves(setting: int) -> dict[str, list[float]]:
            counts = {name: subset.is_counted.sum() for name, subset in self.subsets.items()}
            return {
                name: (self.subsets[name].curve_sums[setting] / count).tolist()
                for name, count in counts.items()
                if count
            }

        kind, reranked = self.protocol.curve, compute_mean_curves(-1) if include_reranked else None
        return Curves(
            kind=kind, x=_CURVE_POINTS[kind].tolist(), baseline=compute_mean_curves(0), reranked=reranked
        )

    def list_query_scores(self, include_reranked: bool) -> list[QueryScores]:
        """List each query's scores in the subsets that count it."""

        def get_scores(query: int, setting: int) -> dict[str, Scores]:
            return {
                name: cast(
                    Scores, {score: float(values[setting, query]) for score, values in subset.values.items()}
                )
                for name, subset in self.subsets.items()
                if subset.is_counted[query]
            }

        return [
            QueryScores(
                name=self.query_ids[query],
                position=None if source == ABSENT else source,
                baseline=get_scores(query, 0),
                reranked=get_scores(query, -1) if include_reranked else None,
            )
            for query, source in enumerate(self.sources.tolist())
        ]


def score_task(
    task: Task,
    source: RankSource,
    setting_count: int,
    progress: ProgressCallback,
    *,
    include_curves: bool = True,
) -> TaskScores:
    """Score every query of `task` under each setting of `source`, one bounded chunk at a time."""
    protocol, query_count = task.protocol, len(task.sources)
    compute_curves = (
        metrics.compute_cmc_curves if protocol.curve == "cmc" else metrics.compute_precision_recall_curves
    )
    subsets = {
        subset.name: SubsetScores(
            np.array(task.subsets or [""] * query_count) == subset.name
            if subset.selects_queries
            else np.ones(query_count, bool),
            np.zeros(query_count, bool),
            {name: np.zeros((setting_count, query_count)) for name in protocol.scores},
            np.zeros((setting_count, len(_CURVE_POINTS[protocol.curve]))),
        )
        for subset in protocol.subsets
    }
    for chunk, targets, ranks in _iter_ranked_chunks(task, source, setting_count):
        is_always_counted = (task.sources[chunk] != ABSENT) & protocol.scores_empty_queries
        queries, chunk_size = get_segment_ids(targets.offsets), chunk.stop - chunk.start
        for setting in range(setting_count):
            ranked_targets = _sort_targets(queries, ranks[setting], targets.grades, chunk_size)
            for subset in protocol.subsets:
                hits, scores = (
                    _select_positives(subset, ranked_targets, queries, targets.grades, chunk_size),
                    subsets[subset.name],
                )
                scores.is_counted[chunk] = (
                    (hits.positive_counts > 0) | is_always_counted
                ) & scores.is_member[chunk]
                for name, compute_score in protocol.scores.items():
                    if compute_score is not None:
                        scores.values[name][setting, chunk] = compute_score(hits)
                if include_curves:
                    scores.curve_sums[setting] += compute_curves(hits)[scores.is_counted[chunk]].sum(axis=0)
        progress("Scoring", chunk.stop, query_count)

    main_scores = subsets[protocol.main_subset]
    if not main_scores.is_counted.any():
        hint = ", from another camera, or give --protocol labels" if protocol.uses_cameras else ""
        raise InputError(
            f"none of the {query_count:,} queries has a positive under the protocol {protocol.name}; check "
            f"that the queries' labels occur among the other items{hint}"
        )
    if MICRO_AP in protocol.scores:
        main_scores.values[MICRO_AP][:] = _compute_micro_ap_terms(task, source) * main_scores.is_counted.sum()
    return TaskScores(protocol, task.query_ids, task.sources, subsets)


def _iter_ranked_chunks(
    task: Task, source: RankSource, setting_count: int
) -> Iterator[tuple[slice, Targets, Rows]]:
    """Yield a range of queries, their targets, and the targets' (settings, targets) ranks or ABSENT."""
    offsets, has_source = task.targets.offsets, task.sources != ABSENT
    source_offsets = compute_offsets(has_source)
    max_targets = min(_MAX_CHUNK_TARGETS, _MAX_CHUNK_RANKS // setting_count)
    start = 0
    while start < len(task.sources):
        stop_by_targets = int(np.searchsorted(offsets, offsets[start] + max_targets, "right")) - 1
        stop_by_queries = (
            int(np.searchsorted(source_offsets, source_offsets[start] + source.chunk_size, "right")) - 1
        )
        stop = max(start + 1, min(stop_by_targets, stop_by_queries, start + _MAX_CHUNK_QUERIES))
        targets = task.targets.get_chunk(start, stop)
        queries = start + get_segment_ids(targets.offsets)
        is_ranked = (targets.rows != ABSENT) & has_source[queries] & ~task.hidden[targets.rows]
        is_query_row = is_ranked & task.sources_are_rows & (targets.rows == task.sources[queries])
        is_ranked &= ~is_query_row
        ranks = np.full((setting_count, len(queries)), ABSENT, np.int32)
        if is_ranked.any():
            sizes = np.bincount(queries[is_ranked] - start, minlength=stop - start)[has_source[start:stop]]
            ranks[:, is_ranked] = source.compute_ranks(
                int(source_offsets[start]),
                int(source_offsets[stop]),
                compute_offsets(sizes),
                targets.rows[is_ranked],
            )
        if is_query_row.any():
            # A search by row leaves that row out. If the ground truth judges it, it comes first.
            ranks += is_ranked & np.isin(queries, queries[is_query_row], kind="table")
            ranks[:, is_query_row] = 0
        yield slice(start, stop), targets, ranks
        start = stop


def _sort_targets(queries: Integers, ranks: Rows, grades: Integers, query_count: int) -> tuple[Integers, ...]:
    """Sort the targets that have a rank. Return their queries, unjudged items ahead, and grades."""
    keys = (queries << _QUERY_SHIFT | ranks.astype(np.int64) << _RANK_SHIFT | grades)[ranks != ABSENT]
    keys.sort()
    queries = keys >> _QUERY_SHIFT
    judged_ahead = get_local_indexes(np.searchsorted(queries, np.arange(query_count + 1)))
    return queries, (keys >> _RANK_SHIFT & _RANK_MASK) - judged_ahead, keys & MAX_GRADE


def _select_positives(
    subset: ReportSubset,
    ranked_targets: tuple[Integers, ...],
    queries: Integers,
    grades: Integers,
    query_count: int,
) -> RankedPositives:
    """Ignored items are removed, so a positive's rank counts the unjudged items and positives ahead."""
    ranked_queries, unjudged_ahead, ranked_grades = ranked_targets
    is_hit = (ranked_grades >= subset.min_grade) & (ranked_grades <= subset.max_grade)
    is_positive = (grades >= subset.min_grade) & (grades <= subset.max_grade)
    hit_queries = ranked_queries[is_hit]
    ranks = unjudged_ahead[is_hit] + get_local_indexes(
        np.searchsorted(hit_queries, np.arange(query_count + 1))
    )
    counts = np.bincount(queries[is_positive], minlength=query_count)
    return RankedPositives(
        hit_queries, ranks, ranked_grades[is_hit], counts, queries[is_positive], grades[is_positive]
    )


def _compute_micro_ap_terms(task: Task, source: RankSource) -> Doubles:
    """Return each query's contribution to micro-AP, as a (settings, queries) array whose rows sum to it."""
    targets, ranked_queries = (
        task.targets.get_chunk(0, len(task.sources)),
        np.flatnonzero(task.sources != ABSENT),
    )
    keys = (get_segment_ids(targets.offsets) << 32 | targets.rows)[targets.rows != ABSENT]
    is_junk = targets.grades[targets.rows != ABSENT] == JUNK
    terms = []
    for indexes, rows, distances in source.find_nearest_pairs(_MICRO_AP_PAIR_COUNT):
        pair_keys = ranked_queries[indexes] << 32 | rows
        is_kept = ~np.isin(pair_keys, keys[is_junk])
        is_positive = np.isin(pair_keys[is_kept], keys)
        precision = metrics.compute_global_precision(distances[is_kept], is_positive)
        terms.append(np.bincount(pair_keys[is_kept] >> 32, precision * is_positive, len(task.sources)))
    return np.array(terms) / int((targets.grades != JUNK).sum())
