"""The method `alpha_qe`: Radenović et al., TPAMI 2018."""

from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic import Field

from nearkin.rerank.method import Method, Neighbours, Settings

if TYPE_CHECKING:
    from nearkin.rerank.queries import QueryBatch, Scores

Alpha = Annotated[
    float, Field(ge=0, le=100, title="α", description="Exponent of the cosine that weighs a neighbour.")
]


class AlphaQE(Method):
    """α-weighted query expansion: search again from a weighted mean of the query and its nearest."""

    name = "alpha_qe"
    title = "α query expansion"
    display_order = 4

    neighbours: Neighbours = 6
    alpha: Alpha = 3.0

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Default `neighbours` to the gallery's k2, which suits the size of its groups."""
        return cls.model_validate({"neighbours": settings["k2"], **settings})

    @classmethod
    def list_tuning_settings(cls, wide: bool) -> Iterable[Settings]:
        """Try several values of `neighbours`, and if `wide` several of `alpha`."""
        grid = product((2, 5, 10, 25), (3.0,))
        if wide:
            grid = product((1, 2, 3, 4, 5, 7, 10, 15, 25, 50), (0.0, 1.0, 3.0, 5.0, 10.0))
        return [{"neighbours": neighbours, "alpha": alpha} for neighbours, alpha in grid]

    @property
    def required_neighbour_count(self) -> int:
        """The neighbours that are averaged with the query."""
        return self.neighbours

    def score(self, queries: QueryBatch) -> Scores:
        """Rank the gallery by its distance from each expanded query."""
        return self.expand_queries(queries).make_plain_scores()

    def expand_queries(self, queries: QueryBatch) -> QueryBatch:
        """Replace each query by the mean of itself and its nearest, weighted by cosine to the power α."""
        from nearkin.compute.vector_store import normalize_rows

        means = []
        for query, rows in zip(queries.vectors, queries.find_candidates(self.neighbours), strict=True):
            vectors = np.vstack([query, queries.vector_store.get_vectors(rows)])
            directions = normalize_rows(vectors)
            weights = np.clip(directions @ directions[0], 0, 1) ** np.float32(self.alpha)
            weights[0] = 1
            means.append(weights / weights.sum() @ vectors)
        return queries.with_vectors(np.array(means))
