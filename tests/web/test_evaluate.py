"""The Evaluate section."""

import csv
import io
import json
import pickle

import numpy as np
import pytest

from web.gallery_fixtures import FACES, IDS, LABELS, MARKUP, READ_KEY, rank_by_distance
from web.page_actions import (
    build_link,
    click_button,
    drop_files,
    drop_paths,
    enter_key,
    expect,
    get_tile_ids,
    get_tiles,
    has_horizontal_overflow,
    replace_text,
)

CAMERAS = np.arange(len(IDS)) % 3
SETTINGS = ".fields[data-keys]"


def make_upload(name, text):
    return {"name": name, "mimeType": "text/plain", "buffer": text.encode()}


def get_score_cells(page, index):
    return page.locator(".scores tbody tr").nth(index).locator("td")


def download_report(page):
    if page.context.browser.browser_type.name == "firefox":  # Its driver reports no downloads.
        page.evaluate(
            """() => {
              const make = URL.createObjectURL;
              URL.createObjectURL = (blob) => {
                if (blob.type === "application/json") window.saved = blob;
                return make(blob);
              };
            }"""
        )
        click_button(page, "Save as JSON")
        return json.loads(page.evaluate("window.saved.text()"))
    with page.expect_download() as download:
        click_button(page, "Save as JSON")
    return json.loads(download.value.path().read_text())


def classify_hit(query, row):
    return (
        "wrong" if LABELS[row] != LABELS[query] else "ignored" if CAMERAS[row] == CAMERAS[query] else "right"
    )


def compute_plain_ap(query):
    is_relevant = np.array(
        [
            classify_hit(query, row) == "right"
            for row in rank_by_distance(query)
            if classify_hit(query, row) != "ignored"
        ]
    )
    return (is_relevant.cumsum() / np.arange(1, len(is_relevant) + 1))[is_relevant].mean()


def test_one_click_evaluates_the_sample(visit):
    page = visit(build_link(gallery="sample", view="evaluate"))
    click_button(page, "Evaluate with the gallery’s own labels")
    report = download_report(page)
    for index, side in enumerate(("baseline", "reranked")):
        *scores, _ = report[side]["all"].values()
        expect(get_score_cells(page, index)).to_have_text(
            [*(f"{100 * score:.2f}" for score in scores), "100"]
        )
        points = page.locator(".curves polyline").nth(index).get_attribute("points").split()
        heights = [float(point.split(",")[1]) for point in points]
        assert np.corrcoef(heights, report["curves"][side]["all"])[0, 1] == pytest.approx(-1)
    expect(page.get_by_role("heading", name="Precision and recall")).to_be_visible()
    for name, side in (("Gained most", "gained"), ("Lost most", "lost")):
        assert get_tile_ids(page, name) == [example["name"] for example in report["examples"][side]]
    get_tiles(page, "Lost most").first.click()
    expect(page.locator(".example .subject img")).to_be_visible()
    label = report["examples"]["lost"][0]["name"].partition("/")[0]
    for index, id in enumerate(get_tile_ids(page, "Re-ranked results")):
        is_relevant = id.partition("/")[0] == label
        assert get_tiles(page, "Re-ranked results").nth(index).get_attribute("data-mark") == (
            "right" if is_relevant else "wrong"
        )


def test_a_dropped_file_gives_scores_a_cmc_curve_and_marked_hits(visit):
    page = visit(build_link(view="evaluate"), viewport={"width": 360, "height": 700})
    text = io.StringIO()
    csv.writer(text).writerows([("id", "identity", "camera"), *zip(IDS, LABELS + 1, CAMERAS, strict=True)])
    replace_text(page.get_by_label("k1"), "15")
    page.keyboard.press("Tab")
    drop_files(page, make_upload(f"{MARKUP}.csv", text.getvalue()))
    expect(get_score_cells(page, 0).first).to_have_text(
        f"{100 * np.mean([*map(compute_plain_ap, range(len(IDS)))]):.2f}"
    )
    expect(page.get_by_role("main")).to_contain_text("Protocol reid · k-reciprocal, whole gallery · k1 15")
    page.get_by_role("img", name="Cumulative matches").press("ArrowRight")
    expect(page.locator(".curves .legend b").first).to_have_text(get_score_cells(page, 0).nth(2).inner_text())

    query = IDS.index(get_tile_ids(page, "Gained most")[0])
    get_tiles(page, "Gained most").first.click()
    assert get_tile_ids(page, "Plain results") == [IDS[row] for row in rank_by_distance(query)[:20]]
    marks = [classify_hit(query, row) for row in rank_by_distance(query)[:20]]
    assert set(marks) == {"right", "wrong", "ignored"}
    assert (
        get_tiles(page, "Plain results").evaluate_all("(nodes) => nodes.map((node) => node.dataset.mark)")
        == marks
    )
    assert not has_horizontal_overflow(page)

    page.get_by_role("link", name="Open in Search").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(IDS[query])
    page.go_back()
    expect(page.locator(".example h2.id")).to_have_text(IDS[query])


def test_cancellation_and_an_invalid_file(visit):
    page = visit(build_link(view="evaluate"))
    page.route("**/evaluate?*", lambda route: None, times=1)
    click_button(page, "Evaluate with the gallery’s own labels")
    expect(page.get_by_role("progressbar")).to_be_visible()
    click_button(page, "Cancel")
    expect(page.get_by_text("The evaluation was stopped")).to_be_visible()
    drop_files(page, make_upload("truth.csv", "id,label\n<u>missing</u>,1\n"))
    expect(page.get_by_role("alert")).to_contain_text("<u>missing</u>")


def test_every_method_and_setting_of_the_api_is_offered(visit, server):
    """The schema gains a method and a setting that the page's code does not know."""
    document = server.client.get("/openapi.json").json()
    schema = document["components"]["schemas"]["RerankBody"]
    schema["properties"]["zeal"] = {"anyOf": [{"type": "integer"}, {"type": "null"}], "title": "zeal"}
    schema["x-methods"]["novel"] = schema["x-methods"]["alpha_qe"] | {
        "title": "Novel",
        "settings": ["zeal"],
    }
    listing = server.client.get("/galleries").json()
    listing["galleries"][0]["method_defaults"]["novel"] = {"zeal": 3}
    page, sent_settings = visit(), set()
    page.route("**/galleries", lambda route: route.fulfill(json=listing))
    page.route("**/openapi.json", lambda route: route.fulfill(json=document))
    page.goto(build_link(view="evaluate"))
    page.reload()
    page.route("**/evaluate?*", lambda route: route.abort())
    page.evaluate(
        """() => {
          const send = fetch;
          window.fetch = (url, options) => {
            if (options.body) window.options = options.body.get("options");
            return send(url, options);
          };
        }"""
    )
    click_button(page, "More")
    for method in schema["x-methods"]:
        page.get_by_label("Method").select_option(method)
        for control in page.locator(f"{SETTINGS} input").all():
            if control.get_attribute("type") == "checkbox":
                control.click()
            elif control.get_attribute("type") == "range":
                control.fill("1")
            else:
                replace_text(control, "1")
                control.blur()
        for menu in page.locator(f"{SETTINGS} select").all():
            menu.select_option(index=1)
        with page.expect_request("**/evaluate?*"):
            page.locator("button.primary").click()
        sent_settings |= set(json.loads(page.evaluate("window.options"))["rerank"])
    assert sent_settings == set(schema["properties"]) - {"geometric"}  # It is a setting of no method.


def test_an_external_ranking_has_one_score_row(visit):
    page = visit(build_link(view="evaluate"))
    page.get_by_label("A ranking from elsewhere").set_input_files(
        make_upload("ranking.csv", "id,images\nq,a b c\n")
    )
    drop_files(page, make_upload("truth.json", '{"q": {"b": 1}}'))
    expect(get_score_cells(page, 0).first).to_have_text("50.00")
    expect(page.locator(".scores tbody th")).to_have_text(["Ranking"])
    expect(page.locator(".curves polyline")).to_have_count(1)
    expect(page.locator(".report")).to_contain_text(
        "Ground truth: truth.json · A ranking from elsewhere: ranking.csv"
    )
    click_button(page, "Remove ranking.csv")
    expect(page.get_by_text("The files have changed since this report")).to_be_visible()


def test_each_dropped_file_is_assigned_a_role(visit):
    page = visit(build_link(view="evaluate"))
    drop_files(page, make_upload("a.txt", "1"), selector="label.chip:has-text('Query vectors')")
    expect(page.get_by_label("Part of a.txt")).to_have_value("queries")
    drop_files(page, make_upload("q.npy", "1"), make_upload("one.csv", "1"), make_upload("two.csv", "1"))
    expect(page.locator(".chip .id")).to_have_text(["q.npy", "one.csv", "two.csv"])
    expect(page.get_by_label("Part of q.npy")).to_have_value("queries")
    click_button(page, "Evaluate")
    expect(page.get_by_role("alert")).to_contain_text(
        "“one.csv” and “two.csv” are both marked “Ground truth”"
    )


def test_a_rejected_file_can_be_corrected_and_resubmitted(visit, tmp_path):
    page, truth = visit(build_link(view="evaluate")), tmp_path / "vérité.csv"
    rows = io.StringIO()
    csv.writer(rows).writerows(zip(IDS, LABELS, strict=True))
    truth.write_text("first,second,third\n" + rows.getvalue().replace("\r", ",x\r"))
    page.get_by_label("Drop or choose").set_input_files(truth)
    expect(page.get_by_role("alert")).to_contain_text("vérité.csv")
    expect(page.get_by_role("alert")).to_contain_text("“Label column”")
    expect(page.get_by_label("Label column")).to_be_visible()

    truth.write_text("id,label\n" + rows.getvalue())
    click_button(page, "Evaluate")
    expect(page.get_by_role("alert")).to_contain_text("was changed or moved after you chose it")
    page.get_by_label("Choose vérité.csv again").set_input_files(truth)
    expect(page.locator(".report")).to_contain_text("Ground truth: vérité.csv")
    replace_text(page.get_by_label("k1"), "500")
    page.keyboard.press("Tab")
    expect(page.get_by_text("The settings have changed since this report")).to_be_visible()


def test_a_dropped_directory_is_rejected(visit, tmp_path):
    page = visit(build_link(view="evaluate"))
    drop_paths(page, tmp_path)
    expect(page.get_by_role("alert")).to_contain_text("is a folder")


def test_a_lost_connection_and_an_oversized_file_are_reported(visit):
    page = visit(build_link(view="evaluate"))
    error_body = {
        "error": {
            "message": "the body has 600,000,000 bytes or more; this route takes 536,870,912, so send less"
        }
    }
    for reply, text in [
        (
            {"body": '{"progress": {"step": "Ranking", "done": 1, "total": 9}}\n{"res'},
            "connection to the server was lost",
        ),
        ({"status": 413, "json": error_body}, "has 600 MB or more; this route takes 537 MB"),
    ]:
        page.route("**/evaluate?*", lambda route, _, reply=reply: route.fulfill(**reply), times=1)
        page.locator("button.primary").click()
        expect(page.get_by_role("alert")).to_contain_text(text)


def test_revisited_scores_of_queries_without_ids(visit):
    """The gallery's ids are row numbers and have images, which are not those of the queries' rows."""
    page = visit(build_link(gallery="noise", view="evaluate"), viewport={"width": 1240, "height": 800})
    queries = io.BytesIO()
    np.save(queries, np.random.default_rng(3).normal(size=(8, 64)))
    lists = [{"easy": list(range(n, 300, 9)), "hard": [n + 1, n + 2], "junk": []} for n in range(8)]
    page.get_by_label("Method").select_option("pool")
    page.get_by_label("λ").fill("0.1")
    files = {"q.npy": queries.getvalue(), "gnd.pkl": pickle.dumps({"gnd": lists})}
    drop_files(page, *({"name": name, "mimeType": "", "buffer": content} for name, content in files.items()))
    click_button(page, "Evaluate")
    expect(page.locator(".headline")).to_have_count(3)
    assert page.locator(".headline").evaluate_all(
        "(nodes) => nodes.every((node) => node.scrollWidth <= node.clientWidth)"
    )
    page.locator(".queries .tile").first.click()
    expect(get_tiles(page, "Plain results").first.locator("img")).to_be_visible()
    expect(page.locator(".queries img, .example .subject img")).to_have_count(0)
    expect(page.locator(".example .subject .thumb")).to_contain_text("Query")


def test_the_open_set_curve(visit, secured_server):
    page = visit(build_link(gallery="people", view="evaluate"), target=secured_server)
    enter_key(page, READ_KEY)
    page.get_by_label("Protocol").select_option("open_set")
    expect(page.get_by_label("Method")).to_be_hidden()
    generator, queries = np.random.default_rng(4), io.BytesIO()
    faces = np.vstack([FACES[:50], generator.normal(size=(200, 64))])
    labels = [f"<i>{person}" for person in (*range(50), *range(1000, 1200))]
    np.savez(queries, vectors=faces + 2 * generator.normal(size=faces.shape), identity=labels)
    drop_files(
        page,
        {"name": "probes.npz", "mimeType": "", "buffer": queries.getvalue()},
        selector="label.chip >> nth=0",
    )
    click_button(page, "Evaluate")
    report = download_report(page)
    expect(page.get_by_role("heading", name="Open-set identification")).to_be_visible()
    points = [point.split(",") for point in page.locator(".curves polyline").get_attribute("points").split()]
    x_coordinates = np.array(points, float)[:, 0]
    assert np.corrcoef(x_coordinates, np.log(report["curves"]["x"]))[0, 1] == pytest.approx(1)
    page.get_by_role("img", name="Open-set").press("ArrowRight")
    expect(page.locator(".curves .legend b")).to_have_text(
        f"{100 * report['curves']['baseline']['all'][0]:.2f}"
    )
    served = [f"{100 * point['found']:.2f}%" for point in report["open_set"]["served"]]
    expect(page.locator(".headline b")).to_have_text(served)


def test_a_ranking_without_ground_truth_is_scored_by_the_gallerys_labels(visit):
    lines = [f"item{row},{' '.join(f'item{other}' for other in (8, 15))}" for row in (10, 13)]
    page = visit(build_link(view="evaluate"))
    drop_files(page, make_upload("ranking.csv", "\n".join(["id,images", *lines])), selector=".view")
    click_button(page, "Evaluate")
    assert download_report(page)["labels_from"] == "label"
