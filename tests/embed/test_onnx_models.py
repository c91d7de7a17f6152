import gc
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
from PIL import Image

from nearkin.embed import hardware
from nearkin.embed.embedder import Embedder
from nearkin.embed.isolated import load_isolated
from nearkin.embed.onnx_models import load_onnx
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, NotFoundError, UnavailableError

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

FLOAT, UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8
COLOURS = np.array([(255, 0, 51), (0, 102, 255), (20, 30, 40), (9, 8, 7)])
IMAGES = [Image.new("RGB", (40 + n % 2, 50), tuple(colour)) for n, colour in enumerate(COLOURS.tolist())]


@pytest.fixture
def write_model(tmp_path):
    """A factory of models that reduce their input over `axes`."""

    def write(shape, axes, element_type=FLOAT, reduce="ReduceMax"):
        helper = onnx.helper
        nodes = [
            helper.make_node("Cast", ["pixels"], ["real"], to=FLOAT),
            helper.make_node(reduce, ["real"], ["out"], axes=axes, keepdims=0),
        ]
        model_input, model_output = (
            helper.make_tensor_value_info("pixels", element_type, shape),
            onnx.ValueInfoProto(name="out"),
        )
        graph = helper.make_graph(nodes, "model", [model_input], [model_output])
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8), path)
        return str(path)

    path = tmp_path / "model.onnx"
    return write


@pytest.mark.parametrize(
    ("shape", "axes", "size"),
    [
        (["n", 3, 16, 8], [2, 3], "16x8"),
        (["n", 16, 8, 3], [1, 2], "16x8"),
        ([1, 3, "h", "w"], [2, 3], "max:1024"),
        ([3, "h", "w", 3], [1, 2], "max:1024"),
        ([3, "h", "w"], [1, 2], "max:1024"),
    ],
)
def test_layouts(write_model, shape, axes, size):
    embedder = Embedder(Recipe(write_model(shape, axes)))
    expected = (COLOURS / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(embedder.embed(IMAGES), expected, atol=1e-5)
    assert embedder.recipe.size == size
    assert Embedder(Recipe.from_json(embedder.recipe.to_json())).recipe == embedder.recipe


def test_explicit_normalization(write_model):
    recipe = Recipe.from_flags(write_model(["n", 3, 8, 8], [2, 3]), None, "10,20,30", "2")
    np.testing.assert_allclose(Embedder(recipe).embed(IMAGES), (COLOURS - (10, 20, 30)) / 2, atol=1e-4)


def test_integer_pixels_are_not_normalized(write_model):
    path = write_model(["h", "w", 3], [0, 1], UINT8)
    np.testing.assert_array_equal(Embedder(Recipe(path)).embed(IMAGES), COLOURS)
    with pytest.raises(InputError, match="omit --mean"):
        Embedder(Recipe(path, mean=(0.5, 0.5, 0.5)))


@pytest.mark.parametrize(
    ("size", "image", "area"),
    [
        ("max:100", (400, 200), 100 * 50),
        ("max:100", (60, 40), 60 * 40),
        ("max:100", (8, 4), 64 * 32),
        ("max:100", (9000, 1), 100 * 32),
        ("48", (400, 200), 48 * 48),
        ("20x10", (400, 200), 200),
    ],
)
def test_variable_sizes(write_model, size, image, area):
    embedder = Embedder(Recipe(write_model(["n", "h", "w", 3], [1, 2], UINT8, "ReduceSum"), size))
    assert embedder.embed([Image.new("RGB", image, (1, 1, 1))]).tolist() == [[area] * 3]


def test_a_square_size_crops_the_centre(write_model):
    image = Image.new("RGB", (300, 100), "white")
    image.paste((1, 2, 3), (90, 0, 210, 100))
    embedder = Embedder(Recipe(write_model(["n", 50, 50, 3], [1, 2], UINT8), "50"))
    assert embedder.embed([image]).tolist() == [[1, 2, 3]]


def write_transformer(path, class_token):
    """Write a model whose tokens are the maxima of 8-pixel patches, after an optional class token."""
    helper = onnx.helper
    constants = {"shape": np.array([0, 3, -1]), "before": np.array([0, int(class_token), 0, 0, 0, 0])}
    constants["token"] = np.float32(7)
    nodes = [
        helper.make_node("MaxPool", ["pixels"], ["grid"], kernel_shape=[8, 8], strides=[8, 8]),
        helper.make_node("Reshape", ["grid", "shape"], ["flat"]),
        helper.make_node("Transpose", ["flat"], ["patches"], perm=[0, 2, 1]),
        helper.make_node("Pad", ["patches", "before", "token"], ["last_hidden_state"]),
    ]
    model_input = helper.make_tensor_value_info("pixels", FLOAT, ["n", 3, "h", "w"])
    weights = [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(
        nodes, "model", [model_input], [onnx.ValueInfoProto(name="last_hidden_state")], weights
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8), path)
    return str(path)


@pytest.mark.parametrize("size", [None, "32x64"])
@pytest.mark.parametrize(
    ("class_token", "own_output", "expected"), [(True, True, 7), (False, True, 0.75), (False, False, 0)]
)
def test_the_class_token_or_else_the_mean_patch(tmp_path, size, class_token, own_output, expected):
    image = Image.new("RGB", (64, 32), "white")
    image.paste("black", (0, 0, 16, 32))
    path = write_transformer(tmp_path / "model.onnx", class_token)
    recipe = Recipe(path, size, (0, 0, 0), (1, 1, 1), own_output=own_output)
    assert Embedder(recipe).embed([image]).tolist() == [[expected] * 3]


@pytest.mark.parametrize(("worker_count", "thread_count"), [(1, 12), (4, 3), (16, 1)])
def test_workers_divide_the_cpus(write_model, monkeypatch, worker_count, thread_count):
    sessions = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            sessions.append(self)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(hardware, "get_cpu_count", lambda: 12)
    monkeypatch.setattr(hardware, "_process_count", 1)
    hardware.set_process_count(worker_count)
    Embedder(Recipe(write_model(["n", 3, 8, 8], [2, 3])))
    assert sessions[0].get_session_options().intra_op_num_threads == thread_count


def test_the_device_setting_selects_the_provider(write_model, monkeypatch):
    recipe = Recipe(write_model(["n", 3, 8, 8], [2, 3]))
    monkeypatch.setenv("NEARKIN_DEVICE", "cpu")
    assert Embedder(recipe).device == "cpu, onnx"
    monkeypatch.setenv("NEARKIN_DEVICE", "mps")
    with pytest.raises(InputError, match="cannot run on the device mps"):
        Embedder(recipe)
    monkeypatch.setenv("NEARKIN_DEVICE", "gpu")
    with pytest.raises(InputError, match="invalid device 'gpu'"):
        Embedder(recipe)


def test_a_model_in_a_child_process(write_model):
    existing_children = set(psutil.Process().children())
    encoder = load_isolated(partial(load_onnx, Recipe(write_model(["n", 8, 8, 3], [1, 2], UINT8)), 1))
    batch = np.stack([encoder.preprocess(image) for image in IMAGES])
    np.testing.assert_array_equal(encoder.forward(batch), COLOURS)
    assert encoder.recipe.size == "8x8"
    with pytest.raises(InputError, match="invalid dimensions"):
        encoder.forward(batch[:, :4])

    (child,) = set(psutil.Process().children()) - existing_children
    child.kill()
    with suppress(UnavailableError):  # Raised if the call starts before the process has exited.
        encoder.forward(batch)
    np.testing.assert_array_equal(encoder.forward(batch), COLOURS)
    del encoder
    gc.collect()
    assert set(psutil.Process().children()) == existing_children


def test_a_changed_file_is_detected(write_model):
    recipe = Embedder(Recipe(write_model(["n", 3, 8, 8], [2, 3]))).recipe
    write_model(["n", 3, 8, 8], [2, 3], reduce="ReduceSum")
    with pytest.raises(InputError, match="has changed"):
        Embedder(recipe)


@pytest.mark.parametrize(
    ("shape", "axes", "size", "message"),
    [
        (["n", 3, 8, 8], [2, 3], "16", "height 8 and width 8"),
        (["n", 3, 8, "w"], [2, 3], None, "width any"),
        (["n", 1, 8, 8], [2, 3], None, "3 colour channels"),
        (["n", 8], [1], None, "one input"),
        (["n", 3, 8, 8], [3], None, "pooling layer"),
    ],
)
def test_incompatible_models_are_rejected(write_model, shape, axes, size, message):
    with pytest.raises(InputError, match=message):
        Embedder(Recipe(write_model(shape, axes), size))


def test_missing_and_invalid_files_are_rejected(tmp_path):
    with pytest.raises(NotFoundError, match="does not exist"):
        Embedder(Recipe(str(tmp_path / "m.onnx")))
    (tmp_path / "m.onnx").write_text("<html>")
    with pytest.raises(InputError, match="cannot load"):
        Embedder(Recipe(str(tmp_path / "m.onnx")))
