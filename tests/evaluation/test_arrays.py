"""Features, labels and rankings in memory, as arrays, tensors, lists and mappings."""

import numpy as np
import pandas as pd
import pytest

from evaluation.reference_metrics import sort_by_cosine
from evaluation.synthetic import (
    CAMERAS,
    IDS,
    LABELS,
    ROWS,
    VECTORS,
    assert_scores,
    create_cases,
    create_records,
    evaluate_plain,
)
from nearkin import Gallery, compare, evaluate, evaluate_features
from nearkin.errors import InputError

QUERY_ROWS, GALLERY_ROWS = list(ROWS[::8]), [row for row in ROWS if row % 8]
SPLIT_CASES = create_cases(queries=QUERY_ROWS, gallery=GALLERY_ROWS)
CAMERA_CASES = create_cases(cameras=CAMERAS, queries=QUERY_ROWS, gallery=GALLERY_ROWS)
ORDER = np.array(sort_by_cosine(VECTORS[QUERY_ROWS], VECTORS[GALLERY_ROWS]))


def split_arrays(*arrays):
    return [array[rows] for array in arrays for rows in (QUERY_ROWS, GALLERY_ROWS)]


def test_features_give_map_cmc_and_minp():
    report = evaluate_features(*split_arrays(VECTORS, LABELS, CAMERAS), rerank="none")
    assert_scores(report, CAMERA_CASES)
    assert report.curves.baseline["all"][4] == pytest.approx(report.baseline["all"]["rank@5"])
    names = np.char.add("person ", LABELS.astype(str))
    report = evaluate_features(*split_arrays(VECTORS, names), rerank="none")
    assert_scores(report, SPLIT_CASES)
    assert "minp" in report.baseline["all"]


def test_features_lose_identity_minus_one_and_their_copies():
    report = evaluate_features(*split_arrays(VECTORS, LABELS - 1, CAMERAS), rerank="none")
    assert_scores(report, create_cases(cameras=CAMERAS, queries=QUERY_ROWS[1:], gallery=GALLERY_ROWS[7:]))
    assert_scores(evaluate_features(VECTORS, VECTORS, LABELS, LABELS, rerank="none"), create_cases())


@pytest.mark.parametrize("use_cameras", [False, True])
def test_features_are_reranked_as_a_gallery_is(use_cameras):
    rerank = {"method": "gallery", "k1": 7, "k2": 3, "cameras": use_cameras}
    report = evaluate_features(*split_arrays(VECTORS, LABELS, CAMERAS), rerank=rerank)
    names = [f"{LABELS[row] + 1:04d}_c{CAMERAS[row]}_{row}.jpg" for row in ROWS]
    query_ids, ids = split_arrays(np.array(names))
    metadata = create_records(camera=CAMERAS[GALLERY_ROWS]) if use_cameras else None
    gallery = Gallery.build(VECTORS[GALLERY_ROWS], ids=ids.tolist(), metadata=metadata)
    expected = evaluate(gallery, queries=VECTORS[QUERY_ROWS], query_ids=query_ids, rerank=rerank)
    assert report.reranked["all"] == pytest.approx(expected.reranked["all"])
    assert report.cameras == use_cameras


def test_training_tensors_are_accepted():
    torch = pytest.importorskip("torch")
    features = torch.from_numpy(VECTORS).bfloat16().requires_grad_()
    labels, cameras = torch.from_numpy(LABELS), torch.from_numpy(CAMERAS)[:, None]
    expected = evaluate_features(
        *split_arrays(features.detach().float().numpy(), LABELS, CAMERAS), rerank="none"
    )
    assert (
        evaluate_features(*split_arrays(features, labels, cameras), rerank="none").baseline
        == expected.baseline
    )
    queries, items, query_labels, item_labels = split_arrays(
        torch.from_numpy(VECTORS).requires_grad_(), labels
    )
    assert_scores(
        evaluate_plain(items, item_labels, queries=queries, query_labels=[*query_labels]), SPLIT_CASES
    )
    assert_scores(
        evaluate(truth=item_labels, query_labels=query_labels, ranking=torch.from_numpy(ORDER)), SPLIT_CASES
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gallery_labels": LABELS[:5]}, "gallery_labels has 5 values for 96 vectors"),
        ({"query_labels": np.eye(96)}, "query_labels must be a list"),
        ({"query_cameras": CAMERAS}, "both query_cameras and gallery_cameras"),
        ({"query_features": VECTORS[0]}, r"query_features has the shape \(16,\)"),
        ({"query_features": [[1.0, 2.0], [1.0]]}, "differ in length"),
        ({"query_features": VECTORS[:, :5]}, "16"),
        ({"query_labels": LABELS + 100}, "none of the 96 queries has a positive"),
    ],
)
def test_invalid_features_are_rejected(changes, message):
    arguments = {
        "query_features": VECTORS,
        "gallery_features": VECTORS,
        "query_labels": LABELS,
        "gallery_labels": LABELS,
    }
    with pytest.raises(InputError, match=message):
        evaluate_features(**arguments | changes, rerank="none")


@pytest.mark.parametrize(
    "truth",
    [
        LABELS,
        LABELS[:, None].astype(float),
        [f"class {label}" for label in LABELS],
        pd.Series(LABELS),
        dict(zip(IDS[::-1], LABELS[::-1], strict=True)),
        {"id": IDS[::-1], "label": LABELS[::-1]},
        create_records(id=IDS[::-1], label=LABELS[::-1]),
        pd.DataFrame({"path": IDS[::-1], "Class": LABELS[::-1]}),
    ],
)
def test_labels_in_memory(truth):
    assert_scores(evaluate_plain(VECTORS, truth, build={"ids": IDS}), create_cases())


def test_labels_for_another_number_of_items_are_rejected():
    with pytest.raises(InputError, match="95 rows and no ids, for 96 items"):
        evaluate_plain(VECTORS, LABELS[1:])


def test_rankings_and_lists_of_positives_in_memory():
    ranking = {
        IDS[query]: [IDS[row] for row in case[0]] for query, case in zip(QUERY_ROWS, SPLIT_CASES, strict=True)
    }
    positives = {
        IDS[query]: {IDS[row] for row in case[1]} for query, case in zip(QUERY_ROWS, SPLIT_CASES, strict=True)
    }
    assert_scores(evaluate(truth=positives, ranking=ranking), SPLIT_CASES, trapezoid=True)
    assert_scores(evaluate(truth=dict(zip(IDS, LABELS, strict=True)), ranking=ranking), SPLIT_CASES)
    queries, items, query_labels, item_labels = split_arrays(VECTORS, LABELS)
    table = compare(items, item_labels, queries=queries, query_labels=query_labels, rankings=ORDER)
    assert table.rows[1].change["all"].unchanged == 12
