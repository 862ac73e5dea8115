"""What the examples show of a run: a table, its CSV file and plot, and the compiled graph."""

import csv
import json
import shutil
import subprocess

import numpy as np


class Table:
    """A row an epoch, printed and kept in ``epochs.csv``."""

    def __init__(self, columns, folder, rows, silent):
        self.columns, self.folder, self.silent = columns, folder, silent
        self.rows = np.zeros((0, len(columns)))
        if not silent:
            print("".join(f"{name:>{self._width(name)}}" for name in columns))
        for row in rows:
            self.add(row)

    @staticmethod
    def _width(name):
        return max(len(name), 8) + 2

    def add(self, row):
        """Return all rows so far."""
        self.rows = np.vstack([self.rows, row])
        if not self.silent:
            cells = zip(self.columns, row, strict=True)
            print("".join(f"{value:{self._width(name)}.4g}" for name, value in cells), flush=True)
            with open(self.folder / "epochs.csv", "w", newline="") as file:
                csv.writer(file).writerows([self.columns, *self.rows.tolist()])
        return self.rows

    def plot(self, measure, against):
        """The measure against the running total of each cost, in ``accuracy.png``."""
        if self.silent:
            return
        from matplotlib.figure import Figure

        columns = dict(zip(self.columns, self.rows.T, strict=True))
        figure = Figure(figsize=(4.5 * len(against), 3.5), layout="constrained")
        for axes, cost in zip(figure.subplots(1, len(against), sharey=True), against, strict=True):
            axes.plot(columns[cost].cumsum(), columns[measure], marker="o")
            axes.set(xlabel=f"{cost}, in all", ylabel=measure, xlim=0)
            axes.grid(alpha=0.3)
        figure.savefig(self.folder / "accuracy.png", dpi=120)


def draw_graph(function, path):
    """Write Graphviz source, and an SVG beside it if Graphviz is installed."""
    nodes = {node: index for index, node in enumerate(function.maker.fgraph.toposort())}
    lines = ["digraph {", "node [shape=box]"]
    for node, index in nodes.items():
        mark = ", style=filled, fillcolor=orange" if hasattr(node.op, "exchange") else ""
        lines.append(f"{index} [label={json.dumps(str(node.op)[:50])}{mark}]")
        lines += [f"{nodes[x.owner]} -> {index}" for x in node.inputs if x.owner]
    path.write_text("\n".join([*lines, "}\n"]))
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg", "-O", path.resolve()], check=True)
