"""A batch of queries as a re-ranking method sees it: vectors, and their nearest items on request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.ragged import ENTRY, Entries, make_entries, set_entry
from nearkin.compute.vector_store import VectorStore, normalize_rows
from nearkin.core import Doubles, Floats, Rows
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset, strip_padding
from nearkin.kernels import internal_kernel, no_alloc_kernel
from nearkin.rerank.corpus import Corpus
from nearkin.rerank.reciprocal.camera_encoding import NO_CAMERA
from nearkin.rerank.reciprocal.steps import NO_ROW
from nearkin.rerank.scores import ScoredRows

QUERY_DETAILS = np.dtype(
    [
        ("row", np.int32),  # NO_ROW unless the query is an item.
        ("camera", np.int32),
        ("vector_scale", np.float64),  # The factor by which `ip` scaled the query's vector down.
        ("number", np.int32),  # The query's index among all queries of an evaluation.
        ("item_count", np.int32),  # How many of the first excluded rows are views of the query.
    ]
)
_DEFAULT_DETAILS = np.array([(NO_ROW, NO_CAMERA, 1.0, 0, 0)], QUERY_DETAILS).tobytes()


@dataclass(slots=True)
class Timing:
    """The seconds that a batch of queries has spent searching the index."""

    first_stage: float = 0.0


@dataclass(slots=True, eq=False)
class QueryBatch:
    """One or more prepared queries against a corpus."""

    corpus: Corpus
    vector_store: VectorStore
    """The vectors that are searched: those of `corpus`, unless a method has replaced them."""
    index: NeighbourIndex
    vectors: Floats
    """(queries, dimension)."""
    details: NDArray[np.void]
    """(queries,) of `QUERY_DETAILS`."""
    excluded_rows: Rows
    """(queries, any): the rows that each query is made of, which are excluded from its hits."""
    exact: bool = False
    timing: Timing = field(default_factory=Timing)
    _nearest: dict[RowSubset | None, tuple[int, Entries]] = field(default_factory=dict, init=False)

    @classmethod
    def from_vectors(cls, corpus: Corpus, vectors: Floats) -> Self:
        """Create queries from prepared vectors. Under `ip`, those too long are scaled down in place."""
        vector_store, details = corpus.vector_store, _create_details(len(vectors))
        if not (vector_store.is_normalized or vector_store.is_l2):
            details["vector_scale"] = limit_norms(vector_store, vectors)
        return cls(
            corpus, vector_store, corpus.index, vectors, details, np.empty((len(vectors), 0), np.int32)
        )

    @classmethod
    def from_rows(cls, corpus: Corpus, rows: Rows) -> Self:
        """Create queries from items of the gallery."""
        details = _create_details(len(rows))
        details["row"], details["item_count"] = rows, 1
        vectors = corpus.vector_store.get_vectors(rows)
        return cls(corpus, corpus.vector_store, corpus.index, vectors, details, rows[:, None].copy())

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def is_exact(self) -> bool:
        """Whether `find_nearest` scans all vectors."""
        return self.exact or self.index.is_exact

    def concatenate(self, others: Sequence[QueryBatch]) -> Self:
        """Return these queries followed by `others`. All must exclude the same number of rows."""
        batches: list[QueryBatch] = [self, *others]
        # `np.concatenate` is slow for many small structured arrays, because it promotes their fields.
        details = bytearray().join([batch.details.tobytes() for batch in batches])
        return replace(
            self,
            vectors=np.concatenate([batch.vectors for batch in batches]),
            details=np.frombuffer(details, QUERY_DETAILS),
            excluded_rows=np.concatenate([batch.excluded_rows for batch in batches]),
        )

    def select(self, indexes: slice | NDArray[np.intp]) -> Self:
        """Return the queries at `indexes`, with the nearest items that have been found for them."""
        batch = replace(
            self,
            vectors=self.vectors[indexes],
            details=self.details[indexes],
            excluded_rows=self.excluded_rows[indexes],
        )
        batch._nearest = {subset: (k, table[indexes]) for subset, (k, table) in self._nearest.items()}
        return batch

    def with_vectors(self, vectors: Floats | Doubles) -> Self:
        """Return the same queries with other vectors. An item's stored encoding no longer applies to them."""
        prepared = vectors.astype(np.float32)
        if self.vector_store.is_normalized:
            prepared = normalize_rows(prepared)
        limit_norms(self.vector_store, prepared)
        details = self.details.copy()
        details["row"] = NO_ROW
        return replace(self, vectors=prepared, details=details)

    def find_nearest(self, k: int, extra: int = 0, subset: RowSubset | None = None) -> Entries:
        """Find each query's `k` nearest rows of `subset`, and `extra` more at no further cost.

        Returns a table of (row, raw distance) with at least `k + extra` columns, nearest first and padded
        with row −1. By default all live rows are searched.
        """
        subset = subset or self.corpus.live_subset
        cached = self._nearest.get(subset)
        if cached and cached[0] >= k and cached[1].shape[1] >= k + extra:
            return cached[1]
        if not k + extra:
            return np.empty((len(self), 0), ENTRY)
        start_time = time.perf_counter()
        table = self._search(k, extra, subset)
        self.timing.first_stage += time.perf_counter() - start_time
        self._nearest[subset] = table.shape[1] if self.is_exact else k, table
        return table

    def find_candidates(self, k: int) -> list[Rows]:
        """Return the rows of each query's `k` nearest items, or of all items if there are fewer."""
        return [strip_padding(nearest)["row"][:k].copy() for nearest in self.find_nearest(k)]

    def make_scores(
        self,
        rows: Sequence[Rows],
        scores: Sequence[Floats | Doubles],
        *,
        scales: Sequence[float] | None = None,
        ceiling: float | None = None,
    ) -> Scores:
        """Create a method's result from each query's scored rows.

        Args:
            rows: for each query, distinct live rows.
            scores: the method's own distance for each of those rows. Lower is better.
            scales: for each query, the divisor that turns d into d̂. By default 1.
            ceiling: the score of all other rows. By default, each query's largest score.
        """
        offsets = np.cumsum([0, *map(len, rows)])
        entries = make_entries(np.concatenate(rows), np.concatenate(scores))
        if ceiling is None:
            ceilings = np.array([np.float32(part.max()) if len(part) else 0.0 for part in scores], np.float64)
        else:
            ceilings = np.full(len(self), ceiling)
        divisors = np.ones(len(self)) if scales is None else np.array(scales, np.float64)
        return Scores(self, ScoredRows(offsets, entries, divisors, ceilings))

    def make_plain_scores(self) -> Scores:
        """Create the result of a method that scores no row, and at most changes the query vectors."""
        return Scores(self, _create_empty_scored_rows(len(self.vectors)))

    def attach_scores(self, scored_rows: ScoredRows) -> Scores:
        """Create a method's result from arrays that a kernel has filled."""
        return Scores(self, scored_rows)

    def _search(self, k: int, extra: int, subset: RowSubset | None) -> Entries:
        excluded_count = self.excluded_rows.shape[1]
        table = self.index.search(self.vectors, *widen_search(k, extra, excluded_count), subset, self.exact)
        if not excluded_count:
            return table
        _remove_excluded_rows(table, self.excluded_rows)
        return table[:, : k + extra].copy()


class Scores(NamedTuple):
    """The result of `Method.score`."""

    queries: QueryBatch
    """The queries after any expansion by the method. The distances d are measured from their vectors."""
    rows: ScoredRows

    def select_query(self, index: int) -> Scores:
        """Return the scores of the query at `index`."""
        one, (offsets, entries, scales, ceilings) = slice(index, index + 1), self.rows
        rows = ScoredRows(offsets[index : index + 2], entries, scales[one], ceilings[one])
        return Scores(self.queries.select(one), rows)


def widen_search(k: int, extra: int, excluded_count: int) -> tuple[int, int]:
    """Return the `k` and `extra` of an index search that leaves `k + extra` rows after the exclusions."""
    if not excluded_count:
        return k, extra
    # A single excluded row does not justify the higher cost of a larger k.
    return k + excluded_count - 1, extra + 1


@internal_kernel
def remove_rows(nearest: Entries, rows: Rows) -> None:
    """Remove the entries of `rows` from `nearest`, and pad its end with row −1."""
    count = 0
    for entry in nearest:
        is_kept = True
        for row in rows:
            is_kept &= entry.row != row
        set_entry(nearest, count, entry.row, entry.value)
        count += is_kept
    for index in range(count, len(nearest)):
        set_entry(nearest, index, -1, np.inf)


@no_alloc_kernel
def _remove_excluded_rows(table: Entries, excluded_rows: Rows) -> None:
    for i in range(len(table)):
        remove_rows(table[i], excluded_rows[i])


def _create_details(query_count: int) -> NDArray[np.void]:
    # Repeating bytes is several times as fast as repeating a structured array, which is copied by field.
    return np.frombuffer(bytearray(_DEFAULT_DETAILS * query_count), QUERY_DETAILS)


def limit_norms(vector_store: VectorStore, vectors: Floats) -> list[float]:
    """Under `ip`, scale each vector down to the largest norm among the items. Return the factors."""
    factors = [vector_store.compute_query_scale(vector) for vector in vectors]
    vectors *= np.array(factors, np.float32)[:, None]
    return factors


@lru_cache(maxsize=64)
def _create_empty_scored_rows(query_count: int) -> ScoredRows:
    offsets = np.zeros(query_count + 1, np.int64)
    return ScoredRows(offsets, np.empty(0, ENTRY), np.ones(query_count), np.zeros(query_count))
