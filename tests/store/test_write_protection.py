"""A build, a restore or an alias switch never loses acknowledged writes, unless told to discard them."""

import os
import shutil

import pytest

import reference
from nearkin import Gallery
from nearkin.errors import ConflictError, InputError
from nearkin.store.gallery_root import GalleryRoot
from store.test_older_formats import extract_gallery

VECTORS = reference.make_clustered_vectors(96, 8)[0]
WRITES = {
    "put": lambda gallery: gallery.put(["new"], VECTORS[0]),
    "patch": lambda gallery: gallery.patch("1", {"a": 1}),
    "delete": lambda gallery: gallery.delete("1"),
}


def build_gallery(directory, **options):
    return Gallery.build(VECTORS[:20], directory, k1=4, **options)


def list_items(directory):
    return list(Gallery.open(directory, auto_compact=False).items())


def expect_rejection():
    return pytest.raises(InputError, match="--discard-writes")


@pytest.mark.parametrize("write", WRITES)
def test_build_over_writes_is_rejected_before_and_after_compaction(write, tmp_path):
    gallery = build_gallery(tmp_path / "live")
    source_items = list_items(gallery.path)
    WRITES[write](gallery)
    written_items = list_items(gallery.path)
    for operation in (
        gallery.compact,
        gallery.compact,
        lambda: gallery.set_defaults({"k1": 5}, "a test"),
        gallery.verify,
    ):
        with expect_rejection():
            build_gallery(gallery.path, overwrite=True)
        assert list_items(gallery.path) == written_items
        operation()
    gallery.backup(tmp_path / "copy")
    with expect_rejection():
        build_gallery(tmp_path / "copy", overwrite=True)
    assert list_items(build_gallery(gallery.path, discard_writes=True).path) == source_items


def test_gallery_without_writes_can_be_overwritten(tmp_path):
    gallery = build_gallery(tmp_path)
    gallery.compact()
    gallery.set_defaults({"lambda": 0.5}, "a test")
    assert gallery.delete(["unknown"], missing_ok=True) == 0
    assert len(Gallery.build(VECTORS[:9], tmp_path, overwrite=True)) == 9


def test_write_during_the_build_aborts_it(tmp_path):
    gallery = build_gallery(tmp_path)

    def write_once_staged(*_):
        if len(list(tmp_path.glob("data-*"))) == 2:
            gallery.put(["new"], VECTORS[0])

    with expect_rejection():
        build_gallery(tmp_path, overwrite=True, progress=write_once_staged)
    assert "new" in Gallery.open(tmp_path)
    assert len(list(tmp_path.glob("data-*"))) == 1


@pytest.mark.parametrize("missing_file", ["manifest.json", "*/writes.head"])
def test_writes_of_a_damaged_gallery_are_protected(missing_file, tmp_path):
    build_gallery(tmp_path).delete("1")
    next(tmp_path.glob(missing_file)).unlink()
    with expect_rejection():
        build_gallery(tmp_path, overwrite=True)


@pytest.mark.parametrize("name", ["wal", "compacted"])
def test_writes_in_format_1_are_protected(name, tmp_path):
    directory, _ = extract_gallery(f"format1/{name}", tmp_path)
    for _ in range(2):
        with expect_rejection():
            Gallery.build(VECTORS, directory, ids=[f"item/{row}" for row in range(96)], overwrite=True)
        Gallery.open(directory, auto_compact=False).compact()


def test_format_1_with_the_ids_of_its_source_can_be_overwritten(tmp_path):
    directory, _ = extract_gallery("format1/imported", tmp_path)
    assert Gallery.build(VECTORS, directory, ids=[*range(7000, 7096)], overwrite=True).info().index == "Flat"


def test_backup_replaces_an_earlier_backup_but_no_writes_that_it_lacks(tmp_path):
    live, copy = build_gallery(tmp_path / "live"), tmp_path / "copy"
    for id in "123":
        live.delete(id)
        live.backup(copy, overwrite=True)
    live.compact()
    Gallery.open(copy).backup(live.path, overwrite=True)
    live.delete("4")
    for _ in range(2):
        with expect_rejection():
            Gallery.open(copy).backup(live.path, overwrite=True)
        assert len(live) == 16
        live.compact()
    Gallery.open(copy).backup(live.path, discard_writes=True)
    assert list_items(live.path) == list_items(copy)


def test_damaged_gallery_can_be_restored(tmp_path):
    live = build_gallery(tmp_path / "live")
    live.backup(tmp_path / "copy")
    live.delete("1")
    os.truncate(next(live.path.glob("*/writes.log")), 5)
    Gallery.open(tmp_path / "copy").backup(live.path, overwrite=True)
    assert len(live) == 20


@pytest.fixture
def root(tmp_path):
    """A root in which `shop` points to `shop-1`, and `shop-2` was built from that after a write."""
    build_gallery(tmp_path / "shop-1").delete("0")
    Gallery.build(tmp_path / "shop-1", tmp_path / "shop-2")
    root = GalleryRoot(tmp_path)
    root.set_alias("shop", "shop-1")
    return root


def open_in_root(root, name):
    return Gallery.open(root.directory / name, auto_compact=False)


def test_alias_switch_carries_writes_over_in_both_directions(root):
    shop = open_in_root(root, "shop")
    for step, target in enumerate(["shop-2", "shop-1", "shop-2"]):
        shop.put([f"new-{step}"], VECTORS[30 + step], [{"step": step}])
        shop.patch(filter={"$id": {"ne": ""}}, metadata={"text": str(step) * 5000})
        shop.delete(str(step + 1))
        expected_items = list_items(shop.path)
        root.set_alias("shop", target)
        assert root.list_aliases() == {"shop": target}
        assert list_items(root.directory / target) == expected_items
        assert shop.search(VECTORS[30 + step], k=1, rerank="none")[0].id == f"new-{step}"


def test_alias_switch_accepts_a_target_that_is_ahead(root):
    target = open_in_root(root, "shop-2")
    target.delete("5")
    target.compact()
    root.set_alias("shop", "shop-2")
    assert "5" not in open_in_root(root, "shop")


def rebuild_target(root, **options):
    Gallery.build(root.directory / "shop-2", root.directory / "shop-2", **options)


CONFLICTS = {
    "has compacted them": lambda root: open_in_root(root, "shop-1").compact(),
    "has writes of its own": lambda root: open_in_root(root, "shop-2").delete("5"),
    "another model, dimension or metric": lambda root: rebuild_target(root, metric="l2"),
    "is read-only": lambda root: Gallery.build(
        root.directory / "shop-2", root.directory / "shop-2", shards=2
    ),
    "is damaged": lambda root: os.truncate(next(root.directory.glob("shop-1/*/writes.log")), 5),
}


@pytest.mark.parametrize("reason", CONFLICTS)
def test_alias_switch_that_would_lose_writes_needs_discard_writes(reason, root):
    open_in_root(root, "shop").put(["new"], VECTORS[30])
    CONFLICTS[reason](root)
    with pytest.raises(ConflictError, match=f"{reason}.*--discard-writes"):
        root.set_alias("shop", "shop-2")
    assert root.list_aliases() == {"shop": "shop-1"}
    root.set_alias("shop", "shop-2", discard_writes=True)
    assert root.list_aliases() == {"shop": "shop-2"}
    assert "new" not in open_in_root(root, "shop")


def test_deletes_and_patches_are_carried_to_a_gallery_with_other_vectors(root):
    rebuild_target(root, metric="l2")
    shop = open_in_root(root, "shop")
    shop.delete("1")
    shop.patch("2", {"price": 3})
    root.set_alias("shop", "shop-2")
    assert (shop.info().metric, "1" in shop, shop.get("2").metadata) == ("l2", False, {"price": 3})


def test_alias_switch_carries_writes_into_an_older_format(tmp_path):
    directory, _ = extract_gallery("format1/wal", tmp_path)
    shutil.copytree(directory, tmp_path / "copy")
    root = GalleryRoot(tmp_path)
    root.set_alias("shop", "gallery")
    open_in_root(root, "shop").delete("new/0")
    root.set_alias("shop", "copy")
    assert list_items(tmp_path / "copy") == list_items(directory)
