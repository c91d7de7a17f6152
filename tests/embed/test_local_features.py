import sys

import numpy as np
import pytest
from PIL import Image

from nearkin.embed.geometric_matching import LocalFeatures, _match_descriptors, match_geometry
from nearkin.embed.local_features import (
    HEADER,
    KEYPOINT,
    MAX_KEYPOINTS,
    extract_local_features,
    should_extract,
)
from nearkin.errors import MissingExtraError
from textures import make_texture

cv2 = pytest.importorskip("cv2")


def match_images(query, candidate):
    return match_geometry(
        *(LocalFeatures.decode(extract_local_features(image)) for image in (query, candidate))
    )


def unpack_levels(encoded):
    descriptors = np.frombuffer(encoded, KEYPOINT, offset=HEADER.size)["descriptor"]
    return (descriptors[:, :, None] >> np.array([0, 2, 4, 6]) & 3).reshape(-1, 128)


def test_the_encoding_preserves_opencvs_keypoints():
    image = make_texture(0)
    detector = cv2.SIFT_create(MAX_KEYPOINTS, contrastThreshold=0.02)
    keypoints, histograms = detector.detectAndCompute(np.asarray(image.convert("L")), None)
    encoded = extract_local_features(image)
    features = LocalFeatures.decode(encoded)
    assert len(encoded) == 4 + 38 * len(keypoints)
    np.testing.assert_allclose(features.points, [complex(*keypoint.pt) for keypoint in keypoints], atol=0.03)
    shapes = [keypoint.size * np.exp(1j * np.radians(keypoint.angle)) for keypoint in keypoints]
    np.testing.assert_allclose(features.shapes, shapes, rtol=0.03)
    root_sift = np.sqrt(histograms / histograms.sum(axis=1, keepdims=True))
    levels = unpack_levels(encoded) + 0.5
    assert ((root_sift * levels).sum(axis=1) / np.linalg.norm(levels, axis=1)).min() > 0.93


@pytest.mark.parametrize("seed", [0, 1])
def test_descriptor_matches_equal_those_of_a_dense_l1_matrix(seed):
    query, candidate = map(extract_local_features, (make_texture(0).rotate(30), make_texture(seed)))
    matrix = np.abs(unpack_levels(query)[:, None] - unpack_levels(candidate)).sum(axis=2)
    first, second = np.sort(matrix, axis=1)[:, :2].T
    ratios = first / second
    expected = np.argsort(ratios, kind="stable")[: min((ratios < 0.88).sum(), 150)]
    actual = _match_descriptors(LocalFeatures.decode(query).codes, LocalFeatures.decode(candidate).codes)
    np.testing.assert_array_equal(actual, [expected, matrix.argmin(axis=1)[expected], first[expected]])


def test_a_sheared_view_matches_with_more_distant_descriptors_than_a_copy():
    original = make_texture(0)
    sheared = original.transform(
        (120, 120), Image.Transform.AFFINE, (1.2, 0.3, -30, 0, 1, 0), Image.Resampling.BICUBIC
    )
    view, copy = match_images(sheared, original), match_images(original.crop((11, 7, 70, 70)), original)
    assert view.inlier_count > copy.inlier_count > 10
    assert view.descriptor_distance > 28 > 2 * copy.descriptor_distance


@pytest.mark.parametrize("angle", [0, 30, 90, 200])
@pytest.mark.parametrize("side", [90, 600])
def test_rotated_and_scaled_copies_match(angle, side):
    copy = make_texture(0, side).rotate(angle, Image.Resampling.BICUBIC, expand=True)
    assert match_images(copy, make_texture(0)).inlier_count > 25
    assert match_images(copy, make_texture(1)).inlier_count < 6


def test_the_regions_locate_a_crop():
    original = make_texture(0, 240)
    match = match_images(original.crop((120, 0, 240, 180)), original)
    left, top, right, bottom = match.query_region
    assert (right - left) * (bottom - top) > 0.5
    expected = (0.5 + left / 2, 0.75 * top, 0.5 + right / 2, 0.75 * bottom)
    assert match.candidate_region == pytest.approx(expected, abs=0.02)


def test_matches_in_another_layout_do_not_count():
    pixels = np.asarray(make_texture(0, 240))
    tiles = pixels.reshape(4, 60, 4, 60, 3)
    transposed = Image.fromarray(tiles.transpose(2, 1, 0, 3, 4)[::-1].reshape(240, 240, 3))
    intact_count = match_images(Image.fromarray(pixels), Image.fromarray(pixels)).inlier_count
    assert match_images(transposed, Image.fromarray(pixels)).inlier_count < intact_count / 4


@pytest.mark.parametrize("size", [(1, 1), (2, 50_000), (300, 300)])
def test_a_plain_image_has_no_features(size):
    assert extract_local_features(Image.new("RGB", size, "red")) == b""


def test_a_regular_pattern_stays_within_the_keypoint_limit():
    tile = np.asarray(make_texture(0, 96).convert("L"))[:16, :16]
    pattern = np.tile(tile, (16, 16))
    assert len(cv2.SIFT_create(MAX_KEYPOINTS, contrastThreshold=0.02).detect(pattern)) > MAX_KEYPOINTS
    assert len(LocalFeatures.decode(extract_local_features(Image.fromarray(pattern))).points) == MAX_KEYPOINTS


def test_without_opencv_only_an_explicit_request_fails(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert not should_extract(None)
    assert "without geometric verification" in caplog.text
    with pytest.raises(MissingExtraError, match="cv2"):
        should_extract(True)
