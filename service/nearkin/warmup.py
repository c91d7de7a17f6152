"""Loading the kernels before requests need them.

A server compiles only the kernels of a gallery's default search before it reports readiness, and loads all
others in a background thread. `python -m nearkin.gallery.warmup` fills the cache ahead of time.
"""

import logging
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np

from nearkin.core import Doubles
from nearkin.embed.geometric_matching import load_matching_kernels
from nearkin.evaluation.ranking import Ranker
from nearkin.gallery.replay import MAX_FULL_ENCODING_SIZE
from nearkin.gallery.search.execution import run_array_search, run_search
from nearkin.gallery.search.plan import plan_search
from nearkin.gallery.search.preparation import prepare_query
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.whitening import TrainingSet, learn_whitening
from nearkin.index.flat import compute_exact_knn
from nearkin.index.precompilation import build_toy_index, load_index_kernels
from nearkin.kernels import load_numba
from nearkin.local_gallery import Gallery
from nearkin.models.search import SearchOptions
from nearkin.rerank.cohesion import measure_cohesion
from nearkin.rerank.methods import METHODS
from nearkin.rerank.settings import Rerank

_logger = logging.getLogger("nearkin")
_numba_events = load_numba().core.event
_SEARCH_SETTINGS = (
    *(Rerank(name, pool=8) for name, method in METHODS.items() if not method.needs_all_queries),
    Rerank("gallery", lambda_=1),
    Rerank("gallery", cameras=False, guard=0.2),
)


class _CompilationMonitor(_numba_events.Listener):  # type: ignore[misc, name-defined]
    """Notices when numba compiles a kernel. Loading one from the cache is no such event."""

    has_compiled = False
    has_finished = False

    def on_start(self, event: object) -> None:
        if not self.has_compiled and not self.has_finished:
            self.has_compiled = True
            _logger.warning("Compiling kernels: first those of a search, then the rest in the background.")

    def on_end(self, event: object) -> None:
        pass


_monitor = _CompilationMonitor()


def monitor_compilation() -> None:
    """Start tracking whether this process has to compile kernels, for `is_compiling`."""
    _numba_events.register("numba:compile", _monitor)


def is_compiling() -> bool:
    """Tell whether kernels are missing from the cache, so that a call of one may block for many seconds."""
    return _monitor.has_compiled and not _monitor.has_finished


def warm_up(snapshot: Snapshot) -> None:
    """Load the kernels of the gallery's default search, by running it once."""
    if snapshot.size:
        query = prepare_query(snapshot, snapshot.raw_vectors.copy_vector(int(snapshot.live_rows[0])))
        run_search(snapshot, plan_search(snapshot, SearchOptions.from_keywords({})), query)


def load_kernels_in_background(temporary_root: Path) -> None:
    """Run `load_kernels` in a thread that does not delay the exit of the process."""

    def load_and_report() -> None:
        try:
            load_kernels(temporary_root)
        except Exception as error:  # Each request then loads the kernels that it needs.
            if threading.main_thread().is_alive():
                _logger.warning("Loading the kernels failed: %r", error)
        _monitor.has_finished = True

    threading.Thread(target=load_and_report, name="warm-up", daemon=True).start()


def load_kernels(temporary_root: Path | None = None) -> None:
    """Run every job on a toy gallery. Numba compiles for each mix of argument types, and these have all."""
    vectors = np.random.default_rng(0).normal(size=(MAX_FULL_ENCODING_SIZE + 8, 4))
    metadata = [{"camera": row % 2} for row in range(len(vectors))]
    with tempfile.TemporaryDirectory(prefix="nearkin-", dir=temporary_root) as directory:
        path = Gallery.build(vectors, Path(directory, "toy"), metadata=metadata, k1=4, index="HNSW8").path
        gallery = Gallery.open(path, auto_compact=False)
        gallery.set_defaults({"cameras": True}, "to reach every kernel")
        _run_graph_search(gallery.get_snapshot())
        _run_group_jobs(gallery)
        gallery.put(["0"], vectors[:1])
        _run_searches(gallery, vectors[:4])
        _run_whitening(gallery.get_snapshot())
        measure_cohesion(compute_exact_knn(gallery.get_snapshot().vector_store, 8)[0], 4)
    load_index_kernels()
    load_matching_kernels()


def _run_graph_search(snapshot: Snapshot) -> None:
    """Search through the automatic index, which a gallery of this size does not get."""
    snapshot = replace(snapshot, stored_index=build_toy_index(snapshot.vector_store))
    plan = plan_search(snapshot, SearchOptions.from_keywords({}))
    run_array_search(snapshot, plan, prepare_query(snapshot, id="0"))


def _run_whitening(snapshot: Snapshot) -> None:
    rows = np.arange(4, dtype=np.int32)
    training_set = TrainingSet(snapshot.catalogue.get_serials(rows), rows // 2, None)
    whitening = learn_whitening(snapshot.raw_vectors, rows, training_set)
    whitening.apply(snapshot.raw_vectors.get_vectors(rows))


def _run_group_jobs(gallery: Gallery) -> None:
    gallery.identify(id="0", by="camera")
    gallery.cluster()
    gallery.jaccard(max_distance=0.1)


def _run_searches(gallery: Gallery, queries: Doubles) -> None:
    for rerank in _SEARCH_SETTINGS:
        gallery.search_batch(queries, rerank=rerank)
        gallery.search(queries[0], rerank=rerank, explain=True)
        gallery.search(id="1", rerank=rerank, explain=True)
    gallery.search(queries[0], k=200, rerank="alpha_qe", max_distance=1)
    settings = [*_SEARCH_SETTINGS, Rerank("joint"), Rerank("gallery", lambda_=0.3, smooth=1)]
    for vectors_or_rows in (queries, np.arange(1, 5)):
        ranker = Ranker(gallery.get_snapshot(), vectors_or_rows, settings)
        ranker.compute_ranks(0, 4, np.arange(5), np.full(4, 9, np.int32))
        ranker.compute_distances(0, 4)


if __name__ == "__main__":
    load_kernels()
