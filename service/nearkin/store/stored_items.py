"""The ids and metadata of a generation, as mapped arrays, with an index of each."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import xxhash

from nearkin.core import Offsets
from nearkin.embed.image_lookup import is_image_path
from nearkin.paths import path_exists
from nearkin.store import terms
from nearkin.store.postings import Postings, index_metadata
from nearkin.store.source_files import ORIGIN_UNKNOWN, VERSION_UNKNOWN, SourceFiles
from nearkin.store.staging import StagedGeneration, load_array

_THUMBNAILS, _SERIALS, _FORMER_FIELDS = "thumbnails", "serials", "former_fields"
_LOCAL_FEATURES = "local_features"
_STRINGS_PER_WRITE = 256
_EMPTY_CONTAINER = re.compile(rb'":(?:\[\]|\{\})')


class ByteStringArray(Sequence[bytes]):
    """Byte strings, stored as one array of bytes and one of offsets."""

    def __init__(self, generation: Path, name: str) -> None:
        self.data, self.offsets = load_array(generation, name), load_array(generation, f"{name}.offsets")
        # Indexing these is quicker than indexing the arrays.
        self._bytes, self._offsets = self.data.data, self.offsets.data

    @staticmethod
    def save(staged: StagedGeneration, name: str, strings: Sequence[bytes]) -> None:
        """Store byte strings in a staged generation."""
        offsets = np.fromiter((0, *map(len, strings)), np.int64).cumsum()
        batches = itertools.batched(strings, _STRINGS_PER_WRITE, strict=False)
        blocks = (np.frombuffer(b"".join(batch), np.uint8) for batch in batches)
        staged.stream_array(name, (int(offsets[-1]),), np.uint8, blocks)
        staged.save_array(f"{name}.offsets", offsets)

    @staticmethod
    def stream(staged: StagedGeneration, name: str, count: int, get_string: Callable[[int], bytes]) -> None:
        """Store `count` large byte strings, with one in memory at a time. Each is fetched twice."""
        offsets = np.fromiter((0, *(len(get_string(index)) for index in range(count))), np.int64).cumsum()
        blocks = (np.frombuffer(get_string(index), np.uint8) for index in range(count))
        staged.stream_array(name, (int(offsets[-1]),), np.uint8, blocks)
        staged.save_array(f"{name}.offsets", offsets)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return self._bytes[self._offsets[index] : self._offsets[index + 1]].tobytes()

    def to_list(self) -> list[bytes]:
        """Return every string, faster than one by one."""
        data, offsets = self._bytes.tobytes(), self._offsets.tolist()
        return [data[start:stop] for start, stop in itertools.pairwise(offsets)]

    def find_matching_indices(self, pattern: re.Pattern[bytes]) -> list[int]:
        """Return the indices of the strings in which a pattern's match starts."""
        starts = [match.start() for match in pattern.finditer(self._bytes)]
        indices: list[int] = np.unique(np.searchsorted(self._offsets, starts, "right") - 1).tolist()
        return indices


class StoredItems:
    """A generation's ids, metadata, thumbnails and local features by row, and its rows by id and by term.

    Rows are in the order of their serial numbers. An item gets the next one when it is first written, and
    keeps it until it is deleted.
    """

    def __init__(self, generation: Path) -> None:
        self.ids = ByteStringArray(generation, "ids")
        self.metadata = ByteStringArray(generation, "metadata")
        self.postings = Postings(
            ByteStringArray(generation, "terms"),
            load_array(generation, "terms.starts"),
            load_array(generation, "terms.rows"),
        )
        self._hashes = load_array(generation, "ids.hashes").data
        self._hashed_rows = load_array(generation, "ids.rows").data
        self._time_postings: dict[str, Postings] = {}
        self.local_features: ByteStringArray | None = None
        """Present, even with no rows, if the gallery keeps the local features of its images."""
        if path_exists(generation / f"{_LOCAL_FEATURES}.npy"):
            self.local_features = ByteStringArray(generation, _LOCAL_FEATURES)
        self.source_files = SourceFiles.load(generation)
        # Only a compaction writes the rest.
        self.thumbnails: ByteStringArray | None = None
        self.former_field_hashes: set[int] = set()
        """The hashes of the names and types of all fields that items had before the last compaction."""
        self._serials: Offsets | None = None
        if path_exists(generation / f"{_SERIALS}.npy"):
            self._serials = load_array(generation, _SERIALS)
            self.former_field_hashes = set(load_array(generation, _FORMER_FIELDS).tolist())
        if path_exists(generation / f"{_THUMBNAILS}.npy"):
            self.thumbnails = ByteStringArray(generation, _THUMBNAILS)

    @staticmethod
    def save(staged: StagedGeneration, ids: Sequence[str], metadata: Sequence[bytes]) -> None:
        """Store validated ids and metadata with their indexes."""
        encoded = [id.encode() for id in ids]
        ByteStringArray.save(staged, "ids", encoded)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64)
        order = hashes.argsort()
        staged.save_array("ids.hashes", hashes[order])
        staged.save_array("ids.rows", order.astype(np.int32))
        ByteStringArray.save(staged, "metadata", metadata)
        postings = index_metadata(metadata)
        ByteStringArray.save(staged, "terms", postings.terms)
        staged.save_array("terms.rows", postings.rows)
        staged.save_array("terms.starts", postings.starts)

    @staticmethod
    def save_history(staged: StagedGeneration, serials: Offsets, field_hashes: Iterable[int]) -> None:
        """Store each row's serial number followed by the next one, and the hashes of past fields."""
        staged.save_array(_SERIALS, serials)
        staged.save_array(_FORMER_FIELDS, np.array(sorted(field_hashes), np.uint64))

    @staticmethod
    def save_thumbnails(
        staged: StagedGeneration, row_count: int, get_thumbnail: Callable[[int], bytes]
    ) -> None:
        """Store each row's thumbnail, one in memory at a time. If all are empty, store nothing."""
        if any(map(get_thumbnail, range(row_count))):
            ByteStringArray.stream(staged, _THUMBNAILS, row_count, get_thumbnail)

    @staticmethod
    def save_local_features(
        staged: StagedGeneration, row_count: int, get_local_features: Callable[[int], bytes]
    ) -> None:
        """Store each row's encoded local features, one in memory at a time."""
        ByteStringArray.stream(staged, _LOCAL_FEATURES, row_count, get_local_features)

    @cached_property
    def serials(self) -> Offsets:
        """Each row's serial number, and after them the one that the next new item gets."""
        if self._serials is None:
            return np.arange(len(self.ids) + 1)
        return self._serials

    @cached_property
    def fields(self) -> set[str]:
        """The truncated names of all fields, including those with only empty lists, which have no terms."""
        names = set(map(terms.truncate_name, self.postings.iter_fields()))
        for row in self.metadata.find_matching_indices(_EMPTY_CONTAINER):
            names.update(name for name, _ in terms.flatten_metadata(orjson.loads(self.metadata[row])))
        return names

    def infer_source_files(self) -> SourceFiles:
        """Return the record that is implied for a gallery of images that was stored before format 3."""
        state = VERSION_UNKNOWN if self._serials is None else ORIGIN_UNKNOWN
        ids = enumerate(map(bytes.decode, self.ids.to_list()))
        return SourceFiles.from_mapping(
            {
                id: state
                for row, id in ids
                if is_image_path(id) and not (self.thumbnails and self.thumbnails[row])
            }
        )

    def get_row(self, id: str) -> int | None:
        """Return the row that was stored with an id, if there is one."""
        encoded = id.encode(errors="surrogatepass")
        hashed = xxhash.xxh3_64_intdigest(encoded)
        index = bisect.bisect_left(self._hashes, hashed)
        while index < len(self._hashes) and self._hashes[index] == hashed:
            row = self._hashed_rows[index]
            if self.ids[row] == encoded:
                return row
            index += 1
        return None

    def get_time_postings(self, field: str) -> Postings:
        """Return an index with a field's TIME terms. Format 1 stored none, so they are computed once."""
        postings = self.postings.select_field(field)
        if postings.find_range(terms.get_prefix_range(terms.TIME)):
            return postings
        indices = postings.find_range(
            (terms.TEXT + b"0", terms.TEXT + b":")
        )  # Text that starts with a digit.
        if not indices:
            return postings
        if field not in self._time_postings:
            rows_by_term: dict[bytes, list[int]] = {}
            for index in indices:
                if term := terms.encode_time_term(terms.decode_term(postings.get_term(index))):
                    rows_by_term.setdefault(term, []).extend(postings.get_rows(range(index, index + 1)))
            self._time_postings[field] = Postings.from_mapping(rows_by_term)
        return self._time_postings[field]
