"""True nearest neighbours, as ann-benchmarks, TEXMEX and Big ANN publish them."""

import numpy as np
from numpy.typing import NDArray

from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import MATRIX_SUFFIXES, DatasetReader, InputFile
from nearkin.evaluation.ground_truth import GroundTruth, Judgments
from nearkin.evaluation.metrics import compute_offsets
from nearkin.evaluation.protocols import KNN_DEPTH
from nearkin.evaluation.rank_matrices import has_repeated_entries, validate_row_numbers
from nearkin.formats.vectors import read_matrix

_ARRAY_NAMES = ("neighbors", "neighbours", "groundtruth", "gt")


class AnnBenchmarks(DatasetReader):
    """A matrix has the gallery positions of each query's nearest items, nearest first."""

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read the matrix."""
        if file.path.suffix.lower() not in MATRIX_SUFFIXES:
            return None
        return parse_neighbours(read_matrix(file.path, _ARRAY_NAMES), file.name, file.options.count_from or 0)


def parse_neighbours(matrix: NDArray[np.number], source: str, count_from: int) -> GroundTruth:
    """Return ground truth in which a neighbour's grade is its true rank from 1."""
    neighbours = validate_row_numbers(matrix[:, :KNN_DEPTH], source)
    if has_repeated_entries(neighbours):
        raise InputError(f"{source} lists an item twice for one query; give one row of neighbours for each")
    is_listed = neighbours >= count_from
    ranks = np.cumsum(is_listed, axis=1, dtype=np.int64)
    positions, items = np.unique(neighbours[is_listed].astype(np.int64) - count_from, return_inverse=True)
    judgments = Judgments(compute_offsets(is_listed.sum(axis=1)), items, ranks[is_listed])
    return GroundTruth(source, "knn", positions=positions, judgments=judgments)
