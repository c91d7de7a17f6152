"""Encoding Python arguments as request bodies, and decoding replies as the results of `Gallery`."""

import base64
import io
import json
import os
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import orjson
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from nearkin import limits
from nearkin.client.transport import Request
from nearkin.compute.vector_validation import as_vectors
from nearkin.core import Floats
from nearkin.embed.images import Box, ImageInput, open_image, validate_box
from nearkin.errors import InputError, LimitError, NotFoundError
from nearkin.gallery.results import Item
from nearkin.models.base import decode_vector
from nearkin.models.search import ExplainedHit, Hit, QueryOptions

_MAX_URL_OPTIONS_LENGTH = 2_000
"""Longer options go in the body, since proxies limit a URL to about 8,000 characters."""


def encode_vector(vector: NDArray[np.floating]) -> str:
    """Encode a vector as base64 of little-endian float32, the precision in which a gallery compares it."""
    return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()


def encode_query_vector(vector: ArrayLike) -> str:
    """Encode the vector of one query."""
    vectors = as_vectors(vector, None, "the query".format)
    if len(vectors) != 1:
        raise InputError(
            f"got {len(vectors)} vectors where one query was expected; search them as a batch, or give "
            "several views of one object as `vectors`"
        )
    return encode_vector(vectors[0])


def encode_query(
    vector: ArrayLike | None,
    id: str | None,
    vectors: ArrayLike | None = None,
    ids: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Return a query as request fields. The server validates that exactly one form of it is present."""
    if isinstance(ids, str):
        raise InputError(f"ids is the string {ids!r:.60}; give a list of ids, or one as id")
    fields: dict[str, Any] = {}
    if vector is not None:
        fields["vector"] = encode_query_vector(vector)
    if id is not None:
        fields["id"] = str(id)
    if ids is not None:
        fields["ids"] = list(map(str, ids))
    if isinstance(vectors, Sequence) and not vectors:
        fields["vectors"] = []
    elif vectors is not None:
        fields["vectors"] = list(map(encode_vector, as_vectors(vectors, None, "view {}".format)))
    view_count = len(fields.get("ids", ())) + len(fields.get("vectors", ()))
    if view_count > limits.VIEWS:
        raise LimitError(f"the query has {view_count} views; the limit is {limits.VIEWS}")
    return fields


def encode_options(options: QueryOptions) -> dict[str, Any]:
    """Return the options that the caller set as request fields."""
    fields = {name: getattr(options, name) for name in options.model_fields_set}
    if fields.get("rerank") is not None:
        fields["rerank"] = fields["rerank"].to_json()
    if options.unlike:
        fields["unlike"] = [
            example if isinstance(example, str) else encode_query_vector(example)
            for example in options.unlike
        ]
    if fields.get("max_distance") == np.inf:
        del fields["max_distance"]
    return {name: value for name, value in fields.items() if value is not None}


def build_batch_request(
    queries: Floats, fields: Mapping[str, Any], cameras: Sequence[str | int | None] | None = None
) -> Request:
    """Return the request that searches for each row of `queries`, with `fields` and its own camera."""
    options = encode_json(fields)
    if cameras or len(options) > _MAX_URL_OPTIONS_LENGTH:
        bodies = [{"vector": encode_vector(query), **fields} for query in queries]
        for body, camera in zip(bodies, cameras or (), strict=False):
            body["camera"] = camera
        return Request("POST", "/search/batch", encode_body(queries=bodies))
    npy_file = io.BytesIO()
    np.save(npy_file, queries)
    return Request("POST", "/search/batch", npy_file.getvalue(), {"options": options}, "application/x-npy")


def encode_item(
    id: str,
    metadata: bytes,
    vector: NDArray[np.floating] | None = None,
    image: ImageInput | None = None,
    box: Box | None = None,
) -> bytes:
    """Encode one item of a put or a patch. `metadata` is JSON already."""
    item: dict[str, object] = {"id": id, "metadata": orjson.Fragment(metadata)}
    if vector is not None:
        item["vector"] = encode_vector(vector)
    if image is not None:
        content, edges = encode_image(image, box)
        item["image"] = base64.b64encode(content).decode()
        if edges is not None:
            item["box"] = edges
    return orjson.dumps(item)


def encode_image(image: ImageInput, box: Box | None) -> tuple[bytes, list[float] | None]:
    """Return an image file's bytes, and the box that the server is to crop.

    An image in memory is cropped here and encoded losslessly, so that it gets the same vector as locally.
    """
    edges = None if box is None else validate_box(box)
    if isinstance(image, bytes):
        return image, edges
    if isinstance(image, str | os.PathLike):
        return read_image_bytes(image), edges
    buffer = io.BytesIO()
    open_image(image, edges).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue(), None


def read_image_bytes(image: Path | str) -> bytes:
    """Read an image file."""
    try:
        with Path(image).open("rb") as file:
            content = file.read(limits.IMAGE_BYTES + 1)
    except FileNotFoundError, IsADirectoryError:
        raise NotFoundError(f"{image} is not a file: check the path") from None
    except OSError as error:
        raise InputError(f"{image} cannot be read: {error.strerror}") from error
    if len(content) > limits.IMAGE_BYTES:
        raise LimitError(f"{image} is larger than the limit of {limits.IMAGE_BYTES:,} bytes for an image")
    return content


def encode_json(value: object) -> str:
    """Encode options or a filter. orjson would encode NaN as null, which has another meaning."""
    try:
        return json.dumps(value, default=_convert_to_builtin, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise InputError("the call has NaN, infinity or a circular reference; give finite numbers") from None
    except (TypeError, RecursionError) as error:
        raise InputError(f"the call has a value that JSON cannot represent: {error}") from None


def encode_body(**fields: object) -> bytes:
    """Encode the fields that are not None as a JSON object."""
    return encode_json({name: value for name, value in fields.items() if value is not None}).encode()


def quote_path_segment(text: str) -> str:
    """Quote an id or a name for a URL. Dots are quoted too, so that ".." is not resolved as a path."""
    return quote(text, safe="", errors="replace").replace(".", "%2E")


def decode_result[T](result_class: type[T], reply: object) -> T:
    """Decode a reply as a dataclass, ignoring the fields that only a newer server knows."""
    result: T = _get_type_adapter(result_class).validate_python(reply)  # type: ignore[arg-type]
    return result


def decode_hits(reply: Mapping[str, Any]) -> list[Hit]:
    """Decode the reply of a search."""
    hits = reply["hits"]
    if hits and hits[0].get("explanation"):
        return [decode_result(ExplainedHit, hit) for hit in hits]
    return [
        Hit(hit["id"], hit["distance"], hit["original_distance"], hit["original_rank"], hit["metadata"])
        for hit in hits
    ]


def decode_item(reply: Mapping[str, Any]) -> Item:
    """Decode one item, whose vector may be absent."""
    vector = reply.get("vector")
    if vector is not None:
        vector = decode_vector(vector).astype(np.float32)
    return Item(reply["id"], vector, reply["metadata"])


@cache
def _get_type_adapter(result_class: type) -> TypeAdapter[Any]:
    return TypeAdapter(result_class)


def _convert_to_builtin(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "f":
            # Through its shortest decimal form, a float32 of 19.99 stays 19.99, as it does in a gallery.
            return np.asarray(value).astype(str).astype(float).tolist()
        return value.tolist()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it is a {type(value).__name__}")
