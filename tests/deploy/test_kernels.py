import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

import nearkin

CALLEE = "from nearkin.kernels import no_alloc_kernel\n@no_alloc_kernel\ndef get_base(): return {}\n"
CALLER = """
from nearkin.callee import get_base
from nearkin.kernels import kernel
@kernel
def get_answer(): return get_base() + 1
"""
SCRIPT = """
from nearkin.caller import get_answer
value, stats = get_answer(), get_answer.stats
cpu = get_answer.targetctx.codegen().magic_tuple()[1]
print(value, "cached" if stats.cache_hits else "compiled", stats.cache_path, cpu, sep="\\n")
"""


@pytest.fixture
def package(tmp_path):
    """An install with two kernels, of which one calls the other."""
    package = tmp_path / "site" / "nearkin"
    package.mkdir(parents=True)
    for name in ("__init__.py", "errors.py", "kernels.py"):
        shutil.copy(Path(nearkin.__file__).with_name(name), package)
    (package / "callee.py").write_text(CALLEE.format(1))
    (package / "caller.py").write_text(CALLER)
    return package


def run_kernel(package, **env):
    """Call the kernel in a new process, as a user with no home directory."""
    env = {"HOME": os.devnull, "TMPDIR": package.parents[1], "PYTHONPATH": package.parent} | env
    process = subprocess.run([sys.executable, "-B", "-c", SCRIPT], env=env, capture_output=True, text=True)
    return (process.stdout or process.stderr).splitlines()


def test_warming_up_leaves_no_kernel_to_load(tmp_path):
    script = Path(__file__).with_name("run_every_job.py")
    process = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr


def test_a_kernel_is_compiled_again_when_one_that_it_calls_changes(package):
    assert run_kernel(package)[:2] == ["2", "compiled"]
    (package / "unrelated.py").write_text("")
    assert run_kernel(package)[:2] == ["2", "cached"]
    (package / "callee.py").write_text(CALLEE.format(5))
    assert run_kernel(package)[:2] == ["6", "compiled"]
    assert len([*package.glob("__pycache__/kernels-*/**/nearkin.caller-*.nbi")]) == 1


def test_a_kernel_stays_cached_when_one_that_it_does_not_call_changes(package):
    (package / "unrelated.py").write_text(CALLEE.format(1))
    run_kernel(package)
    (package / "unrelated.py").write_text(CALLEE.format(5))
    assert run_kernel(package)[:2] == ["2", "cached"]


def test_two_cpu_models_do_not_share_cache_files(package, tmp_path):
    host = run_kernel(package, NUMBA_CACHE_DIR=tmp_path / "shared")
    generic = run_kernel(package, NUMBA_CACHE_DIR=tmp_path / "shared", NUMBA_CPU_NAME="generic")
    assert host[:2] == generic[:2] == ["2", "compiled"]
    assert host[2] != generic[2]


def test_a_read_only_install_caches_in_a_directory_private_to_the_user(package, tmp_path):
    (package / "__pycache__").write_text("Even root cannot make a directory here.")
    private = tmp_path / f"nearkin-{os.getuid()}"
    assert Path(run_kernel(package)[2]).parents[1] == private
    assert run_kernel(package)[:2] == ["2", "cached"]
    private.chmod(0o777)
    assert "set NUMBA_CACHE_DIR" in run_kernel(package)[-1]
    assert Path(run_kernel(package, HOME=tmp_path)[2]).parents[1] == tmp_path / ".cache" / "nearkin"


def test_another_cache_starts_with_the_kernels_that_were_compiled_at_install(package, tmp_path):
    run_kernel(package)
    value, origin, directory, _ = run_kernel(package, NUMBA_CACHE_DIR=tmp_path / "other")
    assert (value, origin, Path(directory).parent) == ("2", "cached", tmp_path / "other")


def test_checkouts_of_the_same_kernels_share_a_cache(package, tmp_path):
    checkout = shutil.copytree(package, tmp_path / "checkout" / "nearkin")
    assert run_kernel(package, NUMBA_CACHE_DIR=tmp_path / "shared")[:2] == ["2", "compiled"]
    assert run_kernel(checkout, NUMBA_CACHE_DIR=tmp_path / "shared")[:2] == ["2", "cached"]
    (checkout / "callee.py").write_text(CALLEE.format(5))
    assert run_kernel(checkout, NUMBA_CACHE_DIR=tmp_path / "shared")[:2] == ["6", "compiled"]
    assert run_kernel(package, NUMBA_CACHE_DIR=tmp_path / "shared")[:2] == ["2", "cached"]


@pytest.mark.skipif(not get_host_cpu_features().get("avx2"), reason="this CPU has no AVX2")
def test_portable_kernels_are_for_a_class_of_cpus(package):
    assert run_kernel(package, NEARKIN_PORTABLE_KERNELS="1")[::3] == ["2", "x86-64-v3"]
