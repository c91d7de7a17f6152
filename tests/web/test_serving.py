"""The page's files and policy, API keys, and /docs."""

import json

import pytest

from web.gallery_fixtures import IDS, READ_KEY, rank_by_distance
from web.page_actions import (
    build_link,
    click_button,
    copy_link,
    expect,
    get_tile_ids,
    get_tiles,
    replace_text,
)


def test_policies_allow_no_other_origin_and_no_inline_code(server):
    for path in ("/", "/docs"):
        policy = server.client.get(path).headers["content-security-policy"]
        rules = dict(rule.split(maxsplit=1) for rule in policy.split("; "))
        assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
        assert rules["script-src"] == rules["style-src"] == rules["connect-src"] == "'self'"
        assert set(rules["img-src"].split()) <= {"'self'", "blob:", "data:"}


def test_only_the_pages_files_are_served(server):
    script = server.client.get("/static/main.js")
    assert script.headers["content-type"].startswith("text/javascript")
    assert script.headers["cache-control"] == "no-cache"
    assert (
        server.client.get("/static/main.js", headers={"If-None-Match": script.headers["etag"]}).status_code
        == 304
    )
    assert server.client.get("/favicon.ico").headers["content-type"] == "image/svg+xml"
    for path in (
        "",
        "absent.js",
        "%2e%2e/index.html",
        "%2e%2e/%2e%2e/errors.py",
        "swagger/%2e%2e/core.py",
        "%00",
    ):
        assert server.client.get(f"/static/{path}").json()["error"]["code"] == "not_found"


def test_trusted_types_reject_html_strings(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    with pytest.raises(Exception, match=r"TrustedHTML|Sink type mismatch"):
        page.evaluate("document.body.innerHTML = '<b>text</b>'")
    page.close()


def run_example(page):
    """Execute the first example of POST /search, and return the status and body."""
    page.locator(".opblock-summary-path[data-path='/search']").click()
    click_button(page, "Execute")
    response = page.locator(".live-responses-table tbody")
    return response.locator(".response-col_status").inner_text(), json.loads(
        response.locator("pre").first.inner_text()
    )


def test_docs_run_their_examples_offline(visit):
    status, body = run_example(visit("/docs"))
    assert status == "200"
    assert [IDS[rank_by_distance(0)[hit["original_rank"] - 1]] for hit in body["hits"]] == [
        hit["id"] for hit in body["hits"]
    ]
    assert len(body["hits"]) == 5


def test_docs_get_their_examples_from_the_chosen_gallery_after_authorize(visit, secured_server):
    page = visit("/docs", target=secured_server)
    expect(page.get_by_text("to get examples that work")).to_be_visible()
    page.locator(".auth-wrapper .authorize").click()
    replace_text(page.locator(".auth-container input").first, READ_KEY)
    page.keyboard.press("Enter")
    page.get_by_label("Examples for the gallery").select_option("vectors")
    page.wait_for_url("**/docs?gallery=vectors")
    status, body = run_example(page)
    assert status == "200" and {hit["id"] for hit in body["hits"]} <= set(IDS)
    page.locator(".opblock-summary-path[data-path='/pictures/{id}']").click()
    image_route = page.locator(".opblock", has_text="this gallery has no images")
    expect(image_route).to_be_visible()
    expect(image_route.get_by_role("button", name="Execute")).to_have_count(0)


def test_the_links_between_the_page_and_docs_keep_the_gallery(visit):
    page = visit(build_link(gallery="noise"))
    get_tile_ids(page, "Items")
    page.get_by_role("link", name="API").click()
    expect(page.get_by_label("Examples for the gallery")).to_have_value("noise")
    page.get_by_role("link", name="Back to the page").click()
    expect(page.get_by_label("Gallery")).to_have_value("noise")


def test_the_page_prompts_for_a_key_and_sends_it_with_every_request(visit, secured_server):
    id = "coat/07596.png"
    page, urls = visit(build_link(id=id), target=secured_server), []
    page.on("request", lambda request: urls.append(request.url))
    for key in ("wrong", READ_KEY):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        if key != READ_KEY:
            expect(page.get_by_role("alert")).to_contain_text("did not accept")
    assert len(get_tile_ids(page, "Re-ranked results")) == 20
    expect(get_tiles(page, "Plain results").first.locator("img")).to_have_js_property("naturalWidth", 28)
    assert not any("read-only-key" in url for url in [*urls, copy_link(page)])

    page.get_by_role("link", name="API").click()
    assert run_example(page)[0] == "200"
    page.get_by_role("link", name="Back to the page").click()
    click_button(page, "Forget key")
    expect(page.get_by_label("API key")).to_be_visible()
