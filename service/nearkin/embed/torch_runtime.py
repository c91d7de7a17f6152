"""Run a PyTorch model on a usable device, at the lowest precision that preserves its vectors."""

import copy
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from nearkin.core import Floats
from nearkin.embed.encoder import Encoder, Pixels, summarize_error
from nearkin.embed.hardware import get_requested_device
from nearkin.embed.recipe import Channels, Recipe
from nearkin.errors import InputError, import_extra

if TYPE_CHECKING:
    from torch import Tensor, dtype
    from torch.nn import Linear, Module

MIN_COSINE = 0.9995
"""Required cosine between the 16-bit and the float32 vector of each probe image."""
GPU_BATCH_PIXELS = 64 * 224 * 224
MAX_PARALLEL_BATCHES = 16

_logger = logging.getLogger("nearkin")
_precision_lock = threading.Lock()


@dataclass(frozen=True)
class TorchModel:
    """A PyTorch module and its preprocessing, before it is moved to a device."""

    module: Module
    embed_pixels: Callable[[Module, Tensor], Tensor]
    """Runs the module on a batch of images, and returns one vector for each."""
    transform: Callable[[Image.Image], ArrayLike]
    mean: Channels
    std: Channels
    embed_text: Callable[[Module, str], Tensor] | None = None
    """Runs the module's text encoder, and returns a batch of one vector."""


def create_encoder(
    recipe: Recipe, model: TorchModel, preprocess: Callable[[Image.Image], Floats], *, full_precision: bool
) -> Encoder:
    """Move `model` to its device, with 16-bit linear layers if these are faster and pass `MIN_COSINE`."""
    torch = import_extra("torch", "images")
    device = select_device()

    def wrap_module(module: Module, linear_dtype: dtype) -> Encoder:
        def run_inference(compute: Callable[[], Tensor]) -> Floats:
            with torch.inference_mode(), _disable_tf32() if device.startswith("cuda") else nullcontext():
                return np.asarray(compute().flatten(1).float().cpu().numpy())

        def forward(batch: Pixels) -> Floats:
            return run_inference(lambda: model.embed_pixels(module, torch.from_numpy(batch).to(device)))

        encoder = Encoder(
            recipe, preprocess, forward, f"{device}, {str(linear_dtype).removeprefix('torch.')}"
        )
        if embed_text := model.embed_text:
            encoder = replace(
                encoder, forward_text=lambda text: run_inference(lambda: embed_text(module, text))[0]
            )
        if device == "cpu":
            return replace(encoder, partition_threads=_partition_threads)
        return replace(encoder, batch_pixels=GPU_BATCH_PIXELS)

    reference = wrap_module(model.module.to(device, torch.float32).eval(), torch.float32)
    half_dtype = get_half_dtype(device)
    if full_precision or half_dtype is None or not _list_image_linear_layers(model.module):
        return reference
    # Only the matrix products, which dominate the time. With the first convolution and the residual sums
    # in bfloat16 too, DINOv2 falls below a cosine of 0.999 on smooth images, and so does a whole ResNet.
    mixed_module = copy.deepcopy(model.module)
    for layer in _list_image_linear_layers(mixed_module):
        layer.to(half_dtype).register_forward_pre_hook(lambda _, inputs: (inputs[0].to(half_dtype),))
    mixed = wrap_module(mixed_module, half_dtype)
    if _matches_reference(mixed, reference):
        return mixed
    return reference


def select_device() -> str:
    """Return the requested device or, for `auto`, the first GPU that runs PyTorch's kernels, else `cpu`."""
    torch = import_extra("torch", "images")
    requested = get_requested_device()
    if requested == "cpu":
        return requested
    if requested != "auto":
        if failure := _probe_device(requested):
            raise InputError(
                f"PyTorch {torch.__version__} cannot run on the device {requested} ({failure}): "
                "install a build that supports it, or pass --device cpu"
            )
        return requested
    candidates = []
    if torch.cuda.is_available():
        candidates += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        candidates.append("mps")
    for device in candidates:
        failure = _probe_device(device)
        if failure is None:
            return device
        _logger.warning("skipping %s, on which PyTorch %s fails: %s", device, torch.__version__, failure)
    return "cpu"


def get_half_dtype(device: str) -> dtype | None:
    """Return the 16-bit type that `device` computes natively, if any."""
    torch = import_extra("torch", "images")
    if device != "cpu":
        return torch.float16
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return None


def _probe_device(device: str) -> str | None:
    """Run a convolution and a matrix product on `device`, and return the error message if they fail.

    `torch.cuda.is_available` is also true for a GPU for which the installed wheel has no kernels.
    """
    torch = import_extra("torch", "images")
    try:
        pixels = torch.ones(1, 3, 8, 8, device=device)
        activations = torch.nn.functional.conv2d(pixels, torch.ones(4, 3, 1, 1, device=device))
        (activations @ activations).sum().item()
    except (RuntimeError, AssertionError) as error:  # A wheel without CUDA raises AssertionError.
        return summarize_error(error)
    return None


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Compute float32 operations on CUDA with all 23 mantissa bits, where cuDNN's default keeps 10.

    The setting is global, so it is restored for a caller that trains in the same process.
    """
    backends = import_extra("torch", "images").backends
    operations = (backends.cudnn.conv, backends.cuda.matmul)
    with _precision_lock:
        previous = [operation.fp32_precision for operation in operations]
        try:
            for operation in operations:
                operation.fp32_precision = "ieee"
            yield
        finally:
            for operation, precision in zip(operations, previous, strict=True):
                operation.fp32_precision = precision


@contextmanager
def _partition_threads() -> Iterator[int]:
    """Divide PyTorch's threads among batches, and yield the number of batches that can run in parallel.

    One batch per core is faster than one batch on all cores, whose threads synchronize after each operation.
    """
    torch = import_extra("torch", "images")
    thread_count = torch.get_num_threads()
    threads_per_batch = math.ceil(thread_count / MAX_PARALLEL_BATCHES)
    torch.set_num_threads(threads_per_batch)
    try:
        yield thread_count // threads_per_batch
    finally:
        torch.set_num_threads(thread_count)


def _list_image_linear_layers(module: Module) -> list[Linear]:
    """Return the linear layers outside the text encoder, which the probe images would not exercise."""
    linear_type = import_extra("torch", "images").nn.Linear
    return [
        layer
        for name, layer in module.named_modules()
        if type(layer) is linear_type and not name.startswith("text")
    ]


def _matches_reference(candidate: Encoder, reference: Encoder) -> bool:
    """Return whether both encoders give each probe image vectors within `MIN_COSINE`."""
    batch = np.stack([reference.preprocess(image) for image in _generate_probe_images()])
    expected = reference.forward(batch)
    try:
        actual = candidate.forward(batch)
    except RuntimeError, TypeError:  # A layer does not accept mixed dtypes.
        return False
    norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    return bool(np.isfinite(actual).all() and ((expected * actual).sum(1) >= MIN_COSINE * norms).all())


def _generate_probe_images() -> list[Image.Image]:
    """Return seeded images, from smooth to detailed."""
    generator = np.random.default_rng(0)
    grids = (generator.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 8, 24))
    return [Image.fromarray(grid).resize((224, 224), Image.Resampling.BICUBIC) for grid in grids]
