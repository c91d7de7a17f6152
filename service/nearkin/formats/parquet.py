"""Parquet files, through the optional pyarrow."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin.errors import InputError, import_extra
from nearkin.formats.field_names import get_role, normalize_metric
from nearkin.formats.file_validation import UnpackBudget, truncate_text
from nearkin.formats.record_files import (
    build_vector_file,
    find_column,
    select_id_column,
    select_vector_columns,
)
from nearkin.formats.vector_file import VectorFile

if TYPE_CHECKING:
    import pyarrow

MAGIC = b"PAR1"
SUFFIXES = (".parquet", ".pq")

_BATCH_ROWS = 4096


def read_parquet_columns(path: Path) -> dict[str, list[Any]]:
    """Read each column, except a column of vectors, as a list of Python values."""
    table = _read_table(path)
    vector_names = [name for name in _list_number_list_columns(table) if get_role(name) == "vectors"]
    return _to_columns(table.drop_columns(vector_names))


def read_parquet_vectors(path: Path, id_column: str | None) -> VectorFile:
    """Read vectors from a column of lists, or from one column for each dimension."""
    table = _unwrap_single_row_matrices(_read_table(path))
    metric = normalize_metric((table.schema.metadata or {}).get(b"metric", b"").decode()) or None
    if not table.num_rows:
        return _read_empty_export(path, table, metric)
    numeric_names = {field.name for field in table.schema if _is_number(field.type)}
    list_lengths = {name: len(table[name][0].as_py() or ()) for name in _list_number_list_columns(table)}
    if id_column is not None:
        id_column = find_column(
            path, [name for name in table.column_names if name not in list_lengths], id_column
        )
    candidates = [name for name in table.column_names if name != id_column]
    vector_names = select_vector_columns(path, candidates, numeric_names, list_lengths)
    if vector_names[0] in list_lengths:
        vectors = _stack_lists(path, vector_names[0], table[vector_names[0]])
    else:
        vectors = np.stack([_to_numbers(path, name, table[name]) for name in vector_names]).T
    columns = _to_columns(table.drop_columns(vector_names))
    id_column = select_id_column(columns) if id_column is None else id_column
    return replace(build_vector_file(path, vectors, columns, id_column), metric=metric)


def _read_empty_export(path: Path, table: pyarrow.Table, metric: str | None) -> VectorFile:
    """Read the dimension and the metric of an empty gallery's export. Reject any other table without rows."""
    dimensions = [getattr(table[name].type, "list_size", 0) for name in _list_number_list_columns(table)]
    if metric is None or len(dimensions) != 1 or not dimensions[0]:
        raise InputError(f"{path.name} holds no vectors: it has no rows")
    return VectorFile(np.empty((0, dimensions[0]), np.float32), metric=metric)


def _read_table(path: Path) -> pyarrow.Table:
    """Read a file within its `UnpackBudget`, without the image files that Hugging Face `datasets` embeds."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    with arrow.OSFile(str(path)) as source:
        file = parquet.ParquetFile(source, page_checksum_verification=True)
        image_names = {field.name for field in file.schema_arrow if _is_image_struct(field.type)}
        skipped_paths = {f"{name}.bytes" for name in image_names}
        declared_budget, max_text_bytes = UnpackBudget(path), 1
        for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                if column.path_in_schema not in skipped_paths:
                    declared_budget.consume(max(column.total_uncompressed_size, 4 * column.num_values, 0))
                    if column.physical_type.endswith("BYTE_ARRAY"):
                        max_text_bytes = max(max_text_bytes, column.total_uncompressed_size)
        names = [f"{name}.path" if name in image_names else name for name in file.schema_arrow.names]
        # Run-length and dictionary encodings unpack to more than the declared sizes, so batches count too.
        # Every row of a batch may repeat the longest text of a dictionary.
        budget, batches = UnpackBudget(path), []
        batch_size = min(_BATCH_ROWS, budget.total_bytes // max_text_bytes)
        for batch in file.iter_batches(batch_size, columns=names if image_names else None):
            budget.consume(batch.nbytes)
            batches.append(batch)
        table = arrow.Table.from_batches(batches, None if batches else file.schema_arrow)
    table.validate(full=True)
    for name in image_names:
        # Paths that are missing or repeated stay in their struct, so that they are not taken for ids.
        paths = table.select([name]).flatten()[f"{name}.path"]
        if paths.null_count == len(paths):
            table = table.drop_columns([name])
        elif not paths.null_count and len(paths.unique()) == len(paths):
            table = table.set_column(table.column_names.index(name), name, paths)
    return table


def _is_image_struct(data_type: pyarrow.DataType) -> bool:
    from pyarrow import types

    return bool(types.is_struct(data_type)) and {field.name for field in data_type} == {"bytes", "path"}


def _unwrap_single_row_matrices(table: pyarrow.Table) -> pyarrow.Table:
    """Replace each column of 1 x D lists, which a model gives for one image at a time, by the vectors."""
    from pyarrow import compute

    for index, field in enumerate(table.schema):
        if get_role(field.name) == "vectors" and _is_list(field.type) and _is_list(field.type.value_type):
            column = table[index]
            if compute.list_value_length(column).unique().to_pylist() == [1]:
                table = table.set_column(index, field.name, compute.list_flatten(column))
    return table


def _to_columns(table: pyarrow.Table) -> dict[str, list[Any]]:
    """Return the values of each column. Through its shortest digits, a float32 of 19.99 stays 19.99."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        text_type, double_type = (_replace_float32(column.type, alias) for alias in ("string", "float64"))
        columns[name] = column.cast(text_type).cast(double_type).to_pylist()
    return columns


def _replace_float32(data_type: pyarrow.DataType, alias: str) -> pyarrow.DataType:
    """Return `data_type` with the type named `alias` for each float32, also in lists and structs."""
    import pyarrow

    if pyarrow.types.is_float32(data_type):
        return pyarrow.type_for_alias(alias)
    if _is_list(data_type):
        return pyarrow.large_list(_replace_float32(data_type.value_type, alias))
    if pyarrow.types.is_struct(data_type):
        return pyarrow.struct([field.with_type(_replace_float32(field.type, alias)) for field in data_type])
    return data_type


def _list_number_list_columns(table: pyarrow.Table) -> list[str]:
    return [
        field.name for field in table.schema if _is_list(field.type) and _is_number(field.type.value_type)
    ]


def _is_number(data_type: pyarrow.DataType) -> bool:
    from pyarrow import types

    return bool(types.is_floating(data_type) or types.is_integer(data_type))


def _is_list(data_type: pyarrow.DataType) -> bool:
    from pyarrow import types

    return any(test(data_type) for test in (types.is_list, types.is_large_list, types.is_fixed_size_list))


def _stack_lists(path: Path, name: str, column: pyarrow.ChunkedArray) -> np.ndarray:
    lengths = np.concatenate([chunk.value_lengths().fill_null(0).to_numpy() for chunk in column.chunks])
    if not lengths[0]:
        raise InputError(f"{path.name}: row 0 of {truncate_text(name)} has 0 values")
    invalid_rows = np.flatnonzero(lengths != lengths[0])
    if invalid_rows.size:
        raise InputError(
            f"{path.name}: row {invalid_rows[0]} of {truncate_text(name)} has {lengths[invalid_rows[0]]} "
            f"values, and row 0 has {lengths[0]}"
        )
    values = [_to_numbers(path, name, chunk.flatten()) for chunk in column.chunks]
    return np.concatenate(values).reshape(len(lengths), -1)


def _to_numbers(path: Path, name: str, column: pyarrow.Array | pyarrow.ChunkedArray) -> np.ndarray:
    values = np.asarray(column)
    if column.null_count or values.dtype.kind not in "fiu":
        raise InputError(f"{path.name}: {truncate_text(name)} has values that are missing or are not numbers")
    return values
