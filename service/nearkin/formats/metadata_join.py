"""Joining the rows of a table to a gallery's ids, and rejecting a join that only appears to match."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nearkin.core import Metadata
from nearkin.errors import InputError
from nearkin.formats.field_names import is_row_index, list_id_columns, normalize_id, normalize_name
from nearkin.formats.file_validation import format_names, truncate_text
from nearkin.formats.record_files import ColumnError, Columns, MissingColumnError, select_id_column
from nearkin.formats.vector_file import to_id

_logger = logging.getLogger("nearkin")


def match_id_column(path: Path, columns: Columns, ids: Sequence[str]) -> str:
    """Return the column of a table that holds the gallery's `ids`, or else the one with an id name."""
    if match_counts := _count_id_matches(path, columns, ids):
        return _select_best_match(path, columns, match_counts)
    name = select_id_column(
        {
            name: column
            for name, column in columns.items()
            if not (is_row_index(name) and _are_row_numbers(map(to_id, column)))
        }
    )
    if name is None:
        raise MissingColumnError(path, ["id"], f"it has {format_names(columns)}; name one with --id-column")
    return name


def join_metadata(table: Mapping[str, Metadata], ids: Sequence[str], source: str) -> list[Metadata]:
    """Return the fields that `table` has for each of the gallery's `ids`. `source` names it in messages."""
    if not table or not ids:
        return [{}] * len(ids)
    keys = _match_keys(table, ids, source)
    unmatched_ids = [id for id, key in zip(ids, keys, strict=True) if key is None]
    if unmatched_ids:
        one_based_ids = [str(row + 1) for row in range(len(ids))]
        if _are_row_numbers(ids) and list(map(normalize_id, table)) == one_based_ids:
            _logger.warning(
                "the ids of %s count from 1, and the gallery's from 0, so its rows are matched in order; "
                "give it as --ids too, for the gallery to have its ids",
                source,
            )
            return list(table.values())
        matched_keys = set(keys)
        unmatched_keys = [key for key in table if key not in matched_keys]
        message = (
            f"{source} has no row for {len(unmatched_ids):,} of the {len(ids):,} items, "
            f"such as {_format_example(unmatched_ids)}"
        )
        if unmatched_keys:
            _validate_join(ids, unmatched_ids, unmatched_keys, source)
            message += f", and has rows for other ids, such as {_format_example(unmatched_keys)}"
        _logger.warning("%s", message)
    return [table.get(key or "", {}) for key in keys]


def _count_id_matches(path: Path, columns: Columns, ids: Sequence[str]) -> dict[str, int]:
    """Count the `ids` in each column that may be intended to hold them.

    A column with a conventional name needs only some of them. Any other must match completely, and cannot
    stand for row numbers, which any column of integers resembles.
    """
    normalized_ids, id_columns = set(map(normalize_id, ids)), list_id_columns(columns)
    are_row_numbers = _are_row_numbers(ids)
    match_counts: dict[str, int] = {}
    has_complete_match = False
    for name in dict.fromkeys([*id_columns, *columns]):
        is_conventional = name in id_columns
        if not is_conventional and (are_row_numbers or has_complete_match):
            break
        match_count = len(normalized_ids.intersection(_normalize_column(columns[name])))
        if match_count and not is_conventional and normalize_id(name) in normalized_ids:
            raise ColumnError(
                f"{path.name} has no header: its first row has the id {truncate_text(name)!r}; "
                "add a header row, such as id,label"
            )
        is_complete = match_count == min(len(normalized_ids), len(columns[name]))
        if match_count and (is_complete or (is_conventional and (are_row_numbers or not is_row_index(name)))):
            match_counts[name] = match_count
            has_complete_match |= is_complete and is_conventional and not is_row_index(name)
    return match_counts


def _format_example(ids: list[str]) -> str:
    return repr(truncate_text(ids[0], 100))


def _normalize_column(column: Iterable[object]) -> list[str]:
    return [normalize_id(to_id(value)) for value in column if not isinstance(value, bytes)]


def _are_row_numbers(ids: Iterable[str]) -> bool:
    return all(id == str(row) for row, id in enumerate(ids))


def _select_best_match(path: Path, columns: Columns, match_counts: dict[str, int]) -> str:
    """Select the column that has the most ids, unless another has over half as many, in different rows."""
    best = max(match_counts, key=match_counts.__getitem__)
    if normalize_name(best) == "id":
        return best
    for name, match_count in match_counts.items():
        is_close = name != best and 2 * match_count > match_counts[best]
        if is_close and _normalize_column(columns[name]) != _normalize_column(columns[best]):
            raise ColumnError(
                f"{path.name}: the columns {truncate_text(best)!r} and {truncate_text(name)!r} both hold ids "
                "of the gallery, in different rows; name one with --id-column"
            )
    return best


def _match_keys(table: Mapping[str, Metadata], ids: Sequence[str], source: str) -> list[str | None]:
    """Return the table's key for each id: the id, or else an equivalent such as 7 for 007, or else None."""
    missing_ids = {id: normalize_id(id) for id in ids if id not in table}
    if not missing_ids:
        return list(ids)
    id_set = set(ids)
    unused_keys = {key: normalize_id(key) for key in table if key not in id_set}
    keys_by_normal_form = {normal_form: key for key, normal_form in unused_keys.items()}
    counts = Counter(missing_ids.values()) + Counter(unused_keys.values())
    keys: dict[str, str | None] = {}
    for id, normal_form in missing_ids.items():
        if normal_form in keys_by_normal_form and counts[normal_form] > 2:
            variants = [name for name, other in (missing_ids | unused_keys).items() if other == normal_form]
            raise InputError(
                f"{source} and the gallery spell ids differently, and {format_names(variants)} could each be "
                "the same id; use the same spelling in both"
            )
        keys[id] = keys_by_normal_form.get(normal_form)
    return [keys.get(id, id) for id in ids]


def _validate_join(
    ids: Sequence[str], unmatched_ids: list[str], unmatched_keys: list[str], source: str
) -> None:
    """Reject a table whose `unmatched_keys` suggest that it does not describe these items."""
    match_count = len(ids) - len(unmatched_ids)
    unmatched = {normalize_id(unmatched_ids[0]), normalize_id(unmatched_keys[0])}
    is_off_by_one = len(unmatched_ids) == len(unmatched_keys) == 1 and unmatched == {"0", str(len(ids))}
    if _are_row_numbers(ids) and (
        not match_count or any(normalize_id(key).isdigit() for key in unmatched_keys)
    ):
        hint = "the vectors have only row numbers, so give --ids, which may be this table if in their order"
    elif is_off_by_one:
        hint = "one side counts from 0 and the other from 1, so use the same numbering in both"
    elif match_count <= min(len(unmatched_ids), len(unmatched_keys)):
        hint = "use the same spelling in both, or name the column that holds them with --id-column"
    else:
        return
    problem = f"only {match_count:,} of the {len(ids):,} items have a row in {source}"
    if not match_count:
        problem = f"no id of {source} is an id of the gallery"
    raise InputError(
        f"{problem}: it has {_format_example(unmatched_keys)}, and the gallery has "
        f"{_format_example(unmatched_ids)}; {hint}"
    )
