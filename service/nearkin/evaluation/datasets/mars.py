"""MARS (Zheng et al., ECCV 2016)."""

import re

from nearkin.evaluation.dataset_reader import DatasetReader, ParsedNames
from nearkin.evaluation.ground_truth import JUNK_IDENTITY, GroundTruth

_DISTRACTOR_IDENTITY = "0"


class Mars(DatasetReader):
    """Names give identity, camera and tracklet. Identity 00-1 is junk, and 0000 is distractors."""

    split_directories = (("bbox_test", "test"), ("bbox_train", "unused"))
    name_pattern = re.compile(r"(?P<tracklet>(?P<identity>00-1|\d{4})C(?P<camera>\d+)T\d+)F\d", re.ASCII)
    name_example = "0002C1T0001F001.jpg"
    name_protocol = "market"
    reserved_identities = (JUNK_IDENTITY, _DISTRACTOR_IDENTITY)

    def find_distractor_labels(
        self, names: ParsedNames, truth: GroundTruth, query_labels: set[str] | None, protocol: str | None
    ) -> set[str]:
        """Return the labels of identity 0000."""
        pairs = zip(truth.labels, names.identities, strict=True)
        return {label for label, identity in pairs if identity == _DISTRACTOR_IDENTITY}
