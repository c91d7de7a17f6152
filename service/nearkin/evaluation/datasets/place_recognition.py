"""Place recognition, named as by Berton et al. (CVPR 2022): Pittsburgh, Tokyo 24/7, MSLS and SF-XL."""

import re
from collections.abc import Sequence

import numpy as np

from nearkin import limits
from nearkin.errors import LimitError
from nearkin.evaluation.dataset_reader import DatasetReader
from nearkin.evaluation.ground_truth import GroundTruth, Judgments
from nearkin.evaluation.metrics import compute_offsets
from nearkin.evaluation.protocols import EASY

_RADIUS_METRES = 25
_POSITION = re.compile(r"(?:^|[/\\])@(\d+(?:\.\d*)?)@(\d+(?:\.\d*)?)@[^/\\]*$", re.ASCII)


class PlaceRecognition(DatasetReader):
    """Names start with `@easting@northing@` in UTM metres. The positives are the images within 25 m."""

    split_directories = (("queries_v1", "query"), ("queries_v2", "query"))

    def infer_truth(self, item_ids: Sequence[str], query_ids: Sequence[str]) -> GroundTruth | None:
        """List the items near each query, if all the ids hold a position."""
        if not all(map(_POSITION.search, item_ids)) or not all(map(_POSITION.search, query_ids)):
            return None
        from scipy.spatial import KDTree

        item_tree, query_tree = (
            KDTree(np.array([_POSITION.findall(id)[0] for id in ids], float)) for ids in (item_ids, query_ids)
        )
        if query_tree.count_neighbors(item_tree, _RADIUS_METRES) > limits.UNPACKED_BYTES // 64:
            raise LimitError(
                f"too many pairs lie within {_RADIUS_METRES} m; evaluate fewer queries at a time"
            )
        positives = [
            [row for row in rows if item_ids[row] != query_id]
            for query_id, rows in zip(
                query_ids, query_tree.query_ball_tree(item_tree, _RADIUS_METRES), strict=True
            )
        ]
        items = np.concatenate(positives).astype(np.int64)
        offsets = compute_offsets([*map(len, positives)])
        judgments = Judgments(offsets, items, np.full(len(items), EASY), query_ids)
        return GroundTruth("the positions in the names", "places", {"id": item_ids}, judgments=judgments)
