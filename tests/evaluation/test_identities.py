"""Queries of several views, and impostors."""

import numpy as np
import pytest

from evaluation.reference_metrics import compute_mean_scores, generate_clusters, sort_by_cosine
from evaluation.synthetic import (
    CAMERAS,
    IDS,
    LABELS,
    ROWS,
    VECTORS,
    assert_scores,
    create_records,
    evaluate_plain,
    write_table,
)
from nearkin import Gallery, evaluate, tune
from nearkin.errors import InputError
from nearkin.formats.vectors import VectorFile

_, _, VIEWS, VIEW_LABELS = generate_clusters(seed=1, queries=6)
TRACKS = np.arange(len(VIEWS)) // 3
VIEW_CAMERAS = TRACKS % 2 + 1
TRACKLETS = VectorFile(
    VIEWS, None, create_records(identity=VIEW_LABELS, camera=VIEW_CAMERAS, tracklet=TRACKS)
)


@pytest.fixture(scope="module")
def gallery():
    return Gallery.build(
        VECTORS, ids=IDS, metadata=create_records(identity=LABELS, camera=CAMERAS, pair=np.array(ROWS) // 2)
    )


def compute_view_mean(views):
    return (views / np.linalg.norm(views, axis=1, keepdims=True)).mean(axis=0)


def create_case(ranked, identity, camera):
    same = np.flatnonzero(identity == LABELS).tolist()
    return (
        ranked,
        {row: 1 for row in same if CAMERAS[row] != camera},
        [row for row in same if CAMERAS[row] == camera],
    )


@pytest.mark.parametrize("by", ["tracklet", "identity,camera", "identity"])
def test_views_are_averaged_and_scored_once_for_each_camera(gallery, by):
    groups = VIEW_LABELS if by == "identity" else TRACKS
    firsts = range(0, len(VIEWS), 3)
    order = sort_by_cosine(
        np.array([compute_view_mean(VIEWS[groups == groups[index]]) for index in firsts]), VECTORS
    )
    expected = [
        create_case(ranked, VIEW_LABELS[index], VIEW_CAMERAS[index])
        for ranked, index in zip(order, firsts, strict=True)
    ]
    assert_scores(evaluate_plain(gallery, queries=TRACKLETS, views_by=by), expected)


def test_reranked_views_score_as_their_searches(gallery):
    report = evaluate(gallery, queries=TRACKLETS, views_by="tracklet", rerank="gallery", per_query=True)
    expected = []
    for index in range(0, len(VIEWS), 3):
        hits = gallery.search(
            vectors=VIEWS[index : index + 3],
            camera=int(VIEW_CAMERAS[index]),
            k=96,
            rerank="gallery",
            exact=True,
        )
        expected.append(
            create_case([IDS.index(hit.id) for hit in hits], VIEW_LABELS[index], VIEW_CAMERAS[index])
        )
    assert report.reranked["all"] == pytest.approx(compute_mean_scores(expected, report.reranked["all"]))


@pytest.mark.parametrize("protocol", ["reid", "labels"])
def test_gallery_items_do_not_find_their_views(gallery, protocol):
    order = sort_by_cosine(
        np.array([compute_view_mean(VECTORS[row : row + 2]) for row in ROWS[::2]]), VECTORS
    )
    expected = [
        create_case(ranked, LABELS[row], CAMERAS[row]) for ranked, row in zip(order, ROWS[::2], strict=True)
    ]
    assert_scores(evaluate_plain(gallery, views_by="pair", protocol=protocol), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": TRACKLETS, "views_by": "camera"}, "different labels"),
        ({"queries": TRACKLETS, "views_by": "track"}, "names 'track'"),
        ({"views_by": "identity"}, "would find itself"),
        ({"protocol": "open_set"}, "not enrolled"),
        ({"queries": TRACKLETS, "protocol": "open_set"}, "needs impostors"),
    ],
)
def test_queries_that_cannot_be_scored_so_are_rejected(gallery, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_plain(gallery, **options)


@pytest.mark.parametrize("camera_source", ["metadata", "truth"])
def test_reranking_gets_each_querys_camera_only_from_a_gallery_built_with_cameras(tmp_path, camera_source):
    rerank, names = {"method": "gallery", "k1": 8, "k2": 3}, [f"q{index}" for index in range(len(VIEWS))]
    metadata = create_records(identity=LABELS, camera=CAMERAS)
    aware = Gallery.build(VECTORS, ids=IDS, metadata=metadata, rerank={**rerank, "cameras": True})
    # The table counts the same cameras from 0.
    truth = write_table(
        tmp_path, id=IDS + names, identity=[*LABELS, *VIEW_LABELS], camera=[*CAMERAS - 1, *VIEW_CAMERAS - 1]
    )
    arguments = {"truth": truth, "queries": VIEWS, "query_ids": names}

    def compute_search_map(gallery, cameras):
        found = (
            gallery.search(view, camera=camera, k=96, exact=True)
            for view, camera in zip(VIEWS, cameras, strict=True)
        )
        ranked = ([IDS.index(hit.id) for hit in hits] for hits in found)
        return compute_mean_scores(map(create_case, ranked, VIEW_LABELS, VIEW_CAMERAS, strict=True), ["map"])[
            "map"
        ]

    report = evaluate(aware, **arguments) if camera_source == "truth" else evaluate(aware, queries=TRACKLETS)
    assert report.reranked["all"]["map"] == pytest.approx(compute_search_map(aware, VIEW_CAMERAS.tolist()))
    assert report.reranked["all"]["map"] != pytest.approx(compute_search_map(aware, [None] * len(VIEWS)))
    assert report.cameras and "72 of the 72 queries" in report.notes[-1]

    blind = Gallery.build(VECTORS, ids=IDS, rerank=rerank)
    report = evaluate(blind, **arguments)
    assert report.reranked["all"]["map"] == pytest.approx(compute_search_map(blind, [None] * len(VIEWS)))
    assert not report.cameras


def test_open_set_scores_what_identify_answers(tmp_path):
    vectors, labels, queries, query_labels = generate_clusters(
        seed=3, classes=150, class_size=3, dimension=24, noise=0.8
    )
    enrolled = labels < 50
    gallery = Gallery.build(vectors[enrolled], metadata=create_records(identity=labels[enrolled]))
    arguments = {
        "queries": VectorFile(queries, None, create_records(identity=query_labels)),
        "protocol": "open_set",
    }
    report = evaluate(gallery, **arguments)
    assert (report.open_set.known, report.open_set.strangers, report.reranked) == (100, 200, None)

    for served in report.open_set.served:
        answers = [gallery.identify(query, false_alarm_rate=served.asked) for query in queries]
        identities = [None if answer.identity is None else int(answer.identity) for answer in answers]
        assert served.found == np.mean(
            [name == label for name, label in zip(identities[:100], query_labels, strict=False)]
        )
        assert served.false_alarms == np.mean([name is not None for name in identities[100:]])

    scores = np.array([answer.candidates[0].score for answer in answers])
    is_correct = np.array([int(answer.candidates[0].identity) for answer in answers]) == query_labels

    def compute_found_rate(rate):
        thresholds = [
            threshold
            for threshold in [*scores, -np.inf]
            if (scores[100:] > threshold).sum() <= round(rate * 200, 6)
        ]
        return (is_correct & (scores > min(thresholds)))[:100].mean()

    expected = {
        "found@1%": compute_found_rate(0.01),
        "found@10%": compute_found_rate(0.1),
        "rank@1": is_correct[:100].mean(),
        "queries": 100,
    }
    assert report.baseline["all"] == pytest.approx(expected)
    assert report.curves.baseline["all"] == pytest.approx(
        [compute_found_rate(rate) for rate in report.curves.x]
    )
    assert 0 < expected["found@1%"] < expected["found@10%"] < expected["rank@1"]

    people = [*labels[enrolled], *("unknown" if label >= 50 else label for label in query_labels)]
    truth = write_table(tmp_path, identity=people, split=["gallery"] * 150 + ["query"] * 300)
    together = Gallery.build(np.concatenate([vectors[enrolled], queries]))
    assert evaluate(together, truth, protocol="open_set").baseline["all"] == pytest.approx(expected)

    for job in (lambda: evaluate(gallery, rerank="gallery", **arguments), lambda: tune(gallery, **arguments)):
        with pytest.raises(InputError, match="does not re-rank"):
            job()
