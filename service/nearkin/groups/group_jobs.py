"""The jobs over all items of a gallery, or all that match a filter: clusters, duplicates and distances."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scipy.sparse import csr_matrix

from nearkin.core import ProgressCallback, Rows
from nearkin.errors import InputError
from nearkin.gallery.listing import find_matching_rows, sort_by_serial
from nearkin.gallery.snapshot import Snapshot
from nearkin.groups.clustering.agreement import score_clusters
from nearkin.groups.clustering.constraints import cluster_rows
from nearkin.groups.duplicates import find_duplicate_groups
from nearkin.groups.identity_labels import read_field_labels, read_labels
from nearkin.groups.jaccard_matrix import build_jaccard_matrix
from nearkin.groups.neighbour_lists import find_neighbours
from nearkin.models.groups import ClusterBody, Clustering, Duplicates, DuplicatesBody, JaccardOptions
from nearkin.rerank.defaults import choose_k2


def cluster_items(snapshot: Snapshot, body: ClusterBody, progress: ProgressCallback) -> Clustering:
    """Put every item into one cluster, and score the clusters if items have labels."""
    labels = None if body.by is None else read_field_labels(snapshot, body.by)
    # The clusters do not depend on the labels, so an ambiguous default field only means no scores.
    with suppress(InputError):
        labels = labels or read_labels(snapshot, None)
    rows = _select_rows(snapshot, body.filter)
    if not len(rows):
        return Clustering([])
    clusters = cluster_rows(snapshot, rows, body, progress)
    id_lists: dict[int, list[str]] = {}
    for row, cluster in zip(rows.tolist(), clusters.tolist(), strict=True):
        id_lists.setdefault(cluster, []).append(snapshot.get_id(row))
    scores = None if labels is None else score_clusters(clusters, labels.codes[rows], labels.field)
    return Clustering(sorted(id_lists.values(), key=len, reverse=True), scores)


def find_duplicates(
    snapshot: Snapshot, directory: Path, body: DuplicatesBody, progress: ProgressCallback
) -> Duplicates:
    """Group the items that have an exact or a near copy. `directory` is the gallery's."""
    rows = _select_rows(snapshot, body.filter)
    if not len(rows):
        return Duplicates([])
    return find_duplicate_groups(snapshot, directory, rows, body.max_distance, progress)


def compute_jaccard_distances(
    snapshot: Snapshot, options: JaccardOptions, progress: ProgressCallback
) -> csr_matrix:
    """Return the items' Jaccard distances, with each row sorted by distance."""
    k1, k2, _ = snapshot.neighbourhoods.parameters
    if options.k1 is not None and options.k1 != k1:
        k1, k2 = options.k1, choose_k2(options.k1)
    if options.k2 is not None:
        k2 = options.k2
    if k2 > k1:
        raise InputError(f"k2 is {k2} and k1 is {k1}; k2 can be at most k1")
    neighbours = find_neighbours(snapshot, _select_rows(snapshot, options.filter), k1, progress)
    return build_jaccard_matrix(neighbours, k1, k2, options.max_distance, progress)


def _select_rows(snapshot: Snapshot, conditions: Mapping[str, Any] | None) -> Rows:
    """Return the live rows that match `conditions`, in the order in which the gallery lists its items."""
    return sort_by_serial(snapshot, find_matching_rows(snapshot, conditions or None))
