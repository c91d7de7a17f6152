"""A server that is started as docker-compose.yml starts it, without a container."""

import re
import shutil
from pathlib import Path

import yaml

from api.shop import assert_error, assert_ok, get_hit_ids
from nearkin.sample import get_sample_directory
from servers import run_server

SERVICE = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())["services"][
    "nearkin"
]


def test_create_fill_and_search_a_gallery(tmp_path, monkeypatch):
    shutil.copytree(get_sample_directory(), tmp_path / "index_data" / "sample")
    monkeypatch.chdir(tmp_path)
    defaults = {
        name: re.sub(r"\$\{\w+:?-(.*)\}", r"\1", value)
        for name, value in SERVICE["environment"].items()
        if value
    }
    with run_server(*SERVICE["command"][1:], env=defaults | {"NEARKIN_HOST": "0.0.0.0"}) as server:
        client, key = server.anonymous_client, server.key_headers
        assert_error(client.put("/galleries/mine", json={"dimension": 2}), 401, "the key is in")
        assert_ok(client.put("/galleries/mine", json={"dimension": 2}, headers=key))
        assert_ok(
            client.put("/items?gallery=mine", json={"items": [{"id": "a", "vector": [1, 2]}]}, headers=key)
        )
        assert get_hit_ids(assert_ok(client.post("/search?gallery=mine", json={"vector": [2, 2]}))) == ["a"]
        assert get_hit_ids(
            assert_ok(client.post("/search", content=(get_sample_directory() / "search.json").read_bytes()))
        )
        assert_error(client.delete("/galleries/sample", headers=key), 409, "PATH")
    assert (tmp_path / "index_data" / "mine" / "manifest.json").exists()
