"""Agreement of default searches with exact search, on queries that gallery rows do not resemble.

Unenrolled people need ids that start with a label and `_`, as in Market-1501. Exits with 1 on a miss.
"""

import sys
from collections.abc import Iterator

import numpy as np

from data import Dataset, create_parser, load_dataset
from load import start_table
from nearkin import Gallery
from recall_tuning import compute_recall

FRAME_COUNT = 12
_FRAME_NOISE = 0.1
"""The norm of the noise that each frame adds to a unit vector."""


def iterate_cases(data: Dataset) -> Iterator[tuple[str, float, Gallery, np.ndarray]]:
    """Yield each kind of query with its target, its gallery and its queries."""
    rng = np.random.default_rng(0)
    dimension = data.vectors.shape[1]
    full_gallery = Gallery.build(data.vectors)
    yield "Real queries", 0.99, full_gallery, data.queries
    yield (
        "Another domain (dimensions permuted)",
        0.95,
        full_gallery,
        data.queries[::4, rng.permutation(dimension)],
    )

    identities = np.array([id.split("_")[0] for id in data.ids])
    query_identities = np.array([id.split("_")[0] for id in data.query_ids])
    if np.isin(query_identities, identities).any():
        unenrolled = np.unique(query_identities)[::5]
        reduced_gallery = Gallery.build(data.vectors[~np.isin(identities, unenrolled)])
        yield (
            "People who are not in the gallery",
            0.99,
            reduced_gallery,
            data.queries[np.isin(query_identities, unenrolled)],
        )

    first_rows = np.unique(identities, return_index=True)[1][:1000]
    frames = data.vectors[first_rows].repeat(FRAME_COUNT, axis=0)
    frames += rng.normal(scale=_FRAME_NOISE / dimension**0.5, size=frames.shape)
    yield f"Video frames, {FRAME_COUNT} of each image", 0.99, Gallery.build(frames), data.queries


def main() -> None:
    data = load_dataset(create_parser(__doc__).parse_args())
    print_row = start_table("Queries", "Target", "Reported", "Plain", "Re-ranked")
    has_miss = False
    for name, target, gallery, queries in iterate_cases(data):
        recalls = []
        for rerank in ("none", None):
            approximate_lists, exact_lists = (
                [
                    [hit.id for hit in hits]
                    for hits in gallery.search_batch(queries, rerank=rerank, exact=exact)
                ]
                for exact in (False, True)
            )
            recalls.append(compute_recall(approximate_lists, exact_lists))
        print_row(name, target, *(f"{recall:.4f}" for recall in (gallery.info().recall, *recalls)))
        has_miss |= min(recalls) < target
    sys.exit(int(has_miss))


if __name__ == "__main__":
    main()
