"""CUB-200-2011 (Wah et al., 2011)."""

from dataclasses import replace

from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import DatasetReader, InputFile, parse_pairs
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.formats.text_files import iter_lines
from nearkin.paths import is_file

_LABELS_FILE, _PATHS_FILE = _FILES = "image_class_labels.txt", "images.txt"


class Cub200(DatasetReader):
    """One list gives the class of each image number, and another its path."""

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read the directory that holds both lists, or the list of classes with the other beside it."""
        texts = file.text_files
        if file.name == _LABELS_FILE and is_file(file.path.with_name(_PATHS_FILE)):
            texts = {name: "".join(iter_lines(file.path.with_name(name))) for name in _FILES}
        if not all(name in texts for name in _FILES):
            return None
        labels, paths = (parse_pairs(texts[name], name) for name in _FILES)
        if labels.keys() != paths.keys():
            raise InputError(f"{_LABELS_FILE} and {_PATHS_FILE} list different images; download both again")
        columns = {"image_id": [*labels], "path": [paths[id] for id in labels], "label": [*labels.values()]}
        return replace(file.parse_labels(columns), min_coverage=1)
