"""Segments: runs of metadata documents, each with an inverted index of every field.

A gallery's metadata is one stored segment, followed by blocks of the entries that were written since. The
elements of a list form a segment too, which is how `elem_match` tests several fields of one element.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, SupportsBytes, override

import numpy as np
import orjson

from nearkin.core import Metadata, Rows
from nearkin.store import terms
from nearkin.store.item_validation import apply_merge_patch
from nearkin.store.log_records import ItemBatch
from nearkin.store.postings import Postings
from nearkin.store.source_files import SourceChange
from nearkin.store.stored_items import StoredItems
from nearkin.store.terms import ValueType

_SMALL_BLOCK_SIZE, _LARGE_BLOCK_SIZE = 256, 4096
_MAX_CACHED_BLOCKS = 1024
_MAX_CACHED_FIELDS = 32
_DOCUMENTS_PER_CHUNK = 128


class Segment:
    """Documents numbered from 0. A field is indexed on first use, so a write parses no metadata."""

    def __init__(self, size: int, load_documents: Callable[[], Iterable[Any]]) -> None:
        self.size = size
        # These caches hold no reference to the segment, so that it is freed without a garbage collection.
        self._index_field = lru_cache(_MAX_CACHED_FIELDS)(lambda field: _index_field(load_documents(), field))
        self._split_list = lru_cache(_MAX_CACHED_FIELDS)(lambda field: _split_list(load_documents(), field))

    def get_postings(self, field: str | None) -> Postings:
        """Return the index of a field, or for None that of the documents themselves."""
        return self._index_field(field)

    def get_time_postings(self, field: str | None) -> Postings:
        """Return the index that has a field's TIME terms."""
        return self.get_postings(field)

    def get_elements(self, field: str | None) -> tuple[Segment, Rows]:
        """Return the elements of a field's lists, and the document that each belongs to."""
        return self._split_list(field)


class StoredSegment(Segment):
    """The rows of a generation, whose fields are indexed on disk."""

    def __init__(self, stored: StoredItems) -> None:
        super().__init__(len(stored.ids), lambda: map(orjson.loads, stored.metadata))
        self._stored = stored

    @override
    def get_postings(self, field: str | None) -> Postings:
        if field is None or terms.is_long_name(field):
            return super().get_postings(field)
        return self._stored.postings.select_field(field)

    @override
    def get_time_postings(self, field: str | None) -> Postings:
        if field is None or terms.is_long_name(field):
            return super().get_postings(field)
        return self._stored.get_time_postings(field)


class PendingItems:
    """The writes since a generation was built, in append-only lists that all of its snapshots share.

    An *entry* is one write of one row's metadata, by a put or a patch. Each snapshot reads the lists up to
    its own length. An interrupted replay adds the same entries again, which changes nothing.
    """

    def __init__(self) -> None:
        self.ids: list[str] = []
        """The ids of the added rows."""
        self.thumbnails: dict[int, bytes] = {}
        self.local_features: dict[int, bytes] = {}
        self.source_changes: dict[int, SourceChange] = {}
        """By the number of the batch."""
        self.rows_by_id: dict[str, list[int]] = {}
        self.entries_by_row: dict[int, list[int]] = {}
        self.entries: list[SupportsBytes] = []
        """Each entry's metadata. `bytes` gives its JSON."""
        self._types_by_field: dict[str, set[ValueType | None]] = {}
        self._typed_entry_count = 0
        entries = self.entries
        self._get_block = lru_cache(_MAX_CACHED_BLOCKS)(lambda block: _make_block(entries, block))

    def add_rows(self, first_row: int, index: int, batch: ItemBatch) -> None:
        """Add the items of `batch` from `first_row` on, which is at `index` among the added rows."""
        self.ids[index : index + len(batch.ids)] = batch.ids
        for row, id in enumerate(batch.ids, first_row):
            self.rows_by_id.setdefault(id, []).append(row)
        self.thumbnails.update(enumerate(batch.thumbnails, first_row))
        self.local_features.update(enumerate(batch.local_features, first_row))

    def add_entries(self, first_entry: int, rows: Sequence[int], metadata: Sequence[SupportsBytes]) -> None:
        """Add entries from `first_entry` on, which give `rows` new metadata."""
        self.entries[first_entry : first_entry + len(metadata)] = metadata
        for entry, row in enumerate(rows, first_entry):
            self.entries_by_row.setdefault(row, []).append(entry)

    def get_field_types(self) -> dict[str, set[ValueType | None]]:
        """Return the types of each field in any entry. The result is shared, and other threads add to it."""
        entry_count = len(self.entries)
        for entry in self.entries[self._typed_entry_count : entry_count]:
            for field, value in terms.flatten_metadata(orjson.loads(bytes(entry))):
                self._types_by_field.setdefault(field, set()).add(terms.get_value_type(value))
        self._typed_entry_count = entry_count
        return self._types_by_field

    def iter_blocks(self, start: int, stop: int) -> Iterator[tuple[slice, Segment]]:
        """Split the entries from `start` to `stop` into segments. They are aligned, so calls share them."""
        while start < stop:
            size = _SMALL_BLOCK_SIZE - start % _SMALL_BLOCK_SIZE
            if start % _LARGE_BLOCK_SIZE == 0 and start + _LARGE_BLOCK_SIZE <= stop:
                size = _LARGE_BLOCK_SIZE
            block = slice(start, min(start + size, stop))
            yield block, self._get_block(block)
            start = block.stop


@dataclass(frozen=True, slots=True)
class _PatchedMetadata:
    """An entry that is merged when it is read."""

    stored: StoredItems
    base: SupportsBytes | int
    """The metadata before the patch, or the stored row that has it."""
    patch: Metadata

    def __bytes__(self) -> bytes:
        base = self.stored.metadata[self.base] if isinstance(self.base, int) else bytes(self.base)
        # orjson's result keeps a buffer of a kilobyte or more, which a compaction cannot afford for each row.
        return bytes(memoryview(orjson.dumps(apply_merge_patch(orjson.loads(base), self.patch))))


def patch_lazily(
    stored: StoredItems, rows: Sequence[int], entries: Sequence[SupportsBytes | None], patch: Metadata
) -> list[SupportsBytes]:
    """Return entries that share `patch`, given each row's latest entry, or None if it has none.

    Successive patches are composed, so reading an entry takes one merge however often its row was patched.
    """
    composed_patches: dict[int, Metadata] = {}
    patched: list[SupportsBytes] = []
    for row, entry in zip(rows, entries, strict=True):
        if isinstance(entry, _PatchedMetadata):
            if id(entry.patch) not in composed_patches:
                composed_patches[id(entry.patch)] = _compose_patches(entry.patch, patch)
            patched.append(_PatchedMetadata(stored, entry.base, composed_patches[id(entry.patch)]))
        else:
            patched.append(_PatchedMetadata(stored, row if entry is None else entry, patch))
    return patched


def _compose_patches(first: Metadata, second: Metadata) -> Metadata:
    composed = first | second
    for name, value in second.items():
        if name in first and isinstance(value, dict):
            if isinstance(first[name], dict):
                composed[name] = _compose_patches(first[name], value)
            else:
                # `first` discards the old object. Unlike a dict, a fragment replaces it and is not merged.
                replacement = apply_merge_patch(orjson.loads(orjson.dumps(first[name])), value)
                composed[name] = orjson.Fragment(orjson.dumps(replacement))
    return composed


def find_values(value: Any, field: str | None) -> list[Any]:
    """Return the scalars and objects at a dotted name in a JSON value. Lists are flattened at every level."""
    if type(value) is list:
        if field is None and list not in map(type, value):
            return value
        return [found for element in value for found in find_values(element, field)]
    if field is None:
        return [value]
    if type(value) is not dict:
        return []
    if "." not in field and field in value:
        child = value[field]
        return find_values(child, None) if type(child) is list else [child]
    # A key may contain dots itself, so it can span several parts of the name, or go past its end.
    values = []
    for name, child in value.items():
        if name == field:
            values += find_values(child, None)
        elif field.startswith(f"{name}."):
            values += find_values(child, field[len(name) + 1 :])
        elif name.startswith(f"{field}."):
            values.append({name[len(field) + 1 :]: child})
    return values


def _make_block(entries: Sequence[SupportsBytes], block: slice) -> Segment:
    return Segment(block.stop - block.start, lambda: map(orjson.loads, map(bytes, entries[block])))


def _index_field(documents: Iterable[Any], field: str | None) -> Postings:
    # The key has a flag for booleans, because True == 1.
    rows_by_value: defaultdict[tuple[terms.Scalar, bool], list[int]] = defaultdict(list)
    rows_by_term: defaultdict[bytes, list[int]] = defaultdict(list)
    for row, document in enumerate(documents):
        for value in find_values(document, field):
            if type(value) is not dict:
                rows_by_value[value, type(value) is bool].append(row)
            elif any(not isinstance(leaf, dict | list) for _, leaf in terms.flatten_metadata(value)):
                rows_by_term[terms.NESTED].append(row)
    for (value, _), rows in rows_by_value.items():
        for term in terms.encode_terms(value):
            rows_by_term[term] += rows
    return Postings.from_mapping(rows_by_term)


def _split_list(documents: Iterable[Any], field: str | None) -> tuple[Segment, Rows]:
    """Extract the elements of a field. They are kept as JSON, which is far smaller than Python objects."""
    chunks: list[bytes] = []
    element_counts: list[int] = []
    for batch in itertools.batched(documents, _DOCUMENTS_PER_CHUNK, strict=False):
        element_lists = [find_values(document, field) for document in batch]
        element_counts += map(len, element_lists)
        chunks.append(orjson.dumps(list(itertools.chain.from_iterable(element_lists))))
    parents = np.repeat(np.arange(len(element_counts), dtype=np.int32), element_counts)
    return Segment(len(parents), lambda: itertools.chain.from_iterable(map(orjson.loads, chunks))), parents
