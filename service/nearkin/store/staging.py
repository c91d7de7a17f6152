"""Staging a generation beside the published one, and publishing it with one rename.

Two locks order all writers, in any process. A build or compaction holds the gallery's lock throughout.
A write holds the log's lock for its commit, and so does any code that replaces the manifest.
"""

import logging
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nearkin.errors import InputError, NearkinError, UnavailableError
from nearkin.paths import is_directory, is_symlink, list_directory, path_exists
from nearkin.store.filesystem import LOCK_FILE, lock_directory, sync_path, translate_storage_errors
from nearkin.store.manifest import (
    GENERATION_PREFIX,
    MANIFEST_FILE,
    PENDING_MANIFEST_FILE,
    Manifest,
    compute_checksum,
    read_manifest,
    replace_manifest,
)
from nearkin.store.write_log import WriteLog

GALLERY_FILES = (MANIFEST_FILE, PENDING_MANIFEST_FILE, LOCK_FILE)
"""The files that a gallery keeps in its directory, beside its generations."""
EMBEDDING_CACHE_FILE = ".{}.embedding"
"""The SQLite file beside a gallery from which an interrupted build resumes, by the gallery's name."""
_logger = logging.getLogger("nearkin")


def validate_destination(directory: Path, overwrite: bool) -> None:
    """Reject a non-empty `directory`, unless `overwrite`. That replaces only a gallery's own files."""
    if path_exists(directory) and not is_directory(directory):
        raise InputError(f"{directory} is a file; give a directory for the gallery")
    names = {path.name for path in list_directory(directory)} - {"lost+found", LOCK_FILE}
    generation_names = {path.name for path in list_generations(directory)}
    if PENDING_MANIFEST_FILE in names:
        names -= {PENDING_MANIFEST_FILE, *generation_names}
    if MANIFEST_FILE in names and not generation_names:
        raise InputError(
            f"{directory} holds a {MANIFEST_FILE} that is not a gallery's; choose another directory"
        )
    if overwrite or not names:
        return
    content = f"other files, such as {min(names)}"
    if names & {MANIFEST_FILE, *generation_names}:
        content = "a gallery"
    raise InputError(f"{directory} already holds {content}; choose another directory, or pass --overwrite")


def list_generations(directory: Path) -> list[Path]:
    """List the generations in a gallery's directory: the published one, and any staged or orphaned one."""
    return list(filter(is_directory, list_directory(directory, GENERATION_PREFIX + "[0-9a-f]" * 16)))


@contextmanager
def block_writes(directory: Path) -> Iterator[None]:
    """Keep any write to the gallery from starting or finishing. Call it with the gallery locked."""
    with ExitStack() as locks:
        for generation in list_generations(directory):
            locks.enter_context(WriteLog(generation).lock())
        yield


class StagedGeneration:
    """A generation that is being written, and that no manifest names yet."""

    def __init__(self, gallery_directory: Path) -> None:
        self.gallery_directory = gallery_directory
        self.name = GENERATION_PREFIX + secrets.token_hex(8)
        self.path = gallery_directory / self.name
        self._directory_status = gallery_directory.stat()
        self._may_be_published = self._is_published = False

    def save_array(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Write an array, and return it memory-mapped."""
        return self.stream_array(name, array.shape, array.dtype, [array])

    def stream_array(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, blocks: Iterable[NDArray[Any]]
    ) -> NDArray[Any]:
        """Write an array block by block, and return it memory-mapped.

        It uses `write`, since writing through a memory map raises SIGBUS on a full disk.
        """
        header = {
            "descr": np.lib.format.dtype_to_descr(np.dtype(dtype)),
            "fortran_order": False,
            "shape": shape,
        }
        with (self.path / f"{name}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for block in blocks:
                file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        return load_array(self.path, name)

    def compute_checksums(self) -> dict[str, tuple[int, str]]:
        """Return the size and checksum of each file written so far, for the manifest."""
        return {path.name: compute_checksum(path) for path in sorted(self.path.iterdir())}

    def sync_files(self) -> None:
        """Make the files durable. Calling it before `block_writes` keeps the writers' wait short."""
        directories = self.path, self.gallery_directory, self.gallery_directory.absolute().parent
        for path in [*self.path.iterdir(), *directories]:
            sync_path(path)

    def block_writes(self) -> AbstractContextManager[None]:
        """Keep any write to the gallery from starting or finishing."""
        return block_writes(self.gallery_directory)

    def validate_directory(self) -> None:
        """Reject a gallery directory that was replaced by a copy, which is unlocked and lacks files."""
        if not os.path.samestat(self.gallery_directory.stat(), self._directory_status):
            raise UnavailableError(
                f"{self.gallery_directory} was replaced meanwhile, and stays as it is; try again"
            )

    def publish(self, manifest: Manifest) -> None:
        """Make this generation the gallery's version. Call it with writes blocked."""
        self.validate_directory()
        self.sync_files()
        self._may_be_published = True
        replace_manifest(self.gallery_directory, manifest)
        self._is_published = True

    def remove_unused_files(self) -> None:
        """Remove the other generations if this one was published, and otherwise this one."""
        generations = list_generations(self.gallery_directory)
        if self._is_published:
            for generation in set(generations) - {self.path}:
                remove_generation(generation)
            return
        if self._may_be_published:
            # The rename may have succeeded before the error, so only the manifest can say which is in use.
            remove_orphaned_generations(self.gallery_directory)
        elif self.path in generations:
            remove_generation(self.path)
        if not list_generations(self.gallery_directory):
            for name in (PENDING_MANIFEST_FILE, LOCK_FILE):
                (self.gallery_directory / name).unlink(missing_ok=True)


@contextmanager
def stage_generation(gallery_directory: Path) -> Iterator[StagedGeneration]:
    """Lock a gallery and stage a generation. Unless that is published, the gallery stays as it was."""
    with translate_storage_errors(gallery_directory):
        is_new_directory = not path_exists(gallery_directory)
        try:
            gallery_directory.mkdir(parents=True, exist_ok=True)
            with lock_directory(gallery_directory):
                remove_orphaned_generations(gallery_directory)
                staged = StagedGeneration(gallery_directory)
                try:
                    if not list_generations(gallery_directory):
                        (gallery_directory / PENDING_MANIFEST_FILE).touch()
                    staged.path.mkdir()
                    yield staged
                except OSError, EOFError, ValueError:
                    staged.validate_directory()
                    raise
                finally:
                    staged.remove_unused_files()
        finally:
            if is_new_directory:
                with suppress(OSError):
                    gallery_directory.rmdir()  # This succeeds only if it is empty.


def is_unfinished_build(directory: Path) -> bool:
    """Return whether a first build has started in `directory` and has not published."""
    return path_exists(directory / PENDING_MANIFEST_FILE) and not path_exists(directory / MANIFEST_FILE)


def remove_orphaned_generations(gallery_directory: Path) -> None:
    """Remove the generations that a killed build or compaction left. Call it with the gallery locked.

    A gallery that has lost its manifest, or the generation that the manifest names, keeps everything.
    """
    orphans = list_generations(gallery_directory)
    if not is_unfinished_build(gallery_directory):
        try:
            orphans.remove(gallery_directory / read_manifest(gallery_directory).generation)
        except NearkinError, ValueError:
            return
    for generation in orphans:
        remove_generation(generation)


def remove_generation(generation: Path) -> None:
    """Remove a generation's files. If it is a symbolic link, remove only the link."""
    if is_symlink(generation):
        _logger.warning("%s is no longer used, and may hold deleted items; remove it", generation.resolve())
        generation.unlink()
        return
    # NFS keeps a hidden file for each one that is still open. The next build or compaction tries again.
    shutil.rmtree(generation, ignore_errors=True)
    if any(not path.name.startswith(".nfs") for path in list_directory(generation)):
        shutil.rmtree(generation)


def load_array(generation: Path, name: str) -> NDArray[Any]:
    """Return a stored array memory-mapped, so that processes share it."""
    return np.asarray(np.load(generation / f"{name}.npy", mmap_mode="r"))
