"""Seeded random serial programs with random shardings, to be checked against the serial results."""

import numpy as np
import pytensor
import pytensor.tensor as pt

from channel import Worker
from linkers import PLAIN
from platoon_ops import sharding

MESHES = {4: [(2, 2)], 6: [(2, 3), (3, 2)], 2: [(1, 2)], 8: [(2, 2, 2)]}


class Program:
    """Each tensor is kept with its shape, which its type may or may not have."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.values = {}
        self.shared = []
        self.tensors = []
        self.steps = []
        self.tensors.append(self.leaf(self.lengths(self.integer(1, 3))))
        operations = [name for name in dir(self) if name.startswith("op_")]
        while len(self.steps) < 1 + seed % 7:
            name = self.choice(operations)
            x, shape = self.tensors[-1] if self.chance(0.7) else self.choice(self.tensors)
            if (result := getattr(self, name)(x, shape)) is not None:
                self.steps.append(name)
                self.tensors.append((result[0], tuple(result[1])))

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return self.rng.random() < probability

    def choice(self, items):
        return items[self.integer(0, len(items) - 1)]

    def lengths(self, count):
        return tuple(self.choice([1, 2, 3, 4, 5, 6, 7, 12]) for _ in range(count))

    def leaf(self, shape):
        value = self.rng.normal(size=shape)
        name = f"x{len(self.values)}"
        static = [n if self.chance(0.3) else None for n in shape]
        if self.chance(0.25):
            x = pytensor.shared(value.copy(), name, shape=static)
            self.shared.append(x)
        else:
            x = pt.tensor(name, shape=static)
        self.values[x] = value
        return x, shape

    def operand(self, shape):
        known = [x for x, other in self.tensors if other == tuple(shape)]
        return self.choice(known) if known and self.chance(0.5) else self.leaf(tuple(shape))[0]

    def indices(self, length, shape):
        x = pt.tensor(f"i{len(self.values)}", dtype="int64", shape=(None,) * len(shape))
        self.values[x] = self.rng.integers(-length, length, shape)
        return x

    def axis(self, shape):
        return self.integer(0, len(shape) - 1)

    def axes(self, shape):
        return tuple(k for k in range(len(shape)) if self.chance(0.5))

    def index(self, shape):
        def part(n):
            if self.chance(0.2):
                return self.integer(-n, n - 1)
            bounds = [None if self.chance(0.4) else self.integer(-n - 1, n + 1) for _ in range(2)]
            return slice(*bounds, self.choice([None, None, None, 2, 3, -1]))

        index = tuple(map(part, shape))
        return index, np.empty(shape)[index].shape

    # Each operation returns a tensor and its shape, or None if it does not apply. Sums of squares
    # are bounded, since several in a row would reach 1e10, whose sine is mostly rounding.

    def op_unary(self, x, shape):
        return self.choice([pt.tanh, pt.neg, pt.sin, lambda y: y * 0.5, lambda y: y / 3])(x), shape

    def op_binary(self, x, shape):
        y = self.operand(shape[self.integer(0, len(shape)) :])
        return self.choice([pt.add, pt.sub, pt.mul])(x, y), shape

    def op_transpose(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        return x.transpose(order), [shape[k] for k in order]

    def op_reduce(self, x, shape):
        axes, keeps = self.axes(shape), self.chance(0.4)
        function = self.choice([pt.sum, pt.sum, pt.mean, pt.max, pt.min, pt.prod, pt.logsumexp])
        if axes:
            return function(x, axes, keepdims=keeps), np.empty(shape).sum(
                axes, keepdims=keeps
            ).shape

    def op_centre(self, x, shape):
        if shape:
            return x - x.mean(self.axis(shape), keepdims=True), shape

    def op_argmax(self, x, shape):
        if shape:
            axis = self.choice([None, self.axis(shape)])
            return x + pt.argmax(pt.round(x), axis, keepdims=True).astype("float64"), shape

    def op_softmax(self, x, shape):
        if shape:
            function = self.choice([pt.special.softmax, pt.special.log_softmax])
            return function(x, axis=self.axis(shape)), shape

    def op_cumsum(self, x, shape):
        if shape:
            return pt.cumsum(x, self.axis(shape)), shape

    def op_dot(self, x, shape):
        if shape:
            other = (shape[-1], *self.lengths(self.integer(0, 1)))
            return self.choice([pt.dot, pt.matmul])(x, self.operand(other)), shape[:-1] + other[1:]

    def op_gram(self, x, shape):
        if len(shape) >= 2:
            return pt.tanh(x @ x.mT), (*shape[:-1], shape[-2])

    def op_solve(self, x, shape):
        if len(shape) == 3:
            bounded = pt.tanh(x)  # Large entries would make the system ill-conditioned.
            square = bounded @ bounded.mT + pt.eye(x.shape[1])
            return pt.linalg.solve(square, x), shape

    def op_reshape(self, x, shape):
        rest, new = int(np.prod(shape)), []
        for _ in range(self.integer(0, 2)):
            new.append(self.choice([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= new[-1]
        return x.reshape([*new, self.choice([rest, -1])]), [*new, rest]

    def op_join_axes(self, x, shape):
        if len(shape) == 3:
            return x.reshape((-1, x.shape[2])), (shape[0] * shape[1], shape[2])

    def op_slice(self, x, shape):
        index, result = self.index(shape)
        if shape and 0 not in result:
            return x[index], result

    def op_write(self, x, shape):
        index, part = self.index(shape)
        if shape:
            y = self.operand(part[self.integer(0, len(part)) :] if 0 not in part else ())
            return self.choice([pt.set_subtensor, pt.inc_subtensor])(x[index], y), shape

    def op_stencil(self, x, shape):
        if shape and shape[0] > 2:
            return x[1:-1].inc(0.2 * (x[2:] + x[:-2] - 2 * x[1:-1])), shape

    def op_roll(self, x, shape):
        if shape:
            return x + pt.roll(x, self.integer(-2, 2), self.axis(shape)), shape

    def op_join(self, x, shape):
        if shape:
            axis, other = self.axis(shape), list(shape)
            other[axis] = self.integer(1, 4)
            total = [*shape[:axis], shape[axis] + other[axis], *shape[axis + 1 :]]
            return pt.concatenate([x, self.operand(other)], axis), total

    def op_stack(self, x, shape):
        if len(shape) < 3:
            return pt.stack([x, pt.sin(x)]), (2, *shape)

    def op_take(self, x, shape):
        if 0 < len(shape) < 4:
            axis, picked = self.axis(shape), self.lengths(self.integer(1, 2))
            index = (*[slice(None)] * axis, self.indices(shape[axis], picked))
            return x[index], shape[:axis] + picked + shape[axis + 1 :]

    def op_pick(self, x, shape):
        if len(shape) >= 2:
            count = shape[0] if self.chance(0.8) else self.integer(1, shape[0])
            labels = self.indices(shape[1], (count,))
            return x[pt.arange(labels.shape[0]), labels], (count, *shape[2:])

    def op_put(self, x, shape):
        if shape:
            count, depth = self.integer(1, 5), self.integer(1, len(shape))
            index = tuple(self.indices(n, (count,)) for n in shape[:depth])
            y = self.operand((count, *shape[depth:]))
            return self.choice([pt.set_subtensor, pt.inc_subtensor])(x[index], y), shape

    def op_mask(self, x, shape):
        if shape:
            mask = x > 0 if self.chance(0.5) else self.operand(shape[:1]) > 0
            return x + (pt.tanh(x[mask]) ** 2).sum(), shape

    def op_range(self, x, shape):
        if shape:
            return x * pt.arange(x.shape[-1]) / x.size + pt.ones(x.shape), shape

    def op_without_rule(self, x, shape):
        if len(shape) == 2:
            return pt.diagonal(x), (min(shape),)

    def op_ifelse(self, x, shape):
        return pytensor.ifelse(x.sum() > 0.123, 2 * x, pt.sin(x)), shape

    def op_recurrence(self, x, shape):
        if len(shape) >= 2:
            w = self.operand((shape[-1], shape[-1]))
            states = pytensor.scan(
                lambda row, h: pt.tanh(row + h @ w),
                sequences=[x],
                outputs_info=[pt.zeros_like(x[0] + x[0] @ w)],  # It has the step's static shape.
                return_updates=False,
            )
            return (states, shape) if self.chance(0.5) else (states[-1], shape[1:])

    def op_time_loop(self, x, shape):
        if shape and shape[0] > 2:
            rate = self.operand(())

            def step(u):
                new = u[1:-1].inc(0.1 * pt.tanh(rate) * (u[2:] + u[:-2] - 2 * u[1:-1]))
                return new, (pt.tanh(new) ** 2).sum()

            states, energy = pytensor.scan(
                step, outputs_info=[x, None], n_steps=3, return_updates=False
            )
            return states[-1] + energy.mean(), shape

    # Shardings

    def mesh(self):
        shapes = MESHES.get(Worker().global_size, [])
        if not shapes or self.chance(0.3):
            return None
        return Worker().mesh(**dict(zip("abc", self.choice(shapes), strict=False)))

    def spec(self, x, mesh):
        if mesh is None or self.chance(0.2):
            return self.integer(0, x.ndim - 1)
        places = {name: self.integer(-1, x.ndim - 1) for name in mesh}
        return tuple(tuple(name for name in mesh if places[name] == axis) for axis in range(x.ndim))

    def local_block(self, value, axis):
        """This rank's block, of a random length that may be zero."""
        edges = np.sort(self.rng.integers(0, value.shape[axis] + 1, Worker().global_size - 1))
        return np.split(value, edges, axis)[Worker().global_rank]


def serial_results(program):
    """The inputs, the variables to differentiate by, and the result, the cost and its gradients."""
    result = program.tensors[-1][0]
    cost = pt.sin(result + 1).sum() + sum((x**2).sum() for x, _ in program.tensors[:2]) / 7
    used = set(pytensor.graph.ancestors([cost]))
    inputs = [x for x in program.values if x in used and x not in program.shared]
    floats = [x for x in program.values if x in used and x.dtype == "float64"]
    outputs = [result, cost, *pytensor.grad(cost, floats, disconnected_inputs="ignore")]
    return inputs, floats, outputs


def random_shardings(program, cost):
    used = set(pytensor.graph.ancestors([cost]))
    mesh = program.mesh()
    leaves = [x for x in program.values if x in used and x.ndim]
    shard = {x: program.spec(x, mesh) for x in leaves if x is leaves[0] or program.chance(0.4)}
    shard |= {
        x: program.spec(x, mesh)
        for x, _ in program.tensors
        if x in used and x.ndim and program.chance(0.15)
    }
    return mesh, shard


def check(seed, mode=PLAIN):
    """A program's values and gradients are the serial ones, by ``function`` or by ``partition``."""
    program = Program(seed)
    inputs, floats, outputs = serial_results(program)
    result, cost = outputs[:2]
    values = [program.values[x] for x in inputs]
    expected = pytensor.function(inputs, outputs, mode=PLAIN)(*values)

    mesh, shard = random_shardings(program, cost)
    local = []
    for index, x in enumerate(inputs):
        axis = shard.get(x)
        if isinstance(axis, int) and x.type.shape[axis] is None and program.chance(0.3):
            local.append(x)
            values[index] = program.local_block(values[index], axis)

    if seed % 3 == 0 and not local and mode != "JAX":
        new_result, new_cost = sharding.partition([result, cost], shard, mesh=mesh)
        f = pytensor.function(
            inputs,
            [new_result, new_cost, *pytensor.grad(new_cost, floats, disconnected_inputs="ignore")],
            mode=mode,
        )
    else:
        expected_shared = {
            x: program.values[x] - 0.1 * expected[2 + floats.index(x)]
            for x in program.shared
            if x in floats
        }
        updates = {x: x - 0.1 * outputs[2 + floats.index(x)] for x in expected_shared}
        outputs = [x.copy() if x in local else x for x in outputs]
        f = sharding.function(
            inputs, outputs, updates=updates, shard=shard, mesh=mesh, local=local, mode=mode
        )
    actual = f(*values)
    if seed % 3 or local or mode == "JAX":
        actual += map(sharding.get_value, expected_shared)
        expected += expected_shared.values()
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            got, wanted, rtol=1e-8, atol=1e-9, strict=True, err_msg=f"seed {seed}: {program.steps}"
        )
