import numpy as np
import pytest

from nearkin import Gallery
from nearkin.compute.vector_store import prepare_vectors
from nearkin.errors import InputError

VECTORS = np.random.default_rng(0).normal(size=(200, 16))


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("scale", [1e-17, 1e-25, 1e-60, 1e-200])
def test_vectors_whose_distances_would_underflow_are_rejected(tmp_path, metric, scale):
    with pytest.raises(InputError, match=r"row 0 is shorter than 1e-15.*scale the vectors up"):
        Gallery.build(VECTORS * scale, metric=metric)
    gallery = Gallery.create(tmp_path, 16, metric=metric)
    with pytest.raises(InputError, match="item 0 is shorter"):
        gallery.put(["a", "b"], (VECTORS[:2] * scale).tolist())
    with pytest.raises(InputError, match="the query is shorter"):
        gallery.search(VECTORS[0] * scale)


@pytest.mark.parametrize(("metric", "scale"), [("l2", 1e-15), ("ip", 1e-15), ("cosine", 1e-25)])
@pytest.mark.parametrize("rerank", ["none", "gallery"])
def test_the_shortest_vectors_that_are_accepted_rank_as_ordinary_ones(metric, scale, rerank):
    def search_ids(scale):
        gallery = Gallery.build(VECTORS[:180] * scale, metric=metric, k1=8)
        return [[hit.id for hit in gallery.search(query * scale, rerank=rerank)] for query in VECTORS[180:]]

    assert search_ids(scale) == search_ids(1)


def test_zero_vectors_and_a_few_tiny_ones_under_ip_are_accepted():
    vectors = VECTORS.copy()
    vectors[3] = 0
    assert Gallery.build(vectors, metric="l2").search(np.zeros(16), rerank="none")[0].id == "3"
    vectors[4] *= 1e-30
    hits = Gallery.build(vectors, metric="ip").search(vectors[0], rerank="none")
    assert [int(hit.id) for hit in hits] == np.argsort(-vectors @ vectors[0])[:10].tolist()
    with pytest.raises(InputError, match="row 4 is shorter"):
        Gallery.build(vectors, metric="l2")


@pytest.mark.parametrize("dimension", [2, 3, 16])
def test_unit_vectors_keep_their_bits(dimension):
    normalized = prepare_vectors(np.random.default_rng(0).normal(size=(20_000, dimension)), "cosine")
    assert np.linalg.norm(normalized.astype(float), axis=1) == pytest.approx(1, abs=1e-7)
    assert np.array_equal(prepare_vectors(normalized, "cosine"), normalized)
