"""Splitting a call that exceeds the server's limits into several requests."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from nearkin import limits
from nearkin.client.serialization import decode_result, encode_item, quote_path_segment, read_image_bytes
from nearkin.client.transport import Request, Transport
from nearkin.compute.vector_validation import as_vectors, validate_norms
from nearkin.core import Floats, ProgressCallback
from nearkin.embed.images import ImageInput
from nearkin.errors import InputError, NearkinError, NotFoundError
from nearkin.gallery.results import Info
from nearkin.models.search import SearchOptions
from nearkin.paths import is_file
from nearkin.store.item_validation import EMPTY_METADATA

type Chunk = list[orjson.Fragment]

CHUNK_BYTES = limits.BODY_BYTES // 2
"""The size at which a request is full. An item of any size still fits the server's limit on its own."""
MAX_IMAGES_PER_REQUEST = 64
"""The server embeds the images of a request before it answers, so more would risk the timeout."""


@dataclass(frozen=True)
class ChunkedWrite:
    """A put, patch or delete whose items are sent as the list `list_field` of one or more requests."""

    request: Request
    list_field: str
    items: Sequence[Any]
    encode: Callable[[Any], bytes]
    """Encodes one of `items` as JSON. It runs as the chunks are sent, so only one is in memory."""
    max_chunk_length: int
    missing_ok: bool | None = None
    """None for a put, which has no such field."""

    def send(self, transport: Transport, validate: Callable[[Info], None], progress: ProgressCallback) -> int:
        """Send the write, and return the number of items that it changed.

        Before a write of several requests, `validate` gets the target gallery and may reject the write.
        """
        chunks = self._iter_chunks()
        first_chunk = next(chunks, None)
        if first_chunk is None:
            return 0
        if len(first_chunk) == len(self.items):
            return self._send_chunks(transport, [first_chunk], progress)
        # An alias is resolved once, so that a concurrent switch cannot split the write between galleries.
        target = fetch_info(transport)
        validate(target)
        chunks = chain([first_chunk], chunks)
        item_count = self._send_chunks(transport.copy_for_gallery(target.name), chunks, progress)
        # After a switch, the alias would lack an acknowledged write, so the new gallery gets all of it too.
        repeat = self if self.missing_ok is None else replace(self, missing_ok=True)
        while (current := fetch_info(transport)).name != target.name:
            target = current
            repeat._send_chunks(transport.copy_for_gallery(target.name), self._iter_chunks(), progress)
        return item_count

    def _iter_chunks(self) -> Iterator[Chunk]:
        return split_chunks(map(self.encode, self.items), self.max_chunk_length)

    def _send_chunks(self, transport: Transport, chunks: Iterable[Chunk], progress: ProgressCallback) -> int:
        fields = {} if self.missing_ok is None else {"missing_ok": self.missing_ok}
        sent_count = changed_count = 0
        for chunk in chunks:
            body = orjson.dumps({self.list_field: chunk, **fields})
            with offset_error_indices(sent_count, is_write=True):
                reply = transport.send(replace(self.request, body=body))
            changed_count += reply["count"]
            sent_count += len(chunk)
            progress("Writing", sent_count, len(self.items))
        return changed_count


def fetch_info(transport: Transport) -> Info:
    """Describe the gallery that the transport's name, alias or default currently resolves to."""
    name = transport.gallery
    if name is None:
        name = transport.send(Request("GET", "/galleries"))["default"]
    if name is None:
        # The server's error for any request to the default gallery says why there is none.
        transport.send(Request("GET", "/items", parameters={"limit": 1}))
        raise NotFoundError("the server has no default gallery; connect with gallery=NAME")
    request = Request("GET", f"/galleries/{quote_path_segment(name)}", parameters={"gallery": None})
    return decode_result(Info, transport.send(request))


def split_chunks(values: Iterable[bytes], max_length: int) -> Iterator[Chunk]:
    """Group JSON values into lists that each fit one request and have at most `max_length` values."""
    chunk: Chunk = []
    byte_count = 0
    for value in values:
        if chunk and (len(chunk) == max_length or byte_count + len(value) > CHUNK_BYTES):
            yield chunk
            chunk, byte_count = [], 0
        chunk.append(orjson.Fragment(value))
        byte_count += len(value)
    if chunk:
        yield chunk


def compute_batch_size(options: SearchOptions, query_bytes: int) -> int:
    """Return how many queries fit one request, within the server's limits on bytes and on hits."""
    max_hits = limits.BATCH_EXPLAINED if options.explain else limits.BATCH_HITS
    return max(min(limits.BATCH, CHUNK_BYTES // query_bytes, max_hits // (options.k + options.offset)), 1)


@contextmanager
def offset_error_indices(offset: int, is_write: bool = False) -> Iterator[None]:
    """Add `offset` to the item or query index in an error, so that it refers to the whole call."""
    try:
        yield
    except NearkinError as error:
        if not offset:
            raise
        message = re.sub(
            r"\b(item|query) (\d+)", lambda match: f"{match[1]} {offset + int(match[2])}", str(error), count=1
        )
        if is_write:
            message += f" (the call was split, and its first {offset:,} items are written)"
        raise type(error)(message) from error


def convert_optional_vectors(vectors: Any, images: Sequence[ImageInput | None]) -> list[Floats | None]:
    """Return each item's vector or None, after validating that it has either a vector or an image."""
    if vectors is None:
        vectors = [None] * len(images)
    if len(vectors) != len(images):
        raise InputError(f"there are {len(vectors)} vectors and {len(images)} images; give as many of each")
    for index, (vector, image) in enumerate(zip(vectors, images, strict=True)):
        if (vector is None) == (image is None):
            raise InputError(f"item {index}: give either a vector or an image")
    return [None if vector is None else as_vectors(vector).ravel() for vector in vectors]


def validate_put_contents(
    vectors: Floats | list[Floats | None], images: Sequence[ImageInput | None], target: Info
) -> None:
    """Reject a put if an image file is missing, or if the gallery `target` would reject a vector."""
    for image in images:
        if isinstance(image, str | Path) and not is_file(Path(image)):
            read_image_bytes(image)
    indices = [index for index, image in enumerate(images) if image is None]
    if not indices:
        return
    if not isinstance(vectors, np.ndarray):
        present_vectors = [vector for vector in vectors if vector is not None]
        vectors = as_vectors(present_vectors, target.dimension, "each item".format)
    validate_norms(vectors, vectors, target.metric, lambda row: f"item {indices[row]}")


def validate_ids_exist(transport: Transport, ids: Sequence[str], target: Info) -> None:
    """Raise `NotFoundError` if the gallery `target` lacks one of `ids`. An empty patch changes nothing."""
    for chunk in split_chunks((encode_item(id, EMPTY_METADATA) for id in ids), limits.BATCH):
        transport.send(Request("PATCH", "/items", orjson.dumps({"items": chunk}), {"gallery": target.name}))
