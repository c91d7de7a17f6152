"""Embed a directory of images: all of them, or the gallery and queries that a landmark benchmark lists."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from nearkin import limits
from nearkin.compute.parallel import map_in_threads, split_range
from nearkin.core import Metadata, ProgressCallback, ignore_progress
from nearkin.embed.bulk import ImageFile, LocalFeatureSpool, embed_files
from nearkin.embed.embedder import Embedder
from nearkin.embed.image_lookup import ImageNameIndex, find_image, list_images
from nearkin.embed.images import Box, open_image
from nearkin.embed.local_features import extract_local_features, import_opencv
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, NotFoundError
from nearkin.formats.vectors import VectorFile
from nearkin.paths import is_directory

_IMAGES_PER_BLOCK = 256

type LocalFeatureGetter = Callable[[int], bytes]
"""Returns the encoded local features of a row. They are empty if it has none."""


@dataclass(frozen=True)
class EmbeddingResult:
    """The vectors of a directory, and the resolved recipe that produced them."""

    file: VectorFile
    recipe: Recipe
    unreadable: dict[str, str]
    """The error message of each skipped image, by id."""
    get_local_features: LocalFeatureGetter | None = None
    """For the rows of `file`, if local features were requested."""
    get_query_local_features: LocalFeatureGetter | None = None
    """For the rows of `file.queries`."""
    fingerprints: dict[str, int] = field(default_factory=dict)
    """From `scan_directory`, by id."""


def scan_directory(directory: Path) -> tuple[dict[str, int], dict[str, str]]:
    """Return each image's fingerprint by relative path, and the error of each unusable file or directory.

    A fingerprint is a number from 2**62 that changes with the file's size or mtime. It omits the inode and
    the ctime, which change when a disk is mounted again or copied.
    """
    relative_paths, errors = list_images(directory)
    fingerprints = {}
    for path in relative_paths:
        escaped = path.encode(errors="backslashreplace").decode()
        if escaped != path or len(path) > limits.ID_LENGTH:
            errors[escaped] = f"an id must be UTF-8 of at most {limits.ID_LENGTH} characters: rename it"
            continue
        try:
            status = os.stat(f"{directory}/{path}")  # noqa: PTH116 (a Path for each file doubles the time)
        except OSError as error:
            errors[path] = f"it cannot be opened ({error.strerror})"
        else:
            version = f"{status.st_size} {status.st_mtime_ns}".encode()
            fingerprints[path] = xxhash.xxh3_64_intdigest(version) >> 2 | 1 << 62
    return fingerprints, errors


def embed_directory(
    directory: Path,
    recipe: Recipe,
    *,
    cache_path: Path | None,
    progress: ProgressCallback = ignore_progress,
    local_features: bool = False,
) -> EmbeddingResult:
    """Embed every image under `directory`, with its relative path as id and its subdirectory as `label`.

    An interrupted run resumes from `cache_path`. The caller deletes that file once the result is stored.
    """
    fingerprints, unreadable = scan_directory(directory)
    if not fingerprints and not unreadable:
        raise InputError(f"{directory} holds no images: give a directory with files such as .jpg or .png")
    ids = list(fingerprints)
    embedder, root = Embedder(recipe), directory.resolve()
    spool = _create_spool(cache_path) if local_features else None
    vectors, errors = embed_files(embedder, [ImageFile(root / id) for id in ids], cache_path, progress, spool)
    unreadable |= {ids[row]: message for row, message in sorted(errors.items())}
    rows = [row for row in range(len(ids)) if row not in errors]
    if errors:
        vectors, ids = vectors[rows], [ids[row] for row in rows]
    if not ids:
        id, message = next(iter(unreadable.items()))
        raise InputError(f"no image in {directory} can be used; the first is {id!r}: {message}")
    metadata = [derive_metadata(id) for id in ids]
    get_local_features = (lambda row: spool.get(rows[row])) if spool else None
    return EmbeddingResult(
        VectorFile(vectors, ids, metadata),
        embedder.recipe,
        unreadable,
        get_local_features,
        fingerprints={id: fingerprints[id] for id in ids},
    )


def embed_landmarks(
    directory: Path,
    recipe: Recipe,
    gallery: Sequence[str],
    queries: Sequence[str],
    boxes: Sequence[Box | None],
    *,
    cache_path: Path | None,
    progress: ProgressCallback = ignore_progress,
    local_features: bool = False,
) -> EmbeddingResult:
    """Embed the images named in `gallery`, in order, and those in `queries`, each cropped to its box.

    A missing or unreadable image is an error: the ground truth refers to positions, and a score on a subset
    is not comparable with published ones.
    """
    if not gallery or len(boxes) != len(queries):
        raise InputError(
            f"the ground truth lists {len(gallery)} gallery images, {len(queries)} queries and "
            f"{len(boxes)} boxes: give one with an imlist, and a box for each name in its qimlist"
        )
    gallery_size = len(gallery)
    paths = _resolve_names(directory, [*gallery, *queries])
    files = [ImageFile(path) for path in paths[:gallery_size]]
    files += [ImageFile(path, box) for path, box in zip(paths[gallery_size:], boxes, strict=True)]
    embedder = Embedder(recipe)
    spool = _create_spool(cache_path) if local_features else None
    vectors, errors = embed_files(embedder, files, cache_path, progress, spool)
    if errors:
        row = min(errors)
        raise InputError(
            f"{len(errors):,} of the ground truth's images cannot be used; the first is {paths[row]}: "
            f"{errors[row]}"
        )
    query_file = VectorFile(vectors[gallery_size:], list(queries)) if queries else None
    file = VectorFile(vectors[:gallery_size], list(gallery), queries=query_file)
    if spool is None:
        return EmbeddingResult(file, embedder.recipe, {})
    return EmbeddingResult(file, embedder.recipe, {}, spool.get, lambda row: spool.get(gallery_size + row))


def extract_item_features(
    ids: Sequence[str],
    root: Path | str | None,
    cache_path: Path | None,
    progress: ProgressCallback,
    get_thumbnail: Callable[[int], bytes] = lambda _: b"",
    get_stored_features: LocalFeatureGetter | None = None,
) -> LocalFeatureGetter:
    """Extract local features for items that have vectors already, unless `get_stored_features` has some.

    An item's image is its thumbnail, if it was put with one, or else the file of its id in the directory or
    zip file `root`. An item without a readable image gets no features.
    """
    import_opencv()

    def extract_row(row: int) -> bytes | None:
        if get_stored_features and (stored_features := get_stored_features(row)):
            return stored_features
        with suppress(InputError, NotFoundError):
            if source := get_thumbnail(row) or (root and find_image(Path(root), ids[row])):
                return extract_local_features(open_image(source))
        return None

    spool, image_count = _create_spool(cache_path), 0
    for block in split_range(len(ids), _IMAGES_PER_BLOCK):
        rows = range(block.start, block.stop)
        for row, local_features in zip(rows, map_in_threads(extract_row, rows), strict=True):
            if local_features is not None:
                spool.put(row, local_features)
                image_count += 1
        progress("Extracting local features", block.stop, len(ids))
    if ids and not image_count:
        raise InputError("--local-features found no image for any item: give their directory with --images")
    return spool.get


def _create_spool(cache_path: Path | None) -> LocalFeatureSpool:
    """Create a spool on the disk of the embedding cache, since the default directory may be in memory."""
    if cache_path is not None and is_directory(cache_path.parent):
        return LocalFeatureSpool(cache_path.parent)
    return LocalFeatureSpool()


def derive_metadata(id: str) -> Metadata:
    """Return the metadata that an image's relative path implies: its subdirectory as `label`."""
    subdirectory = id.rpartition("/")[0]
    if not subdirectory:
        return {}
    return {"label": subdirectory}


def _resolve_names(directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the unique file for each name of the ground truth."""
    index = ImageNameIndex(list_images(directory)[0])
    # The original Oxford ground truth prefixes query names with oxc1_, which their files lack.
    matches = {name: index.find_all(name) or index.find_all(name.removeprefix("oxc1_")) for name in names}
    missing = [name for name, paths in matches.items() if not paths]
    if missing:
        raise InputError(
            f"{len(missing):,} of the {len(matches):,} images that the ground truth names are not in "
            f"{directory}, such as {missing[0]!r}: give the directory with all of the benchmark's images"
        )
    for name, paths in matches.items():
        if len(paths) > 1:
            raise InputError(
                f"the ground truth's {name!r} could be {paths[0]!r} or {paths[1]!r}: "
                f"move one of them out of {directory}"
            )
    root = directory.resolve()
    return [root / matches[name][0] for name in names]
