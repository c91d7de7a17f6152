"""Seeded identities, and helpers to compare partitions."""

import numpy as np


def make_blobs(sizes, dimension=32, noise=0.3, seed=0):
    """Return shuffled vectors around one centre for each of `sizes`, and the label of each."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centres = random.normal(size=(len(sizes), dimension))
    return (centres[labels] + noise * random.normal(size=(len(labels), dimension))).astype(np.float32), labels


def make_partition(labels, ids=None):
    """Return the sets of ids that share a label. Ids default to row numbers."""
    ids = np.array([str(row) for row in range(len(labels))] if ids is None else ids)
    return {frozenset(ids[labels == label].tolist()) for label in np.unique(labels)}


def as_sets(groups):
    return {frozenset(ids) for ids in groups}


def load_market(data, split):
    """Return the vectors and the people of Market-1501's gallery or queries."""
    names = (data / f"market1501/{split}_ids.txt").read_text().split()
    return np.load(data / f"market1501/{split}.npy"), np.array([int(name.split("_")[0]) for name in names])


def make_metadata(labels, field="identity"):
    return [{field: label} for label in np.asarray(labels).tolist()]
