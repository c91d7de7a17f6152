"""Building a gallery from a gallery: a compaction with other options, in place or into another directory."""

import fcntl
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nearkin.compute.chunks import WorkerPool
from nearkin.compute.parallel import split_range
from nearkin.compute.vector_store import prepare_vectors
from nearkin.core import Floats, ProgressCallback, ignore_progress, validate_metric
from nearkin.embed.bulk import PROGRESS_LABEL, ImageFile, embed_files
from nearkin.embed.embedder import Embedder
from nearkin.embed.image_directory import extract_item_features
from nearkin.embed.image_lookup import find_image
from nearkin.embed.images import THUMBNAIL_SIDE, encode_thumbnail, open_image
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, NotFoundError
from nearkin.formats.file_validation import format_names
from nearkin.gallery.build.build_options import BuildOptions
from nearkin.gallery.build.builder import QUERIES_FILE, get_embedding_cache_path
from nearkin.gallery.build.generation import GenerationContents, write_generation
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.writes.compaction import (
    BatchConverter,
    collect_contents,
    list_surviving_rows,
    publish_with_later_writes,
    validate_compactable,
)
from nearkin.paths import path_exists
from nearkin.rerank.settings import merge_defaults
from nearkin.store.filesystem import lock_directory
from nearkin.store.log_records import ItemBatch
from nearkin.store.manifest import BuildRequest, is_gallery, read_manifest
from nearkin.store.staging import is_unfinished_build, list_generations, stage_generation
from nearkin.store.write_protection import validate_no_writes_lost

_FILE_SOURCE_OPTIONS = ("ids", "metadata", "id_column", "layout")
_BLOCK_IMAGES = 1024
"""Images embedded at a time. Those that are not files yet are written to a temporary directory."""
_logger = logging.getLogger("nearkin")

type ThumbnailGetter = Callable[[int], bytes]
"""Returns the thumbnail of the item at an index, which is empty if it has none."""


def is_rebuild(source: Path, directory: Path, options: BuildOptions) -> bool:
    """Return whether a build from `source` into `directory` takes the items of a gallery.

    A directory of images may hold its own gallery. It counts as images only for a build in place that loses
    no writes. A build elsewhere keeps the lineage, which an alias switch needs to carry later writes over.
    """
    if not (is_gallery(source) and list_generations(source)) or is_unfinished_build(source):
        return False
    if read_manifest(source).request.images != "." or not _is_same_directory(source, directory):
        return True
    try:
        validate_no_writes_lost(source)
    except InputError:
        return not options.discard_writes
    return False


def _is_same_directory(source: Path, directory: Path) -> bool:
    return path_exists(directory) and directory.samefile(source)


def rebuild_gallery(
    source: Path,
    directory: Path,
    options: BuildOptions,
    progress: ProgressCallback,
    workers: WorkerPool | None,
) -> None:
    """Build `directory` from the live items of the gallery `source`, with the writes that it takes meanwhile.

    Whatever `options` leaves out stays as `source` has it.
    """
    for name in _FILE_SOURCE_OPTIONS:
        if getattr(options, name) is not None:
            raise InputError(
                f"{source} is a gallery, which keeps its ids and metadata; "
                f"leave out --{name.replace('_', '-')}, and patch the items to change their metadata"
            )
    is_same_directory = _is_same_directory(source, directory)
    reader = GalleryReader(source.absolute())

    def validate_destination() -> None:
        if is_same_directory:
            validate_compactable(reader.get_snapshot())
        else:
            options.validate_destination(directory)

    validate_destination()
    options.validate()
    cache_path = get_embedding_cache_path(directory)
    with ExitStack() as locks:
        if not is_same_directory:
            # A compaction of the source would remove the log that the later writes are read from.
            locks.enter_context(lock_directory(source, mode=fcntl.LOCK_SH))
        staged = locks.enter_context(stage_generation(directory))
        validate_destination()
        snapshot, _ = reader.get_published_state()
        contents, old_request = collect_contents(staged, source, snapshot)
        request = replace(old_request, metric=validate_metric(options.metric or old_request.metric))
        images = options.images or (old_request.images and source / old_request.images)
        reembedder = _create_reembedder(options, old_request, images, cache_path)
        if reembedder:
            request = _replace_model(request, reembedder.embedder)
            contents = _reembed_contents(contents, snapshot, reembedder, progress)
            (staged.path / QUERIES_FILE).unlink(missing_ok=True)
        if options.local_features is False:
            contents = replace(contents, get_local_features=None)
        elif options.local_features:
            get_thumbnail = _create_thumbnail_getter(snapshot)
            getter = extract_item_features(
                contents.ids, images, cache_path, progress, get_thumbnail, contents.get_local_features
            )
            contents = replace(contents, get_local_features=getter)
        if explicit_settings := options.get_rerank_settings():
            # Under the same model, the settings that are not given stay as they are.
            settings = request.rerank | explicit_settings
            if not reembedder:
                settings = merge_defaults(explicit_settings, snapshot.defaults)
            request = replace(request, rerank=settings, reason=None)
        convert_batch = None
        if reembedder or request.metric != old_request.metric:
            contents = replace(contents, blocks=_prepare_blocks(contents, request))
            convert_batch = _create_batch_converter(request, reembedder)
        # An imported index is trained for the vectors and metric that it came with, and has no shards.
        if request.imported and (convert_batch or options.index or (options.shards or 1) > 1):
            request, contents = replace(request, index=None, imported=False), replace(contents, index=None)
        contents = replace(contents, allow_index_fallback=not options.index)
        request = options.apply_to_request(request, contents, directory, images)
        manifest = write_generation(staged, contents, request, progress, workers)
        publish_with_later_writes(staged, manifest, reader, snapshot, convert_batch, validate_destination)
    cache_path.unlink(missing_ok=True)
    if reembedder:
        reembedder.warn_of_thumbnails()


class Reembedder:
    """Finds each item's image, and embeds it with another model.

    An item's image is the file of its id in `images`. An item that was put with an image has a thumbnail of
    it, which is embedded instead unless `images` holds the same image.
    """

    def __init__(self, embedder: Embedder, images: Path | None, cache_path: Path) -> None:
        self.embedder, self._images, self._cache_path = embedder, images, cache_path
        self._thumbnail_only_ids: list[str] = []

    def validate_images(self, ids: Sequence[str], get_thumbnail: ThumbnailGetter) -> None:
        """Reject items that have no image."""
        missing_ids = [
            id for index, id in enumerate(ids) if not get_thumbnail(index) and self._find_original(id) is None
        ]
        if missing_ids:
            raise InputError(
                f"another model needs each item's image, and there is none for "
                f"{format_names(missing_ids, 5)}; nothing was changed: "
                "add the images, name their directory with --images, or delete the items"
            )

    def iter_blocks(
        self, ids: Sequence[str], get_thumbnail: ThumbnailGetter, progress: ProgressCallback = ignore_progress
    ) -> Iterator[Floats]:
        """Yield the items' vectors in blocks. An image that cannot be embedded is an error."""
        for block in split_range(len(ids), _BLOCK_IMAGES):

            def report_progress(step: str, done: int, total: int, offset: int = block.start) -> None:
                progress(PROGRESS_LABEL, offset + done, len(ids))

            with tempfile.TemporaryDirectory(prefix="nearkin-") as scratch:
                files = [
                    self._get_image_file(ids[index], get_thumbnail(index), Path(scratch, str(index)))
                    for index in range(block.start, block.stop)
                ]
                vectors, errors = embed_files(self.embedder, files, self._cache_path, report_progress)
            if errors:
                index = min(errors)
                raise InputError(
                    f"the image of {ids[block.start + index]!r:.200} cannot be embedded ({errors[index]}); "
                    "nothing was changed: repair the image, or delete the item"
                )
            yield vectors

    def embed_batch(self, batch: ItemBatch) -> Floats:
        """Return the new vectors of the items of one write."""
        get_thumbnail = list(batch.thumbnails or [b""] * len(batch.ids)).__getitem__
        self.validate_images(batch.ids, get_thumbnail)
        return np.concatenate(list(self.iter_blocks(batch.ids, get_thumbnail)))

    def warn_of_thumbnails(self) -> None:
        """Log the ids of the items that were embedded from a thumbnail."""
        if self._thumbnail_only_ids:
            _logger.warning(
                "the gallery has only a thumbnail, of at most %d pixels a side, to embed for %s; "
                "put those items again with their full images",
                THUMBNAIL_SIDE,
                format_names(dict.fromkeys(self._thumbnail_only_ids), 5),
            )

    def _get_image_file(self, id: str, thumbnail: bytes, scratch_path: Path) -> ImageFile:
        image = self._choose_image(id, thumbnail)
        if isinstance(image, Path):
            return ImageFile(image)
        scratch_path.write_bytes(image)
        return ImageFile(scratch_path)

    def _choose_image(self, id: str, thumbnail: bytes) -> Path | bytes:
        original = self._find_original(id)
        if not thumbnail:
            # One that was removed after `validate_images` fails as an image that cannot be decoded.
            return original or b""
        with suppress(InputError):
            if original:
                # Pixels are compared, since the files also differ in their comment.
                expected = open_image(encode_thumbnail(open_image(original)))
                if expected.tobytes() == open_image(thumbnail).tobytes():
                    return original
        self._thumbnail_only_ids.append(id)
        return thumbnail

    def _find_original(self, id: str) -> Path | bytes | None:
        if self._images:
            with suppress(NotFoundError):
                return find_image(self._images, id)
        return None


def _create_reembedder(
    options: BuildOptions, old_request: BuildRequest, images: Path | str | None, cache_path: Path
) -> Reembedder | None:
    """Load the requested model, unless it is the one that the gallery has."""
    if options.recipe is None:
        return None
    embedder = Embedder(options.recipe)
    if old_request.embedding and embedder.recipe == Recipe.from_json(old_request.embedding):
        return None
    return Reembedder(embedder, Path(images) if images else None, cache_path)


def _replace_model(request: BuildRequest, embedder: Embedder) -> BuildRequest:
    """Record another model, and drop what applied only to the old model's vectors."""
    request = replace(request, embedding=embedder.recipe.to_json(), approximate=False)
    # Settings that come with a reason were tuned.
    if request.reason:
        return replace(request, rerank={}, reason=None)
    return request


def _create_thumbnail_getter(snapshot: Snapshot) -> ThumbnailGetter:
    rows = list_surviving_rows(snapshot)
    return lambda index: snapshot.catalogue.get_thumbnail(int(rows[index]))


def _reembed_contents(
    contents: GenerationContents, snapshot: Snapshot, reembedder: Reembedder, progress: ProgressCallback
) -> GenerationContents:
    get_thumbnail = _create_thumbnail_getter(snapshot)
    reembedder.validate_images(contents.ids, get_thumbnail)
    blocks = reembedder.iter_blocks(contents.ids, get_thumbnail, progress)
    return replace(contents, dimension=reembedder.embedder.dimension, blocks=blocks, whitening=None)


def _prepare_blocks(contents: GenerationContents, request: BuildRequest) -> Iterator[Floats]:
    start = 0
    for block in contents.blocks:
        yield _prepare_item_vectors(block, contents.ids[start : start + len(block)], request)
        start += len(block)


def _create_batch_converter(request: BuildRequest, reembedder: Reembedder | None) -> BatchConverter:
    """Return the function that adapts a later write to the new model and metric."""

    def convert_batch(batch: ItemBatch) -> ItemBatch:
        vectors = reembedder.embed_batch(batch) if reembedder else batch.vectors
        return replace(batch, vectors=_prepare_item_vectors(vectors, batch.ids, request))

    return convert_batch


def _prepare_item_vectors(vectors: Floats, ids: Sequence[str], request: BuildRequest) -> Floats:
    return prepare_vectors(vectors, request.metric, None, lambda row: f"the item {ids[row]!r:.200}")
