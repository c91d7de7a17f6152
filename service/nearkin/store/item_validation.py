"""Validating ids, metadata and patches before they are stored. The client shares it, so it imports little."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np
import orjson

from nearkin import limits
from nearkin.core import Metadata
from nearkin.errors import InputError, LimitError

EMPTY_METADATA = b"{}"


def validate_ids(ids: Iterable[object], noun: str = "row") -> list[str]:
    """Return `ids` as distinct, non-empty strings, with integers converted. Errors call each one a `noun`."""
    valid_ids = []
    for index, id in enumerate(ids):
        if type(id) is not str and isinstance(id, int | np.integer | np.str_):
            id = str(id)
        if not isinstance(id, str) or not id or not _is_valid_unicode(id):
            raise InputError(f"the id of {noun} {index} is {id!r}; an id is valid text, and not empty")
        if len(id) > limits.ID_LENGTH:
            raise LimitError(
                f"the id of {noun} {index} has {len(id)} characters; the limit is {limits.ID_LENGTH}"
            )
        valid_ids.append(id)
    if len(set(valid_ids)) < len(valid_ids):
        first_indices: dict[str, int] = {}
        for index, id in enumerate(valid_ids):
            if first_indices.setdefault(id, index) != index:
                raise InputError(
                    f"{noun}s {first_indices[id]} and {index} have the duplicate id {id!r}; "
                    "each id must be unique"
                )
    return valid_ids


def validate_id_list(ids: Sequence[str] | str) -> list[str]:
    """Return the validated ids of a write, which takes one id or many."""
    if isinstance(ids, str | int):
        return validate_ids([ids], "item")
    return validate_ids(ids, "item")


def validate_ids_or_filter(
    ids: Sequence[str] | str | None, filter: Mapping[str, Any] | None
) -> list[str] | None:
    """Return the validated ids of a write that takes either `ids` or `filter`, or None for a filter."""
    if (ids is None) == (filter is None):
        raise InputError("give either ids or a filter")
    if ids is None:
        return None
    return validate_id_list(ids)


def validate_patches(ids: list[str] | None, metadata: object) -> tuple[Metadata, dict[str, Metadata]]:
    """Return the patch that all items share, and the patch of each id. One of the two is empty."""
    if isinstance(metadata, dict):
        encode_metadata(metadata, "the patch")
        return metadata, {}
    if ids is None or not isinstance(metadata, list | tuple):
        raise InputError(
            f"the metadata of a patch is {metadata!r:.60}; give one mapping, or beside ids one for each"
        )
    if len(metadata) != len(ids):
        raise InputError(f"there are {len(ids)} ids and {len(metadata)} metadata; give as many of each")
    for id, patch in zip(ids, metadata, strict=True):
        if patch is None:
            raise InputError(f"the patch of {id!r} is null; give a mapping, with null for a field to remove")
        # This also bounds the recursion depth of `apply_merge_patch`.
        encode_metadata(patch, id)
    return {}, dict(zip(ids, metadata, strict=True))


def encode_metadata(metadata: object, id: str) -> bytes:
    """Validate the metadata of the item `id`, and return it as JSON."""
    if metadata is not None and not isinstance(metadata, dict):
        raise InputError(
            f"the metadata of {id!r} is a {type(metadata).__name__}; give a mapping of names to values"
        )
    if not metadata:
        return EMPTY_METADATA
    try:
        encoded = orjson.dumps(metadata, _convert_for_json, orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise InputError(f"the metadata of {id!r} cannot be stored as JSON: {error}") from error
    if len(encoded) > limits.METADATA_BYTES:
        raise LimitError(
            f"the metadata of {id!r} takes {len(encoded)} bytes; the limit is {limits.METADATA_BYTES}"
        )
    container_count = encoded.count(b"{") + encoded.count(b"[")
    if container_count > limits.NESTING and compute_nesting_depth(metadata) > limits.NESTING:
        raise LimitError(
            f"the metadata of {id!r} is nested more than {limits.NESTING} levels deep, which is the limit"
        )
    # orjson writes NaN and infinity as null.
    if b"null" in encoded:
        for name, value in metadata.items():
            if not _is_finite(value):
                raise InputError(
                    f"the metadata of {id!r} has NaN or infinity in {name!r}, which JSON cannot hold; "
                    "leave the value out, or give null"
                )
    # orjson's result keeps a buffer of a kilobyte or more, which is too much for a million rows.
    return bytes(memoryview(encoded))


def apply_merge_patch(target: object, patch: object) -> object:
    """Apply a JSON merge patch (RFC 7396): objects merge, null removes a field, and all else replaces."""
    if not isinstance(patch, dict):
        return patch
    result = {}
    if isinstance(target, dict):
        result.update(target)
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = apply_merge_patch(result.get(name), value)
    return result


def compute_nesting_depth(value: object) -> int:
    """Return the number of levels of objects and lists in `value`."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return 0
    return 1 + max(map(compute_nesting_depth, value), default=0)


def _is_valid_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="replace").decode() == text


def _convert_for_json(value: object) -> object:
    """Convert what orjson does not serialize: pandas timestamps, and strided or string arrays."""
    if isinstance(value, date) and value == value:  # pandas' NaT is a date that differs from itself.
        return value.isoformat()
    if isinstance(value, np.ndarray) and value.ndim:
        return list(value)
    raise TypeError


def _is_finite(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list | tuple | np.ndarray):
        return all(map(_is_finite, value))
    return not isinstance(value, float | np.floating) or math.isfinite(value)
