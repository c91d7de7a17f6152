"""Which rows of the ground truth are queries, which are the gallery, and which take no part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from nearkin.core import Mask
from nearkin.errors import InputError
from nearkin.evaluation.datasets import list_readers
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.evaluation.label_columns import ROLE_COLUMNS, SPLIT_COLUMNS
from nearkin.formats.field_names import normalize_name
from nearkin.formats.file_validation import format_names
from nearkin.models.evaluation import TruthOptions, split_commas

_SPLIT_NAMES = {
    "query": ("query", "queries", "probe"),
    "gallery": ("gallery", "database", "db", "index", "reference", "references", "distractor"),
    "test": ("test", "testing", "val", "valid", "validation", "dev", "eval"),
    "unused": ("unused", "train", "training", "trainval"),
}
_TRUE_VALUES = frozenset(("true", "t", "yes", "y", "1", "1.0"))
_FALSE_VALUES = frozenset(("false", "f", "no", "n", "0", "0.0", "", "na", "none", "-"))


@dataclass(frozen=True)
class Roles:
    """For each row, whether it is a query and whether it is ranked. It may be both or neither."""

    is_query: Mask
    is_gallery: Mask


@dataclass(frozen=True)
class DirectorySplits:
    """For each id such as query/cat/1.jpg, the directory that names its split, and those below it."""

    splits: list[str]
    subdirectories: list[str]

    @property
    def has_queries(self) -> bool:
        """Whether one of the directories holds queries."""
        return not _get_split_names("query").isdisjoint(map(normalize_name, set(self.splits)))

    def add_to(self, truth: GroundTruth) -> GroundTruth:
        """Return `truth` with these splits, unless it has a `split` column."""
        return replace(truth, fields={"split": self.splits, **truth.fields})


def find_directory_splits(ids: Sequence[str]) -> DirectorySplits | None:
    """Find a level of directories, at or above the first that differs, whose names are all splits."""
    directories = [id.replace("\\", "/").rpartition("/")[0] for id in ids]
    paths = {directory: directory.split("/") for directory, id in zip(directories, ids, strict=True) if id}
    split_names = _get_split_names(*_SPLIT_NAMES)
    levels = zip(*paths.values(), strict=False)
    shared_depth = len([*takewhile(lambda level: len(set(level)) == 1, levels)])
    for depth in range(shared_depth, -1, -1):
        splits = {directory: "".join(path[depth : depth + 1]) for directory, path in paths.items()}
        names = set(map(normalize_name, splits.values()))
        # A few images, such as a map, may lie beside two or more splits.
        if not (names - {""} if len(names) > 2 else names) <= split_names:
            continue
        subdirectories = {directory: "/".join(path[depth + 1 :]) for directory, path in paths.items()}
        query_names = _get_split_names("query")
        if query_names.isdisjoint(names) and not query_names.isdisjoint(subdirectories.values()):
            raise InputError(
                f"the ids lie under several sets of queries and gallery, in {format_names(sorted(names))}; "
                "evaluate one of these directories"
            )
        return DirectorySplits(
            [splits.get(directory) or "unused" for directory in directories],
            [subdirectories.get(directory, "") for directory in directories],
        )
    return None


def assign_roles(
    truth: GroundTruth, is_present: Mask, has_queries: bool, options: TruthOptions
) -> Roles | None:
    """Return the roles that the split columns of `truth` define, or None if it has none.

    `is_present` marks the rows that are gallery items. `has_queries` means separate queries.
    """
    splits = _choose_split_column(truth, options)
    if not options.names_splits and not truth.fields.keys().isdisjoint(ROLE_COLUMNS):
        return _parse_role_columns(truth, splits)
    if splits is None:
        if options.names_splits:
            raise InputError(f"{truth.source} has no column of splits; name it with --split-column")
        return None

    all_splits = set(splits.tolist())
    present_splits = set(splits[is_present].tolist()) or all_splits
    test_splits = all_splits & _get_split_names("test")
    queries = _parse_split_option(options.query_split, "query", all_splits, truth.source)
    gallery = _parse_split_option(options.gallery_split, "gallery", all_splits, truth.source)
    if not options.names_splits and (queries or gallery) and present_splits - _get_split_names(*_SPLIT_NAMES):
        queries = set()
    elif queries and not gallery:
        if queries == all_splits:
            gallery = queries
        elif has_queries or not options.query_split:
            gallery = _require_single(test_splits - queries or all_splits - queries)
    elif gallery and not queries:
        queries = (
            all_splits
            if has_queries
            else _require_single(present_splits & test_splits - gallery or present_splits)
        )
    elif not queries and (has_queries or len(present_splits) == 1):
        queries, gallery = all_splits, present_splits
    elif not queries:
        # Test items are each other's queries only if their labels occur in no other split.
        labels, is_test = np.array(truth.labels), np.isin(splits, [*present_splits & test_splits])
        if set(labels[is_test]).isdisjoint(filter(None, labels[~is_test])):
            queries = gallery = _require_single(present_splits & test_splits)
    if not queries or not gallery:
        raise InputError(
            f"{truth.source} has the splits {format_names(map(repr, sorted(all_splits)))}; say which are the "
            "queries and which the gallery with --query-split and --gallery-split, or give `all` to both"
        )
    return Roles(np.isin(splits, [*queries]), np.isin(splits, [*gallery]))


def _get_split_names(*kinds: str) -> set[str]:
    """Return the normalised names of the splits of these `kinds`, with the data sets' directory names."""
    directories = (pair for reader in list_readers() for pair in reader.split_directories)
    names = {normalize_name(directory) for directory, kind in directories if kind in kinds}
    return names.union(*(_SPLIT_NAMES[kind] for kind in kinds))


def _choose_split_column(truth: GroundTruth, options: TruthOptions) -> NDArray[np.str_] | None:
    """Return the first column that names queries, or else the first that names any known split."""
    columns = [[*map(normalize_name, truth.fields[name])] for name in SPLIT_COLUMNS if name in truth.fields]
    for split_names in (_get_split_names("query"), _get_split_names(*_SPLIT_NAMES)):
        for column in columns:
            if not split_names.isdisjoint(column):
                return np.array(column)
    return np.array(columns[0]) if columns and options.names_splits else None


def _parse_split_option(option: str | None, kind: str, all_splits: set[str], source: str) -> set[str]:
    """Return the splits that `option` names, or else those whose names are conventional for `kind`."""
    names = set(map(normalize_name, split_commas(option)))
    if names == {"all"}:
        return all_splits
    if not names <= all_splits:
        raise InputError(
            f"{source} has no split {min(names - all_splits)!r:.40}; it has "
            f"{format_names(sorted(all_splits))}"
        )
    return names or all_splits & _get_split_names(kind)


def _require_single(splits: set[str]) -> set[str]:
    """Return `splits` if there is only one. A choice among several is the user's."""
    return splits if len(splits) == 1 else set()


def _parse_role_columns(truth: GroundTruth, splits: NDArray[np.str_] | None) -> Roles:
    """Parse `is_query` and `is_gallery`. If there is only one, its false rows have the other role."""
    masks = {}
    for name in filter(truth.fields.__contains__, ROLE_COLUMNS):
        values = [cell.lower() for cell in truth.fields[name]]
        invalid_values = set(values) - _TRUE_VALUES - _FALSE_VALUES
        if invalid_values:
            raise InputError(
                f"{name} of {truth.source} holds {min(invalid_values)!r:.40}; give true or false, or 1 or 0"
            )
        masks[name] = np.isin(values, [*_TRUE_VALUES])
    is_marked = next(iter(masks.values()))
    is_other = ~is_marked
    if splits is not None and _get_split_names("unused").isdisjoint(splits[is_marked]):
        is_other &= ~np.isin(splits, [*_get_split_names("unused")])
    return Roles(*(masks.get(name, is_other if is_other.any() else is_marked) for name in ROLE_COLUMNS))
