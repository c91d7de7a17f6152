"""`Gallery.sync_directory`, with a model whose vector is an image's mean colour."""

import os
import shutil

import numpy as np
import pytest

from api.shop import encode_png, write_images, write_model
from nearkin import Gallery
from nearkin.embed.embedder import Embedder
from nearkin.embed.recipe import Recipe
from nearkin.errors import ConflictError, InputError, NotFoundError, ReadOnlyError
from nearkin.gallery.writes import directory_sync
from nearkin.store.gallery_root import GalleryRoot
from nearkin.store.source_files import SourceFiles

YELLOW, PURPLE = (240, 240, 10), (120, 10, 200)


@pytest.fixture
def photos(tmp_path):
    """Three images in each of red/, green/ and blue/."""
    return write_images(tmp_path / "photos")


@pytest.fixture
def recipe(tmp_path):
    return Recipe.from_flags(str(write_model(tmp_path / "model.onnx")), None, "0", "1/255")


@pytest.fixture
def build_gallery(photos, recipe, tmp_path):
    def build():
        Gallery.build(photos, tmp_path / "gallery", recipe=recipe, metric="l2", overwrite=True)
        return Gallery.open(tmp_path / "gallery", auto_compact=False)

    return build


@pytest.fixture
def gallery(build_gallery):
    return build_gallery()


def write_image(path, colour):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(encode_png(colour))
    # The file system's clock may not have advanced since the last write.
    os.utime(path, ns=(0, sum(colour) * 10**9))


def get_colour(gallery, id):
    return tuple(np.round(gallery.get(id).vector).tolist())


def list_changes(report):
    return report.added, report.updated, report.removed


def test_only_new_and_changed_files_are_embedded(gallery, photos, monkeypatch):
    gallery.patch(["red/0.png", "red/1.png"], {"price": 5})
    write_image(photos / "yellow/new.png", YELLOW)
    write_image(photos / "red/0.png", PURPLE)
    (photos / "blue/2.png").unlink()
    version, expected = gallery.info().version, (["yellow/new.png"], ["red/0.png"], ["blue/2.png"])
    assert list_changes(gallery.sync_directory(dry_run=True)) == expected
    assert gallery.info().version == version

    batch_sizes, embed = [], Embedder.embed_preprocessed
    monkeypatch.setattr(
        Embedder,
        "embed_preprocessed",
        lambda self, inputs: batch_sizes.append(len(inputs)) or embed(self, inputs),
    )
    report = gallery.sync_directory()
    assert (list_changes(report), report.unchanged, report.skipped, sum(batch_sizes)) == (expected, 7, {}, 2)
    assert (get_colour(gallery, "yellow/new.png"), get_colour(gallery, "red/0.png")) == (YELLOW, PURPLE)
    assert (
        gallery.get("red/0.png").metadata == gallery.get("red/1.png").metadata == {"label": "red", "price": 5}
    )
    assert gallery.get("yellow/new.png").metadata == {"label": "yellow"}
    assert "blue/2.png" not in gallery


def test_the_record_survives_compaction_backup_and_rebuild(gallery, photos, tmp_path, monkeypatch):
    write_image(photos / "new.png", YELLOW)
    gallery.sync_directory()
    gallery.backup(tmp_path / "backup")
    Gallery.build(gallery, tmp_path / "rebuilt", k1=3)
    gallery.compact()
    monkeypatch.setattr(directory_sync, "Embedder", lambda _: pytest.fail("the model was loaded"))
    (photos / "corrupt.png").write_text("not an image")
    for name in ("gallery", "backup", "rebuilt"):
        copy = Gallery.open(tmp_path / name)
        version, report = copy.info().version, copy.sync_directory()
        assert (list_changes(report), report.unchanged) == (([], [], []), 10)
        assert (list(report.skipped), copy.info().version) == (["corrupt.png"], version)


@pytest.mark.parametrize("compact", [False, True])
def test_other_writes_are_never_undone(gallery, photos, compact):
    gallery.put(["put.png", "red/0.png", "red/1.png"], [PURPLE] * 3)
    gallery.put(["uploaded.png"], pictures=[encode_png(YELLOW)])
    gallery.delete("green/0.png")
    if compact:
        gallery.compact()
        assert not any(b"green/0" in path.read_bytes() for path in gallery.path.glob("*/*"))
    write_image(photos / "red/0.png", YELLOW)
    write_image(photos / "put.png", YELLOW)
    (photos / "red/1.png").unlink()
    report = gallery.sync_directory()
    assert list_changes(report) == ([], [], [])
    assert sorted(report.skipped) == ["green/0.png", "put.png", "red/0.png"]
    assert {get_colour(gallery, id) for id in ("put.png", "red/0.png", "red/1.png")} == {PURPLE}
    assert "uploaded.png" in gallery
    write_image(photos / "green/0.png", YELLOW)
    assert gallery.sync_directory().added == ["green/0.png"]


def test_writes_during_a_sync_win(gallery, photos):
    for id in ("new.png", "red/0.png", "red/1.png", "red/2.png"):
        write_image(photos / id, YELLOW)
    (photos / "blue/0.png").unlink()

    def write_concurrently(*_):
        gallery.put(["new.png", "blue/0.png"], [PURPLE] * 2)
        gallery.delete("red/0.png", missing_ok=True)
        gallery.patch("red/1.png", {"price": 5})
        gallery.compact()

    assert list_changes(gallery.sync_directory(progress=write_concurrently)) == (
        [],
        ["red/1.png", "red/2.png"],
        [],
    )
    assert get_colour(gallery, "new.png") == get_colour(gallery, "blue/0.png") == PURPLE
    assert "red/0.png" not in gallery and gallery.get("red/1.png").metadata["price"] == 5


def test_an_interrupted_sync_resumes(gallery, photos, monkeypatch):
    monkeypatch.setattr(directory_sync, "_FILES_PER_WRITE", 2)
    for index in range(5):
        write_image(photos / f"{index}.png", (index, 1, 1))

    def raise_interrupt(step, done, total):
        if done > 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gallery.sync_directory(progress=raise_interrupt)
    assert gallery.sync_directory().added == ["2.png", "3.png", "4.png"]


def test_a_moved_file_keeps_its_metadata_and_a_restored_one_returns(gallery, photos, tmp_path):
    gallery.patch(["red/0.png", "green/0.png"], {"price": 5})
    for index, path in enumerate(sorted(photos.glob("*/*"))):
        os.utime(path, ns=(0, index * 10**9))
    gallery.sync_directory()
    (photos / "red").rename(photos / "crimson")
    (photos / "green/0.png").rename(tmp_path / "removed.png")
    assert len(gallery.sync_directory().removed) == 4
    assert gallery.get("crimson/0.png").metadata == {"label": "crimson", "price": 5}
    (tmp_path / "removed.png").rename(photos / "green/0.png")
    assert gallery.sync_directory().added == ["green/0.png"]


def test_a_skipped_move_keeps_the_old_item_until_the_file_decodes(gallery, photos):
    write_image(photos / "a/0.png", YELLOW)
    gallery.sync_directory()
    gallery.patch("a/0.png", {"price": 5})
    (photos / "a").rename(photos / "b")
    path = photos / "b/0.png"
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(0, status.st_mtime_ns))
    report = gallery.sync_directory()
    assert (list_changes(report), sorted(report.skipped)) == (([], [], []), ["a/0.png", "b/0.png"])
    write_image(path, YELLOW)
    assert list_changes(gallery.sync_directory()) == (["b/0.png"], [], ["a/0.png"])
    assert gallery.get("b/0.png").metadata == {"label": "b", "price": 5}


def test_a_build_from_a_gallery_among_its_images_gets_later_writes(photos, recipe, tmp_path):
    source = Gallery.build(photos, photos, recipe=recipe, metric="l2", overwrite=True)
    target = Gallery.build(photos, tmp_path / "next", recipe=recipe, metric="l2")
    root = GalleryRoot(tmp_path)
    root.set_alias("shop", "photos")
    source.put(["later"], [PURPLE])
    root.set_alias("shop", "next")
    assert (get_colour(target, "later"), target.sync_directory().unchanged) == (PURPLE, 9)


def test_an_unmounted_disk_removes_nothing(build_gallery, photos, tmp_path):
    for index in range(50):
        write_image(photos / f"{'ab'[index % 2]}/{index}.png", (index, 1, 1))
    (photos / "red").rename(tmp_path / "disk")
    (photos / "red").symlink_to(tmp_path / "disk")
    gallery = build_gallery()
    for path, leave_mount_point, error, cause in [
        (photos, False, NotFoundError, "mount its disk"),
        (photos, True, ConflictError, "remove 59 of 59 items.*is empty.*--force"),
        (photos / "a", True, ConflictError, "remove 25 of 59 items.*is empty"),
        (tmp_path / "disk", False, ConflictError, "remove 3 of 59 items.*broken link"),
    ]:
        path.rename(tmp_path / "away")
        if leave_mount_point:
            path.mkdir()
        with pytest.raises(error, match=cause):
            gallery.sync_directory()
        (tmp_path / "away").replace(path)
    write_image(tmp_path / "other/new.png", YELLOW)
    with pytest.raises(ConflictError, match="remove 59 of 59 items"):
        gallery.sync_directory(tmp_path / "other")
    assert (len(gallery), gallery.sync_directory().unchanged) == (59, 59)
    shutil.rmtree(photos)
    photos.mkdir()
    assert (len(gallery.sync_directory(force=True).removed), len(gallery)) == (59, 0)


def test_an_unreadable_file_or_subdirectory_keeps_its_items(gallery, photos, monkeypatch):
    scandir = os.scandir

    def scan_all_but_red(path):
        if str(path).endswith("red"):
            raise OSError(5, "Input/output error", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_all_but_red)
    (photos / "blue/0.png").write_text("truncated")
    (photos / "blue/1.png").unlink()
    (photos / "blue/1.png").symlink_to("missing")
    report = gallery.sync_directory()
    assert (sorted(report.skipped), len(gallery)) == (["blue/0.png", "blue/1.png", "red"], 9)


def test_another_directory_is_recorded(gallery, photos, recipe, tmp_path):
    moved = photos.rename(tmp_path / "moved")
    assert gallery.sync_directory(moved).unchanged == gallery.sync_directory().unchanged == 9
    empty = Gallery.create(tmp_path / "empty", 3, recipe=recipe)
    with pytest.raises(InputError, match="records no directory"):
        empty.sync_directory()
    assert len(empty.sync_directory(moved).added) == empty.sync_directory().unchanged == 9


def test_galleries_that_cannot_follow_a_directory(photos, recipe, tmp_path):
    with pytest.raises(InputError, match="records no model"):
        Gallery.create(tmp_path / "vectors", 3).sync_directory(photos)
    with pytest.raises(ReadOnlyError):
        Gallery.build(photos, recipe=recipe).sync_directory()
    abbreviated = Gallery.build([YELLOW], tmp_path / "stems", ids=["red/0"], images=photos, recipe=recipe)
    with pytest.raises(InputError, match="ids that are paths"):
        abbreviated.sync_directory()


@pytest.mark.parametrize("compact", [False, True])
def test_a_gallery_without_the_record_is_embedded_once(build_gallery, photos, monkeypatch, compact):
    with monkeypatch.context() as older_release:
        older_release.setattr(SourceFiles, "save", lambda *_: None)
        gallery = build_gallery()
        gallery.put(["put.png"], [PURPLE])
        if compact:
            gallery.compact()
    (photos / "red/0.png").unlink()
    report = gallery.sync_directory()
    # The compaction lost the difference between an item whose file is gone and one that was put.
    assert (report.removed, sorted(report.skipped)) == (
        ([], ["put.png", "red/0.png"]) if compact else (["red/0.png"], [])
    )
    assert (len(report.updated), gallery.sync_directory().unchanged) == (8, 8)
    assert "put.png" in gallery
