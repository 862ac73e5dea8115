"""Time the example's training step and its start, against their rivals: 2 ranks, float32.

    python benchmarks/training.py

The contenders take turns in the same run, so a change in the machine's load hits all alike.
"""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
RANKS = 2
SIZES = (784, 512, 256, 10)
RATE = 0.01
STEPS_A_TURN = 10

Step = Callable[[], object]
#: Each contender's seconds, one figure a round.
Timings = dict[str, list[float]]


def make_batch(rows: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(rank)
    return rng.random((rows, SIZES[0]), dtype=np.float32), rng.integers(SIZES[-1], size=rows)


def example_step(x: np.ndarray, y: np.ndarray, communicate: bool) -> Step:
    import mlp
    from platoon_ops.training import per_rank

    params = mlp.make_parameters(SIZES, "float32", seed=0)
    if not communicate:
        params = list(map(per_rank, params))  # They drift apart, on purpose.
    step = mlp.compile_step(params, communicate)
    return lambda: step(x, y, RANKS * len(y), RATE)


def convnet_step(x: np.ndarray, y: np.ndarray) -> Step:
    import convnet
    import networks

    step = convnet.compile_step(networks.Small(1, 28, 16, seed=0), None)[0]
    return lambda: step(x, y, RATE)


def torch_step(x: np.ndarray, y: np.ndarray, rank: int, folder: Path) -> Step:
    """The same network, loss and update under DistributedDataParallel, on Gloo over loopback."""
    import torch
    from torch import nn

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (folder / "torch-store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(SIZES)]
    network = nn.Sequential(*list(itertools.chain(*layers))[:-1])
    if x.ndim == 4:
        blocks = [
            (nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
            for a, b in ((1, 16), (16, 32))
        ]
        head = [nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Linear(128, 10)]
        network = nn.Sequential(*itertools.chain(*blocks), *head)
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9 * (x.ndim == 4))
    inputs, labels = torch.from_numpy(x), torch.from_numpy(y)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def take_turns(contenders: dict[str, Step], rounds: int) -> Timings:
    """Seconds a step on the slower rank. The first round warms up, and does not count."""
    from channel import Worker

    worker = Worker()
    timings: Timings = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, step in contenders.items():
            step()
            worker.all_reduce(np.zeros(1), "sum")
            start = time.perf_counter()
            for _ in range(STEPS_A_TURN):
                step()
            seconds = np.array([(time.perf_counter() - start) / STEPS_A_TURN])
            timings[name].append(worker.all_reduce(seconds, "max").item())
    return {name: seconds[1:] for name, seconds in timings.items()}


def run_rank(task: str, rounds: int, folder: Path) -> None:
    """One rank's part in a measurement. Rank 0 prints the timings as JSON."""
    sys.path.insert(0, str(EXAMPLES))
    importlib.import_module("mlp")  # Imports are no part of the compile time.
    from channel import Worker

    start = time.perf_counter()
    worker = Worker()
    worker_seconds = time.perf_counter() - start
    rank = worker.global_rank

    if task == "alone":
        x, y = make_batch(256, rank)
        steps = {"ours": example_step(x, y, True), "rival": example_step(x, y, False)}
        timings = take_turns(steps, rounds)
    elif task in ("torch", "convnet"):
        x, y = make_batch(64, rank)
        x = x.reshape(-1, 1, 28, 28) if task == "convnet" else x
        ours = convnet_step(x, y) if task == "convnet" else example_step(x, y, True)
        steps = {"ours": ours, "rival": torch_step(x, y, rank, folder)}
        timings = take_turns(steps, rounds)
        sys.modules["torch"].distributed.destroy_process_group()
    else:
        x, y = make_batch(64, rank)
        start = time.perf_counter()
        # Numba compiles, or reads its cache, in the first call.
        example_step(x, y, communicate=task == "start-ours")()
        seconds = worker.all_reduce(np.array([time.perf_counter() - start]), "max").item()
        timings = {"compile": [seconds], "worker": [worker_seconds]}
    if rank == 0:
        print(json.dumps(timings))


def launch(task: str, rounds: int = 1) -> Timings:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "channel.launcher", "-n", str(RANKS), __file__]
        command += ["--task", task, "--rounds", str(rounds), "--folder", folder]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def time_starts(starts: int) -> Timings:
    """Compile times in fresh processes, after a first start that fills the disk cache."""
    timings: Timings = {"ours": [], "rival": [], "worker": []}
    for _ in range(1 + starts):
        ours, rival = launch("start-ours"), launch("start-rival")
        timings["ours"] += ours["compile"]
        timings["rival"] += rival["compile"]
        timings["worker"] += ours["worker"]
    return {name: seconds[1:] for name, seconds in timings.items()}


def report(title: str, timings: Timings, target: float, as_speedup: bool = False) -> None:
    """Print the medians, and the median of the rounds' ratios against its target."""
    ours, rival = timings["ours"], timings["rival"]
    ratio = statistics.median(a / b for a, b in zip(ours, rival, strict=True))
    if as_speedup:
        met, verdict = 1 / ratio >= target, f"{1 / ratio:.2f}x faster, target at least {target}x"
    else:
        met, verdict = ratio <= target, f"{ratio:.2f}x the time, target at most {target}x"
    times = " against ".join(f"{1e3 * statistics.median(each):.2f} ms" for each in (ours, rival))
    print(f"{title}\n    {times}: {verdict}: {'met' if met else 'MISSED'}", flush=True)


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40, help="turns of each step (default: 40)")
    parser.add_argument("--starts", type=int, default=5, help="timed starts (default: 5)")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if min(args.rounds, args.starts) < 1:
        parser.error("--rounds and --starts must be at least 1")
    if args.task:
        run_rank(args.task, args.rounds, args.folder)
        return

    print(f"Training {'-'.join(map(str, SIZES))} on {RANKS} ranks, float32, medians", flush=True)
    title = "A step of 256 rows a rank, against the same processes not communicating"
    report(title, launch("alone", args.rounds), target=1.1)

    title = "A step of 64 rows a rank, against PyTorch DistributedDataParallel on Gloo"
    if importlib.util.find_spec("torch"):
        report(title, launch("torch", args.rounds), target=2, as_speedup=True)
        title = "The convolutional example's step of 64 rows a rank, against the same"
        report(title, launch("convnet", args.rounds), target=1, as_speedup=True)
    else:
        print(f"{title}\n    skipped: torch is not installed", flush=True)

    starts = time_starts(args.starts)
    report("Compiling on a second start, against the graph with no collective", starts, target=1.2)
    print(f"    counted in neither: Worker(), {1e3 * statistics.median(starts['worker']):.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1:])
