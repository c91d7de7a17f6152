from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from api import shop
from nearkin import Gallery
from nearkin.embed.recipe import Recipe
from nearkin.sample import get_sample_directory
from servers import open_client, run_server


@pytest.fixture(scope="package")
def gallery_directory(tmp_path_factory):
    """The galleries of `server`. No test changes `shop` or `blank`."""
    gallery_directory = tmp_path_factory.mktemp("galleries")
    for name in ("shop", "live", "tuned", "rebuilt", "compacted"):
        shop.build_shop(gallery_directory / name)
    shop.build_shop(gallery_directory / "pair", 2)
    Gallery.create(gallery_directory / "empty", 4, metric="l2")
    Gallery.create(gallery_directory / "blank", 4)
    Gallery.create(gallery_directory / "demo", 3)
    if find_spec("onnx") and find_spec("onnxruntime"):
        source_directory = tmp_path_factory.mktemp("images")
        recipe = Recipe(str(shop.write_model(source_directory / "model.onnx")))
        Gallery.build(
            shop.write_images(source_directory / "all"), gallery_directory / "photos", recipe=recipe
        )
    return gallery_directory


@pytest.fixture(scope="package")
def server(gallery_directory):
    """A server with two workers and a generated key."""
    paths = sorted(gallery_directory.iterdir(), key=lambda path: path.name != "shop")
    flags = ["--allow-host", "photos.example", "--cors-origin", "https://Shop.example:443/"]
    with run_server(*paths, get_sample_directory(), *flags, workers=2) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def worker_clients(server):
    """One client for each worker, with a connection that only that worker could accept."""
    with ExitStack() as stack:
        clients, worker_ids = [], set()
        for other_worker in server.workers:
            client = open_client(server.url, server.key_headers)
            clients.append(stack.enter_context(client))
            with shop.suspend_processes(other_worker):
                worker_ids.add(client.get("/galleries").headers["x-request-id"].partition("-")[0])
        assert len(worker_ids) == 2
        yield clients
