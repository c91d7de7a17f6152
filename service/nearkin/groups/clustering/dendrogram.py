"""Agglomerative clustering over a nearest-neighbour graph.

The linkage of two clusters is their mean squared distance (average linkage), less a bonus for the fraction
of the smaller one's neighbour links that lead to the other. No neighbourhood size enters it, so pairs and
groups of hundreds can lie side by side.

Merges are made in a fixed number of passes with a rising threshold, as in Monath et al., "Scalable
Hierarchical Agglomerative Clustering" (2021), so the time is linear in the number of edges.
"""

from typing import NamedTuple

import numpy as np

from nearkin.core import Doubles, Floats, Mask, Offsets, ProgressCallback, Rows
from nearkin.kernels import kernel, no_alloc_kernel, simd_kernel

NO_SEED = -1

_PASS_COUNT = 48
_EDGE_COLUMNS = np.array([*range(10), *range(10, 32, 3)])
"""The neighbour ranks that give candidate merges. The later ones lead out of bursts of similar frames."""
_VARIANCE_WEIGHT = 0.9
"""Average linkage is the centroids' squared distance plus both variances. This favours wide clusters."""


class Dendrogram(NamedTuple):
    """A forest in which the items are the first nodes, and each parent follows its children."""

    parents: Rows
    """(nodes,), with −1 for a root."""
    sizes: Rows
    """(nodes,): the number of items under each node."""
    births: Floats
    """(nodes,): the linkage at which a node was formed, which is −∞ for an item."""
    deaths: Floats
    """(nodes,): the linkage at which it was merged into its parent."""
    item_count: int


class _Clusters(NamedTuple):
    """The current clusters. Each is stored at the index of its root item."""

    roots: Rows
    """A union-find forest over the items."""
    centroids: Floats
    offsets: Floats
    """The term that a cluster adds to every linkage: its weighted variance, less its items' mean bias."""
    link_counts: Floats
    seeds: Rows
    nodes: Rows
    """Each cluster's node in the dendrogram."""


class _Edges(NamedTuple):
    """Candidate merges, one for each pair of adjacent clusters."""

    sources: Rows
    targets: Rows
    link_counts: Floats
    linkages: Floats


def build_dendrogram(
    vectors: Floats,
    neighbour_rows: Rows,
    biases: Floats,
    seeds: Rows,
    link_count: int,
    link_bonus: float,
    max_linkage: float,
    progress: ProgressCallback,
) -> Dendrogram:
    """Merge adjacent clusters in order of linkage, up to `max_linkage`.

    Args:
        vectors: (items, dimension). They are overwritten with centroids.
        neighbour_rows: (items, width), each item's nearest other items in order, padded with −1.
        biases: (items,). The mean bias of two items is subtracted from their squared distance.
        seeds: (items,). Clusters with different seeds are never merged. `NO_SEED` merges with any.
        link_count: the number of an item's nearest neighbours that count as links.
        link_bonus: what is subtracted from the linkage if all links of one cluster lead to the other.
        max_linkage: the squared distance of unrelated items, and the death of every root.
        progress: receives the number of passes made.
    """
    item_count = len(vectors)
    edges = _list_edges(neighbour_rows, link_count)
    link_counts = sum(np.bincount(ends, edges.link_counts, item_count) for ends in edges[:2])
    offsets: Floats = -biases / np.float32(2)
    items = np.arange(item_count, dtype=np.int32)
    clusters = _Clusters(
        items, vectors, offsets, np.asarray(link_counts, np.float32), seeds.copy(), items.copy()
    )
    parents, sizes = np.full(2 * item_count, -1, np.int32), np.ones(2 * item_count, np.int32)
    births = np.full(2 * item_count, -np.inf, np.float32)
    node_count, is_changed = item_count, np.ones(item_count, np.bool_)
    edges = _update_edges(clusters, edges, is_changed, link_bonus)
    thresholds = _list_thresholds(edges.linkages, max_linkage)
    for pass_index, threshold in enumerate(thresholds):
        progress("Merging clusters", pass_index, len(thresholds))
        candidates = np.flatnonzero(edges.linkages <= threshold)
        if len(candidates):
            order = candidates[np.argsort(edges.linkages[candidates], kind="stable")]
            node_count = _merge_clusters(
                clusters, edges, order, threshold, link_bonus, parents, sizes, births, node_count, is_changed
            )
            edges = _update_edges(clusters, edges, is_changed, link_bonus)
    progress("Merging clusters", len(thresholds), len(thresholds))
    parents, sizes, births = parents[:node_count], sizes[:node_count], births[:node_count]
    deaths = np.where(parents < 0, np.float32(max_linkage), births[parents])
    return Dendrogram(parents, sizes, births, deaths, item_count)


def _list_edges(neighbour_rows: Rows, link_count: int) -> _Edges:
    columns = _EDGE_COLUMNS[: np.searchsorted(_EDGE_COLUMNS, neighbour_rows.shape[1])]
    targets = neighbour_rows[:, columns]
    is_present = targets >= 0
    sources = np.broadcast_to(np.arange(len(targets), dtype=np.int32)[:, None], targets.shape)[is_present]
    link_counts = np.broadcast_to(np.float32(columns < link_count), targets.shape)[is_present]
    return _Edges(sources, targets[is_present], link_counts, np.empty(len(sources), np.float32))


def _list_thresholds(linkages: Floats, max_linkage: float) -> Doubles:
    finite_linkages = linkages[np.isfinite(linkages)]
    min_linkage = np.quantile(finite_linkages, 0.01) if len(finite_linkages) else max_linkage
    return np.linspace(min(min_linkage, max_linkage), max_linkage, _PASS_COUNT)


@no_alloc_kernel
def _find_root(roots: Rows, item: int) -> int:
    while roots[item] != item:
        roots[item] = roots[roots[item]]
        item = roots[item]
    return item


@simd_kernel
def _compute_squared_distance(first: Floats, second: Floats) -> float:
    total = np.float32(0)
    for axis in range(len(first)):
        total += (first[axis] - second[axis]) ** 2
    return float(total)


@no_alloc_kernel
def _compute_linkage(clusters: _Clusters, first: int, second: int, link_count: float, bonus: float) -> float:
    """Return the linkage of two clusters, which is infinite if their seeds differ."""
    first_seed, second_seed = clusters.seeds[first], clusters.seeds[second]
    if first_seed != second_seed and min(first_seed, second_seed) != NO_SEED:
        return np.inf
    link_fraction = link_count / min(clusters.link_counts[first], clusters.link_counts[second])
    distance = _compute_squared_distance(clusters.centroids[first], clusters.centroids[second])
    return float(distance + clusters.offsets[first] + clusters.offsets[second] - bonus * link_fraction)


@no_alloc_kernel
def _merge_clusters(
    clusters: _Clusters,
    edges: _Edges,
    order: Offsets,
    threshold: float,
    link_bonus: float,
    parents: Rows,
    sizes: Rows,
    births: Floats,
    node_count: int,
    is_changed: Mask,
) -> int:
    """Merge along the edges in `order` whose current linkage is within `threshold`. Return the node count."""
    for edge in order:
        first = _find_root(clusters.roots, edges.sources[edge])
        second = _find_root(clusters.roots, edges.targets[edge])
        if first == second:
            continue
        linkage = _compute_linkage(clusters, first, second, edges.link_counts[edge], link_bonus)
        if linkage > threshold:
            continue
        first_node, second_node = clusters.nodes[first], clusters.nodes[second]
        parents[first_node] = parents[second_node] = node_count
        sizes[node_count] = sizes[first_node] + sizes[second_node]
        births[node_count] = max(linkage, births[first_node], births[second_node])
        _absorb_cluster(clusters, first, second, sizes[second_node] / sizes[node_count])
        clusters.nodes[first], is_changed[first] = node_count, True
        node_count += 1
    return node_count


@no_alloc_kernel
def _absorb_cluster(clusters: _Clusters, first: int, second: int, fraction: float) -> None:
    """Add the cluster `second`, which has `fraction` of the items of both, to the cluster `first`."""
    centroid, other_centroid = clusters.centroids[first], clusters.centroids[second]
    added_variance = fraction * (1 - fraction) * _compute_squared_distance(centroid, other_centroid)
    for axis in range(len(centroid)):
        centroid[axis] += np.float32(fraction) * (other_centroid[axis] - centroid[axis])
    clusters.offsets[first] += fraction * (clusters.offsets[second] - clusters.offsets[first])
    clusters.offsets[first] += _VARIANCE_WEIGHT * added_variance
    clusters.link_counts[first] += clusters.link_counts[second]
    clusters.seeds[first] = max(clusters.seeds[first], clusters.seeds[second])
    clusters.roots[second] = first


@kernel
def _update_edges(clusters: _Clusters, edges: _Edges, is_changed: Mask, link_bonus: float) -> _Edges:
    """Combine the edges between the same two clusters, in place, and recompute those of changed clusters."""
    item_count, edge_count = len(clusters.roots), len(edges.sources)
    # The edges of changed clusters are chained by their lower end, and the others stay as they are.
    heads, successors = np.full(item_count, -1, np.int32), np.empty(edge_count, np.int32)
    for edge in range(edge_count):
        first = _find_root(clusters.roots, edges.sources[edge])
        second = _find_root(clusters.roots, edges.targets[edge])
        edges.sources[edge], edges.targets[edge] = min(first, second), max(first, second)
        if first != second and (is_changed[first] or is_changed[second]):
            successors[edge], heads[min(first, second)] = heads[min(first, second)], edge
    kept_edges = np.full(item_count, -1, np.int32)
    for source in range(item_count):
        edge = heads[source]
        while edge >= 0:
            kept_edge = kept_edges[edges.targets[edge]]
            if kept_edge >= 0 and edges.sources[kept_edge] == source:
                edges.link_counts[kept_edge] += edges.link_counts[edge]
                edges.targets[edge] = source
            else:
                kept_edges[edges.targets[edge]] = edge
            edge = successors[edge]
    count = 0
    for edge in range(edge_count):
        source, target, link_count = edges.sources[edge], edges.targets[edge], edges.link_counts[edge]
        if source != target:
            linkage = edges.linkages[edge]
            if is_changed[source] or is_changed[target]:
                linkage = np.float32(_compute_linkage(clusters, source, target, link_count, link_bonus))
            edges.sources[count], edges.targets[count] = source, target
            edges.link_counts[count], edges.linkages[count] = link_count, linkage
            count += 1
    for item in range(item_count):
        is_changed[item] = False
    return _Edges(
        edges.sources[:count], edges.targets[:count], edges.link_counts[:count], edges.linkages[:count]
    )
