"""Search by text, with small CLIP and SigLIP models of random weights."""

import numpy as np
import pytest

from nearkin import Gallery, connect
from nearkin.embed.embedder import Embedder
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError, LimitError
from servers import run_server
from textures import make_texture

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[PAD]", "[UNK]", "a", "red", "blue", "cup", "[END]"]
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
CONTEXT_LENGTH = 8


def save_model(family, directory, with_tokenizer=True):
    torch.manual_seed(0)
    text_config = {"vocab_size": len(WORDS), "max_position_embeddings": CONTEXT_LENGTH, "eos_token_id": 6}
    config = getattr(transformers, f"{family}Config")(
        text_config=TINY | text_config | {"bos_token_id": None, "pad_token_id": 0},
        vision_config=TINY | {"image_size": 32, "patch_size": 8},
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained(directory)
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(directory)
    if with_tokenizer:
        backend = tokenizers.Tokenizer(
            tokenizers.models.WordLevel(dict(zip(WORDS, range(7), strict=True)), "[UNK]")
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "$A [END]", special_tokens=[("[END]", 6)]
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="[PAD]", model_input_names=["input_ids"]
        )
        tokenizer.save_pretrained(directory)
    return model


@pytest.mark.parametrize(("family", "padding"), [("CLIP", []), ("Siglip", [0, 0, 0, 0])])
def test_the_vector_equals_that_of_transformers(tmp_path, monkeypatch, family, padding):
    monkeypatch.setattr("nearkin.embed.torch_runtime.get_half_dtype", lambda device: torch.bfloat16)
    model = save_model(family, tmp_path)
    embedder = Embedder(Recipe(str(tmp_path)))
    for text, token_ids in (("a red cup", [2, 3, 5, 6, *padding]), ("blue " * 100, [4] * 7 + [6])):
        with torch.no_grad():
            expected = model.get_text_features(torch.tensor([token_ids])).pooler_output[0]
        np.testing.assert_allclose(embedder.embed_text(text), expected, atol=1e-5)


def test_a_model_without_tokenizer_files_rejects_text(tmp_path):
    save_model("CLIP", tmp_path, with_tokenizer=False)
    with pytest.raises(InputError, match=r"tokenizer|cannot embed text"):
        Embedder(Recipe(str(tmp_path))).embed_text("a red cup")


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")
    save_model("CLIP", directory / "model")
    (directory / "images").mkdir()
    for seed in range(30):
        make_texture(seed, 40).save(directory / f"images/{seed:02}.png")
    return Gallery.build(directory / "images", directory / "gallery", recipe=Recipe(str(directory / "model")))


def test_a_text_query_keeps_the_plain_order_unless_a_method_is_given(gallery):
    vector = Embedder(Recipe(gallery.info().model)).embed_text("a red cup")
    assert gallery.info().text_search is True
    assert gallery.search(text="a red cup", k=30) == gallery.search(vector, k=30, rerank="none")
    assert gallery.search(text="a red cup", rerank="pool") == gallery.search(vector, rerank="pool")


def test_invalid_text_queries_are_rejected(gallery):
    for query in ({"text": " "}, {"text": 5}, {"text": "cup", "id": "00.png"}, {"text": "\ud800"}):
        with pytest.raises(InputError, match="text"):
            gallery.search(**query)
    with pytest.raises(InputError, match="a text has no local features"):
        gallery.search(text="cup", rerank={"geometric": 5})
    with pytest.raises(LimitError):
        gallery.search(text="cup " * 2000)
    with pytest.raises(InputError, match="siglip"):
        Gallery.build(np.eye(3)).search(text="cup")


def test_a_server_gives_the_same_hits(gallery):
    expected = [[hit.id for hit in gallery.search(text=text)] for text in ("red", "a blue cup")]
    assert expected[0] != expected[1]
    with run_server(gallery.path) as server:
        assert [hit.id for hit in connect(server.url).search(text="red")] == expected[0]
        body = {"queries": [{"text": "red"}, {"text": "a blue cup"}]}
        results = server.client.post("/search/batch", json=body).json()["results"]
        assert [[hit["id"] for hit in result["hits"]] for result in results] == expected
        assert server.client.post("/search", json={"text": "red", "id": "00.png"}).status_code == 422


def test_a_fitted_gallery_does_not_centre_a_text(tmp_path):
    save_model("CLIP", tmp_path / "model")
    recipe = Recipe(str(tmp_path / "model"))
    text_vector = Embedder(recipe).embed_text("a red cup")
    generator, labels = np.random.default_rng(0), np.arange(300) % 30
    noise = 3 * generator.normal(size=(300, 4)) @ generator.normal(size=(4, len(text_vector)))
    vectors = 3 + generator.normal(size=(30, len(text_vector)))[labels] + noise
    metadata = [{"label": int(label)} for label in labels]
    gallery = Gallery.build(vectors, tmp_path / "gallery", metadata=metadata, recipe=recipe)
    assert gallery.fit_whitening().applied
    whitening = gallery.get_snapshot().whitening
    direction = whitening.matrix @ text_vector
    expected = 1 - whitening.apply(vectors.astype(np.float32)) @ direction / np.linalg.norm(direction)
    hits = gallery.search(text="a red cup", exact=True)
    np.testing.assert_allclose([hit.distance for hit in hits], np.sort(expected)[:10], atol=1e-4)
