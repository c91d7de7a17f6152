import base64
import json

import numpy as np
import pytest

from api.shop import (
    IDS,
    METADATA,
    QUERIES,
    VECTORS,
    assert_error,
    assert_ok,
    encode_npy,
    find_nearest,
    get_hit_ids,
)
from nearkin import Gallery, rerank_pool

QUERY, PLAIN = QUERIES[0].tolist(), {"method": "none"}


def search(client, **body):
    return assert_ok(client.post("/search", json=body))


def test_plain_order(client):
    result, (ids, distances) = search(client, vector=QUERY, rerank=PLAIN), find_nearest(QUERIES[0])
    assert result["hits"] == [
        {
            "id": id,
            "distance": pytest.approx(distance, abs=1e-5),
            "original_distance": pytest.approx(distance, abs=1e-5),
            "original_rank": rank,
            "metadata": METADATA[IDS.index(id)],
        }
        for rank, (id, distance) in enumerate(zip(ids, distances, strict=True), 1)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 5, "offset": 3, "exact": True},
        {"k": 1000},
        {"filter": {"shelf": {"ne": 1}}},
        {"group_by": "label"},
        {"max_distance": 0.5},
        {"rerank": {"lambda": 0.8}},
        {"rerank": {"method": "pool", "pool": 200, "k1": 5, "k2": 2}},
        {"rerank": {"method": "alpha_qe", "alpha": 2, "neighbours": 4}},
        {"rerank": {"method": "superglobal", "beta": 0.3}},
    ],
)
@pytest.mark.parametrize("query", [{"vector": QUERY}, {"id": IDS[9]}], ids=["vector", "id"])
def test_options_match_the_python_call(client, gallery_directory, query, options):
    hits = Gallery.open(gallery_directory / "shop").search(**query, **options)
    assert hits
    assert [(hit["id"], hit["distance"]) for hit in search(client, **query, **options)["hits"]] == [
        (hit.id, pytest.approx(hit.distance, abs=1e-6)) for hit in hits
    ]


def test_a_query_item_is_excluded_from_the_hits(client):
    assert sorted(get_hit_ids(search(client, id=IDS[0], k=100_000))) == sorted(IDS[1:])


def test_base64(client):
    text = base64.b64encode(QUERIES[0].astype("<f4").tobytes()).decode()
    assert search(client, vector=text) == search(client, vector=QUERY)


def test_explanations_add_up(client):
    hits = search(client, id=IDS[0], k=30, explain=True)["hits"]
    assert hits[0]["explanation"]["shared"][0]["id"] in IDS
    for hit in hits:
        parts = hit["explanation"]["jaccard_part"] + hit["explanation"]["distance_part"]
        assert parts == pytest.approx(hit["distance"])


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({}, 422, "neither"),
        ({"id": IDS[0], "vector": QUERY}, 422, "both"),
        ({"id": "nobody"}, 404, "nobody"),
        ({"id": 7}, 422, "id is 7"),
        ({"vector": [1, 2]}, 422, "2 dimensions"),
        ({"vector": []}, 422, "at least 1"),
        ({"vector": [0] * 16}, 422, "zero"),
        ({"vector": [float("nan")] * 16}, 422, "NaN"),
        ({"vector": [float("inf")] * 16}, 422, "infinit"),
        ({"vector": [1e39] * 16}, 422, "float32"),
        ({"vector": [10**400] * 16}, 422, "infinit"),
        ({"vector": [1, "x"]}, 422, "vector.1 is 'x'"),
        ({"vector": [QUERY]}, 422, "vector.0"),
        ({"vector": "not base64"}, 422, "base64"),
        ({"vector": "AAAA"}, 422, "3 bytes"),
        ({"id": IDS[0], "top_k": 3}, 422, "top_k is not a known field"),
        ({"id": IDS[0], "body": 3}, 422, "body is not a known field"),
        ({"id": IDS[0], "a[0]": 3}, 422, "a[0] is not a known field"),
        ({"id": IDS[0], "k": 0}, 422, "k is 0"),
        ({"id": IDS[0], "k": "3"}, 422, "k is '3'"),
        ({"id": IDS[0], "rerank": {"lambda_": 0.5}}, 422, "lambda_ is not a known field"),
        ({"id": IDS[0], "rerank": {"lambda": 2}}, 422, "rerank.lambda is 2"),
        ({"id": IDS[0], "rerank": {"lambda": float("nan")}}, 422, "lambda is nan"),
        ({"id": IDS[0], "rerank": {"method": "best"}}, 422, "'gallery'"),
        ({"id": IDS[0], "rerank": {"method": "joint"}}, 422, "only evaluate"),
        ({"id": IDS[0], "rerank": {"k1": 30}}, 422, "nearkin build --k1"),
        ({"id": IDS[0], "filter": {"shelf": {"near": 1}}}, 422, "near"),
        ({"id": IDS[0], "max_distance": float("nan")}, 422, "max_distance"),
        ({"id": "\ud800"}, 422, "not valid JSON"),
        ([1, 2], 422, "the body is [1, 2]"),
        (b"", 422, "not valid JSON"),
        (b'{"id": "\xff"}', 422, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_searches(client, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    assert_error(client.post("/search", content=content), status, cause)


@pytest.mark.parametrize("path", ["/search", "/search/batch", "/items/delete"])
def test_a_misspelt_gallery_is_never_the_default(client, path):
    body = {"/search": {"id": IDS[0]}, "/search/batch": {"queries": []}}.get(path, {"ids": []})
    assert_ok(client.post(path + "?gallery=shop", json=body))
    assert_error(client.post(path + "?gallery=shp", json=body), 404, "this server has shop")
    assert_error(client.post(path + "?gallery=", json=body), 404, "no gallery ''")
    assert_error(client.post(path + "?galery=live", json=body), 422, "'galery'")


def test_routing_errors_have_the_same_shape(client):
    assert_error(client.get("/nowhere"), 404, "/docs")
    assert_error(client.get("/search"), 405, "GET /search")


def test_batch(client):
    queries = [{"vector": QUERY, "k": 3}, {"id": IDS[5], "rerank": PLAIN}, {"id": IDS[5], "explain": True}]
    results = assert_ok(client.post("/search/batch", json={"queries": queries}))["results"]
    assert results == [search(client, **query) for query in queries]
    assert_error(client.post("/search/batch", json={"queries": [*queries, {"id": "x"}]}), 404, "query 3")


@pytest.mark.parametrize("array", [QUERIES, np.asfortranarray(QUERIES, ">f8"), QUERIES[0]])
def test_batch_as_npy(client, array):
    options = {"options": json.dumps({"k": 4, "rerank": PLAIN})}
    results = assert_ok(client.post("/search/batch", content=encode_npy(array), params=options))["results"]
    assert [*map(get_hit_ids, results)] == [find_nearest(query, 4)[0] for query in np.atleast_2d(array)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_npy(QUERIES)[:-9], "not a complete .npy"),
        (
            encode_npy(QUERIES).replace(b"(12, 16), }" + b" " * 12, b"(12000000000000, 16), }"),
            "not a complete .npy",
        ),
        (encode_npy(np.array([{}], object)), "not a complete .npy"),
        (encode_npy(QUERIES.T), "12 dimensions"),
        (encode_npy(QUERIES.reshape(2, 6, 16)), "query 0"),
        (encode_npy(QUERIES.astype(complex)), "real numbers"),
        (encode_npy(QUERIES.astype(str)), "real numbers"),
        (encode_npy(np.zeros(3, "f4,f4")), "real numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_npy(client, content, cause):
    assert_error(client.post("/search/batch", content=content), 422, cause)


@pytest.mark.parametrize("has_vectors", [False, True])
def test_rerank_as_a_pool(client, has_vectors):
    candidates = [
        {"id": id, "vector": vector} for id, vector in zip(IDS, VECTORS[:40].tolist(), strict=False)
    ]
    candidate_fields = {"candidates": candidates} if has_vectors else {"ids": IDS[:40]}
    settings = {"method": "pool", "k1": 6, "k2": 2, "lambda": 0.2}
    result = assert_ok(
        client.post("/rerank", json={"vector": QUERY, "rerank": settings, "k": 7, **candidate_fields})
    )
    distances = rerank_pool(QUERIES[0], VECTORS[:40], k1=6, k2=2, lambda_=0.2)
    assert get_hit_ids(result) == [IDS[row] for row in np.argsort(distances)[:7]]
    assert [hit["distance"] for hit in result["hits"]] == pytest.approx(np.sort(distances)[:7], abs=1e-5)


def test_rerank_keeps_the_order_of_a_search(client):
    all_ids = get_hit_ids(search(client, id=IDS[0], k=240))
    result = assert_ok(client.post("/rerank", json={"id": IDS[0], "ids": IDS[::3]}))
    assert get_hit_ids(result) == [id for id in all_ids if id in IDS[::3]]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"id": IDS[0]}, 422, "either `ids`"),
        ({"ids": IDS[:3]}, 422, "neither"),
        ({"id": IDS[0], "ids": []}, 422, "no candidates"),
        ({"id": IDS[0], "ids": ["x"]}, 404, "'x'"),
        ({"id": IDS[0], "ids": IDS[1:2] * 2}, 422, "duplicate"),
        ({"vector": [1], "candidates": [{"id": "a", "vector": [1, 2]}]}, 422, "1 dimension"),
        ({"vector": [], "candidates": [{"id": "a", "vector": []}]}, 422, "candidates.0.vector"),
        (
            {"vector": [1], "candidates": [{"id": "a", "vector": [1]}, {"id": "b", "vector": [1, 2]}]},
            422,
            "same",
        ),
    ],
)
def test_invalid_candidates(client, body, status, cause):
    assert_error(client.post("/rerank", json=body), status, cause)


def test_galleries(client):
    first = assert_ok(client.get("/galleries"))["galleries"][0]
    expected = {
        "name": "shop",
        "size": 240,
        "dimension": 16,
        "metric": "cosine",
        "index": "Flat",
        "recall": 1,
    }
    assert first.items() >= expected.items()
    assert first["rerank"].items() >= {"method": "gallery", "k1": 7, "k2": 3}.items()
