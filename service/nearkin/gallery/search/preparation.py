"""Validating and preparing what a caller gives as a query."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearkin import limits
from nearkin.compute.vector_store import prepare_vectors
from nearkin.compute.vector_validation import convert_query_list
from nearkin.core import Doubles, Floats, Rows, convert_tensors
from nearkin.errors import InputError, LimitError
from nearkin.gallery.search.plan import SearchPlan, plan_keyword_search
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.base import decode_vector
from nearkin.models.search import QueryBody, QueryOptions, pop_camera_list, validate_camera_count
from nearkin.rerank.queries import QueryBatch
from nearkin.rerank.reciprocal.camera_encoding import get_camera_code

_DEFAULT_OPTIONS = QueryOptions.from_keywords({})


def prepare_body_query(snapshot: Snapshot, body: QueryBody) -> QueryBatch:
    """Prepare the single query of a request body."""
    vector = None if body.vector is None else decode_vector(body.vector)
    vectors = None if body.vectors is None else [decode_vector(view) for view in body.vectors]
    return prepare_query(snapshot, vector, body.id, vectors, body.ids, body)


def prepare_query(
    snapshot: Snapshot,
    vector: ArrayLike | None = None,
    id: str | None = None,
    vectors: ArrayLike | None = None,
    ids: Sequence[str] | None = None,
    options: QueryOptions = _DEFAULT_OPTIONS,
) -> QueryBatch:
    """Prepare one query: a `vector`, the item `id`, or several views given as `vectors`, `ids` or both."""
    form_count = (vector is not None) + (id is not None) + (vectors is not None or ids is not None)
    if form_count != 1:
        raise InputError(
            "a query has a vector or an id, or else several views in `vectors` and `ids`; this one has "
            + ("both" if form_count else "neither")
        )
    if vector is not None:
        views = require_single_vector(snapshot.prepare_queries(vector, describe_query))
        if not options.unlike:
            return _set_camera(QueryBatch.from_vectors(snapshot.corpus, views), options)
        return _combine_query(snapshot, views, [], options)
    if isinstance(ids, str) or not isinstance(ids, Iterable | None):
        raise InputError(f"ids is {ids!r:.60}; give a list of ids, or one as id")
    item_ids = [id] if id is not None else convert_tensors([] if ids is None else ids)
    rows = [snapshot.require_row(str(item_id)) for item_id in item_ids]
    return _combine_query(snapshot, _prepare_views(snapshot, vectors, "view {}"), rows, options)


def prepare_queries(
    snapshot: Snapshot,
    vectors: Iterable[ArrayLike],
    options: QueryOptions = _DEFAULT_OPTIONS,
    cameras: Sequence[str | int | None] | None = None,
) -> QueryBatch:
    """Prepare a batch with one query for each of `vectors`, and optionally one of `cameras` for each."""
    values = convert_query_list(vectors)
    prepared = snapshot.prepare_queries(values if len(values) else np.empty((0, snapshot.dimension)))
    if options.unlike and len(prepared):
        first, *others = (_combine_query(snapshot, vector[None], [], options) for vector in prepared)
        queries = first.concatenate(others)
    else:
        queries = _set_camera(QueryBatch.from_vectors(snapshot.corpus, prepared), options)
    validate_camera_count(cameras, len(queries))
    if cameras is not None:
        queries.details["camera"] = [get_camera_code(camera) for camera in cameras]
    return queries


def prepare_batch_search(
    snapshot: Snapshot, vectors: Iterable[ArrayLike], keywords: dict[str, Any]
) -> tuple[SearchPlan, QueryBatch]:
    """Plan and prepare the batch of a Python call, whose keyword `camera` may have a value for each query."""
    cameras = pop_camera_list(keywords)
    plan = plan_keyword_search(snapshot, keywords)
    return plan, prepare_queries(snapshot, vectors, plan.options, cameras)


def require_single_vector(vectors: Floats) -> Floats:
    """Return `vectors`, or raise `InputError` unless it has exactly one row."""
    if len(vectors) != 1:
        raise InputError(
            f"got {len(vectors)} vectors where one query was expected; search them as a batch, or give "
            "several views of one object as `vectors`"
        )
    return vectors


def describe_query(_: int) -> str:
    """Name the only query of a call in an error message."""
    return "the query"


def combine_views(views: Floats, unlike: Floats | None = None) -> Floats:
    """Return the vector that represents several prepared views: their mean.

    With `unlike` examples, the mean moves away from their mean by its distance from it (Rocchio feedback).
    """
    mean: Floats = views.mean(axis=0)
    if unlike is None or not len(unlike):
        return mean
    difference: Floats = mean - unlike.mean(axis=0)
    return mean + difference


def _combine_query(
    snapshot: Snapshot, views: Floats, item_rows: list[int], options: QueryOptions
) -> QueryBatch:
    """Create one query from prepared `views`, the items in `item_rows`, and `options.unlike`."""
    rows = _deduplicate_rows(item_rows)
    if len(rows) == 1 and not len(views) and not options.unlike:
        return QueryBatch.from_rows(snapshot.corpus, rows)
    views = np.concatenate([snapshot.vector_store.get_vectors(rows), views])
    if not len(views):
        raise InputError("the query has no views; give at least one in `vectors` or `ids`")
    if len(views) > limits.VIEWS:
        raise LimitError(f"the query has {len(views)} views; the limit is {limits.VIEWS}")
    unlike_rows, unlike_vectors = _prepare_unlike(snapshot, options.unlike or [])
    mean = combine_views(views, unlike_vectors)
    prepared = prepare_vectors(mean, snapshot.metric, None, lambda _: "the mean of the query's views")
    queries = QueryBatch.from_vectors(snapshot.corpus, prepared)
    queries.excluded_rows = _deduplicate_rows([*item_rows, *unlike_rows])[None]
    queries.details["item_count"] = len(rows)
    return _set_camera(queries, options)


def split_unlike(
    snapshot: Snapshot, examples: Sequence[list[float] | str]
) -> tuple[list[int], dict[str, Doubles | Floats]]:
    """Return the rows of the `examples` that are ids, and the others' values by their description."""
    rows, vectors = [], {}
    base64_length = 4 * -(-4 * snapshot.dimension // 3)
    for index, example in enumerate(examples):
        if isinstance(example, str) and (
            len(example) != base64_length or snapshot.get_row(example) is not None
        ):
            rows.append(snapshot.require_row(example))
        else:
            vectors[f"example {index} of `unlike`"] = decode_vector(example)
    return rows, vectors


def _prepare_unlike(snapshot: Snapshot, examples: Sequence[list[float] | str]) -> tuple[list[int], Floats]:
    """Return the rows of the `examples` that are items, and the prepared vectors of all of them."""
    rows, vectors = split_unlike(snapshot, examples)
    prepared = [snapshot.prepare_queries(vector, name.format) for name, vector in vectors.items()]
    return rows, np.concatenate([snapshot.vector_store.get_vectors(np.array(rows, np.int32)), *prepared])


def _prepare_views(snapshot: Snapshot, vectors: ArrayLike | None, name_template: str) -> Floats:
    if vectors is None or (isinstance(vectors, Sequence) and not vectors):
        return np.empty((0, snapshot.vector_store.dimension), np.float32)
    return snapshot.prepare_queries(vectors, name_template.format)


def _deduplicate_rows(rows: Iterable[int]) -> Rows:
    return np.fromiter(dict.fromkeys(rows), np.int32)


def _set_camera(queries: QueryBatch, options: QueryOptions) -> QueryBatch:
    if options.camera is not None:
        queries.details["camera"] = get_camera_code(options.camera)
    return queries
