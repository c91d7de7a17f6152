"""Ids, metadata, thumbnails and local features by row: the stored ones, and those written since."""

import copy
from collections.abc import Sequence
from typing import SupportsBytes

import numpy as np
import orjson

from nearkin.compute.ragged import append_amortized
from nearkin.core import Mask, Metadata, Offsets, Rows
from nearkin.errors import InputError
from nearkin.gallery.catalogue import item_json
from nearkin.gallery.catalogue.codes import FieldCodes, count_values
from nearkin.gallery.catalogue.fields import Fields
from nearkin.gallery.catalogue.matching import FilterMatcher
from nearkin.gallery.catalogue.segments import PendingItems, StoredSegment, patch_lazily
from nearkin.gallery.filters import METADATA_PREFIX, Filter, parse_filter
from nearkin.models.items import FieldValue
from nearkin.store.log_records import ItemBatch
from nearkin.store.manifest import BuildRequest
from nearkin.store.source_files import SourceChange, SourceFiles
from nearkin.store.stored_items import StoredItems
from nearkin.store.terms import is_long_name

_MAX_CACHED_FIELDS = 16
_EXISTS_HINT = "To allow a field that no item has yet, also test it with `exists`"


class Catalogue:
    """The items of one snapshot, apart from their vectors. It is immutable: a write returns a new one.

    The catalogues of a generation share their data and caches, so a new one costs only what was written.
    """

    def __init__(self, stored: StoredItems) -> None:
        self.stored = stored
        self.row_count = self._stored_count = self._live_count = len(stored.ids)
        self.written_bytes = 0
        """The size of the metadata, thumbnails and local features written since the generation was built."""
        self._pending = PendingItems()
        self._entry_rows: Rows = np.empty(0, np.int32)
        self._entry_count = 0
        self._added_serials: Offsets = np.empty(0, np.int64)
        self._new_item_count = self._batch_count = 0
        self._stored_segment = StoredSegment(stored)
        self.fields = Fields(stored, self._pending)
        self._matcher = FilterMatcher(stored, self._stored_segment, self._pending)
        self._codes_by_field: dict[str, tuple[int, FieldCodes]] = {}

    def apply_batch(self, batch: ItemBatch, replaced_rows: Sequence[int | None]) -> Catalogue:
        """Return the catalogue after a batch. `replaced_rows` has each id's live row, or None."""
        rows = range(self.row_count, self.row_count + len(batch.ids))
        self._pending.add_rows(rows.start, rows.start - self._stored_count, batch)
        updated = self.apply_metadata(rows, batch.metadata)
        source_change = SourceChange(batch.ids, batch.deleted, batch.source_fingerprints)
        self._pending.source_changes[self._batch_count] = source_change
        updated._batch_count += 1
        serials = []
        for row in replaced_rows:
            if row is None:
                serials.append(updated.next_serial)
                updated._new_item_count += 1
            else:
                serials.append(self.get_serial(row))
        updated._added_serials = append_amortized(self._added_serials, np.array(serials, np.int64))
        updated.row_count = rows.stop
        updated._live_count += replaced_rows.count(None) - len(batch.deleted)
        updated.written_bytes += sum(map(len, [*batch.thumbnails, *batch.local_features]))
        return updated

    def apply_metadata(self, rows: Sequence[int], metadata: Sequence[SupportsBytes]) -> Catalogue:
        """Return the catalogue in which `rows` have new metadata, of which `bytes` gives the JSON."""
        self._pending.add_entries(self._entry_count, rows, metadata)
        updated = copy.copy(self)
        updated._entry_rows = append_amortized(self._entry_rows, np.array(rows, np.int32))
        updated._entry_count += len(rows)
        updated.written_bytes += sum(len(entry) for entry in metadata if isinstance(entry, bytes))
        return updated

    def apply_shared_patch(self, rows: Sequence[int], patch: bytes) -> Catalogue:
        """Return the catalogue after one JSON merge patch of all `rows`. The patch is held only once."""
        entries = [self._get_entry(row) for row in rows]
        updated = self.apply_metadata(rows, patch_lazily(self.stored, rows, entries, orjson.loads(patch)))
        updated.written_bytes += len(patch)
        return updated

    @property
    def patched_item_count(self) -> int:
        """How often a patch has changed an item since the generation was built."""
        return self._entry_count - (self.row_count - self._stored_count)

    def get_id(self, row: int) -> str:
        """Return a row's id."""
        if row < self._stored_count:
            return str(self.stored.ids[row], "utf-8")
        return self._pending.ids[row - self._stored_count]

    def list_ids(self) -> list[str]:
        """Return the id of each row, deleted or not."""
        added_ids = self._pending.ids[: self.row_count - self._stored_count]
        return [*map(bytes.decode, self.stored.ids.to_list()), *added_ids]

    def get_metadata(self, row: int) -> bytes:
        """Return a row's metadata as JSON."""
        entry = self._get_entry(row)
        return bytes(self.stored.metadata[row] if entry is None else entry)

    def serialize_items(self, rows: Rows, ids_only: bool = False) -> bytes:
        """Return a JSON array with the id and then the metadata of each of `rows`. See `item_json`."""
        ids, metadata = self.stored.ids, self.stored.metadata
        array_json = item_json.serialize_items(
            ids.data, ids.offsets, metadata.data, metadata.offsets, rows, ids_only
        ).tobytes()
        written_rows = self._pending.entries_by_row
        if not written_rows or written_rows.keys().isdisjoint(rows.tolist()):
            return array_json
        elements, stride = item_json.split_elements(array_json), 1 if ids_only else 2
        for index, row in enumerate(rows.tolist()):
            if row in written_rows:
                elements[stride * index] = orjson.dumps(self.get_id(row))
                if not ids_only:
                    elements[stride * index + 1] = self.get_metadata(row)
        return item_json.join_elements(elements)

    def get_items(self, rows: Rows) -> tuple[list[str], list[Metadata]]:
        """Return the ids of `rows`, and their metadata."""
        values = orjson.loads(self.serialize_items(rows))
        return values[::2], values[1::2]

    def get_thumbnail(self, row: int) -> bytes:
        """Return the thumbnail of a row that was put as an image. It is empty for any other row."""
        if row < self._stored_count and self.stored.thumbnails:
            return bytes(self.stored.thumbnails[row])
        return self._pending.thumbnails.get(row, b"")

    @property
    def has_thumbnails(self) -> bool:
        """Whether any item was put as an image."""
        return bool(self.stored.thumbnails or self._pending.thumbnails)

    def get_local_features(self, row: int) -> bytes:
        """Return a row's encoded local features. They are empty for an item without a textured image."""
        if row < self._stored_count and self.stored.local_features is not None:
            return bytes(self.stored.local_features[row])
        return self._pending.local_features.get(row, b"")

    @property
    def has_local_features(self) -> bool:
        """Whether the gallery keeps the local features of its images."""
        return self.stored.local_features is not None

    def load_source_files(self, request: BuildRequest) -> SourceFiles:
        """Return the record of the items that came from a directory of images."""
        source_files = self.stored.source_files
        if source_files is None:
            has_images = request.images and request.embedding
            source_files = self.stored.infer_source_files() if has_images else SourceFiles.from_mapping({})
        changes = [self._pending.source_changes[index] for index in range(self._batch_count)]
        return source_files.apply_changes(changes)

    def get_latest_row(self, id: str) -> int | None:
        """Return the last row that had this id. It may have been deleted since."""
        for row in reversed(self._pending.rows_by_id.get(id, ())):
            if row < self.row_count:
                return row
        return self.stored.get_row(id)

    @property
    def next_serial(self) -> int:
        """The serial number of the next new item. An item keeps its serial number until it is deleted."""
        return int(self.stored.serials[-1]) + self._new_item_count

    def get_serial(self, row: int) -> int:
        """Return a row's serial number."""
        if row < self._stored_count:
            return int(self.stored.serials[row])
        return int(self._added_serials[row - self._stored_count])

    def get_serials(self, rows: Rows) -> Offsets:
        """Return the serial numbers of ascending rows."""
        first_added = rows.searchsorted(np.int32(self._stored_count))
        added_serials = self._added_serials[rows[first_added:] - self._stored_count]
        return np.concatenate([self.stored.serials[rows[:first_added]], added_serials])

    def match_filter(self, condition: Filter) -> Mask:
        """Return which rows match a filter, deleted or not.

        Raises `InputError` for an ambiguous `id`, and for a field or a type that no item has had.
        """
        mask = self._matcher.get_cached_mask(condition, self._entry_count)
        if mask is None:
            self._validate_filter(condition)
            mask = self._matcher.compute_mask(condition, self.row_count, self._entry_rows)
        return mask

    def has_field(self, name: str) -> bool:
        """Tell whether any item has had a field since the gallery was built."""
        if name not in self.fields:
            return False
        # Only the start of a long name is recorded.
        return not is_long_name(name) or bool(
            self.match_filter(parse_filter({METADATA_PREFIX + name: {"exists": True}})).any()
        )

    def validate_field(self, name: str, hint: str = "") -> None:
        """Raise `InputError` for a field that no item has had. An empty gallery accepts any field."""
        if self._live_count and not self.has_field(name):
            raise self.fields.make_unknown_field_error(name, hint)

    def get_field_codes(self, field: str) -> FieldCodes:
        """Return a field's values as an integer for each row: the same object until a write changes them."""
        cached_entry_count, codes = self._codes_by_field.get(field, (-1, None))
        if codes and cached_entry_count == self._entry_count:
            return codes
        start = cached_entry_count
        if not codes or start > self._entry_count:
            postings = self._stored_segment.get_postings(field)
            start, codes = 0, FieldCodes.from_postings(postings, field, self._stored_count)
        entries = self._pending.entries[start : self._entry_count]
        codes = codes.apply_entries(self._entry_rows[start:].tolist(), entries, self.row_count)
        if len(self._codes_by_field) >= _MAX_CACHED_FIELDS:
            self._codes_by_field.clear()
        if cached_entry_count < self._entry_count:
            self._codes_by_field[field] = self._entry_count, codes
        return codes

    def count_values(self, field: str, rows: Rows, limit: int | None) -> list[tuple[FieldValue, int]]:
        """Return the `limit` most frequent values of a field among `rows`, each with its number of rows."""
        self.validate_field(field)
        if not len(rows):
            return []
        latest_entries = np.full(self.row_count, -1, np.int32)
        latest_entries[self._entry_rows] = np.arange(self._entry_count)
        entries = latest_entries[rows]
        stored_mask = np.zeros(self._stored_count, np.bool_)
        stored_mask[rows[entries < 0]] = True
        entry_mask = np.zeros(self._entry_count, np.bool_)
        entry_mask[entries[entries >= 0]] = True
        blocks = self._pending.iter_blocks(0, self._entry_count)
        pending = ((segment.get_postings(field), entry_mask[block]) for block, segment in blocks)
        return count_values((self._stored_segment.get_postings(field), stored_mask), pending, limit)

    def _get_entry(self, row: int) -> SupportsBytes | None:
        for entry in reversed(self._pending.entries_by_row.get(row, ())):
            if entry < self._entry_count:
                return self._pending.entries[entry]
        return None

    def _validate_filter(self, condition: Filter) -> None:
        tests = [(part, part.field) for part in condition.walk() if part.field and part.kind != "elem_match"]
        optional_fields = {field for test, field in tests if test.kind == "exists"}
        for test, field in tests:
            if not field.is_id:
                if field not in optional_fields:
                    self.validate_field(field.path, _EXISTS_HINT)
                if self._live_count and not is_long_name(field.path):
                    self.fields.validate_types(field.path, test.value_types)
            elif field.path == "id" and "id" in self.fields:
                raise InputError(
                    "`id` in a filter is ambiguous, because items have had a metadata field `id`; "
                    f"use `$id` for the item's id, or `{METADATA_PREFIX}id` for that field"
                )
            elif test.value_types == {"boolean"}:
                raise InputError(f"the filter compares {field.path!r} with a boolean, but an id is text")
