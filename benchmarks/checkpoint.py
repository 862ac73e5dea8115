"""The memory and time of a checkpoint, against ``numpy.save`` and ``numpy.load`` of the same bytes.

Run it on ranks: ``platoon-launcher -n 4 benchmarks/checkpoint.py``. It needs four times
``--megabytes`` of disk in ``--folder``, and seven times that of memory and page cache. Replicated
state takes twice as much memory, and is measured only if ``--states`` names it.

NumPy's side is rank 0 alone, with the whole state as one array. It overwrites its last file, as
the checkpoint replaces its own, and saves both with ``fsync``, as the checkpoint does, and without.
All dirty pages are flushed before each timing. A warm load finds its file in the page cache; for a
cold one it has been dropped from there. For replicated state, every rank runs ``numpy.load``, since
every rank needs the array. Before each timing, as much memory as NumPy will need is touched and
freed, since a virtual machine can take seconds to get unused memory back from its host. Contenders
take turns, and a ratio is the median of the rounds' ratios.
"""

import argparse
import functools
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytensor

from channel import Worker
from platoon_ops import parallel as par
from platoon_ops import training
from timing import forget_peak, memory

WORKER = Worker()
RANK, SIZE = WORKER.global_rank, WORKER.global_size
COLUMNS = 16384
LAYERS = 256


def whole(shape):
    return np.broadcast_to(np.arange(shape[1], dtype="float32"), shape)


def in_blocks(shape, grid):
    return par.shared(whole(shape), par.Partition(grid))


def squarest_grid():
    rows = max(n for n in range(1, SIZE + 1) if SIZE % n == 0 and n * n <= SIZE)
    return rows, SIZE // rows


def own_rows(shape):
    return pytensor.shared(np.array_split(whole(shape), SIZE)[RANK].copy(), borrow=True)


STATES = {
    "rows": lambda shape: in_blocks(shape, (SIZE, 1)),
    "columns": lambda shape: in_blocks(shape, (1, SIZE)),
    "grid": lambda shape: in_blocks(shape, squarest_grid()),
    "layers": lambda shape: [
        in_blocks((shape[0] * 8 // LAYERS, COLUMNS // 8), (1, SIZE) if k % 2 else (SIZE, 1))
        for k in range(LAYERS)
    ],
    "per-rank": lambda shape: training.per_rank(own_rows(shape)),
    "replicated": lambda shape: pytensor.shared(whole(shape).copy(), borrow=True),
}


def measure_call(call, touched_bytes, evict=None):
    """The seconds of a call on the slowest rank, and the most memory that it adds to a rank."""
    if RANK == 0:
        os.sync()
        if evict:
            with open(evict, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    WORKER.barrier()
    np.ones(touched_bytes, np.uint8)
    WORKER.barrier()
    forget_peak()
    before, start = memory(), time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return WORKER.all_reduce(np.array([seconds, memory("VmHWM") - before]), "max")


def compare(name, shape, folder, rounds):
    checkpoint = training.Checkpoint(folder / "state.npz", state=STATES[name](shape))
    peer_path = folder / "peer.npy"
    array = whole(shape).copy() if RANK == 0 else None
    loads_here = RANK == 0 or name == "replicated"
    measure = functools.partial(measure_call, touched_bytes=loads_here * whole(shape).nbytes)

    def numpy_save(sync):
        if RANK == 0:
            with open(peer_path, "wb") as file:
                np.save(file, array)
                file.flush()
                if sync:
                    os.fsync(file.fileno())

    def numpy_load():
        if loads_here:
            np.load(peer_path)

    def one_round():
        return [
            measure(checkpoint.save),
            measure(lambda: numpy_save(sync=True)),
            measure(lambda: numpy_save(sync=False)),
            measure(checkpoint.load, evict=checkpoint.path),
            measure(numpy_load, evict=peer_path),
            measure(checkpoint.load),
            measure(numpy_load),
        ]

    # The first save has no file to check and keep, and the second has no previous one to remove.
    first_peak = measure(checkpoint.save)[1]
    results = np.array([one_round() for _ in range(1 + rounds)])
    save, synced, unsynced, cold, peer_cold, warm, peer_warm = results[1:, :, 0].T
    peaks = results[:, :, 1].max(axis=0)
    pairs = (save, synced), (save, unsynced), (warm, peer_warm), (cold, peer_cold)
    cells = [
        f"{np.median(ours):5.2f} /{np.median(peer):5.2f} s {np.median(ours / peer):5.2f}x"
        for ours, peer in pairs
    ]
    added = max(first_peak, peaks[0]) / 1e6, max(peaks[3], peaks[5]) / 1e6
    if RANK == 0:
        print(f"{name:10} {added[0]:8.0f} {added[1]:8.0f}", *cells, sep="   ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2048)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES)[:-1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    args = parser.parse_args()
    shape = (args.megabytes << 20) // (4 * COLUMNS), COLUMNS
    own_name = os.fsencode(tempfile.mkdtemp(dir=args.folder) if RANK == 0 else "")
    name = WORKER.broadcast(np.frombuffer(own_name, np.uint8), dynamic_shape=True)
    folder = Path(os.fsdecode(name.tobytes()))
    if RANK == 0:
        titles = "save, to synced", "save, to unsynced", "warm load", "cold load"
        print(f"{'':10} save, MB load, MB", *(f"{title:>21}" for title in titles), sep="   ")
    try:
        for state in args.states:
            compare(state, shape, folder, args.rounds)
    finally:
        if RANK == 0:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
