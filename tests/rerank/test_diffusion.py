"""`diffusion` against a dense reference: stored or on demand, after writes, and in tuning."""

import numpy as np
import pytest

import nearkin
import reference
from nearkin import Gallery, Rerank
from nearkin.rerank import random_walk
from reference import assert_ranking, get_hit_rows

SIZE = 120
VECTORS, QUERIES = np.split(reference.make_clustered_vectors(SIZE + 3, group_size=20, noise=1.0)[0], [SIZE])
ATOL = 2e-3
"""Conjugate gradients stop early, which shows in the logarithm of a small score."""
every_metric = pytest.mark.parametrize("name", reference.METRICS)


def assert_matches_reference(gallery, oracle, rerank, **query_settings):
    metric = oracle.metric
    for row, query in enumerate(QUERIES[: len(metric.vectors)]):
        expected = oracle.rerank_vector(metric.prepare_query(query), **query_settings)
        assert_ranking(gallery.search(query, k=SIZE, rerank=rerank), expected, atol=ATOL)
        expected = oracle.rerank_vector(metric.vectors[row], excluded_row=row, **query_settings)
        assert_ranking(gallery.search(id=str(row), k=SIZE, rerank=rerank), expected, row, atol=ATOL)


@every_metric
@pytest.mark.parametrize(
    ("settings", "smooth"),
    [
        ({}, 0),
        ({"neighbours": 8, "reach": 25, "damping": 0.9, "gamma": 1.5}, 0),
        pytest.param({"neighbours": 40, "reach": 60}, 0, id="longer lists than are stored"),
        pytest.param({"reach": 40}, 2, id="the stored lists are of other vectors"),
    ],
)
def test_on_demand_and_stored(name, settings, smooth, tmp_path):
    oracle, rerank = (
        reference.Diffusion(reference.Metric(name, VECTORS), **settings),
        Rerank("diffusion", **settings),
    )
    gallery = Gallery.build(VECTORS, tmp_path, metric=name, k1=10, rerank={"smooth": smooth})
    assert_matches_reference(gallery, oracle, rerank, keep_nearest=True)
    assert_matches_reference(
        gallery, oracle, rerank.with_fallback({"seeds": 2, "keep_nearest": False}), seeds=2
    )
    gallery.set_defaults(rerank, "a test")
    assert gallery.get_snapshot().corpus.precomputed_lists
    assert_matches_reference(gallery, oracle, None, keep_nearest=True)


def test_stored_lists_serve_any_seeds_and_grow_with_reach(monkeypatch):
    gallery = Gallery.build(VECTORS, rerank=Rerank("diffusion", reach=30))
    assert np.diff(gallery.get_snapshot().precomputed.offsets).max() == 30
    monkeypatch.delattr(random_walk, "diffuse_seeds")
    oracle = reference.Diffusion(reference.Metric("cosine", VECTORS), reach=30)
    assert_matches_reference(gallery, oracle, {"seeds": 9, "keep_nearest": False}, seeds=9)


def test_a_large_gallery_is_walked_in_parts(monkeypatch):
    monkeypatch.setattr(random_walk, "_MAX_EDGES_IN_MEMORY", 2000)
    gallery = Gallery.build(VECTORS, rerank=Rerank("diffusion", reach=30, keep_nearest=False))
    assert_matches_reference(
        gallery, reference.Diffusion(reference.Metric("cosine", VECTORS), reach=30), None
    )


@every_metric
@pytest.mark.parametrize("size", [1, 2, 5])
def test_tiny_galleries(name, size):
    gallery = Gallery.build(VECTORS[:size], metric=name, rerank=Rerank("diffusion", keep_nearest=False))
    assert_matches_reference(gallery, reference.Diffusion(reference.Metric(name, VECTORS[:size])), None)


def test_a_filter_limits_the_hits_and_not_the_graph():
    gallery = Gallery.build(VECTORS, metadata=[{"kind": row % 7} for row in range(SIZE)], rerank="diffusion")
    every = gallery.search(QUERIES[0], k=SIZE)
    some = gallery.search(QUERIES[0], k=10, filter={"kind": 3})
    expected = [hit for hit in every if hit.metadata["kind"] == 3][:10]
    assert [(hit.id, hit.distance) for hit in some] == [(hit.id, hit.distance) for hit in expected]


@pytest.mark.parametrize("name", ["cosine", "l2"])
def test_writes(name, tmp_path):
    Gallery.build(VECTORS[:110], tmp_path, metric=name, k1=20, rerank=Rerank("diffusion", keep_nearest=False))
    gallery = Gallery.open(tmp_path, auto_compact=False)
    gallery.put([str(row) for row in range(110, SIZE)], VECTORS[110:])
    assert_matches_reference(gallery, reference.Diffusion(reference.Metric(name, VECTORS)), None)
    for kept_count, previous_count in ((100, SIZE), (3, 100)):
        gallery.delete([str(row) for row in range(kept_count, previous_count)])
        assert_matches_reference(
            gallery, reference.Diffusion(reference.Metric(name, VECTORS[:kept_count])), None
        )
    gallery.delete(["0", "1", "2"])
    assert gallery.search(QUERIES[0]) == []


def test_small_scores_stay_apart():
    """Along an arc, each step divides the score by about twenty."""
    angles = np.linspace(0, 1, 30) ** 1.1
    vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    rerank = Rerank("diffusion", neighbours=2, seeds=1, damping=0.1, keep_nearest=False)
    hits = Gallery.build(vectors).search(vectors[0], k=30, rerank=rerank)
    distances = np.array([hit.distance for hit in hits])
    assert get_hit_rows(hits) == list(range(30))
    assert np.isfinite(distances).all()
    assert (np.diff(distances[:4]) > 2).all()


def test_a_query_unlike_all_items_gets_the_plain_order():
    gallery, query = Gallery.build(np.abs(VECTORS), rerank="diffusion"), -np.abs(QUERIES[0])
    assert get_hit_rows(gallery.search(query, k=30)) == get_hit_rows(
        gallery.search(query, k=30, rerank="none")
    )


def test_tuning_picks_it_for_long_thin_groups(tmp_path):
    """Two parallel circles, each far wider than the gap between them."""
    angles = np.linspace(0, 2 * np.pi, 150, endpoint=False)
    vectors = np.array([(np.cos(angle), np.sin(angle), side) for side in (0.3, -0.3) for angle in angles])
    vectors += np.random.default_rng(0).normal(0, 0.01, vectors.shape)
    gallery = Gallery.build(vectors, tmp_path, metadata=[{"label": row // 150} for row in range(300)])
    tuning = nearkin.tune(gallery, apply=True)
    assert tuning.best.rerank["method"] == "diffusion"
    assert tuning.held_out > 0.99 > 0.8 > tuning.baseline
    assert gallery.get_snapshot().corpus.precomputed_lists
    assert max(get_hit_rows(gallery.search(id="0", k=149))) < 150
