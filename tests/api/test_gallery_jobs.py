"""The processes that run a served gallery's jobs."""

import signal
import tempfile
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest

from nearkin import Gallery
from nearkin.server.workers.gallery_jobs import GalleryJob


def create_directory_and_pause(gallery, progress):
    progress(tempfile.mkdtemp(), 0, 0)
    signal.pause()


def test_a_cancelled_job_leaves_no_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    directories = []

    def cancel_job(path, *_):
        assert Path(path).is_dir()
        directories.append(Path(path))
        job.cancel()

    job = GalleryJob(create_directory_and_pause, cancel_job)
    with pytest.raises(CancelledError):
        job.run_in_process(Gallery.build(np.eye(4), tmp_path), reads_uploads=False)
    assert [directory.exists() for directory in directories] == [False]
