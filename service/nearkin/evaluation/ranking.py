"""Exact ranks in the whole gallery, for many queries and settings, from the methods that serve searches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.parallel import map_in_threads, split_for_threads, split_range
from nearkin.compute.ragged import get_zeroed_buffer
from nearkin.core import Doubles, Floats, Mask, Offsets, ProgressCallback, Rows, ignore_progress
from nearkin.evaluation.metrics import Integers
from nearkin.gallery.snapshot import Snapshot
from nearkin.rerank.method import Method
from nearkin.rerank.offline import DenseQueryBatch, OfflineCorpus
from nearkin.rerank.rank_counts import blend_matrix, count_ranks
from nearkin.rerank.reciprocal.camera_encoding import get_camera_code
from nearkin.rerank.scores import ScoredRows
from nearkin.rerank.settings import RerankLike

_MAX_CHUNK_DISTANCES = 80_000_000
_MAX_CHUNK_QUERIES = 1024
_MIN_THREAD_DISTANCES = 8_000_000

type _ScoreConsumer = Callable[[slice, int, Floats, ScoredRows], None]
"""Takes a range of queries, the index of a method, those queries' raw distances, and their scores."""


class GalleryRanker(ABC):
    """The ranking of a whole gallery for each of some queries, under each of several settings."""

    query_count: int
    setting_count: int
    chunk_size: int
    """The number of queries whose distances to all rows are held in memory at a time."""

    @abstractmethod
    def compute_ranks(self, start: int, stop: int, offsets: Offsets, targets: Rows) -> NDArray[np.int32]:
        """Return (settings, targets) 0-based ranks. Query `start + i` has the targets from `offsets[i]`."""

    @abstractmethod
    def compute_distances(self, start: int, stop: int) -> Floats:
        """Return the (settings, queries, rows) final distances. Excluded rows are at infinity."""

    def iter_distances(self, start: int, stop: int) -> Iterator[tuple[int, Floats]]:
        """Yield the first query and the `compute_distances` of each chunk of queries."""
        for chunk in split_range(stop - start, max(1, self.chunk_size // self.setting_count)):
            yield start + chunk.start, self.compute_distances(start + chunk.start, start + chunk.stop)

    def find_nearest_pairs(self, count: int) -> list[tuple[Integers, Integers, Doubles]]:
        """Return the queries, rows and final distances of the `count` nearest pairs, for each setting."""
        nearest = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))] * self.setting_count
        for start, matrices in self.iter_distances(0, self.query_count):
            for setting, matrix in enumerate(matrices):
                queries, rows, distances = nearest[setting]
                # No pair beyond the count-th nearest so far can enter, which keeps the selection small.
                sample = distances if len(distances) == count else matrix.ravel()[: 4 * count]
                limit = np.partition(sample, count - 1)[count - 1] if len(sample) >= count else np.inf
                new_queries, new_rows = np.nonzero(matrix <= np.float32(min(limit, np.finfo(np.float32).max)))
                queries, rows = np.append(queries, start + new_queries), np.append(rows, new_rows)
                distances = np.append(distances, matrix[new_queries, new_rows])
                kept = np.argpartition(distances, count)[:count] if len(distances) > count else slice(None)
                nearest[setting] = queries[kept], rows[kept], distances[kept]
        return nearest


class Ranker(GalleryRanker):
    """Ranks by exact distances, with the methods that serve searches."""

    def __init__(
        self,
        snapshot: Snapshot,
        queries: NDArray[Any],
        settings: Sequence[RerankLike],
        *,
        is_prepared: bool = False,
        hidden: Mask | None = None,
        cameras: Sequence[object] | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        """Prepare the queries, and the encodings that `settings` need beyond the stored one.

        Args:
            snapshot: the gallery.
            queries: vectors, or rows of the gallery, each of which is excluded from its own ranking.
            settings: the re-ranking settings to rank under.
            is_prepared: the vectors are already in the space of `snapshot.vector_store`.
            hidden: rows that every ranking excludes. They stay in the neighbourhoods.
            cameras: each query's camera as the items' metadata would name it, or None.
            progress: called for each encoding that is built.
        """
        self._methods = [snapshot.resolve_method(rerank) for rerank in settings]
        is_by_row = queries.ndim == 1
        if is_by_row:
            queries = queries.astype(np.int32)
        elif not is_prepared:
            queries = snapshot.prepare_queries(queries)
        corpus = OfflineCorpus(
            snapshot.corpus, queries, self._methods, progress, has_changes=snapshot.change_count > 0
        )
        create_batch: Any = DenseQueryBatch.from_rows if is_by_row else DenseQueryBatch.from_vectors
        self._queries: DenseQueryBatch = create_batch(corpus, queries)
        self._queries.details["number"] = np.arange(len(queries))
        if cameras is not None:
            self._queries.details["camera"] = [get_camera_code(camera) for camera in cameras]
        if hidden is not None:
            self._queries.hidden_rows = np.flatnonzero(hidden).astype(np.int32)
        for done_count, method in enumerate(self._methods, 1):
            method.prepare(corpus)
            progress("Encoding", done_count, len(self._methods))
        self.chunk_size = max(1, min(_MAX_CHUNK_QUERIES, _MAX_CHUNK_DISTANCES // max(snapshot.row_count, 1)))
        self.query_count, self.setting_count = len(queries), len(self._methods)

    def compute_ranks(self, start: int, stop: int, offsets: Offsets, targets: Rows) -> NDArray[np.int32]:
        """Count the rows that precede each target, without sorting any ranking."""
        ranks = np.empty((len(self._methods), len(targets)), np.int32)
        targets, offsets = np.array(targets, np.int32), np.array(offsets, np.int64)
        vector_store = self._queries.vector_store

        def fill_ranks(part: slice, index: int, matrix: Floats, scored_rows: ScoredRows) -> None:
            def count_some(some: slice) -> None:
                bounds = slice(some.start, some.stop + 1)
                count_ranks(
                    matrix[some],
                    scored_rows._replace(
                        offsets=scored_rows.offsets[bounds],
                        scales=scored_rows.scales[some],
                        ceilings=scored_rows.ceilings[some],
                    ),
                    self._methods[index].get_blend(),
                    vector_store.distance_offset,
                    offsets[part.start :][bounds],
                    targets,
                    get_zeroed_buffer(vector_store.row_count),
                    ranks[index],
                )

            # A few queries are scored as one part, to share one matrix product, but are counted in threads.
            min_size = max(1, _MIN_THREAD_DISTANCES // vector_store.row_count)
            map_in_threads(count_some, split_for_threads(len(matrix), len(matrix), min_size))

        self._score_queries(start, stop, fill_ranks)
        return ranks

    def compute_distances(self, start: int, stop: int) -> Floats:
        """Blend each method's scores into the raw distances."""
        vector_store = self._queries.vector_store
        distances = np.empty((len(self._methods), stop - start, vector_store.row_count), np.float32)

        def fill_distances(part: slice, index: int, matrix: Floats, scored_rows: ScoredRows) -> None:
            blend = self._methods[index].get_blend()
            blend_matrix(matrix, scored_rows, blend, vector_store.distance_offset, distances[index, part])

        self._score_queries(start, stop, fill_distances)
        return distances

    @cached_property
    def _scoring_groups(self) -> list[tuple[Method, list[int]]]:
        """The indexes of the methods that share their scores, by descending number of neighbours."""
        groups: dict[Method, list[int]] = {}
        for index, method in enumerate(self._methods):
            groups.setdefault(method.get_scoring_key(), []).append(index)
        return sorted(groups.items(), key=lambda group: -group[0].required_neighbour_count)

    def _score_queries(self, start: int, stop: int, consume: _ScoreConsumer) -> None:
        """Score the queries from `start` to `stop` in threads. `consume` gets ranges relative to `start`."""

        def score_part(part: slice) -> None:
            queries = self._queries.select(slice(start + part.start, start + part.stop))
            for method, indexes in self._scoring_groups:
                scores = method.score(queries)
                assert isinstance(scores.queries, DenseQueryBatch)
                for index in indexes:
                    consume(part, index, scores.queries.get_raw_distances(), scores.rows)

        for chunk in split_range(stop - start, self.chunk_size):
            parts = split_for_threads(chunk.stop - chunk.start, 256, 80)
            map_in_threads(
                score_part, [slice(chunk.start + part.start, chunk.start + part.stop) for part in parts]
            )
