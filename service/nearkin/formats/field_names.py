"""The conventional names of arrays and columns, and the normal forms of names and ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

type Side = Literal["gallery", "queries"]
type Role = Literal["vectors", "ids", "label", "identity", "camera", "document", "uri", "metadata"]

_SIDE_PATTERNS: dict[Side, str] = {
    "gallery": "gallery|database|db|base|index|train|corpus|references?|refs?|g|b|",
    "queries": "query|queries|test|q",
}
_ROLE_PATTERNS: dict[Role, str] = {
    "vectors": "(?:image|img|face|global)?"
    "(?:vector|vec|embedding|embed|emb|encoding|feature|feat|descriptor|desc)s?|values|data|x|f|",
    "ids": "ids?|imlist|keys?|(?:image|img|file|item)(?:ids?|names?|paths?)|names?|paths?|files?|fnames?",
    "label": "labels?|class|classes|targets?|y|(?<=[gq])l",
    "identity": "identity|identities|pids?",
    "camera": "cameras?|cams?|camids?|(?<=[gq])c",
    "document": "documents",
    "uri": "uris",
    "metadata": "metadatas?|payloads?",
}
_METRICS = {
    **dict.fromkeys(("cosine", "angular", "normalized"), "cosine"),
    **dict.fromkeys(("l2", "euclidean", "euclid"), "l2"),
    **dict.fromkeys(("ip", "dot", "innerproduct"), "ip"),
}
ID_COLUMNS = (
    *("id", "ids", "imageid", "imgid", "itemid", "key", "filename", "file", "filepath", "path"),
    *("imagepath", "imagename", "imgpath", "imgname", "image", "img", "name"),
)
"""The conventional names of an id column, normalised, in order of preference."""

FILENAME_PATTERN = r".+?\.(?:jpe?g|png|webp|bmp|gif|tiff?|hei[cf]|avif|p[pg]m|npy|mp4)"

_SPLIT_COLUMNS = ("isquery", "isgallery", "split", "evaluationstatus", "tracklet", "trackletid")
_ROW_INDEX = re.compile(r"|index|unnamed: 0|__index_level_0__", re.I)
_INTEGER_ID = re.compile(r"([0-9]++)(\.0)?")
_FOREIGN_KEY = re.compile(r"[\W_](id|ID|Id)$|[a-z]I[dD]$|^(sku|SKU)$")
_NUMBERED_NAME = re.compile(r"(\D*)(\d{1,9})\W?")


def normalize_name(name: str) -> str:
    """Drop a name's letter case and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def normalize_id(id: str) -> str:
    """Return the form of an id that survives a spreadsheet or another operating system.

    007, 7 and 7.0 become equal, as do both kinds of slash and both Unicode forms of an accent.
    """
    if id[:1].isdigit() and (match := _INTEGER_ID.fullmatch(id)):
        return match[1].lstrip("0") or "0"
    return unicodedata.normalize("NFC", id).replace("\xa0", " ").replace("\\", "/").strip().removeprefix("./")


def normalize_metric(name: str) -> str:
    """Translate another program's name for a metric into ours. An unsupported one stays as it is."""
    return _METRICS.get(normalize_name(name), name)


def classify_name(name: str) -> tuple[Side, Role] | None:
    """Return the side and role of a name such as `X`, `query_f` or `g_pids`. Its group may give the side."""
    parts = name.split("/")
    for text in (normalize_name("".join(parts[-2:])), normalize_name(parts[-1])):
        for side, sides in _SIDE_PATTERNS.items():
            for role, roles in _ROLE_PATTERNS.items():
                if text and re.fullmatch(f"(?:{sides})(?:{roles})|(?:{roles})(?:{sides})", text):
                    return side, role
    return None


def get_role(name: str) -> Role | None:
    """Return the role of a name, on either side."""
    classification = classify_name(name)
    return classification and classification[1]


def is_row_index(name: str) -> bool:
    """Return whether this is a name that pandas or R gives to the column of row labels."""
    return bool(_ROW_INDEX.fullmatch(name))


def list_id_columns(names: Iterable[str]) -> list[str]:
    """List the columns with a conventional id name, best first, or else the column of row labels."""
    names = list(names)
    by_normal_form = {normalize_name(name): name for name in reversed(names)}
    id_columns = [by_normal_form[name] for name in ID_COLUMNS if name in by_normal_form]
    return id_columns or list(filter(is_row_index, names))[:1]


def list_series_columns(names: Sequence[str], numeric_names: Collection[str]) -> list[str]:
    """List the columns that belong to a numbered series of numbers (`f0`, `f1`, ...), in its order."""
    matches = filter(None, map(_NUMBERED_NAME.fullmatch, filter(lambda name: not is_row_index(name), names)))
    numbered = {match[0]: (match[1].lower(), int(match[2])) for match in matches}
    stem_counts = Counter(stem for name, (stem, _) in numbered.items() if name in numeric_names)
    stem_order = {stem: index for index, stem in enumerate(stem_counts)}
    sort_keys = {
        name: (stem_order[stem], number) for name, (stem, number) in numbered.items() if stem_counts[stem] > 1
    }
    return sorted(sort_keys, key=sort_keys.__getitem__)


def may_be_dimension(name: str) -> bool:
    """Return whether a numeric column may be a dimension: it is no id, label, camera or split."""
    if (
        is_row_index(name)
        or _FOREIGN_KEY.search(name)
        or normalize_name(name) in (*_SPLIT_COLUMNS, *ID_COLUMNS)
    ):
        return False
    # In a table, y is more likely a coordinate than a label.
    return len(name) == 1 or get_role(name) in (None, "vectors")
