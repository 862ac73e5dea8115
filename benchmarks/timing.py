"""What the benchmarks that run on ranks share."""

import re
import time
from pathlib import Path

import numpy as np

from channel import Worker

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def take_turns(contenders, rounds, repeats=1):
    """Seconds a call on the slowest rank: a row for each round, after one that warms up."""
    worker, rows = Worker(), []
    for _ in range(1 + rounds):
        rows.append([])
        for call in contenders:
            worker.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            rows[-1].append(worker.all_reduce(time.perf_counter() - start, "max") / repeats)
    return np.array(rows[1:])


def memory(kind="VmRSS"):
    """This process's resident bytes; with ``VmHWM``, their peak."""
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def show_size(size):
    unit = max(power for power in range(3) if size >= 1024**power)
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"
