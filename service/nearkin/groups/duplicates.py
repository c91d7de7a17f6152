"""Finding the items that are copies of each other, so that all but one of each group can be deleted."""

from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearkin.compute.parallel import map_in_threads, split_range
from nearkin.core import ProgressCallback, Rows
from nearkin.embed.image_lookup import find_image
from nearkin.embed.images import load_thumbnail
from nearkin.errors import InputError, NotFoundError
from nearkin.gallery.snapshot import Snapshot
from nearkin.groups.context_rows import add_context_rows
from nearkin.groups.image_comparison import (
    SIGNATURE_SIDE,
    LoadedImage,
    are_signatures_close,
    compute_signature,
    compute_signature_differences,
)
from nearkin.groups.neighbour_lists import NeighbourLists, find_components, find_euclidean_neighbours
from nearkin.models.groups import Duplicates, ImageSize

_CANDIDATE_COUNT = 8
"""The nearest items whose signatures are compared with an item's. More copies are joined transitively."""
_MAX_ORIGINALS_COMPARED = 3
_MAX_DISTANT_ORIGINALS = 64
"""The originals that are considered besides those of an item's neighbours. It keeps the work linear."""
_LOSSLESS_SIDE = 64
"""Up to this size, a thumbnail is a PNG."""
_OTHER_VIEW_RANK = 3
"""For most items, the neighbour at this rank is no copy, but at best another view."""
_OTHER_VIEW_FRACTION, _UNRELATED_FRACTION = 0.02, 0.0001
"""Without images, copies are within these fractions of the distances of another view and another object.

Screenshots that differ in one number can be as near as 0.0005 of the latter."""


def find_duplicate_groups(
    snapshot: Snapshot, directory: Path, rows: Rows, max_distance: float | None, progress: ProgressCallback
) -> Duplicates:
    """Group the live `rows` that have a copy, the best copy first. `directory` is the gallery's."""
    neighbours, vector_labels = _find_distinct_neighbours(snapshot, rows, progress)
    images = _ItemImages(snapshot, directory, rows)
    if max_distance is None:
        context = neighbours
        if len(rows) < snapshot.size:
            context = _find_distinct_neighbours(snapshot, add_context_rows(snapshot, rows), progress)[0]
        images.read_signatures(progress)
        labels = _link_candidates(neighbours, vector_labels, images, _estimate_copy_distance(context))
    else:
        distances = neighbours.get_distances()
        is_linked = np.isfinite(distances) & (distances <= np.float64(max_distance))
        labels = neighbours.find_components(is_linked)[vector_labels]
    components: dict[int, list[int]] = {}
    for item in np.flatnonzero(np.bincount(labels)[labels] > 1).tolist():
        components.setdefault(int(labels[item]), []).append(item)

    def split_component(items: list[int]) -> list[list[int]]:
        if max_distance is not None:
            return [images.sort_by_quality(items)]
        return images.group_copies(items, vector_labels, neighbours.table["row"])

    splits = map_in_threads(split_component, list(components.values()), progress, "Comparing images")
    groups = sorted((group for split in splits for group in split if len(group) > 1), key=len, reverse=True)
    ids = {item: snapshot.get_id(int(rows[item])) for group in groups for item in group}
    files = {id: images.files[item] for item, id in ids.items() if item in images.files}
    return Duplicates([[ids[item] for item in group] for group in groups], files)


def _find_distinct_neighbours(
    snapshot: Snapshot, rows: Rows, progress: ProgressCallback
) -> tuple[NeighbourLists, Rows]:
    """Return the neighbour lists among the distinct raw vectors of `rows`, and each row's index in them."""
    neighbours = find_euclidean_neighbours(snapshot, snapshot.raw_vectors, rows, progress)
    vector_labels = neighbours.find_equal_vectors()
    return neighbours.select_distinct(vector_labels, progress), vector_labels


def _link_candidates(
    neighbours: NeighbourLists, vector_labels: Rows, images: _ItemImages, copy_distance: float
) -> Rows:
    """Label the items that may be copies: by their signatures if both have an image, and else by distance."""
    first_items = np.unique(vector_labels, return_index=True)[1]
    neighbour_rows = neighbours.table["row"][:, 1 : _CANDIDATE_COUNT + 1]
    has_image = images.has_image[first_items]
    have_images = has_image[:, None] & has_image[neighbour_rows] & (neighbour_rows >= 0)
    is_linked = (neighbours.get_distances(_CANDIDATE_COUNT) <= copy_distance) & ~have_images
    sources, ranks = np.nonzero(have_images)
    for chunk in split_range(len(sources), 2048):
        pairs = sources[chunk], neighbour_rows[sources[chunk], ranks[chunk]]
        firsts, seconds = (images.signatures[first_items[ends]] for ends in pairs)
        is_linked[sources[chunk], ranks[chunk]] = are_signatures_close(firsts, seconds)
    sources, ranks = np.nonzero(is_linked)
    return find_components(len(neighbours), sources, neighbour_rows[sources, ranks])[vector_labels]


def _estimate_copy_distance(neighbours: NeighbourLists) -> float:
    """Return a distance that is far shorter than those between views of one object usually are."""
    if len(neighbours) < 2:
        return 0.0
    other_view = float(
        np.quantile(neighbours.get_distances(min(_OTHER_VIEW_RANK, len(neighbours) - 1))[:, -1], 0.75)
    )
    return min(
        _OTHER_VIEW_FRACTION * other_view, _UNRELATED_FRACTION * neighbours.estimate_unrelated_distance()
    )


def _are_copies(first: LoadedImage | None, second: LoadedImage | None) -> bool:
    return first is not None and second is not None and first.is_copy_of(second)


class _ItemImages:
    """The images of some rows: a thumbnail that is stored with the item, or else its file."""

    def __init__(self, snapshot: Snapshot, directory: Path, rows: Rows) -> None:
        image_path = snapshot.manifest.request.images
        self._snapshot, self._rows = snapshot, rows
        self._root = directory / image_path if image_path else None
        self.has_image = np.zeros(len(rows), np.bool_)
        self.signatures: NDArray[np.uint8] = np.zeros((0, SIGNATURE_SIDE**2, 3), np.uint8)
        self.files: dict[int, ImageSize] = {}

    def read_signatures(self, progress: ProgressCallback) -> None:
        """Fill `has_image` and `signatures`."""
        if not (self._root or self._snapshot.catalogue.has_thumbnails):
            return
        self.signatures = np.zeros((len(self._rows), SIGNATURE_SIDE**2, 3), np.uint8)

        def read_chunk(chunk: slice) -> None:
            for item, row in enumerate(self._rows[chunk].tolist(), chunk.start):
                thumbnail = self._snapshot.catalogue.get_thumbnail(row)
                if self._root and not thumbnail:
                    with suppress(NotFoundError):
                        thumbnail = load_thumbnail(self._root, self._snapshot.get_id(row), _LOSSLESS_SIDE)
                if thumbnail:
                    self.signatures[item], self.has_image[item] = compute_signature(thumbnail), True

        map_in_threads(read_chunk, split_range(len(self._rows), 32), progress, "Reading images")

    def sort_by_quality(self, items: list[int]) -> list[int]:
        """Record the sizes of the images of `items`, and return the items from the best to the worst."""
        self.files.update({item: image.file for item in items if (image := self._load_image(item))})
        return sorted(items, key=self._get_quality, reverse=True)

    def group_copies(self, items: list[int], vector_labels: Rows, neighbour_labels: Rows) -> list[list[int]]:
        """Split `items` into groups that each hold an original and then its copies.

        Each image is compared with the original of its group, so that a small copy cannot join two originals.
        `neighbour_labels` lists, for each of the `vector_labels`, itself and its nearest ones.
        """
        items, load_image = self.sort_by_quality(items), lru_cache(16)(self._load_image)
        groups: dict[int, list[int]] = {}
        originals_by_label: dict[int, list[int]] = {}
        for item in filter(self.files.__contains__, items):
            label, image = int(vector_labels[item]), load_image(item)
            nearby = (originals_by_label.get(other, ()) for other in neighbour_labels[label].tolist())
            candidates = np.array([*{*islice(groups, _MAX_DISTANT_ORIGINALS), *chain(*nearby)}], np.int64)
            differences = compute_signature_differences(self.signatures[candidates], self.signatures[item])
            closest = candidates[np.argsort(differences, kind="stable")[:_MAX_ORIGINALS_COMPARED]].tolist()
            original = next((other for other in closest if _are_copies(image, load_image(other))), item)
            groups.setdefault(original, []).append(item)
            if original not in originals_by_label.setdefault(label, []):
                originals_by_label[label].append(original)
        # Items without an image were linked by their vectors, which cannot say which original they copy.
        items_without_image = [item for item in items if item not in self.files]
        if len(groups) == 1:
            return [[*copies, *items_without_image] for copies in groups.values()]
        return [*groups.values(), items_without_image]

    def _get_quality(self, item: int) -> tuple[int, int]:
        file = self.files.get(item)
        return (file.width * file.height, file.bytes) if file else (0, 0)

    def _load_image(self, item: int) -> LoadedImage | None:
        row = int(self._rows[item])
        if thumbnail := self._snapshot.catalogue.get_thumbnail(row):
            return LoadedImage.load(thumbnail, is_thumbnail=True)
        if self._root:
            with suppress(NotFoundError, InputError):
                return LoadedImage.load(
                    find_image(self._root, self._snapshot.get_id(row)), is_thumbnail=False
                )
        return None
