"""The files in torch_files/ were saved by PyTorch 2.14, with `x = torch.arange(15.0).reshape(5, 3) / 4`.

zip.pt and old.pth (`_use_new_zipfile_serialization=False`) hold `features`, a transposed view with an offset
that equals `x`, `queries`, a bfloat16 parameter, and `labels` and `paths`. by_id.pt holds a 1 x 3 half for
each name.
"""

import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nearkin.errors import InputError
from nearkin.formats.vectors import read_vectors

FIXTURES = Path(__file__).with_name("torch_files")
X = (np.arange(15).reshape(5, 3) / 4).tolist()


@pytest.mark.parametrize("name", ["zip.pt", "old.pth"])
def test_named_tensors(name):
    file = read_vectors(FIXTURES / name)
    assert (file.vectors.tolist(), file.queries.vectors.tolist()) == (X, X[:2])
    assert (file.ids, file.metadata) == (list("abcde"), [{"label": row} for row in range(5)])
    assert not file.vectors.flags.owndata and not file.vectors.flags.writeable


def test_a_tensor_for_each_id_under_any_suffix(write_file):
    file = read_vectors(write_file("a.bin", (FIXTURES / "by_id.pt").read_bytes()))
    assert (file.ids, file.vectors.tolist()) == (list("abcde"), X)


def test_a_plain_pickle(write_file):
    file = read_vectors(write_file("a.pkl", pickle.dumps({"names": list("abcde"), "feats": np.array(X)})))
    assert (file.ids, file.vectors.tolist()) == (list("abcde"), X)


def rewrite_member(path, member, transform):
    with zipfile.ZipFile(FIXTURES / "zip.pt") as source, zipfile.ZipFile(path, "w") as archive:
        for name in source.namelist():
            content = source.read(name)
            archive.writestr(name, transform(content) if name.endswith(member) else content)
    return path


def test_code_is_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"asks for posix\.mkdir"):
        read_vectors(rewrite_member(tmp_path / "a.pt", "data.pkl", lambda _: pickle.dumps(Code(), 2)))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("length", [0, 116])
def test_a_tensor_stays_inside_its_storage(tmp_path, length):
    with pytest.raises(InputError, match="outside its storage"):
        read_vectors(rewrite_member(tmp_path / "a.pt", "data/0", lambda content: content[:length]))


def test_corruption_gives_an_input_error(write_file):
    content, rng, messages = (FIXTURES / "old.pth").read_bytes(), random.Random(0), []
    for _ in range(300):
        offset = rng.randrange(len(content))
        try:
            read_vectors(
                write_file("a.pth", content[:offset] + rng.randbytes(1) + content[offset + 1 :])
            ).vectors.sum()
        except InputError as error:
            messages.append(str(error))
    assert messages and all(message.startswith("a.pth") for message in messages)
