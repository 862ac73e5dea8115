"""Train a small transformer to predict the next character of Python's reference manual.

    platoon-launcher -n 2 examples/transformer.py --parallel data
    platoon-launcher -n 2 examples/transformer.py --parallel fsdp --explain
    platoon-launcher -n 4 examples/transformer.py --parallel data+tensor

The model and its optimiser are plain PyTensor, written for one process. The ways to run them in
parallel differ only in the dict that ``choose_sharding`` returns, and all train the same weights.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import pytensor
import pytensor.tensor as pt

from channel import Worker
from platoon_ops import sharding

WAYS = "data", "tensor", "zero", "fsdp", "data+tensor"


def normalise(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return gain * centred / pt.sqrt((centred**2).mean(-1, keepdims=True) + np.float32(1e-5))


class Transformer:
    """A decoder that normalises before each branch. Its activations have a row for each token."""

    def __init__(self, vocabulary, length, width, heads, layers, dropout=0.0, dtype="float32"):
        self.length, self.width, self.heads, self.dropout = length, width, heads, dropout
        self.dtype, self.params = dtype, []
        self.rng = pytensor.shared(np.random.default_rng(1), "dropout")
        self.next_rng = self.rng
        initial = np.random.default_rng(0)

        def parameter(name, value):
            self.params.append(pytensor.shared(value.astype(dtype), name, shape=value.shape))
            return self.params[-1]

        def matrix(name, rows, columns):
            return parameter(name, initial.normal(0, rows**-0.5, (rows, columns)))

        shapes = dict.fromkeys(["query", "key", "value", "mix"], (width, width))
        shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
        self.embedding = matrix("embedding", vocabulary, width)
        self.positions = matrix("positions", length, width)
        self.blocks = []
        for layer in range(layers):
            block = {name: matrix(f"{name}{layer}", *shape) for name, shape in shapes.items()}
            for name in ("attention_gain", "perceptron_gain"):
                block[name] = parameter(f"{name}{layer}", np.ones(width))
            self.blocks.append(block)
        self.gain = parameter("gain", np.ones(width))
        self.readout = matrix("readout", width, vocabulary)

    def drop(self, x):
        if not self.dropout:
            return x
        self.next_rng, draws = pt.random.uniform(
            size=x.shape, rng=self.next_rng, return_next_rng=True
        )
        return x * (draws >= self.dropout) / np.array(1 - self.dropout, self.dtype)

    def attend(self, x, block):
        depth = self.width // self.heads
        query, key, value = (
            (x @ block[name]).reshape((-1, self.length, self.heads, depth)).transpose(0, 2, 1, 3)
            for name in ("query", "key", "value")
        )
        scores = query @ key.mT * np.array(depth**-0.5, self.dtype)
        future = np.triu(np.full((self.length, self.length), -1e9, self.dtype), 1)
        attended = pt.special.softmax(scores + future, axis=-1) @ value
        return attended.transpose(0, 2, 1, 3).reshape((-1, self.width)) @ block["mix"]

    def cost(self, tokens, targets):
        """The cross-entropy of a token, for a batch of sequences and of their successors."""
        x = (self.embedding[tokens] + self.positions).reshape((-1, self.width))
        for block in self.blocks:
            x += self.drop(self.attend(normalise(x, block["attention_gain"]), block))
            hidden = pt.maximum(normalise(x, block["perceptron_gain"]) @ block["up"], 0)
            x += self.drop(hidden @ block["down"])
        log_p = pt.special.log_softmax(normalise(x, self.gain) @ self.readout, axis=-1)
        return -log_p[pt.arange(log_p.shape[0]), targets.ravel()].mean()


def clip(grads, limit):
    norm = pt.sqrt(pt.add(*((g**2).sum() for g in grads)))
    return [g * (limit / pt.maximum(norm, limit)) for g in grads]


def adam(params, grads, rate):
    """Return the updates, and the moments."""
    dtype = params[0].dtype
    decay1, decay2, epsilon, rate = np.array([0.9, 0.99, 1e-8, rate], dtype)
    count = pytensor.shared(np.ones((), dtype), "count")
    step_size = rate * pt.sqrt(1 - decay2**count) / (1 - decay1**count)
    updates, moments = {count: count + 1}, []
    for param, g in zip(params, grads, strict=True):
        shape = param.type.shape
        mean, square = (
            pytensor.shared(np.zeros(shape, dtype), f"{param.name}_{name}", shape=shape)
            for name in ("mean", "square")
        )
        updates[mean] = decay1 * mean + (1 - decay1) * g
        updates[square] = decay2 * square + (1 - decay2) * g**2
        updates[param] = param - step_size * updates[mean] / (pt.sqrt(updates[square]) + epsilon)
        moments += [mean, square]
    return updates, moments


def training_graph(model, rate):
    """Return the inputs, the cost, the updates and Adam's moments of a serial training step."""
    inputs = [
        pt.tensor(name, dtype="int64", shape=(None, model.length)) for name in ("tokens", "targets")
    ]
    cost = model.cost(*inputs)
    updates, moments = adam(model.params, clip(pytensor.grad(cost, model.params), 1), rate)
    if model.dropout:
        updates[model.rng] = model.next_rng
    return inputs, cost, updates, moments


def choose_sharding(way, model, inputs, moments):
    """Return the mesh and what to split. This is all that the program says about parallelism."""
    worker = Worker()
    if way == "data":
        return None, dict.fromkeys(inputs, 0)
    if way == "zero":
        return None, dict.fromkeys([*inputs, *moments], 0)
    if way == "fsdp":
        return None, dict.fromkeys([*inputs, *moments, *model.params], 0)

    # As in Megatron-LM, each branch's first product is split by columns and its second by rows.
    replicas = 2 if way == "data+tensor" else 1
    mesh = worker.mesh(data=replicas, model=worker.global_size // replicas)
    shard = dict.fromkeys(inputs, ("data", None))
    for block in model.blocks:
        shard |= {block[name]: (None, "model") for name in ("query", "key", "value", "up")}
        shard |= {block[name]: ("model", None) for name in ("mix", "down")}
    return mesh, shard


def load_text():
    """Return the manual as a token for each character, and the number of different ones."""
    text = "\n".join(topics.values()).encode("ascii", "ignore")
    alphabet, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    return tokens, len(alphabet)


def batches(text, size, length, count):
    """All ranks draw the same batches, and each reads its own rows."""
    rng = np.random.default_rng(2)
    for _ in range(count):
        rows = text[rng.integers(len(text) - length, size=(size, 1)) + np.arange(length + 1)]
        yield rows[:, :-1], rows[:, 1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parallel", choices=WAYS, default="data")
    parser.add_argument("--explain", action="store_true", help="print the plan, and do not train")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=64, help="characters in a sequence")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--rate", type=float, default=0.003)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    args = parser.parse_args()
    worker = Worker()
    if worker.device.startswith("cuda"):  # PyTensor reaches a GPU through JAX.
        pytensor.config.mode = "JAX"
    if args.width % args.heads:
        parser.error("--width must be a multiple of --heads")
    if args.parallel == "data+tensor" and worker.global_size % 2:
        parser.error(f"data+tensor needs an even number of ranks, not {worker.global_size}")

    text, vocabulary = load_text()
    sizes = args.length, args.width, args.heads, args.layers
    model = Transformer(vocabulary, *sizes, args.dropout, args.dtype)
    inputs, cost, updates, moments = training_graph(model, args.rate)
    mesh, shard = choose_sharding(args.parallel, model, inputs, moments)
    step = sharding.function(inputs, cost, updates=updates, mesh=mesh, shard=shard)
    if args.explain:
        sharding.explain(step)
        return

    losses = []
    for number, batch in enumerate(batches(text, args.batch, args.length, args.steps), 1):
        losses.append(step(*batch))
        if worker.global_rank == 0 and (number % 20 == 0 or number == args.steps):
            print(f"step {number:5}  loss {np.mean(losses[-20:]):.6f}", flush=True)


if __name__ == "__main__":
    main()
