"""Putting images: one write uses one model, and each item keeps its thumbnail."""

import io

import numpy as np
import pytest
from PIL import Image

from api.shop import encode_png, write_model
from nearkin import Gallery
from nearkin.embed.embedder import Embedder
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, UnavailableError

RED, BLUE = encode_png((200, 30, 30)), encode_png((30, 30, 200))


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    """Two recipes that give different vectors of the same dimension."""
    model = str(write_model(tmp_path_factory.mktemp("model") / "colour.onnx"))
    return [Recipe(model, mean=(mean,) * 3, std=(1.0,) * 3) for mean in (0.0, 0.5)]


def build_gallery(directory, recipe):
    return Gallery.build(np.eye(3), directory, metric="l2", recipe=recipe, overwrite=True)


def rebuild_during_the_next_embedding(monkeypatch, directory, recipe):
    embed = Embedder.embed_preprocessed

    def rebuild_and_embed(self, inputs):
        monkeypatch.setattr(Embedder, "embed_preprocessed", embed)
        build_gallery(directory, recipe)
        return embed(self, inputs)

    monkeypatch.setattr(Embedder, "embed_preprocessed", rebuild_and_embed)


def test_images_are_embedded_again_when_the_model_changes_meanwhile(recipes, tmp_path, monkeypatch):
    gallery = build_gallery(tmp_path, recipes[0])
    rebuild_during_the_next_embedding(monkeypatch, tmp_path, recipes[1])
    gallery.put(["red", "blue"], pictures=[RED, BLUE])
    np.testing.assert_allclose(gallery.get("red").vector, np.divide((200, 30, 30), 255) - 0.5, atol=1e-5)
    np.testing.assert_allclose(gallery.get("blue").vector, np.divide((30, 30, 200), 255) - 0.5, atol=1e-5)


def test_a_vector_is_not_stored_under_another_model(recipes, tmp_path, monkeypatch):
    gallery = build_gallery(tmp_path, recipes[0])
    rebuild_during_the_next_embedding(monkeypatch, tmp_path, recipes[1])
    with pytest.raises(UnavailableError, match="another model"):
        gallery.put(["red", "vector"], [None, [1, 2, 3]], pictures=[RED, None])
    assert len(gallery) == 3


def test_a_thumbnail_follows_its_item(recipes, tmp_path):
    gallery = build_gallery(tmp_path / "live", recipes[0])
    gallery.put(["a", "b", "c", "d"], [None, None, None, [1, 2, 3]], pictures=[RED, RED, RED, None])
    gallery.put(["a"], pictures=[BLUE])
    gallery.put(["b"], [[1, 2, 3]])
    gallery.patch("c", {"price": 1})

    def get_thumbnail_colour(handle, id):
        snapshot = handle.get_snapshot()
        thumbnail = snapshot.catalogue.get_thumbnail(snapshot.require_row(id))
        return thumbnail and Image.open(io.BytesIO(thumbnail)).getpixel((0, 0))

    for _ in range(3):
        gallery.backup(tmp_path / "copy", overwrite=True)
        for handle in (gallery, Gallery.open(tmp_path / "copy")):
            assert [get_thumbnail_colour(handle, id) for id in "0abcd"] == [
                b"",
                (30, 30, 200),
                b"",
                (200, 30, 30),
                b"",
            ]
        gallery.compact()
    gallery.delete(["a", "c"])
    gallery.compact()
    assert not any(b"\x89PNG" in path.read_bytes() for path in gallery.path.glob("*/*"))


def test_an_invalid_image_names_its_item_and_nothing_is_written(recipes, tmp_path):
    gallery = build_gallery(tmp_path, recipes[0])
    for vectors, images, message in [
        (None, [RED, b"not an image"], r"item 1 \('b'\)"),
        ([None, [1, 2, 3]], [RED, RED], "either a vector or an image"),
        (None, [RED], "2 ids"),
        (None, None, "neither"),
        (None, [None, None], "neither"),
        ([None, [1, 2]], [RED, None], r"item 1 \('b'\).*2 dimensions"),
    ]:
        with pytest.raises(InputError, match=message):
            gallery.put(["a", "b"], vectors, pictures=images)
    assert len(gallery) == 3
