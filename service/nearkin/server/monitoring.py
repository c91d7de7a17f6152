"""Prometheus metrics, and the recording of each request in them and in the access log.

Each worker keeps its histograms in a memory-mapped file of its own, and the worker that is scraped sums all
files. prometheus_client only formats them: its multiprocess histograms take a lock for each observation.
"""

import itertools
import re
import secrets
import tempfile
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric

from nearkin.core import Doubles
from nearkin.gallery.info import Info
from nearkin.paths import list_directory
from nearkin.server.logs import AccessLog

PROBE_PATHS = ("/livez", "/readyz", "/health")

_BUCKET_BOUNDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0)
_VALUE_COUNT = len(_BUCKET_BOUNDS) + 2
_SERIES_DTYPE = np.dtype([("key", "S128"), ("values", "f8", _VALUE_COUNT)])
"""`key` is the histogram's name and its labels. `values` are the count of each bucket, then the sum."""
_MAX_SERIES = 2048
_FILE_SUFFIX = ".metrics"
_HISTOGRAMS = {
    "request": ("Time to answer a request", ["method", "route", "status"]),
    "stage": ("Time of one query in each stage", ["stage"]),
}
_GAUGES = {
    "size": "Items in the gallery",
    "pending_changes": "Items added or removed since the last compaction",
    "recall": "Measured agreement of the top 10 with exact search",
}
_CLIENT_CLOSED_REQUEST = 499
_REQUEST_ID_PATTERN = re.compile(rb"[\w.-]{1,64}")


class Histogram:
    """One series of durations."""

    __slots__ = ("_values",)

    def __init__(self, values: Doubles) -> None:
        self._values = cast("memoryview[float]", memoryview(values.data))

    def observe(self, seconds: float, event_count: int = 1) -> None:
        """Record `event_count` events that took `seconds` each."""
        self._values[bisect_left(_BUCKET_BOUNDS, seconds)] += event_count
        self._values[-1] += seconds * event_count


class Metrics:
    """One worker's histograms, in a directory that all workers share. They outlast the worker."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._series_count = directory, 0
        with tempfile.NamedTemporaryFile(dir=directory, suffix=_FILE_SUFFIX, delete=False) as file:
            file.write(bytes(_MAX_SERIES * _SERIES_DTYPE.itemsize))
        self._series = np.memmap(file.name, _SERIES_DTYPE)
        self.parse = self.create_histogram("stage", "parse")
        self.first_stage = self.create_histogram("stage", "first_stage")
        self.rerank = self.create_histogram("stage", "rerank")

    def create_histogram(self, name: str, *labels: str) -> Histogram:
        """Add a series. The labels must have no spaces and a low cardinality."""
        if self._series_count == _MAX_SERIES:
            return Histogram(np.zeros(_VALUE_COUNT))
        self._series["key"][self._series_count] = " ".join((name, *labels))
        self._series_count += 1
        return Histogram(self._series["values"][self._series_count - 1])

    def render_text(self, galleries: list[Info], status_flags: Mapping[str, Mapping[str, bool]]) -> bytes:
        """Return all metrics in Prometheus's text format. `status_flags` is by gallery, then by status."""
        families = [*self._sum_histograms(), *_build_gauges(galleries), _build_status_gauge(status_flags)]
        return generate_latest(_StaticCollector(families))

    def _sum_histograms(self) -> Iterable[Metric]:
        totals: dict[str, Doubles] = defaultdict(lambda: np.zeros(_VALUE_COUNT))
        for path in list_directory(self._directory, f"*{_FILE_SUFFIX}"):
            series = np.fromfile(path, _SERIES_DTYPE)
            for key, values in series[series["values"].any(axis=1)]:
                totals[key.decode()] += values
        families = {
            name: HistogramMetricFamily(f"nearkin_{name}_seconds", description, labels=labels)
            for name, (description, labels) in _HISTOGRAMS.items()
        }
        bounds = [*map(str, _BUCKET_BOUNDS), "+Inf"]
        for key, values in sorted(totals.items()):
            name, *labels = key.split()
            buckets = list(zip(bounds, values[:-1].cumsum().tolist(), strict=True))
            families[name].add_metric(labels, buckets, values[-1])
        return families.values()


class RequestRecorder:
    """Assigns request ids, and records finished requests in the metrics and the access log."""

    def __init__(self, metrics: Metrics, has_access_log: bool) -> None:
        self._metrics = metrics
        self._access_log = AccessLog() if has_access_log else None
        self._id_format, self._id_counter = secrets.token_hex(4).encode() + b"-%d", itertools.count(1)
        self._histograms: dict[tuple[str, str, int], Histogram] = {}

    def get_request_id(self, headers: Mapping[bytes, bytes]) -> bytes:
        """Return the client's X-Request-Id if it is safe to log, or else a new id."""
        request_id = headers.get(b"x-request-id")
        if request_id and _REQUEST_ID_PATTERN.fullmatch(request_id):
            return request_id
        return self._id_format % next(self._id_counter)

    def record_request(
        self, request_id: bytes, method: str, route: str, status: int | None, start_time: float
    ) -> None:
        """Record a request that began at `start_time` of `time.perf_counter`.

        `route` is the path's pattern, since an id in a path may name a person. `status` is None if the client
        disconnected before the response.
        """
        seconds, status = time.perf_counter() - start_time, status or _CLIENT_CLOSED_REQUEST
        histogram = self._histograms.get((method, route, status))
        if histogram is None:
            histogram = self._metrics.create_histogram("request", method, route, str(status))
            self._histograms[method, route, status] = histogram
        histogram.observe(seconds)
        if self._access_log and route not in PROBE_PATHS:
            self._access_log.add_request(request_id, method.encode(), route.encode(), status, seconds)


@dataclass
class _StaticCollector:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _build_gauges(galleries: list[Info]) -> Iterator[Metric]:
    for name, description in _GAUGES.items():
        family = GaugeMetricFamily(f"nearkin_gallery_{name}", description, labels=["gallery"])
        for info in galleries:
            family.add_metric([info.name], getattr(info, name))
        yield family


def _build_status_gauge(status_flags: Mapping[str, Mapping[str, bool]]) -> Metric:
    description = "1 for the gallery's current status, and 0 for the others"
    family = GaugeMetricFamily("nearkin_gallery_status", description, labels=["gallery", "status"])
    for gallery, flags in status_flags.items():
        for status, flag in flags.items():
            family.add_metric([gallery, status], flag)
    return family
