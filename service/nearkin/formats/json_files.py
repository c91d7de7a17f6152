"""JSON and JSON Lines, within the limit on nesting."""

import re
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from nearkin import limits
from nearkin.errors import InputError
from nearkin.formats.file_validation import check_depth
from nearkin.formats.text_files import iter_lines

SUFFIXES = (".json", ".jsonl", ".ndjson")

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[]{}"))


def read_json(path: Path, convert_line: Callable[[Any], Any] = lambda value: value) -> Any:
    """Read a JSON document, or JSON Lines as a list whose values pass through `convert_line` one by one."""
    lines = enumerate(iter_lines(path), 1)
    nonblank_lines = ((line_number, line) for line_number, line in lines if not line.isspace())
    first_line_number, first_line = next(nonblank_lines, (1, ""))
    try:
        first_value = parse_json(first_line, path, first_line_number)
    except InputError:
        text = "".join(chain([first_line], (line for _, line in lines)))
        return parse_json(text, path, first_line_number)
    values = [convert_line(parse_json(line, path, line_number)) for line_number, line in nonblank_lines]
    return [convert_line(first_value), *values] if values else first_value


def parse_json(text: str, path: Path, line_number: int = 1) -> Any:
    """Parse JSON text that starts at `line_number` of the file `path`."""
    content = text.rstrip().encode()
    try:
        value = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            check_depth(path, limits.NESTING + 1)
        non_finite = re.match("-?(NaN|Infinity)", text[error.pos :])
        cause = f"{non_finite[0]} is not a JSON number" if non_finite else error.msg
        raise InputError(
            f"{path.name} is not valid JSON at line {line_number + error.lineno - 1}, "
            f"column {error.colno}: {cause}"
        ) from error
    if content.count(b"[") + content.count(b"{") > limits.NESTING:
        brackets = np.frombuffer(_STRING.sub(b"", content).translate(None, _NON_BRACKET_BYTES), np.uint8)
        steps = np.where(np.isin(brackets, list(b"[{")), np.int8(1), np.int8(-1))
        check_depth(path, int(steps.cumsum(dtype=np.int16).max(initial=0)) - _is_metadata_wrapper(value))
    return value


def _is_metadata_wrapper(value: object) -> bool:
    """Return whether `value` is a record or a list of objects: one level above metadata at the limit."""
    if isinstance(value, dict):
        return "metadata" in value
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
