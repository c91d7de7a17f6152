"""Which labels count: what a file or the user states beats a convention, and an ambiguity is rejected."""

import numpy as np
import pytest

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
    write_table,
)
from nearkin import Gallery
from nearkin.errors import InputError
from nearkin.formats.vectors import VectorFile

COARSE = LABELS // 3
DATED = [f"2024050{row % 3 + 1}_c{row % 4 + 1}_{row}.jpg" for row in ROWS]
MARKET = [f"{LABELS[row]:04d}_c{CAMERAS[row]}s1_{row:06d}_00.jpg" for row in ROWS]
MSMT = [f"{p:04d}/{p:04d}_{row:03d}_{CAMERAS[row]:02d}_0303noon_0008_0.jpg" for row, p in enumerate(LABELS)]
WITHOUT_ZERO = [label or None for label in LABELS]
QUERY_ROWS = list(ROWS[::8])
GALLERY_ROWS = [row for row in ROWS if row not in QUERY_ROWS]


@pytest.fixture(scope="module")
def gallery():
    return Gallery.build(VECTORS, ids=IDS)


def build_gallery(ids, rows=ROWS, **fields):
    metadata = create_records(**fields) or [{} for _ in ROWS]
    return Gallery.build(
        VECTORS[rows], ids=[ids[row] for row in rows], metadata=[metadata[row] for row in rows]
    )


def build_from_directories(ids):
    return build_gallery(ids, label=[id.rpartition("/")[0] for id in ids])


@pytest.mark.parametrize(
    ("columns", "options", "used"),
    [
        ({"category": COARSE, "identity": LABELS}, {}, "identity"),
        ({"label": COARSE, "identity": LABELS}, {}, "identity"),
        ({"class": COARSE, "pid": LABELS}, {}, "pid"),
        ({"category": COARSE, "label": LABELS}, {}, "label"),
        ({"class": LABELS, "category": LABELS + 5}, {}, "class"),
        ({"label": LABELS, "identity": COARSE}, {"protocol": "labels"}, "label"),
        ({"identity": COARSE, "Breed": LABELS}, {"label_column": "breed"}, "breed"),
    ],
)
def test_the_label_column(gallery, tmp_path, columns, options, used):
    for report in (
        evaluate_plain(gallery, write_table(tmp_path, id=IDS, **columns), **options),
        evaluate_plain(build_gallery(IDS, **columns), **options),
    ):
        assert_scores(report, create_cases())
        assert report.labels_from.lower() == used


@pytest.mark.parametrize(
    ("columns", "options", "flag"),
    [
        ({"class": LABELS, "category": COARSE}, {}, "--label-column"),
        ({"identity": LABELS, "category": COARSE}, {"protocol": "labels"}, "--label-column"),
        ({"identity": LABELS, "cam": CAMERAS, "camid": COARSE}, {}, "--camera-column"),
        ({"label": LABELS, "camera": CAMERAS}, {}, "--protocol reid"),
        ({"label": LABELS}, {"camera_column": "lens"}, "no column named 'lens'.*--camera-column"),
        ({"label": LABELS - 1}, {}, "--no-label=-1"),
        ({"label": ["Cat", "cat"] * 48}, {}, "--similar-labels"),
        ({"identity": LABELS, "camera": ["1", "1.0", "2"] * 32}, {}, "--similar-labels"),
    ],
)
def test_two_readings_of_a_table_are_rejected(gallery, tmp_path, columns, options, flag):
    with pytest.raises(InputError, match=flag):
        evaluate_plain(gallery, write_table(tmp_path, id=IDS, **columns), **options)


@pytest.mark.parametrize(
    ("column", "word", "options", "is_label"),
    [
        ("identity", "unknown", {}, False),
        ("identity", "Unknown", {}, False),
        ("identity", "NA", {}, False),
        ("identity", "-1", {}, False),
        ("label", "unknown", {}, False),
        ("label", "-1", {"no_label": "-1"}, False),
        ("label", "other", {"no_label": "misc, other"}, False),
        ("label", "other", {}, True),
        ("label", "unknown", {"no_label": ""}, True),
    ],
)
def test_an_unknown_identity_is_not_one_individual(gallery, tmp_path, column, word, options, is_label):
    labels = [word if label > 7 else label for label in LABELS]
    truth = write_table(tmp_path, image_id=ROWS, **{column: labels}, path=IDS)
    expected = labels if is_label else [None if label == word else label for label in labels]
    assert_scores(evaluate_plain(gallery, truth, **options), create_cases(expected))


@pytest.mark.parametrize("policy", ["same", "different"])
def test_the_user_says_whether_similar_labels_are_one(gallery, tmp_path, policy):
    labels = [f"{'Cc'[row % 2]}at{LABELS[row]}" for row in ROWS]
    report = evaluate_plain(gallery, write_table(tmp_path, id=IDS, label=labels), similar_labels=policy)
    assert_scores(report, create_cases(LABELS if policy == "same" else labels))


def test_stated_cameras_are_used_under_any_name(gallery, tmp_path):
    truth = write_table(tmp_path, id=IDS, label=LABELS, site=CAMERAS)
    assert_scores(evaluate_plain(gallery, truth, camera_column="site"), create_cases(cameras=CAMERAS))


@pytest.mark.parametrize("names", [DATED, MARKET[::-1][1:] + MARKET[-1:]])
@pytest.mark.parametrize("protocol", [None, "market"])
def test_metadata_beats_names(names, protocol):
    report = evaluate_plain(build_gallery(names, identity=LABELS, camera=CAMERAS), protocol=protocol)
    assert_scores(report, create_cases(cameras=CAMERAS))


def test_a_stated_label_beats_names():
    gallery = build_gallery(MARKET, label=COARSE)
    assert_scores(evaluate_plain(gallery), create_cases(COARSE))
    assert_scores(evaluate_plain(gallery, protocol="reid"), create_cases(COARSE, CAMERAS))
    assert_scores(evaluate_plain(gallery, protocol="market"), create_cases(WITHOUT_ZERO, CAMERAS))


def test_a_category_does_not_displace_the_identities_in_names():
    report = evaluate_plain(build_gallery(MARKET, category=["person"] * 96), protocol="reid")
    assert_scores(report, create_cases(cameras=CAMERAS))
    with pytest.raises(InputError, match="the category and the names"):
        evaluate_plain(build_gallery(MARKET, category=COARSE))


def test_labels_that_tell_nothing_are_rejected():
    with pytest.raises(InputError, match="no ground truth"):
        evaluate_plain(build_from_directories(IDS))
    with pytest.raises(InputError, match="an item has one label"):
        evaluate_plain(build_gallery(IDS, label=np.column_stack([LABELS, COARSE])))


def test_a_date_is_not_taken_for_a_person():
    with pytest.raises(InputError, match=r"start with a date.*--protocol market"):
        evaluate_plain(build_gallery(DATED))


def test_directories_and_names_that_disagree_are_rejected():
    gallery = build_from_directories([f"kind{COARSE[row]}/{MARKET[row]}" for row in ROWS])
    with pytest.raises(InputError, match="--protocol labels"):
        evaluate_plain(gallery)
    assert_scores(evaluate_plain(gallery, protocol="labels"), create_cases(COARSE))


def test_msmt17s_directories_are_scored_with_their_cameras():
    report = evaluate_plain(build_from_directories(MSMT))
    assert_scores(report, create_cases(cameras=CAMERAS))
    assert report.protocol == "reid"


def test_a_table_without_the_cameras_that_its_names_show_is_rejected(tmp_path):
    gallery, truth = build_gallery(MSMT), write_table(tmp_path, id=MSMT, label=LABELS)
    with pytest.raises(InputError, match="--protocol reid"):
        evaluate_plain(gallery, truth)
    assert_scores(evaluate_plain(gallery, truth, protocol="reid"), create_cases(cameras=CAMERAS))
    assert_scores(evaluate_plain(gallery, truth, protocol="labels"), create_cases())


def test_person_0000_of_a_renamed_set_is_kept():
    renamed = [f"{LABELS[row]:04d}_c{CAMERAS[row] + 10}_{row:04d}.jpg" for row in ROWS]
    assert_scores(evaluate_plain(build_gallery(renamed)), create_cases(cameras=CAMERAS))
    report = evaluate_plain(
        build_gallery(MARKET, GALLERY_ROWS),
        queries=VECTORS[QUERY_ROWS],
        query_ids=[MARKET[row] for row in QUERY_ROWS],
    )
    assert_scores(report, create_cases(cameras=CAMERAS, queries=QUERY_ROWS, gallery=GALLERY_ROWS))


def test_0000_in_markets_very_style_may_be_either(tmp_path):
    gallery = build_gallery(MARKET)
    with pytest.raises(InputError, match=r"--protocol market .* --protocol reid"):
        evaluate_plain(gallery)
    assert_scores(evaluate_plain(gallery, protocol="reid"), create_cases(cameras=CAMERAS))
    assert_scores(evaluate_plain(gallery, protocol="market"), create_cases(WITHOUT_ZERO, CAMERAS))
    truth = write_table(tmp_path, id=MARKET, identity=LABELS, camera=CAMERAS)
    assert_scores(evaluate_plain(gallery, truth), create_cases(cameras=CAMERAS))
    assert_scores(evaluate_plain(gallery, truth, protocol="market"), create_cases(WITHOUT_ZERO, CAMERAS))


def test_0000_that_outnumbers_everyone_is_the_background():
    people = np.where(LABELS < 4, 0, LABELS)
    names = [f"{people[row]:04d}{MARKET[row][4:]}" for row in ROWS]
    assert_scores(
        evaluate_plain(build_gallery(names)), create_cases([person or None for person in people], CAMERAS)
    )


@pytest.mark.parametrize(
    "fields", [{"camera": CAMERAS - 1}, {"identity": LABELS + 50, "camera": CAMERAS - 1}]
)
def test_queries_go_by_their_names_where_the_metadata_agrees_with_names(fields):
    queries = VectorFile(VECTORS[QUERY_ROWS], [MARKET[row] for row in QUERY_ROWS])
    report = evaluate_plain(build_gallery(MARKET, GALLERY_ROWS, **fields), queries=queries)
    assert_scores(report, create_cases(cameras=CAMERAS, queries=QUERY_ROWS, gallery=GALLERY_ROWS))


def test_queries_do_not_go_by_names_that_the_metadata_contradicts():
    gallery = build_gallery(DATED, GALLERY_ROWS, identity=LABELS, camera=CAMERAS)
    with pytest.raises(InputError, match="the queries have none"):
        evaluate_plain(gallery, queries=VECTORS[QUERY_ROWS], query_ids=[DATED[row] for row in QUERY_ROWS])


def test_a_bad_option_is_named(gallery):
    with pytest.raises(InputError, match=r"no option 'labels_column'.*label_column"):
        evaluate_plain(gallery, labels_column="x")
    with pytest.raises(InputError, match="count_from is 2"):
        evaluate_plain(gallery, count_from=2)


@pytest.mark.parametrize(
    ("field", "message"), [("identity", "--label-column"), ("camera", "--camera-column")]
)
def test_one_item_does_not_switch_the_field(field, message):
    metadata = create_records(label=LABELS, cam=CAMERAS)
    metadata[0][field] = 1
    with pytest.raises(InputError, match=f"{field} on 1 items, .* on 96 items.*{message}"):
        evaluate_plain(Gallery.build(VECTORS, metadata=metadata))
