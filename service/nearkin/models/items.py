"""Requests and replies of reading and changing items."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, Field

from nearkin import limits
from nearkin.core import Metadata
from nearkin.models.base import Id, RequestModel, Vector

type FieldValue = str | bool | int | float
"""A value of a metadata field that is not null."""

_MERGE_HELP = "Merged as RFC 7396 does: objects merge, null removes a field, and other values replace."
_MISSING_OK_HELP = "Skip unknown ids instead of rejecting the request."
_FILTER_HELP = "As in a search."


class ItemBody(RequestModel):
    """An item to store. Give `vector` or `image`."""

    id: Id
    vector: Vector | None = None
    image: str | None = Field(None, description="An image file in base64, embedded with the gallery's model.")
    box: list[float] | None = Field(
        None, min_length=4, max_length=4, description="Crop `image` first: x1, y1, x2, y2 in pixels."
    )
    metadata: Metadata | None = None


class PutBody(RequestModel):
    """Items to add or replace."""

    items: list[ItemBody] = Field(max_length=limits.BATCH, fail_fast=True)


class ItemPatch(RequestModel):
    """A change of one item's metadata."""

    id: Id
    metadata: Metadata = Field(description=_MERGE_HELP)


class PatchBody(RequestModel):
    """Changes of metadata. Give `items`, or `filter` and `metadata`."""

    items: list[ItemPatch] | None = Field(None, max_length=limits.BATCH, fail_fast=True)
    filter: dict[str, Any] | None = Field(None, description=_FILTER_HELP)
    metadata: Metadata | None = Field(None, description=f"For every item that matches. {_MERGE_HELP}")
    missing_ok: bool = Field(False, description=_MISSING_OK_HELP)


class DeleteBody(RequestModel):
    """Items to delete. Give `ids` or `filter`."""

    ids: list[Id] | None = Field(None, max_length=limits.BATCH, fail_fast=True)
    filter: dict[str, Any] | None = Field(None, description=_FILTER_HELP)
    missing_ok: bool = Field(False, description=_MISSING_OK_HELP)


class WriteReply(BaseModel):
    """The result of a write."""

    count: int = Field(description="Items written, patched or deleted.")
    size: int = Field(description="Items in the gallery.")


class ItemReply(BaseModel):
    """One item."""

    id: str
    vector: list[float] = Field(description="As stored: float32, and of unit length under `cosine`.")
    metadata: Metadata


class ListedItem(BaseModel):
    """One item of a page."""

    id: str
    metadata: Metadata
    vector: list[float] | str | None = Field(None, description="Only with `vectors`.")


class PageReply(BaseModel):
    """One page of a listing."""

    items: list[ListedItem]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")
    offset: int = Field(description="Matching items before this page.")
    count: int = Field(description="Items that match.")
    size: int = Field(description="Items in the gallery.")


class FacetsBody(RequestModel):
    """Which values to count."""

    field: str = Field(description="A metadata field. Dots reach into nested objects and lists.")
    filter: dict[str, Any] | None = Field(None, description="Count only the items that match.")
    limit: int | None = Field(None, ge=1, description="Only this many of the most frequent values.")


class ValueCount(BaseModel):
    """One value of a field."""

    value: FieldValue
    count: int = Field(description="Items that have the value.")


class FacetsReply(BaseModel):
    """The values of a field, the most frequent first."""

    values: list[ValueCount]


def build_facets_reply(counts: Iterable[tuple[FieldValue, int]]) -> dict[str, object]:
    """Return the JSON form of a `FacetsReply`, without a model instance for each value."""
    return {"values": [{"value": value, "count": item_count} for value, item_count in counts]}
