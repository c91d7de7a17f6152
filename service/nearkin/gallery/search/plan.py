"""A search's options, validated against a gallery."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import orjson

from nearkin import limits
from nearkin.errors import InputError, LimitError
from nearkin.gallery.catalogue import Catalogue
from nearkin.gallery.filters import Filter, parse_filter
from nearkin.gallery.search.graph_search import GraphSearch
from nearkin.gallery.search.verification import require_local_features
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.search import SearchOptions
from nearkin.rerank.method import Method
from nearkin.rerank.settings import Rerank, split_geometric

_PLAIN_JSON_ONLY = (
    orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_SUBCLASS
)
_MAX_CACHED_OPTION_BYTES = 4096
_PLAIN_ORDER = Rerank("none")


@dataclass(slots=True)
class SearchPlan:
    """The options of a search, with its method resolved and its filter parsed. It is for one snapshot."""

    options: SearchOptions
    method: Method
    filter: Filter | None
    catalogue: Catalogue
    verified_count: int = 0
    """How many of the first hits are verified geometrically."""
    image_features: bytes | None = None
    """The encoded local features of the query, if it is an image."""
    graph_searches: dict[int, GraphSearch | None] = field(default_factory=dict)
    """What `find_hits` has created for this plan, by the number of rows that a query excludes."""
    thread_state: threading.local = field(default_factory=threading.local)
    """Holds each thread's `VectorSearch`."""


def plan_search(snapshot: Snapshot, options: SearchOptions) -> SearchPlan:
    """Validate `options`, and resolve their re-ranking settings against the gallery's defaults."""
    return _create_plan(snapshot, options, _validate_options(options))


def plan_keyword_search(snapshot: Snapshot, keywords: Mapping[str, Any]) -> SearchPlan:
    """Plan a search from the keywords of a Python call. Plans for plain JSON values are cached."""
    try:
        text = orjson.dumps(keywords, option=_PLAIN_JSON_ONLY)
    except TypeError:
        return plan_search(snapshot, SearchOptions.from_keywords(dict(keywords)))
    plan: SearchPlan | None = snapshot.search_plans.get(text)
    # NaN and infinity are serialised as null, so a text with a null is a valid key only if None explains it.
    if b"null" in text and text.count(b"null") != [*keywords.values()].count(None):
        return plan_search(snapshot, SearchOptions.from_keywords(dict(keywords)))
    if plan and plan.catalogue is snapshot.catalogue:
        return plan
    if len(text) > _MAX_CACHED_OPTION_BYTES:
        return plan_search(snapshot, SearchOptions.from_keywords(dict(keywords)))
    if len(snapshot.search_plans) >= snapshot.corpus.cache_capacity:
        snapshot.search_plans.clear()
    plan = snapshot.search_plans[text] = _create_plan(snapshot, *_parse_options(text))
    return plan


@lru_cache(maxsize=256)
def _parse_options(text: bytes) -> tuple[SearchOptions, Filter | None]:
    options = SearchOptions.from_keywords(orjson.loads(text))
    return options, _validate_options(options)


def _validate_options(options: SearchOptions) -> Filter | None:
    """Validate what does not depend on the gallery, and return the parsed filter."""
    if options.offset + options.k > limits.K:
        raise LimitError(f"offset + k is {options.offset + options.k}; the limit is {limits.K}")
    if options.max_distance is not None and math.isnan(options.max_distance):
        raise InputError("max_distance is nan; expected a number")
    if options.group_by is None and options.group_size != 1:
        raise InputError("group_size requires group_by; name the metadata field to group by")
    if options.group_by is None and options.exclude_own_group:
        raise InputError("exclude_own_group requires group_by; name the metadata field to group by")
    return parse_filter(options.filter) if options.filter else None


def _create_plan(snapshot: Snapshot, options: SearchOptions, condition: Filter | None) -> SearchPlan:
    rerank, verified_count = split_geometric(options.rerank)
    if verified_count:
        require_local_features(snapshot.catalogue)
    if options.group_by is not None:
        snapshot.catalogue.validate_field(options.group_by)
        # Re-ranking promotes further items of the nearest groups, which grouping discards. What remains is
        # its noise in the order of the groups.
        if rerank is None or not rerank.model_dump(exclude_none=True):
            rerank = _PLAIN_ORDER
    return SearchPlan(
        options, snapshot.get_search_method(rerank), condition, snapshot.catalogue, verified_count
    )
