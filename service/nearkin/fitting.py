"""Fitting a gallery's whitening: choosing the classes, estimating the gain, and applying the map."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nearkin import limits
from nearkin.core import Doubles, Floats, Mask, ProgressCallback, Rows
from nearkin.errors import InputError, LimitError
from nearkin.gallery.build.generation import GenerationContents
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.whitening import TrainingSet, Whitening, learn_whitening
from nearkin.gallery.writes.compaction import compact_gallery, validate_compactable
from nearkin.gallery.writes.maintenance import back_up_gallery
from nearkin.gallery.writes.mutations import RebuiltError
from nearkin.groups.identity_labels import read_labels
from nearkin.models.galleries import FitBody, FitResult
from nearkin.models.groups import ClusterBody
from nearkin.rerank.distance_matrix import rerank_features
from nearkin.store.manifest import BuildRequest

type GalleryScorer = Callable[[Path], float]
"""Returns the mAP of the gallery in a directory on ground truth."""

_FOLD_COUNT = 5
_MIN_QUERY_COUNT = 1000
"""Further folds are scored until they have this many queries."""
_MAX_SAMPLE_ROWS = 10_000
_MAX_SAMPLE_CLASS_SIZE = 100
_MIN_GAIN = 0.001
_KEPT_WHITENING_NOTE = "; the earlier whitening stays in use, and `nearkin fit --reset` removes it"


def fit_gallery(
    reader: GalleryReader, options: FitBody, score: GalleryScorer | None, progress: ProgressCallback
) -> FitResult:
    """Learn a whitening, and apply it if it gains: by `score`, or else on held-out labelled items."""
    snapshot = reader.get_snapshot()
    validate_compactable(snapshot)
    if options.reset:
        if options.by or options.force or score:
            raise InputError("reset removes the whitening, so it takes no `by`, `force` or ground truth")
        if not snapshot.whitening:
            return FitResult(False, None, None, None, "the gallery has no whitening to remove")
        _replace_whitening(reader, snapshot, None, progress)
        return FitResult(False, None, None, None, "the whitening was removed")
    if snapshot.dimension > limits.FIT_DIMENSION:
        raise LimitError(f"the dimension is {snapshot.dimension}; fit takes up to {limits.FIT_DIMENSION}")

    kept_note = _KEPT_WHITENING_NOTE if snapshot.whitening else ""
    labelled = _find_labelled_rows(snapshot, options.by)
    if not labelled and not (score or options.force):
        reason = (
            "no two items share an identity or label, and clusters cannot judge their own gain; "
            "name another field, give ground truth, or force it"
        )
        return FitResult(False, None, None, None, reason + kept_note)
    rows, training_set = labelled or _find_clustered_rows(snapshot, progress)
    whitening = learn_whitening(snapshot.raw_vectors, rows, training_set)
    map_before = map_after = None
    min_gain, evidence = _MIN_GAIN, "on the ground truth"
    if score:
        map_before, map_after = _score_on_ground_truth(reader, whitening, score, progress)
    elif labelled:
        before, after = _score_held_out_items(snapshot, rows, training_set, progress)
        map_before, map_after = float(before.mean()), float(after.mean())
        min_gain = max(min_gain, 2 * float((after - before).std()) / len(before) ** 0.5)
        evidence = f"on {len(before):,} held-out items"
    if map_before is not None and map_after is not None and map_after - map_before > min_gain:
        is_applied, reason = True, f"it gains {evidence}"
    elif options.force:
        is_applied, reason = True, "it was forced"
    else:
        is_applied, reason = False, f"it gains no more than chance {evidence}{kept_note}"
    if is_applied:
        _replace_whitening(reader, snapshot, whitening, progress)
    return FitResult(is_applied, map_before, map_after, training_set.field, reason)


def find_fittable_field(snapshot: Snapshot) -> str | None:
    """Return the default identity field, if the gallery has no whitening yet and could learn one from it."""
    if snapshot.whitening or snapshot.dimension > limits.FIT_DIMENSION:
        return None
    try:
        labelled = _find_labelled_rows(snapshot, None)
    except InputError:  # The field is ambiguous.
        return None
    return labelled[1].field if labelled else None


def _find_labelled_rows(snapshot: Snapshot, by: str | None) -> tuple[Rows, TrainingSet] | None:
    """Return the live rows that have a label and their training set, unless no two of them share one."""
    labels = read_labels(snapshot, by)
    if labels is not None:
        rows = snapshot.live_rows[labels.codes[snapshot.live_rows] >= 0]
        classes = labels.codes[rows]
        if 2 <= len(np.unique(classes)) < len(classes):
            return rows, TrainingSet(snapshot.catalogue.get_serials(rows), classes, labels.field)
    if by is not None:
        raise InputError(f"fit needs two values of {by!r}, and two items that share one; name another field")
    return None


def _find_clustered_rows(snapshot: Snapshot, progress: ProgressCallback) -> tuple[Rows, TrainingSet]:
    from nearkin.groups.group_jobs import cluster_items  # It imports SciPy, which delays a server's start.

    rows, classes = snapshot.live_rows, np.zeros(snapshot.row_count, np.int32)
    clusters = cluster_items(snapshot, ClusterBody.from_keywords({}), progress).clusters
    if not 2 <= len(clusters) < len(rows):
        raise InputError(
            f"the {len(rows):,} items form {len(clusters):,} clusters, and fit needs two clusters and two "
            "items that share one; give the items labels"
        )
    for number, ids in enumerate(clusters):
        classes[[snapshot.require_row(id) for id in ids]] = number
    return rows, TrainingSet(snapshot.catalogue.get_serials(rows), classes[rows], None)


def _replace_whitening(
    reader: GalleryReader, fitted: Snapshot, whitening: Whitening | None, progress: ProgressCallback
) -> None:
    """Compact the gallery with `whitening`, which was learned from the snapshot `fitted`."""

    def update(
        contents: GenerationContents, request: BuildRequest
    ) -> tuple[GenerationContents, BuildRequest]:
        current = reader.cached_snapshot.manifest
        if (current.lineage, current.vector_type) != (fitted.manifest.lineage, fitted.manifest.vector_type):
            raise RebuiltError("the gallery was built again during the fit, and stays as it is; fit again")
        if request.imported:  # An imported index is trained on the raw vectors.
            contents, request = replace(contents, index=None), replace(request, index=None, imported=False)
        return replace(contents, whitening=whitening), request

    compact_gallery(reader, progress, update=update)


def _score_on_ground_truth(
    reader: GalleryReader, whitening: Whitening, score: GalleryScorer, progress: ProgressCallback
) -> tuple[float, float]:
    """Score a temporary copy of the gallery without a whitening, and with `whitening`."""
    with tempfile.TemporaryDirectory(prefix="nearkin-") as scratch:
        directory = Path(scratch, reader.directory.name)
        back_up_gallery(reader.directory, directory, overwrite=False)
        copy = GalleryReader(directory)
        snapshot = copy.get_snapshot()
        if snapshot.whitening or snapshot.change_count:
            _replace_whitening(copy, snapshot, None, progress)
        map_before = score(directory)
        _replace_whitening(copy, snapshot, whitening, progress)
        return map_before, score(directory)


def _score_held_out_items(
    snapshot: Snapshot, rows: Rows, training_set: TrainingSet, progress: ProgressCallback
) -> tuple[Doubles, Doubles]:
    """Cross-validate, and return each held-out item's average precision without and with a whitening."""
    classes, raw_vectors = training_set.classes, snapshot.raw_vectors
    folds = list(_iter_folds(classes))
    before, after = [], []
    for number, (is_query, is_gallery) in enumerate(folds):
        progress("Estimating the gain", number, len(folds))
        whitening = learn_whitening(raw_vectors, rows[~is_query], training_set.select(~is_query))
        queries, items = raw_vectors.get_vectors(rows[is_query]), raw_vectors.get_vectors(rows[is_gallery])
        labels = classes[is_query], classes[is_gallery]
        before.append(_compute_average_precisions(snapshot, queries, items, *labels))
        queries, items = whitening.apply(queries), whitening.apply(items)
        after.append(_compute_average_precisions(snapshot, queries, items, *labels))
    progress("Estimating the gain", len(folds), len(folds))
    return np.concatenate(before), np.concatenate(after)


def _iter_folds(labels: Rows) -> Iterator[tuple[Mask, Mask]]:
    """Yield masks of queries and of the items to search, from a sample of whole classes.

    The items of a class are dealt to the folds in turn, so every query has a positive.
    """
    random = np.random.default_rng(0)
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # Classes with several items come first, so that singletons cannot fill the sample.
    class_keys = random.random(len(class_sizes)) + (class_sizes == 1)
    order = np.lexsort((random.random(len(classes)), class_keys[classes]))
    sorted_keys = class_keys[classes[order]]
    rank_in_class = np.arange(len(order)) - np.searchsorted(sorted_keys, sorted_keys)
    sample = order[rank_in_class < _MAX_SAMPLE_CLASS_SIZE][:_MAX_SAMPLE_ROWS]
    candidates = sample[np.bincount(classes[sample])[classes[sample]] > 1]
    query_count = 0
    for fold in range(min(_FOLD_COUNT, len(candidates))):
        is_query, is_gallery = np.zeros((2, len(classes)), np.bool_)
        is_query[candidates[fold::_FOLD_COUNT]] = True
        is_gallery[sample] = True
        yield is_query, is_gallery & ~is_query
        query_count += int(np.count_nonzero(is_query))
        if query_count >= _MIN_QUERY_COUNT:
            return


def _compute_average_precisions(
    snapshot: Snapshot, queries: Floats, items: Floats, query_classes: Rows, item_classes: Rows
) -> Doubles:
    """Rank `items` for each of `queries` as a gallery of them would by default, and score the rankings."""
    settings = {name: value for name, value in snapshot.manifest.request.rerank.items() if name != "cameras"}
    distances = rerank_features(queries, items, metric=snapshot.metric, rerank=settings)
    average_precisions = np.empty(len(queries))
    for index in range(len(queries)):
        query_distances = distances[index]
        positives = np.sort(query_distances[item_classes == query_classes[index]])
        ranks = np.sort(query_distances[query_distances <= positives[-1]]).searchsorted(positives, "right")
        average_precisions[index] = np.mean(positives.searchsorted(positives, "right") / ranks)
    return average_precisions
