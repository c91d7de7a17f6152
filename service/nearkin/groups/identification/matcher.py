"""Finding the identities nearest to a query, and its distance to each.

The distance to an identity is the squared Euclidean distance to a weighted mean of its items nearest to the
query, under every metric. For unit vectors it gives the same order as the cosine.
"""

from typing import NamedTuple

import numpy as np

from nearkin.compute.ragged import ENTRY, Entries, set_entry
from nearkin.compute.top_k import insert_sorted
from nearkin.compute.vector_store import VectorStore, compute_entries, compute_raw_distance, get_vector
from nearkin.core import Doubles, Floats, Rows
from nearkin.groups.identification.enrolment import NOT_ENROLLED, REPRESENTATIVE_COUNT, Enrolment
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset
from nearkin.kernels import kernel, no_alloc_kernel, simd_kernel
from nearkin.rerank.reciprocal.neighbourhoods import MIN_SEARCH_DEPTH

ITEMS_PER_IDENTITY = 4
"""The number of an identity's nearest items in its mean. Each weighs half as much as the previous one."""

_MIN_DEPTH, _MAX_DEPTH = 32, 96
_DEPTH_FACTOR = 5
"""The search depth as a multiple of the median identity size, so that it reaches several identities."""
_MAX_SKIPPED_ROWS, _MAX_SKIPPED_FRACTION = 1024, 1 / 64
"""An excluded identity is skipped by a deeper search, or by a mask if its size exceeds both limits."""


class Matches(NamedTuple):
    """The candidates of some queries, in the order of their nearest items."""

    codes: Rows
    """(queries, candidates), padded with −1."""
    distances: Doubles
    """(queries, candidates), padded with infinity."""
    items: Entries
    """(queries, candidates, ITEMS_PER_IDENTITY): rows and raw distances, nearest first, padded with −1."""


class Matcher:
    """Matches queries against the identities of an enrolment."""

    def __init__(self, vectors: VectorStore, index: NeighbourIndex, enrolment: Enrolment) -> None:
        self.vectors, self.index, self.enrolment = vectors, index, enrolment
        self._depth = min(max(_DEPTH_FACTOR * enrolment.median_size, _MIN_DEPTH), _MAX_DEPTH)

    def estimate_cost(self, candidate_count: int) -> float:
        """Return about how many vectors `match` reads for one query, at most."""
        cost = self.index.estimate_cost(MIN_SEARCH_DEPTH, self.enrolment.enrolled_subset)
        return cost + self.index.estimate_cost(candidate_count, self.enrolment.representative_subset)

    def match(self, queries: Floats, candidate_count: int, excluded_rows: Rows) -> Matches:
        """Find candidates for each of `queries`, without the rows in its row of `excluded_rows`."""
        excluded_count = excluded_rows.shape[1]
        k = MIN_SEARCH_DEPTH + max(excluded_count - 1, 0)
        extra = self._depth + excluded_count - k
        nearest = self.index.search(queries, k, extra, self.enrolment.enrolled_subset)
        excluded_codes = np.full(len(queries), NOT_ENROLLED, np.int32)
        return self._collect_matches(queries, nearest, candidate_count, excluded_rows, excluded_codes)

    def match_as_impostors(self, queries: Floats, candidate_count: int, excluded_codes: Rows) -> Matches:
        """Find candidates for each of `queries`, as if its identity in `excluded_codes` were not enrolled."""
        enrolment, extra = self.enrolment, self._depth - MIN_SEARCH_DEPTH
        sizes = enrolment.sizes[excluded_codes]
        is_masked = sizes > max(_MAX_SKIPPED_ROWS, _MAX_SKIPPED_FRACTION * len(enrolment.codes))
        nearest = np.empty((len(queries), self._depth), ENTRY)
        for code in np.unique(excluded_codes[is_masked]):
            subset = RowSubset((enrolment.codes >= 0) & (enrolment.codes != code))
            is_selected = excluded_codes == code
            nearest[is_selected] = self.index.search(queries[is_selected], MIN_SEARCH_DEPTH, extra, subset)
        skipped_counts = 1 << np.ceil(np.log2(sizes)).astype(np.int64)
        for skipped_count in np.unique(skipped_counts[~is_masked]).tolist():
            is_selected = ~is_masked & (skipped_counts == skipped_count)
            k = MIN_SEARCH_DEPTH + skipped_count
            table = self.index.search(queries[is_selected], k, extra, enrolment.enrolled_subset)
            is_excluded = enrolment.codes[table["row"]] == excluded_codes[is_selected, None]
            order = np.argsort(is_excluded & (table["row"] >= 0), axis=1, kind="stable")[:, : self._depth]
            nearest[is_selected] = np.take_along_axis(table, order, axis=1)
        no_rows = np.empty((len(queries), 0), np.int32)
        return self._collect_matches(queries, nearest, candidate_count, no_rows, excluded_codes)

    def compute_genuine_distances(self, rows: Rows) -> Doubles:
        """Return the distance from each of `rows` to the other representatives of its identity.

        Representatives are spread over an identity, so a row is not just compared with the next video frame.
        """
        queries, no_codes = self.vectors.get_vectors(rows), np.full(len(rows), NOT_ENROLLED, np.int32)
        first, second = self.enrolment.representatives[self.enrolment.codes[rows], :2].T
        # One other row names the identity, and the kernel adds the remaining representatives.
        other_rows = np.where(first == rows, second, first)[:, None]
        nearest = np.stack(
            [compute_entries(self.vectors, *pair) for pair in zip(queries, other_rows, strict=True)]
        )
        return self._run_kernel(queries, nearest, 1, rows[:, None].copy(), no_codes)[0].distances[:, 0]

    def _collect_matches(
        self, queries: Floats, nearest: Entries, count: int, excluded_rows: Rows, excluded_codes: Rows
    ) -> Matches:
        """Match from `nearest`, and from the nearest representatives where that has too few identities."""
        matches, min_count = self._run_kernel(queries, nearest, count, excluded_rows, excluded_codes)
        expected_count = min(count, self.enrolment.identity_count - int(excluded_codes[0] >= 0))
        if min_count >= expected_count:
            return matches
        is_short = matches.codes[:, expected_count - 1] < 0
        queries, excluded_rows = queries[is_short], excluded_rows[is_short]
        depth = REPRESENTATIVE_COUNT * (count + 1) + excluded_rows.shape[1]
        further = self.index.search(queries, count, depth - count, self.enrolment.representative_subset)
        nearest = np.concatenate([nearest[is_short], further], axis=1)
        completed, _ = self._run_kernel(queries, nearest, count, excluded_rows, excluded_codes[is_short])
        matches.codes[is_short], matches.distances[is_short], matches.items[is_short] = completed
        return matches

    def _run_kernel(
        self, queries: Floats, nearest: Entries, count: int, excluded_rows: Rows, excluded_codes: Rows
    ) -> tuple[Matches, int]:
        identities = self.enrolment.codes, self.enrolment.representatives
        codes, distances, items, min_count = _match_identities(
            self.vectors, *identities, queries, nearest, count, excluded_rows, excluded_codes
        )
        return Matches(codes, distances, items), min_count


@kernel
def _match_identities(
    vectors: VectorStore,
    row_codes: Rows,
    representatives: Rows,
    queries: Floats,
    nearest: Entries,
    candidate_count: int,
    excluded_rows: Rows,
    excluded_codes: Rows,
) -> tuple[Rows, Doubles, Entries, int]:
    """Return the fields of `Matches`, and the lowest number of candidates of any query."""
    codes = np.full((len(queries), candidate_count), -1, np.int32)
    distances = np.full((len(queries), candidate_count), np.inf)
    items = np.empty((len(queries), candidate_count, ITEMS_PER_IDENTITY), ENTRY)
    mean = np.empty(queries.shape[1], np.float32)
    min_count = candidate_count
    for i in range(len(queries)):
        count = _group_by_identity(
            nearest[i], row_codes, excluded_rows[i], excluded_codes[i], codes[i], items[i]
        )
        for j in range(count):
            if items[i, j, -1].row < 0:
                _add_items(vectors, queries[i], representatives[codes[i, j]], excluded_rows[i], items[i, j])
            distances[i, j] = _compute_identity_distance(vectors, queries[i], items[i, j], mean)
        min_count = min(min_count, count)
    return codes, distances, items, min_count


@no_alloc_kernel
def _group_by_identity(
    nearest: Entries, row_codes: Rows, excluded_rows: Rows, excluded_code: int, codes: Rows, items: Entries
) -> int:
    """Fill `codes` with the first identities in `nearest`, and `items` with their rows. Return the count."""
    for candidate in range(len(items)):
        for rank in range(ITEMS_PER_IDENTITY):
            set_entry(items[candidate], rank, -1, np.inf)
    count = 0
    for entry in nearest:
        if entry.row < 0 or row_codes[entry.row] == excluded_code:
            continue
        candidate = 0
        while candidate < count and codes[candidate] != row_codes[entry.row]:
            candidate += 1
        if candidate < len(codes) and _is_new_row(entry.row, excluded_rows, items[candidate]):
            codes[candidate] = row_codes[entry.row]
            insert_sorted(items[candidate], ITEMS_PER_IDENTITY, entry.row, entry.value)
            count = max(count, candidate + 1)
    return count


@no_alloc_kernel
def _add_items(vectors: VectorStore, query: Floats, rows: Rows, excluded_rows: Rows, items: Entries) -> None:
    """Insert `rows` into `items`, which keeps the nearest."""
    for row in rows:
        if row >= 0 and _is_new_row(row, excluded_rows, items):
            insert_sorted(
                items,
                ITEMS_PER_IDENTITY,
                row,
                compute_raw_distance(query, get_vector(vectors, row), vectors.is_l2),
            )


@no_alloc_kernel
def _is_new_row(row: int, excluded_rows: Rows, items: Entries) -> bool:
    is_known = False
    for excluded_row in excluded_rows:
        is_known |= excluded_row == row
    for item in items:
        is_known |= item.row == row
    return not is_known


@simd_kernel
def _compute_identity_distance(vectors: VectorStore, query: Floats, items: Entries, mean: Floats) -> float:
    """Return |query − Σ w·item|² / (1 + Σ w²), where the weights w halve and sum to 1.

    A new view of an identity lies (1 + Σ w²) variances from such a mean, so the divisor makes identities of
    one item and of many comparable. The result is at most the distance to the nearest item, which makes a
    copy of an enrolled image a perfect match.
    """
    count = 0
    while count < len(items) and items[count].row >= 0:
        count += 1
    for axis in range(len(mean)):
        mean[axis] = 0
    weight, squared_weight_sum = np.float32(0.5 / (1 - 0.5**count)), 0.0
    for rank in range(count):
        vector = get_vector(vectors, items[rank].row)
        for axis in range(len(mean)):
            mean[axis] += weight * vector[axis]
        squared_weight_sum += float(weight * weight)
        weight *= np.float32(0.5)
    mean_distance = float(compute_raw_distance(query, mean, True)) / (1 + squared_weight_sum)
    return min(mean_distance, float(compute_raw_distance(query, get_vector(vectors, items[0].row), True)))
