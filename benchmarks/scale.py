"""A million items: the build, start-up and memory, searches against Qdrant Edge, and an evaluation.

The vectors are grown with distractors. Qdrant Edge's index takes long to build, and is cached between runs.
"""

import sys
import tracemalloc
from pathlib import Path

import numpy as np

import engines
import nearkin
from data import WORK_DIRECTORY, Dataset, create_parser, load_dataset
from embedded import QdrantEdge
from load import Server, measure_medians, run_measured, serve_gallery, start_table
from searching import CASES, compare, make_nearkin_search, time_searches

DEPENDENCIES = "import faiss, fastapi, numba, numpy, pydantic, scipy, uvicorn"


def get_private_bytes(server: Server) -> int:
    """Return the resident memory that no file backs, which is what another worker cannot share."""
    memories = [process.memory_info() for process in server.list_processes()]
    return sum(memory.rss - memory.shared for memory in memories)


def measure_build(data: Dataset) -> Path:
    """Build the gallery, and print its time, memory and size."""
    path, seconds, peak, info = engines.build_gallery(data, fields=True)
    print_row = start_table("Items", f"{len(data.ids):,}")
    print_row("Index", info["index"])
    print_row("Measured recall; of the neighbour graph", f"{info['recall']:.3f}; {info['graph_recall']:.3f}")
    print_row("Build, s", f"{seconds:.1f}")
    print_row("Peak memory of the build, over the vectors' size", f"{peak / data.vectors.nbytes:.2f}")
    print_row("Gallery on disk, MB", f"{sum(file.stat().st_size for file in path.rglob('*')) / 1e6:,.0f}")
    return path


def measure_searches(data: Dataset, gallery: nearkin.Gallery) -> None:
    """Print the time and the agreement with exact search of each kind of search."""
    print_row = start_table("Search", "µs", "Agreement")
    searches = [make_nearkin_search(data, gallery, case) for case in CASES]
    times = time_searches([search for search, _ in searches], data, rounds=3)
    for case, (_, agreement), seconds in zip(CASES, searches, times, strict=True):
        print_row(case.name, f"{1e6 * seconds:.0f}", agreement)


def measure_serving(data: Dataset, path: Path) -> None:
    """Print the time to start a server, and the memory of a second worker."""
    checksum_seconds = measure_medians(nearkin.Gallery.open(path).verify, rounds=1)[0]
    import_seconds = run_measured([sys.executable, "-c", DEPENDENCIES])[0]
    private_bytes = []
    for workers in ("1", "2"):
        with serve_gallery(path, "--workers", workers) as server:
            rate = (
                engines.make_nearkin_engine(server)
                .run_load(data.sample_queries(len(data.queries)), 16, 3)
                .rate
            )
            private_bytes.append(get_private_bytes(server))
    print(f"\nStart to ready {server.seconds_to_ready:.2f} s")
    print(f"Imports {import_seconds:.2f} s; checksums {checksum_seconds:.2f} s")
    second_worker_mb = (private_bytes[1] - private_bytes[0]) / 1e6
    print(f"Two workers: {rate:,.0f} searches/s, and {second_worker_mb:.0f} MB for the second")


def measure_evaluation(data: Dataset, path: Path) -> None:
    """Time an evaluation of 70 queries against their matrix product with the gallery."""
    gallery, vectors = nearkin.Gallery.open(path), data.vectors
    indices = np.linspace(0, len(data.queries) - 1, 70).astype(int)
    queries, names = data.queries[indices], [data.query_ids[i] for i in indices]
    # As in Revisited + 1M, the ground truth lists each query's positives and says nothing of the rest.
    qrels, ids_by_identity = WORK_DIRECTORY / "qrels.txt", {}
    for id in data.ids:
        ids_by_identity.setdefault(id.split("_")[0], []).append(id)
    qrels.write_text(
        "".join(f"{name} 0 {id} 1\n" for name in names for id in ids_by_identity[name.split("_")[0]])
    )

    def evaluate() -> None:
        nearkin.evaluate(gallery, qrels, queries=queries, query_ids=names)

    evaluation_seconds, product_seconds = measure_medians(evaluate, lambda: queries @ vectors.T, rounds=3)
    tracemalloc.start()
    evaluate()
    peak = tracemalloc.get_traced_memory()[1] / 1e9
    ratio = evaluation_seconds / product_seconds
    print(f"\n70 queries, plain and re-ranked: {evaluation_seconds:.2f} s")
    print(f"{ratio:.1f}x the matrix product, with a peak of {peak:.2f} GB")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--large", type=int, default=1_000_000)
    parser.add_argument("--reuse", action="store_true", help="open the gallery of an earlier run")
    parser.add_argument("--no-qdrant", action="store_true", help="time nearkin's searches alone")
    options = parser.parse_args()
    data = load_dataset(options).add_distractors(options.large)
    path = WORK_DIRECTORY / f"{data.name}.gallery" if options.reuse else measure_build(data)
    measure_serving(data, path)
    if not (data.truth or options.fashion):
        measure_evaluation(data, path)
    gallery = nearkin.Gallery.open(path)
    if options.no_qdrant:
        measure_searches(data, gallery)
    else:
        compare(data, gallery, [QdrantEdge(data)], CASES)


if __name__ == "__main__":
    main()
