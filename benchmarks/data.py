"""The vectors that benchmarks run on: the user's own, or seeded clustered ones."""

import argparse
import gzip
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nearkin import evaluate
from nearkin.compute.vector_store import normalize_rows
from nearkin.formats.tables import read_ids
from nearkin.formats.vectors import read_queries, read_vectors

WORK_DIRECTORY = Path(os.environ.get("NEARKIN_BENCH_WORK") or Path(__file__).parent / "work")
"""Holds the data and the other engines' indexes between runs."""
_GROUP_SIZE = 20
_WITHIN_GROUP_VARIANCE = 0.35
"""The fraction of the variance within a group, about as for people under a re-identification model."""
_BLOCK_ROWS = 2000 * _GROUP_SIZE


@dataclass(frozen=True)
class Dataset:
    """A gallery and its queries. Vectors have unit length, so that every metric gives the same order."""

    name: str
    vectors: np.ndarray
    ids: list[str]
    queries: np.ndarray
    query_ids: list[str]
    truth: Path | None = None
    """Without it, ids are named as in Market-1501."""

    def add_distractors(self, size: int) -> Dataset:
        """Add groups of distractors that have the same mean and covariance, in a mapped file."""
        path, count = WORK_DIRECTORY / f"{self.name}-{size}.npy", len(self.vectors)
        if not path.exists():
            WORK_DIRECTORY.mkdir(exist_ok=True)
            variances, axes = np.linalg.eigh(np.cov(self.vectors.T))
            mixing = np.sqrt(variances.clip(0))[:, None] * axes.T
            partial_path = path.with_suffix(".part")
            out = np.lib.format.open_memmap(partial_path, "w+", np.float32, (size, len(mixing)))
            out[:count] = self.vectors
            for start, block in enumerate(_generate_groups(size - count, self.vectors.mean(axis=0), mixing)):
                out[count + start * _BLOCK_ROWS :][:_BLOCK_ROWS] = block
            partial_path.rename(path)
        ids = [*self.ids, *(f"0000_c1s1_{number:07}_99.jpg" for number in range(size - count))]
        return replace(self, name=path.stem, vectors=np.load(path, mmap_mode="r"), ids=ids)

    def find_true_rows(self, queries: np.ndarray, k: int, field: str | None = None) -> list[list[int]]:
        """Return each query's exact k nearest, among the items whose `field` is 0. NumPy alone finds them."""
        is_match = np.array([not field or fields[field] == 0 for fields in generate_metadata(len(self.ids))])
        nearest = []
        for start in range(0, len(queries), 200):
            dots = queries[start : start + 200] @ self.vectors.T
            dots[:, ~is_match] = -np.inf
            nearest += [np.argpartition(-query_dots, k)[:k].tolist() for query_dots in dots]
        return nearest

    def sample_queries(self, count: int) -> np.ndarray:
        """Return up to `count` queries in a seeded order, so that no query warms the cache for the next."""
        return self.queries[np.random.default_rng(0).permutation(len(self.queries))[:count]]

    def compute_map(self, lists: list[list[str]]) -> float:
        """Return the mAP, in per cent, of a list of ids for each query. Positives beyond it are missed."""
        run, labels = WORK_DIRECTORY / "run.txt", WORK_DIRECTORY / "labels.csv"
        with run.open("w") as out:
            for query, ids in zip(self.query_ids, lists, strict=True):
                out.writelines(f"{query} Q0 {id} {rank} {-rank} run\n" for rank, id in enumerate(ids))
        if not self.truth:
            listed = {id for ids in lists for id in ids}
            named = [id for id in self.ids if not id.startswith("0000") or id in listed] + self.query_ids
            rows = (f"{id},{int(id.split('_')[0])},{id.split('_')[1][1]}\n" for id in named)
            labels.write_text("id,identity,camera\n" + "".join(rows))
        scores = evaluate(truth=self.truth or labels, ranking=run).model_dump()["baseline"]
        main_scores = scores.get("medium") or scores["all"]
        return 100 * main_scores.get("map", main_scores.get("map@100"))


def _generate_groups(count: int, mean: np.ndarray, mixing: np.ndarray) -> Iterator[np.ndarray]:
    rng, mixing = np.random.default_rng(0), mixing.astype(np.float32)
    for start in range(0, count, _BLOCK_ROWS):
        centres = rng.standard_normal((_BLOCK_ROWS // _GROUP_SIZE, len(mixing)), np.float32).repeat(
            _GROUP_SIZE, axis=0
        )
        noise = rng.standard_normal(centres.shape, np.float32)
        points = ((1 - _WITHIN_GROUP_VARIANCE) ** 0.5 * centres + _WITHIN_GROUP_VARIANCE**0.5 * noise)[
            : count - start
        ]
        yield normalize_rows(points @ mixing + mean.astype(np.float32))


def generate_clustered(size: int, dimension: int) -> Dataset:
    """Draw groups of 20 whose variance falls off along the axes, as that of learned embeddings does."""
    scales = 1 / (1 + np.arange(dimension) / 30)
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(dimension, dimension)))[0]
    total = size + size // 9
    points = np.concatenate([*_generate_groups(total, np.zeros(dimension), scales[:, None] * rotation)])
    names = np.array(
        [f"{row // _GROUP_SIZE + 1:04}_c{row % 6 + 1}s1_{row:07}_00.jpg" for row in range(total)]
    )
    is_query = np.arange(total) % 10 == 9
    query_rows = np.flatnonzero(is_query)[:3000]
    name = f"clustered-{size}x{dimension}"
    return Dataset(
        name,
        points[~is_query][:size],
        names[~is_query][:size].tolist(),
        points[query_rows],
        names[query_rows].tolist(),
    )


def generate_metadata(size: int) -> list[dict[str, int]]:
    """Return each item's metadata. A value of `half` matches 50% of the items, and one of `twentieth` 5%."""
    order = np.random.default_rng(0).permutation(size).tolist()
    return [{"half": position % 2, "twentieth": position // 2 % 20} for position in order]


def load_fashion_mnist(directory: Path) -> Dataset:
    """Read the pixels of the 60,000 training images, with the first 3,000 test images as queries."""
    parts = []
    for name, count in (("train", 60_000), ("t10k", 3000)):
        content = gzip.decompress((directory / f"{name}-images-idx3-ubyte.gz").read_bytes())
        pixels = np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28 * 28)[:count]
        parts += [normalize_rows(pixels.astype(np.float32)), [f"{name}-{number}" for number in range(count)]]
    return Dataset("Fashion-MNIST", *parts)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Create a script's parser, with the flags that choose its vectors."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", type=int, default=20_000, help="of the seeded gallery")
    parser.add_argument("--dimension", type=int, default=512, help="of the seeded gallery")
    parser.add_argument("--market", type=Path, help="a directory with {gallery,query}.npy and their _ids.txt")
    parser.add_argument(
        "--fashion", type=Path, help="the directory of Fashion-MNIST's *-images-idx3-ubyte.gz"
    )
    for name in ("vectors", "ids", "queries", "query-ids", "truth"):
        parser.add_argument(f"--{name}", type=Path, help="your own file, in any format that nearkin reads")
    parser.add_argument("--grow", type=int, help="add distractors up to this size")
    return parser


def load_dataset(options: argparse.Namespace) -> Dataset:
    """Return the vectors that the flags name."""
    WORK_DIRECTORY.mkdir(exist_ok=True)
    if options.market:
        names = "gallery.npy", "gallery_ids.txt", "query.npy", "query_ids.txt"
        data = _read_dataset("Market-1501", *(options.market / name for name in names), None)
    elif options.fashion:
        data = load_fashion_mnist(options.fashion)
    elif options.vectors:
        files = options.vectors, options.ids, options.queries, options.query_ids, options.truth
        data = _read_dataset(options.vectors.stem, *files)
    else:
        data = generate_clustered(options.size, options.dimension)
    return data.add_distractors(options.grow) if options.grow else data


def _read_dataset(
    name: str,
    vectors: Path,
    ids: Path | None,
    queries: Path | None,
    query_ids: Path | None,
    truth: Path | None,
) -> Dataset:
    items = read_vectors(vectors)
    query_file = read_queries(queries, dimension=items.vectors.shape[1]) if queries else items.queries
    if query_file is None:
        raise SystemExit(f"{vectors} holds no queries; give them with --queries")
    parts = []
    for file, names in ((items, ids), (query_file, query_ids)):
        parts.append(normalize_rows(np.ascontiguousarray(file.vectors, np.float32)))
        parts.append(read_ids(names) if names else list(file.ids or map(str, range(len(file.vectors)))))
    return Dataset(name, *parts, truth)
