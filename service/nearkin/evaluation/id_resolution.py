"""Resolution of the ids in ground truth to rows: by exact id, by file name, or by position."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np

from nearkin.core import Mask, Rows
from nearkin.errors import InputError
from nearkin.formats.field_names import normalize_id
from nearkin.gallery.snapshot import Snapshot

ABSENT = -1
"""The row of an id that matches nothing."""

_MAX_DIRECTORY_DEPTH = 8
_IMAGE_EXTENSIONS = re.compile(r"(?<=.)(\.(avif|bmp|gif|heic|jp2|jpe?g|p[gp]m|png|tiff?|webp)){1,4}\Z", re.I)


@dataclass(frozen=True)
class IdResolver:
    """Finds rows by id among a gallery's items, a list of queries, or the rows of a table."""

    description: str
    """What the ids are, for error messages, such as "the gallery's ids"."""
    row_count: int
    live_rows: Rows
    get_id: Callable[[int], str]
    get_row: Callable[[str], int | None]
    list_ids: Callable[[], Sequence[str | None]]
    has_names: ClassVar[bool] = True
    """Whether an id can be a name, and not only a row number."""

    @classmethod
    def from_ids(cls, ids: Sequence[str], description: str) -> Self:
        """Create a resolver whose rows are the indexes of `ids`."""
        rows = dict(zip(ids, range(len(ids)), strict=True))
        live_rows = np.arange(len(ids), dtype=np.int32)
        return cls(description, len(ids), live_rows, ids.__getitem__, rows.get, lambda: ids)

    @cached_property
    def ids(self) -> list[str]:
        """The id of each row, or an empty string for a deleted row."""
        return [id or "" for id in self.list_ids()]

    @property
    def item_count(self) -> int:
        """The number of rows that are not deleted."""
        return len(self.live_rows)

    @property
    def position_count(self) -> int:
        """One more than the last position that `find_positions` can resolve."""
        return self.row_count

    @property
    def example_id(self) -> str:
        """The first id, for error messages."""
        return self.get_id(int(self.live_rows[0]))

    @cached_property
    def has_row_number_ids(self) -> bool:
        """Whether the ids only number the rows, so that ground truth may be matched by position."""
        return self.example_id == "0" and all(id == str(row) for row, id in enumerate(self.ids))

    def find_exact(self, ids: Iterable[str]) -> Rows:
        """Return the row of each of `ids`, compared as exact text, or ABSENT."""
        return np.array([ABSENT if row is None else row for row in map(self.get_row, ids)], np.int32)

    def find_names(
        self, names: Sequence[str], *, is_optional: Mask | None = None, is_exact: Mask | None = None
    ) -> Rows:
        """Return the row of each name, with or without directory, extension or leading zeros, or ABSENT.

        An exact id has precedence. Otherwise the stems must be equal and the directories of one side must end
        those of the other, so that cat/1.jpg never matches dog/1.jpg. If no name matches that way, the two
        lists have different roots, and the longest common directory suffix decides.

        Args:
            names: The names to find.
            is_optional: The names that alone do not justify a pass over all ids.
            is_exact: The rows whose ids are known to have kept their leading zeros.
        """
        rows = self.find_exact(names)
        unmatched = np.flatnonzero(rows == ABSENT).tolist()
        if not unmatched or (is_optional is not None and is_optional[unmatched].all()):
            return rows
        paths = _PathIndex(self, {get_stem(names[index]) for index in unmatched})
        for require_suffix in (True, False):
            rows[unmatched] = [paths.find_row(names[index], require_suffix) for index in unmatched]
            if (rows != ABSENT).any():
                break
        self._validate_distinct(names, rows)
        self._match_zero_padding(names, rows, is_exact)
        return rows

    def find_ids(self, ids: Sequence[str]) -> Rows:
        """Return the row of each of `ids`, which may be names or row numbers, or ABSENT."""
        return self.find_exact(ids) if self.has_row_number_ids else self.find_names(ids)

    def find_positions(self, positions: Sequence[int]) -> Rows:
        """Return the row of the item at each zero-based position, or ABSENT."""
        indexes = np.array(positions, np.int64)
        indexes[(indexes < 0) | (indexes >= self.item_count)] = ABSENT
        return np.append(self.live_rows, ABSENT)[indexes].astype(np.int32)

    def find_numbers(self, names: Sequence[str], count_from: int) -> Rows:
        """Return the row of each name whose stem is a position that counts from `count_from`, or ABSENT."""
        numbers = (normalize_id(get_stem(name)) for name in names)
        return self.find_positions(
            [int(text) - count_from if is_position(text) else ABSENT for text in numbers]
        )

    def list_other_rows(self, rows: Rows) -> Rows:
        """List the live rows that are not in `rows`."""
        return self.live_rows[~self.create_mask(rows)[self.live_rows]]

    def create_mask(self, rows: Rows) -> Mask:
        """Return a mask over all rows that is true for `rows`."""
        mask = np.zeros(self.row_count, bool)
        mask[rows[rows != ABSENT]] = True
        return mask

    def create_mismatch_error(self, subject: str, example: str, hint: str = "") -> InputError:
        """Return the error for a list of ids, described by `subject`, of which none matches."""
        return InputError(
            f"none of {subject} (such as {example!r}) is among {self.description} (such as "
            f"{self.example_id!r}), with or without directory and extension; "
            f"{hint or 'check that the two belong together'}"
        )

    def _validate_distinct(self, names: Sequence[str], rows: Rows) -> None:
        first_names: dict[int, str] = {}
        for name, row in zip(names, rows.tolist(), strict=True):
            if row != ABSENT and first_names.setdefault(row, name) != name:
                raise InputError(
                    f"the names {first_names[row]!r} and {name!r} both match {self.get_id(row)!r} among "
                    f"{self.description}; spell each item one way, with its directory if that tells them "
                    "apart"
                )

    def _match_zero_padding(self, names: Sequence[str], rows: Rows, is_exact: Mask | None) -> None:
        """Match 7 to 007 in `rows`, if one side has lost all its leading zeros, as in a spreadsheet."""
        name_numbers = _find_number_stems(names, np.flatnonzero(rows == ABSENT).tolist())
        if not name_numbers:
            return
        eligible_rows = self.live_rows if is_exact is None else np.flatnonzero(~is_exact)
        id_numbers = _find_number_stems(self.ids, eligible_rows.tolist())
        if any(map(_is_padded, id_numbers.values())) and any(_is_padded(get_stem(name)) for name in names):
            return
        for row in rows.tolist():
            id_numbers.pop(row, None)
        row_by_value = {normalize_id(number): row for row, number in id_numbers.items()}
        use_counts = Counter(map(normalize_id, [*name_numbers.values(), *id_numbers.values()]))
        for index, number in name_numbers.items():
            value = normalize_id(number)
            # Equal stems that are still unmatched lie in different directories.
            if value in row_by_value and use_counts[value] == 2 and number != id_numbers[row_by_value[value]]:
                rows[index] = row_by_value[value]


class RankedIdResolver(IdResolver):
    """The distinct ids in ranked lists. They have no order, so a position is the id with that number."""

    @cached_property
    def has_row_number_ids(self) -> bool:
        """Whether every id is a number."""
        return all(map(is_position, self.ids))

    @property
    def position_count(self) -> int:
        """One more than the largest number among the ids."""
        return 1 + max(map(int, filter(is_position, self.ids)), default=ABSENT)

    def find_positions(self, positions: Sequence[int]) -> Rows:
        """Return the row whose id is each position, or ABSENT."""
        return self.find_exact(map(str, positions))


class RowNumberResolver(RankedIdResolver):
    """Items without ids of their own, such as a gallery that was built from a bare matrix."""

    has_names = False

    @cached_property
    def has_row_number_ids(self) -> bool:
        """Always true."""
        return True

    @property
    def position_count(self) -> int:
        """One more than the largest row number."""
        return max(self.row_count, int(self.get_id(int(self.live_rows[-1]))) + 1)

    def find_names(
        self, names: Sequence[str], *, is_optional: Mask | None = None, is_exact: Mask | None = None
    ) -> Rows:
        """Match no name: an image that is named 100000 is not row 100000."""
        return np.full(len(names), ABSENT, np.int32)


def create_gallery_resolver(snapshot: Snapshot) -> IdResolver:
    """Create the resolver of a gallery's ids. It lists them all only if some id has no exact match."""
    resolver_class = RowNumberResolver if snapshot.has_row_number_ids else IdResolver
    accessors = snapshot.get_id, snapshot.get_row, snapshot.list_ids
    return resolver_class("the gallery's ids", snapshot.row_count, snapshot.live_rows, *accessors)


class _PathIndex:
    """Rows by stem and then by directories, innermost first, since thousands of ids may share a stem."""

    def __init__(self, resolver: IdResolver, stems: set[str]) -> None:
        self._resolver = resolver
        self._rows_by_suffix: dict[tuple[str, ...], list[int]] = {}
        self._rows_by_path: dict[tuple[str, ...], list[int]] = {}
        # The text before the first dot rules out a plain id much faster than `get_stem`.
        prefixes = {stem.partition(".")[0] for stem in stems}
        for row, id in enumerate(resolver.ids):
            if (
                id.rpartition("/")[2].partition(".")[0] in prefixes
                or "%" in id
                or "\\" in id
                or not id.isascii()
            ):
                suffixes = self._list_suffixes(id)
                self._rows_by_path.setdefault(suffixes[-1], []).append(row)
                for suffix in suffixes:
                    self._rows_by_suffix.setdefault(suffix, []).append(row)

    def find_row(self, name: str, require_suffix: bool) -> int:
        """Return the row with the most directories in common with `name`, or ABSENT.

        With `require_suffix`, the directories of one side must end those of the other.
        """
        *suffixes, path = self._list_suffixes(name)
        partial_matches = self._rows_by_path if require_suffix else self._rows_by_suffix
        matches = (self._rows_by_suffix.get(path), *map(partial_matches.get, reversed(suffixes)))
        candidates = next(filter(None, matches), [ABSENT])
        if len(candidates) == 1:
            return candidates[0]

        file_name, *directories = split_path(name)[::-1]
        scored_rows = []
        for row in candidates:
            other_file_name, *other_directories = split_path(self._resolver.get_id(row))[::-1]
            is_equal = [*map(str.__eq__, directories, other_directories, strict=False), False]
            score = is_equal.index(False), directories == other_directories, file_name == other_file_name
            scored_rows.append((score, row))
        (second_score, second_row), (best_score, best_row) = sorted(scored_rows)[-2:]
        if second_score == best_score:
            ids = self._resolver.ids
            raise InputError(
                f"the name {name!r} matches both {ids[second_row]!r} and {ids[best_row]!r} among "
                f"{self._resolver.description}; write it with its directory and extension"
            )
        return best_row

    @staticmethod
    def _list_suffixes(name: str) -> list[tuple[str, ...]]:
        path = (get_stem(name), *split_path(name)[-2::-1][:_MAX_DIRECTORY_DEPTH])
        return [path[:length] for length in range(1, len(path) + 1)]


def split_path(name: str) -> list[str]:
    """Split `name` into directories and file name. Undoes backslashes, decomposed accents and %-escapes."""
    path = normalize("NFC", unquote(name)).replace("\\", "/")
    return [part for part in path.split("/") if part not in ("", ".")] or [""]


def get_stem(name: str) -> str:
    """Return `name` without its directories and image extensions."""
    return _IMAGE_EXTENSIONS.sub("", split_path(name)[-1])


def is_position(id: str) -> bool:
    """Return whether `id` can be a row number."""
    return id.isascii() and id.isdecimal() and len(id) < 10


def is_counting_sequence(ids: Sequence[str]) -> bool:
    """Return whether `ids` are the numbers from 0 or from 1, in any order."""
    return any(set(ids) == set(map(str, range(first, first + len(ids)))) for first in (0, 1))


def validate_unique_ids(ids: Sequence[str], source: str) -> None:
    """Reject empty and repeated `ids`."""
    if not all(ids):
        raise InputError(f"{source} has a row without an id; fill it in or remove the row")
    if len(set(ids)) < len(ids):
        raise InputError(
            f"{source} has the id {Counter(ids).most_common(1)[0][0]!r:.200} twice; give each id once"
        )


def validate_zero_based(ids: Iterable[str], row_count: int, subject: str) -> None:
    """Reject numeric `ids` that are matched to rows from 0 but appear to count from 1."""
    numbers = set(map(int, filter(is_position, ids)))
    if not numbers or 0 in numbers:
        return
    if max(numbers) == row_count or (max(numbers) == len(numbers) and 2 * len(numbers) > row_count):
        raise InputError(
            f"{subject} run from {min(numbers)} to {max(numbers)}, and the rows from 0 to {row_count - 1}; "
            "say which number is the first row with --count-from 1 or --count-from 0"
        )


def _find_number_stems(names: Sequence[str], indexes: Iterable[int]) -> dict[int, str]:
    stems = {index: get_stem(names[index]) for index in indexes}
    return {index: stem for index, stem in stems.items() if stem.removesuffix(".0").isdecimal()}


def _is_padded(stem: str) -> bool:
    return stem.startswith("0") and len(stem) > 1 and stem.isdecimal()
