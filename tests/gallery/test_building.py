"""Building a gallery: invalid input, the destination, and kernel signatures."""

import subprocess
import sys

import numba
import numpy as np
import pytest

import reference
from nearkin import Gallery, limits
from nearkin.errors import InputError, NotFoundError
from nearkin.evaluation.ranking import Ranker
from nearkin.rerank.settings import Rerank

VECTORS = reference.make_clustered_vectors(30, 6)[0].astype(np.float16).astype(np.float64)


def replace_row_17(value):
    vectors = VECTORS.copy()
    vectors[17] = value
    return vectors


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        (replace_row_17(np.nan), {}, "row 17 holds NaN"),
        (replace_row_17(np.inf), {}, "row 17 holds infinity"),
        (replace_row_17(1e39), {"metric": "l2"}, "row 17 .* overflows float32"),
        (replace_row_17(1e30), {"metric": "l2"}, "row 17 is longer"),
        (
            replace_row_17(0),
            {"ids": [f"p{row}" for row in range(30)]},
            r"row 17 \(id 'p17'\) is a zero vector",
        ),
        (VECTORS, {"ids": ["a"] * 30}, "duplicate id 'a'"),
        (VECTORS, {"ids": ["a"]}, "1 ids for 30 vectors"),
        (VECTORS[:1], {"ids": [""]}, "not empty"),
        (VECTORS, {"metadata": [{}]}, "metadata for 1 items"),
        (VECTORS, {"metadata": {"x": {}}}, "no id of the metadata"),
        (VECTORS, {"metric": "dot"}, "choose one of"),
        (VECTORS, {"k1": 0}, "k1 is 0"),
        (VECTORS, {"shards": 31}, "shards is 31"),
        (VECTORS[0], {}, "expected N × D"),
        ([[1, 2], [3]], {}, "the same count"),
        (VECTORS.astype(complex), {}, "real numbers"),
        (np.empty((0, limits.DIMENSION + 1)), {}, "the limit is"),
    ],
)
def test_invalid_input_is_named_and_leaves_no_files(source, options, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message) as error:
        Gallery.build(source, tmp_path / "out", **options)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8", np.longdouble])
@pytest.mark.parametrize("order", "CF")
def test_any_float_type_and_memory_order_gives_the_same_gallery(dtype, order, tmp_path):
    expected = Gallery.build(VECTORS).search(VECTORS[0], k=30)
    np.save(tmp_path / "vectors.npy", vectors := VECTORS.astype(dtype, order=order))
    for source in (vectors, tmp_path / "vectors.npy", vectors.repeat(2, axis=1)[:, ::2]):
        assert Gallery.build(source).search(vectors[0], k=30) == expected
    assert np.array_equal(vectors, VECTORS)


def test_nothing_is_replaced_without_overwrite(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(NotFoundError):
        Gallery.open(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        Gallery.build(VECTORS, notes, overwrite=True)
    with pytest.raises(InputError, match=r"notes\.txt"):
        Gallery.build(VECTORS, tmp_path)
    gallery = Gallery.build(VECTORS, tmp_path, overwrite=True)
    with pytest.raises(InputError, match="already holds a gallery"):
        Gallery.build(VECTORS[:5], tmp_path)
    with pytest.raises(InputError, match="NaN"):
        Gallery.build(replace_row_17(np.nan), tmp_path, overwrite=True)
    assert len(gallery) == len(Gallery.open(tmp_path)) == 30
    Gallery.build(VECTORS[:5], tmp_path, overwrite=True)
    assert (len(gallery), notes.read_text()) == (5, "mine")


def test_gallery_without_its_manifest_is_not_replaced_without_overwrite(tmp_path):
    Gallery.build(VECTORS, tmp_path)
    (tmp_path / "manifest.json").rename(saved_manifest := tmp_path.with_suffix(".json"))
    with pytest.raises(InputError, match="NaN"):
        Gallery.build(replace_row_17(np.nan), tmp_path, overwrite=True)
    with pytest.raises(InputError, match="already holds a gallery"):
        Gallery.build(VECTORS[:5], tmp_path)
    saved_manifest.rename(tmp_path / "manifest.json")
    assert len(Gallery.open(tmp_path)) == 30


def test_killed_first_build_can_be_run_again(tmp_path):
    code = (
        "import os, pathlib, sys; from nearkin.store.staging import stage_generation\n"
        "with stage_generation(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    (orphan,) = tmp_path.glob("data-*")
    assert len(Gallery.build(VECTORS, tmp_path)) == 30
    assert not orphan.exists()


def test_no_kernel_is_compiled_twice(tmp_path):
    """A second signature costs a request seconds. Inner kernels are compiled with their callers."""
    vectors = reference.make_clustered_vectors(700)[0]
    vectors.setflags(write=False)
    for size, metric, index in [(0, "cosine", None), (600, "l2", "IVF8,Flat"), (600, "ip", None)]:
        gallery = Gallery.build(vectors[:size], tmp_path / metric, metric=metric, index=index, k1=5)
        for smooth in (0, 2):
            gallery.set_defaults({"smooth": smooth}, "a test")
            gallery.put([*range(640, 660)], vectors[640:660], [{"a": 1}] * 20)
            gallery.delete("641")
            for rerank in ("none", "gallery", "pool", "alpha_qe", "superglobal"):
                gallery.search(id="640", rerank=rerank, max_distance=np.float32(9), explain=True)
                gallery.search_batch(vectors[:5], rerank=rerank, filter={"a": 1}, k=np.int8(3), group_by="a")
                gallery.rerank(["642", "643"], vectors[0], rerank=rerank)
            ranker = Ranker(gallery.get_snapshot(), vectors[:1], [Rerank(), Rerank("joint"), Rerank(k1=3)])
            ranker.compute_ranks(0, 1, [0, 1], gallery.get_snapshot().live_rows[:1])
    modules = [module for name, module in sys.modules.items() if name.startswith("nearkin.")]
    kernels = {
        v for m in modules for v in vars(m).values() if isinstance(v, numba.core.dispatcher.Dispatcher)
    }
    inner = {name for kernel in kernels for name in kernel.py_func.__code__.co_names}
    assert [k.__name__ for k in kernels if len(k.signatures) > 1 and k.__name__ not in inner] == []
