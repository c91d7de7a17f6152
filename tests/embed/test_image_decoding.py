import io
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nearkin import limits
from nearkin.embed.images import encode_thumbnail, load_thumbnail, open_image
from nearkin.errors import InputError, LimitError, NotFoundError


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGB", image_format) for image_format in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM")]
    + [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("P", "PNG"), ("RGBA", "PNG")],
)
def test_colour_files(make_image, mode, image_format):
    stored = make_image().quantize() if mode == "P" else make_image().convert(mode)
    actual = open_image(encode_image(stored, image_format))
    assert actual.mode == "RGB"
    assert compute_mean_error(actual, make_image()) < 8


@pytest.mark.parametrize(
    ("dtype", "scale", "image_format"),
    [
        ("u1", 1, "PNG"),
        ("<u2", 257, "PNG"),
        (">u2", 257, "TIFF"),
        ("<u2", 257, "PPM"),
        ("f4", 1 / 255, "TIFF"),
    ],
)
def test_grey_files_of_any_depth(make_image, dtype, scale, image_format):
    grey = make_image().convert("L")
    stored = Image.fromarray((np.asarray(grey, float) * scale).astype(dtype))
    assert compute_mean_error(open_image(encode_image(stored, image_format)), grey.convert("RGB")) == 0


def test_transparency_is_composited_over_white():
    palette = Image.new("P", (4, 4))
    palette.putpalette([9, 9, 9])
    files = [encode_image(Image.new(mode, (4, 4))) for mode in ("RGBA", "LA")] + [
        encode_image(palette, transparency=0)
    ]
    assert [open_image(file).getpixel((0, 0)) for file in files] == [(255, 255, 255)] * 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_the_box_applies_after_exif_rotation(make_image, image_format, orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode_image(
        Image.fromarray(np.rot90(np.asarray(make_image()), quarter_turns)), image_format, exif=exif
    )
    assert compute_mean_error(open_image(file), make_image()) < 6
    assert compute_mean_error(open_image(file, (9.6, 5, 90.2, 30)), np.asarray(make_image())[5:30, 10:90]) < 6


HEIC = Path(__file__).with_name("red_over_blue.heic")
"""Stored 96 wide, red on the left, with a quarter turn to the right, as a phone held upright saves it."""


def test_heic_rotation_is_applied_once():
    pytest.importorskip("pi_heif")
    for image in (open_image(HEIC), open_image(HEIC.read_bytes())):
        assert image.size == (64, 96)
        assert (
            compute_mean_error([image.getpixel((30, y)) for y in (20, 76)], [(200, 30, 30), (30, 30, 200)])
            < 4
        )
    with pytest.raises(InputError, match="cannot be read"):
        open_image(HEIC.read_bytes()[:-20])


def test_heic_without_its_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(InputError, match=r"is a HEIC file: run `pip install '.\[heic\]'`"):
        open_image(HEIC)


def test_a_thumbnail_drops_exif_data_and_leaves_its_source_unchanged(make_image):
    exif = Image.Exif()
    exif[0x013B] = "The photographer"
    image = open_image(encode_image(make_image(size=(600, 300)), "JPEG", exif=exif))
    thumbnail = encode_thumbnail(image)
    assert b"photographer" not in thumbnail
    assert compute_mean_error(open_image(thumbnail), make_image(size=(256, 128))) < 4
    assert image.size == (600, 300)


def test_every_input_type_gives_the_same_pixels(make_image, tmp_path):
    image = make_image()
    image.save(tmp_path / "image.png")
    pixels = np.asarray(image)
    sources = [
        tmp_path / "image.png",
        str(tmp_path / "image.png"),
        bytearray(encode_image(image)),
        image,
        Image.open(tmp_path / "image.png"),
        pixels,
        pixels[:, :, ::-1].copy()[:, :, ::-1],
        pixels.transpose(2, 0, 1),
        pixels / 255,
        (pixels / 255).astype(np.float16),
        pixels.astype(np.int64),
        pixels.astype(np.uint16) * 257,
        np.asarray(image.convert("RGBA")),
    ]
    for source in sources:
        np.testing.assert_array_equal(open_image(source, np.array([10, 5, 90, 30])), pixels[5:30, 10:90])
    np.testing.assert_array_equal(open_image(pixels[:, :, :1]), pixels[:, :, [0, 0, 0]])


def test_a_pil_image_is_rotated_like_its_file_and_left_unchanged(make_image):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encode_image(make_image(), "JPEG", exif=exif)
    image = Image.open(io.BytesIO(file))
    np.testing.assert_array_equal(open_image(image), open_image(file))
    assert image.size == (96, 64)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros(384, np.float32), "shape"),
        (np.zeros((2, 8, 8, 3), np.uint8), "shape"),
        (np.zeros((8, 8, 7), np.uint8), "shape"),
        (np.zeros((0, 8, 3), np.uint8), "empty"),
        (Image.new("RGB", (0, 8)), "empty"),
        (np.full((8, 8, 3), 200.0), "expected 0 to 1"),
        (np.full((8, 8, 3), np.nan), "expected 0 to 1"),
        (np.full((8, 8, 3), -1), "expected 0 to 255"),
        (np.full((8, 8), "a"), "dtype"),
        ({"path": "a.jpg"}, "type dict"),
    ],
)
def test_invalid_in_memory_images_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        open_image(source)


def test_a_box_is_clipped_to_the_image(make_image):
    assert open_image(encode_image(make_image()), (-5, 10, 1e12, 1e12)).size == (96, 54)


@pytest.mark.parametrize(
    "box",
    [
        (1, 2, 3),
        "1234",
        5,
        (0, 0, None, 9),
        (0, 0, float("nan"), 9),
        (50, 0, 10, 9),
        (200, 0, 300, 9),
        (0.1, 0.1, 0.9, 0.9),
    ],
)
def test_invalid_boxes_are_rejected(make_image, box):
    with pytest.raises(InputError, match="in pixels"):
        open_image(encode_image(make_image()), box)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_truncated_jpeg_decodes_partially(make_image, progressive):
    original = make_image(size=(400, 400))
    file = encode_image(original, "JPEG", progressive=progressive)
    actual = open_image(file[: len(file) * 2 // 3])
    assert actual.size == original.size
    assert compute_mean_error(np.asarray(actual)[:100], np.asarray(original)[:100]) < 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_decompression_bombs_are_rejected_from_their_header(side):
    file = bytearray(encode_image(Image.new("1", (1, 1))))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(LimitError, match="120,000,000 pixels"):
        open_image(bytes(file))


def test_the_byte_limit_is_enforced():
    with pytest.raises(LimitError, match="bytes"):
        open_image(bytes(limits.IMAGE_BYTES + 1))


def test_unsupported_formats_are_rejected(make_image):
    for file in (b"", b"<html>", encode_image(make_image(), "EPS"), encode_image(make_image(), "PCX")):
        with pytest.raises(InputError, match="not a JPEG, PNG"):
            open_image(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF", "WEBP"])
@given(position=st.integers(0, 400), value=st.integers(0, 255), truncated_bytes=st.integers(0, 60))
def test_corruption_gives_an_image_or_a_one_line_error(image_format, position, value, truncated_bytes):
    file = bytearray(encode_image(Image.radial_gradient("L").resize((24, 24)), image_format))
    file[position % len(file)] = value
    try:
        assert open_image(bytes(file[: len(file) - truncated_bytes])).mode == "RGB"
    except InputError as error:
        assert "\n" not in str(error)


@pytest.fixture(params=["directory", "zip"])
def root(request, tmp_path, make_image):
    files = {
        "cats/tom.v2.JPG": encode_image(make_image(1, (600, 300)), "JPEG"),
        "cats/1.png": encode_image(make_image(2)),
        "dogs/1.png": encode_image(make_image(3)),
        "notes.txt": encode_image(make_image()),
        "broken.png": b"not an image",
    }
    make_image().save(tmp_path / "outside.png")
    if request.param == "zip":
        with zipfile.ZipFile(tmp_path / "root.zip", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return tmp_path / "root.zip"
    for name, content in files.items():
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_bytes(content)
    (tmp_path / "root/link.png").symlink_to(tmp_path / "outside.png")
    return tmp_path / "root"


@pytest.mark.parametrize("id", ["cats/tom.v2.JPG", "cats/tom.v2", "tom.v2", "tom.v2.JPG"])
def test_thumbnails(root, make_image, id):
    assert (
        compute_mean_error(Image.open(io.BytesIO(load_thumbnail(root, id, 100))), make_image(1, (100, 50)))
        < 6
    )


def test_thumbnails_stay_inside_their_root(root):
    outside = str(root.parent / "outside.png")
    invalid_ids = ["", ".", "cats", "1", "notes.txt", "broken.png", "a\0.png", "a" * 5000 + ".png"]
    for id in [
        "../outside.png",
        "cats/../../outside.png",
        "../outside",
        outside,
        "link.png",
        "link",
        *invalid_ids,
    ]:
        with pytest.raises(NotFoundError):
            load_thumbnail(root, id)
    with pytest.raises(NotFoundError):
        load_thumbnail(root.parent / "gone", "cats/1.png")
