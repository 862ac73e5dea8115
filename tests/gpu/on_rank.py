"""What each rank of ``run.py`` does around its script, or around its tests as a pytest plugin.

    on_rank.py SCRIPT [ARGUMENT ...]

``PLATOON_TEST_GPUS`` lists the job's GPUs, and ``PLATOON_GPU_TRANSPORT`` is the transport to test.
"""

import importlib
import os
import runpy
import sys
from pathlib import Path

from channel import Worker
from channel._gpu import transport

STAND_IN = bool(os.environ.get("PLATOON_TEST_STAND_IN"))
VISIBLE_GPUS = os.environ["CUDA_VISIBLE_DEVICES"]


def prepare():
    if STAND_IN:
        importlib.import_module("stand_in.install").install()
    worker = Worker()
    assert STAND_IN or worker.device.startswith("cuda"), f"This rank is on {worker.device}."
    gpus = 1 if STAND_IN else len(os.environ["PLATOON_TEST_GPUS"].split(","))
    if worker.global_size > gpus:
        # NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and
        # they talk over loopback.
        os.environ["NCCL_HOSTID"] = f"rank{worker.global_rank}"


def check_transport():
    """A job that fell back to another transport has not tested the one that the table names."""
    wanted = os.environ["PLATOON_GPU_TRANSPORT"]
    if Worker().global_size > 1:
        used = transport.transport_name(tuple(range(Worker().global_size)))
        assert used.lower().endswith(wanted), f"The ranks used {used}, and not {wanted}."


def pytest_configure(config):
    os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE_GPUS  # conftest.py has hidden them.
    if config.pluginmanager.has_plugin("rank"):
        prepare()
    elif not STAND_IN:  # So that the tests of one process cannot fall back to the CPU.
        os.environ["JAX_PLATFORMS"] = "cuda,cpu"


def pytest_collection_finish(session):
    if session.config.pluginmanager.has_plugin("rank"):
        check_transport()


def main():
    prepare()
    if os.environ["PLATOON_GPU_TRANSPORT"] == "mpi" and not transport._has_cuda_mpi():
        print("Skipped: this MPI is not CUDA-aware")
        return
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
    check_transport()


if __name__ == "__main__":
    main()
