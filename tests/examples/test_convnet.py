"""The convolutional example: its CIFAR-10 reader, ResNet-9, and runs that are stopped."""

import csv
import os
import pickle
import random
import re
import signal
import tarfile
import time

import numpy as np
import pytensor
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import convnet
import networks
import reports
from jobs import LAUNCHER, ROOT, Job, succeeded
from labelled_images import DataError, load_cifar10
from linkers import PYTHON
from preemption import signal_launcher

EXAMPLE = ROOT / "examples" / "convnet.py"
NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
TABLE = np.random.default_rng(0).integers(10, size=(12, 3073), dtype=np.uint8)


def write_cifar(folder, binary):
    folder.mkdir()
    for name, rows in zip(NAMES, np.split(TABLE, 6), strict=True):
        batch = {b"labels": rows[:, 0].tolist(), b"data": rows[:, 1:].copy()}
        data = rows.tobytes() if binary else pickle.dumps(batch, protocol=2)
        (folder / (name + ".bin" * binary)).write_bytes(data)
    return folder


@pytest.mark.parametrize("binary", [False, True])
def test_cifar10_as_distributed(tmp_path, binary):
    folder = write_cifar(tmp_path / "cifar-10-batches", binary)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for path in (folder, tmp_path / "cifar.tar.gz"):
        train, test = load_cifar10(path)
        assert (np.vstack([train.pixels, test.pixels]) == TABLE[:, 1:]).all()
        assert [*train.labels, *test.labels] == TABLE[:, 0].tolist()
    victim = folder / (NAMES[2] + ".bin" * binary)
    victim.write_bytes(victim.read_bytes()[:-9] if binary else pickle.dumps(os.getpid))
    with pytest.raises(DataError, match="data_batch_3 in .* is truncated or corrupt"):
        load_cifar10(folder)
    victim.unlink()
    with pytest.raises(DataError, match="has no data_batch_3"):
        load_cifar10(folder)


def resnet9_loss(params, x, y):
    """ResNet-9's mean loss in NumPy. As is usual, the rectifier comes before the pooling."""
    params = iter(params)

    def block(x):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        x = np.einsum(
            "bchwij,fcij->bhwf", sliding_window_view(padded, (3, 3), (2, 3)), next(params)
        )
        x = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-5)
        return np.maximum(x * next(params) + next(params), 0).transpose(0, 3, 1, 2)

    def pool(x):
        return sliding_window_view(x, (2, 2), (2, 3))[:, :, ::2, ::2].max((4, 5))

    x = pool(block(block(x)))
    x = x + block(block(x))
    x = pool(block(pool(block(x))))
    x = x + block(block(x))
    logits = x.max((2, 3)) @ next(params).T / 8
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])


def test_resnet9_has_the_usual_size():
    network = networks.ResNet9(3, 32, networks.ResNet9.WIDTH, seed=0)
    widths = [block.filters.type.shape[0] for block in network.blocks.values()]
    assert widths == [64, 128, 128, 128, 256, 512, 512, 512]
    assert sum(param.get_value().size for param in network.params) == 6_573_120


@pytest.mark.extended
def test_a_step_of_resnet9_and_its_drawing(tmp_path):
    rng, network = np.random.default_rng(0), networks.ResNet9(2, 16, 2, seed=0)
    x, y = rng.normal(size=(5, 2, 16, 16)), rng.integers(10, size=5)
    with pytensor.config.change_flags(mode=PYTHON):
        step, _ = convnet.compile_step(network, None)
    start = [param.get_value().astype(float) for param in network.params]
    assert step(x, y, 1)[0] / 5 == pytest.approx(resnet9_loss(start, x, y), rel=1e-5)

    # From rest, Nesterov's step is 1.9 times the gradient with the decay. Along the weights
    # themselves, batch norm makes the loss flat, so the decay alone moves the filters that way.
    moves = [old - new.get_value() for old, new in zip(start, network.params, strict=True)]
    assert np.vdot(moves[3], start[3]) == pytest.approx(
        1.9 * 5e-4 * np.vdot(start[3], start[3]), rel=0.02
    )
    way = [rng.normal(size=value.shape) for value in start]
    ahead, behind = (
        resnet9_loss([value + h * d for value, d in zip(start, way, strict=True)], x, y)
        for h in (1e-8, -1e-8)
    )
    slope = (ahead - behind) / 2e-8 + 5e-4 * sum(map(np.vdot, start, way))
    assert sum(map(np.vdot, moves, way)) == pytest.approx(1.9 * slope, rel=1e-3)

    reports.draw_graph(step, network.layers, tmp_path / "graph.dot")
    text = (tmp_path / "graph.dot").read_text()
    labels = dict(re.findall(r'^(\d+) \[label="(.*?)"', text, re.MULTILINE))
    frames = dict(re.findall(r'subgraph cluster_\d+ { label="(.*)"; (.*) }', text))
    assert list(frames) == list(network.layers)
    for name, block in network.blocks.items():
        ops = [labels[node] for node in frames[name].split()]
        assert ops.count("convolve") == ops.count("convolve_to_weights") == 1, name
        assert {"find_maxima", "take", "put"} <= set(ops) or not block.pooled, name
        assert not any("AllReduce" in op for op in ops)


@pytest.mark.extended
def test_a_killed_run_restarts_and_ends_with_the_same_bits(tmp_path):
    def start(out):
        flags = ["--method", "top-k", "--parameter", 0.1, "--width", 6, "--epochs", 20, "--draw"]
        command = [*LAUNCHER, "-n", 2, "--restarts", 1, EXAMPLE, *flags, "--out", tmp_path / out]
        return Job(command, {"PYTENSOR_FLAGS": "mode=FAST_COMPILE"})

    succeeded(start("whole"))
    job = start("killed")
    while not (tmp_path / "killed" / "checkpoint.npz").exists():
        assert job.process.poll() is None
        time.sleep(0.005)
    ranks = [p for p in job.processes() if any(word.endswith("_runner.py") for word in p.cmdline())]
    time.sleep(random.random() / 5)
    random.choice(ranks).kill()
    assert "was killed by SIGKILL; restart 1 of 1" in succeeded(job).stderr
    whole, killed = (np.load(tmp_path / out / "checkpoint.npz") for out in ("whole", "killed"))
    for name in set(whole) - {"history@0"}:
        assert whole[name].tobytes() == killed[name].tobytes(), name
    with open(tmp_path / "killed" / "epochs.csv") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 20 and float(rows[-1]["test accuracy"]) > 0.4
    assert (tmp_path / "killed" / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert "AllGather" in (tmp_path / "killed" / "graph.dot").read_text()


@pytest.mark.extended
def test_sigterm_in_mid_epoch_saves_and_the_run_resumes_to_the_same_bits(tmp_path):
    def start(out):
        flags = ["--method", "random-k", "--width", 4, "--epochs", 2, "--batch", 16]
        command = [*LAUNCHER, "-n", 2, EXAMPLE, *flags, "--out", tmp_path / out]
        return Job(command, {"PYTENSOR_FLAGS": "mode=FAST_COMPILE"})

    succeeded(start("whole"))
    job = start("stopped")
    while not (tmp_path / "stopped" / "checkpoint.npz").exists():
        assert job.process.poll() is None
        time.sleep(0.005)
    signal_launcher(job, signal.SIGTERM)
    assert "Stopped after epoch 1." in succeeded(job).stdout
    epoch, offset, *_ = np.load(tmp_path / "stopped" / "checkpoint.npz")["batches@0"]
    assert epoch == 1 and offset > 0
    assert "Resuming after epoch 1." in succeeded(start("stopped")).stdout
    whole, stopped = (dict(np.load(tmp_path / o / "checkpoint.npz")) for o in ("whole", "stopped"))
    for arrays in (whole, stopped):
        arrays["history@0"] = np.delete(arrays["history@0"], 2, axis=1)  # The seconds differ.
    assert whole.keys() == stopped.keys() and whole["history@0"].shape == (2, 7)
    for name in whole:
        assert whole[name].tobytes() == stopped[name].tobytes(), name
