"""Puts, patches, deletes and compactions, against a model and against a fresh build."""

import threading
import tracemalloc

import numpy as np
import pytest

import reference
from nearkin import Gallery, evaluate, limits
from nearkin.errors import InputError, LimitError, NotFoundError, ReadOnlyError
from nearkin.gallery import replay
from servers import wait_until

VECTORS = reference.make_clustered_vectors(2500, 8)[0]


def build_gallery(directory, size, **options):
    Gallery.build(VECTORS[:size], directory, **{"k1": 6, "k2": 2} | options)
    return Gallery.open(directory, auto_compact=False)


def search_all_ids(gallery):
    return {hit.id for hit in gallery.search(VECTORS[0], k=5000)}


class CursorFollower:
    """Follows a cursor, a page at a time, while the gallery changes. At the end it starts again."""

    def __init__(self, model):
        self.cursor, self.remaining_ids = None, list(model)

    def assert_next_page(self, gallery, model):
        # A dict keeps the position of a replaced key, as a listing does.
        self.remaining_ids = [id for id in self.remaining_ids if id in model]
        if self.cursor is None:
            self.remaining_ids = list(model)
        limit = len(model) // 6 + 1
        page = gallery.page(cursor=self.cursor, limit=limit)
        expected, self.remaining_ids = self.remaining_ids[:limit], self.remaining_ids[limit:]
        assert [(item.id, item.metadata) for item in page.items] == [(id, model[id][1]) for id in expected]
        assert (page.next is None) == (not self.remaining_ids)
        self.cursor = page.next


@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize(
    ("size", "smooth"), [(0, 0), (30, 3), (replay.MAX_FULL_ENCODING_SIZE, 0), (700, 0), (700, 3)]
)
def test_random_writes_match_a_model(metric, size, smooth, tmp_path):
    random = np.random.default_rng(size)
    handles = [build_gallery(tmp_path, size, metric=metric), Gallery.open(tmp_path, auto_compact=False)]
    if smooth:
        handles[0].set_defaults({"smooth": smooth}, "a test")
    model = {str(row): (VECTORS[row], {}) for row in range(size)}
    listing = CursorFollower(model)
    actions = {"add": 5, "replace": 4, "delete": 3, "compact": 2, "reopen": 2}
    actions |= {"patch": 2, "patch by filter": 2, "delete by filter": 2}
    for step in range(36):
        handle_index, count = random.integers(2), random.choice([1, 3, 25])
        gallery, existing_ids = handles[handle_index], random.permutation(sorted(model))[:count].tolist()
        action = random.choice([*actions], p=np.divide([*actions.values()], sum(actions.values())))
        recent = {"step": {"exists": True, "gte": step - 4}}
        matching = [
            id
            for id, (_, fields) in model.items()
            if reference.matches_filter(fields, {"step": {"gte": step - 4}})
        ]
        if action in ("add", "replace"):
            ids = existing_ids if action == "replace" else [f"{step}/{i}" for i in range(count)]
            vectors = VECTORS[random.integers(2500, size=len(ids))] + random.normal(0, 0.1, (len(ids), 8))
            gallery.put(ids, vectors, [{"step": step}] * len(ids))
            model |= {id: (vector, {"step": step}) for id, vector in zip(ids, vectors, strict=True)}
        elif action == "delete":
            gallery.delete(existing_ids)
            model = {id: item for id, item in model.items() if id not in existing_ids}
        elif action == "delete by filter":
            assert gallery.delete(filter=recent) == len(matching)
            model = {id: item for id, item in model.items() if id not in matching}
        elif action == "patch":
            gallery.patch(existing_ids, {"step": step, "mark": None})
            model |= {id: (model[id][0], {"step": step}) for id in existing_ids}
        elif action == "patch by filter":
            assert gallery.patch(filter=recent, metadata={"mark": step}) == len(matching)
            model |= {id: (model[id][0], model[id][1] | {"mark": step}) for id in matching}
        elif action == "compact":
            gallery.compact()
        else:
            handles[handle_index] = Gallery.open(tmp_path, auto_compact=False)
        listing.assert_next_page(handles[1 - handle_index], model)

        query, other = VECTORS[step] + 0.05, handles[1 - handle_index]
        hits = other.search(query, k=5000)
        assert hits == handles[handle_index].search(query, k=5000)
        assert hits[:10] == other.search(query)
        assert len(other) == len(hits) == len(model)
        assert {hit.id: hit.metadata for hit in hits} == {id: item[1] for id, item in model.items()}
        reference_metric = reference.Metric(metric, np.reshape([model[hit.id][0] for hit in hits], (-1, 8)))
        np.testing.assert_allclose(
            [hit.original_distance for hit in hits],
            reference_metric.compute_original_distances(query),
            atol=1e-4,
        )
        for hit, vector in zip(hits[:2], reference_metric.vectors, strict=False):
            np.testing.assert_allclose(other.get(hit.id).vector, vector, atol=1e-6)
            assert other.search(id=hit.id, explain=True) == handles[handle_index].search(
                id=hit.id, explain=True
            )
    handles[0].verify()


@pytest.mark.parametrize(("size", "tolerance"), [(300, 1e-6), (900, 0.02)])
def test_new_items_are_reranked_like_old_ones(size, tolerance, tmp_path):
    """In a large gallery, rows that a write touches only through a neighbour wait for compaction."""
    gallery = build_gallery(tmp_path, size)
    for start in range(size, size + 150, 30):
        gallery.put([*range(start, start + 30)], VECTORS[start : start + 30])
    gallery.delete([*range(40)])

    def compute_distances():
        results = gallery.search_batch(VECTORS[-60:], k=5000, rerank={"k1": 6, "k2": 2, "lambda": 0})
        return np.array([[hit.distance for hit in sorted(hits, key=lambda hit: hit.id)] for hits in results])

    before = compute_distances()
    gallery.compact()
    fresh = compute_distances()
    assert np.abs(before - fresh)[np.minimum(before, fresh) < 1].mean() < tolerance


def test_market_map_after_writes_matches_a_fresh_build(data, tmp_path):
    directory = data / "market1501"
    vectors, ids = (
        np.load(directory / "gallery.npy"),
        np.array((directory / "gallery_ids.txt").read_text().split()),
    )
    random = np.random.default_rng(0)
    first, rest = np.array_split(random.permutation(len(ids)), 2)
    deleted_rows, kept_rows = np.split(random.permutation(len(ids)), [len(ids) // 10])

    def compute_map(gallery):
        report = evaluate(gallery, queries=directory / "query.npy", query_ids=directory / "query_ids.txt")
        assert type(report.reranked["all"]["map"]) is float
        return 100 * report.reranked["all"]["map"]

    Gallery.build(vectors[first], tmp_path, ids=ids[first], k1=20, k2=6)
    gallery = Gallery.open(tmp_path, auto_compact=False)
    for start in range(0, len(rest), 100):
        gallery.put(ids[rest[start : start + 100]], vectors[rest[start : start + 100]])
    for start in range(0, len(deleted_rows), 100):
        gallery.delete(ids[deleted_rows[start : start + 100]])
    fresh = compute_map(Gallery.build(vectors[kept_rows], ids=ids[kept_rows], k1=20, k2=6, index="Flat"))
    before = compute_map(gallery)
    gallery.compact()
    assert [before, compute_map(gallery)] == pytest.approx([fresh, fresh], abs=0.2)


def test_batch_is_atomic(tmp_path):
    gallery = build_gallery(tmp_path, 5)
    for ids, vectors, metadata, expected_message in [
        (["a", "b"], [VECTORS[0], [np.nan] * 8], None, "item 1 holds NaN"),
        (["a", "a"], VECTORS[:2], None, "duplicate id"),
        (["a"], VECTORS[:2], None, "1 ids, 2 vectors"),
        (["a"], [[1, 2]], None, "2 dimensions"),
        (["a", "b"], VECTORS[:2], [{}, {"x": {1}}], "JSON"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            gallery.put(ids, vectors, metadata)
    with pytest.raises(NotFoundError):
        gallery.delete(["1", "unknown"])
    assert search_all_ids(Gallery.open(tmp_path)) == set("01234")
    assert 3 in gallery and gallery.get(3).id == "3"
    with pytest.raises(ReadOnlyError, match="on the fly"):
        Gallery.build(VECTORS[:5]).delete("1")


def test_interrupted_replay_resumes(tmp_path, monkeypatch):
    reader, writer = build_gallery(tmp_path, 5), Gallery.open(tmp_path)
    writer.put(["a"], VECTORS[10:11])
    writer.patch(["a", "1"], {"price": 1})
    writer.put(["b"], VECTORS[11:12])
    reencode_neighbourhoods = replay.reencode_neighbourhoods

    def interrupt_after_patch(snapshot, *rest):
        if snapshot.patch_count:
            raise KeyboardInterrupt
        return reencode_neighbourhoods(snapshot, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(replay, "reencode_neighbourhoods", interrupt_after_patch)
        len(reader)
    assert search_all_ids(reader) == set("01234ab")
    assert list(reader.items()) == list(writer.items())


def test_writes_during_compaction_survive(tmp_path):
    gallery, other, written = build_gallery(tmp_path, 50), Gallery.open(tmp_path, auto_compact=False), []

    def write_items(*_):
        other.put([f"new{len(written)}"], VECTORS[100 + len(written)])
        other.delete(str(len(written)))
        written.append(f"new{len(written)}")

    gallery.compact(progress=write_items)
    assert written
    for handle in (gallery, other, Gallery.open(tmp_path)):
        assert search_all_ids(handle) == {*written, *map(str, range(len(written), 50))}


def test_threads_write_through_backups_and_automatic_compaction(tmp_path):
    reader, acknowledged = build_gallery(tmp_path / "live", 10), []
    first = reader.get_snapshot().manifest.generation
    writers = {name: Gallery.open(reader.path) for name in "ab"}

    def write_items(name, gallery):
        for number in range(40):
            gallery.put(ids := [f"{name}{number}-{half}" for half in "xy"], VECTORS[number : number + 2])
            acknowledged.extend(ids)

    threads = [threading.Thread(target=write_items, args=writer) for writer in writers.items()]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        before = set(acknowledged)
        assert search_all_ids(reader) >= before
        reader.backup(tmp_path / "copy", overwrite=True)
        copied = search_all_ids(Gallery.open(tmp_path / "copy"))
        assert copied >= before and len(copied) % 2 == 0
    # A backup's lock, or a high write rate, postpones the compaction.
    wait_until(lambda: reader.get_snapshot().manifest.generation != first)
    assert len(reader) == 170
    with pytest.raises(InputError, match="already holds a gallery"):
        reader.backup(tmp_path / "copy")


@pytest.mark.parametrize("index", [None, "HNSW8", "IVF4,Flat"])
def test_compaction_erases_deleted_items(index, tmp_path):
    metadata = [{"name": f"person<{row}>"} for row in range(300)]
    gallery = build_gallery(tmp_path, 300, metric="l2", index=index, metadata=metadata)
    gallery.put(["late-comer"], VECTORS[400], [{"name": "person<late>"}])
    gallery.delete(["7", "late-comer"])
    traces = [VECTORS[7].tobytes(), VECTORS[400].tobytes(), b"person<7>", b"person<late>", b"late-comer"]

    def find_traces():
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        return [trace for trace in traces if trace in stored]

    assert find_traces() == traces
    gallery.compact()
    assert find_traces() == []


def test_compaction_uses_a_flat_scan_while_too_few_items_can_train_the_index(tmp_path):
    gallery = build_gallery(tmp_path, 0, index="IVF16,Flat")
    for size, index in [(5, "Flat"), (900, "IVF16,Flat")]:
        gallery.put([*range(size)], VECTORS[:size])
        gallery.compact()
        assert (gallery.info().index, len(gallery)) == (index, size)


@pytest.mark.parametrize(
    "rerank",
    [{"lambda": 0.6}, {"k1": np.int64(9), "k2": 3}, {"method": "pool", "pool": 20}, {"method": "none"}],
)
def test_defaults_reach_every_handle_and_survive_compaction(rerank, tmp_path):
    gallery, other = build_gallery(tmp_path, 100), Gallery.open(tmp_path)
    gallery.put(["a"], VECTORS[100])
    version = other.info().version
    gallery.set_defaults(rerank, "a test")
    for _ in range(2):
        info = other.info()
        assert info.rerank.items() >= rerank.items()
        assert (info.reason, info.size) == ("a test", 101) and info.version != version
        assert other.search(id="a") == gallery.search(id="a", rerank=rerank)
        other.compact()


def test_shared_patch_has_a_limit_on_its_total_size(tmp_path, monkeypatch):
    gallery = build_gallery(tmp_path, 20)
    monkeypatch.setattr(limits, "PATCH_BYTES", 19 * len('{"a":1}'))
    assert gallery.patch([*range(19)], {"a": 1}) == 19
    with pytest.raises(LimitError, match="7 bytes for each of 20 items"):
        gallery.patch([*range(20)], {"a": 2})


def test_shared_patch_is_logged_and_held_once(tmp_path):
    gallery = build_gallery(tmp_path, 400, metadata=[{"row": row, "old": 1} for row in range(400)])
    patch = {"text": "x" * 60_000, "old": None}
    tracemalloc.start()
    try:
        assert gallery.patch(filter={"row": {"gte": 100}}, metadata=patch) == 300
        assert gallery.patch([*range(250, 400)], {"more": "y" * 5000}) == 150
        assert gallery.count({"text": patch["text"], "row": {"lt": 200}}) == 100
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 300 * 60_000 / 4
    assert next(tmp_path.glob("*/writes.log")).stat().st_size < 80_000
    with pytest.raises(LimitError, match="'250'"):
        gallery.patch(filter={"row": {"gte": 100}}, metadata={"excess": "z" * 1000})
    for _ in range(2):
        handle = Gallery.open(tmp_path, auto_compact=False)
        assert handle.get("99").metadata == {"row": 99, "old": 1}
        assert handle.get("100").metadata == {"row": 100, "text": patch["text"]}
        assert handle.get("399").metadata == {"row": 399, "text": patch["text"], "more": "y" * 5000}
        gallery.compact()
