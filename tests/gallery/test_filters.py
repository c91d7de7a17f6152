"""Filters and facets, on stored items and on items that were written since the build."""

import itertools
import json
import operator
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearkin import Gallery
from nearkin.errors import InputError, LimitError
from nearkin.gallery.catalogue import Catalogue
from nearkin.gallery.filters import parse_filter
from nearkin.store.item_validation import apply_merge_patch
from nearkin.store.terms import parse_timestamp
from reference import matches_filter

SCALARS = [None, True, False, 0, 1, -1, 1.0, -0.5, 2.5, 2**53, 2**53 + 1, 2**64 - 1, "", "1", "a", "a\0", "é"]


def build_gallery(directory, state, metadata, ids=None):
    ids = ids or [*map(str, range(len(metadata)))]
    vectors = np.random.default_rng(0).normal(size=(len(ids), 3))
    if state == "built":
        Gallery.build(vectors, directory, ids=ids, metadata=metadata, k1=3)
    elif state == "put":
        Gallery.create(directory, 3, k1=3)
        Gallery.open(directory, auto_compact=False).put(ids, vectors, metadata)
    else:
        Gallery.build(vectors, directory, ids=ids, k1=3).patch(ids, metadata)
    return Gallery.open(directory, auto_compact=False)


@pytest.fixture(params=["built", "put", "patched"])
def make_gallery(request, tmp_path):
    """Returns a function from metadata to a gallery, for each way in which metadata can arrive."""
    return lambda metadata, ids=None: build_gallery(tmp_path, request.param, metadata, ids)


def find_ids(gallery, filter):
    return [item.id for item in gallery.items(filter)]


def list_spellings(moment):
    east, west = (moment.astimezone(timezone(timedelta(hours=hours))) for hours in (5.5, -8))
    return [
        f"{moment:%Y-%m-%dT%H:%M:%SZ}",
        f"{moment:%Y-%m-%d %H:%M}",
        f"{moment:%Y:%m:%d %H:%M:%S}",
        f"{moment:%Y/%m/%d %H:%M:%S}.000 UTC",
        east.isoformat(),
        f"{west:%Y-%m-%d %H:%M:%S %z}",
        f"{west:%Y%m%dT%H%M%S%z}",
    ]


def test_timestamps_compare_by_time(make_gallery):
    moments = [datetime(2023, 12, 31, 18, tzinfo=UTC) + timedelta(hours=3 * step) for step in range(5)]
    pairs = [(moment, text) for moment in moments for text in list_spellings(moment)]
    gallery = make_gallery([{"seen": text} for _, text in pairs] + [{"seen": "unknown"}])
    midnight = moments[2]
    bounds = [*list_spellings(midnight), "2024-01-01", midnight, midnight.date(), np.datetime64("2024-01-01")]
    comparisons = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
    for bound, (name, compare) in itertools.product(bounds, (comparisons | {"eq": operator.eq}).items()):
        expected = [str(row) for row, (moment, _) in enumerate(pairs) if compare(moment, midnight)]
        assert find_ids(gallery, {"seen": {name: bound}}) == expected, (name, bound)
    assert gallery.count({"seen": {"gte": "2023-12-31T20:00+00:00", "lt": "2024"}}) == 7
    assert find_ids(gallery, {"seen": {"gte": "u"}}) == ["35"]


def test_parse_timestamp():
    assert parse_timestamp("2024-05-01T00:00:00.123456789Z") - parse_timestamp("2024-05-01") == 123_456_789
    assert parse_timestamp("0001-01-01T00:00+23:59") > 0
    assert parse_timestamp("9999-12-31T23:59:60-23:59") < 256**9
    invalid = ["20240501", "2024-02-30", "2024-05-01T25:00", "2024-05/01", "05/01/2024", "2024-05-01_a.jpg"]
    assert list(map(parse_timestamp, invalid)) == [None] * 6


def test_a_float32_matches_the_number_that_it_prints_as(make_gallery):
    prices = np.array([19.99, 0.1], np.float32)  # One is below its decimal value, and the other above.
    values = [*prices, *prices.tolist(), 19.99, 0.1, 19.9899999, 0.10000000001]
    gallery = make_gallery([{"price": value} for value in values])
    decimals = [19.99, 0.1] * 3 + values[6:]
    for bound, name in itertools.product([19.99, 0.1], ["eq", "ne", "gt", "gte", "lt", "lte"]):
        condition = {"price": {name: bound}}
        expected = [
            str(row) for row, price in enumerate(decimals) if matches_filter({"price": price}, condition)
        ]
        assert find_ids(gallery, condition) == expected, condition
        assert find_ids(gallery, {"price": {name: np.float32(bound)}}) == expected
    assert gallery.count({"price": {"in": prices}}) == 6


def test_exists_and_contains(make_gallery):
    values = [0, None, [], {"b": False}, ["Straße"], {"c": {}}]
    gallery = make_gallery([*({"a": value} for value in values), {"ab": "SS"}, {"a.b": 1}])
    assert find_ids(gallery, {"a": {"exists": True}}) == ["0", "3", "4", "7"]
    assert find_ids(gallery, {"a": {"exists": False}}) == ["1", "2", "5", "6"]
    assert find_ids(gallery, {"a.b": {"exists": True}}) == ["3", "7"]
    assert find_ids(gallery, {"a": {"contains": "ASSE"}}) == ["4"]


@pytest.mark.parametrize(
    ("filter", "error", "cause"),
    [
        ({"a": {"exists": 1}}, InputError, "takes true or false"),
        ({"a": {"contains": 1}}, InputError, "takes text"),
        ({"a": np.float32("nan")}, InputError, "finite number"),
        ({"a": {"gt": 1, "lt": "b"}}, InputError, "mix a number and text"),
        ({"a": {"elem_match": {}}}, InputError, "takes a filter on the elements"),
        ({"a": {"elem_match": [{"b": 1}]}}, InputError, "takes a filter on the elements"),
        ({"$id": {"elem_match": {"b": 1}}}, InputError, "takes a filter on the elements"),
        ({"a": {"elem_match": {"$id": "x"}}}, InputError, "cannot be inside"),
        ({"or": [{"a": {"contains": "x"}}] * 9}, LimitError, "128 conditions"),
        ({"a": {"elem_match": dict.fromkeys(map(str, range(40)), 1)}}, LimitError, "128 conditions"),
    ],
)
def test_invalid_filters_are_rejected(filter, error, cause):
    with pytest.raises(error, match=cause):
        parse_filter(filter)


@pytest.mark.parametrize("name", ["id", "$id"])
def test_filters_on_the_id(name, make_gallery):
    gallery = make_gallery([{"n": row} for row in range(5)], ["7", "10", "a/X.jpg", "a/y", "b"])
    for condition, expected in [
        ("b", ["b"]),
        ({"in": [7, "a/y", "none"]}, ["7", "a/y"]),
        ({"nin": ["7", "10", "b"]}, ["a/X.jpg", "a/y"]),
        ({"gte": "a/", "lt": "a0"}, ["a/X.jpg", "a/y"]),
        ({"gt": 8}, ["10"]),
        ({"contains": "x.JPG"}, ["a/X.jpg"]),
        ({"exists": False}, []),
    ]:
        assert find_ids(gallery, {name: condition}) == expected
    assert [hit.id for hit in gallery.search(id="7", filter={name: {"in": ["b", "10"]}, "n": 4})] == ["b"]


def test_id_is_rejected_once_an_item_has_had_a_field_of_that_name(tmp_path):
    gallery, condition = build_gallery(tmp_path, "built", [{}, {}, {}]), {"id": {"nin": ["0", "1"]}}
    assert find_ids(gallery, condition) == ["2"]
    gallery.put(["imported"], [[1, 2, 3]], [{"id": "1", "$id": "2", "or": 3}])
    assert find_ids(gallery, {"$id": "1"}) == ["1"]
    assert find_ids(gallery, {"$metadata.id": "1", "$metadata.$id": "2", "$metadata.or": 3}) == ["imported"]
    for change in (lambda: None, lambda: gallery.delete("imported"), gallery.compact):
        change()
        with pytest.raises(InputError, match=r"ambiguous.*`\$id`.*`\$metadata.id`"):
            gallery.delete(filter=condition)
    assert len(gallery) == 3


def test_the_default_identity_field_does_not_change_silently(tmp_path):
    gallery = build_gallery(tmp_path, "built", [{"label": f"p{row // 4}"} for row in range(24)])
    expected = gallery.identify(id="0")
    gallery.put(["new"], [[1, 2, 3]], [{"identity": "someone"}])
    with pytest.raises(InputError, match=r"24 items have only `label`.*`by`"):
        gallery.identify(id="0")
    assert gallery.identify(id="0", by="label").candidates[0].identity.startswith("p")
    gallery.delete("new")
    assert gallery.identify(id="0").candidates[0].identity == expected.candidates[0].identity
    gallery.patch([*range(24)], [{"identity": row // 4} for row in range(24)])
    assert isinstance(gallery.identify(id="0").candidates[0].identity, int)


def test_an_unknown_field_is_an_error_that_suggests_a_name(make_gallery):
    gallery = make_gallery([{"colour": "red", "site": {"city": "Oslo"}, "tags": []}, {}])
    suggestions = {"color": "colour", "COLOUR": "colour", "city": "site.city", "site": "site.city"}
    for name, suggestion in suggestions.items():
        for call in (
            lambda name: gallery.search(id="0", filter={name: {"ne": 1}}),
            lambda name: gallery.count({"or": [{"colour": "red"}, {"not": {name: 1}}]}),
            lambda name: gallery.delete(filter={name: {"ne": 1}}),
            lambda name: gallery.patch(filter={name: 1}, metadata={"a": 1}),
            gallery.get_snapshot().catalogue.validate_field,
        ):
            with pytest.raises(InputError, match=f"field '{name}'; did you mean '{suggestion}'"):
                call(name)
    with pytest.raises(InputError, match=r"fields include 'colour', 'site\.city', 'tags'"):
        gallery.count({"zzz": 1})
    with pytest.raises(InputError, match=r"field 'site\.cty'; did you mean 'site\.city'"):
        gallery.count({"site": {"elem_match": {"cty": "Oslo"}}})
    assert gallery.count({"tags": "a"}) == 0
    assert gallery.count({"sold": {"exists": False}}) == 2
    assert gallery.count({"sold": {"exists": True, "eq": True}}) == 0


def test_a_type_that_no_item_has_is_an_error_that_names_both_types(make_gallery):
    metadata = {"sold": "t", "camera": 3, "new": True, "day": "31/05/2024", "seen": "2024-05-31T10:00"}
    gallery = make_gallery([metadata | {"mixed": 1, "variants": [{"stock": 1}]}, {"mixed": "a"}])
    for field, condition, filter_type, field_type in [
        ("sold", True, "boolean", "text"),
        ("sold", {"gt": 3}, "number", "text"),
        ("camera", "3", "text", "number"),
        ("camera", {"nin": ["3", "4", None]}, "text", "number"),
        ("camera", {"contains": "3"}, "text", "number"),
        ("camera", {"exists": True, "ne": True}, "boolean", "number"),
        ("new", 1, "number", "boolean"),
        ("day", {"gte": date(2024, 1, 1)}, "date", "text"),
        ("day", "2024-05-31", "date", "text"),
        ("seen", {"lt": "31/05/2024"}, "text", "date"),
        ("seen", {"gt": 1717149600}, "number", "date"),
        ("mixed", False, "boolean", "number or text"),
        ("variants", {"elem_match": {"stock": "1"}}, "text", "number"),
    ]:
        with pytest.raises(InputError, match=f"'{field}.*' .* of type {filter_type}, .* type {field_type};"):
            gallery.delete(filter={field: condition})
    for condition in (
        {"camera": {"in": [3, "3"]}},
        {"seen": {"gte": "2024"}},
        {"seen": {"contains": "-05-"}},
        {"mixed": 1, "new": {"ne": None}},
    ):
        assert find_ids(gallery, condition) == ["0"]


def test_an_empty_gallery_accepts_any_field(tmp_path):
    gallery = Gallery.create(tmp_path, 3)
    assert gallery.search([1, 2, 3], filter={"a": 1}) == []
    assert gallery.delete(filter={"a": 1}) == 0
    gallery.put(["x"], [[1, 2, 3]], [{"b": 1}])
    with pytest.raises(InputError, match="no item has the field 'a'"):
        gallery.count({"a": 1})
    gallery.delete("x")
    assert gallery.count({"a": 1}) == 0


@pytest.mark.parametrize("condition", [{"tagged.Jane Doe": True}, {"owner": "Jane Doe"}])
def test_erasing_by_filter_is_repeatable_and_leaves_no_trace(condition, make_gallery, tmp_path):
    gallery = make_gallery([{"tagged": {"Jane Doe": True}, "owner": "Jane Doe"}, {"owner": 1}])
    counts = []
    for _ in range(3):
        counts.append(Gallery.open(tmp_path).delete(filter=condition))
        gallery.compact()
    assert (counts, len(gallery)) == ([1, 0, 0], 1)
    assert not any(b"Jane" in path.read_bytes() for path in tmp_path.glob("*/*"))


@pytest.mark.parametrize("name", ["k" * 64, "k" * 65, "k" * 20_000, "k." * 10_000 + "k"], ids=len)
def test_long_field_names_are_filtered_and_not_repeated_on_disk(name, make_gallery, tmp_path):
    children = {str(index): index for index in range(1000)}
    gallery = make_gallery([{name: list(range(1500))}, {name + "x": 3}, {name: children}])
    for _ in range(2):
        assert find_ids(gallery, {name: 3}) == ["0"]
        assert find_ids(gallery, {name + "x": {"gt": 2}}) == ["1"]
        assert find_ids(gallery, {name + ".7": 7}) == ["2"]
        assert find_ids(gallery, {name: {"exists": True}}) == ["0", "2"]
        with pytest.raises(InputError, match="no item has the field"):
            gallery.count({name + "y": {"ne": 3}})
        gallery.compact()
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 500_000


def test_elem_match_tests_one_element_at_a_time(make_gallery):
    variant_lists = [
        [{"size": "M", "stock": 0}, {"size": "L", "stock": 4}],
        [{"size": "M", "stock": 2, "id": 9, "shops": [{"city": "Oslo", "count": 1}, {"count": 5}]}],
        {"size": "M", "stock": 1, "shops": [{"city": "Oslo", "count": 5}]},
        [],
        [{"stock": 7}, "discontinued"],
    ]
    gallery = make_gallery([{"variants": variants} for variants in variant_lists] + [{"sizes": [38, 44]}])
    assert find_ids(gallery, {"variants.size": "M", "variants.stock": {"gt": 0}}) == ["0", "1", "2"]
    for condition, expected in [
        ({"size": "M", "stock": {"gt": 0}}, ["1", "2"]),
        ({"size": {"ne": "M"}, "stock": {"gt": 0}}, ["0", "4"]),
        ({"size": {"exists": False}}, ["4"]),
        ({"or": [{"id": 9}, {"stock": 0}]}, ["0", "1"]),
        ({"shops": {"elem_match": {"city": "Oslo", "count": 5}}}, ["2"]),
        ({"shops.city": "Oslo", "shops.count": 5}, ["1", "2"]),
        ({"contains": "DISC"}, ["4"]),
    ]:
        assert find_ids(gallery, {"variants": {"elem_match": condition}}) == expected, condition
    assert find_ids(gallery, {"not": {"variants": {"elem_match": {"stock": {"gt": 0}}}}}) == ["3", "5"]
    assert find_ids(gallery, {"sizes": {"elem_match": {"gt": 40, "ne": 38}}}) == ["5"]
    assert find_ids(gallery, {"sizes": {"elem_match": {"gt": 40, "ne": 44}}}) == []


def make_filter_strategy(fields):
    scalars = st.sampled_from(SCALARS)
    operators = st.one_of(
        scalars,
        st.dictionaries(st.sampled_from(["eq", "ne"]), scalars, min_size=1),
        st.dictionaries(st.sampled_from(["in", "nin"]), st.lists(scalars, max_size=4), min_size=1),
        *(
            st.dictionaries(
                st.sampled_from(["gt", "gte", "lt", "lte"]),
                st.sampled_from([value for value in SCALARS if type(value) in types]),
                min_size=1,
                max_size=2,
            )
            for types in ((int, float), (str,))
        ),
    )
    return st.recursive(
        st.dictionaries(st.sampled_from(fields), operators, min_size=1, max_size=2),
        lambda parts: (
            st.fixed_dictionaries({"not": parts})
            | st.dictionaries(st.sampled_from(["and", "or"]), st.lists(parts, max_size=3), min_size=1)
        ),
        max_leaves=4,
    )


@pytest.fixture(scope="module")
def mixed_gallery(tmp_path_factory):
    """Stored, added, patched and deleted items with values of every type, and their metadata by id."""
    random = np.random.default_rng(0)

    def draw_fields():
        a, b, c, d = (SCALARS[index] for index in random.integers(len(SCALARS), size=4))
        return {"a": a, "b": [b, c], "c": {"d": d}} if a != d else {}

    metadata = [draw_fields() | {"list": [draw_fields() for _ in range(row % 4)]} for row in range(120)]
    vectors = random.normal(size=(120, 3))
    directory = tmp_path_factory.mktemp("mixed")
    Gallery.build(vectors[:80], directory, metadata=metadata[:80], k1=5)
    gallery = Gallery.open(directory, auto_compact=False)
    gallery.put([*range(80, 120)], vectors[80:], metadata[80:])
    gallery.patch(["5", "85"], {"a": "a"})
    gallery.delete(["3", "90"])
    return gallery, {item.id: item.metadata for item in gallery.items()}


@given(condition=make_filter_strategy(["a", "b", "c.d"]))
@settings(max_examples=100)
def test_filters_equal_the_reference(mixed_gallery, condition):
    gallery, metadata_by_id = mixed_gallery
    expected = [id for id, metadata in metadata_by_id.items() if matches_filter(metadata, condition)]
    assert find_ids(gallery, condition) == expected
    ranking = [hit.id for hit in gallery.search([1, 2, 3], k=200) if hit.id in expected]
    for k in (5, 200):
        assert [hit.id for hit in gallery.search([1, 2, 3], k=k, filter=condition)] == ranking[:k]
    assert find_ids(gallery, {"list": {"elem_match": condition}}) == [
        id
        for id, metadata in metadata_by_id.items()
        if any(matches_filter(element, condition) for element in metadata["list"])
    ]


@pytest.mark.parametrize("limit", [None, 3])
def test_value_counts_equal_the_reference(mixed_gallery, limit):
    gallery, metadata_by_id = mixed_gallery
    snapshot = gallery.get_snapshot()

    def encode_value(value):
        return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)

    expected = Counter(
        key
        for metadata in metadata_by_id.values()
        for key in {encode_value(value) for value in metadata.get("b", ()) if value is not None}
    )
    counts = snapshot.catalogue.count_values("b", snapshot.live_rows, limit)
    assert [count for _, count in counts] == sorted(expected.values(), reverse=True)[:limit]
    assert all(expected[encode_value(value)] == count for value, count in counts)


def test_many_pending_writes_equal_the_reference(tmp_path):
    """The writes fill blocks of every size. Old snapshots do not change."""
    random, size = np.random.default_rng(0), 700
    expected_metadata, history = [{"n": 0, "tags": ["a"]}] * size, []
    gallery = build_gallery(tmp_path, "built", expected_metadata)
    conditions = [{"n": {"lt": 30}}, {"not": {"tags": "b"}}, {"n": {"in": [0, 5]}, "tags": {"ne": "c"}}]
    for row_count in [1, 255, 700, 700, 3, 700, 700, 700, 700, 40]:
        rows = random.choice(size, row_count, replace=False).tolist()
        for row in rows:
            tags = random.choice([*"abc"], 2).tolist()
            expected_metadata[row] = {"n": int(random.integers(100)), "tags": tags}
        gallery.patch(rows, [expected_metadata[row] for row in rows])
        history.append((gallery.get_snapshot(), list(expected_metadata)))
        for reader, condition in itertools.product([gallery, Gallery.open(tmp_path)], conditions):
            assert reader.count(condition) == sum(
                matches_filter(item, condition) for item in expected_metadata
            )
        gallery.get_snapshot().catalogue.get_field_codes("tags")
    for snapshot, metadata in history[::-3]:
        assert [snapshot.get_metadata(row) for row in range(size)] == metadata
        expected_mask = [matches_filter(item, conditions[0]) for item in metadata]
        assert snapshot.get_subset(parse_filter(conditions[0])).mask.tolist() == expected_mask
        codes = snapshot.catalogue.get_field_codes("tags")
        tag_lists = [list(map(codes.get_value, codes.get_row_codes(row))) for row in range(size)]
        assert tag_lists == [sorted(set(item["tags"])) for item in metadata]


def test_field_codes_number_distinct_values(make_gallery):
    values = [3, 3.0, "3", True, 1, -2.5, 2**63 + 1, 2**63, "2024-05-01", 0, False]
    gallery = make_gallery([{"v": value} for value in values] + [{}, {"v": None}])
    codes = gallery.get_snapshot().catalogue.get_field_codes("v")
    decoded = [codes.get_value(code) for code in codes.codes[:-2].tolist()]
    assert list(map(repr, decoded)) == list(map(repr, [3, 3, *values[2:]]))
    assert codes.codes[-2:].tolist() == [-1, -1]
    assert (codes.value_count, codes.get_code("3"), codes.get_code(4)) == (10, codes.codes[2], None)
    gallery.patch("0", {"other": 1})
    assert gallery.get_snapshot().catalogue.get_field_codes("v") is codes


json_objects = st.recursive(
    st.just({}),
    lambda objects: st.dictionaries(st.sampled_from("ab"), st.none() | st.integers(0, 2) | objects),
    max_leaves=4,
)


@given(patches=st.lists(json_objects, min_size=2, max_size=5))
@settings(max_examples=100)
def test_shared_patches_equal_successive_merges(mixed_gallery, patches):
    catalogue = Catalogue(mixed_gallery[0].get_snapshot().catalogue.stored)
    expected = [json.loads(catalogue.get_metadata(0)), {"a": {"a": {"b": 1}, "b": None}}]
    catalogue = catalogue.apply_metadata([1], [json.dumps(expected[1]).encode()])
    for patch in patches:
        catalogue = catalogue.apply_shared_patch([0, 1], json.dumps(patch).encode())
        expected = [apply_merge_patch(metadata, patch) for metadata in expected]
    assert [json.loads(catalogue.get_metadata(row)) for row in (0, 1)] == expected
