"""Geometric verification, with a model so weak that only local features can find the original of a copy."""

import numpy as np
import pytest
from PIL import Image

from api.shop import write_model
from nearkin import Gallery, connect
from nearkin.embed.geometric_matching import GeometricMatch
from nearkin.embed.local_features import extract_local_features
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, LimitError
from nearkin.gallery.search.verification import discount_distances
from servers import run_server
from textures import make_texture

ITEM_COUNT = 24
IDS = [f"{seed // 3}/{seed:02}.png" for seed in range(ITEM_COUNT)]


def make_inset(seed):
    """Paste a rotated texture into the lower right quarter of a dark image, which changes its mean colour."""
    image = Image.new("RGB", (240, 240), (90, 10, 10))
    image.paste(make_texture(seed).rotate(90), (120, 120))
    return image


def list_ids(hits):
    return [hit.id for hit in hits]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    pytest.importorskip("cv2")
    return Recipe(str(write_model(tmp_path_factory.mktemp("model") / "colour.onnx")))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for seed, id in enumerate(IDS):
        (directory / id).parent.mkdir(exist_ok=True)
        make_texture(seed).save(directory / id)
    (directory / "0/00-corrupt.png").write_bytes(b"not an image")  # It is skipped, which shifts the rows.
    return directory


@pytest.fixture(scope="module")
def gallery(image_directory, recipe, tmp_path_factory):
    return Gallery.build(image_directory, tmp_path_factory.mktemp("galleries") / "textures", recipe=recipe)


@pytest.mark.parametrize("rerank", [None, "pool", {"method": "none", "geometric": 50}])
def test_the_original_of_a_copy_comes_first(gallery, rerank):
    for seed in (0, 7, 23):
        assert gallery.search(image=make_inset(seed), rerank=rerank)[0].id == IDS[seed]


@pytest.mark.parametrize(
    ("distance", "match", "is_promoted"),
    [
        pytest.param(0.06, GeometricMatch(6, 50), False, id="chance inliers"),
        pytest.param(0.1, GeometricMatch(14, 35), False, id="a similar object in the same pose"),
        pytest.param(0.5, GeometricMatch(40, 35), True, id="another photograph of a textured object"),
        pytest.param(0.8, GeometricMatch(6, 10), True, id="a copy of a smooth image"),
    ],
)
def test_only_strong_matches_overtake_the_first_hit(distance, match, is_promoted):
    first, second = discount_distances(np.array([0.05, distance]), [GeometricMatch(), match])
    assert first == 0.05
    assert (second < first) == is_promoted


def test_the_original_of_a_copy_is_found_far_down_the_ranking(recipe, tmp_path):
    original = Image.blend(make_texture(0), Image.new("RGB", (120, 120), (165, 245, 245)), 0.3)
    images = [make_texture(seed, 64) for seed in range(1, 150)]
    gallery = Gallery.create(tmp_path, 3, recipe=recipe)
    gallery.put([*map(str, range(len(images))), "original"], pictures=[*images, original])
    copy = Image.new("RGB", (160, 160), (90, 10, 10))
    copy.paste(original.crop((30, 30, 80, 80)), (40, 70))
    assert "original" not in list_ids(gallery.search(image=copy, k=100, rerank={"geometric": 0}))
    assert gallery.search(image=copy)[0].id == "original"


def test_verification_can_be_turned_off(gallery):
    vector = gallery.embed(make_inset(7))
    assert gallery.search(vector)[0].id != IDS[7]
    assert gallery.search(image=make_inset(7), rerank={"geometric": 0}) == gallery.search(vector)
    assert gallery.search(image=make_inset(7), rerank="none") == gallery.search(vector, rerank="none")


def test_only_the_first_hits_are_verified(gallery):
    unverified = list_ids(gallery.search(image=make_inset(7), k=ITEM_COUNT, rerank={"geometric": 0}))
    rank = unverified.index(IDS[7])
    hits = gallery.search(image=make_inset(7), k=ITEM_COUNT, rerank={"geometric": rank}, explain=True)
    assert list_ids(hits) == unverified
    assert [hit.explanation.inliers is not None for hit in hits] == [i < rank for i in range(ITEM_COUNT)]
    hits = gallery.search(image=make_inset(7), k=ITEM_COUNT, rerank={"geometric": rank + 1})
    assert list_ids(hits) == [IDS[7], *(id for id in unverified if id != IDS[7])]


@pytest.mark.parametrize("options", [{}, {"group_by": "label"}, {"filter": {"label": {"ne": "1"}}}])
@pytest.mark.parametrize("verified_count", [7, 50])
def test_pages_join_to_one_sorted_ranking(gallery, options, verified_count):
    options = {"image": make_inset(7), "rerank": {"geometric": verified_count}, **options}
    hits = gallery.search(k=30, **options)
    pages = [hit for offset in range(0, 30, 5) for hit in gallery.search(k=5, offset=offset, **options)]
    assert list_ids(pages) == list_ids(hits)
    assert [hit.distance for hit in hits] == sorted(hit.distance for hit in hits)


def test_grouping_keeps_the_verified_item_of_each_group(gallery):
    for seed in (6, 7, 8):
        options = {"image": make_inset(seed), "rerank": "pool", "k": ITEM_COUNT}
        first_by_label = {}
        for hit in gallery.search(**options):
            first_by_label.setdefault(hit.metadata["label"], hit.id)
        assert list_ids(gallery.search(group_by="label", **options)) == list(first_by_label.values())
        assert first_by_label["2"] == IDS[seed]


def test_explain_gives_the_inliers_and_the_regions(gallery):
    original, other = gallery.search(image=make_inset(7), k=2, explain=True)
    explanation = original.explanation
    assert explanation.inliers > 30 > 6 > other.explanation.inliers
    assert explanation.query_region == pytest.approx((0.5, 0.5, 1, 1), abs=0.08)
    assert explanation.region == pytest.approx((0, 0, 1, 1), abs=0.16)
    unverified = gallery.search(image=make_inset(7), k=ITEM_COUNT, rerank={"geometric": 0}, explain=True)
    before = next(hit for hit in unverified if hit.id == IDS[7])
    assert explanation.geometric_part == pytest.approx(original.distance - before.distance)
    assert explanation.distance_part == pytest.approx(before.explanation.distance_part)

    (cropped,) = gallery.search(image=make_inset(7), box=(120, 0, 240, 240), k=1, explain=True)
    assert cropped.explanation.query_region == pytest.approx((0, 0.5, 1, 1), abs=0.16)


def test_features_follow_puts_compactions_and_rebuilds_and_are_erased(gallery, tmp_path):
    live = Gallery.build(gallery, tmp_path / "live")
    live.put(["inset", "crop"], pictures=[make_inset(7), make_inset(99)], boxes=[None, (120, 120, 240, 240)])
    live.put(["vector"], [[1.0, 2.0, 3.0]])
    live.delete([IDS[0]])
    features = [extract_local_features(image) for image in (make_texture(0), make_inset(7))]

    def count_stored(blob):
        return sum(blob in path.read_bytes() for path in live.path.glob("*/*"))

    def assert_verified(handle):
        assert handle.search(id="inset")[0].id != IDS[7]
        assert handle.search(id="inset", rerank={"geometric": 50})[0].id == IDS[7]
        assert handle.search(image=make_texture(99).resize((90, 90)))[0].id == "crop"

    assert_verified(Gallery.open(live.path))
    assert list(map(count_stored, features)) == [1, 1]
    live.compact()
    assert_verified(live)
    assert_verified(Gallery.build(live, tmp_path / "rebuilt", metric="l2"))
    assert list(map(count_stored, features)) == [0, 1]
    live.delete(["inset"])
    live.compact()
    assert list(map(count_stored, features)) == [0, 0]


def test_features_can_be_omitted_added_and_dropped(image_directory, recipe, tmp_path):
    gallery = Gallery.build(image_directory, tmp_path, recipe=recipe, local_features=False)
    gallery.put(["new"], pictures=[make_texture(99)])
    assert not gallery.info().local_features
    assert gallery.search(image=make_inset(7)) == gallery.search(gallery.embed(make_inset(7)))
    with pytest.raises(InputError, match="--local-features"):
        gallery.search(image=make_inset(7), rerank={"geometric": 10})

    Gallery.build(tmp_path, tmp_path, local_features=True)
    assert [gallery.search(image=make_inset(seed))[0].id for seed in (7, 99)] == [IDS[7], "new"]
    Gallery.build(tmp_path, tmp_path, local_features=False)
    assert not list(tmp_path.glob("*/local_features*"))


def test_an_empty_gallery_with_a_model_keeps_features(recipe, tmp_path):
    gallery = Gallery.create(tmp_path, 3, recipe=recipe)
    assert gallery.search(image=make_inset(7)) == []
    gallery.put(IDS, pictures=np.stack([make_texture(seed) for seed in range(ITEM_COUNT)]))
    assert gallery.search(image=make_inset(7))[0].id == IDS[7]


def test_requests_that_cannot_be_verified_are_rejected(gallery, tmp_path):
    geometric = {"geometric": 10}
    with pytest.raises(InputError, match="a vector has no local features"):
        gallery.search([1, 2, 3], rerank=geometric)
    with pytest.raises(InputError, match="a vector has no local features"):
        gallery.search_batch([[1, 2, 3]], rerank=geometric)
    with pytest.raises(InputError, match="only to a search"):
        gallery.rerank(IDS, id=IDS[0], rerank=geometric)
    with pytest.raises(InputError, match="only to a search"):
        Gallery.build(np.eye(3), tmp_path / "default", rerank=geometric)
    with pytest.raises(InputError, match="found no image"):
        Gallery.build(np.eye(3), tmp_path / "vectors", local_features=True)
    with pytest.raises(LimitError):
        gallery.search(id=IDS[0], rerank={"geometric": 2001})
    for query in ({"id": IDS[0], "box": (0, 0, 9, 9)}, {"id": IDS[0], "image": make_inset(7)}):
        with pytest.raises(InputError, match="image"):
            gallery.search(**query)


def test_the_client_agrees_with_the_local_gallery(gallery, tmp_path):
    local = Gallery.build(gallery, tmp_path / "served")
    image, box = make_inset(7), (60, 100, 240, 240)
    image.save(tmp_path / "query.png")
    expected = local.search(image=image, box=box, explain=True)
    with run_server(local.path) as server:
        remote = connect(server.url)
        for source in (image, np.asarray(image), tmp_path / "query.png"):
            assert remote.search(image=source, box=box, explain=True) == expected
            assert remote.identify(image=source, box=box) == local.identify(local.embed(image, box))
        remote.put(["array", "file"], pictures=[np.asarray(image), tmp_path / "query.png"], boxes=[box, box])
        for id in ("array", "file"):
            vector = local.embed(image, box)
            np.testing.assert_allclose(local.get(id).vector, vector / np.linalg.norm(vector), atol=1e-6)
        local.delete(["file"])
        query = {"id": "array", "rerank": {"geometric": 50}}
        assert remote.search(**query)[0].id == IDS[7]
        results = server.client.post("/search/batch", json={"queries": [query, query]}).json()["results"]
        assert [result["hits"][0]["id"] for result in results] == [IDS[7]] * 2
        with pytest.raises(InputError, match=r"no text encoder.*siglip"):
            remote.search(text="a texture")
