"""One suite for `Gallery` and for `connect`."""

import gc
import inspect
import multiprocessing
import pickle
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import date

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearkin
from api import shop
from api.shop import IDS, METADATA, QUERIES, VECTORS
from client.conftest import KEY
from nearkin import Gallery, Rerank, limits
from nearkin.client.gallery import CreateKeywords, RemoteGallery
from nearkin.errors import InputError, LimitError, NotFoundError, ReadOnlyError
from nearkin.formats.vectors import read_vectors
from nearkin.gallery.build.build_options import BuildOptions
from nearkin.gallery.interface import BaseGallery, IdentifyKeywords, SearchKeywords
from nearkin.local_gallery import BuildKeywords
from nearkin.models.galleries import GalleryBody
from nearkin.models.groups import IdentifyOptions
from nearkin.models.search import SearchOptions

UNIT_VECTORS = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)


def list_ids(results):
    return [result.id for result in results]


@pytest.mark.parametrize("convert", [np.asarray, np.float64, list, lambda query: query.astype(">f4")[None]])
def test_search(gallery, convert):
    hits = gallery.search(convert(QUERIES[0]), k=np.int64(5), rerank="none")
    ids, distances = shop.find_nearest(QUERIES[0], 5)
    assert list_ids(hits) == ids
    assert_allclose([hit.distance for hit in hits], distances, atol=1e-5)
    assert hits[0] == nearkin.Hit(ids[0], hits[0].distance, hits[0].distance, 1, METADATA[IDS.index(ids[0])])


def test_a_batch(gallery):
    results = gallery.search_batch(iter(np.asfortranarray(QUERIES)), k=3, rerank="none")
    assert list(map(list_ids, results)) == [shop.find_nearest(query, 3)[0] for query in QUERIES]
    assert gallery.search_batch([]) == []


def test_several_views_are_their_mean(gallery):
    views = UNIT_VECTORS[:2].sum(axis=0)
    hits = gallery.search(vectors=VECTORS[:1], ids=IDS[1:2], rerank="none", k=4)
    assert list_ids(hits) == [id for id in shop.find_nearest(views)[0] if id != IDS[1]][:4]


CALLS = {
    "info": lambda gallery: gallery.info(),
    "by id": lambda gallery: gallery.search(id=IDS[3], offset=2, max_distance=np.inf),
    "explained": lambda gallery: gallery.search(QUERIES[1], explain=True, rerank={"lambda": 0.5}),
    "explained batch": lambda gallery: gallery.search_batch(QUERIES, explain=True, k=2),
    "settings": lambda gallery: gallery.search(QUERIES[1], rerank=Rerank("pool", pool=40, lambda_=0.1)),
    "grouped": lambda gallery: gallery.search(QUERIES[2], group_by="label", group_size=2, exact=True),
    "filtered": lambda gallery: gallery.search(QUERIES[2], filter={"shelf": {"in": np.array([0, 2])}}),
    "long filter": lambda gallery: gallery.search_batch(QUERIES, filter={"$id": {"in": IDS[::-1][:200]}}),
    "very long filter": lambda gallery: gallery.page(filter={"$id": {"in": IDS * 40}}),
    "defaults": lambda gallery: gallery.search(QUERIES[0], k=None, exact=None),
    "unlike": lambda gallery: gallery.search(ids=IDS[:2], unlike=[IDS[9], VECTORS[20]]),
    "no hits": lambda gallery: gallery.search(QUERIES[0], filter={"shelf": 7}),
    "items again": lambda gallery: gallery.rerank(IDS[:30], QUERIES[0]),
    "candidates": lambda gallery: gallery.rerank(range(30), QUERIES[0], vectors=VECTORS[:30], metric="l2"),
    "elem_match": lambda gallery: gallery.page({"shelf": {"elem_match": {"gt": 0, "ne": 2}}}),
    "page": lambda gallery: gallery.page(filter={"shelf": 1}, offset=5, limit=7),
    "identify": lambda gallery: gallery.identify(vectors=QUERIES[:1], k=2, false_alarm_rate=0.1),
    "cluster": lambda gallery: gallery.cluster(resolution=1.5, filter={"shelf": {"ne": 0}}),
    "duplicates": lambda gallery: gallery.duplicates(max_distance=0.15),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("open_gallery", ["remote"], indirect=True)
def test_results_equal_those_of_the_local_gallery(gallery, root, name):
    assert CALLS[name](gallery) == CALLS[name](Gallery.open(root / "shop"))


def test_groups(gallery):
    assert gallery.identify(id=IDS[0]).candidates[0].identity == "g0"
    steps = []
    clustering = gallery.cluster(progress=lambda *step: steps.append(step))
    assert sorted(id for ids in clustering for id in ids) == sorted(IDS)
    assert steps and clustering.scores.labels == 30


def test_reading_items(gallery):
    assert (len(gallery), gallery.name, gallery.count({"shelf": 0})) == (240, "shop", 80)
    assert IDS[5] in gallery and "nobody" not in gallery and "" not in gallery
    item = gallery.get(IDS[5])
    assert (item.id, item.metadata, item.vector.dtype) == (IDS[5], METADATA[5], np.float32)
    assert_allclose(item.vector, UNIT_VECTORS[5], atol=1e-6)
    assert_allclose([item.vector for item in gallery.items(vectors=True)], UNIT_VECTORS, atol=1e-6)
    assert [item.vector for item in gallery.items(filter={"label": "g1"})] == [None] * 8


def test_count_values_follows_filters_and_writes(writable_gallery):
    gallery = writable_gallery
    assert gallery.count_values("label") == Counter(metadata["label"] for metadata in METADATA)
    assert list(gallery.count_values("shelf", {"label": "g0"}).items()) == [(0, 3), (1, 3), (2, 2)]
    gallery.delete(IDS[0])
    gallery.patch(IDS[1], {"shelf": [2, 2, "top", None]})
    gallery.put(["new"], QUERIES[:1], [{"label": "g0", "shelf": "top"}])
    for _ in range(2):
        counts = gallery.count_values("shelf", {"label": "g0"})
        assert list(counts.items()) == [(2, 3), (0, 2), (1, 2), ("top", 2)]
        assert gallery.count_values("shelf", limit=np.int64(1)) == {2: 81}
        assert gallery.count_values("shelf", {"label": "nobody"}) == {}
        gallery.compact()
    gallery.patch("new", {"shelf": True})
    with pytest.raises(InputError, match="both booleans and the number"):
        gallery.count_values("shelf")


def test_ids_are_any_text(writable_gallery):
    ids = ["..", "a/../b", "/", "50% off?#&+", " é\n", "delete", 7]
    writable_gallery.put(ids, VECTORS[:7], [{"n": n} for n in range(7)])
    assert [writable_gallery.get(id).metadata["n"] for id in ids] == list(range(7))
    assert all(id in writable_gallery for id in ids)
    assert writable_gallery.search(id="..", unlike=np.array([7])) == writable_gallery.search(
        id="..", unlike=["7"]
    )


def test_put_patch_and_delete(writable_gallery):
    fields = {"price": np.float32(19.99), "day": date(2024, 2, 1), "size": {"w": 1, "h": 2}}
    writable_gallery.put(["new"], QUERIES[:1], [fields])
    assert (
        writable_gallery.search(QUERIES[0], filter={"price": np.float32(19.99), "day": date(2024, 2, 1)})[
            0
        ].id
        == "new"
    )
    assert writable_gallery.patch("new", {"day": None, "size": {"h": 3}}) == 1
    assert writable_gallery.get("new").metadata == {"price": 19.99, "size": {"w": 1, "h": 3}}
    assert writable_gallery.patch([IDS[0], "nobody"], [{"a": 1}, {"a": 2}], missing_ok=True) == 1
    assert writable_gallery.patch(filter={"label": "g1"}, metadata={"sold": True}) == 8
    assert writable_gallery.delete(filter={"sold": True}) == 8
    assert writable_gallery.delete(["new", "nobody"], missing_ok=True) == 1
    assert (writable_gallery.delete(IDS[0]), writable_gallery.delete([]), len(writable_gallery)) == (
        1,
        0,
        231,
    )
    writable_gallery.compact()
    assert (writable_gallery.info().pending_changes, list_ids(writable_gallery.items())) == (
        0,
        IDS[1:8] + IDS[16:],
    )


def test_a_cursor_survives_writes(writable_gallery):
    seen, cursor = [], None
    while cursor or not seen:
        page = writable_gallery.page(filter={"shelf": 0}, cursor=cursor, limit=30)
        writable_gallery.patch(list_ids(page.items), {"shelf": 9})
        seen, cursor = seen + list_ids(page.items), page.next
    assert seen == IDS[::3]


def test_embedding_and_putting_images(open_gallery, copy_gallery, root, tmp_path):
    if not (root / "photos").exists():
        pytest.skip("onnx and onnxruntime are not installed")
    photos, (red, green) = open_gallery(copy_gallery("photos")), (shop.COLOURS["red"], shop.COLOURS["green"])
    (tmp_path / "both.png").write_bytes(shop.encode_png(red, green))
    vector = photos.embed(shop.encode_png(green))
    assert_array_equal(photos.embed(tmp_path / "both.png", np.array([32, 0, 64, 32])), vector, strict=True)
    photos.put(["a", "b"], [None, vector], pictures=[shop.encode_png(green), None])
    assert_array_equal(photos.get("a").vector, photos.get("b").vector)
    with pytest.raises(NotFoundError, match="is not a file"):
        photos.embed(tmp_path / "missing.png")


@pytest.mark.parametrize("name", ["a.npz", "a.jsonl"])
def test_export(gallery, tmp_path, name):
    assert gallery.export(tmp_path / name, filter={"shelf": 1}) == 80
    file = read_vectors(tmp_path / name)
    assert (file.ids, file.metadata, file.metric) == (IDS[1::3], METADATA[1::3], "cosine")
    assert_allclose(file.vectors, UNIT_VECTORS[1::3], atol=1e-6)
    with pytest.raises(InputError, match="exists already"):
        gallery.export(tmp_path / name)


def make_vectors_ending_with(value):
    vectors = VECTORS[:3].copy()
    vectors[2] = value
    return vectors


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda gallery: gallery.search(), InputError, "neither"),
        (lambda gallery: gallery.search(QUERIES[0], id=IDS[0]), InputError, "has both"),
        (lambda gallery: gallery.search(QUERIES[0][:3]), InputError, "3 dimensions but the gallery has 16"),
        (lambda gallery: gallery.search(QUERIES), InputError, "12 vectors where one query"),
        (lambda gallery: gallery.search(["a"]), InputError, "real numbers"),
        (lambda gallery: gallery.search(QUERIES[0] * np.nan), InputError, "NaN"),
        (lambda gallery: gallery.search(id="nobody"), NotFoundError, "nobody"),
        (lambda gallery: gallery.search(ids=IDS[0]), InputError, "give a list"),
        (lambda gallery: gallery.search(QUERIES[0], top_k=3), InputError, "no option 'top_k'"),
        (lambda gallery: gallery.search(QUERIES[0], k=limits.K + 1), LimitError, "past its limit"),
        (lambda gallery: gallery.search(QUERIES[0], rerank="best"), InputError, "method is 'best'"),
        (lambda gallery: gallery.search(QUERIES[0], filter={"shelv": 1}), InputError, "shelf"),
        (lambda gallery: gallery.search(QUERIES[0], filter={"shelf": np.nan}), InputError, "(?i)finite|nan"),
        (
            lambda gallery: gallery.search_batch(make_vectors_ending_with(0)),
            InputError,
            "query 2 is a zero vector",
        ),
        (lambda gallery: gallery.rerank([], QUERIES[0]), InputError, "no candidates"),
        (lambda gallery: gallery.rerank(["a"], QUERIES[0], vectors=VECTORS[:2]), InputError, "1 ids for 2"),
        (lambda gallery: gallery.identify(QUERIES[0], by="person"), InputError, "person"),
        (lambda gallery: gallery.cluster(by="person"), InputError, "person"),
        (lambda gallery: gallery.embed(b"a picture"), InputError, "records no model"),
        (lambda gallery: gallery.get("nobody"), NotFoundError, "nobody"),
        (lambda gallery: gallery.page(limit=limits.BATCH + 1), LimitError, "at most"),
        (lambda gallery: gallery.count_values("shelv"), InputError, "did you mean 'shelf'"),
        (lambda gallery: gallery.count_values("shelf", limit=0), InputError, "limit is 0"),
        (lambda gallery: gallery.count({"shelf": "1"}), InputError, "type text, .* type number"),
        (lambda gallery: gallery.page(cursor="x"), InputError, "cursor"),
        (lambda gallery: gallery.put("abc", VECTORS[:3]), InputError, "give a list"),
        (lambda gallery: gallery.put(["a", "a"], VECTORS[:2]), InputError, "duplicate id"),
        (lambda gallery: gallery.put(["a"], VECTORS[:2]), InputError, "1 ids, 2 vectors"),
        (
            lambda gallery: gallery.put(list("abc"), make_vectors_ending_with(np.inf)),
            InputError,
            "item 2 holds infinity",
        ),
        (lambda gallery: gallery.put(["a"], VECTORS[:1], [{"a": np.nan}]), InputError, "NaN"),
        (lambda gallery: gallery.patch([IDS[0], "nobody"], {"a": 1}), NotFoundError, "nobody"),
        (lambda gallery: gallery.patch(IDS[:1], {"a": 1}, filter={}), InputError, "either ids or a filter"),
        (lambda gallery: gallery.delete([IDS[0], "nobody"]), NotFoundError, "nobody"),
        (lambda gallery: gallery.delete(filter={}), InputError, "every item"),
        (lambda gallery: gallery.delete(filter={"and": []}), InputError, "every item"),
        (
            lambda gallery: gallery.delete(filter={"or": [{"shelf": 1}, {"and": [{}]}]}),
            InputError,
            "every item",
        ),
        (lambda gallery: gallery.rerank("12", QUERIES[0]), InputError, "give a list"),
    ],
)
def test_errors(gallery, call, error, cause):
    with pytest.raises(error, match=cause) as exc_info:
        call(gallery)
    assert type(exc_info.value) is error
    assert gallery.info().pending_changes == 0 and gallery.get(IDS[0]).metadata == METADATA[0]


def test_a_read_only_or_missing_gallery(open_gallery):
    with pytest.raises(ReadOnlyError, match="it is an archive"):
        open_gallery("frozen").delete(IDS[0])
    with pytest.raises(NotFoundError):
        open_gallery("nowhere")


def list_public_names(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


@pytest.mark.parametrize("name", sorted(list_public_names(BaseGallery)))
def test_both_galleries_have_the_signature_of_the_base(name):
    expected = inspect.signature(getattr(BaseGallery, name))
    assert inspect.signature(getattr(Gallery, name)) == expected
    assert inspect.signature(getattr(RemoteGallery, name)) == expected


def test_a_remote_gallery_explains_each_member_that_needs_the_directory(server):
    remote = nearkin.connect(server.url, KEY, "shop")
    constructors = {name for name, member in vars(Gallery).items() if isinstance(member, classmethod)}
    for name in list_public_names(Gallery) - list_public_names(BaseGallery) - constructors:
        with pytest.raises(AttributeError, match=f"{name} needs the gallery's directory"):
            getattr(remote, name)


@pytest.mark.parametrize(
    ("keywords", "fields"),
    [
        (SearchKeywords, SearchOptions.model_fields),
        (IdentifyKeywords, IdentifyOptions.model_fields),
        (CreateKeywords, GalleryBody.model_fields.keys() - {"dimension"}),
        (BuildKeywords, BuildOptions.__dataclass_fields__),
    ],
)
def test_typed_keywords_are_the_fields_that_validate_them(keywords, fields):
    assert keywords.__optional_keys__ == set(fields)


def test_page_and_items_take_a_positional_filter(gallery):
    assert (
        list_ids(gallery.items({"label": "g1"})) == list_ids(gallery.page({"label": "g1"}).items) == IDS[8:16]
    )


def test_a_gallery_is_usable_in_a_forkserver_child(writable_gallery):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        executor.submit(writable_gallery.put, ["new"], QUERIES[:1]).result()
        assert executor.submit(len, writable_gallery).result() == len(writable_gallery) == 241


def test_a_pickled_temporary_gallery_keeps_its_directory():
    pickled = pickle.dumps(Gallery.build(VECTORS))
    gc.collect()
    assert len(pickle.loads(pickled)) == 240
