"""The ground-truth table that every reader returns, before it is matched to a gallery."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from nearkin.core import Mask, Offsets
from nearkin.evaluation.metrics import Integers, compute_offsets
from nearkin.evaluation.protocols import ProtocolName

type Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

JUNK_IDENTITY = "-1"
"""The identity whose items are removed from every ranking, under the protocols that use cameras."""
IGNORED_SUBSET = "ignored"
"""The subset whose queries are not ranked."""


@dataclass(frozen=True)
class Judgments:
    """The graded items of each query: `items[offsets[q]:offsets[q + 1]]` are rows of the ground truth."""

    offsets: Offsets
    items: Integers
    grades: Integers
    query_ids: Sequence[str] | None = None
    query_aliases: Sequence[str] | None = None
    """Other ids by which query files and rankings may name the queries."""
    image_ids: Sequence[str] | None = None
    """The id of each query's image, where that differs from the query's id."""
    image_items: Integers | None = None
    """The row of the ground truth that is each query's image, where the file states it."""
    boxes: Sequence[Box | None] | None = None
    """The region of its image that each query is."""
    subsets: Sequence[str] | None = None
    """The report subset of each query, such as `public`, or IGNORED_SUBSET."""
    omits_distractor_queries: bool = False
    """Whether a query that is not listed has no positives. Otherwise it is not evaluated."""

    def __len__(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class GroundTruth:
    """A table with one row for each item. An empty string is a missing value.

    A query's positives are the rows with its label or, where there are `judgments`, the rows listed there.
    """

    source: str
    """The name of the file, for error messages."""
    protocol: ProtocolName
    id_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns that may hold the items' ids, the most likely first."""
    positions: Integers | None = None
    """The gallery position of each row, where the file states an order. Negative for a row outside it."""
    labels: Sequence[str] = ()
    label_column: str | None = None
    """Where the labels come from, for the report. None if there are none."""
    has_identities: bool = False
    """Whether the labels name individuals rather than classes."""
    cameras: Sequence[str] | None = None
    fields: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns that define splits and views."""
    junk: Mask | None = None
    """The rows that are removed from every ranking. The gallery need not have them."""
    judgments: Judgments | None = None
    min_coverage: float = 0.0
    """The fraction of the gallery that the table must list, unless `--unlisted` is given."""

    @classmethod
    def from_grades(
        cls, source: str, protocol: ProtocolName, grades: Mapping[str, Mapping[str, int]], **details: Any
    ) -> Self:
        """Create ground truth from `grades[query_id][item_id]`. `details` are fields of `Judgments`."""
        rows: dict[str, int] = {}
        items = [rows.setdefault(id, len(rows)) for query_grades in grades.values() for id in query_grades]
        values = [grade for query_grades in grades.values() for grade in query_grades.values()]
        offsets = compute_offsets([len(query_grades) for query_grades in grades.values()])
        arrays = np.array(items, np.int64), np.array(values, np.int64)
        return cls(
            source, protocol, {"id": [*rows]}, judgments=Judgments(offsets, *arrays, [*grades], **details)
        )

    def __len__(self) -> int:
        return len(self.labels) or len(self.ids if self.positions is None else self.positions)

    @property
    def ids(self) -> Sequence[str]:
        """The first of the id columns. Empty if there is none."""
        return next(iter(self.id_columns.values()), ())

    @property
    def junk_mask(self) -> Mask:
        """`junk`, or a mask without any."""
        return np.zeros(len(self), bool) if self.junk is None else self.junk

    @property
    def gallery_ids(self) -> list[str]:
        """The ids of the whole gallery in its order, where the file states them. Otherwise empty."""
        if self.positions is None or not self.ids:
            return []
        return select_texts(self.ids, np.flatnonzero(self.positions >= 0).tolist())

    def select_rows(self, rows: Iterable[int]) -> Self:
        """Return the labels, cameras and fields of `rows`. The row −1 has missing values."""
        rows = list(rows)
        return replace(
            self,
            id_columns={},
            labels=select_texts(self.labels, rows),
            cameras=self.cameras and select_texts(self.cameras, rows),
            fields={name: select_texts(values, rows) for name, values in self.fields.items()},
        )


def select_texts(texts: Sequence[str], indexes: Iterable[int]) -> list[str]:
    """Return the text at each index, and an empty string for the index −1."""
    return [texts[index] if index >= 0 else "" for index in indexes]


def find_bijection(keys: Sequence[str], values: Sequence[str]) -> dict[str, str] | None:
    """Map each key to its value if both columns group the rows identically, ignoring missing values."""
    pairs = {(key, value) for key, value in zip(keys, values, strict=True) if key and value}
    mapping = dict(pairs)
    return mapping if pairs and len(pairs) == len(mapping) == len(set(mapping.values())) else None
