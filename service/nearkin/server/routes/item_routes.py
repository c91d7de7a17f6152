"""The routes that read and write items."""

import base64
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import orjson
from fastapi import Query
from starlette.responses import Response

from nearkin import limits
from nearkin.core import Doubles, Floats
from nearkin.errors import InputError
from nearkin.gallery import listing
from nearkin.gallery.results import Item
from nearkin.gallery.writes.mutations import require_precondition
from nearkin.local_gallery import Gallery
from nearkin.models.base import decode_base64, decode_vector
from nearkin.models.items import (
    DeleteBody,
    FacetsBody,
    FacetsReply,
    ItemBody,
    ItemReply,
    PageReply,
    PatchBody,
    PutBody,
    WriteReply,
    build_facets_reply,
)
from nearkin.server.http.json_bodies import make_json_response
from nearkin.server.http.routing import (
    REQUIRES_WRITE,
    GalleryDependency,
    GalleryName,
    WorkerDependency,
    add_fast_route,
    make_router,
)
from nearkin.server.workers.gallery_registry import AliasSwitchedError
from nearkin.server.workers.worker_state import WorkerState

router = make_router("items")


@add_fast_route(router, "/items", "PUT", response_model=WriteReply, dependencies=REQUIRES_WRITE)
async def put_items(body: PutBody, worker: WorkerDependency, gallery: GalleryName = None) -> bytes:
    """Add or replace items atomically. The response is sent once they are durable and visible to searches."""

    def apply_put(target: Gallery) -> int:
        dimension = target.get_snapshot().dimension
        contents = [_decode_item(index, item, dimension) for index, item in enumerate(body.items)]
        target.put(
            [item.id for item in body.items],
            [vector for vector, _ in contents],
            [item.metadata for item in body.items],
            pictures=[image for _, image in contents],
            boxes=[item.box for item in body.items],
        )
        return len(body.items)

    return await _run_write(worker, gallery, apply_put)


@add_fast_route(router, "/items", "PATCH", response_model=WriteReply, dependencies=REQUIRES_WRITE)
async def patch_items(body: PatchBody, worker: WorkerDependency, gallery: GalleryName = None) -> bytes:
    """Change only metadata, by id or by filter, atomically. The order of hits does not change."""
    is_by_filter = body.items is None
    if (body.filter is not None, body.metadata is not None) != (is_by_filter, is_by_filter):
        raise InputError("give either `items`, each with its `id` and `metadata`, or `filter` and `metadata`")

    def apply_patch(target: Gallery) -> int:
        if body.items is None:
            return target.patch(filter=body.filter, metadata=body.metadata)
        ids, patches = [item.id for item in body.items], [item.metadata for item in body.items]
        return target.patch(ids, patches, missing_ok=body.missing_ok)

    return await _run_write(worker, gallery, apply_patch)


@router.get("/items", response_model=PageReply)
async def list_items(
    worker: WorkerDependency,
    served: GalleryDependency,
    limit: Annotated[int, Query(ge=1, le=limits.BATCH)] = 100,
    cursor: Annotated[str | None, Query(description="The `next` of the previous page.")] = None,
    offset: Annotated[int, Query(ge=0, description="Items to skip, instead of a cursor.")] = 0,
    filter: Annotated[str | None, Query(description="A filter, as JSON.")] = None,
    id_contains: Annotated[
        str, Query(max_length=limits.ID_LENGTH, description="A substring of the id, case-insensitive.")
    ] = "",
    vectors: Annotated[
        bool | Literal["base64"], Query(description="Include vectors: as numbers, or as float32 in base64.")
    ] = False,
) -> Response:
    """List items in the order in which they were first written, and count those that match.

    Following `next` returns each item that exists throughout exactly once, whatever is written meanwhile.
    """
    condition, snapshot = _build_filter(filter, id_contains), await served.get_snapshot()

    def read_page() -> Response:
        page = listing.get_page(snapshot, condition, cursor, offset, limit, bool(vectors))
        items = [_format_item(item, vectors == "base64") for item in page.items]
        return make_json_response({**vars(page), "items": items})

    return await worker.scheduler.run_in_thread(read_page)


@router.post("/facets", response_model=FacetsReply)
async def count_values(body: FacetsBody, worker: WorkerDependency, served: GalleryDependency) -> Response:
    """List each value of a metadata field with its number of items, the most frequent first."""
    snapshot = await served.get_snapshot()

    def read_counts() -> Response:
        counts = listing.count_field_values(snapshot, body.field, body.filter, body.limit)
        return make_json_response(build_facets_reply(counts))

    return await worker.scheduler.run_in_thread(read_counts)


@add_fast_route(router, "/items/delete", response_model=WriteReply, dependencies=REQUIRES_WRITE)
async def delete_items(body: DeleteBody, worker: WorkerDependency, gallery: GalleryName = None) -> bytes:
    """Delete items by id or by filter, atomically. The next compaction erases their data from the disk."""
    return await _run_write(
        worker,
        gallery,
        lambda target: target.delete(body.ids, filter=body.filter, missing_ok=body.missing_ok),
    )


@router.get("/items/{id:text}", response_model=ItemReply)
async def get_item(id: str, served: GalleryDependency) -> Response:
    """Read one item. An id may contain slashes."""
    snapshot = await served.get_snapshot()
    return make_json_response(listing.get_item(snapshot, snapshot.require_row(id)))


@router.delete("/items/{id:text}", response_model=WriteReply, dependencies=REQUIRES_WRITE)
async def delete_item(id: str, worker: WorkerDependency, gallery: GalleryName = None) -> Response:
    """Delete one item. The next compaction erases its data from the disk."""
    content = await _run_write(worker, gallery, lambda target: target.delete([id]))
    return Response(content, media_type="application/json")


async def _run_write(worker: WorkerState, name: str | None, write: Callable[[Gallery], int]) -> bytes:
    """Run `write`, which returns the number of items that it changed, and return the response's JSON.

    If `name` is an alias that is switched before the commit, the write goes to the alias's new gallery.
    """

    def write_if_current(gallery: Gallery, gallery_name: str) -> int:
        with require_precondition(partial(worker.galleries.validate_alias, name, gallery_name)):
            return write(gallery)

    while True:
        served = worker.galleries.get_gallery(name)
        gallery, reader = await served.get_gallery(), await served.get_reader()
        with suppress(AliasSwitchedError):
            item_count = await worker.scheduler.writes.run(partial(write_if_current, gallery, served.name))
            return orjson.dumps({"count": item_count, "size": reader.cached_snapshot.size})


def _decode_item(index: int, item: ItemBody, dimension: int) -> tuple[Doubles | Floats | None, bytes | None]:
    """Return an item's vector and its image, of which exactly one is None."""
    try:
        if item.image is not None and item.vector is None:
            return None, decode_base64(item.image, "the image")
        if item.vector is None or item.image is not None:
            raise InputError("give either a vector or an image")
        vector = decode_vector(item.vector)
        if len(vector) != dimension:
            raise InputError(f"the vector has {len(vector)} dimensions but the gallery has {dimension}")
    except InputError as error:
        raise type(error)(f"item {index} ({item.id!r:.100}): {error}") from None
    return vector, None


def _build_filter(filter_json: str | None, id_contains: str) -> dict[str, Any] | None:
    """Combine the query parameters `filter` and `id_contains` into one filter."""
    conditions = []
    if filter_json is not None:
        conditions.append(_parse_filter_json(filter_json))
    if id_contains:
        conditions.append({"$id": {"contains": id_contains}})
    if len(conditions) > 1:
        return {"and": conditions}
    return next(iter(conditions), None)


def _parse_filter_json(filter_json: str) -> dict[str, Any]:
    try:
        condition = orjson.loads(filter_json)
    except orjson.JSONDecodeError as error:
        raise InputError(f"the filter is not valid JSON: {error}") from None
    if not isinstance(condition, dict):
        raise InputError(f'the filter is {filter_json!r:.60}; give an object, such as {{"camera": 3}}')
    return condition


def _format_item(item: Item, use_base64: bool) -> dict[str, object]:
    fields: dict[str, object] = {"id": item.id, "metadata": item.metadata}
    if item.vector is not None:
        fields["vector"] = item.vector
        if use_base64:
            fields["vector"] = base64.b64encode(item.vector.astype("<f4").tobytes()).decode()
    return fields
