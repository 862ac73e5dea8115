"""The wave inversion gives what one process gives, and its time steps move only edges."""

import numpy as np
import pytensor
import pytest

import wave_inversion
from channel import Worker
from jobs import ROOT, run_job
from linkers import PLAIN
from platoon_ops import sharding

pytestmark = pytest.mark.extended

SIZE, STEPS = 22, 30


@pytest.mark.world(4)
def test_the_split_simulation_equals_the_serial_one_and_moves_edges():
    inputs, outputs = wave_inversion.misfit_graph(SIZE, STEPS)
    serial = pytensor.function(inputs, outputs, mode=PLAIN)
    split = sharding.function(inputs, outputs, shard={inputs[0]: 0}, mode=PLAIN)
    _, _, heard = serial(wave_inversion.true_speed(SIZE), np.zeros(inputs[1].type.shape))
    guess = np.full((SIZE, SIZE), wave_inversion.BACKGROUND)

    expected = serial(guess, heard)
    assert np.abs(expected[1]).max() > 1e-3
    for ours, theirs in zip(split(guess, heard), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)

    Worker().counters(reset=True)
    split(guess, heard)
    counters = Worker().counters()
    # Each step exchanges edges once forward, and twice for its two gradients: of the field and of
    # the speed. The traces and the speed's gradient travel once, after their scans.
    assert counters["redistribute"].calls == 3 * STEPS
    assert counters["all_reduce(sum)"].calls == counters["all_gather"].calls == 1
    neighbours = 1 if Worker().global_rank in (0, 3) else 2
    row_bytes = wave_inversion.SHOTS * SIZE * 8
    assert counters["redistribute"].bytes == 3 * STEPS * neighbours * row_bytes


def test_the_script_recovers_the_inclusion(tmp_path):
    flags = ["--size", 16, "--steps", 50, "--iterations", 6, "--out", tmp_path / "wave.png"]
    env = {"PYTENSOR_FLAGS": "mode=FAST_COMPILE,cxx="}
    result = run_job(2, ROOT / "examples" / "wave_inversion.py", *flags, env=env)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1].rstrip("%")) < 70
    assert (tmp_path / "wave.png").read_bytes().startswith(b"\x89PNG")
