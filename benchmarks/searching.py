"""Searches inside one Python process: nearkin against Qdrant Edge, zvec and SymphonyQG.

Every engine gets one NumPy vector at a time, in shuffled order, and returns ids and distances. nearkin has
its default settings, and also returns each hit's metadata. A peer has the fastest of its settings that agree
0.99 with exact search on these same queries. NEARKIN_PORTABLE_KERNELS=1 selects the Docker image's kernels.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import engines
from data import WORK_DIRECTORY, Dataset, create_parser, load_dataset
from embedded import Peer, QdrantEdge, Search, SymphonyQG, Zvec
from load import measure_medians, start_table
from nearkin import Gallery
from recall_tuning import compute_recall, find_min_ef, get_cached

BATCH_SIZE = 64
"""nearkin runs a batch of this size on one thread."""


@dataclass(frozen=True)
class Case:
    """One kind of search. Peers never re-rank."""

    name: str
    k: int = 10
    field: str | None = None
    rerank: str | None = "none"


CASES = (
    Case("Top 10, re-ranked", rerank=None),
    Case("Top 10"),
    Case("Top 100", k=100),
    Case("50% filter", field="half"),
    Case("5% filter", field="twentieth"),
)


def sample_queries(data: Dataset) -> np.ndarray:
    """Return the queries that are tuned and timed on: fewer for a large gallery, whose searches are slow."""
    return data.sample_queries(1000 if len(data.ids) <= 200_000 else 300)


def run_searches(search: Search, queries: Sequence[np.ndarray]) -> None:
    """Call `search` on each of `queries`, and discard the results."""
    deque(map(search, queries), maxlen=0)


def tune_peer(peer: Peer, data: Dataset, case: Case) -> tuple[Search, str]:
    """Return a peer's fastest search that reaches the target recall, and a note of its recall and ef."""
    queries = sample_queries(data)
    name = f"{peer.name}, {data.name}, {case.k}, {case.field}"
    get_true_rows = cache(partial(data.find_true_rows, queries, case.k, case.field))

    def measure_recall(variant: float, ef: int) -> float:
        search = peer.make_search(case.k, case.field, ef, variant)
        return compute_recall([peer.get_rows(search(query)) for query in queries], get_true_rows())

    settings = []
    for variant in peer.variants:
        find_ef = partial(find_min_ef, partial(measure_recall, variant), peer.get_min_ef(case.k, variant))
        ef = get_cached(f"{name}, {variant}", find_ef)
        if ef:
            settings.append((ef, variant))
    if not settings:
        raise SystemExit(f"{peer.name} reaches the target recall at no setting for {case.name}")
    searches = [peer.make_search(case.k, case.field, ef, variant) for ef, variant in settings]
    jobs = [partial(run_searches, search, queries[:200]) for search in searches]
    fastest = np.argmin(measure_medians(*jobs, rounds=3))
    ef, variant = settings[fastest]
    recall = get_cached(f"{name}, {variant}, at {ef}", partial(measure_recall, variant, ef))
    return searches[fastest], f"{recall:.3f}, ef {ef}"


def make_nearkin_search(data: Dataset, gallery: Gallery, case: Case) -> tuple[Search, str]:
    """Return nearkin's search, and a note of its agreement with the same search under `exact`."""
    options: dict[str, Any] = {"k": case.k, "rerank": case.rerank}
    if case.field:
        options["filter"] = {case.field: 0}
    queries = sample_queries(data)
    search = partial(gallery.search, **options)
    ids = [[hit.id for hit in search(query)] for query in queries]
    exact_ids = gallery.search_arrays(queries, exact=True, **options)[1].tolist()
    return search, f"{compute_recall(ids, exact_ids):.3f}"


def time_searches(
    searches: Sequence[Search], data: Dataset, rounds: int = 5, batch_size: int = 0
) -> np.ndarray:
    """Return each search's mean seconds per query in its median round. With `batch_size`, pass batches."""
    queries = sample_queries(data)
    arguments = (
        np.array_split(queries, range(batch_size, len(queries), batch_size)) if batch_size else [*queries]
    )
    jobs = [partial(run_searches, search, arguments) for search in searches]
    return np.array(measure_medians(*jobs, rounds=rounds)) / len(queries)


def compare(data: Dataset, gallery: Gallery, peers: Sequence[Peer], cases: Sequence[Case]) -> None:
    """Print each engine's microseconds with its recall, and nearkin's speed relative to the peers."""
    names = [f"{peer.name}, µs" for peer in peers]
    print_row = start_table("Search", "nearkin, µs", *names, f"Speed, to {peers[0].name}", "To the fastest")
    for case in cases:
        searches = [
            make_nearkin_search(data, gallery, case),
            *(tune_peer(peer, data, case) for peer in peers),
        ]
        times = time_searches([search for search, _ in searches], data)
        cells = (f"{1e6 * seconds:.0f} ({note})" for seconds, (_, note) in zip(times, searches, strict=True))
        print_row(case.name, *cells, f"{times[1] / times[0]:.2f}", f"{times[1:].min() / times[0]:.2f}")


def compare_arrays(data: Dataset, gallery: Gallery) -> None:
    """Print the speed of a plain `search_arrays` against SymphonyQG, on one thread."""
    peer_search, peer_note = tune_peer(SymphonyQG(data), data, CASES[1])
    note = make_nearkin_search(data, gallery, CASES[1])[1]
    searches: list[Callable[[np.ndarray], Any]] = [
        partial(gallery.search_arrays, k=10, rerank="none"),
        peer_search,
    ]
    print_row = start_table("Queries in a call", "`search_arrays`, µs", "SymphonyQG, µs", "Speed")
    for batch_size in (1, BATCH_SIZE):
        seconds, peer_seconds = time_searches(searches, data, batch_size=batch_size)
        cells = f"{1e6 * seconds:.1f} ({note})", f"{1e6 * peer_seconds:.1f} ({peer_note})"
        print_row(batch_size, *cells, f"{peer_seconds / seconds:.2f}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--cases", type=int, default=len(CASES), help="run only this many of the first cases")
    parser.add_argument("--reuse", action="store_true", help="open the gallery that the last run built")
    options = parser.parse_args()
    data = load_dataset(options)
    path = (
        WORK_DIRECTORY / f"{data.name}.gallery"
        if options.reuse
        else engines.build_gallery(data, fields=True)[0]
    )
    gallery = Gallery.open(path)
    print(f"{data.name}: {len(gallery):,} x {data.vectors.shape[1]}, {gallery.info().index}")
    if options.cases:
        compare(data, gallery, [QdrantEdge(data), Zvec(data)], CASES[: options.cases])
    compare_arrays(data, gallery)
    (seconds,) = time_searches([gallery.search_batch], data, batch_size=BATCH_SIZE)
    print(f"\n`search_batch`, re-ranked, {BATCH_SIZE} queries in a call: {1e6 * seconds:.0f} µs a query")


if __name__ == "__main__":
    main()
