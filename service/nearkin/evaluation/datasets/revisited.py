"""The `gnd` structure of Revisited Oxford and Paris (Radenović et al., CVPR 2018).

The same authors publish Oxford5k, Paris6k and Holidays in it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nearkin import limits
from nearkin.core import Doubles
from nearkin.errors import InputError, LimitError
from nearkin.evaluation.dataset_reader import DatasetReader, InputFile
from nearkin.evaluation.ground_truth import Box, GroundTruth, Judgments
from nearkin.evaluation.id_resolution import ABSENT, IdResolver, validate_unique_ids
from nearkin.evaluation.metrics import Integers, compute_offsets
from nearkin.evaluation.protocols import EASY, HARD, JUNK, ProtocolName
from nearkin.formats.file_validation import format_names

GRADES = {"good": EASY, "ok": EASY, "easy": EASY, "hard": HARD, "junk": JUNK}
"""An item in two lists of one query takes the later grade: as in the Oxford scorer, junk has precedence."""

# A pickle can refer to one long list many times, so its size does not bound the work.
_MAX_JUDGMENTS = limits.UNPACKED_BYTES // 64
_FORMAT_HINT = "give `gnd`: one entry for each query, with the lists easy, hard and junk, or ok and junk"
_LANDMARKS = (
    "all_souls ashmolean balliol bodleian christ_church cornmarket hertford keble magdalen pitt_rivers "
    "radcliffe_camera",
    "defense eiffel invalides louvre moulinrouge museedorsay notredame pantheon pompidou sacrecoeur triomphe",
)
"""Of Oxford5k and Paris6k, in the order of `qimlist`. Each has five queries."""


class Revisited(DatasetReader):
    """`gnd` has each query's graded lists. `imlist` names the gallery's images and `qimlist` the queries'."""

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read `gnd` alone, with its image lists, or as a mapping from query ids. MATLAB counts from 1."""
        document, suffix = file.document, file.path.suffix.lower()
        fields = _get_fields(document)
        values, query_ids = (
            ([*document.values()], [*document])
            if isinstance(document, Mapping)
            else (_to_list(document), None)
        )
        if values and "gnd" not in fields:
            lists = {
                key for key, value in _get_fields(values[0]).items() if isinstance(value, list | np.ndarray)
            }
            if not lists.isdisjoint(GRADES):
                fields = {"gnd": values, "qimlist": query_ids}
            elif query_ids and all(isinstance(value, list) for value in values) and not file.is_tabular:
                fields = {"gnd": [{"ok": value} for value in values], "qimlist": query_ids}
        if "gnd" in fields:
            count_from = file.options.count_from
            return _parse_gnd(fields, file.name, int(suffix == ".mat") if count_from is None else count_from)
        if suffix in (".pkl", ".pickle", ".mat"):
            content = format_names(fields) if fields else f"a {type(document).__name__}"
            raise InputError(f"{file.name} is not ground truth: it holds {content}; {_FORMAT_HINT}")
        return None


def parse_box(value: object, subject: str) -> Box | None:
    """Parse four numbers. Return None for an empty `value`."""
    numbers = _parse_numbers(_to_list(value), f"the box of {subject}")
    if numbers.size not in (0, 4) or not np.isfinite(numbers).all():
        raise InputError(f"the box of {subject} is not four finite numbers; give left, top, right and bottom")
    return tuple(numbers.tolist()) or None


def _parse_gnd(fields: Mapping[str, object], source: str, count_from: int) -> GroundTruth:
    entries = [*map(_get_fields, _to_list(fields["gnd"]))]
    kinds = {kind for entry in entries for kind in GRADES if kind in entry}
    if not kinds - {"junk"}:
        raise InputError(f"the queries of {source} list no positives; {_FORMAT_HINT}")
    imlist, qimlist = (_parse_names(fields.get(key), f"{key} of {source}") for key in ("imlist", "qimlist"))
    validate_unique_ids(imlist, f"imlist of {source}")
    if qimlist and len(qimlist) != len(entries):
        raise InputError(
            f"{source} has {len(qimlist)} names in qimlist and {len(entries)} in gnd; give one for each query"
        )
    ids, sizes, items, grades = _parse_lists(entries, source, count_from, imlist)

    positions, image_items, qidx = None, None, _to_list(fields.get("qidx"))
    if len(qidx) == len(entries) and (imlist or not ids):
        image_items = _parse_positions(qidx, f"qidx of {source}", count_from, imlist)
    elif imlist and qimlist:
        # The query images of the revisited sets are not in imlist, though they lie in the same directory.
        names = [*dict.fromkeys(qimlist)]
        rows = IdResolver.from_ids(imlist, f"imlist of {source}").find_names(names)
        ids += [name for name, row in zip(names, rows, strict=True) if row == ABSENT]
        rows[rows == ABSENT] = np.arange(len(imlist), len(ids))
        image_items = rows[IdResolver.from_ids(names, "qimlist").find_exact(qimlist)].astype(np.int64)
    if imlist:
        positions = np.pad(np.arange(len(imlist)), (0, len(ids) - len(imlist)), constant_values=ABSENT)
    elif not ids:
        positions = np.unique(items if image_items is None else np.append(items, image_items))
        items = np.searchsorted(positions, items)
        image_items = None if image_items is None else np.searchsorted(positions, image_items)

    protocol: ProtocolName = "revisited" if kinds & {"easy", "hard"} else "classic"
    boxes = [parse_box(entry.get("bbx"), f"query {index} of {source}") for index, entry in enumerate(entries)]
    judgments = Judgments(
        compute_offsets(sizes),
        items,
        grades,
        qimlist or None,
        _list_topics(qimlist),
        None,
        image_items,
        boxes,
    )
    junk = None if positions is None else positions == ABSENT
    return GroundTruth(
        source, protocol, {"id": ids} if ids else {}, positions, junk=junk, judgments=judgments
    )


def _parse_lists(
    entries: list[dict[str, object]], source: str, count_from: int, imlist: list[str]
) -> tuple[list[str], list[int], Integers, Integers]:
    """Return the ids, each query's list size, items and grades. Without ids, items are positions."""
    rows = {name: row for row, name in enumerate(imlist)}
    items, grades, judgment_count, has_positions = [], [], 0, False
    for query, entry in enumerate(entries):
        parts = []
        for kind in GRADES:
            values = _to_list(entry.get(kind))
            judgment_count += len(values)
            if judgment_count > _MAX_JUDGMENTS:
                raise LimitError(
                    f"{source} has more than the limit of {_MAX_JUDGMENTS:,} judgments; split it"
                )
            if all(isinstance(value, str) for value in values):
                parts.append(np.array([rows.setdefault(name, len(rows)) for name in values], np.int64))
            else:
                parts.append(
                    _parse_positions(values, f"`{kind}` of query {query} of {source}", count_from, imlist)
                )
                has_positions = True
        distinct_items, last_indexes = np.unique(np.concatenate(parts)[::-1], return_index=True)
        items.append(distinct_items)
        grades.append(np.repeat([*GRADES.values()], [*map(len, parts)])[::-1][last_indexes])
    if not imlist and rows and has_positions:
        raise InputError(f"{source} lists both names and positions; use one kind, or add imlist")
    if imlist and len(rows) > len(imlist):
        raise InputError(f"{source} lists {list(rows)[-1]!r}, which is not in its imlist; add it there")
    return list(rows), [*map(len, items)], np.concatenate(items), np.concatenate(grades)


def _list_topics(qimlist: list[str]) -> list[str] | None:
    """List the queries' names in the text ground truth, such as all_souls_1, if `qimlist` is theirs."""
    for landmarks in _LANDMARKS:
        topics = [(landmark, number) for landmark in landmarks.split() for number in range(1, 6)]
        match_count = sum(landmark in name for (landmark, _), name in zip(topics, qimlist, strict=False))
        if len(qimlist) == len(topics) < 2 * match_count:
            return [f"{landmark}_{number}" for landmark, number in topics]
    return None


def _get_fields(value: object) -> dict[str, object]:
    """Return a mapping with lowercase text keys, or an empty one if `value` is no mapping."""
    return {str(_decode(key)).lower(): value[key] for key in value} if isinstance(value, Mapping) else {}


def _decode(value: object) -> object:
    """Python 2 pickled text as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _to_list(value: object) -> list[Any]:
    """MATLAB distinguishes neither a scalar from a list of one, nor a list from a matrix of one row."""
    if isinstance(value, np.ndarray):
        return list(value.ravel().tolist())
    if isinstance(value, list | tuple | set | frozenset):
        return value if isinstance(value, list) else list(value)
    return [] if value is None else [value]


def _parse_names(value: object, subject: str) -> list[str]:
    names = [*map(_decode, _to_list(value))]
    for name in names:
        if not isinstance(name, str | int) or (isinstance(name, str) and len(name) > limits.ID_LENGTH):
            raise InputError(
                f"{subject} holds a {type(name).__name__} that is no name; give the images' names"
            )
    return [str(name).strip() for name in names]


def _parse_numbers(values: list[Any], subject: str) -> Doubles:
    if all(issubclass(kind, int | float | str | np.integer | np.floating) for kind in set(map(type, values))):
        with suppress(ValueError, OverflowError):
            return np.array(values, np.float64)
    raise InputError(f"{subject} holds something other than numbers; give a flat list of them")


def _parse_positions(values: list[Any], subject: str, count_from: int, imlist: list[str]) -> Integers:
    numbers = _parse_numbers(values, subject)
    last = count_from - 1 + (len(imlist) or np.iinfo(np.int32).max)
    is_valid = (numbers >= count_from) & (numbers <= last) & (numbers == np.floor(numbers))
    if not is_valid.all():
        raise InputError(
            f"{subject} holds {numbers[~is_valid][0]:.12g}; its positions are whole numbers "
            f"from {count_from} to {last}, unless --count-from says otherwise"
        )
    return numbers.astype(np.int64) - count_from
