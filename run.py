#!/usr/bin/env python3
"""Run nearkin from a clone. The first run creates .venv/, with the versions in constraints.txt.

python3 run.py serve [FLAGS]        any nearkin command: serve, build, search, evaluate, ...
python3 run.py test [PYTEST FLAGS]  the tests
python3 run.py install [EXTRA ...]  only install, with extras such as images, onnx, heic, parquet, cluster
"""

# Any Python 3.8 or newer starts this script, so it uses no newer syntax and only the standard library.

import hashlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
UV_VENV = ROOT / ".venv-uv"
CONSTRAINTS = ROOT / "constraints.txt"
INSTALL_STAMP = VENV / "nearkin-installed"
"""A digest of the inputs of the last install, followed by its extras."""
SUPPORTED_PLATFORMS = (
    "Linux with glibc 2.28 or newer on x86-64 or Arm64, or macOS 15 or newer on Apple silicon"
)
"""Where both FAISS and numba have wheels."""


def main(arguments: "list[str]") -> None:
    """Install what the command needs, and run it."""
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit(f"error: this is Python {platform.python_version()}; start run.py with 3.8 or newer")
    reason = describe_unsupported_platform()
    if reason:
        sys.exit(f"error: {reason}; nearkin needs {SUPPORTED_PLATFORMS}. Elsewhere, use `docker compose up`")
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
    elif arguments[0] == "install":
        install_project(arguments[1:])
    elif arguments[0] == "test":
        install_project(["test"])
        os.chdir(ROOT)
        # Otherwise each test process and each server would compile the same kernels concurrently.
        run_command(PYTHON, "-m", "nearkin.gallery.warmup")
        # Reordering would start the files with few tests last, and those are the slow ones.
        xdist = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", "--no-loadscope-reorder"]
        execute_module("pytest", *xdist, *arguments[1:])
    else:
        install_project([])
        execute_module("nearkin", *arguments)


def describe_unsupported_platform() -> "str | None":
    """Return what is unsupported about this machine, or None."""
    system, machine = platform.system(), platform.machine()
    if system == "Darwin":
        release = platform.mac_ver()[0]
        if machine != "arm64":
            return "this is an Intel Mac, or a Python built for one"
        if parse_version(release) < (15,):
            return f"this is macOS {release}"
        return None
    if system == "Windows":
        return "this is Windows, where nearkin runs only in WSL or Docker"
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        return f"this is {system} on {machine}"
    library, release = platform.libc_ver()
    if library != "glibc":
        return "this Linux has no glibc"
    if parse_version(release) < (2, 28):
        return f"this Linux has glibc {release}"
    return None


def parse_version(release: str) -> "tuple[int, ...]":
    """Return the first two numbers of a version such as 15.1.1."""
    return tuple(int(part) for part in release.split(".")[:2] if part.isdigit())


def install_project(extras: "list[str]") -> None:
    """Create or update .venv/, unless it is current and has `extras`."""
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    extras_table = project.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    known_extras = re.findall(r"^(\w+) = ", extras_table, re.MULTILINE)
    for extra in extras:
        if extra not in known_extras:
            sys.exit(f"error: there is no extra {extra!r}; choose from {', '.join(known_extras)}")
    python_version = (ROOT / ".python-version").read_text().strip()
    # The install is editable, so it records this directory, and a clone that has moved needs another.
    inputs = os.fsencode(ROOT) + (python_version + project).encode() + CONSTRAINTS.read_bytes()
    digest = hashlib.sha256(inputs).hexdigest()
    stamp = INSTALL_STAMP.read_text().split() if INSTALL_STAMP.exists() else []
    all_extras = sorted({*stamp[1:], *extras}.intersection(known_extras))
    if PYTHON.exists() and stamp == [digest, *all_extras]:
        return
    print(f"Installing nearkin into {VENV}", file=sys.stderr, flush=True)
    uv = install_uv()
    if not read_output(PYTHON, "--version").startswith(f"Python {python_version}."):
        # uv takes an installed interpreter, or else downloads one. No wheel fits a free-threaded build.
        run_command(uv, "venv", "--quiet", "--clear", "--python", f"{python_version}+gil", VENV)
    target = f"{ROOT}[{','.join(all_extras)}]" if all_extras else ROOT
    options = ["--quiet", "--only-binary=:all:", "--constraint=constraints.txt"]
    if sys.dont_write_bytecode:
        # Every process would otherwise compile all of its imports again.
        options.append("--compile-bytecode")
    run_command(uv, "--directory", ROOT, "pip", "install", "--python", PYTHON, *options, "--editable", target)
    run_command(PYTHON, "-m", "compileall", "-q", ROOT / "service")
    INSTALL_STAMP.write_text(" ".join([digest, *all_extras]))


def install_uv() -> "str | Path":
    """Return the uv executable: the one on the PATH, or else one installed into .venv-uv/."""
    private_uv = UV_VENV / "bin" / "uv"
    for uv in ("uv", str(private_uv)):
        # A version manager's shim can exist and not run.
        if parse_version(read_output(uv, "--version").partition(" ")[2]) >= (0, 9):
            return uv
    if subprocess.call([sys.executable, "-m", "venv", "--clear", UV_VENV], stdout=sys.stderr):
        sys.exit("error: install uv, or Python's venv module (on Debian and Ubuntu, python3-venv)")
    run_command(UV_VENV / "bin" / "python", "-m", "pip", "install", "--quiet", "--only-binary=:all:", "uv")
    return private_uv


def read_output(*command: "str | Path") -> str:
    """Return the standard output of `command`, or an empty string if it fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL).decode()
    except (OSError, subprocess.CalledProcessError):
        return ""


def run_command(*command: "str | Path") -> None:
    """Run `command`, or exit. Its output goes to standard error, to keep `--json` clean."""
    if subprocess.call(command, stdout=sys.stderr):
        sys.exit(f"error: this command failed, for the reason above: {' '.join(map(str, command))}")


def execute_module(module: str, *arguments: str) -> None:
    """Replace this process with `module` of .venv/, so that it receives the signals."""
    os.execv(PYTHON, [str(PYTHON), "-P", "-m", module, *arguments])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
