"""PKU VehicleID (Liu et al., CVPR 2016)."""

import re
from dataclasses import replace

from nearkin.evaluation.dataset_reader import DatasetReader, InputFile, parse_pairs
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.formats.text_files import iter_lines

_TEST_LIST = re.compile(r"test_list_\d+\b.*\.txt", re.IGNORECASE)


class VehicleId(DatasetReader):
    """`test_list_800.txt` and the larger lists give each image's vehicle. The gallery is drawn at random."""

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read one test list, which is known by its name."""
        if not _TEST_LIST.fullmatch(file.name) or file.columns:
            return None
        vehicles = parse_pairs("".join(iter_lines(file.path)), file.name)
        truth = file.parse_labels({"id": [*vehicles], "vehicle_id": [*vehicles.values()]})
        return replace(truth, protocol="single_shot", min_coverage=0)
