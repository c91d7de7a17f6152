"""Fitting a gallery's whitening, with ground truth as the judge of its gain."""

from pathlib import Path

from numpy.typing import ArrayLike

from nearkin.core import Layout, ProgressCallback, ignore_progress
from nearkin.errors import InputError
from nearkin.evaluation.gallery_evaluation import prepare_evaluation
from nearkin.evaluation.inputs import EvaluationInputs, IdSource, QuerySource, TruthSource, parse_options
from nearkin.fitting import fit_gallery
from nearkin.local_gallery import Gallery, open_reader
from nearkin.models.galleries import FitBody, FitResult
from nearkin.rerank.settings import Rerank


def fit(
    gallery: Gallery | Path | str,
    truth: TruthSource | None = None,
    *,
    queries: QuerySource | None = None,
    query_ids: IdSource | None = None,
    query_labels: ArrayLike | None = None,
    layout: Layout | None = None,
    by: str | None = None,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: object,
) -> FitResult:
    """Learn a whitening from a built gallery's labels or clusters, and apply it if the ground truth gains.

    `by` and `force` are those of `Gallery.fit_whitening`, and the other arguments those of `evaluate`.
    """
    truth_options = parse_options(options)

    def score_copy(directory: Path) -> float:
        copy = Gallery.open(directory, auto_compact=False)
        inputs = EvaluationInputs(copy, truth, queries, query_ids, query_labels, layout, truth_options, {})
        evaluation = prepare_evaluation(inputs, progress)
        protocol = evaluation.task.protocol
        if protocol.is_open_set or protocol.name == "knn":
            raise InputError(
                f"the protocol {protocol.name} does not score relevance, so it cannot judge a fit"
            )
        scores = evaluation.score([evaluation.resolve_setting(Rerank())], progress, main_only=True)
        return float(scores.get_main_values(protocol.main_subset).mean())

    directory = gallery.path if isinstance(gallery, Gallery) else Path(gallery).absolute()
    fit_options = FitBody.from_keywords({"by": by, "force": force})
    return fit_gallery(open_reader(directory), fit_options, score_copy, progress)
