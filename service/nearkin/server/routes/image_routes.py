"""The routes that embed, preview and return images."""

from typing import Annotated

import xxhash
from fastapi import Form, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from nearkin.embed.images import encode_thumbnail, load_thumbnail, open_image
from nearkin.errors import NotFoundError
from nearkin.gallery.snapshot import Snapshot
from nearkin.local_gallery import Gallery
from nearkin.server.http.json_bodies import make_json_response
from nearkin.server.http.routing import GalleryDependency, WorkerDependency, make_router
from nearkin.server.http.uploads import BoxField, ImageFile, parse_box_field, validate_form_fields

router = make_router("images")


class EmbeddingReply(BaseModel):
    """The embedding of an image."""

    vector: list[float] = Field(description="For `vector`, `vectors` or `unlike` of a query.")


@router.post("/embed", response_model=EmbeddingReply)
async def embed_image(
    request: Request,
    worker: WorkerDependency,
    served: GalleryDependency,
    image: ImageFile,
    box: BoxField = None,
) -> Response:
    """Embed an image, or a crop of it, with the gallery's model."""
    await validate_form_fields(request, "image", "box")
    gallery, content, corners = await served.get_gallery(), await image.read(), parse_box_field(box)
    vector = await worker.scheduler.run_in_thread(lambda: gallery.embed(content, corners))
    return make_json_response({"vector": vector})


@router.post("/preview", include_in_schema=False)
async def preview_image(
    request: Request,
    worker: WorkerDependency,
    image: ImageFile,
    box: BoxField = None,
    side: Annotated[int, Form(ge=1, le=2048)] = 1024,
) -> Response:
    """Return a reduced copy of an image for the page, with the original size in the header `Picture-Size`.

    Browsers cannot decode every format, and ignore the EXIF rotation of some. A box that is drawn on this
    copy selects the same region on the server.
    """
    await validate_form_fields(request, "image", "box", "side")
    content, corners = await image.read(), parse_box_field(box)

    def render_preview() -> Response:
        decoded = open_image(content, corners)
        headers = {"Picture-Size": f"{decoded.width}x{decoded.height}"}
        return _make_image_response(encode_thumbnail(decoded, side), headers)

    return await worker.scheduler.run_in_thread(render_preview)


@router.get(
    "/pictures/{id:text}",
    response_class=Response,
    responses={
        200: {"content": {"image/jpeg": {}, "image/png": {}}},
        304: {"description": "The thumbnail still has the ETag in `If-None-Match`"},
    },
)
async def get_thumbnail(
    id: str, request: Request, worker: WorkerDependency, served: GalleryDependency
) -> Response:
    """Get the thumbnail of an item, or of one of the gallery's own queries, if the gallery has its image."""
    gallery, snapshot = await served.get_gallery(), await served.get_snapshot()
    content = await worker.scheduler.run_in_thread(lambda: _read_thumbnail(gallery, snapshot, id))
    # Browsers must revalidate, since an image may be replaced or erased.
    headers = {"Cache-Control": "private, no-cache", "ETag": f'"{xxhash.xxh3_64_hexdigest(content)}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return _make_image_response(content, headers)


def _make_image_response(content: bytes, headers: dict[str, str]) -> Response:
    media_type = "image/png" if content.startswith(b"\x89PNG") else "image/jpeg"
    return Response(content, media_type=media_type, headers=headers)


def _read_thumbnail(gallery: Gallery, snapshot: Snapshot, id: str) -> bytes:
    """Return the thumbnail that is stored with an item, or else create one from the gallery's images."""
    row, image_directory = snapshot.get_row(id), snapshot.manifest.request.images
    if row is not None and (stored_thumbnail := snapshot.catalogue.get_thumbnail(row)):
        return stored_thumbnail
    if not image_directory:
        raise NotFoundError(
            f"there is no image of {id!r:.100}; put the item with its `image`, "
            "or build the gallery with `nearkin build --images DIR`"
        )
    if row is None:
        queries = gallery.source_queries
        if not (queries and queries.ids and id in queries.ids):
            snapshot.require_row(id)  # Raises the usual error for an unknown id.
    return load_thumbnail(gallery.path / image_directory, id)
