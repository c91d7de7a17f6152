"""Which rows are enrolled under which identity."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin.compute.ragged import as_readonly
from nearkin.core import Offsets, Rows
from nearkin.index.neighbour_index import RowSubset

NOT_ENROLLED = -1
REPRESENTATIVE_COUNT = 8
"""The maximum number of rows that represent one identity. It bounds the work for an identity of any size."""


@dataclass(frozen=True)
class Enrolment:
    """The enrolled rows of one snapshot. An identity is known by its code, a small integer."""

    codes: Rows
    """(rows,): each row's identity, or NOT_ENROLLED."""
    sizes: Offsets
    """(codes,): each identity's row count, which is 0 for an unused code."""
    representatives: Rows
    """(codes, REPRESENTATIVE_COUNT): rows spread evenly over each identity's rows, padded with −1."""
    identity_count: int
    enrolled_subset: RowSubset | None
    """The enrolled rows, or None if all rows are enrolled."""
    representative_subset: RowSubset

    @classmethod
    def from_codes(cls, codes: Rows, subset: RowSubset | None) -> Self:
        """Enrol the rows of `subset` that have a code."""
        codes = np.array(codes, np.int32)
        if subset is not None:
            codes[~subset.mask] = NOT_ENROLLED
        is_enrolled = codes >= 0
        sizes = np.bincount(codes[is_enrolled])
        representatives = _choose_representatives(codes, sizes)
        is_representative = np.zeros(len(codes), np.bool_)
        is_representative[representatives[representatives >= 0]] = True
        return cls(
            as_readonly(codes),
            sizes,
            as_readonly(representatives),
            int(np.count_nonzero(sizes)),
            None if is_enrolled.all() else RowSubset(is_enrolled),
            RowSubset(is_representative),
        )

    @property
    def median_size(self) -> int:
        """The median row count of an identity."""
        return int(np.median(self.sizes[self.sizes > 0])) if self.identity_count else 0


def _choose_representatives(codes: Rows, sizes: Offsets) -> Rows:
    """Split each identity's rows into REPRESENTATIVE_COUNT runs, and return the last row of each run."""
    rows = np.flatnonzero(codes >= 0)
    rows_by_code = np.append(rows[np.argsort(codes[rows], kind="stable")], -1).astype(np.int32)
    sizes, runs = sizes[:, None], np.arange(1, REPRESENTATIVE_COUNT + 1)
    run_ends = np.cumsum(sizes)[:, None] - sizes + runs * sizes // np.clip(sizes, 1, REPRESENTATIVE_COUNT)
    return rows_by_code[np.where(runs <= sizes, run_ends - 1, -1)]
