"""The Jaccard distances between the k-reciprocal encodings of some items, as a sparse matrix."""

from functools import partial

import numpy as np
from scipy.sparse import csr_matrix

from nearkin.compute.chunks import ChunkRunner
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, get_list, get_zeroed_buffer, set_entry
from nearkin.core import Floats, Offsets, ProgressCallback
from nearkin.groups.neighbour_lists import NeighbourLists
from nearkin.kernels import kernel
from nearkin.rerank.reciprocal.neighbourhoods import EncodingParameters, Neighbourhoods
from nearkin.rerank.reciprocal.steps import compute_jaccard_distances


def build_jaccard_matrix(
    neighbours: NeighbourLists, k1: int, k2: int, max_distance: float, progress: ProgressCallback
) -> csr_matrix:
    """Return the (items, items) matrix of all distances below 1 and up to `max_distance`.

    Zeros, such as the diagonal, are stored. Each row is sorted by distance, as scikit-learn expects.
    """
    item_count, runner = len(neighbours), ChunkRunner(progress)
    if not item_count:
        return csr_matrix((0, 0), dtype=np.float32)
    lists, items = RaggedArray.from_table(neighbours.table), np.arange(item_count, dtype=np.int32)
    parameters = EncodingParameters(k1, k2)
    index = Neighbourhoods.build(neighbours.vectors, lists, items, parameters, runner).inverted_index
    compare_chunk = partial(_compare_chunk, index.averaged, index.postings, max_distance, item_count)
    rows = runner.compute_lists("jaccard", "Comparing neighbourhoods", compare_chunk, item_count)
    del index, compare_chunk
    arrays = rows.items["value"].copy(), rows.items["row"].copy(), rows.offsets.copy()
    return csr_matrix(arrays, shape=(item_count, item_count))


def _compare_chunk(
    averaged: RaggedArray, postings: RaggedArray, max_distance: float, item_count: int, chunk: slice
) -> tuple[Offsets, Entries]:
    sums = get_zeroed_buffer(item_count)
    offsets, entries = _find_near_items(averaged, postings, chunk.start, chunk.stop, max_distance, sums)
    # The bits of a float that is not negative have the same order as its value.
    item_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return offsets, entries[np.argsort(item_indices << 32 | entries["value"].view(np.int32))]


@kernel
def _find_near_items(
    averaged: RaggedArray, postings: RaggedArray, start: int, stop: int, max_distance: float, sums: Floats
) -> tuple[Offsets, Entries]:
    """Return, for each item from `start` to `stop`, the items within `max_distance` and their distances."""
    offsets = np.zeros(stop - start + 1, np.int64)
    entries = np.empty(0, ENTRY)
    count = 0
    for item in range(start, stop):
        others = compute_jaccard_distances(get_list(averaged, item), postings, sums)
        if count + len(others) > len(entries):
            resized = np.empty(2 * (count + len(others)), ENTRY)
            for index in range(count):
                set_entry(resized, index, entries[index].row, entries[index].value)
            entries = resized
        for other in others:
            if other.row == item or other.value < 0:
                other.value = 0
            if other.value <= max_distance:
                set_entry(entries, count, other.row, other.value)
                count += 1
        offsets[item - start + 1] = count
    return offsets, entries[:count]
