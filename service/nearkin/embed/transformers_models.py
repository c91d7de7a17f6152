"""Load a model of the transformers library, and select the outputs that embed an image and a text."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from nearkin.embed.recipe import Channels, Recipe, broadcast_channels
from nearkin.embed.torch_runtime import TorchModel
from nearkin.errors import InputError, import_extra

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import BaseImageProcessor, PreTrainedModel, PreTrainedTokenizerBase
    from transformers.utils import ModelOutput

UNUSED_WEIGHTS = ("pooler.dense.weight", "pooler.dense.bias", "mask_token", "num_batches_tracked")
CLASS_TOKEN_PARAMETER = re.compile(r"cls_\w*token|class_token|class_embedding")


def load_transformers(recipe: Recipe, config: dict[str, Any]) -> TorchModel:
    """Load `recipe.model`, whose config.json holds `config`."""
    transformers = import_extra("transformers", "images")
    import_extra("torchvision", "images")
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(f"{recipe.model} needs custom code, which nearkin never runs: export it to ONNX")
    load_options = _get_load_options(recipe)
    with _disable_logging():
        processor = transformers.AutoImageProcessor.from_pretrained(recipe.model, **load_options)
        module, loading_info = _select_model_class(recipe, config).from_pretrained(
            recipe.model, output_loading_info=True, **load_options
        )
    missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.endswith(UNUSED_WEIGHTS))
    if missing_keys:
        raise InputError(
            f"the model {recipe.model} has no weights for {missing_keys[0]}: give a complete checkpoint"
        )
    if hasattr(module.config, "mask_ratio"):
        module.config.mask_ratio = 0.0  # A masked autoencoder would drop patches at random.
    mean, std = _configure_normalization(processor, recipe)

    def transform(image: Image.Image) -> Tensor:
        return processor(images=image, return_tensors="pt")["pixel_values"][0]

    # A classifier's checkpoint has no pooler, which transformers then initializes at random.
    has_trained_pooler = not any("pooler" in key for key in loading_info["missing_keys"])
    embed_text = _TextHead(recipe) if hasattr(module, "get_text_features") else None
    return TorchModel(
        module, _ImageHead(module, recipe, has_trained_pooler), transform, mean, std, embed_text
    )


def _get_load_options(recipe: Recipe) -> dict[str, str | bool | None]:
    if Path(recipe.model).is_absolute():
        return {"trust_remote_code": False}
    return {"trust_remote_code": False, "revision": recipe.revision}


def _select_model_class(recipe: Recipe, config: dict[str, Any]) -> type[PreTrainedModel]:
    """Return the class to load. `AutoModel` gives the base model, which lacks a projection."""
    class_name = "AutoModel"
    for name in config.get("architectures") or []:
        if recipe.own_output and name.endswith("VisionModelWithProjection"):
            class_name = name
    model_class: type[PreTrainedModel] = getattr(import_extra("transformers", "images"), class_name)
    return model_class


def _configure_normalization(processor: BaseImageProcessor, recipe: Recipe) -> tuple[Channels, Channels]:
    """Override the processor's mean and std with the recipe's, and return the effective values."""
    normalizes = getattr(processor, "do_normalize", False)
    default_mean, default_std = 0, 1
    if normalizes:
        default_mean, default_std = processor.image_mean, processor.image_std
    mean = recipe.mean or broadcast_channels(default_mean)
    std = recipe.std or broadcast_channels(default_std)
    if normalizes or recipe.mean or recipe.std:
        processor.do_normalize, processor.image_mean, processor.image_std = True, mean, std
    return mean, std


class _ImageHead:
    """Runs a model on a batch of images, and selects one vector for each from its outputs."""

    def __init__(self, module: PreTrainedModel, recipe: Recipe, has_trained_pooler: bool) -> None:
        self._recipe = recipe
        self._has_trained_pooler = has_trained_pooler
        self._has_class_token = any(
            CLASS_TOKEN_PARAMETER.search(name) for name, _ in module.named_parameters()
        )
        self._method_name = "get_image_features" if hasattr(module, "get_image_features") else "forward"
        self._options = {}
        parameters = inspect.signature(getattr(module, self._method_name)).parameters
        if recipe.size and "interpolate_pos_encoding" in parameters:
            self._options["interpolate_pos_encoding"] = True

    def __call__(self, module: PreTrainedModel, pixels: Tensor) -> Tensor:
        output = getattr(module, self._method_name)(pixel_values=pixels, **self._options)
        vectors = self._select_output(output)
        # Detectors output a vector for each object, and captioning models one for each token.
        has_many_vectors = module.config.is_encoder_decoder or vectors[0].numel() not in vectors.shape
        if has_many_vectors and self._recipe.own_output:
            raise InputError(
                f"{self._recipe.model} outputs no single vector for an image: choose an image encoder, "
                "or export this model to ONNX with a pooling layer"
            )
        return vectors

    def _select_output(self, output: ModelOutput | Tensor) -> Tensor:
        if hasattr(output, "shape"):
            return output
        if self._recipe.own_output and getattr(output, "image_embeds", None) is not None:
            return output.image_embeds
        if self._has_trained_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        if self._has_class_token or not self._recipe.own_output:
            return states[:, 0]
        return states.mean(1)  # The classifiers of such models, I-JEPA's for one, average the patches.


class _TextHead:
    """Tokenizes a text and runs a model's text encoder. The tokenizer is loaded on first use."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        transformers = import_extra("transformers", "images")
        with _disable_logging():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._recipe.model, **_get_load_options(self._recipe)
            )
        # Without vocabulary files, transformers returns a tokenizer that maps every word to "unknown".
        if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
            raise InputError(
                f"the model {self._recipe.model} has no tokenizer files, so it cannot embed text"
            )
        return tokenizer

    def __call__(self, module: PreTrainedModel, text: str) -> Tensor:
        # SigLIP pools its last position, so it needs the fixed input length that it was trained with.
        padding = "max_length" if module.config.model_type.startswith("siglip") else False
        max_length = min(module.config.text_config.max_position_embeddings, self._tokenizer.model_max_length)
        tokens = self._tokenizer(
            [text], padding=padding, truncation=True, max_length=max_length, return_tensors="pt"
        )
        return module.get_text_features(**tokens.to(module.device)).pooler_output


@contextmanager
def _disable_logging() -> Iterator[None]:
    """Suppress transformers' report of unused weights, and its progress bar."""
    logging = import_extra("transformers.utils.logging", "images")
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
