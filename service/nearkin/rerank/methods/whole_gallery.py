"""The method `gallery`: k-reciprocal re-ranking of one query against the stored encoding."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from nearkin.core import Rows
from nearkin.rerank.method import KeepNearest, Settings
from nearkin.rerank.methods.k_reciprocal import (
    LAMBDA_GRID,
    SIZE_GRID,
    SMALL_LAMBDA_GRID,
    SMALL_SIZE_GRID,
    ExpandingKReciprocal,
)

if TYPE_CHECKING:
    from nearkin.compute.ragged import Entries
    from nearkin.rerank.corpus import Corpus
    from nearkin.rerank.queries import QueryBatch, Scores
    from nearkin.rerank.reciprocal.query_encoding import QueryEncoder


def get_default_steps(k1: int) -> Settings:
    """Return the settings in which a build departs from the paper, whose steps are the fields' defaults."""
    # In small groups, the most similar items are the nearest ones, which Eq. 11 has already used.
    return {"similarity": "cosine", "feedback": 2 if k1 >= 8 else 0, "keep_nearest": True, "guard": 0.16}


class GalleryMethod(ExpandingKReciprocal):
    """k-reciprocal encoding against the whole gallery, which the build has encoded."""

    name = "gallery"
    title = "k-reciprocal, whole gallery"
    display_order = 1
    uses_whole_gallery = True
    stored_settings = ("k1", "k2", "smooth")

    similarity: Annotated[
        Literal["jaccard", "cosine"], Field(description="How the encodings of query and item are compared.")
    ] = "jaccard"
    feedback: Annotated[
        int, Field(ge=0, le=20, description="Encode the query again from this many most similar items.")
    ] = 0
    keep_nearest: KeepNearest = False
    cameras: Annotated[
        bool, Field(description="Use the camera-aware encoding of a gallery that was built with cameras.")
    ] = False
    guard: Annotated[
        float, Field(ge=0, le=1, description="Lead over its own neighbours that keeps a near item on top.")
    ] = 0.0
    smooth: Annotated[
        int, Field(ge=0, le=20, description="First average every vector with this many of its nearest.")
    ] = 0

    @classmethod
    def list_tuning_settings(cls, wide: bool) -> Iterable[Settings]:
        """Try every size with every λ, and a few of those with one optional step changed."""

        def make_settings(k1: int, k2: int, lambda_: float) -> Settings:
            steps = {**get_default_steps(k1), "smooth": 0, "expand": "none"}
            return {"k1": k1, "k2": k2, "lambda": lambda_, **steps}

        for size, lambda_ in product(SIZE_GRID, LAMBDA_GRID):
            yield make_settings(*size, lambda_)
        for size, lambda_ in product(SMALL_SIZE_GRID, SMALL_LAMBDA_GRID):
            settings = make_settings(*size, lambda_)
            yield {**settings, "similarity": "jaccard"}
            yield {**settings, "feedback": 4}
            yield {**settings, "guard": 0.0}
            yield {**settings, "cameras": False}
            yield {**settings, "smooth": 2}
            yield {**settings, "smooth": 4}
            yield {**settings, "expand": "alpha_qe", "neighbours": settings["k2"], "alpha": 3.0}

    @property
    def required_neighbour_count(self) -> int:
        """The largest number that the encoding, the smoothing or the expansion reads."""
        return max(self.k1, self.smooth, super().required_neighbour_count)

    @property
    def changes_queries(self) -> bool:
        """Whether the query vectors are expanded or smoothed before they are encoded."""
        return self.expand != "none" or self.smooth > 0

    @property
    def keeps_plain_order(self) -> bool:
        """Whether only the distance from the unchanged query counts."""
        return self.lambda_ == 1 and not self.changes_queries

    def prepare(self, corpus: Corpus) -> None:
        """Load the gallery's encoding, which rejects settings that it was not built with."""
        self.get_encoder(corpus)

    def get_encoder(self, corpus: Corpus) -> QueryEncoder:
        """Return the object that scores queries against the encoding of `corpus` under these settings."""
        return corpus.get_cached(self, lambda: self._create_encoder(corpus))

    def score(self, queries: QueryBatch) -> Scores:
        """Encode each query against the gallery, and score the items that share a neighbour with it."""
        encoder = self.get_encoder(queries.corpus)
        queries = self._transform_queries(queries, encoder)
        nearest = queries.find_nearest(encoder.search_k, encoder.search_extra)
        return queries.attach_scores(encoder.score(queries.vectors, queries.details, nearest))

    def list_shared_neighbours(self, query: QueryBatch, rows: Rows) -> list[Entries] | None:
        """List the reciprocal neighbours that each of `rows` shares with one query. At λ = 1, none count."""
        if self.lambda_ == 1:
            return None
        encoder = self.get_encoder(query.corpus)
        query = self._transform_queries(query, encoder)
        nearest = query.find_nearest(encoder.search_k, encoder.search_extra)
        return encoder.list_shared_neighbours(query.vectors, query.details, nearest, rows)

    def _create_encoder(self, corpus: Corpus) -> QueryEncoder:
        from nearkin.rerank.reciprocal.neighbourhoods import EncodingParameters
        from nearkin.rerank.reciprocal.query_encoding import QueryEncoder, ScoringOptions

        parameters = EncodingParameters(self.k1, self.k2, self.smooth)
        options = ScoringOptions(
            self.lambda_ == 1, self.similarity == "cosine", self.feedback, self.guard, self.keep_nearest
        )
        return QueryEncoder(corpus.get_neighbourhoods(parameters, self.cameras), options, self.cameras)

    def _transform_queries(self, queries: QueryBatch, encoder: QueryEncoder) -> QueryBatch:
        """Apply `expand` and `smooth`. An item's smoothed vector is the stored one."""
        queries = self.expand_queries(queries)
        if not self.smooth:
            return queries
        from nearkin.rerank.reciprocal.smoothing import SmoothedIndex, smooth_vectors

        nearest_rows = queries.find_nearest(self.smooth)["row"][:, : self.smooth]
        vectors = smooth_vectors(queries.vector_store, queries.vectors, nearest_rows)
        rows, smoothed_store = queries.details["row"], encoder.vector_store
        vectors[rows >= 0] = smoothed_store.get_vectors(rows[rows >= 0])
        index = SmoothedIndex(smoothed_store, queries.index)
        return replace(queries, vector_store=smoothed_store, index=index, vectors=vectors)
