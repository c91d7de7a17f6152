"""k-means partitions, from which the k-NN graph of a large gallery and its IVF index are built.

The matrix products use NumPy: the OpenBLAS in the FAISS wheel is several times slower on recent processors.
"""

from dataclasses import dataclass

import numpy as np

from nearkin.compute.parallel import map_in_threads, split_for_threads, split_range
from nearkin.compute.ragged import Entries
from nearkin.compute.top_k import create_heaps, drain_heaps, push_block_rows
from nearkin.compute.vector_store import VectorStore, compute_raw_distances, normalize_rows
from nearkin.core import Floats, Offsets, Rows
from nearkin.index.flat import EXTRA_CANDIDATES, rescore_candidates
from nearkin.kernels import no_alloc_kernel

_ITERATIONS = 6
_TRAINING_ROWS_PER_CENTROID = 32


def choose_partition_count(row_count: int) -> int:
    """Return the number of partitions for `row_count` rows: 4 √n, with at least 32 rows in each."""
    return max(1, min(int(4 * row_count**0.5), row_count // 32))


def train_centroids(vector_store: VectorStore, rows: Rows, centroid_count: int) -> Floats:
    """Run k-means on a seeded sample of `rows`. For dot products, the centroids are normalized."""
    rng = np.random.default_rng(0)
    sample = rng.choice(rows, min(len(rows), centroid_count * _TRAINING_ROWS_PER_CENTROID), replace=False)
    points = vector_store.get_vectors(np.sort(sample))
    point_store = vector_store.with_vectors(points)
    means: Floats = points[rng.choice(len(points), centroid_count, replace=False)]
    for _ in range(_ITERATIONS):
        centroids = means if vector_store.is_l2 else normalize_rows(means)
        assignments = find_nearest_centroids(point_store, centroids, 1, slice(0, len(points))).reshape(-1)
        sums = np.zeros_like(means)
        _sum_by_partition(points, assignments, sums)
        sizes = np.bincount(assignments, minlength=centroid_count)
        means = sums / np.maximum(sizes, 1).astype(np.float32)[:, None]
        # A partition of at most two points wastes a list, so its centroid restarts at a random point.
        is_small = sizes <= 2
        means[is_small] = points[rng.choice(len(points), np.count_nonzero(is_small), replace=False)]
    return means if vector_store.is_l2 else normalize_rows(means)


def find_nearest_centroids(vector_store: VectorStore, centroids: Floats, k: int, row_range: slice) -> Rows:
    """Return the indices of the k nearest `centroids` of each row in `row_range`, nearest first."""
    nearest = np.empty((row_range.stop - row_range.start, k), np.int32)
    centroid_indices = np.arange(len(centroids), dtype=np.int32)

    def fill_chunk(chunk: slice) -> None:
        vectors = vector_store.get_vectors(slice(row_range.start + chunk.start, row_range.start + chunk.stop))
        distances = compute_raw_distances(vectors, centroids, vector_store.is_l2)
        heaps = create_heaps(len(vectors), k)
        push_block_rows(distances, np.arange(len(vectors), dtype=np.int32), centroid_indices, heaps)
        nearest[chunk] = drain_heaps(heaps)["row"]

    map_in_threads(fill_chunk, split_for_threads(len(nearest), 1024))
    return nearest


@dataclass(frozen=True)
class Partitions:
    """Rows, grouped by their nearest centroid."""

    centroids: Floats
    assignments: Rows
    """The partition of each row."""
    members: Rows
    """All rows, sorted by partition."""
    offsets: Offsets

    @classmethod
    def from_assignments(cls, centroids: Floats, assignments: Rows) -> Partitions:
        """Group rows by `assignments`."""
        offsets = np.concatenate([[0], np.bincount(assignments, minlength=len(centroids)).cumsum()])
        return cls(centroids, assignments, np.argsort(assignments, kind="stable").astype(np.int32), offsets)

    def get_members(self, partition: int) -> Rows:
        """Return the rows of `partition`, in ascending order."""
        return self.members[self.offsets[partition] : self.offsets[partition + 1]]

    def find_neighbours(self, vector_store: VectorStore, rows: Rows, probes: Rows, k: int) -> Entries:
        """Return the k nearest of each of `rows` within its partitions `probes`."""
        queries, heaps = vector_store.get_vectors(rows), create_heaps(len(rows), k + EXTRA_CANDIDATES)
        # Each row's own partition is searched first, so that its heap starts with a tight bound.
        for partitions in (probes[:, :1], probes[:, 1:]):
            visits = Partitions.from_assignments(self.centroids, partitions.reshape(-1))
            for partition in np.flatnonzero(np.diff(visits.offsets) * np.diff(self.offsets)).tolist():
                query_indices = visits.get_members(partition) // partitions.shape[1]
                members = self.get_members(partition)
                for member_chunk in split_range(len(members), 4096):
                    member_rows = members[member_chunk].copy()
                    vectors = vector_store.get_vectors(member_rows)
                    for start in range(0, len(query_indices), 1024):
                        batch = query_indices[start : start + 1024]
                        distances = compute_raw_distances(
                            queries.take(batch, axis=0), vectors, vector_store.is_l2
                        )
                        push_block_rows(distances, batch, member_rows, heaps)
        return rescore_candidates(vector_store, queries, drain_heaps(heaps)["row"], k)


@no_alloc_kernel
def _sum_by_partition(points: Floats, assignments: Rows, sums: Floats) -> None:
    for i in range(len(points)):
        point, total = points[i], sums[assignments[i]]
        for j in range(len(point)):
            total[j] += point[j]
