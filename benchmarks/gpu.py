"""What exchanges cost in a graph on GPUs. Give each rank a GPU of its own:

    platoon-launcher -n 2 benchmarks/gpu.py

It times one more all-reduce against ``torch.distributed``'s, if PyTorch is installed, and a
perceptron's training step with its exchanges against the same step without. All arrays are on the
device beforehand. Without GPUs it runs on the CPU, where PyTorch uses Gloo in place of NCCL.
"""

import argparse
import contextlib
import functools
import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt

import platoon_ops as po
from channel import Worker
from timing import show_size, take_turns

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import mlp

SIZES = (8, 256 << 10, 4 << 20, 64 << 20)
EXTRA_CALLS = 20
LAYERS = (1024, 2048, 2048, 10)
ROWS_ON_A_RANK = (256, 8192)


def on_device(function, *arguments):
    """A call of the function's jitted part, which copies nothing to the device or back."""
    import jax

    shared = [cell.storage[0] for cell in function.input_storage[len(arguments) :]]
    values = jax.device_put([*arguments, *shared])
    return lambda: jax.block_until_ready(function.vm.jit_fn(*values))


def our_chain(length, size):
    y = x = pt.fvector()
    for _ in range(length):
        y = po.all_reduce(y)
    return on_device(pytensor.function([x], y), np.zeros(size // 4, "float32"))


def torch_chain(torch, length, size):
    x = torch.zeros(size // 4, device="cpu" if Worker().device == "cpu" else "cuda")

    def chain():
        for _ in range(length):
            torch.distributed.all_reduce(x)
        if x.is_cuda:
            torch.cuda.synchronize()

    return chain


@contextlib.contextmanager
def torch_group():
    """PyTorch, with a process group of all ranks, or None if it cannot serve their device."""
    worker = Worker()
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if not torch or (worker.device != "cpu" and not torch.cuda.is_available()):
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:  # So the ranks must share a host.
        own = Path(folder, "store").as_uri().encode().ljust(4096)
        torch.distributed.init_process_group(
            "gloo" if worker.device == "cpu" else "nccl",
            init_method=worker.broadcast(np.frombuffer(own, "uint8")).tobytes().decode().rstrip(),
            rank=worker.global_rank,
            world_size=worker.global_size,
        )
        yield torch
        torch.distributed.destroy_process_group()
        worker.barrier()


def one_more_all_reduce(size, torch, rounds):
    """The difference between a long chain and a short one leaves out the cost of a call."""
    makers = [our_chain, functools.partial(torch_chain, torch)] if torch else [our_chain]
    chains = [make(length, size) for make in makers for length in (1, 1 + EXTRA_CALLS)]
    seconds = take_turns(chains, rounds, repeats=10 if size < 1 << 20 else 1)
    more = np.median(seconds[:, 1::2] - seconds[:, ::2], axis=0) / EXTRA_CALLS * 1e6
    line = f"one more all-reduce of {show_size(size)}: {more[0]:.1f} µs"
    if not torch:
        return f"{line}; no PyTorch for this device"
    return f"{line}, PyTorch {more[1]:.1f} µs: {more[0] / more[1]:.2f}x its time"


def training_step(layers, rows, rounds):
    rng = np.random.default_rng(Worker().global_rank)
    x, y = rng.random((rows, layers[0]), "float32"), rng.integers(layers[-1], size=rows)
    batch_rows, rate = np.float32(rows * Worker().global_size), np.float32(0.01)
    params = mlp.make_parameters(layers, "float32", seed=0)
    steps = [
        on_device(mlp.compile_step(params, communicate), x, y, batch_rows, rate)
        for communicate in (True, False)
    ]
    together, alone = np.median(take_turns(steps, rounds, repeats=3), axis=0) * 1e3
    return (
        f"step of {'-'.join(map(str, layers))} on {rows} rows a rank: {together:.2f} ms, "
        f"without exchanges {alone:.2f} ms: {together / alone:.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    small = parser.parse_args().small
    say = functools.partial(print, flush=True) if Worker().global_rank == 0 else lambda _: None
    pytensor.config.mode = "JAX"
    rounds = 2 if small else 15

    with torch_group() as torch:
        for size in SIZES[:2] if small else SIZES:
            say(one_more_all_reduce(size, torch, rounds))
    for rows in (16,) if small else ROWS_ON_A_RANK:
        say(training_step((32, 64, 10) if small else LAYERS, rows, rounds))


if __name__ == "__main__":
    main()
