import importlib.util
import subprocess
import sys

import pytest

from servers import make_environment

SCRIPT = """
from nearkin.embed.recipe import Recipe
from nearkin.embed.torch_models import _resolve_model
recipe = _resolve_model(Recipe("facebook/dinov2-small"))[0]
from huggingface_hub import hf_hub_download
print(hf_hub_download(recipe.model, "preprocessor_config.json"))
"""


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs the images extra")
def test_a_new_process_downloads_under_a_timeout_of_years(tmp_path):
    environment = make_environment({"HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1500000000"})
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.stdout.startswith(str(tmp_path)), process.stderr
