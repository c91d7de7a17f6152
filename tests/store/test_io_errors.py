"""An I/O error is reported as one. It never passes for a missing file, and never costs data."""

import errno
import itertools
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

import reference
from nearkin import Gallery, paths
from nearkin.store.gallery_root import GalleryRoot
from nearkin.store.manifest import read_manifest
from nearkin.store.staging import stage_generation

VECTORS = reference.make_clustered_vectors(10, 4)[0]


def inject_error(monkeypatch, should_fail, functions=("stat", "lstat", "listdir", "scandir", "fsync")):
    """Make `functions` of `os` raise EIO whenever `should_fail(path_or_descriptor)`."""

    def call_or_fail(function, target, *args, **keywords):
        if should_fail(target):
            raise OSError(errno.EIO, "Input/output error", str(target))
        return function(target, *args, **keywords)

    for name in functions:
        monkeypatch.setattr(os, name, partial(call_or_fail, getattr(os, name)))


@pytest.mark.parametrize(
    "query", [paths.path_exists, paths.is_file, paths.is_directory, paths.is_symlink, paths.list_directory]
)
def test_path_queries_distinguish_missing_from_unreadable(query, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert not query(tmp_path / "missing")
    assert not query(tmp_path / "file" / "child")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        inject_error(patch, lambda _: True)
        query(tmp_path)


def test_publication_survives_an_error_in_any_one_call(tmp_path, monkeypatch):
    Gallery.build(VECTORS, tmp_path / "original", read_only="a test")
    directory = tmp_path / "gallery"
    for failing_call in itertools.count():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(tmp_path / "original", directory)
        manifest, call_count = read_manifest(directory), 0

        def should_fail(_, failing_call=failing_call):
            nonlocal call_count
            call_count += 1
            return call_count == failing_call + 1

        with monkeypatch.context() as patch, suppress(OSError), stage_generation(directory) as staged:
            (staged.path / "vectors.npy").touch()
            inject_error(patch, should_fail)
            staged.publish(replace(manifest, generation=staged.name))
        assert (directory / read_manifest(directory).generation / "vectors.npy").exists(), failing_call
        if call_count <= failing_call:
            break
    assert failing_call > 5


def test_unreadable_gallery_is_not_reported_as_missing_or_overwritten(tmp_path, monkeypatch):
    directory = tmp_path / "gallery"
    Gallery.build(VECTORS, directory).delete("1")
    operations = [
        lambda: Gallery.open(directory),
        lambda: Gallery.build(VECTORS, directory),
        lambda: Gallery.build(VECTORS, directory, overwrite=True),
    ]
    with monkeypatch.context() as patch:
        inject_error(patch, lambda path: str(path).startswith(str(directory)))
        for operation in operations:
            with pytest.raises(OSError, match="Input/output"):
                operation()
        assert GalleryRoot(tmp_path).has_gallery("gallery")
    assert len(Gallery.open(directory)) == 9
