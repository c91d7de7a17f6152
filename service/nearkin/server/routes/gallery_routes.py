"""The routes that list, create, drop, alias, compact and fit galleries."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import Path, Request
from pydantic import Field
from starlette.responses import Response

from nearkin.core import ProgressCallback
from nearkin.embed.embedder import Embedder
from nearkin.embed.recipe import Recipe
from nearkin.errors import ConflictError, InputError, NearkinError, ReadOnlyError
from nearkin.gallery.info import Info, describe_gallery
from nearkin.local_gallery import Gallery
from nearkin.models.galleries import Alias, AliasBody, Aliases, DropReply, FitBody, FitResult, GalleryBody
from nearkin.server.error_responses import HttpError
from nearkin.server.http.access_control import Permission
from nearkin.server.http.job_responses import JOB_RESPONSES, run_job
from nearkin.server.http.json_bodies import make_json_response
from nearkin.server.http.routing import REQUIRES_WRITE, GalleryDependency, WorkerDependency, make_router
from nearkin.server.routes.status_routes import GalleryStatus, describe_status
from nearkin.server.workers.served_gallery import ServedGallery
from nearkin.server.workers.worker_state import WorkerState
from nearkin.store.gallery_root import GalleryRoot

router = make_router("galleries")

Name = Annotated[str, Path(description="Up to 64 ASCII letters, digits, dots, dashes and underscores.")]
_LOAD_TIMEOUT_SECONDS = 10
"""How long a listing waits for a gallery that was just added to the root."""


class GalleryList(Aliases):
    """The server's galleries, and what the request may do with them."""

    galleries: list[Info] = Field(description="The galleries that are ready, the default one first.")
    unavailable: list[GalleryStatus] = Field(description="The galleries that are damaged or still loading.")
    default: str | None = Field(description="The gallery that answers a request without `gallery`.")
    may_write: bool = Field(description="Whether the request has a read-write key.")
    has_root: bool = Field(description="Whether the server has a root, in which galleries can be created.")
    models: list[str] = Field(
        description="The models that a new gallery may have, those of `--allow-model` first."
    )


@router.get("/galleries", response_model=GalleryList)
async def list_galleries(request: Request, worker: WorkerDependency) -> Response:
    """List the galleries, each with its index, measured recall and re-ranking settings."""
    default, galleries = worker.galleries.get_default(), worker.galleries.list_galleries()
    infos = await asyncio.gather(*(_describe_if_ready(worker, served) for served in galleries.values()))
    ready_infos = {info.name: info for info in infos if info}
    default_name = default.name if default else None
    listing = {
        "galleries": sorted(ready_infos.values(), key=lambda info: info.name != default_name),
        "unavailable": [describe_status(galleries[name]) for name in galleries if name not in ready_infos],
        "aliases": _read_aliases(worker),
        "default": default_name,
        "may_write": request.state.permission >= Permission.WRITE,
        "has_root": worker.galleries.root is not None,
        "models": worker.config.allowed_models,
    }
    return make_json_response(listing)


@router.put("/galleries/{name:text}", response_model=Info, dependencies=REQUIRES_WRITE)
async def create_gallery(name: Name, body: GalleryBody, worker: WorkerDependency) -> Response:
    """Create an empty gallery in the root, to be filled with PUT /items. A name in use gets 409."""
    root = _get_root_for_change(worker, name)
    _validate_model(body.model, worker.config.allowed_models)

    def create_directory() -> None:
        directory = root.get_unused_directory(name)
        dimension, recipe = _resolve_model(body)
        options = body.model_dump(exclude={"dimension", "model"})
        try:
            Gallery.create(directory, dimension, recipe=recipe, **options)
        except InputError, FileNotFoundError:
            root.get_unused_directory(name)  # Raises the conflict if a concurrent request took the name.
            raise

    await worker.root_changes.run(create_directory)
    return await get_gallery(name, worker)


@router.get("/galleries/{name:text}", response_model=Info)
async def get_gallery(name: Name, worker: WorkerDependency) -> Response:
    """Describe one gallery, by its name or an alias."""
    served = worker.galleries.get_gallery(name)
    return make_json_response(describe_gallery(served.name, await served.get_snapshot()))


@router.delete("/galleries/{name:text}", response_model=DropReply, dependencies=REQUIRES_WRITE)
async def drop_gallery(name: Name, worker: WorkerDependency) -> Response:
    """Delete a gallery from the root permanently. Other files in its directory, such as images, are kept."""
    root = _get_root_for_change(worker, name)
    await worker.root_changes.run(lambda: root.drop_gallery(name))
    return make_json_response({"name": name})


@router.get("/aliases", response_model=Aliases)
async def list_aliases(worker: WorkerDependency) -> Response:
    """List the aliases, each with its target gallery."""
    return make_json_response({"aliases": _read_aliases(worker)})


@router.put("/aliases/{name:text}", response_model=Alias, dependencies=REQUIRES_WRITE)
async def set_alias(name: Name, body: AliasBody, worker: WorkerDependency) -> Response:
    """Create or switch an alias. Every request after the response gets the new gallery, and none fails.

    Writes that the new gallery lacks are carried over. If they cannot be, the response is 409.
    """
    root = _get_root_for_change(worker, name)
    await worker.galleries.get_gallery(body.gallery).get_snapshot()  # Raises if the target is unavailable.
    await worker.root_changes.run(lambda: root.set_alias(name, body.gallery, body.discard_writes))
    return make_json_response({"alias": name, "gallery": body.gallery})


@router.delete("/aliases/{name:text}", response_model=Alias, dependencies=REQUIRES_WRITE)
async def remove_alias(name: Name, worker: WorkerDependency) -> Response:
    """Remove an alias, and keep its gallery."""
    root = _get_root_for_change(worker, name)
    target = await worker.root_changes.run(lambda: root.remove_alias(name))
    return make_json_response({"alias": name, "gallery": target})


@router.post("/compact", response_model=Info, responses=JOB_RESPONSES, dependencies=REQUIRES_WRITE)
async def compact_gallery(request: Request, served: GalleryDependency) -> Response:
    """Compact now, and respond once deleted items are erased. It continues if the client disconnects."""
    return await run_job(request, served, _compact_and_describe, is_compaction=True)


@router.post("/fit", response_model=FitResult, responses=JOB_RESPONSES, dependencies=REQUIRES_WRITE)
async def fit_whitening(request: Request, body: FitBody, served: GalleryDependency) -> Response:
    """Learn a whitening from the items' labels, and apply it if held-out items gain. Searches continue."""
    return await run_job(request, served, partial(Gallery.fit_whitening, **dict(body)), is_compaction=True)


def _validate_model(model: str | None, allowed_models: tuple[str, ...]) -> None:
    """Reject other models: a path or a repository could make the server read any file or run any code."""
    if model is not None and model not in allowed_models:
        raise HttpError(
            403,
            "forbidden",
            f"the model {model!r:.200} is not allowed; use one of {', '.join(allowed_models)}, "
            "or allow it with `nearkin serve --allow-model MODEL`",
        )


def _resolve_model(body: GalleryBody) -> tuple[int, Recipe | None]:
    """Return the dimension of a new gallery, and the recipe of its model, which this loads."""
    if body.model is None:
        if body.dimension is None:
            raise InputError("give `dimension` for a gallery of vectors, or `model` for one of images")
        return body.dimension, None
    embedder = Embedder(Recipe(body.model))
    if body.dimension not in (None, embedder.dimension):
        raise InputError(
            f"dimension is {body.dimension}, but {body.model} has {embedder.dimension}; omit `dimension`"
        )
    return embedder.dimension, embedder.recipe


def _compact_and_describe(gallery: Gallery, progress: ProgressCallback) -> Info:
    gallery.compact(progress=progress)
    return gallery.info()


async def _describe_if_ready(worker: WorkerState, served: ServedGallery) -> Info | None:
    timeout_seconds = None if served.name in worker.galleries.path_galleries else _LOAD_TIMEOUT_SECONDS
    with suppress(NearkinError, OSError, TimeoutError):
        return describe_gallery(served.name, await asyncio.wait_for(served.get_snapshot(), timeout_seconds))
    return None


def _read_aliases(worker: WorkerState) -> dict[str, str]:
    with suppress(OSError):
        if worker.galleries.root:
            return worker.galleries.root.list_aliases()
    return {}


def _get_root_for_change(worker: WorkerState, name: str) -> GalleryRoot:
    """Return the root, or raise if the gallery or alias `name` cannot be changed there."""
    if not worker.galleries.root:
        raise ReadOnlyError(
            "this server has no directory for galleries and aliases; start it with `nearkin serve --root DIR`"
        )
    if name in worker.galleries.path_galleries:
        raise ConflictError(f"{name!r} was given as a PATH when the server started, so it cannot be changed")
    return worker.galleries.root
