"""A root directory of galleries and their aliases.

An alias is a symbolic link whose target is the bare name of a gallery beside it, so one rename switches it.
No other link is followed. A drop takes effect when the manifest is renamed to `DROP_MARKER_FILE`. The files
are removed afterwards, and any process that finds the marker can finish that.
"""

import errno
import itertools
import os
import re
import stat
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from nearkin.errors import ConflictError, InputError, NearkinError, NotFoundError
from nearkin.paths import list_directory, path_exists, stat_path
from nearkin.store.filesystem import (
    LOCK_FILE,
    is_directory_locked,
    lock_directory,
    sync_path,
    translate_storage_errors,
)
from nearkin.store.manifest import GENERATION_PREFIX, MANIFEST_FILE, PENDING_MANIFEST_FILE, read_manifest
from nearkin.store.staging import (
    EMBEDDING_CACHE_FILE,
    GALLERY_FILES,
    block_writes,
    list_generations,
    remove_generation,
)
from nearkin.store.write_protection import carry_over_writes

DROP_MARKER_FILE = MANIFEST_FILE + ".dropped"
_PENDING_ALIAS_FILE = ".alias.new"
_MAX_SCANNED_ENTRIES = 256
_PORTABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_NOT_A_LINK_ERRNOS = (errno.EINVAL, errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


class GalleryRoot:
    """The galleries and aliases directly inside one directory. Any number of processes may change them."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Every request looks its gallery up here, and joining strings is faster than joining paths.
        self._path_prefix = os.fspath(directory) + os.sep

    def list_names(self) -> list[str]:
        """List the entries that could be a gallery or an alias."""
        return sorted(filter(_is_entry_name, os.listdir(self._path_prefix)))  # noqa: PTH208

    def stat_directory(self, name: str) -> os.stat_result | None:
        """Return the status of the directory `name`, or None for a link, a file or nothing."""
        if not _is_entry_name(name):
            return None
        status = stat_path(self._path_prefix + name, follow_symlinks=False)
        return status if status and stat.S_ISDIR(status.st_mode) else None

    def has_gallery(self, name: str) -> bool:
        """Return whether `name` is a gallery, intact or damaged, that is neither unfinished nor dropped.

        A directory that cannot be read counts as one, so that opening it reports the cause.
        """
        directory = self.directory / name
        try:
            if not self.stat_directory(name):
                return False
            if path_exists(directory / MANIFEST_FILE):
                return _has_vectors(directory) or bool(read_manifest(directory))
            if path_exists(directory / PENDING_MANIFEST_FILE) or path_exists(directory / DROP_MARKER_FILE):
                return False
            return _has_vectors(directory)
        except NearkinError, FileNotFoundError:
            return False
        except OSError:
            return True

    def get_alias_target(self, alias: str) -> str | None:
        """Return the name that `alias` points to, or None if there is no such alias."""
        if not _is_entry_name(alias):
            return None
        try:
            target = os.readlink(self._path_prefix + alias).rstrip(os.sep)  # noqa: PTH115
        except OSError as error:
            if error.errno in _NOT_A_LINK_ERRNOS:
                return None
            raise
        return target if _is_entry_name(target) else None

    def list_aliases(self) -> dict[str, str]:
        """Return each alias with the name that it points to."""
        targets = {name: self.get_alias_target(name) for name in self.list_names()}
        return {alias: target for alias, target in targets.items() if target}

    def get_unused_directory(self, name: str) -> Path:
        """Return the directory for a new gallery `name`. Raise `ConflictError` if the name is taken."""
        _validate_new_name(name)
        directory = self.directory / name
        if self.stat_directory(name):
            with translate_storage_errors(self.directory):
                _finish_drop(directory)
        if self.has_gallery(name):
            raise ConflictError(f"there is a gallery {name!r} already; drop it, or choose another name")
        if path_exists(directory, follow_symlinks=False) and not self._has_only_build_leftovers(name):
            raise self._create_name_conflict(name)
        return directory

    def set_alias(self, alias: str, target: str, discard_writes: bool = False) -> None:
        """Create or switch an alias, atomically and durably.

        Unless `discard_writes`, `target` first gets the writes of the alias's current gallery that it lacks.
        """
        _validate_new_name(alias)
        with translate_storage_errors(self.directory), lock_directory(self.directory):
            self._validate_gallery(target)
            current_target = self.get_alias_target(alias)
            if not current_target and path_exists(self.directory / alias, follow_symlinks=False):
                raise self._create_name_conflict(alias)
            write_guard: AbstractContextManager[None] = nullcontext()
            if current_target and not discard_writes and self._are_distinct_galleries(current_target, target):
                write_guard = carry_over_writes(self.directory / current_target, self.directory / target)
            with write_guard:
                self._replace_link(alias, target)

    def remove_alias(self, alias: str) -> str:
        """Remove an alias durably, and return the name that it pointed to."""
        with translate_storage_errors(self.directory), lock_directory(self.directory):
            target = self.get_alias_target(alias)
            if not target:
                raise NotFoundError(f"there is no alias {alias!r:.100}; GET /aliases lists them")
            (self.directory / alias).unlink()
            sync_path(self.directory)
        return target

    def drop_gallery(self, name: str) -> None:
        """Remove a gallery's own files, and its directory if that is then empty. Waits for a compaction."""
        self._validate_droppable(name)
        directory = self.directory / name
        try:
            with translate_storage_errors(self.directory), lock_directory(directory):
                with lock_directory(self.directory), block_writes(directory):
                    self._validate_droppable(name)
                    if path_exists(directory / MANIFEST_FILE):
                        (directory / MANIFEST_FILE).replace(directory / DROP_MARKER_FILE)
                    else:
                        (directory / DROP_MARKER_FILE).touch()
                    sync_path(directory)
                _remove_dropped_files(directory)
        except FileNotFoundError:
            self._validate_gallery(name)  # A concurrent drop has finished first.
            raise

    def finish_drops(self) -> None:
        """Remove the files that killed drops have left, where the volume allows."""
        for name in self.list_names():
            directory = self.directory / name
            with suppress(OSError):
                is_dropped = self.stat_directory(name) and path_exists(directory / DROP_MARKER_FILE)
                if is_dropped and not is_directory_locked(directory):
                    _finish_drop(directory)

    def _replace_link(self, alias: str, target: str) -> None:
        link = self.directory / _PENDING_ALIAS_FILE
        link.unlink(missing_ok=True)
        link.symlink_to(target, target_is_directory=True)
        try:
            link.replace(self.directory / alias)
        except IsADirectoryError:  # A build of a gallery with this name has started meanwhile.
            raise self._create_name_conflict(alias) from None
        sync_path(self.directory)

    def _validate_gallery(self, name: str) -> None:
        target = self.get_alias_target(name)
        if target:
            raise ConflictError(f"{name!r} is an alias of {target!r}; give a gallery's own name")
        if not self.has_gallery(name):
            raise NotFoundError(f"there is no gallery {name!r:.100} in the root; GET /galleries lists them")

    def _validate_droppable(self, name: str) -> None:
        self._validate_gallery(name)
        for alias, target in self.list_aliases().items():
            if self.stat_directory(target) and self._is_same_directory(target, name):
                raise ConflictError(f"the alias {alias!r} points to {name!r}; switch or remove it first")

    def _are_distinct_galleries(self, name: str, other_name: str) -> bool:
        return self.has_gallery(name) and not self._is_same_directory(name, other_name)

    def _is_same_directory(self, name: str, other_name: str) -> bool:
        """Compare inodes: on a case-insensitive volume, different names can be one directory."""
        return (self.directory / name).samefile(self.directory / other_name)

    def _has_only_build_leftovers(self, name: str) -> bool:
        """Return whether `name` is a directory that is empty but for what a killed build leaves."""
        if not self.stat_directory(name):
            return False
        directory = self.directory / name
        leftovers = {directory / LOCK_FILE}
        if path_exists(directory / PENDING_MANIFEST_FILE):
            leftovers |= {directory / PENDING_MANIFEST_FILE, *list_generations(directory)}
        return leftovers.issuperset(list_directory(directory))

    def _create_name_conflict(self, name: str) -> ConflictError:
        owner = "a file or directory in the root that is not a gallery"
        if self.get_alias_target(name):
            owner = "an alias"
        elif self.has_gallery(name):
            owner = "a gallery"
        return ConflictError(f"the name {name!r} belongs to {owner}; choose another")


def _is_entry_name(name: str) -> bool:
    """Return whether `name` means a direct child of the root that is neither hidden nor the volume's own."""
    return name not in ("", "lost+found") and name[0] != "." and os.sep not in name and name.isprintable()


def _validate_new_name(name: str) -> None:
    if not _PORTABLE_NAME.fullmatch(name) or name.lower() == LOCK_FILE:
        raise InputError(
            f"the name is {name!r:.100}; give up to 64 ASCII letters, digits, dots, dashes and underscores, "
            f"starting with a letter or digit, other than {LOCK_FILE}"
        )


def _has_vectors(directory: Path) -> bool:
    """Scan only the first entries: a gallery has few, and a directory of images may have millions."""
    with os.scandir(directory) as entries:
        names = [entry.name for entry in itertools.islice(entries, _MAX_SCANNED_ENTRIES)]
    if not any(name.startswith(GENERATION_PREFIX) for name in names):
        return False
    return any(path_exists(generation / "vectors.npy") for generation in list_generations(directory))


def _finish_drop(directory: Path) -> None:
    if not path_exists(directory / DROP_MARKER_FILE):
        return
    with suppress(FileNotFoundError), lock_directory(directory):
        if path_exists(directory / MANIFEST_FILE):  # A gallery has been built here since.
            (directory / DROP_MARKER_FILE).unlink(missing_ok=True)
        elif path_exists(directory / DROP_MARKER_FILE):
            _remove_dropped_files(directory)


def _remove_dropped_files(directory: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        directory.with_name(EMBEDDING_CACHE_FILE.format(directory.name) + suffix).unlink(missing_ok=True)
    for generation in list_generations(directory):
        remove_generation(generation)
    sync_path(directory)  # Generations without the marker would look like a gallery that lost its manifest.
    for name in (*GALLERY_FILES, DROP_MARKER_FILE):
        (directory / name).unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()  # This succeeds only if it is empty.
    sync_path(directory.parent)
