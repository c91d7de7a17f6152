"""The example method in docs/architecture.md works as the only added file."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nearkin
from nearkin.kernels import get_cache_directory

GUIDE = Path(__file__).parents[2] / "docs" / "architecture.md"
SCRIPT = """
import numpy as np
import nearkin
from nearkin.cli.main import main
from nearkin.models.search import SearchBody

vectors = np.random.default_rng(0).normal(size=(60, 8))
gallery = nearkin.Gallery.build(vectors, "gallery", metadata=[{"label": row % 6} for row in range(60)])
plain = gallery.search(id="0", rerank="none")
hits = gallery.search(id="0", rerank={"method": "shrink", "factor": 0.25})
assert [hit.id for hit in hits] == [hit.id for hit in plain]
assert np.allclose([hit.distance for hit in hits[:5]], [hit.distance / 4 for hit in plain[:5]])
assert SearchBody.model_validate({"id": "0", "rerank": {"method": "shrink", "factor": 0.25}})
report = nearkin.evaluate(gallery, rerank="shrink")
assert report.reranked["all"]["map"] == report.baseline["all"]["map"]
main()
"""


def test_one_file_adds_a_method_to_every_interface(tmp_path):
    package = shutil.copytree(
        Path(nearkin.__file__).parent, tmp_path / "nearkin", ignore=shutil.ignore_patterns("__pycache__")
    )
    (source,) = re.findall(r'```python\n("""The method `shrink`.*?)```', GUIDE.read_text(), re.DOTALL)
    (package / "rerank" / "methods" / "shrink.py").write_text(source)
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "NUMBA_CACHE_DIR": str(get_cache_directory().parents[1]),
    }
    arguments = ["search", "gallery", "--id", "0", "--rerank", "shrink", "--factor", "0.25", "--json"]
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    first_hit = json.loads(result.stdout)["hits"][0]
    assert first_hit["distance"] == pytest.approx(first_hit["original_distance"] / 4, abs=1e-6)
