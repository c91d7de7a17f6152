"""The encoding of a gallery and all queries of an evaluation as one set."""

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.chunks import ChunkRunner
from nearkin.compute.ragged import ENTRY, RaggedArray, as_readonly, get_zeroed_buffer
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Floats, ProgressCallback, Rows
from nearkin.index.flat import compute_exact_knn
from nearkin.index.knn_graph import move_self_first
from nearkin.rerank.reciprocal.camera_encoding import encode_cameras
from nearkin.rerank.reciprocal.item_encoding import FullWriter, ListArrays, compute_scales, encode_items
from nearkin.rerank.reciprocal.neighbourhoods import get_list_width
from nearkin.rerank.reciprocal.steps import InvertedIndex, clamp_k1_k2, compute_jaccard_distances
from nearkin.rerank.scores import ScoredRows


class JointEncoding:
    """An encoded set whose members are the gallery's live rows, then the queries that are not among them."""

    def __init__(
        self,
        vector_store: VectorStore,
        live_rows: Rows,
        queries: Floats | Rows,
        k1: int,
        k2: int,
        progress: ProgressCallback,
        cameras: Rows | None = None,
    ) -> None:
        """Encode the set. `queries` holds prepared vectors, or rows of the gallery.

        `cameras` has a code for each member, and selects the camera-aware encoding.
        """
        self._live_rows = live_rows
        members = vector_store
        if len(live_rows) < vector_store.row_count or len(vector_store.tail):
            members = vector_store.with_vectors(vector_store.get_vectors(live_rows))
        if queries.ndim == 1:
            self._query_members = live_rows.searchsorted(queries)
        else:
            self._query_members = np.arange(len(queries)) + members.row_count
            members = members.with_vectors(members.base).append_vectors(np.asarray(queries, np.float32))
        width = k1 if cameras is None else get_list_width(k1)
        table, max_raw_distances = compute_exact_knn(members, width + 1, progress)
        move_self_first(table, np.arange(members.row_count, dtype=np.int32), members.distance_offset)
        self._scales = compute_scales(max_raw_distances, members.distance_offset)
        writer = FullWriter(ChunkRunner(), members.row_count)
        k1, k2 = clamp_k1_k2(k1, k2, members.row_count - 1)
        neighbours = RaggedArray.from_table(table)
        get_scales = self._scales.take
        encoding, self._inverted_index = encode_items(writer, members, neighbours, get_scales, k1, k2)
        if cameras is not None:
            _, self._inverted_index = encode_cameras(
                writer, members, encoding, self._inverted_index, get_scales, as_readonly(cameras), width
            )

    def score(self, query_numbers: NDArray[np.int32]) -> ScoredRows:
        """Return the Jaccard distances of the queries at the given indexes."""
        members = self._query_members[query_numbers]
        offsets, entries = compare_members(self._inverted_index, members, self._live_rows)
        return ScoredRows(offsets, entries, self._scales[members], np.ones(len(members)))


def compare_members(inverted_index: InvertedIndex, members: NDArray[np.intp], item_rows: Rows) -> ListArrays:
    """Return the (row, J) list of each of `members`. The set starts with the items, whose rows are given."""
    sums, lists = get_zeroed_buffer(len(inverted_index.norms)), []
    for member in members:
        encoded = inverted_index.averaged.copy_list(member)
        scores = compute_jaccard_distances(encoded, inverted_index.postings, sums)
        lists.append(scores.compress(scores["row"] < len(item_rows)))
    entries = np.concatenate(lists, dtype=ENTRY)
    entries["row"] = item_rows[entries["row"]]
    return np.cumsum([0, *map(len, lists)]), entries
