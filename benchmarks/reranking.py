"""In one process: pools against pyvisim, exact batches against FAISS, and matrices against torchreid."""

import ctypes
import runpy
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import faiss
import numpy as np
from pyvisim.retrieval.data import Candidate
from pyvisim.retrieval.reranking import KReciprocalReranker
from threadpoolctl import threadpool_limits

import engines
from data import Dataset, create_parser, load_dataset
from load import measure_medians, start_table
from nearkin import Gallery, rerank_distances, rerank_features, rerank_pool

POOL_QUERY_COUNTS = {100: 400, 400: 40, 1000: 12}
"""For each size, the queries that it is timed on."""


class Pyvisim:
    """pyvisim's re-ranker at the paper's settings."""

    def __init__(self, vectors: np.ndarray) -> None:
        store = SimpleNamespace(space="cosine", embeddings_of=lambda rows: vectors[[*map(int, rows)]])
        # Its constructor requires a store that has embedded images. Re-ranking only reads vectors from it.
        self._reranker = object.__new__(KReciprocalReranker)
        vars(self._reranker).update(_store=store, _k1=20, _k2=6, _lambda_value=0.3)

    @staticmethod
    def make_candidates(rows: np.ndarray, dots: np.ndarray) -> list[Candidate]:
        """Return a pool in the form that it takes."""
        return [Candidate(str(row), 1 - dot) for row, dot in zip(rows.tolist(), dots.tolist(), strict=True)]

    def rerank(self, candidates: list[Candidate], k: int) -> list[Candidate]:
        """Return the first k of a re-ranked pool."""
        return self._reranker.rerank(candidates, k)


def time_pools(data: Dataset, flat: faiss.Index, size: int) -> tuple[float, float]:
    """Return both sides' median seconds from the candidates' rows to their distances, which must agree.

    The two are called alternately, query by query, so each finds the processor's caches cold.
    """
    queries = data.sample_queries(POOL_QUERY_COUNTS[size])
    dots, rows = flat.search(queries, size)
    peer, times, differences = Pyvisim(data.vectors), [], []
    for query, pool, candidates in zip(
        queries, rows, [*map(Pyvisim.make_candidates, rows, dots, strict=False)], strict=True
    ):
        start = time.perf_counter()
        result = rerank_pool(query, data.vectors[pool])
        middle = time.perf_counter()
        peer_result = peer.rerank(candidates, size)
        times.append((middle - start, time.perf_counter() - middle))
        differences.append(np.abs(np.sort(result) - [hit.score for hit in peer_result]).max())
    # A near-tie can flip a set between float32 and float64, so a rare query may differ.
    if np.median(differences) > 1e-5:
        raise SystemExit(f"the distances differ at pool {size}")
    seconds, peer_seconds = np.median(times, axis=0)
    return seconds, peer_seconds


def load_torchreid_module(relative_path: str) -> dict[str, Any]:
    """Run one file of torchreid. Importing the package would require its training dependencies."""
    return runpy.run_path(str(distribution("torchreid").locate_file(f"torchreid/reid/{relative_path}")))


def read_memory_status(field: str) -> int:
    """Return a field of /proc/self/status in bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def measure_call[T](function: Callable[[], T]) -> tuple[T, float, int]:
    """Return the result of `function`, its seconds, and the growth of resident memory at its peak."""
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise memory that an earlier call freed is reused unnoticed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    start_bytes, start_time = read_memory_status("VmRSS"), time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time, read_memory_status("VmHWM") - start_bytes


def compare_matrices(data: Dataset) -> None:
    """Print the time of each call that returns the Q × G matrix, and its memory beyond inputs and result."""
    import torch

    compute_distances = load_torchreid_module("metrics/distance.py")["compute_distance_matrix"]
    re_ranking = load_torchreid_module("utils/rerank.py")["re_ranking"]
    queries, items = torch.from_numpy(data.queries), torch.from_numpy(data.vectors)
    pairs = (queries, items), (queries, queries), (items, items)
    matrices, distance_seconds, _ = measure_call(lambda: [compute_distances(*pair).numpy() for pair in pairs])
    expected, peer_seconds, peer_bytes = measure_call(lambda: re_ranking(*matrices))
    peer_bytes -= expected.nbytes
    from_matrices = peer_seconds, peer_bytes
    from_features = peer_seconds + distance_seconds, peer_bytes + sum(matrix.nbytes for matrix in matrices)
    paper = {"k1": 20, "k2": 6, "lambda_": 0.3}
    calls = {
        "`rerank_distances`": (partial(rerank_distances, *matrices), from_matrices),
        "`rerank_features`": (partial(rerank_features, queries, items), from_features),
        "`rerank_features`, joint": (
            partial(rerank_features, queries, items, method="joint", **paper),
            from_features,
        ),
    }
    print_row = start_table("Call", "nearkin, s", "torchreid, s", "Speed", "nearkin, MB", "torchreid, MB")
    for name, (call, (peer_seconds, peer_bytes)) in calls.items():
        call()
        distances, _, peak_bytes = measure_call(call)
        (seconds,) = measure_medians(call, rounds=3)
        times = f"{seconds:.2f}", f"{peer_seconds:.1f}", f"{peer_seconds / seconds:.1f}"
        print_row(name, *times, f"{(peak_bytes - distances.nbytes) / 1e6:.0f}", f"{peer_bytes / 1e6:.0f}")
    differences = np.abs(rerank_distances(*matrices) - expected)
    print(
        f"\n`rerank_distances` is within 1e-5 of torchreid in {(differences < 1e-5).mean():.5%} of the matrix"
    )


def compare_pools(data: Dataset) -> None:
    """Print the time of `rerank_pool` and of `gallery` on one thread, and of an exact batch on all."""
    path, _, peak, info = engines.build_gallery(data, "--k1", 20, "--k2", 6)
    print(f"{data.name}: {info['size']:,} x {info['dimension']}, built in {peak / 1e6:.0f} MB at the peak")
    gallery, flat = Gallery.open(path), faiss.IndexFlatIP(data.vectors.shape[1])
    flat.add(data.vectors)
    print_row = start_table("Work", "nearkin, ms", "Peer, ms", "Ratio")

    def print_times(work: str, result: float, peer_result: float) -> None:
        print_row(work, f"{1e3 * result:.3g}", f"{1e3 * peer_result:.4g}", f"{peer_result / result:.1f}")

    with threadpool_limits(1):
        pools = {size: time_pools(data, flat, size) for size in POOL_QUERY_COUNTS}
        for size, times in pools.items():
            print_times(f"Pool of {size:,} against pyvisim", *times)
        reranked_seconds, plain_seconds = measure_medians(
            lambda: [gallery.search(query) and None for query in data.queries],
            lambda: [gallery.search(query, rerank="none") and None for query in data.queries],
        )
    print_times(
        "What `gallery` adds to a search, against pyvisim at 100",
        (reranked_seconds - plain_seconds) / len(data.queries),
        pools[100][1],
    )

    batch = data.queries[:1000]
    times = measure_medians(
        lambda: gallery.search_batch(batch, exact=True, rerank="none"), lambda: flat.search(batch, 10)
    )
    print_times(f"Exact top 10 of {len(batch):,} queries against `IndexFlatIP`", *times)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", choices=("pools", "matrices"), help="run one of the two comparisons")
    options = parser.parse_args()
    data = load_dataset(options)
    if options.only != "matrices":
        compare_pools(data)
    if options.only != "pools":
        compare_matrices(data)


if __name__ == "__main__":
    main()
