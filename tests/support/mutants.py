"""The random programs with their exchanges placed, and then one mark removed or misplaced."""

import numpy as np
import pytensor
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

import platoon_ops as po
import programs
import replica_warnings
from channel import PlatoonError, Worker
from linkers import PLAIN
from platoon_ops import sharding
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.schedule.graphs import (
    communicates,
    exchanges_in,
    open_graph,
    rebuild,
    remake_scan,
)


def changed(outputs, change):
    """Copy a graph and its scans. ``change`` may give an exchange new results."""

    def visit(node, inputs):
        if isinstance(node.op, Scan) and communicates(node.op):
            step_inputs, step_outputs = open_graph(node.op)
            loop = remake_scan(node.op, step_inputs, changed(step_outputs, change), node.op.info)
            return loop.make_node(*inputs).outputs
        return change(node.op, inputs) if isinstance(node.op, ExchangeOp) else None

    return rebuild(outputs, visit=visit)


def mutate(cost, floats, rng):
    """Return the cost with one slip, and what that is. All ranks make the same one."""

    def choice(items):
        return items[rng.integers(len(items))]

    found = {op for node in toposort([cost]) for op in exchanges_in(node.op)}
    ops = sorted(found, key=lambda op: op.sequence.key)
    marks = [op for op in ops if op.replicated or isinstance(op, po.Replicate)]
    if not marks:
        return None, None
    victim, place, is_moved = choice(marks), None, rng.random() < 0.5
    entry = rng.integers(victim.count)
    if is_moved and victim.replicated:
        others = [op for op in ops if isinstance(op, po.AllReduce | po.AllGather)]
        place = choice([op for op in others if not op.replicated] or [None])
    elif is_moved:
        place = choice([cost, *floats, *(op for op in ops if op != victim)])
    side = choice(["input", "result"])
    again = po.Replicate.of(victim.exchange).build

    def change(op, inputs):
        if op == victim and op.replicated:
            return op.changed(replicated=False).make_node(*inputs).outputs
        if op == victim:
            results = op.make_node(*inputs).outputs
            return [*results[:entry], inputs[entry], *results[entry + 1 :]]
        if op != place:
            return None
        if victim.replicated:
            return op.changed(replicated=True).make_node(*inputs).outputs
        if side == "input":
            return op.make_node(again(inputs[0]), *inputs[1:]).outputs
        first, *rest = op.make_node(*inputs).outputs
        return [again(first), *rest]

    (mutant,) = changed([cost], change)
    if place is cost:
        mutant = again(mutant)
    elif any(place is x for x in floats):
        (mutant,) = rebuild([mutant], {place: again(place)})
    return mutant, f"{victim} {'removed' if place is None else f'moved to {place} ({side})'}"


def outcome(cost, inputs, floats, values, expected):
    """One of "warned", "refused", "right" and "wrong", the same on all ranks."""
    with replica_warnings.collected() as texts:
        try:
            gradients = pytensor.grad(cost, floats, disconnected_inputs="ignore")
            f = pytensor.function(inputs, [cost, *gradients], mode=PLAIN)
            pairs = zip(f(*values), expected, strict=True)
            is_wrong = not all(np.allclose(got, wanted, 1e-8, 1e-9) for got, wanted in pairs)
            is_refused = False
        except PlatoonError:
            is_wrong, is_refused = False, True
    flags = Worker().all_reduce(np.array([bool(texts), is_refused, is_wrong, True]), "max")
    return ("warned", "refused", "wrong", "right")[flags.argmax()]


def check(seed):
    """Return what became of a program's mutant, or None if the program has no mark."""
    program = programs.Program(seed)
    inputs, floats, (_, cost, *gradients) = programs.serial_results(program)
    mesh, shard = programs.random_shardings(program, cost)
    placed = sharding.partition(cost, shard, mesh=mesh)
    mutant, slip = mutate(placed, floats, program.rng)
    if mutant is None:
        return None
    values = [program.values[x] for x in inputs]
    expected = pytensor.function(inputs, [cost, *gradients], mode=PLAIN)(*values)
    correct = outcome(placed, inputs, floats, values, expected)
    assert correct == "right", f"seed {seed}, {program.steps}: the correct form was {correct}"
    result = outcome(mutant, inputs, floats, values, expected)
    assert result != "wrong", f"seed {seed}, {program.steps}: wrong in silence with {slip}"
    return result
