import asyncio
import json
import select
import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest

from api.shop import (
    IDS,
    QUERIES,
    assert_error,
    assert_ok,
    build_shop,
    encode_npy,
    open_connection,
    read_response,
    suspend_processes,
)
from nearkin import Gallery, limits
from nearkin.models.search import SearchBody
from nearkin.server.monitoring import Metrics
from nearkin.server.workers.scheduler import SearchScheduler
from nearkin.store.filesystem import lock_directory
from servers import run_server, wait_until

BY_ID, VECTOR = {"id": IDS[0]}, QUERIES[0].tolist()
BODIES = [
    ("POST", "/search", "SEARCH_BODY_BYTES"),
    ("POST", "/search/batch", "BODY_BYTES"),
    ("POST", "/rerank", "BODY_BYTES"),
    ("PUT", "/items", "BODY_BYTES"),
    ("POST", "/items/delete", "BODY_BYTES"),
    ("POST", "/search/image", "IMAGE_BYTES"),
    ("POST", "/evaluate", "UPLOAD_BYTES"),
    ("POST", "/tune", "UPLOAD_BYTES"),
    ("POST", "/fit/truth", "UPLOAD_BYTES"),
]
SMALL_LIMITS = {
    "SEARCH_BODY_BYTES": 1000,
    "BODY_BYTES": 5000,
    "IMAGE_BYTES": 6000,
    "UPLOAD_BYTES": 7000,
    "QUEUED_BYTES": 9000,
    "QUEUED_SEARCHES": 4,
    "QUEUED_EVALUATIONS": 0,
    "BODY_SECONDS": 2,
}


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    """A server whose limits are quick to reach."""
    directory = tmp_path_factory.mktemp("limited")
    (directory / "sitecustomize.py").write_text(
        f"from nearkin import limits\nvars(limits).update({SMALL_LIMITS})\n"
    )
    with run_server(build_shop(directory / "shop"), env={"PYTHONPATH": str(directory)}) as server:
        server.gallery_directory = directory / "shop"
        yield server


def send_head(server, method, path, length, sent_bytes=b""):
    connection = open_connection(server)
    connection.putrequest(method, path)
    for name, value in {"Content-Length": length, **server.key_headers}.items():
        connection.putheader(name, value)
    connection.endheaders(sent_bytes)
    return connection


@pytest.mark.parametrize(("method", "path", "limit"), BODIES)
def test_a_large_body_is_rejected_before_it_is_sent(server, method, path, limit):
    limit = getattr(limits, limit)
    assert_error(read_response(send_head(server, method, path, limit + 1)), 413, f"{limit:,}")


@pytest.mark.parametrize(("method", "path", "limit"), BODIES)
def test_a_chunked_body_has_the_same_limit(limited_server, method, path, limit):
    start = b'--x\r\nContent-Disposition: form-data; name="truth"; filename="a"\r\n\r\n'
    is_form = limit in ("IMAGE_BYTES", "UPLOAD_BYTES")
    headers = {"content-type": "multipart/form-data; boundary=x" if is_form else "application/json"}
    chunks = iter([start, b" " * (SMALL_LIMITS[limit] + 1 - len(start))])
    assert_error(
        limited_server.client.request(method, path, content=chunks, headers=headers),
        413,
        f"{SMALL_LIMITS[limit]:,}",
    )


def test_a_chunked_body_at_the_limit_is_accepted(client):
    text = json.dumps(BY_ID).encode().rjust(limits.SEARCH_BODY_BYTES)
    assert len(assert_ok(client.post("/search", content=iter([text[:-3], text[-3:]])))["hits"]) == 10


def build_nested(key, depth):
    return {key: build_nested(key, depth - 1)} if depth > 1 else {"shelf": 1}


def build_put_body(**fields):
    return {"items": [{"id": "limit", "vector": VECTOR} | fields]}


@pytest.mark.parametrize(
    ("limit", "path", "body"),
    [
        ("K", "/search", lambda n: BY_ID | {"k": n}),
        ("K", "/search", lambda n: BY_ID | {"k": 10, "offset": n - 10}),
        ("K1", "/search", lambda n: BY_ID | {"rerank": {"method": "pool", "k1": n}}),
        ("POOL", "/search", lambda n: BY_ID | {"rerank": {"method": "pool", "pool": n}}),
        ("NESTING", "/search", lambda n: BY_ID | {"filter": build_nested("not", n)}),
        (
            "FILTER_TERMS",
            "/search",
            lambda n: BY_ID | {"filter": {f"{i}": {"exists": True} for i in range(n)}},
        ),
        ("FILTER_VALUES", "/search", lambda n: BY_ID | {"filter": {"shelf": {"in": [*range(n)]}}}),
        ("BATCH", "/search/batch", lambda n: {"queries": [BY_ID | {"k": 1}] * n}),
        (
            "BATCH_EXPLAINED",
            "/search/batch",
            lambda n: {"queries": [BY_ID | {"k": 50, "explain": True}] * -(-n // 50)},
        ),
        (
            "DIMENSION",
            "/rerank",
            lambda n: {"vector": [1] * n, "candidates": [{"id": "a", "vector": [1] * n}]},
        ),
        (
            "POOL",
            "/rerank",
            lambda n: {"vector": [1], "candidates": [{"id": f"{i}", "vector": [i + 1]} for i in range(n)]},
        ),
        ("ID_LENGTH", "/items", lambda n: build_put_body(id="x" * n)),
        ("METADATA_BYTES", "/items", lambda n: build_put_body(metadata={"a": "x" * (n - len('{"a":""}'))})),
        ("NESTING", "/items", lambda n: build_put_body(metadata=build_nested("a", n))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_inclusive(client, limit, path, body):
    limit, method = getattr(limits, limit), "PUT" if path == "/items" else "POST"
    assert_ok(client.request(method, path + "?gallery=live", json=body(limit)))
    assert_error(client.request(method, path + "?gallery=live", json=body(limit + 1)), 422, str(limit))


def test_other_limits(client):
    indices = range(limits.BATCH + 1)
    assert_error(client.post("/items/delete", json={"ids": [*map(str, indices)]}), 422, str(limits.BATCH))
    assert_error(
        client.put("/items", json={"items": [{"id": f"{i}"} for i in indices]}), 422, str(limits.BATCH)
    )
    assert_error(
        client.post("/search/batch", content=encode_npy(np.ones((len(indices), 16)))), 422, str(limits.BATCH)
    )
    many_hits = {"queries": [BY_ID | {"k": 200}] * (limits.BATCH_HITS // 200 + 1)}
    assert_error(client.post("/search/batch", json=many_hits), 422, str(limits.BATCH_HITS))
    assert_error(client.post("/search", content='{"filter": ' + "[" * 100_000), 422, "recursion limit")


def assert_overloaded(response):
    assert (assert_error(response, 429)["code"], response.headers["retry-after"]) == ("overloaded", "1")


def test_overload(limited_server):
    """No write can finish while the log is locked, so the queue fills whatever the timing."""
    connections = [open_connection(limited_server) for _ in range(20)]
    sockets, accepted_count = [connection.sock for connection in connections], SMALL_LIMITS["QUEUED_SEARCHES"]
    with lock_directory(next(limited_server.gallery_directory.glob("data-*"))):
        for connection in connections:
            connection.request("PUT", "/items", json.dumps(build_put_body()), limited_server.key_headers)
        wait_until(lambda: len(select.select(sockets, [], [], 0)[0]) >= len(connections) - accepted_count)
    rejections = [response for response in map(read_response, connections) if response.status_code != 200]
    assert len(rejections) == len(connections) - accepted_count
    for response in rejections:
        assert_overloaded(response)
    assert_ok(limited_server.client.put("/items", json=build_put_body()))


def test_job_overload(limited_server):
    connection = open_connection(limited_server)
    connection.request("POST", "/evaluate")
    (job,) = wait_until(lambda: limited_server.find_child_processes("nearkin-job"))
    with suspend_processes(job):
        assert_overloaded(limited_server.client.post("/evaluate"))
        assert_ok(limited_server.client.post("/search", json=BY_ID))
    assert_ok(read_response(connection))


def test_search_overload(tmp_path, monkeypatch):
    """Light searches cannot run before the loop's next iteration, nor heavy work before its release."""
    monkeypatch.setattr(limits, "QUEUED_SEARCHES", 4)
    snapshot = Gallery.open(build_shop(tmp_path / "shop", 24)).get_snapshot()
    scheduler, released = SearchScheduler(Metrics(tmp_path)), threading.Event()

    async def get_statuses(search_count, **options):
        searches = [scheduler.search(snapshot, SearchBody(**BY_ID, **options)) for _ in range(search_count)]
        outcomes = await asyncio.gather(*searches, return_exceptions=True)
        return [200 if isinstance(outcome, bytes) else outcome.status for outcome in outcomes]

    async def fill_queues():
        heavy_work = asyncio.gather(*(scheduler.run_in_thread(released.wait) for _ in range(4)))
        try:
            assert await get_statuses(2, group_by="label") == [429] * 2
            assert await get_statuses(20) == [200] * 4 + [429] * 16
        finally:
            released.set()
        await heavy_work
        assert await get_statuses(4, group_by="label") == await get_statuses(4) == [200] * 4

    asyncio.run(fill_queues())


def test_stalled_bodies_fill_the_queue_until_they_time_out(limited_server):
    def send_batch():
        return limited_server.client.post("/search/batch", content='{"queries": []}'.ljust(2000))

    stalled = [send_head(limited_server, "POST", "/search", 1000, b" " * 999) for _ in range(10)]
    wait_until(lambda: send_batch().status_code == 429)
    assert_ok(limited_server.client.post("/search", json=BY_ID))
    for connection in stalled:
        assert_error(read_response(connection), 408, "2 seconds")
    assert_ok(send_batch())


def test_an_oversized_head_is_rejected(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), 60) as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nx: ".ljust(limits.HEAD_BYTES + 1, b"x"))
        result = connection.makefile("rb").read()
    assert result.startswith(b"HTTP/1.1 400")
    assert f"{limits.HEAD_BYTES:,} bytes".encode() in result


def test_idle_connections_are_closed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from nearkin import limits\nlimits.IDLE_SECONDS = 1\n")
    with run_server(env={"PYTHONPATH": str(tmp_path)}) as server, ExitStack() as stack:
        address, idle_connections = ("127.0.0.1", server.client.base_url.port), []
        for sent_bytes in (
            b"",
            b"POST /sea",
            b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n",
        ):
            idle_connections.append(stack.enter_context(socket.create_connection(address, 20)))
            idle_connections[-1].sendall(sent_bytes)
        assert [connection.recv(100) for connection in idle_connections] == [b""] * 3
