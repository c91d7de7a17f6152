"""Re-ranking candidates that another engine found."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nearkin import limits
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.core import Metric, validate_metric
from nearkin.errors import InputError, LimitError
from nearkin.gallery.search.execution import rank_queries
from nearkin.gallery.search.hit_selection import Selection
from nearkin.gallery.search.hits import SearchResults, create_hits, present_results
from nearkin.gallery.search.preparation import describe_query, require_single_vector
from nearkin.gallery.snapshot import Snapshot
from nearkin.index.neighbour_index import RowSubset
from nearkin.models.search import Hit
from nearkin.rerank.corpus import Corpus
from nearkin.rerank.method import Method
from nearkin.rerank.methods.pool import Pool
from nearkin.rerank.queries import QueryBatch
from nearkin.rerank.settings import Rerank
from nearkin.store.item_validation import validate_ids


def rerank_items(snapshot: Snapshot, query: QueryBatch, ids: Sequence[str], rerank: Rerank) -> list[Hit]:
    """Re-rank the items `ids`: against the whole gallery if the method reads it, or else among themselves."""
    rows = np.sort(np.array([snapshot.require_row(id) for id in _validate_candidate_ids(ids)], np.int32))
    rows = rows[~np.isin(rows, query.excluded_rows)]
    method = snapshot.get_search_method(rerank)
    if not len(rows):
        return []
    if method.uses_whole_gallery:
        mask = np.zeros(snapshot.row_count, np.bool_)
        mask[rows] = True
        results = rank_queries(query, method, Selection(0, len(rows), RowSubset(mask), exact_ranks=True))
    else:
        corpus = Corpus.from_vectors(
            snapshot.vector_store.with_vectors(snapshot.vector_store.get_vectors(rows))
        )
        query = replace(
            query,
            corpus=corpus,
            vector_store=corpus.vector_store,
            index=corpus.index,
            excluded_rows=query.excluded_rows[:, :0],
        )
        results = _rank_whole_corpus(query, method)
        results.table["row"] = rows[results.table["row"]]
    return present_results(snapshot, results)[0]


def rerank_vectors(
    snapshot: Snapshot,
    vector: ArrayLike,
    ids: Sequence[str],
    vectors: ArrayLike,
    metric: Metric | None,
    rerank: Rerank,
) -> list[Hit]:
    """Re-rank candidates that have their own `vectors`, of any dimension, under the gallery's settings.

    Vectors with the gallery's dimension and metric are whitened as its items are.
    """
    ids, metric = _validate_candidate_ids(ids), validate_metric(metric or snapshot.metric)
    method = snapshot.resolve_method(rerank.with_fallback({"method": Pool.name}))
    if method.uses_whole_gallery:
        raise InputError(
            f"the {method.name} method needs items of the gallery; send ids alone, or use the pool method"
        )
    candidate_vectors = prepare_vectors(vectors, metric, None, "candidate {}".format)
    row_count, dimension = candidate_vectors.shape
    if row_count != len(ids):
        raise InputError(f"there are {len(ids)} ids for {row_count} candidate vectors; give one for each")
    query_vectors = require_single_vector(prepare_vectors(vector, metric, dimension, describe_query))
    if snapshot.whitening and (dimension, metric) == (snapshot.dimension, snapshot.metric):
        candidate_vectors = snapshot.whitening.apply(candidate_vectors)
        query_vectors = snapshot.whitening.apply(query_vectors)
    candidates = VectorStore.from_array(candidate_vectors, metric)
    (hits,) = _rank_whole_corpus(
        QueryBatch.from_vectors(Corpus.from_vectors(candidates), query_vectors), method
    ).table
    return create_hits(hits, [ids[row] for row in hits["row"]], [{} for _ in hits])


def _validate_candidate_ids(ids: Sequence[str]) -> list[str]:
    if isinstance(ids, str):
        raise InputError(f"ids is the string {ids!r:.60}; give a list of ids")
    if len(ids) > limits.POOL:
        raise LimitError(f"there are {len(ids)} candidates; the limit is {limits.POOL}")
    if not len(ids):
        raise InputError("there are no candidates; give at least one")
    return validate_ids(ids, "candidate")


def _rank_whole_corpus(query: QueryBatch, method: Method) -> SearchResults:
    """Rank all rows of the query's corpus, which together are the method's pool."""
    row_count = query.vector_store.row_count
    if "pool" in method.to_json():
        method = method.model_copy(update={"pool": row_count})
    return rank_queries(query, method, Selection(0, row_count))
