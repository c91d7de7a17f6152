"""Listing, counting and exporting the items of a snapshot.

Items are listed in the order of their serial numbers, which replacements and compactions keep. A cursor holds
the next serial number, so it returns each item that exists throughout exactly once. It also holds the end of
the serial numbers as of the first page, so a listing ends however many items are added.
"""

import re
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path

import numpy as np
import xxhash

from nearkin import limits
from nearkin.compute.parallel import split_range
from nearkin.core import ProgressCallback, Rows
from nearkin.errors import InputError, LimitError
from nearkin.formats.item_export import get_page_size, write_export
from nearkin.formats.vector_file import VectorFile
from nearkin.gallery.filters import FilterLike, parse_filter
from nearkin.gallery.results import Item, Page
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.items import FieldValue

_CURSOR = re.compile(r"(?P<numbering>[0-9a-f]{8})-(?P<start>[0-9]{1,18})-(?P<stop>[0-9]{1,18})")


def find_matching_rows(snapshot: Snapshot, filter: FilterLike | None) -> Rows:
    """Return the live rows that match `filter`, in ascending order."""
    if filter is None:
        return snapshot.live_rows
    subset = snapshot.get_subset(parse_filter(filter))
    assert subset is not None
    return subset.rows


def sort_by_serial(snapshot: Snapshot, rows: Rows) -> Rows:
    """Sort ascending rows into the order in which their items were first written."""
    return rows[snapshot.catalogue.get_serials(rows).argsort(kind="stable")]


def get_item(snapshot: Snapshot, row: int, with_vector: bool = True) -> Item:
    """Return the item in a row."""
    vector = snapshot.raw_vectors.copy_vector(row) if with_vector else None
    return Item(snapshot.get_id(row), vector, snapshot.get_metadata(row))


def get_page(
    snapshot: Snapshot,
    filter: FilterLike | None = None,
    cursor: str | None = None,
    offset: int = 0,
    limit: int = 100,
    vectors: bool = False,
) -> Page:
    """Return one page of a snapshot's items. The arguments are those of `Gallery.page`."""
    if not (isinstance(limit, Integral) and isinstance(offset, Integral)) or limit < 1 or offset < 0:
        raise InputError(
            f"limit is {limit!r} and offset is {offset!r}; give integers, limit from 1 and offset from 0"
        )
    if limit > limits.BATCH:
        raise LimitError(f"limit is {limit}; a page holds at most {limits.BATCH} items")
    if cursor and offset:
        raise InputError("both cursor and offset are given; give only one")
    serials = _parse_cursor(snapshot, cursor)
    rows = find_matching_rows(snapshot, filter)
    offset = min(int(offset), len(rows))
    preceding_count, next_rows = _seek_serials(snapshot, rows, serials, offset + int(limit) + 1)
    page_rows = next_rows[offset:][:limit].tolist()
    next_cursor = None
    if len(next_rows) > offset + limit:
        next_serial = snapshot.catalogue.get_serial(page_rows[-1]) + 1
        next_cursor = f"{_hash_numbering(snapshot)}-{next_serial}-{serials.stop}"
    items = [get_item(snapshot, row, vectors) for row in page_rows]
    return Page(items, next_cursor, preceding_count + offset, len(rows), snapshot.size)


def count_field_values(
    snapshot: Snapshot, field: str, filter: FilterLike | None, limit: int | None
) -> list[tuple[FieldValue, int]]:
    """Return the `limit` most frequent values of a field among the items that match, with their counts."""
    return snapshot.catalogue.count_values(field, find_matching_rows(snapshot, filter), limit)


def export_snapshot(
    snapshot: Snapshot, path: Path, filter: FilterLike | None, overwrite: bool, progress: ProgressCallback
) -> int:
    """Write the items that match `filter` to a file, and return how many were written."""
    rows = sort_by_serial(snapshot, find_matching_rows(snapshot, filter))

    def iter_pages() -> Iterator[VectorFile]:
        for chunk in split_range(len(rows), get_page_size(snapshot.dimension)):
            page_rows = rows[chunk].tolist()
            ids = [snapshot.get_id(row) for row in page_rows]
            metadata = [snapshot.get_metadata(row) for row in page_rows]
            yield VectorFile(snapshot.raw_vectors.get_vectors(rows[chunk]), ids, metadata)
            progress("Exporting", chunk.stop, len(rows))

    return write_export(path, iter_pages(), snapshot.dimension, snapshot.metric, overwrite)


def _seek_serials(snapshot: Snapshot, rows: Rows, serials: range, max_count: int) -> tuple[int, Rows]:
    """Return how many of `rows` precede `serials`, and the first `max_count` of those within it."""
    catalogue = snapshot.catalogue
    # Stored rows are already in serial order, so only those on the page and the added rows are sorted.
    stored_serials = catalogue.stored.serials[:-1]
    row_bounds = np.array([stored_serials.searchsorted(serials.start), len(stored_serials)], np.int32)
    start, first_added = rows.searchsorted(row_bounds).tolist()
    candidates = np.concatenate([rows[start : min(start + max_count, first_added)], rows[first_added:]])
    candidate_serials = catalogue.get_serials(candidates)
    preceding_count = start + int(np.count_nonzero(candidate_serials < serials.start))
    in_range = (candidate_serials >= serials.start) & (candidate_serials < serials.stop)
    return preceding_count, sort_by_serial(snapshot, candidates[in_range])[:max_count]


def _parse_cursor(snapshot: Snapshot, cursor: str | None) -> range:
    """Return the serial numbers that remain to be listed."""
    if not cursor:
        return range(snapshot.catalogue.next_serial)
    match = _CURSOR.fullmatch(str(cursor))
    if not match:
        raise InputError(f"invalid cursor {cursor!r:.60}: expected the `next` of a page")
    if match["numbering"] != _hash_numbering(snapshot):
        raise InputError(
            "the cursor belongs to another gallery, or to this one before it was built again; "
            "start again without a cursor"
        )
    return range(int(match["start"]), int(match["stop"]))


def _hash_numbering(snapshot: Snapshot) -> str:
    return xxhash.xxh32_hexdigest((snapshot.manifest.numbering or snapshot.manifest.generation).encode())
