"""The CPU and memory limits that Linux control groups, v1 or v2, set for this process.

A container sees its own cgroup at the root of the hierarchy. Under systemd or Slurm the process is in a
nested cgroup, and any ancestor may have the lowest limit.
"""

import math
from collections.abc import Iterator
from pathlib import Path

PROC_SELF = Path("/proc/self")


def get_cpu_limit() -> float:
    """Return the lowest CPU quota, in CPUs, or infinity if there is none."""
    limit = math.inf
    for cgroup in _iterate_cgroups("cpu"):
        fields = _read_fields(cgroup / "cpu.max")
        if not fields:
            fields = _read_fields(cgroup / "cpu.cfs_quota_us") + _read_fields(cgroup / "cpu.cfs_period_us")
        # An unlimited quota is "max" in v2 and -1 in v1.
        if len(fields) == 2 and fields[0].isdigit():
            limit = min(limit, int(fields[0]) / int(fields[1]))
    return limit


def get_available_memory() -> float:
    """Return the bytes that can be allocated before a limit is reached, or infinity if there is no limit.

    The page cache does not count as used, since the kernel reclaims it.
    """
    available_bytes = math.inf
    for cgroup in _iterate_cgroups("memory"):
        limit = _read_fields(cgroup / "memory.max") or _read_fields(cgroup / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            fields = _read_fields(cgroup / "memory.stat")
            usage = dict(zip(fields[::2], fields[1::2], strict=True))
            used_bytes = int(usage.get("anon") or usage.get("total_rss") or 0)
            available_bytes = min(available_bytes, max(int(limit[0]) - used_bytes, 0))
    return available_bytes


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directory of this process's cgroup and of its ancestors, for each relevant hierarchy."""
    cgroup_paths = {}
    for line in _read_text(PROC_SELF / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = Path(path)
    for line in _read_text(PROC_SELF / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, filesystem, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        if filesystem not in cgroup_paths or (
            filesystem == "cgroup" and controller not in options.split(",")
        ):
            continue
        yield mount_point
        # A container may mount only the subtree at `root`.
        if cgroup_paths[filesystem].is_relative_to(root):
            names = cgroup_paths[filesystem].relative_to(root).parts
            for depth in range(1, len(names) + 1):
                yield mount_point.joinpath(*names[:depth])


def _read_fields(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    """Return the text of `path`, or an empty string if this system or cgroup has no such file."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
