"""DeepFashion In-Shop (Liu et al., CVPR 2016)."""

from dataclasses import replace

from nearkin.evaluation.dataset_reader import DatasetReader, InputFile
from nearkin.evaluation.ground_truth import GroundTruth


class InShop(DatasetReader):
    """`list_eval_partition.txt` is a table of products and splits that lists the whole gallery."""

    columns = ("evaluation_status", "item_id")

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read the table."""
        return (
            replace(file.parse_labels(file.columns), min_coverage=1)
            if file.has_columns(*self.columns)
            else None
        )
