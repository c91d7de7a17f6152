"""Parsing a filter from its JSON form into a tree of conditions on term ranges."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson

from nearkin import limits
from nearkin.core import convert_tensors
from nearkin.errors import InputError, LimitError
from nearkin.store import terms
from nearkin.store.terms import Scalar, TermRange, ValueType, encode_term, get_prefix_range, get_term_range

type FilterLike = Mapping[str, Any]
"""A filter in its JSON form, which docs/api.md describes."""

BOUND_OPERATORS = ("gt", "gte", "lt", "lte")
OPERATORS = ("eq", "ne", "in", "nin", *BOUND_OPERATORS, "exists", "contains", "elem_match")
METADATA_PREFIX = "$metadata."
"""Before a name, selects the metadata field even where the name has another meaning, as `id` does."""

_SCAN_COST = 16
"""The conditions that a test counts as if it reads every value of its field."""
_ELEMENT_COST = 4
"""The conditions that a test counts as inside `elem_match`, where its field is indexed on first use."""
_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d\d)?")
_ANY_STRING: frozenset[ValueType] = frozenset(("text", "date"))


class Field(NamedTuple):
    """What a condition tests."""

    path: str
    """The dotted name from the root of the metadata, or the name under which the filter gave the id."""
    name: str | None
    """The name relative to the element of the enclosing `elem_match`, or None for the element itself."""
    is_id: bool = False


class Filter(NamedTuple):
    """A combination of `parts`, or a condition on one `field`.

    `values`, `range` and `exists` match an item with a term in any of `ranges`. `contains` matches an item
    with a string that contains `text`. `elem_match` matches an item with an element that matches its part.
    """

    kind: Literal["and", "or", "not", "values", "range", "exists", "contains", "elem_match"]
    parts: tuple[Filter, ...] = ()
    field: Field | None = None
    ranges: tuple[TermRange, ...] = ()
    text: str = ""
    value_types: frozenset[ValueType] = frozenset()
    """The types that the condition can match. Empty if it does not depend on the type."""

    def walk(self) -> Iterator[Filter]:
        """Yield this filter and all of its parts, at any depth."""
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def requires_scan(self) -> bool:
        """Whether a part may read every id or every value of a field, and not only look terms up."""
        return any(
            part.kind in ("contains", "elem_match")
            or terms.is_long_name(part.field.path)
            or (part.field.is_id and part.kind != "values")
            for part in self.walk()
            if part.field
        )


def parse_filter(filter: object) -> Filter:
    """Validate a filter in its JSON form, and return its tree."""
    try:
        return _Parser().parse(filter, 1, None)
    except (UnicodeEncodeError, orjson.JSONEncodeError) as error:
        raise InputError(f"the filter {filter!r:.60} contains a lone surrogate; give valid text") from error


def validate_write_filter(filter: object) -> None:
    """Reject the filter of a patch or delete if it matches every item whatever the items hold."""
    if _evaluate_constant(parse_filter(filter)):
        raise InputError(
            f"the filter {filter!r:.60} tests nothing, so it would change every item; "
            'to do that, use {"$id": {"exists": true}}'
        )


def _evaluate_constant(condition: Filter) -> bool | None:
    """Return the result of a filter that empty lists and strings decide, or None if the items decide it."""
    results = [_evaluate_constant(part) for part in condition.parts]
    match condition.kind:
        case "and" | "or":
            deciding_result = condition.kind == "or"
            if deciding_result in results:
                return deciding_result
            return None if None in results else not deciding_result
        case "not":
            return None if results[0] is None else not results[0]
        case "elem_match":
            return results[0]
        case "values" if not condition.ranges:
            return False
        case "contains" if not condition.text:
            return True
    return None


class _Parser:
    """Counts conditions and values as it parses, so that a filter past the limits is rejected early."""

    def __init__(self) -> None:
        self._condition_count = self._value_count = 0

    def parse(self, filter: object, depth: int, list_path: str | None) -> Filter:
        """Parse a filter on items, or on the elements of the list at `list_path`."""
        if not isinstance(filter, Mapping):
            raise InputError(f'a filter is an object such as {{"camera": {{"ne": 3}}}}, not {filter!r:.60}')
        if depth > limits.NESTING:
            raise LimitError(f"the filter is nested deeper than the limit of {limits.NESTING} levels")
        self._add_cost(max(len(filter), 1) * (1 if list_path is None else _ELEMENT_COST))
        parts: list[Filter] = []
        element_operators = {}
        for name, value in filter.items():
            if name == "not":
                parts.append(Filter("not", (self.parse(value, depth + 1, list_path),)))
            elif name in ("and", "or"):
                if not isinstance(value, list | tuple):
                    raise InputError(f"`{name}` in a filter takes a list of filters, not {value!r:.60}")
                parts.append(Filter(name, tuple(self.parse(part, depth + 1, list_path) for part in value)))
            elif list_path is not None and name in OPERATORS:
                element_operators[name] = value
            else:
                operators = value if isinstance(value, Mapping) else {"eq": value}
                parts += self._parse_operators(_parse_field(str(name), list_path), operators, depth)
        if list_path is not None and element_operators:
            parts += self._parse_operators(Field(list_path, None), element_operators, depth)
        return parts[0] if len(parts) == 1 else Filter("and", tuple(parts))

    def _parse_operators(self, field: Field, operators: Mapping[str, Any], depth: int) -> list[Filter]:
        if not operators or any(name not in OPERATORS for name in operators):
            raise InputError(
                f"the filter on {field.path!r:.200} has {dict(operators)!r:.60}; use {', '.join(OPERATORS)}, "
                "and dots for a nested field"
            )
        if terms.is_long_name(field.path):
            self._add_cost(_SCAN_COST - 1)
        bounds = {name: value for name, value in operators.items() if name in BOUND_OPERATORS}
        conditions = [
            self._parse_operator(field, name, value, depth)
            for name, value in operators.items()
            if name not in bounds
        ]
        return [*conditions, _parse_bounds(field, bounds)] if bounds else conditions

    def _parse_operator(self, field: Field, operator: str, operand: Any, depth: int) -> Filter:
        if operator == "exists":
            if not isinstance(operand, bool | np.bool_):
                raise _make_operand_error(field, operator, "true or false", operand)
            ranges = terms.VALUE_TERMS, get_prefix_range(terms.NESTED)
            return _negate_if(not operand, Filter("exists", field=field, ranges=ranges))
        if operator == "contains":
            if not isinstance(operand, str):
                raise _make_operand_error(field, operator, "text", operand)
            self._add_cost(_SCAN_COST - 1)
            return Filter("contains", field=field, text=operand.casefold(), value_types=_ANY_STRING)
        if operator == "elem_match":
            if field.is_id or not isinstance(operand, Mapping) or not operand:
                raise _make_operand_error(field, operator, "a filter on the elements of a list", operand)
            return Filter("elem_match", (self.parse(operand, depth + 1, field.path),), field)
        operands = [operand] if operator in ("eq", "ne") else convert_tensors(operand)
        is_array = isinstance(operands, np.ndarray) and operands.ndim == 1
        if not (is_array or isinstance(operands, list | tuple)):
            raise _make_operand_error(field, operator, "a list of values", operand)
        self._add_cost(0, len(operands))
        values = [_convert_scalar(field, value) for value in operands]
        term_ranges = tuple(get_term_range(term) for value in values for term in _list_equal_terms(value))
        condition = Filter("values", field=field, ranges=term_ranges, value_types=_get_types(values))
        return _negate_if(operator in ("ne", "nin"), condition)

    def _add_cost(self, condition_count: int, value_count: int = 0) -> None:
        self._condition_count += condition_count
        self._value_count += value_count
        if self._condition_count > limits.FILTER_TERMS or self._value_count > limits.FILTER_VALUES:
            raise LimitError(
                f"the filter is past the limit of {limits.FILTER_TERMS} conditions and "
                f"{limits.FILTER_VALUES} values (a `contains` counts as {_SCAN_COST} conditions, and one "
                f"inside `elem_match` as {_ELEMENT_COST})"
            )


def _parse_field(name: str, list_path: str | None) -> Field:
    name.encode()  # Rejects a lone surrogate.
    if list_path is None and name in ("id", "$id"):
        return Field(name, name, is_id=True)
    if name == "$id":
        raise InputError("`$id` is the item's id, so it cannot be inside `elem_match`; move it out")
    name = name.removeprefix(METADATA_PREFIX)
    return Field(name if list_path is None else f"{list_path}.{name}", name)


def _parse_bounds(field: Field, operands: Mapping[str, object]) -> Filter:
    """Return the condition that one value of `field` satisfies all bounds."""
    bounds = {operator: _convert_scalar(field, operand) for operator, operand in operands.items()}
    for operator, value in bounds.items():
        if value is None or isinstance(value, bool):
            raise _make_operand_error(field, operator, "a number, a date or text", value)
    time_terms = _encode_time_bounds(bounds)
    bound_terms = time_terms or {operator: encode_term(value) for operator, value in bounds.items()}
    tag, *other_tags = {term[: terms.TAG_LENGTH] for term in bound_terms.values()}
    if other_tags:
        raise InputError(f"the bounds on {field.path!r:.200} mix a number and text: {bounds!r:.100}")
    low, high = get_prefix_range(tag)
    for operator, term in bound_terms.items():
        start, stop = get_term_range(term)
        low = max(low, {"gt": stop, "gte": start}.get(operator, low))
        high = min(high, {"lt": start, "lte": stop}.get(operator, high))
    ranges = [(low, high)]
    for operator, value in bounds.items():
        if (widened := _widen_float32(value)) is not None:
            widened_range = get_term_range(encode_term(widened))
            ranges = _subtract_range(ranges, widened_range)
            if low <= bound_terms[operator] < high:
                ranges.append(widened_range)
    value_types = frozenset[ValueType](["date"]) if time_terms else _get_types(bounds.values())
    return Filter("range", field=field, ranges=tuple(ranges), value_types=value_types)


def _encode_time_bounds(bounds: Mapping[str, Scalar]) -> dict[str, bytes]:
    """Return the TIME terms of bounds that are all times. Beside a date, a year or month is its start."""
    if not any(map(terms.encode_time_term, bounds.values())):
        return {}
    time_terms = {}
    for operator, value in bounds.items():
        term = terms.encode_time_term(f"{value}-01-01"[:10] if _is_year_or_month(value) else value)
        if term is None:
            return {}
        time_terms[operator] = term
    return time_terms


def _is_year_or_month(value: Scalar) -> bool:
    return isinstance(value, str) and bool(_YEAR_OR_MONTH.fullmatch(value))


def _get_types(values: Iterable[Scalar]) -> frozenset[ValueType]:
    """Return the types that `values` can be compared with. Null applies to every type."""
    value_types: set[ValueType] = set()
    for value in values:
        if (value_type := terms.get_value_type(value)) is not None:
            value_types |= _ANY_STRING if _is_year_or_month(value) else {value_type}
    return frozenset(value_types)


def _subtract_range(ranges: Sequence[TermRange], excluded: TermRange) -> list[TermRange]:
    below = [(low, min(high, excluded[0])) for low, high in ranges]
    above = [(max(low, excluded[1]), high) for low, high in ranges]
    return [(low, high) for low, high in below + above if low < high]


def _list_equal_terms(value: Scalar) -> list[bytes]:
    widened = _widen_float32(value)
    return terms.encode_terms(value) if widened is None else [encode_term(value), encode_term(widened)]


def _widen_float32(value: Scalar) -> float | None:
    """Return the float32 that prints as `value`, if that is a different number.

    `tolist` and pandas convert a float32 19.99 to 19.989999771118164, which still means 19.99.
    """
    if not isinstance(value, float) or value.is_integer() or abs(value) > 2**24:
        return None
    float32 = np.float32(value)
    if float(float32) == value or float(str(float32)) != value:
        return None
    return float(float32)


def _convert_scalar(field: Field, operand: object) -> Scalar:
    """Return an operand as metadata would store it."""
    value = operand
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, np.generic):
        try:
            value = orjson.loads(orjson.dumps(value, str, orjson.OPT_SERIALIZE_NUMPY))
        except TypeError:
            value = None
        # orjson encodes NaN and infinity as null.
        value = math.nan if value is None else value
    if (
        isinstance(value, str | None)
        or (isinstance(value, int) and -(2**63) <= value < 2**64)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    raise InputError(
        f"the filter on {field.path!r:.200} compares with {operand!r:.60}; give text, a finite number "
        "of at most 64 bits, true, false or null, or use `in` for a list"
    )


def _negate_if(negate: bool, condition: Filter) -> Filter:
    return Filter("not", (condition,)) if negate else condition


def _make_operand_error(field: Field, operator: str, expected: str, operand: object) -> InputError:
    return InputError(f"`{operator}` on {field.path!r:.200} takes {expected}, not {operand!r:.60}")
