"""A loaded model that embeds images and, if it has a text encoder, text."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from nearkin.core import Floats
from nearkin.embed.encoder import Encoder, Pixels, summarize_error
from nearkin.embed.hardware import get_model_thread_count
from nearkin.embed.images import convert_to_rgb
from nearkin.embed.isolated import load_isolated
from nearkin.embed.onnx_models import load_onnx
from nearkin.embed.recipe import TEXT_MODEL_HINT, Recipe
from nearkin.embed.torch_models import load_torch
from nearkin.errors import InputError, NearkinError

MAX_DECODER_THREADS = 8  # Each holds one decoded image.
ISOLATE_TORCH = sys.platform == "darwin"

_IMAGE_SIZE_HINT = "set a size that it supports with `nearkin build --image-size`"


class Embedder:
    """Embeds images and text as `recipe` specifies. It is thread-safe.

    The attribute `recipe` has every default resolved, so that loading it again gives the same vectors or
    detects a changed model. `full_precision` keeps a PyTorch model in float32 on any hardware.
    """

    def __init__(self, recipe: Recipe, *, full_precision: bool = False) -> None:
        with _translate_errors(
            f"cannot load {recipe.model} as an image model", "check --model and its flags"
        ):
            self._encoder = _load_encoder(recipe, full_precision)
        self.recipe = replace(self._encoder.recipe, text_encoder=self._encoder.forward_text is not None)
        self.device = self._encoder.device
        self._batch_slots = threading.Semaphore()  # One batch already uses every core.
        probe = self.preprocess(Image.new("RGB", (320, 240), "grey"))
        self.batch_size = max(self._encoder.batch_pixels * 3 // probe.size, 1)
        self.dimension: int = self._forward([probe]).shape[1]

    def embed(self, images: Sequence[Image.Image]) -> Floats:
        """Return one vector for each image, not normalized."""
        vectors = np.empty((len(images), self.dimension), np.float32)
        for start in range(0, len(images), self.batch_size):
            batch = slice(start, start + self.batch_size)
            vectors[batch] = self.embed_preprocessed([self.preprocess(image) for image in images[batch]])
        return vectors

    def embed_text(self, text: str) -> Floats:
        """Return the vector of `text`, truncated to the model's context length."""
        if self._encoder.forward_text is None:
            raise InputError(f"the model {self.recipe.model} has no text encoder: {TEXT_MODEL_HINT}")
        with self._batch_slots, _translate_errors(f"{self.recipe.model} cannot embed text", TEXT_MODEL_HINT):
            return self._encoder.forward_text(text)

    def preprocess(self, image: Image.Image) -> Pixels:
        """Convert an image to the model's input. Calls from several threads run in parallel."""
        with _translate_errors(f"{self.recipe.model} cannot preprocess this image", _IMAGE_SIZE_HINT):
            return self._encoder.preprocess(convert_to_rgb(image))

    def embed_preprocessed(self, inputs: Sequence[Pixels]) -> Floats:
        """Return the vectors of preprocessed inputs. Inputs of equal shape form one batch."""
        rows_by_shape = defaultdict(list)
        for row, pixels in enumerate(inputs):
            rows_by_shape[pixels.shape].append(row)
        vectors = np.empty((len(inputs), self.dimension), np.float32)
        for rows in rows_by_shape.values():
            batch_vectors = self._forward([inputs[row] for row in rows])
            if batch_vectors.shape[1] != self.dimension:
                raise InputError(
                    f"{self.recipe.model} outputs {batch_vectors.shape[1]} dimensions for one image and "
                    f"{self.dimension} for another: set a fixed size with `nearkin build --image-size`"
                )
            vectors[rows] = batch_vectors
        return vectors

    @contextmanager
    def enter_bulk_mode(self) -> Iterator[int]:
        """Configure the model for many batches, and yield the number of threads that should submit them.

        The caller must be the embedder's only user meanwhile.
        """
        if self._encoder.partition_threads is None:
            # One thread runs the model while the others decode.
            yield min(get_model_thread_count() + 1, MAX_DECODER_THREADS)
            return
        previous_slots = self._batch_slots
        with self._encoder.partition_threads() as parallel_batch_count:
            self._batch_slots = threading.Semaphore(parallel_batch_count)
            try:
                yield parallel_batch_count
            finally:
                self._batch_slots = previous_slots

    def _forward(self, inputs: Sequence[Pixels]) -> Floats:
        message = f"{self.recipe.model} fails on an input of shape {list(inputs[0].shape)}"
        with self._batch_slots, _translate_errors(message, _IMAGE_SIZE_HINT):
            return self._encoder.forward(np.stack(inputs))


def _load_encoder(recipe: Recipe, full_precision: bool) -> Encoder:
    if recipe.model.lower().endswith(".onnx"):
        return load_onnx(recipe, get_model_thread_count())
    load = partial(load_torch, recipe, get_model_thread_count(), full_precision=full_precision)
    if ISOLATE_TORCH:
        return load_isolated(load)
    return load()


@contextmanager
def _translate_errors(message: str, hint: str) -> Iterator[None]:
    """Convert any exception of the model libraries, which raise many types, to an `InputError`."""
    try:
        yield
    except NearkinError:
        raise
    except Exception as error:
        raise InputError(f"{message} ({summarize_error(error)}): {hint}") from error
