"""The records of the write log, and their encoding. A tag names each type, so that types can be added."""

import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import orjson

from nearkin.core import Floats
from nearkin.errors import InputError

_JSON_LENGTH = struct.Struct("<Q")
_BATCH_TAG, _PATCH_TAG, _SHARED_PATCH_TAG = b"ITEM", b"META", b"MRGE"


@dataclass(frozen=True)
class ItemBatch:
    """Ids to delete, and items to add or replace, atomically. Metadata is JSON."""

    deleted: Sequence[str] = ()
    ids: Sequence[str] = ()
    metadata: Sequence[bytes] = ()
    vectors: Floats = field(default_factory=lambda: np.empty((0, 1), np.float32))
    thumbnails: Sequence[bytes] = ()
    """Either none, or one for each item, which is empty for an item that was put without an image."""
    local_features: Sequence[bytes] = ()
    """Likewise, each item's encoded local features."""
    source_fingerprints: Sequence[int] | None = None
    """For a batch of a directory sync, the fingerprint of each item's file. None for any other batch."""
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class MetadataPatch:
    """New metadata for live items. It is already merged, so that a replay parses none of it."""

    ids: Sequence[str]
    metadata: Sequence[bytes]
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class SharedPatch:
    """One JSON merge patch for many live items. It is merged into an item's metadata when that is read."""

    ids: Sequence[str]
    patch: bytes
    time: float = field(default_factory=time.time)


type LogRecord = ItemBatch | MetadataPatch | SharedPatch


def encode_record(record: LogRecord) -> tuple[bytes, bytes]:
    """Return a record's tag and body: a length, that much JSON, and the blobs whose sizes the JSON gives."""
    fields: dict[str, object] = {"ids": record.ids}
    # Compact JSON has no line break, not even inside a string.
    match record:
        case ItemBatch():
            tag = _BATCH_TAG
            blobs = [b"\n".join(record.metadata), record.vectors.tobytes(), *record.thumbnails]
            blobs += record.local_features
            fields |= {"deleted": record.deleted, "dimension": record.vectors.shape[1]}
            if record.local_features:
                fields["local_features"] = len(record.local_features)
            if record.source_fingerprints is not None:
                fields["source_fingerprints"] = record.source_fingerprints
        case MetadataPatch():
            tag, blobs = _PATCH_TAG, [b"\n".join(record.metadata)]
        case SharedPatch():
            tag, blobs = _SHARED_PATCH_TAG, [record.patch]
    encoded_fields = orjson.dumps(fields | {"sizes": [len(blob) for blob in blobs]})
    return tag, b"".join([_JSON_LENGTH.pack(len(encoded_fields)), encoded_fields, *blobs])


def decode_record(tag: bytes, body: bytes, write_time: float) -> LogRecord:
    """Return the record that `encode_record` encoded as `tag` and `body`."""
    if tag not in (_BATCH_TAG, _PATCH_TAG, _SHARED_PATCH_TAG):
        raise InputError(
            f"the gallery holds a write of the type {tag.decode(errors='replace')}, "
            "which this release cannot read; upgrade nearkin"
        )
    offset = _JSON_LENGTH.size + _JSON_LENGTH.unpack_from(body)[0]
    fields = orjson.loads(body[_JSON_LENGTH.size : offset])
    blobs = []
    for size in fields["sizes"]:
        blobs.append(body[offset : offset + size])
        offset += size
    if tag == _SHARED_PATCH_TAG:
        return SharedPatch(fields["ids"], blobs[0], write_time)
    metadata = blobs[0].splitlines()
    if tag == _PATCH_TAG:
        return MetadataPatch(fields["ids"], metadata, write_time)
    vectors = np.frombuffer(blobs[1], np.float32).reshape(-1, fields["dimension"])
    features_start = len(blobs) - fields.get("local_features", 0)
    thumbnails, local_features = blobs[2:features_start], blobs[features_start:]
    return ItemBatch(
        fields["deleted"],
        fields["ids"],
        metadata,
        vectors,
        thumbnails,
        local_features,
        fields.get("source_fingerprints"),
        time=write_time,
    )
