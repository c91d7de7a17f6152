from types import SimpleNamespace

import numpy as np
import pytest
from pyvisim.retrieval.data import Candidate
from pyvisim.retrieval.reranking import KReciprocalReranker

import reference
from nearkin import rerank_pool
from nearkin.errors import InputError


def rerank_with_pyvisim(name, query, vectors, k1, k2, lambda_):
    metric = reference.Metric(name, vectors)
    store = SimpleNamespace(space=name, embeddings_of=lambda paths: metric.vectors[[*map(int, paths)]])
    # Its constructor requires a store that has embedded images. Re-ranking only reads vectors from it.
    reranker = object.__new__(KReciprocalReranker)
    vars(reranker).update(_store=store, _k1=k1, _k2=k2, _lambda_value=lambda_)
    candidates = [
        Candidate(str(row), score)
        for row, score in enumerate(metric.compute_original_distances(query).tolist())
    ]
    scores = {int(hit.path): hit.score for hit in reranker.rerank(candidates, len(vectors))}
    return [scores[row] for row in range(len(vectors))]


@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize("size", [1, 2, 3, 7, 20, 100, 300])
def test_equals_pyvisim(metric, size):
    vectors = reference.make_clustered_vectors(size + 1, seed=size)[0]
    query, *vectors = reference.normalize(vectors) if metric == "ip" else vectors
    for k1, k2, lambda_ in [(20, 6, 0.3), (5, 1, 0.0), (7, 3, 1.0), (1, 1, 0.5), (6, 6, 0.1), (45, 9, 0.3)]:
        distances = rerank_pool(query, vectors, metric=metric, k1=k1, k2=k2, lambda_=lambda_)
        np.testing.assert_allclose(
            distances, rerank_with_pyvisim(metric, query, vectors, k1, k2, lambda_), atol=1e-5
        )


@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize("query", [0, 50])
def test_forty_identical_vectors(metric, query):
    # Small whole numbers make every product exact, so the reference meets the same ties.
    vectors = np.round(4 * reference.make_clustered_vectors(100)[0])
    vectors[:40] = vectors[0]
    distances = rerank_pool(vectors[query], vectors, metric=metric)
    assert np.all((distances >= 0) & (distances <= 1 + 1e-6))
    if metric == "l2":
        space = reference.Metric(metric, vectors)
        expected = reference.SetEncoding(
            space.compute_pairwise_distances(space.vectors[[query, *range(100)]]), 20, 6
        ).compute_member_distances(0, 0.3)
        np.testing.assert_allclose(distances, expected[1:], atol=1e-5)
    if metric != "ip" and query == 0:
        assert distances[:40].max() < distances[40:].min()


@pytest.mark.parametrize("metric", reference.METRICS)
def test_nothing_but_copies_of_the_query(metric):
    vectors = np.tile(reference.make_clustered_vectors(1)[0], (40, 1))
    distances = rerank_pool(vectors[0], vectors, metric=metric)
    assert np.all((distances >= 0) & (distances <= 0.7 + 1e-5))


@pytest.mark.parametrize("length", [1e-3, 1, 1e3])
def test_inner_products_of_any_length(length):
    query, *vectors = reference.make_clustered_vectors(81)[0]
    metric = reference.Metric("ip", vectors)
    expected = reference.rerank_pool(metric, metric.prepare_query(query * length), 10, 3, 0.3, 80)
    np.testing.assert_allclose(
        rerank_pool(query * length, vectors, metric="ip", k1=10, k2=3), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("query", "vectors", "options", "message"),
    [
        ([1, 0, 0], [[1, 0]], {}, "3 dimensions"),
        ([1, 0], [[1, 0], [0, 0]], {}, "row 1 is a zero vector"),
        ([np.nan, 0], [[1, 0]], {}, "the query holds NaN"),
        ([1, 0], [[1, 0], [1]], {}, "the same count"),
        ([[1, 0], [1]], [[1, 0]], {}, "the same count"),
        ([[1, 0], [0, 1]], [[1, 0, 0, 1]], {}, "2 dimensions"),
        ([[1, 0], [0, 1]], [[1, 0]], {}, "2 vectors"),
        ([1, 0], [[1, 0]], {"k1": 0}, "k1 is 0"),
        ([1, 0], [[1, 0]], {"metric": "dot"}, "choose one of"),
    ],
)
def test_bad_input(query, vectors, options, message):
    with pytest.raises(InputError, match=message):
        rerank_pool(query, vectors, **options)
