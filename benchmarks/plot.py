"""Plot the all-reduce from saved outputs of ``collectives.py``, one for each MPI.

python benchmarks/plot.py mpich.txt openmpi.txt docs/all_reduce.png
"""

import re
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_ROW = re.compile(r"^all_reduce +(\d+ \w+) +([\d.]+) +([\d.]+) +[\d.]+x +([\d.]+)$", re.MULTILINE)
_UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def main(*tables, picture):
    figure = Figure(figsize=(4.4 * len(tables), 3.3), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for axes, table in zip(panels, tables, strict=True):
        text = Path(table).read_text()
        labels, *columns = zip(*_ROW.findall(text), strict=True)
        sizes = [int(number) * _UNITS[unit] for number, unit in map(str.split, labels)]
        ours, theirs, over_add = np.array(columns, float)
        axes.loglog(sizes, theirs, "s-", color="tab:orange", label="mpi4py")
        axes.loglog(sizes, ours, "o-", color="tab:blue", label="in a compiled graph")
        axes.loglog(sizes, ours / over_add, ":", color="gray", label="one local np.add")
        axes.set_xticks(sizes[::2], labels[::2])
        axes.minorticks_off()
        axes.set_title(re.search(r"memory, (.*), float32", text)[1])
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("µs for an all-reduce on 2 ranks")
    panels[0].legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:-1], picture=sys.argv[-1])
