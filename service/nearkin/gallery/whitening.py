"""Within-class whitening: a linear map that shrinks the directions in which items of one class differ.

With N unit vectors of dimension D in C classes, and their pooled within-class covariance S, the map

1. subtracts the mean, and multiplies by (S / (tr S / D) + r (0.1 + D / (N − C)) I)^(−1/2),
2. rotates to the principal axes of the result, whose variances t have mean 1, and scales each by
   (t / (t + 0.5))^(1/2), which damps the axes on which the classes do not differ,
3. keeps the leading axes, and normalizes to unit length.

docs/internals.md explains the constants.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.parallel import split_range
from nearkin.compute.ragged import as_readonly
from nearkin.compute.vector_store import VectorStore, normalize_rows
from nearkin.core import Doubles, Floats, Mask, Offsets, Rows
from nearkin.kernels import bind_kernel, inline_kernel, simd_kernel
from nearkin.store.manifest import Manifest
from nearkin.store.staging import StagedGeneration, load_array

RAW_VECTORS = "raw_vectors"
"""The array of the vectors as they were given, in a generation whose `vectors` are whitened."""
_MATRIX, _OFFSET, _SERIALS, _CLASSES = (
    f"whitening.{name}" for name in ("matrix", "offset", "serials", "classes")
)
_LABEL_REGULARIZATION, _CLUSTER_REGULARIZATION = 0.2, 1.0
"""r: clusters have errors, so their covariance is trusted less."""
_DAMPED_VARIANCE = 0.5
_MIN_VARIANCE = 1e-3
"""Keeps the axes on which a small training set has no variance from vanishing for later items."""
_AXIS_STEP = 128
_MIN_KEPT_VARIANCE = 1 / 3
"""The map keeps the smallest multiple of `_AXIS_STEP` axes that has this share of the variance."""
_BLOCK_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The items that a whitening is learned from."""

    serials: Offsets
    """Their serial numbers, which identify them across compactions."""
    classes: Rows
    field: str | None
    """The metadata field that the classes come from, or None for clusters."""

    def select(self, selection: Mask | NDArray[np.intp]) -> TrainingSet:
        """Return the items that a mask or an array of indices selects."""
        return TrainingSet(self.serials[selection], self.classes[selection], self.field)


@dataclass(frozen=True, eq=False)
class Whitening:
    """Maps a raw vector x to normalize(matrix · normalize(x) − offset)."""

    matrix: Floats
    offset: Floats
    training_set: TrainingSet

    @classmethod
    def load(cls, generation: Path, manifest: Manifest) -> Whitening | None:
        """Return the whitening of a generation, if it has one."""
        if f"{_MATRIX}.npy" not in manifest.files:
            return None
        matrix, offset, serials, classes = (
            load_array(generation, name) for name in (_MATRIX, _OFFSET, _SERIALS, _CLASSES)
        )
        return cls(matrix, offset, TrainingSet(serials, classes, manifest.whitened_by))

    def save(self, staged: StagedGeneration) -> None:
        """Store the arrays in a staged generation."""
        staged.save_array(_MATRIX, self.matrix)
        staged.save_array(_OFFSET, self.offset)
        staged.save_array(_SERIALS, self.training_set.serials)
        staged.save_array(_CLASSES, self.training_set.classes)

    @cached_property
    def dimension(self) -> int:
        """The length of a whitened vector."""
        return len(self.matrix)

    @property
    def description(self) -> str:
        """What it was fitted on, for `info` and reports."""
        field = self.training_set.field
        return "clusters" if field is None else f"the labels in {field!r}"

    def cancel_centring(self, vector: Floats) -> Floats:
        """Return the unit vector that `apply` maps to normalize(matrix · `vector`), without the offset.

        A text query needs this: the items' mean says nothing about texts, and subtracting it adds noise.
        """
        direction = vector / np.linalg.norm(vector)
        alignment = self._mean @ direction
        step = np.sqrt(alignment**2 + max(1 - self._mean @ self._mean, 0)) - alignment
        shifted: Floats = self._mean + step * direction
        return shifted

    @cached_property
    def _mean(self) -> Floats:
        mean: Floats = np.linalg.lstsq(self.matrix, self.offset)[0]
        return mean

    def apply(self, vectors: Floats) -> Floats:
        """Return the whitened `vectors`. A vector's result does not depend on the others in its batch."""
        whitened = np.empty((len(vectors), self.dimension), np.float32)
        _whiten_rows(self.matrix, self.offset, as_readonly(np.ascontiguousarray(vectors)), whitened)
        return whitened

    def bind(self, vectors: Floats, out: Floats) -> Callable[[], None]:
        """Return a function that whitens the content of `vectors` into `out`. `apply` must have run."""
        return bind_kernel(_whiten_rows, self.matrix, self.offset, as_readonly(vectors), out)


def learn_whitening(raw_vectors: VectorStore, rows: Rows, training_set: TrainingSet) -> Whitening:
    """Learn the whitening of `training_set`, whose items are the `rows` of `raw_vectors`."""
    _, classes, class_sizes = np.unique(training_set.classes, return_inverse=True, return_counts=True)
    mean, within_scatter, total_scatter = _compute_scatter(raw_vectors, rows, classes, class_sizes)
    dimension, degrees_of_freedom = raw_vectors.dimension, max(len(rows) - len(class_sizes), 1)
    strength = _CLUSTER_REGULARIZATION if training_set.field is None else _LABEL_REGULARIZATION
    variances, axes = _decompose(within_scatter)
    matrix = axes / np.sqrt(variances + strength * (0.1 + dimension / degrees_of_freedom))

    variances, axes = _decompose(matrix.T @ total_scatter @ matrix)
    variances += _MIN_VARIANCE
    squared_gains = variances / (variances + _DAMPED_VARIANCE)
    cumulative_variance = np.cumsum(variances * squared_gains)
    min_axis_count = 1 + np.searchsorted(cumulative_variance, _MIN_KEPT_VARIANCE * cumulative_variance[-1])
    axis_count = _AXIS_STEP * -(-min_axis_count // _AXIS_STEP)
    matrix = (matrix @ (axes * np.sqrt(squared_gains))[:, :axis_count]).T
    return Whitening(
        as_readonly(np.ascontiguousarray(matrix, np.float32)),
        as_readonly((matrix @ mean).astype(np.float32)),
        training_set,
    )


def _compute_scatter(
    raw_vectors: VectorStore, rows: Rows, classes: Offsets, class_sizes: Offsets
) -> tuple[Doubles, Doubles, Doubles]:
    """Return the mean of the normalized `rows`, and their within-class and total scatter matrices."""
    order, dimension = classes.argsort(kind="stable"), raw_vectors.dimension

    def iter_blocks() -> Iterator[tuple[Floats, Offsets]]:
        for block in split_range(len(rows), _BLOCK_VALUES // dimension):
            yield normalize_rows(raw_vectors.get_vectors(rows[order[block]])), classes[order[block]]

    centroids = np.zeros((len(class_sizes), dimension), np.float32)
    for vectors, block_classes in iter_blocks():
        distinct_classes, starts = np.unique(block_classes, return_index=True)
        centroids[distinct_classes] += np.add.reduceat(vectors, starts, dtype=np.float64)
    mean = centroids.sum(axis=0, dtype=np.float64) / len(rows)
    centroids /= class_sizes[:, None]
    within_scatter = np.zeros((dimension, dimension))
    for vectors, block_classes in iter_blocks():
        vectors -= centroids[block_classes]
        within_scatter += vectors.T @ vectors
    centroids -= mean
    centroids *= np.sqrt(class_sizes)[:, None]
    return mean, within_scatter, within_scatter + centroids.T @ centroids


def _decompose(scatter: Doubles) -> tuple[Doubles, Doubles]:
    """Return a scatter matrix's eigenvalues, descending and scaled to mean 1, and eigenvectors as columns."""
    variances, axes = np.linalg.eigh(scatter)
    variances = np.maximum(variances[::-1], 0)
    return variances / (variances.mean() or 1), axes[:, ::-1]


@simd_kernel
def _whiten_rows(matrix: Floats, offset: Floats, vectors: Floats, out: Floats) -> None:
    for row in range(len(vectors)):
        vector, whitened = vectors[row], out[row]
        scale = _compute_inverse_norm(vector)
        for axis in range(len(matrix)):
            weights, total = matrix[axis], np.float32(0)
            for i in range(len(vector)):
                total += weights[i] * vector[i]
            whitened[axis] = scale * total - offset[axis]
        whitened[0] += np.float32(1e-15)  # This gives the mean itself a direction.
        scale = _compute_inverse_norm(whitened)
        for axis in range(len(whitened)):
            whitened[axis] *= scale


@inline_kernel
def _compute_inverse_norm(vector: Floats) -> np.float32:
    total = np.float32(0)
    for i in range(len(vector)):
        total += vector[i] * vector[i]
    return np.float32(1) / max(np.sqrt(total), np.float32(1e-30))
