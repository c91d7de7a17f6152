"""Cohesion: how much an item's neighbours overlap with each other, at each list length, on a sample."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.ragged import Entries, as_readonly
from nearkin.core import Doubles, Rows
from nearkin.kernels import kernel

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _ROWS_PER_SAMPLE = 2000, 50_000, 16
_BACKGROUND_COHESION = 0.12
"""Below this cohesion an item's neighbours are mostly unrelated, as in high-dimensional noise."""
_FOREGROUND_MARGIN = 0.15
"""How far above the median an item's cohesion must be to count as foreground against such a background."""
_MIN_FOREGROUND_SIZE = 30


@dataclass(frozen=True)
class Cohesion:
    """Curves averaged over a set of items. Element k of a curve is for lists of the k nearest."""

    shared: Doubles
    """Among the pairs of an item's k nearest, the fraction in which one lists the other. From k = 2."""
    error: Doubles
    """The standard error of `shared`, with each unordered pair as one trial."""
    mutual: Doubles
    """The fraction of an item's k nearest that have it among their own. From k = 1."""
    gallery_fraction: float
    """The fraction of the gallery that these items represent."""


def measure_cohesion(table: Entries, depth: int) -> list[Cohesion]:
    """Measure the whole gallery, and also its foreground if most items are background, like distractors."""
    size = len(table)
    sample_size = min(size, max(_MIN_SAMPLE_SIZE, min(size // _ROWS_PER_SAMPLE, _MAX_SAMPLE_SIZE)))
    sample = np.sort(np.random.default_rng(0).choice(size, sample_size, replace=False)).astype(np.int32)
    links, back_links = _count_links(as_readonly(table), sample, depth)
    k = np.arange(depth + 1)
    pair_counts = np.maximum(k * (k - 1), 1)

    def average_curves(items: NDArray[np.intp] | slice) -> Cohesion:
        item_links = links[items]
        shared = item_links.mean(axis=0).cumsum() / pair_counts
        error = np.sqrt(np.abs(shared * (1 - shared)) / (len(item_links) * pair_counts / 2))
        mutual = back_links[items].mean(axis=0).cumsum() / np.maximum(k, 1)
        return Cohesion(shared, error, mutual, len(item_links) / sample_size)

    # The foreground is selected at the longest list length, which does not bias where a curve peaks.
    item_cohesions = links.sum(axis=1) / pair_counts[-1]
    median = float(np.median(item_cohesions))
    foreground = np.flatnonzero(item_cohesions > median + _FOREGROUND_MARGIN)
    if median >= _BACKGROUND_COHESION or len(foreground) < _MIN_FOREGROUND_SIZE:
        return [average_curves(slice(None))]
    return [average_curves(slice(None)), average_curves(foreground)]


@kernel
def _count_links(table: Entries, sample: Rows, depth: int) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    """Return two (sample, depth + 1) counts: links among an item's neighbours, and from them to the item.

    Each link is counted at the shortest list length that contains it.
    """
    links = np.zeros((len(sample), depth + 1), np.int16)
    back_links = np.zeros((len(sample), depth + 1), np.int16)
    # The last element is for the padding, row −1.
    ranks = np.empty(len(table) + 1, np.int16)
    for row in range(len(ranks)):
        ranks[row] = depth + 1
    for i in range(len(sample)):
        neighbour_list = table[sample[i]]
        for rank in range(depth + 1):
            ranks[neighbour_list[rank].row] = rank
        ranks[-1] = depth + 1
        for rank in range(1, depth + 1):
            if neighbour_list[rank].row < 0:
                break
            second_hop = table[neighbour_list[rank].row]
            for hop_rank in range(1, depth + 1):
                target_rank = ranks[second_hop[hop_rank].row]
                if target_rank == 0:
                    back_links[i, max(rank, hop_rank)] += 1
                elif target_rank <= depth:
                    links[i, max(rank, hop_rank, target_rank)] += 1
        for rank in range(depth + 1):
            ranks[neighbour_list[rank].row] = depth + 1
    return links, back_links
