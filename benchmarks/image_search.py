"""Measure geometric verification and search by text, on the Grocery Store data set and ETH-80.

DATA holds grocery/{catalog,gallery,queries}, grocery/products.csv and eth80, with a subdirectory for each
product or object. Embeddings are cached in --cache, so that only the first run is long.
"""

import argparse
import csv
import io
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nearkin import Gallery, Hit
from nearkin.embed.embedder import Embedder
from nearkin.embed.image_directory import embed_directory
from nearkin.embed.images import open_image
from nearkin.embed.local_features import extract_local_features
from nearkin.embed.recipe import Recipe
from nearkin.gallery.search.execution import run_search
from nearkin.gallery.search.plan import plan_keyword_search
from nearkin.gallery.search.preparation import prepare_query
from nearkin.gallery.search.verification import DEFAULT_VERIFIED_COUNT

TEXT_MODEL = "google/siglip-base-patch16-224"
COPY_KINDS = ("cropped", "rotated", "overlaid", "inset")
PARTS = ("products", "objects", "copies", "text", "time")


@dataclass(frozen=True)
class ImageSet:
    directory: Path
    ids: list[str]
    vectors: np.ndarray
    recipe: Recipe

    @property
    def labels(self) -> np.ndarray:
        return np.array([id.partition("/")[0] for id in self.ids])

    def build_gallery(self, output_directory: Path, local_features: bool = True) -> Gallery:
        """Build the gallery that `nearkin build` would, from the cached vectors."""
        return Gallery.build(
            self.vectors,
            output_directory,
            ids=self.ids,
            metadata=[{"label": str(label)} for label in self.labels],
            images=self.directory,
            recipe=self.recipe,
            local_features=local_features,
        )


def load_image_set(data: Path, name: str, cache: Path, model: str | None = None) -> ImageSet:
    recipe = Recipe(model) if model else Recipe()
    path = cache / f"{'_'.join(filter(None, [name, model])).replace('/', '_')}.npz"
    if not path.exists():
        file = embed_directory(data / name, recipe, cache_path=None).file
        np.savez(path, vectors=file.vectors, ids=file.ids)
    with np.load(path) as arrays:
        return ImageSet(data / name, arrays["ids"].tolist(), arrays["vectors"], recipe)


def search_verified(gallery: Gallery, vector: np.ndarray, local_features: bytes, k: int) -> list[Hit]:
    """Return the hits of `Gallery.search(image=...)`, given the image's vector and local features."""
    snapshot = gallery.get_snapshot()
    plan = plan_keyword_search(snapshot, {"k": k})
    plan = replace(plan, verified_count=DEFAULT_VERIFIED_COUNT, image_features=local_features)
    return run_search(snapshot, plan, prepare_query(snapshot, vector))[0]


def format_scores(hit_lists: Sequence[list[Hit]], is_relevant: Callable[[int, Hit], bool]) -> str:
    """Format the share of relevant first hits and the mAP of complete rankings, in per cent."""
    relevance = np.array([[is_relevant(query, hit) for hit in hits] for query, hits in enumerate(hit_lists)])
    precisions = relevance.cumsum(axis=1) / np.arange(1, relevance.shape[1] + 1)
    has_positives = relevance.any(axis=1)
    average_precisions = (precisions * relevance).sum(axis=1)[has_positives] / relevance.sum(axis=1)[
        has_positives
    ]
    return f"first hit {100 * relevance[:, 0].mean():5.1f}, mAP {100 * average_precisions.mean():5.1f}"


def print_label_scores(title: str, hit_lists: Sequence[list[Hit]], labels: np.ndarray) -> None:
    scores = format_scores(hit_lists, lambda query, hit: hit.metadata["label"] == labels[query])
    print(f"{title:58}{scores}", flush=True)


def measure_products(queries: ImageSet, galleries: dict[str, Gallery], sections: dict[str, str]) -> None:
    features = [extract_local_features(open_image(queries.directory / id)) for id in queries.ids]
    is_packaged = np.array([sections[label] == "Packages" for label in queries.labels])
    subsets = {"all": np.ones_like(is_packaged), "packaged": is_packaged, "loose": ~is_packaged}
    for name, gallery in galleries.items():
        k = len(gallery)
        pairs = zip(queries.vectors, features, strict=True)
        results = {
            "unverified": gallery.search_batch(queries.vectors, k=k),
            "verified": [search_verified(gallery, vector, encoded, k) for vector, encoded in pairs],
        }
        for subset, mask in subsets.items():
            for setting, hit_lists in results.items():
                selected = [hit_lists[row] for row in np.flatnonzero(mask)]
                print_label_scores(f"{name}, {subset}, {setting}", selected, queries.labels[mask])


def measure_objects(objects: ImageSet, gallery: Gallery) -> None:
    for setting, count in (("unverified", 0), ("verified", DEFAULT_VERIFIED_COUNT)):
        hit_lists = [gallery.search(id=id, k=len(gallery), rerank={"geometric": count}) for id in objects.ids]
        print_label_scores(f"eth80, leave one out, {setting}", hit_lists, objects.labels)


def make_copy(image: Image.Image, kind: str, background: Path, generator: np.random.Generator) -> Image.Image:
    """Edit `image` as `kind` says, and compress the result as JPEG."""
    width, height = image.size
    if kind == "cropped":
        scale = generator.uniform(0.45, 0.7)
        x, y = generator.uniform(0, 1 - scale, 2)
        copy = image.crop((x * width, y * height, (x + scale) * width, (y + scale) * height))
    elif kind == "rotated":
        copy = image.rotate(generator.choice([25, 45, 90, 135, 180, 270]), Image.Resampling.BICUBIC, True)
    elif kind == "overlaid":
        copy, top = image.copy(), generator.uniform(0.1, 0.6) * height
        canvas = ImageDraw.Draw(copy)
        canvas.rectangle((0, top, width, top + height / 4), fill="red")
        canvas.text((width / 20, top), "SALE 50%", font=ImageFont.load_default(height // 5))
    else:
        copy, scale = (
            open_image(background).resize((width * 3 // 2, height * 3 // 2)),
            generator.uniform(0.6, 0.9),
        )
        x, y = generator.uniform(0, 0.5, 2)
        copy.paste(image.resize((int(width * scale), int(height * scale))), (int(x * width), int(y * height)))
    buffer = io.BytesIO()
    copy.save(buffer, "JPEG", quality=80)
    return open_image(buffer.getvalue())


def measure_copies(originals: ImageSet, gallery: Gallery, backgrounds: ImageSet, copy_count: int) -> None:
    generator = np.random.default_rng(1)
    found_counts = {kind: np.zeros(2, int) for kind in COPY_KINDS}
    for number, id in enumerate(generator.choice(originals.ids, copy_count, replace=False)):
        kind, background = COPY_KINDS[number % 4], backgrounds.directory / generator.choice(backgrounds.ids)
        copy = make_copy(open_image(originals.directory / id), kind, background, generator)
        vector = gallery.embed(copy)
        hits = gallery.search(vector, k=1) + search_verified(gallery, vector, extract_local_features(copy), 1)
        found_counts[kind] += [hit.id == id for hit in hits]
    unverified, verified = 100 * sum(found_counts.values()) / copy_count
    details = ", ".join(f"{kind} {counts[0]} -> {counts[1]}" for kind, counts in found_counts.items())
    name = originals.directory.name
    print(
        f"{copy_count} copies from {name}, original first: {unverified:.0f}% -> {verified:.0f}% ({details})"
    )


def measure_text(images: ImageSet, gallery: Gallery) -> None:
    import torch
    from transformers import AutoModel, AutoProcessor

    labels = np.unique(images.labels)
    texts = [f"a photo of {label.replace('-', ' ').lower()}" for label in labels]
    embedder = Embedder(images.recipe)
    vectors = np.stack([embedder.embed_text(text) for text in texts])
    tokens = AutoProcessor.from_pretrained(TEXT_MODEL)(
        text=texts[::8], padding="max_length", return_tensors="pt"
    )
    with torch.inference_mode():
        expected = AutoModel.from_pretrained(TEXT_MODEL).get_text_features(**tokens).pooler_output
    cosines = torch.cosine_similarity(torch.from_numpy(vectors[::8]), expected)
    print(f"text, minimum cosine with transformers' vector: {cosines.min():.6f}")
    for method in ("none", "gallery", "pool", "alpha_qe"):
        print_label_scores(
            f"text, {method}", gallery.search_batch(vectors, k=len(gallery), rerank=method), labels
        )


def time_call(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def measure_time(queries: ImageSet, gallery: Gallery, scratch: Path) -> None:
    paths = [queries.directory / id for id in queries.ids]
    gallery.search(image=paths[0])
    samples = [
        [time_call(gallery.search, image=path, rerank={"geometric": count}) for count in (0, None)]
        for path in paths[::8]
    ]
    plain, verified = map(statistics.median, zip(*samples, strict=True))
    print(
        f"search by image: {1000 * plain:.0f} ms, verified {1000 * verified:.0f} ms, {verified / plain:.2f}x"
    )

    (scratch / "images").mkdir()
    for path in paths[::3]:
        shutil.copy(path, scratch / "images")
    plain, with_features = (
        time_call(Gallery.build, scratch / "images", scratch / f"timed-{flag}", local_features=flag)
        for flag in (False, True)
    )
    print(
        f"build of {len(paths[::3])} images: {plain:.1f} s, with local features {with_features:.1f} s, "
        f"{with_features / plain:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--cache", type=Path, required=True, help="a directory for the embeddings")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--copies", type=int, default=100, help="copies of each data set")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    names = ("grocery/catalog", "grocery/gallery", "grocery/queries", "eth80")
    catalog, photos, queries, objects = (load_image_set(options.data, name, options.cache) for name in names)

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch, parts = Path(scratch_name), set(options.parts)
        if parts & {"products", "copies", "time"}:
            photo_gallery = photos.build_gallery(scratch / "photos")
        if parts & {"objects", "copies"}:
            object_gallery = objects.build_gallery(scratch / "objects")
        if "products" in parts:
            with (options.data / "grocery/products.csv").open() as file:
                sections = {row["product"]: row["section"] for row in csv.DictReader(file)}
            fitted = Gallery.build(photo_gallery, scratch / "fitted")
            fitted.fit_whitening()
            catalog_gallery = catalog.build_gallery(scratch / "catalog")
            galleries = {"catalog": catalog_gallery, "gallery": photo_gallery, "gallery after fit": fitted}
            measure_products(queries, galleries, sections)
        if "objects" in parts:
            measure_objects(objects, object_gallery)
        if "copies" in parts:
            measure_copies(photos, photo_gallery, objects, options.copies)
            measure_copies(objects, object_gallery, catalog, options.copies)
        if "text" in parts:
            images = load_image_set(options.data, "grocery/queries", options.cache, TEXT_MODEL)
            measure_text(images, images.build_gallery(scratch / "text", local_features=False))
        if "time" in parts:
            measure_time(queries, photo_gallery, scratch)


if __name__ == "__main__":
    main()
