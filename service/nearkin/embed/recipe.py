"""A gallery's model and preprocessing, as users specify them and as the manifest records them."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from fractions import Fraction
from typing import Any, Literal

from nearkin.errors import DamagedError, InputError

DEFAULT_MODEL = "facebook/dinov2-small"
TEXT_MODEL_HINT = "to search by text, build the gallery with a model such as google/siglip-base-patch16-224"
MAX_SIDE = 4096

type Channels = tuple[float, ...]
"""One value each for red, green and blue."""


@dataclass(frozen=True)
class InputSize:
    """The size of the model's input, and how an image is fitted to it."""

    fit: Literal["crop", "stretch", "within"]
    height: int
    width: int

    @classmethod
    def parse(cls, text: str) -> InputSize:
        """Parse the value of `--image-size`."""
        match = re.fullmatch(r"max[:=]?(\d{1,9})|(\d{1,9})(?:[x×,](\d{1,9}))?", text.lower().replace(" ", ""))
        if not match or not all(1 <= int(side) <= MAX_SIDE for side in match.groups() if side):
            raise InputError(
                f"invalid --image-size {text!r}: expected 224 (a centre square), 256x128 (height x width) or "
                f"max:1024 (the longer side), with sides from 1 to {MAX_SIDE}"
            )
        max_side, height, width = match.groups()
        if max_side:
            return cls("within", int(max_side), int(max_side))
        if width:
            return cls("stretch", int(height), int(width))
        return cls("crop", int(height), int(height))

    def __str__(self) -> str:
        if self.fit == "stretch":
            return f"{self.height}x{self.width}"
        if self.fit == "within":
            return f"max:{self.height}"
        return str(self.height)


@dataclass(frozen=True)
class Recipe:
    """A model and its preprocessing. `Embedder` resolves the fields that are None."""

    model: str = DEFAULT_MODEL
    size: str | None = None
    """In the syntax of `--image-size`. None selects the model's resizing, which `revision` pins."""
    mean: Channels | None = None
    """For pixel values from 0 to 1."""
    std: Channels | None = None
    revision: str | None = None
    """The commit of a model from the hub, or the checksum of a local model."""
    own_output: bool = True
    """Use the model's projection, and average the patches of a model without a class token.

    False in galleries that version 0.1 built. Their vectors are the base model's pooled output or else its
    first token, and queries must match them.
    """
    text_encoder: bool | None = field(default=None, compare=False)
    """Whether the model also embeds text. None until the model has been loaded."""

    def to_json(self) -> dict[str, Any]:
        """Return the recipe as the manifest stores it."""
        values = asdict(self)
        for name in ("mean", "std"):
            values[name] = values[name] and list(values[name])
        return values

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Recipe:
        """Parse a recipe from a manifest."""
        unknown_keys = sorted(stored.keys() - {declared.name for declared in fields(cls)})
        if unknown_keys:
            raise DamagedError(
                f"the gallery records the embedding setting {unknown_keys[0]!r}, which this version does not "
                "support: upgrade nearkin, or rebuild the gallery"
            )
        values: dict[str, Any] = {"own_output": False} | stored
        for name in ("mean", "std"):
            if values.get(name):
                values[name] = tuple(values[name])
        return cls(**values)

    @classmethod
    def from_flags(cls, model: str | None, size: str | None, mean: str | None, std: str | None) -> Recipe:
        """Parse the values of `--model`, `--image-size`, `--mean` and `--std`."""
        means, stds = _parse_channels("--mean", mean), _parse_channels("--std", std)
        if stds and min(stds) <= 0:
            raise InputError(f"invalid --std {std!r}: pixels are divided by it, so give numbers above 0")
        if max((*(means or ()), *(stds or ()), 0)) > 1:
            if not (means and stds):
                raise InputError(
                    "values above 1 are for pixels from 0 to 255: give both --mean and --std on that scale"
                )
            means = tuple(value / 255 for value in means)
            stds = tuple(value / 255 for value in stds)
        if size is not None:
            size = str(InputSize.parse(size))
        return cls((model or "").strip() or DEFAULT_MODEL, size, means, stds)


def broadcast_channels(values: float | Sequence[float]) -> Channels:
    """Expand one value to three channels. Three values are returned as they are."""
    if not isinstance(values, Sequence):
        values = [values]
    return tuple(map(float, values)) * (3 // len(values))


def _parse_channels(flag: str, text: str | None) -> Channels | None:
    if text is None:
        return None
    try:
        values = [float(Fraction(token)) for token in re.split(r"[,;\s]+", text.strip("[]() "))]
    except ValueError, ArithmeticError:
        values = []
    if len(values) not in (1, 3):
        raise InputError(
            f"invalid {flag} {text!r}: expected one number, or three as R,G,B such as 0.485,0.456,0.406"
        )
    return broadcast_channels(values)
