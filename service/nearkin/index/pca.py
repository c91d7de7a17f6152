"""Principal component analysis.

Learned embeddings vary along far fewer axes than they have dimensions. Building the k-NN graph and searching
the HNSW index both take time in proportion to the dimensions, so both work in a projection where they can.
"""

from dataclasses import dataclass

import numpy as np

from nearkin.compute.parallel import limit_blas_threads
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats

_SAMPLE_SIZE = 8192
_POWER_ITERATIONS = 3


@dataclass(frozen=True)
class Projection:
    """An orthogonal projection: an origin `centre`, and (dimension, axis count) orthonormal `axes`."""

    centre: Floats
    axes: Floats

    def transform(self, vectors: Floats) -> Floats:
        """Return the coordinates of `vectors` along the axes."""
        return (vectors - self.centre) @ self.axes

    def reverse_transform(self, coordinates: Floats) -> Floats:
        """Return the vectors in the subspace that have these `coordinates`."""
        return coordinates @ self.axes.T + self.centre

    def truncate_axes(self, axis_count: int) -> Projection:
        """Return the projection onto the first `axis_count` axes."""
        return Projection(self.centre, self.axes[:, :axis_count].copy())


def fit_projection(vector_store: VectorStore, axis_count: int, is_centred: bool) -> Projection:
    """Find the first principal axes of a seeded sample, by subspace iteration, which suits any dimension.

    Centring preserves Euclidean distances, but not dot products.
    """
    rng, row_count = np.random.default_rng(0), vector_store.row_count
    rows = rng.choice(row_count, min(row_count, _SAMPLE_SIZE), replace=False)
    points = vector_store.get_vectors(np.sort(rows).astype(np.int32))
    centre = points.mean(axis=0) if is_centred else np.zeros(vector_store.dimension, np.float32)
    points -= centre
    points /= np.abs(points).max() or 1
    axes = rng.standard_normal((vector_store.dimension, axis_count), np.float32)
    # These products are too small to gain from BLAS threads.
    with limit_blas_threads():
        for _ in range(_POWER_ITERATIONS):
            axes = np.linalg.qr(points.T @ (points @ axes))[0]
        coordinates = points @ axes
        rotation = np.linalg.eigh(coordinates.T @ coordinates)[1][:, ::-1]
        return Projection(centre, axes @ rotation)
