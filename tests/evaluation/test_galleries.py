"""Evaluating galleries: ids, positions and queries are matched, and scores equal the reference's."""

import json
import pickle

import numpy as np
import pytest

from evaluation.reference_metrics import compute_mean_scores, generate_clusters, sort_by_cosine
from nearkin.errors import InputError
from nearkin.evaluation import scoring
from nearkin.evaluation.evaluator import evaluate
from nearkin.formats.vectors import VectorFile
from nearkin.local_gallery import Gallery

VECTORS, LABELS, QUERIES, QUERY_LABELS = generate_clusters(seed=1)
ORDER = sort_by_cosine(QUERIES, VECTORS)
IMLIST = [f"image{row}" for row in range(len(VECTORS))]
QIMLIST = [f"query{index}" for index in range(len(QUERIES))]
IDS = [f"jpg/{name}.jpg" for name in IMLIST]


def get_positives(label, excluding=()):
    return {row: 1 for row in np.flatnonzero(label == LABELS).tolist() if row not in excluding}


GND = [
    {"easy": rows[:4], "hard": rows[4:7], "junk": rows[7:]}
    for rows in (list(get_positives(label)) for label in QUERY_LABELS)
]


@pytest.fixture(scope="module")
def named_gallery():
    return Gallery.build(VECTORS, ids=IDS, metadata=[{"label": int(label)} for label in LABELS])


@pytest.fixture(scope="module")
def numbered_gallery():
    return Gallery.build(VECTORS)


@pytest.fixture
def gnd(tmp_path):
    (tmp_path / "gnd.pkl").write_bytes(pickle.dumps({"imlist": IMLIST, "qimlist": QIMLIST, "gnd": GND}))
    return tmp_path / "gnd.pkl"


@pytest.fixture
def table(tmp_path):
    rows = zip(IMLIST + QIMLIST, [*LABELS, *QUERY_LABELS], strict=True)
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{id},{label}\n" for id, label in rows))
    return tmp_path / "labels.csv"


def assert_medium(scores, order):
    cases = [
        (ranked, dict.fromkeys(entry["easy"] + entry["hard"], 1), entry["junk"])
        for ranked, entry in zip(order, GND, strict=True)
    ]
    assert scores["medium"] == pytest.approx(compute_mean_scores(cases, scores["medium"], trapezoid=True))


def assert_all(scores, cases, trapezoid=False):
    assert scores["all"] == pytest.approx(compute_mean_scores(cases, scores["all"], trapezoid))


def test_by_position(numbered_gallery, gnd):
    report = evaluate(numbered_gallery, gnd, queries=QUERIES, rerank="none")
    assert_medium(report.baseline, ORDER)
    assert (report.protocol, report.metric, report.reranked, report.notes) == (
        "revisited",
        "cosine",
        None,
        [],
    )


def test_by_name_in_any_order(gnd):
    gallery = Gallery.build(VECTORS[::-1], ids=IDS[::-1])
    names = [f"{name}.png" for name in QIMLIST[::-1]]
    assert_medium(
        evaluate(gallery, gnd, queries=QUERIES[::-1].T, query_ids=names, rerank="none").baseline, ORDER
    )


def test_a_source_file_brings_its_queries(tmp_path, gnd):
    np.savez(tmp_path / "features.npz", X=VECTORS.T, Q=QUERIES.T)
    assert_medium(evaluate(tmp_path / "features.npz", gnd, rerank="none").baseline, ORDER)


def test_a_stored_gallery_loses_deleted_items_and_leaves_the_layout_to_the_queries(tmp_path, gnd):
    Gallery.build(VECTORS, tmp_path / "gallery", ids=IDS).delete([IDS[0]])
    report = evaluate(tmp_path / "gallery", gnd, queries=QUERIES.T, layout="columns", rerank="none")
    assert_medium(report.baseline, [[row for row in ranked if row] for ranked in ORDER])
    assert report.missing_positives == 1


def test_extra_items_are_distractors(gnd):
    vectors = np.concatenate([VECTORS, generate_clusters(seed=2)[0]])
    report = evaluate(Gallery.build(vectors), gnd, queries=QUERIES, rerank="none")
    assert_medium(report.baseline, sort_by_cosine(QUERIES, vectors))
    assert "96 gallery items" in report.notes[0]


def test_missing_positives_stay_in_the_divisor(gnd):
    report = evaluate(Gallery.build(VECTORS[9:], ids=IDS[9:]), gnd, queries=QUERIES, rerank="none")
    assert_medium(report.baseline, [[row for row in ranked if row >= 9] for ranked in ORDER])
    assert report.missing_positives == 8  # Row 7 is junk.


@pytest.mark.parametrize("queries", [QUERIES, None])
def test_query_images_are_kept_out_of_the_gallery(gnd, queries):
    gallery = Gallery.build(
        np.concatenate([QUERIES, VECTORS]), ids=[f"jpg/{name}.jpg" for name in QIMLIST] + IDS
    )
    assert_medium(evaluate(gallery, gnd, queries=queries, rerank="none").baseline, ORDER)


@pytest.mark.parametrize("kind", ["named_gallery", "numbered_gallery"])
def test_a_classic_query_is_a_gallery_item_and_its_first_positive(request, tmp_path, kind):
    rows = [0, 9, 50]
    entries = [{"ok": list(get_positives(LABELS[row])), "junk": []} for row in rows]
    entries[1] = {"ok": list(get_positives(1, excluding=[9])), "junk": [9]}
    truth = {"imlist": IMLIST, "qimlist": [IMLIST[row] for row in rows], "gnd": entries}
    (tmp_path / "gnd.json").write_text(json.dumps(truth))
    report = evaluate(request.getfixturevalue(kind), tmp_path / "gnd.json", rerank="none")
    order = sort_by_cosine(VECTORS[rows], VECTORS)
    cases = [(ranked, dict.fromkeys(e["ok"], 1), e["junk"]) for ranked, e in zip(order, entries, strict=True)]
    assert_all(report.baseline, cases, trapezoid=True)


def test_landmarks_with_ignored_and_absent_queries(named_gallery, tmp_path):
    usage = ["Ignored", "Public", "Private", "Private"]
    rows = [
        f"query{index},{' '.join(IMLIST[row] for row in get_positives(QUERY_LABELS[index]))},{usage[index]}"
        for index in range(4)
    ]
    (tmp_path / "solution.csv").write_text("\n".join(["id,images,Usage", *rows]))
    provided = [3, 0, 1, 20]
    names = [QIMLIST[index] for index in provided]
    report = evaluate(
        named_gallery, tmp_path / "solution.csv", queries=QUERIES[provided], query_ids=names, rerank="none"
    )
    assert_all(
        report.baseline,
        [(ORDER[index] * (index != 2), get_positives(QUERY_LABELS[index])) for index in (1, 2, 3)],
    )


def test_a_label_table_holds_the_queries_too(named_gallery, table):
    report = evaluate(named_gallery, table, queries=QUERIES, query_ids=QIMLIST, rerank="none")
    assert_all(
        report.baseline,
        [(ranked, get_positives(label)) for ranked, label in zip(ORDER, QUERY_LABELS, strict=True)],
    )
    assert (report.protocol, report.missing_positives) == ("labels", 0)


LEAVE_ONE_OUT = [
    (ranked, get_positives(LABELS[row], excluding=[row]), [row])
    for row, ranked in enumerate(sort_by_cosine(VECTORS, VECTORS))
]


@pytest.mark.parametrize("max_targets", [5, 100, 10_000])
def test_each_item_is_a_query_whatever_the_chunks(named_gallery, monkeypatch, max_targets):
    monkeypatch.setattr(scoring, "_MAX_CHUNK_TARGETS", max_targets)
    assert_all(evaluate(named_gallery, rerank="none").baseline, LEAVE_ONE_OUT)


def test_a_query_with_an_items_id_is_that_item(named_gallery):
    queries = VectorFile(VECTORS, IDS, [{"label": str(label)} for label in LABELS])
    assert_all(evaluate(named_gallery, queries=queries, rerank="none").baseline, LEAVE_ONE_OUT)


@pytest.mark.parametrize("ids", [None, IMLIST, range(1, 97)])
def test_a_table_meets_row_numbers_by_position(numbered_gallery, tmp_path, ids):
    lines = (
        ["label", *LABELS] if ids is None else ["id,label", *map("{},{}".format, ids, LABELS, strict=True)]
    )
    (tmp_path / "labels.csv").write_text("\n".join(map(str, lines)))
    assert_all(evaluate(numbered_gallery, tmp_path / "labels.csv", rerank="none").baseline, LEAVE_ONE_OUT)


@pytest.mark.parametrize("form", ["names", "metadata", "table"])
def test_reid_from_names_metadata_or_a_table(tmp_path, form):
    people = [(-1 if row % 7 == 0 else int(label) + 1, row % 3 + 1) for row, label in enumerate(LABELS)]
    query_people = [(int(label) + 1, 1) for label in QUERY_LABELS[:-1]] + [(99, 1)]
    everyone = people + query_people
    ids = [f"{p:04d}_c{c}s1_{index}.jpg".replace("-001", "-1") for index, (p, c) in enumerate(everyone)]
    metadata, truth = None, None
    if form != "names":
        ids = IMLIST + QIMLIST
    if form == "metadata":
        metadata = [{"identity": person, "camera": camera} for person, camera in everyone]
    if form == "table":
        lines = [f"{id},{person},{camera}" for id, (person, camera) in zip(ids, everyone, strict=True)]
        (truth := tmp_path / "people.csv").write_text("\n".join(["id,identity,camera", *lines]))
    gallery = Gallery.build(VECTORS, ids=ids[:96], metadata=metadata and metadata[:96])
    report = evaluate(
        gallery, truth, queries=VectorFile(QUERIES, ids[96:], metadata and metadata[96:]), rerank="none"
    )
    cases = [
        (
            ranked,
            {row: 1 for row, (p, c) in enumerate(people) if p == person and c != camera},
            {row for row, (p, c) in enumerate(people) if p == -1 or (p, c) == (person, camera)},
        )
        for ranked, (person, camera) in zip(ORDER, query_people, strict=True)
    ]
    assert_all(report.baseline, cases)
    assert (report.protocol, report.skipped) == ("market" if form == "names" else "reid", {"all": 1})


def test_a_gallerys_labels_judge_a_ranking(named_gallery, tmp_path):
    (tmp_path / "ranking.csv").write_text("id,images\nimage0,image1 distractor image90 image2\n")
    report = evaluate(named_gallery, ranking=tmp_path / "ranking.csv")
    assert report.baseline["all"]["map"] == pytest.approx((1 + 2 / 4) / 7)


@pytest.mark.parametrize("method", ["gallery", "pool", "alpha_qe", "superglobal", "diffusion"])
def test_reranked_scores_are_those_of_searches(numbered_gallery, gnd, method):
    report = evaluate(numbered_gallery, gnd, queries=QUERIES, rerank=method)
    order = [
        [int(hit.id) for hit in numbered_gallery.search(query, k=96, rerank=method, exact=True)]
        for query in QUERIES
    ]
    assert_medium(report.baseline, ORDER)
    assert_medium(report.reranked, order)
    assert report.rerank["method"] == method


def test_the_report_explains_the_change(named_gallery, table):
    report = evaluate(
        named_gallery, table, queries=QUERIES, query_ids=QIMLIST, rerank="gallery", per_query=True
    )
    gains = np.array(
        [query.reranked["all"]["map"] - query.baseline["all"]["map"] for query in report.per_query]
    )
    change = report.change["all"]
    assert change.difference == pytest.approx(report.reranked["all"]["map"] - report.baseline["all"]["map"])
    assert (change.gained, change.lost) == ((gains > 1e-9).sum(), (gains < -1e-9).sum())
    assert change.high - change.low == pytest.approx(2 * 1.96 * gains.std() / np.sqrt(len(gains)), rel=0.15)
    assert change.low < change.difference < change.high
    assert report.gallery.version == named_gallery.get_snapshot().version

    assert len(report.examples.gained) == min(6, change.gained)
    best = report.examples.gained[0]
    assert (best.name, best.position) == (QIMLIST[gains.argmax()], gains.argmax())
    marks = [
        (IDS[row], "right" if LABELS[row] == QUERY_LABELS[best.position] else "wrong")
        for row in ORDER[best.position]
    ]
    assert [(hit.id, hit.mark) for hit in best.baseline_hits] == marks[:20]
    assert (
        evaluate(named_gallery, table, queries=QUERIES, query_ids=QIMLIST, rerank="gallery", per_query=True)
        == report
    )


def test_joint_is_labelled(numbered_gallery, gnd):
    report = evaluate(numbered_gallery, gnd, queries=QUERIES, rerank="joint", per_query=True)
    assert report.rerank["method"] == "joint"
    assert "Joint re-ranking" in report.notes[-1]


def test_progress_reaches_the_end(named_gallery):
    calls = []
    evaluate(named_gallery, rerank="none", progress=lambda *call: calls.append(call))
    assert calls[-1] == ("Scoring", 96, 96)


@pytest.mark.parametrize(
    ("vectors", "ids", "options", "message"),
    [
        (VECTORS[:50], None, {"queries": QUERIES}, "at least 96 items, but this one has 50"),
        (VECTORS, [f"x{row}" for row in range(96)], {"queries": QUERIES}, "such as 'image0'.*such as 'x0'"),
        (VECTORS, None, {"queries": QUERIES[:5]}, "has 24 queries, but 5 were given"),
        (VECTORS, None, {"queries": QUERIES[:5], "query_ids": QIMLIST[:5]}, "19 of the 24 .* no vector"),
        (VECTORS, None, {"queries": QUERIES, "query_ids": IMLIST[:24]}, "such as 'query0'.*such as 'image0'"),
        (VECTORS, None, {"queries": QUERIES, "query_ids": QIMLIST[:5]}, "5 query ids for 24 queries"),
        (VECTORS, None, {"queries": QUERIES, "query_ids": ["query0"] * 24}, "'query0' twice"),
        (VECTORS, None, {"queries": QUERIES[:, :5]}, "16"),
        (VECTORS, None, {"query_ids": QIMLIST}, "without queries"),
        (VECTORS, None, {}, "not gallery items"),
        (VECTORS, IDS, {}, "such as 'query0'.*--queries"),
    ],
)
def test_ground_truth_that_does_not_fit(gnd, vectors, ids, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(Gallery.build(vectors, ids=ids), gnd, rerank="none", **options)


def test_labels_that_do_not_fit(named_gallery, numbered_gallery, table):
    for gallery, options, message in [
        (None, {}, "nothing to evaluate"),
        (numbered_gallery, {}, "there is no ground truth"),
        (named_gallery, {"protocol": "market"}, "not like 0001_c1s1"),
        (named_gallery, {"truth": table, "protocol": "reid"}, "identity and camera"),
        (named_gallery, {"protocol": "trec"}, "needs a file"),
        (named_gallery, {"queries": QUERIES}, "the queries have none"),
        (named_gallery, {"truth": table, "queries": QUERIES}, "--query-ids"),
        (
            named_gallery,
            {"queries": VectorFile(QUERIES, None, [{"label": "new"}] * 24)},
            "none of the 24 queries",
        ),
        (numbered_gallery, {"truth": table}, "such as 'image0'.*such as '0'"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(gallery, rerank="none", **options)
