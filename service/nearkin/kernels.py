"""Decorators for numba kernels: serial, cached, and free of the GIL, so that threads can share them.

Numba invalidates a function's cached code only when its own source file changes, and stores that code beside
the file. Here a kernel includes the kernels that it calls from other modules, and an installed package may be
read-only. So the source file of each kernel is a copy of its module in a writable directory, and the copy's
name has a digest of the module and of the kernel modules that it imports.

`_nrt` is a private option of numba, and the reason for its upper version bound.
"""

import functools
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from nearkin.errors import UnavailableError

_PACKAGE_DIRECTORY = Path(__file__).parent
_PACKAGE_CACHE = _PACKAGE_DIRECTORY / "__pycache__"
_X86_64_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_IMPORT_PATTERN = re.compile(r"^from (nearkin[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Declare a kernel that may allocate and return arrays."""
    # By default, a kernel inherits `_nrt` from the first kernel that calls it.
    return _declare_cached(function, _nrt=True)


def no_alloc_kernel[F: Callable[..., Any]](function: F) -> F:
    """Declare a kernel that allocates nothing, and so needs no reference counts on its slices.

    `benchmarks/reference_counts.py` measures the gain.
    """
    return _declare_cached(function, _nrt=False)


def simd_kernel[F: Callable[..., Any]](function: F) -> F:
    """Declare a `no_alloc_kernel` whose sums may be reordered for vector instructions.

    Infinities and NaN keep their meaning.
    """
    return _declare_cached(function, _nrt=False, fastmath={"reassoc", "contract"})


def internal_kernel[F: Callable[..., Any]](function: F) -> F:
    """Declare a `no_alloc_kernel` that only kernels call. LLVM inlines it, and it has no Python wrapper."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, _create_dispatcher(function, _nrt=False, **options))


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Declare a short function that is inlined into each kernel that calls it."""
    return cast(F, _create_dispatcher(function, inline="always"))


def intrinsic_kernel(function: Callable[..., Any]) -> Any:
    """Declare a function that generates LLVM code for kernels, as `numba.extending.intrinsic` describes."""
    return load_numba().extending.intrinsic(function)


def bind_kernel[Result](function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """Return a call of the compiled kernel `function` that does not infer the types of `arguments` again."""
    signature = tuple(map(load_numba().typeof, arguments))
    return functools.partial(cast(Any, function).get_overload(signature), *arguments)


@functools.cache
def load_numba() -> Any:
    """Import numba, which reads the target CPU from the environment at that moment."""
    portable = os.environ.get("NEARKIN_PORTABLE_KERNELS") == "1"
    if portable and "numba" not in sys.modules and "NUMBA_CPU_NAME" not in os.environ:
        from llvmlite.binding import get_host_cpu_features

        features = get_host_cpu_features()
        if all(features.get(name) for name in _X86_64_V3):
            os.environ.update(NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="")
    import numba
    import numba.experimental.structref

    return numba


@functools.cache
def get_cache_directory() -> Path:
    """Return the directory in which numba stores the compiled kernels."""

    def probe_cache() -> None:
        """Never compiled: numba is only asked for its cache path."""

    source_path = _create_source_directory() / "probe.py"
    source_path.touch()
    probe_cache.__code__ = probe_cache.__code__.replace(co_filename=str(source_path))
    return Path(_create_dispatcher(probe_cache, cache=True).stats.cache_path)


def _declare_cached[F: Callable[..., Any]](function: F, **options: Any) -> F:
    source_path = _copy_module(function.__module__, function.__globals__["__file__"])
    function.__code__ = function.__code__.replace(co_filename=str(source_path))
    return cast(F, _create_dispatcher(function, cache=True, **options))


def _create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    return load_numba().njit(nogil=True, error_model="numpy", **options)(function)


@functools.cache
def _copy_module(module: str, filename: str) -> Path:
    """Return the copy of `module`. A new one gets the code that an install compiled inside the package."""
    stem = f"{module}-{_compute_module_digest(Path(filename))}"
    source_path = _create_source_directory() / f"{stem}.py"
    if not os.access(source_path, os.R_OK):
        if source_path.is_relative_to(_PACKAGE_CACHE):
            for outdated_path in source_path.parent.rglob(f"{module}-*"):
                if not outdated_path.name.startswith(stem):
                    outdated_path.unlink(missing_ok=True)
        else:
            for path in sorted((_PACKAGE_CACHE / source_path.parent.name).glob(f"__pycache__/{stem}.*.nb?")):
                _copy_atomically(path, get_cache_directory() / path.name)
        _copy_atomically(Path(filename), source_path)
    return source_path


def _copy_atomically(source: Path, destination: Path) -> None:
    with tempfile.TemporaryDirectory(dir=destination.parent) as temporary_directory:
        shutil.copyfile(source, Path(temporary_directory, "copy")).replace(destination)


def _compute_module_digest(path: Path) -> str:
    """Return a digest of the file `path` and of the kernel modules that it imports, directly or not."""
    sources = [path.read_text(encoding="utf-8")]
    for source in sources:
        for package, names in _IMPORT_PATTERN.findall(source):
            for module in (package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))):
                imported_source = _read_kernel_module(module)
                if imported_source and imported_source not in sources:
                    sources.append(imported_source)
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:16]


@functools.cache
def _read_kernel_module(module: str) -> str | None:
    """Return the source of `module` if it declares kernels, and otherwise None."""
    try:
        source = (_PACKAGE_DIRECTORY.parent / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
    except FileNotFoundError:
        return None
    return source if "from nearkin.kernels import" in source else None


@functools.cache
def _create_source_directory() -> Path:
    """Create the directory of module copies for this compiler and CPU, under the first writable root."""
    name = f"kernels-{_compute_target_digest()}"
    roots = []
    for root in _iterate_cache_roots():
        roots.append(str(root))
        with suppress(OSError):
            (root / name).mkdir(parents=True, exist_ok=True)
            if os.access(root / name, os.W_OK):
                return root / name
    raise UnavailableError(
        f"no writable kernel cache directory (tried {', '.join(roots)}); set NUMBA_CACHE_DIR"
    )


def _iterate_cache_roots() -> Iterator[Path]:
    """Yield the candidate cache directories in order of preference."""
    if os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(os.environ["NUMBA_CACHE_DIR"]).absolute()
    yield _PACKAGE_CACHE
    # Without a home directory, "~" is not expanded.
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if user_cache.is_absolute():
        yield user_cache / "nearkin"
    private_directory = Path(tempfile.gettempdir(), f"nearkin-{os.getuid()}")
    with suppress(OSError):
        private_directory.mkdir(0o700, exist_ok=True)
        status = private_directory.lstat()
        # The cache holds executable code, and any user can create a directory of that name.
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield private_directory


def _compute_target_digest() -> str:
    """Return a digest of numba's version and the target CPU.

    Numba numbers a kernel's cache files without a lock, so two CPU models must not share a directory.
    """
    numba = load_numba()
    from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

    cpu_name, cpu_features = numba.config.CPU_NAME or get_host_cpu_name(), numba.config.CPU_FEATURES
    if cpu_features is None:
        cpu_features = get_host_cpu_features().flatten()
    return hashlib.sha256(f"{numba.__version__} {cpu_name} {cpu_features}".encode()).hexdigest()[:16]
