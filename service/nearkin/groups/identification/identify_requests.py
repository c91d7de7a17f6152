"""Answering identification requests, with the enrolments and calibrations cached between them."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import orjson
from numpy.typing import ArrayLike

from nearkin.compute.vector_store import normalize_rows, prepare_vectors
from nearkin.compute.vector_validation import convert_query_list
from nearkin.core import ProgressCallback, convert_tensors, ignore_progress
from nearkin.errors import InputError
from nearkin.gallery.catalogue.item_json import split_elements
from nearkin.gallery.filters import Filter, parse_filter
from nearkin.gallery.search.preparation import (
    combine_views,
    describe_query,
    prepare_query,
    require_single_vector,
    split_unlike,
)
from nearkin.gallery.snapshot import Snapshot
from nearkin.groups.identification.calibrator import Calibrator
from nearkin.groups.identification.identifier import Identifier, QueryViews, RankedIdentities
from nearkin.groups.identity_labels import read_labels
from nearkin.models.groups import Identification, IdentifyOptions, Identity, IdentityCandidate, IdentityHit

type MetadataDecoder = Callable[[bytes], Any]

_MAX_CACHED_ENROLMENTS, _MAX_CACHED_ROWS = 256, 4_000_000
"""Each pair of a field and a filter takes a few bytes for each row."""
_CHUNK_SIZE = 256


@dataclass(slots=True)
class IdentifyRequest:
    """Validated queries with their options."""

    snapshot: Snapshot
    queries: list[QueryViews]
    options: IdentifyOptions
    condition: Filter | None


@dataclass(frozen=True)
class _FieldIdentifier:
    """An identifier for one field and one filter, with the field's value for each code."""

    identifier: Identifier
    get_identity: Callable[[int], Any]


def prepare_identify_query(
    snapshot: Snapshot,
    vector: ArrayLike | None,
    id: str | None,
    vectors: Any,
    ids: Sequence[str] | Iterator[str] | None,
    options: IdentifyOptions,
) -> IdentifyRequest:
    """Validate one query as a search does, and summarize its views, which are not whitened."""
    if vector is not None and id is None and vectors is None and ids is None:
        view = require_single_vector(
            prepare_vectors(vector, snapshot.metric, snapshot.dimension, describe_query)
        )
        return _create_request(snapshot, [QueryViews(view[0])], options)
    if isinstance(ids, Iterator):
        ids = list(ids)
    item_ids = [id] if id is not None else convert_tensors([] if ids is None else ids)
    prepare_query(snapshot, vector, id, vectors, ids, options)
    rows = np.array(sorted({snapshot.require_row(str(item_id)) for item_id in item_ids}), np.int32)
    views = snapshot.raw_vectors.get_vectors(rows)
    if vectors is not None and len(vectors):
        views = np.concatenate([views, prepare_vectors(vectors, snapshot.metric, snapshot.dimension)])
    return _create_request(snapshot, [QueryViews.from_vectors(views, rows)], options)


def prepare_identify_batch(
    snapshot: Snapshot, vectors: Iterable[ArrayLike], options: IdentifyOptions
) -> IdentifyRequest:
    """Validate a batch with one query for each of `vectors`."""
    values = convert_query_list(vectors)
    prepared = (
        prepare_vectors(values, snapshot.metric, snapshot.dimension, "query {}".format) if len(values) else ()
    )
    return _create_request(snapshot, list(map(QueryViews, prepared)), options)


def _apply_unlike(snapshot: Snapshot, query: QueryViews, examples: Sequence[list[float] | str]) -> QueryViews:
    """Move the mean of `query` away from the `examples`, and exclude those that are items."""
    rows, vectors = split_unlike(snapshot, examples)
    unlike = [snapshot.raw_vectors.get_vectors(np.array(rows, np.int32))]
    unlike += [
        prepare_vectors(vector, snapshot.metric, snapshot.dimension, name.format)
        for name, vector in vectors.items()
    ]
    mean = combine_views(query.mean[None], np.concatenate(unlike))
    if snapshot.raw_vectors.is_normalized:
        mean = normalize_rows(mean[None])[0] * np.linalg.norm(query.mean)
    return query._replace(mean=mean, excluded_rows=np.union1d(query.excluded_rows, np.array(rows, np.int32)))


def _create_request(
    snapshot: Snapshot, queries: list[QueryViews], options: IdentifyOptions
) -> IdentifyRequest:
    if options.unlike:
        queries = [_apply_unlike(snapshot, query, options.unlike) for query in queries]
    return IdentifyRequest(
        snapshot, queries, options, parse_filter(options.filter) if options.filter else None
    )


class IdentificationCache:
    """Identifies queries in one gallery. Threads may share it."""

    def __init__(self) -> None:
        self._identifiers: weakref.WeakKeyDictionary[
            Snapshot, dict[tuple[str | None, Filter | None], _FieldIdentifier]
        ] = weakref.WeakKeyDictionary()
        self._calibrators: dict[tuple[str, str], Calibrator] = {}
        """By generation and field. They outlive snapshots, so that a few writes cause no calibration."""
        self._lock = threading.RLock()

    def estimate_cost(self, request: IdentifyRequest) -> float:
        """Return about how many vectors `identify` would read, or infinity if it must calibrate first."""
        options = request.options
        cached = self._identifiers.get(request.snapshot, {}).get((options.by, request.condition))
        if cached is None or not request.queries:
            return math.inf
        query = request.queries[0]
        count, rate = options.k + len(query.excluded_rows), options.false_alarm_rate
        return len(request.queries) * cached.identifier.estimate_cost(count, rate, query.view_count)

    def identify(
        self,
        request: IdentifyRequest,
        decode_metadata: MetadataDecoder,
        progress: ProgressCallback = ignore_progress,
    ) -> list[Identification]:
        """Rank the identities for each query, and accept the first if its score passes the threshold."""
        cached = self._get_identifier(request.snapshot, request.options.by, request.condition)
        results: list[Identification] = []
        for queries in batched(request.queries, _CHUNK_SIZE, strict=False):
            rankings = cached.identifier.rank_identities(queries, request.options.k)
            for query, ranking in zip(queries, rankings, strict=True):
                candidates = _list_candidates(request, query, ranking, cached.get_identity, decode_metadata)
                results.append(_decide_identity(cached.identifier, request, query, ranking, candidates))
            progress("Identifying", len(results), len(request.queries))
        return results

    def _get_identifier(
        self, snapshot: Snapshot, by: str | None, condition: Filter | None
    ) -> _FieldIdentifier:
        if cached := self._identifiers.get(snapshot, {}).get((by, condition)):
            return cached
        with self._lock:
            identifiers = self._identifiers.setdefault(snapshot, {})
            if (by, condition) in identifiers:
                return identifiers[by, condition]
            if condition is None:
                cached = self._enrol_field(snapshot, by)
            else:
                unfiltered = self._get_identifier(snapshot, by, None)
                identifier = unfiltered.identifier.restrict_candidates(snapshot.get_subset(condition))
                cached = _FieldIdentifier(identifier, unfiltered.get_identity)
            identifiers[by, condition] = cached
            _evict_oldest(identifiers, snapshot)
            return cached

    def _enrol_field(self, snapshot: Snapshot, by: str | None) -> _FieldIdentifier:
        labels = read_labels(snapshot, by if snapshot.size else by or "identity")
        if labels is None:
            raise InputError(
                "no item has the metadata field `identity` or `label`; give the items one, or name the field "
                "that holds their identities in `by`"
            )
        key = snapshot.manifest.generation, labels.field
        identifier = Identifier(snapshot, labels.codes, self._calibrators.pop(key, None))
        self._calibrators[key] = identifier.calibrator
        _evict_oldest(self._calibrators, snapshot)
        return _FieldIdentifier(identifier, lru_cache(4096)(labels.values.get_value))


def _evict_oldest(cache: dict[Any, Any], snapshot: Snapshot) -> None:
    capacity = min(_MAX_CACHED_ENROLMENTS, _MAX_CACHED_ROWS // (snapshot.row_count + 1) + 2)
    for key in list(cache)[:-capacity]:
        del cache[key]


def _decide_identity(
    identifier: Identifier,
    request: IdentifyRequest,
    query: QueryViews,
    ranking: RankedIdentities,
    candidates: list[IdentityCandidate],
) -> Identification:
    rate, supported_rate = request.options.false_alarm_rate, identifier.calibrator.supported_rate
    threshold = identifier.get_threshold(rate, query.view_count)
    result = Identification(None, identifier.compute_confidence(ranking), candidates, None, supported_rate)
    if threshold == math.inf:
        result.note = "no query is accepted: no identities are enrolled, or they all have the same images"
        return result
    result.threshold, result.labels_are_classes = threshold, identifier.calibration.labels_are_classes
    if candidates and candidates[0].score > threshold:
        result.identity = candidates[0].identity
    if result.labels_are_classes:
        result.note = (
            "the labels overlap as classes do, so few queries pass the threshold; "
            "the first candidate is the closest class"
        )
    elif rate < supported_rate:
        result.note = (
            f"the gallery's identities can measure a false-alarm rate down to {supported_rate:.2g}; "
            f"the threshold for {rate:g} is extrapolated"
        )
    return result


def _list_candidates(
    request: IdentifyRequest,
    query: QueryViews,
    ranking: RankedIdentities,
    get_identity: Callable[[int], Identity],
    decode_metadata: MetadataDecoder,
) -> list[IdentityCandidate]:
    """Return the first k candidates, with the ids and metadata of their items."""
    item_lists = [[item for item in items if item[0] >= 0] for items in ranking.items[: request.options.k]]
    if not item_lists:
        return []
    rows, raw_distances = zip(*chain.from_iterable(item_lists), strict=True)
    elements = split_elements(request.snapshot.catalogue.serialize_items(np.array(rows, np.int32)))
    distances = _convert_distances(request.snapshot, query, raw_distances)
    ids, metadata = map(orjson.loads, elements[::2]), map(decode_metadata, elements[1::2])
    hits = map(IdentityHit, ids, distances, metadata, strict=True)
    return [
        IdentityCandidate(get_identity(code), score, list(islice(hits, len(items))))
        for code, score, items in zip(ranking.codes, ranking.scores, item_lists, strict=False)
    ]


def _convert_distances(
    snapshot: Snapshot, query: QueryViews, raw_distances: Sequence[float]
) -> Sequence[float]:
    """Convert raw distances from the query's mean to the distances of a plain search before any fit."""
    if snapshot.raw_vectors.is_l2:
        return raw_distances
    if not snapshot.raw_vectors.is_normalized:
        return [1 + raw_distance for raw_distance in raw_distances]
    norm = (float(np.linalg.norm(query.mean)) or 1.0) if query.view_count > 1 else 1.0
    return [max(1 + raw_distance / norm, 0.0) for raw_distance in raw_distances]
