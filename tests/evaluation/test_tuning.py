import numpy as np
import pytest

from evaluation.reference_metrics import generate_clusters
from nearkin.errors import InputError, ReadOnlyError
from nearkin.evaluation.evaluator import evaluate
from nearkin.evaluation.task import TargetLists, Targets
from nearkin.evaluation.tuning import group_queries, split_in_halves, tune
from nearkin.formats.vectors import VectorFile
from nearkin.local_gallery import Gallery

VECTORS, LABELS, QUERY_VECTORS, QUERY_LABELS = generate_clusters(seed=3, classes=30)
QUERIES = VectorFile(QUERY_VECTORS, None, [{"label": int(label)} for label in QUERY_LABELS])


def build(out=None):
    return Gallery.build(VECTORS, out, metadata=[{"label": int(label)} for label in LABELS])


@pytest.fixture(scope="module")
def gallery():
    return build()


@pytest.fixture(scope="module")
def tuning(gallery):
    return tune(gallery, queries=QUERIES)


def compute_query_scores(gallery, rerank):
    report = evaluate(gallery, queries=QUERIES, rerank=rerank, per_query=True)
    return np.array([(query.reranked or query.baseline)["all"]["map"] for query in report.per_query])


def test_the_grid_covers_every_method_and_scores_as_evaluate_does(gallery, tuning):
    assert 50 <= len(tuning.grid) <= 150
    kinds = {
        tuple(trial.rerank.get(key) for key in ("method", "smooth", "expand")): trial for trial in tuning.grid
    }
    assert {kind[0] for kind in kinds} == {"none", "gallery", "pool", "alpha_qe", "superglobal", "diffusion"}
    for trial in kinds.values():
        assert trial.score == pytest.approx(compute_query_scores(gallery, trial.rerank).mean())
    assert tuning.best == tuning.grid[0]
    assert tuning.default.score == pytest.approx(compute_query_scores(gallery, None).mean())


def test_each_fold_is_scored_with_the_winner_of_the_other(gallery, tuning):
    second = split_in_halves(QUERY_LABELS)
    assert tuning.split == "label"
    assert not set(QUERY_LABELS[second]) & set(QUERY_LABELS[~second])
    for index, (fold, half) in enumerate(zip(tuning.folds, (~second, second), strict=True)):
        scores = compute_query_scores(gallery, fold.rerank)
        assert scores[~half].mean() == pytest.approx(max(trial.folds[1 - index] for trial in tuning.grid))
        assert (fold.queries, fold.score) == (30, pytest.approx(scores[half].mean()))
    assert tuning.held_out == pytest.approx(np.mean([fold.score for fold in tuning.folds]))
    assert tuning.held_out > tuning.baseline == pytest.approx(compute_query_scores(gallery, "none").mean())


def test_provided_settings_are_held_fixed(gallery):
    tuning = tune(gallery, queries=QUERIES, rerank={"method": "pool", "lambda": 0.25})
    assert {(trial.rerank["method"], trial.rerank["lambda"]) for trial in tuning.grid} == {("pool", 0.25)}
    assert len({trial.rerank["k1"] for trial in tuning.grid}) > 5


def test_apply_makes_the_winner_the_default(tmp_path):
    tuning = tune(build(tmp_path / "gallery"), queries=QUERIES, apply=True)
    report = evaluate(tmp_path / "gallery", queries=QUERIES)
    assert report.rerank == tuning.best.rerank
    assert report.reranked["all"]["map"] == pytest.approx(tuning.best.score)
    assert "tuned on 60 queries" in report.gallery.reason


def test_applied_steps_do_not_leak_into_other_settings(tmp_path, gallery):
    tuned = build(tmp_path / "gallery")
    tune(tuned, queries=QUERIES, rerank={"method": "gallery", "k1": 6, "k2": 2, "smooth": 2}, apply=True)
    explicit_settings = {"method": "gallery", "k1": 6, "k2": 2, "lambda": 0.3, "smooth": 0, "expand": "none"}
    assert evaluate(tuned, queries=QUERIES).rerank["smooth"] == 2
    assert compute_query_scores(tuned, explicit_settings) == pytest.approx(
        compute_query_scores(gallery, explicit_settings)
    )


def test_queries_that_share_a_positive_show_one_landmark():
    rows, grades = np.array([0, 1, 5, 0, 1, 2, 2]), np.array([1, 1, 1, 0, 1, 2, 1])
    targets = TargetLists(np.arange(4), Targets(np.array([0, 2, 4, 6, 7]), rows, grades))
    assert group_queries(targets).tolist() == [0, 1, 0, 0]


def test_one_label_is_split_by_query(gallery):
    queries = VectorFile(QUERY_VECTORS[:2], None, QUERIES.metadata[:2])
    tuning = tune(gallery, queries=queries, rerank="alpha_qe")
    assert (tuning.split, [fold.queries for fold in tuning.folds]) == ("query", [1, 1])


def test_what_cannot_be_tuned(gallery):
    with pytest.raises(ReadOnlyError, match="cannot keep the winning settings"):
        tune(gallery, queries=QUERIES, apply=True)
    with pytest.raises(InputError, match="joint has no settings"):
        tune(gallery, queries=QUERIES, rerank="joint")
    with pytest.raises(InputError, match="only one query"):
        tune(gallery, queries=VectorFile(QUERY_VECTORS[:1], None, QUERIES.metadata[:1]), rerank="alpha_qe")
