"""The protocols, on rankings made elsewhere, where every rank is known."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaluation.reference_metrics import compute_mean_scores
from nearkin.errors import InputError
from nearkin.evaluation import scoring
from nearkin.evaluation.evaluator import evaluate


def evaluate_lists(directory, truth, lists, name="truth.csv", **options):
    """`lists` holds each query's ranked names, as a submission would."""
    (directory / "ranking.csv").write_text(
        "id,images\n" + "".join(f"{q},{names}\n" for q, names in lists.items())
    )
    if truth is not None:
        (directory / name).write_text(truth if isinstance(truth, str) else json.dumps(truth))
    return evaluate(truth=truth and directory / name, ranking=directory / "ranking.csv", **options)


def test_revisited_by_hand(tmp_path):
    truth = {"q": {"easy": ["e"], "hard": ["h"], "junk": ["j"]}, "r": {"easy": [], "hard": ["h"], "junk": []}}
    report = evaluate_lists(tmp_path, truth, {"q": "j x h y e", "r": "h"}, "truth.json")
    # For q, easy ranks x y e, medium x h y e, and hard x h y.
    assert report.baseline["easy"] == pytest.approx(
        {"map": 1 / 6, "mp@1": 0, "mp@5": 1 / 3, "mp@10": 1 / 3, "queries": 1}
    )
    assert report.baseline["medium"]["map"] == pytest.approx((1 + (1 / 4 + (1 / 3 + 2 / 4) / 2) / 2) / 2)
    assert report.baseline["hard"]["map"] == pytest.approx((1 + 1 / 4) / 2)
    assert report.skipped == {"easy": 1, "medium": 0, "hard": 0}
    assert (report.reranked, report.change, report.gallery) == (None, None, None)


def test_landmarks_by_hand(tmp_path):
    truth = "id,images,Usage\nq,a b,Public\nr,a,Private\ns,b,Private\nt,None,Ignored\n"
    report = evaluate_lists(tmp_path, truth, {"q": "a a b", "s": "x b", "t": "a"}, per_query=True)
    assert report.baseline["public"] == pytest.approx({"map@100": (1 + 2 / 3) / 2, "queries": 1})
    assert report.baseline["private"] == pytest.approx({"map@100": (0 + 1 / 2) / 2, "queries": 2})
    assert report.baseline["all"]["queries"] == 3
    assert [query.position for query in report.per_query] == [0, None, 1, None]
    assert "(such as 'r') and score 0" in report.notes[0]


def test_landmarks_cut_and_divisor(tmp_path):
    names = [f"n{index}" for index in range(150)]
    report = evaluate_lists(tmp_path, f"id,images\nq,{' '.join(names)}\n", {"q": " ".join(names)})
    assert report.baseline["all"]["map@100"] == pytest.approx(1)
    assert report.baseline["public"] == {"map@100": None, "queries": 0}


def test_reid_by_hand(tmp_path):
    truth = "id,identity,camera\nq,1,1\nsame,1,1\na,1,2\nb,1,3\njunk,-1,2\nother,2,1\n"
    report = evaluate_lists(tmp_path, truth, {"q": "same junk other a distractor b"})
    expected = {"map": 1 / 2, "map_trapezoid": 1 / 3, "rank@1": 0, "rank@5": 1, "rank@10": 1, "minp": 1 / 2}
    assert report.baseline["all"] == pytest.approx({**expected, "queries": 1})
    assert (report.curves.kind, report.curves.x[:3]) == ("cmc", [1, 2, 3])
    assert report.curves.baseline["all"][:3] == [0, 1, 1]


def test_market_names_need_no_file(tmp_path):
    report = evaluate_lists(tmp_path, None, {"0001_c1s1_0": "0001_c1s1_1 -1_c2s1_2 0000_c2s1_3 0001_c2s1_4"})
    assert (report.protocol, report.baseline["all"]["map"]) == ("market", 0.5)


def test_labels_leave_the_query_out_and_draw_precision_against_recall(tmp_path):
    report = evaluate_lists(tmp_path, "id,label\nq,A\na,A\nb,A\nx,B\n", {"q": "q a x b"})
    expected = {
        "map": 5 / 6,
        "map@r": 1 / 2,
        "r_precision": 1 / 2,
        "recall@1": 1,
        "recall@5": 1,
        "recall@10": 1,
    }
    assert report.baseline["all"] == pytest.approx({**expected, "queries": 1})
    assert report.curves.x[10] == 0.5
    assert report.curves.baseline["all"] == pytest.approx([1] * 11 + [2 / 3] * 10)


def test_labels_that_are_similar_are_rejected_but_accents_are_spelled_one_way(tmp_path):
    arguments = tmp_path, "id,label\nq,café\na,cafe\u0301\nb,Café\n", {"q": "b a"}
    with pytest.raises(InputError, match="'café' and 'Café' look alike"):
        evaluate_lists(*arguments)
    assert evaluate_lists(*arguments, similar_labels="different").baseline["all"]["map"] == 0.5


@pytest.mark.parametrize("junk", ["-1.00E+00", "(1)", "−1"])
def test_identity_minus_one_as_spreadsheets_write_it(tmp_path, junk):
    report = evaluate_lists(tmp_path, f"id,identity,camera\nq,1,1\na,1,2\nj,{junk},2\n", {"q": "j a"})
    assert report.baseline["all"]["map"] == 1


def test_queries_that_no_list_ranks_are_not_each_others_positives(tmp_path):
    report = evaluate_lists(tmp_path, "id,label\nq,A\nr,A\na,A\n", {"q": "a", "r": "a"})
    assert report.baseline["all"]["map"] == 1


def test_trec_orders_by_score_then_falling_name_and_skips_absent_queries(tmp_path):
    (tmp_path / "qrels").write_text("1 0 a 1\n1 0 c 3\n2 0 a 1\n")
    (tmp_path / "run").write_text("1 Q0 c 1 0.1 t\n1 Q0 a 2 0.5 t\n1 Q0 b 3 0.5 t\n")
    report = evaluate(truth=tmp_path / "qrels", ranking=tmp_path / "run")
    ndcg = (1 / np.log2(3) + 3 / 2) / (3 + 1 / np.log2(3))
    expected = {"map": (1 / 2 + 2 / 3) / 2, "mrr": 1 / 2, "p@10": 0.2, "ndcg@10": ndcg, "queries": 1}
    assert (report.baseline["all"], report.skipped) == (pytest.approx(expected), {"all": 1})


def test_row_numbers_meet_imlist_by_position(tmp_path):
    truth = {"imlist": ["a", "b", "c"], "qimlist": ["q", "r"], "gnd": [{"ok": [2]}, {"ok": [0]}]}
    report = evaluate_lists(tmp_path, truth, {"1": "1 0", "0": "2 1"}, "truth.json", per_query=True)
    assert [(query.name, query.baseline["all"]["map"]) for query in report.per_query] == [
        ("q", 1),
        ("r", 0.25),
    ]


@pytest.mark.parametrize("packing", [None, "zip"])
def test_a_directory_of_lists(tmp_path, packing):
    (directory := tmp_path / "lists").mkdir()
    (directory / "q.txt").write_text("jpg/x.jpg\n\njpg/a.jpg\n")
    (tmp_path / "truth.json").write_text('{"q": ["a"]}')
    ranking = shutil.make_archive(directory, packing, directory) if packing else directory
    assert evaluate(truth=tmp_path / "truth.json", ranking=ranking).baseline["all"]["map"] == 0.25


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"q": "x y"}, "such as 'a'.*such as 'x'"),
        ({"z": "a"}, "such as 'q'.*such as 'z'"),
        ({"q": ""}, "no items"),
    ],
)
def test_no_match_is_an_error_with_an_example_from_each_side(tmp_path, lists, message):
    with pytest.raises(InputError, match=message):
        evaluate_lists(tmp_path, "id,images\nq,a\n", lists)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 Q0 a 1 2 t\n1 Q0 a 2 1 t\n", "twice"),
        ("1 Q0 a 1 nan t\n", "score 'nan'"),
        ("1 a\n", "query Q0 item"),
    ],
)
def test_bad_runs(tmp_path, text, message):
    (tmp_path / "qrels").write_text("1 0 a 1\n")
    (tmp_path / "run").write_text(text)
    with pytest.raises(InputError, match=message):
        evaluate(truth=tmp_path / "qrels", ranking=tmp_path / "run")


def test_a_ranking_cannot_be_reranked(tmp_path):
    with pytest.raises(InputError, match="as it stands"):
        evaluate_lists(tmp_path, "id,images\nq,a\n", {"q": "a"}, rerank="pool")


@given(st.integers(0, 2**32), st.sampled_from(["revisited", "classic", "landmarks", "trec"]))
def test_scores_equal_a_walk_down_each_list(tmp_path_factory, seed, protocol):
    rng = np.random.default_rng(seed)
    names = [f"n{index}" for index in range(130)]
    lists = {f"q{index}": list(rng.permutation(names)[: rng.integers(90, 131)]) for index in range(6)}
    grades = {
        query: dict(
            zip(rng.permutation(names)[: rng.integers(12)], rng.integers(3, size=12).tolist(), strict=False)
        )
        for query in lists
    }
    grades["q0"] = {lists["q0"][3]: 1, lists["q0"][5]: 2}

    def select_grades(query, accepted_grades):
        return {name: grade for name, grade in grades[query].items() if grade in accepted_grades}

    truth = {
        query: {
            kind: list(select_grades(query, [grade])) for grade, kind in enumerate(["junk", "easy", "hard"])
        }
        for query in lists
    }
    if protocol == "trec":
        truth = grades
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "_MAX_CHUNK_TARGETS", 9)
        text = {query: " ".join(ranked) for query, ranked in lists.items()}
        report = evaluate_lists(tmp_path_factory.mktemp("walk"), truth, text, "truth.json", protocol=protocol)
    subsets = {"easy": [1], "medium": [1, 2], "hard": [2]} if protocol == "revisited" else {"all": [1, 2]}
    for subset, accepted_grades in subsets.items():
        ignored = set() if protocol == "trec" else {0, 1, 2} - set(accepted_grades)
        cases = [
            (ranked, select_grades(query, accepted_grades), select_grades(query, ignored))
            for query, ranked in lists.items()
        ]
        actual = report.baseline[subset]
        expected = compute_mean_scores(cases, actual, protocol in ("revisited", "classic"))
        if protocol == "trec":
            # A query that is judged, but has nothing relevant, scores 0.
            judged = sum(map(bool, grades.values()))
            expected = {name: mean * expected["queries"] / judged for name, mean in expected.items()}
            expected["queries"] = judged
        assert actual == pytest.approx(expected)
