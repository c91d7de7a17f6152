"""Reading the metadata field that holds each item's identity."""

from dataclasses import dataclass

import numpy as np

from nearkin.core import UNKNOWN_LABELS, Rows
from nearkin.errors import InputError
from nearkin.gallery.catalogue.codes import NO_VALUE, FieldCodes
from nearkin.gallery.snapshot import Snapshot

DEFAULT_FIELDS = ("identity", "label")
_UNKNOWN_VALUES: set[str | int] = {
    "",
    -1,
    "-1",
    *(case(name) for name in UNKNOWN_LABELS for case in (str, str.title, str.upper)),
}


@dataclass(frozen=True)
class FieldLabels:
    """One field's values, numbered."""

    field: str
    codes: Rows
    """For each row, its value's number, or −1 if it has no value, an unknown one or a list of several."""
    values: FieldCodes


def read_labels(snapshot: Snapshot, by: str | None) -> FieldLabels | None:
    """Read the field `by`, or else the default field that the live items use, if there is one.

    That is `identity` if every item with a `label` has one too. If only some do, either field could be
    meant, and one write would decide which, so this raises `InputError`.
    """
    if by is not None:
        return read_field_labels(snapshot, by)
    present = [
        read_field_labels(snapshot, field) for field in DEFAULT_FIELDS if snapshot.catalogue.has_field(field)
    ]
    in_use = [labels for labels in present if np.any(labels.codes[snapshot.live_rows] != NO_VALUE)]
    if len(in_use) > 1:
        identities, labels = in_use
        has_only_label = (identities.values.codes == NO_VALUE) & (labels.codes != NO_VALUE)
        if item_count := np.count_nonzero(has_only_label[snapshot.live_rows]):
            raise InputError(
                f"the identity field is ambiguous: some items have `identity`, and {item_count:,} items have "
                "only `label`; name the field to use in `by`"
            )
    return next(iter(in_use or present), None)


def read_field_labels(snapshot: Snapshot, field: str) -> FieldLabels:
    """Number the values of `field`, or raise `InputError` if no item has it."""
    snapshot.catalogue.validate_field(field)
    values = snapshot.catalogue.get_field_codes(field)
    codes = values.codes.copy()
    codes[list(values.multi_value_codes)] = NO_VALUE
    unknown_codes = [code for code in map(values.get_code, _UNKNOWN_VALUES) if code is not None]
    if unknown_codes:
        codes[np.isin(codes, unknown_codes)] = NO_VALUE
    return FieldLabels(field, codes, values)
