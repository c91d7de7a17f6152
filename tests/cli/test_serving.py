import json
import socket
from pathlib import Path

import pytest
import typer

from api.shop import assert_error, assert_ok, build_shop, get_hit_ids
from nearkin import Gallery
from nearkin.cli.main import create_application
from nearkin.sample import get_sample_directory
from servers import run_server


def test_the_sample_is_served_and_healthy(cli, monkeypatch):
    with run_server() as server:
        assert "bundled sample" in server.log
        query = json.loads((get_sample_directory() / "search.json").read_text())
        item = get_hit_ids(assert_ok(server.client.post("/search", json=query)))[0]
        for id in (item, Gallery.open(get_sample_directory()).source_queries.ids[0]):
            assert server.client.get(f"/pictures/{id}").headers["content-type"].startswith("image/")
        assert_error(server.client.delete(f"/items/{item}"), 409, "bundled sample")
        assert cli("health", server.url).out == "ok\nsample: ok\n"
        monkeypatch.setenv("NEARKIN_HOST", "0.0.0.0")
        monkeypatch.setenv("NEARKIN_PORT", server.url.rpartition(":")[2])
        assert cli.run_json("health") == assert_ok(server.client.get("/health"))


def test_a_port_that_is_in_use_or_not_listening(cli):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        assert "choose another --port" in cli.expect_error("serve shop --port", bound_socket.getsockname()[1])
        assert "no nearkin server answers" in cli.expect_error("health --port", bound_socket.getsockname()[1])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("nothing", "nothing does not exist"),
        ("shop other/shop", "two galleries are named shop"),
        ("shop --metric l2", "built already"),
        ("--root shop", "is a gallery"),
        ("--root comment", "is a file"),
        ("shop --root other", "two galleries are named shop"),
        ("--root other --metric l2", "need a PATH"),
        ("shop --workers 0", "--workers"),
        ("shop --api-key=", "empty"),
        ("shop --api-key schlüssel", "ASCII"),
        ("shop --api-key-file nothing", "nothing does not exist"),
        ("shop --read-only-key-file comment", "holds no key"),
    ],
)
def test_errors(cli, flags, cause):
    build_shop(Path("other/shop"), 5)
    Path("comment").write_text("# none yet\n")
    assert cause in cli.expect_error(f"serve --port 0 {flags}")


SERVE = typer.main.get_command(create_application()).commands["serve"]
VALUES = {"metric": "l2", "layout": "rows"}


@pytest.mark.parametrize(
    "option",
    [option for option in SERVE.params if option.param_type_name == "option"],
    ids=lambda option: option.name,
)
def test_every_serve_flag_is_a_variable(monkeypatch, option):
    def parse_option(*arguments):
        return SERVE.make_context("serve", [*arguments]).params[option.name]

    flag, default = option.opts[0], parse_option()
    if option.is_flag:
        value, expected = str(not default), parse_option(option.secondary_opts[0] if default else flag)
    else:
        value = VALUES.get(option.name, "7")
        expected = parse_option(flag, value)
    monkeypatch.setenv("NEARKIN_" + flag.removeprefix("--").replace("-", "_").upper(), value)
    assert parse_option() == expected != default
