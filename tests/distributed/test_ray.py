"""On a real cluster. It is one file, so that parallel test runs start only one cluster."""

import gc
import itertools
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest

import reference
from nearkin import Gallery, evaluate
from nearkin.distributed.ray_connection import load_ray
from nearkin.errors import InputError, ReadOnlyError, UnavailableError
from nearkin.index import knn_graph
from servers import run_nearkin, run_server, wait_until

from .nodes import get_free_port

VECTORS, GROUPS = reference.make_clustered_vectors(4040, 24, group_size=20, noise=0.4)
ITEMS, QUERIES = VECTORS[:4000], VECTORS[4000:]
METADATA = [{"group": int(group), "row": row} for row, group in enumerate(GROUPS[:4000])]
SEARCHES = [
    {},
    {"rerank": "none", "k": 1500},
    {"rerank": "pool", "offset": 5},
    {"rerank": "alpha_qe", "max_distance": 0.3},
    {"filter": {"group": {"lt": 60}}},
    {"filter": {"row": {"in": [3, 3999]}}},
    {"filter": {"row": -1}},
    {"group_by": "group"},
]


@pytest.fixture(scope="module")
def built(cluster, tmp_path_factory):
    """Four indexed shards built on Ray, the same built here, and no shards. The graph is approximate."""
    directory = tmp_path_factory.mktemp("built")
    options = {"metadata": METADATA, "index": "IVF16,SQ8"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn_graph, "MAX_EXACT_ROWS", 1000)
        Gallery.build(ITEMS, directory / "ray", shards=4, ray=cluster.address, **options)
        local = Gallery.build(ITEMS, directory / "local", shards=4, **options)
        unsharded = Gallery.build(ITEMS, directory / "unsharded", **options)
    return Gallery.open(directory / "ray", ray=cluster.address, replicas=1), local, unsharded


def find_actors(node, gallery):
    """Return the node's actors that have mapped this version of the gallery."""
    generation, actors = gallery.get_snapshot().manifest.generation, []
    for actor in node.list_actors():
        with suppress(FileNotFoundError, ProcessLookupError):
            actors += [actor] * (generation in Path(f"/proc/{actor.pid}/maps").read_text())
    return actors


def count_actors_by_node(cluster, gallery):
    return [len(find_actors(node, gallery)) for node in cluster.nodes]


def test_ray_builds_what_one_machine_builds(built):
    actual, local, unsharded = (gallery.get_snapshot().manifest for gallery in built)
    assert (actual.files, actual.search_parameters, actual.recall) == (
        local.files,
        local.search_parameters,
        local.recall,
    )
    assert actual.search_parameters
    assert all(actual.files[name] == file for name, file in unsharded.files.items() if ".faiss" not in name)


@pytest.mark.parametrize("options", SEARCHES, ids=str)
def test_shards_on_ray_give_the_results_of_one_machine(built, options):
    on_ray, local, unsharded = built
    assert on_ray.search_batch(QUERIES, **options) == local.search_batch(QUERIES, **options)
    options = options | {"exact": True}
    assert on_ray.search_batch(QUERIES, **options) == unsharded.search_batch(QUERIES, **options)
    assert on_ray.search(id="3000", **options) == unsharded.search(id="3000", **options)


def test_the_shards_are_in_actors_and_take_no_writes(cluster, built):
    actor_counts = count_actors_by_node(cluster, built[0])
    assert actor_counts[0] == 0 and sum(actor_counts) == 4
    with pytest.raises(ReadOnlyError, match="sharded"):
        built[0].delete("7")


def test_a_filter_is_sent_once(built, monkeypatch):
    on_ray, _, unsharded = built
    sent = []

    def wrap_actor(actor):
        def send_request(request):
            sent.append(request.subset_bits)
            return actor.search.remote(request)

        return SimpleNamespace(check_health=actor.check_health, search=SimpleNamespace(remote=send_request))

    for shard in on_ray.get_snapshot().stored_index.shards:
        monkeypatch.setattr(shard.replicas[0], "actor", wrap_actor(shard.replicas[0].actor))
    options = {"filter": {"group": {"gte": 150}}, "exact": True}
    for query in QUERIES[:5]:
        assert on_ray.search(query, **options) == unsharded.search(query, **options)
    assert len(sent) >= 20 and [len(bits) for bits in sent if bits] == [1000 // 8] * 4


def test_an_actor_that_crashes_is_restarted(cluster, built):
    on_ray, local, _ = built
    killed_actor = next(actor for node in cluster.nodes for actor in find_actors(node, on_ray))
    killed_actor.kill()
    with pytest.raises(UnavailableError, match=r"shard \d has no live replica"):
        on_ray.search(QUERIES[0])
    wait_until(lambda: not on_ray.get_snapshot().stored_index.outage, 180)
    options = {"filter": {"group": {"gte": 150}}}
    assert on_ray.search(QUERIES[0], **options) == local.search(QUERIES[0], **options)


def test_an_error_in_a_task_is_reported_and_leaves_nothing(cluster, tmp_path):
    with pytest.raises(InputError, match="FAISS cannot build this index over 50 items") as caught:
        Gallery.build(ITEMS[:100], tmp_path / "gallery", shards=2, index="IVF512,Flat", ray=cluster.address)
    assert "Traceback" not in str(caught.value) and not (tmp_path / "gallery").exists()


def test_market_in_four_shards(cluster, data, tmp_path):
    directory = data / "market1501"
    options = {"ids": directory / "gallery_ids.txt", "k1": 20, "k2": 6}
    unsharded = Gallery.build(directory / "gallery.npy", index="Flat", **options)
    Gallery.build(directory / "gallery.npy", tmp_path, shards=4, ray=cluster.address, **options)
    on_ray = Gallery.open(tmp_path, ray=cluster.address, replicas=1)
    queries = np.load(directory / "query.npy")[::4]
    names = (directory / "query_ids.txt").read_text().split()[::4]
    assert on_ray.search_batch(queries[::4], exact=True) == unsharded.search_batch(queries[::4], exact=True)
    # Each actor has now read all of its quarter, and no more.
    maps = [
        entry
        for node in cluster.nodes
        for actor in find_actors(node, on_ray)
        for entry in actor.memory_maps()
    ]
    resident_fractions = [entry.rss / entry.size for entry in maps if entry.path.endswith("vectors.npy")]
    assert resident_fractions == pytest.approx([0.25] * 4, abs=0.11)

    actual, expected = (
        evaluate(gallery, queries=queries, query_ids=names).reranked["all"]["map"]
        for gallery in (on_ray, unsharded)
    )
    assert 100 * actual == pytest.approx(100 * expected, abs=0.05)

    # Evaluation ranks exactly. What the shards' indexes serve is scored here: the precision of the top 10.
    def compute_precision(gallery):
        results = zip(names, gallery.search_batch(queries), strict=True)
        return np.mean([hit.id[:4] == name[:4] for name, hits in results for hit in hits])

    assert compute_precision(on_ray) == pytest.approx(compute_precision(unsharded), abs=0.001)


def post_search(client, query):
    reply = client.post("/search", json={"vector": query.tolist()})
    return reply.status_code, reply.json()


@contextmanager
def run_load(server, gallery):
    """Yield the growing list of outcomes: "correct", "unavailable", or any other reply."""
    expected = [[(hit.id, hit.distance) for hit in hits] for hits in gallery.search_batch(QUERIES)]
    outcomes, done = [], threading.Event()

    def send_requests():
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            for query, hits in itertools.cycle(zip(QUERIES, expected, strict=True)):
                try:
                    status, body = post_search(client, query)
                except httpx.HTTPError as error:
                    status, body = None, error
                if status == 200 and [(hit["id"], hit["distance"]) for hit in body["hits"]] == hits:
                    outcomes.append("correct")
                else:
                    outcomes.append("unavailable" if status == 503 else f"{status} {body}")
                if done.wait(0.05):
                    return

    threads = [threading.Thread(target=send_requests) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        wait_for_outcomes(outcomes)
        yield outcomes
    finally:
        done.set()
        for thread in threads:
            thread.join()


def wait_for_outcomes(outcomes, count=30):
    start = len(outcomes)
    wait_until(lambda: len(outcomes) >= start + count, 180)
    return set(outcomes[-count // 2 :])


def is_ready(server):
    return server.client.get("/readyz").status_code == 200


def test_losing_nodes_and_versions(cluster, built, tmp_path):
    """One scenario, since each step takes seconds to set up."""
    built[0].get_snapshot().stored_index.release()
    ray, directory = load_ray(), tmp_path / "gallery"
    gallery = Gallery.build(ITEMS[:2000], directory, shards=2)
    with run_server(directory, "--ray", cluster.address, workers=2) as server:
        # Two workers and this process share two replicas of two shards, one of each on each node.
        shared_gallery = Gallery.open(directory, ray=cluster.address)
        wait_until(lambda: count_actors_by_node(cluster, gallery) == [0, 2, 2], 180)
        del shared_gallery
        gc.collect()

        with run_load(server, gallery) as outcomes:
            cluster.kill(cluster.nodes[1])
            assert wait_for_outcomes(outcomes, 100) == {"correct"} and is_ready(server)
            cluster.add()
            wait_until(lambda: count_actors_by_node(cluster, gallery) == [0, 2, 2], 180)
            wait_for_outcomes(outcomes)
        assert set(outcomes) == {"correct"}

        # A rebuild on the busy cluster is picked up, and the replicas of the old version end.
        old_actors = [actor for node in cluster.nodes for actor in find_actors(node, gallery)]
        Gallery.build(ITEMS, directory, shards=2, overwrite=True, ray=cluster.address)

        def is_swapped():
            status, body = post_search(server.client, ITEMS[3999])
            assert status == 200
            return "3999" in [hit["id"] for hit in body["hits"]]

        wait_until(is_swapped, 180)
        wait_until(lambda: not any(actor.is_running() for actor in old_actors), 180)
        assert count_actors_by_node(cluster, gallery) == [0, 2, 2]
        server.process.terminate()
        assert server.process.wait() == 0 and "Traceback" not in server.log

    cluster.kill(cluster.nodes[1])
    with run_server(directory, "--ray", cluster.address, "--replicas", 1) as server:
        with run_load(server, gallery) as outcomes:
            cluster.kill(cluster.nodes[1])
            assert wait_for_outcomes(outcomes) == {"unavailable"} and not is_ready(server)
            health = server.client.get("/health")
            assert health.status_code == 503 and "has no live replica" in health.text
            cluster.add()
            wait_until(lambda: is_ready(server), 180)
            assert wait_for_outcomes(outcomes) == {"correct"}
        assert set(outcomes) == {"correct", "unavailable"}

    # With no server left, nothing stays on the cluster. What waits for a second node ends once it has one.
    cluster.add()
    gc.collect()
    wait_until(
        lambda: {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}, 180
    )
    wait_until(lambda: not cluster.list_actors())


def test_nothing_leaves_this_machine(cluster):
    wait_until(lambda: cluster.contacts.exists() and "(cloud check)" in cluster.contacts.read_text())
    assert set(cluster.contacts.read_text().splitlines()) <= {
        "(cloud check)",
        "127.0.0.1",
        "::1",
        "localhost",
    }
    listening = set()
    for process in (process for node in cluster.nodes for process in node.list_processes()):
        with suppress(psutil.NoSuchProcess):
            listening |= {entry.laddr.ip for entry in process.net_connections() if entry.status == "LISTEN"}
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}


def test_the_cluster_needs_its_token(cluster, tmp_path):
    np.save(tmp_path / "vectors.npy", ITEMS[:50])
    arguments = "build", tmp_path / "vectors.npy", "--out", tmp_path / "out", "--ray", cluster.address
    done = run_nearkin(*arguments, env={"RAY_AUTH_TOKEN": "another"}, check=False)
    assert done.returncode == 1 and "needs its token" in done.stderr and "Traceback" not in done.stderr

    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, "-m", "nearkin.cluster", "--address", cluster.address]
    done = subprocess.run(command, env=environment | {"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "there is no token" in done.stderr


@pytest.mark.parametrize(
    "address", ["local", "auto", "", "ray://127.0.0.1:1", "127.0.0.1", "127.0.0.1:x", None]
)
def test_an_address_that_is_no_head(cluster, monkeypatch, tmp_path, address):
    monkeypatch.setattr(load_ray(), "is_initialized", lambda: False)
    expected = (UnavailableError, "no Ray cluster answers") if address is None else (InputError, "HOST:PORT")
    with pytest.raises(expected[0], match=expected[1]):
        Gallery.build(ITEMS, tmp_path, ray=f"127.0.0.1:{get_free_port()}" if address is None else address)


def test_a_shard_needs_a_replica(cluster, tmp_path):
    Gallery.build(ITEMS[:200], tmp_path, shards=2)
    with pytest.raises(InputError, match="replicas is 0"):
        Gallery.open(tmp_path, ray=cluster.address, replicas=0)
