"""Damaged files, full disks and read-only volumes."""

import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest

import reference
from nearkin import Gallery
from nearkin.errors import DamagedError, NoSpaceError

VECTORS = reference.make_clustered_vectors(400, 64)[0]


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "altered": flip_bit,
    "missing": os.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
}


def create_written_gallery(directory):
    gallery = Gallery.build(
        VECTORS[:200], directory, metric="l2", k1=5, index="HNSW8", metadata=[{"a": 1}] * 200
    )
    gallery.put(["new"], VECTORS[300])
    return gallery


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_damaged_file_is_named_and_rejected(damage, tmp_path):
    gallery = create_written_gallery(tmp_path / "live")
    intact_copy = shutil.copytree(gallery.path, tmp_path / "sound")
    paths = list(intact_copy.rglob("*.*"))
    assert len(paths) > 25
    for path in paths:
        shutil.rmtree(gallery.path)
        shutil.copytree(intact_copy, gallery.path)
        DAMAGES[damage](gallery.path / path.relative_to(intact_copy))
        for operation in (gallery.verify, lambda: Gallery.open(gallery.path)):
            with pytest.raises(DamagedError, match=path.name):
                operation()


def test_damage_while_in_use_fails_searches(tmp_path):
    gallery = create_written_gallery(tmp_path)
    flip_bit(next(tmp_path.glob("*/vectors.npy")))
    gallery._reader.audit_files()
    with pytest.raises(DamagedError, match=r"vectors\.npy"):
        gallery.search(id="1")


def test_damaged_new_version_leaves_the_old_one_in_use(tmp_path):
    gallery = create_written_gallery(tmp_path)
    before = gallery.search(id="new")
    Gallery.build(VECTORS[:9], tmp_path, discard_writes=True)
    flip_bit(next(tmp_path.glob("*/vectors.npy")))
    assert gallery.search(id="new") == before
    assert "vectors.npy" in gallery._reader.load_error
    with pytest.raises(DamagedError):
        gallery.delete("1")
    Gallery.build(VECTORS[:7], tmp_path, overwrite=True)
    assert (len(gallery), gallery._reader.load_error) == (7, None)


@pytest.fixture(params=["a limit on file size", "a full volume"])
def volume(request, tmp_path):
    """A directory, and a function that fills its volume or frees it again."""
    if request.param == "a limit on file size":
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        yield (
            tmp_path,
            lambda full: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]) if full else before),
        )
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        return
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "none", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield (
        tmp_path,
        lambda full: (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free * full)),
    )
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("state", ["unwritten", "written"])
def test_full_disk_changes_nothing(volume, state):
    directory, set_full = volume[0] / "gallery", volume[1]
    gallery = (
        Gallery.build(VECTORS[:200], directory, k1=5)
        if state == "unwritten"
        else create_written_gallery(directory)
    )
    before = gallery.search(id="1", k=500)
    set_full(True)
    try:
        for operation in (
            lambda: gallery.put([*range(400)], VECTORS),
            gallery.compact,
            lambda: Gallery.build(VECTORS, directory, discard_writes=True),
        ):
            with pytest.raises(NoSpaceError):
                operation()
            gallery.verify()
            assert Gallery.open(directory).search(id="1", k=500) == gallery.search(id="1", k=500) == before
    finally:
        set_full(False)
    gallery.put(["later"], VECTORS[0])
    assert len(Gallery.open(directory)) == len(before) + 2


UNPRIVILEGED_PROGRAM = """
import os, sys
from nearkin import Gallery
from nearkin.errors import ReadOnlyError

Gallery.open(sys.argv[2]).search(id="new")
if os.getuid() == 0:
    # Only root can enter the directories above the gallery.
    os.chroot(sys.argv[1])
    os.setuid(65534)
    sys.argv[1] = "/"
gallery = Gallery.open(sys.argv[1] + "/copy")
gallery.verify()
print(gallery.search(id="new")[0].id)
for operation in (lambda: gallery.delete("1"), gallery.compact, lambda: gallery.set_defaults("none", "")):
    try:
        operation()
    except ReadOnlyError:
        print("rejected")
"""


def test_read_only_directory_serves_searches_and_rejects_writes(tmp_path):
    gallery = create_written_gallery(tmp_path / "live")
    shutil.copytree(gallery.path, tmp_path / "copy")
    tmp_path.chmod(0o755)
    subprocess.run(["chmod", "-R", "a=rX", tmp_path / "copy"], check=True)
    process = subprocess.run(
        [sys.executable, "-c", UNPRIVILEGED_PROGRAM, tmp_path, gallery.path], capture_output=True, text=True
    )
    subprocess.run(["chmod", "-R", "u+w", tmp_path / "copy"], check=True)
    assert process.stdout.split() == [gallery.search(id="new")[0].id, *["rejected"] * 3], process.stderr
    assert np.array_equal(gallery.get("new").vector, VECTORS[300])
