"""Run the benchmarks of one host on 2 ranks: ``python benchmarks/run.py``.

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
        subprocess.run([*launcher, HERE / "collectives.py"], check=True)
    subprocess.run([sys.executable, HERE / "training.py"], check=True)


if __name__ == "__main__":
    main()
