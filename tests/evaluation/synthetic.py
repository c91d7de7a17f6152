"""A small labelled set, files about it, and its expected scores from `reference_metrics`."""

import numpy as np
import pytest

from evaluation.reference_metrics import compute_mean_scores, generate_clusters, sort_by_cosine
from nearkin import evaluate

VECTORS, LABELS, QUERIES, QUERY_LABELS = generate_clusters(seed=1)
ROWS = range(len(VECTORS))
CAMERAS = np.arange(len(VECTORS)) // 2 % 4 + 1
IDS = [f"photos/p{row}.jpg" for row in ROWS]


def write_lines(directory, name, *lines):
    (directory / name).write_text("".join(f"{line}\n" for line in lines))
    return directory / name


def write_table(directory, name="t.csv", **columns):
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    return write_lines(directory, name, ",".join(columns), *rows)


def create_records(**columns):
    columns = {name: np.asarray(values).tolist() for name, values in columns.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def evaluate_plain(gallery, truth=None, **options):
    return evaluate(gallery, truth, rerank="none", **options)


def create_cases(labels=LABELS, cameras=None, queries=ROWS, gallery=ROWS):
    """Rows `queries` against rows `gallery`. The label None is a distractor's."""
    order = sort_by_cosine(VECTORS, VECTORS)
    cameras = ROWS if cameras is None else cameras
    cases = []
    for query in queries:
        same_label_rows = [row for row in gallery if labels[row] is not None and labels[row] == labels[query]]
        positives = {row: 1 for row in same_label_rows if cameras[row] != cameras[query]}
        cases.append(
            (
                [row for row in order[query] if row in gallery],
                positives,
                set(same_label_rows) - set(positives),
            )
        )
    return cases


def assert_scores(report, expected, trapezoid=False):
    scores = report.baseline["all"]
    assert scores == pytest.approx(compute_mean_scores(expected, scores, trapezoid))
