"""Matrices of row numbers: the lists that a search returned, or the true neighbours of each query."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nearkin.core import Layout, Rows
from nearkin.errors import InputError

PADDING = -1
"""FAISS fills a short list with this."""


@dataclass(frozen=True)
class RankMatrix:
    """Ranked lists of row numbers, before it is known which axis holds a list and where the numbers start."""

    source: str
    matrix: Rows
    default_count_from: int | None = 0
    """The first row number where the values do not show it. None if the format has no convention."""

    def to_lists(
        self, layout: Layout | None, count_from: int | None, query_count: int | None, item_count: int
    ) -> Rows:
        """Return one zero-based list in each row. `layout` and `count_from` are what the user states."""
        lists = self.matrix if (layout or self._infer_layout(query_count)) == "rows" else self.matrix.T
        has_zero = bool((lists == 0).any())
        if count_from and has_zero:
            raise InputError(f"{self.source} holds the row number 0; leave out --count-from 1")
        if count_from is None and not has_zero:
            count_from = 1 if lists.max() in (item_count, lists.shape[1]) else self.default_count_from
            if count_from is None:
                raise InputError(
                    f"the row numbers in {self.source} may start at 0 or at 1; say which with --count-from"
                )
        return np.where(lists == PADDING, PADDING, lists - (count_from or 0))

    def _infer_layout(self, query_count: int | None) -> Layout:
        height, width = self.matrix.shape
        if (height == query_count) != (width == query_count):
            return "rows" if height == query_count else "columns"
        rows_repeat = has_repeated_entries(self.matrix)
        if rows_repeat != has_repeated_entries(self.matrix.T):
            return "columns" if rows_repeat else "rows"
        raise InputError(
            f"{self.source} may be {height:,} lists of {width:,} items or the reverse; "
            "give --layout rows for the first, or --layout columns"
        )


def validate_row_numbers(matrix: NDArray[np.number], source: str) -> Rows:
    """Return `matrix` as int32, or reject it unless it holds row numbers."""
    if not matrix.size or matrix.ndim != 2 or matrix.dtype.kind not in "fiu":
        raise InputError(f"{source} holds no matrix of numbers; give one list of row numbers for each query")
    is_valid = (matrix >= PADDING) & (matrix < np.iinfo(np.int32).max)
    if matrix.dtype.kind == "f":
        is_valid &= matrix == np.floor(matrix)
    if not is_valid.all():
        raise InputError(
            f"{source} holds {matrix[~is_valid][0]:.6g}, which is no row number; give the rows of each "
            "query's items, best first, such as numpy.argsort returns for a matrix of distances"
        )
    return matrix.astype(np.int32)


def has_repeated_entries(lists: Rows) -> bool:
    """Return whether any row of `lists` holds a number twice, which a ranked list never does."""
    ordered = np.sort(lists, axis=1)
    return bool(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != PADDING)).any())
