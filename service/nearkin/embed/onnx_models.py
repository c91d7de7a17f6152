"""Load an ONNX model. Its declared input determines the layout, the dtype and any fixed size."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from nearkin.core import Floats
from nearkin.embed.encoder import Encoder, Pixels, normalize_pixels, resize_image, verify_revision
from nearkin.embed.hardware import get_requested_device
from nearkin.embed.recipe import InputSize, Recipe
from nearkin.errors import InputError, NotFoundError, import_extra
from nearkin.paths import is_file

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, NodeArg

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DEFAULT_VARIABLE_SIZE = InputSize("within", 1024, 1024)
FLOAT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
INTEGER_DTYPES = {"tensor(uint8)": np.uint8, "tensor(int32)": np.int32, "tensor(int64)": np.int64}
OUTPUT_NAMES = ("embedding", "global_descriptor", "image_embeds", "pooler_output")
CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
PATCH_SIDES = (4, 8, 14, 16, 28, 32, 64)
"""Patch sizes of common vision transformers, in pixels."""
PROBE_SIDE = 224


def load_onnx(recipe: Recipe, thread_count: int) -> Encoder:
    """Load the file `recipe.model`, to run on a GPU or on at most `thread_count` CPU threads."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import_extra("onnxruntime", "onnx")
    path = Path(recipe.model).expanduser().resolve()
    if not is_file(path):
        raise NotFoundError(
            f"the model file {path} does not exist: restore it, or give another with `nearkin build --model`"
        )
    model_files = [path, Path(f"{path}.data"), Path(f"{path}_data")]  # Large models have external weights.
    revision = verify_revision(recipe, filter(is_file, model_files))
    session = _create_session(path, thread_count)
    model = _OnnxModel(session, replace(recipe, model=str(path), revision=revision))
    device = session.get_providers()[0].removesuffix("ExecutionProvider").lower()
    return Encoder(model.recipe, model.preprocess, model.forward, f"{device}, onnx")


def _create_session(path: Path, thread_count: int) -> InferenceSession:
    """Create a session on the requested device. `auto` uses CUDA if the runtime provides it."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised, so logging them would print them twice.
    options.intra_op_num_threads = thread_count
    requested = get_requested_device()
    kind, _, index = requested.partition(":")
    providers: list[tuple[str, dict[str, str]]] = [(CPU_PROVIDER, {})]
    if kind in ("auto", "cuda") and CUDA_PROVIDER in runtime.get_available_providers():
        providers.insert(0, (CUDA_PROVIDER, {"device_id": index or "0", "use_tf32": "0"}))
    session = runtime.InferenceSession(str(path), options, providers=providers)
    if kind not in ("auto", "cpu") and CUDA_PROVIDER not in session.get_providers():
        raise InputError(
            f"ONNX Runtime cannot run on the device {requested}: "
            "install onnxruntime-gpu for CUDA, or set NEARKIN_DEVICE=cpu"
        )
    return session


class _OnnxModel:
    """An ONNX session, and the calling convention inferred from its input and outputs."""

    def __init__(self, session: InferenceSession, recipe: Recipe) -> None:
        self._session = session
        self._name = Path(recipe.model).name
        self._input = _get_image_input(session, self._name)
        self._shape = [_get_fixed_length(axis) for axis in self._input.shape]
        self._is_channels_first = self._shape[-3] in (1, 3) and self._shape[-1] not in (1, 3)
        if self._is_channels_first:
            channel_count, height, width = self._shape[-3:]
        else:
            height, width, channel_count = self._shape[-3:]
        if channel_count != 3:
            raise InputError(
                f"{self._name} takes the shape {self._input.shape}: export it with a fixed axis of 3 colour "
                "channels"
            )
        self._size = _resolve_input_size(recipe, height, width)
        self._mean, self._std = recipe.mean or IMAGENET_MEAN, recipe.std or IMAGENET_STD
        if self._input.type in FLOAT_DTYPES:
            recipe = replace(recipe, mean=self._mean, std=self._std)
        elif recipe.mean or recipe.std:
            raise InputError(f"{self._name} takes integer pixels from 0 to 255: omit --mean and --std")
        self.recipe = replace(recipe, size=str(self._size))
        output_names = [output.name for output in session.get_outputs()]
        self._output_name = next((name for name in OUTPUT_NAMES if name in output_names), output_names[0])
        self._outputs_tokens = self._output_name == "last_hidden_state"
        self._averages_tokens = self._outputs_tokens and recipe.own_output and self._has_only_patch_tokens()

    def preprocess(self, image: Image.Image) -> Pixels:
        image = resize_image(image, self._size)
        pixels: Pixels
        if self._input.type in FLOAT_DTYPES:
            normalized = normalize_pixels(image, self._mean, self._std)
            pixels = normalized.astype(FLOAT_DTYPES[self._input.type], copy=False)
        else:
            pixels = np.asarray(image).astype(INTEGER_DTYPES[self._input.type], copy=False)
        if self._is_channels_first:
            return pixels.transpose(2, 0, 1)
        return pixels

    def forward(self, batch: Pixels) -> Floats:
        step = self._get_batch_size(len(batch))
        chunks = [self._embed_chunk(batch[start : start + step]) for start in range(0, len(batch), step)]
        return np.concatenate(chunks)[: len(batch)]

    def _get_batch_size(self, image_count: int) -> int:
        """Return the number of images in one run of the session."""
        if len(self._shape) == 3:
            return 1
        return self._shape[0] or image_count

    def _run_session(self, batch: Pixels) -> Floats:
        """Run the model once. A batch of fixed size is padded by repeating images."""
        pixels = batch[np.arange(self._get_batch_size(len(batch))) % len(batch)]
        if len(self._shape) == 3:
            pixels = pixels[0]
        (output,) = self._session.run([self._output_name], {self._input.name: pixels})
        return np.asarray(output, np.float32)

    def _embed_chunk(self, batch: Pixels) -> Floats:
        output = self._run_session(batch)
        if self._averages_tokens:
            output = output.mean(axis=1)
        elif self._outputs_tokens and output.ndim == 3:
            output = output[:, 0]
        vectors = output.reshape(self._get_batch_size(len(batch)), -1)
        if vectors.shape[1] not in output.shape:
            raise InputError(
                f"the output {self._output_name!r} of {self._name} has the shape {list(output.shape)}, not "
                "one vector for each image: export the model with its pooling layer"
            )
        return vectors

    def _has_only_patch_tokens(self) -> bool:
        """Return whether the token count equals that of a patch grid, so that there is no class token."""
        probe = resize_image(Image.new("RGB", (PROBE_SIDE, PROBE_SIDE)), self._size)
        tokens = self._run_session(self.preprocess(probe)[np.newaxis])
        patch_counts = {(probe.height // side) * (probe.width // side) for side in PATCH_SIDES}
        return tokens.ndim == 3 and tokens.shape[1] in patch_counts


def _get_fixed_length(axis: int | str | None) -> int | None:
    """Return the length of a declared axis, or None if it is dynamic."""
    if isinstance(axis, int) and axis > 0:
        return axis
    return None


def _get_image_input(session: InferenceSession, model_name: str) -> NodeArg:
    inputs = session.get_inputs()
    supported_types = FLOAT_DTYPES | INTEGER_DTYPES
    if len(inputs) != 1 or len(inputs[0].shape) not in (3, 4) or inputs[0].type not in supported_types:
        signature = ", ".join(f"{entry.name} {entry.type} {entry.shape}" for entry in inputs)
        raise InputError(
            f"{model_name} takes {signature or 'no input'}: export it with one input, an image or a batch"
        )
    return inputs[0]


def _resolve_input_size(recipe: Recipe, height: int | None, width: int | None) -> InputSize:
    """Validate `recipe.size` against the model's fixed `height` and `width`, or derive the size from them."""
    if not recipe.size and not (height or width):
        return DEFAULT_VARIABLE_SIZE
    if not recipe.size and height and width:
        return InputSize("stretch", height, width)
    if recipe.size:
        size = InputSize.parse(recipe.size)
        is_compatible = height in (None, size.height) and width in (None, size.width)
        if is_compatible and not (size.fit == "within" and (height or width)):
            return size
    raise InputError(
        f"{Path(recipe.model).name} takes images of height {height or 'any'} and width {width or 'any'}, "
        f"and --image-size is {recipe.size or 'not set'}: give a matching size as HEIGHTxWIDTH"
    )
