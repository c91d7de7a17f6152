"""Reading ground truth: with the reader of its data set, or else as a table or a list of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nearkin.core import convert_tensors
from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import InputFile, parse_number
from nearkin.evaluation.datasets import list_readers, parse_names
from nearkin.evaluation.ground_truth import GroundTruth, find_bijection
from nearkin.evaluation.label_columns import (
    IDENTITY_COLUMNS,
    KNOWN_COLUMNS,
    LABEL_COLUMNS,
    PRODUCT_COLUMN,
    Columns,
    list_named_columns,
    parse_label_table,
)
from nearkin.evaluation.protocols import EASY, PROTOCOLS
from nearkin.formats.field_names import normalize_name
from nearkin.formats.tables import read_headerless_columns, read_table
from nearkin.models.evaluation import TruthOptions


@dataclass(frozen=True)
class _InputValue(InputFile):
    """A Python value in place of a file: what a JSON file would hold, a data frame, or one label per item."""

    value: Any = None

    @cached_property
    def document(self) -> object:
        """The value, with lists for its arrays and tensors. A flat list becomes a column of labels."""
        value = to_lists(self.value.to_dict("list") if hasattr(self.value, "columns") else self.value)
        is_flat = isinstance(value, list) and not any(isinstance(cell, dict) for cell in value)
        return {"label": value} if is_flat else value

    @cached_property
    def columns(self) -> Columns:
        """The columns of a mapping of lists, or of a list of records."""
        columns = self.document
        if isinstance(columns, list) and all(isinstance(record, dict) for record in columns):
            columns = {name: [record.get(name) for record in columns] for name in set().union(*columns)}
        if not isinstance(columns, dict) or not self.is_tabular:
            return {}
        lengths = {len(cells) if isinstance(cells, list) else None for cells in columns.values()}
        if len(lengths) > 1 or None in lengths:
            raise InputError(f"{self.name} must map each column's name to a list, and all of one length")
        spellings = {normalize_name(name): name for name in (*self.key_columns, *self.other_columns)}
        return {spellings.get(normalize_name(str(name)), str(name)): cells for name, cells in columns.items()}

    @property
    def is_text(self) -> bool:
        """Always false."""
        return False

    @cached_property
    def text_files(self) -> Mapping[str, str]:
        """Always empty."""
        return {}


def open_input(source: object, name: str, options: TruthOptions) -> InputFile:
    """Wrap a path, or a Python value that messages call `name`, for the readers."""
    reader_columns = [reader.columns for reader in list_readers() if reader.columns]
    named_columns = [column for column in list_named_columns(options) if not column.isdecimal()]
    key_columns = [*named_columns, *LABEL_COLUMNS, *IDENTITY_COLUMNS, PRODUCT_COLUMN]
    key_columns += [columns[0] for columns in reader_columns if columns[0] not in KNOWN_COLUMNS]
    other_columns = [*KNOWN_COLUMNS, *(column for columns in reader_columns for column in columns)]
    if isinstance(source, Path | str):
        return InputFile(Path(source), options, key_columns, other_columns)
    return _InputValue(Path(name), options, key_columns, other_columns, source)


def read_truth(source: object, options: TruthOptions | None = None) -> GroundTruth:
    """Read the ground truth at a path or in a Python value. Its form sets the default protocol."""
    file = open_input(source, "truth", options or TruthOptions())
    candidates = (reader.read_truth(file) for reader in list_readers())
    truth = next((candidate for candidate in candidates if candidate is not None), None)
    if truth is None:
        truth = _read_labels(file)
    if truth.judgments is not None and not (truth.judgments.grades >= EASY).any():
        raise InputError(f"{truth.source} lists no positive for any query; check that it is the right file")
    return apply_protocol(truth, file.options.protocol)


def apply_protocol(truth: GroundTruth, name: str | None) -> GroundTruth:
    """Return `truth` under the protocol `name`, if one is given and `truth` has what it needs."""
    if name in (None, truth.protocol):
        return truth
    protocol, judgments = PROTOCOLS[name], truth.judgments
    requirement = protocol.required_grades
    if judgments is not None and protocol.needs_labels:
        requirement = (
            "a table with identity and camera" if protocol.uses_cameras else "a table with id and label"
        )
    if requirement:
        raise InputError(
            f"the protocol {name} needs {requirement}, but {truth.source} is ground truth for "
            f"{truth.protocol}; leave the protocol out, or give another file"
        )
    if judgments is not None and PROTOCOLS[truth.protocol].required_grades:
        judgments = replace(judgments, grades=judgments.grades.clip(max=EASY))
    return replace(truth, protocol=protocol.name, judgments=judgments)


def read_label_lists(paths: Sequence[Path], options: TruthOptions) -> GroundTruth:
    """Read lists without a header, whose columns `options` may name by their numbers from 1.

    Of two unnamed columns, the one of whole numbers holds the labels.
    """
    source = " and ".join(path.name for path in paths)
    rows = dict.fromkeys(row for path in paths for row in zip(*read_headerless_columns(path), strict=True))
    if len({*map(len, rows)}) > 1:
        raise InputError(f"{source} have different numbers of columns")
    columns = {str(number): cells for number, cells in enumerate(zip(*rows, strict=True), 1)}
    unnamed = [name for name in columns if name not in list_named_columns(options)]
    label_column = options.label_column
    if label_column is None and len(columns) == 2:
        is_stated = options.id_column in columns
        candidates = (
            name for name in unnamed[::-1] if is_stated or all(map(_is_whole_number, columns[name]))
        )
        label_column = next(candidates, None)
    id_column = options.id_column or next((name for name in unnamed if name != label_column), None)
    if label_column is None or id_column is None:
        raise InputError(
            f"{source} starts with {' '.join(next(iter(rows), ()))[:80]!r}; give a table whose header has id "
            "and label (or identity and camera, or images), lines of `query 0 item relevance`, or a .pkl, "
            ".mat or .json file. Without a header, number the columns from 1 with --id-column and "
            "--label-column"
        )

    options = options.model_copy(update={"id_column": id_column, "label_column": label_column})
    names = parse_names(columns.get(id_column, ()), len(rows) / 2)
    if names and label_column in columns and find_bijection(names.individuals, columns[label_column]):
        options = options.model_copy(update={"protocol": names.reader.name_protocol})
        truth = names.add_cameras(parse_label_table(columns, source, options))
        truth = replace(truth, protocol=names.reader.name_protocol, has_identities=True)
    else:
        truth = parse_label_table(columns, source, options)
    return replace(truth, id_columns={"id": truth.ids}, label_column="label", min_coverage=1)


def _read_labels(file: InputFile) -> GroundTruth:
    document = file.document
    if file.columns:
        return file.parse_labels(file.columns)
    if (
        isinstance(document, dict)
        and document
        and not any(isinstance(cell, dict | list) for cell in document.values())
    ):
        return file.parse_labels({"id": [*document], "label": [*document.values()]})
    if file.is_text:
        return read_label_lists([file.path], file.options)
    if file.text_files:
        raise InputError(
            f"{file.name} is not the ground-truth directory of a known data set, such as Oxford's files "
            "NAME_query.txt and NAME_good.txt; give one file, or pass ranked lists as the ranking"
        )
    if document is None:
        return file.parse_labels(read_table(file.path, file.key_columns).columns)
    raise InputError(
        f"{file.name} is not ground truth; give a label for each id, columns such as id and label, the "
        "positives of each query, or `gnd`"
    )


def _is_whole_number(text: str) -> bool:
    return parse_number(text).is_integer()


def to_lists(value: object, depth: int = 4) -> object:
    """Convert the arrays, tensors and tuples in `value` to lists, down to `depth` levels."""
    value = convert_tensors(value)
    if isinstance(value, Mapping) and depth:
        return {key: to_lists(inner, depth - 1) for key, inner in value.items()}
    if isinstance(value, list | tuple | range | set) and depth:
        return [to_lists(inner, depth - 1) for inner in value]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value
