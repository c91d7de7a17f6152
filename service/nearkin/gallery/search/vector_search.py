"""Searching for one vector at a time from Python, on arrays that are reused from call to call.

For a single query, creating the arrays of a batch and inferring their types takes as long as the search.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearkin.compute.vector_store import normalize_in_place
from nearkin.core import Doubles
from nearkin.gallery.search.graph_search import GraphSearch
from nearkin.gallery.search.hits import create_hits, present_arrays
from nearkin.gallery.search.plan import SearchPlan
from nearkin.gallery.search.preparation import describe_query, prepare_query, require_single_vector
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.search import Hit, IdArray
from nearkin.rerank.queries import QueryBatch, limit_norms
from nearkin.rerank.selection import HIT, create_empty_hits


class VectorSearch:
    """A `GraphSearch` on a batch of one query, whose vector each call replaces. It is for one thread."""

    def __init__(self, snapshot: Snapshot, graph_search: GraphSearch, query: QueryBatch) -> None:
        self._vectors, self._details, self._metric = query.vectors, query.details, snapshot.metric
        self._raw_vectors, self._whiten = query.vectors, None
        if snapshot.whitening:
            self._raw_vectors = np.empty((1, snapshot.dimension), np.float32)
            self._whiten = snapshot.whitening.bind(self._raw_vectors, query.vectors)
        self._valid_shapes = (snapshot.dimension,), (1, snapshot.dimension)
        self._table = create_empty_hits(1, graph_search.page_size)
        self._columns = {name: self._table[name][0] for name in HIT.names or ()}
        self._search = graph_search.bind(query, self._table)

    def find_hits(self, snapshot: Snapshot, vector: ArrayLike) -> list[Hit]:
        """Return the hits of `vector`."""
        self._run(snapshot, vector)
        return create_hits(self._columns, *snapshot.catalogue.get_items(self._columns["row"].copy()))

    def find_arrays(self, snapshot: Snapshot, vector: ArrayLike, k: int) -> tuple[Doubles, IdArray]:
        """Return the (1, k) distances and ids of the hits of `vector`."""
        self._run(snapshot, vector)
        return present_arrays(snapshot, self._table, k)

    def _run(self, snapshot: Snapshot, vector: Any) -> None:
        is_valid = False
        if type(vector) is np.ndarray and vector.dtype.char == "f" and vector.shape in self._valid_shapes:
            self._raw_vectors[...] = vector
            is_valid = normalize_in_place(self._raw_vectors, self._metric == "cosine")
        if not is_valid:
            self._vectors[...] = require_single_vector(snapshot.prepare_queries(vector, describe_query))
        elif self._whiten:
            self._whiten()
        if self._metric == "ip":
            self._details["vector_scale"] = limit_norms(snapshot.vector_store, self._vectors)
        self._search()


def get_vector_search(snapshot: Snapshot, plan: SearchPlan, vector: ArrayLike) -> VectorSearch | None:
    """Return this thread's `VectorSearch` for `plan`, if an earlier call has run the plan's graph search."""
    search: VectorSearch | None = getattr(plan.thread_state, "vector_search", None)
    if search is None and (graph_search := plan.graph_searches.get(0)) and not plan.options.unlike:
        query = prepare_query(snapshot, vector, options=plan.options)
        search = plan.thread_state.vector_search = VectorSearch(snapshot, graph_search, query)
    return search
