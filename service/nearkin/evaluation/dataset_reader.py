"""The interface of the readers in `datasets/`, and the input that they are given."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import ClassVar

from nearkin.errors import InputError
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.evaluation.id_resolution import get_stem
from nearkin.evaluation.label_columns import Columns, parse_label_table
from nearkin.evaluation.protocols import ProtocolName
from nearkin.formats.archives import is_directory_or_archive, read_text_files
from nearkin.formats.json_files import read_json
from nearkin.formats.matlab import read_mat
from nearkin.formats.pickles import read_pickle
from nearkin.formats.record_files import MissingColumnError
from nearkin.formats.tables import TYPED_SUFFIXES, read_table
from nearkin.formats.text_files import iter_lines
from nearkin.models.evaluation import TruthOptions

type RankedLists = Mapping[str, Sequence[str] | Mapping[str, float]]
"""Each query's item ids, best first: a list, or a mapping to scores where the format has them."""

MATRIX_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".ivecs", ".ibin", ".pt", ".pth", ".safetensors")

_DOCUMENT_READERS = {".pkl": read_pickle, ".pickle": read_pickle, ".mat": read_mat, ".json": read_json}
_HEAD_LINE_COUNT = 20


@dataclass(frozen=True)
class InputFile:
    """A file, directory or archive of ground truth or rankings.

    Each property is one view of it, which is read once on first use and is empty if the input has another
    form. So a reader can test any view.
    """

    path: Path
    options: TruthOptions
    key_columns: Sequence[str] = ()
    """The column names that show that the input is a table."""
    other_columns: Sequence[str] = ()
    """Further names that `columns` returns in this spelling."""

    @property
    def name(self) -> str:
        """The name of the file, for error messages."""
        return self.path.name

    @cached_property
    def text_files(self) -> Mapping[str, str]:
        """The content of each .txt file of a directory or archive, by base name."""
        return read_text_files(self.path) if is_directory_or_archive(self.path) else {}

    @cached_property
    def document(self) -> object:
        """The content of a pickle, MATLAB or JSON file. Otherwise None."""
        read_document = _DOCUMENT_READERS.get(self.path.suffix.lower())
        return read_document and read_document(self.path)

    @cached_property
    def columns(self) -> Columns:
        """The columns of a table whose header has a known column name."""
        if not self.is_text and self.path.suffix.lower() not in TYPED_SUFFIXES:
            return {}
        if self.document is not None and not self.is_tabular:
            return {}
        try:
            return read_table(self.path, (*self.key_columns, *self.other_columns)).columns
        except MissingColumnError:
            return {}

    @cached_property
    def head(self) -> list[str]:
        """The first lines of a text file, stripped, without blank lines and # comments."""
        lines = map(str.strip, iter_lines(self.path) if self.is_text else ())
        return list(islice((line for line in lines if line and not line.startswith("#")), _HEAD_LINE_COUNT))

    @property
    def is_text(self) -> bool:
        """Whether this is a plain text file, and neither a directory nor a typed format."""
        is_typed = self.path.suffix.lower() in (*TYPED_SUFFIXES, *MATRIX_SUFFIXES, *_DOCUMENT_READERS)
        return not is_typed and not is_directory_or_archive(self.path)

    @property
    def is_tabular(self) -> bool:
        """Whether `document` holds records or columns, and does not map queries to their items."""
        document = self.document
        if not isinstance(document, dict) or not document:
            return isinstance(document, list)
        values, keys = [*document.values()], [*document]
        if all(isinstance(value, dict) for value in values):
            keys += values[0]
        elif not all(isinstance(value, list) for value in values):
            return any(isinstance(value, dict | list) for value in values)
        return not {name.lower() for name in self.key_columns}.isdisjoint(str(key).lower() for key in keys)

    def has_columns(self, *names: str) -> bool:
        """Return whether the input is a table with all the columns `names`."""
        return all(name in self.columns for name in names)

    def parse_labels(self, columns: Columns) -> GroundTruth:
        """Return the ground truth in `columns`, such as `id` and `label`, under the user's options."""
        return parse_label_table(columns, self.name, self.options)


@dataclass(frozen=True)
class ParsedNames:
    """The fields in some file names, without leading zeros. A name in another format has empty strings."""

    reader: DatasetReader
    names: Sequence[str]
    identities: list[str]
    cameras: list[str]
    fields: dict[str, list[str]]
    """The other named groups of the pattern."""

    @property
    def match_count(self) -> int:
        """The number of names in the reader's format."""
        return len(self.names) - self.identities.count("")

    @property
    def individuals(self) -> list[str]:
        """The identities, with an empty string for each that the data set reserves."""
        return [
            "" if identity in self.reader.reserved_identities else identity for identity in self.identities
        ]

    def add_cameras(self, truth: GroundTruth) -> GroundTruth:
        """Return `truth`, which has a row for each name, with the names' cameras and other fields."""
        return replace(truth, cameras=truth.cameras or self.cameras, fields={**self.fields, **truth.fields})


class DatasetReader:
    """The conventions of one data set. A subclass overrides only what its data set has."""

    columns: ClassVar[Sequence[str]] = ()
    """The header names of its tables, in snake_case. The first is the one that identifies them."""
    split_directories: ClassVar[Sequence[tuple[str, str]]] = ()
    """Each of its directories, with its split: `query`, `gallery`, `test` or `unused`."""
    name_pattern: ClassVar[re.Pattern[str] | None] = None
    """Matches the start of a file name, with the groups `identity` and `camera`."""
    name_example: ClassVar[str] = ""
    name_protocol: ClassVar[ProtocolName] = "reid"
    """The protocol for labels that come from such names."""
    reserved_identities: ClassVar[Sequence[str]] = ()
    """The identities in names that are not individuals."""
    names_imply_cameras: ClassVar[bool] = True
    """Whether a table of such names without cameras is ambiguous even if its labels are not identities."""

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Return the ground truth in `file`, or None if it is not this data set's."""
        return None

    def read_ranking(self, file: InputFile) -> RankedLists | None:
        """Return the ranked lists in `file`, or None if it is not this data set's submission format."""
        return None

    def infer_truth(self, item_ids: Sequence[str], query_ids: Sequence[str]) -> GroundTruth | None:
        """Return the ground truth that the ids alone define, or None if they are not this data set's."""
        return None

    def describe_ambiguity(self, names: ParsedNames) -> str | None:
        """Return why `names` may match `name_pattern` by coincidence, or None."""
        return None

    def find_distractor_labels(
        self, names: ParsedNames, truth: GroundTruth, query_labels: set[str] | None, protocol: str | None
    ) -> set[str]:
        """Return the labels of `truth` that mark distractors, which are negatives for every query.

        `query_labels` is None if every item is a query. `protocol` is the one that the user stated.
        """
        return set()

    def parse_names(self, names: Sequence[str]) -> ParsedNames:
        """Parse each of `names` with `name_pattern`."""
        assert self.name_pattern is not None
        fields = {group: [""] * len(names) for group in self.name_pattern.groupindex}
        for index, name in enumerate(names):
            is_plain = "%" not in name and "\\" not in name
            match = self.name_pattern.match(name.rpartition("/")[2] if is_plain else get_stem(name))
            for group, text in match.groupdict().items() if match else ():
                fields[group][index] = text.lstrip("0") or "0"
        return ParsedNames(self, names, fields.pop("identity"), fields.pop("camera"), fields)


def parse_pairs(text: str, source: str) -> dict[str, str]:
    """Parse lines of an id and a value that are separated by white space."""
    pairs: dict[str, str] = {}
    for line in filter(str.strip, text.splitlines()):
        fields = line.split()
        if len(fields) != 2:
            raise InputError(f"{source} has the line {line[:80]!r}; give two fields on each line")
        if fields[0] in pairs:
            raise InputError(f"{source} has the id {fields[0]!r:.80} twice; give each id once")
        pairs[fields[0]] = fields[1]
    return pairs


def parse_number(text: str) -> float:
    """Return `text` as a number, or NaN if it is none."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def sort_by_score(rows: Iterable[tuple[str, ...]], source: str) -> RankedLists:
    """Rank (query, item, score) rows as trec_eval does: by descending score, and then by descending id."""
    scores: dict[str, dict[str, float]] = {}
    for query, item, text in rows:
        if item in scores.setdefault(query, {}):
            raise InputError(
                f"{source} ranks {item[:80]!r} twice for the query {query[:80]!r}; keep one line"
            )
        scores[query][item] = parse_number(text)
        if math.isnan(scores[query][item]):
            raise InputError(
                f"{source} gives {item[:80]!r} the score {text[:40]!r}; give a number such as 0.25"
            )
    return {
        query: dict(sorted(row.items(), key=itemgetter(1, 0), reverse=True)) for query, row in scores.items()
    }
