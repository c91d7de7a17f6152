"""Each score by a walk down one whole ranked list, as the benchmarks define it."""

import math

import numpy as np


def compute_scores(ranked, positives, ignored=()):
    """`positives` maps each one to its gain. An item that is listed again takes a rank and earns nothing."""
    gains, seen = [], set()
    for item in ranked:
        if item not in ignored:
            gains.append(0 if item in seen else positives.get(item, 0))
            seen.add(item)
    hits, positive_count = [gain > 0 for gain in gains], len(positives)
    hit_ranks = [rank for rank, hit in enumerate(hits, 1) if hit]

    def sum_precisions(depth):
        return sum(sum(hits[:rank]) / rank for rank in hit_ranks if rank <= depth)

    area, precision = 0.0, 1.0
    for rank, hit in enumerate(hits, 1):
        previous_precision, precision = precision, sum(hits[:rank]) / rank
        area += hit * (previous_precision + precision) / 2 / positive_count

    def compute_dcg(values):
        return sum(value / math.log2(rank + 1) for rank, value in enumerate(values[:10], 1))

    last_rank = hit_ranks[-1] if len(hit_ranks) == positive_count else math.inf
    scores = {
        "map": sum_precisions(math.inf) / positive_count,
        "map_trapezoid": area,
        "map@100": sum_precisions(100) / min(positive_count, 100),
        "map@r": sum_precisions(positive_count) / positive_count,
        "r_precision": sum(hits[:positive_count]) / positive_count,
        "minp": positive_count / last_rank,
        "mrr": 1 / hit_ranks[0] if hit_ranks else 0,
        "p@10": sum(hits[:10]) / 10,
        "ndcg@10": compute_dcg(gains) / compute_dcg(sorted(positives.values(), reverse=True)),
    }
    for k in (1, 5, 10):
        scores[f"rank@{k}"] = scores[f"recall@{k}"] = float(any(hits[:k]))
        scores[f"mp@{k}"] = sum(hits[: min(k, last_rank)]) / min(k, last_rank)
    return scores


def compute_mean_scores(cases, names, trapezoid=False):
    """The means over (ranked, positives, ignored) cases with positives, as a report gives them."""
    rows = [compute_scores(*case) for case in cases if case[1]]
    column = {name: "map_trapezoid" if trapezoid and name == "map" else name for name in names}
    means = {name: np.mean([row[column[name]] for row in rows]) for name in names if name != "queries"}
    return {**means, "queries": len(rows)}


def generate_clusters(seed, classes=12, class_size=8, queries=2, dimension=16, noise=0.9):
    """Gallery vectors and labels, and query vectors and labels."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(classes, dimension))
    labels, query_labels = np.repeat(np.arange(classes), class_size), np.repeat(np.arange(classes), queries)
    vectors, query_vectors = (
        (centres[part] + noise * rng.normal(size=(len(part), dimension))).astype(np.float32)
        for part in (labels, query_labels)
    )
    return vectors, labels, query_vectors, query_labels


def sort_by_cosine(queries, vectors):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.argsort(-(queries.astype(float) @ unit.T), axis=1, kind="stable").tolist()
