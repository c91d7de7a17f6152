"""The 8-bit codes of the HNSW index, and distance estimates from them.

With a projection, a row's code holds its coordinates y along the principal axes, and lastly the norm of its
residual r, the part that the axes omit. Without one, y is the vector and r is zero. The *estimate* for a
query with coordinates y' and residual r' assumes a fixed correlation ρ between the residuals:

    l2, cosine:  |y − y'|² + |r|² + |r'|² − 2 ρ |r| |r'|
    ip:          (largest possible dot product) − y · y' − ρ |r| |r'|

It is never negative, and needs one integer dot product for each row. An *outlier*, whose residual saturates
its code, is poorly described by the axes. It gets its exact distance instead, and so does an added row
outside the range of the codes.
"""

from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from nearkin.compute.intrinsics import compute_integer_dots
from nearkin.compute.parallel import limit_blas_threads, map_in_threads, split_range
from nearkin.compute.ragged import as_readonly
from nearkin.compute.vector_store import VectorStore, compute_squared_norms
from nearkin.core import Floats
from nearkin.index.faiss_api import unwrap_transforms
from nearkin.index.flat import scan_rows
from nearkin.index.pca import Projection, fit_projection
from nearkin.kernels import inline_kernel, kernel, simd_kernel

type Weights = NDArray[np.int16]

_CODE_SIZES = (64, 96, 128, 192, 256, 384, 512)
_TEST_QUERIES = 64
_TEST_DEPTH = 128
_GOOD_ERROR_RATIO = 0.22
_MAX_ERROR_RATIO = 0.5
"""Limits on the estimate's error, relative to the distance gap between a row's 64th and 128th neighbours."""
_BLOCK_ROWS = 8192

_OUTLIER_RESIDUAL = 2.0
"""A row whose residual norm exceeds this multiple of the root mean square is an outlier."""
_ADDED_OUTLIER_RESIDUAL = 1.3
"""The same for an added row. It may be from a domain that neither the axes nor calibration have seen."""
_RESIDUAL_CORRELATION = 0.25
"""ρ: about the mean cosine between the residuals of near neighbours in learned embeddings."""
_MID_CODE, _MAX_CODE = 128, 255
_INT16_NORM = 32000
"""The norm of a vector after scaling to int16. Its dot product with a code or an axis then fits int32."""
_ROUNDING_BOUND = 4 * (2 / 12) ** 0.5
"""Four standard deviations of the difference between two rounding errors, in quantization steps."""
_FLOAT_ERROR = 2e-6
"""The error of a float32 sum, relative to its largest terms."""
_PROJECTION_ERROR = 1e-4
"""The error of the int16 projection in |r'|², relative to the squared norm of the centred query."""


class Codes(NamedTuple):
    """The codes of an index, and what a kernel needs to decode them."""

    values: NDArray[np.uint8]
    """(stored rows, code size). Code c in column j decodes to `midpoints[j] + (c − 128) × steps[j]`."""
    added_values: NDArray[np.uint8]
    """The same for the added rows, with spare capacity."""
    midpoints: Floats
    steps: Floats
    biases: Floats
    """For each row, the term of its estimate that does not depend on the query. Infinite for an outlier."""
    centre: Floats
    axes: Weights
    """(code size, dimension), scaled to `_INT16_NORM`, with zeros for the residual. May be empty."""
    is_euclidean: bool
    max_norm: float
    """The largest norm of a stored vector. Only `ip` needs it."""
    typical_step: float
    """The mean of `steps`, with each column weighted by its share of a distance."""
    residual_rms: float

    def with_capacity(self, added_count: int) -> Codes:
        """Return a copy with capacity for `added_count` added rows. It shares the stored rows' values."""
        added_values = np.zeros((added_count, len(self.steps)), np.uint8)
        added_values[: len(self.added_values)] = self.added_values
        biases = np.pad(self.biases, (0, added_count - len(self.added_values)))
        return self._replace(added_values=added_values, biases=biases)


class QuantizedQuery(NamedTuple):
    """A query's estimate for a row is `bias + offset − scale × (code · weights − mid_dot)`."""

    weights: Weights
    mid_dot: np.int32
    scale: float
    offset: float
    raw_factor: float
    raw_offset: float
    """An exact raw distance d equals the estimate `raw_factor × d + raw_offset`."""
    max_overestimate: float
    """The amount by which the estimate of a duplicate of the query exceeds its true distance."""
    error_intercept: float
    error_slope: float
    """The squared error bound of an estimate e is `error_intercept + error_slope × e`."""


def choose_code_projection(vector_store: VectorStore) -> Projection | None:
    """Return the smallest projection to at most half the dimensions whose estimates are accurate, if any."""
    code_sizes = [size for size in _CODE_SIZES if size <= vector_store.dimension // 2]
    if not code_sizes or vector_store.row_count <= _TEST_DEPTH:
        return None
    projection = fit_projection(vector_store, code_sizes[-1] - 1, _is_euclidean(vector_store))
    error_ratios = _measure_error_ratios(vector_store, projection, np.array(code_sizes) - 1)
    for code_size, error_ratio in zip(code_sizes, error_ratios, strict=True):
        if error_ratio <= _GOOD_ERROR_RATIO:
            return projection.truncate_axes(code_size - 1)
    return projection if error_ratios[-1] <= _MAX_ERROR_RATIO else None


def _measure_error_ratios(
    vector_store: VectorStore, projection: Projection, axis_counts: NDArray[np.int64]
) -> Floats:
    """Return, for each of `axis_counts`, the error of the estimates relative to the gaps between neighbours.

    That ratio determines how many candidates need rescoring. It is measured on distant neighbours, since a
    query from outside the gallery has no near ones.
    """
    rows = np.random.default_rng(0).integers(vector_store.row_count, size=_TEST_QUERIES, dtype=np.int32)
    queries = vector_store.get_vectors(rows)
    table = scan_rows(vector_store, queries, _TEST_DEPTH, slice(0, vector_store.row_count))
    ratios = []
    with limit_blas_threads():
        for query, neighbours in zip(queries, table[:, _TEST_DEPTH // 2 :], strict=True):
            vectors = vector_store.get_vectors(neighbours["row"].copy())
            dots = (vectors - projection.centre) @ (query - projection.centre)
            terms = projection.transform(vectors) * projection.transform(query)
            residual_dots = dots[:, None] - terms.cumsum(axis=1)[:, axis_counts - 1]
            errors = residual_dots.std(axis=0, dtype=np.float64) * (2 if vector_store.is_l2 else 1)
            gap = float(neighbours["value"][-1] - neighbours["value"][0])
            ratios.append(errors / gap if gap else np.full(len(errors), np.inf))
    return np.median(ratios, axis=0)


def compute_coordinates(projection: Projection | None, vectors: Floats) -> Floats:
    """Return the values that the codes of `vectors` quantize."""
    if projection is None:
        return vectors
    centred = vectors - projection.centre
    coordinates = centred @ projection.axes
    squared_residuals = compute_squared_norms(centred) - compute_squared_norms(coordinates)
    return np.column_stack([coordinates, np.sqrt(np.maximum(squared_residuals, 0))])


def compute_code_bounds(vector_store: VectorStore, projection: Projection | None) -> Floats:
    """Return the (2, code size) range of the codes, which contains every row but the outliers' residuals.

    The minimum of each column, which in sparse vectors is its most frequent value, decodes without error.
    """

    def summarize_chunk(chunk: slice) -> tuple[Floats, Floats, float]:
        values = compute_coordinates(projection, vector_store.get_vectors(chunk))
        return values.min(axis=0), values.max(axis=0), float(np.square(values[:, -1], dtype=np.float64).sum())

    with limit_blas_threads():
        summaries = map_in_threads(summarize_chunk, split_range(vector_store.row_count, _BLOCK_ROWS))
    minima, maxima, square_sums = zip(*summaries, strict=True)
    lower, upper = np.min(minima, axis=0), np.max(maxima, axis=0)
    if projection:
        lower[-1], upper[-1] = 0, _OUTLIER_RESIDUAL * np.sqrt(sum(square_sums) / vector_store.row_count)
    half_step = (upper - lower) / 254 / 2
    return np.array([lower - half_step, upper + half_step], np.float32)


def wrap_in_projection(index: faiss.Index, projection: Projection | None) -> faiss.Index:
    """Return `index` behind the FAISS transforms of `projection`. They give a query a residual of zero."""
    if projection is None:
        return index
    dimension = len(projection.centre)
    linear = faiss.LinearTransform(dimension, index.d, False)
    matrix = np.vstack([projection.axes.T, np.zeros(dimension, np.float32)])
    faiss.copy_array_to_vector(matrix.reshape(-1), linear.A)
    centring = faiss.CenteringTransform(dimension)
    faiss.copy_array_to_vector(projection.centre, centring.mean)
    linear.is_trained = centring.is_trained = True
    wrapper = faiss.IndexPreTransform(linear, index)
    wrapper.prepend_transform(centring)
    return wrapper


def load_codes(index: faiss.Index, vector_store: VectorStore) -> Codes:
    """Return the codes of the FAISS `index`, without a copy. `index` must outlive them."""
    storage = faiss.downcast_index(unwrap_transforms(index).storage)
    values = wrap_faiss_vector(storage.codes).reshape(index.ntotal, -1)
    lower, extent = faiss.vector_to_array(storage.sq.trained).astype(np.float64).reshape(2, -1)
    steps = extent / 255
    is_euclidean = _is_euclidean(vector_store)
    biases = np.zeros(len(values), np.float32)
    if is_euclidean:
        _fill_squared_norms(values, steps.astype(np.float32), biases)
    centre, axes = np.zeros(index.d, np.float32), np.empty((0, index.d), np.int16)
    residual_rms = 0.0
    if isinstance(index, faiss.IndexPreTransform):
        centring, linear = (faiss.downcast_VectorTransform(index.chain.at(i)) for i in range(2))
        centre = faiss.vector_to_array(centring.mean)
        matrix = faiss.vector_to_array(linear.A).reshape(-1, index.d)
        axes = np.rint(matrix * _INT16_NORM).astype(np.int16)
        residual_rms = float(254 * steps[-1] / _OUTLIER_RESIDUAL)
        biases[values[:, -1] == _MAX_CODE] = np.inf
    return Codes(
        values=values,
        added_values=values[:0].copy(),
        midpoints=(lower + (_MID_CODE + 0.5) * steps).astype(np.float32),
        steps=steps.astype(np.float32),
        biases=biases,
        centre=centre,
        axes=axes,
        is_euclidean=is_euclidean,
        max_norm=float(vector_store.distance_offset) ** 0.5,
        typical_step=float(np.sqrt((steps**4).sum() / ((steps**2).sum() or 1))),
        residual_rms=residual_rms,
    )


def wrap_faiss_vector(vector: faiss.MaybeOwnedVectorUInt8) -> np.ndarray:
    """Return a read-only view of one of FAISS's C++ vectors, of any element type."""
    array: np.ndarray = faiss.rev_swig_ptr(vector.data(), vector.size())
    return as_readonly(array)


def get_faiss_metric(vector_store: VectorStore) -> int:
    """Return the FAISS metric of the codes of `vector_store`."""
    return int(faiss.METRIC_L2 if _is_euclidean(vector_store) else faiss.METRIC_INNER_PRODUCT)


def _is_euclidean(vector_store: VectorStore) -> bool:
    # Unit vectors have the same order under both, and Euclidean distances between codes are more accurate.
    return vector_store.is_l2 or vector_store.is_normalized


@simd_kernel
def _fill_squared_norms(values: NDArray[np.uint8], steps: Floats, out: Floats) -> None:
    """Fill `out` with the squared distance of each decoded code from the midpoints."""
    for row in range(len(values)):
        total = np.float32(0)
        for j in range(len(steps)):
            coordinate = (np.float32(values[row, j]) - np.float32(_MID_CODE)) * steps[j]
            total += coordinate * coordinate
        out[row] = total


@simd_kernel
def quantize_query(
    codes: Codes, query: Floats, is_l2: bool, residual_margin: float, floats: Floats, integers: Weights
) -> QuantizedQuery:
    """Prepare `query` for estimates. `floats` and `integers` are buffers of its length.

    `residual_margin` bounds the deviation of the cosine between two residuals from ρ.
    """
    code_size, error = len(codes.steps), 0.0
    query_norm, residual = _project_vector(codes, query, floats, integers)
    if len(codes.axes):
        floats[code_size - 1] = _RESIDUAL_CORRELATION * residual
        error = _PROJECTION_ERROR * query_norm * (query_norm if codes.is_euclidean else codes.max_norm)

    offset = 0.0
    if codes.is_euclidean:
        for j in range(code_size):
            difference = floats[j] - codes.midpoints[j]
            offset += np.float64(difference) * difference
            floats[j] = difference * codes.steps[j]
        offset += (1 - _RESIDUAL_CORRELATION**2) * residual**2
        dot_factor, raw_factor, raw_offset = (2.0, 1.0, 0.0) if is_l2 else (2.0, 2.0, 2.0)
    else:
        for j in range(code_size):
            offset -= np.float64(floats[j]) * codes.midpoints[j]
            floats[j] *= codes.steps[j]
        dot_factor, raw_factor, raw_offset = 1.0, 1.0, query_norm * codes.max_norm
        offset += raw_offset
    weights = integers[:code_size]
    scale = dot_factor * _quantize_to_int16(floats[:code_size], weights) / _INT16_NORM
    weight_sum = 0
    for j in range(code_size):
        weight_sum += weights[j]

    error += _FLOAT_ERROR * max(offset, raw_offset) + scale * _MID_CODE * np.sqrt(code_size)
    error_slope = 0.0
    if codes.is_euclidean:
        error_slope = (2 * _ROUNDING_BOUND * codes.typical_step) ** 2
    else:
        error += _ROUNDING_BOUND * scale * _INT16_NORM
    # The neighbours of a query have residuals about as large as its own, unless they are outliers.
    max_residual = min(residual, _OUTLIER_RESIDUAL * codes.residual_rms)
    residual_error = dot_factor * residual_margin * residual * max(max_residual, codes.residual_rms / 2)
    return QuantizedQuery(
        weights,
        np.int32(_MID_CODE * weight_sum),
        scale,
        offset,
        raw_factor,
        raw_offset,
        dot_factor * (1 - _RESIDUAL_CORRELATION) * residual * max_residual,
        error**2 + residual_error**2,
        error_slope,
    )


@simd_kernel
def _project_vector(codes: Codes, vector: Floats, floats: Floats, integers: Weights) -> tuple[float, float]:
    """Write the coordinates of `vector` to `floats`. Return its centred norm, and that of its residual."""
    for j in range(len(vector)):
        floats[j] = vector[j] - codes.centre[j]
    norm, axes = _quantize_to_int16(floats, integers), codes.axes
    if not len(axes):
        return norm, 0.0
    squared_residual = norm**2
    for j in range(0, len(axes), 4):
        dots = compute_integer_dots((axes[j], axes[j + 1], axes[j + 2], axes[j + 3]), integers)
        for lane in range(4):
            coordinate = dots[lane] * (norm / _INT16_NORM**2)
            squared_residual -= coordinate * coordinate
            floats[j + lane] = coordinate
    residual = np.sqrt(max(squared_residual, 0.0))
    floats[len(axes) - 1] = residual
    return norm, residual


@kernel
def encode_added_rows(codes: Codes, first_row: int, vectors: Floats) -> None:
    """Write the codes and biases of the added `vectors`, whose rows start at `first_row`."""
    floats, integers = np.empty(vectors.shape[1], np.float32), np.empty(vectors.shape[1], np.int16)
    for row, vector in enumerate(vectors, first_row):
        residual = _project_vector(codes, vector, floats, integers)[1]
        index, is_outlier = row - len(codes.values), residual > _ADDED_OUTLIER_RESIDUAL * codes.residual_rms
        for j, step in enumerate(codes.steps):
            difference = floats[j] - codes.midpoints[j]
            code = np.rint(difference / step) + _MID_CODE if difference else _MID_CODE
            is_outlier |= not 0 <= code < _MAX_CODE
            codes.added_values[index, j] = 0 if is_outlier else code
        codes.biases[row] = np.inf if is_outlier else 0
        if codes.is_euclidean and not is_outlier:
            _fill_squared_norms(codes.added_values[index : index + 1], codes.steps, codes.biases[row:])


@inline_kernel
def get_code(codes: Codes, row: np.int32) -> NDArray[np.uint8]:
    """Return a view of the code of `row` inside a kernel."""
    if row < len(codes.values):
        return codes.values[np.uint32(row)]  # type: ignore[no-any-return]
    return codes.added_values[np.uint64(row - len(codes.values))]  # type: ignore[no-any-return]


@simd_kernel
def _quantize_to_int16(values: Floats, out: Weights) -> float:
    """Write `values`, scaled to the norm `_INT16_NORM`, to `out`. Return their original norm."""
    squared_norm = 0.0
    for j in range(len(values)):
        squared_norm += np.float64(values[j]) * values[j]
    norm = np.sqrt(squared_norm)
    factor = _INT16_NORM / norm if norm else 0.0
    for j in range(len(values)):
        out[j] = np.int16(np.rint(values[j] * factor))
    return norm  # type: ignore[no-any-return]
