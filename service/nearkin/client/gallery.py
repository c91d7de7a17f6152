"""`connect`, and `RemoteGallery`: the implementation of `BaseGallery` over HTTP."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypedDict, Unpack, override

import numpy as np
import orjson
import urllib3
from numpy.typing import ArrayLike

from nearkin import limits
from nearkin.client import chunking
from nearkin.client.chunking import ChunkedWrite
from nearkin.client.serialization import (
    build_batch_request,
    decode_hits,
    decode_item,
    decode_result,
    encode_body,
    encode_image,
    encode_item,
    encode_json,
    encode_options,
    encode_query,
    encode_vector,
    quote_path_segment,
)
from nearkin.client.transport import Request, Transport
from nearkin.compute.vector_validation import as_vectors, convert_query_list
from nearkin.core import Floats, Metadata, Metric, ProgressCallback, ignore_progress
from nearkin.embed.images import Box, ImageInput
from nearkin.errors import InputError, LimitError
from nearkin.gallery.filters import FilterLike
from nearkin.gallery.interface import (
    BaseGallery,
    BatchKeywords,
    IdentifyKeywords,
    SearchKeywords,
    validate_put_arguments,
    validate_query_form,
)
from nearkin.gallery.results import Info, Item, Page
from nearkin.models.galleries import FitBody, FitResult
from nearkin.models.groups import (
    ClusterBody,
    Clustering,
    Duplicates,
    DuplicatesBody,
    Identification,
    IdentifyBatchReply,
    IdentifyOptions,
)
from nearkin.models.items import FieldValue
from nearkin.models.search import Hit, QueryOptions, SearchOptions, pop_camera_list, validate_camera_count
from nearkin.rerank.settings import Rerank, RerankLike
from nearkin.store.item_validation import (
    encode_metadata,
    validate_ids,
    validate_ids_or_filter,
    validate_patches,
)

_DEFAULT_TIMEOUT_SECONDS = 300
_DEFAULT_RETRIES = 5
LOCAL_ONLY_NAMES = (
    "backup",
    "get_snapshot",
    "jaccard",
    "set_defaults",
    "source_queries",
    "sync_directory",
    "verify",
)
"""The members of `Gallery` that are not part of `BaseGallery`, because they need its directory."""
_NO_GALLERY = {"gallery": None}
"""The query parameters of a route that has a gallery's name in its path."""


class CreateKeywords(TypedDict, total=False):
    """The optional fields of `PUT /galleries/{name}` as keyword arguments."""

    model: str | None
    metric: Metric
    index: str | None
    k1: int | None
    k2: int | None


def connect(
    url: str,
    api_key: str | None = None,
    gallery: str | None = None,
    *,
    timeout: float = _DEFAULT_TIMEOUT_SECONDS,
    retries: int = _DEFAULT_RETRIES,
) -> RemoteGallery:
    """Connect to a gallery that `nearkin serve` serves, and check that it answers.

    Args:
        url: the server's URL, such as `http://localhost:8000`.
        api_key: a read-only or read-write key. Default: the generated key of a server on this machine.
        gallery: a gallery's name or an alias. Default: the server's default gallery.
        timeout: the seconds to wait for a reply. Jobs such as `cluster` have no timeout.
        retries: the maximum number of retries after a busy server or a lost connection.
    """
    return RemoteGallery(Transport(url, api_key, gallery, timeout, retries))


class RemoteGallery(BaseGallery):
    """A gallery on a server. `BaseGallery` documents the methods that it overrides.

    A write that fits one request is atomic. A larger one is validated as a whole, and then sent to one
    gallery in chunks, each of which is atomic.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.name = self.info().name

    def __repr__(self) -> str:
        return f"<RemoteGallery {self.name!r} at {self._transport.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # A type checker would accept every name.

        def __getattr__(self, name: str) -> NoReturn:
            if name in LOCAL_ONLY_NAMES:
                raise AttributeError(f"{name} needs the gallery's directory; use nearkin.Gallery.open")
            raise AttributeError(f"RemoteGallery has no attribute {name!r}")

    @classmethod
    def create(
        cls,
        url: str,
        name: str,
        dimension: int | None = None,
        *,
        api_key: str | None = None,
        **options: Unpack[CreateKeywords],
    ) -> Self:
        """Create an empty gallery on a server that was started with `--root`, and connect to it.

        Args:
            url: the server's URL.
            name: the gallery's name. One that exists raises `ConflictError`.
            dimension: the length of each vector. It may be omitted with `model`.
            api_key: a read-write key, as for `connect`.
            **options: `model`, which the server must allow; `metric`, `index`, `k1` and `k2`, as in
                `Gallery.create`.
        """
        transport = Transport(url, api_key, name, _DEFAULT_TIMEOUT_SECONDS, _DEFAULT_RETRIES)
        route, body = f"/galleries/{quote_path_segment(name)}", encode_body(dimension=dimension, **options)
        transport.send(Request("PUT", route, body, _NO_GALLERY, is_write=True, is_idempotent=False))
        return cls(transport)

    def alias(self, name: str, *, discard_writes: bool = False) -> None:
        """Point the alias `name` to this gallery, atomically if it pointed to another.

        This gallery first gets the other's writes that it lacks, or `ConflictError` is raised if it cannot.
        `discard_writes` switches without them.
        """
        route = f"/aliases/{quote_path_segment(name)}"
        body = encode_body(gallery=self.info().name, discard_writes=discard_writes)
        self._transport.send(Request("PUT", route, body, _NO_GALLERY, is_write=True))

    def drop(self) -> None:
        """Remove this gallery from the server permanently."""
        if self._transport.gallery is None:
            raise InputError("the default gallery cannot be dropped unnamed; connect with gallery=NAME")
        route = f"/galleries/{quote_path_segment(self._transport.gallery)}"
        self._transport.send(Request("DELETE", route, None, _NO_GALLERY, is_write=True, is_idempotent=False))

    def close(self) -> None:
        """Close the connections to the server. The next call opens a new one."""
        self._transport.close()

    @override
    def info(self) -> Info:
        return chunking.fetch_info(self._transport)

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
        fields = encode_options(SearchOptions.from_keywords(dict(options)))
        if image is not None:
            return decode_hits(self._post_image("/search/image", image, box, options=encode_json(fields)))
        return decode_hits(
            self._post("/search", fields | encode_query(vector, id, vectors, ids) | {"text": text})
        )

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
        keywords = {**options, "k": k, "camera": camera}
        cameras = pop_camera_list(keywords)
        search_options = SearchOptions.from_keywords(keywords)
        rows = convert_query_list(vectors)
        if not len(rows):
            return []
        queries, fields = as_vectors(rows, None, "query {}".format), encode_options(search_options)
        validate_camera_count(cameras, len(queries))
        query_bytes = queries[0].nbytes * 4 // 3 + len(encode_json(fields))
        batch_size = chunking.compute_batch_size(search_options, query_bytes)
        transport = self._transport
        if len(queries) > batch_size:
            transport = transport.copy_for_gallery(self.info().name)
        results: list[list[Hit]] = []
        for start in range(0, len(queries), batch_size):
            chunk = slice(start, start + batch_size)
            request = build_batch_request(queries[chunk], fields, cameras and cameras[chunk])
            with chunking.offset_error_indices(start):
                results += map(decode_hits, transport.send(request)["results"])
            progress("Searching", len(results), len(queries))
        return results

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
        if isinstance(ids, str):
            raise InputError(f"ids is the string {ids!r:.60}; give a list of ids")
        if len(ids) > limits.POOL:
            raise LimitError(f"there are {len(ids)} candidates; the limit is {limits.POOL}")
        ids = validate_ids(ids, "candidate")
        fields = encode_options(QueryOptions.from_keywords({"camera": camera})) | encode_query(vector, id)
        fields |= {"metric": metric, "rerank": Rerank.parse(rerank).to_json()}
        if vectors is None or not ids:
            return decode_hits(self._post("/rerank", fields | {"ids": ids}))
        rows = as_vectors(vectors, None, "candidate {}".format)
        if len(rows) != len(ids):
            raise InputError(f"there are {len(ids)} ids for {len(rows)} candidate vectors; give one for each")
        candidates = [{"id": id, "vector": encode_vector(row)} for id, row in zip(ids, rows, strict=True)]
        return decode_hits(self._post("/rerank", fields | {"candidates": candidates}))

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
        fields = encode_options(IdentifyOptions.from_keywords(dict(options)))
        reply = self._post("/identify", fields | encode_query(vector, id, vectors, ids))
        return decode_result(Identification, reply)

    @override
    def identify_batch(
        self,
        vectors: Iterable[ArrayLike],
        *,
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[IdentifyKeywords],
    ) -> list[Identification]:
        identify_options, rows = IdentifyOptions.from_keywords(dict(options)), convert_query_list(vectors)
        if not len(rows):
            return []
        queries, fields = as_vectors(rows, None, "query {}".format), encode_options(identify_options)
        batch_size = min(identify_options.max_batch_size, chunking.CHUNK_BYTES // (2 * queries[0].nbytes))
        transport = self._transport
        if len(queries) > batch_size:
            transport = transport.copy_for_gallery(self.info().name)
        results: list[Identification] = []
        for start in range(0, len(queries), batch_size):
            body = encode_body(
                vectors=list(map(encode_vector, queries[start : start + batch_size])), **fields
            )
            with chunking.offset_error_indices(start):
                reply = transport.send(Request("POST", "/identify/batch", body))
            results += decode_result(IdentifyBatchReply, reply).results
            progress("Identifying", len(results), len(queries))
        return results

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
        body = ClusterBody.from_keywords(
            {
                "resolution": resolution,
                "by": by,
                "must_link_by": must_link_by,
                "seed_by": seed_by,
                "filter": filter,
            }
        )
        return decode_result(Clustering, self._post("/cluster", dict(body), progress))

    @override
    def duplicates(
        self,
        *,
        max_distance: float | None = None,
        filter: FilterLike | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Duplicates:
        body = DuplicatesBody.from_keywords({"max_distance": max_distance, "filter": filter})
        return decode_result(Duplicates, self._post("/duplicates", dict(body), progress))

    @override
    def embed(self, picture: ImageInput, box: Box | None = None) -> Floats:
        return np.array(self._post_image("/embed", picture, box)["vector"], np.float32)

    @override
    def __contains__(self, id: str) -> bool:
        return self.count({"$id": str(id)}) > 0

    @override
    def get(self, id: str) -> Item:
        return decode_item(self._transport.send(Request("GET", f"/items/{quote_path_segment(str(id))}")))

    @override
    def count(self, filter: FilterLike | None = None) -> int:
        return self.page(filter, limit=1).count

    @override
    def page(
        self,
        filter: FilterLike | None = None,
        cursor: str | None = None,
        offset: int = 0,
        limit: int = 100,
        vectors: bool = False,
    ) -> Page:
        if isinstance(limit, int) and limit > limits.BATCH:
            raise LimitError(f"limit is {limit}; a page holds at most {limits.BATCH} items")
        parameters = {"cursor": cursor or None, "offset": offset, "limit": limit}
        if filter is not None:
            parameters["filter"] = encode_json(filter)
        if vectors:
            parameters["vectors"] = "base64"
        reply = self._transport.send(Request("GET", "/items", parameters=parameters))
        items = list(map(decode_item, reply["items"]))
        return Page(items, reply["next"], reply["offset"], reply["count"], reply["size"])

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
        rows: Any = vectors
        if pictures is not None and has_images:
            rows = chunking.convert_optional_vectors(rows, pictures)
        else:
            rows, pictures = as_vectors(rows, None, "item {}".format), [None] * len(ids)
        if metadata is None:
            metadata = [None] * len(ids)
        if not len(ids) == len(rows) == len(metadata):
            raise InputError(
                f"there are {len(ids)} ids, {len(rows)} vectors and {len(metadata)} metadata; "
                "give as many of each"
            )
        if boxes is None:
            boxes = [None] * len(ids)
        items = list(
            zip(ids, map(encode_metadata, metadata, ids, strict=True), rows, pictures, boxes, strict=True)
        )
        max_length = chunking.MAX_IMAGES_PER_REQUEST if has_images else limits.BATCH
        request = Request("PUT", "/items", is_write=True)
        write = ChunkedWrite(request, "items", items, lambda item: encode_item(*item), max_length)
        write.send(self._transport, partial(chunking.validate_put_contents, rows, pictures), progress)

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
        id_list = validate_ids_or_filter(ids, filter)
        shared_patch, patches_by_id = validate_patches(id_list, metadata)
        request = Request("PATCH", "/items", is_write=True)
        if id_list is None:
            patch = orjson.loads(encode_metadata(shared_patch, "the patch"))
            # A repeated request would count the items that match after the change.
            request = replace(request, body=encode_body(filter=filter, metadata=patch), is_idempotent=False)
            return int(self._transport.send(request)["count"])

        def encode_patch(id: str) -> bytes:
            return encode_item(id, encode_metadata(patches_by_id.get(id, shared_patch), id))

        write = ChunkedWrite(request, "items", id_list, encode_patch, limits.BATCH, bool(missing_ok))
        return self._write_by_id(write, progress)

    @override
    def delete(
        self,
        ids: Sequence[str] | str | None = None,
        *,
        filter: FilterLike | None = None,
        missing_ok: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        id_list = validate_ids_or_filter(ids, filter)
        # A repeated request would fail on the deleted ids. With a filter or missing_ok it only counts fewer.
        request = Request("POST", "/items/delete", is_write=True, is_idempotent=id_list is None or missing_ok)
        if id_list is None:
            return int(self._transport.send(replace(request, body=encode_body(filter=filter)))["count"])
        write = ChunkedWrite(request, "ids", id_list, orjson.dumps, limits.BATCH, bool(missing_ok))
        return self._write_by_id(write, progress)

    @override
    def compact(self, *, only_if_due: bool = False, progress: ProgressCallback = ignore_progress) -> None:
        if not only_if_due:
            self._transport.send(Request("POST", "/compact"), progress)

    @override
    def fit_whitening(
        self,
        by: str | None = None,
        *,
        force: bool = False,
        reset: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> FitResult:
        body = encode_body(**dict(FitBody.from_keywords({"by": by, "force": force, "reset": reset})))
        reply = self._transport.send(Request("POST", "/fit", body, is_write=True), progress)
        return decode_result(FitResult, reply)

    @override
    def export(
        self,
        out: Path | str,
        *,
        filter: FilterLike | None = None,
        overwrite: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> int:
        from nearkin.formats.item_export import get_page_size, write_export
        from nearkin.formats.vector_file import VectorFile

        info = self.info()
        # Pages from two galleries behind one alias could mix the vectors of two models.
        source = RemoteGallery(self._transport.copy_for_gallery(info.name))

        def iter_files() -> Iterator[VectorFile]:
            for page in source._iter_pages(filter, True, get_page_size(info.dimension)):
                ids, metadata = [item.id for item in page.items], [item.metadata for item in page.items]
                yield VectorFile(np.array([item.vector for item in page.items]), ids, metadata)
                progress("Exporting", page.offset + len(page.items), page.count)

        return write_export(Path(out), iter_files(), info.dimension, info.metric, overwrite)

    @override
    def _list_value_counts(
        self, field: str, filter: FilterLike | None, limit: int | None
    ) -> list[tuple[FieldValue, int]]:
        reply = self._post("/facets", {"field": field, "filter": filter, "limit": limit})
        return [(entry["value"], entry["count"]) for entry in reply["values"]]

    def _post(self, route: str, fields: dict[str, Any], progress: ProgressCallback | None = None) -> Any:
        return self._transport.send(Request("POST", route, encode_body(**fields)), progress)

    def _post_image(self, route: str, image: ImageInput, box: Box | None, **fields: str) -> Any:
        content, edges = encode_image(image, box)
        form: dict[str, str | tuple[str, bytes]] = {"image": ("image", content), **fields}
        if edges is not None:
            form["box"] = encode_json(edges)
        body, content_type = urllib3.encode_multipart_formdata(form)
        return self._transport.send(Request("POST", route, body, content_type=content_type))

    def _write_by_id(self, write: ChunkedWrite, progress: ProgressCallback) -> int:
        def validate_target(target: Info) -> None:
            if not write.missing_ok:
                chunking.validate_ids_exist(self._transport, write.items, target)

        return write.send(self._transport, validate_target, progress)
