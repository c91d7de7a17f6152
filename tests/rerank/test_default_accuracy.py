"""The accuracy of the settings that a build chooses, in per cent."""

import functools

import numpy as np
import pytest

import reference
from nearkin import Gallery, evaluate, tune
from nearkin.evaluation.ranking import Ranker
from nearkin.formats.vectors import VectorFile
from nearkin.sample import get_sample_directory

PAPER = {"k1": 20, "k2": 6, "lambda": 0.3}


def get_percentages(report, score="map", subset="all"):
    return 100 * report.baseline[subset][score], 100 * report.reranked[subset][score]


def make_labelled_vectors(sizes, noise, seed=0):
    """Vectors in groups of `sizes`, their labels, and one query for each group."""
    random = np.random.default_rng(seed)
    centres, labels = random.normal(size=(len(sizes), 24)), np.repeat(np.arange(len(sizes)), sizes)
    vectors, queries = (at + noise * random.normal(size=at.shape) for at in (centres[labels], centres))
    names = [str(label) for label in range(len(sizes))]
    return vectors, labels, VectorFile(queries, [f"q{name}" for name in names], [{"label": n} for n in names])


@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize("sizes", [[2] * 200, [4] * 100, [60] * 8, [1, 1, 20] * 30])
def test_the_first_hit_is_the_plain_nearest(sizes, metric):
    vectors, _, queries = make_labelled_vectors(sizes, 0.8)
    gallery = Gallery.build(vectors, metric=metric)
    assert gallery.info().reranks
    for query in [*({"vector": vector} for vector in queries.vectors[:30]), {"id": "0"}, {"id": "77"}]:
        hits = gallery.search(**query)
        assert hits[0].id == gallery.search(**query, rerank="none")[0].id
        assert [hit.distance for hit in hits] == sorted(hit.distance for hit in hits)


def test_single_items_among_large_groups_are_still_found():
    vectors, labels, queries = make_labelled_vectors(np.resize([1, 1, 20], 400), 0.55)
    gallery = Gallery.build(vectors, metadata=[{"label": str(label)} for label in labels])
    plain, paper = get_percentages(evaluate(gallery, queries=queries, rerank=PAPER))
    assert paper < plain - 5
    assert get_percentages(evaluate(gallery, queries=queries))[1] > plain - 1


@pytest.mark.parametrize(
    ("get_camera", "used"), [(lambda row, label: row % 5, True), (lambda row, label: label % 5, False)]
)
def test_cameras_are_used_only_where_groups_span_them(get_camera, used):
    vectors, labels, _ = make_labelled_vectors([12] * 60, 0.6)
    metadata = [{"camera": get_camera(*pair)} for pair in enumerate(labels.tolist())]
    info = Gallery.build(vectors, metadata=metadata).info()
    assert info.rerank.get("cameras", False) == used
    assert ("cameras are not used" in info.reason) != used


def test_the_sample_gains_and_tunes_to_larger_neighbourhoods():
    sample = get_sample_directory()
    files = {
        "truth": sample / "truth.csv",
        "queries": sample / "queries.npy",
        "query_ids": sample / "query_ids.txt",
    }
    report = evaluate(sample, **files)
    plain, reranked = get_percentages(report, "recall@1")
    assert reranked == plain
    assert get_percentages(report)[1] > 59.6
    assert 100 * tune(sample, **files, rerank="gallery").held_out >= 63


@functools.cache
def load_market(directory):
    ids, query_ids = ((directory / f"{name}_ids.txt").read_text().split() for name in ("gallery", "query"))
    return (
        np.load(directory / "gallery.npy"),
        np.array(ids),
        {"queries": directory / "query.npy", "query_ids": query_ids},
    )


@pytest.mark.parametrize(("size", "minimum"), [(1, 85.4), (2, 84.1), (4, 86.1), (8, 88.2), (None, 89.7)])
def test_market(data, size, minimum):
    vectors, ids, queries = load_market(data / "market1501")
    rows = np.loadtxt(data / "market1501" / f"rows_{size}_per_identity.txt", int) if size else slice(None)
    report = evaluate(Gallery.build(vectors[rows], ids=ids[rows].tolist(), index="Flat"), **queries)
    plain, reranked = get_percentages(report, "rank@1")
    assert reranked >= plain - 0.3
    assert get_percentages(report)[1] >= minimum


def test_market_with_cameras(data):
    vectors, ids, queries = load_market(data / "market1501")
    metadata = [{"camera": int(id.split("_c")[1][0])} for id in ids]
    gallery = Gallery.build(vectors, ids=ids.tolist(), metadata=metadata, index="Flat")
    report = evaluate(gallery, **queries)
    assert get_percentages(report)[1] >= 90.2
    assert get_percentages(report, "rank@1")[1] >= 94


def test_market_queries_without_a_camera_lose_nothing(data, monkeypatch):
    vectors, ids, queries = load_market(data / "market1501")
    rows = np.loadtxt(data / "market1501" / "rows_8_per_identity.txt", int)
    metadata = [{"camera": id.split("_c")[1][0]} for id in ids[rows]]
    gallery = Gallery.build(vectors[rows], ids=ids[rows].tolist(), metadata=metadata, index="Flat")
    assert gallery.info().rerank["cameras"]
    monkeypatch.setattr(Ranker, "__init__", functools.partialmethod(init_without_cameras, Ranker.__init__))
    map_without_cameras = get_percentages(evaluate(gallery, **queries, rerank={"cameras": False}))[1]
    assert get_percentages(evaluate(gallery, **queries))[1] >= map_without_cameras


def init_without_cameras(ranker, init, *arguments, **keywords):
    init(ranker, *arguments, **keywords | {"cameras": None})


@pytest.mark.parametrize(
    ("features", "truth", "minimum"),
    [
        ("paris_subset_dinov2.mat", "gnd_paris_subset.pkl", {"easy": 86.2, "medium": 78.1, "hard": 67.5}),
        ("roxford5k_synthetic.mat", "gnd_roxford5k.pkl", {"easy": 81.2, "medium": 70.0, "hard": 45.2}),
    ],
)
def test_landmarks(data, features, truth, minimum):
    report = evaluate(data / "revisited" / features, data / "revisited" / truth)
    for subset, score in minimum.items():
        assert get_percentages(report, subset=subset)[1] >= score, subset
