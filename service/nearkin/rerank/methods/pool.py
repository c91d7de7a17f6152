"""The method `pool`: k-reciprocal re-ranking among a query's candidates."""

from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING, Any, Self

from nearkin.core import Rows
from nearkin.rerank.method import Settings
from nearkin.rerank.methods.k_reciprocal import (
    LAMBDA_GRID,
    SIZE_GRID,
    SMALL_LAMBDA_GRID,
    SMALL_SIZE_GRID,
    ExpandingKReciprocal,
)
from nearkin.rerank.scores import Blend

if TYPE_CHECKING:
    from nearkin.compute.ragged import Entries
    from nearkin.rerank.queries import QueryBatch, Scores
    from nearkin.rerank.reciprocal.pool_encoding import EncodedPool


class Pool(ExpandingKReciprocal):
    """k-reciprocal encoding of the query and its candidates alone. It needs no stored data."""

    name = "pool"
    title = "k-reciprocal, pool"
    display_order = 2

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Keep the setting `pool`, which an expansion shares and would otherwise reset."""
        pool_size = settings.get("pool", cls.get_defaults()["pool"])
        return super().from_settings(settings).model_copy(update={"pool": pool_size})

    @classmethod
    def list_tuning_settings(cls, wide: bool) -> Iterable[Settings]:
        """Try sizes and λ, in pools that hold more than two neighbourhoods."""
        grid = product(SMALL_SIZE_GRID, (100,), SMALL_LAMBDA_GRID)
        if wide:
            grid = product(SIZE_GRID[2::2], (100, 400), LAMBDA_GRID)
        for (k1, k2), pool, lambda_ in grid:
            if 2 * k1 < pool:
                yield {"k1": k1, "k2": k2, "lambda": lambda_, "pool": pool, "expand": "none"}

    def to_json(self) -> dict[str, Any]:
        """Return the settings, always including `pool`."""
        return {**super().to_json(), "pool": self.pool}

    @property
    def required_neighbour_count(self) -> int:
        """The larger of the pool and what the expansion reads."""
        return max(self.pool, super().required_neighbour_count)

    def get_blend(self) -> Blend:
        """Blend J and d̂ by λ within the pool (Eq. 12). Rows outside it follow, at 1 + d̂."""
        return Blend(1 - self.lambda_, self.lambda_, 1.0, 1.0)

    def score(self, queries: QueryBatch) -> Scores:
        """Encode each query with its pool, and give each candidate its Jaccard distance."""
        queries = self.expand_queries(queries)
        pools = queries.find_candidates(self.pool)
        scores, scales = [], []
        for index, pool in enumerate(pools):
            encoded = self._encode_pool(queries, index, pool)
            scores.append(encoded.jaccard)
            scales.append(encoded.scale)
        return queries.make_scores(pools, scores, scales=scales, ceiling=1.0)

    def list_shared_neighbours(self, query: QueryBatch, rows: Rows) -> list[Entries]:
        """List the reciprocal neighbours in the pool that each of `rows` shares with one query."""
        query = self.expand_queries(query)
        (pool,) = query.find_candidates(self.pool)
        return self._encode_pool(query, 0, pool).list_shared_neighbours(pool, rows)

    def _encode_pool(self, queries: QueryBatch, index: int, pool: Rows) -> EncodedPool:
        from nearkin.rerank.reciprocal.pool_encoding import encode_pool

        return encode_pool(queries.vector_store, queries.vectors[index], pool, self.k1, self.k2)
