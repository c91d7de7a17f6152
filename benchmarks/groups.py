"""Identification, clustering and duplicates: their accuracy, and their speed beside searching and building.

identify:   false alarms, the fraction found and calibration, also on degraded copies of the vectors
cluster:    BCubed F for even and skewed group sizes, and with tracklets as must-link groups
serving:    /identify against /search, with one worker
dense:      from vectors to clusters, against torchreid's dense Jaccard matrix and DBSCAN
large:      clustering a built gallery against its build; give --grow 1000000
duplicates: among the --images, with re-saved and resized copies, screenshots and text pages added
"""

import argparse
import base64
import json
import shutil
import string
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.cluster.hierarchy import fcluster, linkage

import engines
from data import WORK_DIRECTORY, Dataset, create_parser, load_dataset
from load import NEARKIN, measure_medians, run_measured, serve_gallery, start_table
from nearkin import Gallery
from nearkin.compute.vector_store import normalize_rows
from nearkin.groups.clustering.agreement import score_clusters

SEED_COUNT = 5
DENSE_SCRIPT = """
import runpy, sys, time
import numpy as np
from sklearn.cluster import DBSCAN
vectors, start = np.load(sys.argv[2]), time.perf_counter()
distances = np.sqrt(np.maximum(2 - 2 * vectors @ vectors.T, 0))
# With all items as queries and no gallery, its result is an empty slice of the whole matrix.
re_ranking = runpy.run_path(sys.argv[1])["re_ranking"]
jaccard = re_ranking(distances[:, :0], distances, distances[:0, :0], 20, 6, 0).base
clusters = DBSCAN(eps=0.5, min_samples=4, metric="precomputed").fit_predict(np.maximum(jaccard, 0))
print([time.perf_counter() - start, clusters.tolist()])
"""


def parse_people(ids: list[str]) -> np.ndarray:
    """Market-1501's names start with the person: 0 for a distractor, and −1 for junk."""
    return np.array([int(id.split("_")[0]) for id in ids])


def select_labelled(data: Dataset) -> Dataset:
    rows = np.flatnonzero(parse_people(data.ids) > 0)
    ids = [data.ids[row] for row in rows]
    return replace(data, name=f"{data.name}-labelled", vectors=data.vectors[rows], ids=ids)


def iterate_variants(data: Dataset) -> Iterator[Dataset]:
    """Yield the vectors unchanged, projected to 64 dimensions, and with noise of uneven strength."""
    random, dimension = np.random.default_rng(0), data.vectors.shape[1]
    projection = random.standard_normal((dimension, 64), np.float32)

    def add_noise(vectors: np.ndarray) -> np.ndarray:
        strengths = random.uniform(0.35, 1.05, (len(vectors), 1)).astype(np.float32) / dimension**0.5
        return normalize_rows(vectors + strengths * random.standard_normal(vectors.shape, np.float32))

    yield data
    vectors, queries = normalize_rows(data.vectors @ projection), normalize_rows(data.queries @ projection)
    yield replace(data, name="64 dimensions", vectors=vectors, queries=queries)
    yield replace(data, name="With noise", vectors=add_noise(data.vectors), queries=add_noise(data.queries))


def sample_rows(people: np.ndarray, sizes: Iterable[int], seed: int) -> np.ndarray:
    """For each of `sizes`, return up to that many random rows of another random person."""
    random = np.random.default_rng(seed)
    pairs = zip(random.permutation(np.unique(people)), sizes, strict=False)
    return np.concatenate([random.permutation(np.flatnonzero(people == one))[:size] for one, size in pairs])


def build_gallery(vectors: np.ndarray, people: np.ndarray) -> Gallery:
    return Gallery.build(vectors, metadata=[{"identity": person} for person in people.tolist()])


def measure_identification(data: Dataset, sizes: list[int], seed: int, is_filtered: bool) -> list[float]:
    """Return the false alarms at 1%, the fraction found, and the expected calibration error."""
    people, query_people = parse_people(data.ids), parse_people(data.query_ids)
    rows = sample_rows(people, sizes, seed)
    enrolled, condition = np.unique(people[rows]), None
    if is_filtered:
        rows, condition = sample_rows(people, sizes[:1] * 375, seed), {"identity": {"in": enrolled.tolist()}}
    results = build_gallery(data.vectors[rows], people[rows]).identify_batch(data.queries, filter=condition)
    is_known = np.isin(query_people, enrolled)
    is_accepted = np.array([result.identity is not None for result in results])
    is_correct = np.array([result.candidates[0].identity for result in results]) == query_people
    confidences = np.array([result.confidence for result in results])[is_known]
    errors = np.bincount(np.minimum(10 * confidences, 9).astype(int), confidences - is_correct[is_known])
    found = (is_accepted & is_correct)[is_known].mean()
    return [is_accepted[~is_known].mean(), found, np.abs(errors).sum() / len(confidences)]


def run_identify(data: Dataset) -> None:
    print_row = start_table(
        "Vectors", "People × images", "False alarms, %", "Found, %", "Calibration error, %"
    )
    cases = [(375, 4, False), (40, 4, False)]
    cases += [(count, 8, is_filtered) for is_filtered in (False, True) for count in (10, 3, 2, 1)]
    for variant in iterate_variants(select_labelled(data)):
        for count, size, is_filtered in cases:
            runs = [
                measure_identification(variant, [size] * count, seed, is_filtered)
                for seed in range(SEED_COUNT)
            ]
            name = f"{count} × {size}" + (", by a filter" if is_filtered else "")
            print_row(variant.name, name, *(f"{100 * value:.1f}" for value in np.mean(runs, axis=0)))


def compute_bcubed(clusters: np.ndarray, people: np.ndarray) -> float:
    return 100 * score_clusters(clusters, people, "person").bcubed.f


def convert_to_labels(clusters: Iterable[list[str]], item_count: int) -> np.ndarray:
    """Return the cluster number of each item, whose id is its row number."""
    labels = np.empty(item_count, int)
    for number, ids in enumerate(clusters):
        labels[list(map(int, ids))] = number
    return labels


def measure_average_linkage(vectors: np.ndarray, people: np.ndarray) -> float:
    """Return the BCubed F of average linkage at the best of 200 thresholds."""
    tree = linkage(vectors.astype(float), "average", "cosine")
    thresholds = np.quantile(tree[:, 2], np.linspace(0, 1, 200))
    return max(compute_bcubed(fcluster(tree, threshold, "distance"), people) for threshold in thresholds)


def run_cluster(data: Dataset) -> None:
    data = select_labelled(data)
    people = parse_people(data.ids)
    sizes = {"All": [len(people)] * 750} | {f"{size} each": [size] * 750 for size in (8, 4, 2, 1)}
    zipf_sizes = np.random.default_rng(0).zipf(1.7, 750).tolist()
    # Images of one person from one camera and sequence, such as 0002_c1s1, form a tracklet.
    tracklets = np.unique([id.rsplit("_", 2)[0] for id in data.ids], return_inverse=True)[1]
    print_row = start_table(
        "BCubed F", *sizes, "Zipf", "Zipf, average linkage", "`must_link_by`", "Their means"
    )
    for variant in iterate_variants(data):
        samples = [np.sort(sample_rows(people, counts, 0)) for counts in (*sizes.values(), zipf_sizes)]
        scores = [
            100 * build_gallery(variant.vectors[rows], people[rows]).cluster().scores.bcubed.f
            for rows in samples
        ]
        scores.append(measure_average_linkage(variant.vectors[samples[-1]], people[samples[-1]]))
        linked = build_gallery(variant.vectors, tracklets).cluster(must_link_by="identity")
        sums = np.zeros((tracklets.max() + 1, variant.vectors.shape[1]), np.float32)
        np.add.at(sums, tracklets, variant.vectors)
        scores.append(compute_bcubed(convert_to_labels(linked, len(people)), people))
        scores.append(
            compute_bcubed(convert_to_labels(Gallery.build(sums).cluster(), len(sums))[tracklets], people)
        )
        print_row(variant.name, *(f"{score:.1f}" for score in scores))


def run_serving(data: Dataset) -> None:
    data = select_labelled(data)
    people = parse_people(data.ids)
    bodies = [{"vector": base64.b64encode(query.tobytes()).decode()} for query in data.queries]
    print_row = start_table("Items", "`/search`, a second", "`/identify`", "Ratio")
    for rows in (sample_rows(people, [4] * 375, 0), np.arange(len(people))):
        gallery = build_gallery(data.vectors[rows], people[rows])
        with serve_gallery(gallery.path, "--workers", "1", "--no-access-log") as server:
            server.send_request("POST", "/identify", bodies[0])
            rates = [server.run_load(path, bodies, 16, 5).rate for path in ("/search", "/identify")]
        print_row(f"{len(rows):,}", *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.2f}")


def run_dense(data: Dataset) -> None:
    data = select_labelled(data)
    path, people = f"{engines.save_vectors(data)}.npy", parse_people(data.ids)
    # Its package imports PyTorch and OpenCV, which this one module does not need.
    module = distribution("torchreid").locate_file("torchreid/reid/utils/rerank.py")
    print_row = start_table(
        f"{len(people):,} items", "Whole command, s", "Once loaded, s", "Peak, GB", "BCubed F"
    )

    def print_result(name: str, seconds: float, loaded_seconds: float, peak: int, labels: np.ndarray) -> None:
        score = compute_bcubed(labels, people)
        print_row(name, f"{seconds:.2f}", f"{loaded_seconds:.2f}", f"{peak / 1e9:.2f}", f"{score:.1f}")

    (loaded_seconds,) = measure_medians(lambda: Gallery.build(data.vectors, index="Flat").cluster(), rounds=3)
    seconds, peak, output = run_measured([*NEARKIN, "cluster", path, "--json"])
    labels = convert_to_labels(json.loads(output)["clusters"], len(people))
    print_result("`nearkin cluster`", seconds, loaded_seconds, peak, labels)

    seconds, peak, output = run_measured([sys.executable, "-c", DENSE_SCRIPT, module, path])
    loaded_seconds, dbscan_labels = json.loads(output)
    labels = np.where(np.less(dbscan_labels, 0), len(people) + np.arange(len(people)), dbscan_labels)
    print_result("torchreid and DBSCAN", seconds, loaded_seconds, peak, labels)


def run_large(data: Dataset) -> None:
    path, seconds, peak, _ = engines.build_gallery(data)
    print_row = start_table(f"{len(data.ids):,} items", "Seconds", "Peak, GB")
    print_row("`nearkin build`", f"{seconds:.1f}", f"{peak / 1e9:.2f}")
    for command in ("cluster", "duplicates"):
        seconds, peak, _ = run_measured([*NEARKIN, command, path, "--json"])
        print_row(f"`nearkin {command}`", f"{seconds:.1f}", f"{peak / 1e9:.2f}")


def draw_documents(directory: Path, random: np.random.Generator) -> None:
    """Save screenshots that differ in one number, and text pages of one layout."""
    directory.mkdir()
    for number in range(12):
        screenshot, page = Image.new("RGB", (750, 1334), "white"), Image.new("RGB", (850, 1100), "white")
        ImageDraw.Draw(screenshot).rounded_rectangle((40, 40, 710, 400), 30, fill=(90, 40, 160))
        ImageDraw.Draw(screenshot).text((240, 560), f"{100 + number}.50", "black", font_size=56)
        lines = ("".join(random.choice(list(string.ascii_lowercase + "     "), 90)) for _ in range(45))
        ImageDraw.Draw(page).multiline_text((70, 70), "\n".join(lines), "black", font_size=16)
        screenshot.save(directory / f"screenshot-{number}.png")
        page.save(directory / f"page-{number}.png")


def run_duplicates(image_directory: Path) -> None:
    directory, random = WORK_DIRECTORY / "duplicates", np.random.default_rng(0)
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(image_directory, directory, copy_function=shutil.copyfile)
    directory.chmod(0o755)
    draw_documents(directory / "documents", random)
    photos, originals = sorted(directory.rglob("*.jpg")), {}
    paths = [*random.choice(photos, len(photos) // 8), *sorted(directory.glob("documents/*"))[::3]]
    for number, path in enumerate(paths):
        image, scale = Image.open(path), random.choice([0.5, 0.75, 1, 1, 1.5])
        size, quality = (
            (round(image.width * scale), round(image.height * scale)),
            random.choice([40, 60, 75, 90]),
        )
        image.resize(size).save(directory / f"copy-{number}.jpg", quality=int(quality))
        originals[f"copy-{number}.jpg"] = path.relative_to(directory).as_posix()
    gallery = Gallery.build(directory, local_features=False)
    ids, vectors = zip(*((item.id, item.vector) for item in gallery.items(vectors=True)), strict=True)
    truth = np.unique([originals.get(id, id) for id in ids], return_inverse=True)[1]
    print_row = start_table("Pairs of copies", "Precision, %", "Recall, %")
    for name, source in (
        ("With images", gallery),
        ("Vectors alone", Gallery.build(np.array(vectors), ids=ids)),
    ):
        first_ids = {id: group[0] for group in source.duplicates() for id in group}
        labels = np.unique([first_ids.get(id, id) for id in ids], return_inverse=True)[1]
        score = score_clusters(labels, truth, "original").pairwise
        print_row(name, f"{100 * score.precision:.1f}", f"{100 * score.recall:.1f}")


def main() -> None:
    jobs = {
        "identify": run_identify,
        "cluster": run_cluster,
        "serving": run_serving,
        "dense": run_dense,
        "large": run_large,
    }
    parser = create_parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("job", choices=[*jobs, "duplicates"])
    parser.add_argument("--images", type=Path, help="for duplicates: a directory of JPEG files")
    options = parser.parse_args()
    if options.job == "duplicates":
        run_duplicates(options.images)
    else:
        jobs[options.job](load_dataset(options))


if __name__ == "__main__":
    main()
