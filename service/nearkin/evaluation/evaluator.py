"""Evaluating a gallery, arrays of features, or a ranking made elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from nearkin.core import Layout, Metric, ProgressCallback, Rows, ignore_progress
from nearkin.errors import InputError
from nearkin.evaluation.external_rankings import NamedRanking, read_ranking, score_ranking
from nearkin.evaluation.gallery_evaluation import (
    GalleryEvaluation,
    RankingSetting,
    find_copy_rows,
    prepare_evaluation,
)
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.evaluation.id_resolution import ABSENT, create_gallery_resolver
from nearkin.evaluation.inputs import (
    EvaluationInputs,
    GallerySource,
    IdSource,
    QuerySource,
    RankingSource,
    TruthSource,
    convert_array,
    convert_column,
    parse_options,
)
from nearkin.evaluation.item_matching import ResolvedTruth
from nearkin.evaluation.label_columns import format_cell
from nearkin.evaluation.label_matching import LabelledQueries, match_labels
from nearkin.evaluation.open_set import score_open_set
from nearkin.evaluation.protocols import JUNK
from nearkin.evaluation.reports import Examples, MarkedHit, OpenSet, QueryExample, Report
from nearkin.evaluation.scoring import MIN_CHANGE, TaskScores
from nearkin.evaluation.task import ProvidedQueries, Task
from nearkin.local_gallery import Gallery
from nearkin.models.evaluation import TruthOptions
from nearkin.rerank.methods.plain import Plain
from nearkin.rerank.reciprocal.camera_encoding import CAMERA_FIELD
from nearkin.rerank.settings import Rerank, RerankLike

_PLAIN = RankingSetting(Plain())
_EXAMPLE_QUERY_COUNT, _EXAMPLE_HIT_COUNT = 6, 20


def evaluate(
    gallery: GallerySource | None = None,
    truth: TruthSource | None = None,
    *,
    queries: QuerySource | None = None,
    query_ids: IdSource | None = None,
    query_labels: ArrayLike | None = None,
    ranking: RankingSource | None = None,
    rerank: RerankLike = None,
    layout: Layout | None = None,
    build: Mapping[str, Any] | None = None,
    per_query: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: object,
) -> Report:
    """Score the exact ranking of the whole gallery for each query, or the lists of `ranking`.

    Args:
        gallery: A gallery, its directory, or a source to build on the fly: a file, an array or a tensor.
        truth: A file of ground truth, one label for each item, or a mapping or data frame with a file's
            content. Without it, labels come from the items' metadata or names.
        queries: A file, an array or a tensor. Default: those of the gallery's source, or else its items.
        query_ids: A file or a list with the id of each query.
        query_labels: The label of each query, where the ground truth has none.
        ranking: Lists made elsewhere, to score in place of the gallery's: a file, a matrix of row numbers, or
            a mapping from each query's id to item ids.
        rerank: The settings of the re-ranked side. Default: the gallery's.
        layout: Whether each row or each column of a matrix is a vector, or a list.
        build: The options of `Gallery.build`, such as `ids` and `metric`, where `gallery` is a source.
        per_query: Also return each query's scores, and examples.
        progress: Called with the step's name, the units done and the total.
        **options: `protocol`, `label_column` and the other fields of `TruthOptions`.
    """
    settings = Rerank.parse(rerank)
    inputs = EvaluationInputs(
        gallery, truth, queries, query_ids, query_labels, layout, parse_options(options), build or {}
    )
    if ranking is None:
        report = _evaluate_gallery(
            prepare_evaluation(inputs, progress, [settings]), settings, per_query, progress
        )
    elif settings not in (Rerank(), Rerank("none")):
        raise InputError("a ranking is scored as it stands; leave out the re-ranking settings")
    else:
        lists = read_ranking(ranking)
        if isinstance(lists, NamedRanking) and any(
            value is not None for value in (queries, query_ids, query_labels)
        ):
            raise InputError(
                f"{lists.source} names its queries and is scored as it stands; leave out the queries"
            )
        report = _create_report(*score_ranking(lists, inputs, progress), _PLAIN, False, per_query)
    report.files = inputs.describe_files(ranking)
    return report


def evaluate_features(
    query_features: ArrayLike,
    gallery_features: ArrayLike,
    query_labels: ArrayLike,
    gallery_labels: ArrayLike,
    query_cameras: ArrayLike | None = None,
    gallery_cameras: ArrayLike | None = None,
    *,
    metric: Metric = "cosine",
    rerank: RerankLike = None,
    per_query: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Report:
    """Return mAP, CMC and mINP under the protocol `reid`, plain and re-ranked, from arrays or tensors.

    Args:
        query_features: Q × D vectors.
        gallery_features: G × D vectors.
        query_labels: The identity of each query, as numbers or text.
        gallery_labels: The identity of each gallery item. Identity −1 is removed from every ranking.
        query_cameras: The camera of each query. Items with a query's identity and camera are ignored for it.
        gallery_cameras: The camera of each gallery item. Give both kinds of cameras, or neither.
        metric: How vectors are compared: `cosine`, `l2` or `ip`.
        rerank: The settings of the re-ranked side, or "none". It uses the cameras only with `cameras=True`.
        per_query: Also return each query's scores, and examples.
        progress: Called with the step's name, the units done and the total.
    """
    if (query_cameras is None) != (gallery_cameras is None):
        raise InputError("give both query_cameras and gallery_cameras, or neither")
    vectors, query_table = _convert_features("query", query_features, query_labels, query_cameras)
    gallery_vectors, truth = _convert_features("gallery", gallery_features, gallery_labels, gallery_cameras)
    settings, metadata = Rerank.parse(rerank), None
    if settings.to_json().get("cameras") and truth.cameras:
        metadata = [{CAMERA_FIELD: camera} for camera in truth.cameras]
    gallery = Gallery.build(
        gallery_vectors, metadata=metadata, metric=metric, index="Flat", progress=progress
    )
    snapshot = gallery.get_snapshot()
    items = create_gallery_resolver(snapshot)

    # With cameras, a query's own copy in the gallery is ignored in any case.
    queries = snapshot.prepare_queries(vectors)
    copy_rows = None if truth.cameras else find_copy_rows(gallery, snapshot, vectors, queries)
    labelled = LabelledQueries.from_table(ProvidedQueries(len(vectors), copy_rows=copy_rows), query_table)
    resolved = ResolvedTruth(truth, items, items.ids, items.live_rows)
    task = match_labels(resolved, None, labelled, set(), TruthOptions(similar_labels="different")).task
    task = replace(task, cameras=task.cameras if metadata else None)
    evaluation = GalleryEvaluation.from_task(gallery, snapshot, task, vectors, progress)
    return _evaluate_gallery(evaluation, settings, per_query, progress)


def score_gallery(
    evaluation: GalleryEvaluation, settings: Sequence[RankingSetting], progress: ProgressCallback
) -> tuple[TaskScores, OpenSet | None]:
    """Score each query under each of `settings`. The protocol `open_set` also returns its summary."""
    if not evaluation.task.protocol.is_open_set:
        return evaluation.score(settings, progress), None
    if list(settings) != [_PLAIN]:
        raise InputError("identification does not re-rank; leave out the re-ranking settings under open_set")
    return score_open_set(evaluation.trials[0], progress)


def _convert_features(
    side: str, features: ArrayLike, labels: ArrayLike, cameras: ArrayLike | None
) -> tuple[np.ndarray, GroundTruth]:
    """Validate the arguments of one `side`, and return its vectors and its identities and cameras."""
    vectors = convert_array(features, f"{side}_features")
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"{side}_features has the shape {vectors.shape}; expected one vector in each row")

    def convert_texts(values: ArrayLike, name: str) -> list[str]:
        texts = [*map(format_cell, convert_column(values, name))]
        if len(texts) != len(vectors):
            raise InputError(
                f"{name} has {len(texts):,} values for {len(vectors):,} vectors; give one for each"
            )
        return texts

    camera_texts = None if cameras is None else convert_texts(cameras, f"{side}_cameras")
    label_texts = convert_texts(labels, f"{side}_labels")
    return vectors, GroundTruth(f"{side}_labels", "reid", labels=label_texts, cameras=camera_texts)


def _evaluate_gallery(
    evaluation: GalleryEvaluation, rerank: Rerank, per_query: bool, progress: ProgressCallback
) -> Report:
    if evaluation.task.protocol.is_open_set and rerank == Rerank():
        rerank = Rerank("none")
    setting = evaluation.resolve_setting(rerank)
    is_changed = setting.method.reranks or setting.verified_count > 0
    scores, open_set = score_gallery(evaluation, [_PLAIN, setting] if is_changed else [_PLAIN], progress)
    report = _create_report(
        evaluation.task, scores, setting, is_changed or rerank.method != "none", per_query
    )
    report.metric, report.gallery = evaluation.snapshot.metric, evaluation.describe_gallery()
    report.notes, report.open_set = evaluation.list_notes([setting.method]), open_set
    report.cameras = evaluation.uses_cameras([setting.method])
    if per_query and report.reranked is not None:
        report.examples = _create_examples(evaluation, scores, setting)
    return report


def _create_report(
    task: Task, scores: TaskScores, setting: RankingSetting, is_reranked: bool, per_query: bool
) -> Report:
    return Report(
        protocol=task.protocol.name,
        metric=None,
        ap_formula=task.protocol.ap_formula,
        rerank=setting.to_json(),
        baseline=scores.compute_means(0),
        reranked=scores.compute_means(-1) if is_reranked else None,
        change=scores.compute_changes() if is_reranked else None,
        skipped={name: subset.skipped_count for name, subset in scores.subsets.items()},
        missing_positives=task.missing_count,
        gallery=None,
        labels_from=task.label_column,
        notes=task.notes,
        curves=scores.compute_curves(is_reranked),
        per_query=scores.list_query_scores(is_reranked) if per_query else None,
    )


def _create_examples(evaluation: GalleryEvaluation, scores: TaskScores, setting: RankingSetting) -> Examples:
    """List the first hits of the queries that gained and lost most in the first trial.

    The hits come from a `Ranker`, because a search cannot use `joint`, nor a k1 other than the gallery's.
    """
    trial, protocol = evaluation.trials[0], scores.protocol
    task, snapshot, subset = trial.task, trial.snapshot, scores.subsets[protocol.main_subset]
    values = subset.values[protocol.main_score]
    gains = np.where(subset.is_counted, values[-1] - values[0], 0.0)[: len(task.sources)]
    # Hidden items stay in these lists, as they do in a search, and are marked as ignored.
    unhidden_trial = replace(trial, task=replace(task, hidden=np.zeros_like(task.hidden)))
    ranker = evaluation.create_ranker(unhidden_trial, [_PLAIN, setting], ignore_progress)

    def mark_hits(query: int, rows: Rows) -> list[MarkedHit]:
        targets = task.targets.get_chunk(query, query + 1)
        marks: dict[int, Literal["right", "wrong", "ignored"]] = {
            row: "ignored" if grade == JUNK else "right"
            for row, grade in zip(targets.rows.tolist(), targets.grades.tolist(), strict=True)
        }
        return [
            MarkedHit(
                id=snapshot.get_id(row), mark="ignored" if task.hidden[row] else marks.get(row, "wrong")
            )
            for row in rows.tolist()
        ]

    def create_example(query: int) -> QueryExample:
        source, index = int(task.sources[query]), int((task.sources[:query] != ABSENT).sum())
        rows = snapshot.live_rows[snapshot.live_rows != (source if task.sources_are_rows else ABSENT)]
        ranks = ranker.compute_ranks(index, index + 1, np.array([0, len(rows)]), rows)
        baseline_hits, reranked_hits = (
            mark_hits(query, rows[np.argsort(side)[:_EXAMPLE_HIT_COUNT]]) for side in ranks
        )
        return QueryExample(
            name=task.query_ids[query],
            id=task.query_ids[query] if evaluation.task.sources_are_rows else None,
            position=source,
            baseline=values[0, query],
            reranked=values[-1, query],
            baseline_hits=baseline_hits,
            reranked_hits=reranked_hits,
        )

    def list_largest(changes: np.ndarray) -> list[QueryExample]:
        queries = np.argsort(-changes, kind="stable")[:_EXAMPLE_QUERY_COUNT]
        return [*map(create_example, queries[changes[queries] > MIN_CHANGE].tolist())]

    return Examples(
        subset=protocol.main_subset,
        score=protocol.main_score,
        gained=list_largest(gains),
        lost=list_largest(-gains),
    )
