"""A checkpoint's names and files: links, modes, the previous one, and other jobs."""

import errno
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytensor
import pytest

from channel import PlatoonError
from jobs import Job, succeeded
from platoon_ops.training import Checkpoint
from platoon_ops.training._checkpoint import archive

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(value, path="run.npz"):
    Checkpoint(path, v=pytensor.shared(float(value))).save()


def held(path):
    with np.load(path) as file:
        return file["v@0"]


def test_a_symbolic_link_is_followed_even_before_its_target_exists():
    os.symlink("scratch/data.npz", "run.npz")
    assert not Checkpoint("run.npz").load()
    for value in (1, 2, 3):
        save(value)
    assert os.readlink("run.npz") == "scratch/data.npz"
    assert held("scratch/data.npz") == 3
    assert held("scratch/data.npz.previous") == held("run.npz.previous") == 2


def test_a_hard_link_keeps_its_values():
    save(1)
    os.link("run.npz", "best.npz")
    save(2)
    save(3)
    assert held("best.npz") == 1


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_the_mode_is_kept(mode, has_hard_links, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    save(1)
    os.chmod("run.npz", mode)
    save(2)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path().iterdir()}
    assert modes == {"run.npz": mode, "run.npz.previous": mode}
    assert (held("run.npz"), held("run.npz.previous")) == (2, 1)


def test_only_a_regular_file_is_replaced():
    os.mkfifo("pipe")
    os.symlink("pipe", "run.npz")
    for action in (Checkpoint("run.npz").save, Checkpoint("run.npz").load):
        with pytest.raises(PlatoonError, match="pipe is not a regular file"):
            action()


def test_a_lone_previous_file_is_loaded_and_kept():
    save(1)
    save(2)
    os.remove("run.npz")
    v = pytensor.shared(0.0)
    with pytest.warns(RuntimeWarning, match="run.npz.previous, was loaded. To start afresh"):
        assert Checkpoint("run.npz", v=v).load()
    assert v.get_value() == 1
    save(3)
    assert held("run.npz.previous") == 1


def test_a_good_file_that_cannot_be_checked_is_not_thrown_away(monkeypatch):
    def out_of_memory(*args):
        raise MemoryError

    save(1)
    monkeypatch.setattr(archive, "_locate", out_of_memory)
    with pytest.raises(PlatoonError, match="ran out of memory"):
        save(2)
    assert os.listdir() == ["run.npz"] and held("run.npz") == 1


def colliding_state(values):
    a, b, c, d, e, f, g = variables = [pytensor.shared(float(value)) for value in values]
    return variables, {"l1.w": a, "l1": {"w": b}, "l1.w#2": c, 1: d, "1": e, "é\0a": f, "é\0b": g}


def test_colliding_names_keep_their_own_values():
    Checkpoint("run.npz", p=colliding_state(range(1, 8))[1]).save()
    variables, state = colliding_state([0] * 7)
    assert Checkpoint("run.npz", p=dict(reversed(state.items()))).load()
    assert [x.get_value() for x in variables] == list(range(1, 8))


def test_a_file_that_has_only_the_last_of_two_colliding_names():
    """The first release wrote such files."""
    Checkpoint("run.npz", p={"l1.w": pytensor.shared(1.0)}).save()
    a, b = pytensor.shared(0.0), pytensor.shared(0.0, "b")
    with pytest.warns(RuntimeWarning, match="lacks b at p.l1.w#2"):
        assert Checkpoint("run.npz", p={"l1.w": a, "l1": {"w": b}}).load()
    assert (a.get_value(), b.get_value()) == (1, 0)


def test_another_jobs_save_is_kept_and_warned_of():
    save(1)
    save(2, "other.npz")
    os.replace("other.npz", "run.npz")
    with pytest.warns(RuntimeWarning, match="Another job"):
        save(3)
    assert held("run.npz.previous") == 2


JOBS = """
import atexit, os, signal, warnings
import numpy as np, pytensor
from platoon_ops.training import Checkpoint
from platoon_ops.training._checkpoint import archive

warnings.simplefilter("ignore")
if not os.fork():  # A job that is killed in the middle of a save.
    archive.Writer.finish = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    Checkpoint("run.npz", v=pytensor.shared(0.0)).save()
os.wait()
assert len(os.listdir()) == 1

child = os.fork()
v = pytensor.shared(np.zeros(100_000))
checkpoint = Checkpoint("run.npz", v=v)
for step in range(30):
    v.set_value(np.full(100_000, float(os.getpid())))
    checkpoint.save()
    for path in ["run.npz", "run.npz.previous"][: step + 1]:
        assert Checkpoint(path, v=v).load() and np.ptp(v.get_value()) == 0
if child:
    assert os.wait()[1] == 0
    v.set_value(np.zeros(1))
    atexit.register(checkpoint.save)
"""


def test_a_killed_job_two_jobs_at_once_and_a_save_at_exit(tmp_path):
    succeeded(Job([sys.executable, "-c", JOBS], cwd=tmp_path))
    assert sorted(os.listdir()) == ["run.npz", "run.npz.previous"]
    assert held("run.npz").tolist() == [0]
