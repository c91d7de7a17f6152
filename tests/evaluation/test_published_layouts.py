"""Data sets whose ground truth lies in names, directories or lists without a header."""

import re
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from evaluation.reference_metrics import compute_mean_scores, generate_clusters, sort_by_cosine
from evaluation.synthetic import (
    CAMERAS,
    IDS,
    LABELS,
    QUERIES,
    ROWS,
    VECTORS,
    assert_scores,
    create_cases,
    evaluate_plain,
    write_lines,
    write_table,
)
from nearkin import Gallery, compare, evaluate, tune
from nearkin.errors import InputError
from nearkin.evaluation import datasets
from nearkin.evaluation.ranking import Ranker

QUERY_ROWS = list(ROWS[::8])
GALLERY_ROWS = [row for row in ROWS if row % 8]
SPLIT_CASES = create_cases(cameras=CAMERAS, queries=QUERY_ROWS, gallery=GALLERY_ROWS)
VERI_NAMES = [f"{LABELS[row] + 2:04d}_c{CAMERAS[row]:03d}_{row:08d}_0.jpg" for row in ROWS]


def evaluate_ids(ids, vectors=VECTORS, truth=None, **options):
    return evaluate_plain(vectors, truth, build={"ids": ids}, **options)


@pytest.mark.parametrize(
    ("query_directory", "gallery_directory"),
    [
        ("image_query/", "image_test/"),
        ("/data/test/VeRi/image_query/", "/data/test/VeRi/image_test/"),
        ("D:\\Market\\query\\", "D:\\Market\\bounding_box_test\\"),
    ],
)
def test_directories_in_ids_define_the_split(query_directory, gallery_directory):
    ids = [(gallery_directory if row % 8 else query_directory) + VERI_NAMES[row] for row in ROWS]
    assert_scores(evaluate_ids(ids), SPLIT_CASES)


def test_veri_queries_are_also_test_images_and_training_images_take_no_part():
    rows = [*QUERY_ROWS[2:], *ROWS]
    directories = ["image_query"] * 10 + ["image_train"] * 16 + ["image_test"] * 80
    ids = [f"{directory}/{VERI_NAMES[row]}" for directory, row in zip(directories, rows, strict=True)]
    expected = create_cases(cameras=CAMERAS, queries=QUERY_ROWS[2:], gallery=ROWS[16:])
    assert_scores(evaluate_ids(ids, VECTORS[rows]), expected)


def test_a_query_directory_splits_subdirectories_and_tables_of_labels(tmp_path):
    ids = [f"{'gallery' if row % 8 else 'query'}/class{LABELS[row]}/{row}.jpg" for row in ROWS]
    expected = create_cases(queries=QUERY_ROWS, gallery=GALLERY_ROWS)
    assert_scores(evaluate_ids(ids), expected)
    truth = write_table(tmp_path, id=ids, label=LABELS)
    assert_scores(evaluate_ids(ids, truth=truth), expected)
    assert_scores(evaluate_ids(ids, truth=truth, query_split="all", gallery_split="all"), create_cases())


def test_several_sets_of_splits_are_rejected():
    ids = [f"{['val', 'test'][row % 2]}/{['queries', 'database'][row % 8 > 1]}/{row}.jpg" for row in ROWS]
    with pytest.raises(InputError, match="several sets of queries and gallery, in test, val"):
        evaluate_ids(ids)


@pytest.mark.parametrize("root", ["", "bbox_test/"])
def test_mars_names_give_cameras_junk_distractors_and_tracklets(root):
    people = [["00-1", "0000"][label] if label < 2 else f"{label:04d}" for label in LABELS]
    ids = [f"{root}{people[row]}/{people[row]}C{CAMERAS[row]}T0001F{row:03d}.jpg" for row in ROWS]
    labels = [label if label > 1 else None for label in LABELS]
    assert_scores(evaluate_ids(ids), create_cases(labels, CAMERAS, gallery=ROWS[8:]))
    assert evaluate_ids(ids, views_by="tracklet").baseline["all"]["queries"] == 40


@pytest.fixture
def vehicle_list(tmp_path):
    return write_lines(tmp_path, "test_list_800.txt", *(f"{row:07d} {LABELS[row]}" for row in ROWS[8:]))


def test_vehicle_id_averages_ten_draws_of_one_gallery_image(vehicle_list):
    gallery = Gallery.build(VECTORS, ids=[f"image/{row:07d}.jpg" for row in ROWS])
    report = evaluate_plain(gallery, vehicle_list, per_query=True)
    query_rows = np.array([int(Path(query.name).stem) for query in report.per_query]).reshape(10, 77)
    cases = []
    for rows in query_rows.tolist():
        drawn_rows = [row for row in ROWS[8:] if row not in rows]
        assert LABELS[drawn_rows].tolist() == [*range(1, 12)]
        cases += create_cases(queries=rows, gallery=drawn_rows)
    assert_scores(report, cases)
    assert len(np.unique(query_rows, axis=0)) == 10

    reversed_gallery = Gallery.build(VECTORS[::-1], ids=[f"{row:07d}" for row in ROWS[::-1]])
    assert evaluate_plain(reversed_gallery, vehicle_list).baseline["all"] == pytest.approx(
        report.baseline["all"]
    )
    ranking = np.array(sort_by_cosine(VECTORS, VECTORS))
    assert compare(gallery, vehicle_list, rankings=ranking).rows[1].change["all"].unchanged == 770
    leave_one_out = evaluate_plain(gallery, vehicle_list, protocol="labels", unlisted="ignore")
    assert_scores(leave_one_out, create_cases(queries=ROWS[8:], gallery=ROWS[8:]))


def test_vehicle_id_keeps_a_split_that_the_user_made(vehicle_list):
    gallery_rows, query_rows = QUERY_ROWS[1:], GALLERY_ROWS[7:]
    queries = {"queries": VECTORS[query_rows], "query_ids": [f"{row:07d}" for row in query_rows]}
    report = evaluate_ids(
        [f"{row:07d}" for row in gallery_rows], VECTORS[gallery_rows], vehicle_list, **queries
    )
    assert_scores(report, create_cases(queries=query_rows, gallery=gallery_rows))


REFERENCES = generate_clusters(seed=5, classes=40, class_size=1)[0]
COPIES = REFERENCES[:20] + np.random.default_rng(0).normal(size=(20, 16)).astype(np.float32)
COPIES[12:] = np.random.default_rng(1).normal(size=(8, 16))
QUERY_IDS, REFERENCE_IDS = [f"Q{index:05d}" for index in range(20)], [f"R{row:06d}" for row in range(40)]


def compute_micro_ap(distances, positive_count=12):
    is_positive = np.eye(*distances.shape, dtype=bool) & (np.arange(len(distances)) < positive_count)[:, None]
    ranks = 1 + np.flatnonzero(is_positive.ravel()[np.argsort(distances, axis=None)])
    return np.mean(np.arange(1, positive_count + 1) / ranks)


@pytest.mark.parametrize("header", [["query_id,reference_id"], []])
@pytest.mark.parametrize(("row_count", "query_count"), [(20, 20), (12, 20), (15, 15)])
def test_disc21_is_scored_by_micro_ap(tmp_path, header, row_count, query_count):
    """A file of matches alone makes every other query a distractor. Otherwise it lists its own queries."""
    with h5py.File(tmp_path / "descriptors.h5", "w") as file:
        file["query"], file["query_ids"] = COPIES, np.array(QUERY_IDS, "S")
        file["reference"], file["reference_ids"] = REFERENCES, np.array(REFERENCE_IDS, "S")
    rows = (f"{QUERY_IDS[row]},{REFERENCE_IDS[row] if row < 12 else ''}" for row in range(row_count))
    truth = write_lines(tmp_path, "truth.csv", *header, *rows)
    report = evaluate_plain(tmp_path / "descriptors.h5", truth, build={"metric": "l2"})
    distances = np.linalg.norm(COPIES[:query_count, None] - REFERENCES, axis=2)
    assert (report.protocol, report.baseline["all"]["queries"]) == ("copy_detection", 12)
    assert report.baseline["all"]["micro_ap"] == pytest.approx(compute_micro_ap(distances))
    assert report.baseline["all"]["micro_ap"] < report.baseline["all"]["map"]


@pytest.mark.parametrize("rerank", [{"method": "gallery", "k1": 4, "k2": 2}, {"method": "pool", "pool": 10}])
def test_reranked_micro_ap_is_that_of_searches_and_of_their_submission(tmp_path, rerank):
    gallery = Gallery.build(REFERENCES, ids=REFERENCE_IDS, rerank=rerank)
    truth = write_table(tmp_path, query_id=QUERY_IDS[:12], reference_id=REFERENCE_IDS[:12])
    distances = np.empty((20, 40))
    for query, hits in enumerate(gallery.search_batch(COPIES, k=40, exact=True)):
        distances[query, [REFERENCE_IDS.index(hit.id) for hit in hits]] = [hit.distance for hit in hits]
    report = evaluate(gallery, truth, queries=COPIES, query_ids=QUERY_IDS)
    assert report.reranked["all"]["micro_ap"] == pytest.approx(compute_micro_ap(distances), abs=1e-4)

    columns = {"query_id": np.repeat(QUERY_IDS, 40), "reference_id": REFERENCE_IDS * 20}
    submission = write_table(tmp_path, "submission.csv", **columns, score=-distances.ravel())
    scores = evaluate(truth=truth, ranking=submission).baseline["all"]
    assert scores["micro_ap"] == pytest.approx(compute_micro_ap(distances), abs=1e-4)
    with pytest.raises(InputError, match="this ranking has none"):
        evaluate(truth=truth, ranking={"Q00000": ["R000000"]})


# Each class lies along 28 m of a street, and the last query is far from every other image.
EASTINGS = 584_000 + 100.0 * LABELS + 4 * (np.array(ROWS) % 8) - 40 * (np.array(ROWS) == 88)
PLACE_NAMES = [
    f"@{EASTINGS[row]:010.2f}@4476709.92@17@T@040.44@-079.99@pano{row}@00@@@@@@@.jpg" for row in ROWS
]


@pytest.mark.parametrize("layout", ["directories", "query file", "leave one out"])
def test_place_names_are_scored_within_25_metres(layout):
    query_rows, gallery_rows = (ROWS, ROWS) if layout == "leave one out" else (QUERY_ROWS, GALLERY_ROWS)
    if layout == "directories":
        report = evaluate_ids(
            [f"test/{'database' if row % 8 else 'queries'}/{PLACE_NAMES[row]}" for row in ROWS]
        )
    elif layout == "query file":
        queries = {"queries": VECTORS[query_rows], "query_ids": [PLACE_NAMES[row] for row in query_rows]}
        report = evaluate_ids([PLACE_NAMES[row] for row in gallery_rows], VECTORS[gallery_rows], **queries)
    else:
        report = evaluate_ids(PLACE_NAMES)
    order = sort_by_cosine(VECTORS, VECTORS)
    rankings = [[row for row in order[query] if row in gallery_rows and row != query] for query in query_rows]
    is_near = np.abs(EASTINGS[np.array(rankings)] - EASTINGS[query_rows][:, None]) <= 25
    expected = {f"recall@{k}": is_near[:, :k].any(axis=1).mean() for k in (1, 5, 10, 20)}
    cases = [
        (rows, dict.fromkeys(np.array(rows)[near].tolist(), 1))
        for rows, near in zip(rankings, is_near, strict=True)
    ]
    expected["map"] = compute_mean_scores(cases, ["map"])["map"] * (1 - 1 / len(query_rows))
    assert report.baseline["all"] == pytest.approx({**expected, "queries": len(query_rows)})


def test_place_queries_need_positions():
    with pytest.raises(InputError, match="--query-ids"):
        evaluate_ids(PLACE_NAMES, queries=QUERIES)


def write_pid_list(directory, name, rows, paths):
    return write_lines(directory, name, *(f"{LABELS[row] + 2:04d},images/{paths[row]}" for row in rows))


@pytest.mark.parametrize(("paths", "options"), [(VERI_NAMES, {}), (IDS, {"label_column": "1"})])
def test_the_id_column_of_headerless_lists_applies_to_the_query_ids(tmp_path, paths, options):
    build = {"ids": write_pid_list(tmp_path, "test.csv", GALLERY_ROWS, paths), "id_column": "2"}
    query_ids = write_pid_list(tmp_path, "query.csv", QUERY_ROWS, paths)
    report = evaluate_plain(
        VECTORS[GALLERY_ROWS], queries=VECTORS[QUERY_ROWS], query_ids=query_ids, build=build, **options
    )
    cameras = None if options else CAMERAS
    assert_scores(report, create_cases(cameras=cameras, queries=QUERY_ROWS, gallery=GALLERY_ROWS))


def test_headerless_lists_are_ground_truth(tmp_path):
    assert_scores(evaluate_ids(IDS, truth=write_pid_list(tmp_path, "all.csv", ROWS, IDS)), create_cases())
    truth = write_pid_list(tmp_path, "veri.csv", ROWS, VERI_NAMES)
    assert_scores(evaluate_ids(VERI_NAMES, truth=truth), create_cases(cameras=CAMERAS))
    truth = write_lines(tmp_path, "wild.txt", *(f"{IDS[row]} {LABELS[row]} {CAMERAS[row]}" for row in ROWS))
    with pytest.raises(InputError, match="number the columns"):
        evaluate_ids(IDS, truth=truth)
    report = evaluate_ids(IDS, truth=truth, label_column="2", camera_column="3")
    assert_scores(report, create_cases(cameras=CAMERAS))


def test_a_torch_file_of_features_and_labels(tmp_path):
    torch = pytest.importorskip("torch")
    arrays = {
        "qf": VECTORS[QUERY_ROWS],
        "ql": LABELS[QUERY_ROWS],
        "gf": VECTORS[GALLERY_ROWS],
        "gl": LABELS[GALLERY_ROWS],
    }
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, tmp_path / "features.pth")
    assert_scores(
        evaluate_plain(tmp_path / "features.pth"), create_cases(queries=QUERY_ROWS, gallery=GALLERY_ROWS)
    )


def test_the_documented_reader_is_one_file(tmp_path, monkeypatch, request):
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    source = re.search(r"## Adding a data set\n.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "group_lists.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr(datasets, "__path__", [*datasets.__path__, str(tmp_path)])
    datasets.list_readers.cache_clear()
    request.addfinalizer(datasets.list_readers.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop(f"{datasets.__name__}.group_lists"))

    lines = (" ".join(IDS[start : start + 8]) for start in ROWS[::8])
    truth = write_lines(tmp_path, "shop.groups", *lines)
    assert_scores(evaluate_ids(IDS, truth=truth), create_cases())
    assert tune(VECTORS, truth, build={"ids": IDS}, rerank="alpha_qe").queries == 96


@pytest.mark.parametrize("count", [1, 30, 799, 900])
def test_the_nearest_pairs_do_not_depend_on_the_chunks(count):
    ranker = Ranker(Gallery.build(REFERENCES, metric="l2").get_snapshot(), COPIES, ["none"])
    ranker.chunk_size = 3
    ((queries, rows, _),) = ranker.find_nearest_pairs(count)
    distances = np.linalg.norm(COPIES[:, None] - REFERENCES, axis=2)
    assert sorted(queries * 40 + rows) == sorted(np.argsort(distances, axis=None)[:count])
