"""`Rerank`, the re-ranking settings that a caller requests, and their merging with a gallery's defaults."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from nearkin import limits
from nearkin.errors import InputError, convert_validation_error
from nearkin.rerank.method import Method, Settings
from nearkin.rerank.methods import METHODS
from nearkin.rerank.methods.k_reciprocal import EXPANSION_SETTINGS, KReciprocal
from nearkin.rerank.methods.whole_gallery import GalleryMethod

_PAPER_SETTINGS = KReciprocal.get_defaults().keys()
_SHARED_SETTINGS = GalleryMethod.get_defaults().keys() - EXPANSION_SETTINGS
"""Defaults that apply to every method. A pool size or an expansion applies only to the tuned method."""


def _declare_optional_fields() -> dict[str, Any]:
    """Declare the settings of all methods as optional fields."""
    names = Literal[tuple(METHODS)]  # type: ignore[valid-type]
    fields: dict[str, Any] = {"method": (names | None, Field(None, description="The re-ranking method."))}
    for method in METHODS.values():
        for name, field in method.model_fields.items():
            annotation = Annotated[field.annotation, *field.metadata, None]  # type: ignore[name-defined]
            optional_field = Field(None, alias=field.alias, title=field.title, description=field.description)
            fields[name] = annotation | None, optional_field
    # This step follows any method, so it belongs to none of them.
    description = "Verify this many first hits by local features. Default: 200 for an image, otherwise 0."
    fields["geometric"] = int | None, Field(None, ge=0, le=limits.POOL, description=description)
    return fields


def _describe_methods(schema: dict[str, Any]) -> None:
    """Add to the JSON schema which method has which settings, for clients such as the web page."""
    schema["x-methods"] = {
        name: {
            "title": method.title or name,
            "description": (method.__doc__ or "").partition("\n")[0],
            "settings": list(method.get_defaults()),
            "optional": method.get_optional_steps(),
            "stored": list(method.stored_settings),
            "reranks": method.reranks,
            "evaluation_only": method.needs_all_queries,
        }
        for name, method in METHODS.items()
    }


if TYPE_CHECKING:

    class _Fields(BaseModel):
        method: str | None
        geometric: int | None

else:
    _Fields = create_model("_Fields", **_declare_optional_fields())


class RerankBody(_Fields):
    """A re-ranking method and some of its settings. Omitted settings come from the gallery's defaults."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", json_schema_extra=_describe_methods)


class Rerank(RerankBody):
    """A re-ranking method and some of its settings, as keywords: `Rerank("pool", k1=10, lambda_=0.5)`."""

    model_config = ConfigDict(validate_by_name=True)

    def __init__(self, method: str | None = None, **settings: Any) -> None:
        for name, value in settings.items():
            if isinstance(value, np.generic):
                settings[name] = value.item()
        try:
            super().__init__(method=method, **settings)
        except ValidationError as error:
            raise convert_validation_error(
                error.errors()[0], "rerank", "setting", Rerank.model_fields
            ) from None

    @classmethod
    def parse(cls, value: RerankLike) -> Rerank:
        """Read settings from a method's name, a mapping with the keys of the JSON form, or a method."""
        if isinstance(value, Rerank):
            return value
        if isinstance(value, RerankBody):
            return cls(**dict(value))
        if value is None or isinstance(value, str):
            return _parse_method_name(value)
        if isinstance(value, Method):
            return cls(**value.get_optional_steps() | value.to_json())
        if not isinstance(value, Mapping):
            raise InputError(f"rerank is {value!r:.60}; give a method's name or a mapping of settings")
        return cls(**{str(name): setting for name, setting in value.items()})

    def to_json(self) -> dict[str, Any]:
        """Return the settings that are set, under their JSON names."""
        return self.model_dump(by_alias=True, exclude_none=True)

    def with_fallback(self, other: Settings) -> Self:
        """Return these settings, and those of `other` that they omit."""
        return type(self)(**{**other, **self.to_json()})


_parse_method_name = lru_cache(maxsize=32)(Rerank)
type RerankLike = RerankBody | Method | Settings | str | None


def split_geometric[Body: RerankBody](rerank: Body | None) -> tuple[Body | None, int]:
    """Return `rerank` without `geometric`, for `resolve_method`, and the number of hits to verify."""
    if rerank is None or rerank.geometric is None:
        return rerank, 0
    return rerank.model_copy(update={"geometric": None}), rerank.geometric


def resolve_method(rerank: Rerank, defaults: Settings) -> Method:
    """Return the method that `rerank` requests, with the gallery's `defaults` for omitted settings."""
    if rerank.geometric is not None:
        raise InputError("geometric applies only to a search or an evaluation of a gallery; omit it")
    requested = rerank.to_json()
    settings = _complete_settings(requested, defaults)
    method = METHODS[settings["method"]]
    _validate_steps(requested, method)
    return method.from_settings(settings)


def validate_default_method(method: Method) -> None:
    """Raise `InputError` if `method` cannot answer a single search."""
    if method.needs_all_queries:
        raise InputError(f"{method.name} needs all queries at once, so it cannot be a gallery's default")


def merge_defaults(requested: Settings, defaults: Settings) -> dict[str, Any]:
    """Return a gallery's defaults updated with `requested`.

    They always contain the settings of `gallery`, whose encoding is stored whichever method is the default.
    """
    settings = _complete_settings(requested, defaults)
    encoded = GalleryMethod.from_settings(
        {name: settings[name] for name in settings if name in _SHARED_SETTINGS}
    )
    return encoded.to_json() | METHODS[settings["method"]].from_settings(settings).to_json()


def inherit_defaults(method: str, defaults: Settings) -> dict[str, Any]:
    """Return those of a gallery's `defaults` that apply to `method`."""
    if method == defaults["method"]:
        return dict(defaults)
    return {name: value for name, value in defaults.items() if name in _SHARED_SETTINGS} | {"method": method}


def _complete_settings(requested: Settings, defaults: Settings) -> dict[str, Any]:
    method = requested.get("method", defaults["method"])
    if "method" not in requested and requested and not METHODS[method].reranks:
        method = GalleryMethod.name
    settings = inherit_defaults(method, defaults)
    # All three of the paper's settings request the paper's steps.
    if requested.keys() >= _PAPER_SETTINGS:
        settings |= METHODS[method].get_optional_steps()
    return settings | dict(requested)


def _validate_steps(requested: Settings, method: type[Method]) -> None:
    """Raise `InputError` if `requested` enables a step that `method` does not have."""
    for name in requested.keys() - method.get_defaults().keys() - {"method"}:
        owners = [other for other in METHODS.values() if name in other.get_optional_steps()]
        if owners and requested[name] != owners[0].get_optional_steps()[name]:
            raise InputError(
                f"{name} belongs to {' and '.join(owner.name for owner in owners)}, and the method is "
                f"{method.name}; omit one of them"
            )
