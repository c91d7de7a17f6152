"""HTTP features that clients use: upgrade requests, pipelining, split writes and compressed bodies."""

import gzip
import json
import shutil
import socket
import subprocess

import pytest

from api.shop import IDS, QUERIES, TRUTH, assert_error, assert_ok, encode_npy
from nearkin import limits

SEARCH = json.dumps({"id": IDS[0], "k": 3}).encode()
UPGRADE_HEADERS = (
    b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
)
FRAMINGS = {
    "length": b"Content-Length: %d\r\n\r\n%b" % (len(SEARCH), SEARCH),
    "chunked": b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(SEARCH), SEARCH),
}
GZIP = {"content-encoding": "gzip"}


def send_raw(client, chunks):
    with socket.create_connection((client.base_url.host, client.base_url.port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for chunk in chunks:
            connection.sendall(chunk)
        return connection.makefile("rb").read()


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_an_upgrade_request_keeps_its_body_and_its_connection(client, framing, size):
    search = b"POST /search HTTP/1.1\r\nHost: localhost\r\n" + UPGRADE_HEADERS + FRAMINGS[framing]
    request_bytes = (
        search + b"GET /livez HTTP/1.1\r\nHost: localhost\r\n" + UPGRADE_HEADERS + b"\r\n" + search
    )
    request_bytes += b"GET /livez HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    responses = send_raw(
        client, [request_bytes[index : index + size] for index in range(0, len(request_bytes), size)]
    )
    assert responses.count(b"HTTP/1.1 ") == responses.count(b"HTTP/1.1 200") == 4
    assert responses.count(client.post("/search", content=SEARCH).content) == 2


def format_search(body, *headers):
    lines = [b"POST /search HTTP/1.1", b"Host: localhost", b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


@pytest.mark.parametrize("size", [1, 70, 10_000])
def test_pipelined_searches_are_answered_in_order(client, size):
    bodies = [json.dumps({"id": id, "k": 1}).encode() for id in (IDS[0], "unknown", IDS[50], IDS[100])]
    request_bytes = b"".join(map(format_search, bodies)) + format_search(SEARCH, b"Connection: close")
    chunks = [request_bytes[start : start + size] for start in range(0, len(request_bytes), size)]
    responses = send_raw(client, chunks).split(b"HTTP/1.1 ")[1:]
    assert [response[:3] for response in responses] == [b"200", b"404", b"200", b"200", b"200"]
    for body, response in zip([*bodies, SEARCH], responses, strict=True):
        assert b"unknown" in body or response.endswith(client.post("/search", content=body).content)


def test_a_search_has_the_same_response_with_and_without_asgi(client):
    direct, through_asgi = (
        client.post("/search", content=SEARCH),
        client.post("/search", content=iter([SEARCH])),
    )
    assert direct.content == through_asgi.content
    for name in ("content-type", "content-length", "x-content-type-options"):
        assert direct.headers[name] == through_asgi.headers[name]
    assert direct.headers.keys() == through_asgi.headers.keys() - {"vary"}


@pytest.mark.parametrize("host", [b"", b"Host: localhost\r\nHost: localhost\r\n"])
def test_a_search_needs_exactly_one_host_header(client, host):
    request_bytes = format_search(SEARCH).replace(b"Host: localhost\r\n", host)
    assert send_raw(client, [request_bytes]).startswith(b"HTTP/1.1 400")


def test_connect_is_rejected(client):
    assert send_raw(client, [b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"]).startswith(b"HTTP/1.1 400")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_with_http2(server):
    command = ["curl", "--http2", "--fail", "--noproxy", "*", f"{server.url}/search", "-d", SEARCH]
    process = subprocess.run(command, capture_output=True, check=True)
    assert process.stdout == server.client.post("/search", content=SEARCH).content


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/search", SEARCH),
        ("/search", SEARCH.rjust(limits.SEARCH_BODY_BYTES)),
        ("/search/batch", b'{"queries": [%b]}' % SEARCH.rjust(3 * limits.MIB)),
        ("/search/batch", encode_npy(QUERIES)),
    ],
    ids=["small", "at the limit", "large", "npy"],
)
def test_a_gzip_body_is_equivalent_to_its_content(client, path, body):
    expected, compressed = assert_ok(client.post(path, content=body)), gzip.compress(body)
    members = gzip.compress(body[:9]) + gzip.compress(body[9:])
    for content in (compressed, members, iter([compressed[:5], compressed[5:-3], compressed[-3:]])):
        assert assert_ok(client.post(path, content=content, headers=GZIP)) == expected


def test_a_gzip_form(client):
    request = client.build_request("POST", "/evaluate", files={"labels": ("truth.csv", TRUTH)})
    headers = GZIP | {"content-type": request.headers["content-type"]}
    response = client.post("/evaluate", content=gzip.compress(request.read()), headers=headers)
    assert_error(response, 422, "'labels' is not a known field")


@pytest.mark.parametrize(
    ("content", "encoding", "status", "cause"),
    [
        (gzip.compress(SEARCH.rjust(limits.SEARCH_BODY_BYTES + 1)), "gzip", 413, "1,048,576"),
        (gzip.compress(SEARCH)[:-1], "gzip", 400, "truncated"),
        (gzip.compress(SEARCH) + b"more", "gzip", 400, "cannot be decompressed"),
        (SEARCH, "gzip", 400, "cannot be decompressed"),
        (gzip.compress(b"") * limits.GZIP_MEMBERS + gzip.compress(SEARCH), "gzip", 413, "10,000 members"),
        (SEARCH, "br", 415, "'br'; send gzip"),
    ],
    ids=["too large", "truncated", "trailing", "plain", "empty members", "other"],
)
def test_invalid_compressed_bodies(client, content, encoding, status, cause):
    assert_error(
        client.post("/search", content=content, headers={"content-encoding": encoding}), status, cause
    )


@pytest.mark.parametrize("media_type", ["application/x-www-form-urlencoded", "text/plain", "", None])
def test_json_under_any_content_type(client, media_type):
    headers = {} if media_type is None else {"content-type": media_type}
    assert len(assert_ok(client.post("/search", content=SEARCH, headers=headers))["hits"]) == 3
    written = assert_ok(client.post("/items/delete?gallery=live", content=b'{"ids": []}', headers=headers))
    assert written["count"] == 0
