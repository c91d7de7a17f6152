"""The method `superglobal`: Shao et al., ICCV 2023, with the steps of the authors' code."""

from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from nearkin.core import Doubles, Floats, Rows
from nearkin.rerank.method import Method, Neighbours, PoolSize, Settings

if TYPE_CHECKING:
    from nearkin.compute.vector_store import VectorStore
    from nearkin.rerank.queries import QueryBatch, Scores

Beta = Annotated[
    float, Field(ge=0, le=10, title="β", description="Weight of a neighbour in a refined candidate.")
]
_MIN_TOTAL_WEIGHT = 1e-3


class SuperGlobal(Method):
    """SuperGlobal: refine each candidate by its neighbours, and score it against an expanded query."""

    name = "superglobal"
    title = "SuperGlobal"
    display_order = 5

    pool: PoolSize = 400
    neighbours: Neighbours = 9
    beta: Beta = 0.15

    @classmethod
    def list_tuning_settings(cls, wide: bool) -> Iterable[Settings]:
        """Try several values of `pool` and `neighbours`, and if `wide` several of `beta`."""
        grid: Iterable[tuple[int, int, float]] = [(100, 3, 0.15), (100, 9, 0.15), (400, 9, 0.15)]
        if wide:
            grid = product((100, 400), (1, 2, 3, 5, 7, 9, 15), (0.15, 0.5, 1.0, 2.0))
        return [{"pool": pool, "neighbours": neighbours, "beta": beta} for pool, neighbours, beta in grid]

    @property
    def required_neighbour_count(self) -> int:
        """The size of the pool."""
        return self.pool

    def score(self, queries: QueryBatch) -> Scores:
        """Score each query's candidates by their distances after refinement."""
        pools = queries.find_candidates(self.pool)
        pairs = zip(queries.vectors, pools, strict=True)
        return queries.make_scores(
            pools, [self._rerank_pool(queries.vector_store, *pair)[0] for pair in pairs]
        )

    def expand_queries(self, queries: QueryBatch) -> QueryBatch:
        """Replace each query by the mean of itself and its expansion."""
        pairs = zip(queries.vectors, queries.find_candidates(self.pool), strict=True)
        expansions = np.array([self._rerank_pool(queries.vector_store, *pair)[1] for pair in pairs])
        return queries.with_vectors((queries.vectors + expansions) / 2)

    def _rerank_pool(self, vector_store: VectorStore, query: Floats, pool: Rows) -> tuple[Doubles, Floats]:
        """Return the distance of each candidate, and the query's expansion.

        The expansion is the element-wise maximum of the best `neighbours` + 1 refined candidates. A distance
        is the mean of a refined candidate's distances to the query and to the expansion. Neither vector is
        normalised, so it can be negative.
        """
        from nearkin.compute.vector_store import compute_entries

        if not len(pool):
            return np.empty(0), query
        refined = vector_store.with_vectors(
            self._refine_candidates(vector_store, vector_store.get_vectors(pool))
        )
        indexes = np.arange(len(pool), dtype=np.int32)
        to_query = compute_entries(refined, query, indexes)["value"].astype(np.float64)
        best = np.argsort(to_query, kind="stable")[: self.neighbours + 1]
        expansion = refined.base[best].max(axis=0)
        to_expansion = compute_entries(refined, expansion, indexes)["value"]
        return vector_store.distance_offset + (to_query + to_expansion) / 2, expansion

    def _refine_candidates(self, vector_store: VectorStore, candidates: Floats) -> Floats:
        """Average each candidate with its nearest among the others, weighted by β times their cosine."""
        from nearkin.compute.top_k import select_smallest
        from nearkin.compute.vector_store import compute_pairwise_raw_distances, normalize_rows

        distances = compute_pairwise_raw_distances(candidates, vector_store.is_l2)
        if vector_store.is_normalized:
            cosines = -distances
        else:
            cosines = -compute_pairwise_raw_distances(normalize_rows(candidates), False)
        np.fill_diagonal(distances, -np.inf)
        nearest = select_smallest(distances, min(self.neighbours + 1, len(candidates)))["row"]
        weights = np.zeros_like(distances)
        np.put_along_axis(weights, nearest, self.beta * np.take_along_axis(cosines, nearest, 1), 1)
        np.fill_diagonal(weights, 1)
        totals = weights.sum(axis=1, keepdims=True)
        # Neighbours with negative cosines can cancel a candidate's own weight.
        means = weights @ candidates / np.maximum(totals, _MIN_TOTAL_WEIGHT)
        refined: Floats = np.where(totals < _MIN_TOTAL_WEIGHT, candidates, means)
        return refined
