"""The part of a build that re-ranking needs: the kNN graph, the default settings and the encoding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nearkin.compute.ragged import Entries, RaggedArray
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Rows
from nearkin.index.knn_graph import KnnGraph, build_knn_graph_in_chunks
from nearkin.rerank.corpus import PRECOMPUTED_FILE, Corpus
from nearkin.rerank.defaults import choose_defaults, get_explicit_defaults
from nearkin.rerank.method import Method, Settings
from nearkin.rerank.reciprocal.camera_encoding import NO_CAMERA, groups_span_cameras, read_camera_codes
from nearkin.rerank.reciprocal.item_encoding import FullWriter, ListArrays
from nearkin.rerank.reciprocal.neighbourhoods import EncodingParameters, Neighbourhoods, get_list_width
from nearkin.rerank.reciprocal.smoothing import smooth_vector_store
from nearkin.rerank.settings import Rerank, merge_defaults, resolve_method
from nearkin.store.staging_runner import StagingRunner


def write_reranking_data(
    runner: StagingRunner, vectors: VectorStore, metadata: Sequence[bytes], explicit_settings: Settings
) -> tuple[dict[str, Any], str, KnnGraph]:
    """Build the kNN graph, complete `explicit_settings` from it, and store the files that they need.

    Return the gallery's default settings, the reason for them, and the graph.
    """
    explicit_defaults = get_explicit_defaults(explicit_settings)
    graph = build_knn_graph_in_chunks(
        runner, vectors, get_list_width(explicit_defaults["k1"] if explicit_defaults else 0)
    )
    if explicit_defaults:
        defaults, reason = explicit_defaults, "given at the build"
    else:
        defaults, reason = choose_defaults(graph.table)
    settings = merge_defaults(explicit_settings, {**defaults, "cameras": True})
    parameters, encoded_vectors, plain_graph = EncodingParameters.from_settings(settings), vectors, graph
    if parameters.smooth:
        smoothed = smooth_vector_store(vectors, RaggedArray.from_table(graph.table), parameters.smooth)
        encoded_vectors = vectors.with_vectors(runner.staged.save_array("smoothed", smoothed.base))
    if parameters.smooth or get_list_width(parameters.k1) >= graph.table.shape[1]:
        graph = replace(
            build_knn_graph_in_chunks(runner, encoded_vectors, get_list_width(parameters.k1)),
            partitions=graph.partitions,
        )

    neighbours = runner.compute_lists(
        "neighbours", "Encoding", partial(_slice_neighbour_lists, graph.table), vectors.row_count
    )
    neighbourhoods = Neighbourhoods.build(
        encoded_vectors, neighbours, np.arange(vectors.row_count, dtype=np.int32), parameters, runner
    )
    runner.staged.save_array("scale_rows", neighbourhoods.scale_rows)
    runner.staged.save_array("lengths", neighbourhoods.inverted_index.norms)
    if settings.get("cameras"):
        uses_cameras, remark = _write_camera_encoding(
            runner, neighbourhoods, metadata, settings, force="cameras" in explicit_settings
        )
        reason += remark
        if not uses_cameras:
            del settings["cameras"]
    method = resolve_method(Rerank(), settings)
    if method.precomputes:
        if method.required_neighbour_count >= plain_graph.table.shape[1]:
            plain_graph = build_knn_graph_in_chunks(runner, vectors, method.required_neighbour_count)
        step = partial(_precompute_rows, method, vectors, neighbourhoods, plain_graph.table)
        FullWriter(runner, vectors.row_count).write_lists(PRECOMPUTED_FILE, step)
    return settings, reason, graph


def _write_camera_encoding(
    runner: StagingRunner,
    neighbourhoods: Neighbourhoods,
    metadata: Sequence[bytes],
    settings: Settings,
    force: bool,
) -> tuple[bool, str]:
    """Store the camera-aware encoding if it helps or `force`. Return whether it was stored, and a remark."""
    cameras = read_camera_codes(metadata)
    if len(np.unique(cameras[cameras != NO_CAMERA])) < 2 or (settings["lambda"] == 1 and not force):
        return False, ""
    if not force and not groups_span_cameras(neighbourhoods.encoding, neighbourhoods.inverted_index, cameras):
        return False, "; cameras are not used, since most groups appear in only one"
    encoded = neighbourhoods.with_cameras(
        runner.staged.save_array("cameras", cameras), FullWriter(runner, len(cameras))
    )
    assert encoded.by_camera
    runner.staged.save_array("camera_lengths", encoded.by_camera[1].norms)
    return True, ""


def _slice_neighbour_lists(table: Entries, chunk: slice) -> ListArrays:
    return RaggedArray.from_table(table[chunk])[:2]


def _precompute_rows(
    method: Method, vectors: VectorStore, neighbourhoods: Neighbourhoods, graph: Entries, rows: Rows
) -> ListArrays:
    corpus = replace(
        Corpus.from_vectors(vectors),
        stored_neighbourhoods=neighbourhoods,
        graph=RaggedArray.from_table(graph),
    )
    return method.precompute(corpus, rows)[:2]
