"""Every call that takes vectors gives the same result for PyTorch tensors as for the equal NumPy arrays."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nearkin
from nearkin import Gallery
from nearkin.core import convert_tensors
from nearkin.errors import InputError

torch = pytest.importorskip("torch")

TENSOR_KINDS = {
    "gradients": lambda array: torch.tensor(array, requires_grad=True) * 1,
    "bfloat16": lambda array: torch.tensor(array, dtype=torch.bfloat16, requires_grad=True),
    "list": lambda array: list(torch.tensor(array, dtype=torch.bfloat16, requires_grad=True)),
}
if torch.cuda.is_available():
    TENSOR_KINDS["cuda"] = lambda array: torch.tensor(array, device="cuda", requires_grad=True).bfloat16()


@pytest.fixture(params=TENSOR_KINDS)
def to_tensor(request):
    return TENSOR_KINDS[request.param]


def generate_vectors(row_count, dimension):
    """Generate vectors that bfloat16 holds exactly."""
    return np.random.default_rng(0).integers(-99, 100, (row_count, dimension)).astype(np.float32) / 8


def test_queries(gallery, to_tensor):
    vectors = generate_vectors(3, gallery.info().dimension)
    ids = [hit.id for hit in gallery.search(vectors[0], k=3)]
    calls = [
        lambda convert: gallery.search(convert(vectors[0])),
        lambda convert: gallery.search(convert(vectors[:1])),
        lambda convert: gallery.search(vectors=convert(vectors)),
        lambda convert: gallery.search_batch(convert(vectors)),
        lambda convert: [array.tolist() for array in gallery.search_arrays(convert(vectors), 3)],
        lambda convert: gallery.rerank(ids, convert(vectors[0])),
        lambda convert: gallery.rerank(ids, convert(vectors[0]), vectors=convert(vectors)),
    ]
    for call in calls:
        assert call(to_tensor) == call(np.array)


def test_put(writable_gallery, to_tensor):
    vectors = generate_vectors(2, writable_gallery.info().dimension)
    writable_gallery.put(["a", "b"], vectors)
    writable_gallery.put(["c", "d"], to_tensor(vectors))
    for row, expected_ids in enumerate([{"a", "c"}, {"b", "d"}]):
        hits = writable_gallery.search(vectors[row], k=2, rerank="none")
        assert {hit.id for hit in hits} == expected_ids
        assert hits[0].distance == hits[1].distance


def test_build_and_identify(to_tensor):
    labels = np.arange(48) // 6
    vectors = (generate_vectors(8, 8)[labels] + generate_vectors(48, 8) / 4).round()
    queries, metadata = vectors[::6] + 1, [{"label": label} for label in labels.tolist()]
    expected = Gallery.build(vectors, ids=range(100, 148), metadata=metadata)
    gallery = Gallery.build(to_tensor(vectors), ids=torch.arange(100, 148), metadata=metadata)
    assert gallery.search_batch(queries) == expected.search_batch(queries)
    assert gallery.identify(to_tensor(queries[0])) == expected.identify(queries[0])
    assert gallery.identify(vectors=to_tensor(queries)) == expected.identify(vectors=queries)
    assert gallery.identify_batch(to_tensor(queries)) == expected.identify_batch(queries)


def test_functions(to_tensor):
    queries, vectors = np.split(generate_vectors(40, 8), [5])
    calls = [
        lambda convert: nearkin.rerank_pool(convert(queries[0]), convert(vectors)),
        lambda convert: nearkin.rerank_features(convert(queries), convert(vectors)),
    ]
    for call in calls:
        assert_array_equal(call(to_tensor), call(np.array))


@pytest.mark.parametrize(
    ("make_tensor", "dtype"),
    [
        (lambda tensor: tensor.half(), np.float16),
        (lambda tensor: tensor.double(), np.float64),
        (lambda tensor: tensor.long(), np.int64),
        (lambda tensor: tensor.to(torch.float8_e4m3fn), np.float32),
        (lambda tensor: tensor.to_sparse(), np.float32),
        (torch.nn.Parameter, np.float32),
    ],
)
def test_conversion_keeps_the_values(make_tensor, dtype):
    values = [[1.0, 0.0], [-2.0, 3.0]]
    assert_array_equal(
        convert_tensors(make_tensor(torch.tensor(values))), np.array(values, dtype), strict=True
    )


def test_a_tensor_without_data_is_an_input_error():
    with pytest.raises(InputError, match="on device meta"):
        convert_tensors(torch.empty(3, device="meta"))


def test_conversion_does_not_import_pytorch():
    code = "import sys, nearkin.core as core; core.convert_tensors([[1]]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
