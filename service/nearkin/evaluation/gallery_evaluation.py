"""A gallery, its queries and their ground truth, prepared for scoring under any re-ranking settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin.compute.vector_store import compute_squared_norms, prepare_vectors
from nearkin.core import Floats, Mask, ProgressCallback, Rows
from nearkin.embed.geometric_matching import GeometricMatch
from nearkin.embed.image_directory import LocalFeatureGetter
from nearkin.errors import InputError
from nearkin.evaluation.cross_fitting import (
    FoldRanker,
    TrainingItems,
    replace_whitening,
    split_folds,
    transfer_whitening,
)
from nearkin.evaluation.ground_truth import find_bijection, select_texts
from nearkin.evaluation.id_resolution import ABSENT, create_gallery_resolver
from nearkin.evaluation.image_inputs import is_image_directory
from nearkin.evaluation.inputs import EvaluationInputs
from nearkin.evaluation.item_matching import Match
from nearkin.evaluation.label_columns import format_cell
from nearkin.evaluation.matching import match_ground_truth
from nearkin.evaluation.protocols import JUNK
from nearkin.evaluation.ranking import GalleryRanker, Ranker
from nearkin.evaluation.reports import EvaluatedGallery, RerankSettings
from nearkin.evaluation.scoring import TaskScores, score_task
from nearkin.evaluation.task import ProvidedQueries, Task, create_row_map
from nearkin.evaluation.verified_ranking import VerifyingRanker
from nearkin.gallery.search.preparation import combine_views
from nearkin.gallery.search.verification import get_image_verified_count, match_rows, require_local_features
from nearkin.gallery.snapshot import Snapshot
from nearkin.local_gallery import Gallery
from nearkin.rerank.method import Method
from nearkin.rerank.reciprocal.camera_encoding import CAMERA_FIELD
from nearkin.rerank.settings import Rerank, RerankLike, split_geometric

_QUERY_SAMPLE_SIZE, _ITEM_SAMPLE_SIZE = 32, 2048
_COPY_TOLERANCE = 1e-3
"""Relative to a vector's norm. Rounding to float16 moves a vector less than this."""
_TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class RankingSetting:
    """A re-ranking method, and how many of its first hits are verified geometrically."""

    method: Method
    verified_count: int = 0

    def to_json(self) -> RerankSettings:
        """Return the settings as a report names them."""
        return self.method.to_json() | ({"geometric": self.verified_count} if self.verified_count else {})


@dataclass(frozen=True)
class RankingTrial:
    """A task, with the gallery and the query vectors to rank for it."""

    source_task: Task
    """`task` in terms of the user's gallery."""
    gallery: Gallery
    """The user's gallery, or a temporary one of only the items that take part."""
    snapshot: Snapshot
    task: Task
    vectors: np.ndarray | None
    """What the task's sources index, unless they are rows of `snapshot`."""

    def list_views(self) -> list[np.ndarray]:
        """List the (views, dimension) vectors of each query."""
        assert self.vectors is not None
        return [self.vectors[sources] for sources in self.task.views or self.task.sources[:, None]]

    def create_ranker(self, settings: Sequence[RerankLike], progress: ProgressCallback) -> GalleryRanker:
        """Create the ranker of the task's queries under each of `settings`."""
        snapshot, task = self.snapshot, self.task.select_queries(np.flatnonzero(self.task.sources != ABSENT))
        if not snapshot.whitening:
            return self._create_task_ranker(snapshot, task, settings, progress)
        training_items = TrainingItems(snapshot, snapshot.whitening)
        folds = split_folds(
            training_items,
            len(task.sources),
            lambda indexes: self._mark_seen_items(training_items, task.select_queries(indexes)),
        )
        rankers = [
            self._create_task_ranker(
                replace_whitening(snapshot, whitening), task.select_queries(indexes), settings, progress
            )
            for indexes, whitening in folds
        ]
        return FoldRanker([indexes for indexes, _ in folds], rankers)

    def _create_task_ranker(
        self, snapshot: Snapshot, task: Task, settings: Sequence[RerankLike], progress: ProgressCallback
    ) -> Ranker:
        queries: np.ndarray = task.sources
        if self.vectors is not None and task.views is not None:
            means = [combine_views(snapshot.prepare_queries(self.vectors[views])) for views in task.views]
            queries = prepare_vectors(
                means, snapshot.metric, None, "the mean of the views of query {}".format
            )
        elif self.vectors is not None:
            is_in_order = np.array_equal(task.sources, np.arange(len(self.vectors)))
            queries = snapshot.prepare_queries(self.vectors if is_in_order else self.vectors[task.sources])
        return Ranker(
            snapshot,
            queries,
            settings,
            is_prepared=True,
            hidden=task.hidden,
            cameras=task.cameras,
            progress=progress,
        )

    def _mark_seen_items(self, training_items: TrainingItems, task: Task) -> Mask:
        """Return which of `training_items` are queries of `task`, or copies of those."""
        sources = np.unique(np.concatenate(task.views or [task.sources[task.sources != ABSENT]]))
        if self.vectors is not None:
            return training_items.mark_copies(self.snapshot.prepare_queries(self.vectors[sources]))
        vectors = self.snapshot.vector_store.get_vectors(sources.astype(np.int32))
        return training_items.mark_rows(sources) | training_items.mark_copies(vectors)

    def remove_excluded_items(self, progress: ProgressCallback) -> Self:
        """Build a gallery without the excluded rows. Merely hiding them would let re-ranking use them."""
        snapshot, task, vectors = self.snapshot, self.task, self.vectors
        if task.sources_are_rows and (task.views is not None or task.excluded[task.sources].any()):
            rows = np.unique(np.concatenate(task.views or [task.sources[task.sources != ABSENT]]))
            row_map, vectors = (
                create_row_map(rows, snapshot.row_count),
                snapshot.raw_vectors.get_vectors(rows),
            )
            views = task.views and [row_map[sources] for sources in task.views]
            task = replace(task, sources=row_map[task.sources], views=views, sources_are_rows=False)
        if not task.excluded.any():
            return replace(self, task=task, vectors=vectors)
        rows = snapshot.live_rows[~task.excluded[snapshot.live_rows]]
        if not len(rows):
            raise InputError("no item is in the gallery's split; name another with --gallery-split")
        gallery = Gallery.build(
            snapshot.raw_vectors.get_vectors(rows),
            ids=[*map(snapshot.get_id, rows.tolist())],
            metadata=[*map(snapshot.get_metadata, rows.tolist())],
            metric=snapshot.metric,
            index="Flat",
            rerank=snapshot.manifest.request.rerank,
            progress=progress,
        )
        subset = gallery.get_snapshot()
        if snapshot.whitening:
            subset = transfer_whitening(snapshot, snapshot.whitening, rows, subset)
        return type(self)(self.source_task, gallery, subset, task.select_rows(rows), vectors)


@dataclass(frozen=True)
class GalleryEvaluation:
    """A gallery's task, and the trials whose scores it averages. Most protocols have one."""

    gallery: Gallery
    source_snapshot: Snapshot
    """The version of `gallery` that `task` refers to."""
    task: Task
    trials: Sequence[RankingTrial]
    get_query_features: LocalFeatureGetter | None = None
    """The local features of each provided query, if the queries are images."""

    @classmethod
    def from_task(
        cls,
        gallery: Gallery,
        snapshot: Snapshot,
        task: Task,
        vectors: np.ndarray | None,
        progress: ProgressCallback,
    ) -> Self:
        """Prepare the trials of `task`, whose sources index `vectors` or else the rows of `snapshot`."""
        trials = (RankingTrial(trial, gallery, snapshot, trial, vectors) for trial in task.list_trials())
        return cls(gallery, snapshot, task, [trial.remove_excluded_items(progress) for trial in trials])

    @property
    def snapshot(self) -> Snapshot:
        """The gallery that the first trial ranks. Its defaults apply to all trials."""
        return self.trials[0].snapshot

    def resolve_setting(self, rerank: Rerank) -> RankingSetting:
        """Apply the gallery's defaults to `rerank`. As in a search, query images are verified by default."""
        catalogue, (method, count) = self.source_snapshot.catalogue, split_geometric(rerank)
        if count:
            require_local_features(catalogue)
        if self.get_query_features:
            count = get_image_verified_count(catalogue, rerank)
        elif count and not self.task.sources_are_rows:
            raise InputError("--geometric needs the queries' images; give their directory as --queries")
        return RankingSetting(self.snapshot.resolve_method(method), count)

    def create_ranker(
        self, trial: RankingTrial, settings: Sequence[RankingSetting], progress: ProgressCallback
    ) -> GalleryRanker:
        """Create the ranker of `trial` under each of `settings`."""
        ranker = trial.create_ranker([setting.method for setting in settings], progress)
        verified_counts = [setting.verified_count for setting in settings]
        if not any(verified_counts):
            return ranker
        snapshot, task = self.source_snapshot, trial.source_task
        get_features = self.get_query_features or snapshot.catalogue.get_local_features
        views = task.views or task.sources[task.sources != ABSENT, None]

        def match_query(query: int, rows: Rows) -> list[GeometricMatch]:
            # A trial may rank a temporary gallery, which has other rows and no local features.
            item_rows = [snapshot.require_row(trial.snapshot.get_id(row)) for row in rows.tolist()]
            query_features = [*map(get_features, views[query].tolist())]
            return match_rows(snapshot.catalogue, query_features, np.array(item_rows, np.int32))

        return VerifyingRanker(ranker, verified_counts, match_query, progress)

    def score(
        self, settings: Sequence[RankingSetting], progress: ProgressCallback, *, main_only: bool = False
    ) -> TaskScores:
        """Score each query under each of `settings`. `main_only` skips all but the main score, for speed."""
        protocol = self.task.protocol.select_main_score() if main_only else self.task.protocol
        scores = []
        for trial in self.trials:
            task, ranker = (
                replace(trial.task, protocol=protocol),
                self.create_ranker(trial, settings, progress),
            )
            scores.append(score_task(task, ranker, len(settings), progress, include_curves=not main_only))
        return TaskScores.concatenate(scores)

    def uses_cameras(self, methods: Sequence[Method]) -> bool:
        """Return whether any of `methods` re-ranks with the queries' cameras."""
        return any(self.task.cameras or ()) and _are_camera_aware(methods)

    def describe_gallery(self) -> EvaluatedGallery:
        """Describe the ranked gallery for a report."""
        snapshot = self.snapshot
        return EvaluatedGallery(
            version=snapshot.version,
            size=snapshot.size,
            served_recall=snapshot.recall,
            defaults=snapshot.resolve_method(None).to_json(),
            reason=snapshot.reason,
            fitted_on=snapshot.whitening.description if snapshot.whitening else None,
        )

    def list_notes(self, methods: Sequence[Method]) -> list[str]:
        """List the remarks that affect how to read the scores under `methods`."""
        task, notes = self.task, list(self.task.notes)
        if len(self.trials) > 1:
            notes.append(
                f"Scores are means over {len(self.trials)} seeded draws of one gallery item for each "
                "identity. `queries` is their total."
            )
        if whitening := self.snapshot.whitening:
            notes.append(
                f"The gallery was fitted on {whitening.description}, so its scores are not comparable with "
                "those of methods that learn nothing from it. A query that the fit saw is scored with a map "
                "that was fitted again without it."
            )
        if task.missing_count:
            notes.append(
                f"{task.missing_count:,} positives are missing from the gallery; they count as never found."
            )
        if _are_camera_aware(methods):
            notes.append(
                "The gallery was built with cameras. Re-ranking uses its items', and those of "
                f"{sum(map(bool, task.cameras or ())):,} of the {len(task.sources):,} queries."
            )
        if any(method.needs_all_queries for method in methods):
            notes.append(
                "Joint re-ranking encodes all queries together with the gallery, as papers do. Queries help "
                "each other, so a live search cannot reach these scores."
            )
        return notes


def prepare_evaluation(
    inputs: EvaluationInputs, progress: ProgressCallback, reranks: Sequence[Rerank] = ()
) -> GalleryEvaluation:
    """Read `inputs`, match the ground truth to the gallery and the queries, and validate the match.

    Local features are extracted from images only if one of `reranks` may need them.
    """
    truth = inputs.read_truth()
    is_requested = any(rerank.geometric for rerank in reranks)
    is_default = any(rerank.geometric is None and rerank.method != "none" for rerank in reranks)
    needs_features = is_requested or (is_default and is_image_directory(inputs.queries))
    gallery = inputs.open_gallery(truth, progress, needs_features)
    if is_requested and inputs.uses_listed_images(truth):
        inputs = replace(inputs, queries=str(inputs.gallery))
    snapshot = gallery.get_snapshot()
    if not snapshot.size:
        raise InputError("the gallery has no items; add some before evaluating it")
    images = inputs.embed_queries(
        snapshot, truth, needs_features and snapshot.catalogue.has_local_features, progress
    )
    file = (replace(inputs, queries=images.file) if images else inputs).read_queries(gallery)
    truth = truth or inputs.get_neighbour_truth(file)
    provided, queries = None, None
    if file is not None:
        queries = snapshot.prepare_queries(file.vectors)
        copy_rows = find_copy_rows(gallery, snapshot, file.vectors, queries)
        provided = ProvidedQueries(len(queries), file.ids, file.metadata, copy_rows)

    match = match_ground_truth(truth, create_gallery_resolver(snapshot), snapshot, provided, inputs.options)
    match.validate_coverage(inputs.options)
    task = match.exclude_query_images()
    surplus = match.describe_surplus(inputs.options)
    if surplus and not _are_positives_near(task, snapshot, queries, len(match.resolved.truth.gallery_ids)):
        raise InputError(surplus)
    if task.protocol.name == "knn" and queries is not None:
        task = _validate_metric(task, snapshot, queries, inputs)
    task = replace(task, cameras=_find_query_cameras(match, snapshot, provided))
    evaluation = GalleryEvaluation.from_task(
        gallery, snapshot, task, file.vectors if file else None, progress
    )
    return replace(evaluation, get_query_features=images.get_local_features if images else None)


def _validate_metric(task: Task, snapshot: Snapshot, queries: Floats, inputs: EvaluationInputs) -> Task:
    """True neighbours are the nearest under one metric, which need not be the default."""
    merged_task = merge_tied_neighbours(task, snapshot, queries)
    cause = f"true neighbours are not in order of these vectors' {snapshot.metric} distance"
    if merged_task is None and inputs.needs_build and not inputs.build.get("metric"):
        raise InputError(f"the {cause}; say which metric to search by with --metric")
    return merged_task or replace(task, notes=[*task.notes, f"The {cause}."])


def _find_query_cameras(
    match: Match, snapshot: Snapshot, provided: ProvidedQueries | None
) -> list[str] | None:
    """Return each query's camera as the items' metadata spells it. Return None if that has no cameras.

    A query's own metadata has precedence. The ground truth may number cameras differently, so its cameras are
    used only if they correspond to those of the items.
    """
    if CAMERA_FIELD not in snapshot.catalogue.fields.get_names():
        return None

    def get_item_camera(row: int) -> str:
        return "" if row == ABSENT else format_cell(snapshot.get_metadata(row).get(CAMERA_FIELD))

    task, resolved = match.task, match.resolved
    if provided is None:
        cameras = [*map(get_item_camera, task.sources.tolist())]
    else:
        metadata = provided.metadata or [{}] * provided.count
        cameras = select_texts(
            [format_cell(fields.get(CAMERA_FIELD)) for fields in metadata], task.sources.tolist()
        )
    if all(cameras) or task.cameras is None or resolved.truth.cameras is None:
        return cameras
    spellings = find_bijection(resolved.truth.cameras, [*map(get_item_camera, resolved.rows.tolist())]) or {}
    return [camera or spellings.get(other, "") for camera, other in zip(cameras, task.cameras, strict=True)]


def _are_camera_aware(methods: Sequence[Method]) -> bool:
    return any(method.to_json().get("cameras") for method in methods)


def find_copy_rows(gallery: Gallery, snapshot: Snapshot, vectors: np.ndarray, queries: Floats) -> Rows | None:
    """Return the row that each query is a copy of, or ABSENT. Return None unless most queries are copies.

    `vectors` are the queries as given, and `queries` the same prepared for `snapshot`.
    """

    def find_rows(indexes: Rows) -> Rows:
        results = gallery.search_batch(vectors[indexes], k=1, rerank="none")
        rows = np.array([snapshot.get_row(hits[0].id) or 0 for hits in results], np.int32)
        errors = compute_squared_norms(snapshot.vector_store.get_vectors(rows) - queries[indexes])
        return np.where(errors <= _COPY_TOLERANCE**2 * compute_squared_norms(queries[indexes]), rows, ABSENT)

    if (find_rows(_sample_evenly(len(queries), _QUERY_SAMPLE_SIZE)) != ABSENT).mean() <= 0.5:
        return None
    return find_rows(np.arange(len(queries), dtype=np.int32))


def _are_positives_near(task: Task, snapshot: Snapshot, queries: Floats | None, listed_count: int) -> bool:
    """Return whether 3 queries in 4 have their median positive in the nearest quarter of the listed rows."""
    store, results = snapshot.vector_store, []
    sample = store.get_vectors(_sample_evenly(listed_count, _ITEM_SAMPLE_SIZE))
    for query in _sample_evenly(len(task.sources), _QUERY_SAMPLE_SIZE).tolist():
        targets, source = task.targets.get_chunk(query, query + 1), int(task.sources[query])
        positives = targets.rows[(targets.grades != JUNK) & (targets.rows != ABSENT)]
        if len(positives) and source != ABSENT:
            vector = store.copy_vector(source) if queries is None else queries[source]
            median = np.median(_compute_distances(snapshot, vector, store.get_vectors(positives)))
            results.append((_compute_distances(snapshot, vector, sample) < median).mean() < 0.25)
    return bool(4 * sum(results) >= 3 * len(results))


def merge_tied_neighbours(task: Task, snapshot: Snapshot, queries: Floats) -> Task | None:
    """Give true neighbours at equal distances one rank, as ann-benchmarks does.

    Return None if most of the lists are not sorted under the gallery's metric.
    """
    lists = task.targets.lists
    grades, unsorted_count = lists.grades.copy(), 0
    for query, source in enumerate(task.sources.tolist()):
        entries = slice(lists.offsets[query], lists.offsets[query + 1])
        rows = lists.rows[entries]
        if source == ABSENT or not len(rows) or (rows == ABSENT).any():
            continue
        distances = _compute_distances(snapshot, queries[source], snapshot.vector_store.get_vectors(rows))
        steps, scale = np.diff(distances), np.abs(distances).max()
        if (steps < -_COPY_TOLERANCE * scale).any():
            unsorted_count += 1
            continue
        grades[entries][1:][np.abs(steps) <= _TIE_TOLERANCE * scale] = 0
        grades[entries] = np.maximum.accumulate(grades[entries])
    if 2 * unsorted_count > len(task.sources):
        return None
    return replace(task, targets=replace(task.targets, lists=replace(lists, grades=grades)))


def _compute_distances(snapshot: Snapshot, query: Floats, vectors: Floats) -> Floats:
    return compute_squared_norms(vectors - query) if snapshot.metric == "l2" else -(vectors @ query)


def _sample_evenly(count: int, max_size: int) -> Rows:
    return np.linspace(0, count - 1, min(count, max_size)).astype(np.int32)
