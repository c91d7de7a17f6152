"""The options that say how to read ground truth, for the command line, Python and HTTP alike."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from nearkin.errors import InputError
from nearkin.models.base import RequestModel


def _create_option(description: str) -> Any:
    return Field(None, description=description)


class TruthOptions(RequestModel):
    """What the user states about the ground truth. Each is needed only where the files leave it open."""

    protocol: str | None = _create_option(
        "revisited, classic, landmarks, reid, market, single_shot, labels, places, copy_detection, trec, knn "
        "or open_set. Default: from the truth."
    )
    id_column: str | None = _create_option(
        "The column with the ids. Default: the one that matches the gallery."
    )
    label_column: str | None = _create_option("The column or metadata field with the labels or identities.")
    camera_column: str | None = _create_option("The column or metadata field with the cameras.")
    split_column: str | None = _create_option("The column or metadata field that names each item's split.")
    query_split: str | None = _create_option("The splits whose items are the queries, with commas, or `all`.")
    gallery_split: str | None = _create_option("The splits whose items are ranked, with commas, or `all`.")
    no_label: str | None = _create_option(
        "The values that mean no label, with commas, in place of `unknown` and the like. May be empty."
    )
    similar_labels: Literal["same", "different"] | None = _create_option(
        "Whether labels such as Cat and cat, or 7 and 7.0, are one."
    )
    unlisted: Literal["distractors", "ignore"] | None = _create_option(
        "Whether gallery items that the ground truth does not list are wrong hits, or take no part."
    )
    missing: Literal["count", "ignore"] | None = _create_option(
        "Whether positives that the gallery lacks count as never found, or take no part."
    )
    count_from: int | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The number of the first row, in a rank matrix or else in the truth.",
    )
    views_by: str | None = _create_option(
        "Queries that share these columns, such as `tracklet` or `identity,camera`, are views of one query."
    )

    @property
    def names_splits(self) -> bool:
        """Whether any option names a split or the column of splits."""
        return bool(self.split_column or self.query_split or self.gallery_split)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Validate the `keywords` of a Python call. Raise `InputError` for an invalid one."""
        try:
            return cls(**keywords)
        except ValidationError as error:
            first = error.errors()[0]
            name = first["loc"][0]
            if name not in cls.model_fields:
                known = ", ".join(cls.model_fields)
                raise InputError(f"there is no option {name!r}; there are {known}") from None
            raise InputError(f"{name} is {first['input']!r:.80}: {first['msg'].lower()}") from None


def split_commas(text: str | None) -> list[str]:
    """Split an option's value at its commas."""
    return [part.strip() for part in (text or "").split(",") if part.strip()]
