"""The distinct values of a field: as an integer code for each row, and as counts."""

import heapq
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsBytes

import numpy as np
import orjson

from nearkin.compute.ragged import as_readonly
from nearkin.core import Mask, Offsets, Rows
from nearkin.gallery.catalogue.segments import find_values
from nearkin.models.items import FieldValue
from nearkin.store.postings import Postings
from nearkin.store.terms import VALUE_TERMS, Scalar, decode_term, encode_term, get_term_range

NO_VALUE = -1


class _Dictionary:
    """Assigns codes to a field's values: first to the stored ones in term order, and then to new ones."""

    def __init__(self, postings: Postings, field: str) -> None:
        self.field, self.postings = field, postings
        self.stored_indices = postings.find_range(VALUE_TERMS)
        self._new_terms: list[bytes] = []
        self._codes_by_term: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.stored_indices) + len(self._new_terms)

    def get_term(self, code: int) -> bytes:
        if code < len(self.stored_indices):
            return self.postings.get_term(self.stored_indices[code])
        return self._new_terms[code - len(self.stored_indices)]

    def find_code(self, term: bytes) -> int | None:
        if term in self._codes_by_term:
            return self._codes_by_term[term]
        indices = self.postings.find_range(get_term_range(term))
        if indices and indices.start in self.stored_indices:
            return indices.start - self.stored_indices.start
        return None

    def add_term(self, term: bytes) -> int:
        with self._lock:
            code = self.find_code(term)
            if code is None:
                code = len(self)
                self._new_terms.append(term)
            self._codes_by_term[term] = code
            return code


@dataclass(frozen=True, eq=False)
class FieldCodes:
    """The values of one field, numbered from 0. A code keeps its meaning until the next compaction."""

    codes: Rows
    """For each row, deleted or not: its value's code, or −1 for none or null. A list gives its smallest."""
    multi_value_codes: dict[int, tuple[int, ...]]
    """All codes of each row that has more than one value."""
    value_count: int
    """The upper bound of the codes. Some codes may belong to no live row."""
    _dictionary: _Dictionary

    @classmethod
    def from_postings(cls, postings: Postings, field: str, row_count: int) -> FieldCodes:
        """Read the codes of the stored rows from the index of `field`."""
        dictionary = _Dictionary(postings, field)
        indices = dictionary.stored_indices
        posting_rows = postings.get_rows(indices)
        lengths = np.diff(postings.starts[indices.start : indices.stop + 1])
        posting_codes = np.repeat(np.arange(len(indices), dtype=np.int32), lengths)
        codes = np.full(row_count, NO_VALUE, np.int32)
        codes[posting_rows[::-1]] = posting_codes[::-1]
        code_lists: dict[int, list[int]] = {}
        is_extra = posting_codes != codes[posting_rows]
        for row, code in zip(posting_rows[is_extra].tolist(), posting_codes[is_extra].tolist(), strict=True):
            code_lists.setdefault(row, [int(codes[row])]).append(code)
        multi_value_codes = {row: tuple(dict.fromkeys(row_codes)) for row, row_codes in code_lists.items()}
        return cls(as_readonly(codes), multi_value_codes, len(indices), dictionary)

    def get_code(self, value: Scalar) -> int | None:
        """Return a value's code, or None if no row has had the value."""
        code = self._dictionary.find_code(encode_term(value))
        return None if code is None or code >= self.value_count else code

    def get_value(self, code: int) -> Scalar:
        """Return the value of a code. A float with no fraction is returned as an int."""
        return decode_term(self._dictionary.get_term(code))

    def get_row_codes(self, row: int) -> tuple[int, ...]:
        """Return all codes of a row."""
        code = int(self.codes[row])
        return () if code == NO_VALUE else self.multi_value_codes.get(row, (code,))

    def apply_entries(
        self, rows: Sequence[int], metadata: Sequence[SupportsBytes], row_count: int
    ) -> FieldCodes:
        """Return the codes of `row_count` rows after `rows` got new metadata, or `self` if none changed."""
        changed_rows = {}
        for row, entry in dict(zip(rows, metadata, strict=True)).items():
            row_codes = self._encode_metadata(bytes(entry))
            if row >= len(self.codes) or row_codes != self.get_row_codes(row):
                changed_rows[row] = row_codes
        if not changed_rows:
            return self
        codes = np.full(row_count, NO_VALUE, np.int32)
        codes[: len(self.codes)] = self.codes
        multi_value_codes = dict(self.multi_value_codes)
        for row, row_codes in changed_rows.items():
            codes[row] = next(iter(row_codes), NO_VALUE)
            multi_value_codes.pop(row, None)
            if len(row_codes) > 1:
                multi_value_codes[row] = row_codes
        return FieldCodes(as_readonly(codes), multi_value_codes, len(self._dictionary), self._dictionary)

    def _encode_metadata(self, metadata: bytes) -> tuple[int, ...]:
        values = find_values(orjson.loads(metadata), self._dictionary.field)
        value_terms = {encode_term(value) for value in values if not isinstance(value, dict | None)}
        return tuple(map(self._dictionary.add_term, sorted(value_terms)))


def count_values(
    stored: tuple[Postings, Mask], pending: Iterable[tuple[Postings, Mask]], limit: int | None
) -> list[tuple[FieldValue, int]]:
    """Return the `limit` most frequent values of a field with their row counts. Ties are in term order.

    Each segment is given as its index of the field and the mask of its rows that are counted.
    """
    pending_counts: Counter[bytes] = Counter()
    for postings, mask in pending:
        indices, counts = _count_rows_by_term(postings, mask)
        for offset in np.flatnonzero(counts).tolist():
            pending_counts[postings.get_term(indices[offset])] += int(counts[offset])
    postings = stored[0]
    indices, counts = _count_rows_by_term(*stored)
    # Only the stored terms that are returned are read, since there may be one for each row.
    new_terms = []
    for term, count in pending_counts.items():
        if term_indices := postings.find_range(get_term_range(term)):
            counts[term_indices.start - indices.start] += count
        else:
            new_terms.append((-count, term))
    offsets = np.flatnonzero(counts)
    offsets = offsets[np.argsort(-counts[offsets], kind="stable")[:limit]]
    terms = (postings.get_term(indices.start + offset) for offset in offsets.tolist())
    ranking = list(heapq.merge(zip((-counts[offsets]).tolist(), terms, strict=True), sorted(new_terms)))
    return [(decode_term(term), -negated_count) for negated_count, term in ranking[:limit]]


def _count_rows_by_term(postings: Postings, mask: Mask) -> tuple[range, Offsets]:
    """Return the indices of a field's values, and for each the number of distinct rows in `mask`."""
    indices = postings.find_range(VALUE_TERMS)
    rows = postings.get_rows(indices)
    starts = postings.starts[indices.start : indices.stop] - postings.starts[indices.start]
    # A list that repeats a value repeats its row in that value's postings, which are sorted.
    is_distinct = np.ones(len(rows), np.bool_)
    is_distinct[1:] = rows[1:] != rows[:-1]
    is_distinct[starts] = True
    return indices, np.add.reduceat(mask[rows] & is_distinct, starts, dtype=np.int64)
