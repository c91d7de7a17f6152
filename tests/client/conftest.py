import itertools
import shutil
from importlib.util import find_spec

import pytest

import nearkin
from api import shop
from nearkin.embed.recipe import Recipe
from servers import run_server

KEY, READ_KEY = "a-key-that-may-write", "a-key-that-only-reads"
_copy_numbers = itertools.count()


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    """The directory that is served. No test changes `shop`."""
    root = tmp_path_factory.mktemp("root")
    shop.build_shop(root / "shop")
    shop.build_shop(root / "frozen", 24, read_only="it is an archive")
    if find_spec("onnx") and find_spec("onnxruntime"):
        image_directory = tmp_path_factory.mktemp("images")
        recipe = Recipe(str(shop.write_model(image_directory / "model.onnx")))
        nearkin.Gallery.build(shop.write_images(image_directory / "all"), root / "photos", recipe=recipe)
    return root


@pytest.fixture(scope="package")
def server(root):
    keys = {"NEARKIN_API_KEY": KEY, "NEARKIN_READ_ONLY_KEY": READ_KEY}
    with run_server("--root", root, env=keys) as server:
        yield server


@pytest.fixture(params=["local", "remote"])
def open_gallery(request, root):
    """Opens a gallery of the root by its name, locally or through the server."""
    if request.param == "local":
        return lambda name: nearkin.Gallery.open(root / name, auto_compact=False)
    server = request.getfixturevalue("server")
    return lambda name: nearkin.connect(server.url, KEY, name)


@pytest.fixture
def copy_gallery(root, tmp_path):
    """Copies a gallery of the root, and returns the copy's name."""

    def copy(name="shop"):
        copy_name = f"copy-{next(_copy_numbers)}"
        shutil.copytree(root / name, tmp_path / copy_name)
        (tmp_path / copy_name).rename(root / copy_name)
        return copy_name

    return copy


@pytest.fixture
def gallery(open_gallery):
    return open_gallery("shop")


@pytest.fixture
def writable_gallery(open_gallery, copy_gallery):
    """A copy of the shop that the test may change."""
    return open_gallery(copy_gallery())
