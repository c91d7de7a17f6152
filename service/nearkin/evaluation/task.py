"""Ground truth in terms of one gallery's rows: the queries to rank, and the judged rows of each."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from nearkin.core import Mask, Metadata, Offsets, Rows
from nearkin.evaluation.id_resolution import ABSENT
from nearkin.evaluation.metrics import Integers, compute_offsets, get_local_indexes, get_segment_ids
from nearkin.evaluation.protocols import EASY, JUNK, EvaluationProtocol


@dataclass(frozen=True)
class ProvidedQueries:
    """The queries that come with vectors or with ranked lists."""

    count: int
    ids: Sequence[str] | None = None
    metadata: Sequence[Metadata] | None = None
    copy_rows: Rows | None = None
    """The gallery row that each query is a copy of, or ABSENT. None if the queries are other items."""


@dataclass(frozen=True)
class Targets:
    """The judged rows of some queries, as a ragged array. A positive that the gallery lacks is ABSENT."""

    offsets: Offsets
    rows: Rows
    grades: Integers


@dataclass(frozen=True)
class TargetLists:
    """Targets as lists that queries may share.

    The targets of a class grow with the square of its size, so they are expanded one chunk at a time.
    """

    query_lists: Integers
    """The index of each query's list. Under labels, that is its class."""
    lists: Targets
    query_cameras: Integers | None = None
    item_cameras: Integers | None = None
    """For each entry of `lists`. An entry with the query's camera is junk for that query."""

    @cached_property
    def offsets(self) -> Offsets:
        """Where each query's targets start, and where the last end."""
        return compute_offsets(np.diff(self.lists.offsets)[self.query_lists])

    def get_chunk(self, start: int, stop: int) -> Targets:
        """Return the targets of the queries from `start` to `stop`."""
        offsets = self.offsets[start : stop + 1] - self.offsets[start]
        sizes = np.diff(offsets)
        entries = np.repeat(self.lists.offsets[self.query_lists[start:stop]], sizes) + get_local_indexes(
            offsets
        )
        grades = self.lists.grades[entries]
        if self.query_cameras is not None and self.item_cameras is not None:
            grades[self.item_cameras[entries] == np.repeat(self.query_cameras[start:stop], sizes)] = JUNK
        return Targets(offsets, self.lists.rows[entries], grades)


@dataclass(frozen=True)
class Task:
    """The queries to rank, and what to look for in each ranking."""

    protocol: EvaluationProtocol
    targets: TargetLists
    query_ids: Sequence[str]
    sources: Rows
    """Each query's index among those provided, or its gallery row. ABSENT for a query without a ranking."""
    sources_are_rows: bool
    hidden: Mask
    """The rows that every ranking leaves out, though re-ranking may use them."""
    excluded: Mask
    """The rows that take no part at all, such as a training split."""
    subsets: Sequence[str] | None = None
    """The report subset of each query."""
    cameras: Sequence[str] | None = None
    """The camera of each query, as the ground truth spells it."""
    views: Sequence[Rows] | None = None
    """The sources of all the views of each query, its own first."""
    missing_count: int = 0
    """The number of positives that the gallery lacks."""
    label_column: str | None = None
    notes: list[str] = field(default_factory=list)

    def select_queries(self, indexes: Integers) -> Self:
        """Return the task of only the queries at `indexes`."""

        def select[T](values: Sequence[T] | None) -> list[T] | None:
            return None if values is None else [values[index] for index in indexes.tolist()]

        cameras = self.targets.query_cameras
        return replace(
            self,
            targets=replace(
                self.targets,
                query_lists=self.targets.query_lists[indexes],
                query_cameras=None if cameras is None else cameras[indexes],
            ),
            query_ids=select(self.query_ids) or [],
            sources=self.sources[indexes],
            subsets=select(self.subsets),
            cameras=select(self.cameras),
            views=select(self.views),
        )

    def select_rows(self, rows: Rows) -> Self:
        """Return the task for a gallery of only `rows`."""
        new_rows, lists = create_row_map(rows, len(self.hidden)), self.targets.lists
        return replace(
            self,
            targets=replace(self.targets, lists=replace(lists, rows=new_rows[lists.rows])),
            sources=new_rows[self.sources] if self.sources_are_rows else self.sources,
            hidden=self.hidden[rows],
            excluded=self.excluded[rows],
        )

    def list_trials(self) -> list[Self]:
        """List the tasks to average over: this one, or the protocol's seeded draws of one item per class."""
        lists, cameras = self.targets.lists, self.targets.item_cameras
        sizes = np.diff(lists.offsets)
        if not self.protocol.draw_count or sizes.max() < 2 or cameras is None:
            return [self]
        generator, trials = np.random.default_rng(0), []
        for _ in range(self.protocol.draw_count):
            drawn = lists.offsets[:-1][sizes > 0] + generator.integers(sizes[sizes > 0])
            excluded = np.append(self.excluded, False)  # ABSENT indexes the extra element.
            excluded[lists.rows] = True
            excluded[lists.rows[drawn]] = False
            drawn_lists = Targets(compute_offsets(sizes > 0), lists.rows[drawn], np.full(len(drawn), EASY))
            targets = replace(self.targets, lists=drawn_lists, item_cameras=cameras[drawn])
            trial = replace(self, targets=targets, excluded=excluded[:-1])
            trials.append(
                trial.select_queries(np.flatnonzero(excluded[self.sources]))
                if self.sources_are_rows
                else trial
            )
        return trials

    def mark_junk_rows(self, rows: Rows) -> Self:
        """Make `rows[q]` junk for query q, unless it is ABSENT or judged. Queries must not share lists."""
        lists = self.targets.lists
        queries = get_segment_ids(lists.offsets)
        is_added = (rows != ABSENT) & (np.diff(lists.offsets) > 0)
        is_added[queries[lists.rows == rows[queries]]] = False
        if not is_added.any():
            return self
        starts = lists.offsets[:-1][is_added]
        lists = Targets(
            compute_offsets(np.diff(lists.offsets) + is_added),
            np.insert(lists.rows, starts, rows[is_added]),
            np.insert(lists.grades, starts, JUNK),
        )
        note = f"{is_added.sum():,} queries are gallery items, which their own rankings leave out."
        return replace(self, targets=replace(self.targets, lists=lists), notes=[*self.notes, note])


def create_row_map(rows: Rows, row_count: int) -> Rows:
    """Map each of `row_count` rows to its index in `rows`, or to ABSENT. ABSENT maps to itself."""
    row_map = np.full(row_count + 1, ABSENT, np.int32)
    row_map[rows] = np.arange(len(rows))
    row_map[ABSENT] = ABSENT
    return row_map
