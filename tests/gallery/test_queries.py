"""Queries of several views, groups of several hits, and pages of an index's ranking."""

import base64
import functools
from collections import Counter

import numpy as np
import pytest

import reference
from nearkin import Gallery, limits
from nearkin.errors import InputError, LimitError, NotFoundError
from nearkin.gallery.search import execution

SIZE = 3000
VECTORS, LABELS = reference.make_clustered_vectors(SIZE + 20, 48, group_size=12, noise=1.0)
QUERIES = VECTORS[SIZE:]
METADATA = [
    {"label": int(label), "tags": [int(label) % 7, 7 + row % 3]} for row, label in enumerate(LABELS[:SIZE])
]


@functools.cache
def build_flat_gallery(metric="cosine"):
    return Gallery.build(VECTORS[:600], metric=metric, metadata=METADATA[:600])


@functools.cache
def build_indexed_gallery():
    return Gallery.build(VECTORS[:SIZE], metadata=METADATA, index="HNSW8")


def get_hit_ids(hits):
    return [hit.id for hit in hits]


@pytest.mark.parametrize("metric", reference.METRICS)
def test_several_views_search_as_their_mean(metric):
    gallery, oracle = build_flat_gallery(metric), reference.Metric(metric, VECTORS[:600])
    views, examples = oracle.prepare_vectors(QUERIES[:3]), oracle.prepare_vectors(QUERIES[3:5])
    like = np.mean([*views, *oracle.vectors[[4, 9]]], axis=0)
    unlike = np.mean([*examples, oracle.vectors[11]], axis=0)
    text = base64.b64encode(QUERIES[4].tobytes()).decode()
    for arguments, vector, excluded_rows in [
        ({"vectors": QUERIES[:3]}, views.mean(axis=0), []),
        ({"ids": ["4", "9", "4"]}, oracle.vectors[[4, 9]].mean(axis=0), [4, 9]),
        ({"vectors": QUERIES[:3], "ids": [4, 9]}, like, [4, 9]),
        (
            {"vectors": QUERIES[:3], "ids": [4, 9], "unlike": [QUERIES[3], text, "11"]},
            2 * like - unlike,
            [4, 9, 11],
        ),
    ]:
        hits = gallery.search(**arguments, k=600, rerank="none")
        assert set(reference.get_hit_rows(hits)) == set(range(600)) - set(excluded_rows)
        distances = [hit.distance for hit in hits]
        np.testing.assert_allclose(
            distances,
            oracle.compute_original_distances(vector)[reference.get_hit_rows(hits)],
            rtol=1e-4,
            atol=1e-4,
        )
        assert distances == sorted(distances)
    assert get_hit_ids(gallery.search(vectors=QUERIES[:3])) == get_hit_ids(gallery.search(views.mean(axis=0)))
    assert gallery.search(ids=["4"]) == gallery.search(id="4")


def test_unlike_examples_hold_for_a_batch():
    single_results = [build_flat_gallery().search(query, unlike=["3"]) for query in QUERIES[:3]]
    assert (
        build_flat_gallery().search_batch(QUERIES[:3], unlike=["3"])
        == single_results
        != build_flat_gallery().search_batch(QUERIES[:3])
    )


@pytest.mark.parametrize("field", ["label", "tags"])
@pytest.mark.parametrize("size", [1, 3, 200])
def test_group_size_keeps_the_first_hits_of_each_group(field, size):
    group_sizes, expected = Counter(), []
    for hit in build_flat_gallery().search(QUERIES[0], k=600, rerank="none"):
        groups = np.atleast_1d(hit.metadata[field]).tolist()
        if all(group_sizes[group] < size for group in groups):
            group_sizes.update(groups)
            expected.append(hit)
    for k in (5, 600):
        assert build_flat_gallery().search(QUERIES[0], k=k, group_by=field, group_size=size) == expected[:k]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rerank": "none"},
        {"rerank": "alpha_qe"},
        {"filter": {"label": {"lt": 120}}},
        {"group_by": "label"},
        {"group_by": "label", "rerank": "gallery"},
    ],
    ids=str,
)
def test_pages_are_disjoint_and_leave_no_gap(options):
    gallery, sizes = build_indexed_gallery(), [3, 4, 20, 20, 70, 90, 900, 2000]
    assert not gallery.get_snapshot().index.is_exact
    for query in ({"vector": QUERIES[0]}, {"vector": np.roll(QUERIES[1], 1)}, {"id": "5"}):
        starts = np.cumsum([0, *sizes]).tolist()
        pages = [
            gallery.search(**query, **options, offset=start, k=k)
            for start, k in zip(starts, sizes, strict=False)
        ]
        paged = [hit.id for page in pages for hit in page]
        assert len(set(paged)) == len(paged) == len(gallery.search(**query, **options, k=SIZE, exact=True))
        for stop in starts[1:]:
            assert set(get_hit_ids(gallery.search(**query, **options, k=stop))) == set(paged[:stop])
        for page in pages:
            assert [hit.distance for hit in page] == sorted(hit.distance for hit in page)


@pytest.mark.parametrize("rerank", [None, "alpha_qe"])
def test_an_index_gives_original_ranks_exactly_or_not_at_all(rerank):
    gallery, unknown_count = build_indexed_gallery(), 0
    oracle = reference.Metric("cosine", VECTORS[:SIZE])
    for query in QUERIES:
        ranks = reference.argsort_stable(oracle.compute_original_distances(query)).argsort() + 1
        for hit in gallery.search(query, k=20, rerank=rerank):
            expected = ranks[int(hit.id)]
            assert hit.original_rank == (expected if expected <= 20 else None)
            unknown_count += hit.original_rank is None
        for option in ("explain", "exact"):
            hits = gallery.search(query, k=20, rerank=rerank, **{option: True})
            assert [hit.original_rank for hit in hits] == ranks[reference.get_hit_rows(hits)].tolist()
    assert unknown_count


@pytest.mark.parametrize("field", ["label", "tags"])
@pytest.mark.parametrize("rerank", [None, "gallery"])
@pytest.mark.parametrize("ids", [["4"], ["4", "9"]])
def test_exclude_own_group_skips_the_groups_of_the_query_items(field, rerank, ids):
    gallery = build_flat_gallery()
    own_values = [value for id in ids for value in np.atleast_1d(METADATA[int(id)][field]).tolist()]
    options = {"ids": ids, "unlike": ["20"], "group_by": field, "rerank": rerank, "k": 20}
    hits = gallery.search(**options, exclude_own_group=True)
    expected = gallery.search(**options, filter={field: {"nin": own_values}})
    assert hits and [(hit.id, hit.distance) for hit in hits] == [(hit.id, hit.distance) for hit in expected]
    assert get_hit_ids(hits) != get_hit_ids(gallery.search(**options))


def test_a_batch_takes_a_camera_for_each_query():
    metadata = [{"camera": row % 4} for row in range(300)]
    gallery = Gallery.build(VECTORS[:300], metadata=metadata, k1=12, rerank={"cameras": True})
    cameras = [0, "1", None, np.int64(3)]
    expected = [gallery.search(query, camera=camera) for query, camera in zip(QUERIES, cameras, strict=False)]
    assert gallery.search_batch(QUERIES[:4], camera=cameras) == expected != gallery.search_batch(QUERIES[:4])
    with pytest.raises(InputError, match="camera has 4 values for 20 queries"):
        gallery.search_batch(QUERIES, camera=cameras)


@pytest.mark.parametrize("query_count", [0, 1, 150])
@pytest.mark.parametrize("options", [{}, {"rerank": "none", "offset": 595}, {"max_distance": 0.5}], ids=str)
def test_arrays_hold_the_hits_and_then_padding(query_count, options):
    gallery, queries = build_flat_gallery(), VECTORS[600 : 600 + query_count]
    distances, ids = gallery.search_arrays(queries, 7, **options)
    assert distances.shape == ids.shape == (query_count, 7)
    for index, hits in enumerate(gallery.search_batch(queries, k=7, **options)):
        assert ids[index].tolist() == get_hit_ids(hits) + [None] * (7 - len(hits))
        assert distances[index].tolist() == [hit.distance for hit in hits] + [np.inf] * (7 - len(hits))


@pytest.mark.parametrize("metric", reference.METRICS)
def test_the_single_kernel_call_gives_the_hits_of_the_general_path(metric, tmp_path, monkeypatch):
    vectors = reference.make_clustered_vectors(8300, 16, group_size=12)[0]
    metadata = [{"camera": row % 4, "rare": row % 400} for row in range(len(vectors))]
    Gallery.build(
        vectors[:8250], tmp_path, metric=metric, metadata=metadata[:8250], k1=20, rerank={"cameras": True}
    )
    gallery, queries = Gallery.open(tmp_path, auto_compact=False), 3 * vectors[8280:]
    option_sets = [
        {"rerank": rerank, **options}
        for rerank in (None, "none", {"lambda": 1}, {"k1": 20, "k2": 6, "lambda": 0.3})
        for options in (
            {},
            {"k": 3, "offset": 4, "camera": 2},
            {"k": 60, "offset": 7},
            {"filter": {"camera": {"ne": 1}}},
            {"filter": {"rare": 3}, "k": 30},
            {"max_distance": gallery.search(queries[0], rerank="none")[4].distance},
        )
    ]

    def run_searches():
        gallery.get_snapshot().search_plans.clear()
        return [
            [*gallery.search_batch(queries, **options), gallery.search(id="5", **options)]
            for options in option_sets
        ]

    for is_written in (False, True):
        if is_written:
            gallery.put([*range(8250, 8280)], vectors[8250:8280], metadata[8250:8280])
            gallery.delete([hits[0].id for hits in gallery.search_batch(queries[:1])])
        with monkeypatch.context() as patch:
            patch.delattr(execution, "rank_queries")
            results = run_searches()
        with monkeypatch.context() as patch:
            patch.setattr(execution, "create_graph_search", lambda *_: None)
            assert results == run_searches()


def test_a_long_vector_leaves_no_trace_under_ip(tmp_path):
    gallery = Gallery.build(VECTORS[:900], tmp_path, metric="ip")
    before = gallery.search_batch(QUERIES)
    gallery.put(["long"], 50 * VECTORS[:1])
    assert gallery.search(VECTORS[0])[0].id == "long"
    gallery.delete(["long"])
    for old, new in zip(before, gallery.search_batch(QUERIES), strict=True):
        assert get_hit_ids(new) == get_hit_ids(old)
        assert [hit.distance for hit in new] == pytest.approx([hit.distance for hit in old], abs=1e-4)


@pytest.mark.parametrize(("size", "tolerance"), [(300, 1e-6), (900, 0.02)])
def test_writes_update_the_camera_encoding(size, tolerance, tmp_path):
    metadata = [{"camera": row % 4} for row in range(SIZE)]
    Gallery.build(VECTORS[:size], tmp_path, metadata=metadata[:size], k1=12, rerank={"cameras": True})
    gallery = Gallery.open(tmp_path, auto_compact=False)
    for start in range(size, size + 90, 30):
        gallery.put([*range(start, start + 30)], VECTORS[start : start + 30], metadata[start : start + 30])
    gallery.delete([*range(20)])

    def get_distances(**settings):
        lists = gallery.search_batch(
            QUERIES, k=SIZE, camera=1, rerank={"lambda": 0, "feedback": 0, **settings}
        )
        return np.array([[hit.distance for hit in sorted(hits, key=lambda hit: hit.id)] for hits in lists])

    live, without_cameras = get_distances(), get_distances(cameras=False)
    gallery.compact()
    fresh = get_distances()
    assert np.abs(live - fresh)[fresh < 1].mean() < tolerance
    assert np.abs(live - fresh)[fresh < 1].mean() < np.abs(without_cameras - fresh)[fresh < 1].mean() / 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"vector": QUERIES[0], "ids": ["1"]}, InputError, "has both"),
        ({"vectors": []}, InputError, "no views"),
        ({"ids": 5}, InputError, "give a list of ids"),
        ({"ids": "12"}, InputError, "give a list of ids"),
        ({"ids": ["1", "x"]}, NotFoundError, "'x'"),
        (
            {"vectors": [QUERIES[0], -QUERIES[0]]},
            InputError,
            "the mean of the query's views is a zero vector",
        ),
        ({"vectors": [QUERIES[0], QUERIES[0][:3]]}, InputError, "the same count in each"),
        ({"vectors": np.ones((limits.VIEWS + 1, 48))}, LimitError, "the limit is"),
        ({"id": "1", "unlike": ["x"]}, NotFoundError, "'x'"),
        ({"id": "1", "unlike": [[1.0, 2.0]]}, InputError, "example 0 of `unlike` has 2 dimensions"),
        ({"id": "1", "unlike": "2"}, InputError, "unlike is '2'"),
        ({"id": "1", "group_size": 2}, InputError, "requires group_by"),
        ({"id": "1", "exclude_own_group": True}, InputError, "requires group_by"),
        ({"vector": QUERIES[0], "group_by": "label", "exclude_own_group": True}, InputError, "by id or ids"),
        ({"id": "1", "group_by": "lable"}, InputError, "label"),
        ({"id": "1", "top_k": 2}, InputError, "no option 'top_k'"),
    ],
)
def test_bad_queries(arguments, error, message):
    with pytest.raises(error, match=message):
        build_flat_gallery().search(**arguments)


def test_grouped_hits_are_sorted_where_a_later_round_finds_what_the_index_missed():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(3000, 32))
    metadata = [{"label": row % 10} for row in range(3000)]
    gallery = Gallery.build(vectors, metadata=metadata, index="HNSW8")
    for hits in gallery.search_batch(random.normal(size=(300, 32)), group_by="label", rerank="none"):
        distances = [hit.distance for hit in hits]
        assert len(hits) == 10 and distances == sorted(distances)
