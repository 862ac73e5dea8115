"""The script that ``platoon-launcher --check`` runs: it reports what the ranks find."""

import importlib.util
import json
import socket
import sys
import time

import numpy as np

from channel._core.errors import PlatoonError
from channel._runtime.mpi import load_mpi
from channel._worker import Worker


def _library() -> str:
    try:
        return " ".join(load_mpi().Get_library_version().splitlines()[0].split(",")[0].split())
    except PlatoonError:
        return "none"


def _time_all_reduce(worker: Worker, size: int, repeats: int) -> float:
    values = np.ones(size // 4, np.float32)
    if not (worker.all_reduce(values) == worker.global_size).all():
        raise PlatoonError(f"An all-reduce of {size} bytes gave a wrong result.")
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        worker.all_reduce(values, "max", values)
        times.append(time.perf_counter() - start)
    return float(worker.all_reduce(np.median(times), "max"))


def _device_transport(worker: Worker) -> str:
    if not worker.all_reduce(worker.device.startswith("cuda"), "min"):
        return "staging through the host, as not every rank has a CUDA device"
    if not worker.all_reduce(importlib.util.find_spec("cupy") is not None, "min"):
        return "none: CuPy is not installed"
    from channel._gpu.transport import transport_name

    return transport_name(tuple(range(worker.global_size)))


def _main() -> None:
    try:
        worker = Worker()
    except PlatoonError as error:
        sys.exit(str(error))
    facts = json.dumps([socket.gethostname(), worker.device, _library()]).encode()
    text = worker.gather(np.frombuffer(facts + b"\n", np.uint8), axis=0).tobytes().decode()
    small, large = _time_all_reduce(worker, 8, 200), _time_all_reduce(worker, 4 << 20, 10)
    between_devices = _device_transport(worker)
    if worker.global_rank:
        return
    hosts, devices, libraries = zip(*map(json.loads, text.splitlines()), strict=True)
    print(f"ranks:       {worker.global_size}")
    for host in dict.fromkeys(hosts):
        ranks = [rank for rank, name in enumerate(hosts) if name == host]
        print(
            f"host:        {host}: " + ", ".join(f"rank {r} on device {devices[r]}" for r in ranks)
        )
    print(f"MPI library: {', '.join(dict.fromkeys(libraries))}")
    print(f"transport:   {worker.transport}")
    print(f"GPU arrays:  {between_devices}")
    print(f"all-reduce:  {small * 1e6:.0f} µs for 8 B, {large * 1e6:.0f} µs for 4 MiB (eager)")


if __name__ == "__main__":
    _main()
