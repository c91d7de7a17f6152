"""Ground truth meets the right items and queries, or is rejected with a name from each side."""

import json

import numpy as np
import pytest

from evaluation.reference_metrics import generate_clusters, sort_by_cosine
from evaluation.synthetic import (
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
from nearkin import Gallery, evaluate
from nearkin.errors import InputError
from nearkin.formats.vectors import VectorFile

QUERY_ROWS = list(ROWS[::8])
SHUFFLED_ROWS = np.random.default_rng(0).permutation(len(ROWS))


@pytest.fixture(scope="module")
def named_gallery():
    return Gallery.build(VECTORS, ids=IDS, metadata=create_records(label=LABELS))


@pytest.fixture(scope="module")
def numbered_gallery():
    return Gallery.build(VECTORS)


@pytest.fixture(scope="module")
def padded_gallery():
    return Gallery.build(VECTORS, ids=[f"{row + 40:03d}.jpg" for row in ROWS])


def write_json(directory, content):
    return write_lines(directory, "truth.json", json.dumps(content))


@pytest.mark.parametrize(
    "form", ["names", "names, bare queries", "imlist", "qidx", "holidays", "rows", "qrels"]
)
def test_the_query_image_is_no_wrong_hit(request, tmp_path, form):
    others = {row: list(range(row + 1, row + 8)) for row in QUERY_ROWS}
    gnd = [{"ok": rows} for rows in others.values()]
    truth = {
        "imlist": {"imlist": IDS, "qimlist": [IDS[row] for row in QUERY_ROWS], "gnd": gnd},
        "qidx": {"qidx": QUERY_ROWS, "gnd": gnd},
        "holidays": {"imlist": [f"p{row}" for row in ROWS], "qidx": QUERY_ROWS, "gnd": gnd},
        "rows": gnd,
        "qrels": {IDS[query]: {IDS[row]: 1 for row in rows} for query, rows in others.items()},
    }.get(form, {IDS[query]: [IDS[row] for row in rows] for query, rows in others.items()})
    gallery = request.getfixturevalue(
        "numbered_gallery" if form in ("imlist", "qidx", "rows") else "named_gallery"
    )
    # Where a name says which item a query is, its vector need not be that item's very own.
    queries = VECTORS[QUERY_ROWS] if form == "rows" else VECTORS[QUERY_ROWS] + 0.01
    ids = [IDS[row] for row in QUERY_ROWS] if form in ("names", "qrels") else None
    report = evaluate_plain(gallery, write_json(tmp_path, truth), queries=queries, query_ids=ids)
    order = sort_by_cosine(queries, VECTORS)
    expected = [
        (ranked, dict.fromkeys(others[row], 1), [row]) for ranked, row in zip(order, QUERY_ROWS, strict=True)
    ]
    assert_scores(report, expected, trapezoid=form != "qrels")


def test_a_ranking_of_holidays_may_start_with_the_query(tmp_path):
    ranking = write_lines(tmp_path, "r.csv", "id,images", "100000,100000 100001 100100")
    assert (
        evaluate(truth=write_json(tmp_path, {"100000": ["100001"]}), ranking=ranking).baseline["all"]["map"]
        == 1
    )


def test_a_topic_is_not_the_document_with_its_number(numbered_gallery, tmp_path):
    positives = [dict.fromkeys(np.flatnonzero(label == LABELS).tolist(), 1) for label in QUERY_LABELS]
    report = evaluate_plain(
        numbered_gallery, write_json(tmp_path, dict(enumerate(positives))), queries=QUERIES
    )
    assert_scores(report, list(zip(sort_by_cosine(QUERIES, VECTORS), positives, strict=True)))


@pytest.mark.parametrize("metadata", [None, create_records(label=LABELS[QUERY_ROWS])])
def test_an_unnamed_copy_of_an_item_is_that_item(named_gallery, metadata):
    report = evaluate_plain(
        named_gallery, queries=VectorFile(VECTORS[QUERY_ROWS].astype(np.float16), None, metadata)
    )
    assert report.baseline["all"]["map"] == pytest.approx(
        evaluate_plain(
            named_gallery, queries=VectorFile(VECTORS[QUERY_ROWS], [IDS[row] for row in QUERY_ROWS])
        ).baseline["all"]["map"],
        abs=1e-3,
    )
    assert_scores(
        evaluate_plain(named_gallery, queries=VectorFile(VECTORS[QUERY_ROWS], None, metadata)),
        create_cases(queries=QUERY_ROWS),
    )


def test_numbered_queries_do_not_take_the_labels_of_the_items_with_their_numbers(numbered_gallery, tmp_path):
    with pytest.raises(InputError, match="--query-ids"):
        evaluate_plain(
            numbered_gallery,
            write_table(tmp_path, id=ROWS, label=LABELS),
            queries=QUERIES,
            query_ids=range(24),
        )


def test_ids_that_lost_their_zeros_keep_their_labels(padded_gallery, tmp_path):
    assert_scores(
        evaluate_plain(
            padded_gallery, write_table(tmp_path, id=SHUFFLED_ROWS + 40, label=LABELS[SHUFFLED_ROWS])
        ),
        create_cases(),
    )


def test_query_ids_that_lost_their_zeros_keep_their_labels(padded_gallery, tmp_path):
    truth = write_table(tmp_path, id=[*range(40, 136), *range(1, 25)], label=[*LABELS, *QUERY_LABELS])
    report = evaluate_plain(
        padded_gallery, truth, queries=QUERIES, query_ids=[f"{index:03d}" for index in range(1, 25)]
    )
    positives = [dict.fromkeys(np.flatnonzero(label == LABELS).tolist(), 1) for label in QUERY_LABELS]
    assert_scores(report, list(zip(sort_by_cosine(QUERIES, VECTORS), positives, strict=True)))


@pytest.mark.parametrize("form", ["{}", "{:03d}.jpg"])
def test_ids_from_1_in_any_order_are_rejected_until_the_first_is_stated(numbered_gallery, tmp_path, form):
    truth = write_table(tmp_path, id=map(form.format, SHUFFLED_ROWS + 1), label=LABELS[SHUFFLED_ROWS])
    with pytest.raises(InputError, match="--count-from 1"):
        evaluate_plain(numbered_gallery, truth)
    assert_scores(evaluate_plain(numbered_gallery, truth, count_from=1), create_cases())
    assert_scores(
        evaluate_plain(
            numbered_gallery, write_table(tmp_path, id=SHUFFLED_ROWS, label=LABELS[SHUFFLED_ROWS])
        ),
        create_cases(),
    )


@pytest.mark.parametrize("count", [90, 100])
def test_ids_from_1_for_another_number_of_rows_are_rejected(numbered_gallery, tmp_path, count):
    with pytest.raises(InputError, match="--count-from"):
        evaluate_plain(
            numbered_gallery, write_table(tmp_path, id=range(1, count + 1), label=np.arange(count) // 8)
        )


def test_ids_from_1_are_not_shifted_onto_provided_ids_from_0(tmp_path):
    gallery = Gallery.build(VECTORS, ids=[f"{row:03d}" for row in ROWS])
    truth = write_table(tmp_path, id=range(1, 97), label=LABELS)
    with pytest.raises(InputError, match=r"such as '96'.*such as '000'"):
        evaluate_plain(gallery, truth)
    assert_scores(evaluate_plain(gallery, truth, count_from=1), create_cases())


def test_qrels_from_1(numbered_gallery, tmp_path):
    lines = [
        f"{index + 1} 0 {row + 1} 1"
        for index, label in enumerate(QUERY_LABELS)
        for row in np.flatnonzero(label == LABELS)
    ]
    truth = write_lines(tmp_path, "qrels", *sorted(lines))
    with pytest.raises(InputError, match="--count-from 1"):
        evaluate_plain(numbered_gallery, truth, queries=QUERIES)
    positives = [dict.fromkeys(np.flatnonzero(label == LABELS).tolist(), 1) for label in QUERY_LABELS]
    expected = list(zip(sort_by_cosine(QUERIES, VECTORS), positives, strict=True))
    assert_scores(evaluate_plain(numbered_gallery, truth, queries=QUERIES, count_from=1), expected)


def test_the_id_column_is_the_one_that_matches(named_gallery, tmp_path):
    assert_scores(
        evaluate_plain(named_gallery, write_table(tmp_path, id=SHUFFLED_ROWS, image_path=IDS, label=LABELS)),
        create_cases(),
    )
    truth = write_table(tmp_path, file=IDS[::-1][1:] + IDS[-1:], path=IDS, label=LABELS)
    with pytest.raises(InputError, match="--id-column"):
        evaluate_plain(named_gallery, truth)
    assert_scores(evaluate_plain(named_gallery, truth, id_column="path"), create_cases())
    assert_scores(
        evaluate_plain(named_gallery, write_table(tmp_path, photo=IDS, label=LABELS), id_column="photo"),
        create_cases(),
    )


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (IDS[:10] + [f"other{row}" for row in ROWS[10:]], "such as 'other10'.*such as 'photos/p10.jpg'"),
        (IDS[:10], "86 of the gallery's 96 items .*'photos/p10.jpg'.*--unlisted"),
        ([*IDS[:90], "photos/P90.jpg"], "'photos/P90.jpg'.*'photos/p90.jpg'"),
        (IDS + [f"train{row}" for row in ROWS], "such as 'train0'.*--missing"),
    ],
)
def test_a_table_for_other_items_is_rejected(named_gallery, tmp_path, ids, message):
    with pytest.raises(InputError, match=message):
        evaluate_plain(named_gallery, write_table(tmp_path, id=ids, label=np.resize(LABELS, len(ids))))


def test_the_user_says_what_becomes_of_items_on_one_side_only(named_gallery, tmp_path):
    few = write_table(tmp_path, id=IDS[:16], label=LABELS[:16])
    assert_scores(evaluate_plain(named_gallery, few, unlisted="distractors"), create_cases(queries=range(16)))
    assert_scores(
        evaluate_plain(named_gallery, few, unlisted="ignore"),
        create_cases(queries=range(16), gallery=range(16)),
    )
    more = write_table(tmp_path, id=IDS + [f"train{row}" for row in ROWS], label=[*LABELS, *LABELS])
    assert_scores(evaluate_plain(named_gallery, more, missing="ignore"), create_cases())
    lacking = dict.fromkeys(range(100, 108), 1)
    assert_scores(
        evaluate_plain(named_gallery, more, missing="count"),
        [(a, b | lacking, c) for a, b, c in create_cases()],
    )


@pytest.mark.parametrize(("classes", "seed"), [(15, 1), (30, 5)])
def test_positions_are_rejected_on_a_larger_gallery_of_other_items(tmp_path, classes, seed):
    gnd = [{"ok": np.flatnonzero(label == LABELS).tolist()} for label in QUERY_LABELS]
    truth = write_json(tmp_path, {"imlist": IDS, "gnd": gnd})
    vectors, _, queries, _ = generate_clusters(seed, classes)
    gallery = Gallery.build(np.random.default_rng(0).permutation(vectors))
    with pytest.raises(
        InputError, match=f"such as 'photos/p0.jpg'.*'{len(vectors) - 1}'.*--unlisted distractors"
    ):
        evaluate_plain(gallery, truth, queries=queries[:24])
    assert (
        evaluate_plain(gallery, truth, queries=queries[:24], unlisted="distractors").baseline["all"][
            "queries"
        ]
        == 24
    )


def test_a_judged_query_with_nothing_relevant_scores_0_as_in_trec_eval(tmp_path):
    qrels = write_lines(tmp_path, "qrels", "1 0 a 1", "2 0 b 0", "3 0 c 0")
    report = evaluate(truth=qrels, ranking=write_lines(tmp_path, "run", "1 Q0 a 1 1 t", "2 Q0 b 1 1 t"))
    assert report.baseline["all"] == {"map": 0.5, "mrr": 0.5, "p@10": 0.05, "ndcg@10": 0.5, "queries": 2}
    assert report.skipped == {"all": 1}


def test_a_report_names_its_files(tmp_path):
    np.save(tmp_path / "g.npy", VECTORS)
    report = evaluate_plain(
        tmp_path / "g.npy", write_table(tmp_path, id=IDS, label=LABELS), build={"ids": IDS}
    )
    assert report.files.model_dump(exclude_none=True) == {"gallery": "g.npy", "truth": "t.csv"}
