"""Regenerate index_data/sample. Needs the `images` extra and Debian's dataset-fashion-mnist."""

import argparse
import csv
import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from nearkin.embed.embedder import Embedder
from nearkin.embed.images import open_image
from nearkin.embed.recipe import Recipe
from nearkin.formats.vectors import VectorFile
from nearkin.local_gallery import Gallery

SAMPLE = Path("index_data/sample")
LABELS = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
]
ITEMS_PER_LABEL, QUERIES_PER_LABEL = 90, 10
SEED = 0


def select_images(dataset: Path) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Return the PNG files of the items and of the queries, by id. An id holds its row in the test set."""
    # An IDX file starts with a magic number and the length of each axis, of four bytes each.
    pixels = gzip.decompress((dataset / "t10k-images-idx3-ubyte.gz").read_bytes())
    classes = gzip.decompress((dataset / "t10k-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)
    labels = np.frombuffer(classes, np.uint8, offset=8)
    rng = np.random.default_rng(SEED)
    rows = np.array(
        [
            rng.choice(np.flatnonzero(labels == label), ITEMS_PER_LABEL + QUERIES_PER_LABEL, replace=False)
            for label in range(len(LABELS))
        ]
    )

    def encode_images(selected_rows: np.ndarray) -> dict[str, bytes]:
        # Column by column, so that any ten in a row show every class.
        return {
            f"{LABELS[labels[row]]}/{row:05}.png": encode_png(images[row]) for row in selected_rows.T.flat
        }

    return encode_images(rows[:, :ITEMS_PER_LABEL]), encode_images(rows[:, ITEMS_PER_LABEL:])


def encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", optimize=True)
    return buffer.getvalue()


def get_label(id: str) -> str:
    return id.partition("/")[0]


def write_files(items: dict[str, bytes], queries: dict[str, bytes], query_vectors: np.ndarray) -> None:
    with zipfile.ZipFile(SAMPLE / "pictures.zip", "w") as archive:
        for id, content in (items | queries).items():
            archive.writestr(zipfile.ZipInfo(id), content)  # a fixed date, so that the file is reproducible
    with (SAMPLE / "truth.csv").open("w", newline="") as file:
        rows = [(id, get_label(id)) for id in items | queries]
        csv.writer(file, lineterminator="\n").writerows([("id", "label"), *rows])
    np.save(SAMPLE / "queries.npy", query_vectors)
    (SAMPLE / "query_ids.txt").write_text("".join(f"{id}\n" for id in queries))
    vector = [round(float(value), 2) for value in query_vectors[LABELS.index("sneaker")]]
    (SAMPLE / "search.json").write_text(json.dumps({"vector": vector, "k": 5}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    items, queries = select_images(parser.parse_args().dataset)
    embedder = Embedder(Recipe("facebook/dinov2-small"), full_precision=True)
    vectors = embedder.embed([open_image(content) for content in items.values()])
    query_vectors = embedder.embed([open_image(content) for content in queries.values()]).astype(np.float16)
    SAMPLE.mkdir(parents=True, exist_ok=True)
    write_files(items, queries, query_vectors)
    source_queries = VectorFile(query_vectors, list(queries), [{"label": get_label(id)} for id in queries])
    Gallery.build(
        VectorFile(vectors, list(items), [{"label": get_label(id)} for id in items], queries=source_queries),
        SAMPLE,
        recipe=embedder.recipe,
        images=SAMPLE / "pictures.zip",
        read_only="it is the bundled sample; build a gallery of your own with `nearkin build`",
        overwrite=True,
    )


if __name__ == "__main__":
    main()
