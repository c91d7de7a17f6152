"""User actions on the page, and queries of its state."""

import base64
from urllib.parse import urlencode

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def build_link(**state):
    return f"/#{urlencode(state, doseq=True)}"


def get_tiles(page, name):
    return page.get_by_role("list", name=name, exact=True).locator(".tile")


def get_tile_ids(page, name):
    """Return the ids of a list of tiles, once it is rendered and no request is pending."""
    get_tiles(page, name).first.wait_for()
    expect(page.locator("[aria-busy]")).to_have_count(0)
    return get_tiles(page, name).evaluate_all("(nodes) => nodes.map((node) => node.dataset.id)")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def drop_files(page, *files, selector=".drop"):
    page.locator(selector).evaluate(
        """(target, files) => {
          const dataTransfer = new DataTransfer();
          for (const [name, type, text] of files) {
            const bytes = Uint8Array.from(atob(text), (byte) => byte.charCodeAt(0));
            dataTransfer.items.add(new File([bytes], name, { type }));
          }
          target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
        }""",
        [[file["name"], file["mimeType"], base64.b64encode(file["buffer"]).decode()] for file in files],
    )


def replace_text(field, text):
    """Type with key presses, because `fill` fires no change event in Firefox."""
    field.press("Control+a")
    field.press_sequentially(text)


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def search_by_id(page, text):
    page.get_by_label("Item id").fill(text)
    page.keyboard.press("Enter")


def copy_link(page):
    click_button(page, "Copy link")
    return page.get_by_label("Link to this search").input_value()


def get_pixel_colour(image):
    image.wait_for()
    return tuple(
        image.evaluate(
            """async (image) => {
              await image.decode();
              const context = new OffscreenCanvas(1, 1).getContext("2d");
              context.drawImage(image, 0, 0);
              return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
            }"""
        )
    )


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


def drop_paths(page, *paths, selector=".drop"):
    """Drop real files or directories, which only Chromium's debugging protocol can do."""
    if page.context.browser.browser_type.name != "chromium":
        pytest.skip("only Chromium can be made to drop a real directory")
    bounds = page.locator(selector).bounding_box()
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        event = {"type": step, "x": bounds["x"] + 9, "y": bounds["y"] + 9, "data": data}
        session.send("Input.dispatchDragEvent", event)


def get_centre(locator):
    locator.scroll_into_view_if_needed()
    bounds = locator.bounding_box()
    return bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2


def answer_dialog(page, answer):
    click_button(page.get_by_role("dialog"), answer)
