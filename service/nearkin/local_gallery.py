"""`Gallery`: the implementation of `BaseGallery` on a local directory.

Ray and the jobs over all items are imported on use, so that a search does not wait for Ray or SciPy.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack, cast, override

import numpy as np
import orjson
from numpy.typing import ArrayLike

from nearkin.core import Doubles, Floats, Layout, Metadata, Metric, ProgressCallback, ignore_progress
from nearkin.embed.images import Box, ImageInput
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from nearkin.formats.vectors import VectorFile, read_vectors
from nearkin.gallery import listing
from nearkin.gallery.build.build_options import BuildOptions
from nearkin.gallery.build.builder import QUERIES_FILE, build_gallery
from nearkin.gallery.build.sources import Source
from nearkin.gallery.filters import FilterLike
from nearkin.gallery.image_embedding import (
    GalleryModel,
    apply_text_defaults,
    prepare_image_search,
    put_images,
)
from nearkin.gallery.info import describe_gallery
from nearkin.gallery.interface import (
    BaseGallery,
    BatchKeywords,
    IdentifyKeywords,
    SearchKeywords,
    validate_put_arguments,
    validate_query_form,
)
from nearkin.gallery.reader import GalleryReader
from nearkin.gallery.results import Info, Item, Page
from nearkin.gallery.search.candidates import rerank_items, rerank_vectors
from nearkin.gallery.search.execution import run_array_search, run_batch_search, run_search
from nearkin.gallery.search.plan import plan_keyword_search, plan_search
from nearkin.gallery.search.preparation import prepare_batch_search, prepare_query
from nearkin.gallery.search.vector_search import get_vector_search
from nearkin.gallery.snapshot import Snapshot
from nearkin.gallery.writes import maintenance, mutations
from nearkin.gallery.writes.compaction import BackgroundCompactor, compact_gallery
from nearkin.gallery.writes.directory_sync import SyncReport, sync_directory
from nearkin.gallery.writes.rebuild import is_rebuild, rebuild_gallery
from nearkin.groups.identification.identify_requests import (
    IdentificationCache,
    prepare_identify_batch,
    prepare_identify_query,
)
from nearkin.models.galleries import FitBody, FitResult
from nearkin.models.groups import (
    ClusterBody,
    Clustering,
    Duplicates,
    DuplicatesBody,
    Identification,
    IdentifyOptions,
    JaccardOptions,
)
from nearkin.models.items import FieldValue
from nearkin.models.search import Hit, IdArray, QueryOptions, SearchOptions
from nearkin.rerank.settings import Rerank, RerankLike
from nearkin.store.manifest import is_gallery

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

TEMPORARY_GALLERY_REASON = (
    "it was built on the fly and is removed at exit; keep it with `nearkin build SOURCE --out DIR`"
)
_pickled_temporary_galleries: set[Gallery] = set()
"""Kept alive until exit, since a copy in another process may still have to open the directory."""


class BuildKeywords(TypedDict, total=False):
    """The fields of `BuildOptions` as keyword arguments. They are the flags of `nearkin build`."""

    ids: Path | str | Sequence[str] | Sequence[int] | None
    metadata: Path | str | Sequence[Metadata | None] | dict[str, Metadata] | None
    id_column: str | None
    metric: Metric | None
    layout: Layout | None
    recipe: Recipe | None
    local_features: bool | None
    index: str | None
    k1: int | None
    k2: int | None
    rerank: RerankLike
    shards: int | None
    ray: str | None
    images: Path | str | None
    read_only: str | None
    overwrite: bool
    discard_writes: bool


def open_reader(
    directory: Path, ray: str | None = None, replicas: int = 2, verified_fingerprints: Collection[str] = ()
) -> GalleryReader:
    """Open a gallery's files, with its shards on the Ray cluster at `ray` if that is given."""
    if ray is None:
        return GalleryReader(directory, None, verified_fingerprints)
    from nearkin.distributed.ray_host import RayHost

    return GalleryReader(directory, RayHost(ray, replicas), verified_fingerprints)


class Gallery(BaseGallery):
    """A gallery in a directory. Any number of threads and processes may search it and write to it at once.

    Get one from `open`, `build` or `create`. `BaseGallery` documents the methods that it overrides.
    """

    def __init__(
        self, reader: GalleryReader, name: str | None = None, model: GalleryModel | None = None
    ) -> None:
        self.path = reader.directory
        self.name = name or self.path.resolve().name
        self._reader = reader
        self._model = model or GalleryModel()
        self._identification_cache = IdentificationCache()
        self._compactor: BackgroundCompactor | None = None
        self._reopen: Callable[[], Gallery] = partial(Gallery.open, self.path, auto_compact=False)
        self._is_temporary = False

    def __repr__(self) -> str:
        return f"<Gallery {self.name!r} at {self.path}>"

    def __reduce__(self) -> tuple[Callable[[], Gallery], tuple[()]]:
        """Pickle the arguments of `open`, so that another process opens the same directory."""
        if self._is_temporary:
            _pickled_temporary_galleries.add(self)
        return self._reopen, ()

    @classmethod
    def open(
        cls, path: Path | str, *, auto_compact: bool = True, ray: str | None = None, replicas: int = 2
    ) -> Gallery:
        """Open a built gallery.

        Args:
            path: its directory.
            auto_compact: compact it in the background when that is due.
            ray: the HOST:PORT of a Ray cluster that is to hold its shards.
            replicas: the number of copies of each shard on that cluster.
        """
        reader = open_reader(Path(path).absolute(), ray, replicas)
        gallery = cls(reader)
        gallery._reopen = partial(
            cls.open, gallery.path, auto_compact=auto_compact, ray=ray, replicas=replicas
        )
        if auto_compact:
            gallery._compactor = BackgroundCompactor(reader)
        return gallery

    @classmethod
    def build(
        cls,
        source: Source | Gallery,
        out: Path | str | None = None,
        *,
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[BuildKeywords],
    ) -> Gallery:
        """Build a gallery, and open it.

        Args:
            source: an N × D array, a file of vectors, a FAISS index, a directory of images, or a gallery.
                A gallery contributes its live items, including those written during the build.
            out: the new gallery's directory, which may be the source gallery's. Without it, the new gallery
                is temporary and read-only.
            progress: receives the progress of each step.
            **options: the flags of `nearkin build`.
        """
        if isinstance(source, Gallery):
            source = source.path
        if out is None:
            return cls._build_temporary(source, progress, options)
        build_options, worker_pool = BuildOptions(**options), None
        if build_options.ray is not None:
            from nearkin.distributed.ray_workers import RayWorkerPool

            worker_pool = RayWorkerPool(build_options.ray)
        if isinstance(source, str | Path) and is_rebuild(Path(source), Path(out), build_options):
            rebuild_gallery(Path(source), Path(out), build_options, progress, worker_pool)
        else:
            build_gallery(source, Path(out), build_options, progress, worker_pool)
        return cls.open(out)

    @classmethod
    def create(cls, out: Path | str, dimension: int, **options: Unpack[BuildKeywords]) -> Gallery:
        """Create an empty gallery in the directory `out`, for vectors of length `dimension`."""
        return cls.build(np.empty((0, max(dimension, 0)), np.float32), out, **options)

    @classmethod
    def open_or_build(
        cls,
        path: Path | str,
        *,
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[BuildKeywords],
    ) -> Gallery:
        """Open the gallery at `path`, or build a temporary one if `path` is a source."""
        if not is_gallery(Path(path)):
            return cls.build(path, progress=progress, **options)
        if names := [name for name, value in options.items() if value != getattr(BuildOptions, name)]:
            raise InputError(
                f"{path} is built already, so {', '.join(names)} cannot apply; build it again to change them"
            )
        return cls.open(path, auto_compact=False)

    @classmethod
    def _build_temporary(cls, source: Source, progress: ProgressCallback, options: BuildKeywords) -> Gallery:
        parent_directory = Path(tempfile.mkdtemp(prefix="nearkin-"))
        options = options | {"read_only": TEMPORARY_GALLERY_REASON}
        try:
            name = Path(source).resolve().stem if isinstance(source, str | Path) else "gallery"
            gallery = cls.build(source, parent_directory / name, progress=progress, **options)
        except BaseException:
            shutil.rmtree(parent_directory)
            raise
        gallery._is_temporary = True
        weakref.finalize(gallery, _remove_temporary_directory, parent_directory, os.getpid())
        return gallery

    def get_snapshot(self) -> Snapshot:
        """Return an immutable view of the gallery that has every acknowledged write."""
        return self._reader.get_snapshot()

    @property
    def source_queries(self) -> VectorFile | None:
        """The queries that the source file held beside the items, such as `Q` of a `.mat` file."""
        manifest = self.get_snapshot().manifest
        if QUERIES_FILE not in manifest.files:
            return None
        return read_vectors(self.path / manifest.generation / QUERIES_FILE, layout="rows")

    @override
    def info(self) -> Info:
        return describe_gallery(self.name, self.get_snapshot())

    @override
    def search(
        self,
        vector: ArrayLike | None = None,
        *,
        id: str | None = None,
        vectors: ArrayLike | None = None,
        ids: Sequence[str] | None = None,
        image: ImageInput | None = None,
        box: Box | None = None,
        text: str | None = None,
        **options: Unpack[SearchKeywords],
    ) -> list[Hit]:
        if image is not None or box is not None or text is not None:
            validate_query_form(image, box, text, vector, id, vectors, ids)
            snapshot, search_options = self.get_snapshot(), SearchOptions.from_keywords(dict(options))
            if image is None:
                vector = self._model.embed_text(snapshot, text or "")
                plan = plan_search(snapshot, apply_text_defaults(search_options))
                query = prepare_query(snapshot, vector, options=search_options)
            else:
                plan = plan_search(snapshot, search_options)
                plan, query = prepare_image_search(self._model, snapshot, plan, image, box)
            return run_search(snapshot, plan, query)[0]
        snapshot = self.get_snapshot()
        plan = plan_keyword_search(snapshot, options)
        is_only_vector = id is None and vectors is None and ids is None
        if vector is not None and is_only_vector and (search := get_vector_search(snapshot, plan, vector)):
            return search.find_hits(snapshot, vector)
        return run_search(snapshot, plan, prepare_query(snapshot, vector, id, vectors, ids, plan.options))[0]

    @override
    def search_batch(
        self,
        vectors: Iterable[ArrayLike],
        *,
        k: int | None = None,
        camera: ArrayLike | None = None,
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[BatchKeywords],
    ) -> list[list[Hit]]:
        snapshot = self.get_snapshot()
        plan, queries = prepare_batch_search(snapshot, vectors, {**options, "k": k, "camera": camera})
        return run_batch_search(snapshot, plan, queries, progress)

    @override
    def search_arrays(
        self,
        vectors: Iterable[ArrayLike],
        k: int = 10,
        *,
        camera: ArrayLike | None = None,
        **options: Unpack[BatchKeywords],
    ) -> tuple[Doubles, IdArray]:
        snapshot = self.get_snapshot()
        if camera is None and type(vectors) is np.ndarray and vectors.size == snapshot.dimension:
            plan = plan_keyword_search(snapshot, {**options, "k": k, "camera": None})
            if vector_search := get_vector_search(snapshot, plan, vectors):
                return vector_search.find_arrays(snapshot, vectors, plan.options.k)
        plan, queries = prepare_batch_search(snapshot, vectors, {**options, "k": k, "camera": camera})
        return run_array_search(snapshot, plan, queries)

    @override
    def rerank(
        self,
        ids: Sequence[str],
        vector: ArrayLike | None = None,
        *,
        id: str | None = None,
        vectors: ArrayLike | None = None,
        metric: Metric | None = None,
        rerank: RerankLike = None,
        camera: str | int | None = None,
    ) -> list[Hit]:
        snapshot, settings = self.get_snapshot(), Rerank.parse(rerank)
        if vectors is not None:
            if vector is None or id is not None:
                raise InputError("candidates with their own vectors need the query's vector, and no id")
            return rerank_vectors(snapshot, vector, ids, vectors, metric, settings)
        if metric not in (None, snapshot.metric):
            raise InputError(f"metric is {metric}, but the candidates are in a {snapshot.metric} gallery")
        query = prepare_query(snapshot, vector, id, options=QueryOptions.from_keywords({"camera": camera}))
        return rerank_items(snapshot, query, ids, settings)

    @override
    def identify(
        self,
        vector: ArrayLike | None = None,
        *,
        id: str | None = None,
        vectors: ArrayLike | None = None,
        ids: Sequence[str] | None = None,
        image: ImageInput | None = None,
        box: Box | None = None,
        **options: Unpack[IdentifyKeywords],
    ) -> Identification:
        if image is not None or box is not None:
            validate_query_form(image, box, None, vector, id, vectors, ids)
        if image is not None:
            vector = self.embed(image, box)
        identify_options = IdentifyOptions.from_keywords(dict(options))
        query = prepare_identify_query(self.get_snapshot(), vector, id, vectors, ids, identify_options)
        return self._identification_cache.identify(query, orjson.loads)[0]

    @override
    def identify_batch(
        self,
        vectors: Iterable[ArrayLike],
        *,
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[IdentifyKeywords],
    ) -> list[Identification]:
        request = prepare_identify_batch(
            self.get_snapshot(), vectors, IdentifyOptions.from_keywords(dict(options))
        )
        return self._identification_cache.identify(request, orjson.loads, progress)

    @override
    def cluster(
        self,
        *,
        resolution: float = 1.0,
        by: str | None = None,
        must_link_by: str | None = None,
        seed_by: str | None = None,
        filter: FilterLike | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Clustering:
        from nearkin.groups import group_jobs

        body = ClusterBody.from_keywords(
            {
                "resolution": resolution,
                "by": by,
                "must_link_by": must_link_by,
                "seed_by": seed_by,
                "filter": filter,
            }
        )
        return group_jobs.cluster_items(self.get_snapshot(), body, progress)

    @override
    def duplicates(
        self,
        *,
        max_distance: float | None = None,
        filter: FilterLike | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Duplicates:
        from nearkin.groups import group_jobs

        body = DuplicatesBody.from_keywords({"max_distance": max_distance, "filter": filter})
        return group_jobs.find_duplicates(self.get_snapshot(), self.path, body, progress)

    def jaccard(
        self,
        *,
        k1: int | None = None,
        k2: int | None = None,
        max_distance: float = 1.0,
        filter: FilterLike | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> csr_matrix:
        """Return the items' k-reciprocal Jaccard distances as a sparse matrix.

        Rows and columns are in the order of `items`. A pair with no entry has the distance 1, which is how
        scikit-learn's `DBSCAN(metric="precomputed")` reads it. Distances of 0 are stored.

        Args:
            k1: the size of the reciprocal neighbourhoods. Default: the gallery's.
            k2: the number of neighbours whose encodings are averaged. Default: derived from `k1`.
            max_distance: omit larger distances, which saves memory. DBSCAN needs none above `eps`.
            filter: encode and compare only the items that match it.
            progress: receives the progress of each step.
        """
        from nearkin.groups import group_jobs

        keywords = {"k1": k1, "k2": k2, "max_distance": max_distance, "filter": filter}
        options = JaccardOptions.from_keywords(keywords)
        return group_jobs.compute_jaccard_distances(self.get_snapshot(), options, progress)

    @override
    def embed(self, picture: ImageInput, box: Box | None = None) -> Floats:
        return self._model.embed_image(self.get_snapshot(), picture, box)

    @override
    def __contains__(self, id: str) -> bool:
        return self.get_snapshot().get_row(str(id)) is not None

    @override
    def get(self, id: str) -> Item:
        snapshot = self.get_snapshot()
        return listing.get_item(snapshot, snapshot.require_row(str(id)))

    @override
    def count(self, filter: FilterLike | None = None) -> int:
        if filter is None:
            return self.get_snapshot().size
        return len(listing.find_matching_rows(self.get_snapshot(), filter))

    @override
    def page(
        self,
        filter: FilterLike | None = None,
        cursor: str | None = None,
        offset: int = 0,
        limit: int = 100,
        vectors: bool = False,
    ) -> Page:
        return listing.get_page(self.get_snapshot(), filter, cursor, offset, limit, vectors)

    @override
    def put(
        self,
        ids: Sequence[str],
        vectors: ArrayLike | Sequence[ArrayLike | None] | None = None,
        metadata: Sequence[Metadata | None] | None = None,
        *,
        pictures: Sequence[ImageInput | None] | None = None,
        boxes: Sequence[Box | None] | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        ids, has_images = validate_put_arguments(ids, vectors, pictures, boxes)
        if not ids:
            return
        if pictures is not None and has_images:
            optional_vectors = cast(Sequence[ArrayLike | None] | None, vectors)
            put_images(self._reader, self._model, ids, optional_vectors, metadata, pictures, boxes)
        else:
            manifest = self.get_snapshot().manifest
            mutations.put_items(self._reader, manifest, ids, cast(ArrayLike, vectors), metadata)
        self._finish_write(len(ids), progress)

    @override
    def patch(
        self,
        ids: Sequence[str] | str | None = None,
        metadata: Metadata | Sequence[Metadata] | None = None,
        *,
        filter: FilterLike | None = None,
        missing_ok: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        item_count = mutations.patch_items(self._reader, ids, metadata, filter, missing_ok)
        self._finish_write(item_count, progress)
        return item_count

    @override
    def delete(
        self,
        ids: Sequence[str] | str | None = None,
        *,
        filter: FilterLike | None = None,
        missing_ok: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        item_count = mutations.delete_items(self._reader, ids, filter, missing_ok)
        self._finish_write(item_count, progress)
        return item_count

    @override
    def compact(self, *, only_if_due: bool = False, progress: ProgressCallback = ignore_progress) -> None:
        compact_gallery(self._reader, progress, only_if_due)

    @override
    def fit_whitening(
        self,
        by: str | None = None,
        *,
        force: bool = False,
        reset: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> FitResult:
        from nearkin.fitting import fit_gallery

        options = FitBody.from_keywords({"by": by, "force": force, "reset": reset})
        return fit_gallery(self._reader, options, None, progress)

    @override
    def export(
        self,
        out: Path | str,
        *,
        filter: FilterLike | None = None,
        overwrite: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        return listing.export_snapshot(self.get_snapshot(), Path(out), filter, overwrite, progress)

    def sync_directory(
        self,
        directory: Path | str | None = None,
        *,
        dry_run: bool = False,
        force: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> SyncReport:
        """Embed a directory's new and changed image files, and delete the items of removed files.

        Metadata is kept, and so are items that were put. Searches and other writes may continue.

        Args:
            directory: the directory of images, which the gallery then records. Default: the recorded one.
            dry_run: only report what would change.
            force: remove items even where that suggests an unmounted disk or the wrong directory.
            progress: receives the progress of each step.
        """
        path = None if directory is None else Path(directory)
        report = sync_directory(self._reader, path, dry_run, force, progress)
        if self._compactor and not dry_run:
            self._compactor.after_write()
        return report

    def set_defaults(
        self, rerank: RerankLike, reason: str, *, progress: ProgressCallback = ignore_progress
    ) -> None:
        """Make re-ranking settings the gallery's default, as `tune` does with `apply`.

        Args:
            rerank: the method and the settings to change. Changing `k1`, `k2` or `smooth` runs a compaction.
            reason: the explanation that `info` gives for them.
            progress: receives the progress of each step.
        """
        maintenance.set_defaults(self._reader, Rerank.parse(rerank), reason, progress)

    def backup(self, out: Path | str, *, overwrite: bool = False, discard_writes: bool = False) -> None:
        """Copy the gallery with every write that was acknowledged before this call. Writes may continue.

        Args:
            out: the directory of the copy.
            overwrite: replace a gallery in `out`, unless it has writes that the copy would lack.
            discard_writes: replace it even then.
        """
        maintenance.back_up_gallery(self.path, Path(out), overwrite, discard_writes)

    def verify(self) -> None:
        """Verify the checksum of every stored file, and raise `DamagedError` naming those that fail."""
        maintenance.verify_gallery(self.path)

    @override
    def _list_value_counts(
        self, field: str, filter: FilterLike | None, limit: int | None
    ) -> list[tuple[FieldValue, int]]:
        return listing.count_field_values(self.get_snapshot(), field, filter, limit)

    def _finish_write(self, item_count: int, progress: ProgressCallback) -> None:
        if self._compactor:
            self._compactor.after_write()
        progress("Writing", item_count, item_count)


def _remove_temporary_directory(directory: Path, owner_pid: int) -> None:
    # A forked child inherits the finalizer, while its parent still uses the directory.
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)
