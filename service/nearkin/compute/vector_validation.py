"""Validation of a caller's vectors: their shape, and norms whose distances fit float32. It needs no numba."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin import limits
from nearkin.core import Doubles, Floats, Mask, Metric, convert_tensors
from nearkin.errors import InputError, LimitError

MAX_NORM = 1e18
"""Above this norm, a squared distance overflows float32."""
MIN_NORM = 1e-15
"""Below this norm, the squared distances between near vectors underflow float32 and tie."""


def convert_query_list(vectors: Iterable[ArrayLike]) -> NDArray[Any] | list[Any]:
    """Return the queries of a batch as an array or a list, or raise `InputError` if they are a scalar."""
    values = convert_tensors(vectors)
    if not isinstance(values, Iterable) or (isinstance(values, np.ndarray) and not values.ndim):
        raise InputError(f"vectors is {vectors!r:.60}; give one vector for each query")
    return values if isinstance(values, np.ndarray) else list(values)


def as_vectors(
    values: ArrayLike,
    dimension: int | None = None,
    describe_row: Callable[[int], str] = "row {}".format,
    copy: bool | None = True,
) -> Floats:
    """Convert one vector or several to (n, D) float32.

    `describe_row` names a row in error messages, and `copy` is passed to `numpy.array`.
    """
    values = convert_tensors(values)
    try:
        vectors = _as_float32(values, copy)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"vectors must be real numbers, the same count in each: {error}") from error
    if vectors.ndim != 2 or not vectors.shape[1]:
        raise InputError(f"got an array of shape {vectors.shape}; expected one vector of numbers in each row")
    actual_dimension = vectors.shape[1]
    if dimension and actual_dimension != dimension:
        raise InputError(
            f"{describe_row(0)} has {actual_dimension} dimensions but the gallery has {dimension}; "
            "embed both with the same model"
        )
    if actual_dimension > limits.DIMENSION:
        raise LimitError(
            f"{describe_row(0)} has {actual_dimension} dimensions; the limit is {limits.DIMENSION}"
        )
    return vectors


def _as_float32(values: ArrayLike, copy: bool | None) -> Floats:
    if isinstance(values, np.ndarray):
        if values.dtype == np.float32:  # Nothing can overflow, and `errstate` would double the time.
            return np.array(values, copy=copy, order="C", ndmin=2)
        if values.dtype.kind not in "fiub":
            raise TypeError(f"their type is {values.dtype}")
    with np.errstate(over="ignore"):
        return np.array(values, np.float32, copy=copy, order="C", ndmin=2)


def validate_norms(
    vectors: Floats, values: ArrayLike, metric: Metric, describe_row: Callable[[int], str]
) -> None:
    """Raise for the first row that cannot be searched under `metric`. `vectors` is `values` as float32."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    if metric == "cosine":
        is_invalid = ~np.isfinite(norms) | (norms == 0)
    else:
        is_invalid = ~(norms <= MAX_NORM) | _find_underflowing_rows(norms, values, metric)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise InputError(f"{describe_row(row)} {_describe_invalid_vector(vectors[row], norms[row], metric)}")


def _find_underflowing_rows(norms: Doubles, values: ArrayLike, metric: Metric) -> Mask:
    """Return a mask of the rows whose norm is below MIN_NORM but not zero."""
    is_short = norms < MIN_NORM
    # Under `ip`, a short row among longer ones correctly scores about 0. Weight decay produces such rows.
    if metric == "ip" and not is_short.all():
        return np.zeros_like(is_short)
    # The conversion to float32 may have rounded a row to zero, so the original values decide.
    originals = np.atleast_2d(np.asarray(convert_tensors(values)))
    is_short[is_short] = originals[is_short].astype(np.float64).any(axis=1)
    return is_short


def _describe_invalid_vector(vector: Floats, norm: float, metric: Metric) -> str:
    if np.isnan(vector).any():
        return "holds NaN; every value must be a finite number"
    if np.isinf(vector).any():
        return "holds infinity or a value that overflows float32; every value must be within ±3.4e38"
    if metric == "cosine":
        return "is a zero vector, which has no direction under cosine; leave it out or use the l2 metric"
    if norm > MAX_NORM:
        return f"is longer than {MAX_NORM:g}, so its distances overflow float32; scale the vectors down"
    return f"is shorter than {MIN_NORM:g}, so its distances underflow float32; scale the vectors up"
