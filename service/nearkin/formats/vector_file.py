"""The content of a vector file, and the conversion of a file's values into vectors, ids and metadata."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from nearkin.core import Metadata
from nearkin.errors import InputError
from nearkin.formats.file_validation import truncate_text
from nearkin.formats.json_files import parse_json

_NESTED_METADATA_COLUMNS = ("metadata", "payload")


@dataclass(frozen=True)
class VectorFile:
    """Vectors, with whatever their file states about them."""

    vectors: np.ndarray
    """N x D, in the file's dtype and memory order, and memory-mapped where the format allows."""
    ids: list[str] | None = None
    metadata: list[Metadata] | None = None
    queries: VectorFile | None = None
    metric: str | None = None
    """The metric that the file states: `cosine`, `l2` or `ip`, or the file's name for any other."""
    neighbors: np.ndarray | None = None
    """For queries, as in ann-benchmarks: the rows of each query's nearest gallery vectors."""


class _VerbatimObject(dict[str, Any]):
    """Metadata that was stored as JSON, in which a null is a value and not an empty cell."""


def mark_verbatim(value: object) -> object:
    """Mark a JSON object so that `to_json_value` and `build_metadata` keep it unchanged."""
    return _VerbatimObject(value) if isinstance(value, dict) else value


def stack_vectors(path: Path, vectors: Sequence[object]) -> np.ndarray:
    """Build a matrix from each row's vector, which must be a 1-D array."""
    arrays: list[np.ndarray] = []
    for row, vector in enumerate(vectors):
        if not isinstance(vector, np.ndarray) or vector.ndim != 1 or not vector.size:
            raise InputError(f"{path.name}: row {row} has no vector; expected a list of only numbers")
        arrays.append(vector)
        if len(vector) != len(arrays[0]):
            raise InputError(
                f"{path.name}: row {row} has {len(vector)} values, and row 0 has {len(arrays[0])}"
            )
    return np.stack(arrays)


def to_ids(values: Iterable[object], path: Path) -> list[str]:
    """Convert a column to ids, and reject a value that is neither text nor an integer."""
    ids = []
    for row, value in enumerate(values):
        id = to_id(value)
        if not id:
            problem = "no id" if value is None or isinstance(value, str) else f"the id {truncate_text(value)}"
            raise InputError(f"{path.name}: row {row} has {problem}; an id is text or an integer")
        ids.append(id)
    return ids


def to_id(value: object) -> str:
    """Return text as it is, an integer as its digits, and anything else as an empty string."""
    if isinstance(value, str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return to_id(value.item())
    if isinstance(value, bytes):
        return value.decode()
    # MATLAB and pandas often store integers as floats.
    if type(value) is int or (isinstance(value, float) and value.is_integer() and abs(value) < 2**53):
        return str(int(value))
    return ""


def to_json_value(value: object) -> Any:
    """Convert `value` to a JSON type: dates become ISO 8601 text, and NaN and raw bytes become None."""
    if value is None or isinstance(value, str | int | _VerbatimObject):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "f" and not (value == np.trunc(value)).all():
            # Through its shortest digits, a float32 of 19.99 stays 19.99, and not 19.989999771118164.
            value = np.asarray(value).astype(str).astype(float)
        return to_json_value(value.tolist())
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict):
        items = {str(key): to_json_value(item) for key, item in value.items()}
        return {key: item for key, item in items.items() if item is not None}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return None
    return str(value)


def build_metadata(path: Path, columns: Mapping[str, Sequence[object]], row_count: int) -> list[Metadata]:
    """Convert columns into one mapping for each row, without missing values.

    The objects of a column `metadata` or `payload`, which may be JSON text, are merged into the row.
    """
    rows: list[Metadata] = [{} for _ in range(row_count)]
    for name, column in columns.items():
        is_nested = name.lower() in _NESTED_METADATA_COLUMNS
        for row, value in zip(rows, column, strict=True):
            if is_nested and isinstance(value, str) and value.startswith("{"):
                with suppress(InputError):
                    value = mark_verbatim(parse_json(value, path))
            value = to_json_value(value)
            if is_nested and isinstance(value, dict):
                row.update(value)
            elif value is not None:
                row[name] = value
    return rows
