"""Agreement of clusters with labels: pairwise and BCubed precision, recall and F (Amigó et al., 2009)."""

import numpy as np

from nearkin.core import Rows
from nearkin.models.groups import ClusterScores, FScore


def score_clusters(clusters: Rows, labels: Rows, by: str) -> ClusterScores | None:
    """Score the `clusters` of the items that have a label (not −1). Return None if no item has one."""
    clusters, labels = clusters[labels >= 0], labels[labels >= 0]
    if not len(labels):
        return None
    cells = np.unique(clusters.astype(np.int64) * (int(labels.max()) + 1) + labels, return_inverse=True)[1]
    # For each item, the number of items that share its cluster, its label, and both, itself included.
    cluster_sizes, label_sizes, cell_sizes = (
        np.bincount(codes)[codes] for codes in (clusters, labels, cells)
    )
    correct_pair_count = int((cell_sizes - 1).sum())
    pairwise = _compute_f_score(
        _divide_pair_counts(correct_pair_count, int((cluster_sizes - 1).sum())),
        _divide_pair_counts(correct_pair_count, int((label_sizes - 1).sum())),
    )
    bcubed = _compute_f_score(
        float(np.mean(cell_sizes / cluster_sizes)), float(np.mean(cell_sizes / label_sizes))
    )
    return ClusterScores(by, len(labels), len(np.unique(labels)), pairwise, bcubed)


def _divide_pair_counts(correct_count: int, total_count: int) -> float:
    """Return the fraction of correct pairs, which is 1 if there are no pairs."""
    return correct_count / total_count if total_count else 1.0


def _compute_f_score(precision: float, recall: float) -> FScore:
    if not precision + recall:
        return FScore(0.0, 0.0, 0.0)
    return FScore(precision, recall, 2 * precision * recall / (precision + recall))
