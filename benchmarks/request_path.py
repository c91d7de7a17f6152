"""The CPU time that a worker spends on a search over HTTP, and how long a large body blocks the event loop.

The worker's time includes the kernel's network stack, parsing, scheduling, metrics and the access log. It is
shown beside the CPU time of the same searches through `Gallery.search_arrays`. Needs wrk.
"""

import threading
import time
from collections.abc import Callable

import numpy as np
import orjson

from data import create_parser, load_dataset
from engines import Engine, build_gallery, make_nearkin_engine
from load import serve_gallery, start_table
from nearkin import Gallery
from nearkin.models.items import PutBody
from nearkin.server.http.json_bodies import parse_json, parse_json_incrementally

BATCH_SIZE = 64


def measure_server_cpu(engine: Engine, queries: np.ndarray, connections: int, seconds: int) -> list[float]:
    """Return the microseconds of user time and of system time that the server spends on one query."""

    def read_cpu_seconds() -> np.ndarray:
        return np.sum([process.cpu_times()[:2] for process in engine.server.list_processes()], axis=0)

    start_seconds = read_cpu_seconds()
    query_count = engine.run_load(queries, connections, seconds).rate * seconds
    return (1e6 * (read_cpu_seconds() - start_seconds) / query_count).tolist()


def measure_library_cpu(gallery: Gallery, queries: np.ndarray) -> float:
    """Return the microseconds of CPU time for one query, in batches of `BATCH_SIZE`, after a warm-up pass."""
    for _ in range(2):
        start_time = time.process_time()
        for start in range(0, len(queries), BATCH_SIZE):
            gallery.search_arrays(queries[start : start + BATCH_SIZE], 10)
    return 1e6 * (time.process_time() - start_time) / len(queries)


def measure_longest_pause(parse: Callable[[type[PutBody], bytes], PutBody], content: bytes) -> float:
    """Return the longest wait for the GIL, in milliseconds, while another thread parses `content`."""
    thread, longest_seconds = threading.Thread(target=parse, args=(PutBody, content)), 0.0
    last_time = time.perf_counter()
    thread.start()
    while True:
        time.sleep(0.001)
        now = time.perf_counter()
        longest_seconds, last_time = max(longest_seconds, now - last_time), now
        if not thread.is_alive():
            return longest_seconds * 1000


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=3, help="of each load")
    parser.add_argument("--items", type=int, default=4096, help="of the large body, with 768 numbers each")
    options = parser.parse_args()
    data = load_dataset(options)
    directory, queries = build_gallery(data)[0], data.sample_queries(len(data.queries))
    print_row = start_table("CPU time of one query, µs", "User", "System")
    print_row("`search_arrays`", f"{measure_library_cpu(Gallery.open(directory), queries):.1f}", "")
    with serve_gallery(directory, "--workers", "1") as server:
        make_nearkin_engine(server).run_load(queries, 1, 5)  # The worker is still loading kernels.
        for name, batch_size, connections in (
            ("`/search`, 1 connection", 1, 1),
            ("`/search`, 8 connections", 1, 8),
            (f"`/search/batch` of {BATCH_SIZE}", BATCH_SIZE, 8),
        ):
            engine = make_nearkin_engine(server, name, batch_size)
            times = measure_server_cpu(engine, queries, connections, options.seconds)
            print_row(name, *(f"{microseconds:.1f}" for microseconds in times))
    vectors = np.random.default_rng(0).normal(size=(options.items, 768))
    items = [{"id": str(row), "vector": vector} for row, vector in enumerate(vectors)]
    content = orjson.dumps({"items": items}, option=orjson.OPT_SERIALIZE_NUMPY)
    incremental, whole = (
        measure_longest_pause(parse, content) for parse in (parse_json_incrementally, parse_json)
    )
    print(f"\nA body of {len(content) >> 20} MiB blocks the loop for {incremental:.0f} ms.")
    print(f"Parsed in one call, it would block it for {whole:.0f} ms.")


if __name__ == "__main__":
    main()
