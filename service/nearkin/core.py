"""Types and conversions that every layer shares."""

import sys
from collections.abc import Callable
from typing import Any, Literal, cast, get_args

import numpy as np
from numpy.typing import NDArray

from nearkin import limits
from nearkin.errors import InputError

type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Rows = NDArray[np.int32]
type Offsets = NDArray[np.int64]
type Mask = NDArray[np.bool_]

# Kernels pass NumPy scalars, such as `np.int64(0)`, so that numba compiles no specialization for a literal.
type Integer = int | np.integer
type Real = float | np.floating
type Boolean = bool | np.bool_

# Typer, pydantic and `get_args` read these at run time, so they are not `type` statements.
Metadata = dict[str, Any]
Metric = Literal["cosine", "l2", "ip"]
Layout = Literal["rows", "columns"]

UNKNOWN_LABELS = frozenset(
    ("unknown", "unidentified", "unlabeled", "unlabelled", "new_individual", "new_whale", "?", "-", "–", "—")
)
"""The labels, in any letter case, that data sets give to an item of unknown identity."""

type ProgressCallback = Callable[[str, int, int], None]
"""Called with the name of a step, the number of units completed and the total."""


def ignore_progress(step: str, completed: int, total: int) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


def validate_metric(name: str) -> Metric:
    """Return `name` as a `Metric`, or raise `InputError`."""
    if name not in get_args(Metric):
        raise InputError(f"the metric is {name!r}; choose one of {', '.join(get_args(Metric))}")
    return cast(Metric, name)


def convert_tensors(value: Any, depth: int = 0) -> Any:
    """Convert a PyTorch tensor, or the tensors in a list or tuple, to NumPy. Return anything else unchanged.

    A tensor may be on any device, require gradients, or be sparse or quantised. Float types that NumPy lacks,
    such as bfloat16, become float32. The result may share memory with the tensor.
    """
    # No tensor can exist unless the caller has imported PyTorch.
    torch = sys.modules.get("torch")
    if torch is None:
        return value
    if isinstance(value, list | tuple):
        if not value or isinstance(value[0], float | int | str) or depth > limits.NESTING:
            return value
        return [convert_tensors(item, depth + 1) for item in value]
    # Another thread may still be importing PyTorch.
    if not hasattr(torch, "Tensor") or not isinstance(value, torch.Tensor):
        return value
    try:
        tensor = value.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()
        array = tensor.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"cannot read a {value.dtype} tensor on device {value.device}: {error}") from error
    return array if array.ndim else array[()]
