"""Galleries whose ids and metadata contain HTML and characters that are special in URLs."""

import io

import numpy as np
from PIL import Image

from api.shop import write_model
from nearkin import Gallery
from nearkin.embed.recipe import Recipe

MARKUP = '<img src="x" onerror="window.injected=1">'
SPECIAL_IDS = [
    MARKUP,
    "</a><script>injected=1</script>",
    "a/../b",
    "..",
    "50%25 #1?x=y&z+é",
    "/lead",
    "__proto__",
]

_generator = np.random.default_rng(0)
LABELS = np.arange(150) % 5
IDS = SPECIAL_IDS + [f"item{row}" for row in range(len(SPECIAL_IDS), len(LABELS))]
_centres = _generator.normal(size=(5, 8))
VECTORS = (_centres[LABELS] + 0.9 * _generator.normal(size=(len(LABELS), 8))).astype("f4")
METADATA = [{"label": f"<b>{label}</b>", MARKUP: [MARKUP]} for label in LABELS]

HUES = {"<i>red": (200, 30, 30), "green 100%": (30, 200, 30), "blue#1": (30, 30, 200)}
COLOURS = {
    f"{label}/{MARKUP}{number}.png": tuple((hue + _generator.integers(-25, 25, 3)).tolist())
    for label, hue in HUES.items()
    for number in range(12)
}

READ_KEY, WRITE_KEY = "a-read-only-key-for-tests", "a-write-key-for-tests"
_face_generator = np.random.default_rng(1)
FACES = _face_generator.normal(size=(150, 64))
PEOPLE = {
    f"{person}/{view}": FACES[person] + 0.35 * _face_generator.normal(size=64)
    for person in range(150)
    for view in range(4)
}
COPIES = {f"copy {n} of {person}/0": PEOPLE[f"{person}/0"] for person in (0, 1) for n in (1, 2)}


def rank_by_distance(row):
    """Return the other rows, sorted by squared distance."""
    return np.argsort(((VECTORS - VECTORS[row]) ** 2).sum(axis=1))[1:].tolist()


def find_nearest_colour(colour):
    return min(COLOURS, key=lambda id: ((np.array(COLOURS[id]) - colour) ** 2).sum())


def build_vectors(output_directory):
    Gallery.build(VECTORS, output_directory, ids=IDS, metadata=METADATA, metric="l2", k1=10, k2=3)


def build_people(output_directory):
    """Four views of each of 150 people, and exact copies of two of the views, which have no identity."""
    items = PEOPLE | COPIES
    metadata = {id: {"identity": f"<i>{id.partition('/')[0]}"} for id in PEOPLE}
    Gallery.build(
        np.array(list(items.values())),
        output_directory,
        ids=list(items),
        metadata=[*map(metadata.get, items)],
    )


def build_noise(output_directory, image_directory):
    """Vectors without groups or ids, and an image for each row number."""
    vectors = np.random.default_rng(2).normal(size=(300, 64))
    for row in range(len(vectors)):
        Image.new("RGB", (4, 4), "red").save(image_directory / f"{row}.png")
    Gallery.build(vectors, output_directory, images=image_directory)


def build_photos(output_directory, temporary_directory):
    """Build a gallery of solid images, with a model that outputs the mean colour."""
    for id, colour in COLOURS.items():
        (temporary_directory / "photos" / id).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24, 16), colour).save(temporary_directory / "photos" / id)
    recipe = Recipe(str(write_model(temporary_directory / "m.onnx")), None, (0, 0, 0), (1, 1, 1))
    Gallery.build(temporary_directory / "photos", output_directory, recipe=recipe, metric="l2", k1=5, k2=2)


def make_solid_image(name, colour):
    buffer = io.BytesIO()
    Image.new("RGB", (24, 16), colour).save(buffer, "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": buffer.getvalue()}


def make_striped_image(image_format="PNG", rotated=False, noisy=False):
    """600 x 200 when upright: red, green and blue from the left. `rotated` stores it on its side."""
    pixels = np.repeat(np.array([list(HUES.values())]), 200, axis=1).repeat(200, axis=0)
    pixels += noisy * np.random.default_rng(0).integers(-20, 21, pixels.shape)
    image, exif, buffer = Image.fromarray(pixels.astype(np.uint8)), Image.Exif(), io.BytesIO()
    if rotated:
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(buffer, image_format, exif=exif)
    return {
        "name": f"{MARKUP}.{image_format.lower()}",
        "mimeType": f"image/{image_format.lower()}",
        "buffer": buffer.getvalue(),
    }
