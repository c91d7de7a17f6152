"""Describing a gallery."""

from nearkin.gallery.results import Info
from nearkin.gallery.snapshot import Snapshot
from nearkin.rerank.methods import METHODS
from nearkin.rerank.settings import Rerank

__all__ = ["Info", "describe_gallery"]


def describe_gallery(name: str, snapshot: Snapshot) -> Info:
    """Describe the gallery that is called `name`, as it is in `snapshot`."""
    manifest, request = snapshot.manifest, snapshot.manifest.request
    unused = manifest.index != "Flat" and not manifest.search_parameters
    return Info(
        name=name,
        version=snapshot.version,
        size=snapshot.size,
        dimension=snapshot.dimension,
        metric=snapshot.metric,
        index=manifest.index + " (below the recall target, so searches scan)" * unused,
        shards=request.shards,
        recall=manifest.recall,
        graph_recall=manifest.graph_recall,
        approximate_vectors=request.approximate,
        rerank=dict(snapshot.defaults),
        reranks=not snapshot.resolve_method(None).keeps_plain_order,
        method_defaults={name: Rerank.parse(snapshot.resolve_method(name)).to_json() for name in METHODS},
        reason=manifest.reason,
        model=request.embedding and request.embedding["model"],  # type: ignore[arg-type]
        pictures=request.images is not None or snapshot.catalogue.has_thumbnails,
        local_features=snapshot.catalogue.has_local_features,
        text_search=request.embedding.get("text_encoder") if request.embedding else False,
        read_only=request.read_only,
        pending_changes=snapshot.change_count,
        fitted_on=snapshot.whitening.description if snapshot.whitening else None,
    )
