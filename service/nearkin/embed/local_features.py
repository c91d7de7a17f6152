"""Extract RootSIFT features (Arandjelović and Zisserman, CVPR 2012) as compact bytes."""

import logging
import math
import struct
from types import ModuleType

import numpy as np
from PIL import Image

from nearkin.errors import MissingExtraError, import_extra

MAX_KEYPOINTS = 600
MIN_INLIERS = 4
"""An affine transform fits any three matches."""

_MAX_AREA = 256 * 256
"""Pixels of the image that SIFT reads, and upsamples 2×. Larger images cost more and matched no better."""
_MAX_SIDE = 1024
_CONTRAST_THRESHOLD = 0.02  # Half of OpenCV's default, which finds few keypoints on smooth objects.

HEADER = struct.Struct("<HH")
"""The width and height of the image that SIFT read."""
KEYPOINT = np.dtype([("position", "<u2", 2), ("size", "u1"), ("angle", "u1"), ("descriptor", "u1", 32)])
POSITION_STEPS_PER_PIXEL = 32
SIZE_STEPS_PER_OCTAVE = 16
ANGLE_STEPS_PER_TURN = 256
_DESCRIPTOR_STEP = 0.05
"""Each RootSIFT component is quantized to four levels of this width, and packed into two bits."""
_SHIFTS = np.array([0, 2, 4, 6], np.uint8)


def import_opencv() -> ModuleType:
    """Import OpenCV, or raise `MissingExtraError`."""
    return import_extra("cv2", "images")


def should_extract(requested: bool | None) -> bool:
    """Resolve the build option `local_features`. Without OpenCV, True raises and None warns."""
    if requested is False:
        return False
    try:
        import_opencv()
    except MissingExtraError as error:
        if requested:
            raise
        logging.getLogger("nearkin").warning("continuing without geometric verification: %s", error)
        return False
    return True


def extract_local_features(image: Image.Image) -> bytes:
    """Return the encoded features of an image, 38 bytes for each. They are empty if too few to match."""
    cv2 = import_opencv()
    scale = min(1, math.sqrt(_MAX_AREA / (image.width * image.height)), _MAX_SIDE / max(image.size))
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    grey = image.convert("L").resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    detector = cv2.SIFT_create(MAX_KEYPOINTS, contrastThreshold=_CONTRAST_THRESHOLD)
    detected, histograms = detector.detectAndCompute(np.asarray(grey), None)
    if len(detected) < MIN_INLIERS:
        return b""
    # OpenCV exceeds its limit where responses are tied, as in a regular pattern.
    detected, histograms = detected[:MAX_KEYPOINTS], histograms[:MAX_KEYPOINTS]
    geometry = np.array([(*keypoint.pt, keypoint.size, keypoint.angle) for keypoint in detected])
    root_sift = np.sqrt(histograms / np.maximum(histograms.sum(axis=1, keepdims=True), 1))
    levels = np.minimum(root_sift / _DESCRIPTOR_STEP, 3).astype(np.uint8)
    keypoints = np.empty(len(detected), KEYPOINT)
    keypoints["position"] = np.rint(geometry[:, :2] * POSITION_STEPS_PER_PIXEL)
    keypoints["size"] = np.rint(np.log2(geometry[:, 2]) * SIZE_STEPS_PER_OCTAVE).clip(0, 255)
    keypoints["angle"] = np.rint(geometry[:, 3] * ANGLE_STEPS_PER_TURN / 360) % ANGLE_STEPS_PER_TURN
    keypoints["descriptor"] = (levels.reshape(-1, 32, 4) << _SHIFTS).sum(axis=2)
    return HEADER.pack(*size) + keypoints.tobytes()
