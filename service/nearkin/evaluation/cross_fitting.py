"""Scoring a gallery that has a whitening, such that no query is ranked with a map that was fitted on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, Mask, Offsets, Rows
from nearkin.evaluation.metrics import Integers, compute_offsets, get_segment_ids
from nearkin.evaluation.ranking import GalleryRanker, Ranker
from nearkin.gallery.replay import encode_all_rows
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.whitening import TrainingSet, Whitening, learn_whitening
from nearkin.index.flat import FlatIndex

FOLD_COUNT = 5
_MAX_COPY_COUNT = 8
_MAX_COPY_DISTANCE = 1e-4
"""Between whitened unit vectors. It covers rounding to float16, and embedding an image a second time."""


class TrainingItems:
    """The items that a snapshot's whitening was fitted on and that are still live."""

    def __init__(self, snapshot: Snapshot, whitening: Whitening) -> None:
        self._snapshot = snapshot
        self._rows, self._training_set = _find_training_rows(snapshot, whitening, snapshot.live_rows)
        self.are_complete = len(self._rows) == len(whitening.training_set.serials)
        """False if some were deleted. A query could be one of those, so the stored map must not rank it."""

    def __len__(self) -> int:
        return len(self._rows)

    def mark_copies(self, vectors: Floats) -> Mask:
        """Return which of the training items are copies of any of `vectors`, which are whitened."""
        snapshot = self._snapshot
        nearest = snapshot.index.search(vectors, _MAX_COPY_COUNT, 0, snapshot.live_subset)
        is_copy = nearest["value"] + snapshot.vector_store.distance_offset <= _MAX_COPY_DISTANCE
        return self.mark_rows(nearest["row"][is_copy])

    def mark_rows(self, rows: Rows) -> Mask:
        """Return which of the training items are among `rows`."""
        return np.isin(self._rows, rows)

    def refit_without(self, is_held_out: Mask) -> Whitening | None:
        """Return the whitening of the other training items, or None if fewer than two remain."""
        if self.are_complete and not is_held_out.any():
            return self._snapshot.whitening
        rows = self._rows[~is_held_out]
        if len(rows) < 2:
            return None
        return learn_whitening(self._snapshot.raw_vectors, rows, self._training_set.select(~is_held_out))


def replace_whitening(snapshot: Snapshot, whitening: Whitening | None) -> Snapshot:
    """Return the same rows under another whitening, encoded in memory and searched by a scan."""
    if whitening is snapshot.whitening:
        return snapshot
    all_rows = slice(0, snapshot.row_count)
    vectors = snapshot.raw_vectors.get_vectors(all_rows)
    store = VectorStore.from_array(whitening.apply(vectors) if whitening else vectors, snapshot.metric)
    unencoded = replace(
        snapshot,
        whitening=whitening,
        unwhitened_store=snapshot.raw_vectors,
        vector_store=store,
        stored_index=FlatIndex(store, all_rows),
        precomputed=None,
    )
    return replace(unencoded, neighbourhoods=encode_all_rows(unencoded, snapshot.neighbourhoods.cameras))


def transfer_whitening(source: Snapshot, whitening: Whitening, rows: Rows, subset: Snapshot) -> Snapshot:
    """Fit the whitening of `source` again on its `rows`, and apply it to `subset`, a gallery of those."""
    training_rows, training_set = _find_training_rows(source, whitening, rows)
    if len(training_rows) < 2:
        return subset
    subset_rows = rows.searchsorted(training_rows).astype(np.int32)
    training_set = replace(training_set, serials=subset.catalogue.get_serials(subset_rows))
    return replace_whitening(subset, learn_whitening(subset.raw_vectors, subset_rows, training_set))


def _find_training_rows(snapshot: Snapshot, whitening: Whitening, rows: Rows) -> tuple[Rows, TrainingSet]:
    """Return those of the ascending `rows` that `whitening` was fitted on, with their training set."""
    training_set = whitening.training_set
    _, row_indices, training_indices = np.intersect1d(
        snapshot.catalogue.get_serials(rows), training_set.serials, return_indices=True
    )
    order = row_indices.argsort()
    return rows[row_indices[order]], training_set.select(training_indices[order])


def split_folds(
    training_items: TrainingItems, query_count: int, mark_seen_items: Callable[[Integers], Mask]
) -> list[tuple[Integers, Whitening | None]]:
    """Split queries into folds, each with a whitening that was fitted without its queries.

    `mark_seen_items` takes the indexes of queries, and returns which training items are those queries.
    """
    queries = np.arange(query_count)
    is_seen = mark_seen_items(queries)
    if np.count_nonzero(is_seen) * FOLD_COUNT <= len(training_items):
        return [(queries, training_items.refit_without(is_seen))]
    # A seeded shuffle keeps the folds from following the order of the classes.
    shuffled = np.random.default_rng(0).permutation(query_count)
    folds = (np.sort(shuffled[fold::FOLD_COUNT]) for fold in range(min(FOLD_COUNT, query_count)))
    return [(fold, training_items.refit_without(mark_seen_items(fold))) for fold in folds]


class FoldRanker(GalleryRanker):
    """Ranks queries that are spread over several rankers."""

    def __init__(self, folds: Sequence[Integers], rankers: Sequence[Ranker]) -> None:
        """`folds` has the ascending indexes of each ranker's queries."""
        self.folds, self.rankers = folds, rankers
        self.query_count = sum(map(len, folds))
        self.setting_count, self.chunk_size = rankers[0].setting_count, rankers[0].chunk_size

    def compute_ranks(self, start: int, stop: int, offsets: Offsets, targets: Rows) -> NDArray[np.int32]:
        """Return the (settings, targets) ranks of the targets of the queries from `start` to `stop`."""
        ranks = np.empty((self.setting_count, len(targets)), np.int32)
        target_counts, target_queries = np.diff(offsets), start + get_segment_ids(offsets)
        for fold, ranker in zip(self.folds, self.rankers, strict=True):
            first, last = fold.searchsorted([start, stop]).tolist()
            is_in_fold = np.isin(target_queries, fold[first:last])
            fold_offsets = compute_offsets(target_counts[fold[first:last] - start])
            ranks[:, is_in_fold] = ranker.compute_ranks(first, last, fold_offsets, targets[is_in_fold])
        return ranks

    def compute_distances(self, start: int, stop: int) -> Floats:
        """Return the (settings, queries, rows) final distances of the queries from `start` to `stop`."""
        bounds = [fold.searchsorted([start, stop]).tolist() for fold in self.folds]
        parts = [ranker.compute_distances(*bound) for ranker, bound in zip(self.rankers, bounds, strict=True)]
        queries = np.concatenate(
            [fold[slice(*bound)] for fold, bound in zip(self.folds, bounds, strict=True)]
        )
        return np.concatenate(parts, axis=1).take(queries.argsort(), axis=1)
