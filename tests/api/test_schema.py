import json
import random
import re
import subprocess
import sys

import pytest

from api.shop import IDS, QUERIES, assert_ok, build_shop, read_log_events, send_documented_examples
from nearkin import Gallery
from servers import make_environment, run_server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Each evaluation starts a process.
SETTINGS = """
request-timeout = 300
suppress-health-check = ["all"]
generation.max-examples = 15
[[operations]]
include-tag = "evaluation"
generation.max-examples = 2
"""


@pytest.mark.parametrize(
    ("gallery", "expected_routes"),
    [
        (
            "live",
            {"POST /search", "POST /search/batch", "POST /rerank", "PATCH /items", "DELETE /items/{id}"},
        ),
        ("sample", {"POST /search", "GET /items/{id}", "GET /pictures/{id}"}),
    ],
)
def test_every_example_works_from_top_to_bottom(client, gallery, expected_routes):
    assert expected_routes <= send_documented_examples(client, gallery)


def test_the_schema_describes_every_body_that_it_names(client):
    text = client.get("/openapi.json").text
    described = json.loads(text)["components"]["schemas"].keys()
    assert {"SearchBody", "PutBody"} <= set(re.findall(r'schemas/([^"]+)"', text)) <= described
    evaluate_form = json.loads(text)["components"]["schemas"]["Body_evaluate"]
    assert "label_column" in json.dumps(evaluate_form["properties"]["options"])


def list_test_values(schema):
    if "minimum" in schema:
        bounds = schema["minimum"], schema["minimum"] + 1, schema["maximum"]
        return [*map(int if schema["type"] == "integer" else float, bounds)]
    if "exclusiveMinimum" in schema:
        return [schema["exclusiveMinimum"] + 0.01, schema["maximum"]]
    return schema.get("enum", [False, True])


def test_any_settings_on_a_real_query(client, gallery_directory):
    """Schemathesis seldom generates a real id or dimension. Each of these requests is valid, and has hits."""
    declared = client.get("/openapi.json").json()["components"]["schemas"]["RerankBody"]
    settings = {name: list_test_values(schema["anyOf"][0]) for name, schema in declared["properties"].items()}
    # These need all queries at once, or something that the build stores only on request.
    methods = [name for name in settings["method"] if name != "joint"]
    stored = {"k1": [7], "k2": [3], "smooth": [0], "cameras": [False]}
    options = {
        "k": [1, 300],
        "offset": [1],
        "exact": [True],
        "explain": [True],
        "group_by": ["label", "shelf"],
        "max_distance": [2, 1e300],
        "filter": [{"shelf": {"lte": 1}}, {"not": {"shelf": 2}}],
    }
    generator = random.Random(0)
    galleries = {name: Gallery.open(gallery_directory / name) for name in ("shop", "pair")}

    def sample_settings(choices):
        return {
            name: generator.choice(values) for name, values in choices.items() if generator.random() < 0.3
        }

    for _ in range(200):
        name, method = generator.choice(["shop", "shop", "pair"]), generator.choice(methods)
        method_settings = {
            setting: settings[setting] for setting in declared["x-methods"][method]["settings"]
        }
        if method in ("gallery", "diffusion"):
            method_settings |= {setting: stored[setting] for setting in stored.keys() & method_settings}
        body = generator.choice([{"id": IDS[1]}, {"vector": QUERIES[0].tolist()}])
        body["rerank"] = sample_settings(method_settings) | {"method": method}
        if generator.random() < 0.3:
            body["ids"] = [IDS[0], *IDS[2 : min(generator.choice([2, 3, 50]), len(galleries[name]))]]
            path, expected = "/rerank", galleries[name].rerank(**body)
        else:
            body |= sample_settings(options if name == "shop" else {"k": [1, 300], "explain": [True]})
            if body.get("group_by") == "shelf":
                body["group_size"] = 2
            path, expected = "/search", galleries[name].search(**body)
        hits = assert_ok(client.post(path, params={"gallery": name}, json=body))["hits"]
        assert hits and [hit["id"] for hit in hits] == [hit.id for hit in expected], body
        distances = [hit["distance"] for hit in hits]
        assert distances == sorted(distances) == pytest.approx([hit.distance for hit in expected]), body


def test_schemathesis(tmp_path):
    with run_server(
        "--root", build_shop(tmp_path / "root" / "shop", 40).parent, tmp_path / "root" / "shop"
    ) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json?gallery=shop"]
        command += ["--header", f"api-key: {server.key_headers['api-key']}"]
        command += ["--checks", CHECKS, "--seed", "1", "--phases", "examples,fuzzing"]
        (tmp_path / "schemathesis.toml").write_text(SETTINGS)
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=make_environment({"NO_PROXY": "*"})
        )
        assert process.returncode == 0, process.stdout + process.stderr
        reached = {
            (line["method"].lower(), line["route"]) for line in read_log_events(server) if "route" in line
        }
        paths = assert_ok(server.client.get("/openapi.json"))["paths"]
        listed = {(method, path) for path in paths for method in paths[path]}
        assert {path for _, path in listed - reached} == {"/livez", "/readyz", "/health"}
