"""The LSTM example's samples a second on 2 workers against 1, with one BLAS thread each."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "lstm"
SAMPLES_A_WORKER = 40_000


def throughput(workers, flags):
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-m", "channel.launcher", "lstm", "-D", *["cpu"] * workers]
        limits = f"--max-samples {workers * SAMPLES_A_WORKER} --patience 1000"
        command += ["--logs", logs, "-c", limits, "-w", flags]
        subprocess.run(command, cwd=EXAMPLE, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
        return int(
            re.search(r"(\d+) samples a second", Path(logs, "controller.out").read_text())[1]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    runs = [(throughput(1, ""), throughput(2, ""), throughput(2, "--synchronous")) for _ in rounds]
    print(f"LSTM on 1 worker: {statistics.median(run[0] for run in runs)} samples a second")
    for column, name in ((1, "asynchronous"), (2, "synchronous")):
        ratios = sorted(run[column] / run[0] for run in runs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"    2 workers, {name}: {statistics.median(ratios):.2f}x ({spread})")


if __name__ == "__main__":
    main()
