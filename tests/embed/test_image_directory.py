import os

import numpy as np
import pytest
from PIL import Image

from nearkin.embed.image_directory import embed_directory, embed_landmarks
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, NotFoundError

pytestmark = pytest.mark.usefixtures("stub_batch_sizes")


def write_solid_png(path, colour, size=(20, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, "PNG")


def test_hidden_files_are_ignored_and_unreadable_images_are_reported(tmp_path):
    valid = {"a/b/deep.PNG": (1, 2, 3), "a/one.Jpeg": (4, 5, 6), "top.png": (7, 8, 9), "é t/2.png": (3, 2, 1)}
    ignored = ["a/Thumbs.db", "a/._one.jpg", ".git/x.png", "__MACOSX/a/x.png", "a/@eaDir/x.jpg", "notes.txt"]
    for name, colour in (valid | dict.fromkeys(ignored, "red") | {"black.png": "black"}).items():
        write_solid_png(tmp_path / name, colour)
    write_solid_png(tmp_path / os.fsdecode(b"caf\xe9.png"), "red")
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "a/gone.jpg").symlink_to("nowhere")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")

    result = embed_directory(tmp_path, Recipe(), cache_path=None)

    assert result.file.ids == list(valid)
    np.testing.assert_array_equal(result.file.vectors, list(valid.values()))
    assert result.file.metadata == [{"label": "a/b"}, {"label": "a"}, {}, {"label": "é t"}]
    unreadable = {"a/empty.jpg", "a/phone.HEIC", "a/gone.jpg", "black.png", "caf\\udce9.png", "pipe.png"}
    assert result.unreadable.keys() == unreadable
    assert result.unreadable["a/empty.jpg"].startswith("it is not a JPEG")


def test_a_directory_without_usable_images_is_rejected(tmp_path):
    with pytest.raises(NotFoundError, match="not a directory"):
        embed_directory(tmp_path / "gone", Recipe(), cache_path=None)
    with pytest.raises(InputError, match="holds no images"):
        embed_directory(tmp_path, Recipe(), cache_path=None)
    (tmp_path / "a.jpg").touch()
    with pytest.raises(InputError, match=r"no image .* 'a\.jpg'"):
        embed_directory(tmp_path, Recipe(), cache_path=None)


def test_an_interrupted_run_resumes(tmp_path, stub_batch_sizes):
    directory, cache_path = tmp_path / "images", tmp_path / "new/cache"
    colours = [(index + 1, 0, 0) for index in range(18)]
    for index, colour in enumerate(colours):
        write_solid_png(directory / f"{index:02}.png", colour)

    def interrupt(step, done, total):
        if done >= 8:
            raise KeyboardInterrupt

    def count_embedded_images(recipe):
        stub_batch_sizes.clear()
        reports = []
        result = embed_directory(
            directory, recipe, cache_path=cache_path, progress=lambda *report: reports.append(report[1:])
        )
        np.testing.assert_array_equal(result.file.vectors, colours)
        assert reports[-1] == (18, 18)
        return sum(stub_batch_sizes[1:])  # The first batch is the model's probe.

    with pytest.raises(KeyboardInterrupt):
        embed_directory(directory, Recipe(), cache_path=cache_path, progress=interrupt)
    assert count_embedded_images(Recipe()) == 10
    assert count_embedded_images(Recipe()) == 0
    colours[3] = (0, 99, 0)
    write_solid_png(directory / "03.png", colours[3], (300, 300))
    assert count_embedded_images(Recipe()) == 1
    assert count_embedded_images(Recipe(size="64")) == 18
    assert list(cache_path.parent.iterdir()) == [cache_path]


def test_a_corrupt_cache_is_reported(tmp_path):
    write_solid_png(tmp_path / "a.png", "red")
    (tmp_path / "cache").write_text("not a database " * 100)
    with pytest.raises(InputError, match="delete that file"):
        embed_directory(tmp_path, Recipe(), cache_path=tmp_path / "cache")


@pytest.fixture
def landmark_directory(tmp_path):
    write_solid_png(tmp_path / "jpg/tower/tower_1.jpg", (1, 1, 1))
    write_solid_png(tmp_path / "jpg/arch_1.JPG", (2, 2, 2))
    write_solid_png(tmp_path / "jpg/unlisted.jpg", (3, 3, 3))
    query = Image.new("RGB", (20, 10), (100, 0, 0))
    query.paste((0, 200, 0), (10, 0, 20, 10))
    query.save(tmp_path / "jpg/query.png")
    return tmp_path


def test_landmarks_keep_their_order_and_queries_are_cropped(landmark_directory):
    queries, boxes = ["query", "oxc1_query", "arch_1"], [np.array([0, 0, 10.2, 10]), (10, 2, 20, 8), None]
    for _ in ("fresh", "from the cache"):
        result = embed_landmarks(
            landmark_directory,
            Recipe(),
            ["tower_1", "arch_1"],
            queries,
            boxes,
            cache_path=landmark_directory / "c",
        )
        assert result.file.ids == ["tower_1", "arch_1"]
        assert result.file.queries.ids == queries
        np.testing.assert_array_equal(result.file.vectors, [(1, 1, 1), (2, 2, 2)])
        np.testing.assert_array_equal(result.file.queries.vectors, [(100, 0, 0), (0, 200, 0), (2, 2, 2)])


@pytest.mark.parametrize(
    ("gallery", "box", "message"),
    [
        (["arch_1", "gone"], None, "1 of the 3 .* 'gone'"),
        (["tower_1"], None, "could be"),
        (["empty"], None, r"empty\.jpg: it is not a JPEG"),
        (["arch_1"], (50, 50, 60, 60), r"query\.png: the box"),
        ([], None, "imlist"),
    ],
)
def test_invalid_landmark_ground_truth_is_rejected(landmark_directory, gallery, box, message):
    write_solid_png(landmark_directory / "copy/tower_1.jpg", "red")
    (landmark_directory / "empty.jpg").touch()
    with pytest.raises(InputError, match=message):
        embed_landmarks(landmark_directory, Recipe(), gallery, ["query"], [box], cache_path=None)
