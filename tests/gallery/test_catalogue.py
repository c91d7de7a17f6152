"""Patches, deletes by filter and cursors."""

import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from nearkin import Gallery, limits
from nearkin.errors import InputError, LimitError, NotFoundError, ReadOnlyError
from nearkin.gallery.catalogue import segments
from nearkin.gallery.writes import compaction, compaction_policy
from nearkin.gallery.writes.mutations import commit_record
from nearkin.store.log_records import ItemBatch
from reference import make_clustered_vectors

VECTORS = make_clustered_vectors(700, 8)[0]

# The examples of RFC 7396, appendix A, whose target and patch are objects.
MERGES = [
    ({"a": "b"}, {"a": "c"}, {"a": "c"}),
    ({"a": "b"}, {"b": "c"}, {"a": "b", "b": "c"}),
    ({"a": "b"}, {"a": None}, {}),
    ({"a": "b", "b": "c"}, {"a": None}, {"b": "c"}),
    ({"a": ["b"]}, {"a": "c"}, {"a": "c"}),
    ({"a": "c"}, {"a": ["b"]}, {"a": ["b"]}),
    ({"a": {"b": "c"}}, {"a": {"b": "d", "c": None}}, {"a": {"b": "d"}}),
    ({"a": [{"b": "c"}]}, {"a": [1]}, {"a": [1]}),
    ({"e": None}, {"a": 1}, {"e": None, "a": 1}),
    ({}, {"a": {"bb": {"ccc": None}}}, {"a": {"bb": {}}}),
]


def build_shop(directory, size=30, **options):
    metadata = [{"price": row, "shelf": row % 3} for row in range(size)]
    Gallery.build(VECTORS[:size], directory, **{"metadata": metadata, "k1": 6, "k2": 2} | options)
    return Gallery.open(directory, auto_compact=False)


def test_the_guide_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (Path(__file__).parents[2] / "docs/guides/catalogue.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)), {})
    prices = {item.id: item.metadata["price"] for item in Gallery.open("shop").items()}
    assert prices == {"boot": 18, "sandal": 27}


def test_a_patch_merges_as_rfc_7396_does(tmp_path):
    targets, patches, results = map(list, zip(*MERGES, strict=True))
    gallery = build_shop(tmp_path, len(MERGES), metadata=targets)
    assert gallery.patch([*range(len(MERGES))], patches) == len(MERGES)
    for _ in range(2):
        assert [item.metadata for item in Gallery.open(tmp_path).items()] == results
        gallery.compact()


def test_a_patch_moves_no_hit_and_makes_no_compaction_due(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction_policy, "MAX_BATCHES", 3)
    gallery = build_shop(tmp_path, 600)
    gallery.put(["new"], VECTORS[600])

    def search_all(reader):
        results = reader.search_batch(VECTORS[650:], k=20)
        return [[(hit.id, hit.distance, hit.original_rank) for hit in hits] for hits in results]

    before = search_all(gallery)
    for price in range(3):
        assert gallery.patch(filter={"shelf": {"ne": 2}}, metadata={"price": price + 0.5}) == 401
    assert search_all(gallery) == search_all(Gallery.open(tmp_path, auto_compact=False)) == before
    assert gallery.search(VECTORS[600], k=1, rerank="none")[0].metadata == {"price": 2.5}
    assert gallery.info().pending_changes == 1
    assert not compaction_policy.is_compaction_due(gallery.get_snapshot())
    monkeypatch.setattr(compaction_policy, "MAX_PATCHED_ITEMS", 3 * 401)
    assert compaction_policy.is_compaction_due(gallery.get_snapshot())


def test_compacting_patches_alone_builds_nothing_again(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction_policy, "MAX_PATCHES", 1)
    gallery = build_shop(tmp_path, 300, index="IVF4,Flat")
    before = gallery.get_snapshot().manifest
    gallery.patch(filter={"shelf": 1}, metadata={"shelf": "withdrawn"})
    gallery.patch(filter={"shelf": "withdrawn"}, metadata={"shelf": 7})
    hits = gallery.search_batch(VECTORS[650:660], filter={"shelf": 7})
    gallery.compact(only_if_due=True, progress=lambda *step: pytest.fail(f"it took the step {step}"))
    gallery.verify()
    assert gallery.get_snapshot().manifest.generation != before.generation
    assert Gallery.open(tmp_path).search_batch(VECTORS[650:660], filter={"shelf": 7}) == hits
    assert not any(b"withdrawn" in path.read_bytes() for path in tmp_path.glob("*/*"))


def test_a_rejected_write_changes_nothing(tmp_path):
    gallery = build_shop(tmp_path)
    half_limit = "x" * (limits.METADATA_BYTES // 2)
    gallery.patch("2", {"first": half_limit})
    before = list(gallery.items())
    deep = {}
    for _ in range(2000):
        deep = {"a": deep}
    for write, error, cause in [
        (lambda: gallery.patch(["1", "unknown"], {"a": 1}), NotFoundError, "unknown"),
        (lambda: gallery.patch(["1", "2"], {"second": half_limit}), LimitError, "of '2' takes"),
        (lambda: gallery.patch(["1", "1"], {"a": 1}), InputError, "duplicate"),
        (lambda: gallery.patch(["1", "2"], [{"a": 1}]), InputError, "2 ids and 1 metadata"),
        (lambda: gallery.patch(["1"], [None]), InputError, "is null"),
        (lambda: gallery.patch(["1"], [[1]]), InputError, "is a list"),
        (lambda: gallery.patch(["1"], deep), InputError, "JSON|nested"),
        (lambda: gallery.patch(["1"]), InputError, "one mapping"),
        (lambda: gallery.patch(["1"], {"a": 1}, filter={"shelf": 1}), InputError, "either"),
        (lambda: gallery.patch(filter={"shelf": 1}, metadata=[{}]), InputError, "one mapping"),
        (lambda: gallery.delete(), InputError, "either"),
        (lambda: gallery.delete(filter={}), InputError, "every item"),
        (lambda: Gallery.build(VECTORS[:5]).patch("1", {"a": 1}), ReadOnlyError, "on the fly"),
    ]:
        with pytest.raises(error, match=cause):
            write()
    assert list(Gallery.open(tmp_path).items()) == before


@pytest.mark.parametrize(
    "value", [float("nan"), -np.inf, np.float32("nan"), [1, {"deep": np.inf}], np.array([1, np.nan])]
)
def test_nan_in_metadata_is_rejected(value, tmp_path):
    gallery = build_shop(tmp_path)
    for write in (
        lambda: gallery.put(["1"], VECTORS[1], [{"fine": None, "price": value}]),
        lambda: gallery.patch(["1"], [{"price": value}]),
        lambda: Gallery.build(VECTORS[:2], metadata=[{}, {"price": value}]),
    ):
        with pytest.raises(InputError, match="of '1' has NaN or infinity in 'price'"):
            write()
    assert gallery.get("1").metadata["price"] == 1


@pytest.mark.parametrize(
    "filter",
    [
        {},
        {"and": []},
        {"not": {"or": []}},
        {"not": {"not": {"and": [{}]}}},
        {"or": [{"shelf": 1}, {"not": {"and": [{"shelf": 2}, {"or": []}]}}]},
        {"$id": {"nin": []}},
        {"not": {"shelf": {"in": []}}},
        {"$id": {"contains": ""}},
    ],
    ids=str,
)
def test_a_write_rejects_a_filter_that_tests_nothing(filter, tmp_path):
    gallery = build_shop(tmp_path)
    assert gallery.count(filter) == 30
    for write in (gallery.delete, lambda filter: gallery.patch(filter=filter, metadata={"price": None})):
        with pytest.raises(InputError, match="tests nothing"):
            write(filter=filter)
    assert gallery.delete(filter={"not": filter}) == 0
    assert gallery.delete(filter={"and": [filter, {"price": {"lt": 4}}]}) == 4
    assert gallery.delete(filter={"$id": {"exists": True}}) == 26


def test_missing_ok_skips_unknown_ids(tmp_path):
    gallery = build_shop(tmp_path)
    assert gallery.patch(["none", "2"], [{"a": 1}, {"a": 2}], missing_ok=True) == 1
    assert [gallery.delete(["1", "none"], missing_ok=True) for _ in range(2)] == [1, 0]
    assert (len(gallery), gallery.get("2").metadata["a"]) == (29, 2)


def test_patches_of_one_item_from_several_instances_are_all_applied(tmp_path):
    gallery = build_shop(tmp_path)

    def patch_repeatedly(name):
        writer = Gallery.open(tmp_path)
        for step in range(25):
            writer.patch("0", {name: {str(step): True}})

    threads = [threading.Thread(target=patch_repeatedly, args=[name]) for name in "abc"]
    for thread in threads:
        thread.start()
    gallery.compact()
    for thread in threads:
        thread.join()
    assert [len(gallery.get("0").metadata[name]) for name in "abc"] == [25] * 3


def test_writes_index_no_metadata_until_a_filter_names_it(tmp_path, monkeypatch):
    gallery, terms, index_field = build_shop(tmp_path), [], segments._index_field

    def record_terms(*arguments):
        postings = index_field(*arguments)
        terms.extend(postings.terms)
        return postings

    monkeypatch.setattr(segments, "_index_field", record_terms)
    for row in range(20):
        gallery.put([f"new{row}"], VECTORS[row], [{"keypoints": VECTORS[row], "shelf": 9}])
        assert gallery.count({"shelf": 9}) == row + 1
    assert len(terms) == 20


def test_pages_by_offset_and_by_cursor_agree(tmp_path):
    gallery = build_shop(tmp_path)
    gallery.put(["new", "4"], VECTORS[40:42], [{"shelf": 1}] * 2)
    gallery.delete("7")
    expected = ["1", "4", *map(str, range(10, 30, 3)), "new"]
    for limit in (1, 3, 5, 10, 11):
        cursor = None
        for offset in range(0, 10, limit):
            page = gallery.page(filter={"shelf": 1}, cursor=cursor, limit=limit)
            assert page == gallery.page(filter={"shelf": 1}, offset=offset, limit=limit)
            assert [item.id for item in page.items] == expected[offset : offset + limit]
            assert (page.offset, page.count, page.size) == (offset, 10, 30)
            cursor = page.next
        assert cursor is None
    assert gallery.page(offset=10**30).items == []
    for item in gallery.items(vectors=True):
        assert np.array_equal(item.vector, gallery.get(item.id).vector)


def test_a_cursor_ends_though_each_page_adds_items_and_survives_a_backup(tmp_path):
    gallery, seen, cursor = build_shop(tmp_path / "0", 12), [], None
    for step in range(1, 4):
        page = gallery.page(cursor=cursor, limit=4)
        ids, cursor = [item.id for item in page.items], page.next
        seen += ids
        gallery.put([*ids, "11", *(f"{id}+" for id in ids)][step // 3 * 4 :], VECTORS[: 9 - step // 3 * 4])
        gallery.backup(tmp_path / str(step))
        gallery = Gallery.open(tmp_path / str(step))
    assert (seen, cursor) == ([*map(str, range(12))], None)


def test_invalid_pages_are_rejected(tmp_path):
    gallery = build_shop(tmp_path)
    cursor = gallery.page(limit=1).next
    for options, cause in [
        ({"cursor": "abc"}, "invalid cursor"),
        ({"cursor": cursor, "offset": 1}, "both"),
        ({"limit": 0}, "limit from 1"),
        ({"limit": limits.BATCH + 1}, "at most"),
    ]:
        with pytest.raises(InputError, match=cause):
            gallery.page(**options)
    build_shop(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="before it was built again"):
        gallery.page(cursor=cursor)


def test_an_idle_gallery_compacts_a_write_past_the_maximum_age(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "POLL_INTERVAL_SECONDS", 0.01)
    writers = [build_shop(tmp_path / name) for name in ("young", "old")]
    idle = [Gallery.open(writer.path) for writer in writers]
    young, old = (next(writer.path.glob("data-*")) for writer in writers)
    writers[0].delete("1")
    commit_record(writers[1]._reader, lambda _: ItemBatch(deleted=["1"], time=time.time() - 3601))
    deadline = time.monotonic() + 60
    while old.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert young.exists() and not old.exists()
    assert [(len(gallery), gallery.info().pending_changes) for gallery in idle] == [(29, 1), (29, 0)]
