"""nearkin as the benchmarks use it: built by its command line, and queried over HTTP."""

import base64
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data import WORK_DIRECTORY, Dataset, generate_metadata
from load import NEARKIN, LoadResult, Server, run_measured


@dataclass(frozen=True)
class Engine:
    """A server and one kind of request to it, which carries `batch_size` queries."""

    name: str
    server: Server
    build_body: Callable[[np.ndarray, int], Any]
    batch_size: int = 1

    def search_ids(self, queries: np.ndarray, k: int) -> list[list[str]]:
        """Return the ids of each query's hits."""
        responses = self.server.send_requests("POST", *self._build_requests(queries, k))
        results = (result for response in responses for result in response.get("results", [response]))
        return [[hit["id"] for hit in result["hits"]] for result in results]

    def run_load(self, queries: np.ndarray, connections: int, seconds: int) -> LoadResult:
        """Search for the top 10 as fast as the server answers. The rate counts queries."""
        batched_queries = queries[: len(queries) // self.batch_size * self.batch_size]
        load = self.server.run_load(*self._build_requests(batched_queries, 10), connections, seconds)
        if load.rejected or load.failed:
            raise SystemExit(f"{self.name} failed some requests: {load}")
        return LoadResult(load.rate * self.batch_size, load.median, load.p99)

    def _build_requests(self, queries: np.ndarray, k: int) -> tuple[str, list[Any]]:
        bodies = [self.build_body(query, k) for query in queries]
        if self.batch_size == 1:
            return "/search", bodies
        starts = range(0, len(bodies), self.batch_size)
        return "/search/batch", [{"queries": bodies[start : start + self.batch_size]} for start in starts]


def make_nearkin_engine(server: Server, name: str = "nearkin", batch_size: int = 1, **options: Any) -> Engine:
    """Return an engine that sends vectors as base64, with `options` in each query."""

    def build_body(vector: np.ndarray, k: int) -> Any:
        return {"vector": base64.b64encode(vector.astype("<f4").tobytes()).decode(), "k": k, **options}

    return Engine(name, server, build_body, batch_size)


def save_vectors(data: Dataset) -> Path:
    """Save the vectors as an .npy file and their ids as a .txt file, and return the stem of both."""
    stem = WORK_DIRECTORY / data.name
    if not isinstance(data.vectors, np.memmap):
        np.save(f"{stem}.npy", data.vectors)
    Path(f"{stem}.txt").write_text("\n".join(data.ids))
    return stem


def build_gallery(
    data: Dataset, *flags: Any, fields: bool = False
) -> tuple[Path, float, int, dict[str, Any]]:
    """Run `nearkin build`, and return the gallery, seconds, peak bytes, and the JSON that it prints.

    With `fields`, the items get the metadata that the filters use.
    """
    stem, directory = save_vectors(data), WORK_DIRECTORY / f"{data.name}.gallery"
    shutil.rmtree(directory, ignore_errors=True)
    if fields:
        rows = zip(data.ids, generate_metadata(len(data.ids)), strict=True)
        lines = (f"{id},{fields['half']},{fields['twentieth']}\n" for id, fields in rows)
        Path(f"{stem}.csv").write_text("id,half,twentieth\n" + "".join(lines))
        flags = (*flags, "--metadata", f"{stem}.csv")
    command = [*NEARKIN, "build", f"{stem}.npy", "--ids", f"{stem}.txt", "--out", directory, "--json", *flags]
    seconds, peak_bytes, output = run_measured(command)
    return directory, seconds, peak_bytes, json.loads(output)
