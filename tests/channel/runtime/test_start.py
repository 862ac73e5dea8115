"""Starting: the cache of the transports, and ranks that run different code."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from channel._runtime import native_cache
from jobs import ROOT, Job, bare_mpiexec, run_job, succeeded

SUM = """
import sys
import numpy as np
from channel import Worker
assert Worker().all_reduce(np.ones(3)).tolist() == [Worker().global_size] * 3
print("with Numba" if "numba" in sys.modules else "without Numba")
"""

GRADIENT = """
import pytensor, pytensor.tensor as pt
from platoon_ops import all_reduce
x = pt.dscalar()
assert pytensor.function([x], pytensor.grad(all_reduce(x**2), x), mode="NUMBA")(3.0) == 12
"""

# The cache's own logic does not care what it holds, so these tests spare the real compiler.
SLOW_COMPILER = """
import sys, time
from channel._runtime import claims, native_cache

def compile_slowly():
    print("compiling", flush=True)
    time.sleep(int(sys.argv[1]))
    return b"code"

native_cache._compile = compile_slowly
claims._PATIENCE_SECONDS = 2.5
started = time.process_time()
assert native_cache.object_code() == b"code"
print("CPU", time.process_time() - started)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, with the temporary folder beside it."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("PLATOON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """What was compiled in this process. Each result differs from the last."""
    results = []

    def compile_quickly():
        results.append(f"code {len(results)}".encode())
        return results[-1]

    monkeypatch.setattr(native_cache, "_compile", compile_quickly)
    return results


def script(folder, text):
    path = folder / "job.py"
    path.write_text(text)
    return path


def entry(cache):
    (path,) = cache.iterdir()
    return path


@pytest.mark.core
def test_a_warm_start_needs_no_numba_and_says_nothing(tmp_path):
    result = run_job(2, script(tmp_path, SUM), bare=True)
    assert (result.stdout.count("without Numba"), result.stderr) == (2, "")


def test_a_warm_start_makes_no_claim(cache, compiled, monkeypatch):
    native_cache.object_code()
    monkeypatch.delattr(native_cache, "claim")
    assert native_cache.object_code() == b"code 0"


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"x"]
)
def test_a_damaged_file_is_replaced(cache, compiled, damage):
    native_cache.object_code()
    entry(cache).write_bytes(damage(entry(cache).read_bytes()))
    assert [native_cache.object_code(), native_cache.object_code()] == [b"code 1"] * 2


def test_unlike_processors_share_a_folder_but_no_code(cache, compiled, monkeypatch):
    found = []
    for features in ["+avx512f", "-avx512f"] * 2:
        processor = ("x86_64-unknown-linux-gnu", "generic", features)
        monkeypatch.setattr(native_cache, "describe_processor", lambda p=processor: p)
        found.append(native_cache.object_code())
    assert found == [b"code 0", b"code 1"] * 2


def test_the_temporary_folder_stands_in_for_a_cache_that_cannot_be_made(cache, compiled):
    cache.write_text("a file is in the way")
    assert [native_cache.object_code(), native_cache.object_code()] == [b"code 0"] * 2


def test_a_temporary_folder_that_others_can_write_to_is_not_trusted(cache, compiled, tmp_path):
    cache.write_text("a file is in the way")
    native_cache.object_code()
    (tmp_path / "tmp" / f"platoon-user-{os.getuid()}").chmod(0o777)
    assert native_cache.object_code() == b"code 1"


def test_one_process_compiles_while_the_others_sleep(cache, tmp_path):
    jobs = [Job([sys.executable, script(tmp_path, SLOW_COMPILER), 5]) for _ in range(3)]
    outputs = [succeeded(job).stdout for job in jobs]
    assert sum("compiling" in output for output in outputs) == 1
    assert max(float(output.split()[-1]) for output in outputs) < 2  # Of the 5 seconds.


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=lambda each: each.name)
def test_a_job_that_was_stopped_while_it_compiled_holds_up_no_other(cache, tmp_path, number):
    command = [sys.executable, script(tmp_path, SLOW_COMPILER)]
    with subprocess.Popen([*command, "600"], stdout=subprocess.PIPE, text=True) as first:
        try:
            assert first.stdout.readline() == "compiling\n"
            first.send_signal(number)
            assert "compiling" in succeeded(Job([*command, 0], timeout=60)).stdout
        finally:
            first.kill()


def copy_of_the_code(folder):
    for package in ("channel", "platoon_ops"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / package, folder / package, ignore=ignored)
    return folder


@pytest.mark.core
def test_ranks_with_different_code_are_refused(tmp_path):
    other = copy_of_the_code(tmp_path / "other")
    with (other / "platoon_ops" / "ops" / "reductions.py").open("a") as file:
        file.write("# Another version.\n")
    text = """
import os, sys
from channel import PlatoonError, Worker
try:
    Worker()
except PlatoonError as error:
    os.write(1, f"{error}\\n".encode())
"""
    rank = [sys.executable, script(tmp_path, text)]
    command = [*bare_mpiexec(), "-n", 1, *rank, ":", "-n", 1, "env", f"PYTHONPATH={other}", *rank]
    result = Job(command, cwd=tmp_path).finish()
    assert result.stdout.count(f"The code of rank 1, in {other} on ") == 2, result.stderr


@pytest.mark.core
@pytest.mark.extended
def test_a_damaged_cache_of_graphs_is_replaced(tmp_path):
    env = {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path / 'pytensor'}"}
    path = script(tmp_path, GRADIENT)
    assert run_job(2, path, env=env).returncode == 0
    for pattern in ("*.nbc", "*.nbi"):
        files = list(tmp_path.rglob(pattern))
        assert files
        for file in files:
            file.write_bytes(file.read_bytes()[:20])
        result = run_job(2, path, env=env)
        assert result.returncode == 0, result.stderr


@pytest.mark.extended
def test_a_user_without_a_home_runs_a_read_only_installation(tmp_path):
    if os.getuid() != 0 and not os.environ.get("CI"):
        pytest.skip("only root can run a job as another user")
    installation = copy_of_the_code(tmp_path / "installation")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    shutil.chown(scratch, "nobody")
    # This user may read what root can, since Python may lie in root's home, but write only there.
    nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    nobody += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    nobody += ["--securebits=+no_setuid_fixup"]  # Or access(), which finds mpiexec, ignores that.
    env = {"PYTHONPATH": installation, "HOME": "/nonexistent", "TMPDIR": scratch}
    env |= {"XDG_CACHE_HOME": None, "PLATOON_CACHE_DIR": None}
    env["PYTENSOR_FLAGS"] = f"base_compiledir={scratch / 'pytensor'}"
    path = script(tmp_path, SUM + GRADIENT)
    command = [*nobody, sys.executable, "-m", "channel.launcher", "-n", 2, path]
    before = set(installation.rglob("*"))

    cold, warm = (succeeded(Job(command, env, cwd=scratch)) for _ in range(2))

    assert cold.stderr.count("compiling the transports") == 1
    assert "compiling" not in warm.stderr
    assert set(installation.rglob("*")) == before
