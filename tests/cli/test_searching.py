import csv
import json
from pathlib import Path

import numpy as np
import pytest

import nearkin
from api.shop import IDS, QUERIES, VECTORS, find_nearest, get_hit_ids


def test_one_query(cli):
    np.save("one.npy", QUERIES[0])
    assert (
        get_hit_ids(cli.run_json("search shop --vector one.npy --rerank none -k 3"))
        == find_nearest(QUERIES[0], 3)[0]
    )
    assert (
        get_hit_ids(cli.run_json("search vectors.npy --ids ids.txt --rerank none --id", IDS[0]))
        == find_nearest(VECTORS[0], 11)[0][1:]
    )


def test_flags_mean_what_they_do_in_python(cli):
    flags = (
        '-k 4 --offset 1 --filter {"shelf":1} --group-by label --max-distance 0.9 --rerank pool --lambda 0.5'
    )
    options = {"k": 4, "offset": 1, "filter": {"shelf": 1}, "group_by": "label", "max_distance": 0.9}
    hits = nearkin.Gallery.open("shop").search(id=IDS[0], rerank={"method": "pool", "lambda": 0.5}, **options)
    rows = [line.split()[:3] for line in cli(f"search shop {flags} --id", IDS[0]).out.splitlines()[1:]]
    assert rows == [[str(rank), hit.id, f"{hit.distance:.4f}"] for rank, hit in enumerate(hits, 2)]
    assert len(rows) == 4


def test_ids_stay_text_in_a_terminal(cli):
    nearkin.Gallery.open("shop").put(["[red]a\x1b[2J"], VECTORS[:1])
    assert r"[red]a\x1b[2J" in cli("search shop --id", IDS[0]).out


@pytest.mark.parametrize("format", ["landmarks", "trec"])
def test_written_rankings_score_as_the_gallery_does(cli, format):
    names = [f"q{index}" for index in range(len(QUERIES))]
    Path("names.txt").write_text("\n".join(names))
    Path("truth.json").write_text(
        json.dumps({name: IDS[20 * index :][:4] for index, name in enumerate(names)})
    )
    queries = "--queries queries.npy --query-ids names.txt"
    Path("ranking.txt").write_text(cli(f"search shop {queries} -k 240 --format {format}").out)
    scores = cli.run_json("evaluate --truth truth.json --ranking ranking.txt")["baseline"]["all"]
    assert scores == pytest.approx(
        cli.run_json(f"evaluate shop {queries} --truth truth.json")["reranked"]["all"]
    )
    assert [result["query"] for result in cli.run_json(f"search shop {queries}")["results"]] == names


def test_a_report_in_each_form(cli):
    line = "evaluate shop --truth labels.csv --k1 5 --k2 2 --lambda 0.4"
    expected = nearkin.evaluate("shop", "labels.csv", rerank={"k1": 5, "k2": 2, "lambda": 0.4})
    assert cli.run_json(line) == json.loads(expected.model_dump_json())
    assert f"{100 * expected.reranked['all']['map']:.2f}" in cli(line).out
    assert len([*csv.DictReader(cli(line, "--csv", "--per-query").out.splitlines())]) >= 240
    assert cli.run_json("evaluate shop --rerank none")["reranked"] is None


def test_without_a_path_it_is_the_sample(cli):
    result = cli("evaluate --json")
    report = json.loads(result.out)
    assert "bundled sample" in result.err
    assert report["reranked"]["all"]["map"] > report["baseline"]["all"]["map"] > 0.5


def test_tune(cli):
    line, before = "tune shop --rerank gallery --k1 9 --k2 4", cli.run_json("info shop")
    best = cli.run_json(line)["best"]
    assert f"{100 * best['score']:.2f}" in cli(line).out
    assert len(cli(line, "--csv").out.splitlines()) > 2
    assert cli.run_json("info shop") == before
    cli(line, "--apply")
    assert cli.run_json("info shop")["rerank"] == best["rerank"] != before["rerank"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("search shop", "one of --id"),
        ("search shop --id nobody", "nobody"),
        ("search shop --id a --vector queries.npy", "one of --id"),
        ("search shop --id a --box 1,1,2,2", "--box requires exactly one --image"),
        ("search shop --id a --filter shelf=1", "not JSON"),
        ("search shop --id a --json --format trec", "not both"),
        ("search shop --vector queries.npy -k 0", "k is 0"),
        ("search shop --vector queries.npy -k many", "-k"),
        ("search shop --vector queries.npy --k1 30", "nearkin build --k1"),
        ("search shop --vector queries.npy --lambda 7", "lambda is 7"),
        ("search shop --vector queries.npy --query-ids ids.txt", "240"),
        ("search shop --vector ids.txt", "ids.txt"),
        ("search shop --image ids.txt", "records no model"),
        ("evaluate shop --truth nothing.pkl", "nothing.pkl does not exist"),
        ("evaluate shop --protocol best", "best"),
        ("evaluate shop --json --csv", "not both"),
        ("evaluate vectors.npy", "truth"),
        ("tune vectors.npy --ids ids.txt --truth labels.csv --apply", "nearkin build"),
    ],
)
def test_errors(cli, line, cause):
    assert cause in cli.expect_error(line)
