"""The inverted index of metadata: sorted terms, and for each term the rows that have it."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import orjson

from nearkin.core import Offsets, Rows
from nearkin.store.terms import (
    Scalar,
    TermRange,
    encode_prefix,
    encode_terms,
    flatten_metadata,
    get_prefix_range,
    is_long_name,
)

_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True, slots=True)
class Postings:
    """An inverted index. Term i occurs in `rows[starts[i]:starts[i + 1]]`, once for each occurrence."""

    terms: Sequence[bytes]
    starts: Offsets
    rows: Rows
    prefix: bytes = b""
    """Restricts the methods to the terms of one field, which they take and return without this prefix."""

    @classmethod
    def from_mapping(cls, rows_by_term: Mapping[bytes, Sequence[int]]) -> Postings:
        """Index the rows of each term."""
        terms = sorted(rows_by_term)
        row_lists = [rows_by_term[term] for term in terms]
        starts = np.fromiter((0, *map(len, row_lists)), np.int64).cumsum()
        return cls(terms, starts, np.fromiter(itertools.chain.from_iterable(row_lists), np.int32))

    def select_field(self, field: str) -> Postings:
        """Return a view of one field's terms."""
        return Postings(self.terms, self.starts, self.rows, encode_prefix(field))

    def find_range(self, term_range: TermRange) -> range:
        """Return the indices of the terms in a range."""
        start = bisect.bisect_left(self.terms, self.prefix + term_range[0])
        return range(start, bisect.bisect_left(self.terms, self.prefix + term_range[1], start))

    def get_term(self, index: int) -> bytes:
        """Return the term at an index."""
        return self.terms[index][len(self.prefix) :]

    def get_rows(self, indices: range) -> Rows:
        """Return the concatenated rows of the terms at `indices`."""
        return self.rows[self.starts[indices.start] : self.starts[indices.stop]]

    def find_rows(self, term_range: TermRange) -> Rows:
        """Return the concatenated rows of the terms in a range."""
        return self.get_rows(self.find_range(term_range))

    def iter_fields(self) -> Iterator[str]:
        """Yield the name of each field in an index of all fields."""
        index = 0
        while index < len(self.terms):
            match = _JSON_STRING.match(self.terms[index])
            assert match
            yield orjson.loads(match[0])
            index = self.find_range(get_prefix_range(match[0])).stop


def index_metadata(metadata: Iterable[bytes]) -> Postings:
    """Index all fields of each row's metadata, given as JSON. A field with a long name is indexed as null."""
    # The key has a flag for booleans, because True == 1.
    rows_by_value: defaultdict[tuple[str, Scalar, bool], list[int]] = defaultdict(list)
    for row, text in enumerate(metadata):
        for field, value in flatten_metadata(orjson.loads(text)):
            if not isinstance(value, dict | list):
                rows_by_value[field, None if is_long_name(field) else value, type(value) is bool].append(row)
    rows_by_term: defaultdict[bytes, list[int]] = defaultdict(list)
    for (field, value, _), rows in rows_by_value.items():
        for term in encode_terms(value):
            rows_by_term[encode_prefix(field) + term] += rows
    return Postings.from_mapping(rows_by_term)
