"""Warms up, does every job in the given directory, and prints the kernels that were still missing."""

import sys
from pathlib import Path

import numpy as np
from numba.core.dispatcher import Dispatcher

import nearkin
from nearkin.index import knn_graph
from nearkin.warmup import load_kernels

METHODS = [
    None,
    *("none", "pool", "alpha_qe", "superglobal", "diffusion"),
    {"lambda": 1},
    {"lambda": 0.3, "feedback": 3},
    {"lambda": 0.3, "expand": "alpha_qe"},
    {"method": "pool", "expand": "superglobal", "pool": 30},
]
OPTIONS = [
    {"explain": True},
    {"filter": {"label": {"ne": 3}}, "exact": True},
    {"filter": {"label": 3}, "offset": 2},
    {"group_by": "label", "max_distance": 50.0},
]


def list_loaded_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("nearkin.")]
    kernels = {
        value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)
    }
    return {f"{kernel.__name__}{types}" for kernel in kernels for types in kernel.signatures}


def run_queries(gallery, queries):
    for rerank in METHODS:
        gallery.search_batch(queries, rerank=rerank)
        for options in OPTIONS:
            gallery.search(queries[0], rerank=rerank, **options)
            gallery.search(id="7", rerank=rerank, **options)
    for rerank in ("pool", "alpha_qe", "superglobal"):
        gallery.rerank(["1", "2", "3"], queries[0], rerank=rerank)
        gallery.rerank(["a", "b"], queries[0], vectors=queries[1:3], rerank=rerank)
    for options in ({}, {"filter": {"label": {"ne": 3}}}):
        gallery.identify(queries[0], **options)
        gallery.identify(vectors=queries[:2], ids=["7"], unlike=["8"], k=20, **options)
        if len(gallery) < 1200:
            gallery.cluster(**options)
            gallery.duplicates(**options)
            gallery.jaccard(**options)


def run_jobs(directory, size, **options):
    random = np.random.default_rng(size)
    labels = np.arange(size + 40) % (size // 10)
    vectors = random.normal(size=(size, 8))[labels] + 0.2 * random.normal(size=(size + 40, 8))
    metadata = [{"label": int(label)} for label in labels]
    gallery = nearkin.Gallery.build(vectors[:size], directory, metadata=metadata[:size], **options)
    run_queries(gallery, vectors[size:])
    if "shards" in options:
        return
    gallery.put(["new"], vectors[-1:], metadata[-1:])
    gallery.put([str(row) for row in range(20, 40)], vectors[-20:], metadata[-20:])
    gallery.delete(["50", "51"])
    run_queries(gallery, vectors[size:])
    if size < 100:
        for rerank in (*METHODS, "joint", {"k1": 5}):
            nearkin.evaluate(gallery, rerank=rerank, per_query=True)
        nearkin.tune(gallery)
        gallery.set_defaults({"smooth": 2, "lambda": 0.3}, "a test")
        gallery.put(["newer"], vectors[-2:-1], metadata[-2:-1])
        run_queries(gallery, vectors[size:])
    gallery.compact()


if __name__ == "__main__":
    load_kernels()
    warm_kernels, root = list_loaded_kernels(), Path(sys.argv[1])
    assert warm_kernels
    run_jobs(root / "small", 90, metric="ip")
    run_jobs(root / "graph", 1100, index="HNSW8")
    run_jobs(root / "shards", 200, shards=2)
    run_jobs(root / "automatic", 8300)
    knn_graph.MAX_EXACT_ROWS = 1000
    run_jobs(root / "cells", 1600, metric="l2", index="IVF16,SQ8")
    print(*sorted(list_loaded_kernels() - warm_kernels), sep="\n", end="")
