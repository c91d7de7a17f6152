"""Seeded images with corners and blobs, in which SIFT finds keypoints."""

import numpy as np
from PIL import Image


def make_texture(seed, side=120):
    grid = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8)
    return Image.fromarray(grid).resize((side, side), Image.Resampling.BICUBIC)
