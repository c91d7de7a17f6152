"""Requests and replies of creating, dropping, aliasing and fitting galleries."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from nearkin import limits
from nearkin.core import Metric
from nearkin.models.base import RequestModel


class GalleryBody(RequestModel):
    """An empty gallery. What is left out is chosen as it fills."""

    dimension: int | None = Field(
        None, ge=1, le=limits.DIMENSION, description="Numbers in each vector. Default: that of `model`."
    )
    model: str | None = Field(
        None, max_length=4096, description="The model that embeds images: one of `models` in GET /galleries."
    )
    metric: Metric = "cosine"
    index: str | None = Field(None, max_length=200, description="A FAISS factory string.")
    k1: int | None = Field(None, ge=1, le=limits.K1, description="Size of the reciprocal neighbourhoods.")
    k2: int | None = Field(None, ge=1, le=limits.K1, description="Neighbours whose encodings are averaged.")


class AliasBody(RequestModel):
    """What an alias is to stand for."""

    gallery: str = Field(description="The name of a gallery in the root.")
    discard_writes: bool = Field(
        False, description="Switch without carrying over the writes that this gallery lacks."
    )


class Alias(BaseModel):
    """Another name for a gallery."""

    alias: str
    gallery: str


class Aliases(BaseModel):
    """All aliases."""

    aliases: dict[str, str] = Field(description="Each alias, with the gallery that it stands for.")


class DropReply(BaseModel):
    """A gallery that is gone."""

    name: str


class FitBody(RequestModel):
    """What a whitening is learned from, and when it is applied."""

    by: str | None = Field(
        None, description="The metadata field of the classes. Default: `identity`, or else `label`."
    )
    force: bool = Field(False, description="Apply it even without a gain. Without labels, use clusters.")
    reset: bool = Field(False, description="Remove the gallery's whitening instead.")


@dataclass(frozen=True)
class FitResult:
    """The outcome of a fit."""

    applied: bool
    map_before: float | None
    """The mAP of the default search on the raw vectors, from 0 to 1. None if there was nothing to score."""
    map_after: float | None
    """The same with the whitening, for queries that it was not fitted on."""
    by: str | None
    """The field that the classes came from, or None for clusters."""
    reason: str
