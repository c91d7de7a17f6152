import csv
import io
import json

import numpy as np
import pytest
from rich.console import Console

from evaluation.reference_metrics import generate_clusters
from nearkin.evaluation import formatting
from nearkin.evaluation.evaluator import evaluate
from nearkin.evaluation.protocols import PROTOCOLS
from nearkin.evaluation.reports import Report, Scores
from nearkin.evaluation.tuning import tune
from nearkin.local_gallery import Gallery

ODD_IDS = ["=SUM(A1)", "[red]x[/blue]\x1b[2J", "my dog 100%.jpg", "-1_c1.jpg", '#a,"b"', "007"]


@pytest.fixture(scope="module")
def gallery():
    vectors, labels, _, _ = generate_clusters(seed=4, classes=6)
    ids = ODD_IDS + [f"n{row}" for row in range(len(ODD_IDS), len(vectors))]
    return Gallery.build(vectors, ids=ids, metadata=[{"label": int(label)} for label in labels])


@pytest.fixture(scope="module")
def report(gallery):
    return evaluate(gallery, rerank={"method": "gallery", "lambda": 0.3}, per_query=True)


def render_text(tables):
    Console(file=(out := io.StringIO()), width=80).print(tables)
    return out.getvalue()


def parse_csv_output(write_output, result):
    write_output(out := io.StringIO(), result)
    return list(csv.DictReader(io.StringIO(out.getvalue())))


def test_json_has_plain_names_and_reads_back(report):
    content = json.loads(report.model_dump_json())
    assert content["rerank"]["lambda"] == 0.3
    assert set(content["reranked"]["all"]) == {*PROTOCOLS["labels"].scores, "queries"}
    assert Report.model_validate(content) == report


def test_the_schema_names_every_score():
    scores = {name for protocol in PROTOCOLS.values() for name in protocol.scores}
    assert set(Scores.__annotations__) == {*scores, "queries"}


def test_tables_show_per_cent_and_names_as_text(report):
    text = render_text(formatting.render_report(report))
    assert f"{100 * report.reranked['all']['map']:.2f}" in text
    assert "[red]x[/blue]" in text
    assert "\x1b" not in text


def test_csv_holds_fractions_and_no_formula(report):
    table = parse_csv_output(formatting.write_report_csv, report)
    assert float(table[1]["map"]) == report.reranked["all"]["map"]
    assert (table[2]["query"], len(table)) == ("'=SUM(A1)", 2 + 2 * 48)


def test_tuning_shows_the_grid(gallery):
    tuning = tune(gallery, rerank="alpha_qe")
    text = render_text(formatting.render_tuning(tuning))
    assert f"Held-out map: {100 * tuning.held_out:.2f}" in text
    assert all(formatting.describe_settings(trial.rerank) in text for trial in tuning.grid)
    assert [float(row["map"]) for row in parse_csv_output(formatting.write_tuning_csv, tuning)] == [
        t.score for t in tuning.grid
    ]


@pytest.mark.parametrize("write_output", [formatting.write_submission, formatting.write_trec_run])
def test_written_searches_score_as_the_gallery_does(gallery, report, tmp_path, write_output):
    ids = gallery.get_snapshot().list_ids()
    rerank = {"method": "gallery", "lambda": 0.3}
    hits = (gallery.search(id=id, k=48, rerank=rerank, exact=True) for id in ids)
    with (tmp_path / "ranking.txt").open("w") as out:
        write_output(
            out, zip(ids, ([(hit.id, hit.distance) for hit in found] for found in hits), strict=True)
        )
    (tmp_path / "truth.json").write_text(json.dumps({id: row // 8 for row, id in enumerate(ids)}))
    again = evaluate(truth=tmp_path / "truth.json", ranking=tmp_path / "ranking.txt")
    assert again.baseline["all"] == pytest.approx(report.reranked["all"])
    assert "=SUM" not in (tmp_path / "ranking.txt").read_text()


def test_a_runs_scores_fall_even_among_ties_in_float32():
    hits = [("a", 0.0), ("b", 0.0), ("c", 0.25), ("d", 0.25), ("e", 0.25 + 1e-12), ("f", 0.5)]
    formatting.write_trec_run(out := io.StringIO(), [("q", hits)])
    scores = np.array([line.split()[4] for line in out.getvalue().splitlines()], np.float32)
    assert (np.diff(scores) < 0).all()
    assert scores == pytest.approx([-distance for _, distance in hits], abs=1e-6)
