"""The arguments of an evaluation, and the reading of each."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nearkin.core import Layout, ProgressCallback, convert_tensors
from nearkin.embed.image_directory import EmbeddingResult
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from nearkin.evaluation.datasets.ann_benchmarks import parse_neighbours
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.evaluation.image_inputs import (
    embed_listed_images,
    embed_queries,
    has_image_lists,
    is_image_directory,
)
from nearkin.evaluation.label_columns import format_cell
from nearkin.evaluation.protocols import PROTOCOLS, get_protocol
from nearkin.evaluation.reports import Files
from nearkin.evaluation.truth_files import apply_protocol, read_label_lists, read_truth, to_lists
from nearkin.formats.record_files import MissingColumnError
from nearkin.formats.tables import read_ids
from nearkin.formats.vectors import VectorFile, read_queries
from nearkin.gallery.build.builder import get_embedding_cache_path
from nearkin.gallery.snapshot import Snapshot
from nearkin.local_gallery import Gallery
from nearkin.models.evaluation import TruthOptions
from nearkin.paths import is_directory
from nearkin.store.manifest import is_gallery

type GallerySource = Gallery | Path | str | ArrayLike
type TruthSource = Path | str | ArrayLike | Mapping[Any, object]
type RankingSource = Path | str | ArrayLike | Mapping[Any, object]
type QuerySource = Path | str | ArrayLike | VectorFile
type IdSource = Path | str | ArrayLike

_SHARED_BUILD_OPTIONS = ("k1", "k2", "layout", "id_column")
"""With a built gallery, these build options apply to the re-ranking, the queries and the ground truth."""


@dataclass(frozen=True)
class EvaluationInputs:
    """The arguments that `evaluate`, `tune` and `compare` share."""

    gallery: GallerySource | None
    truth: TruthSource | None
    queries: QuerySource | None
    query_ids: IdSource | None
    query_labels: ArrayLike | None
    layout: Layout | None
    options: TruthOptions
    build: Mapping[str, Any] = field(default_factory=dict)
    """The options of `Gallery.build`, for a gallery that is a source."""

    @property
    def needs_build(self) -> bool:
        """Whether the gallery is a source that is built on the fly."""
        if isinstance(self.gallery, Path | str):
            return not is_gallery(Path(self.gallery))
        return self.gallery is not None and not isinstance(self.gallery, Gallery)

    @property
    def id_column(self) -> str | None:
        """The column of ids. It applies to each input file that has such a column."""
        return self.options.id_column or self.build.get("id_column")

    def with_options(self, **changes: object) -> Self:
        """Return these inputs with some options changed."""
        return replace(self, options=self.options.model_copy(update=changes))

    def describe_files(self, ranking: RankingSource | None = None) -> Files:
        """Name the inputs that are files."""
        roles = ("gallery", "truth", "queries", "query_ids")
        return Files(
            **{role: get_file_name(getattr(self, role)) for role in roles}, ranking=get_file_name(ranking)
        )

    def read_truth(self) -> GroundTruth | None:
        """Read the ground truth, if any was given: as `truth` or as a numbered column of the lists of ids."""
        options = self.with_options(id_column=self.id_column).options
        if self.truth is None:
            id_lists = [
                Path(ids) for ids in (self.build.get("ids"), self.query_ids) if isinstance(ids, Path | str)
            ]
            if id_lists and (options.label_column or "").isdecimal():
                return apply_protocol(read_label_lists(id_lists, options), options.protocol)
            return None
        try:
            return read_truth(self.truth, options)
        except MissingColumnError:
            if self.options.id_column or not (self.needs_build or self.query_ids is not None):
                raise
            return read_truth(self.truth, self.options)

    def uses_listed_images(self, truth: GroundTruth | None) -> bool:
        """Return whether the gallery and the queries are the images of one directory that `truth` lists."""
        is_source = self.needs_build and self.queries is None
        return is_source and has_image_lists(truth) and is_image_directory(self.gallery)

    def open_gallery(
        self, truth: GroundTruth | None, progress: ProgressCallback, local_features: bool = False
    ) -> Gallery:
        """Open the gallery, or build it. Scores come from exact distances, so that build needs no index."""
        source: Any = Path(self.gallery) if isinstance(self.gallery, str) else convert_tensors(self.gallery)
        if source is None:
            raise InputError(
                "there is nothing to evaluate; give a gallery or a file of vectors, or --ranking"
            )
        if isinstance(source, Gallery):
            return source
        if not self.needs_build:
            others = {name: value for name, value in self.build.items() if name not in _SHARED_BUILD_OPTIONS}
            return Gallery.open_or_build(source, progress=progress, **others)
        options: Any = {**self.build, "layout": self.layout, "index": self.build.get("index") or "Flat"}
        if not local_features:
            options["local_features"] = False
        if truth is not None and self.uses_listed_images(truth):
            cache_path, recipe = get_embedding_cache_path(source), options.get("recipe") or Recipe()
            embedded = embed_listed_images(source, truth, recipe, cache_path, progress)
            cache_path.unlink(missing_ok=True)
            if local_features:
                options |= {"images": source, "local_features": True, "recipe": embedded.recipe}
            source = embedded.file
        try:
            return Gallery.build(source, progress=progress, **options)
        except InputError:
            if truth is None or options.get("id_column") not in truth.id_columns:
                raise
            return Gallery.build(source, progress=progress, **options | {"id_column": None})

    def read_ids(self, source: IdSource) -> list[str]:
        """Read a file of ids, or convert a list of them."""
        if not isinstance(source, Path | str):
            return [*map(format_cell, convert_column(source, "ids"))]
        if self.id_column is not None:
            with suppress(MissingColumnError):
                return read_ids(Path(source), self.id_column)
        return read_ids(Path(source))

    def read_queries(self, gallery: Gallery) -> VectorFile | None:
        """Read the queries that were given, or else those of the gallery's source, if it had any."""
        queries = gallery.source_queries if self.queries is None else self.queries
        if queries is None and (self.query_ids is not None or self.query_labels is not None):
            raise InputError(
                "query ids or labels were given without queries; give their vectors with --queries"
            )
        if queries is None:
            return None
        ids = None if self.query_ids is None else self.read_ids(self.query_ids)
        dimension = gallery.get_snapshot().dimension
        if isinstance(queries, Path | str):
            id_count = None if ids is None else len(ids)
            queries = read_queries(Path(queries), layout=self.layout, id_count=id_count, dimension=dimension)
        elif not isinstance(queries, VectorFile):
            vectors = np.atleast_2d(convert_array(queries, "queries"))
            only_fits_transposed = vectors.shape[0] == dimension != vectors.shape[1]
            is_transposed = self.layout == "columns" or (self.layout is None and only_fits_transposed)
            queries = VectorFile(vectors.T if is_transposed else vectors)
        if not len(queries.vectors):
            raise InputError("there are no queries; give at least one vector")
        metadata = self.read_query_metadata()
        for name, values in (("ids", ids), ("labels", metadata)):
            if values is not None and len(values) != len(queries.vectors):
                raise InputError(
                    f"there are {len(values):,} query {name} for {len(queries.vectors):,} queries; give one "
                    "for each"
                )
        return replace(queries, ids=ids or queries.ids, metadata=metadata or queries.metadata)

    def embed_queries(
        self, snapshot: Snapshot, truth: GroundTruth | None, local_features: bool, progress: ProgressCallback
    ) -> EmbeddingResult | None:
        """Embed the queries with the gallery's model, if they are a directory of images."""
        if not isinstance(self.queries, Path | str) or not is_image_directory(self.queries):
            return None
        if self.query_ids is not None:
            raise InputError("the ids of a directory of images are their paths; leave out --query-ids")
        if snapshot.manifest.request.embedding is None:
            raise InputError(
                "the queries are images, but the gallery records no model; give vectors, or build it from "
                "images or with `nearkin build --model`"
            )
        recipe = Recipe.from_json(snapshot.manifest.request.embedding)
        return embed_queries(Path(self.queries), truth, recipe, local_features, progress)

    def read_query_metadata(self) -> list[dict[str, object]] | None:
        """Return `query_labels` as each query's metadata, if they were given."""
        if self.query_labels is None:
            return None
        name = self.options.label_column or "label"
        return [{name: label} for label in convert_column(self.query_labels, "query_labels")]

    def get_neighbour_truth(self, queries: VectorFile | None) -> GroundTruth | None:
        """Return the true neighbours that came with `queries`, unless the protocol needs labels."""
        protocol, count_from = self.options.protocol, self.options.count_from or 0
        if queries is None or queries.neighbors is None or (protocol and PROTOCOLS[protocol].needs_labels):
            return None
        return apply_protocol(
            parse_neighbours(queries.neighbors, "the queries' neighbors", count_from), protocol
        )


def parse_options(keywords: Mapping[str, object]) -> TruthOptions:
    """Validate the `keywords` that say how to read the ground truth."""
    if keywords.get("protocol") is not None:
        keywords = {**keywords, "protocol": get_protocol(keywords["protocol"]).name}
    return TruthOptions.parse(keywords)


def convert_array(value: object, name: str) -> np.ndarray:
    """Convert an array, a tensor or nested lists to an array. `name` is the parameter, for error messages."""
    try:
        return np.asarray(convert_tensors(value))
    except ValueError as error:
        raise InputError(f"the rows of {name} differ in length; give a matrix") from error


def convert_column(value: object, name: str) -> list[object]:
    """Convert a list, an array or a tensor with one value for each item to a list."""
    cells = to_lists(value)
    if isinstance(cells, list):
        cells = [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in cells]
    if not isinstance(cells, list) or any(isinstance(cell, list | dict) for cell in cells):
        raise InputError(f"{name} must be a list, an array or a tensor with one value for each item")
    return cells


def get_file_name(source: object) -> str | None:
    """Return the name of a path or of a gallery, as valid Unicode. Return None for a value in memory."""
    name = source.name if isinstance(source, Gallery) else None
    if isinstance(source, Path | str):
        name = (Path(source).resolve() if is_directory(Path(source)) else Path(source)).name
    return name and name.encode(errors="backslashreplace").decode()
