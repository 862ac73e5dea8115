"""Load what ``record.py`` wrote into a folder, and check it. Two ranks run this."""

import lzma
import pickle
import sys
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import graph_inputs, toposort
from record import checkpoint_state, pickles_file

import platoon_ops as po
from channel import Worker
from platoon_ops import parallel as par
from platoon_ops import training as tr
from platoon_ops.sharding._annotations import RESIDUAL, mark_of

PLAIN = pytensor.Mode("py", None)


def check_graphs(saved):
    for name, (data, wanted) in saved["graphs"].items():
        x, (y, gradient), function = pickle.loads(data)
        recompiled = pytensor.function([x], [y, gradient], mode=PLAIN)
        differentiated = pytensor.function([x], [y, po.grad(pt.sin(y).sum(), x)], mode=PLAIN)
        for each in (function, recompiled, differentiated):
            for result, value in zip(each(saved["point"]), wanted, strict=True):
                np.testing.assert_allclose(result, value, rtol=1e-12, err_msg=name)


def check_objects(saved):
    worker = Worker()
    objects = {name: pickle.loads(data) for name, data in saved["objects"].items()}
    assert objects["group"] == worker.group([1, 0])
    assert objects["mesh"] == worker.mesh(data=2, model=1)
    assert len(list(objects["batches"])) == 3 and objects["schedule"](1) == 2
    assert objects["compressors"] == [tr.TopK, tr.QSGD, tr.Float16, tr.PowerSGD]
    assert objects["layer"].weight.shape == (2, 2, 3, 3)
    features, gradient = objects["features"]
    outputs = [features.sum(), gradient, *(means[0] for means, _ in objects["compressed"])]
    kernels = [node.op.function for node in toposort(outputs) if hasattr(node.op, "function")]
    assert kernels and all(callable(kernel.load()) for kernel in kernels)


def check_spreads(saved):
    """Shared variables still know how they are spread over the ranks."""
    layer = pickle.loads(saved["objects"]["layer"])
    whole = par.Conv(2, 2, (3, 3), seed=0).weight.get_value()
    outputs = [par.assemble(layer.weight[::-1]), par.norm(layer.parameters[0])]
    flipped, norm = pytensor.function([], outputs, mode=PLAIN)()
    np.testing.assert_array_equal(flipped, whole[::-1])
    np.testing.assert_allclose(norm, np.linalg.norm(whole))
    means, _ = pickle.loads(saved["objects"]["compressed"])[0]
    assert RESIDUAL in [mark_of(x).kind for x in graph_inputs(means)]


def check_checkpoint(path):
    state, wanted = checkpoint_state(0), checkpoint_state(1)
    assert tr.Checkpoint(path, **state).load()
    assert state.pop("generator").random() == wanted["generator"].random()
    for name, item in state.items():
        ours, theirs = (getattr(each, "local", each).get_value() for each in (item, wanted[name]))
        np.testing.assert_array_equal(ours, theirs, strict=True)


def main(folder):
    path = pickles_file(folder, Worker().global_rank)
    if not path.exists():  # A later PyTensor than any that the release saw.
        path = max(folder.glob(f"pytensor-*-rank-{Worker().global_rank}.pickle.xz"))
    saved = pickle.loads(lzma.decompress(path.read_bytes()))
    check_graphs(saved)
    check_objects(saved)
    check_spreads(saved)
    check_checkpoint(folder / "checkpoint.npz")
    print("loaded")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
