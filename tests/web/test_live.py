"""The page while others write to the gallery. Each test changes different items."""

import base64

from web.gallery_fixtures import COLOURS, VECTORS, make_solid_image
from web.page_actions import (
    build_link,
    click_button,
    expect,
    get_centre,
    get_pixel_colour,
    get_tile_ids,
    get_tiles,
    search_by_id,
)


def delete_items(server, ids):
    return server.client.post("/items/delete?gallery=live", json={"ids": ids}).raise_for_status().json()


def list_item_ids(server):
    return [item["id"] for item in server.client.get("/items?gallery=live&limit=999").json()["items"]]


def test_a_deleted_hit_leaves_both_lists(visit, server):
    page = visit(build_link(gallery="live", id="item149"))

    def search_again():
        click_button(page, "New search")
        search_by_id(page, "item149")

    def select_pool_method():
        page.get_by_label("Method").select_option("pool")

    def dispatch_focus():
        page.evaluate("dispatchEvent(new Event('focus'))")

    for action in (search_again, select_pool_method, dispatch_focus):
        first, *rest = get_tile_ids(page, "Plain results")
        size = delete_items(server, [first])["size"]
        action()
        expect(get_tiles(page, "Plain results").first).to_have_attribute("data-id", rest[0])
        assert get_tile_ids(page, "Plain results")[:-1] == rest
        assert first not in get_tile_ids(page, "Re-ranked results")
        expect(page.locator("#facts")).to_contain_text(f"{size} items")


def test_the_click_that_focuses_the_window_is_not_lost(visit, server):
    page = visit(build_link(gallery="live"))
    ids = get_tile_ids(page, "Items")
    size = delete_items(server, [ids[-1]])["size"]
    page.mouse.move(*get_centre(get_tiles(page, "Items").nth(8)))
    page.mouse.down()
    with page.expect_request_finished(lambda request: request.url.endswith("/galleries")):
        page.evaluate("dispatchEvent(new Event('focus'))")
    page.wait_for_timeout(500)  # The duration of a slow click.
    page.mouse.up()
    expect(page.get_by_role("heading", level=1)).to_have_text(ids[8])
    expect(page.locator("#facts")).to_contain_text(f"{size} items")


def test_an_id_is_found_after_it_is_added(visit, server):
    page = visit(build_link(gallery="live"))
    search_by_id(page, "newcomer")
    expect(page.get_by_role("alert")).to_contain_text("newcomer")
    item = {"id": "newcomer", "vector": (VECTORS[0] + 100).tolist(), "metadata": {"since": "today"}}
    server.client.put("/items?gallery=live", json={"items": [item]}).raise_for_status()
    click_button(page, "New search")
    search_by_id(page, "newcomer")
    assert len(get_tile_ids(page, "Re-ranked results")) == 20
    expect(page.locator(".query dd")).to_have_text(["today"])


def test_pages_of_the_gallery_after_deletions(visit, server):
    page = visit(build_link(gallery="live"))
    visible_ids = get_tile_ids(page, "Items")
    get_tiles(page, "Items").first.click()
    size = delete_items(server, visible_ids[10:20])["size"]
    page.go_back()
    expect(page.get_by_text(f"1–60 of {size}")).to_be_visible()
    before = list_item_ids(server)
    assert get_tile_ids(page, "Items") == before[:60]

    delete_items(server, before[10:15])
    click_button(page, "Next")
    assert get_tile_ids(page, "Items") == before[60:120]
    expect(page.get_by_text(f"56–115 of {size - 5}")).to_be_visible()


def test_thumbnails_that_failed_or_were_replaced(visit, server, photo_gallery):
    id = next(iter(COLOURS))
    page = visit(build_link(gallery="empty"))
    page.route("**/pictures/**", lambda route: route.fulfill(status=503), times=1)
    page.goto(build_link(gallery="live-photos", id=id))
    thumbnail = page.locator(".query img")
    assert get_pixel_colour(thumbnail) == COLOURS[id]

    old_source = thumbnail.get_attribute("src")
    item = {"id": id, "image": base64.b64encode(make_solid_image("new.png", (1, 2, 3))["buffer"]).decode()}
    server.client.put("/items?gallery=live-photos", json={"items": [item]}).raise_for_status()
    page.get_by_label("Hits").select_option("10")
    expect(thumbnail).not_to_have_attribute("src", old_source)
    assert get_pixel_colour(thumbnail) == (1, 2, 3)
