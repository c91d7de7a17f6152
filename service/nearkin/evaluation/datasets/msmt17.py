"""MSMT17 (Wei et al., CVPR 2018)."""

import re
from dataclasses import replace

from nearkin.evaluation.dataset_reader import DatasetReader, InputFile, parse_pairs
from nearkin.evaluation.ground_truth import GroundTruth

_SPLIT_FILES = {"list_query.txt": "query", "list_gallery.txt": "gallery"}


class Msmt17(DatasetReader):
    """A list for each split gives paths and identities. Names give identity and camera."""

    name_pattern = re.compile(r"(?P<identity>\d{4})_\d{3,4}_(?P<camera>\d\d)_\d{4}[a-z]+_\d", re.ASCII)
    name_example = "0000_008_01_0303morning_0019_2.jpg"

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read the directory that holds the lists."""
        if not _SPLIT_FILES.keys() <= file.text_files.keys():
            return None
        columns: dict[str, list[str]] = {"id": [], "identity": [], "split": []}
        for name, split in _SPLIT_FILES.items():
            identities = parse_pairs(file.text_files[name], name)
            columns["id"] += identities
            columns["identity"] += identities.values()
            columns["split"] += [split] * len(identities)
        truth = replace(file.parse_labels(columns), min_coverage=1)
        names = self.parse_names(truth.ids)
        return replace(names.add_cameras(truth), protocol="reid") if names.match_count else truth
