"""The results of reading a gallery. This module imports neither numba nor FAISS, so the client shares it."""

from dataclasses import dataclass
from typing import Any

from nearkin.core import Floats, Metadata, Metric


@dataclass(frozen=True)
class Item:
    """One item of a gallery."""

    id: str
    vector: Floats | None
    """As stored: float32, and of unit length under `cosine`. None in a listing without vectors."""
    metadata: Metadata


@dataclass(frozen=True)
class Page:
    """One page of a listing."""

    items: list[Item]
    next: str | None
    """The cursor of the next page, or None on the last."""
    offset: int
    """How many matching items come before this page."""
    count: int
    """Items that match the filter."""
    size: int
    """Items in the gallery."""


@dataclass(frozen=True)
class Info:
    """What `nearkin info` and `GET /galleries` report about a gallery."""

    name: str
    version: str
    size: int
    dimension: int
    metric: Metric
    index: str
    """`Flat` is an exact scan."""
    shards: int
    recall: float
    """The measured agreement of the top 10 with exact search, re-ranked or not, whichever is lower."""
    graph_recall: float
    approximate_vectors: bool
    rerank: dict[str, Any]
    reranks: bool
    """False if those settings keep the plain order."""
    method_defaults: dict[str, dict[str, Any]]
    """For each method, the settings that a search gets if it sets only the method."""
    reason: str
    """Why these are the re-ranking settings."""
    model: str | None
    pictures: bool
    read_only: str | None
    pending_changes: int
    """Items added or removed since the last compaction."""
    local_features: bool = False
    """Whether a search by image or by id can be verified geometrically."""
    text_search: bool | None = None
    """Whether the model has a text encoder. None if the build did not load the model, or record this."""
    fitted_on: str | None = None
    """What the gallery's whitening was learned from, if it has one."""
