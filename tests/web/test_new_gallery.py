"""Creating a gallery on the page, and adding images to it."""

import pytest

from web.gallery_fixtures import HUES, MARKUP, make_solid_image
from web.page_actions import (
    answer_dialog,
    build_link,
    click_button,
    drop_files,
    drop_paths,
    enter_key,
    expect,
    get_tile_ids,
    has_horizontal_overflow,
)

RED, GREEN, BLUE = HUES.values()


def list_items(server, gallery):
    reply = server.client.get("/items", params={"gallery": gallery, "limit": 999}).json()
    return {item["id"]: item["metadata"] for item in reply["items"]}


def make_images(image_count):
    return [make_solid_image(f"{index}.png", (index, 99, 200)) for index in range(image_count)]


@pytest.fixture
def open_new_gallery(visit, root_server, model_path):
    def open_page(name):
        root_server.client.put(f"/galleries/{name}", json={"model": str(model_path)}).raise_for_status()
        page = visit(build_link(gallery=name, key=root_server.key_headers["api-key"]), target=root_server)
        expect(page.get_by_text("Drop photos or a directory")).to_be_visible()
        return page

    return open_page


def test_from_an_empty_root_to_a_search(visit, root_server):
    for info in root_server.client.get("/galleries").json()["galleries"]:
        root_server.client.delete(f"/galleries/{info['name']}").raise_for_status()
    page = visit(target=root_server, viewport={"width": 390, "height": 800})
    expect(page.get_by_role("heading", level=1)).to_have_text("Create your first gallery")
    click_button(page, "Enter a key")
    enter_key(page, root_server.key_headers["api-key"])
    click_button(page, "Create gallery")
    expect(page.get_by_text("Drop photos or a directory")).to_be_visible()

    images = [make_solid_image(f"{MARKUP}.png", RED), *make_images(10)]
    invalid_files = [
        {"name": "corrupt.jpg", "mimeType": "image/jpeg", "buffer": b"not an image"},
        {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"text"},
    ]
    drop_files(page, *images, *invalid_files, selector=".view")
    status = page.locator(".upload-status")
    expect(status).to_contain_text("Added 11 photos.")
    expect(status.get_by_role("listitem").locator("b")).to_have_text(["notes.txt", "corrupt.jpg"])
    assert sorted(get_tile_ids(page, "Items")) == sorted(image["name"] for image in images)
    assert not has_horizontal_overflow(page)

    drop_files(page, make_solid_image("query.png", RED), selector=".view")
    assert get_tile_ids(page, "Plain results")[0] == f"{MARKUP}.png"

    click_button(page, "New gallery")
    page.get_by_label("Name").fill("photos")
    click_button(page, "Create gallery")
    expect(page.get_by_role("alert")).to_contain_text("photos")
    page.get_by_label("Name").fill("second")
    click_button(page, "Create gallery")
    expect(page.get_by_role("heading", name="“second” is empty")).to_be_visible()


def test_a_server_without_a_root_offers_no_new_gallery(visit):
    page = visit(build_link(view="new"))
    expect(page.get_by_role("main")).to_contain_text("nearkin serve --root DIR")
    expect(page.get_by_role("button", name="New gallery")).to_be_hidden()


@pytest.mark.parametrize("action", ["drop", "choose"])
def test_a_directory_gives_the_ids_and_labels_of_a_build(open_new_gallery, root_server, tmp_path, action):
    expected = {"top.png": {}, "shoes/red/1.png": {"label": "shoes/red"}, "bags/1.png": {"label": "bags"}}
    for id in [*expected, ".cache/1.png", "bags/._1.png"]:
        (tmp_path / id).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / id).write_bytes(make_solid_image(id, RED)["buffer"])
    page = open_new_gallery(action)
    if action == "drop":
        drop_paths(page, tmp_path, selector=".adding .drop")
    else:
        page.get_by_label("Choose a directory").set_input_files(tmp_path)
    expect(page.locator(".upload-status")).to_have_text("Added 3 photos.")
    assert list_items(root_server, action) == expected


def test_an_existing_id_is_replaced_only_on_request(open_new_gallery, root_server):
    def get_item():
        return root_server.client.get("/items/a.png?gallery=replacing").json()

    page = open_new_gallery("replacing")
    drop_files(page, make_solid_image("a.png", RED), selector=".adding .drop")
    expect(page.locator(".upload-status")).to_have_text("Added 1 photo.")
    patch = {"items": [{"id": "a.png", "metadata": {"price": 12}}]}
    root_server.client.patch("/items?gallery=replacing", json=patch).raise_for_status()
    original = get_item()

    click_button(page, "Add photos")
    drop_files(
        page, make_solid_image("a.png", BLUE), make_solid_image("b.png", GREEN), selector=".adding .drop"
    )
    expect(page.locator(".upload-status")).to_contain_text("1 photo was skipped")
    assert get_item() == original
    click_button(page, "Replace…")
    answer_dialog(page, "Replace")
    expect(page.locator(".upload-status")).to_have_text("Added 2 photos.")
    assert get_item()["metadata"] == {"price": 12}
    assert get_item()["vector"] != original["vector"]


def test_an_upload_shows_progress_and_resumes(open_new_gallery, root_server):
    page, held_routes = open_new_gallery("resuming"), []
    page.route(
        "**/items?gallery=resuming",
        lambda route: held_routes.append(route) if route.request.method == "PUT" else route.continue_(),
    )

    def wait_for_write():
        while not held_routes:
            page.wait_for_timeout(10)
        return held_routes.pop()

    status = page.locator(".upload-status")
    drop_files(page, *make_images(20), selector=".adding .drop")
    wait_for_write().continue_()
    expect(status).to_contain_text("8 of 20 files")
    expect(status.get_by_role("progressbar")).to_have_js_property("position", 0.4)
    wait_for_write().abort()
    expect(status.get_by_role("alert")).to_contain_text("cannot be reached")
    get_tile_ids(page, "Items")
    click_button(page, "Resume")
    route = wait_for_write()
    click_button(page, "Stop")
    route.continue_()
    expect(status).to_contain_text("4 files have not been sent")
    click_button(page, "Resume")
    wait_for_write().continue_()
    expect(status).to_have_text("Added 20 photos.")
    assert len(list_items(root_server, "resuming")) == 20
