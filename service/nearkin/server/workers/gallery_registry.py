"""The galleries that one worker serves: those given as a PATH, and those currently in the root directory.

Workers share no state. Each request looks its gallery up in the root, so every worker sees a change at once.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nearkin.errors import InputError, NotFoundError, UnavailableError
from nearkin.server.config import ServerConfig
from nearkin.server.workers.gallery_jobs import CompactionSlots
from nearkin.server.workers.served_gallery import READY_STATUSES, STATUSES, ServedGallery, Status
from nearkin.store.gallery_root import GalleryRoot
from nearkin.warmup import load_kernels_in_background, monitor_compilation

_DEFAULT_NAME = "default"
"""The gallery or alias in the root that answers a request without `gallery`."""
_MIN_POLL_INTERVAL_SECONDS = 0.25
_MAX_POLLS_PER_SECOND = 64
_ROOT_SCAN_INTERVAL_SECONDS = 1.0
_MAX_NAMES_IN_MESSAGE = 20


@dataclass
class _RootEntry:
    """An open gallery of the root, and the identity of its directory."""

    served: ServedGallery
    descriptor: int | None
    """Held open, so that no new directory can reuse the inode."""
    inode: int
    signature: tuple[int, ...] = ()


def _get_signature(status: os.stat_result) -> tuple[int, ...]:
    """Return values that change when a directory is replaced, or gains or loses an entry."""
    return status.st_ino, status.st_ctime_ns, status.st_nlink


class AliasSwitchedError(UnavailableError):
    """The alias of a request points to another gallery than when the request resolved it."""


class GalleryRegistry:
    """Resolves gallery names and aliases. Use it only from the event loop."""

    def __init__(
        self, config: ServerConfig, compaction_slots: CompactionSlots, runtime_directory: Path
    ) -> None:
        self._config, self._compaction_slots = config, compaction_slots
        self._runtime_directory = runtime_directory
        self._kernel_loader: asyncio.Task[None] | None = None
        self.path_galleries = {name: self._make_served(name, path) for name, path in config.galleries.items()}
        """The galleries given as a PATH. The first is the default."""
        self.root = GalleryRoot(config.root) if config.root else None
        self._first_gallery = next(iter(self.path_galleries.values()), None)
        self._root_entries: dict[str, _RootEntry] = {}
        self._root_watcher: asyncio.Task[None] | None = None
        self._is_starting = self.root is not None
        self._is_root_unreadable = False

    def start(self) -> None:
        """Start loading the galleries and watching the root."""
        monitor_compilation()
        self._kernel_loader = asyncio.create_task(self._load_remaining_kernels())
        for served in self.path_galleries.values():
            served.start()
        if self.root:
            self._root_watcher = asyncio.create_task(self._watch_root(self.root))

    def stop(self) -> None:
        """Stop all polling and automatic compactions."""
        for task in (self._kernel_loader, self._root_watcher):
            if task:
                task.cancel()
        for served in (
            *self.path_galleries.values(),
            *(entry.served for entry in self._root_entries.values()),
        ):
            served.stop(wait=True)

    def get_gallery(self, name: str | None) -> ServedGallery:
        """Return the gallery with this name or alias, or the default gallery for None."""
        try:
            if name is None:
                return self._first_gallery or self._get_root_default()
            served = self.path_galleries.get(name) or self._find_in_root(name) or self._resolve_alias(name)
        except OSError as error:
            raise UnavailableError(f"the root directory cannot be read: {error.strerror}") from None
        if not served:
            raise NotFoundError(f"there is no gallery {name!r:.100}; this server has {self._format_names()}")
        return served

    def validate_alias(self, name: str | None, resolved_name: str) -> None:
        """Raise `AliasSwitchedError` if `name` is an alias that has left the gallery `resolved_name`.

        Unlike the other methods, any thread may call it.
        """
        if not self.root or name == resolved_name or (name is None and self._first_gallery):
            return
        if self.root.get_alias_target(name or _DEFAULT_NAME) not in (None, resolved_name):
            raise AliasSwitchedError(f"the alias no longer points to {resolved_name!r}")

    def get_default(self) -> ServedGallery | None:
        """Return the gallery that answers a request without `gallery`, if there is one."""
        try:
            return self.get_gallery(None)
        except InputError, NotFoundError, UnavailableError:
            return None

    def list_galleries(self) -> dict[str, ServedGallery]:
        """Return all current galleries, by name."""
        galleries = dict(self.path_galleries)
        for name in sorted({*self._list_root_names(), *self._root_entries} - self.path_galleries.keys()):
            try:
                served = self._find_in_root(name)
            except OSError:
                self._is_root_unreadable = True
                continue
            if served:
                galleries[name] = served
        return galleries

    def get_status(self) -> Status:
        """Return the server's status, which is that of its worst gallery, with two exceptions for the root.

        While any gallery is ready, a failing one in the root only degrades the server, since a load balancer
        would otherwise remove the healthy ones too. One that is added after startup loads without effect.
        """
        statuses = {name: served.get_status()[0] for name, served in self.list_galleries().items()}
        root_failure_status: Status = "failing"
        if any(status in READY_STATUSES for status in statuses.values()):
            root_failure_status = "degraded"
        effective_statuses: list[Status] = ["ok"]
        for name, status in statuses.items():
            if name in self.path_galleries or status in READY_STATUSES:
                effective_statuses.append(status)
            elif status == "failing":
                effective_statuses.append(root_failure_status)
        if self._is_root_unreadable:
            effective_statuses.append(root_failure_status)
        if self._is_starting:
            effective_statuses.append("loading")
        return max(effective_statuses, key=STATUSES.index)

    def _get_root_default(self) -> ServedGallery:
        if served := self._find_in_root(_DEFAULT_NAME) or self._resolve_alias(_DEFAULT_NAME):
            return served
        galleries = list(self.list_galleries().values())
        if not galleries:
            raise NotFoundError("this server has no gallery yet; create one with PUT /galleries/NAME")
        if len(galleries) > 1:
            # Any rule would change its choice as galleries are added, and send writes to the wrong one.
            raise InputError(
                f"the request names no gallery, and this server has {self._format_names()}; "
                f"add ?gallery=NAME, or create an alias named {_DEFAULT_NAME}"
            )
        return galleries[0]

    def _resolve_alias(self, alias: str) -> ServedGallery | None:
        missing_target = None
        while self.root:
            target = self.root.get_alias_target(alias)
            if target is None or target == missing_target:
                break
            if served := self.path_galleries.get(target) or self._find_in_root(target):
                return served
            missing_target = target  # The alias may have been switched, and its old target dropped, just now.
        return None

    def _find_in_root(self, name: str) -> ServedGallery | None:
        if not self.root:
            return None
        status, entry = self.root.stat_directory(name), self._root_entries.get(name)
        if status and entry and entry.signature == _get_signature(status):
            return entry.served
        if not (status and self.root.has_gallery(name)):
            self._close_entry(name)
            return None
        if not entry or entry.inode != status.st_ino:
            self._close_entry(name)
            entry = self._open_entry(self.root, name, status.st_ino)
        if not entry:
            return None
        entry.signature = _get_signature(status)
        return entry.served

    def _open_entry(self, root: GalleryRoot, name: str, inode: int) -> _RootEntry | None:
        if name not in self._list_root_names():  # A case-insensitive volume also finds other spellings.
            return None
        try:
            descriptor = os.open(root.directory / name, os.O_RDONLY | os.O_NOFOLLOW)
            inode = os.fstat(descriptor).st_ino
        except FileNotFoundError:
            return None
        except OSError:  # It is served anyway, so that its load fails and reports the cause.
            descriptor = None
        served = self._make_served(name, root.directory / name)
        self._root_entries[name] = _RootEntry(served, descriptor, inode)
        served.start()
        return self._root_entries[name]

    def _close_entry(self, name: str) -> None:
        if entry := self._root_entries.pop(name, None):
            entry.served.stop()
            if entry.descriptor is not None:
                os.close(entry.descriptor)

    def _make_served(self, name: str, directory: Path) -> ServedGallery:
        return ServedGallery(name, directory, self._config, self._compaction_slots, self._get_poll_interval)

    def _list_root_names(self) -> list[str]:
        try:
            names = self.root.list_names() if self.root else []
        except OSError:
            self._is_root_unreadable = True
            return []
        self._is_root_unreadable = False
        return names

    def _format_names(self) -> str:
        names = list(self.list_galleries())
        if len(names) > _MAX_NAMES_IN_MESSAGE:
            return f"{len(names)}, which GET /galleries lists"
        return ", ".join(names) or "none"

    def _get_poll_interval(self) -> float:
        """Return the seconds between two polls of one gallery, which bounds the total rate of polls."""
        gallery_count = len(self.path_galleries) + len(self._root_entries)
        return max(gallery_count / _MAX_POLLS_PER_SECOND, _MIN_POLL_INTERVAL_SECONDS)

    async def _load_remaining_kernels(self) -> None:
        """Start the warm-up once the galleries are loaded, so that it does not delay their readiness."""
        for served in self.list_galleries().values():
            await served.load_attempted.wait()
        load_kernels_in_background(self._runtime_directory)

    async def _watch_root(self, root: GalleryRoot) -> None:
        """Load new galleries before they are requested, and close those that were removed."""
        for served in self.list_galleries().values():
            await served.load_attempted.wait()
        self._is_starting = False
        while True:
            self.list_galleries()
            with suppress(OSError):
                await asyncio.to_thread(root.finish_drops)
            await asyncio.sleep(_ROOT_SCAN_INTERVAL_SECONDS)
