"""The ways in which hits reach a caller: as objects, arrays and JSON, from a batch or from reused arrays."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest

import reference
from nearkin import Gallery
from nearkin.errors import InputError
from nearkin.gallery.search import execution
from nearkin.gallery.search.hits import serialize_results
from nearkin.gallery.search.preparation import prepare_batch_search

SIZE = 8250
VECTORS, LABELS = reference.make_clustered_vectors(SIZE + 20, 16, group_size=12)
QUERIES = (3 * VECTORS[SIZE:]).astype(np.float32)
ID_PREFIXES = ['"', "\\", ",\n", "\0", "\x1f\x7f", "%b%s", "é\u2028", "😀", "null"]
IDS = [f"{ID_PREFIXES[row % len(ID_PREFIXES)]}{row}" for row in range(SIZE)]
METADATA = [
    {"camera": row % 4, "rare": row % 2000, "text": IDS[row], "label": int(LABELS[row])}
    for row in range(SIZE)
]
OPTION_SETS = [
    {},
    {"rerank": "none", "k": 100},
    {"k": 3, "offset": 4, "camera": 2},
    {"filter": {"rare": 3}},
    {"max_distance": -1e9},
]


@pytest.fixture(scope="module", params=[*reference.METRICS, "whitened"])
def gallery(request, tmp_path_factory):
    """A gallery on the automatic index, with one query's nearest item replaced and another's patched."""
    metric = "cosine" if request.param == "whitened" else request.param
    options = {"ids": IDS, "metadata": METADATA, "metric": metric, "k1": 20, "rerank": {"cameras": True}}
    path = Gallery.build(VECTORS[:SIZE], tmp_path_factory.mktemp("hits"), **options).path
    gallery = Gallery.open(path, auto_compact=False)
    if request.param == "whitened":
        assert gallery.fit_whitening(force=True).applied
    replaced, patched = (hits[0] for hits in gallery.search_batch(QUERIES[:2]))
    row = IDS.index(replaced.id)
    gallery.put([replaced.id], VECTORS[row : row + 1], [METADATA[row] | {"is_written": True}])
    gallery.patch([patched.id], {"is_written": True})
    return gallery


@pytest.mark.parametrize("options", OPTION_SETS)
def test_objects_and_json_hold_each_items_id_and_metadata(gallery, options):
    snapshot, hit_lists = gallery.get_snapshot(), gallery.search_batch(QUERIES, **options)
    plan, queries = prepare_batch_search(snapshot, QUERIES, dict(options))
    replies = serialize_results(snapshot, execution.find_hits(snapshot, plan, queries))
    assert list(map(json.loads, replies)) == [{"hits": list(map(asdict, hits))} for hits in hit_lists]
    written_ids = {hit.id for hits in hit_lists for hit in hits if hit.metadata.pop("is_written", False)}
    assert len(written_ids) == 2 or options
    for hit in (hit for hits in hit_lists for hit in hits):
        assert hit.metadata == METADATA[IDS.index(hit.id)]


@pytest.mark.parametrize("options", OPTION_SETS)
def test_repeated_searches_give_the_hits_of_a_batch(gallery, options, monkeypatch):
    expected = gallery.search_batch(QUERIES, **options)
    expected_distances, expected_ids = gallery.search_arrays(QUERIES, **options)
    gallery.search(QUERIES[0], **options)
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as threads:
        patch.delattr(execution, "find_hits")
        for queries in (QUERIES, QUERIES.tolist(), QUERIES[:, None], QUERIES.astype(">f4")):
            assert list(threads.map(lambda query: gallery.search(query, **options), queries)) == expected
    distances, ids = zip(*(gallery.search_arrays(query[None], **options) for query in QUERIES), strict=True)
    assert np.array_equal(np.concatenate(distances), expected_distances)
    assert np.array_equal(np.concatenate(ids), expected_ids)


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        (QUERIES[0] * np.nan, "holds NaN"),
        (QUERIES[0, :1], "has 1 dimensions"),
        (QUERIES[:2], "got 2 vectors"),
    ],
)
def test_a_repeated_search_rejects_an_invalid_vector(gallery, vector, message):
    expected = gallery.search(QUERIES[0])
    with pytest.raises(InputError, match=message):
        gallery.search(vector)
    assert gallery.search(QUERIES[0]) == expected
