import json
import logging
import signal
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from api import shop
from nearkin.cli.main import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


class CommandRunner:
    """Runs `nearkin` in this process, so that a call does not pay for the imports."""

    def __init__(self, monkeypatch, capfd):
        self._monkeypatch, self._capfd = monkeypatch, capfd

    def run(self, line, *arguments):
        self._monkeypatch.setattr(sys, "argv", ["nearkin", *line.split(), *map(str, arguments)])
        self._monkeypatch.setattr(logging.getLogger("nearkin"), "handlers", [])
        previous_handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as exit_info:
            main()
        signal.signal(signal.SIGTERM, previous_handler)
        return CommandResult(exit_info.value.code or 0, *self._capfd.readouterr())

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert result.status == 0, result.err
        return result

    def run_json(self, *arguments):
        return json.loads(self(*arguments, "--json").out)

    def expect_error(self, *arguments):
        """Assert that the command fails, and return the single line of its error."""
        result = self.run(*arguments)
        assert (result.status in (1, 2), result.out) == (True, "")
        (line,) = result.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    """Runs in a directory that holds the files of `shop`."""
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", shop.VECTORS)
    np.save("queries.npy", shop.QUERIES)
    (tmp_path / "ids.txt").write_text("\n".join(shop.IDS))
    (tmp_path / "labels.csv").write_text(shop.TRUTH)
    shop.build_shop(tmp_path / "shop")
    return CommandRunner(monkeypatch, capfd)
