"""`BaseGallery`, which the local and the remote gallery implement. It imports neither numba nor FAISS."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from numbers import Integral
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from nearkin import limits
from nearkin.core import Doubles, Floats, Metadata, Metric, ProgressCallback, ignore_progress
from nearkin.embed.images import Box, ImageInput, validate_box
from nearkin.errors import InputError, LimitError
from nearkin.gallery.filters import FilterLike
from nearkin.gallery.results import Info, Item, Page
from nearkin.models.galleries import FitResult
from nearkin.models.groups import Clustering, Duplicates, Identification
from nearkin.models.items import FieldValue
from nearkin.models.search import Hit, IdArray
from nearkin.rerank.settings import RerankLike
from nearkin.store.item_validation import validate_id_list

_MAX_PAGE_VECTOR_BYTES = 32 * limits.MIB


class QueryKeywords(TypedDict, total=False):
    """The fields of `QueryOptions` as keyword arguments. None selects the default."""

    unlike: Sequence[str | ArrayLike] | None
    camera: str | int | None


class BatchKeywords(TypedDict, total=False):
    """The fields of `SearchOptions` that the batch methods do not declare as parameters."""

    unlike: Sequence[str | ArrayLike] | None
    offset: int | None
    exact: bool | None
    rerank: RerankLike
    filter: FilterLike | None
    max_distance: float | None
    group_by: str | None
    group_size: int | None
    exclude_own_group: bool | None
    explain: bool | None


class SearchKeywords(BatchKeywords, QueryKeywords, total=False):
    """The fields of `SearchOptions` as keyword arguments."""

    k: int | None


class IdentifyKeywords(QueryKeywords, total=False):
    """The fields of `IdentifyOptions` as keyword arguments."""

    by: str | None
    false_alarm_rate: float | None
    k: int | None
    filter: FilterLike | None


class BaseGallery(ABC):
    """A gallery in a directory or on a server. Threads may share it, and it can be pickled.

    A call sees every write that was acknowledged before it began. A write is atomic, and durable when it
    returns. A `progress` argument is called with the name of a step, the units done and the total units.
    """

    name: str

    @abstractmethod
    def info(self) -> Info:
        """Describe the gallery: its size, dimension, metric, index, recall and re-ranking settings."""

    @abstractmethod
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
        """Return the hits of one query, best first.

        Args:
            vector: the query.
            id: an item to use as the query. It is excluded from its own hits.
            vectors: several views of one object, as one query.
            ids: items that are views of it, with or without `vectors`. They are excluded from the hits.
            image: a path, the bytes of a file, a PIL image or an RGB array. If the gallery has local
                features, the first 200 hits are verified geometrically; `rerank={"geometric": N}` sets N.
            box: the region of `image` to use, as x1, y1, x2, y2 in pixels.
            text: a description, if the model has a text encoder. By default its hits are not re-ranked.
            **options: the other fields of `POST /search`, such as `k`, `filter`, `rerank` and `camera`.
        """

    @abstractmethod
    def search_batch(
        self,
        vectors: Iterable[ArrayLike],
        *,
        k: int | None = None,
        camera: ArrayLike | None = None,
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[BatchKeywords],
    ) -> list[list[Hit]]:
        """Return the hits that `search` gives for each row of `vectors`.

        `camera` is one camera for all queries, or a sequence with one for each.
        """

    def search_arrays(
        self,
        vectors: Iterable[ArrayLike],
        k: int = 10,
        *,
        camera: ArrayLike | None = None,
        **options: Unpack[BatchKeywords],
    ) -> tuple[Doubles, IdArray]:
        """Return the hits of `search_batch` as two (queries, k) arrays, `distances` and `ids`.

        Where a query has fewer than `k` hits, the distance is infinity and the id is None.
        """
        hit_lists = self.search_batch(vectors, k=k, camera=camera, **options)
        distances, ids = np.full((len(hit_lists), k), np.inf), np.full((len(hit_lists), k), None)
        for index, hits in enumerate(hit_lists):
            distances[index, : len(hits)] = [hit.distance for hit in hits]
            ids[index, : len(hits)] = [hit.id for hit in hits]
        return distances, ids

    @abstractmethod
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
        """Re-order the candidates that another engine found, and return them as hits.

        Args:
            ids: the candidates. They are items of this gallery, unless `vectors` is given.
            vector: the query.
            id: an item to use as the query.
            vectors: the candidates' own vectors, of any dimension.
            metric: the metric of `vectors`. Default: the gallery's.
            rerank: the method and its settings. With `vectors`, the default method is `pool`.
            camera: the query's camera.
        """

    @abstractmethod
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
        """Return the identity that a query shows. `identity` is None if it is not enrolled.

        Args:
            vector: the query.
            id: an item to use as the query. It does not count as enrolled.
            vectors: several views of one object, as one query.
            ids: items that are views of it, with or without `vectors`. They do not count as enrolled.
            image: an image, as in `search`.
            box: the region of `image` to use.
            **options: `by`, the metadata field that holds identities (`identity` or `label`);
                `false_alarm_rate`, the fraction of impostors that may be accepted (0.01); `k`, the number
                of candidates (5); and `filter`, `unlike` and `camera`, as in `search`.
        """

    @abstractmethod
    def identify_batch(
        self,
        vectors: Iterable[ArrayLike],
        *,
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[IdentifyKeywords],
    ) -> list[Identification]:
        """Return what `identify` gives for each row of `vectors`."""

    @abstractmethod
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
        """Group the items that show the same object. Each item is in one cluster; the largest come first.

        Args:
            resolution: above 1 gives finer clusters, and below 1 coarser ones.
            by: the metadata field to score the clusters against. Default: `identity` or `label`.
            must_link_by: items with equal values of this field, such as a tracklet id, stay together.
            seed_by: items with equal values of this field stay together, and with different values apart.
            filter: cluster only the items that match it.
            progress: receives the progress of each step.
        """

    @abstractmethod
    def duplicates(
        self,
        *,
        max_distance: float | None = None,
        filter: FilterLike | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Duplicates:
        """Group the items that are exact or near duplicates of each other, the largest group first.

        The first item of a group has the most pixels, and then the largest file.

        Args:
            max_distance: items within this distance are duplicates; 0 finds exact ones. By default the
                images decide if the gallery has them, and otherwise only nearly equal vectors count.
            filter: compare only the items that match it.
            progress: receives the progress of each step.
        """

    @abstractmethod
    def embed(self, picture: ImageInput, box: Box | None = None) -> Floats:
        """Return the vector of an image, computed with the gallery's model.

        Args:
            picture: a path, the bytes of a file, a PIL image or an RGB array.
            box: the region to embed, as x1, y1, x2, y2 in pixels.
        """

    def __len__(self) -> int:
        return self.count()

    @abstractmethod
    def __contains__(self, id: str) -> bool: ...

    @abstractmethod
    def get(self, id: str) -> Item:
        """Return the item with this id, or raise `NotFoundError`."""

    @abstractmethod
    def count(self, filter: FilterLike | None = None) -> int:
        """Count the items that match `filter`, or all items."""

    def count_values(
        self, field: str, filter: FilterLike | None = None, *, limit: int | None = None
    ) -> dict[FieldValue, int]:
        """Return each value of a metadata field with its number of items, the most frequent first.

        An item counts once for each distinct value in a list, and not at all if the field is missing or null.

        Args:
            field: the field's name. Dots reach into nested objects and lists.
            filter: count only the items that match it.
            limit: return only this many values.
        """
        if not isinstance(field, str):
            raise InputError(f"field is {field!r:.60}; give the name of a metadata field")
        if limit is not None and not (isinstance(limit, Integral) and limit >= 1):
            raise InputError(f"limit is {limit!r:.60}; give an integer from 1, or None")
        counts = self._list_value_counts(field, filter, limit)
        counts_by_value = dict(counts)
        if len(counts_by_value) < len(counts):
            raise InputError(
                f"the field {field!r:.200} has both booleans and the number 0 or 1, which are equal as keys "
                "of a dict; pass a filter that selects one of the two types"
            )
        return counts_by_value

    @abstractmethod
    def page(
        self,
        filter: FilterLike | None = None,
        cursor: str | None = None,
        offset: int = 0,
        limit: int = 100,
        vectors: bool = False,
    ) -> Page:
        """Return one page of items, in the order in which they were first written.

        Args:
            filter: list only the items that match it. Pass it again with each cursor.
            cursor: the `next` of the previous page. Following it returns each item that exists throughout
                exactly once, across writes and compactions.
            offset: the number of items to skip, as an alternative to `cursor`.
            limit: the maximum number of items on the page.
            vectors: include each item's vector.
        """

    def items(self, filter: FilterLike | None = None, vectors: bool = False) -> Iterator[Item]:
        """Yield the items of all pages. The loop may write to the gallery.

        Args:
            filter: yield only the items that match it.
            vectors: include each item's vector.
        """
        page_size = limits.BATCH
        if vectors:
            page_size = min(page_size, _MAX_PAGE_VECTOR_BYTES // (4 * self.info().dimension))
        for page in self._iter_pages(filter, vectors, page_size):
            yield from page.items

    @abstractmethod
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
        """Add items, or replace the items with these ids.

        Args:
            ids: one id for each item.
            vectors: an N × D array. With `pictures`, a list with None for each item that has an image.
            metadata: a mapping or None for each item.
            pictures: an image as in `search`, or None, for each item. It is embedded with the gallery's
                model, and its thumbnail and local features are stored.
            boxes: the region of each item's image to use, or None for all of it.
            progress: called when the write is done, and by a remote gallery after each request.
        """

    @abstractmethod
    def patch(
        self,
        ids: Sequence[str] | str | None = None,
        metadata: Metadata | Sequence[Metadata] | None = None,
        *,
        filter: FilterLike | None = None,
        missing_ok: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        """Change only the metadata of items, and return how many were named or matched.

        Args:
            ids: the items to change. An unknown id raises `NotFoundError`, and nothing changes.
            metadata: one merge patch (RFC 7396) for all items, or a list with one for each id.
                Objects merge, None removes a field, and any other value replaces the old one.
            filter: change the items that match it, as an alternative to `ids`.
            missing_ok: skip unknown ids.
            progress: called when the write is done, and by a remote gallery after each request.
        """

    @abstractmethod
    def delete(
        self,
        ids: Sequence[str] | str | None = None,
        *,
        filter: FilterLike | None = None,
        missing_ok: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        """Delete items, and return how many. The next compaction erases their data from the disk.

        Args:
            ids: the items to delete. An unknown id raises `NotFoundError`, and nothing is deleted.
            filter: delete the items that match it, as an alternative to `ids`.
            missing_ok: skip unknown ids, which makes the call idempotent.
            progress: called when the write is done, and by a remote gallery after each request.
        """

    @abstractmethod
    def compact(self, *, only_if_due: bool = False, progress: ProgressCallback = ignore_progress) -> None:
        """Merge the writes into a new generation, and erase deleted items from the disk.

        Args:
            only_if_due: compact only past a threshold of size or age. A remote gallery then does nothing,
                since its server compacts at those thresholds.
            progress: receives the progress of each step.
        """

    @abstractmethod
    def fit_whitening(
        self,
        by: str | None = None,
        *,
        force: bool = False,
        reset: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> FitResult:
        """Learn a within-class whitening from the items' labels, and apply it if held-out items gain.

        Callers still send and get the raw vectors. `nearkin.fit` judges the gain on ground truth instead.

        Args:
            by: the metadata field of the classes. Default: `identity`, or else `label`.
            force: apply it even without a gain. Without labels, it is then learned from clusters.
            reset: remove the gallery's whitening instead.
            progress: receives the progress of each step.
        """

    @abstractmethod
    def export(
        self,
        out: Path | str,
        *,
        filter: FilterLike | None = None,
        overwrite: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        """Write the items to a local file that a build can read, and return how many were written.

        Args:
            out: a path that ends in `.npz`, `.parquet` or `.jsonl`.
            filter: write only the items that match it.
            overwrite: replace an existing file.
            progress: called after each page of items.
        """

    @abstractmethod
    def _list_value_counts(
        self, field: str, filter: FilterLike | None, limit: int | None
    ) -> list[tuple[FieldValue, int]]: ...

    def _iter_pages(self, filter: FilterLike | None, vectors: bool, page_size: int) -> Iterator[Page]:
        page = self.page(filter, limit=page_size, vectors=vectors)
        yield page
        while page.next is not None:
            page = self.page(filter, page.next, limit=page_size, vectors=vectors)
            yield page


def validate_query_form(image: ImageInput | None, box: Box | None, text: str | None, *others: object) -> None:
    """Reject a query that combines `image` or `text` with any of its other forms, or `box` with no image."""
    if box is not None and image is None:
        raise InputError("box requires an image; give one, or omit box")
    if sum(form is not None for form in (image, text, *others)) > 1:
        raise InputError("a query by image or text takes no other image, text, vector or id")
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise InputError(f"text is {text!r:.60}; give a description of what to find")
    if text is not None and len(text) > limits.TEXT_LENGTH:
        raise LimitError(f"text has {len(text)} characters; the limit is {limits.TEXT_LENGTH}")


def validate_put_arguments(
    ids: Sequence[str],
    vectors: ArrayLike | Sequence[ArrayLike | None] | None,
    images: Sequence[ImageInput | None] | None,
    boxes: Sequence[Box | None] | None,
) -> tuple[list[str], bool]:
    """Return the validated ids of a `put`, and whether any item has an image."""
    if isinstance(ids, str):
        raise InputError(f"ids is the string {ids!r:.60}; give a list of ids")
    ids = validate_id_list(ids)
    for name, values in (("pictures", images), ("boxes", boxes)):
        if values is not None and (isinstance(values, str | bytes) or not isinstance(values, Sized)):
            raise InputError(f"{name} is a {type(values).__name__}; give a list with an entry for each id")
        if values is not None and len(values) != len(ids):
            raise InputError(f"there are {len(ids)} ids and {len(values)} {name}; give as many of each")
    for index, box in enumerate(() if boxes is None else boxes):
        if box is not None:
            validate_box(box)
            if images is None or images[index] is None:
                raise InputError(f"item {index} has a box but no image")
    has_images = images is not None and any(image is not None for image in images)
    if ids and vectors is None and not has_images:
        raise InputError("the items have neither vectors nor images; give one of the two for each")
    return ids, has_images
