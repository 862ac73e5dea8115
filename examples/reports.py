"""What the examples show of a run: a table, its CSV file and plot, and the compiled graph."""

import csv
import json
import shutil
import subprocess

import numpy as np
from pytensor.graph.traversal import ancestors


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


def is_exchange(node):
    return hasattr(node.op, "exchange")


def is_array(x):
    return getattr(x.type, "ndim", 0) > 0


def layer_of_nodes(function, layers):
    """The index in ``layers`` of each node of a compiled training step that belongs to one.

    Rewriting does not keep track of layers, so they are worked out from the graph. A node that
    reads a layer's variables is in that layer. Any other goes with its inputs: in the forward pass
    with the last of their layers, and after it with the first. What is left joins the layer that
    uses it, if only one does. An exchange is in none.
    """
    graph = function.maker.fgraph
    index_of = {variable: index for index, layer in enumerate(layers) for variable in layer}
    owners = {
        inner: index_of[given.variable]
        for inner, given in zip(graph.inputs, function.maker.inputs, strict=True)
        if given.variable in index_of
    }
    nodes = [node for node in graph.toposort() if not is_exchange(node)]
    # The outputs wait for all exchanges, and so, through those, for the backward pass.
    received = [x for node in graph.apply_nodes if is_exchange(node) for x in node.outputs]
    forward = {x.owner for x in ancestors(graph.outputs[: len(function.outputs)], received)}
    found = {}
    for node in nodes:
        read = [owners[x] for x in node.inputs if x in owners]
        # A scalar, such as the batch's length, may be computed once for all layers.
        inherited = [found[x.owner] for x in node.inputs if x.owner in found and is_array(x)]
        if read or inherited:
            found[node] = (max if node in forward else min)(read or inherited)
    for node in reversed(nodes):
        served = {found.get(user) for x in node.outputs for user, _ in graph.clients[x]}
        if node not in found and len(served - {None}) == 1:
            (found[node],) = served - {None}
    return found


def draw_graph(function, layers, path):
    """Write Graphviz source, and an SVG beside it if Graphviz is installed.

    ``layers`` has the shared variables of each layer by its name. Each layer's nodes get a frame,
    and the exchanges are orange.
    """
    nodes = {node: index for index, node in enumerate(function.maker.fgraph.toposort())}
    lines = ["digraph {", "node [shape=box]"]
    for node, index in nodes.items():
        mark = ", style=filled, fillcolor=orange" if is_exchange(node) else ""
        lines.append(f"{index} [label={json.dumps(str(node.op)[:50])}{mark}]")
        lines += [f"{nodes[x.owner]} -> {index}" for x in node.inputs if x.owner]
    layer_of = layer_of_nodes(function, layers.values())
    for layer, name in enumerate(layers):
        members = " ".join(str(nodes[node]) for node in layer_of if layer_of[node] == layer)
        lines.append(f"subgraph cluster_{layer} {{ label={json.dumps(name)}; {members} }}")
    path.write_text("\n".join([*lines, "}\n"]))
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg", "-O", path.resolve()], check=True)
