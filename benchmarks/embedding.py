"""Embed a directory of images with nearkin and with a plain transformers loop, and compare the two.

Subdirectories are the labels for mAP. The plain loop is timed without loading its model. nearkin is timed as
`nearkin build` runs it, cache included, once without and once with the loading of its model.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from nearkin.core import ignore_progress
from nearkin.embed.bulk import ImageFile, embed_files
from nearkin.embed.embedder import Embedder
from nearkin.embed.image_lookup import list_images
from nearkin.embed.recipe import DEFAULT_MODEL, Recipe


def run_plain_loop(model_name: str, paths: list[Path]) -> tuple[np.ndarray, float]:
    processor, model = AutoImageProcessor.from_pretrained(model_name), AutoModel.from_pretrained(model_name)

    @torch.inference_mode()
    def embed_file(path: Path) -> np.ndarray:
        inputs = processor(images=Image.open(path).convert("RGB"), return_tensors="pt")
        return model(**inputs).pooler_output.flatten().numpy().copy()

    embed_file(paths[0])
    start = time.perf_counter()
    vectors = np.stack([embed_file(path) for path in paths])
    return vectors, time.perf_counter() - start


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_map(vectors: np.ndarray, labels: np.ndarray) -> float:
    """Return the mAP in per cent, with each image as a query against all the others."""
    similarities = normalize_rows(vectors) @ normalize_rows(vectors).T
    np.fill_diagonal(similarities, -np.inf)
    is_relevant = labels[np.argsort(-similarities, axis=1)[:, :-1]] == labels[:, None]
    is_relevant = is_relevant[is_relevant.any(axis=1)]
    precision = is_relevant.cumsum(axis=1) / np.arange(1, len(labels))
    return 100 * float(((precision * is_relevant).sum(axis=1) / is_relevant.sum(axis=1)).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a transformers model with a pooled output")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth image")
    options = parser.parse_args()
    paths = [options.directory / id for id in list_images(options.directory)[0][:: options.every]]
    labels = np.array([str(path.parent) for path in paths])

    reference, plain_seconds = run_plain_loop(options.model, paths)
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        embedder = Embedder(Recipe(options.model))
        loaded_time = time.perf_counter()
        vectors, errors = embed_files(
            embedder, list(map(ImageFile, paths)), Path(scratch, "cache"), ignore_progress
        )
        end = time.perf_counter()
    if errors:
        raise SystemExit(f"{paths[min(errors)]}: {errors[min(errors)]}")

    cosines = (normalize_rows(vectors) * normalize_rows(reference)).sum(axis=1)
    print(f"{len(paths)} images, {options.model}, {torch.get_num_threads()} threads, {embedder.device}")
    print(f"{'':12}{'seconds':>9}{'images/s':>12}{'mAP':>8}")
    for name, embeddings, seconds in (
        ("plain loop", reference, plain_seconds),
        ("nearkin", vectors, end - loaded_time),
    ):
        score = compute_map(embeddings, labels)
        print(f"{name:12}{seconds:9.1f}{len(paths) / seconds:12.1f}{score:8.2f}")
    ratio, ratio_with_loading = plain_seconds / (end - loaded_time), plain_seconds / (end - start)
    print(f"speed ratio {ratio:.2f} ({ratio_with_loading:.2f} with nearkin's loading)")
    print(f"cosine: minimum {cosines.min():.5f}, mean {cosines.mean():.5f}")


if __name__ == "__main__":
    main()
