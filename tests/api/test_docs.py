"""The documentation agrees with the code."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import typer

from api.shop import assert_ok
from nearkin import limits
from nearkin.cli.main import create_application
from nearkin.models.search import CandidatesBody, SearchBody
from nearkin.server import error_responses
from nearkin.server.routes import evaluation_routes

ROOT = Path(__file__).parents[2]
API, CLI, OPERATIONS, PYTHON = (
    (ROOT / f"docs/{name}.md").read_text() for name in ("api", "cli", "operations", "python")
)


def test_the_table_of_limits():
    rows = re.findall(r"^\|.+\| ([\d,]+)( MiB| s|) \| `(\w+)` \|$", OPERATIONS, re.MULTILINE)
    documented = {name: int(value.replace(",", "")) << 20 * (unit == " MiB") for value, unit, name in rows}
    assert documented == {
        name: value for name, value in vars(limits).items() if name.isupper() and name != "MIB"
    }


def test_commands_and_flags():
    command = typer.main.get_command(create_application())
    assert set(re.findall(r"^\| \[`nearkin (\w+)", CLI, re.MULTILINE)) == command.commands.keys()
    options = [option for subcommand in (command, *command.commands.values()) for option in subcommand.params]
    flags = {flag for option in options for flag in option.opts + option.secondary_opts if flag[0] == "-"}
    assert set(re.findall(r"(?<=[` ])--?[a-z][\w-]*", CLI)) == flags | {"--help"}


def test_routes(client):
    paths = assert_ok(client.get("/openapi.json"))["paths"]
    pages = ["/", "/docs", "/openapi.json"]
    assert all(client.get(page).status_code == 200 for page in pages)
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert set(re.findall(r"`([A-Z]+ /\S*)`", API)) == routes | {f"GET {page}" for page in pages}


def test_fields_and_errors():
    models = SearchBody, CandidatesBody, evaluation_routes.EvaluateOptions, evaluation_routes.TuneOptions
    assert [field for model in models for field in model.model_fields if f"`{field}`" not in API] == []
    for code, status in error_responses.STATUS_BY_ERROR_CODE.items():
        assert re.search(rf"^\| {status} \| [^|]*`{code}`", API, re.MULTILINE)


def test_metrics(client):
    names = re.findall(r"^# TYPE (\w+)", client.get("/metrics").text, re.MULTILINE)
    assert set(names) == set(re.findall(r"`(nearkin_\w+)`", OPERATIONS))


def test_the_python_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PYTHON, re.DOTALL)[1], {})
    *_, baseline, reranked = capsys.readouterr().out.split()
    assert float(baseline) < float(reranked)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_examples(server):
    lines = re.findall(r"^curl .*", API, re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        command = [
            *shlex.split(line.replace("$NEARKIN_API_KEY", server.key_headers["api-key"])),
            "--fail",
            "--noproxy",
            "*",
        ]
        index = next(index for index, word in enumerate(command) if word.startswith("localhost:8000"))
        url = command[index].replace("localhost:8000", server.url)
        gallery = "demo" if re.search("/items|/facets", url) else "sample"
        command[index] = f"{url}{'&' if '?' in url else '?'}gallery={gallery}"
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert process.returncode == 0 and '"error"' not in process.stdout, (
            line,
            process.stdout,
            process.stderr,
        )
