"""Thumbnails, searching by an image, and cropping it."""

import numpy as np
import pytest

from web.gallery_fixtures import COLOURS, HUES, find_nearest_colour, make_solid_image, make_striped_image
from web.page_actions import (
    build_link,
    click_button,
    copy_link,
    drop_files,
    expect,
    get_pixel_colour,
    get_tile_ids,
    get_tiles,
    replace_text,
)

pytestmark = pytest.mark.usefixtures("photo_gallery")
RED, GREEN, BLUE = HUES


def get_first_hit(page):
    return get_tile_ids(page, "Plain results")[0]


def get_box(page):
    return [
        int(page.get_by_label(edge, exact=True).input_value()) for edge in ("Left", "Top", "Right", "Bottom")
    ]


def drag_mouse(page, start, end):
    """Drag between two points, in pixels of the upright 600 x 200 image."""
    page.get_by_label("Left", exact=True).wait_for()
    bounds = page.get_by_alt_text("The query picture").bounding_box()
    for (x, y), action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(bounds["x"] + x * bounds["width"] / 600, bounds["y"] + y * bounds["height"] / 200)
        action()
    page.evaluate("new Promise(requestAnimationFrame)")


def test_each_thumbnail_shows_its_item(visit):
    page = visit(build_link(gallery="photos"))
    item_ids = get_tile_ids(page, "Items")
    assert sorted(item_ids) == sorted(COLOURS)
    for index in (0, 13, 35):
        assert (
            get_pixel_colour(get_tiles(page, "Items").nth(index).locator("img")) == COLOURS[item_ids[index]]
        )


def test_cropping_an_image_with_exif_rotation(visit):
    page = visit(build_link(gallery="photos"))
    drop_files(page, make_striped_image("JPEG", rotated=True))
    drag_mouse(page, (180, 150), (20, 30))
    assert get_box(page) == pytest.approx([20, 30, 180, 150], abs=2)
    assert get_first_hit(page).startswith(RED)
    drag_mouse(page, (100, 100), (590, 100))
    assert get_box(page) == pytest.approx([440, 30, 600, 150], abs=3)
    assert get_first_hit(page).startswith(BLUE)
    drag_mouse(page, (442, 32), (420, 10))
    assert get_box(page) == pytest.approx([420, 10, 600, 150], abs=3)

    page.get_by_role("application").focus()
    for _ in range(17):
        page.keyboard.down("ArrowLeft")
    page.keyboard.up("ArrowLeft")
    assert get_box(page) == pytest.approx([216, 10, 396, 150], abs=3)
    assert get_first_hit(page).startswith(GREEN)
    click_button(page, "Whole picture")
    assert get_box(page) == [0, 0, 600, 200]


@pytest.mark.parametrize("large", [False, True])
def test_a_link_contains_the_image(visit, large):
    page = visit(build_link(gallery="photos"))
    page.locator("input[type=file]").set_input_files(make_striped_image(noisy=large))
    replace_text(page.get_by_label("Left", exact=True), "400")
    page.keyboard.press("Enter")
    assert get_first_hit(page) == find_nearest_colour(HUES[BLUE])
    link = copy_link(page)
    assert ("reduced copy" in page.locator(".shared").inner_text()) == large

    other = visit(link)
    assert get_first_hit(other) == get_first_hit(page)
    assert get_box(other) == ([0, 0, 200, 200] if large else [400, 0, 600, 200])


@pytest.mark.parametrize("image_format", ["WEBP", "TIFF"])
def test_a_typed_box_in_a_format_that_the_browser_cannot_rotate_or_decode(visit, image_format):
    page = visit(build_link(gallery="photos"))
    drop_files(page, make_striped_image(image_format, rotated=True))
    assert get_pixel_colour(page.get_by_alt_text("The query picture")) == pytest.approx(HUES[RED], abs=6)
    assert get_box(page) == [0, 0, 600, 200]
    for edges, hue in (((10, 20, 190, 100), RED), ((410, 120, 590, 190), BLUE)):
        page.get_by_label("Left", exact=True).focus()
        for edge in edges:
            page.keyboard.press("Control+a")
            page.keyboard.type(str(edge))
            page.keyboard.press("Tab")
        assert get_box(page) == list(edges)
        assert get_first_hit(page).startswith(hue)


def test_several_images_are_one_query(visit, server):
    page, colours = visit(build_link(gallery="photos")), [HUES[RED], HUES[BLUE], HUES[BLUE]]
    drop_files(page, *(make_solid_image(f"{index}.png", colour) for index, colour in enumerate(colours)))
    expect(page.get_by_role("heading", level=1)).to_have_text("3 pictures as one query")
    assert get_pixel_colour(page.locator(".views img").nth(2)) == HUES[BLUE]
    body = {"vectors": (np.array(colours) / 255).tolist(), "k": 20, "rerank": {"method": "none"}}
    expected = [hit["id"] for hit in server.client.post("/search?gallery=photos", json=body).json()["hits"]]
    assert get_tile_ids(page, "Plain results") == expected
    assert get_tile_ids(visit(copy_link(page)), "Plain results") == expected
    for name in ("1.png", "2.png"):
        click_button(page, f"Leave out {name}")
    assert get_first_hit(page) == find_nearest_colour(HUES[RED])


def test_a_non_image_file_is_rejected(visit):
    page = visit(build_link(gallery="photos"))
    upload = {"name": "notes.jpg", "mimeType": "image/jpeg", "buffer": b"not an image"}
    drop_files(page, upload)
    expect(page.get_by_role("alert")).to_contain_text("is not a JPEG")


def test_the_routes_that_embed_and_preview(server):
    image = make_striped_image(rotated=True)["buffer"]

    def post(path, content=image, **fields):
        return server.client.post(path, files={"image": content}, data=fields)

    vector = post("/embed?gallery=photos", box="400,0,600,200").json()["vector"]
    assert vector == pytest.approx(np.array(HUES[BLUE]) / 255, abs=1e-5)
    assert post("/preview").headers["picture-size"] == "600x200"
    assert "records no model" in post("/embed?gallery=vectors").json()["error"]["message"]
    for path in ("/embed?gallery=photos", "/preview"):
        assert post(path, b"text").status_code == post(path, box="9,9,1,1").status_code == 422
