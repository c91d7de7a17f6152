"""Browsing, searching by id, and the Why panel."""

import pytest

from web.gallery_fixtures import IDS, LABELS, MARKUP, SPECIAL_IDS, rank_by_distance
from web.page_actions import (
    build_link,
    click_button,
    copy_link,
    expect,
    get_tile_ids,
    get_tiles,
    has_horizontal_overflow,
    replace_text,
    search_by_id,
)


def fetch_hits(server, id, **body):
    return server.client.post("/search", json={"id": id, "k": 149, "explain": True, **body}).json()["hits"]


def get_first_ids(hits, count=20):
    return [hit["id"] for hit in hits[:count]]


def format_rank_change(gain):
    return f"▲{gain}" if gain > 0 else f"▼{-gain}" if gain else "="


def test_every_id_can_be_clicked_and_stays_text(visit):
    page = visit()
    assert get_tile_ids(page, "Items") == IDS[:60]
    expect(page.get_by_text("no model to search by picture")).to_be_visible()
    for row, id in enumerate(SPECIAL_IDS):
        expect(get_tiles(page, "Items").nth(row)).to_have_text(f"{id}<b>{LABELS[row]}</b>")
        get_tiles(page, "Items").nth(row).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(id)
        assert get_tile_ids(page, "Plain results") == [IDS[other] for other in rank_by_distance(row)[:20]]
        expect(page.locator(".query dt")).to_have_text(["label", MARKUP])
        page.go_back()
    click_button(page, "Next")
    assert get_tile_ids(page, "Items") == IDS[60:120]
    page.goto(build_link(**{"from": 9999}))
    expect(page.get_by_text("121–150 of 150")).to_be_visible()


def test_rank_changes_and_explanations(visit, server):
    page, reranked = visit(build_link(id=MARKUP)), fetch_hits(server, MARKUP)
    plain, after = [IDS[row] for row in rank_by_distance(0)], get_first_ids(reranked, 149)
    assert get_tile_ids(page, "Re-ranked results") == after[:20] != plain[:20]

    for name, visible in (("Plain results", plain), ("Re-ranked results", after)):
        expect(get_tiles(page, name).locator(".move")).to_have_text(
            [format_rank_change(plain.index(id) - after.index(id)) for id in visible[:20]]
        )

    counts = [sum(LABELS[IDS.index(id)] == LABELS[0] for id in ids[:20]) for ids in (plain, after)]
    expect(page.locator(".agreement")).to_have_text([f"{count} of 20 are “<b>0</b>”" for count in counts])

    get_tiles(page, "Re-ranked results").nth(2).click()
    hit, why = reranked[2], page.get_by_role("complementary", name="Why")
    explanation = hit["explanation"]
    expect(why.locator(".id")).to_have_text(hit["id"])
    expect(why).to_contain_text(f"Rank {plain.index(hit['id']) + 1} plain, 3 re-ranked")
    expect(why).to_contain_text(f"{explanation['shared_count']} shared neighbours")
    expect(why.locator(".total")).to_have_text(f"{hit['distance']:.3f}")
    expect(why.locator("td")).to_have_text(
        [f"{explanation[part]:.3f}" for part in ("jaccard_part", "distance_part")]
    )
    assert get_tile_ids(page, "Shared neighbours") == [shared["id"] for shared in explanation["shared"]]
    get_tiles(page, "Shared neighbours").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(explanation["shared"][0]["id"])


def test_settings_apply_and_are_encoded_in_the_link(visit, server):
    page = visit(build_link(id=SPECIAL_IDS[4]))
    expect(page.get_by_label("k1")).to_be_disabled()
    for method in ("alpha_qe", "superglobal", "none", "pool"):
        page.get_by_label("Method").select_option(method)
        assert get_tile_ids(page, "Re-ranked results") == get_first_ids(
            fetch_hits(server, SPECIAL_IDS[4], rerank={"method": method})
        )
    replace_text(page.get_by_label("k1"), "4")
    page.get_by_label("λ").fill("0.1")
    page.get_by_label("Hits").select_option("10")
    click_button(page, "More")
    replace_text(page.get_by_label("Filter"), '{"label": {"ne": "<b>4</b>"}}')
    page.keyboard.press("Enter")
    body = {"rerank": {"method": "pool", "k1": 4, "lambda": 0.1}, "filter": {"label": {"ne": "<b>4</b>"}}}
    expected = get_first_ids(fetch_hits(server, SPECIAL_IDS[4], **body), 10)
    assert get_tile_ids(page, "Re-ranked results") == expected
    get_tiles(page, "Re-ranked results").nth(5).click()

    other = visit(copy_link(page))
    assert get_tile_ids(other, "Re-ranked results") == expected
    expect(other.get_by_label("k1")).to_have_value("4")
    expect(other.locator(".why .id")).to_have_text(expected[5])

    replace_text(other.get_by_label("k1"), "500")
    other.keyboard.press("Enter")
    expect(other.get_by_role("alert")).to_contain_text("500")
    click_button(other, "Reset")
    assert get_tile_ids(other, "Re-ranked results") == get_first_ids(fetch_hits(server, SPECIAL_IDS[4]))


def test_empty_loading_and_error_states(visit, server):
    page = visit(build_link(id=f"no {MARKUP}"))
    message = server.client.post("/search", json={"id": f"no {MARKUP}"}).json()["error"]["message"]
    expect(page.get_by_role("alert")).to_contain_text(message)
    for state, text in [
        ({"id": MARKUP, "filter": "{"}, "is not JSON"),
        ({"id": MARKUP, "filter": '{"label": "none"}'}, "No hits"),
        ({"id": MARKUP, "method": "pool", "k1": "many"}, "rerank.k1 is 'many'"),
        ({"id": MARKUP, "method": "constructor"}, "rerank.method is 'constructor'"),
        ({"picture": "AAAA"}, "This link does not hold its picture"),
        ({"gallery": MARKUP}, f"no gallery “{MARKUP}”"),
    ]:
        page.goto(build_link(**state))
        expect(page.get_by_role("main")).to_contain_text(text)
    page.get_by_label("Gallery").select_option("empty")
    expect(page.get_by_text("This gallery is empty")).to_be_visible()

    pending_routes = []
    page.route("**/search?*", lambda route: pending_routes.append(route))
    page.goto(build_link(id="item9"))
    expect(page.get_by_text("Searching…")).to_be_visible()
    while len(pending_routes) < 2:
        page.wait_for_timeout(10)
    for route in pending_routes:
        route.abort()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.unroute_all()
    click_button(page, "Try again")
    assert get_tile_ids(page, "Plain results") == [IDS[row] for row in rank_by_distance(9)[:20]]


@pytest.mark.parametrize("width", [320, 1280])
def test_keyboard_navigation(visit, width):
    page = visit(viewport={"width": width, "height": 700}, color_scheme="dark")

    def move_focus_to(name):
        get_tile_ids(page, name)
        for _ in range(25):
            page.keyboard.press("Tab")
            if get_tiles(page, name).first.evaluate("(tile) => tile === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {name}")

    move_focus_to("Items")
    assert not has_horizontal_overflow(page)
    for key in ("ArrowDown", "ArrowRight", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", level=1)).to_have_text(IDS[1])
    move_focus_to("Re-ranked results")
    page.keyboard.press("End")
    page.keyboard.press("Enter")
    expect(page.locator(".why .id")).to_have_text(get_tile_ids(page, "Re-ranked results")[-1])
    expect(page.locator(".why .id")).to_be_in_viewport()
    assert not has_horizontal_overflow(page)
    left, right = (
        get_tiles(page, name).first.bounding_box() for name in ("Plain results", "Re-ranked results")
    )
    assert left["y"] == right["y"]
    page.keyboard.press("Escape")
    expect(page.locator(".why.open")).to_have_count(0)


def test_a_hit_demoted_beyond_the_fetched_results(visit, server):
    """Query expansion over all items demotes some of the nearest neighbours."""
    rerank = {"method": "alpha_qe", "neighbours": 149, "alpha": 0}
    demoted_hits = (
        (id, hit)
        for id in IDS
        for hit in fetch_hits(server, id, rerank=rerank)[120:]
        if hit["original_rank"] <= 20
    )
    id, hit = next(demoted_hits)
    page = visit(build_link(id=id, hit=hit["id"], **rerank))
    move = get_tiles(page, "Plain results").nth(hit["original_rank"] - 1).locator(".move")
    expect(move).to_have_text(f"▼{121 - hit['original_rank']}+")
    expect(page.locator(".why")).to_contain_text("past 120 re-ranked")


def test_marks_describe_the_grouped_lists(visit, server):
    page = visit(build_link(gallery="sample", id="coat/07596.png", group_by="label"))
    plain, reranked = (
        [id.partition("/")[0] for id in get_tile_ids(page, name)]
        for name in ("Plain results", "Re-ranked results")
    )
    assert len(plain) == len(set(plain)) == 10
    body = {"id": "coat/07596.png", "group_by": "label", "rerank": {"method": "gallery"}}
    hits = server.client.post("/search?gallery=sample", json=body).json()["hits"]
    assert get_tile_ids(page, "Re-ranked results") == get_first_ids(hits)
    for name, visible in (("Plain results", plain), ("Re-ranked results", reranked)):
        marks = [format_rank_change(plain.index(label) - reranked.index(label)) for label in visible]
        expect(get_tiles(page, name).locator(".move")).to_have_text(marks)


def test_why_says_that_re_ranking_is_off(visit, server):
    (noise,) = (
        info for info in server.client.get("/galleries").json()["galleries"] if info["name"] == "noise"
    )
    page = visit(build_link(gallery="noise", id=5))
    expect(page.locator(".why")).to_contain_text("Re-ranking is off")
    expect(page.locator(".why")).to_contain_text(noise["reason"])
    expect(page.get_by_role("region", name="Identity")).to_be_hidden()


def test_finding_items_by_a_part_of_the_id_and_picking_several(visit, server):
    page = visit()
    search_by_id(page, "EM14")
    expect(page.get_by_role("heading", name="Ids that contain")).to_be_visible()
    assert get_tile_ids(page, "Items") == [id for id in IDS if "em14" in id]
    page.get_by_label("Pick item140").check()
    page.get_by_label("Item id").fill("onerror")
    expect(get_tiles(page, "Items")).to_have_count(1)
    get_tiles(page, "Items").press(" ")
    click_button(page, "Search as one query")
    assert get_tile_ids(page, "Re-ranked results") == get_first_ids(
        fetch_hits(server, None, ids=["item140", MARKUP])
    )
    page.go_back()
    expect(page.get_by_role("region", name="Picked items")).to_contain_text("2 items picked")
    expect(page.get_by_label(f"Pick {MARKUP}")).to_be_checked()
    page.go_forward()
    click_button(page, "Leave out item140")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    click_button(page, "New search")
    search_by_id(page, "proto")
    expect(page.get_by_role("heading", level=1)).to_have_text("__proto__")
    click_button(page, "New search")
    search_by_id(page, " item14 ")
    expect(page.get_by_role("heading", level=1)).to_have_text("item14")
