"""Market-1501 (Zheng et al., ICCV 2015), and data sets with its file names, such as DukeMTMC-reID."""

import re
from collections import Counter

from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import DatasetReader, ParsedNames
from nearkin.evaluation.ground_truth import JUNK_IDENTITY, GroundTruth

_BACKGROUND_IDENTITY = "0"
_CAMERA_AND_SEQUENCE = re.compile(r"_c[1-6]s\d")
_DATE_OR_TIME = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d\d*|1\d{9}(\d{3})?|[12]\d(0[1-9]|1[0-2])[0-3]\d"
)


class Market1501(DatasetReader):
    """Names give the identity and the camera. Identity −1 is junk, and 0000 is background."""

    split_directories = (
        ("bounding_box_test", "gallery"),
        ("bounding_box_train", "unused"),
        ("gt_bbox", "unused"),
    )
    name_pattern = re.compile(r"(?P<identity>-1|\d{1,30})_[cC](?P<camera>\d{1,9})", re.ASCII)
    name_example = "0001_c1s1_001051_00.jpg"
    name_protocol = "market"
    reserved_identities = (JUNK_IDENTITY, _BACKGROUND_IDENTITY)
    names_imply_cameras = False

    def describe_ambiguity(self, names: ParsedNames) -> str | None:
        """Cameras and phones name their files alike, with a date or a time in place of the identity."""
        identities = set(filter(None, names.individuals))
        if identities and all(map(_DATE_OR_TIME.fullmatch, identities)):
            return "start with a date, or with an identity as in Market-1501"
        return None

    def find_distractor_labels(
        self, names: ParsedNames, truth: GroundTruth, query_labels: set[str] | None, protocol: str | None
    ) -> set[str]:
        """Identity 0000 is background here, but other data sets in this style count people from 0."""
        pairs = zip(truth.labels, names.identities, strict=True)
        labels = {label for label, identity in pairs if identity == _BACKGROUND_IDENTITY}
        if not labels or protocol == "reid":
            return set()
        image_counts = Counter(filter(None, names.identities))
        background_count = image_counts.pop(_BACKGROUND_IDENTITY)
        is_outlier = background_count > 3 * max(image_counts.values(), default=background_count)
        if is_outlier or JUNK_IDENTITY in image_counts:
            return labels
        if query_labels is not None:
            return labels if labels.isdisjoint(query_labels) else set()
        if protocol == "market":
            return labels
        matches = (name for name, identity in zip(names.names, names.identities, strict=True) if identity)
        if not truth.has_identities and all(map(_CAMERA_AND_SEQUENCE.search, matches)):
            raise InputError(
                "identity 0000 is the background in Market-1501, and a person in other data sets; "
                "give --protocol market for the first, or --protocol reid for the second"
            )
        return set()
