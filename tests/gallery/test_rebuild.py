"""Building from a gallery."""

import io
import shutil
import zipfile

import faiss
import numpy as np
import pytest
from PIL import Image

import reference
from nearkin import Gallery
from nearkin.embed.encoder import Encoder
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, ReadOnlyError
from read_only_guard import assert_only_read

VECTORS = reference.make_clustered_vectors(420)[0]
COLOURS = np.random.default_rng(0).integers(20, 256, (30, 3)).tolist()


@pytest.fixture
def shop(tmp_path):
    """A gallery with settings of its own and every kind of pending write."""
    labels = [{"label": row % 7} for row in range(400)]
    options = {"metric": "l2", "index": "IVF4,SQ8", "k1": 9, "rerank": {"lambda": 0.45}}
    Gallery.build(VECTORS[:400], tmp_path / "shop", metadata=labels, **options)
    gallery = Gallery.open(tmp_path / "shop", auto_compact=False)
    gallery.put(["new", "3"], VECTORS[400:402], [{"site": {"city": "Oslo"}}, None])
    gallery.patch(["4"], {"price": 9.5})
    gallery.delete(["5"])
    return gallery


def list_items(gallery):
    return [(item.id, item.vector.tolist(), item.metadata) for item in gallery.items(vectors=True)]


def call_during_build(write, step="Encoding"):
    """Return a progress callback that calls `write` once, in the middle of a build."""
    pending = [write]

    def report_progress(name, done, total):
        if name.startswith(step) and pending:
            pending.pop()()

    report_progress.pending = pending
    return report_progress


@pytest.mark.parametrize("in_place", [True, False])
def test_only_given_options_change_and_concurrent_writes_are_kept(shop, tmp_path, in_place):
    expected = []

    def write_items():
        shop.put(["later", "6"], VECTORS[402:404], [{"a": 1}, {"b": 2}])
        shop.patch(filter={"label": 2}, metadata={"sale": True})
        shop.delete(["new", "7"])
        expected.extend(list_items(shop))

    settings = shop.info().rerank
    output_directory = shop.path if in_place else tmp_path / "other"
    rebuilt = Gallery.build(
        shop.path, output_directory, index="HNSW8", progress=call_during_build(write_items)
    )
    assert list_items(rebuilt) == expected == list_items(shop)
    assert (rebuilt.info().index, rebuilt.info().metric, rebuilt.info().rerank) == ("HNSW8", "l2", settings)
    assert shop.info().index == ("HNSW8" if in_place else "IVF4,SQ8")
    rebuilt.verify()
    with pytest.raises(InputError, match="has taken writes"):
        Gallery.build(VECTORS, output_directory, overwrite=True)


def test_shards_settings_and_index_change_and_change_back(shop):
    expected = list_items(shop)
    info = Gallery.build(shop, shop.path, shards=3, k1=12).info()
    assert (info.shards, info.index, info.rerank["k1"], info.rerank["lambda"]) == (3, "IVF4,SQ8", 12, 0.45)
    info = Gallery.build(shop, shop.path, index="auto", rerank="pool").info()
    assert (info.shards, info.index, info.rerank["method"]) == (3, "Flat", "pool")
    with pytest.raises(ReadOnlyError, match="sharded"):
        shop.delete(["1"])
    Gallery.build(shop, shop.path, shards=1)
    assert list_items(shop) == expected
    assert shop.delete(["1"]) == 1


def test_rebuild_into_shards_never_drops_a_write(shop):
    with pytest.raises(ReadOnlyError, match="took writes meanwhile"):
        Gallery.build(shop, shop.path, shards=2, progress=call_during_build(lambda: shop.delete(["1"])))
    assert "1" not in shop and shop.info().shards == 1


def test_new_metric_applies_to_concurrent_writes(shop):
    Gallery.build(
        shop,
        shop.path,
        metric="cosine",
        progress=call_during_build(lambda: shop.put(["later"], 9 * VECTORS[-1:])),
    )
    assert np.linalg.norm([vector for _, vector, _ in list_items(shop)], axis=1) == pytest.approx(1)
    assert shop.search(VECTORS[-1], rerank="none")[0].id == "later"


def test_source_gallery_is_only_read_and_can_then_be_removed(shop, tmp_path):
    expected = list_items(shop)
    with assert_only_read(shop.path):
        rebuilt = Gallery.build(shop.path, tmp_path / "other")
    shutil.rmtree(shop.path)
    rebuilt.compact()
    assert list_items(Gallery.open(rebuilt.path)) == expected


def test_imported_index_is_kept_while_it_matches_the_options(tmp_path):
    index = faiss.index_factory(16, "IVF4,Flat")
    index.train(VECTORS)
    index.add(VECTORS)
    faiss.write_index(index, str(tmp_path / "a.index"))
    imported = Gallery.build(tmp_path / "a.index", tmp_path / "imported")
    changes = [{"k1": 7}, {"shards": 2}, {"metric": "cosine"}, {"index": "HNSW8"}]
    names = [Gallery.build(imported, **options).info().index for options in changes]
    assert names == ["IndexIVFFlat", "Flat", "Flat", "HNSW8"]


def test_rejected_rebuild_leaves_both_galleries_unchanged(shop, tmp_path):
    other = Gallery.build(VECTORS, tmp_path / "other")
    expected = list_items(shop)
    with pytest.raises(InputError, match="pass --overwrite"):
        Gallery.build(shop, other.path)
    with pytest.raises(InputError, match=r"has taken writes.*--discard-writes"):
        Gallery.build(
            shop, other.path, overwrite=True, progress=call_during_build(lambda: other.delete(["0"]))
        )
    with pytest.raises(InputError, match="leave out --ids"):
        Gallery.build(shop, shop.path, ids=["a"])
    with pytest.raises(InputError, match="cannot build this index"):
        Gallery.build(shop, shop.path, index="IVF1000,Flat")
    assert (list_items(shop), len(other)) == (expected, 419)
    assert list_items(Gallery.build(shop, other.path, discard_writes=True)) == expected


def encode_png(colour, size=(24, 16)):
    Image.new("RGB", size, tuple(colour)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def album(tmp_path, monkeypatch):
    """A gallery of plain images. The model `rgb` gives their colour, and `wide` also their width."""

    def load_encoder(recipe, threads, full_precision):
        def prepare_image(image):
            values = [*image.getpixel((0, 0)), image.width]
            return np.float32(values[: {"rgb": 3, "wide": 4}[recipe.model]])

        return Encoder(recipe, prepare_image, lambda batch: batch, "cpu", 16)

    monkeypatch.setattr("nearkin.embed.embedder.load_torch", load_encoder)
    monkeypatch.setattr("nearkin.embed.embedder.ISOLATE_TORCH", False)
    (directory := tmp_path / "images" / "plain").mkdir(parents=True)
    for number, colour in enumerate(COLOURS[:20]):
        (directory / f"{number:02}.png").write_bytes(encode_png(colour))
    with assert_only_read(directory.parent):
        Gallery.build(directory.parent, tmp_path / "album", recipe=Recipe("rgb"), metric="l2")
    return Gallery.open(tmp_path / "album", auto_compact=False)


@pytest.mark.parametrize("zipped", [False, True])
def test_new_model_embeds_the_image_of_each_item(album, tmp_path, zipped, caplog):
    images, options = tmp_path / "images", {}
    (images / "large.png").write_bytes(encode_png(COLOURS[20], (600, 400)))
    (images / "later.png").write_bytes(encode_png(COLOURS[21]))
    album.put(
        ["large.png", "plain/01.png"], pictures=[images / "large.png", encode_png(COLOURS[22], (30, 30))]
    )
    album.patch(["plain/02.png"], {"price": 5})
    album.delete(["plain/03.png"])
    if zipped:
        with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
            for path in images.rglob("*.png"):
                archive.write(path, path.relative_to(images))
        shutil.rmtree(images)
        options["images"] = tmp_path / "images.zip"

    def write_items():
        album.put(["sent"], pictures=[encode_png(COLOURS[23], (40, 40))], metadata=[{"sent": True}])
        album.put(["later.png"], [COLOURS[21]])
        album.delete(["plain/04.png"])

    Gallery.build(
        album, album.path, recipe=Recipe("wide"), progress=call_during_build(write_items), **options
    )
    expected = {f"plain/{number:02}.png": [*COLOURS[number], 24] for number in (0, 2, *range(5, 20))}
    expected |= {"large.png": [*COLOURS[20], 600], "later.png": [*COLOURS[21], 24]}
    expected |= {"plain/01.png": [*COLOURS[22], 30], "sent": [*COLOURS[23], 40]}
    assert {id: vector for id, vector, _ in list_items(album)} == expected
    assert album.get("plain/02.png").metadata == {"label": "plain", "price": 5}
    assert album.search(album.embed(encode_png(COLOURS[23], (40, 40))), k=1)[0].metadata == {"sent": True}
    assert "only a thumbnail, of at most 256 pixels a side, to embed for plain/01.png, sent;" in caplog.text


@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_item_without_an_image_aborts_a_model_change(album, when):
    progress = call_during_build(lambda: album.put(["bare"], [[1, 2, 3]]))
    if when == "before":
        progress.pending.pop()()
    with pytest.raises(InputError, match="there is none for bare; nothing was changed"):
        Gallery.build(album, album.path, recipe=Recipe("wide"), progress=progress)
    assert (len(album), album.get("bare").vector.tolist()) == (21, [1, 2, 3])
    # The gallery's own model is no change, so it needs no images.
    assert len(Gallery.build(album, album.path, recipe=Recipe("rgb"))) == 21


def test_damaged_image_aborts_a_model_change(album, tmp_path):
    (tmp_path / "images" / "plain" / "07.png").write_bytes(b"no image")
    with pytest.raises(InputError, match=r"image of 'plain/07\.png' cannot be embedded"):
        Gallery.build(album, album.path, recipe=Recipe("wide"))
    assert (len(album), album.info().dimension) == (20, 3)
