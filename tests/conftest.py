import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle OpenMP and OpenBLAS threads spin by default, on CPUs that the other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The directory of reference data, which is not part of the project."""
    if not (directory := os.environ.get("NEARKIN_DATA")):
        pytest.skip("NEARKIN_DATA does not name the reference data")
    return Path(directory)
