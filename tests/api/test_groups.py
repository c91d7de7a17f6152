"""The routes that identify, cluster and find duplicates return what the Python calls do."""

import base64
import json
from dataclasses import asdict

import pytest

from api import shop
from api.shop import assert_error, assert_ok
from nearkin import Gallery


@pytest.mark.parametrize(
    "body",
    [
        {"vector": shop.QUERIES[0].tolist()},
        {"vectors": shop.VECTORS[:3].tolist(), "ids": [shop.IDS[3]], "unlike": [shop.IDS[9]], "camera": 1},
        {"id": shop.IDS[50], "by": "shelf", "k": 2, "false_alarm_rate": 0.5},
        {"id": shop.IDS[50], "filter": {"shelf": 1}},
    ],
)
def test_identify(client, gallery_directory, body):
    expected = asdict(Gallery.open(gallery_directory / "shop").identify(**body))
    # The first request calibrates in a thread, and the second is answered on the event loop.
    assert [assert_ok(client.post("/identify", json=body)) for _ in range(2)] == [expected] * 2


def test_identify_batch(client):
    vectors = shop.QUERIES[:3].tolist()
    expected = [assert_ok(client.post("/identify", json={"vector": vector, "k": 2})) for vector in vectors]
    assert assert_ok(client.post("/identify/batch", json={"vectors": vectors, "k": 2})) == {
        "results": expected
    }
    assert_error(client.post("/identify/batch", json={"vectors": [vectors[0], [1.0]]}), 422, "query 1")


def test_enrolled_and_unenrolled_queries(client):
    known = assert_ok(
        client.post("/identify", json={"vector": base64.b64encode(shop.VECTORS[9].tobytes()).decode()})
    )
    assert (known["identity"], known["candidates"][0]["hits"][0]["id"]) == ("g1", shop.IDS[9])
    assert assert_ok(client.post("/identify", json={"ids": shop.IDS[8:16]}))["identity"] is None
    assert (
        assert_ok(client.post("/identify?gallery=blank", json={"vector": [1, 2, 3, 4]}))["candidates"] == []
    )


@pytest.mark.parametrize(
    ("job", "body"),
    [
        ("cluster", {}),
        ("cluster", {"resolution": 2, "filter": {"shelf": 0}}),
        ("cluster", {"seed_by": "label"}),
        ("duplicates", {"max_distance": 0.15}),
    ],
)
def test_jobs(client, gallery_directory, job, body):
    expected = asdict(getattr(Gallery.open(gallery_directory / "shop"), job)(**body))
    assert len(expected["clusters"]) > 5
    assert assert_ok(client.post(f"/{job}", json=body)) == expected
    *progress_lines, last = client.post(
        f"/{job}", json=body, headers={"Accept": "application/x-ndjson"}
    ).text.splitlines()
    assert json.loads(last) == {"result": expected}
    assert all("progress" in json.loads(line) for line in progress_lines)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("identify", {}, "a query has"),
        ("identify", {"id": shop.IDS[0], "false_alarm_rate": 1}, "false_alarm_rate"),
        ("identify", {"id": shop.IDS[0], "by": "lable"}, "label"),
        ("cluster", {"resolution": -1}, "resolution"),
        ("duplicates", {"filter": {"shelf": {"near": 1}}}, "near"),
    ],
)
def test_invalid_requests(client, route, body, cause):
    assert_error(client.post(f"/{route}", json=body), 422, cause)
