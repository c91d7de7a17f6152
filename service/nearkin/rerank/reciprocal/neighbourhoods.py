"""What a gallery stores for re-ranking: its neighbour lists and their k-reciprocal encoding."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.chunks import ChunkRunner
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray, as_readonly
from nearkin.compute.vector_store import VectorStore
from nearkin.core import ProgressCallback, Rows, ignore_progress
from nearkin.index.knn_graph import build_knn_graph
from nearkin.rerank.reciprocal.camera_encoding import CameraEncoding, encode_cameras
from nearkin.rerank.reciprocal.item_encoding import (
    Encoding,
    EncodingWriter,
    FullWriter,
    compute_norms,
    encode_items,
    estimate_scales,
    select_scale_rows,
)
from nearkin.rerank.reciprocal.steps import InvertedIndex, clamp_k1_k2

MIN_LIST_WIDTH = 32
MIN_SEARCH_DEPTH = 10
"""The k of the cheapest index search, which every query starts with."""


class EncodingParameters(NamedTuple):
    """The settings that are part of a stored encoding."""

    k1: int
    k2: int
    smooth: int = 0

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Extract the parameters from a gallery's default settings."""
        return cls(settings["k1"], settings["k2"], settings.get("smooth", 0))


def get_list_width(k1: int) -> int:
    """Return how many neighbours to store: enough to choose settings from, and to survive some deletes."""
    return max(MIN_LIST_WIDTH, k1 + 8)


def build_neighbour_lists(
    vector_store: VectorStore, rows: Rows, width: int, progress: ProgressCallback = ignore_progress
) -> RaggedArray:
    """Return the neighbour lists among `rows`. All other rows get empty lists."""
    if len(rows) == vector_store.row_count and not len(vector_store.tail):
        return RaggedArray.from_table(build_knn_graph(vector_store, width, progress).table)
    subset_vectors = vector_store.with_vectors(vector_store.get_vectors(rows))
    subset_table = build_knn_graph(subset_vectors, width, progress).table
    subset_table["row"] = np.where(subset_table["row"] < 0, -1, rows[subset_table["row"]])
    table = np.empty((vector_store.row_count, width + 1), ENTRY)
    table["row"], table[rows] = -1, subset_table
    return RaggedArray.from_table(table)


def get_nearest_others(neighbours: RaggedArray, rows: Rows, k: int) -> Entries | None:
    """Return a (rows, k) table of each item's nearest other items, or None if any list is too short."""
    lists = neighbours.select_rows(rows)
    if (np.diff(lists.offsets) <= k).any():
        return None
    table: Entries = lists.items[lists.offsets[:-1, None] + np.arange(1, k + 1)]
    return table


@dataclass(frozen=True)
class Neighbourhoods:
    """The encoding of a gallery: the paper's, and a camera-aware one if it was built with cameras."""

    vector_store: VectorStore
    """The gallery's vectors, or their smoothed copies."""
    parameters: EncodingParameters
    scale_rows: Rows
    encoding: Encoding
    inverted_index: InvertedIndex
    by_camera: tuple[CameraEncoding, InvertedIndex] | None = None

    @classmethod
    def build(
        cls,
        vector_store: VectorStore,
        neighbours: RaggedArray,
        live_rows: Rows,
        parameters: EncodingParameters,
        runner: ChunkRunner | None = None,
    ) -> Self:
        """Encode all live rows. The lists stay in memory unless `runner` stores them elsewhere."""
        scale_rows = as_readonly(select_scale_rows(vector_store, live_rows))
        writer = FullWriter(runner or ChunkRunner(), vector_store.row_count)
        get_scales = partial(estimate_scales, vector_store, scale_rows)
        k1, k2 = clamp_k1_k2(parameters.k1, parameters.k2, len(live_rows) - 1)
        encoding, inverted_index = encode_items(writer, vector_store, neighbours, get_scales, k1, k2)
        return cls(vector_store, parameters, scale_rows, encoding, inverted_index)

    @classmethod
    def load(
        cls,
        load_array: Callable[[str], NDArray[Any]],
        vector_store: VectorStore,
        parameters: EncodingParameters,
        filenames: Container[str],
    ) -> Self:
        """Read what a build stored. `load_array` maps one of `filenames`, given without its suffix."""

        def load_lists(name: str) -> RaggedArray:
            return RaggedArray.from_arrays(load_array(f"{name}.offsets"), load_array(name))

        def load_inverted_index(prefix: str) -> InvertedIndex:
            averaged = load_lists(f"{prefix}averaged")
            if f"{prefix}lengths.npy" in filenames:
                norms = load_array(f"{prefix}lengths")
            else:  # Format 1 does not store norms.
                norms = as_readonly(compute_norms(averaged))
            return InvertedIndex(averaged, load_lists(f"{prefix}postings"), norms)

        k1, k2 = clamp_k1_k2(parameters.k1, parameters.k2, vector_store.row_count - 1)
        encoding = Encoding(k1, k2, load_lists("neighbours"), load_lists("halves"), load_lists("weights"))
        by_camera = None
        if "cameras.npy" in filenames:
            cameras = CameraEncoding(load_array("cameras"), get_list_width(k1), load_lists("camera_weights"))
            by_camera = cameras, load_inverted_index("camera_")
        if parameters.smooth:
            vector_store = vector_store.with_vectors(load_array("smoothed"))
        return cls(
            vector_store, parameters, load_array("scale_rows"), encoding, load_inverted_index(""), by_camera
        )

    @property
    def cameras(self) -> Rows | None:
        """Each row's camera code, if the gallery was built with cameras."""
        return self.by_camera[0].cameras if self.by_camera else None

    def with_cameras(self, cameras: Rows, writer: EncodingWriter | None = None) -> Self:
        """Return a copy with the camera-aware encoding. By default it covers all rows and stays in memory."""
        by_camera = encode_cameras(
            writer or FullWriter(ChunkRunner(), self.vector_store.row_count),
            self.vector_store,
            self.encoding,
            self.inverted_index,
            partial(estimate_scales, self.vector_store, self.scale_rows),
            as_readonly(cameras),
            get_list_width(self.encoding.k1),
        )
        return replace(self, by_camera=by_camera)
