"""Importing a FAISS index file: its vectors, its ids, its metric and the index itself.

A gallery ranks by its vectors, and uses an index only to find candidates. It can therefore import an index
only if FAISS's distances equal the distances to the vectors that the index reconstructs.

`faiss.contrib.ondisk` stores inverted lists in a second file. FAISS opens that file for writing by default,
and a saved copy of the index still refers to it, so such lists are copied into memory.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import faiss
import numpy as np
from numpy.typing import NDArray

from nearkin.compute.parallel import get_cpu_count
from nearkin.core import Floats, Metric
from nearkin.errors import InputError
from nearkin.index.faiss_api import describe_faiss_error, limit_faiss_threads, unwrap_transforms
from nearkin.paths import is_file

_SUFFIXES = {".faiss", ".index", ".idx", ".ivf", ".hnsw"}
_METRICS: dict[int, Metric] = {faiss.METRIC_L2: "l2", faiss.METRIC_INNER_PRODUCT: "ip"}
_LOSSLESS_TYPES = (faiss.IndexFlat, faiss.IndexIVFFlat)
_DECODABLE_TYPES = (
    faiss.Index2Layer,
    faiss.IndexAdditiveQuantizer,
    faiss.IndexAdditiveQuantizerFastScan,
    faiss.IndexIVFAdditiveQuantizer,
    faiss.IndexIVFAdditiveQuantizerFastScan,
    faiss.IndexIVFPQ,
    faiss.IndexIVFPQFastScan,
    faiss.IndexIVFSQFastScan,
    faiss.IndexIVFScalarQuantizer,
    faiss.IndexPQ,
    faiss.IndexPQFastScan,
    faiss.IndexSQFastScan,
    faiss.IndexScalarQuantizer,
)
"""Indexes whose lossy codes decode to a vector. Those of RaBitQ, EDEN and LSH only estimate distances."""
_REVERSIBLE_TRANSFORMS = (faiss.CenteringTransform, faiss.HadamardRotation, faiss.RemapDimensionsTransform)
_REBUILD_HINT = "build from the original vectors"

_logger = logging.getLogger("nearkin")


@dataclass(frozen=True)
class ImportedIndex:
    """The contents of a FAISS index file."""

    index: faiss.Index
    """Returns rows, whatever ids the file had."""
    vectors: Floats
    ids: list[str] | None
    metric: Metric
    name: str
    """The name of the FAISS class behind any transforms."""
    approximate: bool
    """Whether `vectors` were reconstructed from lossy codes or from fewer dimensions."""


def is_index_file(path: Path) -> bool:
    """Return whether `path` is a FAISS index.

    FAISS has no standard suffix. Its files start with "I", three more letters or digits, and binary fields.
    """
    if not is_file(path):
        return False
    header = _read_header(path)
    return path.suffix.lower() in _SUFFIXES or (
        header[:1] == b"I" and header[:4].isalnum() and b"\0\0" in header
    )


def import_index(path: Path) -> ImportedIndex:
    """Read a user's index into memory, or raise `InputError`. No file is opened for writing."""
    if _read_header(path).startswith(b"IB"):
        raise InputError(
            f"{path.name} is a binary FAISS index, and Hamming distance is not supported; build from the "
            "bits as float vectors (numpy.unpackbits) with the l2 metric, which gives the same distances"
        )
    try:
        with limit_faiss_threads(get_cpu_count()):
            return _extract_contents(_read_with_inverted_lists(path), path)
    except (RuntimeError, MemoryError) as error:
        raise InputError(
            f"{path.name} is not a complete FAISS index whose float vectors can be reconstructed "
            f"({describe_faiss_error(error)}); "
            f"save it again with faiss.write_index, or {_REBUILD_HINT}"
        ) from error


def read_stored_index(path: Path) -> faiss.Index:
    """Read a gallery's index into memory, to be refilled. On-disk inverted lists come back empty."""
    with limit_faiss_threads(get_cpu_count()):
        index = _read_without_on_disk_lists(path)
        if index is None:
            return faiss.read_index(str(path))
    on_disk_lists = _get_inverted_lists(index)
    _replace_inverted_lists(index, faiss.ArrayInvertedLists(on_disk_lists.nlist, on_disk_lists.code_size))
    index.reset()
    return index


def rebuild_on_disk_lists(path: Path, vectors: Floats) -> faiss.Index | None:
    """Return a gallery's index refilled with `vectors` if its inverted lists are on disk, and otherwise None.

    Format 1 stored such indexes. Their second file is the user's, and may have been removed or changed.
    """
    if _read_without_on_disk_lists(path) is None:
        return None
    _logger.warning(
        "%s was stored without its inverted lists, which are rebuilt at each start; "
        "run `nearkin compact` once to store them",
        path,
    )
    index = read_stored_index(path)
    with limit_faiss_threads(get_cpu_count()):
        index.add(vectors)
    return index


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _extract_contents(index: faiss.Index, path: Path) -> ImportedIndex:
    if index.metric_type not in _METRICS:
        raise InputError(
            f"{path.name} uses FAISS metric {index.metric_type}; only L2 and inner product are supported"
        )
    if not index.ntotal:
        raise InputError(f"{path.name} holds no vectors; add them before saving the index")
    index, id_map = _remove_id_map(index)
    transforms, storage = _split_transforms(index)
    metric = _METRICS[index.metric_type]
    if transforms and isinstance(transforms[0], faiss.NormalizationTransform):
        metric, transforms = "cosine", transforms[1:]
    _validate_decodable(transforms, storage, path)
    ids = _extract_ids(index, id_map, path)
    if isinstance(storage, faiss.IndexIVFFastScan) and not storage.fine_quantizer:
        # faiss.read_index leaves this pointer null, and reconstruction then crashes the process.
        storage.fine_quantizer = getattr(storage, "pq", None) or getattr(storage, "aq", None)
    is_reduced = any(transform.d_out < transform.d_in for transform in transforms)
    return ImportedIndex(
        index=index,
        vectors=index.reconstruct_n(0, index.ntotal),
        ids=ids,
        metric=metric,
        name=type(unwrap_transforms(index)).__name__,
        approximate=is_reduced or not isinstance(storage, _LOSSLESS_TYPES),
    )


def _split_transforms(index: faiss.Index) -> tuple[list[faiss.VectorTransform], faiss.Index]:
    """Return the transforms that `index` applies to a vector, and the inner index that stores its code."""
    transforms: list[faiss.VectorTransform] = []
    while True:
        if isinstance(index, faiss.IndexPreTransform):
            chain = index.chain
            transforms += [faiss.downcast_VectorTransform(chain.at(i)) for i in range(chain.size())]
            inner_index = index.index
        elif isinstance(index, faiss.IndexRefine):
            inner_index = index.refine_index
        else:
            # Graph indexes store their codes in another index.
            inner_index = getattr(index, "storage", None)
        if inner_index is None:
            return transforms, index
        index = faiss.downcast_index(inner_index)


def _validate_decodable(transforms: list[faiss.VectorTransform], storage: faiss.Index, path: Path) -> None:
    for transform in transforms:
        if not _is_scale_preserving(transform):
            raise InputError(
                f"{path.name} rescales its vectors with a {type(transform).__name__}, as whitening does, so "
                "they cannot be reconstructed with the same distances; transform the vectors and queries "
                f"yourself, or {_REBUILD_HINT}"
            )
    if not isinstance(storage, _LOSSLESS_TYPES + _DECODABLE_TYPES):
        raise InputError(
            f"{path.name} is an {type(storage).__name__}, whose codes do not decode to vectors that rank as "
            f"well as they do in FAISS; {_REBUILD_HINT}, or from an index that ends in RFlat"
        )


def _is_scale_preserving(transform: faiss.VectorTransform) -> bool:
    """Return whether `transform` only translates, rotates, pads or projects."""
    if not isinstance(transform, faiss.LinearTransform):
        return isinstance(transform, _REVERSIBLE_TRANSFORMS)
    # FAISS's own `is_orthonormal` is true for every PCAMatrix that was read from a file, whitening or not.
    values = faiss.vector_to_array(transform.A)[: transform.d_out * transform.d_in]
    matrix = values.reshape(-1, transform.d_in)
    if transform.d_out > transform.d_in:
        matrix = matrix.T
    return np.allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-3)


def _extract_ids(index: faiss.Index, id_map: NDArray[np.int64] | None, path: Path) -> list[str] | None:
    """Make `index` return rows. Return each row's original id, or None if ids equal rows."""
    rows = labels = np.arange(index.ntotal)
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is not None:
        labels = _replace_ivf_ids_with_rows(ivf)
    if id_map is not None:
        if labels.max() >= len(id_map):
            raise InputError(
                f"the id map of {path.name} does not match its IVF index after a removal; {_REBUILD_HINT}"
            )
        labels = id_map[labels]
    if np.array_equal(labels, rows):
        return None
    return [str(label) for label in labels.tolist()]


def _remove_id_map(index: faiss.Index) -> tuple[faiss.Index, NDArray[np.int64] | None]:
    if not isinstance(index, faiss.IndexIDMap):
        return index, None
    return faiss.deserialize_index(faiss.serialize_index(index.index)), faiss.vector_to_array(index.id_map)


def _replace_ivf_ids_with_rows(ivf: faiss.IndexIVF) -> NDArray[np.int64]:
    """Replace the ids in the inverted lists by rows, in ascending order of id. Return each row's id."""
    ivf.set_direct_map_type(faiss.DirectMap.NoMap)
    lists = ivf.invlists
    sizes = [lists.list_size(number) for number in range(ivf.nlist)]
    views = [faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in enumerate(sizes) if size]
    labels: NDArray[np.int64] = np.concatenate(views)
    order = np.argsort(labels, kind="stable")
    rows = np.argsort(order)
    for view, end in zip(views, np.cumsum([len(view) for view in views]), strict=True):
        view[:] = rows[end - len(view) : end]
    return labels[order]


def _read_with_inverted_lists(path: Path) -> faiss.Index:
    """Read an index into memory, including any inverted lists in a second file."""
    index = _read_without_on_disk_lists(path)
    if index is None:
        return faiss.read_index(str(path), faiss.IO_FLAG_READ_ONLY)
    on_disk_lists = _get_inverted_lists(index)
    on_disk_lists.filename, on_disk_lists.read_only = str(_find_lists_file(path, on_disk_lists)), True
    on_disk_lists.do_mmap()
    lists = faiss.ArrayInvertedLists(on_disk_lists.nlist, on_disk_lists.code_size)
    for number in range(on_disk_lists.nlist):
        size = on_disk_lists.list_size(number)
        if size:
            lists.add_entries(number, size, on_disk_lists.get_ids(number), on_disk_lists.get_codes(number))
    _replace_inverted_lists(index, lists)
    return index


def _read_without_on_disk_lists(path: Path) -> faiss.Index | None:
    """Read an index with on-disk inverted lists, without opening their file. Return None for any other."""
    try:
        # Mapping is fast for a large index, and FAISS raises if asked to skip lists that are in the file.
        with limit_faiss_threads(1):
            index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_SKIP_IVF_DATA)
    except RuntimeError:
        return None
    if not isinstance(_get_inverted_lists(index), faiss.OnDiskInvertedLists):
        return None
    # A mapped index is immutable, so it is read again.
    with limit_faiss_threads(get_cpu_count()):
        return faiss.read_index(str(path), faiss.IO_FLAG_SKIP_IVF_DATA)


def _get_inverted_lists(index: faiss.Index) -> faiss.InvertedLists:
    ivf = faiss.try_extract_index_ivf(index)
    return ivf and faiss.downcast_InvertedLists(ivf.invlists)


def _find_lists_file(index_path: Path, lists: faiss.OnDiskInvertedLists) -> Path:
    """Return the file of `lists`: at its recorded path, or beside `index_path` if both were moved."""
    recorded_path = Path(lists.filename)
    candidates = [index_path.parent / recorded_path, recorded_path, index_path.parent / recorded_path.name]
    path = next(filter(is_file, candidates), None)
    if path is None:
        raise InputError(
            f"{index_path.name} keeps its inverted lists in {recorded_path}, which does not exist; "
            "put that file beside it"
        )
    if path.stat().st_size < lists.totsize:
        raise InputError(
            f"{path} has {path.stat().st_size:,} bytes, and the lists of {index_path.name} need "
            f"{lists.totsize:,}; copy it again"
        )
    return path


def _replace_inverted_lists(index: faiss.Index, lists: faiss.InvertedLists) -> None:
    faiss.extract_index_ivf(index).replace_invlists(lists, True)
    # The index now owns them.
    lists.this.disown()
