"""The matched region, search by text, and the files of duplicates."""

import io

import pytest
from PIL import Image

from nearkin import Gallery
from nearkin.embed.recipe import Recipe
from servers import wait_until
from textures import make_texture
from web.gallery_fixtures import COLOURS, HUES, MARKUP, find_nearest_colour
from web.page_actions import (
    build_link,
    click_button,
    copy_link,
    drop_files,
    expect,
    get_tile_ids,
    get_tiles,
    has_horizontal_overflow,
)


def make_collage():
    """Return a 240 x 120 image whose right half is texture 3."""
    image = Image.new("RGB", (240, 120), (130, 110, 110))
    image.paste(make_texture(3), (120, 0))
    return image


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, root_server, root_directory, model_path):
    """The images of the gallery `textures`, which `root_server` serves."""
    pytest.importorskip("cv2")
    directory = tmp_path_factory.mktemp("textures")
    for seed in range(12):
        make_texture(seed).save(directory / f"{seed}.png")
    make_collage().save(directory / "collage.png")
    make_texture(5).resize((90, 90)).save(directory / "0 small copy.png")
    Gallery.build(directory, root_directory / "textures", recipe=Recipe(str(model_path)))
    wait_until(lambda: root_server.client.get("/galleries/textures").is_success)
    return directory


def get_drawn_region(page, caption):
    """Return the outline's left, top, right and bottom edges, as fractions of its image."""
    figure = page.locator(".why figure", has_text=caption)
    figure.locator("img").wait_for()
    image, outline = figure.locator("img").bounding_box(), figure.locator(".region").bounding_box()
    left, top = outline["x"] - image["x"], outline["y"] - image["y"]
    right, bottom = left + outline["width"], top + outline["height"]
    return [left / image["width"], top / image["height"], right / image["width"], bottom / image["height"]]


def test_why_draws_the_matched_region_of_an_image(visit, root_server, image_directory):
    buffer = io.BytesIO()
    query = Image.new("RGB", (120, 240), (10, 10, 90))
    query.paste(make_texture(7), (0, 120))
    query.save(buffer, "PNG")
    response = root_server.client.post(
        "/search/image?gallery=textures",
        files={"image": buffer.getvalue()},
        data={"options": '{"explain": true}'},
    )
    explanation = response.json()["hits"][0]["explanation"]

    page = visit(build_link(gallery="textures"), target=root_server, viewport={"width": 390, "height": 800})
    get_tile_ids(page, "Items")
    drop_files(
        page, {"name": "query.png", "mimeType": "image/png", "buffer": buffer.getvalue()}, selector=".view"
    )
    assert get_tile_ids(page, "Re-ranked results")[0] == "7.png" != get_tile_ids(page, "Plain results")[0]
    expect(page.locator(".why")).to_contain_text(f"{explanation['inliers']} local features agree")
    assert get_drawn_region(page, "This hit") == pytest.approx(explanation["region"], abs=0.02)
    assert get_drawn_region(page, "Query") == pytest.approx(explanation["query_region"], abs=0.02)
    assert explanation["query_region"][1::2] == pytest.approx([0.5, 1], abs=0.15)
    assert not has_horizontal_overflow(page)

    get_tiles(page, "Re-ranked results").last.click()
    expect(page.locator(".why")).to_contain_text("No matched region")
    click_button(page, "Close")
    page.get_by_label("Verify geometry").uncheck()
    assert get_tile_ids(page, "Re-ranked results")[0] != "7.png"
    expect(page.locator(".why")).not_to_contain_text("region")


def test_a_search_by_id_is_verified_on_request(visit, root_server, image_directory):
    page = visit(build_link(gallery="textures", id="3.png"), target=root_server)
    assert get_tile_ids(page, "Re-ranked results")[0] != "collage.png"
    page.get_by_label("Verify geometry").check()
    assert get_tile_ids(page, "Re-ranked results")[0] == "collage.png"
    assert get_drawn_region(page, "This hit") == pytest.approx([0.5, 0, 1, 1], abs=0.15)


def test_copies_show_their_names_pixels_and_file_sizes(visit, root_server, image_directory):
    key = root_server.key_headers["api-key"]
    page = visit(
        build_link(gallery="textures", view="groups", show="duplicates", key=key), target=root_server
    )
    assert get_tile_ids(page, "Set 1") == ["5.png", "0 small copy.png"]
    expected = [
        f"{name}{side} × {side} · {(image_directory / name).stat().st_size / 1000:.3g} kB"
        for name, side in (("5.png", 120), ("0 small copy.png", 90))
    ]
    expect(get_tiles(page, "Set 1")).to_have_text(expected)
    expect(page.get_by_role("button", name="Keep 5.png")).to_have_attribute("aria-pressed", "true")


def test_search_by_text(visit, server, photo_gallery):
    """An ONNX model has no text encoder, so this test embeds the text between the page and the server."""
    page, texts, blue = visit(build_link(gallery="photos")), [], list(HUES.values())[2]
    assert sorted(get_tile_ids(page, "Items")) == sorted(COLOURS)
    expect(page.get_by_label("Description")).to_have_count(0)

    def embed_text(route):
        body = route.request.post_data_json
        texts.append(body.pop("text"))
        body["vector"] = [channel / 255 for channel in blue]
        route.fulfill(json=server.client.post("/search?gallery=photos", json=body).raise_for_status().json())

    listing = server.client.get("/galleries").json()
    for info in listing["galleries"]:
        info["text_search"] = True
    page.route("**/galleries", lambda route: route.fulfill(json=listing))
    page.route("**/search?*", embed_text)
    page.reload()
    page.get_by_label("Description").fill(f"blue {MARKUP} ")
    click_button(page, "Search by text")
    assert get_tile_ids(page, "Results")[0] == find_nearest_colour(blue)
    expect(page.get_by_role("heading", level=1)).to_have_text(f"“blue {MARKUP}”")

    page.goto(copy_link(page))
    page.get_by_label("Method").select_option("pool")
    assert len(get_tile_ids(page, "Re-ranked results")) == 20
    assert set(texts) == {f"blue {MARKUP}"}
    click_button(page, "New search")
    expect(page.get_by_role("heading", name="Gallery")).to_be_visible()
