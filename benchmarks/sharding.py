"""The costs of shards on Ray: bytes for each item, the memory of a shard's process, and the fan-out.

It starts a cluster of a head and two nodes on 127.0.0.1. The vectors are synthetic, in groups of about 20.
"""

import argparse
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from distributed.nodes import Cluster, run_cluster
from nearkin import Gallery
from nearkin.core import ignore_progress
from nearkin.formats.vectors import VectorFile
from nearkin.gallery.build.sources import prepare_contents
from nearkin.store.staging import stage_generation
from nearkin.store.stored_items import StoredItems
from reference import make_clustered_vectors

MIB = 1 << 20
FILE_CATEGORIES = {
    "vectors": "vectors",
    "index": "index",
    "ids": "ids",
    "metadata": "metadata",
    "terms": "metadata",
}


def compute_bytes_per_item(gallery: Gallery) -> dict[str, float]:
    sizes: Counter[str] = Counter()
    for name, (size, _) in gallery.get_snapshot().manifest.files.items():
        sizes[FILE_CATEGORIES.get(name.split(".")[0].split("-")[0], "neighbourhoods")] += size
    return {category: size / len(gallery) for category, size in sizes.items()}


def generate_item_fields(rows: int) -> dict[str, list]:
    return {
        "ids": [f"images/{row:012}.jpg" for row in range(rows)],
        "metadata": [{"camera": row % 8} for row in range(rows)],
    }


def measure_builder_bytes(directory: Path, rows: int = 50_000) -> float:
    """Return the peak bytes for each item of storing ids and metadata, which a build holds for all items."""
    vectors = np.ones((rows, 1), np.float32)
    tracemalloc.start()
    item_fields = generate_item_fields(rows)
    contents = prepare_contents(
        VectorFile(vectors, item_fields["ids"], item_fields["metadata"]), "l2", ignore_progress
    )
    with stage_generation(directory) as staged:
        StoredItems.save(staged, contents.ids, contents.metadata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / rows


def measure_shard_memory(cluster: Cluster, gallery: Gallery) -> np.ndarray:
    """Return the mean over the gallery's actors of the resident bytes: of the gallery's files, and in all."""
    generation, samples = gallery.get_snapshot().manifest.generation, []
    for actor in cluster.list_actors():
        maps = actor.memory_maps()
        if mapped := sum(mapping.rss for mapping in maps if generation in mapping.path):
            samples.append((mapped, sum(mapping.rss for mapping in maps)))
    return np.mean(samples, axis=0)


def measure_milliseconds(calls: list[Callable[[], object]]) -> float:
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def format_search_times(gallery: Gallery, queries: np.ndarray, batch: int) -> str:
    single = measure_milliseconds([partial(gallery.search, query) for query in queries[:100]])
    batches = np.array_split(queries, len(queries) // batch)
    batched = measure_milliseconds([partial(gallery.search_batch, part) for part in batches]) / batch
    return f"{single:12.3f}{batched:12.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32_000)
    parser.add_argument("--dimension", type=int, default=512)
    parser.add_argument("--shards", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    vectors = make_clustered_vectors(options.rows + 5 * options.batch, options.dimension, group_size=20)[0]
    vectors, queries = vectors[: options.rows], vectors[options.rows :]
    item_fields = generate_item_fields(options.rows) | {"k1": 20, "k2": 6}

    with tempfile.TemporaryDirectory() as temporary_directory, run_cluster() as cluster:
        start = time.perf_counter()
        unsharded = Gallery.build(vectors, Path(temporary_directory, "unsharded"), **item_fields)
        print(f"{options.rows:,} × {options.dimension}, {unsharded.info().index}")
        times = [f"{'one process':24}{time.perf_counter() - start:9.1f}"]
        times[0] += format_search_times(unsharded, queries, options.batch)
        memory = []
        for shards in options.shards:
            directory, start = Path(temporary_directory, str(shards)), time.perf_counter()
            local = Gallery.build(vectors, directory, shards=shards, ray=cluster.address, **item_fields)
            build_seconds = time.perf_counter() - start
            on_ray = Gallery.open(directory, ray=cluster.address, replicas=1)
            times.append(
                f"{f'{shards} shards, one process':33}{format_search_times(local, queries, options.batch)}"
            )
            ray_times = format_search_times(on_ray, queries, options.batch)
            times.append(f"{f'{shards} shards on Ray':24}{build_seconds:9.1f}{ray_times}")
            # An exact search reads every vector, which is the most that a shard can come to hold.
            on_ray.search(queries[0], exact=True)
            mapped, total = measure_shard_memory(cluster, on_ray) / MIB
            memory.append(f"{shards:6}{mapped:16.1f}{mapped * shards:16.1f}{total:16.1f}")
            on_ray.get_snapshot().stored_index.release()
            print(f"{shards} shards: {local.info().index}", flush=True)
        sizes = compute_bytes_per_item(local) | {
            "memory of the build": measure_builder_bytes(Path(temporary_directory, "items"))
        }

    print("\nBytes for each item:", ", ".join(f"{category} {size:.0f}" for category, size in sizes.items()))
    print("\nResident MiB of a shard's process")
    print(f"{'shards':>6}{'gallery files':>16}{'× shards':>16}{'in all':>16}")
    print(*memory, sep="\n")
    print(
        f"\nMedian ms for each query\n{'':24}{'build, s':>9}{'single':>12}{f'batch of {options.batch}':>12}"
    )
    print(*times, sep="\n")


if __name__ == "__main__":
    main()
