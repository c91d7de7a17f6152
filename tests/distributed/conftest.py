import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from .nodes import run_cluster

GUARD = Path(__file__).with_name("guard")


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Two nodes and a head, in whose Python processes `guard/sitecustomize.py` watches the network."""
    if not find_spec("ray"):
        pytest.skip("the extra `cluster` is not installed")
    contacts = tmp_path_factory.mktemp("guard") / "contacts"
    path = os.pathsep.join(filter(None, [str(GUARD), os.environ.get("PYTHONPATH")]))
    with run_cluster(environment={"PYTHONPATH": path, "CONTACTS_FILE": str(contacts)}) as started:
        started.contacts = contacts
        yield started
