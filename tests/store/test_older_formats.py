"""Galleries that nearkin 0.1.0 and 0.2.0 stored, with the items and search results that those gave.

`generate_galleries.py` in format1/ and format2/ created the archives.
"""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from nearkin import Gallery
from nearkin.errors import DamagedError, InputError, NoSpaceError
from nearkin.store import manifest

FORMAT_1_NAMES = ["pending", "wal", "compacted", "tuned", "sharded", "imported", "ivf"]
FORMAT_2_NAMES = ["written", "compacted", "cameras", "diffusion", "sharded", "automatic", "automatic_sharded"]
ARCHIVES = [f"format1/{name}" for name in FORMAT_1_NAMES] + [f"format2/{name}" for name in FORMAT_2_NAMES]
SEARCH_OPTIONS = {
    "default": {},
    "plain": {"rerank": "none"},
    "filtered": {"filter": {"label": {"lt": 4}}},
    "with_camera": {"camera": 1},
}


def extract_gallery(archive_name, directory):
    """Return the gallery's directory, and the facts that the release which stored it reported."""
    with tarfile.open(Path(__file__).parent / f"{archive_name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "gallery", json.loads((directory / "facts.json").read_text())


def open_gallery(directory):
    return Gallery.open(directory, auto_compact=False)


def assert_has_items(gallery, expected_items):
    assert len(gallery) == len(expected_items)
    ids, vectors, metadata = zip(*expected_items, strict=True)
    items = [gallery.get(id) for id in ids]
    assert tuple(item.metadata for item in items) == metadata
    np.testing.assert_allclose([item.vector for item in items], vectors, atol=1e-6)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("archive", ARCHIVES)
def test_gallery_opens_with_the_same_items_and_results(archive, tmp_path):
    directory, facts = extract_gallery(archive, tmp_path)
    gallery = open_gallery(directory)
    gallery.verify()
    assert_has_items(gallery, facts["items"])
    info = gallery.info()
    assert info.rerank.items() >= facts["info"].pop("rerank").items()
    assert {name: getattr(info, name) for name in facts["info"]} == facts["info"]
    for search in SEARCH_OPTIONS.keys() & facts.keys():
        for query, expected_hits in zip(facts["queries"], facts[search], strict=True):
            hits = gallery.search(query, k=8, **SEARCH_OPTIONS[search])
            assert [hit.id for hit in hits] == [id for id, *_ in expected_hits], search
            distances = [[hit.distance, hit.original_distance] for hit in hits]
            np.testing.assert_allclose(distances, [pair for _, *pair in expected_hits], atol=2e-4)


@pytest.mark.parametrize("archive", ARCHIVES)
def test_gallery_takes_writes_and_compacts(archive, tmp_path):
    directory, facts = extract_gallery(archive, tmp_path)
    gallery, other_handle = open_gallery(directory), open_gallery(directory)
    items = facts["items"]
    if "sharded" not in archive:
        (id, vector, _), *items = items
        gallery.delete(id)
        gallery.put(["later"], [vector], [{"label": 7}])
        items.append(["later", vector, {"label": 7}])
    for _ in range(2):
        for handle in (other_handle, open_gallery(directory)):
            assert_has_items(handle, items)
            assert handle.count({"label": 7}) == sum(fields.get("label") == 7 for *_, fields in items)
        gallery.verify()
        gallery.compact()
    assert gallery.info().pending_changes == 0
    if archive.endswith(("tuned", "diffusion")):
        assert gallery.info().rerank["method"] == facts["info"]["rerank"].get("method", "gallery")
    if archive.endswith("tuned"):
        assert gallery.info().rerank.items() >= facts["info"]["rerank"].items()


def test_format_2_keeps_its_cursors_thumbnails_and_past_fields(tmp_path):
    directory, facts = extract_gallery("format2/compacted", tmp_path)
    gallery = open_gallery(directory)
    for _ in range(2):
        remaining_ids = [item.id for item in gallery.page(cursor=facts["cursor"], limit=1000).items]
        assert remaining_ids == [id for id, *_ in facts["items"][10:]]
        assert gallery.count({"former": 1}) == 0
        snapshot = gallery.get_snapshot()
        for id in ("image/0", "image/1"):
            assert snapshot.catalogue.get_thumbnail(snapshot.require_row(id)).startswith(b"\xff\xd8")
        gallery.compact()


@pytest.mark.parametrize("archive", ["format1/pending", "format1/wal", "format2/written"])
def test_reading_changes_no_file_and_the_first_write_upgrades_the_format(archive, tmp_path, monkeypatch):
    directory, facts = extract_gallery(archive, tmp_path)
    original_files = read_files(directory)
    assert any(path.name == "writes.sqlite-wal" for path in original_files) == archive.endswith("wal")
    gallery = open_gallery(directory)
    gallery.verify()
    gallery.search(id="new/0")
    assert read_files(directory) == original_files
    gallery.backup(tmp_path / "copy")
    assert_has_items(open_gallery(tmp_path / "copy"), facts["items"])
    gallery.patch("new/0", {"label": 1234})
    assert json.loads((directory / "manifest.json").read_text())["format"] == 3
    assert sorted(path.name for path in directory.glob("*/writes.*")) == ["writes.head", "writes.log"]
    monkeypatch.setattr(manifest, "FORMAT_VERSION", 2)
    with pytest.raises(InputError, match=r"has format 3.*upgrade nearkin"):
        open_gallery(directory)


@pytest.mark.parametrize("failing_sync", range(5))
def test_log_conversion_that_fails_at_any_sync_loses_nothing(failing_sync, tmp_path, monkeypatch):
    directory, facts = extract_gallery("format1/wal", tmp_path)
    gallery, sync_numbers = open_gallery(directory), itertools.count()

    def fail_once(_):
        if next(sync_numbers) == failing_sync:
            raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch, pytest.raises(NoSpaceError):
        patch.setattr(os, "fsync", fail_once)
        gallery.delete("new/0")
    assert_has_items(open_gallery(directory), facts["items"])
    gallery.delete("new/0")
    assert_has_items(open_gallery(directory), [item for item in facts["items"] if item[0] != "new/0"])
    assert not list(directory.glob("*/writes.sqlite*"))


@pytest.mark.parametrize("archive", ["format1/wal", "format2/written"])
def test_writes_during_the_first_compaction_survive(archive, tmp_path):
    directory, facts = extract_gallery(archive, tmp_path)
    gallery, writer = open_gallery(directory), open_gallery(directory)
    items = facts["items"]
    gallery.compact(progress=lambda *_: writer.delete(items.pop()[0]))
    assert len(items) < 101
    assert_has_items(open_gallery(directory), items)


@pytest.mark.parametrize("damage", ["altered", "truncated", "missing"])
@pytest.mark.parametrize(("name", "file"), [("pending", "writes.sqlite"), ("wal", "writes.sqlite-wal")])
def test_damaged_sqlite_log_is_named_and_rejected(name, file, damage, tmp_path):
    directory, _ = extract_gallery(f"format1/{name}", tmp_path)
    (path,) = directory.glob(f"*/{file}")
    content = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(
            {"altered": content.replace(b"new/7", b"new/8"), "truncated": content[:5000]}[damage]
        )
    with pytest.raises(DamagedError, match=file):
        Gallery.open(directory)


@pytest.mark.parametrize("archive", ["format1/pending", "format1/sharded", "format2/written"])
def test_stored_timestamps_compare_as_times(archive, tmp_path):
    directory, facts = extract_gallery(archive, tmp_path)
    # The other two values are 08:00 UTC.
    later_times = {"2024-05-01T15:00:00", "2024-05-01T06:00-05:00"}
    expected_ids = {id for id, _, fields in facts["items"] if fields.get("seen") in later_times}
    items = open_gallery(directory).items(filter={"seen": {"gte": "2024-05-01 09:00:00Z"}})
    assert {item.id for item in items} == expected_ids


READ_ONLY_PROGRAM = """
import sys, tempfile
from nearkin import Gallery
from nearkin.errors import ReadOnlyError

for directory in sys.argv[1:]:
    gallery = Gallery.open(directory)
    print(len(gallery), gallery.get("item/3").metadata["label"])
    try:
        gallery.delete("item/3")
    except ReadOnlyError:
        print("rejected")
    with tempfile.TemporaryDirectory() as output_directory:
        gallery.backup(output_directory)
        print(len(Gallery.open(output_directory, auto_compact=False)))
"""


def test_gallery_opens_on_a_read_only_volume(tmp_path):
    archives = ["format1/pending", "format1/wal", "format2/written"]
    directories = [extract_gallery(archive, tmp_path / archive)[0] for archive in archives]
    launcher = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a directory read-only")
    command = [*launcher, sys.executable, "-c", READ_ONLY_PROGRAM, *directories]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.split() == ["102", "99", "rejected", "102"] * 3, process.stderr
