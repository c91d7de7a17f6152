"""The camera-aware encoding, after CA-Jaccard (Chen et al., CVPR 2024).

Images from one camera resemble each other, and displace images of the same identity from other cameras. So a
neighbour list is split in two: a short list for the item's own camera and a long one for the others. R is the
mutual members of both lists, with no expansion, and W averages V over the first few of each. The stored and
compared vector is the mean of that W and the paper's.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import orjson
import xxhash

from nearkin.compute.ragged import (
    ENTRY,
    Entries,
    RaggedArray,
    as_readonly,
    get_list,
    get_zeroed_buffer,
    set_entry,
)
from nearkin.compute.vector_store import VectorStore
from nearkin.core import Doubles, Floats, Integer, Rows
from nearkin.kernels import internal_kernel, kernel, no_alloc_kernel
from nearkin.rerank.reciprocal.item_encoding import Encoding, EncodingWriter, ListArrays, ScaleFunction
from nearkin.rerank.reciprocal.steps import (
    NO_ROW,
    InvertedIndex,
    add_vector,
    append_list,
    average_pair,
    collect_sums,
    convert_to_weights,
    is_within_radius,
)

CAMERA_FIELD = "camera"
NO_CAMERA = 0
_MIN_CROSS_CAMERA_RATIO = 0.72
"""`groups_span_cameras` measures 0.7 to 0.95 where groups span cameras, and 0.35 to 0.7 where they do not."""
_SAMPLE_SIZE = 4000


class CameraEncoding(NamedTuple):
    """The per-item data that a query with a camera is encoded against."""

    cameras: Rows
    """Each row's camera code at the time when the row was written. A later patch does not change it."""
    width: int
    """The number of entries of a neighbour list that are split by camera."""
    weights: RaggedArray
    """The camera-aware V."""


NO_CAMERA_ENCODING = CameraEncoding(as_readonly(np.empty(0, np.int32)), 0, RaggedArray.create_empty())


def get_camera_code(camera: object) -> int:
    """Return the code of a camera's name or number. 3, 3.0, "3" and "03" have the same code."""
    if isinstance(camera, np.generic):
        camera = camera.item()
    if isinstance(camera, float) and camera.is_integer():
        camera = int(camera)
    if not isinstance(camera, str | int | float) or camera == "":
        return NO_CAMERA
    name = str(camera).lstrip("0")
    return xxhash.xxh32_intdigest(name.encode(errors="replace")) % (2**31 - 1) + 1


def read_camera_codes(metadata: Iterable[bytes]) -> Rows:
    """Return the camera code of each item, from its metadata as JSON."""
    key = orjson.dumps(CAMERA_FIELD)
    cameras = (orjson.loads(text).get(CAMERA_FIELD) if key in text else None for text in metadata)
    return np.fromiter(map(get_camera_code, cameras), np.int32)


def encode_cameras(
    writer: EncodingWriter,
    vector_store: VectorStore,
    encoding: Encoding,
    inverted_index: InvertedIndex,
    get_scales: ScaleFunction,
    cameras: Rows,
    width: int,
) -> tuple[CameraEncoding, InvertedIndex]:
    """Return the camera-aware V, and the index of the means of the camera-aware W and `inverted_index`'s."""
    unweighted = NO_CAMERA_ENCODING._replace(cameras=cameras, width=width)
    weights = writer.write_lists(
        "camera_weights", partial(_compute_weights, vector_store, encoding, unweighted, get_scales)
    )
    by_camera = CameraEncoding(cameras, width, weights)
    step = partial(_compute_averages, encoding, by_camera, inverted_index.averaged)
    return by_camera, writer.write_inverted_index("camera_", step)


def groups_span_cameras(encoding: Encoding, inverted_index: InvertedIndex, cameras: Rows) -> bool:
    """Tell whether a gallery's groups appear on several cameras.

    If they do not, an item's nearest neighbours on other cameras are impostors, and averaging with them
    lowers accuracy. The test compares two mean cosines of W: between an item and its nearest neighbour on
    another camera, and between an item and its nearest neighbour on any.
    """
    rows = np.flatnonzero(cameras != NO_CAMERA).astype(np.int32)
    rows = np.random.default_rng(0).permutation(rows)[:_SAMPLE_SIZE]
    cross_camera_sum, nearest_sum = _sum_neighbour_cosines(
        encoding.neighbours, inverted_index, cameras, rows, get_zeroed_buffer(len(cameras))
    )
    return bool(cross_camera_sum > _MIN_CROSS_CAMERA_RATIO * nearest_sum)


def _compute_weights(
    vector_store: VectorStore,
    encoding: Encoding,
    by_camera: CameraEncoding,
    get_scales: ScaleFunction,
    rows: Rows,
) -> ListArrays:
    return _compute_item_weights(encoding, by_camera, rows, get_scales(rows), vector_store.distance_offset)


def _compute_averages(
    encoding: Encoding, by_camera: CameraEncoding, averaged: RaggedArray, rows: Rows
) -> ListArrays:
    sums = get_zeroed_buffer(len(by_camera.cameras))
    return _compute_item_averages(encoding, by_camera, averaged, rows, sums)


@internal_kernel
def compute_camera_weights(
    neighbours: RaggedArray,
    k1: int,
    cameras: Rows,
    width: int,
    nearest: Entries,
    row: Integer,
    camera: int,
    scale: float,
    distance_offset: float,
    out: Entries,
) -> int:
    """Write the camera-aware V of an item or query. `nearest` does not contain the item itself."""
    same_camera_size, count = max(k1 // 6, 1), 0
    if row != NO_ROW:
        set_entry(out, 0, row, 0)
        count = 1
    same_camera_count = other_camera_count = 0
    for entry in nearest[:width]:
        is_same = _is_same_camera(camera, cameras[entry.row])
        same_camera_count += is_same
        other_camera_count += not is_same
        list_size = same_camera_size if is_same else k1
        if (same_camera_count if is_same else other_camera_count) > list_size:
            continue
        neighbour_list = get_list(neighbours, entry.row)[1 : width + 1]
        if len(neighbour_list):
            index = _find_list_end(neighbour_list, cameras, cameras[entry.row], is_same, list_size)
            if is_within_radius(neighbour_list[index].row, neighbour_list[index].value, row, entry.value):
                set_entry(out, count, entry.row, entry.value)
                count += 1
    convert_to_weights(out[:count], row, distance_offset, scale)
    return count


@internal_kernel
def average_camera_weights(
    k2: int,
    by_camera: CameraEncoding,
    weights: Entries,
    nearest: Entries,
    camera: int,
    out: Entries,
    sums: Floats,
) -> int:
    """Write the camera-aware W. A third of its `k2` terms, `weights` included, come from `camera`."""
    same_camera_quota = (k2 + 2) // 3 - 1
    other_camera_quota = k2 - 1 - same_camera_quota
    count, term_count = add_vector(weights, out, np.int64(0), sums), 1
    for entry in nearest[: by_camera.width]:
        is_same = _is_same_camera(camera, by_camera.cameras[entry.row])
        same_camera_quota -= is_same
        other_camera_quota -= not is_same
        if (same_camera_quota if is_same else other_camera_quota) >= 0:
            other_weights = get_list(by_camera.weights, entry.row)
            term_count += len(other_weights) > 0  # A deleted item has an empty vector.
            count = add_vector(other_weights, out, count, sums)
    collect_sums(out[:count], term_count, sums)
    return count


@internal_kernel
def _is_same_camera(camera: int, other_camera: int) -> bool:
    return camera == other_camera and camera != NO_CAMERA


@internal_kernel
def _find_list_end(nearest: Entries, cameras: Rows, camera: int, is_same: bool, list_size: int) -> int:
    """Return the index of entry number `list_size` on `camera`, or on the others, or the last index."""
    for index in range(len(nearest)):
        list_size -= _is_same_camera(camera, cameras[nearest[index].row]) == is_same
        if list_size == 0:
            return index
    return len(nearest) - 1


@kernel
def _compute_item_weights(
    encoding: Encoding, by_camera: CameraEncoding, rows: Rows, scales: Doubles, distance_offset: float
) -> ListArrays:
    cameras, width = by_camera.cameras, by_camera.width
    offsets = np.zeros(len(rows) + 1, np.int64)
    out = np.empty(len(rows) * (width + 1), ENTRY)
    for i, row in enumerate(rows):
        neighbour_list, offsets[i + 1] = get_list(encoding.neighbours, row), offsets[i]
        if len(neighbour_list):
            offsets[i + 1] += compute_camera_weights(
                encoding.neighbours,
                encoding.k1,
                cameras,
                width,
                neighbour_list[1:],
                row,
                cameras[row],
                scales[i],
                distance_offset,
                out[offsets[i] :],
            )
    return offsets, out[: offsets[-1]]


@kernel
def _compute_item_averages(
    encoding: Encoding, by_camera: CameraEncoding, averaged: RaggedArray, rows: Rows, sums: Floats
) -> ListArrays:
    offsets, items = np.zeros(len(rows) + 1, np.int64), np.empty(0, ENTRY)
    mean = np.empty(len(sums) + 1, ENTRY)
    for i, row in enumerate(rows):
        weights, nearest = get_list(by_camera.weights, row), get_list(encoding.neighbours, row)[1:]
        camera = by_camera.cameras[row]
        count = average_camera_weights(encoding.k2, by_camera, weights, nearest, camera, mean, sums)
        count = average_pair(mean, count, get_list(averaged, row), sums)
        items = append_list(items, offsets, i, mean[:count])
    return offsets, items[: offsets[-1]]


@no_alloc_kernel
def _sum_neighbour_cosines(
    neighbours: RaggedArray, inverted_index: InvertedIndex, cameras: Rows, rows: Rows, dense: Floats
) -> tuple[float, float]:
    """Sum the cosines of each row's W with that of its nearest on another camera, and of its nearest."""
    cross_camera_sum = nearest_sum = 0.0
    for row in rows:
        nearest, encoded = get_list(neighbours, row)[1:], get_list(inverted_index.averaged, row)
        for entry in encoded:
            dense[entry.row] = entry.value / inverted_index.norms[row]
        for entry in nearest[:1]:
            nearest_sum += _compute_cosine(dense, inverted_index, entry.row)
        for entry in nearest:
            if not _is_same_camera(cameras[row], cameras[entry.row]):
                cross_camera_sum += _compute_cosine(dense, inverted_index, entry.row)
                break
        for entry in encoded:
            dense[entry.row] = 0
    return cross_camera_sum, nearest_sum


@internal_kernel
def _compute_cosine(dense: Floats, inverted_index: InvertedIndex, row: int) -> float:
    """Return the cosine of the unit vector `dense` and the W of `row`."""
    total = 0.0
    for entry in get_list(inverted_index.averaged, row):
        total += dense[entry.row] * entry.value
    return float(total / inverted_index.norms[row])
