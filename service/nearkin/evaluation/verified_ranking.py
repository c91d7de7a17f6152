"""Rankings whose first hits are reordered by geometric verification, as in a search by image."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from nearkin.core import Floats, Offsets, ProgressCallback, Rows
from nearkin.embed.geometric_matching import GeometricMatch
from nearkin.evaluation.metrics import compute_offsets
from nearkin.evaluation.ranking import GalleryRanker
from nearkin.gallery.search.verification import discount_distances

type RowMatcher = Callable[[int, Rows], Sequence[GeometricMatch]]
"""Returns the matches of a query, by its index, with some rows."""


class VerifyingRanker(GalleryRanker):
    """Reorders the first hits of another ranker. All other rows keep their ranks."""

    def __init__(
        self,
        ranker: GalleryRanker,
        verified_counts: Sequence[int],
        match_rows: RowMatcher,
        progress: ProgressCallback,
    ) -> None:
        """`verified_counts` has the number of hits to verify under each setting of `ranker`."""
        self._ranker, self._verified_counts = ranker, verified_counts
        self._match_rows, self._progress = match_rows, progress
        self.query_count, self.setting_count = ranker.query_count, ranker.setting_count
        self.chunk_size = max(1, ranker.chunk_size // ranker.setting_count)

    def compute_ranks(self, start: int, stop: int, offsets: Offsets, targets: Rows) -> NDArray[np.int32]:
        """Give the verified hits the same set of ranks that they had, in their new order."""
        ranks = self._ranker.compute_ranks(start, stop, offsets, targets)
        for setting, matrix in enumerate(self._ranker.compute_distances(start, stop)):
            if not self._verified_counts[setting]:
                continue
            hits = [
                self._verify_hits(start + index, setting, distances)[0]
                for index, distances in enumerate(matrix)
            ]
            hit_offsets = compute_offsets([*map(len, hits)])
            hit_ranks = self._ranker.compute_ranks(start, stop, hit_offsets, np.concatenate(hits))[setting]
            for index, rows in enumerate(hits):
                new_ranks = np.sort(hit_ranks[hit_offsets[index] : hit_offsets[index + 1]])
                entries = slice(offsets[index], offsets[index + 1])
                _, target_indexes, hit_indexes = np.intersect1d(targets[entries], rows, return_indices=True)
                ranks[setting, entries][target_indexes] = new_ranks[hit_indexes]
        return ranks

    def compute_distances(self, start: int, stop: int) -> Floats:
        """Discount the distances of the verified hits."""
        matrices = self._ranker.compute_distances(start, stop)
        for setting in np.flatnonzero(self._verified_counts).tolist():
            for query, distances in enumerate(matrices[setting], start):
                rows, new_distances = self._verify_hits(query, setting, distances)
                distances[rows] = new_distances
        return matrices

    def _verify_hits(self, query: int, setting: int, distances: Floats) -> tuple[Rows, Floats]:
        """Return the first hits of one query in their verified order, with their discounted distances."""
        count = min(self._verified_counts[setting], int((distances < np.inf).sum()))
        rows = np.sort(np.argpartition(distances, count - 1)[:count]).astype(np.int32)
        rows = rows[np.argsort(distances[rows], kind="stable")]
        new_distances = discount_distances(distances[rows].astype(np.float64), self._match_rows(query, rows))
        self._progress("Verifying", query + 1, self.query_count)
        order = np.argsort(new_distances, kind="stable")
        return rows[order], new_distances[order].astype(np.float32)
