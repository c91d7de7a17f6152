"""A real Ray cluster on 127.0.0.1, started as the docs say. Tests and benchmarks/sharding.py use it."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from nearkin.distributed.ray_connection import load_ray

NODE_FLAGS = ["--object-store-memory=200000000", "--min-worker-port=0", "--max-worker-port=0"]
# With Ray's defaults, a lost node is detected only after about half a minute.
FAST_HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "3",
}


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Node:
    def __init__(self, flags, log, environment):
        self.log = log
        with log.open("w") as output:
            command = [sys.executable, "-m", "nearkin.cluster", *NODE_FLAGS, *flags]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    def wait(self):
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in self.log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)

    def list_processes(self):
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def list_actors(self):
        actor_processes = []
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                actor_processes += [process] * "".join(process.cmdline()).startswith("ray::ShardActor")
        return actor_processes

    def kill(self):
        """Kill every process at once, as when the machine loses power."""
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, directory, environment):
        self.directory, self.environment = directory, environment
        self.address = f"127.0.0.1:{get_free_port()}"
        self.nodes = []

    def start(self, *flags):
        """Start one node and wait. Nodes that start together on one machine choose the same socket name."""
        self.nodes.append(Node(flags, self.directory / f"{secrets.token_hex(4)}.log", self.environment))
        self.nodes[-1].wait()

    def add(self, cpus=1):
        self.start(f"--address={self.address}", f"--num-cpus={cpus}")

    def kill(self, node):
        self.nodes.remove(node)
        node.kill()

    def list_actors(self):
        return [actor for node in self.nodes for actor in node.list_actors()]


@contextmanager
def run_cluster(workers=2, cpus=1, environment=None):
    """Start a head without CPUs and `workers` nodes. This process and its children get the token."""
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray = load_ray()
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as directory:
        # The nodes get none of the settings that `load_ray` has made: their command has to bring them.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        overrides = {
            "RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"],
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": directory,
        }
        # Dozens of processes start, and each would compile the libraries again where no bytecode is kept.
        if sys.dont_write_bytecode:
            overrides |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{directory}/bytecode"}
        cluster = Cluster(Path(directory), inherited | FAST_HEALTH_CHECKS | overrides | (environment or {}))
        try:
            cluster.start("--head", f"--port={cluster.address.split(':')[1]}", "--num-cpus=0")
            for _ in range(workers):
                cluster.add(cpus)
            yield cluster
        finally:
            ray.shutdown()
            for node in cluster.nodes:
                node.kill()
