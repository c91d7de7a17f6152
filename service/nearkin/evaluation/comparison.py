"""Several feature files, methods or rankings in one table, each with its paired change from the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearkin.core import Doubles, Layout, Metric, ProgressCallback, ignore_progress
from nearkin.errors import InputError
from nearkin.evaluation.evaluator import score_gallery
from nearkin.evaluation.external_rankings import read_ranking, score_ranking
from nearkin.evaluation.gallery_evaluation import prepare_evaluation
from nearkin.evaluation.inputs import (
    EvaluationInputs,
    GallerySource,
    IdSource,
    QuerySource,
    RankingSource,
    TruthSource,
    get_file_name,
    parse_options,
)
from nearkin.evaluation.reports import Change, ComparedRow, Comparison, Files, RerankSettings
from nearkin.evaluation.scoring import TaskScores
from nearkin.rerank.settings import Rerank, RerankLike


@dataclass(frozen=True)
class _RowScores:
    """The scores of each query, for one row of the table."""

    name: str
    files: Files
    scores: TaskScores
    setting: int = 0
    metric: Metric | None = None
    rerank: RerankSettings | None = None

    def get_main_values(self, subset: str) -> tuple[list[str], Doubles]:
        """Return the ids of the queries that `subset` counts, and their main scores."""
        queries = np.flatnonzero(self.scores.subsets[subset].is_counted).tolist()
        return [self.scores.query_ids[query] for query in queries], self.scores.get_main_values(subset)[
            self.setting
        ]


def compare(
    galleries: GallerySource | Sequence[GallerySource] = (),
    truth: TruthSource | None = None,
    *,
    rerank: RerankLike | Sequence[RerankLike] = (),
    rankings: RankingSource | Sequence[RankingSource] = (),
    names: Sequence[str] = (),
    queries: QuerySource | Sequence[QuerySource] | None = None,
    query_ids: IdSource | None = None,
    query_labels: ArrayLike | None = None,
    layout: Layout | None = None,
    build: Mapping[str, Any] | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: object,
) -> Comparison:
    """Score each gallery under each method, and then each ranking, and compare each row with the first.

    Args:
        galleries: Galleries, their directories, or feature files or arrays to build on the fly.
        truth: The ground truth of all rows, as `evaluate` takes it.
        rerank: Method names or settings. None among them is a gallery's default. Default: `none`.
            A table that would have one row gets `none` and the default, or `none` and the one method.
        rankings: Lists made elsewhere, as `evaluate` takes them.
        names: A name for each gallery and then each ranking. Default: those of their files.
        queries: Query vectors: one file or array for all galleries, or a list with one for each.
        query_ids: A file or a list with the id of each query.
        query_labels: The label of each query, where the ground truth has none.
        layout: Whether each row or each column of a matrix is a vector, or a list.
        build: The options of `Gallery.build`, such as `ids` and `metric`, for all feature files.
        progress: Called with the step's name, the units done and the total.
        **options: `protocol`, `label_column` and the other fields of `TruthOptions`.
    """
    sources, ranking_sources, query_sources = (
        _to_list(galleries),
        _to_list(rankings),
        _to_list(queries) or [None],
    )
    reranks, plain = [*map(Rerank.parse, _to_list(rerank))], Rerank("none")
    if len(sources) == 1 and not ranking_sources and len(reranks) < 2:
        reranks = [plain, Rerank() if reranks in ([], [plain]) else reranks[0]]
    reranks = reranks or [plain]
    if len(sources) * len(reranks) + len(ranking_sources) < 2:
        raise InputError("there is nothing to compare; give feature files or galleries, or two rankings")
    if len(query_sources) not in (1, len(sources)):
        raise InputError(
            f"there are {len(query_sources)} files of queries for {len(sources)} galleries; give one, or one "
            "for each"
        )
    row_names = _get_row_names([*sources, *ranking_sources], [*names])
    shared = EvaluationInputs(
        None, truth, None, query_ids, query_labels, layout, parse_options(options), build or {}
    )

    rows: list[_RowScores] = []
    notes: list[str] = []
    for index, source in enumerate(sources):
        inputs = replace(shared, gallery=source, queries=query_sources[index % len(query_sources)])
        evaluation = prepare_evaluation(inputs, progress, reranks)
        resolved = [*map(evaluation.resolve_setting, reranks)]
        scores, _ = score_gallery(evaluation, resolved, progress)
        row = _RowScores(row_names[index], inputs.describe_files(), scores, metric=evaluation.snapshot.metric)
        rows += [
            replace(row, setting=number, rerank=setting.to_json()) for number, setting in enumerate(resolved)
        ]
        notes += evaluation.list_notes([setting.method for setting in resolved])
        # The rows of a rank matrix, and the labels where there is no file of them, are the first gallery's.
        if index == 0:
            shared = replace(shared, gallery=evaluation.gallery, queries=inputs.queries)
    for name, source in zip(row_names[len(sources) :], ranking_sources, strict=True):
        task, scores = score_ranking(read_ranking(source), shared, progress)
        rows.append(_RowScores(name, shared.describe_files(source), scores))
        notes += task.notes

    protocol = rows[0].scores.protocol
    return Comparison(
        protocol=protocol.name,
        ap_formula=protocol.ap_formula,
        score=protocol.main_score,
        rows=[
            ComparedRow(
                name=row.name,
                files=row.files,
                metric=row.metric,
                rerank=row.rerank,
                scores=row.scores.compute_means(row.setting),
                change=None if row is rows[0] else _compute_changes(row, rows[0]),
            )
            for row in rows
        ],
        notes=[*dict.fromkeys(notes)],
    )


def _to_list(value: object) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _get_row_names(sources: list[object], names: list[str]) -> list[str]:
    """Return `names`, or else the names of the files, with directories or numbers where only those differ."""
    if names and len(names) != len(sources):
        raise InputError(f"there are {len(names)} names for {len(sources)} files; give one --name for each")
    if names:
        return names
    names = [get_file_name(source) or "array" for source in sources]
    if len(set(names)) < len(names):
        names = [
            str(source) if isinstance(source, Path | str) else name
            for source, name in zip(sources, names, strict=True)
        ]
    if len(set(names)) < len(names):
        names = [f"{name} {number}" for number, name in enumerate(names, 1)]
    return [name.encode(errors="backslashreplace").decode() for name in names]


def _compute_changes(row: _RowScores, first: _RowScores) -> dict[str, Change]:
    """Compare each query's main score with its score in the `first` row. Queries are paired by id."""
    if row.scores.protocol.name != first.scores.protocol.name:
        raise InputError(
            f"{first.name} is scored under {first.scores.protocol.name} and {row.name} under "
            f"{row.scores.protocol.name}; choose one with --protocol"
        )
    changes = {}
    for subset in first.scores.subsets:
        (first_ids, first_values), (ids, values) = first.get_main_values(subset), row.get_main_values(subset)
        if sorted(first_ids) != sorted(ids):
            raise InputError(
                f"{first.name} is scored on {len(first_ids):,} queries and {row.name} on {len(ids):,}, and "
                f"only one has {min(set(first_ids) ^ set(ids), default='')!r}; a paired comparison needs the "
                "same queries, under the same ids"
            )
        if ids:
            paired_values = np.empty_like(values)
            paired_values[np.argsort(first_ids, kind="stable")] = values[np.argsort(ids, kind="stable")]
            changes[subset] = first.scores.compute_change(subset, paired_values - first_values)
    return changes
