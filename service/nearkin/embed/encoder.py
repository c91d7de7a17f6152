"""The interface that every model back end implements, and the preprocessing that they share."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from nearkin.core import Floats
from nearkin.embed.recipe import Channels, InputSize, Recipe
from nearkin.errors import InputError
from nearkin.limits import MIB

MIN_SIDE = 32  # The total stride of common convolutional networks, which fail on smaller inputs.

type Pixels = NDArray[np.number]
"""A preprocessed image or a batch of them, in the layout and dtype of the model's input."""


@dataclass(frozen=True)
class Encoder:
    """A loaded model. `preprocess` and `forward` are thread-safe."""

    recipe: Recipe
    preprocess: Callable[[Image.Image], Pixels]
    """Converts an RGB image to the model's input, without a batch axis."""
    forward: Callable[[Pixels], Floats]
    """Maps a batch of inputs to one vector each."""
    device: str
    batch_pixels: int = 4 * 224 * 224  # Larger batches exceed a CPU's cache.
    partition_threads: Callable[[], AbstractContextManager[int]] | None = None
    """A context that yields how many calls of `forward` can run in parallel, on separate cores."""
    forward_text: Callable[[str], Floats] | None = None
    """Maps a text to its vector. None if the model has no text encoder."""


def resize_image(image: Image.Image, size: InputSize) -> Image.Image:
    """Resize an image to `size`. The `within` fit enlarges only an image with a side below `MIN_SIDE`."""
    width, height = image.size
    target, box = (size.width, size.height), None
    if size.fit == "crop":
        side = min(width, height)
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    elif size.fit == "within":
        scale = min(max(1, MIN_SIDE / min(width, height)), size.width / max(width, height))
        min_side = min(MIN_SIDE, size.width)
        target = (max(round(width * scale), min_side), max(round(height * scale), min_side))
    return image.resize(target, Image.Resampling.BICUBIC, box)


def normalize_pixels(image: Image.Image, mean: Channels, std: Channels) -> Floats:
    """Return (pixel / 255 − mean) / std, with shape (height, width, 3)."""
    pixels = np.asarray(image, np.float32) / 255
    return np.asarray((pixels - np.array(mean, np.float32)) / np.array(std, np.float32), np.float32)


def verify_revision(recipe: Recipe, model_files: Iterable[Path]) -> str:
    """Return the checksum of a local model's files. Raise if `recipe.revision` records another."""
    digest = xxhash.xxh3_128()
    for path in sorted(model_files):
        with path.open("rb") as file:
            for block in iter(partial(file.read, MIB), b""):
                digest.update(block)
    revision = f"xxh3:{digest.hexdigest()}"
    if recipe.revision not in (None, revision):
        raise InputError(
            f"the model {recipe.model} has changed since the gallery was built, so new vectors would not "
            "match the stored ones: restore the old model, or rebuild the gallery"
        )
    return revision


def summarize_error(error: BaseException) -> str:
    """Return a library's error message as one truncated line."""
    return " ".join(str(error).split())[:240] or type(error).__name__
