import numpy as np
import pytest
from PIL import Image

from nearkin.embed.encoder import Encoder


@pytest.fixture
def make_image():
    """A factory of smooth, seeded RGB images."""

    def make(seed=0, size=(96, 64)):
        grid = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
        return Image.fromarray(grid).resize(size, Image.Resampling.BICUBIC)

    return make


@pytest.fixture
def stub_batch_sizes(monkeypatch):
    """Replace PyTorch models by a stub that returns the mean colour, and record its batch sizes."""
    batch_sizes = []

    def forward(batch):
        batch_sizes.append(len(batch))
        return batch.mean(axis=(1, 2), dtype=np.float32)

    def load(recipe, thread_count, full_precision):
        return Encoder(recipe, lambda image: np.asarray(image.resize((4, 4))), forward, "cpu", 4 * 4 * 4)

    monkeypatch.setattr("nearkin.embed.embedder.load_torch", load)
    monkeypatch.setattr("nearkin.embed.embedder.ISOLATE_TORCH", False)
    return batch_sizes
