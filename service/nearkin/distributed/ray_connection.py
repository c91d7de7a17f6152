"""Importing Ray with safe settings, and connecting to a cluster."""

import logging
import os
import socket
import threading
from typing import Any
from urllib.parse import urlsplit

from nearkin.errors import InputError, UnavailableError, import_extra

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With reporting disabled, a head still reports that it is disabled, unless it has no URL.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Despite its name, this stops Ray from finding its own address by a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A call without a connection would start a cluster with Ray's own defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Under `uv run`, Ray would upload the working directory and install packages on the nodes.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray would treat SIGTERM as a crash, and a server could not finish its requests.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}

_connection_lock = threading.Lock()
_connected_addresses: list[str] = []


def load_ray() -> Any:
    """Import Ray with safe settings. It reads them from the environment, some during the import."""
    os.environ.update(SETTINGS)
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    return import_extra("ray", "cluster")


def connect(address: str) -> None:
    """Connect to the cluster whose head is at `address`, given as HOST:PORT. Never start a cluster."""
    ray = load_ray()
    with _connection_lock:
        if ray.is_initialized():
            current_address = ray.get_runtime_context().gcs_address
            if address not in (*_connected_addresses, current_address):
                raise InputError(
                    f"this process uses the Ray cluster at {current_address}, and cannot join {address}"
                )
            return
        _validate_reachable(address)
        # Ray has no public setting for the messages about lost nodes that it prints to standard output.
        ray._private.worker._worker_logs_enabled = False
        try:
            ray.init(address, namespace="nearkin", log_to_driver=False, logging_level=logging.ERROR)
        except ray.exceptions.AuthenticationError as error:
            raise InputError(
                f"the Ray cluster at {address} needs its token, which is missing or wrong in this process; "
                "put it in RAY_AUTH_TOKEN or ~/.ray/auth_token"
            ) from error
        except (ConnectionError, RuntimeError) as error:
            raise UnavailableError(
                f"cannot join the Ray cluster at {address} ({summarize_error(error.__cause__ or error)}); "
                "this machine must run one of its nodes, with the same versions of Python and Ray"
            ) from error
        _connected_addresses[:] = [address]


def get_worker_nodes() -> dict[str, dict[str, float]]:
    """Return the resources of each live node that has CPUs, by node id."""
    nodes = (node for node in load_ray().nodes() if node["Alive"] and node["Resources"].get("CPU"))
    return {node["NodeID"]: node["Resources"] for node in nodes}


def summarize_error(error: BaseException) -> str:
    """Return `error` as one line, without the traceback that wraps an error from another process."""
    error = getattr(error, "cause", None) or error
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _validate_reachable(address: str) -> None:
    """Raise if nothing listens at `address`. Ray would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port and parts.netloc == address):
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except ValueError:
        raise InputError(
            f"invalid Ray address {address!r}: expected the head's HOST:PORT, such as 127.0.0.1:6379"
        ) from None
    except OSError as error:
        raise UnavailableError(
            f"no Ray cluster answers at {address} ({error}); "
            "start one with `python -m nearkin.cluster --head`"
        ) from error
