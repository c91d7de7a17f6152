"""Requests and replies of searching and re-ranking. Flags and Python keywords derive from these fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from nearkin import limits
from nearkin.core import Metadata, Metric, convert_tensors
from nearkin.errors import InputError, convert_validation_error
from nearkin.models.base import Id, RequestModel, Vector
from nearkin.rerank.settings import Rerank, RerankBody

type IdArray = NDArray[np.object_]
"""Ids as Python strings, with None where a query has no hit."""


class QueryOptions(RequestModel):
    """The options that belong to a query, other than its vector."""

    unlike: list[Vector] | None = Field(
        None,
        max_length=limits.VIEWS,
        description="Ids or vectors that the hits should not resemble. Those items are excluded.",
    )
    camera: str | int | None = Field(
        None, description="The query's camera, where items have the metadata field `camera`."
    )

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Read a Python call's keywords, which may hold NumPy's arrays and numbers. None is the default."""
        keywords = {name: value for name, value in keywords.items() if value is not None}
        keywords = {name: convert_tensors(value) for name, value in keywords.items()}
        if isinstance(keywords.get("unlike"), list | tuple | np.ndarray):
            keywords["unlike"] = list(map(_convert_integer_id, keywords["unlike"]))
        if "rerank" in keywords:
            keywords["rerank"] = Rerank.parse(keywords["rerank"])
        if isinstance(keywords.get("camera"), np.generic | np.ndarray):
            keywords["camera"] = keywords["camera"].tolist()
        try:
            return cls.model_validate(keywords, strict=False)
        except ValidationError as error:
            raise convert_validation_error(
                error.errors()[0], "the call", "option", cls.model_fields
            ) from None


def pop_camera_list(keywords: dict[str, Any]) -> list[str | int | None] | None:
    """Remove and return the keyword `camera` if it has a value for each query of a batch."""
    cameras = convert_tensors(keywords.get("camera"))
    if not isinstance(cameras, list | tuple | np.ndarray) or getattr(cameras, "ndim", 1) == 0:
        return None
    del keywords["camera"]
    return [QueryOptions.from_keywords({"camera": camera}).camera for camera in cameras]


def validate_camera_count(cameras: Sequence[object] | None, query_count: int) -> None:
    """Raise `InputError` unless `cameras` is None or has one value for each query."""
    if cameras is not None and len(cameras) != query_count:
        raise InputError(f"camera has {len(cameras)} values for {query_count} queries; give one for each")


def _convert_integer_id(example: Any) -> Any:
    """Convert an integer to a string, as `id` and `ids` do. Return any other example unchanged."""
    if isinstance(example, int | np.integer):
        return str(example)
    return example


class QueryBody(QueryOptions):
    """One query: a `vector`, an `id`, or several views of one object in `vectors` and `ids`."""

    vector: Vector | None = None
    id: Id | None = Field(None, description="An item of the gallery, which is excluded from its own hits.")
    vectors: list[Vector] | None = Field(
        None, max_length=limits.VIEWS, fail_fast=True, description="Several views of one object."
    )
    ids: list[Id] | None = Field(
        None,
        max_length=limits.VIEWS,
        fail_fast=True,
        description="Items that show one object, which are excluded from the hits.",
    )


class SearchOptions(QueryOptions):
    """The options of a search."""

    k: int = Field(10, ge=1, le=limits.K, description="Hits for each query.")
    offset: int = Field(0, ge=0, lt=limits.K, description="Hits to skip.")
    exact: bool = Field(False, description="Scan all vectors, without the index.")
    rerank: RerankBody | None = None
    filter: dict[str, Any] | None = Field(
        None, description="""Conditions on metadata, such as `{"camera": {"ne": 3}}`."""
    )
    max_distance: float | None = Field(None, description="Exclude hits whose `original_distance` is larger.")
    group_by: str | None = Field(
        None,
        description="Only the best hits for each value of this field. `rerank` then defaults to `none`.",
    )
    group_size: int = Field(1, ge=1, le=limits.K, description="Hits for each group of `group_by`.")
    exclude_own_group: bool = Field(
        False, description="With `group_by` and a query by id, exclude the group of the query's item."
    )
    explain: bool = Field(
        False, description="Give each hit's shared neighbours and the parts of its distance."
    )


class SearchBody(SearchOptions, QueryBody):
    """One search. Give `vector`, `id` or `text`, or several views in `vectors` and `ids`."""

    text: str | None = Field(
        None, max_length=limits.TEXT_LENGTH, description="A description, if the model has a text encoder."
    )


class BatchBody(RequestModel):
    """Many searches, each with options of its own."""

    queries: list[SearchBody] = Field(max_length=limits.BATCH, fail_fast=True)


class Candidate(RequestModel):
    """An item of another engine."""

    id: Id
    vector: Vector


class CandidatesBody(RequestModel):
    """Candidates to re-rank. Give `vector` or `id` as the query, and `ids` or `candidates`."""

    vector: Vector | None = None
    id: Id | None = None
    camera: Annotated[str | int | None, QueryOptions.model_fields["camera"]] = None
    ids: list[Id] | None = Field(None, max_length=limits.POOL, description="Items of the gallery.")
    candidates: list[Candidate] | None = Field(
        None,
        max_length=limits.POOL,
        fail_fast=True,
        description="Candidates with their own vectors, of any dimension.",
    )
    metric: Metric | None = Field(None, description="For `candidates`. The gallery's, unless given.")
    rerank: RerankBody | None = None
    k: int = Field(limits.POOL, ge=1, le=limits.K)


@dataclass
class SharedNeighbour:
    """A reciprocal neighbour of both the query and a hit."""

    id: str
    weight: float
    """The smaller of the weights that the query and the hit give it."""


@dataclass
class Explanation:
    """Why a hit has its distance, which is `jaccard_part` + `distance_part` + `geometric_part`."""

    jaccard: float | None
    scaled_distance: float
    jaccard_part: float
    distance_part: float
    shared_count: int
    shared: list[SharedNeighbour]
    """The reciprocal neighbours of highest weight that the hit shares with the query."""
    geometric_part: float = 0.0
    """What geometric verification subtracted, as a negative number."""
    inliers: int | None = None
    """The matches of local features that one affine transform explains. None if the hit was not verified."""
    region: tuple[float, float, float, float] | None = None
    """The inliers' left, top, right and bottom edges, as fractions of the width and height of the image."""
    query_region: tuple[float, float, float, float] | None = None
    """The same in the query's image, after any crop."""


@dataclass
class Hit:
    """One result. Its fields are also its JSON."""

    id: str
    distance: float
    """The sort key of hits. Lower is better."""
    original_distance: float
    original_rank: int | None
    """The 1-based rank without re-ranking. None if the index search did not reach it."""
    metadata: Metadata
    explanation: ClassVar[Explanation | None] = None


@dataclass
class ExplainedHit(Hit):
    """A result of a search with `explain`."""

    explanation: Explanation | None = None  # type: ignore[misc]


class SearchReply(BaseModel):
    """The hits of one query, best first."""

    hits: list[Hit | ExplainedHit]


class BatchReply(BaseModel):
    """The replies to a batch, in the order of its queries."""

    results: list[SearchReply]
