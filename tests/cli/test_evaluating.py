import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import nearkin
from api.shop import IDS, LABELS, VECTORS
from gallery import test_whitening


def test_compare_in_each_format(cli):
    np.save("weak.npy", VECTORS[:, :6])
    line = (
        "compare vectors.npy weak.npy --ids ids.txt --truth labels.csv --k1 7 --k2 3 --rerank none --rerank"
    )
    rows = cli.run_json(line, "gallery lambda=0.5")["rows"]
    rerank = {"method": "gallery", "k1": 7, "k2": 3, "lambda": 0.5}
    expected = nearkin.evaluate(
        "weak.npy", "labels.csv", rerank=rerank, build={"ids": "ids.txt", "k1": 7, "k2": 3}
    )
    assert [row["name"] for row in rows] == ["vectors.npy"] * 2 + ["weak.npy"] * 2
    assert (rows[2]["scores"], rows[3]["scores"]) == (expected.baseline, expected.reranked)

    line, plain = "compare shop --rerank none --rerank default", rows[0]["scores"]["all"]["map"]
    for format, marker in (("text", "─"), ("markdown", "| --- |"), ("latex", r"\toprule")):
        out = cli(line, "--format", format).out
        assert marker in out and f"{100 * plain:.2f}" in out
    assert float(next(csv.DictReader(cli(line, "--csv").out.splitlines()))["map"]) == plain


def test_the_options_are_flags(cli):
    rows = (f"{id},{label if label else 'other'},{label // 5}" for id, label in zip(IDS, LABELS, strict=True))
    Path("odd.csv").write_text("\n".join(["photo,kind,category", *rows]))
    flags = "--truth odd.csv --id-column photo --label-column kind --no-label other --rerank none"
    expected = nearkin.evaluate("shop", "odd.csv", id_column="photo", label_column="kind", no_label="other")
    assert expected.baseline["all"]["queries"] == 232
    for gallery in ("shop", "vectors.npy --ids ids.txt"):
        assert json.loads(cli(f"evaluate {gallery} {flags} --json").out)["baseline"] == expected.baseline


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("evaluate shop --rerank none --rerank pool", "nearkin compare"),
        ("tune shop --rerank gallery --rerank pool", "nearkin compare"),
        ("evaluate --truth labels.csv --ranking a --ranking b", "--ranking is given 2 times"),
        ("evaluate shop --lambda 0.1 --lambda 0.5", "--lambda is given 2 times"),
        ("compare shop --rerank none,pool", "one method in each"),
        ("compare shop shop --name one", "1 names for 2 files"),
    ],
)
def test_a_repeated_flag_is_rejected(cli, line, cause):
    assert cause in cli.expect_error(line)


def test_build_suggests_fit_and_fit_prints_its_gain(cli):
    np.save("poses.npy", test_whitening.VECTORS)
    labels = "".join(f"{row},{label}\n" for row, label in enumerate(test_whitening.LABELS))
    Path("poses.csv").write_text("id,label\n" + labels)
    assert "`nearkin fit poses`" in cli("build poses.npy --metadata poses.csv --out poses").err
    assert re.fullmatch(r"mAP \d+\.\d before, \d+\.\d after\.\nApplied: .*\n", cli("fit poses").out)
    assert "nearkin fit" not in cli("build poses --out poses").err
    assert "fitted on the labels" in cli("evaluate poses").out
    assert cli("fit poses --reset").out == "The whitening was removed.\n"
    result = cli.run_json("fit poses --truth poses.csv")
    assert result["applied"] and result["map_before"] < 0.7 < 0.95 < result["map_after"]
