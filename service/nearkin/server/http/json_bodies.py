"""JSON bodies: parsing a request directly into its model, and serializing a response."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from starlette.responses import Response

from nearkin.errors import InputError
from nearkin.server.error_responses import convert_validation_errors

_CHUNK_BYTES = 1 << 20
"""The parser never releases the GIL, and needs about 10 ms for a chunk of this size."""
_NEXT_BRACKET = re.compile(rb'(?:[^][{}"]++|"[^"]*+")*+([][{}])')
_NEXT_BRACKET_OR_COMMA = re.compile(rb'(?:[^][{}",]++|"[^"]*+")*+([][{},])')
_LIST_FIELD_START = re.compile(rb'\s*"(\w+)"\s*:\s*\[')


def parse_json[Model: BaseModel](model: type[Model], content: bytes | str) -> Model:
    """Validate the JSON `content` as `model`, or raise `InputError`."""
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        raise convert_validation_errors(error.errors(include_url=False)) from None


def parse_json_incrementally[Model: BaseModel](model: type[Model], content: bytes) -> Model:
    """Parse like `parse_json`, but a long list chunk by chunk, so that other threads can take the GIL."""
    field_name, prefix, remainder_start = "", b"", 0
    elements: list[Any] = []
    for field_name, start, end in _split_long_list(content):
        if field_name not in model.model_fields:
            raise convert_validation_errors([{"type": "extra_forbidden", "loc": [field_name]}])
        adapter = _get_field_adapter(model, field_name)
        with _locate_errors(start, len(elements), field_name):
            elements += adapter.validate_json(b"[" + content[start:end] + b"]")
            adapter.validate_python(elements)  # Stops as soon as the list exceeds its maximum length.
        prefix, remainder_start = prefix or content[:start], end + 1
    if not prefix:
        return parse_json(model, content)
    with _locate_errors(remainder_start, len(elements), field_name, is_whole_body=True):
        body = model.model_validate_json(prefix + content[remainder_start:])
    last_elements = getattr(body, field_name)
    if not last_elements:
        raise InputError(
            f"the body is not valid JSON: no value follows the comma at byte {remainder_start:,}"
        )
    with _locate_errors(remainder_start, 0, field_name):
        elements = _get_field_adapter(model, field_name).validate_python(elements + last_elements)
    return body.model_copy(update={field_name: elements})


def make_json_response(content: object, status: int = 200) -> Response:
    """Return plain values, dataclasses and arrays as a JSON response."""
    serialized = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(serialized, status, media_type="application/json")


def _split_long_list(content: bytes) -> Iterator[tuple[str, int, int]]:
    """Split the first long list among an object's fields at its commas, and omit the last chunk.

    Yields the field's name and each chunk's start and end offsets. Syntax errors are left to the parser.
    """
    if len(content) <= _CHUNK_BYTES:
        return
    if b"\\" in content:
        # Without escape sequences, every quote starts or ends a string.
        content = content.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    field_match, has_split = None, False
    depth = offset = start = token_count = 0
    # No element within the limits has as many brackets as a chunk has bytes.
    while token_count < 2 * _CHUNK_BYTES:
        token = (_NEXT_BRACKET if depth > 2 else _NEXT_BRACKET_OR_COMMA).match(content, offset)
        if not token or (has_split and depth < 2):
            return
        offset, token_count = token.end(), token_count + 1
        if token[1] in b"]}":
            depth -= 1
        elif token[1] in b"[{":
            depth += 1
            if depth == 2:
                field_match, start = _LIST_FIELD_START.fullmatch(token[0]), offset
        elif depth == 2 and field_match and offset - start > _CHUNK_BYTES:
            yield field_match[1].decode(), start, offset - 1
            has_split, start, token_count = True, offset, 0


@cache
def _get_field_adapter(model: type[BaseModel], field_name: str) -> TypeAdapter[Any]:
    return TypeAdapter(model.model_fields[field_name].rebuild_annotation(), config=ConfigDict(strict=True))


@contextmanager
def _locate_errors(
    byte_offset: int, index_offset: int, field_name: str, is_whole_body: bool = False
) -> Iterator[None]:
    """Report a chunk's errors by their position in the whole body, from the offsets at which it starts."""
    try:
        yield
    except ValidationError as error:
        details: list[Any] = error.errors(include_url=False)
        for detail in details:
            if detail["type"] == "json_invalid":
                cause = detail["ctx"]["error"].partition(" at line")[0]
                raise InputError(f"the body is not valid JSON: {cause}, after byte {byte_offset:,}") from None
            path = [*detail["loc"]] if is_whole_body else [field_name, *detail["loc"]]
            if len(path) > 1 and path[0] == field_name and isinstance(path[1], int):
                path[1] += index_offset
            detail["loc"] = path
        raise convert_validation_errors(details) from None
