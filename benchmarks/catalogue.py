"""Filters on variants, facets and `sync`, for galleries of each size."""

import argparse
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from data import WORK_DIRECTORY
from load import start_table
from nearkin import Gallery
from nearkin.embed.recipe import Recipe
from nearkin.store.manifest import is_gallery

SIZES = ["S", "M", "L", "XL"]
BRAND_COUNT = 200


def measure_milliseconds(*calls: Callable[[], object]) -> float:
    """Run each call once, and return their median duration. A repeated filter would come from the cache."""
    durations = []
    for call in calls:
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


def open_product_gallery(item_count: int) -> Gallery:
    """Open a fresh copy of a gallery of products with four variants each."""
    directory = WORK_DIRECTORY / f"products-{item_count}"
    if not is_gallery(directory):
        random = np.random.default_rng(0)
        metadata = [
            {
                "brand": f"brand {index % BRAND_COUNT}",
                "price": index % 997,
                "variants": [
                    {"size": size, "stock": stock} for size, stock in zip(SIZES, stocks, strict=True)
                ],
            }
            for index, stocks in enumerate(random.integers(0, 10, (item_count, len(SIZES))).tolist())
        ]
        Gallery.build(random.normal(size=(item_count, 3)), directory, metadata=metadata, k1=2, k2=1)
    copy = directory.with_name("products-copy")
    shutil.rmtree(copy, ignore_errors=True)
    return Gallery.open(shutil.copytree(directory, copy), auto_compact=False)


def measure_filters(item_count: int) -> dict[str, float]:
    """Time `elem_match` and facets."""
    gallery = open_product_gallery(item_count)
    in_stock = [{"variants": {"elem_match": {"size": "M", "stock": {"gt": stock}}}} for stock in range(8)]
    prices = [{"price": {"lt": 500 + step}} for step in range(7)]
    times = {
        "The first `elem_match`, which indexes the elements": [partial(gallery.count, in_stock[0])],
        "Another `elem_match`": [partial(gallery.count, filter) for filter in in_stock[1:]],
        "Facets of 200 brands, under a filter": [
            partial(gallery.count_values, "brand", filter) for filter in prices
        ],
        "Facets of the variants' sizes": [partial(gallery.count_values, "variants.size")] * 7,
    }
    milliseconds = {name: measure_milliseconds(*calls) for name, calls in times.items()}
    gallery.patch(range(1000), {"brand": "another"})
    gallery.count_values("brand", in_stock[0])
    after_patch = []
    for index in range(7):
        gallery.patch(str(index), {"brand": "new"})
        after_patch.append(measure_milliseconds(partial(gallery.count_values, "brand", in_stock[0])))
    return milliseconds | {"Facets under `elem_match`, after a patch": float(np.median(after_patch))}


def write_colour_model(path: Path) -> Recipe:
    """Write a model whose vector is an image's mean colour, so that embedding takes next to no time."""
    node = onnx.helper.make_node("ReduceMean", ["pixels"], ["colour"], axes=[2, 3], keepdims=0)
    pixels = onnx.helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, ["n", 3, 8, 8])
    graph = onnx.helper.make_graph([node], "model", [pixels], [onnx.ValueInfoProto(name="colour")])
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 12)], ir_version=8), path
    )
    return Recipe(str(path))


def measure_sync(file_count: int) -> dict[str, float]:
    """Time a sync of a directory with 100 subdirectories."""
    directory = WORK_DIRECTORY / f"sync-{file_count}"
    images = directory / "images"
    if not is_gallery(directory / "gallery"):
        for index, colour in enumerate(np.random.default_rng(0).integers(0, 256, (file_count, 3)).tolist()):
            (images / str(index % 100)).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), tuple(colour)).save(images / f"{index % 100}/{index}.bmp")
        recipe = write_colour_model(directory / "model.onnx")
        Gallery.build(images, directory / "gallery", recipe=recipe, local_features=False, k1=2, k2=1)
    gallery = Gallery.open(directory / "gallery", auto_compact=False)
    milliseconds = {"`sync`, with nothing changed": measure_milliseconds(*[gallery.sync_directory] * 3)}
    (images / "0/0.bmp").touch()
    return milliseconds | {"`sync`, with one changed file": measure_milliseconds(gallery.sync_directory)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[1000, 100_000], help="Numbers of items.")
    sizes = parser.parse_args().sizes
    columns = [measure_filters(size) | measure_sync(size) for size in sizes]
    print_row = start_table("Milliseconds, by items", *(f"{size:,}" for size in sizes))
    for name in columns[0]:
        print_row(name, *(f"{column[name]:,.1f}" for column in columns))
