"""Choosing re-ranking settings with ground truth, and scoring that choice on held-out queries."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from nearkin.core import Layout, Mask, ProgressCallback, ignore_progress
from nearkin.errors import InputError, ReadOnlyError
from nearkin.evaluation.gallery_evaluation import RankingSetting, prepare_evaluation
from nearkin.evaluation.id_resolution import ABSENT
from nearkin.evaluation.inputs import (
    EvaluationInputs,
    GallerySource,
    IdSource,
    QuerySource,
    TruthSource,
    parse_options,
)
from nearkin.evaluation.metrics import Integers, get_segment_ids
from nearkin.evaluation.protocols import JUNK
from nearkin.evaluation.reports import Fold, Trial, Tuning
from nearkin.evaluation.task import TargetLists, Task
from nearkin.gallery.snapshot import Snapshot
from nearkin.local_gallery import TEMPORARY_GALLERY_REASON
from nearkin.rerank.method import Method
from nearkin.rerank.methods import METHODS
from nearkin.rerank.settings import Rerank, RerankLike, inherit_defaults

type FoldUnit = Literal["identity", "label", "landmark", "query"]

_MIN_FOLD_FRACTION = 0.2
"""Groups of queries are kept whole unless the smaller fold would then have less than this fraction."""
_SMALL_NEIGHBOUR_COUNT, _MAX_TOTAL_NEIGHBOURS = 40, 10_000_000
"""A neighbourhood above the first size is tried only if those of all items total less than the second."""


def tune(
    gallery: GallerySource,
    truth: TruthSource | None = None,
    *,
    queries: QuerySource | None = None,
    query_ids: IdSource | None = None,
    query_labels: ArrayLike | None = None,
    rerank: RerankLike = None,
    layout: Layout | None = None,
    build: Mapping[str, Any] | None = None,
    apply: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: object,
) -> Tuning:
    """Choose among a grid of settings, and score that choice on held-out queries.

    `rerank` holds the settings to keep fixed, and `apply` makes the winner the gallery's default. The other
    arguments are those of `evaluate`.
    """
    fixed = Rerank.parse(rerank)
    inputs = EvaluationInputs(
        gallery, truth, queries, query_ids, query_labels, layout, parse_options(options), build or {}
    )
    evaluation = prepare_evaluation(inputs, progress)
    protocol, snapshot = evaluation.task.protocol, evaluation.snapshot
    if protocol.is_open_set:
        raise InputError("identification does not re-rank, so open_set has nothing to tune; leave it out")
    if apply and evaluation.gallery.get_snapshot().manifest.request.read_only == TEMPORARY_GALLERY_REASON:
        raise ReadOnlyError(f"this gallery cannot keep the winning settings: {TEMPORARY_GALLERY_REASON}")
    candidates, plain = list_candidates(fixed, snapshot), snapshot.resolve_method(Rerank("none"))
    methods = [*dict.fromkeys([*candidates, plain])]
    scores = evaluation.score([*map(RankingSetting, methods)], progress, main_only=True)
    values = scores.get_main_values(protocol.main_subset)
    baseline, values = values[methods.index(plain)], values[: len(candidates)]

    groups = np.concatenate([group_queries(trial.task.targets) for trial in evaluation.trials])
    fold_unit, is_second = _choose_folds(
        evaluation.task, groups[scores.subsets[protocol.main_subset].is_counted]
    )
    fold_masks = (~is_second, is_second)
    fold_means = np.stack([values[:, mask].mean(axis=1) for mask in fold_masks], axis=1)
    choices = fold_means.argmax(axis=0)[::-1]
    held_out = np.where(is_second, values[choices[1]], values[choices[0]])
    means = values.mean(axis=1)
    trials = [
        Trial(rerank=candidate.to_json(), score=mean, folds=folds)
        for candidate, mean, folds in zip(candidates, means.tolist(), fold_means.tolist(), strict=True)
    ]
    winner = int(means.argmax())
    tuning = Tuning(
        protocol=protocol.name,
        metric=snapshot.metric,
        subset=protocol.main_subset,
        score=protocol.main_score,
        queries=len(held_out),
        baseline=baseline.mean(),
        held_out=held_out.mean(),
        change=scores.compute_change(protocol.main_subset, held_out - baseline),
        best=trials[winner],
        default=trials[0],
        split=fold_unit,
        folds=[
            Fold(
                queries=int(mask.sum()),
                rerank=trials[choice].rerank,
                baseline=baseline[mask].mean(),
                score=held_out[mask].mean(),
            )
            for mask, choice in zip(fold_masks, choices.tolist(), strict=True)
        ],
        grid=sorted(trials, key=lambda trial: -trial.score),
        applied=apply,
        gallery=evaluation.describe_gallery(),
        files=inputs.describe_files(),
        notes=evaluation.list_notes([candidates[winner]]),
    )
    if tuning.change.low <= 0 and candidates[winner] != plain:
        tuning.notes.append("The held-out interval includes zero, so the winner may lead by chance.")
    if apply:
        reason = (
            f"tuned on {tuning.queries:,} queries ({protocol.name}): held-out {protocol.main_score} "
            f"{100 * tuning.held_out:.2f}, against {100 * tuning.baseline:.2f} without re-ranking"
        )
        evaluation.gallery.set_defaults(candidates[winner], reason, progress=progress)
    return tuning


def list_candidates(fixed: Rerank, snapshot: Snapshot) -> list[Method]:
    """List the distinct settings that agree with `fixed`. The default comes first, and so wins ties."""
    tunable = [name for name, method in METHODS.items() if method.reranks and not method.needs_all_queries]
    if fixed.method not in (None, *tunable):
        raise InputError(
            f"the method {fixed.method} has no settings that a search could use; leave the method out, "
            f"or choose one of {', '.join(tunable)}"
        )
    candidates = [snapshot.resolve_method(fixed)]
    for name in [fixed.method] if fixed.method else METHODS:
        defaults = inherit_defaults(name, snapshot.defaults)
        for settings in METHODS[name].list_tuning_settings(wide=fixed.method is not None):
            method = METHODS[name].from_settings({**defaults, **settings, **fixed.to_json()})
            count = method.required_neighbour_count if method.uses_whole_gallery else 0
            if count <= _SMALL_NEIGHBOUR_COUNT or count < min(
                snapshot.size / 4, _MAX_TOTAL_NEIGHBOURS / snapshot.size
            ):
                candidates.append(method)
    return [*dict.fromkeys(candidates)]


def group_queries(targets: TargetLists) -> Integers:
    """Number the queries so that those with one class, or with a positive in common, have one number."""
    from scipy.sparse import coo_array, csgraph

    lists, list_count = targets.lists, len(targets.lists.offsets) - 1
    is_positive = (lists.grades != JUNK) & (lists.rows != ABSENT)
    list_indexes = get_segment_ids(lists.offsets)[is_positive]
    _, first_entries, inverse = np.unique(lists.rows[is_positive], return_index=True, return_inverse=True)
    edges = np.ones(len(list_indexes), bool), (list_indexes, list_indexes[first_entries][inverse])
    _, components = csgraph.connected_components(coo_array(edges, shape=(list_count, list_count)), False)
    return np.asarray(components, np.int64)[targets.query_lists]


def split_in_halves(groups: Integers) -> Mask:
    """Return the mask of the second fold: whole `groups` in a seeded order, cut near the middle."""
    _, indexes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(0).permutation(len(sizes))
    cut = np.abs(2 * np.cumsum(sizes[order]) - len(groups)).argmin()
    return np.isin(indexes, order[cut + 1 :])


def _choose_folds(task: Task, groups: Integers) -> tuple[FoldUnit, Mask]:
    """Return what the two folds do not share, and the mask of the second, for queries in these `groups`."""
    if len(groups) < 2:
        raise InputError(
            "only one query has positives; tuning needs two or more, to choose on some and test on others"
        )
    is_second = split_in_halves(groups)
    if (
        len(np.unique(groups)) == len(groups)
        or min(is_second.mean(), 1 - is_second.mean()) < _MIN_FOLD_FRACTION
    ):
        return "query", split_in_halves(np.arange(len(groups)))
    if task.label_column is None:
        return "landmark", is_second
    return "identity" if task.protocol.has_identities else "label", is_second
