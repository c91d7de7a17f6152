"""Naming clusters, and learning from the names."""

import json

import numpy as np
import pytest

from nearkin.core import UNKNOWN_LABELS
from web.page_actions import answer_dialog, build_link, click_button, expect, get_tile_ids, get_tiles

CLUSTER_SIZE = 30


class ServedGallery:
    """A new gallery on the server, whose ids are row numbers with a prefix."""

    def __init__(self, server, name, vectors, metadata):
        self.server, self.name = server, name
        body = {"dimension": vectors.shape[1]}
        server.client.put(f"/galleries/{name}", json=body).raise_for_status()
        items = [
            {"id": f"item{row}", "vector": vector.tolist(), "metadata": metadata.get(row)}
            for row, vector in enumerate(vectors)
        ]
        self.send_request("PUT", "/items", {"items": items})

    def send_request(self, method, path, body=None):
        response = self.server.client.request(method, path, params={"gallery": self.name}, json=body)
        return response.raise_for_status().json()

    def set_identity(self, id, identity):
        self.send_request("PATCH", "/items", {"items": [{"id": id, "metadata": {"identity": identity}}]})

    def count_identities(self):
        values = self.send_request("POST", "/facets", {"field": "identity"})["values"]
        return {entry["value"]: entry["count"] for entry in values}

    def open_page(self, visit, **state):
        link = build_link(gallery=self.name, key=self.server.key_headers["api-key"], **state)
        return visit(link, target=self.server)


@pytest.fixture
def create_gallery(root_server, request):
    def create(metadata, vectors=None):
        if vectors is None:
            generator = np.random.default_rng(0)
            vectors = np.eye(64)[:4].repeat(CLUSTER_SIZE, axis=0) + 0.03 * generator.normal(size=(120, 64))
        return ServedGallery(root_server, request.node.name[:64], vectors, metadata)

    return create


def submit_name(row, name):
    row.get_by_role("textbox").fill(name)
    click_button(row, "Name")


def test_names_outside_the_tiles_or_given_meanwhile_are_not_overwritten(visit, create_gallery):
    gallery = create_gallery({})
    page = gallery.open_page(visit, view="groups")
    visible_ids = get_tile_ids(page, "Cluster 1")
    cluster = gallery.send_request("POST", "/cluster", {})["clusters"][0]
    assert len(cluster) == CLUSTER_SIZE
    first_id, second_id, *_ = (id for id in cluster if id not in visible_ids)
    row = page.locator(".groups > li").first

    gallery.set_identity(first_id, "Ada")
    submit_name(row, "Bo")
    expect(page.get_by_role("dialog")).to_contain_text("“Ada” on 1")
    answer_dialog(page, "Cancel")
    assert gallery.count_identities() == {"Ada": 1}

    submit_name(row, "Bo")
    answer_dialog(page, "Name only the rest")
    expect(row).to_contain_text("on 29 items")
    assert gallery.count_identities() == {"Ada": 1, "Bo": 29}

    submit_name(row, "Cy")
    page.get_by_role("dialog").wait_for()
    gallery.set_identity(second_id, "Di")  # The question did not list this name.
    answer_dialog(page, "Replace")
    expect(row).to_contain_text("“Cy” on 29 items. 1 item is unchanged.")
    assert gallery.count_identities() == {"Cy": 29, "Di": 1}


def test_a_label_that_means_no_name_is_rejected(visit, create_gallery):
    gallery = create_gallery({row: {"identity": "unknown"} for row in range(120)})
    row = gallery.open_page(visit, view="groups").locator(".groups > li").first
    submit_name(row, "Ada")
    expect(row).to_contain_text("on 30 items")
    for name in (*UNKNOWN_LABELS, "Unknown", "-1"):
        submit_name(row, f" {name} ")
        expect(row.get_by_role("status")).to_contain_text(f"“{name}” means that an item has no name")
    assert gallery.count_identities() == {"unknown": 90, "Ada": 30}


def test_a_gallery_with_few_names(visit, create_gallery):
    """Three items have `identity`, and another has only `label`, so the server requires `by`."""
    metadata = {row: {"identity": 6} for row in range(3)} | {3: {"cam": 6}, 50: {"label": "bag"}}
    gallery = create_gallery(metadata)
    page = gallery.open_page(visit, view="groups")
    expect(page.get_by_role("main")).to_contain_text(
        "only the 3 of 120 items that have “identity”, with 1 name"
    )
    click_button(page, "Learn from these names")
    expect(page.get_by_role("region", name="Learning")).to_contain_text("Name at least two clusters")

    page.get_by_role("link", name="Search", exact=True).click()
    get_tile_ids(page, "Items")
    expect(get_tiles(page, "Items").nth(2).locator(".caption")).to_have_text("6")
    expect(get_tiles(page, "Items").nth(3)).to_have_text("item3")


def test_existing_names_can_seed_the_clusters(visit, create_gallery):
    """One name is on items of two clusters."""
    gallery = create_gallery({row: {"identity": "Ada"} for row in range(2 * CLUSTER_SIZE)})
    page = gallery.open_page(visit, view="groups")
    expect(page.get_by_role("heading", name="4 clusters")).to_be_visible()
    expect(page.get_by_role("main")).to_contain_text("BCubed")
    page.get_by_label("Existing names").select_option("One cluster each")
    expect(page.get_by_role("heading", name="3 clusters")).to_be_visible()
    expect(page.get_by_role("main")).not_to_contain_text("BCubed")


def test_an_item_among_unnamed_ones_gets_a_verdict(visit, create_gallery):
    vectors = np.random.default_rng(0).normal(size=(200, 32))
    vectors[:8, 0] += 30
    vectors[8:, 0] -= 30
    gallery = create_gallery({row: {"identity": "Ada"} for row in range(8)}, vectors)
    page = gallery.open_page(visit, id="item100")
    expect(page.get_by_role("region", name="Identity").get_by_role("heading")).to_have_text("unknown")


def test_learning_from_names_shows_the_measured_gain(visit, create_gallery):
    """Four dimensions vary within each identity more than the others vary between identities."""
    generator = np.random.default_rng(0)
    vectors = generator.normal(size=(20, 24)).repeat(8, axis=0) + 0.2 * generator.normal(size=(160, 24))
    vectors[:, :4] += 5 * generator.normal(size=(160, 4))
    gallery = create_gallery({row: {"identity": f"person {row // 8}"} for row in range(160)}, vectors)
    page = gallery.open_page(visit, view="groups")
    panel = page.get_by_role("region", name="Learning")

    def get_fitted_on():
        return gallery.server.client.get(f"/galleries/{gallery.name}").json()["fitted_on"]

    def record_reply(route):
        response = route.fetch()
        replies.append(json.loads(response.text().splitlines()[-1]))
        route.fulfill(response=response)

    replies = []
    page.route("**/fit?*", record_reply, times=1)
    click_button(panel, "Learn from these names")
    expect(panel).to_contain_text("Applied: it gains")
    assert "identity" in get_fitted_on()
    result = replies[0]["result"]
    before, after = 100 * result["map_before"], 100 * result["map_after"]
    expect(panel.locator(".headline p")).to_have_text(f"{before:.2f} →{after:.2f}+{after - before:.2f}")

    click_button(panel, "Forget what was learned")
    expect(panel).to_contain_text("raw vectors again")
    assert get_fitted_on() is None
