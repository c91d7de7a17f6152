"""Evaluating filters. A filter's mask is cached, and updated from only the entries written since."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nearkin.compute.ragged import as_readonly
from nearkin.core import Mask, Rows
from nearkin.gallery.catalogue.segments import PendingItems, Segment
from nearkin.gallery.filters import Filter
from nearkin.store import terms
from nearkin.store.postings import Postings
from nearkin.store.stored_items import StoredItems

_MAX_CACHED_MASKS = 256
_MAX_CACHED_BYTES = 32 << 20


class _CachedMask(NamedTuple):
    entry_count: int
    mask: Mask


class _IdIndex:
    """Evaluates conditions on a list of ids. An integer in a condition stands for its digits."""

    def __init__(
        self, list_ids: Callable[[], Sequence[str]], get_row: Callable[[str], int | None] | None = None
    ) -> None:
        self._list_ids, self._get_row = list_ids, get_row

    def find_rows(self, condition: Filter) -> Iterator[Rows | list[int] | slice]:
        if condition.kind == "exists":
            yield slice(None)
        elif condition.kind == "contains":
            yield [row for row, id in enumerate(self._ids) if condition.text in id.casefold()]
        elif condition.kind == "range":
            yield from map(self._postings.find_rows, condition.ranges)
        else:
            id_terms = [term for term, _ in condition.ranges if term.startswith((terms.TEXT, terms.NUMBER))]
            ids = {str(value) for value in map(terms.decode_term, id_terms) if not isinstance(value, float)}
            if self._get_row:
                yield [row for row in map(self._get_row, ids) if row is not None]
            else:
                yield [row for row, id in enumerate(self._ids) if id in ids]

    @cached_property
    def _ids(self) -> Sequence[str]:
        return self._list_ids()

    @cached_property
    def _postings(self) -> Postings:
        rows_by_term: dict[bytes, list[int]] = {}
        for row, id in enumerate(self._ids):
            id_terms = terms.encode_terms(id)
            if id.isascii() and id.isdecimal() and len(id) < 20:
                id_terms.append(terms.encode_term(int(id)))
            for term in id_terms:
                rows_by_term.setdefault(term, []).append(row)
        return Postings.from_mapping(rows_by_term)


class FilterMatcher:
    """The masks of one generation, which its snapshots share."""

    def __init__(self, stored: StoredItems, stored_segment: Segment, pending: PendingItems) -> None:
        self._stored, self._stored_segment, self._pending = stored, stored_segment, pending
        self._stored_ids = _IdIndex(lambda: list(map(bytes.decode, stored.ids.to_list())), stored.get_row)
        self._cache: dict[Filter, _CachedMask] = {}

    def get_cached_mask(self, condition: Filter, entry_count: int) -> Mask | None:
        """Return the mask that `compute_mask` gave for this many entries, if it is still cached."""
        cached = self._cache.get(condition)
        return cached.mask if cached and cached.entry_count == entry_count else None

    def compute_mask(self, condition: Filter, row_count: int, entry_rows: Rows) -> Mask:
        """Return which rows match after the entries whose rows are `entry_rows`.

        The result is the same array for as long as no write changes it.
        """
        entry_count = len(entry_rows)
        cached = start = self._cache.get(condition)
        if not start or start.entry_count > entry_count:
            start = _CachedMask(0, as_readonly(_evaluate(condition, self._stored_segment, self._stored_ids)))
        mask = self._apply_entries(condition, start, row_count, entry_rows)
        if len(self._cache) >= min(_MAX_CACHED_MASKS, _MAX_CACHED_BYTES // (row_count + 1)):
            self._cache.clear()
        if not cached or cached.entry_count <= entry_count:
            self._cache[condition] = _CachedMask(entry_count, mask)
        return mask

    def _apply_entries(self, condition: Filter, start: _CachedMask, row_count: int, entry_rows: Rows) -> Mask:
        blocks = list(self._pending.iter_blocks(start.entry_count, len(entry_rows)))
        if not blocks:
            return start.mask
        entry_mask = np.concatenate(
            [_evaluate(condition, segment, self._index_ids(entry_rows[block])) for block, segment in blocks]
        )
        written_rows = entry_rows[start.entry_count :]
        if row_count == len(start.mask) and np.array_equal(start.mask[written_rows], entry_mask):
            return start.mask
        mask = np.zeros(row_count, np.bool_)
        mask[: len(start.mask)] = start.mask
        mask[written_rows] = entry_mask  # If a row occurs twice, its later entry wins.
        return as_readonly(mask)

    def _index_ids(self, rows: Rows) -> _IdIndex:
        stored_ids, added_ids = self._stored.ids, self._pending.ids
        stored_count = len(stored_ids)
        return _IdIndex(
            lambda: [
                stored_ids[row].decode() if row < stored_count else added_ids[row - stored_count]
                for row in rows.tolist()
            ]
        )


def _evaluate(condition: Filter, segment: Segment, ids: _IdIndex) -> Mask:
    """Return which documents of a segment match."""
    field = condition.field
    if condition.kind == "not":
        return ~_evaluate(condition.parts[0], segment, ids)
    mask = np.full(segment.size, condition.kind == "and")
    if field is None:
        combine = np.logical_and if condition.kind == "and" else np.logical_or
        for part in condition.parts:
            combine(mask, _evaluate(part, segment, ids), out=mask)
    elif condition.kind == "elem_match":
        elements, parents = segment.get_elements(field.name)
        mask[parents[_evaluate(condition.parts[0], elements, ids)]] = True
    else:
        for rows in ids.find_rows(condition) if field.is_id else _find_rows(condition, segment, field.name):
            mask[rows] = True
    return mask


def _find_rows(condition: Filter, segment: Segment, field: str | None) -> Iterator[Rows]:
    postings = segment.get_postings(field)
    if condition.kind == "contains":
        for index in postings.find_range(terms.get_prefix_range(terms.TEXT)):
            if condition.text in postings.get_term(index)[terms.TAG_LENGTH :].decode().casefold():
                yield postings.get_rows(range(index, index + 1))
    for term_range in condition.ranges:
        is_time = term_range[0].startswith(terms.TIME)
        yield (segment.get_time_postings(field) if is_time else postings).find_rows(term_range)
