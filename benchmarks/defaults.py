"""Score the settings that a build chooses against the plain order and the paper's 20 / 6 / 0.3.

Prints Markdown tables of mAP and of the first hit, and then of each method on Market-1501. Exits with 1 if
the default's first hit is more than 0.3 below the plain one on any gallery.
"""

import argparse
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nearkin import Gallery, evaluate
from nearkin.formats.text_files import read_lines

PAPER = {"k1": 20, "k2": 6, "lambda": 0.3}
REVISITED = {
    "Paris subset, DINOv2": ("paris_subset_dinov2.mat", "gnd_paris_subset.pkl"),
    "Oxford, synthetic": ("roxford5k_synthetic.mat", "gnd_roxford5k.pkl"),
}
METHODS = (
    *("none", "alpha_qe", "pool", "diffusion", "superglobal"),
    *({"method": "pool", "pool": 400}, PAPER, {"method": "joint", **PAPER}, None),
)
Case = tuple[str, Gallery, dict[str, Any]]
"""A name, a gallery, and the arguments of its evaluation."""


class Market:
    def __init__(self, directory: Path) -> None:
        self.vectors, self.queries = (np.load(directory / f"{name}.npy") for name in ("gallery", "query"))
        self.ids = np.array(read_lines(directory / "gallery_ids.txt"))
        self.query_ids = read_lines(directory / "query_ids.txt")
        self.identities = np.array([int(id.split("_")[0]) for id in self.ids])

    def sample_rows(self, *sizes: int) -> np.ndarray:
        """Each identity keeps one of `sizes` images."""
        random = np.random.default_rng(0)
        people = np.unique(self.identities[self.identities > 0])
        groups = (random.permutation(np.flatnonzero(self.identities == person)) for person in people)
        return np.concatenate([group[: random.choice(sizes)] for group in groups])

    def make_case(
        self,
        name: str,
        rows: np.ndarray | slice,
        dimension: int = 0,
        distractors: int = 0,
        cameras: bool = False,
    ) -> Case:
        random = np.random.default_rng(0)
        vectors, queries = self.vectors[rows].astype(np.float32), self.queries
        if distractors:
            distractor_vectors = random.multivariate_normal(
                vectors.mean(axis=0), np.cov(vectors.T), distractors
            )
            vectors = np.concatenate([vectors, distractor_vectors])
        if dimension:
            projection = random.normal(size=(vectors.shape[1], dimension))
            vectors, queries = vectors @ projection, queries @ projection
        ids = [*self.ids[rows].tolist(), *(f"0000_c1s1_{n:06}_99.jpg" for n in range(distractors))]
        arguments = {"queries": queries, "query_ids": self.query_ids, "protocol": "market"}
        metadata = [{"camera": int(id.split("_c")[1][0])} for id in ids] if cameras else None
        return (
            f"Market-1501, {name}",
            Gallery.build(vectors, ids=ids, metadata=metadata, index="Flat"),
            arguments,
        )


def iter_reference_cases(data: Path, sample: Path) -> Iterator[Case]:
    market = Market(data / "market1501")
    for size in (1, 2, 4, 8):
        rows = np.loadtxt(data / "market1501" / f"rows_{size}_per_identity.txt", int)
        yield market.make_case(f"{size} an identity", rows)
    yield market.make_case("all", slice(None))
    yield market.make_case("all, with cameras", slice(None), cameras=True)
    for name, (features, truth) in REVISITED.items():
        yield name, Gallery.build(data / "revisited" / features), {"truth": data / "revisited" / truth}
    files = {"truth": "truth.csv", "queries": "queries.npy", "query_ids": "query_ids.txt"}
    stored = Gallery.open(sample).get_snapshot()
    rebuilt = Gallery.build(stored.vector_store.base, ids=stored.list_ids())
    yield "The sample", rebuilt, {argument: sample / name for argument, name in files.items()}


def iter_variant_cases(data: Path) -> Iterator[Case]:
    market = Market(data / "market1501")
    yield market.make_case("3 an identity", market.sample_rows(3))
    yield market.make_case("12 an identity", market.sample_rows(12))
    yield market.make_case("all, 24 dimensions", slice(None), dimension=24)
    yield market.make_case("1 an identity, 32 dimensions", market.sample_rows(1), dimension=32)
    yield market.make_case("4 an identity, 32 dimensions", market.sample_rows(4), dimension=32)
    yield market.make_case("4 an identity, 30,000 distractors", market.sample_rows(4), distractors=30_000)
    yield market.make_case("1, 2, 3, 4 or 6 an identity", market.sample_rows(1, 2, 3, 4, 6))
    yield market.make_case("1, 2 or 20 an identity", market.sample_rows(1, 2, 20))


def get_scores(metrics: dict[str, float]) -> tuple[float, float]:
    """Return the mAP and the share of right first hits, in per cent, under any protocol."""
    first = next(metrics[name] for name in ("rank@1", "recall@1", "mp@1") if name in metrics)
    return 100 * metrics["map"], 100 * first


def report_case(name: str, gallery: Gallery, arguments: dict[str, Any]) -> bool:
    """Print a line for each subset, and return whether the default keeps the first hit in all."""
    chosen, paper = (evaluate(gallery, rerank=rerank, **arguments).model_dump() for rerank in (None, PAPER))
    info, keeps_first_hit = gallery.info(), True
    settings_text = "{k1} / {k2} / {lambda}".format(**info.rerank) if info.reranks else "plain"
    for subset in paper["baseline"]:
        score_pairs = [
            get_scores(metrics[subset])
            for metrics in (paper["baseline"], paper["reranked"], chosen["reranked"])
        ]
        keeps_first_hit &= score_pairs[2][1] >= score_pairs[0][1] - 0.3
        title = name if subset == "all" else f"{name}, {subset}"
        print(
            "|",
            " | ".join([title, *(f"{mean:.1f}; {first:.1f}" for mean, first in score_pairs), settings_text]),
            "|",
            flush=True,
        )
    return keeps_first_hit


def report_methods(data: Path) -> None:
    """Print the scores of each method on all of Market-1501."""
    _, gallery, arguments = Market(data / "market1501").make_case("all", slice(None))
    print("\n| `rerank` | mAP | Rank-1 |\n|---|--:|--:|")
    for rerank in METHODS:
        result = evaluate(gallery, rerank=rerank, **arguments).model_dump()
        mean, first = get_scores((result["reranked"] or result["baseline"])["all"])
        print(f"| {rerank or 'the default'} | {mean:.2f} | {first:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds market1501/ and revisited/")
    parser.add_argument("--sample", type=Path, default=Path(__file__).parents[1] / "index_data/sample")
    options = parser.parse_args()
    print("| Gallery | Plain | 20 / 6 / 0.3 | Default | Chosen |\n|---|--:|--:|--:|---|")
    cases = chain(iter_reference_cases(options.data, options.sample), iter_variant_cases(options.data))
    failed_names = [case[0] for case in cases if not report_case(*case)]
    report_methods(options.data)
    if failed_names:
        raise SystemExit(f"a worse first hit: {'; '.join(failed_names)}")


if __name__ == "__main__":
    main()
