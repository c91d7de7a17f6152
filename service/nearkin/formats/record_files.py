"""Files with one record for each item: which field is the vector, which the id, and which are metadata.

JSON, pickles and `torch.save` hold such records as nested lists and mappings, or else hold named arrays.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from nearkin.core import Metric
from nearkin.errors import InputError
from nearkin.formats.field_names import (
    get_role,
    is_row_index,
    list_id_columns,
    list_series_columns,
    may_be_dimension,
    normalize_name,
)
from nearkin.formats.file_validation import UnpackBudget, format_names, truncate_text
from nearkin.formats.json_files import read_json
from nearkin.formats.vector_file import (
    VectorFile,
    build_metadata,
    mark_verbatim,
    stack_vectors,
    to_id,
    to_ids,
)

type Columns = Mapping[str, Sequence[object]]

_VECTOR_COLUMN = re.compile("(image|img)?(vector|embedding)s?")


class ColumnError(InputError):
    """It is ambiguous which column of a file holds what."""


class MissingColumnError(ColumnError):
    """A file does not have a requested column."""

    def __init__(self, path: Path, expected_columns: Collection[str], detail: str) -> None:
        names = " or ".join(map(repr, expected_columns))
        super().__init__(f"{path.name} has no column named {names}; {detail}")


def find_column(path: Path, names: Collection[str], requested_name: str) -> str:
    """Return the one of `names` that equals `requested_name`, if need be without case and punctuation."""
    for name in (requested_name, *names):
        if name in names and normalize_name(name) == normalize_name(requested_name):
            return name
    raise MissingColumnError(path, [requested_name], f"it has {format_names(names)}")


def select_id_column(columns: Columns) -> str | None:
    """Select the column `id`, or else one with a conventional id name, preferably without repeats."""
    scalar_names = [
        name
        for name, column in columns.items()
        if not isinstance(next((value for value in column if value is not None), None), dict | list)
    ]
    candidates = list_id_columns(scalar_names)
    for name in candidates:
        # In-Shop's item_id is a product, which has several images.
        if normalize_name(name) == "id" or len(set(map(to_id, columns[name]))) == len(columns[name]):
            return name
    return next(iter(candidates), None)


def select_vector_columns(
    path: Path, names: Sequence[str], numeric_names: Collection[str], list_lengths: Mapping[str, int]
) -> list[str]:
    """Select a table's one column of vectors, or its column for each dimension.

    If most numeric columns form a series (`f0`, `f1`, ...), the dimensions are that series. Otherwise they
    are all numeric columns but ids, labels, cameras and splits. `list_lengths` has each column of lists.
    """
    series = list_series_columns(names, numeric_names)
    other_names = set(filter(may_be_dimension, set(names).intersection(numeric_names).difference(series)))
    dimensions = series
    if len(series) < len(other_names):
        selected_names = other_names.union(series)
        dimensions = [name for name in names if name in selected_names]
    # A short list without a conventional name, such as a box, is metadata beside a longer vector's columns.
    if any(get_role(name) == "vectors" or length > len(dimensions) for name, length in list_lengths.items()):
        return [_select_list_column(path, list(list_lengths))]
    for name in names:
        if _VECTOR_COLUMN.fullmatch(normalize_name(name)) and name not in numeric_names and not series:
            raise InputError(
                f"{path.name}: the column {truncate_text(name)!r} does not hold lists of numbers; "
                "save each vector as a whole list, as vector.tolist() gives"
            )
    if not dimensions:
        raise InputError(f"{path.name} has no columns of a vector's values; it has {format_names(names)}")
    return dimensions


def _select_list_column(path: Path, names: Sequence[str]) -> str:
    """Of the columns that hold lists of numbers, select the one with a conventional name, or the only one."""
    candidates = [name for name in names if get_role(name) == "vectors"] or names
    if len(candidates) > 1:
        raise InputError(
            f"{path.name}: {format_names(candidates)} could each be the vector; name only one `vector`"
        )
    return candidates[0]


def build_vector_file(path: Path, vectors: np.ndarray, columns: Columns, id_column: str | None) -> VectorFile:
    """Attach `id_column` to `vectors` as their ids, and the other columns as their metadata."""
    ids = None
    if id_column is not None:
        ids = to_ids(columns[id_column], path)
        if is_row_index(id_column) and all(id == str(row) for row, id in enumerate(ids)):
            ids = None
    fields = {
        name: column for name, column in columns.items() if name != id_column and not is_row_index(name)
    }
    metadata = build_metadata(path, fields, len(vectors)) if fields else []
    return VectorFile(vectors, ids, metadata if any(metadata) else None)


def read_json_columns(path: Path, expected_columns: Collection[str]) -> dict[str, list[Any]]:
    """Read a JSON table: a list of objects, one object, an object of columns, or an object of objects."""
    document = _unwrap_qdrant_points(read_json(path))
    if isinstance(document, dict):
        if "ids" in document and "metadatas" in document:  # Chroma's get()
            document = {"id": document["ids"], "metadata": document["metadatas"]}
        has_expected_column = {*map(normalize_name, expected_columns)} & {*map(normalize_name, document)}
        if has_expected_column and all(isinstance(value, list) for value in document.values()):
            if len(set(map(len, document.values()))) > 1:
                raise InputError(f"{path.name} has columns of different lengths")
            return document
        if document and all(isinstance(value, dict) for value in document.values()):
            document = _list_keyed_records(document)
        elif _get_wrapped_records(document) and "id" not in map(normalize_name, document):
            document = _get_wrapped_records(document)
        else:
            document = [document]
    if not isinstance(document, list):
        raise InputError(f"{path.name} holds a single value; expected one object for each item")
    return _transpose_records(path, document)


def read_json_vectors(path: Path, id_column: str | None) -> VectorFile | dict[str, Any]:
    """Read JSON or JSON Lines as `extract_vectors` does."""
    return extract_vectors(path, read_json(path, _convert_lists), id_column)


def extract_vectors(path: Path, document: object, id_column: str | None) -> VectorFile | dict[str, Any]:
    """Return the items of a document of records, or else its named arrays."""
    document = _convert_lists(_unwrap_qdrant_points(document))
    if isinstance(document, np.ndarray):
        return {"vectors": document}
    if isinstance(document, dict):
        return _extract_from_mapping(path, document, id_column)
    if not isinstance(document, list | tuple) or not document:
        raise InputError(f"{path.name} holds no vectors; expected a list of numbers, of lists or of objects")
    if isinstance(document[0], dict):
        return _extract_from_records(path, document, id_column)
    if _contains_matrix(document[0]):
        raise InputError(
            f"{path.name} holds a list of arrays without names; save one matrix, or a dict such as "
            "{'vectors': ..., 'labels': ...}"
        )
    if isinstance(document[0], list | np.ndarray):
        return {"vectors": stack_vectors(path, [_to_array(row) for row in document])}
    return {"vectors": stack_vectors(path, [document])}


def _extract_from_mapping(
    path: Path, document: dict[str, Any], id_column: str | None
) -> VectorFile | dict[str, Any]:
    arrays = {name: value for name, value in document.items() if isinstance(value, np.ndarray)}
    if records := _get_wrapped_records(document):
        return _extract_from_records(path, records, id_column)
    if any(name.lower() in ("vector", "embedding") and array.ndim == 1 for name, array in arrays.items()):
        return _extract_from_records(path, [document], id_column)
    # A model that embeds one image at a time gives each vector as 1 x D.
    are_single_rows = len(arrays) > 2 and all(array.shape[:1] == (1,) for array in arrays.values())
    if len(arrays) == len(document) > 1 and (are_single_rows or not _contains_matrix(arrays)):
        vectors = stack_vectors(path, [array.ravel() for array in arrays.values()])
        return VectorFile(vectors, to_ids(arrays, path))
    if _contains_matrix(document):
        return {name: value for name, value in document.items() if value is not None}
    if document and all(isinstance(value, dict) for value in document.values()):
        return _extract_from_records(path, _list_keyed_records(document), id_column)
    return _extract_from_records(path, [document], id_column)


def _contains_matrix(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_matrix, value.values()))
    return isinstance(value, np.ndarray) and value.ndim > 1


def _extract_from_records(path: Path, records: Sequence[object], id_column: str | None) -> VectorFile:
    columns = _transpose_records(path, [_convert_lists(record) for record in records])
    if "vector" in columns:
        columns["vector"] = [_unwrap_named_vector(path, vector) for vector in columns["vector"]]
    list_names = [
        name for name, column in columns.items() if any(getattr(item, "ndim", 0) for item in column)
    ]
    if not list_names:
        raise InputError(
            f"{path.name} has no `vector` that is a list of numbers; its keys are {format_names(columns)}"
        )
    vectors = stack_vectors(path, columns.pop(_select_list_column(path, list_names)))
    metric = None
    if _is_export(columns):
        metric = columns.pop("metric")[0]
        columns["metadata"] = list(map(mark_verbatim, columns["metadata"]))
    id_column = find_column(path, columns, id_column) if id_column else select_id_column(columns)
    return replace(build_vector_file(path, vectors, columns, id_column), metric=metric)


def _is_export(columns: dict[str, list[Any]]) -> bool:
    """Return whether the records are `nearkin export`'s, which state the metric beside their metadata."""
    metrics = columns.get("metric", [None])
    has_metric = isinstance(metrics[0], str) and metrics[0] in get_args(Metric)
    return has_metric and "metadata" in columns and metrics.count(metrics[0]) == len(metrics)


def _transpose_records(path: Path, records: Sequence[Any]) -> dict[str, list[Any]]:
    """Convert JSON objects into columns, with None where an object lacks a key."""
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f"{path.name}: row {row} is not an object; give one {{...}} for each item")
    names = dict.fromkeys(name for record in records for name in record)
    UnpackBudget(path).consume(8 * len(names) * len(records))
    return {name: [record.get(name) for record in records] for name in names}


def _unwrap_qdrant_points(document: object) -> object:
    """Take Qdrant's points out of the response or the batch that holds them."""
    if isinstance(document, dict):
        inner = document.get("result", document.get("batch"))
        if isinstance(inner, dict) and inner.keys() & {"points", "ids", "payload"}:
            return inner
    return document


def _unwrap_named_vector(path: Path, vector: object) -> object:
    """Take the dense vector out of Qdrant's `{"name": [...]}`. A sparse one is an object, and is skipped."""
    if not isinstance(vector, dict):
        return vector
    dense_vectors = {name: values for name, values in vector.items() if not isinstance(values, dict)}
    if len(dense_vectors) > 1:
        raise InputError(
            f"{path.name} has the named vectors {format_names(dense_vectors)}; export only one of them"
        )
    return _to_array(next(iter(dense_vectors.values()), None))


def _get_wrapped_records(document: Mapping[str, object]) -> list[Any]:
    """Return the records of an object such as `{"items": [...]}`, whose only list is a list of objects."""
    lists = [value for value in document.values() if isinstance(value, list | np.ndarray)]
    if len(lists) == 1 and isinstance(lists[0], list) and lists[0] and isinstance(lists[0][0], dict):
        return lists[0]
    return []


def _list_keyed_records(document: Mapping[str, dict[str, object]]) -> list[dict[str, object]]:
    """List the records of an object that has an object for each id, or for each column as in pandas."""
    if not any(name.lower() == "id" for name in document):
        return [{"id": id, **fields} for id, fields in document.items()]
    row_labels = next(iter(document.values()))
    return [{name: column.get(label) for name, column in document.items()} for label in row_labels]


def _convert_lists(value: object) -> object:
    """Convert lists of numbers to arrays, here and one level down, which frees a float for each number."""
    if isinstance(value, dict):
        return {str(name): _to_array(item) for name, item in value.items()}
    return _to_array(value)


def _to_array(value: object) -> Any:
    """Convert a list of numbers, or of equally long lists of them, to an array. Leave anything else."""
    if not isinstance(value, list) or not value:
        return value
    if isinstance(value[0], list | np.ndarray):
        rows = [_to_array(row) for row in value]
        if all(isinstance(row, np.ndarray) and row.shape == rows[0].shape for row in rows):
            return np.stack(rows)
    elif set(map(type, value)) <= {int, float}:
        return np.array(value)
    return value
