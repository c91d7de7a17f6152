"""The rows outside a filter that tell a job how far apart the gallery's objects are."""

import numpy as np

from nearkin.core import Rows
from nearkin.gallery.listing import sort_by_serial
from nearkin.gallery.snapshot import Snapshot
from nearkin.groups.neighbour_lists import LIST_WIDTH

_CONTEXT_SIZE = 32_768
"""About the number of rows outside a filter that are added to it."""


def add_context_rows(snapshot: Snapshot, rows: Rows) -> Rows:
    """Return `rows` and enough other rows to show how far apart the gallery's objects are.

    In a large gallery those are the neighbours of `rows` and of a seeded sample, which brings whole groups.
    """
    if snapshot.size <= max(_CONTEXT_SIZE, 2 * len(rows)):
        return sort_by_serial(snapshot, snapshot.live_rows)
    random, sample_size = np.random.default_rng(0), _CONTEXT_SIZE // LIST_WIDTH // 2
    samples = [random.permutation(candidates)[:sample_size] for candidates in (rows, snapshot.live_rows)]
    queries = snapshot.vector_store.get_vectors(np.concatenate(samples))
    neighbour_rows = snapshot.index.search(queries, 1, LIST_WIDTH - 1, snapshot.live_subset)["row"]
    return sort_by_serial(snapshot, np.union1d(rows, neighbour_rows[neighbour_rows >= 0]))
