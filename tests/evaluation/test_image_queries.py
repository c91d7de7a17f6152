"""Directories of images as queries, embedded by a model whose output is an image's mean colour."""

import json

import pytest

from api.shop import encode_png, write_model
from nearkin import Gallery, compare, evaluate
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from textures import make_texture

RED, GREEN, BLUE = (200, 30, 30), (30, 200, 30), (30, 30, 200)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return Recipe(str(write_model(tmp_path_factory.mktemp("model") / "colour.onnx")))


def write_images(directory, images):
    for name, content in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture(scope="module")
def gallery(recipe, tmp_path_factory):
    images = {"red/0.png": encode_png(RED), "green/0.png": encode_png(GREEN), "blue/0.png": encode_png(BLUE)}
    return Gallery.build(write_images(tmp_path_factory.mktemp("catalog"), images), recipe=recipe)


def test_a_query_is_not_the_item_with_its_relative_path(gallery, tmp_path):
    images = {"red/0.png": encode_png((180, 60, 30)), "green/0.png": encode_png((30, 90, 180))}
    report = evaluate(
        gallery, queries=write_images(tmp_path / "photos", images), rerank="none", per_query=True
    )
    scores = {query.name: query.baseline["all"]["map"] for query in report.per_query}
    assert scores == {"photos/green/0.png": 0.5, "photos/red/0.png": 1}


def test_queries_are_cropped_to_their_boxes(gallery, tmp_path):
    write_images(tmp_path, {"flag.png": encode_png(RED, BLUE, BLUE), "other.png": encode_png(GREEN)})
    truth = {"qimlist": ["flag"], "gnd": [{"ok": ["red/0"], "bbx": [0, 0, 32, 32]}]}
    (tmp_path / "gnd.json").write_text(json.dumps(truth))
    report = evaluate(gallery, tmp_path / "gnd.json", queries=tmp_path, rerank="none")
    assert report.baseline["all"] == {"map": 1, "queries": 1}


def test_query_images_need_a_model(tmp_path):
    with pytest.raises(InputError, match="records no model"):
        evaluate([[1.0, 0.0], [0.0, 1.0]], [0, 1], queries=write_images(tmp_path, {"0.png": encode_png(RED)}))


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    """Twelve textures of nearly one mean colour, and a crop of each, which only local features can match."""
    pytest.importorskip("cv2")
    root = tmp_path_factory.mktemp("textures")
    for seed in range(12):
        image = make_texture(seed)
        for split, version in (("gallery", image), ("query", image.crop((20, 10, 110, 100)))):
            (root / split / str(seed)).mkdir(parents=True)
            version.save(root / split / str(seed) / "0.png")
    return root


@pytest.mark.parametrize("verified_count", [None, 4, 0])
def test_query_images_are_verified_as_their_searches_are(textures, recipe, verified_count):
    gallery, rerank = Gallery.build(textures / "gallery", recipe=recipe), {"geometric": verified_count}
    report = evaluate(gallery, queries=textures / "query", rerank=rerank, per_query=True)
    for query in report.per_query:
        hits = gallery.search(image=textures / query.name, k=12, rerank=rerank, exact=True)
        rank = 1 + [hit.id for hit in hits].index(query.name.removeprefix("query/"))
        assert query.reranked["all"]["map"] == pytest.approx(1 / rank)
    assert report.rerank.get("geometric") == {None: 200, 4: 4, 0: None}[verified_count]
    if verified_count is None:
        assert report.baseline["all"]["map"] < report.reranked["all"]["map"] == 1
        assert report.examples.gained[0].reranked_hits[0].mark == "right"


def test_gallery_items_are_verified_on_request(textures, recipe):
    gallery = Gallery.build(textures, recipe=recipe)
    rows = compare(gallery, rerank=[None, {"method": "none", "geometric": 12}]).rows
    assert rows[0].scores["all"]["map"] < rows[1].scores["all"]["map"] == 1
    with pytest.raises(InputError, match="needs the queries' images"):
        evaluate(gallery, queries=[[1.0, 2.0, 3.0]], query_labels=["0"], rerank={"geometric": 5})


def test_listed_images_are_verified_on_request(textures, recipe):
    names = [[f"{split}/{seed}/0.png" for seed in range(12)] for split in ("gallery", "query")]
    entries = [{"ok": [seed], "bbx": [0, 0, 80, 80]} for seed in range(12)]
    truth = {"imlist": names[0], "qimlist": names[1], "gnd": entries}
    report = evaluate(textures, truth, build={"recipe": recipe}, rerank={"geometric": 12})
    assert report.baseline["all"]["map"] < report.reranked["all"]["map"] == 1
