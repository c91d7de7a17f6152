import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from groups.synthetic_identities import as_sets, make_blobs, make_partition
from nearkin import Gallery


def add_copies(vectors, rows, noise=0.005):
    """The vectors and then a near copy of each of `rows`, and the groups that this makes."""
    copies = vectors[rows] + noise * np.random.default_rng(1).normal(size=vectors[rows].shape)
    originals = np.concatenate([np.arange(len(vectors)), rows])
    return np.concatenate([vectors, copies]), {ids for ids in make_partition(originals) if len(ids) > 1}


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
@pytest.mark.parametrize("sizes", [[1] * 200, [10] * 30, [3] * 4], ids=["singles", "views", "few"])
def test_near_copies_and_not_other_views(metric, sizes):
    vectors, expected = add_copies(make_blobs(sizes)[0], [0, 1, 1, 1, 2])
    result = Gallery.build(100 * vectors, metric=metric).duplicates()
    assert as_sets(result) == expected
    assert len(result[0]) == 4


def test_a_filter_keeps_the_distances_of_the_gallery():
    vectors, expected = add_copies(make_blobs([5] * 40)[0], [0])
    assert as_sets(Gallery.build(vectors).duplicates(filter={"$id": {"in": ["0", "200"]}})) == expected


def test_a_huge_max_distance_links_every_item():
    assert Gallery.build(np.eye(3)).duplicates(max_distance=1e39).clusters == [["0", "1", "2"]]


def test_vectors_as_near_as_those_of_two_screenshots_are_no_copies():
    vectors, _ = add_copies(make_blobs([1] * 200)[0], [0, 1, 2], noise=0.035)
    assert Gallery.build(vectors).duplicates().clusters == []


def test_tight_groups_are_no_copies():
    assert Gallery.build(make_blobs([10] * 30, noise=0.15)[0]).duplicates().clusters == []


@pytest.mark.parametrize(
    ("rows", "noise"),
    [(list(range(200)), 0.005), ([7] * 1500 + [8] * 90, 0), ([7] * 100, 0.005)],
    ids=["all", "exact", "near"],
)
def test_many_copies(rows, noise):
    vectors, expected = add_copies(make_blobs([5] * 40)[0], rows, noise)
    assert as_sets(Gallery.build(vectors).duplicates()) == expected


def test_max_distance_filters_and_writes(tmp_path):
    gallery = Gallery.create(tmp_path / "line", 2, metric="l2")
    points = {"a": 0, "b": 0, "c": 1, "d": 2, "e": 10, "f": 12}
    gallery.put(list(points), [[x, 0] for x in points.values()], [{"x": x} for x in points.values()])
    assert gallery.duplicates(max_distance=0).clusters == [["a", "b"]]
    assert gallery.duplicates(max_distance=1).clusters == [["a", "b", "c", "d"]]
    assert gallery.duplicates(max_distance=4, filter={"x": {"gt": 0}}).clusters == [["c", "d"], ["e", "f"]]
    gallery.delete("c")
    assert gallery.duplicates(max_distance=1).clusters == [["a", "b"]]


def build_from_images(directory, extra_items=None):
    """A gallery of the pictures under a weak embedding: their brightness in 16 squares."""
    files = sorted(directory.rglob("*.*"))
    vectors = [np.ravel(Image.open(file).convert("F").resize((4, 4), Image.Resampling.BOX)) for file in files]
    items = dict(zip((file.relative_to(directory).as_posix() for file in files), vectors, strict=True)) | (
        extra_items or {}
    )
    return Gallery.build(np.array([*items.values()]), ids=list(items), images=directory, metric="l2")


def test_pixels_tell_pages_of_one_layout_apart(tmp_path):
    random = np.random.default_rng(0)
    for number in range(12):
        page = Image.new("RGB", (600, 800), "white")
        for top in range(60, 740, 20):
            line = "".join(random.choice(list("abcdefghijklmnopqrstuvwxyz     "), 75))
            ImageDraw.Draw(page).text((60, top), line, "black", font_size=14)
        page.save(tmp_path / f"{number}.png", compress_level=1)
    page.resize((300, 400)).save(tmp_path / "small.jpg", quality=60)
    gallery = build_from_images(tmp_path, {"unseen": np.zeros(16), "unseen too": np.full(16, 0.001)})
    assert as_sets(gallery.duplicates()) == {
        frozenset({"11.png", "small.jpg"}),
        frozenset({"unseen", "unseen too"}),
    }


def draw_receipt(amount, reference):
    image = Image.new("RGB", (750, 1334), "white")
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((40, 40, 710, 400), 30, fill=(90, 40, 160))
    draw.text((200, 560), amount, "black", font_size=64)
    draw.text((200, 700), reference, (110, 110, 110), font_size=22)
    return image


def test_one_changed_digit_is_no_copy_and_a_small_copy_joins_no_two_originals(tmp_path):
    for number, fields in enumerate([("18.30", "No. 4412"), ("18.80", "No. 4412"), ("18.30", "No. 4472")]):
        draw_receipt(*fields).save(tmp_path / f"{number}.png", compress_level=1)
    draw_receipt("18.80", "No. 4412").resize((450, 800)).save(tmp_path / "shared.jpg", quality=50)
    assert build_from_images(tmp_path).duplicates().clusters == [["1.png", "shared.jpg"]]
    draw_receipt("18.30", "No. 4412").resize((36, 64)).save(tmp_path / "tiny.png")
    assert all(
        len({"0.png", "1.png", "2.png"} & set(ids)) == 1 for ids in build_from_images(tmp_path).duplicates()
    )


def test_the_best_copy_comes_first(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((640, 480))
    image.resize((320, 240)).save(tmp_path / "a-small.png", compress_level=0)
    image.save(tmp_path / "b (1).jpg", quality=50)
    image.save(tmp_path / "b.jpg", quality=95)
    for max_distance in (None, 1e9):
        duplicates = build_from_images(tmp_path).duplicates(max_distance=max_distance)
        assert duplicates.clusters == [["b.jpg", "b (1).jpg", "a-small.png"]]
        size = duplicates.files["b.jpg"]
        assert (size.width, size.height, size.bytes) == (640, 480, (tmp_path / "b.jpg").stat().st_size)


def test_eth80(data, tmp_path):
    for name in ("apple1", "pear1", "tomato1", "cup1", "cow1"):
        shutil.copytree(data / "eth80" / name, tmp_path / name, copy_function=shutil.copyfile)
        (tmp_path / name).chmod(0o755)
    expected = set()
    for number, file in enumerate(sorted(tmp_path.rglob("*.jpg"))[::5]):
        side, quality = (80, 120, 160, 240)[number % 4], (40, 60, 90)[number % 3]
        Image.open(file).resize((side, side)).save(tmp_path / f"{number}.jpg", quality=quality)
        expected.add(frozenset({file.relative_to(tmp_path).as_posix(), f"{number}.jpg"}))
    result = as_sets(build_from_images(tmp_path).duplicates())
    assert result <= expected
    assert len(result) >= 0.95 * len(expected)
