"""Run all benchmarks: ``python benchmarks/run.py``.

mpi4py loads one MPI a process. For the other library's figures, run this again in an
environment that has it, or name that environment's Python with ``--also``.
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also", metavar="PYTHON", help="a Python with platoon-ops on another MPI")
    args = parser.parse_args()
    for python in filter(None, [sys.executable, args.also]):
        launcher = [python, "-m", "channel.launcher", "-n", "2"]
        for name in ("collectives.py", "under_jax.py"):
            subprocess.run([*launcher, HERE / name], check=True)
    for name in ("training.py", "lstm.py", "between_hosts.py", "model_parallel.py"):
        subprocess.run([sys.executable, HERE / name], check=True)


if __name__ == "__main__":
    main()
