import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from nearkin.embed.embedder import Embedder
from nearkin.embed.image_directory import embed_directory, embed_landmarks
from nearkin.embed.recipe import Recipe
from nearkin.embed.torch_runtime import _disable_tf32, select_device
from nearkin.errors import InputError, NotFoundError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
VISION = TINY | {"image_size": 32, "patch_size": 8}
MODELS = {
    "dinov2": (
        lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VISION)),
        lambda model, pixels: model(pixels).pooler_output,
    ),
    "classifier without a pooler": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0],
    ),
    "clip": (
        lambda: transformers.CLIPModel(transformers.CLIPConfig(text_config=TINY, vision_config=VISION)),
        lambda model, pixels: model.visual_projection(model.vision_model(pixels).pooler_output),
    ),
    "clip's vision encoder": (
        lambda: transformers.CLIPVisionModelWithProjection(
            transformers.CLIPVisionConfig(**VISION, projection_dim=12)
        ),
        lambda model, pixels: model(pixels).image_embeds,
    ),
    "clip's vision encoder without a projection": (
        lambda: transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VISION)),
        lambda model, pixels: model(pixels).pooler_output,
    ),
    "no class token": (
        lambda: transformers.IJepaModel(transformers.IJepaConfig(**VISION)),
        lambda model, pixels: model(pixels).last_hidden_state.mean(1),
    ),
    "no class token and no head": (
        lambda: transformers.SiglipVisionModel(
            transformers.SiglipVisionConfig(**VISION, vision_use_head=False)
        ),
        lambda model, pixels: model(pixels).last_hidden_state.mean(1),
    ),
    "masked autoencoder": (
        lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION, mask_ratio=0.0)),
        lambda model, pixels: model(pixels).last_hidden_state[:, 0],
    ),
    "resnet": (
        lambda: transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1])),
        lambda model, pixels: model(pixels).pooler_output.flatten(1),
    ),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def images(make_image):
    return [make_image(seed, (60 + 20 * seed, 90)) for seed in range(5)]


def save_model(architecture, directory, seed=0):
    torch.manual_seed(seed)
    model = MODELS[architecture][0]().eval()
    processor = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor


def compute_cosines(actual, expected):
    return torch.cosine_similarity(torch.as_tensor(actual), torch.as_tensor(expected)).numpy()


@pytest.mark.parametrize("architecture", MODELS)
def test_equals_the_models_own_pipeline(tmp_path, images, architecture):
    model, processor = save_model(architecture, tmp_path)
    expected = MODELS[architecture][1](model, processor(images=images, return_tensors="pt").pixel_values)
    exact = Embedder(Recipe(str(tmp_path)), full_precision=True)
    np.testing.assert_allclose(exact.embed(images), expected, atol=1e-4)
    reloaded = Embedder(Recipe.from_json(exact.recipe.to_json()))
    assert reloaded.recipe == exact.recipe
    assert compute_cosines(reloaded.embed(images), expected).min() >= 0.999


@pytest.mark.parametrize(
    ("architecture", "stored_output"),
    [
        ("no class token", lambda model, pixels: model(pixels).last_hidden_state[:, 0]),
        ("clip's vision encoder", lambda model, pixels: model.vision_model(pixels).pooler_output),
    ],
)
def test_queries_match_a_gallery_of_the_first_release(tmp_path, images, architecture, stored_output):
    model, processor = save_model(architecture, tmp_path)
    stored = Embedder(Recipe(str(tmp_path))).recipe.to_json()
    del stored["own_output"]
    embedder = Embedder(Recipe.from_json(stored), full_precision=True)
    expected = stored_output(model, processor(images=images, return_tensors="pt").pixel_values)
    np.testing.assert_allclose(embedder.embed(images), expected, atol=1e-4)
    assert Recipe.from_json(embedder.recipe.to_json()) == embedder.recipe


def test_a_detector_is_rejected(tmp_path):
    backbone = transformers.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1)
    transformers.DetrModel(config).save_pretrained(tmp_path)
    transformers.BitImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no single vector"):
        Embedder(Recipe(str(tmp_path)))


def test_as_on_macos_torch_and_faiss_never_share_a_process(tmp_path, images):
    save_model("dinov2", tmp_path)
    images[0].save(tmp_path / "image.png")
    code = """if True:
        import sys, faiss, psutil
        from pathlib import Path
        from nearkin.embed import embedder, images, recipe
        embedder.ISOLATE_TORCH = True
        model = embedder.Embedder(recipe.Recipe(sys.argv[1]), full_precision=True)
        print(model.embed([images.open_image(Path(sys.argv[1], "image.png"))]).tolist())
        assert "torch" not in sys.modules
        if psutil.LINUX:
            assert not any("faiss" in part.path for part in psutil.Process().children()[0].memory_maps())
    """
    output = subprocess.run([sys.executable, "-c", code, tmp_path], check=True, stdout=subprocess.PIPE).stdout
    expected = Embedder(Recipe(str(tmp_path)), full_precision=True).embed(images[:1])
    np.testing.assert_allclose(json.loads(output), expected, atol=1e-5)


def test_timm_directories(tmp_path, images):
    model = timm.create_model("test_vit").eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image) for image in images])
    expected = model.forward_head(model.forward_features(pixels), pre_logits=True)
    actual = Embedder(Recipe(str(tmp_path)), full_precision=True).embed(images)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert Embedder(Recipe(str(tmp_path), "64x32")).embed(images).shape == actual.shape


@pytest.mark.parametrize("size", [None, "48x24"])
def test_explicit_size_and_normalization(tmp_path, make_image, size):
    model, _ = save_model("classifier without a pooler", tmp_path)
    image = make_image(size=(24, 48)) if size else Image.new("RGB", (50, 50), (10, 120, 250))
    pixels = (np.asarray(image if size else image.resize((32, 32)), np.float32) / 255 - 0.25) / 0.75
    output = model.vit(torch.tensor(pixels).permute(2, 0, 1)[None], interpolate_pos_encoding=True)
    embedder = Embedder(Recipe.from_flags(str(tmp_path), size, "0.25", "0.75"), full_precision=True)
    np.testing.assert_allclose(embedder.embed([image]), output.last_hidden_state[:, 0], atol=1e-4)


def test_a_model_that_16_bits_would_change_stays_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("nearkin.embed.torch_runtime.get_half_dtype", lambda device: torch.bfloat16)
    monkeypatch.setenv("NEARKIN_DEVICE", "cpu")
    model, _ = save_model("dinov2", tmp_path)
    assert Embedder(Recipe(str(tmp_path))).device == "cpu, bfloat16"
    model.encoder.layer[1].mlp.fc2.bias += 1000  # The final norm removes it, after bfloat16 rounding.
    model.encoder.layer[1].mlp.fc2.weight *= 30
    model.save_pretrained(tmp_path)
    assert Embedder(Recipe(str(tmp_path))).device == "cpu, float32"


def test_concurrent_calls_and_extreme_aspect_ratios(tmp_path, images):
    save_model("dinov2", tmp_path)
    embedder = Embedder(Recipe(str(tmp_path)), full_precision=True)
    images += [Image.new("L", size, 200) for size in [(1, 1), (3, 2), (1, 60_000)]]
    with ThreadPoolExecutor(4) as pool:
        individual_vectors = np.concatenate(list(pool.map(lambda image: embedder.embed([image]), images)))
    np.testing.assert_allclose(individual_vectors, embedder.embed(images), atol=1e-4)
    np.testing.assert_allclose(individual_vectors[-1], individual_vectors[-3], atol=1e-4)
    assert embedder.embed([]).shape == (0, 32)


def test_a_directory_equals_one_image_at_a_time(tmp_path, make_image):
    save_model("resnet", tmp_path / "model")
    images, thread_count = [make_image(seed) for seed in range(30)], torch.get_num_threads()
    for seed, image in enumerate(images):
        image.save(tmp_path / f"{seed:02}.png")
    actual = embed_directory(tmp_path, Recipe(str(tmp_path / "model"), "256"), cache_path=None)
    assert torch.get_num_threads() == thread_count
    embedder = Embedder(actual.recipe)
    individual_vectors = [embedder.embed([image])[0] for image in images]
    np.testing.assert_allclose(actual.file.vectors, individual_vectors, atol=1e-4)


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """Report a CUDA device on which every kernel fails, as on a GPU that the wheel was not built for."""
    create_ones = torch.ones

    def fail_on_cuda(*shape, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return create_ones(*shape, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", fail_on_cuda)


@pytest.mark.usefixtures("unsupported_gpu")
def test_an_unsupported_gpu_is_skipped_unless_requested(monkeypatch, caplog):
    monkeypatch.setenv("NEARKIN_DEVICE", "cpu")
    assert select_device() == "cpu"
    assert not caplog.text
    monkeypatch.setenv("NEARKIN_DEVICE", "auto")
    assert select_device() == "cpu"
    assert "skipping cuda:0" in caplog.text
    monkeypatch.setenv("NEARKIN_DEVICE", "cuda")
    with pytest.raises(InputError, match=r"no kernel image .* --device cpu"):
        select_device()


def test_tf32_is_disabled_during_inference_and_then_restored():
    operations = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]
    before = [operation.fp32_precision for operation in operations]
    with _disable_tf32():
        assert [operation.fp32_precision for operation in operations] == ["ieee", "ieee"]
    assert [operation.fp32_precision for operation in operations] == before
    assert before[0] == "tf32"


def test_a_changed_directory_is_detected(tmp_path):
    save_model("dinov2", tmp_path / "m")
    recipe = Embedder(Recipe(str(tmp_path / "m"))).recipe
    save_model("dinov2", tmp_path / "m", seed=1)
    with pytest.raises(InputError, match="has changed"):
        Embedder(recipe)
    shutil.rmtree(tmp_path / "m")
    with pytest.raises(NotFoundError, match="no model directory"):
        Embedder(recipe)


def test_missing_weights_are_rejected(tmp_path):
    save_model("dinov2", tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "dinov2", **VISION, "num_hidden_layers": 3})
    )
    with pytest.raises(InputError, match="no weights for"):
        Embedder(Recipe(str(tmp_path)))


def test_custom_model_code_is_not_run(tmp_path):
    save_model("dinov2", tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.C", "AutoModel": "custom.M"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never runs"):
        Embedder(Recipe(str(tmp_path)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["no_such_net", "resnet18.no_such_tag"])
def test_unknown_names(name):
    with pytest.raises(NotFoundError, match="nor a timm model"):
        Embedder(Recipe(name))


def test_the_default_model_on_photographs(data):
    paths = sorted((data / "eth80").glob("*/*.jpg"))[::250]
    names, box = [path.stem for path in paths], (20.4, 30, 140, 150)
    actual = embed_landmarks(data / "eth80", Recipe(), names[1:], names[:1], [box], cache_path=None)
    images = [Image.open(paths[0]).crop(box), *map(Image.open, paths[1:])]
    inputs = transformers.AutoImageProcessor.from_pretrained(actual.recipe.model)(images, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(actual.recipe.model)(**inputs).pooler_output
    assert (
        compute_cosines(np.vstack([actual.file.queries.vectors, actual.file.vectors]), expected).min()
        >= 0.999
    )
    assert len(actual.recipe.revision) == 40
