"""Google Landmarks Dataset v2 (Weyand et al., CVPR 2020)."""

from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import DatasetReader, InputFile
from nearkin.evaluation.ground_truth import IGNORED_SUBSET, GroundTruth
from nearkin.evaluation.id_resolution import validate_unique_ids
from nearkin.evaluation.label_columns import format_cell
from nearkin.evaluation.protocols import EASY
from nearkin.formats.file_validation import format_names


class GoogleLandmarks(DatasetReader):
    """A solution and a submission are both tables with a query's `id` and its space-separated `images`."""

    columns = ("images", "id", "usage")

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read a solution, whose `Usage` puts each query in a subset."""
        images = None if file.options.label_column else self.read_ranking(file)
        if images is None:
            return None
        subsets = [str(usage).lower() for usage in file.columns.get("usage", ())]
        unknown = set(subsets) - {"public", "private", IGNORED_SUBSET}
        if unknown:
            raise InputError(
                f"{file.name} has the Usage {min(unknown)[:40]!r}; give Public, Private or Ignored"
            )
        grades: dict[str, dict[str, int]] = {}
        for (query_id, ids), subset in zip(images.items(), subsets or [""] * len(images), strict=True):
            is_empty = subset == IGNORED_SUBSET or " ".join(ids).lower() == "none"
            grades[query_id] = {} if is_empty else dict.fromkeys(ids, EASY)
        return GroundTruth.from_grades(file.name, "landmarks", grades, subsets=subsets or None)

    def read_ranking(self, file: InputFile) -> dict[str, list[str]] | None:
        """Read a submission."""
        if not file.has_columns("images"):
            return None
        if not file.has_columns("id"):
            raise InputError(
                f"{file.name} has the columns {format_names(file.columns)}; it needs id and images"
            )
        query_ids = [*map(format_cell, file.columns["id"])]
        validate_unique_ids(query_ids, file.name)
        lists = (
            [*map(str, cell)] if isinstance(cell, list) else format_cell(cell).split()
            for cell in file.columns["images"]
        )
        return dict(zip(query_ids, lists, strict=True))
