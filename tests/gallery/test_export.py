"""Building from an export gives the same gallery."""

import json
import tracemalloc

import numpy as np
import pytest

import reference
from nearkin import Gallery, limits
from nearkin.errors import InputError
from nearkin.formats import item_export as export
from nearkin.formats.vector_file import VectorFile

SUFFIXES = [".npz", ".parquet", ".jsonl"]
VECTORS = reference.make_clustered_vectors(120)[0]


def make_nested_object(depth):
    return {"in": make_nested_object(depth - 1)} if depth else 1


UNUSUAL_METADATA = {
    "007": {"price": 19.99, "count": 3, "whole": 3.0, "big": 2**63 - 1, "flag": True, "code": "007"},
    "7": {"price": "on request", "none": None, "empty": {}, "nothing": [], "when": "31/01/2024"},
    " Tromsø 🙂\n": {"site": {"city": "Tromsø", "at": [1, 2.5, None, {"a": None}]}, "box": [1, 2, 3, 4]},
    "metadata": {
        "id": "other",
        "vector": [1.0] * 16,
        "metadata": {"a": 1},
        "metric": "mine",
        "index": 0,
        "": 1,
    },
    "deep": make_nested_object(limits.NESTING),
    "1.0": {},
}


@pytest.fixture(params=SUFFIXES)
def output_path(request, tmp_path):
    if request.param == ".parquet":
        pytest.importorskip("pyarrow")
    return tmp_path / f"items{request.param}"


def list_contents(gallery):
    """Metadata is compared as JSON, since 3 == 3.0 and 1 == True."""
    return [
        (item.id, item.vector.tobytes(), json.dumps(item.metadata)) for item in gallery.items(vectors=True)
    ]


@pytest.mark.parametrize("metric", reference.METRICS)
def test_building_from_an_export_gives_the_same_gallery(output_path, metric, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_MAX_PAGE_ITEMS", 25)
    labels = [{"label": row % 5} for row in range(100)]
    ids = [f"item/{row}" for row in range(100)]
    gallery = Gallery.build(VECTORS[:100], tmp_path / "old", ids=ids, metadata=labels, metric=metric)
    gallery.put([*UNUSUAL_METADATA, "item/3"], VECTORS[100:107], [*UNUSUAL_METADATA.values(), None])
    gallery.patch(["item/4"], {"label": "patched"})
    gallery.delete(["item/5"])
    assert gallery.export(output_path) == 105

    copy = Gallery.build(output_path)
    assert list_contents(copy) == list_contents(gallery)
    assert copy.info().metric == metric
    assert {id: copy.get(id).metadata for id in UNUSUAL_METADATA} == UNUSUAL_METADATA
    gallery.compact()
    assert copy.search_batch(VECTORS[110:]) == gallery.search_batch(VECTORS[110:])


@pytest.mark.parametrize("size", [1, 16])
def test_a_single_item_and_a_square_matrix_round_trip(output_path, size):
    gallery = Gallery.build(VECTORS[:size], metric="l2")
    gallery.export(output_path)
    copy = Gallery.build(output_path)
    assert (list_contents(copy), copy.info().metric) == (list_contents(gallery), "l2")


def test_an_empty_gallery_round_trips_where_the_format_keeps_its_dimension(output_path, tmp_path):
    assert Gallery.create(tmp_path / "old", 16, metric="l2").export(output_path) == 0
    if output_path.suffix == ".jsonl":
        with pytest.raises(InputError, match=r"is empty.*--dimension"):
            Gallery.build(output_path)
        return
    copy = Gallery.build(output_path, tmp_path / "new")
    assert (len(copy), copy.info().dimension, copy.info().metric) == (0, 16, "l2")
    copy.put(["a"], VECTORS[:1])
    assert [hit.id for hit in copy.search(VECTORS[1])] == ["a"]


def test_other_programs_read_an_export(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    metadata = [{"odd": row % 2} for row in range(120)]
    gallery = Gallery.build(VECTORS, metric="ip", metadata=metadata)
    for suffix in SUFFIXES:
        assert gallery.export(tmp_path / f"odd{suffix}", filter={"odd": 1}) == 60
        assert gallery.export(tmp_path / f"none{suffix}", filter={"odd": 2}) == 0
    arrays, table = np.load(tmp_path / "odd.npz"), pandas.read_parquet(tmp_path / "odd.parquet")
    lines = [json.loads(line) for line in (tmp_path / "odd.jsonl").read_text().splitlines()]
    for ids, vectors, fields in (
        (arrays["ids"], arrays["vectors"], json.loads(arrays["metadata"].item())),
        (table["id"], np.stack(table["vector"]), map(json.loads, table["metadata"])),
        ([line[name] for line in lines] for name in ("id", "vector", "metadata")),
    ):
        assert (list(ids), list(fields)) == ([str(row) for row in range(1, 120, 2)], metadata[1::2])
        assert np.array_equal(np.float32(vectors), VECTORS[1::2])
    assert np.load(tmp_path / "none.npz")["vectors"].shape == (0, 16)
    assert pandas.read_parquet(tmp_path / "none.parquet").shape == (0, 3)


def test_an_export_is_of_one_version_whatever_is_written_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_MAX_PAGE_ITEMS", 40)
    gallery = Gallery.build(VECTORS, tmp_path / "gallery")
    before = list_contents(gallery)

    def write_and_compact(step, done, total):
        gallery.delete([str(total - done)], missing_ok=True)
        gallery.put([f"new{done}"], VECTORS[:1])
        gallery.compact()

    gallery.export(tmp_path / "items.npz", progress=write_and_compact)
    assert list_contents(Gallery.build(tmp_path / "items.npz")) == before != list_contents(gallery)


def test_memory_holds_a_page_and_not_the_items(output_path):
    def iter_pages(page_count):
        for page in range(page_count):
            ids = [f"{page}/{row}" for row in range(200)]
            yield VectorFile(np.ones((200, 256), np.float32), ids, [{"text": "x" * 200}] * 200)

    export.write_export(output_path, iter_pages(1), 256, "l2")
    tracemalloc.start()
    try:
        assert export.write_export(output_path, iter_pages(60), 256, "l2", overwrite=True) == 12_000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < output_path.stat().st_size / 10


def test_a_failed_export_leaves_what_was_there(output_path, tmp_path):
    gallery = Gallery.build(VECTORS)
    output_path.write_text("mine")
    with pytest.raises(InputError, match=r"exists already.*--overwrite"):
        gallery.export(output_path)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gallery.export(output_path, overwrite=True, progress=raise_interrupt)
    with pytest.raises(InputError, match=r"ends in \.npz, \.parquet or \.jsonl"):
        gallery.export(tmp_path / "items.csv")
    with pytest.raises(InputError, match="cannot write"):
        gallery.export(tmp_path / "nowhere" / output_path.name)
    assert (list(tmp_path.iterdir()), output_path.read_text()) == ([output_path], "mine")


def test_what_a_npz_cannot_hold_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="ends in a NUL"):
        Gallery.build(VECTORS[:2], ids=["a", "a\0"]).export(tmp_path / "items.npz")
    monkeypatch.setattr(export, "_MAX_NPY_CHARACTERS", 100)
    with pytest.raises(InputError, match=r"export to \.parquet or \.jsonl"):
        Gallery.build(VECTORS).export(tmp_path / "items.npz")
