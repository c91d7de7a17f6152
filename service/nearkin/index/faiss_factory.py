"""Building FAISS indexes other than the automatic HNSW: one from a factory string, and a compact IVF."""

import re

import faiss
import numpy as np

from nearkin import limits
from nearkin.compute.parallel import split_range
from nearkin.compute.vector_store import VectorStore
from nearkin.core import ProgressCallback
from nearkin.errors import InputError
from nearkin.index.faiss_api import describe_faiss_error, get_candidate_index
from nearkin.index.kmeans import Partitions, choose_partition_count, find_nearest_centroids, train_centroids

MAX_FLAT_VALUES = 1 << 20
"""Up to this many vector components, an exact scan is about as fast as an index."""
_MIN_TRAINING_ROWS = 100_000
_BLOCK_ROWS = 32768
_FACTORY_NUMBER = re.compile(
    r"(?P<prefix>IMI2x|[A-Za-z]*)(?P<digits>\d+(?:\.\d+)?)(?P<unit>[kM](?![A-Za-z]))?"
)
_UNITS = {None: 1, "k": 1 << 10, "M": 1 << 20}
_FACTORY_RANGES = {
    "HNSW": ("the link count of HNSW", 2, 1024),
    "IVF": ("the list count of IVF", 1, 1 << 20),
    "IMI2x": ("the bit count of IMI", 1, 10),
    "x": ("a bit count", 1, 16),
}
"""The valid range of a number in a factory string, by its prefix. FAISS does not check these: outside them it
crashes the process or exhausts its memory."""
_NSG_ERROR = "NSG is not supported, since FAISS crashes or hangs building it on few or duplicate vectors"


def needs_index(row_count: int, dimension: int) -> bool:
    """Return whether a shard of this size gets the automatic index."""
    return row_count * max(dimension, 128) > MAX_FLAT_VALUES and row_count >= 512


def validate_factory_string(factory: str, dimension: int) -> str:
    """Validate a FAISS factory string. Return it without any `IDMap`, since the index must return rows."""
    parts = [part.strip() for part in factory.split(",")]
    factory = ",".join(part for part in parts if not part.startswith("IDMap"))
    create_empty_index(factory, VectorStore.from_array(np.empty((0, dimension), np.float32), "l2"))
    return factory


def create_empty_index(factory: str, vector_store: VectorStore) -> faiss.Index:
    """Create the index that the string `factory` describes, under the metric of `vector_store`."""
    try:
        _validate_factory_components(factory)
        return faiss.index_factory(vector_store.dimension, factory, _get_faiss_metric(vector_store))
    except (ValueError, RuntimeError, MemoryError) as error:
        raise InputError(
            f"invalid index {factory!r:.200} for {vector_store.dimension} dimensions "
            f"({describe_faiss_error(error):.300}); "
            "give a FAISS factory string such as HNSW32 or IVF1024,SQ8, or omit `index`"
        ) from error


def _validate_factory_components(factory: str) -> None:
    if "NSG" in factory:
        raise ValueError(_NSG_ERROR)
    if not (factory.isascii() and factory.isprintable() and len(factory) <= 200):
        raise ValueError("expected at most 200 printable ASCII characters")
    for match in _FACTORY_NUMBER.finditer(factory):
        # In PRQ2x32x8, only the last number is a bit count.
        prefix = None if factory.startswith("x", match.end()) else match["prefix"]
        name, minimum, maximum = _FACTORY_RANGES.get(prefix or "", ("each number", 1, limits.DIMENSION))
        if not minimum <= float(match["digits"]) * _UNITS[match["unit"]] <= maximum:
            raise ValueError(f"{name} must be from {minimum} to {maximum}, in {match[0]}")


def fill_index(index: faiss.Index, vector_store: VectorStore, progress: ProgressCallback) -> faiss.Index:
    """Train `index` unless it is trained, refill it with the rows of `vector_store`, and return it."""
    candidate_index, row_count = get_candidate_index(index), vector_store.row_count
    if isinstance(candidate_index, faiss.IndexNSG):
        raise InputError(_NSG_ERROR)
    if isinstance(candidate_index, faiss.IndexHNSWCagra):
        # A graph that was copied from a GPU has only its base level, and rejects `add`.
        candidate_index.base_level_only = False
    try:
        if index.ntotal:
            index.reset()
        if not index.is_trained:
            if hasattr(candidate_index, "do_polysemous_training"):
                candidate_index.do_polysemous_training = False  # It is slow, and no search uses it.
            sample_size = max(_MIN_TRAINING_ROWS, 40 * getattr(candidate_index, "nlist", 0))
            sample = np.random.default_rng(0).permutation(row_count)[:sample_size]
            index.train(vector_store.get_vectors(np.sort(sample).astype(np.int32)))
        for chunk in split_range(row_count, _BLOCK_ROWS):
            index.add(vector_store.get_vectors(chunk))
            progress("Indexing", chunk.stop, row_count)
    except (RuntimeError, MemoryError) as error:
        raise InputError(
            f"FAISS cannot build this index over {row_count} items ({describe_faiss_error(error)}); "
            "choose a smaller one, or omit `index`"
        ) from error
    return index


def build_ivf_sq4(
    vector_store: VectorStore, partitions: Partitions | None, progress: ProgressCallback
) -> faiss.Index:
    """Build an IVF index with 4-bit codes, for a machine with too little memory for HNSW.

    `partitions`, if given, must cover exactly the rows of `vector_store`.
    """
    row_count, dimension = vector_store.row_count, vector_store.dimension
    rows = np.arange(row_count, dtype=np.int32)
    if partitions is None:
        centroids = train_centroids(vector_store, rows, choose_partition_count(row_count))
        assignments = find_nearest_centroids(vector_store, centroids, 1, slice(0, row_count))[:, 0]
    else:
        centroids, assignments = partitions.centroids, partitions.assignments
    metric = _get_faiss_metric(vector_store)
    quantizer = faiss.IndexFlat(dimension, metric)
    quantizer.add(centroids)
    code_type = faiss.ScalarQuantizer.QT_4bit
    index = faiss.IndexIVFScalarQuantizer(quantizer, dimension, len(centroids), code_type, metric)
    sample = rows[:: max(1, row_count // 20_000)]
    index.sq.train(vector_store.get_vectors(sample) - centroids[assignments[sample]])
    index.is_trained = True
    for chunk in split_range(row_count, _BLOCK_ROWS):
        vectors, list_numbers = vector_store.get_vectors(chunk), assignments[chunk].astype(np.int64)
        index.add_core(len(vectors), faiss.swig_ptr(vectors), None, faiss.swig_ptr(list_numbers))
        progress("Indexing", chunk.stop, row_count)
    return index


def _get_faiss_metric(vector_store: VectorStore) -> int:
    return int(faiss.METRIC_L2 if vector_store.is_l2 else faiss.METRIC_INNER_PRODUCT)
