import errno
import json
import os
import shutil
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from api.shop import (
    IDS,
    QUERIES,
    VECTORS,
    assert_error,
    assert_ok,
    assert_searches_succeed,
    build_shop,
    get_hit_ids,
    open_connection,
    read_log_events,
    read_metrics,
    read_response,
)
from nearkin import Gallery
from nearkin.store.filesystem import lock_directory
from servers import run_nearkin, run_server, wait_until

BY_ID, ITEMS = {"id": IDS[0]}, {"items": [{"id": "new", "vector": QUERIES[0].tolist()}]}


def get_info(client, name):
    return next(info for info in assert_ok(client.get("/galleries"))["galleries"] if info["name"] == name)


def get_status(client):
    return client.get("/health").json()["status"]


def test_new_versions_are_loaded_without_a_failed_request(
    server, worker_clients, gallery_directory, tmp_path
):
    Gallery.open(gallery_directory / "rebuilt").backup(tmp_path)
    with assert_searches_succeed(server, "rebuilt"):
        for size in (100, 240, 50):
            if size == 240:
                Gallery.open(tmp_path).backup(gallery_directory / "rebuilt", overwrite=True)
            else:
                build_shop(gallery_directory / "rebuilt", size, overwrite=True)
            for client in worker_clients:
                wait_until(lambda client=client, size=size: get_info(client, "rebuilt")["size"] == size)
        for settings in ({"lambda": 0.9}, {"k1": 4, "k2": 2}):
            Gallery.open(gallery_directory / "rebuilt").set_defaults(settings, "asked for")
            for client in worker_clients:
                wait_until(lambda c=client, s=settings: get_info(c, "rebuilt")["rerank"].items() >= s.items())


def test_automatic_compaction_erases_deleted_data(server, client, gallery_directory):
    def has_erased_data():
        return (
            subprocess.run(["grep", "-rqs", "erased-person", gallery_directory / "compacted"]).returncode == 0
        )

    def put(id, vector, **fields):
        assert_ok(
            client.put("/items?gallery=compacted", json={"items": [{"id": id, "vector": vector, **fields}]})
        )

    put("erased", QUERIES[0].tolist(), metadata={"name": "erased-person"})
    assert_ok(client.delete("/items/erased?gallery=compacted"))
    assert has_erased_data()
    put_count = 0
    with assert_searches_succeed(server, "compacted"):

        def put_and_check_compacted():
            nonlocal put_count
            put(f"more/{put_count}", (VECTORS[put_count % 240] + put_count / 1000).tolist())
            put_count += 1
            return get_info(client, "compacted")["pending_changes"] < put_count

        wait_until(put_and_check_compacted, 120)
    wait_until(lambda: not has_erased_data())
    items = assert_ok(client.get("/items?gallery=compacted&limit=4096"))["items"]
    assert [item["id"] for item in items] == IDS + [f"more/{number}" for number in range(put_count)]


def test_metrics_are_summed_across_workers(worker_clients):
    before = read_metrics(worker_clients[0])
    for client in [worker_clients[0]] * 3 + [worker_clients[1]] * 4:
        assert_ok(client.post("/search", json=BY_ID))
    assert_error(worker_clients[1].post("/search", json={"id": "x"}), 404)
    for client in reversed(worker_clients):
        added = (current := read_metrics(client)) - before
        assert added["nearkin_request_seconds_count", "/search", "200", "POST"] == 7
        assert added["nearkin_request_seconds_count", "/search", "404", "POST"] == 1
        for stage in ("parse", "first_stage", "rerank"):
            assert added["nearkin_stage_seconds_count", stage] == 7
            assert added["nearkin_stage_seconds_sum", stage] > 0
        assert current["nearkin_gallery_size", "shop"] == 240


@pytest.fixture(scope="module")
def damageable_server(tmp_path_factory):
    """A server whose gallery the tests damage and rebuild."""
    gallery_directory = build_shop(tmp_path_factory.mktemp("damageable") / "shop")
    with run_server(gallery_directory) as server:
        yield server, gallery_directory


def corrupt_vectors(gallery_directory):
    (path,) = gallery_directory.glob("data-*/vectors.npy")
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"junk")
    return path


def rebuild_gallery(server, gallery_directory):
    build_shop(gallery_directory, overwrite=True)
    wait_until(lambda: get_status(server.client) == "ok")
    assert_ok(server.client.get("/readyz"))
    assert len(get_hit_ids(assert_ok(server.client.post("/search", json=BY_ID)))) == 10


def test_a_damaged_new_version_leaves_the_old_one_serving(damageable_server, tmp_path):
    server, gallery_directory = damageable_server
    generation = corrupt_vectors(build_shop(tmp_path, 50)).parent
    with assert_searches_succeed(server, "shop"):
        generation.rename(gallery_directory / generation.name)
        (tmp_path / "manifest.json").replace(gallery_directory / "manifest.json")
        wait_until(lambda: get_status(server.client) == "degraded")
    (gallery,) = assert_ok(server.client.get("/health"))["galleries"]
    assert gallery["size"] == 240 and "vectors.npy does not match its checksum" in gallery["problem"]
    assert_ok(server.client.get("/readyz"))
    assert_error(server.client.put("/items", json=ITEMS), 503, "repaired")
    rebuild_gallery(server, gallery_directory)


def test_no_request_is_answered_from_a_corrupted_file(damageable_server):
    server, gallery_directory = damageable_server
    corrupt_vectors(gallery_directory)
    wait_until(lambda: get_status(server.client) == "failing")
    assert [server.client.get(path).status_code for path in ("/livez", "/readyz", "/health")] == [
        200,
        503,
        503,
    ]
    for response in (server.client.post("/search", json=BY_ID), server.client.get(f"/items/{IDS[0]}")):
        assert assert_error(response, 503, "vectors.npy")["code"] == "damaged"
        assert response.headers["retry-after"]
    health = run_nearkin("health", server.url, check=False)
    assert health.returncode == 1 and "vectors.npy" in health.stdout
    rebuild_gallery(server, gallery_directory)


def test_a_gallery_that_is_removed_fails_the_health_check(damageable_server):
    server, gallery_directory = damageable_server
    shutil.rmtree(gallery_directory)
    wait_until(lambda: get_status(server.client) == "failing")
    assert server.client.get("/readyz").status_code == server.client.get("/health").status_code == 503
    flags = read_metrics(server.client)
    assert [flags["nearkin_gallery_status", name, "shop"] for name in ("failing", "ok")] == [1, 0]
    assert_error(server.client.put("/items", json=ITEMS), 503)
    rebuild_gallery(server, gallery_directory)


def test_a_worker_that_dies_is_replaced(damageable_server):
    server, _ = damageable_server
    assert_ok(server.client.put("/items", json=ITEMS))
    (worker,) = server.workers
    worker.kill()
    wait_until(lambda: set(server.workers) - {worker})
    assert assert_ok(server.client.get("/items/new"))["id"] == "new"
    assert any(f"[{worker.pid}] died" in line["event"] for line in read_log_events(server))


def is_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.client.base_url.port)) == errno.ECONNREFUSED


def test_a_worker_whose_event_loop_is_stuck_is_replaced(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, time\nfrom nearkin import limits\nlimits.STUCK_SECONDS = 3\n"
        "signal.signal(signal.SIGUSR1, lambda *_: time.sleep(600))\n"
    )
    with run_server(env={"PYTHONPATH": str(tmp_path)}) as server:
        (worker,) = server.workers
        worker.send_signal(signal.SIGUSR1)
        wait_until(lambda: has_exited(worker))
        assert f"[{worker.pid}] is stuck" in server.log
        # The client's own connection was to the worker that has exited.
        assert_ok(httpx.get(server.client.base_url.join("/galleries"), timeout=120))


def test_sigterm_finishes_the_requests_in_flight(tmp_path):
    (source_directory := tmp_path / "scratch").mkdir()
    gallery_directory = build_shop(tmp_path / "shop")
    with run_server(gallery_directory, env={"TMPDIR": str(source_directory)}) as server:
        write, search, idle = (open_connection(server) for _ in range(3))
        with lock_directory(next(gallery_directory.glob("data-*"))):
            write.request("PUT", "/items", json.dumps(ITEMS), server.key_headers)
            search.request("POST", "/search", " ", {"Content-Length": 1 + len(json.dumps(BY_ID))})
            idle.request("GET", "/livez")
            assert_ok(read_response(idle))
            server.process.send_signal(signal.SIGTERM)
            assert idle.sock.recv(1) == b""
            wait_until(lambda: is_closed(server))
            search.send(json.dumps(BY_ID).encode())
            assert len(get_hit_ids(assert_ok(read_response(search)))) == 10
        assert assert_ok(read_response(write)) == {"count": 1, "size": 241}
        assert server.process.wait(60) == 0
    assert "new" in Gallery.open(gallery_directory)
    assert not any(source_directory.iterdir())


def test_a_read_only_volume_serves_and_no_worker_outlives_its_supervisor(tmp_path):
    gallery_directory = build_shop(tmp_path / "shop")
    Gallery.open(gallery_directory).put(["pending"], QUERIES[:1])
    launcher = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', gallery_directory]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a directory read-only")
    with run_server(gallery_directory, launcher=launcher, env={"TMPDIR": str(tmp_path)}) as server:
        assert_ok(server.client.post("/search", json={"id": "pending"}))
        for response in (server.client.put("/items", json=ITEMS), server.client.delete("/items/pending")):
            assert assert_error(response, 409, "read-only")["code"] == "read_only"
        assert get_status(server.client) == "ok"
        (worker,) = server.workers
        os.kill(server.process.pid, signal.SIGKILL)
        wait_until(lambda: has_exited(worker))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
