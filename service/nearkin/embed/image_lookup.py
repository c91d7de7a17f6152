"""List the images of a directory, and find an id's image in a directory or zip file, never outside it."""

import functools
import os
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from nearkin import limits
from nearkin.errors import NotFoundError
from nearkin.paths import is_directory, is_file

SUPPORTED_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .gif .bmp .tif .tiff .ppm .pgm .pbm .pnm .avif .heic .heif .hif"
)
# These images are reported as unreadable, whereas files with other suffixes are ignored.
UNSUPPORTED_SUFFIXES = ".jxl .jp2 .psd .svg .eps .dng .cr2 .cr3 .nef .arw .orf .raf .rw2"
IMAGE_SUFFIXES = frozenset(f"{SUPPORTED_SUFFIXES} {UNSUPPORTED_SUFFIXES}".split())
SYSTEM_DIRECTORIES = frozenset(
    {"__macosx", "@eadir", "$recycle.bin", "#recycle", "system volume information"}
)
LISTING_TTL_SECONDS = 300


def is_image_path(relative_path: str) -> bool:
    """Return whether a path has an image suffix and no hidden or system component."""
    path = PurePosixPath(relative_path)
    return path.suffix.lower() in IMAGE_SUFFIXES and not any(map(_is_ignored, path.parts))


def list_images(directory: Path) -> tuple[list[str], dict[str, str]]:
    """Return the sorted relative paths of the images, and the error of each unreadable subdirectory."""
    if not is_directory(directory):
        raise NotFoundError(f"{directory} is not a directory: give the directory that holds the images")
    relative_paths, errors = [], {}

    def record_error(error: OSError) -> None:
        errors[Path(error.filename).relative_to(directory).as_posix()] = str(error.strerror)

    for parent_name, subdirectories, file_names in os.walk(directory, onerror=record_error, followlinks=True):
        parent = Path(parent_name)
        ancestors = {path.resolve() for path in (parent, *parent.parents)}  # A link to one is a cycle.
        subdirectories[:] = [
            name
            for name in subdirectories
            if not _is_ignored(name) and (parent / name).resolve() not in ancestors
        ]
        prefix = "".join(f"{part}/" for part in parent.relative_to(directory).parts)
        relative_paths += [prefix + name for name in file_names if is_image_path(name)]
    return sorted(relative_paths), errors


class ImageNameIndex:
    """Finds images by relative path, with or without the directory and the suffix."""

    def __init__(self, relative_paths: Iterable[str]) -> None:
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for relative_path in relative_paths:
            for key in (relative_path, relative_path.rpartition(".")[0]):
                self._by_path[key].append(relative_path)
                self._by_name[key.rpartition("/")[2]].append(relative_path)

    def find_all(self, name: str) -> list[str]:
        """Return the paths that match `name`. An exact match excludes the others."""
        matches = self._by_path.get(name) or self._by_name.get(name, [])
        if name in matches:
            return [name]
        return matches

    def find_one(self, name: str) -> str | None:
        """Return the first path that matches `name`, or None unless all matches share one directory."""
        matches = self.find_all(name)
        directories = {path.rpartition("/")[0] for path in matches}
        if len(directories) != 1:
            return None
        return matches[0]


def find_image(root: Path, id: str) -> Path | bytes:
    """Return the path of the image `id` in the directory `root`, or its bytes if `root` is a zip file.

    `id` may lack its suffix, and also its directory if the file name is unique.
    """
    image: Path | bytes | None
    try:
        image = _find_in_directory(root.resolve(), id) if is_directory(root) else _read_from_zip(root, id)
    except OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error:
        image = None
    if image is None:
        raise NotFoundError(f"there is no image for the id {id[:200]!r} among the gallery's images")
    return image


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_DIRECTORIES


def _find_in_directory(root: Path, id: str) -> Path | None:
    relative_path: str | None = id
    if not (is_image_path(id) and not Path(id).is_absolute() and is_file(root / id)):
        relative_path = _index_directory(root, int(time.monotonic() / LISTING_TTL_SECONDS)).find_one(id)
    if relative_path is None:
        return None
    path = (root / relative_path).resolve()
    if path.is_relative_to(root) and is_file(path):
        return path
    return None


def _read_from_zip(root: Path, id: str) -> bytes | None:
    archive, name_index = _open_zip(root, root.stat().st_mtime_ns, os.getpid())
    member_name = name_index.find_one(id)
    if member_name is None or archive.getinfo(member_name).file_size > limits.IMAGE_BYTES:
        return None
    with archive.open(member_name) as member:
        return member.read(limits.IMAGE_BYTES)


@functools.lru_cache(maxsize=8)
def _index_directory(root: Path, time_bucket: int) -> ImageNameIndex:
    """Index a directory. `time_bucket` is only a cache key, which makes the entry expire."""
    return ImageNameIndex(list_images(root)[0])


@functools.lru_cache(maxsize=8)
def _open_zip(path: Path, mtime_ns: int, pid: int) -> tuple[zipfile.ZipFile, ImageNameIndex]:
    """Open and index a zip file. `pid` is only a cache key: forked workers would share a file offset."""
    archive = zipfile.ZipFile(path)
    return archive, ImageNameIndex(filter(is_image_path, archive.namelist()))
