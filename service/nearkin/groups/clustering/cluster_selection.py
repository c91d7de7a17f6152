"""Choosing clusters from a dendrogram, with a threshold that the dendrogram itself gives."""

import numpy as np
from scipy.special import ndtr

from nearkin.core import Doubles, Floats, ProgressCallback, Rows
from nearkin.groups.clustering.dendrogram import Dendrogram, build_dendrogram
from nearkin.groups.neighbour_lists import NeighbourLists
from nearkin.kernels import kernel
from nearkin.rerank.defaults import choose_defaults

# The constants were fitted on Market-1501, resampled to several size distributions and embedding qualities.
# The first three are fractions of the scale: the unrelated distance less the median nearest distance.
_LINK_BONUSES = (0.2, 0.3)
"""For skewed and for even group sizes. Links are ranks, which say less where group sizes differ."""
_THRESHOLD_DEVIATION = 0.08
_STEP_PER_DOUBLING = 0.06
"""How far the threshold falls when the resolution doubles."""
_INITIAL_POSITION = 0.4
"""Where the first threshold lies between the shortest nearest distances and the lower quartile of all."""
_THRESHOLD_POSITION = 0.64
"""Where the threshold lies between the clusters' median birth and the lower quartile of their deaths."""
_ITERATION_COUNT = 3
_CHANCE_EXPONENT = 8
"""Unrelated items are rarely closer than their upper quartile times (it / their 95th percentile) to this."""
_MIN_PERSISTENCE, _CHANCE_NEAREST_FRACTION = 0.4, 0.55
"""Without groups, a pair must be within the second fraction of the median nearest distance."""
_LINK_COUNTS = (16, 8)
_DENSITY_COUNT, _DENSITY_WEIGHT = 8, 0.9
_EXPLAINED_FRACTIONS = (0.5, 0.6)
"""Sizes go from even to skewed as they explain these fractions of the variance of neighbour distances."""


def compute_cluster_labels(
    neighbours: NeighbourLists, seeds: Rows, resolution: float, progress: ProgressCallback
) -> Rows:
    """Return a cluster label for each item. Items with different `seeds` (not −1) get different labels."""
    item_count = len(neighbours)
    if item_count < 3:
        return np.arange(item_count, dtype=np.int32)
    distances = neighbours.get_squared_distances(min(_DENSITY_COUNT, item_count - 1))
    short_nearest, median_nearest = np.quantile(distances[:, 0], (0.1, 0.5)).tolist()
    lower_quartile, unrelated, far = np.quantile(
        neighbours.sample_pair_distances(), (0.25, 0.75, 0.95)
    ).tolist()
    if not unrelated:
        return np.arange(item_count, dtype=np.int32)
    scale = max(unrelated - median_nearest, 0.01 * unrelated)
    mean_distances: Floats = np.minimum(distances, np.float32(far)).mean(axis=1, dtype=np.float32)
    deviation = _THRESHOLD_DEVIATION * scale
    initial_threshold = short_nearest + _INITIAL_POSITION * (lower_quartile - short_nearest)
    # With only a few large groups, the lower quartile of all distances lies within a group.
    initial_threshold = max(initial_threshold, median_nearest + deviation)
    # Where most items have no neighbour closer than chance, only the pairs that are closer form clusters.
    chance_distance = unrelated * (unrelated / far) ** _CHANCE_EXPONENT
    max_threshold = chance_distance if chance_distance < median_nearest else np.inf

    def fit_dendrogram(evenness: float) -> tuple[Dendrogram, float]:
        vectors, neighbour_rows = neighbours.copy_vectors(), neighbours.table["row"][:, 1:]
        biases = evenness * _DENSITY_WEIGHT * (mean_distances - np.median(mean_distances))
        link_count = round(np.interp(evenness, (0, 1), _LINK_COUNTS))
        link_bonus = scale * float(np.interp(evenness, (0, 1), _LINK_BONUSES))
        dendrogram = build_dendrogram(
            vectors, neighbour_rows, biases, seeds, link_count, link_bonus, unrelated, progress
        )
        return dendrogram, min(_refine_threshold(dendrogram, initial_threshold, deviation), max_threshold)

    dendrogram, threshold = fit_dendrogram(0.0)
    nodes = _select_clusters(dendrogram, threshold, deviation)
    if _are_chance_groups(neighbours, dendrogram, nodes, scale):
        threshold = min(threshold, _CHANCE_NEAREST_FRACTION * median_nearest)
    elif max_threshold == np.inf and (evenness := _estimate_evenness(mean_distances, nodes)):
        dendrogram, threshold = fit_dendrogram(evenness)
    threshold -= _STEP_PER_DOUBLING * scale * np.log2(resolution)
    return _select_clusters(dendrogram, threshold, deviation)


def _are_chance_groups(neighbours: NeighbourLists, dendrogram: Dendrogram, nodes: Rows, scale: float) -> bool:
    """Return whether the clusters `nodes` are neither well separated nor supported by shared neighbours.

    Real embeddings have look-alikes, which are closer than the bulk of unrelated pairs predicts.
    """
    group_nodes = nodes[nodes >= dendrogram.item_count]
    if not len(group_nodes):
        return False
    persistence = np.median(dendrogram.deaths[group_nodes] - dendrogram.births[group_nodes])
    return bool(
        persistence < _MIN_PERSISTENCE * scale and choose_defaults(neighbours.table)[0]["lambda"] == 1
    )


def _estimate_evenness(mean_distances: Floats, labels: Rows) -> float:
    """Return how far, from 0 to 1, an item's distance from its neighbours is noise that should be discounted.

    An item can be far from its neighbours because its image is poor, which should not count against a merge,
    or because its group is small, which should. Cluster sizes explain the distances only in the second case.
    """
    log_sizes = np.log(np.bincount(labels)[labels])
    if not np.ptp(log_sizes) or not np.ptp(mean_distances):
        return 0.0
    explained_fraction = np.corrcoef(log_sizes, mean_distances)[0, 1] ** 2
    return float(np.interp(explained_fraction, _EXPLAINED_FRACTIONS, (1, 0)))


def _refine_threshold(dendrogram: Dendrogram, threshold: float, deviation: float) -> float:
    """Move `threshold` between the linkages at which its clusters form and those at which they merge."""
    for _ in range(_ITERATION_COUNT):
        nodes = _select_clusters(dendrogram, threshold, deviation)
        group_nodes = nodes[nodes >= dendrogram.item_count]
        birth = float(np.median(dendrogram.births[group_nodes])) if len(group_nodes) else threshold
        death = float(np.quantile(dendrogram.deaths[nodes], 0.25))
        threshold = birth + _THRESHOLD_POSITION * (death - birth)
    return threshold


def _select_clusters(dendrogram: Dendrogram, threshold: float, deviation: float) -> Rows:
    """Return each item's node in the partition that agrees best with a cut at an uncertain threshold.

    The threshold is normally distributed. A node is a cluster if the threshold lies between its birth and
    its death, so a well-separated node is chosen even where it is wider or tighter than most.
    """
    below_death = ndtr((dendrogram.deaths - np.float64(threshold)) / deviation)
    below_birth = ndtr((dendrogram.births - np.float64(threshold)) / deviation)
    scores = dendrogram.sizes * (below_death - below_birth)
    return _maximize_score(dendrogram.parents, scores, dendrogram.item_count)[: dendrogram.item_count]


@kernel
def _maximize_score(parents: Rows, scores: Doubles, item_count: int) -> Rows:
    """Choose the disjoint nodes with the highest total score, and return each node's chosen ancestor."""
    child_scores = np.zeros(len(parents))
    for node in range(len(parents)):
        if parents[node] >= 0:
            child_scores[parents[node]] += max(scores[node], child_scores[node])
    chosen_nodes = np.full(len(parents), -1, np.int32)
    for node in range(len(parents) - 1, -1, -1):
        if parents[node] >= 0 and chosen_nodes[parents[node]] >= 0:
            chosen_nodes[node] = chosen_nodes[parents[node]]
        elif node < item_count or scores[node] > child_scores[node]:
            chosen_nodes[node] = node
    return chosen_nodes
