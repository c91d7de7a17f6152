"""The original text ground truth of Oxford5k and Paris6k (Philbin et al., CVPR 2007 and 2008)."""

import re

from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import DatasetReader, InputFile
from nearkin.evaluation.datasets.revisited import GRADES, parse_box
from nearkin.evaluation.ground_truth import GroundTruth

_FILE_NAME = re.compile(r"(?P<topic>.+)_(?P<kind>query|good|ok|junk)\.txt", re.IGNORECASE)


class OxfordText(DatasetReader):
    """Each query has the files NAME_query.txt, NAME_good.txt, NAME_ok.txt and NAME_junk.txt."""

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read a directory or an archive of these files. The queries are in alphabetical order."""
        topics: dict[str, dict[str, str]] = {}
        for match in filter(None, map(_FILE_NAME.fullmatch, file.text_files)):
            topics.setdefault(match["topic"], {})[match["kind"].lower()] = file.text_files[match[0]]
        if not topics:
            return None
        grades, image_ids, boxes = {}, [], []
        for topic, texts in sorted(topics.items()):
            words = texts.get("query", "").split()
            if not words or not texts.keys() & {"good", "ok"}:
                raise InputError(
                    f"{file.name} lacks files for the query {topic!r}; it needs a _query.txt that names an "
                    "image, and a _good.txt or _ok.txt"
                )
            name_words, box = (words[:-4], words[-4:]) if len(words) > 4 else (words, [])
            image_ids.append(" ".join(name_words).removeprefix("oxc1_"))
            boxes.append(parse_box(box, f"{topic!r} of {file.name}"))
            grades[topic] = {
                id: grade
                for kind, grade in GRADES.items()
                for id in map(str.strip, texts.get(kind, "").splitlines())
                if id
            }
        return GroundTruth.from_grades(
            file.name, "classic", grades, query_aliases=image_ids, image_ids=image_ids, boxes=boxes
        )
