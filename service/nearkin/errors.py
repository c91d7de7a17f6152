"""Errors that users can cause or fix. Each message states the input, what was expected and what to do."""

import copyreg
import importlib
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any


class NearkinError(Exception):
    """Base of every error whose one-line message is meant for the user."""

    code = "error"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without calling `__init__`, whose parameters differ from `args` in some subclasses."""
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]


class InputError(NearkinError, ValueError):
    """A file, vector or option is invalid."""

    code = "invalid_input"


class LimitError(InputError):
    """Input exceeds one of the limits in `nearkin.limits`."""

    code = "too_large"


class NotFoundError(NearkinError, LookupError):
    """An id, gallery or file does not exist."""

    code = "not_found"


class ReadOnlyError(NearkinError):
    """The gallery does not accept writes."""

    code = "read_only"


class ConflictError(NearkinError):
    """A name is taken, or a gallery is still in use."""

    code = "conflict"


class AccessError(NearkinError):
    """A server requires an API key, or one with more permissions."""

    code = "unauthorised"


class DamagedError(NearkinError):
    """A stored file is corrupt."""

    code = "damaged"


class UnavailableError(NearkinError):
    """The same request may succeed later."""

    code = "unavailable"


class NoSpaceError(NearkinError):
    """The job does not fit on the disk or in memory."""

    code = "no_space"


class MissingExtraError(NearkinError):
    """An optional dependency is not installed."""

    code = "missing_extra"


def convert_validation_error(
    details: Mapping[str, Any], owner: str, kind: str, valid_names: Iterable[str]
) -> InputError:
    """Convert one entry of pydantic's `ValidationError.errors()` into an error about a keyword argument.

    Args:
        details: The entry.
        owner: What takes the keywords, such as "a search".
        kind: What the keywords are called, such as "option".
        valid_names: The keywords that `owner` takes.
    """
    name = str(details["loc"][0]).rstrip("_")
    if details["type"] == "extra_forbidden":
        names = ", ".join(valid_name.rstrip("_") for valid_name in valid_names)
        return InputError(f"{owner} has no {kind} {name!r:.60}; it has {names}")
    hint = details["msg"].replace("Input", "it")
    if details["type"] in ("less_than", "less_than_equal", "too_long"):
        return LimitError(f"{name} is {details['input']!r:.60}, which is past its limit; {hint}")
    return InputError(f"{name} is {details['input']!r:.60}; {hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module.partition('.')[0]}, which is not installed: "
            f"run `pip install '.[{extra}]'` in a clone of nearkin"
        ) from error
