"""Searches over the network: nearkin against Redis 8's vector sets, on the same cores.

Needs wrk, and redis-server on the PATH or in NEARKIN_BENCH_REDIS. Every request has a distinct query and
k = 10. nearkin has its defaults. Redis has the smallest EF that agrees 0.99 with exact search.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from data import WORK_DIRECTORY, create_parser, load_dataset
from engines import Engine, build_gallery, make_nearkin_engine
from load import LoadResult, serve_gallery, start_table
from recall_tuning import compute_recall
from redis_sets import VectorSet, serve_vector_sets

ROUND_COUNT = 3
BATCH_SIZE = 64
CONNECTION_COUNT = 16
PLAIN = {"method": "none"}


def measure_loads(servers: list[Engine | VectorSet], queries: np.ndarray, seconds: int) -> list[LoadResult]:
    """Return each engine's median round. The rounds are interleaved, so that noise affects all equally."""
    rounds = [
        [engine.run_load(queries, CONNECTION_COUNT, seconds) for engine in servers]
        for _ in range(ROUND_COUNT)
    ]
    return [
        sorted(loads, key=lambda load: load.rate)[ROUND_COUNT // 2] for loads in zip(*rounds, strict=True)
    ]


def save_chart(title: str, y_label: str, points: dict[str, tuple[float, float]], path: Path) -> None:
    """Save a chart of each engine's accuracy against its rate."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    plot = figure.subplots()
    by_level = sorted(points.items(), key=lambda point: (round(point[1][1]), point[1][0]))
    for index, (name, (rate, accuracy)) in enumerate(by_level):
        colour = "#0b6bcb" if name.startswith("nearkin") else "#777777"
        plot.scatter(rate, accuracy, s=70, color=colour)
        # Labels alternate between above and below, since adjacent points often have the same accuracy.
        offset = (0, 9 - 25 * (index % 2))
        plot.annotate(name, (rate, accuracy), offset, textcoords="offset points", ha="center", color=colour)
    plot.margins(x=0.22, y=0.2)
    plot.set(title=title, xlabel="searches a second", ylabel=y_label)
    plot.set_xticks([tick for tick in plot.get_xticks()[:-1] if tick >= 0])
    plot.spines[["top", "right"]].set_visible(False)
    plot.grid(alpha=0.25)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=3, help="of each round")
    parser.add_argument("--chart", type=Path, default=WORK_DIRECTORY / "chart.png")
    parser.add_argument("--every", type=int, default=1, help="measure accuracy on every Nth query only")
    options = parser.parse_args()
    full_data, subset = load_dataset(options), slice(None, None, options.every)
    data = replace(full_data, queries=full_data.queries[subset], query_ids=full_data.query_ids[subset])
    has_labels = bool(data.truth or not (options.vectors or options.fashion))
    gallery, _, _, info = build_gallery(data)
    print(f"{data.name}: {info['size']:,} x {info['dimension']}, {info['index']}, {info['rerank']}")
    with serve_gallery(gallery) as server, serve_vector_sets(data) as (threaded, unthreaded):
        exact_ids, exact_plain_ids = (
            make_nearkin_engine(server, batch_size=BATCH_SIZE, exact=True, rerank=rerank).search_ids(
                data.queries, 10
            )
            for rerank in (None, PLAIN)
        )
        servers = [
            (make_nearkin_engine(server), exact_ids),
            (make_nearkin_engine(server, f"nearkin, batches of {BATCH_SIZE}", BATCH_SIZE), exact_ids),
            (make_nearkin_engine(server, "nearkin, plain", rerank=PLAIN), exact_plain_ids),
            (threaded, exact_plain_ids),
            (unthreaded, exact_plain_ids),
        ]
        queries = full_data.sample_queries(len(full_data.queries))
        loads = measure_loads([engine for engine, _ in servers], queries, options.seconds)
        print_row = start_table("Server", "mAP@100", "Agreement", "Searches/s", "p99, ms", "Median alone, ms")
        points = {}
        for (engine, expected_ids), load in zip(servers, loads, strict=True):
            agreement = score = compute_recall(engine.search_ids(data.queries, 10), expected_ids)
            if has_labels:
                score = data.compute_map(engine.search_ids(data.queries, 100))
            single_connection = engine.run_load(queries, 1, 1)
            print_row(
                engine.name,
                f"{score:.2f}" if has_labels else "",
                f"{agreement:.3f}",
                f"{load.rate:,.0f}",
                f"{load.p99:.1f}",
                f"{single_connection.median:.2f}",
            )
            points[engine.name] = load.rate, score
    single, batched, _, default, nothread = (load.rate for load in loads)
    print(f"\nRe-ranked: {single / default:.2f}x Redis's default, {single / nothread:.2f}x NOTHREAD")
    print(f"Re-ranked in batches: {batched / nothread:.2f}x NOTHREAD")
    y_label = "mAP of the top 100" if has_labels else "agreement with exact search"
    save_chart(f"{data.name}, {len(data.ids):,} items", y_label, points, options.chart)


if __name__ == "__main__":
    main()
