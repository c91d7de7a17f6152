import json
import subprocess
import sys

import pytest

from nearkin.embed.embedder import Embedder
from nearkin.embed.recipe import Recipe
from nearkin.errors import DamagedError, InputError, MissingExtraError


def test_no_flags_give_the_default():
    assert Recipe.from_flags(None, None, None, None) == Recipe("facebook/dinov2-small")


@pytest.mark.parametrize(
    ("text", "size"),
    [("224", "224"), ("256 X 128", "256x128"), ("256,128", "256x128"), ("MAX:1024", "max:1024")],
)
def test_sizes(text, size):
    assert Recipe.from_flags(None, text, None, None).size == size


@pytest.mark.parametrize(
    ("mean", "std"), [("0.5", "1/2"), ("[0.5, 0.5, 0.5]", "0.5 0.5 0.5"), ("127.5", "127.5,127.5,127.5")]
)
def test_normalization_on_either_scale(mean, std):
    recipe = Recipe.from_flags(None, None, mean, std)
    assert recipe.mean == recipe.std == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("0", None, None), "--image-size"),
        (("big", None, None), "--image-size"),
        (("99999", None, None), "4096"),
        ((None, "0.1,0.2", None), "--mean"),
        ((None, "nan", None), "--mean"),
        ((None, "1e999", None), "--mean"),
        ((None, None, "1/0"), "--std"),
        ((None, None, "0"), "above 0"),
        ((None, "123,116,103", None), "both"),
    ],
)
def test_invalid_flags_are_rejected(flags, message):
    with pytest.raises(InputError, match=message):
        Recipe.from_flags(None, *flags)


def test_json_round_trip():
    recipe = Recipe("m.onnx", "max:512", (0.1, 0.2, 0.3), (1.0, 1.0, 1.0), "xxh3:00")
    assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe
    with pytest.raises(DamagedError, match="whiten"):
        Recipe.from_json({"whiten": True})


@pytest.mark.parametrize(
    ("model", "module", "extra"), [("a/b", "torch", "images"), ("m.ONNX", "onnxruntime", "onnx")]
)
def test_a_missing_extra_is_named(monkeypatch, model, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"pip install .*\[{extra}\]"):
        Embedder(Recipe(model))


def test_importing_loads_no_runtime():
    runtimes = {"torch", "onnxruntime", "cv2"}
    code = f"import sys, nearkin.embed.image_directory; sys.exit(bool({runtimes} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
