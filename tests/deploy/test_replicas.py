"""Real replicas behind real nginx, with deploy/nginx.conf changed only in its addresses."""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from nearkin import limits
from nearkin.sample import get_sample_directory
from servers import open_client, run_server, wait_until

CONFIG = Path(__file__).parents[2] / "deploy" / "nginx.conf"
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
SEARCH = json.loads((get_sample_directory() / "search.json").read_text())
FLAGS = ("--allow-anonymous", "--api-key", "secret")

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


@contextmanager
def run_proxy(*urls, replacements=(), log_file=None):
    """Run nginx in front of the servers at `urls`, and yield a client of it."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    upstream = re.search("server replica:8000(.*;)", text := CONFIG.read_text())
    servers = "".join(f"server {url.removeprefix('http://')}{upstream[1]}" for url in urls)
    for old, new in [(upstream[0], servers), ("listen 8080;", f"listen 127.0.0.1:{port};"), *replacements]:
        assert text.count(old) == 1
        text = text.replace(old, new)
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as discarded_log:
        Path(directory).chmod(0o755)  # Under root, nginx's workers run as another user.
        config = Path(directory, "nginx.conf")
        config.write_text(text)
        command = [NGINX, "-p", directory, "-e", "stderr", "-c", config]
        process = subprocess.Popen(command, stderr=log_file or discarded_log)
        try:
            wait_until(lambda: Path(directory, "nginx.pid").exists() or process.poll() is not None)
            with open_client(f"http://127.0.0.1:{port}") as client:
                yield client
        finally:
            process.terminate()
            process.wait(30)


@pytest.fixture(scope="module")
def replica():
    with run_server(*FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(replica):
    with run_proxy(replica.url) as client:
        yield client


def get_worker_id(response):
    return response.headers.get("x-request-id", "").partition("-")[0]


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGKILL], ids=lambda signal_number: signal_number.name
)
def test_stopping_a_replica_under_load_fails_no_search(replica, signal_number):
    expected = replica.client.post("/search", json=SEARCH)
    assert len(expected.json()["hits"]) > 1
    responses, stop_requested = [], threading.Event()

    def send_searches(url):
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            while not stop_requested.is_set():
                responses.append(client.post("/search", json=SEARCH))

    with (
        run_server(*FLAGS) as stopped_replica,
        run_proxy(replica.url, stopped_replica.url) as proxy,
        ThreadPoolExecutor(8) as pool,
    ):
        name, (worker,) = get_worker_id(stopped_replica.client.get("/livez")), stopped_replica.workers
        clients = [pool.submit(send_searches, proxy.base_url) for _ in range(8)]
        try:
            wait_until(lambda: sum(get_worker_id(response) == name for response in responses) > 50)
            if signal_number == signal.SIGKILL:
                # Suspended first, so that it certainly dies with searches that nginx has sent to it.
                worker.suspend()
                count_when_suspended = len(responses)
                wait_until(lambda: len(responses) > count_when_suspended + 50)
            stopped_replica.process.send_signal(signal_number)
            if signal_number == signal.SIGKILL:
                worker.kill()
            assert stopped_replica.process.wait(90) == (
                0 if signal_number == signal.SIGTERM else -signal_number
            )
            count_when_stopped = len(responses)
            wait_until(lambda: len(responses) > count_when_stopped + 200)
        finally:
            stop_requested.set()
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        for client in clients:
            client.result()
    assert {(response.status_code, response.content) for response in responses} == {(200, expected.content)}


def test_same_origin_requests_pass_and_others_do_not(proxy):
    def get_status(host, origin, **extra_headers):
        return proxy.post(
            "/search", json=SEARCH, headers={"Host": host, "Origin": origin, **extra_headers}
        ).status_code

    assert proxy.get("/").headers["content-type"].startswith("text/html")
    assert get_status("127.0.0.1:8080", "http://127.0.0.1:8080") == 200
    assert get_status("localhost:8080", "http://localhost:8080") == 200
    assert get_status("localhost:8080", "http://localhost:9090") == 403
    assert get_status("search.example.com", "https://search.example.com") == 403
    assert (
        get_status("search.example.com", "https://search.example.com", Authorization="Bearer secret") == 200
    )


def test_ids_arrive_as_they_were_sent(proxy):
    id = proxy.post("/search", json=SEARCH).json()["hits"][0]["id"]
    assert "/" in id
    for path in (id, id.replace("/", "%2F")):
        assert proxy.get(f"/items/{path}").json()["id"] == id


def test_a_long_filter_passes_in_the_url(proxy):
    ids = [item["id"] for item in proxy.get("/items?limit=1000").json()["items"]]
    assert proxy.get("/items", params={"filter": json.dumps({"$id": {"in": ids}})}).json()["count"] == 900


def test_a_timed_out_request_is_not_repeated_and_its_url_is_not_logged(tmp_path):
    """The upstreams never answer. The timeouts are scaled down, and keep their order."""
    replacements = [
        ("read_timeout 1h", "read_timeout 200ms"),
        ("upstream_timeout 2m", "upstream_timeout 100ms"),
    ]
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
        (tmp_path / "log").open("w") as log_file,
    ):
        urls = [f"127.0.0.1:{upstream.getsockname()[1]}" for upstream in (first, second)]
        with run_proxy(*urls, replacements=replacements, log_file=log_file) as proxy:
            assert proxy.post("/search/batch?gallery=private-id", json={}, timeout=30).status_code == 504
        assert len(select.select([first, second], [], [], 0)[0]) == 1
    log = (tmp_path / "log").read_text()
    assert '"status":504' in log and "private-id" not in log


def test_large_bodies_pass_up_to_the_server_limits(proxy):
    batch = json.dumps({"queries": [SEARCH]}) + " " * 2 * limits.MIB
    response = proxy.post("/search/batch", content=batch, headers={"Content-Type": "application/json"})
    assert len(response.json()["results"]) == 1
    report = proxy.post(
        "/evaluate", files={"truth": (get_sample_directory() / "truth.csv").read_bytes()}
    ).json()
    assert report["baseline"]["all"]["queries"] == 100
    for limit in (limits.BODY_BYTES, limits.UPLOAD_BYTES):
        assert f"client_max_body_size {limit // limits.MIB}m;" in CONFIG.read_text()


def test_a_response_head_never_arrives_without_its_body(replica):
    """nginx does not retry once it has the head."""
    body = json.dumps(SEARCH).encode()
    head = b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    expected = replica.client.post("/search", json=SEARCH).content
    with socket.create_connection(("127.0.0.1", replica.client.base_url.port), timeout=60) as connection:
        for _ in range(500):
            connection.sendall(head + body)
            assert connection.recv(1 << 16).endswith(expected)
