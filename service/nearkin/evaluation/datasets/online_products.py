"""Stanford Online Products (Song et al., CVPR 2016)."""

from dataclasses import replace

from nearkin.evaluation.dataset_reader import DatasetReader, InputFile
from nearkin.evaluation.ground_truth import GroundTruth


class OnlineProducts(DatasetReader):
    """`Ebay_test.txt` is a table of labels that lists the whole gallery."""

    columns = ("super_class_id", "class_id")

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read the table."""
        return (
            replace(file.parse_labels(file.columns), min_coverage=1)
            if file.has_columns(*self.columns)
            else None
        )
