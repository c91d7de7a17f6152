"""The method `joint`: k-reciprocal re-ranking of all queries at once."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nearkin.rerank.method import Settings
from nearkin.rerank.methods.k_reciprocal import KReciprocal

if TYPE_CHECKING:
    from nearkin.rerank.corpus import Corpus
    from nearkin.rerank.queries import QueryBatch, Scores


class Joint(KReciprocal):
    """k-reciprocal encoding of the gallery and all queries as one set, as in the paper's experiments."""

    name = "joint"
    title = "k-reciprocal, joint"
    display_order = 3
    uses_whole_gallery = True
    needs_all_queries = True

    @classmethod
    def list_tuning_settings(cls, wide: bool) -> Iterable[Settings]:
        """Return no settings, because a search cannot use this method."""
        return []

    def prepare(self, corpus: Corpus) -> None:
        """Encode the gallery and all queries, which requires an `OfflineCorpus`."""
        corpus.get_joint_encoding(self.k1, self.k2)

    def score(self, queries: QueryBatch) -> Scores:
        """Score the items that share a neighbour with each query in the joint encoding."""
        encoding = queries.corpus.get_joint_encoding(self.k1, self.k2)
        return queries.attach_scores(encoding.score(queries.details["number"]))
