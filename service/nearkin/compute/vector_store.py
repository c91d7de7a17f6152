"""Vectors under a metric, and the distances between them.

Internally, rows are ordered by *raw distance*: the squared distance under `l2`, and otherwise the negated dot
product. Re-ranking uses `distance_offset + raw_distance`, which is never negative. Adding the offset last
keeps the distances of short vectors distinct in float32.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nearkin.compute.ragged import ENTRY, Entries, append_amortized, as_readonly
from nearkin.compute.vector_validation import MAX_NORM, MIN_NORM, as_vectors, validate_norms
from nearkin.core import Boolean, Floats, Metric, Rows
from nearkin.errors import InputError
from nearkin.kernels import inline_kernel, no_alloc_kernel, simd_kernel

_MAX_KERNEL_GRAM_VALUES = 1 << 20
"""Up to this many input values, a kernel computes a Gram matrix faster than BLAS, which packs its input."""
_UNIT_NORM_TOLERANCE = 1.2e-7
"""The rounding error of a unit vector's squared norm. Normalizing it again would change its last bits."""

type _Quad = tuple[np.float32, np.float32, np.float32, np.float32]


class VectorStore(NamedTuple):
    """The vectors of a generation (`base`), followed by those added since (`tail`)."""

    base: Floats
    tail: Floats
    is_l2: bool
    is_normalized: bool
    distance_offset: float

    @classmethod
    def from_array(cls, vectors: Floats, metric: Metric, distance_offset: float | None = None) -> VectorStore:
        """Wrap prepared `vectors`. `distance_offset` defaults to the largest possible dot product."""
        if distance_offset is None and metric == "ip":
            distance_offset = float(compute_squared_norms(vectors).max(initial=0))
        elif distance_offset is None:
            distance_offset = float(metric == "cosine")
        tail = as_readonly(np.empty((0, vectors.shape[1]), np.float32))
        return cls(as_readonly(vectors), tail, metric == "l2", metric == "cosine", distance_offset)

    @property
    def row_count(self) -> int:
        """The number of vectors."""
        return len(self.base) + len(self.tail)

    @property
    def dimension(self) -> int:
        """The number of values in each vector."""
        return int(self.tail.shape[1])

    def with_vectors(self, vectors: Floats) -> VectorStore:
        """Return a store of other `vectors` under the same metric."""
        tail = as_readonly(np.empty((0, vectors.shape[1]), np.float32))
        return VectorStore(as_readonly(vectors), tail, self.is_l2, self.is_normalized, self.distance_offset)

    def append_vectors(self, vectors: Floats) -> VectorStore:
        """Return a new version with `vectors` appended. This version does not change."""
        return self._replace(tail=append_amortized(self.tail, vectors))

    def get_vectors(self, rows: Rows | slice) -> Floats:
        """Return the vectors of `rows`: a read-only view for a slice of `base`, and otherwise a copy."""
        if isinstance(rows, slice):
            if rows.stop <= len(self.base):
                return self.base[rows]
            rows = np.arange(rows.start, rows.stop, dtype=np.int32)
        if not len(self.tail):
            return self.base.take(rows, axis=0)
        is_in_base = rows < len(self.base)
        vectors = np.empty((len(rows), self.dimension), np.float32)
        vectors[~is_in_base] = self.tail[rows[~is_in_base] - len(self.base)]
        if is_in_base.any():
            vectors[is_in_base] = self.base[rows[is_in_base]]
        return vectors

    def compute_query_scale(self, query: Floats) -> float:
        """Return the factor that limits `query` to the largest item norm, so that no distance is negative."""
        if self.is_l2 or self.is_normalized or not self.distance_offset:
            return 1.0
        squared_norm = float(query @ query)
        if squared_norm <= self.distance_offset:
            return 1.0
        return math.sqrt(self.distance_offset / squared_norm)

    def copy_vector(self, row: int) -> Floats:
        """Return a writable copy of one vector, which is the type of a query in kernels."""
        if row < len(self.base):
            return np.array(self.base[row])
        return np.array(self.tail[row - len(self.base)])


def compute_squared_norms(vectors: Floats) -> Floats:
    """Return the squared norm of each row."""
    squared_norms: Floats = np.einsum("ij,ij->i", vectors, vectors)
    return squared_norms


def normalize_rows(vectors: Floats) -> Floats:
    """Return `vectors` scaled to norm 1. A zero row stays zero."""
    norms = np.maximum(np.sqrt(compute_squared_norms(vectors)), np.float32(1e-30))
    normalized: Floats = np.divide(vectors, norms[:, None])
    return normalized


@simd_kernel
def normalize_in_place(vectors: Floats, to_unit: bool) -> bool:
    """Scale each row to norm 1 if `to_unit`. Return False at the first row that needs `validate_norms`."""
    for row in range(len(vectors)):
        vector = vectors[row]
        squared_norm = 0.0
        for i in range(len(vector)):
            squared_norm += np.float64(vector[i]) * np.float64(vector[i])
        if not to_unit:
            if not MIN_NORM**2 <= squared_norm <= MAX_NORM**2:
                return False
        elif not 0 < squared_norm < np.inf:
            return False
        elif abs(squared_norm - 1) > _UNIT_NORM_TOLERANCE:
            factor = 1 / np.sqrt(squared_norm)
            for i in range(len(vector)):
                vector[i] *= factor
    return True


def prepare_vectors(
    values: ArrayLike,
    metric: Metric,
    dimension: int | None = None,
    describe_row: Callable[[int], str] = "row {}".format,
) -> Floats:
    """Return a validated (n, D) float32 copy of `values`, normalized under `cosine`.

    `describe_row` names a row in error messages.
    """
    vectors = as_vectors(values, dimension, describe_row)
    if not normalize_in_place(vectors, metric == "cosine"):
        validate_norms(vectors, values, metric, describe_row)
    return vectors


def prepare_query(vector_store: VectorStore, metric: Metric, vector: ArrayLike) -> tuple[Floats, float]:
    """Validate one query and scale it by `compute_query_scale`. Return it with that factor."""
    prepared = prepare_vectors(vector, metric, vector_store.dimension, lambda _: "the query")
    if len(prepared) != 1:
        raise InputError(f"got {len(prepared)} vectors where one query was expected; search them as a batch")
    scale = vector_store.compute_query_scale(prepared[0])
    if scale != 1:
        prepared *= np.float32(scale)
    return prepared[0], scale


@inline_kernel
def get_vector(vector_store: VectorStore, row: int | np.integer) -> Floats:
    """Return a view of the vector of `row` inside a kernel."""
    if row < len(vector_store.base):
        return vector_store.base[row]  # type: ignore[no-any-return]
    return vector_store.tail[row - len(vector_store.base)]


@simd_kernel
def compute_raw_distance(a: Floats, b: Floats, is_l2: Boolean) -> np.float32:
    """Return the raw distance between two vectors."""
    total = np.float32(0)
    if is_l2:
        for i in range(len(a)):
            total += (a[i] - b[i]) * (a[i] - b[i])
        return total
    for i in range(len(a)):
        total += a[i] * b[i]
    return -total


def compute_entries(vector_store: VectorStore, query: Floats, rows: Rows) -> Entries:
    """Return an entry for each of `rows`, with its exact raw distance from `query`."""
    entries = np.empty(len(rows), ENTRY)
    entries["row"] = rows
    fill_raw_distances(vector_store, query, entries)
    return entries


@no_alloc_kernel
def fill_raw_distances(vector_store: VectorStore, query: Floats, entries: Entries) -> None:
    """Set the value of each entry to its row's exact raw distance from `query`."""
    for i in range(len(entries)):
        vector = get_vector(vector_store, entries[i].row)
        entries[i].value = compute_raw_distance(query, vector, vector_store.is_l2)


def compute_raw_distances(queries: Floats, vectors: Floats, is_l2: bool, out: Floats | None = None) -> Floats:
    """Return (queries, vectors) raw distances from one matrix product.

    Their last bits differ from those of `compute_raw_distance`.
    """
    if not is_l2:
        return np.matmul(-queries, vectors.T, out=out)
    # |a|² + |b|² − 2ab loses precision far from the origin, so the origin moves to a point inside the data.
    centre = np.sort(vectors[[0, len(vectors) // 2, -1]], axis=0)[1]
    queries, vectors = queries - centre, vectors - centre
    distances: Floats = np.matmul(-2 * queries, vectors.T, out=out)
    distances += compute_squared_norms(vectors)
    distances += compute_squared_norms(queries)[:, None]
    return distances


def compute_pairwise_raw_distances(vectors: Floats, is_l2: bool, out: Floats | None = None) -> Floats:
    """Return the exactly symmetric raw distances among `vectors`, at half the cost of a general product."""
    if is_l2:
        vectors = vectors - vectors[0]
    distances = np.empty((len(vectors), len(vectors)), np.float32) if out is None else out
    if vectors.size <= _MAX_KERNEL_GRAM_VALUES:
        _fill_negated_gram(as_readonly(vectors), distances)
    else:
        np.matmul(vectors, vectors.T, out=distances)
        np.negative(distances, out=distances)
    if is_l2:
        squared_norms = -distances.diagonal()
        distances *= 2
        distances += squared_norms + squared_norms[:, None]
    return distances


@simd_kernel
def _fill_negated_gram(vectors: Floats, out: Floats) -> None:
    """Fill `out` with the negated dot products among `vectors`.

    It works in tiles of 4 × 4 rows, so that each loaded value contributes to four sums.
    """
    last, zeros = len(vectors) - 1, (np.float32(0), np.float32(0), np.float32(0), np.float32(0))
    for i in range(0, len(vectors), 4):
        a = _get_four_rows(vectors, i)
        for j in range(0, i + 1, 4):
            b = _get_four_rows(vectors, j)
            first = second = third = fourth = zeros
            for d in range(vectors.shape[1]):
                column = b[0][d], b[1][d], b[2][d], b[3][d]
                first = _subtract_products(first, a[0][d], column)
                second = _subtract_products(second, a[1][d], column)
                third = _subtract_products(third, a[2][d], column)
                fourth = _subtract_products(fourth, a[3][d], column)
            for tile_row, sums in enumerate((first, second, third, fourth)):
                for tile_column, total in enumerate(sums):
                    row, other = min(i + tile_row, last), min(j + tile_column, last)
                    out[row, other] = out[other, row] = total


@inline_kernel
def _get_four_rows(vectors: Floats, row: int) -> tuple[Floats, Floats, Floats, Floats]:
    last = len(vectors) - 1
    return vectors[row], vectors[min(row + 1, last)], vectors[min(row + 2, last)], vectors[min(row + 3, last)]


@inline_kernel
def _subtract_products(sums: _Quad, factor: np.float32, values: _Quad) -> _Quad:
    return (
        sums[0] - factor * values[0],
        sums[1] - factor * values[1],
        sums[2] - factor * values[2],
        sums[3] - factor * values[3],
    )
