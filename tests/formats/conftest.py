import h5py
import numpy as np
import pytest


@pytest.fixture
def matrix():
    """Five vectors of three values."""
    return np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def small_unpack_limit(monkeypatch):
    """A limit on unpacked size that a test can exceed quickly."""
    monkeypatch.setattr("nearkin.limits.UNPACKED_BYTES", 100_000)


@pytest.fixture(scope="session")
def save_mat73():
    """A function that writes as MATLAB's `save -v7.3` does. Lists are cells, tuples struct arrays."""

    def write_references(file, values):
        group = file.require_group("#refs#")
        return np.array(
            [[write_variable(group, f"r{next(numbers)}", value).ref] for value in values], h5py.ref_dtype
        )

    def write_variable(group, name, value):
        if isinstance(value, dict | tuple):
            node, kind = group.create_group(name), "struct"
            for field in value if isinstance(value, dict) else value[0]:
                if isinstance(value, dict):
                    write_variable(node, field, value[field])
                else:
                    node[field] = write_references(group.file, [item[field] for item in value])
        elif isinstance(value, list):
            node, kind = group.create_dataset(name, data=write_references(group.file, value)), "cell"
        elif isinstance(value, str):
            units = np.frombuffer(value.encode("utf-16-le"), "<u2")
            node, kind = group.create_dataset(name, data=units[:, None]), "char"
        elif value.size:
            node, kind = group.create_dataset(name, data=value.T), "double"
        else:
            node, kind = group.create_dataset(name, data=np.zeros(2, np.uint64)), "double"
            node.attrs["MATLAB_empty"] = np.uint8(1)
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    def save(path, variables):
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, value in variables.items():
                write_variable(file, name, value)
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
        return path

    numbers = iter(range(1 << 30))
    return save
