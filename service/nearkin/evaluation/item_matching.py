"""Matching the rows of ground truth to a gallery's items, and rejecting a match that only appears to fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nearkin.core import Mask, Rows
from nearkin.errors import InputError
from nearkin.evaluation.ground_truth import GroundTruth, select_texts
from nearkin.evaluation.id_resolution import (
    ABSENT,
    IdResolver,
    get_stem,
    is_counting_sequence,
    is_position,
    validate_zero_based,
)
from nearkin.evaluation.splits import assign_roles
from nearkin.evaluation.task import ProvidedQueries, Task, create_row_map
from nearkin.formats.field_names import normalize_id
from nearkin.models.evaluation import TruthOptions

# Past these fractions, a wrong file is more likely than a gallery that lacks a few items.
_MAX_MISSING_FRACTION = 1 / 3
_MAX_UNMATCHED_FRACTION = 0.05
_IDS_HINT = "give the vectors their ids (`nearkin build --ids`)"


@dataclass(frozen=True)
class ResolvedTruth:
    """Ground truth with the gallery row of each of its entries. An entry is a row of the ground truth."""

    truth: GroundTruth
    items: IdResolver
    ids: Sequence[str]
    """The id of each entry."""
    rows: Rows
    """The gallery row of each entry, or ABSENT."""
    is_positional: bool = False
    """Whether the entries were matched by the positions that the file states."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_present(self) -> Mask:
        """Which entries are gallery items."""
        return np.not_equal(self.rows, ABSENT)

    def find_entries(self, rows: Rows) -> Rows:
        """Return the entry of each of the gallery's `rows`, or ABSENT."""
        return create_row_map(self.rows, self.items.row_count)[rows]


def resolve_items(
    truth: GroundTruth, items: IdResolver, provided: ProvidedQueries | None, options: TruthOptions
) -> ResolvedTruth:
    """Match each entry of `truth` to an item: by name if both sides have names, or else by position."""
    ids, count_from = truth.ids, options.count_from
    if truth.positions is None and count_from is not None and any(is_position(get_stem(id)) for id in ids):
        resolved = ResolvedTruth(truth, items, ids, items.find_numbers(ids, count_from))
    else:
        resolved = _match_by_name(truth, items)
        if not resolved.is_present.any() and (not ids or items.has_row_number_ids):
            resolved = _match_by_position(truth, items, provided, options)
    if resolved.is_present.any():
        return resolved
    hint = "check that the two belong together, or name the column of ids with --id-column"
    if items.has_row_number_ids:
        hint = f"{_IDS_HINT}, or list the {items.item_count:,} items in order"
    elif is_counting_sequence(resolved.ids):
        hint = "give --count-from 1 or --count-from 0 if these ids count the gallery's rows"
    raise items.create_mismatch_error(f"the items of {truth.source}", resolved.ids[0], hint)


def _match_by_name(truth: GroundTruth, items: IdResolver) -> ResolvedTruth:
    """Match the id column that names the most items."""
    matches: dict[str, tuple[tuple[int, int], Rows]] = {}
    errors = []
    for column, ids in truth.id_columns.items():
        try:
            rows = items.find_names(ids, is_optional=truth.junk)
        except InputError as error:
            errors.append(error)
            continue
        if (rows != ABSENT).any():
            exact_count = (
                np.count_nonzero(items.find_exact(ids) != ABSENT) if len(truth.id_columns) > 1 else 0
            )
            matches[column] = (int(np.count_nonzero(rows != ABSENT)), int(exact_count)), rows
    if errors and not matches:
        raise errors[0]
    if not matches:
        return ResolvedTruth(truth, items, truth.ids, np.full(len(truth), ABSENT, np.int32))
    best_column = max(matches, key=lambda column: matches[column][0])
    best_counts, best_rows = matches[best_column]
    for column, (counts, rows) in matches.items():
        if best_column != "id" and counts == best_counts and not np.array_equal(rows, best_rows):
            raise InputError(
                f"both {best_column} and {column} of {truth.source} match {items.description}, in different "
                "ways; say which holds the ids with --id-column"
            )
    return ResolvedTruth(truth, items, truth.id_columns[best_column], best_rows)


def _match_by_position(
    truth: GroundTruth, items: IdResolver, provided: ProvidedQueries | None, options: TruthOptions
) -> ResolvedTruth:
    """Match by the positions that the file states, by ids that are row numbers, or in a table's order."""
    ids, source = truth.ids, truth.source
    if truth.positions is not None:
        positions = truth.positions.tolist()
        return ResolvedTruth(
            truth, items, ids or [*map(str, positions)], items.find_positions(positions), True
        )
    by_number = ResolvedTruth(truth, items, ids, items.find_exact(ids))
    is_id_column = "id" in truth.id_columns or options.id_column is not None
    is_complete = by_number.is_present.sum() == min(len(truth), items.item_count) and "0" in ids
    if truth.judgments is not None or (is_id_column and is_complete):
        return by_number

    selections = [np.ones(len(truth), bool)]
    if len(truth) > items.item_count:
        roles = assign_roles(truth, selections[0], provided is not None, options)
        selections = [roles.is_gallery, roles.is_gallery | roles.is_query] if roles else []
    selection = next((mask for mask in selections if mask.sum() == items.item_count == items.row_count), None)
    if selection is None and not ids:
        raise InputError(
            f"{source} has {len(truth):,} rows and no ids, for {items.item_count:,} items; add an id column"
        )
    if selection is None:
        validate_zero_based(ids, items.item_count, f"the ids of {source}")
        return by_number

    numbers = [normalize_id(get_stem(id)) for id in ids]
    if is_counting_sequence(numbers) and numbers != sorted(numbers, key=int):
        first = min(numbers, key=int)
        raise InputError(
            f"the ids of {source} count from {first} but are not in order; give --count-from {first} if they "
            "are the gallery's rows, or this table to `nearkin build --ids` if the vectors are in its order"
        )
    rows = items.find_positions(np.where(selection, np.cumsum(selection) - 1, ABSENT).tolist())
    # File names tell more than numbers, about cameras and about queries.
    id_columns = sorted(truth.id_columns.values(), key=lambda column: is_position(column[0]))
    ids = id_columns[0] if id_columns else select_texts(items.ids, rows.tolist())
    note = f"The rows of {source} are matched to the gallery's by position."
    return ResolvedTruth(truth, items, ids, rows, notes=[note])


@dataclass(frozen=True)
class Match:
    """A task, and what was left unmatched on each side when it was made."""

    task: Task
    resolved: ResolvedTruth
    is_expected: Mask
    """The entries that the gallery should have."""
    positive_count: int
    """The number of entries that are a positive of some query."""
    unlisted_rows: Rows
    """The items that the ground truth does not mention."""
    image_rows: Rows | None = None
    """Under listed judgments, the gallery item that each provided query is, or ABSENT."""
    unanswered_ids: Sequence[str] = ()
    """The queries of a table's query split that were not provided."""
    query_error: str | None = None
    """Why the provided queries do not fit the ground truth, if they are meant to be all of them."""

    @property
    def unmatched_ids(self) -> list[str]:
        """The ids of the expected entries that match no item."""
        return select_texts(
            self.resolved.ids, np.flatnonzero(self.is_expected & ~self.resolved.is_present).tolist()
        )

    def exclude_query_images(self) -> Task:
        """Return the task with each query's own image as junk, unless the ground truth judges that image."""
        return self.task if self.image_rows is None else self.task.mark_junk_rows(self.image_rows)

    def validate_spelling(self, options: TruthOptions) -> None:
        """Reject an unmatched id that differs from an unlisted item's only in case or leading zeros."""
        if options.missing or options.unlisted or self.resolved.is_positional or not self.unmatched_ids:
            return
        unmatched_ids = {normalize_id(get_stem(id).casefold().strip()): id for id in self.unmatched_ids}
        for item_id in select_texts(self.resolved.items.ids, self.unlisted_rows.tolist()):
            id = unmatched_ids.get(normalize_id(get_stem(item_id).casefold().strip()))
            if id is not None and get_stem(id) != get_stem(item_id):
                raise InputError(
                    f"{self.resolved.truth.source} names {id!r}, which matches no item, and does not name "
                    f"{item_id!r}; spell them alike, or give --missing count if they are two items"
                )

    def validate_coverage(self, options: TruthOptions) -> None:
        """Reject ground truth that appears to describe another gallery. The items must be a whole gallery."""
        truth, items = self.resolved.truth, self.resolved.items
        if self.resolved.is_positional:
            self._validate_positions()
        elif truth.judgments and truth.positions is None and options.count_from is None:
            is_shifted = items.has_row_number_ids or str(items.item_count) in self.unmatched_ids
            if is_shifted and all(map(is_position, truth.ids)):
                validate_zero_based(truth.ids, items.item_count, f"the items of {truth.source}")
        if self.query_error:
            raise InputError(self.query_error)
        if self.resolved.is_positional:
            return
        self.validate_spelling(options)
        unlisted_count, unmatched_count = len(self.unlisted_rows), len(self.unmatched_ids)
        if unlisted_count and not options.unlisted and (truth.labels or truth.gallery_ids):
            tolerance = _MAX_UNMATCHED_FRACTION * self.is_expected.sum()
            differs = unmatched_count == unlisted_count or min(unmatched_count, unlisted_count) > tolerance
            if (differs and not options.missing) or unlisted_count > (
                1 - truth.min_coverage
            ) * items.item_count:
                raise self._create_error(
                    "--unlisted ignore to score only the listed items, or --unlisted distractors"
                )
        if not options.missing and self.task.missing_count > _MAX_MISSING_FRACTION * self.positive_count:
            raise self._create_error("--missing count to score them as never found, or --missing ignore")

    def describe_surplus(self, options: TruthOptions) -> str | None:
        """Return why a gallery with more rows than the ground truth lists may be another one, or None.

        Only equal sizes show that the positions count this gallery's rows. Distractors outnumber their
        benchmark, but a few extra rows may lie anywhere and shift the others, so those are rejected here.
        """
        truth, position_count = self.resolved.truth, self.resolved.items.position_count
        gallery_ids = truth.gallery_ids if self.resolved.is_positional and not options.unlisted else []
        if not gallery_ids or position_count <= len(gallery_ids):
            return None
        message = (
            f"{truth.source} is for {len(gallery_ids):,} items (such as {gallery_ids[0]!r}), but the rows go "
            f"up to '{position_count - 1}', and no name matches; {_IDS_HINT}, or give --unlisted distractors "
            f"if rows 0 to {len(gallery_ids) - 1} are those items"
        )
        if position_count < 2 * len(gallery_ids):
            raise InputError(message)
        return message

    def _validate_positions(self) -> None:
        truth, items = self.resolved.truth, self.resolved.items
        assert truth.positions is not None
        last_entry = int(truth.positions.argmax())
        required_count = truth.positions[last_entry] + 1
        if required_count <= items.position_count:
            return
        hint = f"check that the two belong together, or {_IDS_HINT}"
        if not truth.ids and required_count == items.position_count + 1:
            hint = "give --count-from 1 if its positions count from 1"
        raise InputError(
            f"{truth.source} is for a gallery of at least {required_count:,} items, but this one has "
            f"{items.item_count:,} (such as {items.example_id!r}) and none for "
            f"{self.resolved.ids[last_entry]!r}; {hint}"
        )

    def _create_error(self, flags: str) -> InputError:
        source, items, unmatched_ids = self.resolved.truth.source, self.resolved.items, self.unmatched_ids
        causes = []
        if unmatched_ids:
            causes.append(
                f"{len(unmatched_ids):,} of the {self.is_expected.sum():,} items of {source} are not in the "
                f"gallery (such as {unmatched_ids[0]!r})"
            )
        if len(self.unlisted_rows):
            causes.append(
                f"{len(self.unlisted_rows):,} of the gallery's {items.item_count:,} items are not in "
                f"{source} (such as {items.get_id(int(self.unlisted_rows[0]))!r})"
            )
        return InputError(f"{', and '.join(causes)}; if the two do belong together, give {flags}")
