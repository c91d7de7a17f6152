"""The scores of Revisited Oxford and Paris' own evaluator, over HTTP and from the command line."""

import json

import pytest

from api.shop import assert_error, assert_ok, get_hit_ids
from cli.conftest import CommandRunner
from servers import run_server

TRUTHS = {"roxford5k_synthetic": "gnd_roxford5k.pkl", "paris_subset_dinov2": "gnd_paris_subset.pkl"}
POOL = {"method": "pool", "pool": 100, "k1": 20, "k2": 6, "lambda": 0.3}
# A report with re-ranking also has the plain scores.
cases = pytest.mark.parametrize(
    ("name", "rerank"), [*((name, POOL) for name in TRUTHS), ("paris_subset_dinov2", {"method": "none"})]
)


@pytest.fixture(scope="module")
def source_client(data):
    with run_server(*(data / f"revisited/{name}.mat" for name in TRUTHS), "--index", "Flat") as server:
        yield server.client


def assert_reference_scores(data, name, rerank, report):
    expected = json.loads((data / "expected.json").read_text())[f"revisited/{name}.mat"]
    sides = {"baseline": "none", "reranked": "pool=100" if rerank is POOL else None}
    for side, expected_name in sides.items():
        assert report[side] == (
            expected_name
            and {
                subset: {
                    score: value if score == "queries" else pytest.approx(value / 100, abs=1e-6)
                    for score, value in scores.items()
                }
                for subset, scores in expected[expected_name].items()
            }
        )


@cases
def test_over_http(data, source_client, name, rerank):
    files = {"truth": (TRUTHS[name], (data / "revisited" / TRUTHS[name]).read_bytes())}
    form = {"options": json.dumps({"rerank": rerank})}
    assert_reference_scores(
        data, name, rerank, assert_ok(source_client.post(f"/evaluate?gallery={name}", files=files, data=form))
    )


@cases
def test_from_the_command_line(data, monkeypatch, capfd, name, rerank):
    flags = [f"--{key.replace('method', 'rerank')}={value}" for key, value in rerank.items()]
    monkeypatch.chdir(data / "revisited")
    report = CommandRunner(monkeypatch, capfd).run_json(f"evaluate {name}.mat --truth {TRUTHS[name]}", *flags)
    assert_reference_scores(data, name, rerank, report)


def test_a_source_is_served_read_only(source_client):
    assert len(get_hit_ids(assert_ok(source_client.post("/search", json={"id": "0"})))) == 10
    assert_error(source_client.delete("/items/0"), 409, "nearkin build")
