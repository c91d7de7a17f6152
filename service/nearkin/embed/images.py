"""Decode images to upright 8-bit RGB, crop them, and encode thumbnails."""

import io
import math
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo

from nearkin import limits
from nearkin.core import convert_tensors
from nearkin.embed.encoder import summarize_error
from nearkin.embed.image_lookup import find_image
from nearkin.errors import (
    InputError,
    LimitError,
    MissingExtraError,
    NearkinError,
    NotFoundError,
    import_extra,
)
from nearkin.paths import is_file

# Pillow supports many more, some of which start other programs (EPS) or are little tested.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
JPEG_END_MARKER = b"\xff\xd9"
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
THUMBNAIL_SIDE = 256
CHANNEL_COUNTS = (1, 3, 4)

type ImageInput = Path | str | bytes | Image.Image | NDArray[np.generic]
"""A file's path or bytes, a PIL image, or an array of RGB, RGBA or grey pixels."""
type Box = Sequence[float]
"""The left, top, right and bottom edges of a region, in pixels of the upright image."""

_warning_filter_lock = threading.Lock()


def open_image(source: ImageInput, box: Box | None = None) -> Image.Image:
    """Return `source` as an upright RGB image, cropped to `box`. `source` is not modified."""
    if isinstance(source, str | os.PathLike):
        image = _decode_file(Path(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        if len(source) > limits.IMAGE_BYTES:
            raise LimitError(
                f"the image has {len(source):,} bytes, and the limit is {limits.IMAGE_BYTES:,}: "
                "send a smaller one"
            )
        image = _decode_file(bytes(source))
    elif isinstance(source, Image.Image):
        _validate_size(source.size, "the image")
        with _translate_decoder_errors("the image"):
            image = _convert_to_upright_rgb(source.copy())
    else:
        image = convert_to_rgb(_convert_array(source))
    if box is None:
        return image
    return _crop_image(image, box)


def load_thumbnail(root: Path, id: str, side: int = THUMBNAIL_SIDE) -> bytes:
    """Return a thumbnail of the image `id` in the directory or zip file `root`."""
    try:
        image = _decode_file(find_image(root, id), min_side=2 * side)
    except InputError as error:
        raise NotFoundError(f"the image of {id!r} cannot be read") from error
    return encode_thumbnail(image, side)


def encode_thumbnail(image: Image.Image, side: int = THUMBNAIL_SIDE, comment: str = "") -> bytes:
    """Encode an RGB image as JPEG or PNG, with at most `side` pixels a side and no EXIF data."""
    thumbnail = image.copy()
    thumbnail.thumbnail((side, side))
    thumbnail.info.clear()
    buffer = io.BytesIO()
    if max(thumbnail.size) <= 64:  # The page enlarges it, which would show JPEG artefacts.
        text_chunks = PngInfo()
        if comment:
            text_chunks.add_text("comment", comment)
        thumbnail.save(buffer, "PNG", pnginfo=text_chunks)
    else:
        thumbnail.save(buffer, "JPEG", quality=85, comment=comment)
    return buffer.getvalue()


def get_file_size(source: ImageInput) -> int:
    """Return the size in bytes of an image's file, or 0 if it is given as pixels."""
    if isinstance(source, str | os.PathLike):
        return Path(source).stat().st_size
    return len(source) if isinstance(source, bytes | bytearray | memoryview) else 0


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to 8-bit RGB, compositing transparency over white."""
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these modes at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white_levels = [1, 255, 65535] if image.mode == "F" else [65535]
        white_level = next((level for level in white_levels if values.max() <= level), values.max())
        image = Image.fromarray(np.rint(values.clip(0) / white_level * 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "RGB":
        return image
    return image.convert("RGB")


def parse_box(text: str) -> list[float]:
    """Parse a box from `x1,y1,x2,y2` or a JSON list."""
    try:
        x1, y1, x2, y2 = map(float, text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        raise InputError(f"invalid box {text!r:.60}: expected four numbers, as x1,y1,x2,y2") from None
    return [x1, y1, x2, y2]


def validate_box(box: Box) -> list[float]:
    """Return the edges of `box`, which may also be an array or a tensor, as four finite floats."""
    try:
        edges = [float(edge) for edge in box]
    except TypeError, ValueError, OverflowError:
        edges = []
    if isinstance(box, str | bytes) or len(edges) != 4 or not all(map(math.isfinite, edges)):
        raise InputError(f"invalid box {box!r:.60}: expected four finite numbers, x1,y1,x2,y2 in pixels")
    return edges


def _crop_image(image: Image.Image, box: Box) -> Image.Image:
    edges = validate_box(box)
    x1, y1, x2, y2 = (
        min(max(round(edge), 0), side) for edge, side in zip(edges, image.size * 2, strict=True)
    )
    is_fractional = max(edges) <= 1 and any(0 < edge < 1 for edge in edges)
    if x2 <= x1 or y2 <= y1 or is_fractional:
        raise InputError(
            f"the box {','.join(f'{edge:g}' for edge in edges)} contains no whole pixel of an image "
            f"{image.width} wide and {image.height} high: give its left, top, right and bottom, in pixels"
        )
    return image.crop((x1, y1, x2, y2))


def _convert_array(source: object) -> Image.Image:
    """Convert pixels of shape (H, W), (H, W, C) or (C, H, W) to an image, where C is 1, 3 or 4."""
    if not hasattr(source, "__array__"):
        raise InputError(
            f"invalid image of type {type(source).__name__}: expected a path, bytes, a PIL image or an array"
        )
    pixels = np.asarray(convert_tensors(source))
    shape = pixels.shape
    if pixels.ndim == 3 and shape[2] not in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS):
        raise InputError(
            f"the image array has the shape {shape}: expected (height, width), (height, width, channels) or "
            "(channels, height, width), with 1, 3 or 4 channels"
        )
    _validate_size((pixels.shape[1], pixels.shape[0]), "the image array")
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels)
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"the image array has the dtype {pixels.dtype}: expected uint8")
    white_level = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255
    if not 0 <= pixels.min() <= pixels.max() <= white_level:
        raise InputError(
            f"the {pixels.dtype} image array has values from {pixels.min():g} to {pixels.max():g}: "
            f"expected 0 to {white_level}, or convert it to uint8"
        )
    return Image.fromarray(np.rint(pixels.astype(np.float32) * (255 / white_level)).astype(np.uint8))


def _decode_file(source: Path | bytes, min_side: int | None = None) -> Image.Image:
    """Decode an image file. With `min_side`, a JPEG may be decoded at a reduced size of at least that."""
    name = str(source) if isinstance(source, Path) else "the image"
    with _translate_decoder_errors(name), _open_binary(source) as file:
        image = _read_header(file, name)
        if image.format in ("JPEG", "MPO"):  # With an end marker, a truncated file decodes partially.
            file.seek(0)
            image = _read_header(io.BytesIO(file.read() + JPEG_END_MARKER), name)
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()
        return _convert_to_upright_rgb(image)


def _convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation in place, and convert to RGB."""
    with suppress(Exception):  # Corrupt EXIF data leaves the pixels usable.
        ImageOps.exif_transpose(image, in_place=True)
    return convert_to_rgb(image)


@contextmanager
def _translate_decoder_errors(name: str) -> Iterator[None]:
    try:
        yield
    except NearkinError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is not a {', '.join(FORMATS)} or HEIC file: save it in one of these formats"
        ) from error
    except Exception as error:  # Decoders raise many exception types for corrupt input.
        raise InputError(
            f"{name} cannot be read ({summarize_error(error)}): replace it with an intact copy"
        ) from error


def _open_binary(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not is_file(source):
        raise NotFoundError(f"{source} is not a file: check the path")
    return source.open("rb")


def _read_header(file: BinaryIO, name: str) -> Image.Image:
    """Open an image without decoding it, and reject one that exceeds the pixel limit."""
    Image.init()
    try:
        with _warning_filter_lock, warnings.catch_warnings(action="ignore"):
            image = _open_supported_format(file, name)
    except Image.DecompressionBombError:
        raise _make_pixel_limit_error(name) from None
    _validate_size(image.size, name)
    return image


def _validate_size(size: tuple[int, int], name: str) -> None:
    if not math.prod(size):
        raise InputError(f"{name} is empty: its width is {size[0]} and its height {size[1]}")
    if math.prod(size) > limits.IMAGE_PIXELS:
        raise _make_pixel_limit_error(name)


def _make_pixel_limit_error(name: str) -> LimitError:
    return LimitError(f"{name} has more than the limit of {limits.IMAGE_PIXELS:,} pixels: scale it down")


def _open_supported_format(file: BinaryIO, name: str) -> Image.Image:
    signature = file.read(12)
    try:
        return Image.open(file, formats=[format for format in FORMATS if format in Image.OPEN])
    except UnidentifiedImageError:
        if signature[4:8] != b"ftyp" or signature[8:] not in HEIC_BRANDS:
            raise
    try:
        import_extra("pi_heif", "heic").register_heif_opener()
    except MissingExtraError as error:
        raise InputError(
            f"{name} is a HEIC file: run `pip install '.[heic]'` in a clone of nearkin, or save it as JPEG"
        ) from error
    try:
        return Image.open(file, formats=["HEIF"])
    except UnidentifiedImageError:
        raise ValueError("it is a corrupt or truncated HEIC file") from None
