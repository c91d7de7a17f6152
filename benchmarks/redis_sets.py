"""Redis 8's vector sets as a peer: a server on loopback, and a load of distinct queries."""

import os
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
import redis

from data import WORK_DIRECTORY, Dataset
from load import LoadResult, Server, start_server
from recall_tuning import compute_recall, find_min_ef, get_cached

_KEY = "gallery"


@dataclass(frozen=True)
class VectorSet:
    """`VSIM` at one value of EF, with distances as nearkin gives them."""

    name: str
    port: int
    ef: int = 0
    flags: tuple[str, ...] = ()

    def search_ids(self, queries: np.ndarray, k: int) -> list[list[str]]:
        """Return the ids of each query's hits."""
        with _connect(self.port) as client, client.pipeline(transaction=False) as pipeline:
            for query in queries:
                pipeline.execute_command(*self._build_command(query, k), "NOTHREAD")
            return [[id.decode() for id in reply[::2]] for reply in pipeline.execute()]

    def run_load(self, queries: np.ndarray, connections: int, seconds: int) -> LoadResult:
        """Search for the top 10 as fast as the server answers.

        wrk speaks only HTTP, and redis-benchmark would repeat one vector. Like them, it prebuilds requests.
        """
        packer = redis.Connection()
        requests = cycle(
            [b"".join(packer.pack_command(*self._build_command(q, 10), *self.flags)) for q in queries]
        )
        with selectors.DefaultSelector() as selector, ExitStack() as sockets:
            send_times, latencies = {}, []
            start = now = time.perf_counter()
            for _ in range(connections):
                connection = sockets.enter_context(socket.create_connection(("127.0.0.1", self.port)))
                selector.register(connection, selectors.EVENT_READ)
                connection.sendall(next(requests))
                send_times[connection] = now
            while now < start + seconds:
                for key, _ in selector.select():
                    connection = key.fileobj
                    # A reply is one small write, so loopback delivers it whole.
                    if not connection.recv(1 << 16).startswith(b"*20\r\n"):
                        raise SystemExit(f"{self.name} returned a reply without ten hits")
                    now = time.perf_counter()
                    latencies.append(now - send_times[connection])
                    connection.sendall(next(requests))
                    send_times[connection] = now
        return LoadResult(len(latencies) / (now - start), *1e3 * np.percentile(latencies, [50, 99]))

    def _build_command(self, query: np.ndarray, k: int) -> tuple[Any, ...]:
        return "VSIM", _KEY, "FP32", query.tobytes(), "WITHSCORES", "COUNT", k, "EF", max(self.ef, k)


@contextmanager
def serve_vector_sets(data: Dataset) -> Iterator[list[VectorSet]]:
    """Start Redis, and yield its default mode and NOTHREAD at the smallest EF that reaches the recall.

    Its default 8-bit quantization is tried first, then unquantized vectors.
    """
    queries = data.sample_queries(1000)
    true_ids = [[data.ids[row] for row in rows] for rows in data.find_true_rows(queries, 10)]
    for quantization in ("Q8", "NOQUANT"):
        with _start_filled_server(data, quantization) as port:
            plain = VectorSet(f"Redis {quantization}", port)

            def measure_recall(ef: int, plain: VectorSet = plain) -> float:
                return compute_recall(replace(plain, ef=ef).search_ids(queries, 10), true_ids)

            ef = get_cached(f"Redis, {data.name}, {quantization}", lambda: find_min_ef(measure_recall, 10))
            if ef:
                print(f"Redis: {quantization}, EF {ef}")
                yield [VectorSet("Redis", port, ef), VectorSet("Redis, NOTHREAD", port, ef, ("NOTHREAD",))]
                return
    raise SystemExit("Redis reaches the recall at no setting")


@contextmanager
def _start_filled_server(data: Dataset, quantization: str) -> Iterator[int]:
    """Yield the port of a server that holds the vectors. It saves them for the next run."""
    program = os.environ.get("NEARKIN_BENCH_REDIS", "redis-server")
    flags = ["--bind", "127.0.0.1", "--save", "", "--dir", WORK_DIRECTORY]
    flags += ["--dbfilename", f"{data.name}-{quantization}.rdb"]
    with (
        start_server(lambda port: [program, *flags, "--port", port], _ping_server) as server,
        _connect(server.port) as client,
    ):
        if not client.exists(_KEY):
            with client.pipeline(transaction=False) as pipeline:
                for id, vector in zip(data.ids, data.vectors, strict=True):
                    pipeline.execute_command("VADD", _KEY, "FP32", vector.tobytes(), id, quantization)
                    if len(pipeline) == 1000:
                        pipeline.execute()
                pipeline.execute()
            client.save()
        yield server.port


def _connect(port: int) -> redis.Redis:
    client = redis.Redis("127.0.0.1", port, protocol=2, socket_timeout=600, retry=None)
    client.set_response_callback("VSIM", lambda reply, **_: reply)
    return client


def _ping_server(server: Server) -> None:
    try:
        with _connect(server.port) as client:
            client.ping()
    except redis.ConnectionError as error:
        raise ConnectionError(error) from error
