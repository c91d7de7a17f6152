"""Metadata values as terms: byte strings that sort by type and then by value, so that a condition is a range.

In the stored index, each term follows the prefix of its field, which is the field's name as a JSON string
without its closing quote. A term starts with that quote, and the terms of nested fields with a dot.
"""

import re
import struct
from collections.abc import Iterator
from datetime import date
from typing import Any, Literal

import orjson

type Scalar = str | int | float | bool | None
type TermRange = tuple[bytes, bytes]
"""The terms from the first, inclusive, to the second, exclusive."""
type ValueType = Literal["boolean", "number", "text", "date"]

NESTED = b"."
BOOLEAN, NUMBER, TEXT, TIME, NULL = b'"b', b'"n', b'"s', b'"t', b'"z'
"""The tags of the types, in sort order. Text that is a timestamp has both a TEXT and a TIME term."""
TAG_LENGTH = 2
VALUE_TERMS: TermRange = BOOLEAN, TIME
"""One term for each value that is not null."""

MAX_INDEXED_NAME_LENGTH = 64
"""The stored index repeats a field's name in every term, so it omits the values of longer names."""

_NUMBER = struct.Struct(">QH")
_SIGN_BIT, _ALL_BITS, _REMAINDER_BIAS = 2**63, 2**64 - 1, 2**15
_NANOSECONDS = 10**9
_TIMESTAMP = re.compile(
    r"""
    (?P<year>\d{4}) (?P<separator>[-/:]|(?=\d{4}T\d{4})) (?P<month>\d\d) (?P=separator) (?P<day>\d\d)
    (?: [Tt ] (?P<hour>[01]\d|2[0-3])
        (?: :?(?P<minute>[0-5]\d) (?: :?(?P<second>[0-5]\d|60) (?: [.,](?P<fraction>\d+) )? )? )?
        (?: \ ?(?:Z|z|UTC|GMT) )?
        (?: \ ?(?P<sign>[+-]) (?P<offset_hours>[01]\d|2[0-3]) (?: :?(?P<offset_minutes>[0-5]\d) )? )?
    )?
    """,
    re.VERBOSE | re.ASCII,
)


def is_long_name(field: str) -> bool:
    """Tell whether a field's name is too long for its values to be in the stored index."""
    return len(field) > MAX_INDEXED_NAME_LENGTH


def truncate_name(field: str) -> str:
    """Return the name under which a field is recorded. A long name stays long, but its length is bounded."""
    return field[: MAX_INDEXED_NAME_LENGTH + 1]


def flatten_metadata(value: Any, field: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yield (truncated name, leaf) for each scalar and each empty list or object in metadata.

    A nested field is named with dots, and each element of a list has the name of the list.
    """
    if value and isinstance(value, dict):
        prefix = "" if field is None else f"{field}."
        for name, child in value.items():
            yield from flatten_metadata(child, truncate_name(prefix + name))
    elif value and isinstance(value, list):
        for child in value:
            yield from flatten_metadata(child, field)
    elif field is not None:
        yield field, value


def get_value_type(value: object) -> ValueType | None:
    """Return the type of a value as filters see it, or None for null, a list or an object."""
    if isinstance(value, str):
        return "text" if parse_timestamp(value) is None else "date"
    if isinstance(value, bool):
        return "boolean"
    return "number" if isinstance(value, int | float) else None


def encode_prefix(field: str) -> bytes:
    """Return the prefix of a field's terms in the stored index."""
    return orjson.dumps(field)[:-1]


def get_prefix_range(prefix: bytes) -> TermRange:
    """Return the range of the terms that start with `prefix`, whose last byte must be ASCII."""
    return prefix, prefix[:-1] + bytes([prefix[-1] + 1])


def get_term_range(term: bytes) -> TermRange:
    """Return the range that holds only `term`."""
    return term, term + b"\0"


def encode_term(value: Scalar) -> bytes:
    """Return the term of a value. An integer and a float that are equal share one."""
    if isinstance(value, str):
        return TEXT + value.encode()
    if value is None:
        return NULL + b"None"
    if isinstance(value, bool):
        return BOOLEAN + str(value).encode()
    nearest_float = float(value) + 0.0
    bits = int.from_bytes(struct.pack(">d", nearest_float))
    sortable_bits = bits ^ (_ALL_BITS if nearest_float < 0 else _SIGN_BIT)
    # The remainder distinguishes 64-bit integers that round to the same float.
    remainder = value - int(nearest_float) if isinstance(value, int) else 0
    return NUMBER + _NUMBER.pack(sortable_bits, remainder + _REMAINDER_BIAS)


def encode_time_term(value: Scalar) -> bytes | None:
    """Return the TIME term of a value, or None if it is not a timestamp."""
    nanoseconds = parse_timestamp(value) if isinstance(value, str) else None
    return None if nanoseconds is None else TIME + nanoseconds.to_bytes(9)


def encode_terms(value: Scalar) -> list[bytes]:
    """Return every term under which a value is indexed."""
    time_term = encode_time_term(value)
    return [encode_term(value)] if time_term is None else [encode_term(value), time_term]


def decode_term(term: bytes) -> str | int | float | bool:
    """Return the value of a term in `VALUE_TERMS`. A float with no fraction is returned as an int."""
    tag, data = term[:TAG_LENGTH], term[TAG_LENGTH:]
    if tag == TEXT:
        return data.decode()
    if tag == BOOLEAN:
        return data == b"True"
    sortable_bits, biased_remainder = _NUMBER.unpack(data)
    bits = sortable_bits ^ (_ALL_BITS if sortable_bits < _SIGN_BIT else _SIGN_BIT)
    nearest_float: float = struct.unpack(">d", bits.to_bytes(8))[0]
    if nearest_float.is_integer() and abs(nearest_float) <= 2**64:
        return int(nearest_float) + int(biased_remainder) - _REMAINDER_BIAS
    return nearest_float


def parse_timestamp(text: str) -> int | None:
    """Return a timestamp as nanoseconds since the day before 0001-01-01, or None if `text` is not one.

    It accepts ISO 8601, RFC 3339, and dates with slashes or EXIF's colons, all with the year first.
    A date alone means its midnight, and a time without an offset is UTC.
    """
    match = _TIMESTAMP.fullmatch(text)
    if not match:
        return None
    groups = match.groups("0")
    year, _, month, day, hour, minute, second, fraction, sign, offset_hours, offset_minutes = groups
    try:
        days = date(int(year), int(month), int(day)).toordinal()
    except ValueError:
        return None
    offset = (60 * int(offset_hours) + int(offset_minutes)) * (-1 if sign == "-" else 1)
    minutes = 24 * 60 * days + 60 * int(hour) + int(minute) - offset
    return (60 * minutes + int(second)) * _NANOSECONDS + int(fraction[:9].ljust(9, "0"))
