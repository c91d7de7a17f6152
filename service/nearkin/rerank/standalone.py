"""Re-ranking arrays in memory, without a gallery."""

from functools import lru_cache

from numpy.typing import ArrayLike

from nearkin.compute.ragged import get_work_buffer
from nearkin.compute.vector_store import VectorStore, normalize_in_place, prepare_query
from nearkin.compute.vector_validation import as_vectors, validate_norms
from nearkin.core import Doubles, Metric, validate_metric
from nearkin.rerank.reciprocal.pool_encoding import encode_members
from nearkin.rerank.settings import Rerank

_validate_settings = lru_cache(64, typed=True)(Rerank)


def rerank_pool(
    query: ArrayLike,
    vectors: ArrayLike,
    *,
    metric: Metric = "cosine",
    k1: int = 20,
    k2: int = 6,
    lambda_: float = 0.3,
) -> Doubles:
    """Re-rank a pool of candidates, and return the final distance of each, in their order.

    Args:
        query: one vector.
        vectors: the candidates, one in each row.
        metric: `cosine`, `l2` or `ip`.
        k1: the size of the reciprocal neighbourhoods.
        k2: the number of neighbours whose encodings are averaged.
        lambda_: the weight of the original distance.
    """
    _validate_settings(k1=k1, k2=k2, lambda_=lambda_)
    candidates = as_vectors(vectors, copy=None)
    members = get_work_buffer("pool", len(candidates) + 1, candidates.shape[1])
    members[1:] = candidates
    if not normalize_in_place(members[1:], validate_metric(metric) == "cosine"):
        validate_norms(members[1:], vectors, metric, "row {}".format)
    vector_store = VectorStore.from_array(members[1:], metric)
    members[0] = prepare_query(vector_store, metric, query)[0]
    encoded = encode_members(vector_store, members, k1, k2)
    return (1 - lambda_) * encoded.jaccard + lambda_ * encoded.scaled_distances
