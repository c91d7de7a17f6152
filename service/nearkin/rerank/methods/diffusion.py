"""The method `diffusion`: Iscen et al., CVPR 2017, solved for each item as by Yang et al., AAAI 2019."""

from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic import Field

from nearkin import limits
from nearkin.core import Doubles, Rows
from nearkin.rerank.method import KeepNearest, Method, Neighbours, Settings

if TYPE_CHECKING:
    from nearkin.compute.ragged import RaggedArray
    from nearkin.rerank.corpus import Corpus
    from nearkin.rerank.queries import QueryBatch, Scores


class Diffusion(Method):
    """Diffusion: spread the query's similarity along the graph of mutual neighbours. For large groups."""

    name = "diffusion"
    display_order = 6
    uses_whole_gallery = True

    neighbours: Neighbours = 20
    seeds: Annotated[int, Field(ge=1, le=20, description="Nearest items that diffusion starts from.")] = 5
    damping: Annotated[
        float, Field(gt=0, le=0.999, description="Share of its score that an item passes on: the papers' α.")
    ] = 0.99
    gamma: Annotated[
        float,
        Field(gt=0, le=20, title="γ", description="Exponent of the cosine that weighs an edge or a seed."),
    ] = 3.0
    reach: Annotated[int, Field(ge=1, le=limits.POOL, description="Maximum items that a seed scores.")] = 500
    keep_nearest: KeepNearest = False

    @classmethod
    def list_tuning_settings(cls, wide: bool) -> Iterable[Settings]:
        """Try graphs of several degrees, and if `wide` other values of `seeds` and `damping`."""
        grid: Iterable[tuple[int, int, float]] = [(20, 5, 0.99), (30, 5, 0.99)]
        if wide:
            grid = product((5, 10, 20, 30), (3, 10), (0.9, 0.99))
        return [{"neighbours": k, "seeds": seeds, "damping": damping} for k, seeds, damping in grid]

    @property
    def required_neighbour_count(self) -> int:
        """The larger of the graph's degree and the number of seeds."""
        return max(self.neighbours, self.seeds)

    def get_precomputation_key(self) -> Self:
        """Reset the settings that apply only to a query."""
        return self.model_copy(update={"seeds": 1, "keep_nearest": False})

    def precompute(self, corpus: Corpus, rows: Rows) -> RaggedArray:
        """Diffuse from each of `rows` separately."""
        from nearkin.rerank.random_walk import WalkParameters, diffuse_seeds

        return diffuse_seeds(
            corpus, rows, WalkParameters(self.neighbours, self.gamma, self.damping, self.reach)
        )

    def score(self, queries: QueryBatch) -> Scores:
        """Sum the diffusions from each query's seeds, weighted by their cosine to the power γ."""
        from nearkin.compute.vector_store import normalize_rows

        seed_lists = queries.find_candidates(self.seeds)
        distinct_seeds = np.unique(np.concatenate(seed_lists))
        columns = self.get_precomputed(queries.corpus, distinct_seeds)
        row_lists, score_lists = [], []
        for direction, seeds in zip(normalize_rows(queries.vectors), seed_lists, strict=True):
            cosines = (normalize_rows(queries.vector_store.get_vectors(seeds)) @ direction).astype(np.float64)
            seed_columns = columns.select_rows(np.searchsorted(distinct_seeds, seeds).astype(np.int32))
            rows, similarities = _sum_columns(seed_columns, np.clip(cosines, 0, 1) ** self.gamma)
            # Similarities span many orders of magnitude. ln(1 + 1 / f) keeps small ones apart in float32.
            scores = np.log1p(similarities) - np.log(similarities)
            if self.keep_nearest and len(seeds):
                is_other = rows != seeds[0]
                rows, scores = np.append(seeds[0], rows[is_other]), np.append(0.0, scores[is_other])
            row_lists.append(rows)
            score_lists.append(scores)
        return queries.make_scores(row_lists, score_lists)


def _sum_columns(columns: RaggedArray, weights: Doubles) -> tuple[Rows, Doubles]:
    """Return the rows at which the weighted sum of sparse `columns` is positive, and its values there."""
    rows, indexes = np.unique(columns.items["row"], return_inverse=True)
    terms = columns.items["value"] * weights.repeat(np.diff(columns.offsets))
    sums = np.bincount(indexes, terms).astype(np.float64)
    return rows[sums > 0], sums[sums > 0]
