"""The routes for health probes and metrics."""

from dataclasses import dataclass

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse, Response

from nearkin.gallery.info import describe_gallery
from nearkin.server.http.json_bodies import make_json_response
from nearkin.server.http.routing import WorkerDependency, make_router
from nearkin.server.workers.served_gallery import READY_STATUSES, STATUSES, ServedGallery, Status

router = make_router("status")
probe_router = APIRouter(tags=["status"])


@dataclass(frozen=True)
class GalleryStatus:
    """The status of one gallery."""

    name: str
    status: Status
    problem: str | None
    version: str | None
    size: int | None


class ProbeReply(BaseModel):
    """The response to a probe, which reveals nothing about the galleries."""

    status: str


class HealthReply(BaseModel):
    """The status of the server."""

    status: Status = Field(description="A `degraded` server still answers searches.")
    galleries: list[GalleryStatus] | None = Field(None, description="Only for requests that may search.")


def describe_status(served: ServedGallery) -> GalleryStatus:
    """Return the status of `served` as of its last poll."""
    status, problem = served.get_status()
    snapshot = served.latest_snapshot
    if snapshot is None:
        return GalleryStatus(served.name, status, problem, None, None)
    return GalleryStatus(served.name, status, problem, snapshot.version, snapshot.size)


@probe_router.head("/livez", include_in_schema=False)
@probe_router.get("/livez", response_model=ProbeReply)
async def check_liveness() -> Response:
    """Check that the process responds."""
    return make_json_response({"status": "alive"})


@probe_router.head("/readyz", include_in_schema=False)
@probe_router.get("/readyz", response_model=ProbeReply, responses={503: {"model": ProbeReply}})
async def check_readiness(worker: WorkerDependency) -> Response:
    """Check that the galleries and the kernels are loaded. It fails whenever /health does."""
    if worker.galleries.get_status() in READY_STATUSES:
        return make_json_response({"status": "ready"})
    return make_json_response({"status": "not ready"}, 503)


@probe_router.head("/health", include_in_schema=False)
@probe_router.get("/health", response_model=HealthReply, responses={503: {"model": HealthReply}})
async def get_health(request: Request, worker: WorkerDependency) -> Response:
    """Report each gallery's status. It is 503 while loading, or when files are damaged or missing."""
    status = worker.galleries.get_status()
    report: dict[str, object] = {"status": status}
    if request.state.permission:
        report["galleries"] = [
            describe_status(served) for served in worker.galleries.list_galleries().values()
        ]
    return make_json_response(report, 200 if status in READY_STATUSES else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(worker: WorkerDependency) -> Response:
    """Get Prometheus metrics, summed over all workers."""
    infos, status_flags = [], {}
    for name, served in worker.galleries.list_galleries().items():
        current_status, _ = served.get_status()
        status_flags[name] = {str(status): status == current_status for status in STATUSES}
        if served.latest_snapshot:
            infos.append(describe_gallery(name, served.latest_snapshot))
    return Response(worker.metrics.render_text(infos, status_flags), media_type=CONTENT_TYPE_LATEST)
