"""The routes that search and re-rank."""

import io
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Annotated

import numpy as np
from fastapi import Form, Query, Request, UploadFile
from starlette.responses import Response, StreamingResponse

from nearkin import limits
from nearkin.core import Floats
from nearkin.errors import InputError, LimitError
from nearkin.gallery.image_embedding import embed_text_body, prepare_image_search
from nearkin.gallery.search.plan import plan_search
from nearkin.local_gallery import Gallery
from nearkin.models.base import decode_vector
from nearkin.models.search import (
    BatchBody,
    BatchReply,
    CandidatesBody,
    SearchBody,
    SearchOptions,
    SearchReply,
)
from nearkin.server.http.json_bodies import make_json_response, parse_json
from nearkin.server.http.routing import (
    NPY_REQUEST_BODY,
    GalleryDependency,
    WorkerDependency,
    add_fast_route,
    make_router,
)
from nearkin.server.http.uploads import (
    BoxField,
    ImageFile,
    JsonField,
    parse_box_field,
    parse_json_field,
    validate_form_fields,
)
from nearkin.server.workers.batching import search_requests, search_to_json, search_vectors
from nearkin.server.workers.scheduler import ThreadQueue

router = make_router("search")

_STEP_SECONDS = 0.02
_MAX_BUFFERED_BYTES = 4 << 20
"""A longer response to a batch is streamed."""


@add_fast_route(router, "/search", response_model=SearchReply)
async def search(body: SearchBody, worker: WorkerDependency, served: GalleryDependency) -> bytes:
    """Find the nearest items to a vector, an item or a text, re-ranked as `rerank` specifies."""
    snapshot = await served.get_snapshot()
    if body.text is not None:
        body = await worker.scheduler.run_in_thread(partial(embed_text_body, served.model, snapshot, body))
    return await worker.scheduler.search(snapshot, body)


@router.post("/search/batch", response_model=BatchReply, openapi_extra=NPY_REQUEST_BODY)
async def search_batch(
    request: Request,
    worker: WorkerDependency,
    served: GalleryDependency,
    body: BatchBody | None = None,
    options: Annotated[
        str | None, Query(description="With a `.npy` body: the options of every search, as JSON.")
    ] = None,
) -> Response:
    """Run many searches, given as JSON or as a `.npy` file with one query in each row."""
    snapshot = await served.get_snapshot()
    if body is None:
        shared_options, vectors = parse_json(SearchOptions, options or "{}"), _parse_npy(await request.body())
        windows = search_vectors(snapshot, vectors, shared_options, worker.metrics)
    elif options is None:
        for index, query in enumerate(body.queries):
            if query.text is not None:
                embed = partial(embed_text_body, served.model, snapshot, query)
                body.queries[index] = await worker.scheduler.batches.run(embed)
        windows = search_requests(snapshot, body.queries, worker.metrics)
    else:
        raise InputError("`options` applies to a .npy body; in JSON, each query has its own options")
    return await _BatchWriter(windows, worker.scheduler.batches).build_response()


@router.post("/search/image", response_model=SearchReply)
async def search_image(
    request: Request,
    worker: WorkerDependency,
    served: GalleryDependency,
    image: ImageFile,
    box: BoxField = None,
    options: Annotated[UploadFile | str | None, JsonField(SearchOptions), Form()] = None,
) -> Response:
    """Find the nearest items to an image, or to a crop of it, embedded with the gallery's model."""
    await validate_form_fields(request, "image", "box", "options")
    search_options, corners = await parse_json_field(SearchOptions, options), parse_box_field(box)
    content, snapshot = await image.read(), await served.get_snapshot()
    plan = plan_search(snapshot, search_options)

    def embed_and_search() -> bytes:
        # A rebuild may change the model meanwhile, so embed with the model of the searched snapshot.
        image_plan, query = prepare_image_search(served.model, snapshot, plan, content, corners)
        return search_to_json(snapshot, image_plan, query, worker.metrics)[0]

    return Response(await worker.scheduler.run_in_thread(embed_and_search), media_type="application/json")


@router.post("/rerank", response_model=SearchReply)
async def rerank(body: CandidatesBody, worker: WorkerDependency, served: GalleryDependency) -> Response:
    """Re-rank candidates that another engine found."""
    if (body.ids is None) == (body.candidates is None):
        raise InputError("give either `ids`, for items of the gallery, or `candidates`, each with its vector")
    gallery = await served.get_gallery()
    return await worker.scheduler.run_in_thread(lambda: _rerank_candidates(gallery, body))


def _rerank_candidates(gallery: Gallery, body: CandidatesBody) -> Response:
    ids, vector, vectors = body.ids or [], None, None
    if body.vector is not None:
        vector = decode_vector(body.vector)
    if body.candidates:
        ids = [candidate.id for candidate in body.candidates]
        vectors = [decode_vector(candidate.vector) for candidate in body.candidates]
    hits = gallery.rerank(
        ids, vector, id=body.id, vectors=vectors, metric=body.metric, rerank=body.rerank, camera=body.camera
    )
    return make_json_response({"hits": hits[: body.k]})


def _parse_npy(content: bytes) -> Floats:
    try:
        vectors: Floats = np.atleast_2d(np.load(io.BytesIO(content)))
    except Exception as error:  # NumPy's header parser raises many exception types.
        raise InputError(
            f"the body is not a complete .npy file of numbers ({error!s:.200}); write it with np.save"
        ) from None
    if vectors.ndim > 2:
        raise InputError(
            f"query 0 has the shape {vectors.shape[1:]}; send an array with one vector in each row"
        )
    if len(vectors) > limits.BATCH:
        raise LimitError(f"the batch has {len(vectors)} queries; the limit is {limits.BATCH}, so split it")
    return vectors


class _BatchWriter:
    """Builds the response to a batch in short steps, between which other batches run or it is cancelled."""

    def __init__(self, windows: Iterator[list[bytes]], queue: ThreadQueue) -> None:
        self._windows, self._queue = windows, queue
        self._chunks, self._buffered_bytes, self._separator = [b'{"results":['], 0, b""
        self._is_complete = False

    async def build_response(self) -> Response:
        with self._queue.reserve_slot():
            await self._fill_buffer()
        if self._is_complete:
            return Response(self._drain_buffer(), media_type="application/json")
        return StreamingResponse(self._generate_chunks(), media_type="application/json")

    async def _generate_chunks(self) -> AsyncIterator[bytes]:
        with self._queue.reserve_slot(admitted=True):
            while not self._is_complete:
                yield self._drain_buffer()
                await self._fill_buffer()
        yield self._drain_buffer()

    async def _fill_buffer(self) -> None:
        while not self._is_complete and self._buffered_bytes < _MAX_BUFFERED_BYTES:
            await self._queue.run_step(self._run_step)

    def _run_step(self) -> None:
        deadline = time.monotonic() + _STEP_SECONDS
        for responses in self._windows:
            if responses:
                self._chunks += [self._separator, b",".join(responses)]
                self._buffered_bytes += len(self._chunks[-1])
                self._separator = b","
            if self._buffered_bytes >= _MAX_BUFFERED_BYTES or time.monotonic() > deadline:
                return
        self._chunks.append(b"]}")
        self._is_complete = True

    def _drain_buffer(self) -> bytes:
        chunks, self._chunks, self._buffered_bytes = self._chunks, [], 0
        return b"".join(chunks)
