"""Adapters for FAISS's Python interface: thread limits, wrapper indexes, search parameters and errors."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import faiss

_thread_state = threading.local()


def _mark_as_forked() -> None:
    _thread_state.is_forked = True


os.register_at_fork(after_in_child=_mark_as_forked)


@contextmanager
def limit_faiss_threads(thread_count: int) -> Iterator[None]:
    """Let FAISS use `thread_count` threads for this thread's calls. Every parallel call needs this.

    The setting belongs to the calling thread, which may be the user's, so it is restored. The initial thread
    of a forked child gets only one: GNU OpenMP would wait forever for the parent's threads.
    """
    if getattr(_thread_state, "is_forked", False):
        thread_count = 1
    previous_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(thread_count)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(previous_count)


def unwrap_transforms(index: faiss.Index) -> faiss.Index:
    """Return the index behind any `IndexPreTransform`."""
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexPreTransform):
        return unwrap_transforms(index.index)
    return index


def get_candidate_index(index: faiss.Index) -> faiss.Index:
    """Return the index that finds the candidates, behind any transforms and refinement."""
    index = unwrap_transforms(index)
    if isinstance(index, faiss.IndexRefine):
        return get_candidate_index(index.base_index)
    return index


def get_search_width(index: faiss.Index) -> int:
    """Return the `nprobe` or `efSearch` that `index` was saved with, or 0 if it has neither."""
    index = get_candidate_index(index)
    if isinstance(index, faiss.IndexIVF):
        return int(min(index.nprobe, index.nlist))
    if isinstance(index, faiss.IndexHNSW):
        return int(index.hnsw.efSearch)
    return 0


def create_search_parameters(index: faiss.Index, search_width: int) -> faiss.SearchParameters | None:
    """Return the parameters that set `nprobe` or `efSearch` to `search_width`, and change nothing else."""
    index = unwrap_transforms(index)
    if isinstance(index, faiss.IndexRefine):
        base_parameters = create_search_parameters(index.base_index, search_width)
        if base_parameters is None:
            return None
        return faiss.IndexRefineSearchParameters(k_factor=index.k_factor, base_index_params=base_parameters)
    if isinstance(index, faiss.IndexHNSW):
        return faiss.SearchParametersHNSW(efSearch=search_width)
    if not isinstance(index, faiss.IndexIVF):
        return None
    if isinstance(get_candidate_index(index.quantizer), faiss.IndexHNSW):
        # A graph over the centroids must visit more of them than it returns.
        quantizer_width = max(get_search_width(index.quantizer), 2 * search_width)
        quantizer_parameters = create_search_parameters(index.quantizer, quantizer_width)
        return faiss.SearchParametersIVF(nprobe=search_width, quantizer_params=quantizer_parameters)
    return faiss.SearchParametersIVF(nprobe=search_width)


def describe_faiss_error(error: Exception) -> str:
    """Return the reason in a FAISS error, without the C++ signature and source line that precede it."""
    return " ".join(str(error).rpartition("failed: ")[2].rpartition(": ")[2].split())
