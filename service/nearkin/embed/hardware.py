"""The device and the thread count with which this process runs models."""

import os
import re

from nearkin.compute.parallel import get_cpu_count
from nearkin.errors import InputError

DEVICE_VARIABLE = "NEARKIN_DEVICE"

_process_count = 1


def set_process_count(process_count: int) -> None:
    """Declare that `process_count` processes share the CPUs. Call it before a model is loaded."""
    global _process_count
    _process_count = process_count


def get_model_thread_count() -> int:
    """Return this process's share of the CPUs, at least 1."""
    return max(get_cpu_count() // _process_count, 1)


def set_device(device: str | None) -> None:
    """Select the device for this process and its children. None keeps the environment's setting."""
    if device is not None:
        os.environ[DEVICE_VARIABLE] = _validate_device(device)


def get_requested_device() -> str:
    """Return `auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    return _validate_device(os.environ.get(DEVICE_VARIABLE) or "auto")


def _validate_device(device: str) -> str:
    normalized = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", normalized):
        raise InputError(
            f"invalid device {device!r:.60} (--device or {DEVICE_VARIABLE}): "
            "expected auto, cpu, cuda, cuda:N or mps"
        )
    return normalized
