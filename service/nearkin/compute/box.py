"""Passing many arrays to a kernel at the cost of one argument.

On each call from Python, numba infers the type of every array and named tuple among the arguments. For a
gallery's encoding that takes as long as scoring a query. The type of a `Box` is inferred only once.
"""

from nearkin.kernels import load_numba

_numba = load_numba()
_structref = _numba.experimental.structref


@_structref.register
class _BoxType(_numba.types.StructRef):  # type: ignore[misc, name-defined]
    """The numba type of a `Box`."""


class Box(_structref.StructRefProxy):  # type: ignore[misc, name-defined]
    """A reference to a `value`, which only a kernel that may allocate can create or read.

    Create it in a kernel of the module that uses the value. The cache of a shared kernel would refer to the
    classes of all its callers, and fail to load once one of them is renamed.
    """


_structref.define_proxy(Box, _BoxType, ["value"])
