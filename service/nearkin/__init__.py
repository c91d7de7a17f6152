"""Image retrieval with k-reciprocal re-ranking."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nearkin.client.gallery import connect
    from nearkin.errors import NearkinError
    from nearkin.evaluation.comparison import compare
    from nearkin.evaluation.evaluator import evaluate, evaluate_features
    from nearkin.evaluation.fit_validation import fit
    from nearkin.evaluation.tuning import tune
    from nearkin.local_gallery import Gallery
    from nearkin.models.search import Hit
    from nearkin.rerank.distance_matrix import rerank_distances, rerank_features
    from nearkin.rerank.settings import Rerank
    from nearkin.rerank.standalone import rerank_pool

__all__ = [
    "Gallery",
    "Hit",
    "NearkinError",
    "Rerank",
    "compare",
    "connect",
    "evaluate",
    "evaluate_features",
    "fit",
    "rerank_distances",
    "rerank_features",
    "rerank_pool",
    "tune",
]

_MODULES_BY_NAME = {
    "Gallery": "local_gallery",
    "Hit": "models.search",
    "NearkinError": "errors",
    "Rerank": "rerank.settings",
    "compare": "evaluation.comparison",
    "connect": "client.gallery",
    "evaluate": "evaluation.evaluator",
    "evaluate_features": "evaluation.evaluator",
    "fit": "evaluation.fit_validation",
    "rerank_distances": "rerank.distance_matrix",
    "rerank_features": "rerank.distance_matrix",
    "rerank_pool": "rerank.standalone",
    "tune": "evaluation.tuning",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `nearkin health` and the supervisor need no numba or FAISS."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'nearkin' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"nearkin.{_MODULES_BY_NAME[name]}"), name)
    return globals()[name]
