"""What `nearkin fit` gains with default settings, and what it costs a search by vector."""

import argparse
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import nearkin
from data import WORK_DIRECTORY
from load import measure_medians, start_table
from nearkin import Gallery


@dataclass(frozen=True)
class Case:
    """A built gallery that the benchmark leaves unchanged, and the arguments of `evaluate` for it."""

    name: str
    gallery: Gallery
    truth: dict[str, Any] = field(default_factory=dict)
    query_images: list[Path] = field(default_factory=list)
    """Each is in a directory that is named after its label."""


def open_or_build(name: str, source: Any, **options: Any) -> Gallery:
    directory = WORK_DIRECTORY / f"whitening.{name}"
    if directory.exists():
        return Gallery.open(directory, auto_compact=False)
    return Gallery.build(source, directory, **options)


def iter_market_cases(directory: Path) -> Iterator[Case]:
    """The identities are those of the file names, where 0000 and -1 mark items that have none."""
    vectors = np.load(directory / "gallery.npy")
    ids = np.array((directory / "gallery_ids.txt").read_text().split())
    identities = [int(id.split("_")[0]) for id in ids]
    truth = {"queries": directory / "query.npy", "query_ids": directory / "query_ids.txt"}
    subsets = {"all items": np.arange(len(ids))}
    for size in (4, 2):
        subsets[f"{size} an identity"] = np.loadtxt(directory / f"rows_{size}_per_identity.txt", int)
    for name, rows in subsets.items():
        metadata = [{"person": identities[row]} if identities[row] > 0 else None for row in rows]
        gallery = open_or_build(f"market-{len(rows)}", vectors[rows], ids=ids[rows], metadata=metadata)
        yield Case(f"Market-1501, {name}", gallery, truth)


def create_grocery_case(directory: Path) -> Case:
    gallery = open_or_build("grocery", directory / "gallery")
    images = sorted(directory.glob("queries/*/*"))
    queries_path = WORK_DIRECTORY / "whitening.grocery-queries.npy"
    if not queries_path.exists():
        np.save(queries_path, [gallery.embed(image) for image in images])
    truth = {"queries": queries_path, "query_labels": [image.parent.name for image in images]}
    return Case("Grocery", gallery, truth, images)


def describe_scores(gallery: Gallery, case: Case) -> tuple[str, str]:
    """Return the mAP and the share of right first hits, which searches by image give if there are images."""
    scores = nearkin.evaluate(gallery, **case.truth).model_dump()["reranked"]["all"]
    first_hit_rate = scores.get("rank@1", scores.get("recall@1"))
    if case.query_images:
        labels = {item.metadata["label"] for item in gallery.items()}
        images = [image for image in case.query_images if image.parent.name in labels]
        first_labels = [gallery.search(image=image, k=1)[0].metadata["label"] for image in images]
        first_hit_rate = np.mean(np.array(first_labels) == [image.parent.name for image in images])
    return f"{100 * scores['map']:.1f}", f"{100 * first_hit_rate:.1f}"


def measure_search_ratio(before: Gallery, after: Gallery, case: Case) -> float:
    """Return the time of a default search by vector after the fit, as a multiple of that before."""
    if "queries" in case.truth:
        queries = np.load(case.truth["queries"]).astype(np.float32)
    else:
        queries = np.array([item.vector for item in before.items(vectors=True)])
    queries = np.random.default_rng(0).permutation(queries)[:1000]
    seconds_before, seconds_after = measure_medians(
        lambda: [before.search(query) for query in queries],
        lambda: [after.search(query) for query in queries],
    )
    return seconds_after / seconds_before


def measure_case(case: Case) -> list[str]:
    directory = WORK_DIRECTORY / "whitening.fitted"
    shutil.rmtree(directory, ignore_errors=True)
    case.gallery.backup(directory)
    fitted, start_time = Gallery.open(directory, auto_compact=False), time.perf_counter()
    result = fitted.fit_whitening("person" if case.name.startswith("Market") else None)
    fit_seconds = time.perf_counter() - start_time
    before, after = describe_scores(case.gallery, case), describe_scores(fitted, case)
    return [
        f"{100 * result.map_before:.1f} → {100 * result.map_after:.1f}"
        + ", not applied" * (not result.applied),
        *(f"{old} → {new}" for old, new in zip(before, after, strict=True)),
        f"{fit_seconds:.1f}",
        f"{measure_search_ratio(case.gallery, fitted, case):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--market", type=Path, help="a directory with the files of data.py, and rows_*.txt")
    parser.add_argument("--grocery", type=Path, help="a directory with the images gallery/ and queries/")
    parser.add_argument(
        "--images", type=Path, nargs="*", default=[], help="with a subdirectory for each class"
    )
    options = parser.parse_args()
    WORK_DIRECTORY.mkdir(exist_ok=True)
    cases = [*iter_market_cases(options.market)] if options.market else []
    if options.grocery:
        cases.append(create_grocery_case(options.grocery))
    cases += [Case(path.name, open_or_build(path.name, path)) for path in options.images]
    print_row = start_table("Gallery", "Estimated mAP", "mAP", "First hits", "Seconds to fit", "Search time")
    for case in cases:
        print_row(case.name, *measure_case(case))


if __name__ == "__main__":
    main()
