"""Load a transformers or timm model, by name or from a directory, without running code that it ships."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nearkin.core import Floats
from nearkin.embed.encoder import Encoder, normalize_pixels, resize_image, summarize_error, verify_revision
from nearkin.embed.recipe import InputSize, Recipe, broadcast_channels
from nearkin.embed.torch_runtime import TorchModel, create_encoder
from nearkin.embed.transformers_models import load_transformers
from nearkin.errors import InputError, NotFoundError, import_extra
from nearkin.paths import is_file

MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pth", ".pt")
MAX_ASPECT_RATIO = 32  # A thinner image would take gigabytes once its short side is enlarged.
MAX_HUB_TIMEOUT_SECONDS = 86_400  # A timeout of years overflows in the hub's HTTP client, and fails at once.
MODEL_HINT = "give a Hugging Face or timm name, a model directory or an .onnx file"


def load_torch(recipe: Recipe, thread_count: int, *, full_precision: bool) -> Encoder:
    """Load `recipe.model`, to run on a GPU or on at most `thread_count` CPU threads."""
    torch = import_extra("torch", "images")
    if thread_count < torch.get_num_threads():
        torch.set_num_threads(thread_count)
    recipe, config_path = _resolve_model(recipe)
    config = json.loads(config_path.read_bytes())
    is_timm = "architecture" in config and "model_type" not in config
    model = _load_timm(recipe) if is_timm else load_transformers(recipe, config)

    def preprocess(image: Image.Image) -> Floats:
        if not recipe.size:
            return np.asarray(model.transform(_limit_aspect_ratio(image)), np.float32)
        resized = resize_image(image, InputSize.parse(recipe.size))
        return normalize_pixels(resized, model.mean, model.std).transpose(2, 0, 1)

    resolved = replace(recipe, mean=model.mean, std=model.std)
    return create_encoder(resolved, model, preprocess, full_precision=full_precision)


def _resolve_model(recipe: Recipe) -> tuple[Recipe, Path]:
    """Return `recipe` with the model's full name and revision, and the path of its config.json."""
    path = Path(recipe.model).expanduser()
    if is_file(path / "config.json"):
        model_files = [file for file in path.iterdir() if file.suffix in MODEL_SUFFIXES and is_file(file)]
        revision = verify_revision(recipe, model_files)
        return replace(recipe, model=str(path.resolve()), revision=revision), path / "config.json"
    if is_file(path):
        raise InputError(f"{path} is a single file that is not ONNX: export it to ONNX, or {MODEL_HINT}")
    if path.is_absolute() or recipe.model.startswith("."):
        raise NotFoundError(f"there is no model directory with a config.json at {path}: {MODEL_HINT}")
    repository = recipe.model.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in repository:
        repository = _get_timm_repository(repository)
    hub = import_extra("huggingface_hub", "images")
    constants: Any = import_extra("huggingface_hub.constants", "images")
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    try:
        config_path = Path(hub.hf_hub_download(repository, "config.json", revision=recipe.revision))
    except Exception as error:
        raise NotFoundError(
            f"cannot download the model {repository} from Hugging Face ({summarize_error(error)}): "
            "check the name and the network"
        ) from error
    return replace(recipe, model=repository, revision=config_path.parent.name), config_path


def _get_timm_repository(name: str) -> str:
    timm = import_extra("timm", "images")
    try:
        return str(timm.get_pretrained_cfg(name, allow_unregistered=False).hf_hub_id or f"timm/{name}")
    except RuntimeError as error:
        raise NotFoundError(f"{name!r} is neither a directory nor a timm model: {MODEL_HINT}") from error


def _load_timm(recipe: Recipe) -> TorchModel:
    timm = import_extra("timm", "images")
    source = f"hf-hub:{recipe.model}@{recipe.revision}"
    if Path(recipe.model).is_absolute():
        source = f"local-dir:{recipe.model}"
    module = timm.create_model(source, pretrained=True, num_classes=0)
    if recipe.size and hasattr(module, "set_input_size"):
        size = InputSize.parse(recipe.size)
        module.set_input_size(img_size=(size.height, size.width))
    data_config = timm.data.resolve_model_data_config(module)
    mean = recipe.mean or broadcast_channels(data_config["mean"])
    std = recipe.std or broadcast_channels(data_config["std"])
    transform = timm.data.create_transform(**data_config | {"mean": mean, "std": std})
    return TorchModel(module, lambda model, pixels: model(pixels), transform, mean, std)


def _limit_aspect_ratio(image: Image.Image) -> Image.Image:
    """Centre-crop an image whose aspect ratio exceeds `MAX_ASPECT_RATIO`."""
    max_side = MAX_ASPECT_RATIO * min(image.size)
    left, top = (max(side - max_side, 0) // 2 for side in image.size)
    if not left and not top:
        return image
    return image.crop((left, top, image.width - left, image.height - top))
