"""The replicas of one shard: their creation on Ray, and their health checks."""

import itertools
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from nearkin.distributed.ray_connection import get_worker_nodes, load_ray, summarize_error
from nearkin.distributed.shard_actor import ShardActor
from nearkin.errors import UnavailableError
from nearkin.index.flat import FlatIndex

ray = load_ray()

_REPLICA_CPUS = 0.001
"""A negligible reservation, which keeps a replica off a node that has no CPUs."""
_HEALTH_CHECK_TIMEOUT_SECONDS = 5.0
"""A replica that has not answered a health check for this long gets no searches."""
_TRANSIENT_ERRORS = ray.exceptions.ActorUnavailableError, ray.exceptions.RayTaskError
_actor_class = ray.remote(
    num_cpus=0,
    max_restarts=-1,
    max_concurrency=8,
    concurrency_groups={"pings": 1},
    enable_task_events=False,
)(ShardActor)
_logger = logging.getLogger("nearkin")


@dataclass(frozen=True)
class ShardSpec:
    """The description from which the replicas of one shard are started."""

    name: str
    """The same in all servers of this shard, so that they share its replicas."""
    row_range: slice
    open_shard: Callable[[], FlatIndex]
    memory_bytes: int
    """The memory to reserve on a node."""


@dataclass(eq=False)
class Replica:
    """One actor, and the state of its health checks."""

    actor: Any = None
    pending_check: Any = None
    check_time: float = 0.0
    error: str | None = "it has not started"
    error_time: float = 0.0
    needs_actor: bool = True
    """Whether the actor must be requested from Ray, which restarts a crashed one but not an expired one."""

    def record_error(self, error: Exception) -> None:
        """Take the replica out of service until a later health check succeeds."""
        self.error_time, self.error = time.monotonic(), summarize_error(error)


class ReplicaSet:
    """The `replica_count` replicas of the shard `shard_number`."""

    def __init__(self, spec: ShardSpec, shard_number: int, replica_count: int) -> None:
        self._spec, self._shard_number = spec, shard_number
        self._name = f"{spec.name}-{replica_count}"
        self.replicas = [Replica() for _ in range(replica_count)]
        self._round_robin = itertools.count()

    @property
    def outage(self) -> str | None:
        """The reason why the shard cannot be searched, if none of its replicas is healthy."""
        errors = [replica.error for replica in self.replicas]
        return None if None in errors else self._describe_outage(errors[0])

    def choose_replica(self, excluded: Collection[Replica]) -> Replica:
        """Return a healthy replica that is not `excluded`, in round-robin order."""
        healthy = [replica for replica in self.replicas if not replica.error and replica not in excluded]
        if not healthy:
            raise UnavailableError(self._describe_outage(self.replicas[0].error))
        return healthy[next(self._round_robin) % len(healthy)]

    def poll(self) -> None:
        """Collect the results of the pending health checks, and send the next ones. It never blocks."""
        for index, replica in enumerate(self.replicas):
            try:
                if replica.pending_check and not ray.wait([replica.pending_check], timeout=0)[0]:
                    if time.monotonic() - replica.check_time > _HEALTH_CHECK_TIMEOUT_SECONDS:
                        replica.error = replica.error or "it does not answer"
                    continue
                if replica.pending_check:
                    check, replica.pending_check = replica.pending_check, None
                    ray.get(check)
                    if replica.check_time > replica.error_time:
                        replica.error = None
                if replica.needs_actor:
                    replica.actor, replica.needs_actor = self._get_or_create_actor(index), False
                replica.pending_check, replica.check_time = (
                    replica.actor.check_health.remote(),
                    time.monotonic(),
                )
            except (ray.exceptions.RayError, ValueError) as error:
                replica.record_error(error)
                replica.needs_actor = not isinstance(error, _TRANSIENT_ERRORS)

    def _describe_outage(self, error: str | None) -> str:
        reason = error or "it is restarting"
        return f"shard {self._shard_number} has no live replica on the Ray cluster: {reason}"

    def _get_or_create_actor(self, index: int) -> Any:
        sibling_names = [f"{self._name}-{number}" for number in range(len(self.replicas))]
        name = sibling_names.pop(index)
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        return _actor_class.options(
            name=name,
            get_if_exists=True,
            lifetime="detached",
            scheduling_strategy=strategy(self._get_or_create_group(name, index), 0),
        ).remote(self._spec.open_shard, name, sibling_names)

    def _get_or_create_group(self, name: str, index: int) -> Any:
        """Return the placement group of replica `index`.

        If two servers create it concurrently, one fails, and finds it at its next poll.
        Each replica has its own group, which excludes the nodes that are assigned to its siblings. A single
        STRICT_SPREAD group that has lost all its nodes blocks Ray's scheduler until as many have returned.
        """
        try:
            return ray.util.get_placement_group(name)
        except ValueError:
            nodes, replica_count = sorted(get_worker_nodes()), len(self.replicas)
        selector = None
        if len(nodes) >= replica_count > 1:
            excluded_nodes = [
                node
                for number, node in enumerate(nodes, self._shard_number)
                if number % replica_count != index
            ]
            selector = [{"ray.io/node-id": f"!in({','.join(excluded_nodes)})"}]
        if len(nodes) < replica_count and not self._shard_number and not index:
            _logger.warning("the Ray cluster has fewer nodes than replicas, so some will share a node")
        return ray.util.placement_group(
            [{"CPU": _REPLICA_CPUS, "memory": self._spec.memory_bytes}],
            "SPREAD",
            name,
            lifetime="detached",
            bundle_label_selector=selector,
        )
