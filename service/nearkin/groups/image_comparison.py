"""Telling a copy of an image from a similar image, by its pixels.

Compression moves an embedding about as far as a small rotation of the object does, and a changed number
hardly moves it. In blurred pixels it is the reverse: compression and scaling average out, and any change of
content leaves a strong difference in some small region.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from nearkin.core import Floats, Mask
from nearkin.embed.images import open_image
from nearkin.models.groups import ImageSize

SIGNATURE_SIDE = 16
_MAX_COMPARED_SIDE = 1024

_CHANNEL_WEIGHTS = np.array([1, 0.5, 0.5], np.float32)
"""Of Y, Cb and Cr. Encoders keep less of the colour."""
_SIGNATURE_FRACTION, _SIGNATURE_NOISE = 0.06, 1.2
"""Copies' signatures differ by at most this fraction of their contrast, plus this many of 255 levels."""
_BLUR_RADII = (1.2, 3.0, 3.0)
_MAX_LOCAL_DIFFERENCES = (20, 20, 20)
"""For Y, Cb and Cr: the largest difference between copies at any pixel, after blurring."""


@dataclass(frozen=True)
class LoadedImage:
    """A decoded image, reduced for comparison, and the size of its original."""

    pixels: Image.Image
    file: ImageSize

    @classmethod
    def load(cls, source: Path | bytes, is_thumbnail: bool) -> Self:
        """Decode `source`. A stored thumbnail has its original's width, height and bytes in its comment."""
        image = open_image(source)
        file = ImageSize(*image.size, len(source) if isinstance(source, bytes) else source.stat().st_size)
        if is_thumbnail and "comment" in image.info:
            file = ImageSize(*map(int, image.info["comment"].split()))
        image.thumbnail((_MAX_COMPARED_SIDE, _MAX_COMPARED_SIDE), Image.Resampling.LANCZOS, reducing_gap=None)
        return cls(image.convert("YCbCr"), file)

    def is_copy_of(self, other: LoadedImage) -> bool:
        """Return whether the two images differ little in every region, at the size of the smaller one."""
        size = min(self.pixels.size, other.pixels.size, key=np.prod)
        channels = (image.pixels.resize(size, Image.Resampling.LANCZOS).split() for image in (self, other))
        for first, second, radius, limit in zip(*channels, _BLUR_RADII, _MAX_LOCAL_DIFFERENCES, strict=True):
            blur = ImageFilter.GaussianBlur(radius)
            difference = ImageChops.difference(first.filter(blur), second.filter(blur))
            if np.asarray(difference).max() > limit:
                return False
        return True


def compute_signature(thumbnail: bytes) -> NDArray[np.uint8]:
    """Return the (pixels, 3) YCbCr values of a tiny square version of an image file."""
    square = open_image(thumbnail).resize((SIGNATURE_SIDE, SIGNATURE_SIDE), Image.Resampling.BILINEAR)
    return np.asarray(square.convert("YCbCr")).reshape(-1, 3)


def compute_signature_differences(firsts: NDArray[np.uint8], seconds: NDArray[np.uint8]) -> Floats:
    """Return the root mean square difference of each pair of signatures."""
    differences: Floats = np.square(firsts * _CHANNEL_WEIGHTS - seconds * _CHANNEL_WEIGHTS).sum(axis=-1)
    return np.sqrt(differences.mean(axis=-1))


def are_signatures_close(firsts: NDArray[np.uint8], seconds: NDArray[np.uint8]) -> Mask:
    """Return for each pair of signatures whether their images may be copies."""
    contrasts = np.sqrt((firsts * _CHANNEL_WEIGHTS).var(axis=1).sum(axis=1))
    limits = _SIGNATURE_FRACTION * contrasts + _SIGNATURE_NOISE
    is_close: Mask = compute_signature_differences(firsts, seconds) <= limits
    return is_close
