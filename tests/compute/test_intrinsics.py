import numba
import numpy as np
import pytest

from nearkin.compute.intrinsics import compute_integer_dots


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_integer_dot_equals_numpy_at_every_length(dtype):
    compute_dots = numba.njit(
        lambda m, rows, weights: compute_integer_dots(
            (m[rows[0]], m[rows[1]], m[rows[2]], m[rows[3]]), weights
        )
    )
    rng, value_range = np.random.default_rng(0), np.iinfo(dtype)
    for length in range(100):
        matrix = rng.integers(value_range.min, value_range.max, (3, length), dtype, endpoint=True)
        weights = rng.integers(-32768, 32767, length, np.int16, endpoint=True)
        expected = (matrix[[2, 0, 1, 2]].astype(int) @ weights).astype(np.int32)
        assert compute_dots(matrix, (2, 0, 1, 2), weights) == tuple(expected)
