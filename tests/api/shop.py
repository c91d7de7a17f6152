"""A small clustered gallery, and helpers for the tests of the server, the client and the command line."""

import http.client
import io
import json
import threading
from collections import Counter
from contextlib import contextmanager
from urllib.parse import quote

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from nearkin import Gallery
from servers import wait_until

_random = np.random.default_rng(0)
LABELS = np.arange(240) // 8
VECTORS = (_random.normal(size=(30, 16))[LABELS] + 0.7 * _random.normal(size=(240, 16))).astype(np.float32)
QUERIES = (VECTORS[::20] + 0.3 * _random.normal(size=(12, 16))).astype(np.float32)
IDS = [f"g{label}/{row}.jpg" for row, label in enumerate(LABELS)]
METADATA = [{"label": f"g{label}", "shelf": row % 3} for row, label in enumerate(LABELS)]
TRUTH = "id,label\n" + "".join(f"{id},g{label}\n" for id, label in zip(IDS, LABELS, strict=True))
COLOURS = {"red": (250, 20, 10), "green": (10, 240, 30), "blue": (20, 10, 230)}


def build_shop(directory, size=240, **options):
    options = {"ids": IDS[:size], "metadata": METADATA[:size], "k1": 7, "k2": 3} | options
    Gallery.build(VECTORS[:size], directory, **options)
    return directory


def find_nearest(query, k=10):
    """Return the ids and cosine distances of the `k` nearest items, by brute force."""
    distances = 1 - VECTORS @ query / np.linalg.norm(VECTORS, axis=1) / np.linalg.norm(query)
    rows = np.argsort(distances)[:k]
    return [IDS[row] for row in rows], distances[rows].tolist()


def get_hit_ids(result):
    return [hit["id"] for hit in result["hits"]]


def assert_ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def assert_error(response, status, cause=""):
    """Assert the status, the error format and a substring of the message, and return the error."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"code", "message", "request_id"}
    assert error["request_id"] == response.headers["x-request-id"]
    assert cause in error["message"], error["message"]
    return error


def encode_npy(array):
    np.save(file := io.BytesIO(), array, allow_pickle=True)
    return file.getvalue()


def encode_png(*colours):
    """Return a PNG with a square of 32 pixels for each colour, side by side."""
    pixels = np.array([colours], np.uint8).repeat(32, 0).repeat(32, 1)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_images(directory):
    for name, colour in COLOURS.items():
        (directory / name).mkdir(parents=True)
        for shade in range(3):
            (directory / name / f"{shade}.png").write_bytes(encode_png(np.add(colour, (0, 4 * shade, 0))))
    return directory


def write_model(path):
    """Write an ONNX model whose output is an image's mean colour."""
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    node = helper.make_node("ReduceMean", ["pixels"], ["out"], axes=[2, 3], keepdims=0)
    model_input = helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, ["n", 3, 8, 8])
    graph = helper.make_graph([node], "model", [model_input], [onnx.ValueInfoProto(name="out")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8), path)
    return path


def open_connection(server):
    """Return a connection, for requests that are sent in part or whose response is read later."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    connection.connect()
    return connection


def read_response(connection):
    response = connection.getresponse()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def read_log_events(server):
    return [json.loads(line) for line in server.log.split("\n")[:-1] if line.startswith("{")]


@contextmanager
def suspend_processes(*processes):
    for process in processes:
        process.suspend()
    try:
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            process.resume()


@contextmanager
def assert_searches_succeed(server, name):
    """Search the gallery `name` throughout the block, and assert that every response is 200."""
    statuses, stop_requested = Counter(), threading.Event()

    def search_repeatedly():
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            while not stop_requested.wait(0.03):
                try:
                    statuses[client.post(f"/search?gallery={name}", json={"id": IDS[0]}).status_code] += 1
                except httpx.HTTPError as error:
                    statuses[repr(error)] += 1

    threads = [threading.Thread(target=search_repeatedly) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        wait_until(statuses.total)
        yield
        count_after_block = statuses.total()
        wait_until(lambda: statuses.total() > count_after_block + len(threads))
    finally:
        stop_requested.set()
        for thread in threads:
            thread.join()
    assert statuses.keys() == {200}


def send_documented_examples(client, gallery):
    """Send every example of /docs in order, and return the routes. Forms have no examples."""
    sent_routes = set()
    for path, operations in assert_ok(client.get("/openapi.json", params={"gallery": gallery}))[
        "paths"
    ].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {})
            if "x-unavailable" in operation or (content and "application/json" not in content):
                continue
            required_parameters = [
                parameter for parameter in operation.get("parameters", ()) if parameter["required"]
            ]
            url = path.format(
                **{parameter["name"]: quote(parameter["example"]) for parameter in required_parameters}
            )
            params = {
                parameter["name"]: parameter["example"]
                for parameter in required_parameters
                if parameter["in"] == "query"
            }
            examples = content["application/json"]["examples"].values() if content else [{"value": None}]
            for example in examples:
                response = client.request(method, url, params=params, json=example["value"])
                assert response.status_code == 200, (method, url, response.text)
            sent_routes.add(f"{method.upper()} {path}")
    return sent_routes


def send_concurrently(server, path, bodies):
    """Send the requests while the workers are suspended, and return the responses."""
    connections = [open_connection(server) for _ in bodies]
    for connection in connections:
        connection.request("GET", "/livez")
        assert_ok(read_response(connection))
    with suspend_processes(*server.workers):
        for connection, body in zip(connections, bodies, strict=True):
            connection.request("POST", path, body and json.dumps(body))
    return [*map(read_response, connections)]


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return Counter(
        {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }
    )


def get_logged_status(server, request_id):
    lines = wait_until(
        lambda: [line for line in read_log_events(server) if line.get("request_id") == request_id]
    )
    return lines[0]["status"]
