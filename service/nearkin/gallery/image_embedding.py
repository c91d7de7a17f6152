"""Embedding images and text with the model that a gallery records, for queries and for puts."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from nearkin.compute.parallel import map_in_threads, split_range
from nearkin.compute.vector_store import prepare_vectors
from nearkin.core import Floats, Metadata
from nearkin.embed.embedder import Embedder
from nearkin.embed.encoder import Pixels
from nearkin.embed.images import Box, ImageInput, encode_thumbnail, get_file_size, open_image
from nearkin.embed.local_features import extract_local_features
from nearkin.embed.recipe import TEXT_MODEL_HINT, Recipe
from nearkin.errors import InputError
from nearkin.gallery.interface import validate_query_form
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.search.plan import SearchPlan
from nearkin.gallery.search.preparation import prepare_query
from nearkin.gallery.search.verification import get_image_verified_count
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.writes.mutations import RebuiltError, put_items, validate_writable
from nearkin.models.search import SearchBody, SearchOptions
from nearkin.rerank.queries import QueryBatch
from nearkin.rerank.settings import Rerank, split_geometric

_MIN_IMAGES_PER_BLOCK = 16


class GalleryModel:
    """The model of one gallery. It is loaded on first use, and again when a rebuild changes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded: tuple[dict[str, Any], Embedder] | None = None

    def get_embedder(self, snapshot: Snapshot) -> Embedder:
        """Return the embedder of the model that `snapshot` records."""
        recipe = snapshot.manifest.request.embedding
        if not recipe:
            raise InputError(
                "this gallery records no model; send a vector, or build it with `nearkin build --model`"
            )
        with self._lock:
            if not self._loaded or self._loaded[0] != recipe:
                self._loaded = recipe, Embedder(Recipe.from_json(recipe))
            return self._loaded[1]

    def embed_image(self, snapshot: Snapshot, image: ImageInput, box: Box | None = None) -> Floats:
        """Return the vector of an image, or of its region `box`, for a search of `snapshot`."""
        vector: Floats = self.get_embedder(snapshot).embed([open_image(image, box)])[0]
        return vector

    def embed_text(self, snapshot: Snapshot, text: str) -> Floats:
        """Return the vector of a text, for a search of `snapshot`."""
        recipe = snapshot.manifest.request.embedding
        if not recipe:
            raise InputError(f"this gallery records no model: {TEXT_MODEL_HINT}")
        if recipe.get("text_encoder") is False:
            raise InputError(f"the model {recipe['model']} has no text encoder: {TEXT_MODEL_HINT}")
        vector = self.get_embedder(snapshot).embed_text(text)
        return snapshot.whitening.cancel_centring(vector) if snapshot.whitening else vector


def prepare_image_search(
    model: GalleryModel, snapshot: Snapshot, plan: SearchPlan, image: ImageInput, box: Box | None
) -> tuple[SearchPlan, QueryBatch]:
    """Return the query for an image, and `plan` with the geometric verification that applies to it."""
    embedder, decoded = model.get_embedder(snapshot), open_image(image, box)
    if verified_count := get_image_verified_count(snapshot.catalogue, plan.options.rerank):
        plan = replace(plan, verified_count=verified_count, image_features=extract_local_features(decoded))
    return plan, prepare_query(snapshot, embedder.embed([decoded])[0], options=plan.options)


def apply_text_defaults[Options: SearchOptions](options: Options) -> Options:
    """Return `options` with the plain order as the default method, as suits a text query.

    A text lies far from all images, so it has no reciprocal neighbours, and re-ranking lowers its mAP.
    """
    rerank, verified_count = split_geometric(options.rerank)
    if verified_count:
        raise InputError("geometric requires a query by image or by id; a text has no local features")
    if rerank is not None and rerank.model_dump(exclude_none=True):
        return options
    return options.model_copy(update={"rerank": Rerank("none")})


def embed_text_body(model: GalleryModel, snapshot: Snapshot, body: SearchBody) -> SearchBody:
    """Convert a search by text to the equivalent search by vector."""
    validate_query_form(None, None, body.text, body.vector, body.id, body.vectors, body.ids)
    body = apply_text_defaults(body)
    vector = model.embed_text(snapshot, body.text or "")
    return body.model_copy(update={"text": None, "vector": vector.tolist()})


def put_images(
    reader: GalleryReader,
    model: GalleryModel,
    ids: list[str],
    vectors: Sequence[ArrayLike | None] | None,
    metadata: Sequence[Metadata | None] | None,
    images: Sequence[ImageInput | None],
    boxes: Sequence[Box | None] | None = None,
) -> None:
    """Add or replace items that each have either a vector or an image."""
    if vectors is None:
        vectors = [None] * len(ids)
    if len(vectors) != len(ids):
        raise InputError(f"there are {len(ids)} ids and {len(vectors)} vectors; give as many of each")
    if boxes is None:
        boxes = [None] * len(ids)
    items = list(map(_Item, range(len(ids)), ids, vectors, images, boxes, strict=True))

    def embed_and_put() -> None:
        snapshot = reader.get_snapshot()
        validate_writable(snapshot.manifest)
        embeddings, thumbnails, local_features = _embed_items(snapshot, model.get_embedder(snapshot), items)
        put_items(reader, snapshot.manifest, ids, embeddings, metadata, thumbnails, local_features)

    if all(vector is None for vector in vectors):
        # If a concurrent rebuild changes the model, images can be embedded again, unlike vectors.
        with suppress(RebuiltError):
            embed_and_put()
            return
    embed_and_put()


class _Item(NamedTuple):
    position: int
    id: str
    vector: ArrayLike | None
    image: ImageInput | None
    box: Box | None


def _embed_items(
    snapshot: Snapshot, embedder: Embedder, items: Sequence[_Item]
) -> tuple[list[Any], list[bytes], list[bytes]]:
    """Return each item's vector, thumbnail and local features. Each thread decodes one image at a time."""
    embeddings: list[Any] = [item.vector for item in items]
    thumbnails, local_features = [b""] * len(items), [b""] * len(items)
    for block in split_range(len(items), max(embedder.batch_size, _MIN_IMAGES_PER_BLOCK)):
        inputs = {}
        results = map_in_threads(partial(_preprocess_item, snapshot, embedder), items[block])
        for position, result in enumerate(results, block.start):
            if result is not None:
                inputs[position], thumbnails[position], local_features[position] = result
        for position, vector in zip(inputs, embedder.embed_preprocessed(list(inputs.values())), strict=True):
            embeddings[position] = vector
    return embeddings, thumbnails, local_features if any(local_features) else []


def _preprocess_item(
    snapshot: Snapshot, embedder: Embedder, item: _Item
) -> tuple[Pixels, bytes, bytes] | None:
    """Return the model input, thumbnail and local features of an item's image, or validate its vector."""
    try:
        if item.vector is not None and item.image is None:
            prepare_vectors(item.vector, snapshot.metric, snapshot.dimension, lambda _: "the vector")
            return None
        if item.vector is not None or item.image is None:
            raise InputError("give either a vector or an image")
        image = open_image(item.image, item.box)
        local_features = extract_local_features(image) if snapshot.catalogue.has_local_features else b""
        # The comment lets `duplicates` list the best copy first.
        comment = f"{image.width} {image.height} {get_file_size(item.image)}"
        return embedder.preprocess(image), encode_thumbnail(image, comment=comment), local_features
    except InputError as error:
        raise type(error)(f"item {item.position} ({item.id!r:.100}): {error}") from None
