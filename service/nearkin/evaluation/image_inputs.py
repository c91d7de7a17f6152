"""Directories of images as the input of an evaluation: the queries, or a benchmark's listed images."""

import logging
from dataclasses import replace
from pathlib import Path

from nearkin.core import ProgressCallback
from nearkin.embed.image_directory import EmbeddingResult, embed_directory, embed_landmarks
from nearkin.embed.image_lookup import list_images
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.paths import is_directory


def is_image_directory(source: object) -> bool:
    """Return whether `source` is the path of a directory that holds images."""
    return (
        isinstance(source, Path | str) and is_directory(Path(source)) and bool(list_images(Path(source))[0])
    )


def has_image_lists(truth: GroundTruth | None) -> bool:
    """Return whether `truth` names every image of the gallery and of the queries."""
    return bool(truth and truth.judgments and truth.judgments.query_ids and truth.gallery_ids)


def embed_listed_images(
    directory: Path, truth: GroundTruth, recipe: Recipe, cache_path: Path, progress: ProgressCallback
) -> EmbeddingResult:
    """Embed the gallery images that `truth` lists, and its queries cropped to their boxes."""
    if truth.judgments is None or not has_image_lists(truth):
        raise InputError(
            f"{truth.source} has no imlist and qimlist; leave out --truth to embed the whole directory"
        )
    query_ids = truth.judgments.query_ids or []
    boxes = truth.judgments.boxes or [None] * len(query_ids)
    return embed_landmarks(
        directory, recipe, truth.gallery_ids, query_ids, boxes, cache_path=cache_path, progress=progress
    )


def embed_queries(
    directory: Path,
    truth: GroundTruth | None,
    recipe: Recipe,
    local_features: bool,
    progress: ProgressCallback,
) -> EmbeddingResult:
    """Embed the query images in `directory`: all of them, or those that `truth` gives boxes for, cropped."""
    judgments = truth.judgments if truth else None
    if (
        judgments
        and judgments.query_ids
        and judgments.boxes
        and (any(judgments.boxes) or has_image_lists(truth))
    ):
        names = judgments.image_ids or judgments.query_ids
        # The call needs a gallery, so one of the images is embedded whole as well.
        result = embed_landmarks(
            directory,
            recipe,
            names[:1],
            names,
            judgments.boxes,
            cache_path=None,
            progress=progress,
            local_features=local_features,
        )
        assert result.file.queries is not None
        file = replace(result.file.queries, ids=[*judgments.query_ids])
        return replace(result, file=file, get_local_features=result.get_query_local_features)

    result = embed_directory(
        directory, recipe, cache_path=None, progress=progress, local_features=local_features
    )
    for id, cause in result.unreadable.items():
        logging.getLogger("nearkin").warning("left out the query %s: %s", id, cause)
    # The gallery's directory may have other images at the same relative paths.
    prefix = directory.resolve().name.encode(errors="backslashreplace").decode()
    return replace(result, file=replace(result.file, ids=[f"{prefix}/{id}" for id in result.file.ids or ()]))
