"""The state that the routes of one worker process share."""

from pathlib import Path

from nearkin.server.config import ServerConfig
from nearkin.server.monitoring import Metrics, RequestRecorder
from nearkin.server.workers.gallery_jobs import CompactionSlots, JobQueue
from nearkin.server.workers.gallery_registry import GalleryRegistry
from nearkin.server.workers.scheduler import SearchScheduler, ThreadQueue


class WorkerState:
    """One worker's galleries, queues and metrics. All workers share `runtime_directory`."""

    def __init__(self, config: ServerConfig, runtime_directory: Path) -> None:
        self.config = config
        self.compaction_slots = CompactionSlots(runtime_directory)
        self.galleries = GalleryRegistry(config, self.compaction_slots, runtime_directory)
        self.metrics = Metrics(runtime_directory)
        self.recorder = RequestRecorder(self.metrics, config.access_log)
        self.scheduler = SearchScheduler(self.metrics)
        self.jobs = JobQueue("jobs")
        self.small_jobs = JobQueue("jobs")
        self.compactions = JobQueue("compactions")
        self.root_changes = ThreadQueue("changes of galleries and aliases", 4)
