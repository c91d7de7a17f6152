"""What all request models share: strictness, ids and vectors."""

import struct
from typing import Annotated, Any, Self

import numpy as np
import pybase64
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nearkin import limits
from nearkin.core import Doubles, Floats
from nearkin.errors import InputError, convert_validation_error

Id = Annotated[str, Field(min_length=1, max_length=limits.ID_LENGTH)]
Vector = Annotated[
    Annotated[list[float], Field(min_length=1, max_length=limits.DIMENSION, fail_fast=True)] | str,
    Field(union_mode="left_to_right", description="Numbers, or base64 of little-endian float32."),
]


class RequestModel(BaseModel):
    """The base of request models, which reject unknown fields and convert no types."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Validate the keywords of a Python call, which may hold NumPy scalars."""
        try:
            return cls.model_validate(keywords, strict=False)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise convert_validation_error(first_error, "the call", "option", cls.model_fields) from None


def decode_base64(text: str, description: str) -> bytes:
    """Return the bytes of base64 text. `description` names the text in an error."""
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise InputError(
            f"{description} is a string but not base64; use the standard alphabet, with padding"
        ) from None


def decode_vector(vector: list[float] | str) -> Doubles | Floats:
    """Return a request's vector as an array, whether it came as numbers or as base64."""
    if isinstance(vector, list):
        # Three times as fast as np.array on a list.
        return np.frombuffer(struct.pack(f"{len(vector)}d", *vector))
    data = decode_base64(vector, "the vector")
    if len(data) % 4:
        raise InputError(
            f"the vector has {len(data)} bytes; expected four for each number, as little-endian float32"
        )
    return np.frombuffer(data, "<f4")
