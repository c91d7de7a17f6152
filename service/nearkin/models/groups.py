"""Requests and replies of identifying, clustering and finding duplicates.

The replies are what `Gallery` returns, and their fields are the JSON of the routes and of `--json`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from nearkin import limits
from nearkin.core import Metadata
from nearkin.models.base import RequestModel, Vector
from nearkin.models.search import QueryBody, QueryOptions

type Identity = str | bool | int | float
"""A value of the metadata field that names who or what an item shows."""

MAX_CANDIDATES = 100
HITS_PER_CANDIDATE = 4
"""The nearest items that are listed with a candidate."""

FieldName = Annotated[str, Field(min_length=1)]
Conditions = Annotated[
    dict[str, Any] | None, Field(description="Only the items that match these conditions on metadata.")
]


class IdentifyOptions(QueryOptions):
    """How a query is identified."""

    by: FieldName | None = Field(
        None, description="The metadata field that holds identities: `identity`, or else `label`."
    )
    false_alarm_rate: float = Field(
        0.01, gt=0, lt=1, description="The fraction of impostors that may be accepted as someone enrolled."
    )
    k: int = Field(5, ge=1, le=MAX_CANDIDATES, description="Candidates to list.")
    filter: Conditions = None

    @property
    def max_batch_size(self) -> int:
        """The number of queries that one request may have, within the limit on its hits."""
        return min(limits.BATCH, limits.BATCH_HITS // (HITS_PER_CANDIDATE * self.k))


class IdentifyBody(IdentifyOptions, QueryBody):
    """A query to identify. Give `vector` or `id`, or several views in `vectors` and `ids`."""


class IdentifyBatchBody(IdentifyOptions):
    """Many queries to identify with the same options."""

    vectors: list[Vector] = Field(max_length=limits.BATCH, fail_fast=True, description="One for each query.")


class ClusterBody(RequestModel):
    """Which items to cluster, and how finely."""

    resolution: float = Field(
        1.0, ge=0.01, le=100, description="Above 1 gives finer clusters, and below 1 coarser ones."
    )
    by: FieldName | None = Field(
        None, description="The metadata field to score the clusters against: `identity`, or else `label`."
    )
    must_link_by: FieldName | None = Field(
        None, description="Items with equal values of this field, such as a tracklet id, stay together."
    )
    seed_by: FieldName | None = Field(
        None,
        description="Items with equal values of this field stay together, and with different ones apart.",
    )
    filter: Conditions = None


class DuplicatesBody(RequestModel):
    """Which items to compare, and what counts as a copy."""

    max_distance: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="Items this close are copies; 0 finds exact ones. Without it, the gallery decides.",
    )
    filter: Conditions = None


class JaccardOptions(RequestModel):
    """Which items and neighbourhoods `Gallery.jaccard` compares, and which distances it keeps."""

    k1: int | None = Field(None, ge=1, le=limits.K1)
    k2: int | None = Field(None, ge=1, le=limits.K1)
    max_distance: float = Field(1.0, ge=0, le=1)
    filter: Conditions = None


@dataclass
class IdentityHit:
    """One of a candidate's items."""

    id: str
    distance: float
    """From the query, without re-ranking."""
    metadata: Metadata


@dataclass
class IdentityCandidate:
    """An enrolled identity that the query may show."""

    identity: Identity
    score: float
    """Higher is better. The first candidate is accepted if this is above the threshold."""
    hits: list[IdentityHit]
    """Its nearest items, nearest first."""


@dataclass
class Identification:
    """Who a query shows."""

    identity: Identity | None
    """The first candidate's identity, or None if the query is not accepted as anyone enrolled."""
    confidence: float
    """The chance that the first candidate is right, if the query shows someone enrolled."""
    candidates: list[IdentityCandidate]
    threshold: float | None
    """The score to beat at the requested false-alarm rate. None if no query can be accepted."""
    supported_rate: float
    """The lowest false-alarm rate that the gallery can measure. Below it, the threshold is extrapolated."""
    note: str | None = None
    """Says if the threshold is extrapolated or missing, or if the labels are classes."""
    labels_are_classes: bool = False
    """The labels overlap too much to be individuals. The first candidate is then the closest class."""


@dataclass
class IdentifyBatchReply:
    """The replies to a batch, in the order of its queries."""

    results: list[Identification]


@dataclass(frozen=True, slots=True)
class FScore:
    """Precision, recall and their harmonic mean, from 0 to 1."""

    precision: float
    recall: float
    f: float


@dataclass(frozen=True, slots=True)
class ClusterScores:
    """How well clusters agree with the labels of those items that have one."""

    by: str
    labelled: int
    """The items that were scored."""
    labels: int
    """The distinct labels among them."""
    pairwise: FScore
    bcubed: FScore


@dataclass(frozen=True)
class Groups:
    """Lists of ids, the longest first. Indexing, `len` and iteration go to `clusters`."""

    clusters: list[list[str]]

    def __len__(self) -> int:
        return len(self.clusters)

    def __iter__(self) -> Iterator[list[str]]:
        return iter(self.clusters)

    def __getitem__(self, index: int) -> list[str]:
        return self.clusters[index]


@dataclass(frozen=True)
class Clustering(Groups):
    """Every item once, with scores where items have labels."""

    scores: ClusterScores | None = None


@dataclass(frozen=True, slots=True)
class ImageSize:
    """The size of an item's image."""

    width: int
    height: int
    bytes: int
    """The size of its file, or 0 if it was given as pixels."""


@dataclass(frozen=True)
class Duplicates(Groups):
    """Groups of copies. The first of each has the most pixels, and then the largest file."""

    files: dict[str, ImageSize] = field(default_factory=dict)
    """By id, for the listed items that have an image."""
