"""`serve --root`: galleries and aliases that are created and dropped while two workers serve."""

import base64
import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest

from api.shop import (
    COLOURS,
    IDS,
    QUERIES,
    assert_error,
    assert_ok,
    assert_searches_succeed,
    build_shop,
    encode_png,
    get_hit_ids,
    get_logged_status,
    open_connection,
    read_log_events,
    send_documented_examples,
    write_model,
)
from nearkin import Gallery, limits
from nearkin.store.filesystem import lock_directory
from servers import run_server, wait_until

BY_ID, ITEM = {"id": IDS[0]}, {"id": "a", "vector": [1, 2]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two intact galleries, a damaged one, and entries that are not galleries. `outside` is its sibling."""
    root = tmp_path_factory.mktemp("parent") / "root"
    build_shop(root / "shop")
    build_shop(root / "small", 5)
    next(build_shop(root / "broken", 5).glob("data-*/vectors.npy")).write_bytes(b"junk")
    build_shop(root.parent / "outside", 5)
    (root / "link").symlink_to(root.parent / "outside")
    (root / "relative").symlink_to("../outside")
    (root / "hop").symlink_to("link")
    (root / "site" / "data-2024").mkdir(parents=True)
    (root / "site" / "data-2024" / "vectors.npy").write_text("somebody's")
    (root / "site" / "manifest.json").write_text('{"name": "a web app"}')
    (root / "notes.txt").write_text("keep")
    return root


@pytest.fixture(scope="module")
def server(root):
    with run_server("--root", root, "--allow-model", root.parent / "allowed.onnx", workers=2) as server:
        yield server


def list_names(client):
    return [info["name"] for info in assert_ok(client.get("/galleries"))["galleries"]]


def read_tree(directory):
    paths = [path for path in directory.rglob("*") if path.name != "nearkin-lock"]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_each_worker_sees_what_the_other_created_and_dropped(worker_clients, root):
    for round_index, (first_client, second_client) in enumerate(
        [worker_clients, worker_clients[::-1], worker_clients]
    ):
        created = assert_ok(first_client.put("/galleries/new", json={"dimension": 2, "metric": "l2"}))
        assert (created["name"], created["size"], created["dimension"], created["metric"]) == (
            "new",
            0,
            2,
            "l2",
        )
        assert (
            assert_ok(
                second_client.put("/items?gallery=new", json={"items": [ITEM | {"id": f"{round_index}"}]})
            )["size"]
            == 1
        )
        assert (
            assert_error(second_client.put("/galleries/new", json={"dimension": 3}), 409)["code"]
            == "conflict"
        )
        assert get_hit_ids(assert_ok(first_client.post("/search?gallery=new", json={"vector": [0, 0]}))) == [
            f"{round_index}"
        ]
        assert assert_ok(first_client.delete("/galleries/new")) == {"name": "new"}
        assert not (root / "new").exists()
    assert_error(second_client.post("/search?gallery=new", json={"vector": [0, 0]}), 404, "shop, small")
    assert_error(second_client.delete("/galleries/new"), 404)
    assert "new" not in list_names(second_client)


def test_exactly_one_concurrent_create_or_drop_succeeds(client):
    with ThreadPoolExecutor(4) as pool:
        created = pool.map(lambda n: client.put("/galleries/race", json={"dimension": n}), range(1, 5))
        statuses = [response.status_code for response in created]
        assert sorted(statuses) == [200, 409, 409, 409]
        assert assert_ok(client.get("/galleries/race"))["dimension"] == statuses.index(200) + 1
        dropped = pool.map(client.delete, ["/galleries/race"] * 4)
        assert sorted(response.status_code for response in dropped) == [200, 404, 404, 404]


def test_an_alias_switches_for_all_workers_with_no_failed_request(server, worker_clients, root):
    build_shop(root / "v0", 10)
    assert_ok(worker_clients[0].put("/aliases/live", json={"gallery": "v0"}))
    with assert_searches_succeed(server, "live"):
        for version in (1, 2, 3):
            first_client, second_client = worker_clients[version % 2], worker_clients[1 - version % 2]
            build_shop(root / f"v{version}", 10 + version)
            assert_error(first_client.delete(f"/galleries/v{version - 1}"), 409, "the alias 'live'")
            assert (
                assert_ok(first_client.put("/aliases/live", json={"gallery": f"v{version}"}))["gallery"]
                == f"v{version}"
            )
            assert assert_ok(second_client.get("/items?gallery=live"))["size"] == 10 + version
            assert_ok(first_client.delete(f"/galleries/v{version - 1}"))
    assert (
        assert_ok(worker_clients[0].get("/aliases"))["aliases"]["live"]
        == assert_ok(worker_clients[1].get("/galleries/live"))["name"]
        == "v3"
    )
    assert_error(worker_clients[0].delete("/galleries/live"), 409, "is an alias of 'v3'")
    assert_error(worker_clients[0].put("/galleries/live", json={"dimension": 2}), 409, "an alias")
    assert_error(worker_clients[0].put("/aliases/again", json={"gallery": "live"}), 409, "is an alias")
    assert_error(worker_clients[0].put("/aliases/shop", json={"gallery": "v3"}), 409, "a gallery")
    assert_error(worker_clients[0].put("/aliases/live", json={"gallery": "absent"}), 404)
    assert_error(worker_clients[0].put("/aliases/live", json={"gallery": "broken"}), 503, "vectors.npy")
    assert assert_ok(worker_clients[0].delete("/aliases/live")) == {"alias": "live", "gallery": "v3"}
    assert_error(worker_clients[1].get("/items?gallery=live"), 404)
    assert_ok(worker_clients[1].delete("/galleries/v3"))


def test_alias_switches_lose_no_concurrent_write(worker_clients, root):
    for name in ("blue", "green"):
        assert_ok(worker_clients[0].put(f"/galleries/{name}", json={"dimension": 2}))
    Gallery.open(root / "blue", auto_compact=False).backup(root / "green", overwrite=True)
    assert_ok(worker_clients[0].put("/aliases/busy", json={"gallery": "blue"}))
    ids = [str(number) for number in range(50)]

    def put_each():
        for id in ids:
            assert_ok(worker_clients[1].put("/items?gallery=busy", json={"items": [ITEM | {"id": id}]}))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(put_each)
        while not writer.done():
            for name in ("green", "blue"):
                assert_ok(worker_clients[0].put("/aliases/busy", json={"gallery": name}))
        writer.result()
    assert [item["id"] for item in assert_ok(worker_clients[0].get("/items?gallery=busy"))["items"]] == ids

    for name in ("green", "blue"):
        assert_ok(worker_clients[0].put("/aliases/busy", json={"gallery": name}))
    assert_ok(worker_clients[0].delete("/items/0?gallery=busy"))
    assert_ok(worker_clients[0].delete("/items/1?gallery=green"))
    assert_error(worker_clients[0].put("/aliases/busy", json={"gallery": "green"}), 409, "discard_writes")
    assert_ok(worker_clients[0].put("/aliases/busy", json={"gallery": "green", "discard_writes": True}))
    assert_ok(worker_clients[1].get("/items/0?gallery=busy"))
    for path in ("/aliases/busy", "/galleries/blue", "/galleries/green"):
        assert_ok(worker_clients[0].delete(path))


def test_among_several_galleries_the_default_is_an_alias(client):
    assert_error(client.post("/search", json=BY_ID), 422, "?gallery=NAME")
    assert_ok(client.put("/aliases/default", json={"gallery": "small"}))
    assert len(get_hit_ids(assert_ok(client.post("/search", json=BY_ID)))) == 4
    assert assert_ok(client.get("/galleries"))["default"] == list_names(client)[0] == "small"
    assert_ok(client.delete("/aliases/default"))


@pytest.mark.parametrize(
    "name",
    [
        *("", ".", "..", "../outside", "shop/..", "shop/", "/", "a/b", "a\0", "a\n", ".hidden", "x" * 300),
        *("link", "relative", "site", "notes.txt", "nearkin-lock", "ABSOLUTE"),
    ],
)
def test_no_name_reaches_outside_the_root_or_a_non_gallery(client, root, name):
    name = name.replace("ABSOLUTE", str(root.parent / "outside"))
    before, path = read_tree(root.parent), quote(name, safe="").replace(".", "%2E")
    for response in (
        client.get("/items", params={"gallery": name}),
        client.get(f"/galleries/{path}"),
        client.put(f"/galleries/{path}", json={"dimension": 2}),
        client.delete(f"/galleries/{path}"),
        client.put(f"/aliases/{path}", json={"gallery": "shop"}),
        client.put("/aliases/new", json={"gallery": name}),
        client.delete(f"/aliases/{path}"),
    ):
        assert response.status_code in (404, 409, 422), response.request
    assert read_tree(root.parent) == before


def test_an_alias_is_not_followed_through_a_link(client):
    assert_error(client.get("/items?gallery=hop"), 404)
    assert_error(client.delete("/aliases/shop"), 404)


@pytest.mark.parametrize(
    "body", [{}, {"dimension": 0}, {"dimension": 2, "index": "Nonsense"}, {"dimension": 2, "images": "/"}]
)
def test_a_rejected_gallery_leaves_no_files(client, root, body):
    assert_error(client.put("/galleries/bad", json=body), 422)
    assert not (root / "bad").exists()


def test_a_drop_keeps_other_files(worker_clients, root):
    (build_shop(root / "mixed", 5) / "photo.jpg").write_text("keep")
    for client in worker_clients:
        assert_ok(client.get("/items?gallery=mixed"))
    assert_ok(worker_clients[0].delete("/galleries/mixed"))
    assert read_tree(root / "mixed") == {root / "mixed" / "photo.jpg": b"keep"}
    assert_error(worker_clients[1].get("/items?gallery=mixed"), 404)


def test_a_drop_is_not_logged_as_an_error(server, client):
    for _ in range(3):
        assert_ok(client.put("/galleries/brief", json={"dimension": 2}))
        assert_ok(client.delete("/galleries/brief"))
        time.sleep(0.3)  # The gallery is polled four times a second, and closed within one.
    assert {line["level"] for line in read_log_events(server) if line.get("name") == "brief"} == {"info"}


def test_a_damaged_gallery_does_not_affect_the_others(client, root):
    (build_shop(root / "lost", 5) / "manifest.json").unlink()
    listing = assert_ok(client.get("/galleries"))
    assert {"shop", "small"} <= set(list_names(client)) and listing["may_write"]
    problems = {
        entry["name"]: entry["problem"] for entry in listing["unavailable"] if entry["status"] == "failing"
    }
    assert problems.keys() == {"broken", "lost"} and "vectors.npy" in problems["broken"]
    assert_error(client.post("/search?gallery=broken", json=BY_ID), 503, "vectors.npy")
    assert assert_ok(client.get("/health"))["status"] == "degraded"
    assert_ok(client.get("/readyz"))
    assert_ok(client.get("/openapi.json?gallery=broken"))
    assert 'nearkin_gallery_status{gallery="broken",status="failing"} 1' in client.get("/metrics").text
    assert_ok(client.delete("/galleries/lost"))
    assert not (root / "lost").exists()


def test_galleries_that_others_add_and_remove_are_noticed(server, client, root):
    shutil.copytree(root / "small", root.parent / "copy")
    (root.parent / "copy").rename(root / "Café 2")
    wait_until(lambda: '"name":"Café 2"' in server.log)
    assert assert_ok(client.get("/galleries/Café 2"))["size"] == 5
    shutil.rmtree(root / "Café 2")
    assert "Café 2" not in list_names(client)


def test_erasing_is_one_delete_and_a_compaction(worker_clients, root):
    def has_erased_data():
        return subprocess.run(["grep", "-rqs", "erased-person", root / "people"]).returncode == 0

    Gallery.build(QUERIES, root / "people", metadata=[{"who": "erased-person"}] * 3 + [{"who": "x"}] * 9)
    assert has_erased_data()
    for deleted, headers in ((3, {}), (0, {"accept": "application/x-ndjson"})):
        write_reply = assert_ok(
            worker_clients[0].post("/items/delete?gallery=people", json={"filter": {"who": "erased-person"}})
        )
        assert write_reply == {"count": deleted, "size": 9}
        last = json.loads(
            worker_clients[1].post("/compact?gallery=people", headers=headers).text.splitlines()[-1]
        )
        assert last.get("result", last).items() >= {"size": 9, "pending_changes": 0}.items()
        assert not has_erased_data()


def test_a_large_compaction_runs_in_a_process_and_survives_a_disconnect(server, client, root):
    Gallery.build(np.random.default_rng(0).normal(size=(5_002, 4)), root / "large")
    assert_ok(client.delete("/items/7?gallery=large"))
    with lock_directory(root / "large"):
        connection = open_connection(server)
        connection.request(
            "POST", "/compact?gallery=large", headers=server.key_headers | {"x-request-id": "disconnected"}
        )
        wait_until(lambda: server.find_child_processes("nearkin-compaction"))
        connection.close()
        assert get_logged_status(server, "disconnected") == 499
    wait_until(lambda: assert_ok(client.get("/galleries/large"))["pending_changes"] == 0)
    assert_ok(client.delete("/galleries/large"))


@pytest.mark.parametrize("name", ["small", "blank"])
def test_the_examples_work_from_top_to_bottom(client, root, name):
    if name == "blank":
        Gallery.create(root / name, 2)
    before = assert_ok(client.get("/galleries"))
    assert {"PUT /galleries/{name}", "DELETE /aliases/{name}", "POST /compact"} <= send_documented_examples(
        client, name
    )
    assert list_names(client) == [info["name"] for info in before["galleries"]]
    assert assert_ok(client.get(f"/galleries/{name}"))["size"] == {"small": 5, "blank": 0}[name]


def test_concurrent_compactions_are_limited_across_workers(server, client, root):
    names = [f"due-{index}" for index in range(limits.CONCURRENT_COMPACTIONS + 1)]
    for name in names:
        Gallery.open(build_shop(root.parent / name), auto_compact=False).delete(IDS[:200])
    for name in names:
        (root.parent / name).rename(root / name)
    process_counts = set()

    def is_compacted():
        process_counts.add(len(server.find_child_processes("nearkin-compaction")))
        return not any(assert_ok(client.get(f"/galleries/{name}"))["pending_changes"] for name in names)

    wait_until(is_compacted, 300)
    assert 0 < max(process_counts) <= limits.CONCURRENT_COMPACTIONS
    for name in names:
        assert_ok(client.delete(f"/galleries/{name}"))


def test_a_gallery_with_a_model_takes_and_searches_images(client, root):
    model = str(write_model(root.parent / "allowed.onnx"))
    listing = assert_ok(client.get("/galleries"))
    assert listing["has_root"] and listing["models"][:2] == [model, "facebook/dinov2-small"]
    assert_error(client.put("/galleries/photos", json={"model": model, "dimension": 4}), 422, "has 3")
    created = assert_ok(client.put("/galleries/photos", json={"model": model}))
    assert (created["dimension"], created["model"]) == (3, model)
    images = {name: encode_png(colour) for name, colour in COLOURS.items()}
    items = [{"id": name, "image": base64.b64encode(image).decode()} for name, image in images.items()]
    assert_ok(client.put("/items?gallery=photos", json={"items": items}))
    for name, image in images.items():
        result = assert_ok(client.post("/search/image?gallery=photos", files={"image": image}))
        assert get_hit_ids(result)[0] == name
        assert client.get(f"/pictures/{name}?gallery=photos").status_code == 200
    assert_ok(client.delete("/galleries/photos"))


def test_a_request_cannot_name_another_model(client, root):
    paths = [write_model(root.parent / "other.onnx"), root / ".." / "allowed.onnx"]
    for model in (*map(str, paths), "facebook/dinov2-small/..", "someone/model", ""):
        assert_error(client.put("/galleries/photos", json={"model": model}), 403, "--allow-model")
    assert not (root / "photos").exists()


def test_an_empty_root_has_a_working_example(tmp_path):
    with run_server("--root", tmp_path) as server:
        operation = assert_ok(server.client.get("/openapi.json"))["paths"]["/galleries/{name}"]["put"]
        (example,) = operation["requestBody"]["content"]["application/json"]["examples"].values()
        name = operation["parameters"][0]["example"]
        assert assert_ok(server.client.put(f"/galleries/{name}", json=example["value"]))["name"] == name
