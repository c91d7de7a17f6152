"""The routes that identify, cluster and find duplicates."""

from functools import partial
from typing import Annotated

import orjson
from fastapi import Form, Request, UploadFile
from starlette.responses import Response

from nearkin.compute.vector_validation import as_vectors
from nearkin.errors import LimitError
from nearkin.groups.identification.identify_requests import prepare_identify_batch, prepare_identify_query
from nearkin.local_gallery import Gallery
from nearkin.models.base import decode_vector
from nearkin.models.groups import (
    ClusterBody,
    Clustering,
    Duplicates,
    DuplicatesBody,
    Identification,
    IdentifyBatchBody,
    IdentifyBatchReply,
    IdentifyBody,
    IdentifyOptions,
)
from nearkin.server.http.job_responses import JOB_RESPONSES, run_job
from nearkin.server.http.json_bodies import make_json_response
from nearkin.server.http.routing import GalleryDependency, WorkerDependency, add_fast_route, make_router
from nearkin.server.http.uploads import (
    BoxField,
    ImageFile,
    JsonField,
    parse_box_field,
    parse_json_field,
    validate_form_fields,
)
from nearkin.server.workers.scheduler import MAX_LIGHT_VALUES

router = make_router("groups")


@add_fast_route(router, "/identify", response_model=Identification)
async def identify(body: IdentifyBody, worker: WorkerDependency, served: GalleryDependency) -> bytes:
    """Return the identity that a query shows, or null for an impostor, at the given false-alarm rate."""
    snapshot, cache = await served.get_snapshot(), served.identification_cache
    vector = vectors = None
    if body.vector is not None:
        vector = decode_vector(body.vector)
    if body.vectors is not None:
        vectors = [decode_vector(view) for view in body.vectors]
    query = prepare_identify_query(snapshot, vector, body.id, vectors, body.ids, body)
    identify_query = partial(cache.identify, query, orjson.Fragment)
    if cache.estimate_cost(query) * snapshot.dimension <= MAX_LIGHT_VALUES:
        return orjson.dumps(identify_query()[0])
    return orjson.dumps((await worker.scheduler.run_in_thread(identify_query))[0])


@router.post("/identify/batch", response_model=IdentifyBatchReply)
async def identify_batch(
    body: IdentifyBatchBody, worker: WorkerDependency, served: GalleryDependency
) -> Response:
    """Identify each of many vectors, with the same options."""
    if len(body.vectors) > body.max_batch_size:
        raise LimitError(f"got {len(body.vectors):,} queries; the limit at this k is {body.max_batch_size:,}")
    snapshot = await served.get_snapshot()

    def identify_vectors() -> Response:
        vectors = [
            as_vectors(decode_vector(vector), snapshot.dimension, f"query {index}".format)[0]
            for index, vector in enumerate(body.vectors)
        ]
        request = prepare_identify_batch(snapshot, vectors, body)
        return make_json_response({"results": served.identification_cache.identify(request, orjson.Fragment)})

    return await worker.scheduler.run_in_thread(identify_vectors)


@router.post("/identify/image", response_model=Identification)
async def identify_image(
    request: Request,
    worker: WorkerDependency,
    served: GalleryDependency,
    image: ImageFile,
    box: BoxField = None,
    options: Annotated[UploadFile | str | None, JsonField(IdentifyOptions), Form()] = None,
) -> Response:
    """Return the identity that an image, or a crop of it, shows."""
    await validate_form_fields(request, "image", "box", "options")
    identify_options, corners = await parse_json_field(IdentifyOptions, options), parse_box_field(box)
    content, snapshot = await image.read(), await served.get_snapshot()

    def embed_and_identify() -> Response:
        vector = served.model.embed_image(snapshot, content, corners)
        query = prepare_identify_query(snapshot, vector, None, None, None, identify_options)
        return make_json_response(served.identification_cache.identify(query, orjson.Fragment)[0])

    return await worker.scheduler.run_in_thread(embed_and_identify)


@router.post("/cluster", response_model=Clustering, responses=JOB_RESPONSES)
async def cluster_items(body: ClusterBody, request: Request, served: GalleryDependency) -> Response:
    """Group the items that show the same thing. Every item appears once, and the largest cluster is first."""
    return await run_job(request, served, partial(Gallery.cluster, **dict(body)))


@router.post("/duplicates", response_model=Duplicates, responses=JOB_RESPONSES)
async def find_duplicates(body: DuplicatesBody, request: Request, served: GalleryDependency) -> Response:
    """List the groups of exact and near duplicates, the largest first, each with its best copy first."""
    return await run_job(request, served, partial(Gallery.duplicates, **dict(body)))
