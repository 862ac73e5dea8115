"""Installed outside the checkout, the launcher and the ops work."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from jobs import ROOT, Job, bare_mpiexec

pytestmark = pytest.mark.extended

SOURCES = ["channel", "platoon_ops", "LICENSE", "README.rst", "pyproject.toml", "setup.cfg"]
SCRIPT = """\
import json

import pytensor
import pytensor.tensor as pt

import channel
import platoon_ops

rank = channel.Worker().global_rank
x = pt.dscalar("x")
gradient = pytensor.grad(platoon_ops.all_reduce(x**2, "sum"), x)
value = pytensor.function([x], gradient)(rank + 1.0)
print(json.dumps([rank, float(value), channel.__file__, platoon_ops.__file__]))
"""


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree's sources, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    copy.mkdir()
    for path in ROOT.iterdir():
        if path.name in SOURCES and path.is_dir():
            shutil.copytree(path, copy / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        elif path.name in SOURCES:
            shutil.copy(path, copy)
    return copy


def wheel(source):
    # By way of a source distribution, which therefore has to be complete too.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *settings, "commit", "--no-gpg-sign", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


def make_environment(folder):
    """A virtual environment that borrows this one's dependencies, but not its editable install."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python"


def borrowed_mpi():
    """The variables that lead another environment to this one's MPI."""
    variables = {"PATH": os.pathsep.join([os.path.dirname(bare_mpiexec()[0]), os.environ["PATH"]])}
    if libraries := sorted(Path(sys.prefix, "lib").glob("libmpi.*")):
        variables["MPI4PY_LIBMPI"] = os.pathsep.join(map(str, libraries))
    return variables


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_package_runs_a_job(package, source, tmp_path):
    folder = tmp_path / "env"
    python = make_environment(folder)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, package(source))
    shutil.rmtree(source)
    (installed,) = folder.glob("lib/*/site-packages/channel/_gpu/cxx")
    assert sorted(os.listdir(installed)) == sorted(os.listdir(ROOT / "channel/_gpu/cxx"))
    if package is git_url:  # The same files, so one job is enough.
        run(folder / "bin" / "platoon-launcher", "--help", cwd=tmp_path)
        run(python, "-I", "-c", "import platoon_ops.parallel, platoon_ops.training", cwd=tmp_path)
        return

    (tmp_path / "job.py").write_text(SCRIPT)
    command = [folder / "bin" / "platoon-launcher", "-n", 2, "job.py"]
    result = Job(command, env={**borrowed_mpi(), "PYTHONPATH": None}, cwd=tmp_path).finish()

    assert result.returncode == 0, result.stderr
    reports = sorted(json.loads(line) for line in result.stdout.splitlines())
    # Both ranks' costs hold each x**2, so the gradient is 4x.
    assert [report[:2] for report in reports] == [[0, 4.0], [1, 8.0]]
    assert all(Path(file).is_relative_to(folder) for report in reports for file in report[2:])
