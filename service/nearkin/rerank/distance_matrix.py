"""The re-ranked (queries, gallery) distance matrix of arrays in memory, for evaluation scripts."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin.compute.parallel import map_in_threads, split_for_threads
from nearkin.compute.ragged import RaggedArray
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.core import Floats, Metric, Rows, convert_tensors, ignore_progress, validate_metric
from nearkin.errors import InputError
from nearkin.index.knn_graph import build_knn_graph
from nearkin.rerank.corpus import Corpus
from nearkin.rerank.defaults import choose_defaults, get_explicit_defaults
from nearkin.rerank.method import Method
from nearkin.rerank.methods.joint import Joint
from nearkin.rerank.methods.whole_gallery import GalleryMethod
from nearkin.rerank.offline import DenseQueryBatch, OfflineCorpus
from nearkin.rerank.rank_counts import blend_matrix
from nearkin.rerank.reciprocal.camera_encoding import get_camera_code, groups_span_cameras
from nearkin.rerank.reciprocal.joint_encoding import compare_members
from nearkin.rerank.reciprocal.matrix_encoding import BlockMatrix, encode_matrix
from nearkin.rerank.reciprocal.neighbourhoods import EncodingParameters, Neighbourhoods, get_list_width
from nearkin.rerank.scores import Blend, ScoredRows
from nearkin.rerank.settings import Rerank, RerankLike, resolve_method

_MAX_CHUNK_DISTANCES, _MAX_CHUNK_QUERIES = 8_000_000, 256


def rerank_features(
    query_features: ArrayLike,
    gallery_features: ArrayLike,
    *,
    metric: Metric = "cosine",
    query_cameras: ArrayLike | None = None,
    gallery_cameras: ArrayLike | None = None,
    rerank: RerankLike = None,
    **settings: Any,
) -> Floats:
    """Return the (queries, gallery) matrix of re-ranked distances, as a float32 NumPy array.

    Omitted settings are those that a build would choose for `gallery_features`. All three of `k1`, `k2` and
    `lambda_` select the paper's steps, and `method="joint"` encodes the queries together with the gallery.

    Args:
        query_features: one query in each row, as an array or a tensor.
        gallery_features: one gallery item in each row.
        metric: `cosine`, `l2` or `ip`.
        query_cameras: the camera of each query.
        gallery_cameras: the camera of each item. It selects the camera-aware encoding.
        rerank: the method and its settings in any form that `Gallery.search` takes.
        **settings: the same as keywords, such as `method`, `k1` and `lambda_` (or `lambda_value`).
    """
    if "lambda_value" in settings and settings.keys().isdisjoint(("lambda_", "lambda")):
        settings["lambda_"] = settings.pop("lambda_value")
    requested = Rerank(**settings).with_fallback(Rerank.parse(rerank).to_json()).to_json()
    items = prepare_vectors(gallery_features, validate_metric(metric), None, "gallery feature {}".format)
    vectors = prepare_vectors(query_features, metric, items.shape[1], "query feature {}".format)
    item_codes = _read_cameras("gallery_cameras", gallery_cameras, len(items))
    query_codes = _read_cameras("query_cameras", query_cameras, len(vectors))
    use_cameras = requested.pop("cameras", None)
    if item_codes is None and (use_cameras or query_codes is not None):
        raise InputError("the camera-aware encoding requires gallery_cameras, with one camera for each item")
    if not len(vectors) or not len(items):
        return np.empty((len(vectors), len(items)), np.float32)

    if use_cameras is False:
        item_codes = None
    corpus, method = _encode_gallery(
        VectorStore.from_array(items, metric), requested, item_codes, use_cameras
    )
    if query_codes is None:
        query_codes = np.zeros(len(vectors), np.int32)
    joint_cameras = None if corpus.cameras is None else np.concatenate([corpus.cameras, query_codes])
    corpus = OfflineCorpus(corpus, vectors, [method], ignore_progress, joint_cameras=joint_cameras)
    queries = DenseQueryBatch.from_vectors(corpus, vectors)
    queries.details["number"], queries.details["camera"] = np.arange(len(vectors)), query_codes
    method.prepare(corpus)
    distances = np.empty((len(vectors), len(items)), np.float32)
    distance_offset = corpus.vector_store.distance_offset

    def fill_distances(chunk: slice) -> None:
        scores = method.score(queries.select(chunk))
        assert isinstance(scores.queries, DenseQueryBatch)
        matrix = scores.queries.get_raw_distances()
        if method.reranks or metric != "ip":
            blend_matrix(matrix, scores.rows, method.get_blend(), distance_offset, distances[chunk])
        else:
            distances[chunk] = 1 + matrix / scores.queries.details["vector_scale"][:, None]

    map_in_threads(fill_distances, _split_queries(*distances.shape))
    return distances


def rerank_distances(
    q_g: ArrayLike, q_q: ArrayLike, g_g: ArrayLike, k1: int = 20, k2: int = 6, lambda_value: float = 0.3
) -> Floats:
    """Return the (queries, gallery) matrix that torchreid's `re_ranking` returns for the same arguments.

    Args:
        q_g: the (queries, gallery) distances, as an array or a tensor. All distances are squared first.
        q_q: the (queries, queries) distances.
        g_g: the (gallery, gallery) distances.
        k1: the size of the reciprocal neighbourhoods.
        k2: the number of neighbours whose encodings are averaged.
        lambda_value: the weight of the original distance.
    """
    settings = Rerank(k1=k1, k2=k2, lambda_=lambda_value).to_json()
    if len(settings) != 3:
        raise InputError("k1, k2 and lambda_value must be numbers, not None")
    query_gallery = _as_matrix("q_g", q_g)
    query_count, item_count = query_gallery.shape
    matrix = BlockMatrix(
        query_gallery, _as_matrix("q_q", q_q, query_count), _as_matrix("g_g", g_g, item_count)
    )
    distances = np.empty((query_count, item_count), np.float32)
    if not distances.size:
        return distances
    inverted_index, scales = encode_matrix(matrix, settings["k1"], settings["k2"])
    lambda_, item_rows = float(settings["lambda"]), np.arange(item_count, dtype=np.int32)
    blend = Blend(1 - lambda_, lambda_, 1 - lambda_, lambda_)

    def fill_distances(chunk: slice) -> None:
        members = item_count + np.arange(chunk.start, chunk.stop)
        offsets, entries = compare_members(inverted_index, members, item_rows)
        scored_rows = ScoredRows(offsets, entries, scales[members], np.ones(len(members)))
        squares = np.square(query_gallery[chunk], dtype=np.float32, order="C")
        blend_matrix(squares, scored_rows, blend, 0.0, distances[chunk])

    map_in_threads(fill_distances, _split_queries(query_count, item_count))
    return distances


def _encode_gallery(
    vector_store: VectorStore, requested: dict[str, Any], cameras: Rows | None, force_cameras: bool | None
) -> tuple[Corpus, Method]:
    """Choose the settings that `requested` omits, and build in memory what a gallery would store for them."""
    corpus, defaults, table = Corpus.from_vectors(vector_store), get_explicit_defaults(requested), None
    if defaults is None:
        table = build_knn_graph(vector_store, get_list_width(0)).table
        defaults = choose_defaults(table)[0]
    method = resolve_method(Rerank(**requested), defaults)
    if cameras is not None and not isinstance(method, GalleryMethod | Joint):
        raise InputError(f"cameras apply to the methods gallery and joint, and the method is {method.name}")
    if not isinstance(method, GalleryMethod | Joint) or (isinstance(method, Joint) and cameras is None):
        corpus.graph = None if table is None else RaggedArray.from_table(table)
        return corpus, method

    if table is None:
        table = build_knn_graph(vector_store, get_list_width(method.k1)).table
    parameters = EncodingParameters(method.k1, method.k2)
    encoded = Neighbourhoods.build(vector_store, RaggedArray.from_table(table), corpus.live_rows, parameters)
    if cameras is not None and (
        force_cameras or groups_span_cameras(encoded.encoding, encoded.inverted_index, cameras)
    ):
        encoded = encoded.with_cameras(cameras)
        if isinstance(method, GalleryMethod):
            method = method.model_copy(update={"cameras": True})
    corpus.stored_neighbourhoods = encoded
    return corpus, method


def _read_cameras(name: str, cameras: ArrayLike | None, expected_count: int) -> Rows | None:
    if cameras is None:
        return None
    values = np.asarray(convert_tensors(cameras), object)
    if values.shape != (expected_count,):
        raise InputError(
            f"{name} has shape {values.shape}; expected ({expected_count},), one for each feature"
        )
    # A list of scalar tensors has become a list of zero-dimensional arrays.
    return np.array([get_camera_code(np.asarray(value).item()) for value in values], np.int32)


def _as_matrix(name: str, values: ArrayLike, expected_size: int | None = None) -> NDArray[Any]:
    """Return `values` as a two-dimensional array of real numbers, without a copy where that is possible."""
    try:
        matrix = np.asarray(convert_tensors(values))
    except ValueError as error:
        raise InputError(f"{name} is not a matrix: {error}") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu":
        raise InputError(
            f"{name} has shape {matrix.shape} and type {matrix.dtype}; expected a matrix of real numbers"
        )
    if expected_size is not None and matrix.shape != (expected_size, expected_size):
        raise InputError(
            f"{name} has shape {matrix.shape}; expected ({expected_size}, {expected_size}) to match q_g, "
            "with the arguments in the order q_g, q_q, g_g"
        )
    return matrix


def _split_queries(query_count: int, item_count: int) -> list[slice]:
    return split_for_threads(
        query_count, max(min(_MAX_CHUNK_DISTANCES // item_count, _MAX_CHUNK_QUERIES), 32), 32
    )
