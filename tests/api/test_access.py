"""API keys, the generated key, origins and host names."""

import json
import re
import socket
import stat
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

import nearkin
from api.shop import IDS, QUERIES, TRUTH, assert_error, assert_ok, build_shop, read_log_events
from nearkin.errors import AccessError, NearkinError
from nearkin.local_keys import generate_key_file, read_local_key
from servers import run_nearkin, run_server, wait_until

SEARCH, ITEMS = {"id": IDS[0]}, {"items": [{"id": "new", "vector": QUERIES[0].tolist()}]}
WRITE_KEYS, READ_KEYS = ["first-writer", "second-writer", "filed-writer"], ["the-reader", "filed-reader"]
PROBE_PATHS = {"/livez", "/readyz", "/health"}
SHOP_ORIGIN = "https://shop.example"


@pytest.fixture(scope="module")
def keyed_server(tmp_path_factory):
    """A server with configured keys, which all come from environment variables."""
    directory = tmp_path_factory.mktemp("keyed")
    (directory / "write").write_text("#old-writer\n\n filed-writer \r\n")
    (directory / "read").write_text("filed-reader")
    env = {
        "NEARKIN_PATH": f"{build_shop(directory / 'secret')}:{build_shop(directory / 'other', 5)}",
        "NEARKIN_API_KEY": "first-writer second-writer",
        "NEARKIN_READ_ONLY_KEY": "the-reader",
        "NEARKIN_API_KEY_FILE": str(directory / "write"),
        "NEARKIN_READ_ONLY_KEY_FILE": str(directory / "read"),
    }
    with run_server(env=env) as server:
        yield server


def list_write_routes(client):
    paths = assert_ok(client.get("/openapi.json"))["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if method not in ("get", "post")]
    assert len(routes) > 6
    return [*routes, ("post", "/items/delete"), ("post", "/compact")]


def find_key_file(error):
    return Path(re.search(r"the key is in (\S+)", error["message"])[1])


@pytest.mark.parametrize("key", WRITE_KEYS + READ_KEYS)
@pytest.mark.parametrize(("header", "scheme"), [("api-key", ""), ("Authorization", "Bearer ")])
def test_permissions_of_each_kind_of_key(keyed_server, key, header, scheme):
    client, headers = keyed_server.client, {header: scheme + key}
    assert len(assert_ok(client.post("/search?gallery=other", json=SEARCH, headers=headers))["hits"]) == 4
    responses = [
        client.put("/items", json=ITEMS, headers=headers),
        client.delete("/items/new", headers=headers),
        client.post("/items/delete", json={"ids": []}, headers=headers),
    ]
    assert [response.status_code for response in responses] == [200 if key in WRITE_KEYS else 403] * 3
    assert assert_ok(client.get("/galleries", headers=headers))["may_write"] == (key in WRITE_KEYS)


def test_a_read_only_key_cannot_write(keyed_server):
    for method, path in list_write_routes(keyed_server.client):
        response = keyed_server.client.request(method, path, content="{", headers={"api-key": READ_KEYS[0]})
        assert_error(response, 403, "read-write")


def test_a_read_only_key_evaluates_but_cannot_apply_a_tuning(keyed_server):
    client = keyed_server.client
    request = {"headers": {"api-key": READ_KEYS[0]}, "files": {"truth": ("truth.csv", TRUTH)}}
    assert assert_ok(client.post("/evaluate", **request))["protocol"] == "labels"
    assert_error(client.post("/tune", data={"options": '{"apply": true}'}, **request), 403, "read-write")


@pytest.mark.parametrize(
    "headers",
    [{}, {"api-key": "first"}, {"api-key": "#old-writer"}, {"api-key": b"\xff"}, {"Authorization": "Bearer"}],
)
def test_with_configured_keys_only_the_probes_are_open(keyed_server, headers):
    client = keyed_server.client
    assert_error(client.post("/search", json=SEARCH, headers=headers), 401)
    for path, operations in assert_ok(client.get("/openapi.json"))["paths"].items():
        for method in operations if path not in PROBE_PATHS else ():
            response = client.request(method, path, headers=headers)
            assert_error(response, 401, "Authorization: Bearer")
            assert response.headers["www-authenticate"] == "Bearer"


def test_public_routes_reveal_nothing_about_the_galleries(keyed_server):
    client = keyed_server.client
    for path, status in {"/livez": "alive", "/readyz": "ready", "/health": "ok"}.items():
        assert assert_ok(client.get(path)) == {"status": status}
        assert client.head(path).status_code == 200
    assert not re.search(f"{IDS[0]}|secret", client.get("/openapi.json").text)
    assert IDS[0] in client.get("/openapi.json", headers={"api-key": READ_KEYS[0]}).text
    assert run_nearkin("health", keyed_server.url).stdout == "ok\n"
    assert "secret: ok" in run_nearkin("health", keyed_server.url, "--api-key", READ_KEYS[0]).stdout


def test_logs_contain_no_keys_vectors_or_ids(keyed_server):
    client, headers = keyed_server.client, {"api-key": WRITE_KEYS[0]}
    assert_ok(client.post("/search", json={"vector": [0.424242] * 16}, headers=headers))
    assert_error(client.post("/search", json={"vector": ["0.424242"]}, headers=headers), 422)
    assert_error(client.get("/galleries?key=mistaken-key", headers={"api-key": "mistaken-key"}), 401)
    response = client.get("/items/private-id", headers=headers | {"x-request-id": "trace.7"})
    assert assert_error(response, 404)["request_id"] == "trace.7"
    (line,) = wait_until(
        lambda: [line for line in read_log_events(keyed_server) if line.get("request_id") == "trace.7"]
    )
    assert (line["method"], line["route"], line["status"]) == ("GET", "/items/{id}", 404)
    assert not re.search("0.424242|writer|reader|mistaken|private-id", keyed_server.log)
    assert all(json.loads(line)["level"] for line in keyed_server.log.splitlines()[1:])


@pytest.mark.parametrize("request_id", ['a"b', "a" * 65, "a b"])
def test_an_unsafe_request_id_is_replaced(client, request_id):
    headers = {"x-request-id": request_id}
    for response in (
        client.get("/livez", headers=headers),
        client.post("/search", json=SEARCH, headers=headers),
    ):
        assert re.fullmatch(r"\w{8}-\d+", response.headers["x-request-id"])


def test_a_key_is_accepted_under_any_host_name(keyed_server):
    headers = {"api-key": READ_KEYS[0], "host": "any.example"}
    assert_ok(keyed_server.client.post("/search", json=SEARCH, headers=headers))


@pytest.mark.parametrize("headers", [{}, {"api-key": "of-an-earlier-run"}])
def test_without_configured_keys_local_reads_are_open_and_writes_need_the_generated_key(server, headers):
    client = server.anonymous_client
    assert_ok(client.post("/search", json=SEARCH, headers=headers))
    assert not assert_ok(client.get("/galleries", headers=headers))["may_write"]
    responses = [client.request(*route, content="{", headers=headers) for route in list_write_routes(client)]
    responses.append(client.post("/tune", data={"options": '{"apply": true}'}, headers=headers))
    (key_file,) = {find_key_file(assert_error(response, 401, "read-write")) for response in responses}
    assert key_file.read_text() == server.key_headers["api-key"] + "\n"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key_file, key_file.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_client_finds_the_generated_key(server, host):
    with nearkin.connect(server.url.replace("127.0.0.1", host), gallery="live") as gallery:
        gallery.put(["with-local-key"], QUERIES[:1])
        assert gallery.delete(["with-local-key"]) == 1


class RecordingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.received_headers.append(str(self.headers))
        self.send_error(404)

    def log_message(self, *_):
        pass


@contextmanager
def run_recording_server(port):
    """Run a server that is not nearkin, and yield its URL and the headers of the requests that it gets."""
    with HTTPServer(("127.0.0.1", port), RecordingHandler) as other_server:
        other_server.received_headers = []
        threading.Thread(target=other_server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{other_server.server_port}", other_server.received_headers
        finally:
            other_server.shutdown()


def test_the_generated_key_is_sent_to_no_other_server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with run_server(build_shop(tmp_path / "shop", 5), "--host", "0.0.0.0") as server:
        key, port = server.key_headers["api-key"], server.client.base_url.port
        key_file = find_key_file(assert_error(server.anonymous_client.post("/search", json=SEARCH), 401))
        assert "shop: ok" in run_nearkin("health", server.url).stdout
        assert IDS[1] in run_nearkin("search", server.url, "--id", IDS[0]).stdout
        with pytest.raises(AccessError):
            nearkin.connect(server.url, "an-explicit-key")
        gallery = nearkin.connect(server.url)
        with run_recording_server(0) as (url, beside_headers), pytest.raises(NearkinError):
            nearkin.connect(url)
        for process in (psutil.Process(server.process.pid), *server.workers):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.process.wait()
        wait_until(lambda: not is_listening(port))
    assert key_file.read_text().strip() == key
    with run_recording_server(port) as (_, successor_headers), pytest.raises(NearkinError):
        gallery.info()
    assert beside_headers and successor_headers and key not in str(beside_headers + successor_headers)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("has_home", [True, False])
def test_a_key_file_belongs_to_one_listener(tmp_path, monkeypatch, has_home):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("state" if has_home else "file")))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address) as connection:
            with generate_key_file(listener) as (key, path):
                assert read_local_key(connection) == key and path.is_relative_to(tmp_path)
                path.parent.chmod(0o755)
                assert read_local_key(connection) is None
                path.parent.chmod(0o700)
                # The same port on another address, as when `localhost` resolves to two.
                with (
                    suppress(OSError),
                    socket.create_server(("::1", address[1]), family=socket.AF_INET6),
                    socket.create_connection(("::1", address[1])) as other_connection,
                ):
                    assert read_local_key(other_connection) is None
            assert read_local_key(connection) is None and not path.exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "http://shop.example"},
        {"origin": f"{SHOP_ORIGIN}.other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "script"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"host": "127.0.0.1.rebound.example"},
        {"host": "localhost.rebound.example:8000"},
        {"host": "rebound.example", "api-key": "made-up"},
    ],
)
def test_other_origins_are_rejected_without_a_key(server, headers):
    client = server.anonymous_client
    for response in (
        client.post("/search", json=SEARCH, headers=headers),
        client.get(f"/items/{IDS[0]}", headers=headers),
        client.delete(f"/items/{IDS[0]}", headers=headers),
    ):
        assert_error(response, 403)
        assert "access-control-allow-origin" not in response.headers
    preflight = client.options("/items", headers=headers | {"access-control-request-method": "PUT"})
    assert preflight.is_client_error and "access-control-allow-origin" not in preflight.headers
    assert assert_ok(client.get("/health", headers=headers)).keys() == {"status"}
    assert IDS[0] not in client.get("/openapi.json", headers=headers).text


def test_a_cors_origin_reads_without_a_key_and_writes_with_one(server):
    client, headers = server.anonymous_client, {"origin": SHOP_ORIGIN, "sec-fetch-site": "cross-site"}
    preflight_headers = {"access-control-request-method": "PUT", "access-control-request-headers": "api-key"}
    responses = [
        client.options("/items", headers=headers | preflight_headers),
        client.post("/search", json=SEARCH, headers=headers),
        client.post("/search", json={"id": "unknown"}, headers=headers),
        client.put("/items?gallery=live", json={"items": []}, headers=headers),
        client.put("/items?gallery=live", json={"items": []}, headers=headers | server.key_headers),
    ]
    assert [response.status_code for response in responses] == [200, 200, 404, 401, 200]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {SHOP_ORIGIN}
    assert responses[0].headers["access-control-allow-headers"] == "api-key"
    assert "X-Request-Id" in responses[1].headers["access-control-expose-headers"]


def test_cors_is_off_by_default(keyed_server):
    client, headers = keyed_server.client, {"origin": SHOP_ORIGIN}
    responses = [
        client.options("/search", headers=headers | {"access-control-request-method": "POST"}),
        client.post("/search", json=SEARCH, headers=headers | {"api-key": READ_KEYS[0]}),
    ]
    assert [response.status_code for response in responses] == [401, 200]
    assert not any("access-control-allow-origin" in response.headers for response in responses)


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "nearkin", "a.b.svc", "Photos.example:443"])
def test_trusted_host_names(server, host):
    headers = {"host": host, "origin": f"https://{host}", "sec-fetch-site": "same-origin"}
    assert_ok(server.anonymous_client.post("/search", json=SEARCH, headers=headers))


@pytest.mark.parametrize(
    "header", ["Forwarded", "X-Forwarded-For", "X-Real-IP", "X-Forwarded-Host", "X-Forwarded-Proto", "Via"]
)
@pytest.mark.parametrize("value", ["127.0.0.1", ""])
def test_a_forwarded_request_is_not_local(server, header, value):
    client, headers = server.anonymous_client, {header: value}
    assert_error(client.post("/search", json=SEARCH, headers=headers), 401, "proxy")
    assert_error(client.post("/search", json=SEARCH, headers=headers | {"api-key": "made-up"}), 401, "proxy")
    assert assert_ok(client.get("/health", headers=headers)).keys() == {"status"}
    assert_ok(server.client.post("/search", json=SEARCH, headers=headers))


def test_allow_anonymous_opens_reads_only(tmp_path):
    env = {"NEARKIN_HOST": "0.0.0.0", "NEARKIN_ALLOW_ANONYMOUS": "1", "NEARKIN_API_KEY": ""}
    with run_server(build_shop(tmp_path, 5), env=env | {"NEARKIN_ACCESS_LOG": "0"}) as server:
        client = server.anonymous_client
        assert_ok(client.post("/search", json=SEARCH, headers={"x-real-ip": "::1"}))
        key_file = find_key_file(assert_error(client.put("/items", json=ITEMS), 401))
        assert_ok(server.client.put("/items", json=ITEMS))
        assert server.log.count(server.key_headers["api-key"]) == 1
        assert "request" not in [line["event"] for line in read_log_events(server)]
    assert not key_file.exists()
