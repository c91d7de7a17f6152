"""run.py names a platform that the dependencies have no wheels for, before it installs anything."""

import platform
import runpy
from pathlib import Path

import pytest

RUN = runpy.run_path(str(Path(__file__).parents[2] / "run.py"))


def patch_platform(monkeypatch, system, machine, release):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), machine))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc" if release else "", release))


@pytest.mark.parametrize(
    ("machine", "expected_reason"),
    [
        (("Darwin", "x86_64", "15.1"), "Intel Mac"),
        (("Darwin", "arm64", "14.7.1"), "macOS 14.7.1"),
        (("Windows", "AMD64", ""), "WSL"),
        (("FreeBSD", "amd64", ""), "FreeBSD on amd64"),
        (("Linux", "armv7l", "2.36"), "Linux on armv7l"),
        (("Linux", "x86_64", ""), "no glibc"),
        (("Linux", "x86_64", "2.9"), "glibc 2.9"),
    ],
)
def test_an_unsupported_platform_is_named(monkeypatch, machine, expected_reason):
    patch_platform(monkeypatch, *machine)
    with pytest.raises(SystemExit, match=f"{expected_reason}.*docker compose up"):
        RUN["main"](["--help"])


@pytest.mark.parametrize(
    "machine",
    [
        ("Darwin", "arm64", "15.0"),
        ("Darwin", "arm64", "26.1"),
        ("Linux", "aarch64", "2.28"),
        ("Linux", "x86_64", "2.41"),
    ],
)
def test_supported_platforms(monkeypatch, capsys, machine):
    patch_platform(monkeypatch, *machine)
    RUN["main"](["--help"])
    assert "run.py serve" in capsys.readouterr().out


def test_an_environment_of_another_python_version_is_replaced(monkeypatch, tmp_path):
    python, commands = tmp_path / "python", []
    python.write_text("#!/bin/sh\necho Python 3.11.9\n")
    python.chmod(0o755)
    namespace = RUN["install_project"].__globals__
    replacements = {"PYTHON": python, "INSTALL_STAMP": tmp_path / "stamp", "install_uv": lambda: "uv"}
    for name, value in (replacements | {"run_command": lambda *command: commands.append(command)}).items():
        monkeypatch.setitem(namespace, name, value)
    RUN["install_project"](["test"])
    create, install, _ = commands
    assert {"venv", "--clear", "3.14+gil"} <= set(create)
    assert "--only-binary=:all:" in install
    RUN["install_project"]([])
    assert len(commands) == 3
