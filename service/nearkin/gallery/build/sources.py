"""Reading the source of a build, and validating its ids, metadata and vectors."""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin.compute.parallel import split_range
from nearkin.compute.vector_store import compute_squared_norms, prepare_vectors
from nearkin.core import Floats, Layout, Metadata, Metric, ProgressCallback, convert_tensors, validate_metric
from nearkin.embed.image_directory import LocalFeatureGetter, embed_directory
from nearkin.embed.image_lookup import list_images
from nearkin.embed.local_features import should_extract
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from nearkin.formats import workbooks
from nearkin.formats.file_validation import truncate_text
from nearkin.formats.metadata_join import join_metadata
from nearkin.formats.record_files import ColumnError, MissingColumnError
from nearkin.formats.shard_directories import has_shards
from nearkin.formats.tables import read_ids, read_metadata
from nearkin.formats.vectors import VectorFile, check_source_directory, read_vectors
from nearkin.gallery.build.generation import GenerationContents
from nearkin.index.faiss_import import ImportedIndex, import_index, is_index_file
from nearkin.paths import is_directory
from nearkin.store.item_validation import EMPTY_METADATA, encode_metadata, validate_ids

type Source = Path | str | ArrayLike | VectorFile
type IdsInput = Path | str | Sequence[str] | Sequence[int] | None
type MetadataInput = Path | str | Sequence[Metadata | None] | Mapping[str, Metadata] | None

_BLOCK_VALUES = 1 << 23


@dataclass(frozen=True)
class SourceOptions:
    """The options of a build that say how to read its source."""

    ids: IdsInput = None
    metadata: MetadataInput = None
    id_column: str | None = None
    """The column of a table that holds the ids."""
    metric: Metric | None = None
    layout: Layout | None = None
    recipe: Recipe | None = None
    """The model that embeds images for this gallery."""
    local_features: bool | None = None
    """Store each image's local features, for geometric verification. By default, if the source is images."""


@dataclass(frozen=True)
class SourceData:
    """What a source holds, with the ids and metadata that were given beside it."""

    file: VectorFile
    imported: ImportedIndex | None = None
    recipe: Recipe | None = None
    images: Path | None = None
    unreadable: Mapping[str, str] | None = None
    metric: Metric = "cosine"
    get_local_features: LocalFeatureGetter | None = None
    fingerprints: Mapping[str, int] = field(default_factory=dict)
    """For a directory of images, the fingerprint of each item's file."""


class _IdColumn:
    """The column that `--id-column` names. It applies to each file that has it, and one of them must."""

    def __init__(self, name: str | None) -> None:
        self.name, self.is_found = name, False
        self.error: InputError = InputError(f"no table was given, so --id-column {name} cannot apply")

    def read[T](self, reader: Callable[[str | None], T]) -> T:
        """Call `reader` with the column's name, or with None if its file has no such column."""
        if self.name is None:
            return reader(None)
        try:
            content = reader(self.name)
        except MissingColumnError as error:
            self.error = error
            try:
                return reader(None)
            except ColumnError:
                raise error from None
        self.is_found = True
        return content

    def validate_found(self) -> None:
        """Reject a column name that no file had."""
        if self.name is not None and not self.is_found:
            raise self.error


def read_source(
    source: Source, options: SourceOptions, cache: Path | None, progress: ProgressCallback
) -> SourceData:
    """Read the vectors of a source, and join the ids and metadata of `options` to them."""
    id_column = _IdColumn(options.id_column)
    ids: list[Any] | None = None
    if isinstance(options.ids, str | Path):
        ids = id_column.read(partial(read_ids, Path(options.ids)))
    elif options.ids is not None:
        ids = list(convert_tensors(options.ids))
    if isinstance(source, str | Path) and _is_image_directory(Path(source)):
        if ids is not None:
            raise InputError("the ids of a directory of images are their paths; leave out --ids")
        embedded = embed_directory(
            Path(source),
            options.recipe or Recipe(),
            cache_path=cache,
            progress=progress,
            local_features=should_extract(options.local_features),
        )
        data = SourceData(
            embedded.file,
            None,
            embedded.recipe,
            Path(source),
            embedded.unreadable,
            get_local_features=embedded.get_local_features,
            fingerprints=embedded.fingerprints,
        )
    else:
        data = _read_vectors(source, options, id_column, ids)
    file = data.file
    if ids is not None:
        file = _replace_ids(file, ids, options.ids)
    if options.metadata is not None:
        file = _join_metadata(file, options.metadata, id_column)
    id_column.validate_found()
    return replace(data, file=file, metric=_resolve_metric(options.metric, file.metric))


def prepare_contents(file: VectorFile, metric: Metric, progress: ProgressCallback) -> GenerationContents:
    """Validate the ids and metadata of `file` now, and its vectors block by block as they are stored."""
    vectors, ids = file.vectors, _validate_file_ids(file)
    # An empty gallery has no block whose dimension would be validated.
    prepare_vectors(vectors[:0], metric, None, lambda _: "each vector")
    metadata = [EMPTY_METADATA] * len(ids)
    if file.metadata is not None:
        metadata = [*map(encode_metadata, file.metadata, ids, strict=True)]
    return GenerationContents(
        ids, metadata, vectors.shape[1], _iter_blocks(vectors, file.ids, metric, progress)
    )


def index_matches_metric(imported: ImportedIndex, metric: Metric) -> bool:
    """Return whether the imported index ranks as `metric` does."""
    if (imported.metric, metric) == ("ip", "cosine"):
        return bool(np.allclose(compute_squared_norms(imported.vectors), 1, atol=1e-3))
    return imported.metric == metric


def _is_image_directory(path: Path) -> bool:
    """Return whether `path` is a directory of images, which may have feature files beside them."""
    if not is_directory(path):
        return False
    if list_images(path)[0]:
        return True
    if has_shards(path):
        return False
    check_source_directory(path)
    return True  # Embedding it reports that it has no images.


def _read_vectors(
    source: Source, options: SourceOptions, id_column: _IdColumn, ids: list[Any] | None
) -> SourceData:
    if isinstance(source, VectorFile):
        return SourceData(source, recipe=options.recipe)
    if not isinstance(source, str | Path):
        return SourceData(VectorFile(_convert_to_array(source, options.layout)), recipe=options.recipe)
    path = Path(source)
    if not is_directory(path) and is_index_file(path):
        imported = import_index(path)
        return SourceData(
            VectorFile(imported.vectors, imported.ids, metric=imported.metric), imported, options.recipe
        )
    row_count = len(ids or ()) or None
    file = id_column.read(
        lambda name: read_vectors(path, layout=options.layout, id_count=row_count, id_column=name)
    )
    return SourceData(file, recipe=options.recipe)


def _convert_to_array(source: ArrayLike, layout: Layout | None) -> NDArray[Any]:
    try:
        array = np.asarray(convert_tensors(source))
    except ValueError as error:
        raise InputError(f"vectors must be real numbers, the same count in each: {error}") from error
    if layout == "columns":
        return array.T
    return array


def _resolve_metric(requested_metric: Metric | None, file_metric: str | None) -> Metric:
    if requested_metric is None and file_metric not in (None, *get_args(Metric)):
        raise InputError(
            f"the file's vectors are meant for the distance {truncate_text(file_metric)!r}, "
            "which nearkin does not have; to use cosine, l2 or ip all the same, give --metric"
        )
    return validate_metric(requested_metric or file_metric or "cosine")


def _validate_file_ids(file: VectorFile) -> list[str]:
    """Return one valid id for each row of the matrix. Without ids in `file`, these are the row numbers."""
    vectors = file.vectors
    if vectors.ndim != 2 or not vectors.shape[1]:
        raise InputError(f"the vectors have shape {vectors.shape}; expected N × D, one vector in each row")
    if file.ids is None:
        return [*map(str, range(len(vectors)))]
    if len(file.ids) != len(vectors):
        raise InputError(
            f"there are {len(file.ids)} ids for {len(vectors)} vectors; give one id for each, in order"
        )
    return validate_ids(file.ids)


def _replace_ids(file: VectorFile, ids: list[Any], ids_input: IdsInput) -> VectorFile:
    """Replace the file's own ids. If `ids` were read from a file and their number is wrong, name it."""
    if isinstance(ids_input, str | Path) and file.vectors.ndim == 2 and len(ids) != len(file.vectors):
        hint = "give one id for each, in order"
        if Path(ids_input).suffix.lower() in workbooks.SUFFIXES:
            hint += ", on one visible sheet of the workbook"
        raise InputError(f"{Path(ids_input).name} has {len(ids)} ids for {len(file.vectors)} vectors; {hint}")
    return replace(file, ids=ids)


def _join_metadata(file: VectorFile, metadata: MetadataInput, id_column: _IdColumn) -> VectorFile:
    """Add the fields of `metadata` to the file's own."""
    ids = _validate_file_ids(file)
    rows: list[Any]
    if isinstance(metadata, str | Path):
        path = Path(metadata)
        rows = join_metadata(id_column.read(lambda name: read_metadata(path, name, ids)), ids, path.name)
    elif isinstance(metadata, Mapping):
        rows = join_metadata({str(id): fields for id, fields in metadata.items()}, ids, "the metadata")
    else:
        rows = list(metadata or ())
    if len(rows) != len(ids):
        raise InputError(
            f"there is metadata for {len(rows)} items, and {len(ids)} vectors; give one for each"
        )
    if file.metadata is not None:
        rows = [
            {**file_fields, **(fields or {})} for file_fields, fields in zip(file.metadata, rows, strict=True)
        ]
    return replace(file, metadata=rows)


def _iter_blocks(
    vectors: NDArray[Any], ids: Sequence[str] | None, metric: Metric, progress: ProgressCallback
) -> Iterator[Floats]:
    """Yield the vectors in validated blocks of float32."""
    mapping: Any = vectors
    while isinstance(mapping, np.ndarray) and getattr(mapping, "mode", "r") == "r":
        mapping = mapping.base
    for block in split_range(len(vectors), _BLOCK_VALUES // vectors.shape[1]):

        def describe_row(row: int, start: int = block.start) -> str:
            if ids:
                return f"row {start + row} (id {ids[start + row]!r})"
            return f"row {start + row}"

        yield prepare_vectors(vectors[block], metric, None, describe_row)
        if isinstance(mapping, mmap.mmap) and memoryview(mapping).readonly:
            # Pages of a mapped source that have been read would count as this process's memory.
            mapping.madvise(mmap.MADV_DONTNEED)
        progress("Reading vectors", block.stop, len(vectors))
