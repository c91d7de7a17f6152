import csv
import io

import numpy as np
import pytest
from rich.console import Console

from evaluation.reference_metrics import compute_scores, sort_by_cosine
from evaluation.synthetic import IDS, LABELS, ROWS, VECTORS, create_cases, create_records, write_table
from nearkin import Gallery, compare, evaluate
from nearkin.errors import InputError
from nearkin.evaluation import formatting

WEAK = VECTORS[:, :8]
PAPER = {"method": "gallery", "k1": 7, "k2": 3, "lambda": 0.3}
ODD_NAME = "=a_b & 50% |<i>[x](y)\\"


@pytest.fixture(scope="module")
def strong_gallery():
    return Gallery.build(VECTORS, ids=IDS, metadata=create_records(label=LABELS))


@pytest.fixture(scope="module")
def weak_gallery():
    return Gallery.build(WEAK[::-1], ids=IDS[::-1], metadata=create_records(label=LABELS[::-1]))


@pytest.fixture(scope="module")
def comparison(strong_gallery, weak_gallery):
    return compare([strong_gallery, weak_gallery], names=["strong", ODD_NAME])


def format_output(write_output, comparison):
    write_output(out := io.StringIO(), comparison)
    return out.getvalue()


def test_queries_are_paired_by_name_whatever_their_order(comparison):
    before = np.array([compute_scores(*case)["map"] for case in create_cases()])
    after = np.array(
        [
            compute_scores(ranked, *case[1:])["map"]
            for ranked, case in zip(sort_by_cosine(WEAK, WEAK), create_cases(), strict=True)
        ]
    )
    first, second = comparison.rows
    change, gains = second.change["all"], after - before
    assert (first.scores["all"]["map"], second.scores["all"]["map"]) == pytest.approx(
        (before.mean(), after.mean())
    )
    assert (first.change, change.gained, change.lost) == (None, (gains > 1e-9).sum(), (gains < -1e-9).sum())
    margin = 1.96 * gains.std() / np.sqrt(len(gains))
    assert (change.low, change.high) == pytest.approx(
        (gains.mean() - margin, gains.mean() + margin), abs=margin / 8
    )


def test_each_method_scores_as_it_does_alone(strong_gallery, weak_gallery):
    rows = compare([strong_gallery, weak_gallery], rerank=["none", PAPER, "alpha_qe"]).rows
    assert [row.rerank["method"] for row in rows] == ["none", "gallery", "alpha_qe"] * 2
    report = evaluate(strong_gallery, rerank=PAPER)
    assert rows[1].scores == report.reranked
    assert rows[1].change == report.change
    assert rows[5].scores == evaluate(weak_gallery, rerank="alpha_qe").reranked
    assert [row.rerank["method"] for row in compare(strong_gallery, rerank="pool").rows] == ["none", "pool"]


def test_feature_files_with_queries_and_a_ranking(tmp_path):
    query_rows, ranked = list(ROWS[::8]), [row for row in ROWS if row % 8]
    np.save(tmp_path / "a.npy", VECTORS[ranked]), np.save(tmp_path / "b.npy", WEAK[ranked])
    np.save(tmp_path / "ranks.npy", sort_by_cosine(WEAK[query_rows], WEAK[ranked]))
    first, second, third = compare(
        [tmp_path / "a.npy", tmp_path / "b.npy"],
        write_table(tmp_path, id=IDS, label=LABELS),
        rankings=tmp_path / "ranks.npy",
        queries=[VECTORS[query_rows], WEAK[query_rows]],
        query_ids=[IDS[row] for row in query_rows],
        build={"ids": [IDS[row] for row in ranked]},
    ).rows
    assert (first.name, second.name, third.name, third.rerank) == ("a.npy", "b.npy", "ranks.npy", None)
    assert (third.scores, third.change) == (second.scores, second.change)
    assert second.change["all"].difference < 0


def test_rows_on_other_queries_are_rejected(strong_gallery):
    fewer = Gallery.build(VECTORS[8:], ids=IDS[8:], metadata=create_records(label=LABELS[8:]))
    with pytest.raises(InputError, match=r"96 queries .* 88, and only one has 'photos/p0.jpg'"):
        compare([strong_gallery, fewer])
    with pytest.raises(InputError, match="nothing to compare"):
        compare()


def test_every_format_shows_the_scores_and_keeps_names_as_text(comparison):
    first, second = (f"{100 * row.scores['all']['map']:.2f}" for row in comparison.rows)
    markdown = format_output(formatting.write_markdown, comparison).splitlines()
    assert markdown[2].startswith(f"| strong | none | **{first}** |  |")
    assert markdown[3].startswith(rf"| =a_b \& 50% \|\<i\>[x]\(y)\\ | none | {second} | -")

    latex = format_output(formatting.write_latex, comparison).splitlines()
    latex = [line for line in latex if not line.startswith("%")]
    assert latex[4].startswith(rf"strong & none & \textbf{{{first}}} &  &")
    assert latex[5].startswith(
        r"=a\_b \& 50\% \textbar{}\textless{}i\textgreater{}{[}x{]}(y)\textbackslash{} &"
    )
    assert latex[0] == r"\begin{tabular}{ll" + "r" * (latex[4].count(" & ") - 1) + "}"

    row = list(csv.DictReader(io.StringIO(format_output(formatting.write_comparison_csv, comparison))))[1]
    assert (row["name"], float(row["low"])) == ("'" + ODD_NAME, comparison.rows[1].change["all"].low)

    Console(file=(out := io.StringIO()), width=200).print(formatting.render_comparison(comparison))
    assert ODD_NAME in out.getvalue() and second in out.getvalue() and "change [95%]" in out.getvalue()
