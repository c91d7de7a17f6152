"""Benchmarks' own lists, split columns, true neighbours and rank matrices, as they are published."""

import json

import h5py
import numpy as np
import pytest
import scipy.io

from evaluation.reference_metrics import sort_by_cosine
from evaluation.synthetic import (
    CAMERAS,
    IDS,
    LABELS,
    QUERIES,
    QUERY_LABELS,
    ROWS,
    VECTORS,
    assert_scores,
    create_cases,
    create_records,
    evaluate_plain,
    write_lines,
    write_table,
)
from nearkin import Gallery, evaluate, tune
from nearkin.errors import InputError

QUERY_ROWS = [row for row in ROWS if row % 8 < 2 and row >= 24]
GALLERY_ROWS = [row for row in ROWS if row % 8 >= 2 and row >= 24]
TEST_ROWS = sorted(QUERY_ROWS + GALLERY_ROWS)
SPLITS = np.where(
    np.isin(ROWS, QUERY_ROWS), "query", np.where(np.isin(ROWS, GALLERY_ROWS), "gallery", "train")
)
SPLIT_CASES = create_cases(queries=QUERY_ROWS, gallery=GALLERY_ROWS)
MSMT = [f"{p:04d}/{p:04d}_{row:03d}_{CAMERAS[row]:02d}_0303noon_0008_0.jpg" for row, p in enumerate(LABELS)]


@pytest.fixture(scope="module")
def named_gallery():
    return Gallery.build(VECTORS, ids=IDS)


@pytest.fixture(scope="module")
def numbered_gallery():
    return Gallery.build(VECTORS)


def build_subset(rows, ids=IDS):
    return Gallery.build(VECTORS[rows], ids=ids and [ids[row] for row in rows])


def rename_splits(**new_names):
    return [new_names.get(split, split) for split in SPLITS]


@pytest.fixture
def in_shop(tmp_path):
    rows = (f"{IDS[row]:40} id_{LABELS[row]:08d} {SPLITS[row]}" for row in ROWS)
    return write_lines(tmp_path, "list_eval_partition.txt", 96, "image_name item_id evaluation_status", *rows)


def test_stanford_online_products(named_gallery, tmp_path):
    rows = (f"{59552 + row} {LABELS[row]} {LABELS[row] // 6} {IDS[row]}" for row in TEST_ROWS)
    truth = write_lines(tmp_path, "Ebay_test.txt", "image_id class_id super_class_id path", *rows)
    expected = create_cases(queries=TEST_ROWS, gallery=TEST_ROWS)
    assert_scores(evaluate_plain(build_subset(TEST_ROWS), truth), expected)
    assert_scores(evaluate_plain(build_subset(TEST_ROWS, None), truth), expected)
    with pytest.raises(InputError, match="--unlisted ignore"):
        evaluate_plain(named_gallery, truth)
    assert_scores(evaluate_plain(named_gallery, truth, unlisted="ignore"), expected)


def test_in_shop(named_gallery, numbered_gallery, in_shop):
    for gallery in (named_gallery, numbered_gallery, build_subset(TEST_ROWS, None)):
        assert_scores(evaluate_plain(gallery, in_shop), SPLIT_CASES)
    queries = {"queries": VECTORS[QUERY_ROWS], "query_ids": [IDS[row] for row in QUERY_ROWS]}
    for gallery in (named_gallery, build_subset(GALLERY_ROWS), build_subset(GALLERY_ROWS, None)):
        assert_scores(evaluate_plain(gallery, in_shop, **queries), SPLIT_CASES)
        assert_scores(evaluate_plain(gallery, in_shop, queries=VECTORS[QUERY_ROWS]), SPLIT_CASES)
    with pytest.raises(InputError, match="--queries"):
        evaluate_plain(build_subset(GALLERY_ROWS), in_shop)


def test_cub(named_gallery, numbered_gallery, tmp_path):
    labels = write_lines(
        tmp_path, "image_class_labels.txt", *(f"{row + 1} {LABELS[row] + 1}" for row in ROWS)
    )
    assert_scores(evaluate_plain(numbered_gallery, labels), create_cases())
    with pytest.raises(InputError, match="--count-from"):
        evaluate_plain(named_gallery, labels)
    write_lines(tmp_path, "images.txt", *(f"{row + 1} {IDS[row]}" for row in ROWS))
    for truth in (labels, tmp_path):
        assert_scores(evaluate_plain(named_gallery, truth), create_cases())
    assert_scores(
        evaluate_plain(build_subset(ROWS[48:]), tmp_path), create_cases(queries=ROWS[48:], gallery=ROWS[48:])
    )


def test_msmt17(tmp_path):
    query_rows, ranked = list(ROWS[::8]), [row for row in ROWS if row % 8]
    write_lines(tmp_path, "list_query.txt", *(f"{MSMT[row]} {LABELS[row]}" for row in query_rows))
    listed = write_lines(tmp_path, "list_gallery.txt", *(f"{MSMT[row]} {LABELS[row]}" for row in ranked))
    expected, whole = (
        create_cases(cameras=CAMERAS, queries=query_rows, gallery=ranked),
        build_subset(ROWS, MSMT),
    )
    assert_scores(evaluate_plain(whole, tmp_path), expected)
    queries = {"queries": VECTORS[query_rows], "query_ids": [MSMT[row] for row in query_rows]}
    for truth in (listed, tmp_path):
        assert_scores(evaluate_plain(build_subset(ranked, MSMT), truth, **queries), expected)
    with pytest.raises(InputError, match=r"not in list_gallery.txt"):
        evaluate_plain(whole, listed)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"is_query": SPLITS == "query", "is_gallery": (SPLITS == "gallery").astype(int)}, {}),
        ({"split": rename_splits(query="val", gallery="val"), "is_query": SPLITS == "query"}, {}),
        ({"evaluation_status": SPLITS}, {}),
        ({"Split": rename_splits(query="Probe", gallery="test")}, {}),
        ({"split": rename_splits(query="test", gallery="database")}, {"query_split": "test"}),
        (
            {"part": rename_splits(query="a", gallery="b")},
            {"split_column": "part", "query_split": "a", "gallery_split": "b"},
        ),
    ],
)
def test_split_columns(named_gallery, tmp_path, columns, options):
    assert_scores(
        evaluate_plain(named_gallery, write_table(tmp_path, id=IDS, label=LABELS, **columns), **options),
        SPLIT_CASES,
    )
    gallery = Gallery.build(VECTORS, metadata=create_records(label=LABELS, **columns))
    assert_scores(evaluate_plain(gallery, **options), SPLIT_CASES)


def test_items_that_are_both_query_and_gallery(named_gallery, tmp_path):
    truth = write_table(
        tmp_path, id=IDS, label=LABELS, is_query=SPLITS == "query", is_gallery=SPLITS != "train"
    )
    assert_scores(evaluate_plain(named_gallery, truth), create_cases(queries=QUERY_ROWS, gallery=TEST_ROWS))
    truth = write_table(
        tmp_path, id=IDS, label=LABELS, is_query=SPLITS != "train", is_gallery=SPLITS == "gallery"
    )
    assert_scores(evaluate_plain(named_gallery, truth), create_cases(queries=TEST_ROWS, gallery=GALLERY_ROWS))


def test_train_and_test(named_gallery, tmp_path):
    disjoint_classes = write_table(
        tmp_path, id=IDS, label=LABELS, split=rename_splits(query="test", gallery="test")
    )
    assert_scores(
        evaluate_plain(named_gallery, disjoint_classes), create_cases(queries=TEST_ROWS, gallery=TEST_ROWS)
    )
    shared = write_table(tmp_path, id=IDS, label=LABELS, split=rename_splits(query="test", gallery="train"))
    with pytest.raises(InputError, match=r"'test', 'train'.*--query-split and --gallery-split"):
        evaluate_plain(named_gallery, shared)
    train = [row for row in ROWS if row not in QUERY_ROWS]
    report = evaluate_plain(named_gallery, shared, query_split="test", gallery_split="train")
    assert_scores(report, create_cases(queries=QUERY_ROWS, gallery=train))
    assert_scores(
        evaluate_plain(named_gallery, shared, query_split="all", gallery_split="all"), create_cases()
    )
    assert_scores(
        evaluate_plain(build_subset(QUERY_ROWS), shared), create_cases(queries=QUERY_ROWS, gallery=QUERY_ROWS)
    )


@pytest.mark.parametrize("market", [False, True])
def test_directories_named_after_splits(market):
    ids, cameras = [f"{SPLITS[row]}/kind{LABELS[row]}/{row}.jpg" for row in ROWS], None
    if market:
        directories, cameras = rename_splits(gallery="bounding_box_test", train="bounding_box_train"), CAMERAS
        ids = [f"{directories[row]}/{LABELS[row]:04d}_c{CAMERAS[row]}s1_{row}.jpg" for row in ROWS]
    ids[0] = "map.jpg"
    gallery = Gallery.build(
        VECTORS, ids=ids, metadata=create_records(label=[id.rpartition("/")[0] for id in ids])
    )
    assert_scores(
        evaluate_plain(gallery), create_cases(cameras=cameras, queries=QUERY_ROWS, gallery=GALLERY_ROWS)
    )


def test_reranking_does_not_draw_on_items_outside_the_gallerys_split(named_gallery, in_shop):
    options = {"rerank": {"method": "gallery", "k1": 6, "k2": 3, "lambda": 0.3}, "per_query": True}
    apart = evaluate(build_subset(GALLERY_ROWS), in_shop, queries=VECTORS[QUERY_ROWS], **options)
    together = evaluate(named_gallery, in_shop, **options)
    assert together.reranked["all"] == pytest.approx(apart.reranked["all"])
    assert together.gallery.size == len(GALLERY_ROWS)
    assert {example.id for example in together.examples.gained} <= {IDS[row] for row in QUERY_ROWS}
    assert tune(named_gallery, in_shop, rerank="alpha_qe").baseline == pytest.approx(
        apart.baseline["all"]["map"]
    )


def test_a_ranking_is_held_to_the_split(in_shop, tmp_path):
    order = sort_by_cosine(VECTORS, VECTORS)
    lists = [" ".join(IDS[row] for row in order[query]) for query in QUERY_ROWS[1:]]
    ranking = write_table(tmp_path, "r.csv", id=[IDS[row] for row in QUERY_ROWS[1:]], images=lists)
    assert_scores(evaluate(truth=in_shop, ranking=ranking), [([], *SPLIT_CASES[0][1:]), *SPLIT_CASES[1:]])


SCALED = np.round(VECTORS * np.linspace(0.3, 3, len(VECTORS))[:, None]).astype(np.float32)
SQUARED = ((np.round(QUERIES)[:, None] - SCALED) ** 2).sum(axis=2)
# The last of tied neighbours comes first, and nearkin takes the first.
NEAREST = len(SCALED) - 1 - np.argsort(SQUARED[:, ::-1], axis=1, kind="stable")[:, :30]


def test_a_file_of_ann_benchmarks_brings_its_metric_and_its_truth(tmp_path):
    with h5py.File(tmp_path / "set.hdf5", "w") as file:
        file.attrs["distance"] = "euclidean"
        file["train"], file["test"], file["neighbors"] = SCALED, np.round(QUERIES), NEAREST
        file["distances"] = np.sqrt(np.take_along_axis(SQUARED, NEAREST, axis=1))
    for truth in (None, tmp_path / "set.hdf5"):
        report = evaluate_plain(tmp_path / "set.hdf5", truth)
        assert (report.protocol, report.metric) == ("knn", "l2")
        assert (report.baseline["all"]["knn_recall@10"], report.baseline["all"]["knn_recall@1"]) == (1, 1)


def test_true_neighbours_of_another_metric_are_rejected_until_one_is_stated(tmp_path):
    np.save(tmp_path / "base.npy", SCALED)
    np.column_stack([np.full(len(NEAREST), 30), NEAREST]).astype("<i4").tofile(tmp_path / "gt.ivecs")
    paths = tmp_path / "base.npy", tmp_path / "gt.ivecs"
    with pytest.raises(InputError, match="--metric"):
        evaluate_plain(*paths, queries=np.round(QUERIES))
    assert (
        evaluate_plain(*paths, queries=np.round(QUERIES), build={"metric": "l2"}).baseline["all"][
            "knn_recall@10"
        ]
        == 1
    )


def test_recall_of_an_approximate_search(tmp_path):
    found = NEAREST[:, :10].copy()
    found[:, 7:9], found[:, 9] = NEAREST[:, 20:22], -1
    np.save(tmp_path / "gt.npy", NEAREST), np.save(tmp_path / "I.npy", found)
    scores = evaluate(truth=tmp_path / "gt.npy", ranking=tmp_path / "I.npy").baseline["all"]
    assert scores == pytest.approx(
        {"knn_recall@10": 0.7, "knn_recall@1": 1, "knn_recall@100": 0.3, "queries": 24}
    )


ORDER = np.array(sort_by_cosine(QUERIES, VECTORS))
POSITIVES = [np.flatnonzero(label == LABELS).tolist() for label in QUERY_LABELS]


@pytest.fixture
def gnd(tmp_path):
    return write_lines(
        tmp_path, "gnd.json", json.dumps({"imlist": IDS, "gnd": [{"ok": rows} for rows in POSITIVES]})
    )


def save_matrix(directory, name, matrix):
    if name.endswith(".mat"):
        scipy.io.savemat(directory / name, {"ranks": matrix.astype(float)})
    elif name.endswith(".npy"):
        np.save(directory / name, matrix)
    else:
        np.savetxt(directory / name, matrix, "%d", "," if name.endswith(".csv") else " ")
    return directory / name


@pytest.mark.parametrize(
    ("name", "matrix"),
    [
        ("r.npy", ORDER),
        ("r.npy", ORDER.T),
        ("r.npy", ORDER[:, :24].T),
        ("r.mat", ORDER.T + 1),
        ("r.mat", ORDER.T),
        ("r.csv", ORDER[:, :20]),
        ("r.txt", ORDER[:, :6]),
    ],
)
def test_a_rank_matrix(named_gallery, gnd, tmp_path, name, matrix):
    depth = matrix.size // len(QUERIES)
    expected = [
        (ranked[:depth], dict.fromkeys(rows, 1))
        for ranked, rows in zip(ORDER.tolist(), POSITIVES, strict=True)
    ]
    for gallery in (None, named_gallery):
        assert_scores(
            evaluate(gallery, gnd, ranking=save_matrix(tmp_path, name, matrix)), expected, trapezoid=True
        )


def test_a_rank_matrix_under_labels(named_gallery, in_shop, tmp_path):
    all_pairs = save_matrix(tmp_path, "each.npy", np.array(sort_by_cosine(VECTORS, VECTORS)))
    assert_scores(
        evaluate(truth=write_table(tmp_path, id=IDS, label=LABELS), ranking=all_pairs), create_cases()
    )
    split = save_matrix(
        tmp_path, "split.npy", np.array(sort_by_cosine(VECTORS[QUERY_ROWS], VECTORS[GALLERY_ROWS]))
    )
    for gallery in (None, named_gallery):
        assert_scores(evaluate(gallery, in_shop, ranking=split), SPLIT_CASES)
    ids = {
        "build": {"ids": [MSMT[row] for row in GALLERY_ROWS]},
        "query_ids": [MSMT[row] for row in QUERY_ROWS],
    }
    assert_scores(
        evaluate(ranking=split, **ids),
        create_cases(cameras=CAMERAS, queries=QUERY_ROWS, gallery=GALLERY_ROWS),
    )


@pytest.mark.parametrize(
    ("name", "matrix", "message"),
    [
        ("r.npy", QUERIES @ VECTORS.T, "no row number.*argsort"),
        ("r.npy", ORDER[:20], "20 lists, for 24 queries"),
        ("r.npy", np.argsort(np.random.default_rng(0).random((24, 120))), "go up to '119'"),
        ("r.npy", (np.arange(24)[:, None] + np.arange(24)) % 24, "--layout"),
        ("r.csv", np.column_stack([np.arange(24), ORDER[:, :9]]), "column of query numbers"),
        ("r.mat", ORDER[:, :5].clip(1, 90), "--count-from"),
    ],
)
def test_a_ambiguous_rank_matrix_is_rejected(gnd, tmp_path, name, matrix, message):
    with pytest.raises(InputError, match=message):
        evaluate(truth=gnd, ranking=save_matrix(tmp_path, name, matrix))
