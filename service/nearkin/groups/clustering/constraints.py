"""Clustering a gallery's rows under a filter, must-link groups and seeds."""

import numpy as np
from scipy.sparse import csr_array

from nearkin.compute.parallel import split_range
from nearkin.compute.vector_store import normalize_rows
from nearkin.core import ProgressCallback, Rows
from nearkin.errors import InputError
from nearkin.gallery.snapshot import Snapshot
from nearkin.groups.clustering.cluster_selection import compute_cluster_labels
from nearkin.groups.clustering.dendrogram import NO_SEED
from nearkin.groups.context_rows import add_context_rows
from nearkin.groups.identity_labels import read_field_labels
from nearkin.groups.neighbour_lists import (
    LIST_WIDTH,
    NeighbourLists,
    as_euclidean,
    find_euclidean_neighbours,
)
from nearkin.models.groups import ClusterBody


def cluster_rows(snapshot: Snapshot, rows: Rows, body: ClusterBody, progress: ProgressCallback) -> Rows:
    """Return a cluster label for each of the live `rows`."""
    context_rows = add_context_rows(snapshot, rows)
    row_items = np.empty(snapshot.row_count, np.int32)
    row_items[context_rows] = np.arange(len(context_rows))
    selected_items = row_items[rows]

    def read_codes(field: str | None) -> Rows:
        codes = np.full(len(context_rows), -1, np.int32)
        if field is not None:
            codes[selected_items] = read_field_labels(snapshot, field).codes[rows]
        return codes

    seeds = read_codes(body.seed_by)
    groups = _join_equal_codes(np.arange(len(context_rows), dtype=np.int32), read_codes(body.must_link_by))
    group_seeds = np.full(groups.max() + 1, NO_SEED, np.int32)
    np.maximum.at(group_seeds, groups, seeds)
    if len(conflicts := np.flatnonzero((seeds != NO_SEED) & (seeds != group_seeds[groups]))):
        raise InputError(
            f"the item {snapshot.get_id(int(context_rows[conflicts[0]]))!r} shares its {body.must_link_by!r} "
            f"with an item that has another {body.seed_by!r}, so must_link_by contradicts seed_by"
        )
    if body.must_link_by is None:
        neighbours = find_euclidean_neighbours(snapshot, snapshot.vector_store, context_rows, progress)
    else:
        neighbours = _find_mean_neighbours(snapshot, context_rows, groups, progress)
    keys = neighbours.find_equal_vectors().astype(np.int64) * (int(seeds.max()) + 2) + group_seeds
    _, first_groups, distinct_labels = np.unique(keys, return_index=True, return_inverse=True)
    neighbours = neighbours.select_distinct(distinct_labels.astype(np.int32), progress)
    labels = compute_cluster_labels(neighbours, group_seeds[first_groups], body.resolution, progress)
    return _join_equal_codes(labels[distinct_labels[groups]], seeds)[selected_items]


def _join_equal_codes(labels: Rows, codes: Rows) -> Rows:
    """Join the labels that have an item with the same code (not −1), and number the result without gaps.

    No label has two different codes.
    """
    label_codes = np.full(labels.max() + 1, -1, np.int64)
    np.maximum.at(label_codes, labels, codes)
    keys = np.where(label_codes[labels] >= 0, len(label_codes) + label_codes[labels], labels)
    return np.unique(keys, return_inverse=True)[1].astype(np.int32)


def _find_mean_neighbours(
    snapshot: Snapshot, rows: Rows, groups: Rows, progress: ProgressCallback
) -> NeighbourLists:
    """Find the neighbour lists among the mean vectors of the `groups` of `rows`."""
    vectors, group_sizes = as_euclidean(snapshot.vector_store), np.bincount(groups)
    means, order = np.zeros((len(group_sizes), vectors.dimension), np.float32), np.argsort(groups)
    for chunk in split_range(len(rows), 65_536):
        chunk_groups, first_group = groups[order[chunk]], groups[order[chunk.start]]
        indices = chunk_groups - first_group, np.arange(len(chunk_groups))
        weights = csr_array((np.float32(1 / group_sizes[chunk_groups]), indices))
        means[first_group : chunk_groups[-1] + 1] += weights @ vectors.get_vectors(rows[order[chunk]])
    if vectors.is_normalized:
        means = normalize_rows(means)
    return NeighbourLists.build(vectors.with_vectors(means), LIST_WIDTH, progress)
