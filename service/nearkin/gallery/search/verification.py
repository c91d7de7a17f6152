"""Geometric verification: promoting those of a query's first hits whose local features match its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nearkin import limits
from nearkin.compute.parallel import map_in_threads
from nearkin.core import Doubles, Rows
from nearkin.embed.geometric_matching import GeometricMatch, LocalFeatures, match_geometry
from nearkin.errors import InputError, LimitError
from nearkin.gallery.catalogue import Catalogue
from nearkin.gallery.search.hit_selection import Grouping
from nearkin.index.neighbour_index import RowSubset
from nearkin.rerank.selection import HitTable
from nearkin.rerank.settings import RerankBody

DEFAULT_VERIFIED_COUNT = 200
"""An embedding can rank the original of an inset or rotated copy far down."""
_HALVING_SCORE, _EXPONENT = 16, 3
"""This score halves a distance. Unrelated images have up to about 6 inliers, which take off 5%."""
_OTHER_VIEW_DISTANCE = 28
"""The descriptor distance of inliers is about 40 between different photographs, and 10 between copies."""


class Verification(NamedTuple):
    """The outcome for one hit."""

    match: GeometricMatch
    distance_change: float


def get_image_verified_count(catalogue: Catalogue, rerank: RerankBody | None) -> int:
    """Return how many hits of a query by image are verified. The method `none` asks for the plain order."""
    if rerank is not None and rerank.geometric is not None:
        return rerank.geometric
    if not catalogue.has_local_features or (rerank is not None and rerank.method == "none"):
        return 0
    return DEFAULT_VERIFIED_COUNT


def require_local_features(catalogue: Catalogue) -> None:
    """Raise `InputError` unless the gallery keeps local features."""
    if not catalogue.has_local_features:
        raise InputError(
            "geometric verification needs local features, and this gallery has none; "
            "add them with `nearkin build PATH --out PATH --local-features`"
        )


def match_rows(catalogue: Catalogue, views: Sequence[bytes], rows: Rows) -> list[GeometricMatch]:
    """Return each row's best match with any of `views`, the encoded local features of a query."""
    if len(views) * len(rows) > limits.POOL:
        raise LimitError(
            f"verifying {len(rows)} hits against {len(views)} views takes {len(views) * len(rows)} "
            f"comparisons; the limit is {limits.POOL}"
        )
    query_features = [LocalFeatures.decode(view) for view in views if view]

    def match_row(row: int) -> GeometricMatch:
        encoded = catalogue.get_local_features(row)
        if not (encoded and query_features):
            return GeometricMatch()
        candidate = LocalFeatures.decode(encoded)
        matches = (match_geometry(query, candidate) for query in query_features)
        return max(matches, key=compute_match_score)

    return map_in_threads(match_row, rows.tolist())


def compute_match_score(match: GeometricMatch) -> float:
    """Return the inlier count, increased where the descriptors are closer than those of another view can be.

    Similar objects in one pose share 20 inliers, while a smooth image and its copy may have only 6.
    """
    return match.inlier_count * max(_OTHER_VIEW_DISTANCE / match.descriptor_distance, 1) ** _EXPONENT


def discount_distances(distances: Doubles, matches: Sequence[GeometricMatch]) -> Doubles:
    """Return the distances of a query's first hits, each reduced according to the score of its match.

    A factor suits every metric and method, and leaves an exact copy, at distance 0, in front.
    """
    scores = np.array([*map(compute_match_score, matches)], np.float64)
    factors = 1 / (1 + (scores / _HALVING_SCORE) ** _EXPONENT)
    # Only the plain order under `ip` has negative distances. They shrink towards a point below all of them.
    origin = 2 * distances.min() - distances.max() if (distances < 0).any() else 0.0
    discounted: Doubles = distances - (distances - origin) * (1 - factors)
    return discounted


def verify_hits(
    catalogue: Catalogue, views: Sequence[bytes], hits: HitTable
) -> tuple[HitTable, dict[int, Verification]]:
    """Return one query's `hits` with discounted distances and in their order, and each row's outcome."""
    hits = hits[hits["row"] >= 0]
    matches = match_rows(catalogue, views, hits["row"])
    distances = discount_distances(hits["distance"], matches)
    outcomes = map(Verification, matches, (distances - hits["distance"]).tolist(), strict=False)
    verifications = dict(zip(hits["row"].tolist(), outcomes, strict=True))
    hits["distance"] = distances
    return _sort_by_distance(hits), verifications


def regroup_hits(
    grouping: Grouping, verified_hits: HitTable, grouped_hits: HitTable, hit_count: int, query_rows: Rows
) -> HitTable:
    """Group again after verification, given the ungrouped first hits and the grouped hits without it.

    Verification only lowers distances, so a row that is in neither table cannot enter the result.
    """
    is_unverified = (grouped_hits["row"] >= 0) & ~np.isin(grouped_hits["row"], verified_hits["row"])
    hits = _sort_by_distance(np.concatenate([verified_hits, grouped_hits[is_unverified]]))

    def find_best(count: int, subset: RowSubset | None) -> HitTable:
        return (hits[subset.mask[hits["row"]]] if subset else hits)[:count]

    return grouping.select_hits(find_best, hit_count, None, query_rows)


def _sort_by_distance(hits: HitTable) -> HitTable:
    return hits[np.argsort(hits["distance"], kind="stable")]
