import math

import pytest

from nearkin.compute import cgroups, parallel
from nearkin.gallery.build.resources import get_available_memory

GIB = 1 << 30
V2 = "30 24 0:26 {root} {directory}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "37 36 0:33 {root} {directory}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "39 36 0:35 {root} {directory}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "40 36 0:36 {root} {directory}/memory rw - cgroup cgroup rw,memory\n"
    "46 36 0:42 / {directory}/unified rw - cgroup2 cgroup2 rw\n"
)
LAYOUTS = {
    "systemd, with the limits on a slice above the service": (
        "0::/work.slice/nearkin.service\n",
        V2.replace("{root}", "/"),
        {
            "v2/work.slice/cpu.max": "150000 100000",
            "v2/work.slice/memory.max": 3 * GIB,
            "v2/work.slice/memory.stat": f"anon {GIB}\nfile {GIB}\n",
            "v2/work.slice/nearkin.service/cpu.max": "max 100000",
            "v2/work.slice/nearkin.service/memory.max": 8 * GIB,
            "v2/other.slice/cpu.max": "1000 100000",
        },
    ),
    "a container with its cgroup_text namespace": (
        "0::/\n",
        V2.replace("{root}", "/"),
        {"v2/cpu.max": "75000 50000", "v2/memory.max": 2 * GIB},
    ),
    "Slurm on v1": (
        "5:cpuset:/elsewhere\n4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7/step_0\n0::/\n",
        V1.replace("{root}", "/"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/slurm/job_7/step_0/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/slurm/job_7/step_0/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/slurm/job_7/memory.limit_in_bytes": 3 * GIB,
            "memory/slurm/job_7/memory.stat": f"rss 0\ntotal_cache {GIB}\ntotal_rss {GIB}\n",
        },
    ),
    "a container on v1 that mounts only its cgroup_text group": (
        "4:memory:/docker/abc/inner\n3:cpu,cpuacct:/docker/abc\n",
        V1.replace("{root}", "/docker/abc"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/inner/memory.limit_in_bytes": 2 * GIB,
        },
    ),
}


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    def write_cgroup_files(cgroup_text, mounts, files):
        files = files | {"self/cgroup": cgroup_text, "self/mountinfo": mounts.format(directory=tmp_path)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path / "self")
    return write_cgroup_files


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_above_the_process_counts(write_cgroup_files, layout):
    write_cgroup_files(*LAYOUTS[layout])
    assert (cgroups.get_cpu_limit(), cgroups.get_available_memory()) == (1.5, 2 * GIB)


def test_a_system_without_control_groups_sets_no_limit(write_cgroup_files):
    assert (cgroups.get_cpu_limit(), cgroups.get_available_memory()) == (math.inf, math.inf)


def test_builds_respect_the_limits(write_cgroup_files):
    files = {"v2/job/cpu.max": "20000 100000", "v2/job/memory.max": 1000}
    write_cgroup_files("0::/job/step\n", V2.replace("{root}", "/"), files)
    assert (parallel.get_cpu_count.__wrapped__(), get_available_memory()) == (1, 1000)
