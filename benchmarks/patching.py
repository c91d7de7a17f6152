"""Durable metadata patches against those of Qdrant Edge and Chroma, and searches during patches."""

import itertools
import json
import random
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import qdrant_edge as qdrant

import engines
from data import WORK_DIRECTORY, Dataset, create_parser, load_dataset
from load import serve_gallery, start_table
from nearkin import Gallery
from operations import run_with_periodic_step

BATCH_SIZE = 100
type PriceUpdater = Callable[[list[int], list[float]], object]
"""Gives rows new prices, and returns once that is on disk."""


def generate_fields(row: int) -> dict[str, object]:
    return {"price": row % 500 + 0.99, "brand": f"brand {row % 40}", "in_stock": row % 3 > 0}


def get_empty_directory(name: str) -> Path:
    shutil.rmtree(WORK_DIRECTORY / name, ignore_errors=True)
    return WORK_DIRECTORY / name


def build_gallery(data: Dataset) -> Gallery:
    metadata = [generate_fields(row) for row in range(len(data.ids))]
    return Gallery.build(
        data.vectors, get_empty_directory("patching.gallery"), ids=data.ids, metadata=metadata
    )


@contextmanager
def open_nearkin(data: Dataset) -> Iterator[PriceUpdater]:
    gallery = build_gallery(data)

    def update_prices(rows: list[int], prices: list[float]) -> None:
        gallery.patch([data.ids[row] for row in rows], [{"price": price} for price in prices])

    yield update_prices


@contextmanager
def open_qdrant_edge(data: Dataset, flush: bool = True) -> Iterator[PriceUpdater]:
    """It has no index on the price to maintain. Its updates reach the disk only at `flush`."""
    directory = get_empty_directory("patching.qdrant")
    directory.mkdir()
    config = qdrant.EdgeConfig(vectors=qdrant.EdgeVectorParams(data.vectors.shape[1], qdrant.Distance.Dot))
    shard = qdrant.EdgeShard.create(str(directory), config)
    for start in range(0, len(data.ids), 1000):
        vectors = enumerate(data.vectors[start : start + 1000].tolist(), start)
        points = [qdrant.Point(row, vector, generate_fields(row)) for row, vector in vectors]
        shard.update(qdrant.UpdateOperation.upsert_points(points))
    shard.flush()

    def update_prices(rows: list[int], prices: list[float]) -> None:
        for row, price in zip(rows, prices, strict=True):
            shard.update(qdrant.UpdateOperation.set_payload([row], {"price": price}))
        if flush:
            shard.flush()

    yield update_prices
    shard.close()


@contextmanager
def open_chroma(data: Dataset) -> Iterator[PriceUpdater]:
    """Each update is an SQLite transaction."""
    import chromadb

    settings = chromadb.Settings(anonymized_telemetry=False)
    client = chromadb.PersistentClient(str(get_empty_directory("patching.chroma")), settings)
    collection = client.create_collection("gallery", embedding_function=None)
    for start in range(0, len(data.ids), 1000):
        rows = range(start, min(start + 1000, len(data.ids)))
        part = slice(rows.start, rows.stop)
        collection.add(data.ids[part], data.vectors[part], [generate_fields(row) for row in rows])

    def update_prices(rows: list[int], prices: list[float]) -> None:
        collection.update([data.ids[row] for row in rows], metadatas=[{"price": price} for price in prices])

    yield update_prices


ENGINES = {
    "nearkin": open_nearkin,
    "qdrant": open_qdrant_edge,
    "qdrant-not-durable": lambda data: open_qdrant_edge(data, flush=False),
    "chroma": open_chroma,
}


def benchmark_patches(data: Dataset, names: list[str], rounds: int) -> None:
    """Each engine runs in this process, and gives every item a new price of its own, in a random order."""
    print_row = start_table("Engine", f"Prices a second, in batches of {BATCH_SIZE}")
    for name in names:
        generator, rates = random.Random(0), []
        with ENGINES[name](data) as update_prices:
            for _ in range(rounds):
                rows = generator.sample(range(len(data.ids)), len(data.ids))
                prices = [generator.randrange(100, 10**6) / 100 for _ in rows]
                start = time.perf_counter()
                for first in range(0, len(rows), BATCH_SIZE):
                    update_prices(rows[first : first + BATCH_SIZE], prices[first : first + BATCH_SIZE])
                rates.append(len(rows) / (time.perf_counter() - start))
        print_row(name, f"{median(rates):,.0f}")


def benchmark_searches_during_patches(data: Dataset, seconds: int, rounds: int) -> None:
    """Each patch is a request of its own, with one new price. Quiet and busy periods alternate."""
    generator = random.Random(0)
    patches = (
        {
            "items": [
                {"id": generator.choice(data.ids), "metadata": {"price": generator.randrange(50_000) / 100}}
            ]
        }
        for _ in itertools.count()
    )
    print_row = start_table("Searches", "Quiet, a second", "During patches", "Share", "Patches a second")
    with serve_gallery(build_gallery(data).path) as server:
        responses = server.send_requests("PATCH", "/items", (json.dumps(patch).encode() for patch in patches))
        for name, options in [("no filter", {}), ("on the price", {"filter": {"price": {"lt": 250}}})]:
            engine, quiet, busy, rates = engines.make_nearkin_engine(server, **options), [], [], []

            def measure_search_rate(engine: engines.Engine = engine) -> float:
                return engine.run_load(data.queries, 16, seconds).rate

            for _ in range(rounds):
                quiet.append(measure_search_rate())
                start = time.perf_counter()
                rate, done = run_with_periodic_step(measure_search_rate, lambda: next(responses), 0.01)
                busy.append(rate)
                rates.append(len(done) / (time.perf_counter() - start))
            share = median(busy) / median(quiet)
            print_row(
                name, f"{median(quiet):,.0f}", f"{median(busy):,.0f}", f"{share:.0%}", f"{median(rates):.0f}"
            )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=list(ENGINES))
    parser.add_argument(
        "--seconds", type=int, default=5, help="of each period of searches; 0 leaves them out"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    items = load_dataset(options)
    benchmark_patches(items, options.engines, options.rounds)
    if options.seconds:
        benchmark_searches_during_patches(items, options.seconds, options.rounds)
