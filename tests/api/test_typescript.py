"""A TypeScript client that is generated from the schema compiles, and searches."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from api.shop import COLOURS, encode_png, write_images, write_model
from nearkin import Gallery
from nearkin.embed.recipe import Recipe
from servers import make_environment, run_server

PROJECT = Path(__file__).with_name("typescript")
COMPILER_OPTIONS = {
    "strict": True,
    "module": "nodenext",
    "target": "esnext",
    "types": ["node"],
    "skipLibCheck": True,
}


@pytest.mark.skipif(not (PROJECT / "node_modules").exists(), reason=f"run `npm install` in {PROJECT}")
def test_a_generated_client_searches(tmp_path):
    def run_command(*command):
        env = make_environment({"NO_PROXY": "*"})
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    recipe = Recipe(str(write_model(tmp_path / "model.onnx")))
    Gallery.build(write_images(tmp_path / "images"), tmp_path / "root" / "photos", recipe=recipe)
    (tmp_path / "query.png").write_bytes(encode_png(*COLOURS.values()))
    (tmp_path / "tsconfig.json").write_text(json.dumps({"compilerOptions": COMPILER_OPTIONS}))
    (tmp_path / "node_modules").symlink_to(PROJECT / "node_modules")
    shutil.copy(PROJECT / "search.mts", tmp_path)
    with run_server("--root", tmp_path / "root") as server:
        (tmp_path / "openapi.json").write_bytes(server.client.get("/openapi.json").content)
        run_command("node_modules/.bin/openapi-ts", "--input", "./openapi.json", "--output", "client")
        run_command("node_modules/.bin/tsc")
        output = run_command("node", "search.mjs", server.url, server.key_headers["api-key"], "query.png")
    ids_by_vector, ids_by_image = json.loads(output)
    assert ids_by_vector == ["in-stock"]
    assert sorted(ids_by_image) == ["green/0.png", "green/1.png", "green/2.png"]
