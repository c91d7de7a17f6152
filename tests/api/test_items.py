import asyncio
import base64
import io
import json
from unittest.mock import ANY
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from PIL import Image

from api.shop import (
    COLOURS,
    IDS,
    QUERIES,
    assert_error,
    assert_ok,
    encode_png,
    get_hit_ids,
    write_images,
    write_model,
)
from nearkin import Gallery
from nearkin.embed.recipe import Recipe
from nearkin.gallery.image_embedding import GalleryModel
from nearkin.server.app import create_app
from nearkin.server.config import ServerConfig
from nearkin.server.workers.worker_state import WorkerState

LIVE, PHOTOS, VECTOR = {"gallery": "live"}, {"gallery": "photos"}, QUERIES[0].tolist()


def put_items(client, *items, params=LIVE):
    return client.put("/items", params=params, content=json.dumps({"items": items}))


def test_each_worker_sees_what_the_other_acknowledged(worker_clients):
    for round_index, vector in enumerate(QUERIES.tolist()):
        writer, reader = worker_clients[round_index % 2], worker_clients[1 - round_index % 2]
        query = {"vector": vector, "k": 1, "rerank": {"method": "none"}}
        for version in (1, 2):
            assert_ok(
                put_items(writer, {"id": "new/a.jpg", "vector": vector, "metadata": {"version": version}})
            )
            hit = assert_ok(reader.post("/search", params=LIVE, json=query))["hits"][0]
            assert (hit["id"], hit["metadata"]) == ("new/a.jpg", {"version": version})
        assert_ok(reader.delete("/items/new/a.jpg", params=LIVE))
        assert get_hit_ids(assert_ok(writer.post("/search", params=LIVE, json=query))) != ["new/a.jpg"]
        assert_error(writer.get("/items/new/a.jpg", params=LIVE), 404, "new/a.jpg")


def test_an_empty_gallery_can_be_filled(client):
    params = {"gallery": "empty"}
    assert assert_ok(client.post("/search", params=params, json={"vector": [1, 0, 0, 0]})) == {"hits": []}
    for size in range(1, 6):
        write_reply = assert_ok(
            put_items(client, {"id": f"{size}", "vector": [size, 0, 0, 0]}, params=params)
        )
        assert write_reply == {"count": 1, "size": size}
        result = assert_ok(client.post("/search", params=params, json={"vector": [0, 0, 0, 0]}))
        assert sorted(hit["original_distance"] for hit in result["hits"]) == [1, 4, 9, 16, 25][:size]
    assert assert_ok(client.get("/items/3", params=params)) == {
        "id": "3",
        "vector": [3, 0, 0, 0],
        "metadata": {},
    }
    assert assert_ok(client.post("/items/delete", params=params, json={"ids": ["1", "3"]})) == {
        "count": 2,
        "size": 3,
    }
    page = assert_ok(client.get("/items", params=params | {"offset": 1, "limit": 1}))
    assert page == {"items": [{"id": "4", "metadata": {}}], "size": 3, "count": 3, "offset": 1, "next": ANY}


def test_any_text_is_a_valid_id(client):
    ids = ["a", "a\n", "a\nb", "/a//b/", "delete", "50% ?#&", "ü猫😀", "<b>'; --", "\0", "a/../b", " "]
    assert_ok(put_items(client, *({"id": id, "vector": VECTOR, "metadata": {id: id}} for id in ids)))
    for id in reversed(ids):
        path = "/items/" + quote(id, safe="")
        assert assert_ok(client.get(path, params=LIVE))["metadata"] == {id: id}
        assert_ok(client.delete(path, params=LIVE))
        assert_error(client.delete(path, params=LIVE), 404)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"id": "good", "vector": VECTOR}, "duplicate id 'good'"),
        ({"id": "b", "vector": [1]}, "item 1 ('b'): the vector has 1 dimensions but the gallery has 16"),
        ({"id": "b", "vector": [0] * 16}, "item 1"),
        ({"id": "b", "vector": [float("nan")] * 16}, "NaN"),
        ({"id": "b"}, "either a vector or an image"),
        ({"id": "b", "image": "AAAA"}, "records no model"),
        ({"id": "", "vector": VECTOR}, "items.1.id"),
        ({"id": "b", "vector": VECTOR, "metadata": [1]}, "items.1.metadata"),
        ({"id": "b", "vector": VECTOR, "metadata": {"n": 10**30}}, "cannot be stored"),
        ({"id": "b", "vector": VECTOR, "payload": {}}, "payload is not a known field"),
    ],
)
def test_one_invalid_item_rejects_the_batch(client, item, cause):
    assert_error(put_items(client, {"id": "good", "vector": VECTOR}, item), 422, cause)
    assert_error(client.get("/items/good", params=LIVE), 404)


def test_one_unknown_id_rejects_the_deletion(client):
    assert_error(client.post("/items/delete", params=LIVE, json={"ids": [IDS[0], "x"]}), 404, "'x'")
    assert_ok(client.get(f"/items/{IDS[0]}", params=LIVE))


@pytest.fixture
def stock(client):
    """Nine items of `live`, and the filter that matches them."""
    stock_filter = {"stock": {"exists": True}}
    items = [
        {
            "id": f"Stock/{n}",
            "vector": QUERIES[n].tolist(),
            "metadata": {"stock": n, "tags": {"a": 1, "b": 2}},
        }
        for n in range(9)
    ]
    assert_ok(put_items(client, *items))
    yield stock_filter
    assert_ok(client.post("/items/delete", params=LIVE, json={"filter": stock_filter}))


def list_items(client, filter=None, **params):
    if filter is not None:
        params["filter"] = json.dumps(filter)
    return assert_ok(client.get("/items", params=LIVE | params))


def test_patches_merge_and_reach_the_other_worker(worker_clients, stock):
    def patch(**body):
        return worker_clients[0].patch("/items", params=LIVE, json=body)

    def get_metadata(number):
        return assert_ok(worker_clients[1].get(f"/items/Stock/{number}", params=LIVE))["metadata"]

    items = [{"id": "Stock/0", "metadata": {"tags": {"a": None, "c": 3}}}, {"id": "x", "metadata": {}}]
    assert_error(patch(items=items), 404, "'x'")
    assert get_metadata(0) == {"stock": 0, "tags": {"a": 1, "b": 2}}
    assert assert_ok(patch(items=items, missing_ok=True))["count"] == 1
    assert get_metadata(0) == {"stock": 0, "tags": {"b": 2, "c": 3}}
    assert assert_ok(patch(filter={"stock": {"gte": 7}}, metadata={"tags": None}))["count"] == 2
    assert [get_metadata(number) for number in (7, 8)] == [{"stock": 7}, {"stock": 8}]
    assert assert_ok(patch(items=[]))["count"] == 0
    for body in ({}, {"filter": stock}, {"metadata": {}}, {"items": [], "metadata": {}}):
        assert_error(patch(**body), 422, "either `items`")


def test_delete_by_filter_and_with_missing_ok(client, stock):
    def delete(**body):
        return client.post("/items/delete", params=LIVE, json=body)

    assert assert_ok(delete(filter={"stock": {"lt": 3}}))["count"] == 3
    assert assert_ok(delete(ids=["Stock/2", "Stock/3"], missing_ok=True))["count"] == 1
    assert_error(delete(filter={}), 422, "every item")
    assert_error(delete(), 422, "either")
    assert_error(delete(ids=["Stock/4"], filter=stock), 422, "either")
    assert [item["metadata"]["stock"] for item in list_items(client, stock)["items"]] == [4, 5, 6, 7, 8]


def test_a_cursor_gives_each_item_once_while_they_are_rewritten(worker_clients, stock):
    seen, params = [], {"limit": 2}
    for round_index in range(5):
        page = list_items(worker_clients[round_index % 2], stock, vectors=True, **params)
        assert (page["count"], page["offset"]) == (9, len(seen))
        seen += [item["id"] for item in page["items"]]
        assert_ok(put_items(worker_clients[0], *page["items"]))
        params["cursor"] = page["next"]
    assert (seen, page["next"]) == ([f"Stock/{number}" for number in range(9)], None)


def test_listing_by_id_substring_and_with_vectors(client, stock):
    assert list_items(client, id_contains="sTOCK/")["count"] == 9
    (item,) = list_items(client, {"stock": {"gt": 0}}, id_contains="ck/4", vectors="base64")["items"]
    vector = np.frombuffer(base64.b64decode(item["vector"]), "<f4")
    assert vector == pytest.approx(QUERIES[4] / np.linalg.norm(QUERIES[4]), abs=1e-6)
    assert list_items(client, stock, vectors="false")["items"][0].keys() == {"id", "metadata"}


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"filter": "{"}, "not valid JSON"),
        ({"filter": "null"}, "give an object"),
        ({"filter": '{"shelf": {"near": 1}}'}, "near"),
        ({"cursor": "first"}, "cursor"),
        ({"vectors": "hex"}, "vectors"),
        ({"limits": 1}, "'limits'"),
    ],
)
def test_invalid_listings(client, params, cause):
    assert_error(client.get("/items", params=params), 422, cause)


@pytest.mark.parametrize("route", ["PUT /galleries/a", "DELETE /galleries/shop", "DELETE /aliases/a"])
def test_gallery_changes_require_a_root(client, route):
    assert_error(client.request(*route.split(), json={"dimension": 2}), 409, "--root")


@pytest.fixture
def search_image(client, gallery_directory):
    if not (gallery_directory / "photos").exists():
        pytest.skip("onnx and onnxruntime are not installed")
    return lambda image, **form: client.post(
        "/search/image", params=PHOTOS, files={"image": image}, data=form
    )


def test_search_by_a_crop_of_an_image(search_image):
    image, options = encode_png(*COLOURS.values()), '{"k": 3}'
    for index, name in enumerate(COLOURS):
        result = assert_ok(search_image(image, box=f"{32 * index},0,{32 * index + 32},32", options=options))
        assert [hit["metadata"]["label"] for hit in result["hits"]] == [name] * 3


def test_boxes_and_options_as_generated_clients_send_them(client, search_image):
    image = encode_png(*COLOURS.values())
    expected = assert_ok(search_image(image, box="32,0,64,32", options='{"k": 3}'))
    assert assert_ok(search_image(image, box="[32, 0, 64, 32]", options='{"k": 3}')) == expected
    files = {"image": image, "options": ("blob", '{"k": 3}', "application/json")}
    response = client.post("/search/image", params=PHOTOS, files=files, data={"box": [32, 0, 64, 32]})
    assert assert_ok(response) == expected
    response = client.post("/search/image", params=PHOTOS, files=[("image", image)] * 2)
    assert "zip" not in assert_error(response, 422, "send one image")["message"]


def test_an_added_image_is_embedded_like_a_query(client, search_image):
    image = encode_png((240, 240, 0))
    assert_ok(put_items(client, {"id": "yellow", "image": base64.b64encode(image).decode()}, params=PHOTOS))
    hit = assert_ok(search_image(image, options='{"rerank": {"method": "none"}}'))["hits"][0]
    assert (hit["id"], hit["distance"]) == ("yellow", pytest.approx(0, abs=1e-6))
    assert_ok(client.delete("/items/yellow", params=PHOTOS))


def test_a_thumbnail_follows_its_item(client, search_image):
    headers = {}
    for colour in COLOURS.values():
        assert_ok(
            put_items(
                client, {"id": "shown", "image": base64.b64encode(encode_png(colour)).decode()}, params=PHOTOS
            )
        )
        response = client.get("/pictures/shown", params=PHOTOS, headers=headers)
        assert Image.open(io.BytesIO(response.content)).getpixel((5, 5)) == colour
        assert "no-cache" in response.headers["cache-control"]
        headers = {"if-none-match": response.headers["etag"]}
        assert client.get("/pictures/shown", params=PHOTOS, headers=headers).status_code == 304
    assert_ok(client.delete("/items/shown", params=PHOTOS))
    assert_error(client.get("/pictures/shown", params=PHOTOS, headers=headers), 404)


def test_invalid_images(client, search_image):
    image = encode_png(COLOURS["red"])
    assert_error(search_image(b"<html>"), 422, "not a JPEG")
    assert_error(search_image(b""), 422)
    assert_error(search_image(image, box="1,2,3"), 422, "box")
    assert_error(search_image(image, box="40,40,50,50"), 422, "box")
    assert_error(search_image(image, options="{"), 422, "not valid JSON")
    assert_error(search_image(image, url="x"), 422, "'url' is not a known field")
    assert_error(client.post("/search/image", params=PHOTOS, data={"image": "/etc/hostname"}), 422, "image")
    assert_error(client.post("/search/image", params=PHOTOS, content=image), 422, "image")
    assert_error(client.post("/search/image", files={"image": image}), 422, "records no model")


def test_thumbnails_are_of_items_only(client, search_image):
    response = client.get("/pictures/blue/0.png", params=PHOTOS)
    colour = Image.open(io.BytesIO(response.content)).convert("RGB").getpixel((5, 5))
    assert colour == pytest.approx(COLOURS["blue"], abs=4)
    assert_error(client.get("/pictures/..%2Fmodel.onnx", params=PHOTOS), 404)
    assert_error(client.get(f"/pictures/{IDS[0]}"), 404, "--images")
    assert_ok(put_items(client, {"id": "../model.onnx", "vector": [1, 2, 3]}, params=PHOTOS))
    assert_error(client.get("/pictures/..%2Fmodel.onnx", params=PHOTOS), 404)
    assert_ok(client.post("/items/delete", params=PHOTOS, json={"ids": ["../model.onnx"]}))


def test_an_image_is_embedded_by_the_snapshot_that_is_searched(tmp_path, monkeypatch):
    model, images = str(write_model(tmp_path / "model.onnx")), write_images(tmp_path / "images")
    gallery_directory = Gallery.build(images, tmp_path / "photos", recipe=Recipe(model)).path
    embed, rebuilt = GalleryModel.embed_image, Recipe.from_flags(model, None, "0.9,0.1,0.5", "0.1,1,1")

    def embed_between_rebuilds(*arguments, **options):
        Gallery.build(images, gallery_directory, recipe=rebuilt, overwrite=True)
        vector = embed(*arguments, **options)
        Gallery.build(images, gallery_directory, recipe=Recipe(model), overwrite=True)
        return vector

    async def search(app):
        events, form = asyncio.Queue(), {"options": '{"rerank": {"method": "none"}}'}
        events.put_nowait({"type": "lifespan.startup"})
        lifespan = asyncio.create_task(app({"type": "lifespan"}, events.get, asyncio.Queue().put))
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as client:
            response = await client.post(
                "/search/image", files={"image": encode_png(COLOURS["red"])}, data=form
            )
        events.put_nowait({"type": "lifespan.shutdown"})
        await lifespan
        return response

    (tmp_path / "metrics").mkdir()
    config = ServerConfig({"photos": gallery_directory}, allow_anonymous=True)
    monkeypatch.setattr(GalleryModel, "embed_image", embed_between_rebuilds)
    hit = assert_ok(asyncio.run(search(create_app(WorkerState(config, tmp_path / "metrics")))))["hits"][0]
    assert (hit["id"], hit["distance"]) == ("red/0.png", pytest.approx(0, abs=1e-6))
