"""The scores that the benchmarks' own evaluators give for the reference data."""

import json

import numpy as np
import pytest

from nearkin.evaluation.evaluator import evaluate
from nearkin.local_gallery import Gallery

PAPER = {"k1": 20, "k2": 6, "lambda": 0.3}


@pytest.fixture(scope="module")
def expected(data):
    return json.loads((data / "expected.json").read_text())


def get_settings(name):
    method, _, pool = name.partition("=")
    return {"method": method, **PAPER, **({"pool": int(pool)} if pool else {})}


def assert_scores(scores, percentages, tolerance):
    for name, value in percentages.items():
        if name == "queries":
            assert scores[name] == value
        else:
            assert 100 * scores[name] == pytest.approx(value, abs=tolerance), name


@pytest.mark.parametrize(
    ("entry", "truth", "ranking", "tolerance"),
    [
        ("oxford5k", "oxford5k/truth", "oxford5k/ranked", 1e-4),
        ("oxford5k", "oxford5k/gnd_oxford5k.pkl", "oxford5k/ranked", 1e-4),
        ("landmarks", "landmarks/solution.csv", "landmarks/submission.csv", 1e-4),
        ("trec", "trec/qrels.test", "trec/results.test", 0.005),
    ],
)
def test_rankings(data, expected, entry, truth, ranking, tolerance):
    assert_scores(
        evaluate(truth=data / truth, ranking=data / ranking).baseline["all"], expected[entry], tolerance
    )


def test_landmarks_splits_and_untidy_rows(data):
    directory = data / "landmarks"
    report = evaluate(
        truth=directory / "solution_with_splits.csv", ranking=directory / "submission_untidy.csv"
    )
    assert report.baseline["public"] == {"map@100": 1, "queries": 1}
    assert report.baseline["private"] == {"map@100": 0, "queries": 2}


@pytest.mark.parametrize(
    ("features", "truth"),
    [
        ("roxford5k_synthetic.mat", "gnd_roxford5k.pkl"),
        ("roxford5k_synthetic.mat", "gnd_roxford5k.mat"),
        ("paris_subset_dinov2.mat", "gnd_paris_subset.pkl"),
    ],
)
def test_revisited(data, expected, features, truth):
    report = evaluate(
        data / "revisited" / features, data / "revisited" / truth, rerank=get_settings("pool=100")
    )
    for side, name in ((report.baseline, "none"), (report.reranked, "pool=100")):
        for subset, scores in expected[f"revisited/{features}"][name].items():
            assert_scores(side[subset], scores, 1e-4)


def test_pytorch_result(data, expected):
    report = evaluate(data / "market1501/pytorch_result.mat", rerank="none")
    assert_scores(report.baseline["all"], expected["market1501/pytorch_result.mat"]["none"], 0.005)
    assert report.skipped == {"all": 93}


def build_market_gallery(data, rows=slice(None), **options):
    ids = np.array((data / "market1501/gallery_ids.txt").read_text().split())[rows].tolist()
    return Gallery.build(np.load(data / "market1501/gallery.npy")[rows], ids=ids, k1=20, k2=6, **options)


def evaluate_market(data, gallery, name):
    directory = data / "market1501"
    return evaluate(
        gallery,
        queries=directory / "query.npy",
        query_ids=directory / "query_ids.txt",
        rerank=get_settings(name),
    )


@pytest.fixture(scope="module")
def market(data):
    return build_market_gallery(data, index="Flat")


@pytest.mark.parametrize(("name", "tolerance"), [("pool=100", 0.05), ("gallery", 0.15), ("joint", 0.15)])
def test_market(data, expected, market, name, tolerance):
    report = evaluate_market(data, market, name)
    assert report.protocol == "market"
    assert_scores(report.baseline["all"], expected["market1501"]["none"], 0.005)
    scores = dict(expected["market1501"][name])
    # minp hangs on each query's worst positive, so it feels most where the reference differs by design:
    # `gallery` takes its scales over 12 rows, and the authors' `joint` asks for more than two thirds.
    minp = {"minp": scores.pop("minp")}
    assert_scores(report.reranked["all"], minp, tolerance if name.startswith("pool") else 0.3)
    assert_scores(report.reranked["all"], scores, tolerance)


def test_market_l2(data, expected):
    report = evaluate_market(data, build_market_gallery(data, metric="l2", index="Flat"), "none")
    assert_scores(report.baseline["all"], expected["market1501"]["l2 none"], 0.005)


@pytest.mark.parametrize("image_count", [1, 2, 4, 8])
def test_market_with_few_images_of_each_person(data, expected, image_count):
    rows = np.loadtxt(data / f"market1501/rows_{image_count}_per_identity.txt", int)
    report = evaluate_market(data, build_market_gallery(data, rows), "gallery")
    entry = expected[f"market1501 {image_count} per identity"]
    assert_scores(report.baseline["all"], entry["none"], 0.005)
    # The reference is a prototype, which may be beaten by a little. More than that is an inflated score.
    gain = 100 * report.reranked["all"]["map"] - entry["gallery"]["map"]
    assert -0.15 <= gain <= 0.5
    assert report.reranked["all"]["queries"] == entry["gallery"]["queries"]


def test_market_with_the_queries_of_each_person_as_views(data, market):
    directory = data / "market1501"
    arguments = {"queries": directory / "query.npy", "query_ids": directory / "query_ids.txt"}
    scores = evaluate(market, views_by="identity", rerank="none", **arguments).baseline["all"]
    assert scores["queries"] == 3368
    assert scores["rank@1"] >= 0.968
