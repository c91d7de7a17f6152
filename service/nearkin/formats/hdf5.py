"""HDF5, without the features that refer to other files."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nearkin.errors import InputError
from nearkin.formats.arrays import MIN_MAPPED_BYTES, LazyArray, map_array
from nearkin.formats.field_names import get_role
from nearkin.formats.file_validation import UnpackBudget, check_depth, truncate_text
from nearkin.formats.vector_file import VectorFile, build_metadata, stack_vectors

if TYPE_CHECKING:
    import h5py

type Node = h5py.Group | h5py.Dataset

MAGIC = b"\x89HDF\r\n\x1a\n"

BYTES_PER_NODE = 1024
"""What each group or dataset consumes of the file's `UnpackBudget`, besides its values."""

_MIN_ITEM_COUNT = 3
"""Two single vectors may be a gallery and a query, and are left to the rule for named arrays."""
_MAX_METADATA_VALUES = 16
_HLOC_DESCRIPTOR = "global_descriptor"


def open_hdf5(path: Path) -> h5py.File:
    """Open an HDF5 file for reading."""
    import h5py

    return h5py.File(path, "r", locking=False)


def read_hdf5(path: Path) -> VectorFile | dict[str, np.ndarray | LazyArray]:
    """Read a file with a group or dataset for each item, or else list every dataset by its path."""
    with open_hdf5(path) as file:
        datasets = {
            name: LazyArray(dataset.shape, dataset.dtype, partial(_load_dataset, path, name))
            for name, dataset in _iter_datasets(path, file["/"], "", set())
        }
        item_datasets = _find_item_datasets(path, datasets)
        if item_datasets:
            return _read_items(path, file, item_datasets, datasets)
        distance = file.attrs.get("distance")  # The metric, in ann-benchmarks.
    if isinstance(distance, str | bytes):
        return {**datasets, "distance": np.array(distance)}
    return {**datasets}


def is_group(node: Node) -> bool:
    """Return whether `node` is a group, and not a dataset."""
    return hasattr(node, "keys")


def iter_children(path: Path, group: h5py.Group) -> Iterator[tuple[str, Node]]:
    """Yield the groups and datasets of `group`. A soft link is only an alias, and is skipped."""
    import h5py

    for name in group:
        # A name with a slash is a path, which could lead through a link.
        if "/" in name or isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
            raise _make_external_error(path, name, "is a link to another file")
        if isinstance(link, h5py.HardLink):
            node = group[name]
            if not isinstance(node, h5py.Datatype):
                yield name, validate_node(path, node)


def validate_node(path: Path, node: Node) -> Node:
    """Return `node`, unless its values are in other files. Even a virtual dataset's shape opens those."""
    if not is_group(node) and (node.is_virtual or node.external):
        raise _make_external_error(path, node.name, "keeps its values in other files")
    return node


def read_dataset(dataset: h5py.Dataset, budget: UnpackBudget) -> np.ndarray:
    """Memory-map a large dataset that is stored contiguously, and read any other."""
    import h5py

    dtype, size = dataset.dtype, dataset.nbytes
    chunk_size = math.prod(dataset.chunks or (0,)) * dtype.itemsize
    budget.consume(BYTES_PER_NODE + max(size, chunk_size))
    if size >= MIN_MAPPED_BYTES and dtype.kind in "fiu":
        offset, is_native = dataset.id.get_offset(), dataset.id.get_type() == h5py.h5t.py_create(dtype)
        if is_native and offset and dataset.id.get_storage_size() >= size:
            return map_array(budget.path, dtype, dataset.shape, offset)
    return np.asarray(dataset[()])


def _iter_datasets(
    path: Path, group: h5py.Group, prefix: str, visited_groups: set[int]
) -> Iterator[tuple[str, h5py.Dataset]]:
    check_depth(path, prefix.count("/"))
    visited_groups.add(hash(group.id))
    for name, node in iter_children(path, group):
        if not is_group(node):
            if node.shape is not None:
                yield prefix + name, node
        elif hash(node.id) not in visited_groups:
            yield from _iter_datasets(path, node, f"{prefix}{name}/", visited_groups)


def _load_dataset(path: Path, name: str) -> np.ndarray:
    with open_hdf5(path) as file:
        return read_dataset(file[name], UnpackBudget(path))


def _find_item_datasets(path: Path, datasets: dict[str, LazyArray]) -> dict[str, str]:
    """Map each id to the dataset of its vector, if the file has a group (as in hloc) or dataset each."""
    groups_by_leaf: dict[str, dict[str, str]] = defaultdict(dict)
    for name in datasets:
        group, _, leaf = name.rpartition("/")
        if group:
            groups_by_leaf[leaf][group] = name
    if _HLOC_DESCRIPTOR in groups_by_leaf:
        return groups_by_leaf[_HLOC_DESCRIPTOR]
    if "keypoints" in groups_by_leaf and "descriptors" in groups_by_leaf:
        raise InputError(
            f"{path.name} holds local features (keypoints and descriptors); give a file with one vector for "
            "each image, such as hloc's global-feats-*.h5"
        )
    candidates = [names for leaf, names in groups_by_leaf.items() if get_role(leaf) == "vectors"]
    item_datasets = candidates[0] if len(candidates) == 1 else {name: name for name in datasets}
    arrays = [datasets[name] for name in item_datasets.values()]
    are_vectors = all(array.dtype.kind == "f" and math.prod(array.shape) in array.shape for array in arrays)
    if are_vectors and len(arrays) >= _MIN_ITEM_COUNT and not any(map(get_role, item_datasets)):
        return item_datasets
    return {}


def _read_items(
    path: Path, file: h5py.File, item_datasets: dict[str, str], datasets: dict[str, LazyArray]
) -> VectorFile:
    """Read each item's vector. The other small datasets of its group become its metadata."""
    budget = UnpackBudget(path)
    vectors = [np.array(read_dataset(file[name], budget)).ravel() for name in item_datasets.values()]
    fields: dict[str, dict[str, object]] = {id: {} for id in item_datasets}
    for name, array in datasets.items():
        id, _, field = name.rpartition("/")
        if id in fields and name != item_datasets[id] and math.prod(array.shape) <= _MAX_METADATA_VALUES:
            value = read_dataset(file[name], budget)
            fields[id][field] = np.char.decode(value.astype("S")) if value.dtype.kind in "OS" else value
    metadata = build_metadata(path, {"metadata": list(fields.values())}, len(vectors))
    return VectorFile(stack_vectors(path, vectors), list(item_datasets), metadata if any(metadata) else None)


def _make_external_error(path: Path, name: str, cause: str) -> InputError:
    return InputError(
        f"{path.name}: {truncate_text(name)} {cause}, which is not followed; copy the data into one file"
    )
