"""Building a gallery from an array, a file or a directory."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import xxhash

from nearkin.compute.chunks import WorkerPool
from nearkin.core import ProgressCallback
from nearkin.embed.image_directory import extract_item_features
from nearkin.embed.local_features import should_extract
from nearkin.formats.writers import write_vectors
from nearkin.gallery.build.build_options import BuildOptions
from nearkin.gallery.build.generation import GenerationContents, write_generation
from nearkin.gallery.build.indexing import FLAT_INDEX_NAME
from nearkin.gallery.build.sources import Source, index_matches_metric, prepare_contents, read_source
from nearkin.index.faiss_import import ImportedIndex
from nearkin.paths import is_directory
from nearkin.store.manifest import BuildRequest
from nearkin.store.source_files import SourceFiles
from nearkin.store.staging import EMBEDDING_CACHE_FILE, stage_generation
from nearkin.store.write_log import WriteLog

QUERIES_FILE = "queries.npz"
_logger = logging.getLogger("nearkin")


def build_gallery(
    source: Source,
    directory: Path,
    options: BuildOptions,
    progress: ProgressCallback,
    workers: WorkerPool | None,
) -> None:
    """Build the gallery `directory` from `source`, which is only read. A failure changes nothing."""
    options.validate_destination(directory)
    options.validate()
    cache_path = get_embedding_cache_path(directory)
    data = read_source(source, options, cache_path, progress)
    for id, cause in (data.unreadable or {}).items():
        _logger.warning("left out %s: %s", id, cause)
    contents = prepare_contents(data.file, data.metric, progress)
    get_local_features = data.get_local_features
    is_for_image_puts = options.recipe is not None and not contents.ids
    if (
        not get_local_features
        and (options.local_features or is_for_image_puts)
        and should_extract(options.local_features)
    ):
        get_local_features = extract_item_features(contents.ids, options.images, cache_path, progress)
    contents = replace(contents, get_local_features=get_local_features)
    request = BuildRequest(
        data.metric,
        rerank=options.get_rerank_settings(),
        numbered=data.file.ids is None and bool(contents.ids),
        embedding=data.recipe.to_json() if data.recipe else None,
    )
    request = options.apply_to_request(request, contents, directory, options.images or data.images)
    if data.imported:
        contents, request = _adopt_imported_index(data.imported, options, contents, request)
    with stage_generation(directory) as staged:
        # Another build may have finished while this one waited for the lock.
        options.validate_destination(directory, contents.ids)
        SourceFiles.from_mapping(data.fingerprints).save(staged)
        if data.file.queries:
            write_vectors(staged.path / QUERIES_FILE, data.file.queries)
        manifest = write_generation(staged, contents, request, progress, workers)
        if not request.read_only:
            WriteLog.create(staged.path)
        staged.sync_files()
        with staged.block_writes():
            options.validate_destination(directory)
            staged.publish(manifest)
    cache_path.unlink(missing_ok=True)


def _adopt_imported_index(
    imported: ImportedIndex, options: BuildOptions, contents: GenerationContents, request: BuildRequest
) -> tuple[GenerationContents, BuildRequest]:
    """Keep the source's own FAISS index, if it matches the request and `options` names no other."""
    if imported.approximate:
        _logger.warning(
            "the index holds compressed codes, so the gallery's vectors are only approximate; "
            "build from the original vectors for exact distances"
        )
    request = replace(request, approximate=imported.approximate)
    if options.index or request.shards > 1 or not index_matches_metric(imported, request.metric):
        return contents, request
    index_name = imported.name
    if index_name.startswith("IndexFlat") and not imported.approximate:
        index_name = FLAT_INDEX_NAME
    contents = replace(contents, index=imported.index, index_is_populated=True)
    return contents, replace(request, index=index_name, imported=True)


def get_embedding_cache_path(output_path: Path) -> Path:
    """Return the file in which a run that writes `output_path` keeps its embeddings, to resume from."""
    output_path = output_path.absolute()
    if is_directory(output_path.parent):
        return output_path.with_name(EMBEDDING_CACHE_FILE.format(output_path.name))
    return Path(tempfile.gettempdir(), f".nearkin-{xxhash.xxh3_64_hexdigest(bytes(output_path))}.embedding")
