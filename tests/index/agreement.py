"""Comparing a gallery's default searches with exact ones."""

import numpy as np


def compute_agreement(hit_lists, expected_lists):
    """Return the mean fraction of the expected ids that each list of the same length contains."""
    assert [*map(len, hit_lists)] == [*map(len, expected_lists)]
    return np.mean(
        [
            len({hit.id for hit in hits} & {hit.id for hit in expected}) / len(expected)
            for hits, expected in zip(hit_lists, expected_lists, strict=True)
        ]
    )


def measure_agreement(gallery, queries, **options):
    return compute_agreement(
        gallery.search_batch(queries, **options), gallery.search_batch(queries, exact=True, **options)
    )
