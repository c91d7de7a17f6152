"""The interface of every nearest-neighbour index, and the row subsets that restrict a search."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from nearkin.compute.box import Box
from nearkin.compute.ragged import Entries, as_readonly
from nearkin.core import Floats, Mask, Rows

NO_MASK: Mask = as_readonly(np.empty(0, np.bool_))
"""The empty mask, which tells a kernel that every row matches."""


class RowSubset:
    """The rows that a search may return."""

    def __init__(self, mask: Mask) -> None:
        self.mask = as_readonly(mask)
        self._slices: dict[tuple[int, int], RowSubset] = {}

    @cached_property
    def rows(self) -> Rows:
        """The rows, in ascending order."""
        return np.flatnonzero(self.mask).astype(np.int32)

    @cached_property
    def count(self) -> int:
        """The number of rows."""
        return int(np.count_nonzero(self.mask))

    def slice_rows(self, row_range: slice) -> RowSubset:
        """Return the rows in `row_range`, numbered from its start."""
        if row_range.start == 0 and row_range.stop == len(self.mask):
            return self
        key = row_range.start, row_range.stop
        if key not in self._slices:
            self._slices[key] = RowSubset(self.mask[row_range])
        return self._slices[key]

    def count_in_range(self, row_range: slice) -> int:
        """Return the number of rows in `row_range`."""
        return self.slice_rows(row_range).count

    def get_rows_in_range(self, row_range: slice) -> Rows:
        """Return the rows in `row_range`, in ascending order."""
        start: int = row_range.start
        return self.slice_rows(row_range).rows + start


class NeighbourIndex(ABC):
    """Finds the rows that are nearest to queries: the first stage of a search."""

    @property
    def is_exact(self) -> bool:
        """Whether every search is an exact scan."""
        return False

    @abstractmethod
    def search(
        self, queries: Floats, k: int, extra: int = 0, subset: RowSubset | None = None, exact: bool = False
    ) -> Entries:
        """Return a (queries, k + extra) table of rows and their exact raw distances.

        A query's entries are sorted by distance and then by row, and padded with row −1. They do not depend
        on the other queries of the batch. The first k have the calibrated recall, and the `extra` ones are
        the next best candidates of the same search. With `exact`, all are the true nearest.
        """

    @abstractmethod
    def estimate_cost(self, k: int, subset: RowSubset | None = None, exact: bool = False) -> float:
        """Estimate the cost of one query, in exact distances. It is infinite if a search uses the network."""

    def get_kernel_plan(self, k: int, extra: int = 0, subset: RowSubset | None = None) -> Box | None:
        """Return the boxed plan with which a kernel can run `search` through `beam_search.search_graph`.

        Return None if this index can be searched only from Python.
        """
        return None


def strip_padding(entries: Entries) -> Entries:
    """Return one query's `entries` without their padding."""
    if not len(entries) or entries[-1]["row"] >= 0:
        return entries
    return entries[: np.count_nonzero(entries["row"] >= 0)]


def compute_recall(table: Entries, true_table: Entries) -> float:
    """Return the fraction of `true_table` that `table` contains. A tie with the last true entry counts."""
    is_expected = true_table["row"] >= 0
    max_distances = np.where(is_expected, true_table["value"], -np.inf).max(axis=1, keepdims=True)
    found_count = np.count_nonzero(table["value"][:, : true_table.shape[1]] <= max_distances)
    return int(found_count) / max(int(is_expected.sum()), 1)
