import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

from nearkin.kernels import get_cache_directory
from servers import run_server

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "index_data" / "sample"


def link_requirements(installed, site):
    """Replace a download by links, so that the new environment has only what the wheel declares."""
    for requirement in map(Requirement, installed.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            dependency = distribution(requirement.name)
            assert requirement.specifier.contains(dependency.version, prereleases=True), requirement
            for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(dependency.locate_file(name))
            link_requirements(dependency, site)


def test_a_wheel_serves_the_sample_and_the_page_outside_the_clone(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    venv.create(environment := tmp_path / "environment", symlinks=True)
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", environment / "bin" / "python"]
    subprocess.run([*install, "--no-deps", "--no-index", *tmp_path.glob("*.whl")], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    link_requirements(PathDistribution(*site.glob("nearkin-*.dist-info")), site)

    # The wheel's own command replaces `python -m nearkin`.
    launcher = ["sh", "-c", 'cd / && shift 3 && exec "$0" "$@"', environment / "bin" / "nearkin"]
    env = {"PYTHONPATH": ""}
    if not os.environ.get("NUMBA_CACHE_DIR"):
        # As an image's build would leave them, so that the kernels need not be compiled again.
        shutil.copytree(
            get_cache_directory().parent, site / "nearkin" / "__pycache__" / get_cache_directory().parent.name
        )
    with run_server(launcher=launcher, env=env) as server:
        client = server.client
        hits = client.post("/search", json=json.loads((SAMPLE / "search.json").read_text())).json()["hits"]
        assert hits[0]["id"].startswith("sneaker/")
        assert client.get(f"/pictures/{hits[0]['id']}").headers["content-type"].startswith("image/")
        report = client.post("/evaluate", files={"truth": (SAMPLE / "truth.csv").read_bytes()}).json()
        assert report["reranked"]["all"]["map"] > report["baseline"]["all"]["map"] > 0.5

        web = ROOT / "service" / "nearkin" / "web"
        for file in filter(Path.is_file, web.glob("static/**/*")):
            assert client.get(f"/{file.relative_to(web)}").content == file.read_bytes()
        for page in ("/", "/docs"):
            assert (links := re.findall(r'(?:src|href)="(/?static/[^"]+)"', client.get(page).text))
            assert {client.get(link).status_code for link in links} == {200}
