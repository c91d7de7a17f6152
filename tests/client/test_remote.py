"""What only a client does: keys, splitting, retries, and galleries on the server."""

import base64
import http.client
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import nearkin
from api import shop
from api.shop import IDS, QUERIES, VECTORS
from client.conftest import KEY, READ_KEY
from nearkin.client.gallery import RemoteGallery
from nearkin.errors import (
    AccessError,
    ConflictError,
    InputError,
    NearkinError,
    NotFoundError,
    UnavailableError,
)
from servers import make_environment

ERROR_BODY = b'{"error": {"code": "%s", "message": "not now", "request_id": "1"}}'


class Relay(BaseHTTPRequestHandler):
    """Forwards requests to the real server, after the `faults` that a test has queued."""

    protocol_version = "HTTP/1.1"

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, body))
        self.server.proxy_authorization = self.headers.get("Proxy-Authorization")
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, tuple):
            status, headers, content = fault
        else:
            upstream = http.client.HTTPConnection(self.server.upstream)
            upstream.request(
                self.command, self.path.removeprefix("http://shop.internal"), body, dict(self.headers)
            )
            response = upstream.getresponse()
            status, content = response.status, response.read()
            headers = {"Content-Type": response.headers["Content-Type"]}
            upstream.close()
        if fault == "lose the reply":
            self.close_connection = True
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = forward_request
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


@pytest.fixture
def relay(server, copy_gallery, monkeypatch):
    """A relay with a `gallery` that is reached through it. `delays` lists the client's backoffs."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.upstream, relay.faults, relay.requests, relay.delays = server.url.partition("//")[2], [], [], []
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr("nearkin.client.transport.sleep", relay.delays.append)
        with nearkin.connect(
            f"127.0.0.1:{relay.server_port}", KEY, copy_gallery(), retries=2
        ) as relay.gallery:
            relay.requests.clear()
            yield relay
        relay.shutdown()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("nearkin.limits.BATCH", 5)


def test_large_calls_are_split_with_progress(relay, small_chunks):
    gallery, steps, names = relay.gallery, [], [f"new {n}" for n in range(12)]

    def record_progress(step, done, total):
        steps.append((done, total))

    gallery.put(names, QUERIES, progress=record_progress)
    results = gallery.search_batch(QUERIES, k=1, rerank="none", progress=record_progress)
    assert [hits[0].id for hits in results] == names
    assert gallery.patch(names, {"new": True}, progress=record_progress) == 12
    assert [item.id for item in gallery.items(filter={"new": True})] == names
    assert gallery.delete(names, progress=record_progress) == 12
    assert steps == [(5, 12), (10, 12), (12, 12)] * 4
    batches = [body for _, path, body in relay.requests if path.startswith("/search/batch")]
    assert batches == [shop.encode_npy(QUERIES[start : start + 5]) for start in (0, 5, 10)]


def test_chunks_stay_within_the_limits_on_bytes_and_hits(relay, monkeypatch):
    monkeypatch.setattr("nearkin.client.chunking.CHUNK_BYTES", 1000)
    monkeypatch.setattr("nearkin.limits.BATCH_EXPLAINED", 20)
    relay.gallery.put(IDS[:12], QUERIES, [{"text": "x" * 300}] * 12)
    assert len(relay.gallery.search_batch(QUERIES, k=5, explain=True)) == 12
    assert [method for method, _, _ in relay.requests if method != "GET"] == ["PUT"] * 6 + ["POST"] * 3


def test_a_split_write_is_validated_before_its_first_chunk(relay, small_chunks):
    gallery, vectors = relay.gallery, QUERIES.copy()
    vectors[11] = 0
    with pytest.raises(InputError, match="item 11 is a zero vector"):
        gallery.put(range(12), vectors)
    with pytest.raises(InputError, match="query 11 is a zero vector"):
        gallery.search_batch(vectors)
    for write in (gallery.delete, lambda ids: gallery.patch(ids, {"shelf": 9})):
        with pytest.raises(NotFoundError, match="nobody"):
            write([*IDS[:11], "nobody"])
    assert (len(gallery), gallery.count({"shelf": 9})) == (240, 0)


def test_a_split_write_that_fails_reports_its_progress(relay, small_chunks):
    relay.faults += [None, None, (507, {}, ERROR_BODY % b"no_space")]
    with pytest.raises(NearkinError, match="first 5 items are written"):
        relay.gallery.delete(IDS[:12], missing_ok=True)
    assert len(relay.gallery) == 235


@pytest.mark.parametrize(("status", "code"), [(429, b"overloaded"), (503, b"unavailable")])
def test_retry_after_is_honoured_for_any_call(relay, status, code):
    relay.faults += [(status, {"Retry-After": "3"}, ERROR_BODY % code)] * 2
    assert relay.gallery.delete(IDS[0]) == 1
    assert [3 <= delay <= 3.6 for delay in relay.delays] == [True, True]
    relay.faults += [(status, {"Retry-After": "3"}, ERROR_BODY % code)] * 3
    with pytest.raises(UnavailableError, match="not now"):
        relay.gallery.delete(IDS[1])
    assert IDS[1] in relay.gallery


@pytest.mark.parametrize("fault", ["lose the reply", (502, {}, b"<html>Bad Gateway</html>")])
def test_only_idempotent_calls_are_retried(relay, fault):
    gallery = relay.gallery
    for call in (lambda: gallery.search(QUERIES[0]), lambda: gallery.put(["new"], QUERIES[:1])):
        relay.faults.append(fault)
        relay.requests.clear()
        call()
        assert len(relay.requests) == 2
    for call in (
        lambda: gallery.delete(IDS[0]),
        lambda: gallery.patch(filter={"shelf": 0}, metadata={"a": 1}),
    ):
        relay.faults.append(fault)
        relay.requests.clear()
        with pytest.raises(UnavailableError, match="may have been made"):
            call()
        assert len(relay.requests) == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((503, {"Retry-After": "1"}, ERROR_BODY % b"damaged"), "not now"),
        ((429, {"Retry-After": "86400"}, ERROR_BODY % b"overloaded"), "not now"),
        ((200, {}, b"<html>Welcome</html>"), "answered 200 OK, which is no nearkin reply"),
        ((307, {"Location": "/elsewhere"}, b""), "redirects to '/elsewhere'"),
    ],
)
def test_other_replies_end_the_call_at_once(relay, fault, cause):
    relay.faults.append(fault)
    with pytest.raises(NearkinError, match=cause):
        relay.gallery.search(QUERIES[0])
    assert (len(relay.requests), relay.delays) == (1, [])


@pytest.mark.parametrize(
    "last_fault", [(503, {}, ERROR_BODY % b"unavailable"), (507, {}, ERROR_BODY % b"no_space")]
)
def test_a_failed_retry_reports_that_an_earlier_attempt_may_have_been_applied(relay, last_fault):
    relay.faults += ["lose the reply", last_fault, last_fault]
    with pytest.raises(NearkinError, match="not now; the change may have been made"):
        relay.gallery.put(["new"], QUERIES[:1])
    relay.faults[:] = ["lose the reply", last_fault, last_fault]
    with pytest.raises(NearkinError, match=r"not now$"):
        relay.gallery.search(QUERIES[0])
    relay.faults.clear()
    assert "new" in relay.gallery


def test_the_connect_timeout_does_not_apply_to_an_upload(relay, monkeypatch):
    monkeypatch.setattr("nearkin.client.connections.CONNECT_TIMEOUT_SECONDS", 7)
    relay.gallery.close()
    uploads, send = [], http.client.HTTPConnection.send

    def record_upload(connection, data):
        if connection.port == relay.server_port:
            uploads.append((connection.sock.gettimeout(), len(data)))
        send(connection, data)

    monkeypatch.setattr(http.client.HTTPConnection, "send", record_upload)
    relay.gallery.put(IDS[:10], QUERIES[:10], [{"text": "x" * 60_000}] * 10)
    timeouts, sizes = zip(*uploads, strict=True)
    # A socket's timeout bounds a whole `sendall`, so a slow upload succeeds only in small blocks.
    assert set(timeouts) == {300} and max(sizes) <= 65_536 and sum(sizes) > 600_000


@pytest.fixture
def set_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return partial(monkeypatch.setenv, "HTTP_PROXY")


def test_a_refused_proxy_connection_sent_nothing_and_is_retried(relay, set_proxy):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        set_proxy(f"127.0.0.1:{closed_port.getsockname()[1]}")
        with pytest.raises(UnavailableError, match=r"through the proxy.*refused\)$"):
            RemoteGallery.create("http://shop.internal", "new", 2)
    assert len(relay.delays) == 5


def test_the_proxy_of_the_environment(relay, server, set_proxy):
    set_proxy(f"me%40corp:p%3Ass%2F%C3%A9@127.0.0.1:{relay.server_port}")
    nearkin.connect(server.url, KEY, "shop")
    assert nearkin.connect("http://shop.internal", KEY, "shop").name == "shop"
    assert [path for _, path, _ in relay.requests] == ["http://shop.internal/galleries/shop"]
    assert relay.proxy_authorization == f"Basic {base64.b64encode('me@corp:p:ss/é'.encode()).decode()}"


def test_a_server_that_is_down_or_does_not_answer():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"no server answers at {url}"):
            nearkin.connect(url, retries=0)
        listener.listen()
        with pytest.raises(UnavailableError, match=r"did not answer within 0\.05 s"):
            nearkin.connect(url, timeout=0.05)


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "http://localhost:port", "http://me:secret@localhost"]
)
def test_invalid_urls(url):
    with pytest.raises(InputError, match="invalid url") as exc_info:
        nearkin.connect(url)
    assert "secret" not in str(exc_info.value)


def test_keys(server):
    for key, cause in ((None, "requires an API key"), ("wrong", "not valid")):
        with pytest.raises(AccessError, match=cause):
            nearkin.connect(server.url, key, "shop")
    reader = nearkin.connect(f"{server.url}/?gallery=shop", f"{READ_KEY}\n")
    assert READ_KEY not in repr(reader) and len(reader) == 240
    with pytest.raises(AccessError, match="read-write"):
        reader.delete(IDS[0])


def test_creating_aliasing_and_dropping(server, root):
    first, second = (RemoteGallery.create(server.url, name, 2, api_key=KEY, metric="l2") for name in "ab")
    with pytest.raises(ConflictError):
        RemoteGallery.create(server.url, "a", 2, api_key=KEY)
    second.put(["x"], [[3, 4]])
    first.alias("default")
    default = nearkin.connect(server.url, KEY)
    assert len(default) == 0
    second.alias("default")
    assert default.search([0, 0], rerank="none")[0].id == "x"
    with pytest.raises(InputError, match="gallery=NAME"):
        default.drop()
    first.drop()
    assert not (root / "a").exists()


def test_a_split_write_is_whole_in_each_gallery_across_an_alias_switch(server, root, small_chunks):
    first, second = (RemoteGallery.create(server.url, name, 16, api_key=KEY) for name in ("first", "second"))
    first.alias("bulk")
    gallery = nearkin.connect(server.url, KEY, "bulk")
    gallery.put(IDS[:12], QUERIES, progress=lambda *_: second.alias("bulk"))
    assert (len(first), len(second), gallery.info().name) == (12, 12, "second")


def get_first_hit(gallery, query):
    return gallery.search(query, rerank="none")[0].id


def test_a_client_may_be_shared_by_threads_or_pickled(server):
    gallery = nearkin.connect(server.url, KEY, "shop")
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(get_first_hit, [gallery] * 80, VECTORS)) == IDS[:80]
    assert len(pickle.loads(pickle.dumps(gallery))) == 240


def test_forked_processes_do_not_get_each_others_replies(server):
    program = f"""if True:
        import os, nearkin
        gallery = nearkin.connect({server.url!r}, {KEY!r}, "shop", timeout=20, retries=0)
        child = os.fork()
        id = {IDS[:2]!r}[bool(child)]
        assert all(gallery.get(id).id == id for _ in range(100))
        assert not child or os.wait()[1] == 0"""
    subprocess.run([sys.executable, "-c", program], check=True, env=make_environment())


def test_neither_numba_nor_faiss_is_loaded(server, tmp_path):
    program = f"""if True:
        import sys, nearkin
        gallery = nearkin.connect({server.url!r}, {KEY!r}, "shop")
        gallery.search(id={IDS[0]!r}, rerank=nearkin.Rerank("pool"), explain=True)
        gallery.identify(id={IDS[0]!r}), gallery.export({str(tmp_path / "a.npz")!r})
        print(sorted({{"numba", "faiss", "scipy", "pandas", "fastapi"}} & sys.modules.keys()))"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=make_environment()
    )
    assert result.stdout == "[]\n", result.stderr
    assert np.load(tmp_path / "a.npz")["ids"].tolist() == IDS
