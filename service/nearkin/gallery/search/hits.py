"""Presenting search results: ids and metadata for the selected rows, and explanations on request."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson

from nearkin.core import Doubles, Rows
from nearkin.gallery.catalogue.item_json import split_elements
from nearkin.gallery.search.verification import Verification
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.search import ExplainedHit, Explanation, Hit, IdArray, SharedNeighbour
from nearkin.rerank.method import Method
from nearkin.rerank.queries import QueryBatch, Scores
from nearkin.rerank.selection import HitTable

_MAX_SHARED_NEIGHBOURS = 24
_HIT_FORMAT = b'{"id":%b,"distance":%b,"original_distance":%b,"original_rank":%b,"metadata":%b}'
_FIELD_COUNT = _HIT_FORMAT.count(b"%b")
_PADDING_BYTES = np.int32(-1).tobytes()


class SearchResults(NamedTuple):
    """The hits of a batch of queries as a table, and what they were selected from."""

    table: HitTable
    method: Method
    queries: QueryBatch
    scores: Scores | None
    """None after a `GraphSearch`, which does not serve `explain`."""
    verifications: Sequence[Mapping[int, Verification]] = ()
    """For each query of a search with geometric verification, the outcome by row."""


def create_hits(
    hits: HitTable | Mapping[str, HitTable], ids: Iterable[str], metadata: Iterable[Any]
) -> list[Hit]:
    """Convert a one-dimensional table or its columns to a `Hit` for each of `ids`, which omit any padding."""
    # Columns convert to Python numbers faster than records do.
    distances, original_distances = hits["distance"].tolist(), hits["original_distance"].tolist()
    ranks = hits["original_rank"].tolist()
    if 0 in ranks:
        ranks = [rank or None for rank in ranks]
    return [*map(Hit, ids, distances, original_distances, ranks, metadata, strict=False)]


def present_results(snapshot: Snapshot, results: SearchResults, explain: bool = False) -> list[list[Hit]]:
    """Return each query's hits."""
    table, rows, hit_counts = _remove_padding(results.table)
    hit_lists = _split_by_query(create_hits(table, *snapshot.catalogue.get_items(rows)), hit_counts)
    if explain:
        for index, hits in enumerate(hit_lists):
            pairs = zip(hits, _explain_hits(snapshot, results, index), strict=True)
            hits[:] = [ExplainedHit(**vars(hit), explanation=explanation) for hit, explanation in pairs]
    return hit_lists


def serialize_results(snapshot: Snapshot, results: SearchResults, explain: bool = False) -> list[bytes]:
    """Return the JSON of each query's `SearchReply`. It parses no metadata, and has no step for each hit."""
    if explain:
        return [orjson.dumps({"hits": hits}) for hits in present_results(snapshot, results, explain)]
    table, rows, hit_counts = _remove_padding(results.table)
    items = split_elements(snapshot.catalogue.serialize_items(rows))
    fields = [b""] * (_FIELD_COUNT * len(rows))
    if items:
        fields[::_FIELD_COUNT], fields[_FIELD_COUNT - 1 :: _FIELD_COUNT] = items[::2], items[1::2]
        for index, name in enumerate(("distance", "original_distance", "original_rank"), 1):
            numbers = orjson.dumps(table[name].copy(), option=orjson.OPT_SERIALIZE_NUMPY)
            fields[index::_FIELD_COUNT] = numbers[1:-1].split(b",")
        for index in np.flatnonzero(table["original_rank"] == 0).tolist():
            fields[_FIELD_COUNT * index + 3] = b"null"
    field_lists = _split_by_query(fields, [_FIELD_COUNT * hit_count for hit_count in hit_counts])
    return [_create_reply_format(len(values) // _FIELD_COUNT) % tuple(values) for values in field_lists]


def present_arrays(snapshot: Snapshot, table: HitTable, k: int) -> tuple[Doubles, IdArray]:
    """Return the distances and ids in `table` as (queries, k) arrays, padded with infinity and None."""
    rows = _remove_padding(table)[1]
    hit_ids = np.fromiter(orjson.loads(snapshot.catalogue.serialize_items(rows, True)), object, len(rows))
    if len(rows) == len(table) * k:
        return table["distance"].reshape(-1, k).copy(), hit_ids.reshape(-1, k)
    distances, ids = np.full((len(table), k), np.inf), np.full((len(table), k), None)
    is_hit = table["row"] >= 0
    distances[:, : table.shape[1]][is_hit] = table["distance"][is_hit]
    ids[:, : table.shape[1]][is_hit] = hit_ids
    return distances, ids


@lru_cache(maxsize=16)
def _create_reply_format(hit_count: int) -> bytes:
    return b'{"hits":[%b]}' % b",".join([_HIT_FORMAT] * hit_count)


def _remove_padding(table: HitTable) -> tuple[HitTable, Rows, list[int]]:
    """Return all hits in `table` in one dimension, their rows, and the number that each query has."""
    flat_table = table.ravel()
    rows = flat_table["row"].copy()
    # A search of the bytes is several times as fast as a comparison in NumPy, for the hits of one query.
    if _PADDING_BYTES not in rows.tobytes():
        return flat_table, rows, [table.shape[1]] * len(table)
    is_hit = rows >= 0
    return flat_table[is_hit], rows[is_hit], is_hit.reshape(table.shape).sum(axis=1).tolist()


def _split_by_query[T](values: list[T], counts: list[int]) -> list[list[T]]:
    if len(counts) == 1:
        return [values]
    return [values[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


def _explain_hits(snapshot: Snapshot, results: SearchResults, query_index: int) -> list[Explanation]:
    """Split the distance of each hit of one query into its parts."""
    assert results.scores is not None
    hits, blend = results.table[query_index], results.method.get_blend()
    hits = hits[hits["row"] >= 0]
    offsets, entries, scales, _ = results.scores.rows
    scores = dict(entries[offsets[query_index] : offsets[query_index + 1]].tolist())
    distances = np.maximum(snapshot.vector_store.distance_offset + hits["raw_distance"].astype(np.float64), 0)
    scaled_distances = (distances / scales[query_index]).tolist()
    query = results.queries.select(slice(query_index, query_index + 1))
    shared_lists = results.method.list_shared_neighbours(query, hits["row"])
    explanations = []
    for index, (row, distance) in enumerate(hits[["row", "distance"]].tolist()):
        if shared_lists is None:
            explanations.append(Explanation(None, scaled_distances[index], 0.0, distance, 0, []))
            continue
        shared = shared_lists[index]
        if snapshot.live_subset:
            shared = shared[snapshot.live_subset.mask[shared["row"]]]
        neighbours = [
            SharedNeighbour(snapshot.get_id(column), weight)
            for column, weight in shared[:_MAX_SHARED_NEIGHBOURS].tolist()
        ]
        jaccard = scores.get(row, 1.0)
        jaccard_part = jaccard * (blend.score_weight if row in scores else blend.unscored_offset)
        explanations.append(
            Explanation(
                jaccard,
                scaled_distances[index],
                jaccard_part,
                distance - jaccard_part,
                len(shared),
                neighbours,
            )
        )
    if results.verifications:
        for row, explanation in zip(hits["row"].tolist(), explanations, strict=True):
            if verification := results.verifications[query_index].get(row):
                _add_verification(explanation, verification)
    return explanations


def _add_verification(explanation: Explanation, verification: Verification) -> None:
    match, distance_change = verification
    explanation.distance_part -= distance_change
    explanation.geometric_part = distance_change
    explanation.inliers = match.inlier_count
    explanation.region = match.candidate_region
    explanation.query_region = match.query_region
