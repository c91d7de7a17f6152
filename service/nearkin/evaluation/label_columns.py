"""Selection of the table columns, or metadata fields, that hold ids, labels, cameras and splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from nearkin.core import UNKNOWN_LABELS, Metadata
from nearkin.errors import InputError
from nearkin.evaluation.ground_truth import JUNK_IDENTITY, GroundTruth, find_bijection
from nearkin.evaluation.id_resolution import validate_unique_ids
from nearkin.evaluation.protocols import PROTOCOLS
from nearkin.formats.field_names import is_row_index, list_id_columns, normalize_name
from nearkin.formats.file_validation import format_names
from nearkin.formats.record_files import MissingColumnError
from nearkin.models.evaluation import TruthOptions, split_commas

type Columns = Mapping[str, Sequence[object]]

# The first name of each has precedence over its synonyms.
IDENTITY_COLUMNS = ("identity", "pid", "person_id", "vehicle_id", "individual_id", "identity_id")
LABEL_COLUMNS = ("label", "labels", "class", "class_id", "category", "landmark_id")
CAMERA_COLUMNS = ("camera", "camid", "cam", "camera_id")
SPLIT_COLUMNS = ("evaluation_status", "split", "set", "subset", "partition", "role")
ROLE_COLUMNS = ("is_query", "is_gallery")
PRODUCT_COLUMN = "item_id"
"""A label if its values repeat, and otherwise an id."""
KNOWN_COLUMNS = (
    *IDENTITY_COLUMNS,
    *LABEL_COLUMNS,
    PRODUCT_COLUMN,
    *CAMERA_COLUMNS,
    *SPLIT_COLUMNS,
    *ROLE_COLUMNS,
)

_MIN_COVERAGE = 0.25
_MISSING_VALUES = frozenset(
    ("n/a", "#n/a", "nan", "null", "<na>", "\\n", "#div/0!", "#value!", "#ref!", "#name?")
)
_UNKNOWN_IDENTITIES = frozenset(("none", "na"))
"""No individual has one of these names, but a class may."""
_MINUS_ONE = re.compile(r"0*[-−]0*1(?:[.,]0*)?(?:[eE][-+]?0+)?|\(1(?:[.,]0*)?\)|1(?:[.,]0*)?-")


def list_named_columns(options: TruthOptions) -> list[str]:
    """List the columns that `options` name."""
    names = (options.id_column, options.label_column, options.camera_column, options.split_column)
    return [*filter(None, names), *split_commas(options.views_by)]


def parse_label_table(columns: Columns, source: str, options: TruthOptions) -> GroundTruth:
    """Return the ground truth in a table that has a row for each item, with a label or an identity."""
    truth = _select_columns(columns, source, options)
    id_names = [name for name in list_id_columns(columns) if name != truth.label_column]
    if options.id_column:
        id_names = [_find_column(columns, options.id_column, source, "--id-column")]
    known_names = (*KNOWN_COLUMNS, *list_named_columns(options))
    has_labels = truth.label_column or not columns.keys().isdisjoint((*LABEL_COLUMNS, *IDENTITY_COLUMNS))
    # Without an id column the rows match by position, which is unsafe if another column may hold the ids.
    if not has_labels or not (id_names or all(name in known_names or is_row_index(name) for name in columns)):
        raise InputError(
            f"{source} has the columns {format_names(columns)}; ground truth needs id with label, with "
            "identity and camera, or with images. Name other columns with --id-column and --label-column"
        )
    if not any(truth.labels):
        raise InputError(f"{source} has no row with a label; give one row for each item")
    if truth.cameras and not (truth.has_identities or options.protocol or options.camera_column):
        raise InputError(
            f"{source} has cameras beside {truth.label_column}, which may be an identity or a class; give "
            "--protocol reid to ignore hits from the query's own camera, or --protocol labels to count them"
        )

    id_columns = {name: [*map(format_cell, columns[name])] for name in id_names}
    unique_columns = {name: ids for name, ids in id_columns.items() if all(ids) and len(set(ids)) == len(ids)}
    if id_columns and not unique_columns:
        validate_unique_ids(id_columns[id_names[0]], source)
    return replace(truth, id_columns=unique_columns, min_coverage=_MIN_COVERAGE)


def parse_metadata(metadata: Sequence[Metadata], source: str, options: TruthOptions) -> GroundTruth:
    """Return the labels, cameras and splits in each item's `metadata`."""
    used_names = set(map(normalize_name, (*KNOWN_COLUMNS, *list_named_columns(options))))
    # Unused fields keep their names, so that an error message can list them.
    columns: dict[str, Sequence[object]] = dict.fromkeys(sorted(set().union(*metadata)), ())
    for name in columns:
        if normalize_name(name) in used_names:
            columns[name] = [fields.get(name) for fields in metadata]
    truth = _select_columns(columns, source, options)
    label_names = LABEL_COLUMNS if options.protocol == "labels" else (*IDENTITY_COLUMNS, *LABEL_COLUMNS)
    if not options.label_column:
        _validate_field_coverage(columns, label_names, source, "label")
    if not options.camera_column:
        _validate_field_coverage(columns, CAMERA_COLUMNS, source, "camera")
    return replace(truth, labels=truth.labels or [""] * len(metadata))


def _validate_field_coverage(columns: Columns, names: Sequence[str], source: str, role: str) -> None:
    """Reject a field that few items have beside one that many have, so that one put cannot switch it."""
    fields = {name: [*filter(None, _format_column(columns[name]))] for name in _list_present(columns, names)}
    counts = {
        name: len(values)
        for name, values in fields.items()
        if name == next(iter(fields)) or len(set(values)) > 1
    }
    if counts and 2 * next(iter(counts.values())) < max(counts.values()):
        found = ", ".join(f"{name} on {count:,} items" for name, count in counts.items())
        raise InputError(f"{source} has {found}; say which is the {role} with --{role}-column")


def format_cell(cell: object) -> str:
    """Return `cell` as text that is equal for the 7 of a CSV file, of JSON and of a float column."""
    if cell is None or cell != cell:
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _select_columns(columns: Columns, source: str, options: TruthOptions) -> GroundTruth:
    label_column = _choose_label_column(columns, source, options)
    labels: list[str] = []
    has_identities = normalize_name(label_column or "") in map(normalize_name, IDENTITY_COLUMNS)
    if label_column is not None:
        subject = f"{label_column} of {source}"
        labels = _format_column([_unwrap_label(cell, subject) for cell in columns[label_column]])
        protocol = PROTOCOLS[options.protocol or "labels"]
        labels = _clear_unknown_labels(labels, has_identities or protocol.has_identities, subject, options)

    if options.camera_column:
        camera_column: str | None = _find_column(columns, options.camera_column, source, "--camera-column")
    else:
        camera_column = _choose_column(columns, _list_present(columns, CAMERA_COLUMNS), source, "camera")
    cameras = None if camera_column is None else _format_column(columns[camera_column])

    field_names = split_commas(options.views_by)
    if not options.split_column:
        field_names += (*SPLIT_COLUMNS, *ROLE_COLUMNS)
    field_columns = {field: name for field in field_names for name in _list_present(columns, [field])}
    if options.split_column:
        field_columns["split"] = _find_column(columns, options.split_column, source, "--split-column")
    return GroundTruth(
        source,
        "reid" if cameras and (has_identities or options.camera_column) else "labels",
        labels=labels,
        label_column=label_column,
        has_identities=has_identities,
        cameras=cameras,
        fields={field: _format_column(columns[name]) for field, name in field_columns.items()},
    )


def _choose_label_column(columns: Columns, source: str, options: TruthOptions) -> str | None:
    """Choose the label column. An identity has precedence over a class, unless the protocol is `labels`."""
    if options.label_column:
        return _find_column(columns, options.label_column, source, "--label-column")
    identities, classes = _list_present(columns, IDENTITY_COLUMNS), _list_present(columns, LABEL_COLUMNS)
    for name in _list_present(columns, [PRODUCT_COLUMN]):
        values = list(filter(None, _format_column(columns[name])))
        if len(set(values)) < len(values):
            classes.append(name)
    candidates = classes + identities if options.protocol == "labels" else identities or classes
    if candidates and normalize_name(candidates[0]) == "identity":
        return candidates[0]
    return _choose_column(columns, candidates, source, "label")


def _choose_column(columns: Columns, candidates: list[str], source: str, role: str) -> str | None:
    """Return the first of `candidates` if it is named `role`, or if all group the rows identically."""
    if not candidates:
        return None
    first, *others = candidates
    for other in others if normalize_name(first) != role else ():
        if find_bijection(_format_column(columns[first]), _format_column(columns[other])) is None:
            raise InputError(
                f"{source} has both {first} and {other}, which group the items differently; "
                f"say which is the {role} with --{role}-column"
            )
    return first


def _list_present(columns: Columns, names: Sequence[str]) -> list[str]:
    """List the non-empty columns that match one of `names`, in the order of `names`."""
    matches = [
        column for name in names for column in columns if normalize_name(column) == normalize_name(name)
    ]
    return [column for column in matches if any(cell not in (None, "") for cell in columns[column])]


def _find_column(columns: Columns, name: str, source: str, flag: str) -> str:
    for column in (name, *columns):
        if column in columns and normalize_name(column) == normalize_name(name):
            return column
    raise MissingColumnError(Path(source), [name], f"give {flag} one of these: {format_names(columns)}")


def _clear_unknown_labels(
    labels: list[str], are_identities: bool, subject: str, options: TruthOptions
) -> list[str]:
    """Clear the values that mean "no label", and normalise the spellings of identity −1."""
    stated_values = {value.casefold() for value in split_commas(options.no_label)}
    replacements = {}
    for label in set(labels):
        folded = normalize("NFKC", label).casefold()
        is_minus_one = bool(_MINUS_ONE.fullmatch(folded))
        if folded in stated_values:
            replacements[label] = ""
        elif is_minus_one and are_identities:
            replacements[label] = JUNK_IDENTITY
        elif options.no_label is not None:
            continue
        elif folded in UNKNOWN_LABELS or (are_identities and folded in _UNKNOWN_IDENTITIES):
            replacements[label] = ""
        elif (is_minus_one or folded in _UNKNOWN_IDENTITIES) and labels.count(label) > 1:
            raise InputError(
                f"{label!r} in {subject} may be a class or mean that there is none; "
                f"give --no-label={label} if it is none, or --no-label='' if it is a class"
            )
    return [replacements.get(label, label) for label in labels]


def _unwrap_label(cell: object, subject: str) -> object:
    if isinstance(cell, dict) or (isinstance(cell, list) and len(cell) > 1):
        raise InputError(
            f"{subject} holds {cell!r:.60}, and an item has one label; name another column with "
            "--label-column, or list each query's positives in the ground truth"
        )
    return next(iter(cell), None) if isinstance(cell, list) else cell


def _format_column(cells: Sequence[object]) -> list[str]:
    texts = (normalize("NFC", format_cell(cell)).strip() for cell in cells)
    return ["" if text.lower() in _MISSING_VALUES else text for text in texts]
