"""The Python client against httpx: one search, and the time to import and connect."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

import httpx
import numpy as np

import engines
import nearkin
from data import create_parser, load_dataset
from load import measure_medians, serve_gallery, start_table

QUERY_COUNT = 100


def search_each(search: Callable[[np.ndarray], object], queries: np.ndarray) -> None:
    """Search for one query after another."""
    for query in queries:
        search(query)


def measure_search(url: str, queries: np.ndarray) -> None:
    """Time one search from an array to parsed hits. `httpx.post` sets up a client for each."""
    gallery, http_client = nearkin.connect(url), httpx.Client(base_url=url, trust_env=False)
    searches = {
        "`nearkin.connect`": gallery.search,
        "`httpx.Client.post`, a JSON list": lambda query: http_client.post(
            "/search", json={"vector": query.tolist()}
        ).json(),
        "`httpx.post`, a JSON list": lambda query: httpx.post(
            f"{url}/search", json={"vector": query.tolist()}, trust_env=False
        ).json(),
    }
    hits, *http_replies = (search(queries[0]) for search in searches.values())
    for reply in http_replies:
        assert [hit["id"] for hit in reply["hits"]] == [hit.id for hit in hits]
    print_row = start_table("One search", "ms")
    for name, seconds in zip(
        searches,
        measure_medians(*(partial(search_each, search, queries) for search in searches.values())),
        strict=True,
    ):
        print_row(name, f"{1000 * seconds / len(queries):.2f}")


def measure_startup(url: str) -> None:
    """Time a new process that imports nearkin and connects, including Python's own startup."""
    command = [sys.executable, "-c", f"import nearkin; nearkin.connect({url!r})"]
    (seconds,) = measure_medians(partial(subprocess.run, command, check=True))
    print(f"\nStarting Python, importing and connecting: {seconds:.2f} s")


if __name__ == "__main__":
    data = load_dataset(create_parser(__doc__).parse_args())
    with serve_gallery(engines.build_gallery(data)[0], "--workers", "1") as server:
        url = f"http://127.0.0.1:{server.port}"
        measure_search(url, data.queries[:QUERY_COUNT])
        measure_startup(url)
