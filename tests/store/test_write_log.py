"""The write log: crashes, copies of the directory, syncs and locks."""

import errno
import fcntl
import os
import shutil
import struct
import subprocess
import sys
import time

import numpy as np
import pytest

import reference
from nearkin import Gallery
from nearkin.errors import DamagedError, InputError, NoSpaceError, UnavailableError
from nearkin.gallery import reader
from nearkin.store import filesystem, write_log

VECTORS = reference.make_clustered_vectors(60, 4)[0]


def create_written_gallery(directory):
    Gallery.build(VECTORS[:20], directory, k1=4)
    gallery = open_gallery(directory)
    gallery.put(["before"], VECTORS[20])
    return gallery


def open_gallery(directory):
    return Gallery.open(directory, auto_compact=False)


def list_added_ids(gallery):
    return [item.id for item in gallery.items()][20:]


def find_file(gallery, name):
    return next(gallery.path.glob(f"data-*/{name}"))


def test_record_truncated_at_any_byte_is_dropped_and_a_complete_one_is_kept(tmp_path):
    gallery = create_written_gallery(tmp_path)
    path, head = find_file(gallery, "writes.log"), find_file(gallery, "writes.head")
    start, previous_head = path.stat().st_size, head.read_bytes()
    open_gallery(tmp_path).put(["torn"], VECTORS[21], [{"note": "longer than the record that replaces it"}])
    complete_log = path.read_bytes()
    head.write_bytes(previous_head)
    # A crash may leave the file short, or at its full length with zeros in place of the data.
    for end in range(len(complete_log.rstrip(b"\0")) - 1, start - 1, -1):
        for length in (end, len(complete_log)):
            os.truncate(path, length)
            assert [record.ids for record in write_log.WriteLog(path.parent).read()[0]] == [["before"]]
    path.write_bytes(complete_log[:-1])
    open_gallery(tmp_path).put(["next"], VECTORS[22])
    assert list_added_ids(open_gallery(tmp_path)) == list_added_ids(gallery) == ["before", "next"]

    # After a power failure the head may lag behind writes that were acknowledged.
    path.write_bytes(complete_log)
    head.write_bytes(previous_head)
    open_gallery(tmp_path).put(["next"], VECTORS[22])
    assert list_added_ids(open_gallery(tmp_path)) == ["before", "torn", "next"]


def test_record_of_an_unknown_type_asks_for_an_upgrade(tmp_path, monkeypatch):
    gallery = create_written_gallery(tmp_path)
    monkeypatch.setattr(write_log, "encode_record", lambda _: (b"NEXT", struct.pack("<Q", 0)))
    open_gallery(tmp_path).delete("0")
    with pytest.raises(InputError, match=r"NEXT.*upgrade"):
        gallery.delete("1")
    with pytest.raises(InputError, match=r"NEXT.*upgrade"):
        open_gallery(tmp_path)


REPLACEMENTS = {
    "copied": "cp -a g new && mv g old && mv new g && rm -r old",
    "copied, and the old one kept": "cp -a g new && mv g old && mv new g",
    "removed and copied back": "cp -a g new && rm -r g && cp -a new g",
    "linked": "cp -a g other && rm -r g && ln -s other g",
    "its generation linked": "d=$(echo g/data-*) && cp -a $d other && rm -r $d && ln -s ../other $d",
    "file by file": 'for f in g/*.json g/*/*; do cp -p "$f" copy && mv copy "$f"; done',
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_directory_replaced_by_its_copy_loses_nothing(replacement, tmp_path, monkeypatch):
    if replacement == "its generation linked":
        # The manifest is as it was, so a reader learns of this when it next opens the log by name.
        monkeypatch.setattr(reader, "REOPEN_INTERVAL_SECONDS", 0)
    gallery, other = create_written_gallery(tmp_path / "g"), open_gallery(tmp_path / "g")
    subprocess.run(REPLACEMENTS[replacement], shell=True, cwd=tmp_path, check=True)
    gallery.put(["after"], VECTORS[21])
    for _ in range(2):
        for handle in (gallery, other, open_gallery(tmp_path / "g")):
            assert list_added_ids(handle) == ["before", "after"]
            assert (handle._reader.audit_files(), handle._reader.corruption_error) == (None, None)
        other.compact()
    assert len(list(gallery.path.glob("data-*"))) == 1


@pytest.mark.parametrize("replacement", ["rm -r g && mv copy g", "cp -a copy/. g"])
@pytest.mark.parametrize("other_ids", [[], ["x"], ["x", "y"]])
def test_copy_with_another_history_is_read_from_its_start(replacement, other_ids, tmp_path):
    gallery = create_written_gallery(tmp_path / "g")
    copy = open_gallery(shutil.copytree(gallery.path, tmp_path / "copy"))
    for id in other_ids:
        copy.put([id], VECTORS[30])
    gallery.put(["a"], VECTORS[21])
    subprocess.run(replacement, shell=True, cwd=tmp_path, check=True)
    assert list_added_ids(gallery) == ["before", *other_ids]
    gallery.put(["after"], VECTORS[22])
    assert list_added_ids(open_gallery(gallery.path)) == ["before", *other_ids, "after"]


def test_compaction_does_not_publish_into_a_copy_of_its_directory(tmp_path):
    gallery = create_written_gallery(tmp_path / "g")

    def replace_once(*_):
        if not (tmp_path / "old").exists():
            subprocess.run(REPLACEMENTS["copied, and the old one kept"], shell=True, cwd=tmp_path, check=True)

    with pytest.raises(UnavailableError, match="replaced meanwhile"):
        gallery.compact(progress=replace_once)
    gallery.compact()
    assert list_added_ids(open_gallery(gallery.path)) == ["before"]


def test_restored_generation_is_loaded_again(tmp_path):
    gallery = create_written_gallery(tmp_path / "g")
    generation = find_file(gallery, "writes.log").parent
    generation.rename(tmp_path / "away")
    with pytest.raises(DamagedError, match="missing"):
        gallery.delete("0")
    generation.symlink_to(tmp_path / "away")
    deadline = time.monotonic() + 60
    while len(gallery) and gallery._reader.load_error and time.monotonic() < deadline:
        time.sleep(0.02)
    assert gallery.delete("0") == 1


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9)])
def test_log_lost_while_in_use_rejects_writes(damage, tmp_path):
    gallery = create_written_gallery(tmp_path)
    damage(find_file(gallery, "writes.log"))
    with pytest.raises(DamagedError, match=r"writes\.log"):
        gallery.put(["after"], VECTORS[21])


def test_write_takes_one_sync_and_is_invisible_before_it(tmp_path, monkeypatch):
    gallery, heads = create_written_gallery(tmp_path), []
    head = find_file(gallery, "writes.head")
    monkeypatch.setattr(os, "fsync", lambda _: heads.append(head.read_bytes()))
    gallery.put(["a", "b"], VECTORS[21:23])
    gallery.patch(["a", "b"], {"price": 1})
    gallery.delete(filter={"price": 1})
    assert heads == [write_log.encode_head(count) for count in (1, 2, 3)]


def test_write_whose_sync_fails_is_undone_for_every_reader(tmp_path, monkeypatch):
    gallery, early_readers = create_written_gallery(tmp_path), []

    def fail_sync(_):
        early_readers.append(open_gallery(tmp_path))
        raise OSError(errno.ENOSPC, "NFS reports a full disk only now")

    with monkeypatch.context() as patch, pytest.raises(NoSpaceError):
        patch.setattr(os, "fsync", fail_sync)
        gallery.put(["undone"], VECTORS[21])
    gallery.put(["after"], VECTORS[22])
    assert (
        list_added_ids(gallery)
        == list_added_ids(early_readers[0])
        == list_added_ids(open_gallery(tmp_path))
        == ["before", "after"]
    )


@pytest.mark.parametrize(("error_number", "expected_calls"), [(None, [51]), (errno.ENOTSUP, [51, "fsync"])])
def test_macos_flushes_the_drive_cache_where_supported(error_number, expected_calls, tmp_path, monkeypatch):
    gallery, actual_calls = create_written_gallery(tmp_path), []

    def record_fcntl(_, command):
        actual_calls.append(command)
        if error_number:
            raise OSError(error_number, "not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_fcntl)
    monkeypatch.setattr(os, "fsync", lambda _: actual_calls.append("fsync"))
    gallery.delete("0")
    assert actual_calls == expected_calls


def test_locks_hold_where_only_files_open_for_writing_can_be_locked(tmp_path, monkeypatch):
    """That is how NFS locks look from another machine."""
    gallery, flock = create_written_gallery(tmp_path), fcntl.flock

    def flock_as_on_nfs(descriptor, mode):
        if os.fstat(descriptor).st_mode & 0o040000:
            return
        assert not mode & fcntl.LOCK_EX or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_RDWR
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    lock_states = []
    gallery.compact(progress=lambda *_: lock_states.append(filesystem.is_directory_locked(tmp_path)))
    assert lock_states and all(lock_states) and not filesystem.is_directory_locked(tmp_path)
    generation = find_file(gallery, "writes.log").parent
    nonblocking_mode = fcntl.LOCK_EX | fcntl.LOCK_NB
    with (
        write_log.WriteLog(generation).lock(),
        pytest.raises(BlockingIOError),
        filesystem.lock_directory(generation, write_log.HEAD_FILE, nonblocking_mode),
    ):
        pass


KILLED_BUILD_PROGRAM = """
import os, pathlib, sys
from nearkin.store.staging import stage_generation
with stage_generation(pathlib.Path(sys.argv[1])) as staged:
    (staged.path / "vectors.npy").write_bytes(b"half")
    os._exit(0)
"""


@pytest.mark.parametrize("job", ["compact", "build", "a write to a full disk"])
def test_orphaned_generation_is_removed_before_its_space_is_needed(job, tmp_path, monkeypatch):
    gallery = Gallery.build(VECTORS[:20], tmp_path, k1=4)
    live = set(tmp_path.glob("data-*"))
    subprocess.run([sys.executable, "-c", KILLED_BUILD_PROGRAM, tmp_path], check=True)
    (orphan,) = set(tmp_path.glob("data-*")) - live
    fsync, usage = os.fsync, shutil.disk_usage

    def sync_unless_full(descriptor):
        if orphan.exists():
            raise OSError(errno.ENOSPC, "full")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_unless_full)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage(path)._replace(free=1e9 * (not orphan.exists()))
    )
    if job == "compact":
        gallery.compact()
    elif job == "build":
        Gallery.build(VECTORS[:20], tmp_path, overwrite=True)
    else:
        gallery.put(["19"], np.ones(4))
    assert not orphan.exists() and len(open_gallery(tmp_path)) == 20
