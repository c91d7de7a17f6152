"""Multipart forms: their validation, their JSON and box fields, and saving their files."""

import re
import shutil
import tempfile
import unicodedata
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, File, Form, Request, UploadFile
from pydantic import BaseModel, GetJsonSchemaHandler, WithJsonSchema
from pydantic.json_schema import JsonSchemaValue
from starlette.types import Message, Receive

from nearkin import limits
from nearkin.embed.images import parse_box
from nearkin.errors import InputError, LimitError
from nearkin.server.error_responses import HttpError
from nearkin.server.http.json_bodies import parse_json
from nearkin.store.filesystem import translate_storage_errors

_FORM_MEDIA_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")
_MAX_FILE_NAME_BYTES = 200
_BOX_SCHEMA = {"type": "array", "items": {"type": "number"}, "minItems": 4, "maxItems": 4}

ImageFile = Annotated[UploadFile, File(description="An image file.")]
BoxField = Annotated[
    list[str] | None,
    WithJsonSchema(_BOX_SCHEMA),
    Form(description="The crop `x1,y1,x2,y2`, in pixels of the upright image."),
]
"""A box in one field, or one number in each of four fields, which is how generated clients send an array."""


@dataclass(frozen=True)
class JsonField:
    """Annotates a form field that holds JSON, so that its schema is that of `model`."""

    model: type[BaseModel]

    def __get_pydantic_json_schema__(self, _: object, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        return handler(self.model.__pydantic_core_schema__)


async def parse_json_field[Model: BaseModel](model: type[Model], value: UploadFile | str | None) -> Model:
    """Parse a `JsonField`. Some clients send it as text, and others as a file of type application/json."""
    if value is None or isinstance(value, str):
        return parse_json(model, value or "{}")
    if (value.size or 0) > limits.SEARCH_BODY_BYTES:
        raise LimitError(
            f"the JSON field has {value.size:,} bytes; the limit is {limits.SEARCH_BODY_BYTES:,}"
        )
    return parse_json(model, await value.read())


def parse_box_field(values: list[str] | None) -> list[float] | None:
    """Return the corners of a `BoxField`, or None if it is absent or blank."""
    text = ",".join(values or ())
    return parse_box(text) if text else None


def require_closing_boundary(receive: Receive) -> Receive:
    """Return a `receive` that rejects a form whose last part is truncated, which Starlette would drop."""
    tail = b""

    async def receive_chunk() -> Message:
        nonlocal tail
        message = await receive()
        tail = (tail + message.get("body", b"")[-64:])[-64:]
        if tail and "body" in message and not message.get("more_body") and not tail.rstrip().endswith(b"--"):
            raise HttpError(
                400, "invalid_input", "the multipart body lacks its closing boundary; send all of it"
            )
        return message

    return receive_chunk


async def validate_form_fields(request: Request, *known_names: str) -> None:
    """Reject a body that is not a form, or that has an unknown or repeated field."""
    media_type, names = request.headers.get("content-type", "").partition(";")[0], ", ".join(known_names)
    if media_type.strip().lower() not in _FORM_MEDIA_TYPES and await request.body():
        raise InputError(f"the body is {media_type or 'untyped':.60}; send multipart/form-data with {names}")
    form = await request.form()
    for name in form:
        if name not in known_names:
            raise InputError(f"{name!r:.60} is not a known field; the fields are {names}")
        if (value_count := len(form.getlist(name))) > 1 and name != "box":
            raise InputError(f"the field {name} is given {value_count} times; {_get_repetition_hint(name)}")


def _get_repetition_hint(field_name: str) -> str:
    match field_name:
        case "image":
            return (
                "send one image. To search with several views of one object, get the vector of each from "
                "POST /embed, and send those to POST /search as `vectors`"
            )
        case "queries":
            return "send one file with the vectors of all queries. POST /embed returns the vector of an image"
        case "truth":
            return "send one file, or a directory of ground-truth files as one zip or tar file"
        case _:
            return "send it once"


async def _create_upload_directory() -> AsyncIterator[Path]:
    with tempfile.TemporaryDirectory(prefix="nearkin-") as directory:
        yield Path(directory)


UploadDirectory = Annotated[Path, Depends(_create_upload_directory)]
"""A temporary directory, which is removed after the response has been sent."""


def save_upload(upload: UploadFile, directory: Path) -> Path:
    """Save `upload` in the new `directory` under its own name, which gives its format and shows in errors."""
    name = unicodedata.normalize("NFC", re.split(r"[/\\]", upload.filename or "")[-1])
    name = "".join(filter(str.isprintable, name))
    name = name.encode()[-_MAX_FILE_NAME_BYTES:].decode(errors="ignore").lstrip(". ")
    path = directory / (name or directory.name)
    with translate_storage_errors(directory):
        directory.mkdir()
        with path.open("wb") as file:
            shutil.copyfileobj(upload.file, file)
    return path
