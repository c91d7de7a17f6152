"""`python -m nearkin.cluster`: `ray start` in the foreground, by default on loopback and without telemetry.

It takes the flags of `ray start`, which override those given here.
"""

import os
import site
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nearkin.distributed.ray_connection import load_ray
from nearkin.errors import InputError, NearkinError, import_extra
from nearkin.paths import is_file

# If Ray detects a TPU, it queries a cloud metadata service.
_FLAGS = ["--block", "--node-ip-address=127.0.0.1", '--resources={"TPU": 0}']
_HEAD_FLAGS = ["--include-dashboard=false", "--disable-usage-stats"]


def run_node(flags: list[str]) -> None:
    """Run a node of the cluster until it is stopped."""
    token_path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if is_file(token_path):
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(token_path)
    with tempfile.TemporaryDirectory(prefix="nearkin-node-") as temporary_directory:
        # Even with reporting off, a head queries three cloud metadata services, unless its home directory
        # contains this file. So Ray gets a temporary home directory.
        Path(temporary_directory, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=temporary_directory)
        load_ray()
        has_token = os.environ.get("RAY_AUTH_TOKEN") or is_file(token_path)
        if os.environ["RAY_AUTH_MODE"] == "token" and not has_token and "--help" not in flags:
            raise InputError(
                f"there is no token in RAY_AUTH_TOKEN or {token_path}; give every node and server the same "
                "long random one"
            )
        scripts: Any = import_extra("ray.scripts.scripts", "cluster")
        # The setting that disables address detection also makes this command treat the machine as
        # Windows or macOS, where it starts only heads. The Linux value is restored for the command alone.
        scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
        if "--head" in flags:
            flags = [*_HEAD_FLAGS, *flags]
        scripts.start([*_FLAGS, *flags], "python -m nearkin.cluster")


if __name__ == "__main__":
    try:
        run_node(sys.argv[1:])
    except NearkinError as error:
        sys.exit(f"error: {error}")
