"""The fields of a gallery and their types, so that a misspelt name or a wrong type is an error."""

import difflib
import heapq
from collections.abc import Collection
from typing import get_args

import xxhash

from nearkin.errors import InputError
from nearkin.gallery.catalogue.segments import PendingItems
from nearkin.store import terms
from nearkin.store.stored_items import StoredItems
from nearkin.store.terms import ValueType

_VALUE_TYPES: tuple[ValueType, ...] = get_args(ValueType.__value__)
_TYPE_EXAMPLES = {"boolean": "true", "number": "3", "text": '"3"', "date": '"2024-05-31"'}
_MAX_COMPARED_NAMES = 1000
_MAX_LISTED_NAMES = 8


class Fields:
    """The fields that any item has had since the gallery was built, and their types.

    They stay known after their last item is deleted, so a filter that worked once keeps working, and a
    delete by filter can be repeated. A compaction keeps only hashes, since a name can be personal data.
    """

    def __init__(self, stored: StoredItems, pending: PendingItems) -> None:
        self._stored, self._pending = stored, pending
        self._known_names: set[str] = set()
        self._known_types: set[tuple[str, ValueType]] = set()

    def __contains__(self, name: str) -> bool:
        name = terms.truncate_name(name)
        if name not in self._known_names and (
            _hash_field(name) in self._stored.former_field_hashes
            or self._has_terms(name)
            or name in self._pending.get_field_types()
            or name in self._stored.fields
        ):
            self._known_names.add(name)
        return name in self._known_names

    def get_names(self) -> set[str]:
        """Return the names of the fields that items have had since the last compaction."""
        return self._stored.fields | set(self._pending.get_field_types())

    def get_hashes(self) -> set[int]:
        """Return the hashes of all known names and types, for the next generation."""
        hashes = set(self._stored.former_field_hashes)
        pending_types = self._pending.get_field_types()
        for name in self.get_names():
            value_types = {None, *self._get_stored_types(name), *pending_types.get(name, ())}
            hashes.update(_hash_field(name, value_type) for value_type in value_types)
        return hashes

    def validate_types(self, name: str, value_types: Collection[ValueType]) -> None:
        """Raise `InputError` if a field has values, but none of them has had any of `value_types`."""
        if not value_types or any(self._has_type(name, value_type) for value_type in value_types):
            return
        if field_types := [value_type for value_type in _VALUE_TYPES if self._has_type(name, value_type)]:
            # A string that can be compared with both text and dates is reported as text.
            filter_types = set(value_types) - {"date"} if "text" in value_types else value_types
            hint = f"give a value such as {_TYPE_EXAMPLES[field_types[0]]}"
            if "text" in field_types:
                hint = "give text, or store the field's values as that type"
                hint += ', with the year first: "2024-05-31"' * ("date" in filter_types)
            raise InputError(
                f"the filter compares the field {name!r} with a value of type "
                f"{' or '.join(sorted(filter_types))}, but its values have the type "
                f"{' or '.join(field_types)}; {hint}"
            )

    def make_unknown_field_error(self, name: str, hint: str = "") -> InputError:
        """Return the error for a name that no item has had. It suggests the most similar known name."""
        names = heapq.nsmallest(_MAX_COMPARED_NAMES, self.get_names() - {""})
        names_by_key = {known_name.casefold(): known_name for known_name in names}
        key = terms.truncate_name(name).casefold()
        nested_keys = [known_key for known_key in names_by_key if key in known_key.split(".")]
        similar_keys = nested_keys or difflib.get_close_matches(key, names_by_key, n=1)
        if similar_keys:
            suggestion = f"did you mean {names_by_key[similar_keys[0]]!r}?"
        elif names:
            suggestion = f"the fields include {', '.join(map(repr, names[:_MAX_LISTED_NAMES]))}."
        else:
            suggestion = "no item has any metadata."
        return InputError(f"no item has the field {name!r:.200}; {suggestion} {hint}".rstrip(" ."))

    def _has_terms(self, name: str) -> bool:
        try:
            return bool(self._stored.postings.select_field(name).find_range(terms.get_prefix_range(b'"')))
        except TypeError:  # A lone surrogate, which no stored name has.
            return False

    def _has_type(self, name: str, value_type: ValueType) -> bool:
        if (name, value_type) not in self._known_types and (
            _hash_field(name, value_type) in self._stored.former_field_hashes
            or value_type in self._get_stored_types(name)
            or value_type in self._pending.get_field_types().get(name, ())
            or (value_type == "date" and self._has_unindexed_dates(name))
        ):
            self._known_types.add((name, value_type))
        return (name, value_type) in self._known_types

    def _get_stored_types(self, name: str) -> list[ValueType]:
        postings = self._stored.postings.select_field(name)
        booleans, numbers, strings, dates = (
            len(postings.find_rows(terms.get_prefix_range(tag)))
            for tag in (terms.BOOLEAN, terms.NUMBER, terms.TEXT, terms.TIME)
        )
        counts = booleans, numbers, strings - dates, dates
        return [value_type for value_type, count in zip(_VALUE_TYPES, counts, strict=True) if count]

    def _has_unindexed_dates(self, name: str) -> bool:
        return bool(self._stored.get_time_postings(name).find_range(terms.get_prefix_range(terms.TIME)))


def _hash_field(name: str, value_type: ValueType | None = None) -> int:
    seed = 0 if value_type is None else 1 + _VALUE_TYPES.index(value_type)
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"), seed)
