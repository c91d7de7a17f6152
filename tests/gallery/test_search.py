import functools

import numpy as np
import pytest

import reference
from nearkin import Gallery, Rerank, limits
from nearkin.errors import InputError, LimitError, NotFoundError
from nearkin.evaluation.ranking import Ranker
from reference import get_hit_rows

SIZE = 700
VECTORS, QUERIES = np.split(reference.make_clustered_vectors(SIZE + 8)[0], [SIZE])
METADATA = [{"camera": row % 5, "group": row % 9 or None, "big": row > 20} for row in range(SIZE)]
METADATA[0]["rare"] = True
METHODS = [
    Rerank("none"),
    Rerank("gallery"),
    Rerank("gallery", lambda_=0),
    Rerank("gallery", lambda_=1),
    Rerank("gallery", expand="alpha_qe"),
    Rerank("gallery", expand="superglobal", pool=30),
    Rerank("pool", pool=30),
    Rerank("pool", pool=30, lambda_=0, expand="alpha_qe"),
    Rerank("alpha_qe"),
    Rerank("superglobal", pool=30),
    Rerank("diffusion", reach=30),
]
every_method = pytest.mark.parametrize(
    "rerank", METHODS, ids=lambda r: "-".join(map(str, r.to_json().values()))
)
every_metric = pytest.mark.parametrize("metric", reference.METRICS)


@functools.cache
def build_gallery(metric="cosine"):
    return Gallery.build(VECTORS, metric=metric, metadata=METADATA, k1=10, k2=3)


def summarize_hits(hits):
    return [(hit.id, hit.distance, hit.original_distance) for hit in hits]


@every_metric
@every_method
def test_options_cut_one_and_the_same_ranking(metric, rerank):
    for query in ({"vector": QUERIES[0] * 3}, {"vector": QUERIES[1]}, {"id": "3"}):
        search = functools.partial(build_gallery(metric).search, **query, rerank=rerank)
        full, plain = search(k=SIZE + 1), search(k=SIZE, rerank="none")
        assert len(full) == SIZE - ("id" in query)
        assert search(k=10) == search(k=100)[:10] == full[:10]
        assert search(k=7, offset=95) == full[95:102]
        assert search(offset=SIZE - 3) == full[SIZE - 3 :]
        assert search(offset=SIZE + 5) == []
        for hit in full:
            original = plain[hit.original_rank - 1]
            assert (original.id, original.distance) == (hit.id, hit.original_distance)

        for threshold in (hit.distance for hit in plain[:40:3]):
            assert (
                search(k=20, max_distance=threshold)
                == [hit for hit in full if hit.original_distance <= threshold][:20]
            )

        hits = search(k=15, offset=2, filter={"camera": 2})
        assert summarize_hits(hits) == summarize_hits(
            [hit for hit in full if hit.metadata["camera"] == 2][2:17]
        )
        matching_ids = [hit.id for hit in plain if hit.metadata["camera"] == 2]
        assert [matching_ids[hit.original_rank - 1] for hit in hits] == [hit.id for hit in hits]

        for field in ("group", "big", "rare"):
            first_hits = {}
            for hit in full:
                first_hits.setdefault(hit.id if (value := hit.metadata.get(field)) is None else value, hit)
            assert search(k=12, offset=1, group_by=field) == list(first_hits.values())[1:13]


@every_metric
@every_method
def test_an_answer_does_not_depend_on_the_batch(metric, rerank):
    for options in ({}, {"filter": {"camera": {"ne": 1}}}):
        single_results = [build_gallery(metric).search(query, rerank=rerank, **options) for query in QUERIES]
        assert build_gallery(metric).search_batch(QUERIES, rerank=rerank, **options) == single_results


def assert_ranks(ranks, ids, hits):
    """Ranks come from a matrix product, whose rounding may swap two hits that are a few bits apart."""
    by_id = {hit.id: hit for hit in hits}
    assert len(set(ranks)) == len(ranks)
    for rank, id in zip(ranks, ids, strict=True):
        if hits[rank].id != id:
            assert hits[rank].distance == pytest.approx(by_id[id].distance, rel=1e-6, abs=1e-6)
            assert abs(hits.index(by_id[id]) - rank) < 13


@every_metric
@pytest.mark.parametrize("state", ["built", "written", "smoothed"])
def test_ranks_are_the_positions_in_a_full_search(metric, state, tmp_path):
    gallery = Gallery.build(VECTORS[:600], tmp_path, metric=metric, k1=10, k2=3)
    gallery = Gallery.open(gallery.path, auto_compact=False)
    if state == "smoothed":
        gallery.set_defaults({"smooth": 12}, "a test")
    if state != "built":
        gallery.put([*range(590, SIZE)], VECTORS[590:] * 1.01)
        gallery.delete([*range(100, 130)])
    snapshot, random = gallery.get_snapshot(), np.random.default_rng(0)
    hidden = np.arange(snapshot.row_count) % 7 == 6
    for queries in (QUERIES, np.arange(5)):
        ranker = Ranker(snapshot, queries, METHODS, hidden=hidden)
        ranker.chunk_size = 3
        allowed = [row for row in snapshot.live_rows if row > 5 and not hidden[row]]
        targets = [random.permutation(allowed)[: 60 * (i != 2)] for i in range(len(queries))]
        offsets = np.cumsum([0, *map(len, targets)])
        ranks = ranker.compute_ranks(0, len(queries), offsets, np.concatenate(targets))
        for rerank, method_ranks in zip(METHODS, ranks, strict=True):
            for i, query in enumerate(queries):
                arguments = {"vector": query} if queries.ndim == 2 else {"id": str(query)}
                hits = gallery.search(**arguments, k=SIZE, rerank=rerank)
                hits = [hit for hit in hits if not hidden[snapshot.get_row(hit.id)]]
                assert_ranks(
                    method_ranks[offsets[i] : offsets[i + 1]], map(snapshot.get_id, targets[i]), hits
                )


def test_ranks_under_other_settings_are_those_of_a_gallery_built_with_them(tmp_path):
    others = [Rerank(k1=5, k2=2), Rerank(k1=40, k2=8), Rerank(k1=8, k2=2, smooth=12)]
    ranks = Ranker(build_gallery().get_snapshot(), QUERIES, others).compute_ranks(
        1, 2, [0, SIZE], np.arange(SIZE)
    )
    gallery = Gallery.build(VECTORS, tmp_path, metadata=METADATA, k1=10, k2=3)
    for rerank, method_ranks in zip(others, ranks, strict=True):
        gallery.set_defaults(rerank, "a test")
        assert_ranks(method_ranks, map(str, range(SIZE)), gallery.search(QUERIES[1], k=SIZE))


@pytest.mark.parametrize("rerank", [Rerank("gallery", k1=10, k2=3, lambda_=0.3), Rerank("pool", pool=30)])
def test_explanations_add_up(rerank):
    for query in ({"vector": QUERIES[0]}, {"id": "3"}):
        for hit in build_gallery().search(**query, k=25, rerank=rerank, explain=True):
            explanation = hit.explanation
            assert explanation.jaccard_part == pytest.approx(0.7 * explanation.jaccard, abs=1e-6)
            assert explanation.distance_part == pytest.approx(0.3 * explanation.scaled_distance, abs=1e-6)
            weights = [shared.weight for shared in explanation.shared]
            assert weights == sorted(weights, reverse=True)
            if rerank.method == "gallery" and explanation.shared_count == len(weights):
                assert explanation.jaccard == pytest.approx(1 - sum(weights) / (2 - sum(weights)), abs=1e-6)


@every_metric
def test_candidates_of_another_engine(metric):
    gallery, query = build_gallery(metric), QUERIES[0]
    rows = sorted(get_hit_rows(gallery.search(query, k=80, rerank="none"))[::2])
    ids = [*map(str, rows)]
    assert summarize_hits(gallery.rerank(ids, query)) == summarize_hits(
        h for h in gallery.search(query, k=SIZE) if h.id in ids
    )
    assert {hit.id for hit in gallery.rerank(ids, id=ids[0])} == set(ids[1:])
    assert gallery.rerank(ids[:1], id=ids[0]) == gallery.rerank(ids[:1], id=ids[0], rerank="pool") == []

    oracle = reference.Metric(metric, VECTORS[rows, :9])
    hits = gallery.rerank([*range(40)], query[:9], vectors=VECTORS[rows, :9])
    reference.assert_ranking(
        hits, reference.rerank_pool(oracle, oracle.prepare_query(query[:9]), 10, 3, 0.3, 40)
    )
    assert [
        reference.argsort_stable(oracle.compute_original_distances(query[:9]))[hit.original_rank - 1]
        for hit in hits
    ] == get_hit_rows(hits)

    nearest = gallery.search(query, k=30, rerank="none")
    for rerank in (Rerank("pool", pool=30), Rerank("superglobal", pool=30), Rerank("none")):
        hits = gallery.rerank([hit.id for hit in reversed(nearest)], query, rerank=rerank)
        assert hits == gallery.search(query, k=30, rerank=rerank)


@every_metric
@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_every_method_returns_all_of_a_tiny_gallery(metric, size):
    gallery = Gallery.build(VECTORS[:size], metric=metric, metadata=METADATA[:size])
    for rerank in METHODS:
        for hits in gallery.search_batch(QUERIES, rerank=rerank, group_by="rare"):
            assert sorted(get_hit_rows(hits)) == list(range(size))
            assert np.isfinite([hit.distance for hit in hits]).all()
        if size:
            assert sorted(get_hit_rows(gallery.search(id="0", rerank=rerank, explain=True))) == list(
                range(1, size)
            )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vector": [1.0] * 3}, InputError, "3 dimensions but the gallery has 16"),
        ({"vector": [np.nan] * 16}, InputError, "NaN"),
        ({"vector": [1e39] * 16}, InputError, "overflows float32"),
        ({"vector": [0] * 16}, InputError, "zero vector"),
        ({"vector": QUERIES}, InputError, "8 vectors"),
        ({}, InputError, "neither"),
        ({"id": "x"}, NotFoundError, "'x'"),
        ({"id": "1", "k": 0}, InputError, "k is 0"),
        ({"id": "1", "k": limits.K + 1}, LimitError, "limit"),
        ({"id": "1", "rerank": {"k1": 11}}, InputError, "use the pool method"),
        ({"id": "1", "rerank": "joint"}, InputError, "only evaluate"),
        ({"id": "1", "rerank": {"k3": 1}}, InputError, "no setting 'k3'"),
        ({"id": "1", "filter": {"a": {"like": 1}}}, InputError, "use eq, ne"),
        ({"id": "1", "filter": {"a": [1]}}, InputError, "use `in`"),
        ({"id": "1", "filter": {"a": "\ud800"}}, InputError, "valid text"),
        ({"id": "1", "filter": {"\ud800": 1}}, InputError, "valid text"),
        ({"id": "1", "filter": {"or": [{"a": 1}] * 200}}, LimitError, "limit"),
    ],
)
def test_bad_queries(options, error, message):
    with pytest.raises(error, match=message):
        build_gallery().search(**options)
