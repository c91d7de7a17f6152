"""A server under load: durable writes, searches during writes, liveness probes, and overload."""

import itertools
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

import engines
from data import WORK_DIRECTORY, Dataset, create_parser, load_dataset
from load import Server, serve_gallery
from nearkin import limits
from nearkin.compute.parallel import get_cpu_count

BATCH_SIZE = 100


def iter_put_bodies(data: Dataset, start: int, batch_size: int) -> Iterator[bytes]:
    """Yield the bodies that add the items from `start` on, `batch_size` at a time."""
    for first in range(start, len(data.ids), batch_size):
        pairs = zip(
            data.ids[first : first + batch_size],
            data.vectors[first : first + batch_size].tolist(),
            strict=True,
        )
        yield json.dumps({"items": [{"id": id, "vector": vector} for id, vector in pairs]}).encode()


def measure_requests(server: Server, method: str, path: str, bodies: list[bytes]) -> float:
    """Time these requests, one after another."""
    start = time.perf_counter()
    for _ in server.send_requests(method, path, bodies):
        pass
    return time.perf_counter() - start


def benchmark_adds(data: Dataset) -> None:
    """Time durable adds, from half the items to all. The compaction after them is not counted."""
    middle = len(data.ids) // 2
    half = replace(data, name="half", vectors=data.vectors[:middle], ids=data.ids[:middle])
    with serve_gallery(engines.build_gallery(half)[0]) as server:
        seconds = measure_requests(server, "PUT", "/items", [*iter_put_bodies(data, middle, BATCH_SIZE)])
    print(f"Adds in batches of {BATCH_SIZE}: {(len(data.ids) - middle) / seconds:,.0f} items/s")


def run_with_periodic_step(
    job: Callable[[], Any], step: Callable[[], Any], period_seconds: float
) -> tuple[Any, list[Any]]:
    """Return the result of `job`, and those of a `step` every `period_seconds` seconds while it runs."""
    with ThreadPoolExecutor(1) as pool:
        running, steps, start = pool.submit(job), [], time.perf_counter()
        while not running.done():
            steps.append(step())
            time.sleep(max(start + len(steps) * period_seconds - time.perf_counter(), 0))
        return running.result(), steps


def benchmark_searches_during_writes(data: Dataset, seconds: int) -> None:
    """Compare the rate of searches alone with that during 100 writes a second, of one new item each."""
    write_count = min(100 * (seconds + 5), len(data.ids) // 2)
    initial = replace(data, name="most", vectors=data.vectors[:-write_count], ids=data.ids[:-write_count])
    with serve_gallery(engines.build_gallery(initial)[0]) as server:
        engine, bodies = (
            engines.make_nearkin_engine(server),
            itertools.cycle([*iter_put_bodies(data, len(initial.ids), 1)]),
        )
        queries = data.sample_queries(len(data.queries))
        engine.run_load(queries, 16, 1)
        quiet, writes = engine.run_load(queries, 16, seconds), server.send_requests("PUT", "/items", bodies)
        start = time.perf_counter()
        busy, written = run_with_periodic_step(
            lambda: engine.run_load(queries, 16, seconds), lambda: next(writes), 0.01
        )
        rate = len(written) / (time.perf_counter() - start)
    share = busy.rate / quiet.rate
    print(f"Searches during {rate:.0f} writes/s: {busy.rate:,.0f}/s, {share:.0%} of {quiet.rate:,.0f}")


def measure_probe(server: Server) -> float:
    """Time one liveness probe, in milliseconds."""
    start = time.perf_counter()
    server.send_request("GET", "/livez")
    return 1e3 * (time.perf_counter() - start)


def benchmark_probes(server: Server, data: Dataset) -> None:
    """Time liveness probes while evaluations run."""
    queries, ids = WORK_DIRECTORY / "queries.npy", WORK_DIRECTORY / "queries.txt"
    np.save(queries, data.queries)
    ids.write_text("\n".join(data.query_ids))
    fields = [f"queries=@{queries}", f"query_ids=@{ids}", *([f"truth=@{data.truth}"] if data.truth else [])]
    command = [
        "curl",
        "-fsS",
        f"http://127.0.0.1:{server.port}/evaluate",
        *(f"-F{field}" for field in fields),
    ]
    _, times = run_with_periodic_step(
        lambda: [subprocess.check_output(command) for _ in range(3)], lambda: measure_probe(server), 0.005
    )
    print(f"/livez during evaluations: p99 {np.percentile(times, 99):.1f} ms of {len(times)} probes")


def benchmark_overload(server: Server, data: Dataset, seconds: int) -> None:
    """Sustain four times the requests that the workers' queues hold."""
    bodies = [{"vector": query} for query in data.queries.tolist()]
    connections = 4 * limits.QUEUED_SEARCHES * get_cpu_count()

    def sample_server() -> tuple[float, float]:
        return measure_probe(server), sum(
            process.memory_info().rss for process in server.list_processes()
        ) / 1e6

    initial_pids = {process.pid for process in server.list_processes()}
    load, samples = run_with_periodic_step(
        lambda: server.run_load("/search", bodies, connections, seconds), sample_server, min(seconds / 10, 1)
    )
    times, memory = np.array(samples).T
    thirds = ", ".join(f"{part.max():.0f}" for part in np.array_split(memory, 3) if len(part))
    print(
        f"{connections} connections for {seconds} s: {load.rate:,.0f} searches/s, "
        f"{load.rejected:,} rejected, {load.failed} failed; slowest probe {times.max():.0f} ms; "
        f"peak MB in each third {thirds}; "
        f"{len(initial_pids - {process.pid for process in server.list_processes()})} processes lost"
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--overload", type=int, default=600, help="seconds; 0 for none")
    parser.add_argument("--seconds", type=int, default=15, help="of searches during writes")
    parser.add_argument("--only-writes", action="store_true", help="skip the probes and the overload")
    options = parser.parse_args()
    data = load_dataset(options)
    order = np.random.default_rng(0).permutation(len(data.ids))
    data = replace(data, vectors=data.vectors[order], ids=[data.ids[row] for row in order])
    benchmark_adds(data)
    benchmark_searches_during_writes(data, options.seconds)
    if options.only_writes:
        return
    with serve_gallery(engines.build_gallery(data)[0]) as server:
        benchmark_probes(server, data)
        if options.overload:
            benchmark_overload(server, data, options.overload)


if __name__ == "__main__":
    main()
