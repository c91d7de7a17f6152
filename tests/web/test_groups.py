"""The verdict on a query, and the Groups section, on a server with keys."""

import numpy as np

from web.gallery_fixtures import READ_KEY, WRITE_KEY
from web.page_actions import (
    answer_dialog,
    build_link,
    click_button,
    enter_key,
    expect,
    get_centre,
    get_tile_ids,
    get_tiles,
    has_horizontal_overflow,
)


def send_request(secured_server, method, path, body=None):
    return secured_server.client.request(method, f"{path}?gallery=people", json=body)


def test_the_verdict_is_a_name_or_unknown(visit, secured_server):
    impostor = {"id": "impostor", "vector": np.random.default_rng(9).normal(size=64).tolist()}
    send_request(secured_server, "PUT", "/items", {"items": [impostor]}).raise_for_status()
    page = visit(build_link(gallery="people", id="77/1"), target=secured_server)
    enter_key(page, READ_KEY)
    verdict = page.get_by_role("region", name="Identity")
    for id, name in (("77/1", "<i>77"), (["78/0", "78/1"], "<i>78"), ("impostor", "unknown")):
        page.goto(build_link(gallery="people", id=id))
        expect(verdict.get_by_role("heading")).to_have_text(name)
    page.get_by_label("False alarms").select_option("10%")
    threshold = send_request(
        secured_server, "POST", "/identify", {"id": "impostor", "false_alarm_rate": 0.1}
    ).json()["threshold"]
    expect(verdict).to_contain_text(f"the threshold of {threshold:.3f}")
    assert verdict.bounding_box()["y"] < get_tiles(page, "Plain results").first.bounding_box()["y"]


def test_the_verdict_among_classes_is_the_closest_one(visit):
    verdict = visit(build_link(gallery="sample", id="bag/01286.png")).get_by_role("region", name="Identity")
    expect(verdict).to_contain_text("Closest class")
    expect(verdict.get_by_role("heading")).to_have_text("bag")
    expect(verdict.get_by_label("False alarms")).to_be_hidden()


def test_naming_a_cluster_needs_a_write_key(visit, secured_server):
    page = visit(
        build_link(gallery="people", view="groups"),
        target=secured_server,
        viewport={"width": 360, "height": 700},
    )
    enter_key(page, READ_KEY)
    clusters = send_request(secured_server, "POST", "/cluster", {}).json()["clusters"]
    assert get_tile_ids(page, "Cluster 1") == clusters[0]
    expect(page.get_by_label("Name of cluster")).to_have_count(0)
    click_button(page, "Enter a key")
    enter_key(page, READ_KEY)
    expect(page.get_by_role("alert")).to_contain_text("can only read")
    enter_key(page, f"{WRITE_KEY}-mistyped")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.reload()
    assert get_tile_ids(page, "Cluster 1") == clusters[0]  # The read-only key is still in use.
    click_button(page, "Enter a key")
    enter_key(page, WRITE_KEY)
    expect(page.get_by_label("Name of cluster")).to_have_count(12)
    click_button(page, "Show more")
    assert get_tile_ids(page, "Cluster 13") == clusters[12]
    row = page.locator(".groups > li").nth(12)
    expect(row).to_contain_text(f"<i>{clusters[12][0].partition('/')[0]}")
    row.get_by_role("textbox").fill("<b>Zoë")
    page.keyboard.press("Enter")
    answer_dialog(page, "Replace")
    expect(row).to_contain_text(f"on {len(clusters[12])} items")
    response = secured_server.client.get(
        "/items", params={"gallery": "people", "filter": '{"identity": "<b>Zoë"}'}
    )
    assert sorted(item["id"] for item in response.json()["items"]) == sorted(clusters[12])
    assert not has_horizontal_overflow(page)


def test_deleting_copies_always_keeps_one(visit, secured_server):
    page = visit(
        build_link(gallery="people", view="groups", show="duplicates"),
        target=secured_server,
        viewport={"width": 390, "height": 700},
        has_touch=True,
    )
    enter_key(page, WRITE_KEY)
    duplicate_groups = [get_tile_ids(page, "Set 1"), get_tile_ids(page, "Set 2")]
    assert sorted(map(sorted, duplicate_groups)) == [
        [f"{n}/0", f"copy 1 of {n}/0", f"copy 2 of {n}/0"] for n in (0, 1)
    ]
    first, second = page.locator(".groups > li").all()

    def list_remaining(ids):
        return [id for id in ids if send_request(secured_server, "GET", f"/items/{id}").status_code == 200]

    click_button(page, f"Keep {duplicate_groups[0][1]}")
    centre = get_centre(first.get_by_role("button", name="Delete 2 copies"))
    for _ in range(3):
        page.touchscreen.tap(*centre)
    expect(page.get_by_role("dialog")).to_contain_text(f"{duplicate_groups[0][1]} is kept")
    assert list_remaining(duplicate_groups[0]) == duplicate_groups[0]
    answer_dialog(page, "Delete")
    expect(first).to_contain_text("Deleted 2 copies")
    assert list_remaining(duplicate_groups[0]) == [duplicate_groups[0][1]] == get_tile_ids(page, "Set 1")

    send_request(secured_server, "DELETE", f"/items/{duplicate_groups[1][0]}").raise_for_status()
    click_button(second, "Delete 2 copies")
    answer_dialog(page, "Delete")
    expect(second).to_contain_text("nothing was deleted")
    assert list_remaining(duplicate_groups[1]) == duplicate_groups[1][1:]

    page.get_by_role("link", name="Clusters").click()
    page.go_back()
    expect(page.get_by_role("heading", name="1 set of duplicates")).to_be_visible()
    assert sorted(get_tile_ids(page, "Set 1")) == sorted(duplicate_groups[1][1:])
