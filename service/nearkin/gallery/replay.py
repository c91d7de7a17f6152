"""Replaying the records of a log: from one snapshot to the next.

Every process must reach the same neighbourhoods, however many records it reads at once. So records are
applied together only where the result is the same: patches, and batches in a gallery that is fully encoded.
"""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nearkin.compute.ragged import Entries
from nearkin.compute.vector_store import VectorStore, compute_squared_norms
from nearkin.core import Mask, Rows
from nearkin.gallery.catalogue import Catalogue
from nearkin.gallery.snapshot import Snapshot
from nearkin.index.knn_graph import move_self_first
from nearkin.index.neighbour_index import NeighbourIndex, RowSubset
from nearkin.rerank.reciprocal.camera_encoding import read_camera_codes
from nearkin.rerank.reciprocal.incremental import update_neighbourhoods
from nearkin.rerank.reciprocal.neighbourhoods import (
    MIN_SEARCH_DEPTH,
    Neighbourhoods,
    build_neighbour_lists,
    get_list_width,
)
from nearkin.rerank.reciprocal.smoothing import SmoothedIndex, smooth_vector_store, smooth_vectors
from nearkin.store.log_records import ItemBatch, LogRecord, MetadataPatch, SharedPatch

MAX_FULL_ENCODING_SIZE = 512
"""Up to this many items, encoding all of them again is as fast as finding those that changed."""


def replay_records(snapshot: Snapshot, records: Sequence[LogRecord]) -> Snapshot:
    """Return the snapshot that results from applying `records`."""
    for _, group in itertools.groupby(records, type):
        run = list(group)
        snapshot = _apply_batches(snapshot, [record for record in run if isinstance(record, ItemBatch)])
        snapshot = _apply_patches(snapshot, [record for record in run if isinstance(record, MetadataPatch)])
        for record in run:
            if isinstance(record, SharedPatch):
                snapshot = _apply_shared_patch(snapshot, record)
    return snapshot


def _apply_patches(snapshot: Snapshot, patches: Sequence[MetadataPatch]) -> Snapshot:
    if not patches:
        return snapshot
    rows = [snapshot.require_row(id) for patch in patches for id in patch.ids]
    metadata = [text for patch in patches for text in patch.metadata]
    return _replace_catalogue(snapshot, snapshot.catalogue.apply_metadata(rows, metadata), patches)


def _apply_shared_patch(snapshot: Snapshot, record: SharedPatch) -> Snapshot:
    rows = [snapshot.require_row(id) for id in record.ids]
    return _replace_catalogue(snapshot, snapshot.catalogue.apply_shared_patch(rows, record.patch), [record])


def _replace_catalogue(snapshot: Snapshot, catalogue: Catalogue, patches: Sequence[LogRecord]) -> Snapshot:
    # Unlike `replace`, a shallow copy keeps the snapshot's cached properties, which a patch leaves valid.
    patched = copy.copy(snapshot)
    vars(patched).update(
        catalogue=catalogue,
        record_count=snapshot.record_count + len(patches),
        patch_count=snapshot.patch_count + len(patches),
        oldest_write_time=snapshot.oldest_write_time or patches[0].time,
    )
    return patched


def _apply_batches(snapshot: Snapshot, batches: Sequence[ItemBatch]) -> Snapshot:
    removed_rows: list[int] = []
    added_metadata: list[bytes] = []
    for number, batch in enumerate(batches, 1):
        size_before = snapshot.size
        snapshot, batch_removed_rows = _apply_rows(snapshot, batch)
        removed_rows += batch_removed_rows
        added_metadata += batch.metadata
        if max(size_before, snapshot.size) <= MAX_FULL_ENCODING_SIZE and number < len(batches):
            continue  # The next batch encodes every item again.
        neighbourhoods = reencode_neighbourhoods(snapshot, np.array(removed_rows, np.int32), added_metadata)
        # No reader has this snapshot yet. `replace` would discard the index and plans that it has cached.
        vars(snapshot).update(neighbourhoods=neighbourhoods)
        removed_rows, added_metadata = [], []
    return snapshot


def _apply_rows(snapshot: Snapshot, batch: ItemBatch) -> tuple[Snapshot, list[int]]:
    """Return the snapshot with a batch's rows and the old neighbourhoods, and the rows that it removes."""
    replaced_rows = [snapshot.get_row(id) for id in batch.ids]
    removed_rows = [row for row in (*map(snapshot.get_row, batch.deleted), *replaced_rows) if row is not None]
    added_rows = range(snapshot.row_count, snapshot.row_count + len(batch.ids))
    live_mask = _create_live_mask(snapshot, added_rows.stop)
    live_mask[removed_rows] = False
    vectors, unwhitened_store = snapshot.vector_store, snapshot.unwhitened_store
    if added_rows and snapshot.whitening:
        vectors = vectors.append_vectors(snapshot.whitening.apply(batch.vectors))
        unwhitened_store = snapshot.raw_vectors.append_vectors(batch.vectors)
    elif added_rows:
        vectors = vectors.append_vectors(batch.vectors)
    changed_rows = np.array([*added_rows, *removed_rows], np.int32)
    updated = replace(
        snapshot,
        vector_store=_update_distance_offset(vectors, live_mask, changed_rows),
        unwhitened_store=unwhitened_store,
        catalogue=snapshot.catalogue.apply_batch(batch, replaced_rows),
        live_subset=RowSubset(live_mask) if snapshot.live_subset or removed_rows else None,
        record_count=snapshot.record_count + 1,
        change_count=snapshot.change_count + len(changed_rows),
        oldest_write_time=snapshot.oldest_write_time or batch.time,
    )
    return updated, removed_rows


def _create_live_mask(snapshot: Snapshot, row_count: int) -> Mask:
    """Return a new mask of `row_count` rows, in which only those that `snapshot` has deleted are False."""
    mask = np.ones(row_count, np.bool_)
    if snapshot.live_subset:
        mask[: snapshot.row_count] = snapshot.live_subset.mask
    return mask


def _update_distance_offset(vectors: VectorStore, live_mask: Mask, changed_rows: Rows) -> VectorStore:
    """Keep the distance offset of `ip` at the largest squared norm among the live rows."""
    if vectors.is_l2 or vectors.is_normalized or not len(changed_rows):
        return vectors
    changed_norms, is_live = compute_squared_norms(vectors.get_vectors(changed_rows)), live_mask[changed_rows]
    # The margin allows for rounding in the sum.
    if (changed_norms[~is_live] >= 0.9999 * vectors.distance_offset).any():
        norms = np.concatenate([compute_squared_norms(vectors.base), compute_squared_norms(vectors.tail)])
        max_norm = norms[live_mask].max(initial=0)
    else:
        max_norm = changed_norms[is_live].max(initial=vectors.distance_offset)
    return vectors._replace(distance_offset=float(max_norm))


def reencode_neighbourhoods(
    snapshot: Snapshot, removed_rows: Rows, added_metadata: Sequence[bytes]
) -> Neighbourhoods:
    """Return the neighbourhoods of a snapshot that has the new rows but still the old neighbourhoods."""
    old = snapshot.neighbourhoods
    change_count = len(added_metadata) + len(removed_rows)
    size_before = snapshot.size - len(added_metadata) + len(removed_rows)
    cameras = None
    if old.cameras is not None:
        cameras = np.concatenate([old.cameras, read_camera_codes(added_metadata)])
    if min(size_before, snapshot.size) <= MAX_FULL_ENCODING_SIZE or change_count > size_before:
        return encode_all_rows(snapshot, cameras)
    vectors, index, live_subset = snapshot.vector_store, snapshot.index, snapshot.live_subset
    if old.parameters.smooth:
        added_rows = np.arange(old.vector_store.row_count, vectors.row_count, dtype=np.int32)
        nearest = _find_neighbour_lists(vectors, index, live_subset, added_rows, old.parameters.smooth)
        smoothed = smooth_vectors(vectors, vectors.get_vectors(added_rows), nearest["row"][:, 1:])
        vectors = old.vector_store.append_vectors(smoothed)._replace(distance_offset=vectors.distance_offset)
        index = SmoothedIndex(vectors, index)
    live_mask = _create_live_mask(snapshot, snapshot.row_count)
    find_lists = partial(_find_neighbour_lists, vectors, index, live_subset)
    return update_neighbourhoods(old, vectors, live_mask, removed_rows, cameras, find_lists)


def encode_all_rows(snapshot: Snapshot, cameras: Rows | None) -> Neighbourhoods:
    """Encode every live row of `snapshot` in memory, with the parameters of its current neighbourhoods."""
    vectors, rows, parameters = snapshot.vector_store, snapshot.live_rows, snapshot.neighbourhoods.parameters
    neighbours = build_neighbour_lists(vectors, rows, get_list_width(parameters.k1))
    if parameters.smooth:
        vectors = smooth_vector_store(vectors, neighbours, parameters.smooth)
        neighbours = build_neighbour_lists(vectors, rows, get_list_width(parameters.k1))
    neighbourhoods = Neighbourhoods.build(vectors, neighbours, rows, parameters)
    return neighbourhoods if cameras is None else neighbourhoods.with_cameras(cameras)


def _find_neighbour_lists(
    vectors: VectorStore, index: NeighbourIndex, live_subset: RowSubset | None, rows: Rows, k: int
) -> Entries:
    """Find each row's `k` nearest neighbours with the search parameters of a query's first search."""
    search_depth = min(k, MIN_SEARCH_DEPTH)
    table = index.search(vectors.get_vectors(rows), search_depth, k + 1 - search_depth, live_subset)
    move_self_first(table, rows, vectors.distance_offset)
    return table
