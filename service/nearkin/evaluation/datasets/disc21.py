"""DISC21, the data set of the 2021 Image Similarity Challenge (Douze et al., 2021)."""

import re

from nearkin.evaluation.dataset_reader import DatasetReader, InputFile, RankedLists, sort_by_score
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.evaluation.label_columns import format_cell
from nearkin.evaluation.protocols import EASY
from nearkin.formats.tables import read_headerless_columns

_HEADERLESS_ROW = re.compile(r'"?Q\d+"? *[,;\t] *"?(R\d+)?"? *([,;\t]|$)')


class Disc21(DatasetReader):
    """A row pairs a query with the reference that it copies. A query that copies none has an empty cell."""

    columns = ("reference_id", "query_id", "score")

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read the pairs, with or without their header."""
        if file.has_columns("query_id", "reference_id"):
            query_ids, reference_ids = file.columns["query_id"], file.columns["reference_id"]
        elif any(map(_HEADERLESS_ROW.match, file.head)):
            query_ids, *others = read_headerless_columns(file.path)
            reference_ids = others[0] if others else [""] * len(query_ids)
        else:
            return None
        grades: dict[str, dict[str, int]] = {format_cell(id): {} for id in query_ids}
        for query_id, reference_id in zip(query_ids, map(format_cell, reference_ids), strict=True):
            if reference_id:
                grades[format_cell(query_id)][reference_id] = EASY
        # A file that lists no query without a match leaves those queries out.
        omits_queries = all(grades.values())
        return GroundTruth.from_grades(
            file.name, "copy_detection", grades, omits_distractor_queries=omits_queries
        )

    def read_ranking(self, file: InputFile) -> RankedLists | None:
        """Read a submission to the matching track."""
        if not file.has_columns(*self.columns):
            return None
        columns = (map(format_cell, file.columns[name]) for name in ("query_id", "reference_id", "score"))
        return sort_by_score(zip(*columns, strict=True), file.name)
