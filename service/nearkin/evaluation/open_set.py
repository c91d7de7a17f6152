"""The `open_set` protocol: identifying queries and rejecting impostors, as /identify does."""

import numpy as np

from nearkin.core import Doubles, Mask, ProgressCallback
from nearkin.errors import InputError
from nearkin.evaluation.gallery_evaluation import RankingTrial
from nearkin.evaluation.id_resolution import ABSENT
from nearkin.evaluation.metrics import get_segment_ids
from nearkin.evaluation.protocols import FALSE_ALARM_CURVE, FALSE_ALARM_RATES, JUNK
from nearkin.evaluation.reports import OpenSet, ServedRate
from nearkin.evaluation.scoring import SubsetScores, TaskScores
from nearkin.groups.identification.identifier import Identifier

_CHUNK_SIZE = 512


def score_open_set(trial: RankingTrial, progress: ProgressCallback) -> tuple[TaskScores, OpenSet]:
    """Identify every query. One whose identity the gallery lacks is an impostor, and must be rejected."""
    task, classes = trial.task, trial.task.targets.lists
    is_enrolled = classes.rows != ABSENT
    row_identities = np.full(trial.snapshot.row_count, -1, np.int32)
    row_identities[classes.rows[is_enrolled]] = get_segment_ids(classes.offsets)[is_enrolled]
    is_known = np.isin(task.targets.query_lists, row_identities)
    _validate_queries(trial, is_known)

    identifier, queries = Identifier(trial.snapshot, row_identities), trial.list_views()
    identities, scores = np.empty(len(queries), np.int64), np.empty(len(queries))
    for start in range(0, len(queries), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        identities[chunk], scores[chunk] = identifier.find_best_identities(queries[chunk])
        progress("Identifying", min(chunk.stop, len(queries)), len(queries))
    is_correct = is_known & (identities == task.targets.query_lists)

    def find_detections(rate: float) -> Mask:
        return np.asarray(is_correct & (scores > _compute_threshold(scores[~is_known], rate)))

    served_rates = []
    for rate in FALSE_ALARM_RATES.values():
        thresholds = {count: identifier.get_threshold(rate, count) for count in set(map(len, queries))}
        is_accepted = scores > [thresholds[len(views)] for views in queries]
        found = (is_correct & is_accepted)[is_known].mean()
        served_rates.append(ServedRate(asked=rate, false_alarms=is_accepted[~is_known].mean(), found=found))
    hits = {name: find_detections(rate) for name, rate in FALSE_ALARM_RATES.items()} | {"rank@1": is_correct}
    values = {name: is_hit[None].astype(np.float64) for name, is_hit in hits.items()}
    curve_sums = np.array([[find_detections(rate).sum() for rate in FALSE_ALARM_CURVE]], np.float64)
    subsets = {"all": SubsetScores(is_known, is_known, values, curve_sums)}
    summary = OpenSet(
        identities=identifier.identity_count,
        known=int(is_known.sum()),
        strangers=int((~is_known).sum()),
        supported_rate=identifier.calibrator.supported_rate,
        served=served_rates,
    )
    return TaskScores(task.protocol, task.query_ids, task.sources, subsets), summary


def _compute_threshold(impostor_scores: Doubles, rate: float) -> float:
    """Return the lowest score that at most the fraction `rate` of `impostor_scores` exceed."""
    allowed_count = int(rate * len(impostor_scores) + 1e-9)
    return (
        float(np.sort(impostor_scores)[-1 - allowed_count])
        if allowed_count < len(impostor_scores)
        else -np.inf
    )


def _validate_queries(trial: RankingTrial, is_known: Mask) -> None:
    targets = trial.task.targets.get_chunk(0, len(is_known))
    # Without cameras, a query's only junk target is the query itself.
    if trial.vectors is None or ((targets.grades == JUNK) & (targets.rows != ABSENT)).any():
        raise InputError(
            "open_set needs queries that are not enrolled in the gallery; give them with --queries, "
            "or mark them in a split column"
        )
    if is_known.all():
        raise InputError("open_set needs impostors, but every query's identity is in the gallery; add some")
    if not is_known.any():
        raise InputError("open_set needs known queries, but no query's identity is in the gallery; add some")
