"""A gallery as a worker serves it: loaded in the background, polled, and compacted when that is due."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from nearkin.errors import NearkinError, UnavailableError
from nearkin.gallery.image_embedding import GalleryModel
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.writes.compaction_policy import CompactionPolicy
from nearkin.groups.identification.identify_requests import IdentificationCache
from nearkin.local_gallery import Gallery, open_reader
from nearkin.paths import is_directory
from nearkin.server.config import ServerConfig
from nearkin.server.logs import log_event
from nearkin.server.workers.gallery_jobs import CompactionSlots, GalleryJob
from nearkin.store.gallery_root import GalleryRoot
from nearkin.warmup import is_compiling, warm_up

type Status = Literal["ok", "degraded", "loading", "failing"]

STATUSES: tuple[Status, ...] = get_args(Status.__value__)
"""From best to worst."""
READY_STATUSES = ("ok", "degraded")

_RETRY_INTERVAL_SECONDS = 2.0
_REFRESH_TIMEOUT_SECONDS = 0.1
"""How long searches wait for a new generation to load before they use the previous one."""


class ServedGallery:
    """One gallery in one worker. A thread loads it, and then polls its files."""

    def __init__(
        self,
        name: str,
        directory: Path,
        config: ServerConfig,
        compaction_slots: CompactionSlots,
        get_poll_interval: Callable[[], float],
    ) -> None:
        self.name, self.directory = name, directory
        self.load_attempted = asyncio.Event()
        """Set when the first load has succeeded or failed."""
        self.model = GalleryModel()
        self.identification_cache = IdentificationCache()
        self._config, self._compaction_slots = config, compaction_slots
        self._get_poll_interval = get_poll_interval
        self._reader: GalleryReader | None = None
        self._compactor: _AutomaticCompactor | None = None
        self._poll_error: str | None = None
        self._refresh: asyncio.Future[Snapshot] | None = None
        self._refresh_start_time = 0.0
        self._stop_requested = threading.Event()

    def start(self) -> None:
        """Start loading and polling the gallery."""
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._run_polls, args=(loop,), name=f"poll-{self.name}", daemon=True).start()

    def stop(self, wait: bool = False) -> None:
        """Stop polling, and cancel an automatic compaction. With `wait`, return after its cleanup."""
        self._stop_requested.set()
        if self._compactor:
            self._compactor.stop(wait)

    async def get_gallery(self) -> Gallery:
        """Return the gallery, after its first load."""
        return Gallery(await self.get_reader(), self.name, self.model)

    async def get_reader(self) -> GalleryReader:
        """Return the reader, after its first load: another worker may already have reported readiness."""
        await self.load_attempted.wait()
        if self._reader is None:
            raise UnavailableError(f"the gallery {self.name} cannot be loaded: {self._poll_error}")
        return self._reader

    async def get_snapshot(self) -> Snapshot:
        """Return a snapshot with every write that was acknowledged before this call."""
        return self.get_snapshot_nowait() or await self._refresh_snapshot(await self.get_reader())

    def get_snapshot_nowait(self) -> Snapshot | None:
        """Return what `get_snapshot` would, or None if that would block the event loop."""
        reader = self._reader
        if reader is None:
            return None
        return reader.get_snapshot_if_current() or (None if is_compiling() else reader.try_fast_refresh())

    @property
    def latest_snapshot(self) -> Snapshot | None:
        """The cached snapshot, which may be stale. None until the gallery is loaded."""
        return self._reader.cached_snapshot if self._reader else None

    def get_status(self) -> tuple[Status, str | None]:
        """Return the gallery's status, and a description of its problem if it has one."""
        if self._reader is None:
            return "failing" if self._poll_error else "loading", self._poll_error
        if problem := self._reader.corruption_error or self._reader.outage or self._poll_error:
            return "failing", problem
        if problem := self._reader.load_error:
            return (
                "degraded",
                f"the published version was rejected, and the previous one is served: {problem}",
            )
        if self._compactor and (problem := self._compactor.policy.failure):
            return "degraded", problem
        return "ok", None

    async def _refresh_snapshot(self, reader: GalleryReader) -> Snapshot:
        """Refresh in a thread. Concurrent requests share one refresh."""
        running_refresh = self._refresh
        if running_refresh and not running_refresh.done():
            # It may have started before the caller's write, unlike any refresh that starts after it.
            snapshot = await self._wait_for_refresh(reader, running_refresh)
            if not running_refresh.done() or reader.get_snapshot_if_current() is snapshot:
                return snapshot
        if not self._refresh or self._refresh.done():
            self._refresh = asyncio.get_running_loop().run_in_executor(None, reader.get_snapshot)
            self._refresh_start_time = time.monotonic()
        return await self._wait_for_refresh(reader, self._refresh)

    async def _wait_for_refresh(self, reader: GalleryReader, refresh: asyncio.Future[Snapshot]) -> Snapshot:
        """Return the result of `refresh` or, after the timeout, an older snapshot that lacks no write."""
        timeout_seconds = self._refresh_start_time + _REFRESH_TIMEOUT_SECONDS - time.monotonic()
        await asyncio.wait([refresh], timeout=max(timeout_seconds, 0))
        if refresh.done():
            return refresh.result()
        return reader.get_interim_snapshot() or await asyncio.shield(refresh)

    def _run_polls(self, loop: asyncio.AbstractEventLoop) -> None:
        logged_state = None
        while True:
            try:
                self._poll_gallery()
            except Exception as error:  # This thread reports failures, so it must survive all of them.
                self._poll_error = str(error) if isinstance(error, NearkinError | OSError) else repr(error)
            if not self.load_attempted.is_set():
                loop.call_soon_threadsafe(self.load_attempted.set)
            status, problem = self.get_status()
            version = self.latest_snapshot and self.latest_snapshot.manifest.version
            if logged_state != (status, problem, version) and not self._is_removed():
                logged_state = status, problem, version
                level = "warning" if problem else "info"
                log_event(level, "gallery", name=self.name, version=version, status=status, problem=problem)
            if self._stop_requested.wait(
                self._get_poll_interval() if status == "ok" else _RETRY_INTERVAL_SECONDS
            ):
                return

    def _is_removed(self) -> bool:
        """Return whether the gallery was stopped or left the root, so that missing files are expected."""
        root = self._config.root
        if self._stop_requested.is_set():
            return True
        if root is None or self.name in self._config.galleries:
            return False
        try:
            return is_directory(root) and not GalleryRoot(root).has_gallery(self.name)
        except OSError:
            return False

    def _poll_gallery(self) -> None:
        if self._reader is None:
            config = self._config
            reader = open_reader(self.directory, config.ray, config.replicas, config.verified_fingerprints)
            warm_up(reader.get_snapshot())
            self._compactor, self._reader = _AutomaticCompactor(reader, self._compaction_slots), reader
        self._poll_error = self._reader.audit_files()
        if self._compactor and not self._stop_requested.is_set():
            self._reader.get_snapshot()
            self._compactor.start_if_due()


class _AutomaticCompactor:
    """Runs a compaction job whenever the policy calls for one and a slot is free."""

    def __init__(self, reader: GalleryReader, slots: CompactionSlots) -> None:
        self.policy = CompactionPolicy(reader)
        self._gallery, self._slots = Gallery(reader), slots
        self._job: GalleryJob | None = None
        self._thread: threading.Thread | None = None

    def start_if_due(self) -> None:
        if self._thread and self._thread.is_alive():
            return
        if self.policy.should_start() and (slot := self._slots.try_acquire(self._gallery.path)):
            self._job = GalleryJob(partial(Gallery.compact, only_if_due=True))
            thread = threading.Thread(target=self._run_job, args=(self._job, slot), daemon=True)
            thread.start()
            self._thread = thread

    def stop(self, wait: bool) -> None:
        if self._job:
            self._job.cancel()
        if wait and self._thread:
            self._thread.join()

    def _run_job(self, job: GalleryJob, slot: ExitStack) -> None:
        try:
            job.run_in_slot(self._gallery, slot)
        except CancelledError:
            pass
        except (NearkinError, OSError) as error:
            self.policy.record_outcome(error)
        else:
            self.policy.record_outcome(None)
