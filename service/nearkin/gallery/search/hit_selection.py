"""Which hits of a ranking a search returns: a page, under a filter, a distance limit and `group_by`."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from nearkin.core import Mask, Rows
from nearkin.gallery.catalogue import FieldCodes
from nearkin.index.neighbour_index import RowSubset
from nearkin.rerank.selection import TIERS, HitTable


@dataclass(frozen=True, slots=True)
class Grouping:
    """The group of each row, and how many hits a group may have."""

    field_codes: FieldCodes
    group_size: int
    exclude_own_group: bool = False

    def select_hits(
        self,
        find_best: Callable[[int, RowSubset | None], HitTable],
        hit_count: int,
        subset: RowSubset | None,
        query_rows: Rows,
    ) -> HitTable:
        """Return one query's first `hit_count` hits in `subset`, with at most `group_size` per group.

        `find_best(n, subset)` returns the query's best n hits, and `query_rows` are the items that the query
        is made of. Each round searches only the groups that are not full, so a huge group costs one more
        round and not a deep search. The rounds do not depend on `hit_count`, so pages are consistent.
        """
        sizes: Counter[int] = Counter()
        if self.exclude_own_group:
            own_codes = {code for row in query_rows.tolist() for code in self.field_codes.get_row_codes(row)}
            sizes.update(dict.fromkeys(own_codes, self.group_size))
        accepted: list[HitTable] = []
        while True:
            requested_count = max(TIERS[1], 4 * sum(map(len, accepted)))
            hits = find_best(requested_count, subset)
            hits, indexes = hits[hits["row"] >= 0], []
            for index, row in enumerate(hits["row"].tolist()):
                codes = self.field_codes.get_row_codes(row)
                if all(sizes[code] < self.group_size for code in codes):
                    indexes.append(index)
                    sizes.update(codes)
            accepted.append(hits[indexes])
            if sum(map(len, accepted)) >= hit_count or len(hits) < requested_count:
                return np.concatenate(accepted)[:hit_count]
            mask = self._mask_out_groups({code for code, size in sizes.items() if size == self.group_size})
            mask[hits["row"]] = False
            subset = RowSubset(mask & subset.mask if subset else mask)

    def _mask_out_groups(self, codes: Collection[int]) -> Mask:
        """Return the mask of the rows that have none of `codes`."""
        mask = ~np.isin(self.field_codes.codes, list(codes))
        for row, row_codes in self.field_codes.multi_value_codes.items():
            mask[row] = not any(code in codes for code in row_codes)
        return mask


@dataclass(frozen=True, slots=True)
class Selection:
    """Which hits of a query's ranking a search returns."""

    start: int
    stop: int
    subset: RowSubset | None = None
    max_distance: float = math.inf
    grouping: Grouping | None = None
    exact_ranks: bool = False
    """Whether to scan for the `original_rank` of hits whose rank the index search does not give."""
