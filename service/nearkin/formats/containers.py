"""The rule that finds the gallery, the queries, their ids and their layout among a file's named arrays."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nearkin.core import Layout
from nearkin.errors import InputError
from nearkin.formats.arrays import LazyArray, load_array
from nearkin.formats.field_names import (
    FILENAME_PATTERN,
    Role,
    Side,
    classify_name,
    normalize_metric,
    normalize_name,
)
from nearkin.formats.file_validation import format_names, truncate_text
from nearkin.formats.json_files import parse_json
from nearkin.formats.record_files import find_column
from nearkin.formats.vector_file import (
    VectorFile,
    build_metadata,
    mark_verbatim,
    to_id,
    to_ids,
    to_json_value,
)

_MATLAB_LAYOUTS: dict[str, Layout] = {"X": "columns", "Q": "columns", "gallery_f": "rows", "query_f": "rows"}
_FIELD_ROLES: tuple[Role, ...] = ("label", "identity", "camera", "document", "uri")
_NEIGHBORS = "neighbors"
_GALLERY_WORDS = re.compile("gallery|database|corpus|^(db|base|ref)")
_PERSON_NAMES = re.compile("(gallery|query|train|test|g|q)?names?")
_FILENAME = re.compile(FILENAME_PATTERN, re.I)


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows about the vectors that it requests."""

    layout: Layout | None = None
    id_count: int | None = None
    dimension: int | None = None
    id_column: str | None = None


class Container:
    """The named arrays of one file."""

    def __init__(self, path: Path, arrays: Mapping[str, object], is_matlab: bool = False) -> None:
        self.path, self.is_matlab = path, is_matlab
        self.arrays: dict[str, Any] = dict(_flatten_groups(arrays))
        self.roles = {name: classify_name(name) for name in self.arrays}
        # A training set is the gallery only where the file names no other. DISC21 has both.
        gallery_names = map(normalize_name, self._list_names("gallery", "vectors"))
        if any(map(_GALLERY_WORDS.search, gallery_names)):
            self.roles = {name: role for name, role in self.roles.items() if "train" not in name.lower()}

    def read_gallery(self, options: ReadOptions) -> VectorFile:
        """Read the gallery with its queries. A file that holds only queries gives those."""
        gallery_name, query_name = self._find_gallery_matrix(), self._find_query_matrix()
        if gallery_name is None:
            return self.read_queries(options)
        gallery = self._read_side(gallery_name, "gallery", options, query_name)
        if query_name is None:
            return self._attach_neighbors(gallery)
        dimension = gallery.vectors.shape[1]
        queries = self._read_side(
            query_name, "queries", ReadOptions(options.layout, None, dimension), gallery_name
        )
        if queries.vectors.shape[1] != dimension:
            raise InputError(
                f"{self.path.name}: {self._describe_array(gallery_name)} and "
                f"{self._describe_array(query_name)} differ in dimension; check them, and --layout"
            )
        return replace(gallery, queries=self._attach_neighbors(queries))

    def read_queries(self, options: ReadOptions) -> VectorFile:
        """Read the queries, or else the only vectors of the file."""
        name = self._find_query_matrix()
        if name is not None:
            gallery_name = None
            with suppress(InputError):
                gallery_name = self._find_gallery_matrix()
            return self._attach_neighbors(self._read_side(name, "queries", options, gallery_name))
        name = self._find_gallery_matrix()
        if name is None:
            raise InputError(
                f"{self.path.name} has no matrix of real numbers; it holds {self._describe_file()}"
            )
        return self._attach_neighbors(self._read_side(name, "gallery", options, None))

    def read_matrix(self, names: Sequence[str]) -> np.ndarray:
        """Read the first of `names` that the file has, or else its only matrix, without transposing it."""
        numeric_names = [name for name, value in self.arrays.items() if _is_numeric(value) and value.shape]
        candidates = (
            [name for name in names if name in numeric_names][:1]
            or [name for name in numeric_names if len(self.arrays[name].shape) == 2]
            or numeric_names
        )
        if len(candidates) != 1:
            raise InputError(
                f"{self.path.name} holds {self._describe_file()}; name the matrix {' or '.join(names)}"
            )
        return np.atleast_2d(load_array(self.arrays[candidates[0]]))

    def _attach_neighbors(self, queries: VectorFile) -> VectorFile:
        neighbors = self.arrays.get(_NEIGHBORS)
        if neighbors is None or not _is_numeric(neighbors) or neighbors.dtype.kind == "f":
            return queries
        if neighbors.shape[:-1] != (len(queries.vectors),):
            return queries
        return replace(queries, neighbors=load_array(neighbors))

    def _read_metric(self) -> str | None:
        """Read the metric that the file states, as ann-benchmarks does under `distance`."""
        for name in ("metric", "distance"):
            value = self.arrays.get(name)
            if isinstance(value, str) or (getattr(value, "shape", None) == () and not _is_numeric(value)):
                return normalize_metric(to_id(*self._read_column(name) or [""])) or None
        return None

    def _list_names(self, side: Side, role: Role) -> list[str]:
        return [name for name, classification in self.roles.items() if classification == (side, role)]

    def _list_unclassified_names(self) -> list[str]:
        return [name for name, role in self.roles.items() if role is None and name != _NEIGHBORS]

    def _find_query_matrix(self) -> str | None:
        return self._select_matrix(self._list_names("queries", "vectors"), "queries")

    def _find_gallery_matrix(self) -> str | None:
        """Find the matrix with a conventional name, or else the only one with any other name."""
        other_names = self._list_unclassified_names()
        name = self._select_matrix(self._list_names("gallery", "vectors") + other_names, "gallery")
        # A stray 1-D array beside the queries is not a gallery.
        if name in other_names and _count_axes(self.arrays[name]) < 2 and self._find_query_matrix():
            return None
        return name

    def _select_matrix(self, names: list[str], side: Side) -> str | None:
        """Select the best of `names`: a matrix before a single vector, then a conventional name."""
        scores = {
            name: (_count_axes(self.arrays[name]) == 2, self.roles[name] is not None)
            for name in names
            if _is_numeric(self.arrays[name])
            and (self.roles[name] or 1 <= _count_axes(self.arrays[name]) <= 2)
        }
        best_score = max(scores.values(), default=None)
        best_names = [name for name, score in scores.items() if score == best_score]
        if len(best_names) > 1:
            raise InputError(
                f"{self.path.name} holds {self._describe_file()}, and more than one could be the {side}; "
                "name the gallery's array `vectors`, and the queries' `queries`"
            )
        return next(iter(best_names), None)

    def _read_side(self, name: str, side: Side, options: ReadOptions, other_matrix: str | None) -> VectorFile:
        """Read the matrix `name` with the ids and metadata of its `side`."""
        matrix, metric = load_array(self.arrays[name]), self._read_metric()
        if matrix.size == 0:
            # The export of an empty gallery has only a dimension and a metric.
            if matrix.ndim == 2 and matrix.shape[1] and metric:
                return VectorFile(matrix, metric=metric)
            raise InputError(f"{self.path.name} holds no vectors: {self._describe_array(name)} is empty")
        if matrix.ndim > 2:
            matrix = matrix.squeeze()
        if not 1 <= matrix.ndim <= 2:
            raise InputError(f"{self.path.name} holds {self._describe_array(name)}; expected a matrix, N x D")
        ids, identities = self._read_ids(side, options.id_column, "encoding" in name.lower())
        metadata, fields = self._read_metadata(side), self._read_fields(side)
        if identities:
            fields["name" if fields.keys() & {"label", "identity"} else "identity"] = identities
        if matrix.ndim == 1:
            matrix = matrix[None]
        else:
            lengths = [len(column) for column in (ids, metadata, *fields.values()) if column is not None]
            if self._infer_layout(name, matrix.shape, options, lengths, other_matrix) == "columns":
                matrix = matrix.T
        for description, column in (("ids", ids), ("names", identities), ("metadata entries", metadata)):
            if column is not None and len(column) != len(matrix):
                raise InputError(
                    f"{self.path.name} holds {len(matrix):,} vectors but {len(column):,} {description}"
                )
        columns = {field: values for field, values in fields.items() if len(values) == len(matrix)}
        # Beside cameras, labels are identities, as re-identification scripts save them.
        if "label" in columns and "camera" in columns and "identity" not in columns:
            columns = {"identity": columns.pop("label"), **columns}
        if other_matrix is None and matrix.shape[0] not in (1, matrix.shape[1]):
            columns = self._read_other_columns(len(matrix), options.id_column) | columns
        if metadata is not None:
            columns["metadata"] = metadata
        rows = build_metadata(self.path, columns, len(matrix)) if columns else None
        return VectorFile(matrix, ids, rows, metric=metric)

    def _infer_layout(
        self,
        name: str,
        shape: tuple[int, ...],
        options: ReadOptions,
        lengths: list[int],
        other_matrix: str | None,
    ) -> Layout:
        """Choose rows or columns: by the option, by the first size that fits only one, or by convention."""
        if options.layout:
            return options.layout
        height, width = shape
        matches = [(height == length, width == length) for length in lengths]
        matches.append((width == options.dimension, height == options.dimension))
        other_shape: tuple[int, ...] = self.arrays[other_matrix].shape if other_matrix else ()
        if len(other_shape) == 2:
            matches.append((width == other_shape[1], height == other_shape[0]))
        matches.append((height == options.id_count, width == options.id_count))
        for fits_rows, fits_columns in matches:
            if fits_rows != fits_columns:
                return "rows" if fits_rows else "columns"
        if not self.is_matlab:
            return "rows"
        if name in _MATLAB_LAYOUTS:
            return _MATLAB_LAYOUTS[name]
        if 1 in shape:
            return "rows" if height == 1 else "columns"
        raise InputError(
            f"{self.path.name}: {self._describe_array(name)} may be {height:,} vectors of {width:,} values "
            "or the reverse; give --layout rows for the first, or --layout columns"
        )

    def _read_ids(
        self, side: Side, id_column: str | None, are_face_encodings: bool
    ) -> tuple[list[str] | None, list[str] | None]:
        """Read the ids, and the identities if the file has `names` that are not ids."""
        if id_column is not None:
            return self._read_id_array(find_column(self.path, self.arrays, id_column)), None
        id_arrays = sorted(self._list_names(side, "ids"), key=lambda name: "id" not in name.lower())
        identities = None
        for name in filter(lambda name: _PERSON_NAMES.fullmatch(normalize_name(name)), id_arrays):
            names = list(map(to_id, self._read_column(name) or ()))
            # A few repeats are more likely duplicate ids, which a build rejects.
            is_repetitive = 2 * len(set(names)) <= len(names)
            if (
                all(names)
                and (are_face_encodings or is_repetitive)
                and not any(map(_FILENAME.fullmatch, names))
            ):
                identities = names or None
                if len(set(names)) < len(names):
                    id_arrays = [other for other in id_arrays if other != name]
        return self._read_id_array(id_arrays[0]) if id_arrays else None, identities

    def _read_id_array(self, name: str) -> list[str]:
        values = self._read_column(name)
        if values is None:
            raise InputError(
                f"{self.path.name}: {self._describe_array(name)} is not a list of ids; "
                "save text (cellstr in MATLAB) or integers"
            )
        return to_ids(values, self.path)

    def _read_metadata(self, side: Side) -> list[Any] | None:
        """Read a list with a mapping or None for each row. The list or each mapping may be JSON text."""
        for name in self._list_names(side, "metadata"):
            rows = self._read_column(name) or []
            if len(rows) == 1 and isinstance(rows[0], str) and rows[0].startswith("["):
                rows = list(map(mark_verbatim, parse_json(rows[0], self.path)))
            if rows and all(row is None or isinstance(row, dict) or str(row)[:1] == "{" for row in rows):
                return rows
        return None

    def _read_fields(self, side: Side) -> dict[str, list[Any]]:
        """Read the labels, cameras, documents and URIs, keyed by the metadata field that each becomes."""
        fields: dict[str, list[Any]] = {}
        for role in _FIELD_ROLES:
            for values in map(self._read_column, self._list_names(side, role)):
                if values and any(value is not None for value in values):
                    fields.setdefault(role, list(map(_convert_field_value, values)))
        return fields

    def _read_other_columns(self, row_count: int, id_column: str | None) -> dict[str, list[Any]]:
        """Read the unclassified arrays that have a value for each row, as a table's other columns are."""
        columns = {}
        for name in self._list_unclassified_names():
            value = self.arrays[name]
            is_list = isinstance(value, list) and len(value) == row_count and name != "included"  # Chroma's
            is_array = isinstance(value, np.ndarray | LazyArray) and value.dtype.kind in "fiubUSO"
            is_column = is_array and value.shape in ((row_count,), (row_count, 1), (1, row_count))
            if (is_list or is_column) and normalize_name(name) != normalize_name(id_column or ""):
                columns[name] = list(map(_convert_field_value, self._read_column(name) or [None] * row_count))
        return columns

    def _read_column(self, name: str) -> list[Any] | None:
        value = self.arrays[name]
        if isinstance(value, str):
            return [value]
        if isinstance(value, list | tuple):
            return list(value)
        if not hasattr(value, "shape") or _count_axes(value) > 1 or not value.dtype.itemsize:
            return None
        values = load_array(value).ravel()
        return list(values if values.dtype.kind == "f" else values.tolist())

    def _describe_array(self, name: str) -> str:
        value = self.arrays[name]
        if isinstance(value, str):
            description = "text"
        elif not hasattr(value, "shape"):
            description = "not an array of numbers"
        else:
            description = f"{' x '.join(map(str, value.shape)) or 'one'} {value.dtype.name}"
        return f"{truncate_text(name, 30)} ({description})"

    def _describe_file(self) -> str:
        return format_names(map(self._describe_array, self.arrays))


def _flatten_groups(arrays: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in arrays.items():
        if isinstance(value, dict):
            yield from _flatten_groups(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray | LazyArray) and value.dtype.kind in "fiu"


def _count_axes(array: np.ndarray | LazyArray) -> int:
    """Count the axes whose length is not one."""
    return sum(length != 1 for length in array.shape)


def _convert_field_value(value: object) -> object:
    """Convert a label to text or a number. MATLAB stores integers as floats, and each cell as a matrix."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    value = to_json_value(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
