"""Commands with a URL as PATH."""

import numpy as np
import pytest

from api import shop
from cli.conftest import CommandRunner
from client.conftest import KEY, READ_KEY


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEARKIN_API_KEY", f"{READ_KEY} another-key")
    np.save("queries.npy", shop.QUERIES.T)
    return CommandRunner(monkeypatch, capfd)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("search", "--id g0/1.jpg -k 3 --explain --rerank pool --k1 5 --k2 2"),
        ("search", "--queries queries.npy --layout columns --group-by label"),
        ("identify", "--queries queries.npy --by label"),
        ("cluster", "--resolution 2"),
        ("duplicates", "--max-distance 0.15"),
        ("facets", 'label --limit 4 --filter {"shelf":1}'),
        ("info", ""),
    ],
)
def test_a_url_gives_what_the_directory_gives(cli, server, root, command, flags):
    assert cli.run_json(f"{command} {server.url} --gallery shop {flags}") == cli.run_json(
        f"{command} {root / 'shop'} {flags}"
    )


def test_export(cli, server):
    assert cli.run_json(f"export {server.url}?gallery=shop --out a.npz --api-key {KEY}")["items"] == 240
    assert np.load("a.npz")["ids"].tolist() == shop.IDS


def test_errors_are_one_line(cli, server, root):
    assert "--metric cannot apply" in cli.expect_error(
        f"search {server.url} --gallery shop --id a --metric l2"
    )
    assert "not valid for this server" in cli.expect_error(f"info {server.url} --api-key wrong")
    assert "requires a URL" in cli.expect_error("info --gallery shop", root / "shop")


def test_a_command_for_directories_rejects_a_url(cli, server):
    for command in ("evaluate", "compact", "verify", "compare --truth truth.csv"):
        assert "not a URL" in cli.expect_error(f"{command} {server.url}")
