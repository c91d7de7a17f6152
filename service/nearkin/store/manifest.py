"""The manifest: the one file whose replacement publishes a version. docs/galleries.md has the format."""

import hashlib
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import orjson
import xxhash

from nearkin.core import Metric
from nearkin.errors import DamagedError, InputError, NotFoundError
from nearkin.paths import is_file, list_directory
from nearkin.store.filesystem import sync_path
from nearkin.store.older_formats import upgrade_manifest_fields

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
PENDING_MANIFEST_FILE = MANIFEST_FILE + ".new"
"""A first build creates it first, so that a killed build differs from a gallery that lost its manifest."""
GENERATION_PREFIX = "data-"

type IndexType = Literal["flat", "hnsw", "faiss", "faiss_refined"]
"""`hnsw` is the automatic index, and `faiss_refined` refines its candidates along the kNN graph."""
type FileSignature = tuple[int, int, int, int] | None
"""A file's inode, size, mtime and ctime, or None if `stat` fails."""

_RECOVERY_HINT = "restore it from a backup, or build the gallery again"


@dataclass(frozen=True)
class BuildRequest:
    """The options of a build, which every compaction uses again. None leaves the choice to the build."""

    metric: Metric
    index: str | None = None
    shards: int = 1
    rerank: dict[str, Any] = field(default_factory=dict)
    reason: str | None = None
    imported: bool = False
    approximate: bool = False
    numbered: bool = False
    embedding: dict[str, Any] | None = None
    images: str | None = None
    read_only: str | None = None
    """Why the gallery rejects writes, if it does."""


@dataclass(frozen=True)
class Manifest:
    """One version of a gallery. Field names are stored keys, and a new field needs a default."""

    request: BuildRequest
    generation: str
    version: str
    size: int
    dimension: int
    origin: float
    """The vector store's `distance_offset`."""
    index: str
    index_type: IndexType
    search_parameters: list[dict[str, Any]]
    """The fields of the index's parameter class, for each calibrated depth. With none, searches scan."""
    recall: float
    graph_recall: float
    rerank: dict[str, Any]
    reason: str
    files: dict[str, tuple[int, str]]
    """Each file of the generation, with its size and checksum."""
    carried: int = 0
    """The number of records that the generation's log held when it was published."""
    last_write: float | None = 0.0
    """The time of the newest write that was compacted in, or 0. None where format 1 left it unknown."""
    inherited_write: float | None = 0.0
    """The time of the newest write that was copied from another gallery by a rebuild or backup, or 0."""
    whitened_by: str | None = None
    """The field whose labels the whitening was fitted on, or None for clusters or no whitening."""
    is_backup: bool = False
    numbering: str = ""
    """The `lineage`, or empty in the generation that starts it."""
    format: int = FORMAT_VERSION
    """The format that it was read in. It is always written in the newest."""

    @property
    def lineage(self) -> str:
        """Identifies the build from a source that this version descends from, and so its serial numbers."""
        return self.numbering or self.generation

    @property
    def vector_type(self) -> tuple[object, ...]:
        """The dimension, metric and model. Vectors can move only between versions in which all are equal."""
        return self.dimension, self.request.metric, self.request.embedding


def is_gallery(path: Path) -> bool:
    """Return whether `path` is a gallery directory, even one that has lost its manifest."""
    if is_file(path / MANIFEST_FILE):
        return True
    return any(is_file(entry / "vectors.npy") for entry in list_directory(path, f"{GENERATION_PREFIX}*"))


def read_manifest(directory: Path) -> Manifest:
    """Read and verify a gallery's manifest, of this format or an earlier one."""
    path = directory / MANIFEST_FILE
    if not is_gallery(directory):
        raise NotFoundError(
            f"there is no gallery at {directory}; make one with `nearkin build SOURCE --out {directory}`"
        )
    try:
        content = path.read_bytes()
        fields = dict(orjson.loads(content))
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing; {_RECOVERY_HINT}") from None
    except ValueError, TypeError:
        raise DamagedError(f"{path} is not a complete nearkin manifest; {_RECOVERY_HINT}") from None
    fields.pop("checksum", None)
    if _encode_with_checksum(fields) != content:
        raise DamagedError(f"{path} does not match its checksum; {_RECOVERY_HINT}")
    if fields["format"] > FORMAT_VERSION:
        raise InputError(
            f"{directory} has format {fields['format']}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade nearkin"
        )
    if fields["format"] < FORMAT_VERSION:
        fields = upgrade_manifest_fields(fields)
    fields["request"] = BuildRequest(**fields["request"])
    return Manifest(**fields)


def replace_manifest(directory: Path, manifest: Manifest) -> None:
    """Publish `manifest` atomically and durably, in the newest format. Call it with writes blocked."""
    # Settings may hold NumPy scalars. The checksum must be that of the fields as a reader parses them.
    fields = orjson.loads(orjson.dumps(asdict(manifest), option=orjson.OPT_SERIALIZE_NUMPY))
    del fields["format"]
    pending_path = directory / PENDING_MANIFEST_FILE
    pending_path.write_bytes(_encode_with_checksum({"format": FORMAT_VERSION, **fields}))
    sync_path(pending_path)
    pending_path.replace(directory / MANIFEST_FILE)
    sync_path(directory)


def _encode_with_checksum(fields: dict[str, Any]) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(orjson.dumps(fields))
    return orjson.dumps({**fields, "checksum": checksum}, option=orjson.OPT_INDENT_2)


def compute_checksum(path: Path) -> tuple[int, str]:
    """Return a file's size and XXH3 checksum."""
    with path.open("rb", buffering=0) as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_64)
        return file.tell(), digest.hexdigest()


def verify_files(directory: Path, manifest: Manifest) -> None:
    """Raise `DamagedError`, naming each file of the generation that differs from the manifest."""
    errors = []
    for name, (expected_size, expected_checksum) in manifest.files.items():
        path = directory / manifest.generation / name
        try:
            size, checksum = compute_checksum(path)
        except FileNotFoundError:
            errors.append(f"{path} is missing")
            continue
        if size != expected_size:
            errors.append(f"{path} has {size} bytes, expected {expected_size}")
        elif checksum != expected_checksum:
            errors.append(f"{path} does not match its checksum")
    if errors:
        raise DamagedError(f"{'; '.join(errors)}; {_RECOVERY_HINT}")


def get_file_signature(path: Path | str) -> FileSignature:
    """Return a value that changes whenever the file is written or replaced, even by a copy of itself.

    A failed `stat` counts as a change, so the caller opens the file and gets the error there.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (every search calls this, and pathlib doubles the cost)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def get_file_signatures(directory: Path, manifest: Manifest) -> list[FileSignature]:
    """Return the signature of each file of the generation."""
    return [get_file_signature(directory / manifest.generation / name) for name in manifest.files]


def compute_fingerprint(directory: Path, manifest: Manifest) -> str:
    """Return a digest of the files' checksums and signatures, with which a worker can skip `verify_files`."""
    return xxhash.xxh3_64_hexdigest(orjson.dumps([manifest.files, get_file_signatures(directory, manifest)]))
