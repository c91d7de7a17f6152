"""The method `none`: no re-ranking."""

from typing import TYPE_CHECKING

from nearkin.rerank.method import Method

if TYPE_CHECKING:
    from nearkin.rerank.queries import QueryBatch, Scores


class Plain(Method):
    """The plain order, without re-ranking."""

    name = "none"
    title = "None"
    display_order = 0
    reranks = False

    def score(self, queries: QueryBatch) -> Scores:
        """Score no row, so that all keep their original distances."""
        return queries.make_plain_scores()
