"""Find the matches between two images' local features that agree geometrically.

The steps are the ratio test (Lowe, IJCV 2004), and spatial verification with hypotheses from single matches
(Philbin et al., CVPR 2007) followed by affine RANSAC. Points and shapes are complex numbers, so that products
rotate and scale.
"""

import cmath
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearkin.embed.local_features import (
    ANGLE_STEPS_PER_TURN,
    HEADER,
    KEYPOINT,
    MIN_INLIERS,
    POSITION_STEPS_PER_PIXEL,
    SIZE_STEPS_PER_OCTAVE,
)
from nearkin.kernels import inline_kernel, intrinsic_kernel, kernel

_CODE_WORDS = 6
_LOW_BITS = 0x5555_5555_5555_5555
_INDEX_BITS = 16
_MAX_DISTANCE_RATIO = 0.88
_MAX_MATCHES = 150
_INLIER_PIXELS = 4.0
_POSITION_TOLERANCE, _SHAPE_TOLERANCE = 0.3, 0.6
"""Relative errors within which a match supports the similarity transform of another."""
_RANSAC_ITERATIONS = 100

type Region = tuple[float, float, float, float]
"""The left, top, right and bottom edges, as fractions of an image's width and height."""
type _Complexes = NDArray[np.complex64]
type _Indices = NDArray[np.int64]


class LocalFeatures(NamedTuple):
    """The decoded features of one image."""

    size: tuple[int, int]
    points: _Complexes
    """x + iy, in pixels."""
    shapes: _Complexes
    """Each keypoint's diameter × exp(i × orientation)."""
    codes: NDArray[np.int64]
    """(6, keypoints): the descriptors in unary code, whose Hamming distance is their L1 distance."""

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """Decode a non-empty result of `extract_local_features`."""
        keypoints = np.frombuffer(encoded, KEYPOINT, offset=HEADER.size)
        fields = (keypoints[name].copy() for name in ("position", "size", "angle"))
        codes = _convert_to_unary(keypoints["descriptor"].copy().view(np.int64))
        return cls(HEADER.unpack_from(encoded), *_decode_geometry(*fields), codes)


@dataclass(frozen=True)
class GeometricMatch:
    """The matches of two images that one affine transform explains. Without any, the regions are None."""

    inlier_count: int = 0
    descriptor_distance: float = math.inf
    """The geometric mean, over the inliers, of 1 + the L1 distance of their descriptors."""
    query_region: Region | None = None
    candidate_region: Region | None = None


def load_matching_kernels() -> None:
    """Compile the kernels, or load them from the cache, by matching blank features."""
    features = LocalFeatures.decode(bytes(HEADER.size + MIN_INLIERS * KEYPOINT.itemsize))
    match_geometry(features, features)


def match_geometry(query: LocalFeatures, candidate: LocalFeatures) -> GeometricMatch:
    """Find the largest set of matches that an affine transform from `candidate` to `query` explains."""
    query_points, candidate_points, distances = _find_inliers(*query[1:], *candidate[1:])
    if len(distances) < MIN_INLIERS:
        return GeometricMatch()
    return GeometricMatch(
        len(distances),
        math.exp(np.log1p(distances).mean()),
        _compute_region(query_points, query.size),
        _compute_region(candidate_points, candidate.size),
    )


def _compute_region(points: _Complexes, size: tuple[int, int]) -> Region:
    xs, ys, (width, height) = points.real.tolist(), points.imag.tolist(), size
    edges = min(xs) / width, min(ys) / height, max(xs) / width, max(ys) / height
    left, top, right, bottom = (round(edge, 4) for edge in edges)
    return left, top, right, bottom


@kernel
def _decode_geometry(
    positions: NDArray[np.uint16], sizes: NDArray[np.uint8], angles: NDArray[np.uint8]
) -> tuple[_Complexes, _Complexes]:
    points, shapes = np.empty(len(sizes), np.complex64), np.empty(len(sizes), np.complex64)
    for index in range(len(sizes)):
        x, y = positions[index, 0] / POSITION_STEPS_PER_PIXEL, positions[index, 1] / POSITION_STEPS_PER_PIXEL
        points[index] = complex(x, y)
        log_diameter = sizes[index] * (math.log(2) / SIZE_STEPS_PER_OCTAVE)
        shapes[index] = cmath.exp(complex(log_diameter, angles[index] * (2 * math.pi / ANGLE_STEPS_PER_TURN)))
    return points, shapes


@kernel
def _convert_to_unary(descriptors: NDArray[np.int64]) -> NDArray[np.int64]:
    """Replace each 2-bit level of the (keypoints, 4) words by the bits level ≥ 1, level ≥ 2 and level ≥ 3."""
    codes = np.zeros((_CODE_WORDS, len(descriptors)), np.int64)
    for index in range(len(descriptors)):
        for word in range(4):
            low, high = descriptors[index, word] & _LOW_BITS, descriptors[index, word] >> 1 & _LOW_BITS
            codes[word, index] = (high | low) | (high & low) << 1
            codes[4 + word // 2, index] |= high << word % 2
    return codes


@kernel
def _find_inliers(
    query_points: _Complexes,
    query_shapes: _Complexes,
    query_codes: NDArray[np.int64],
    candidate_points: _Complexes,
    candidate_shapes: _Complexes,
    candidate_codes: NDArray[np.int64],
) -> tuple[_Complexes, _Complexes, _Indices]:
    """Return each inlier's point in the query, its point in the candidate, and their descriptor distance."""
    query_indices, candidate_indices, distances = _match_descriptors(query_codes, candidate_codes)
    targets, sources = query_points[query_indices], candidate_points[candidate_indices]
    transforms = query_shapes[query_indices] / candidate_shapes[candidate_indices]
    inliers = _select_similarity_supporters(targets, sources, transforms)
    inliers = inliers[_select_affine_inliers(targets[inliers], sources[inliers])]
    inliers = inliers[_select_distinct_matches(targets[inliers], sources[inliers])]
    return targets[inliers], sources[inliers], distances[inliers]


@kernel
def _match_descriptors(
    query: NDArray[np.int64], candidate: NDArray[np.int64]
) -> tuple[_Indices, _Indices, _Indices]:
    """Return the query indices, candidate indices and distances of the most distinctive matches."""
    # A key is a distance above an index, so that the minimum of a row compiles to vector instructions.
    keys, max_key = np.empty(candidate.shape[1], np.uint32), np.uint32(0xFFFF_FFFF)
    nearest, distances = np.empty(query.shape[1], np.int64), np.empty(query.shape[1], np.int64)
    ratios = np.empty(query.shape[1], np.float64)
    for query_index in range(query.shape[1]):
        a, b, c, d, e, f = query[:, query_index]
        for index in range(len(keys)):
            distance = _count_bits(a ^ candidate[0, index]) + _count_bits(b ^ candidate[1, index])
            distance += _count_bits(c ^ candidate[2, index]) + _count_bits(d ^ candidate[3, index])
            distance += _count_bits(e ^ candidate[4, index]) + _count_bits(f ^ candidate[5, index])
            keys[index] = distance << _INDEX_BITS | index
        key = np.int64(_find_minimum(keys, max_key))
        distances[query_index], nearest[query_index] = divmod(key, 1 << _INDEX_BITS)
        keys[nearest[query_index]] = max_key
        second_distance = _find_minimum(keys, max_key) >> _INDEX_BITS
        ratios[query_index] = distances[query_index] / second_distance if second_distance else 1
    accepted = np.flatnonzero(ratios < _MAX_DISTANCE_RATIO)
    accepted = accepted[np.argsort(ratios[accepted], kind="mergesort")[:_MAX_MATCHES]]
    return accepted, nearest[accepted], distances[accepted]


@intrinsic_kernel
def _count_bits(_: Any, word_type: Any) -> Any:
    """`_count_bits(word)`: return the number of set bits of an integer."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return word_type(word_type), generate_code


@inline_kernel
def _find_minimum(keys: NDArray[np.uint32], minimum: np.uint32) -> np.uint32:
    for index in range(len(keys)):
        minimum = min(minimum, keys[index])
    return minimum


@kernel
def _select_similarity_supporters(
    targets: _Complexes, sources: _Complexes, transforms: _Complexes
) -> _Indices:
    """Return the matches that support the best similarity transform of a single match.

    `transforms` holds each match's scale × exp(i × rotation). Testing all of them removes most outliers,
    so that RANSAC needs few iterations even where few matches are correct.
    """
    best, supporters, best_count = np.empty(len(targets), np.int64), np.empty(len(targets), np.int64), 0
    for proposer, hypothesis in enumerate(transforms):
        shape_limit, supporter_count = _SHAPE_TOLERANCE**2 * _compute_squared_norm(hypothesis), 0
        for match in range(len(targets)):
            if _compute_squared_norm(transforms[match] - hypothesis) < shape_limit:
                offset = targets[match] - targets[proposer]
                error = offset - hypothesis * (sources[match] - sources[proposer])
                limit = _INLIER_PIXELS + _POSITION_TOLERANCE * math.sqrt(_compute_squared_norm(offset))
                supporters[supporter_count] = match
                supporter_count += _compute_squared_norm(error) < limit**2
        if supporter_count > best_count:
            best, supporters, best_count = supporters, best, supporter_count
    return best[:best_count]


@kernel
def _select_affine_inliers(targets: _Complexes, sources: _Complexes) -> _Indices:
    """Return the inliers of the best map z → az + b conj(z) + c through three matches, by seeded RANSAC."""
    best, inliers, best_count = np.empty(len(targets), np.int64), np.empty(len(targets), np.int64), 0
    sample, state = np.empty(3, np.int64), 1
    for _ in range(_RANSAC_ITERATIONS if len(targets) >= MIN_INLIERS else 0):
        for index in range(3):
            state = state * 48271 % 0x7FFF_FFFF  # Park and Miller's generator.
            sample[index] = state % len(targets)
        source, target = sources[sample[0]], targets[sample[0]]
        u1, u2 = sources[sample[1]] - source, sources[sample[2]] - source
        v1, v2 = targets[sample[1]] - target, targets[sample[2]] - target
        determinant = u1 * u2.conjugate() - u2 * u1.conjugate()
        if _compute_squared_norm(determinant) < 1:
            continue
        a, b = (v1 * u2.conjugate() - v2 * u1.conjugate()) / determinant, (u1 * v2 - u2 * v1) / determinant
        inlier_count = 0
        for match in range(len(targets)):
            offset = sources[match] - source
            error = targets[match] - target - a * offset - b * offset.conjugate()
            inliers[inlier_count] = match
            inlier_count += _compute_squared_norm(error) < _INLIER_PIXELS**2
        if inlier_count > best_count:
            best, inliers, best_count = inliers, best, inlier_count
    return best[:best_count]


@kernel
def _select_distinct_matches(targets: _Complexes, sources: _Complexes) -> _Indices:
    """Keep the first match at each point. SIFT repeats a point for each dominant orientation."""
    kept, kept_count = np.empty(len(targets), np.int64), 0
    for match in range(len(targets)):
        for other in kept[:kept_count]:
            target_gap = _compute_squared_norm(targets[match] - targets[other])
            if min(target_gap, _compute_squared_norm(sources[match] - sources[other])) < 0.25:
                break
        else:
            kept[kept_count] = match
            kept_count += 1
    return kept[:kept_count]


@inline_kernel
def _compute_squared_norm(value: complex) -> float:
    return value.real * value.real + value.imag * value.imag
