"""Reports on a fitted gallery, and fitting on ground truth."""

import numpy as np
import pytest

import nearkin
from gallery.test_whitening import QUERIES, QUERY_LABELS, build_gallery
from nearkin import Gallery

RANDOM_LABELS = np.random.default_rng(0).permutation(np.arange(120) // 3)
NOISE = np.random.default_rng(1).normal(size=(120, 160)).astype(np.float32)
CHANCE_MAP = 0.1
"""Two positives among 120 items score about 0.05 in a random order."""


@pytest.fixture
def memorized(tmp_path):
    """A gallery of noise, whose whitening has memorized its random labels."""
    Gallery.build(NOISE, tmp_path, metadata=[{"label": int(label)} for label in RANDOM_LABELS])
    gallery = Gallery.open(tmp_path, auto_compact=False)
    gallery.fit_whitening(force=True)
    first_hits = [gallery.search(id=str(row), k=1, rerank="none")[0] for row in range(len(NOISE))]
    assert np.mean([hit.metadata["label"] for hit in first_hits] == RANDOM_LABELS) > 0.5
    return gallery


def test_items_are_not_scored_with_a_map_that_saw_them(memorized):
    report = nearkin.evaluate(memorized, per_query=True)
    assert report.baseline["all"]["map"] < CHANCE_MAP
    assert report.gallery.fitted_on == "the labels in 'label'"
    assert any("fitted on the labels in 'label'" in note for note in report.notes)


@pytest.mark.parametrize("state", ["copied", "deleted"])
def test_queries_that_were_fitted_as_items_are_recognized(state, memorized):
    rows = np.unique(RANDOM_LABELS, return_index=True)[1]
    if state == "deleted":
        memorized.delete(rows.tolist())
        memorized.compact()
    report = nearkin.evaluate(
        memorized, queries=NOISE[rows].astype(np.float16), query_labels=RANDOM_LABELS[rows]
    )
    assert report.baseline["all"]["map"] < CHANCE_MAP


def test_query_split_is_left_out_of_the_fit(memorized):
    is_query = np.isin(np.arange(120), np.unique(RANDOM_LABELS, return_index=True)[1])
    path = memorized.path.with_suffix(".csv")
    lines = [f"{row},{RANDOM_LABELS[row]},{'query' if is_query[row] else 'gallery'}" for row in range(120)]
    path.write_text("\n".join(["id,label,split", *lines]))
    assert nearkin.evaluate(memorized, path).baseline["all"]["map"] < CHANCE_MAP


def test_real_gain_shows_for_items_and_for_unseen_queries(tmp_path):
    gallery = build_gallery(tmp_path)
    assert nearkin.evaluate(gallery).baseline["all"]["map"] < 0.7
    gallery.fit_whitening()
    assert nearkin.evaluate(gallery).baseline["all"]["map"] > 0.95

    report = nearkin.evaluate(gallery, queries=QUERIES, query_labels=QUERY_LABELS, rerank="none")
    average_precisions = []
    for hits, label in zip(gallery.search_batch(QUERIES, k=240, rerank="none"), QUERY_LABELS, strict=True):
        ranks = 1 + np.flatnonzero([hit.metadata["label"] == label for hit in hits])
        average_precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    assert report.baseline["all"]["map"] == pytest.approx(np.mean(average_precisions), abs=1e-6)


def test_ground_truth_decides_whether_clusters_are_applied(tmp_path):
    """The clusters follow a strong attribute, so whitening by them helps its truth and harms another."""
    random, rows = np.random.default_rng(0), np.arange(400)
    strong, weak = rows % 20, rows // 20 % 4
    vectors = 1.5 * random.normal(size=(20, 32))[strong] + 0.6 * random.normal(size=(4, 32))[weak]
    vectors += 0.3 * random.normal(size=(400, 32)) + random.normal(size=(400, 1)) * random.normal(size=32)
    gallery = Gallery.build(vectors[:320], tmp_path, rerank="none")

    def fit_on(labels):
        truth = {"truth": labels[:320], "queries": vectors[320:], "query_labels": labels[320:]}
        before = nearkin.evaluate(gallery, **truth).baseline["all"]["map"]
        result = nearkin.fit(gallery, **truth)
        assert (result.by, result.map_before) == (None, pytest.approx(before))
        return result, nearkin.evaluate(gallery, **truth)

    result, report = fit_on(4 * strong + weak)
    assert (result.applied, report.gallery.fitted_on) == (False, None)
    assert result.map_after < result.map_before
    result, report = fit_on(strong)
    assert (result.applied, report.gallery.fitted_on) == (True, "clusters")
    assert result.map_before < result.map_after == pytest.approx(report.baseline["all"]["map"])
