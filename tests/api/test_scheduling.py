"""Searches that run together, and heavy requests beside light ones."""

import asyncio
import base64
import json
import select
import threading
from urllib.parse import urlencode

import numpy as np
import pytest

from api.shop import (
    IDS,
    QUERIES,
    VECTORS,
    assert_error,
    assert_ok,
    encode_npy,
    get_logged_status,
    open_connection,
    read_metrics,
    send_concurrently,
)
from nearkin import limits
from nearkin.server.workers.gallery_jobs import GalleryJob, JobQueue
from servers import wait_until

SLOW = {"rerank": {"method": "pool", "pool": limits.POOL, "k1": limits.K1}}
INVALID_SEARCHES = [
    ({"id": "x"}, 404),
    ({"vector": [0] * 16}, 422),
    ({"vector": [1]}, 422),
    ({"vector": "?"}, 422),
    ({"vector": [1] * 16, "filter": {"shelf": True}}, 422),  # In Python, True equals the valid value 1.
]


def build_varied_bodies():
    bodies = []
    for index, query in enumerate(QUERIES[:3]):
        vector, encoded = query.tolist(), base64.b64encode(query).decode()
        bodies += [{"vector": vector}, {"vector": encoded}, {"id": IDS[index]}, {"vector": vector, "k": 3}]
        bodies += [{"vector": vector, "filter": {"shelf": value}} for value in (1, 2)]
        bodies += [{"ids": IDS[: index + 1]}, {"vector": vector, "unlike": [IDS[9]]}]
    return bodies


def has_same_hits(response, expected):
    return len(response["hits"]) == len(expected["hits"]) and all(
        (hit["id"], hit["distance"]) == (other["id"], pytest.approx(other["distance"], abs=1e-5))
        for hit, other in zip(response["hits"], expected["hits"], strict=True)
    )


def test_batched_searches_succeed_and_fail_independently(server):
    bodies = build_varied_bodies()
    responses = send_concurrently(server, "/search", bodies + [body for body, _ in INVALID_SEARCHES])
    for body, response in zip(bodies, responses, strict=False):
        assert has_same_hits(assert_ok(response), assert_ok(server.client.post("/search", json=body))), body
    for (body, status), response in zip(INVALID_SEARCHES, responses[len(bodies) :], strict=True):
        assert_error(
            response, status, assert_error(server.client.post("/search", json=body), status)["message"]
        )


def test_a_long_batch_keeps_its_order_and_names_its_invalid_query(client):
    bodies = build_varied_bodies()
    expected = [assert_ok(client.post("/search", json=body)) for body in bodies]
    results = assert_ok(client.post("/search/batch", json={"queries": bodies * 15}))["results"]
    assert len(results) == 15 * len(bodies) and all(map(has_same_hits, results, expected * 15, strict=False))
    for body, status in [*INVALID_SEARCHES, ({"id": IDS[0], "filter": {"shelves": 1}}, 422)]:
        response = client.post("/search/batch", json={"queries": [*bodies * 15, body, {"id": "y"}]})
        assert_error(response, status, f"query {len(results)}: ")


def count_searches(client):
    return read_metrics(client)["nearkin_stage_seconds_count", "first_stage"]


def test_batches_yield_to_searches_and_stop_on_disconnect(server, client):
    before, body = count_searches(client), encode_npy(np.tile(VECTORS, (17, 1)))
    connections = [open_connection(server) for _ in range(12)]
    for index, connection in enumerate(connections):
        path = "/search/batch?" + urlencode({"options": json.dumps(SLOW | {"k": 1})})
        connection.request("POST", path, body, {"x-request-id": f"batch-{index}"})
    wait_until(lambda: count_searches(client) > before)
    assert_ok(client.post("/search", json={"id": IDS[0], "group_by": "label"}))
    assert_ok(client.post("/search/batch", json={"queries": [{"id": IDS[0]}]}))
    assert not select.select([connection.sock for connection in connections], [], [], 0)[0]
    for connection in connections:
        connection.close()
    assert {get_logged_status(server, f"batch-{index}") for index in range(12)} == {499}
    assert count_searches(client) - before < 17 * len(VECTORS)


def test_a_large_response_is_generated_only_as_fast_as_it_is_read(server, client):
    item = {"id": "large-metadata", "vector": QUERIES[5].tolist(), "metadata": {"text": "x" * 60_000}}
    assert_ok(client.put("/items?gallery=live", json={"items": [item]}))
    options = {"k": 100, "filter": {"$id": "large-metadata"}}
    path = "/search/batch?" + urlencode({"gallery": "live", "options": json.dumps(options)})
    response = client.post(path, content=encode_npy(VECTORS))
    assert response.headers["transfer-encoding"] == "chunked"
    assert [result["hits"][0]["metadata"] for result in assert_ok(response)["results"]] == [
        item["metadata"]
    ] * 240

    before, connection = count_searches(client), open_connection(server)
    connection.request("POST", path, encode_npy(np.tile(VECTORS, (17, 1))), {"x-request-id": "unread"})
    with connection.getresponse() as unread:
        assert unread.read(12) == b'{"results":['
        assert_ok(client.post("/search/batch?gallery=live", content=encode_npy(VECTORS)))
    connection.close()
    get_logged_status(server, "unread")
    assert count_searches(client) - before < 1000
    assert_ok(client.delete("/items/large-metadata?gallery=live"))


def test_a_cancelled_job_in_a_thread_stops_at_its_next_progress_report():
    steps, started, cancelled, finished = [], threading.Event(), threading.Event(), threading.Event()

    def count_steps(gallery, progress):
        try:
            for step in range(10):
                progress("Counting", step, 10)
                steps.append(step)
                started.set()
                cancelled.wait(60)
        finally:
            finished.set()

    async def start_and_cancel():
        job = GalleryJob(count_steps)
        task = JobQueue("jobs").start_job(job, lambda: job.run_in_thread(None))
        await asyncio.to_thread(started.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(start_and_cancel())
    assert finished.wait(60) and steps == [0]
