"""The first rewrite of every compilation, which threads one token through all exchanges.

A *token* is an integer that each exchange takes from the one before it and hands to the next. Two
independent exchanges, on the left, become the chain on the right::

                            t0 = Begin()
    a = all_reduce(x)       a, t1 = all_reduce(x, t0, position=0)
    b = broadcast(y)        b, t2 = broadcast(y, t1, position=1)
    return a, b             return after(a, t2), b

Each exchange now depends on the one before, and an output depends on the last. So no later rewrite
can reorder, merge, constant-fold, hoist or drop one, and no linker can skip one.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.basic import JITLinker
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise

from channel import PlatoonError
from channel.extend import Exchange, Kind, Phase, Program, Purpose, members
from platoon_ops._compat.pytensor import FatalRewriteError
from platoon_ops.ops.base import TOKEN, ExchangeOp, Step
from platoon_ops.ops.consume import Consume, after
from platoon_ops.ops.group_size import ForWorldSize
from platoon_ops.ops.markers import Barrier
from platoon_ops.ops.messages import SendRecv
from platoon_ops.ops.perform_op import PerformOp
from platoon_ops.ops.sequence import SequenceKey
from platoon_ops.schedule.graphs import (
    communicates,
    copy_node,
    inner_nodes,
    nodes_within,
    open_graph,
    rebuild,
    remake_scan,
)
from platoon_ops.schedule.order import merge_copies, program_order
from platoon_ops.schedule.recompile import keep_original


class Begin(PerformOp):
    """Makes a function's first token. In native code, that is the address of its call sites."""

    __props__ = ("program",)

    def __init__(self, program: Program) -> None:
        self.program = program
        self.lines: list[str] = []  #: What ``print_schedule`` prints.

    def make_node(self) -> Apply:
        return Apply(self, [], [TOKEN()])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        storage[0][0] = np.int64(0)

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [()]

    def __str__(self) -> str:
        return "BeginExchanges"


def inline_op_from_graphs(outputs: list[Variable]) -> list[Variable]:
    """Replace each OpFromGraph that holds exchanges by its inner graph, at any depth."""

    def inline(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        if isinstance(node.op, OpFromGraph) and communicates(node.op):
            return inline_op_from_graphs(open_graph(node.op, inputs)[1])
        return None

    return rebuild(outputs, visit=inline)


def _has_placeholder(nodes: Iterable[Apply]) -> bool:
    return any(isinstance(node.op, ForWorldSize) for node in nodes)


def _write_out_placeholders(outputs: list[Variable]) -> list[Variable]:
    """Replace each ForWorldSize by its graph. A scan with exchanges gets its own turn later."""

    def write_out(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        op = node.op
        if isinstance(op, ForWorldSize):
            stand_ins, output = op.written_out(inputs)
            return rebuild([output], dict(zip(stand_ins, inputs, strict=True)))
        if isinstance(op, Scan) and not communicates(op) and _has_placeholder(inner_nodes(op)):
            inner_inputs, inner_outputs = open_graph(op)
            loop = remake_scan(op, inner_inputs, _write_out_placeholders(inner_outputs), op.info)
            return loop.make_node(*inputs).outputs
        return None

    return rebuild(outputs, visit=write_out)


class _Threader:
    """Rebuilds one function's graph, and those of its loops, around a token.

    ``token`` is always the latest token, and ``exchanges`` lists those scheduled so far, by
    position.
    """

    def __init__(self) -> None:
        self.begin = Begin(Program())
        self.token: Variable = self.begin()
        self.exchanges: list[Exchange] = []
        self._ops: list[ExchangeOp] = []
        self._depth = 0

    def thread(self, outputs: list[Variable]) -> list[Variable]:
        """Rebuild a graph with its exchanges chained to the token, and return its new outputs.

        A non-blocking exchange becomes two nodes. Its wait is deferred until another exchange, or
        an output, needs its result::

            h = start_all_reduce(x)     t1 = all_reduce{start}(x, t0)
            a = wait(h) + 1             b, t2 = broadcast(y, t1)
            b = broadcast(y)            s, t3 = all_reduce{wait}(x, t2)
            return a, b                 return s + 1, b
        """
        outputs = _write_out_placeholders(merge_copies(inline_op_from_graphs(outputs)))
        new: dict[Variable, Variable] = {}
        # Nodes that are rebuilt only once a result is needed: the waits of non-blocking exchanges,
        # each with its step, and all local nodes, with None.
        deferred: dict[Apply, Step | None] = {}

        def resolve(variables: Sequence[Variable]) -> list[Variable]:
            """Rebuild the deferred nodes that these variables need, and return the new ones."""
            stack = [x.owner for x in variables if x.owner in deferred]
            while stack:
                node = stack[-1]
                needs = [x.owner for x in node.inputs if x.owner in deferred]
                if node not in deferred:
                    stack.pop()
                elif needs:
                    stack += needs
                else:
                    step = deferred.pop(node)
                    inputs = [new.get(x, x) for x in node.inputs]
                    if step is None:
                        results = _local(node, inputs)
                    else:
                        results = self._emit(node.op, inputs, step)
                    new.update(zip(node.outputs, results, strict=True))
            return [new.get(x, x) for x in variables]

        order = program_order(outputs)
        used = {*outputs, *(x for node in order for x in node.inputs)}
        for node in order:
            if not communicates(node.op):
                deferred[node] = None
                continue
            inputs = resolve(node.inputs)
            if not isinstance(node.op, ExchangeOp):
                if isinstance(node.op, Scan):
                    results = self._loop(node, inputs, used)
                else:
                    results = self._opaque(node, inputs)
                new.update(zip(node.outputs, results, strict=True))
            elif node.op.exchange.started:
                step = self._place(node.op)
                self._emit(node.op, inputs, replace(step, phase=Phase.START))
                deferred[node] = replace(step, phase=Phase.WAIT)
            else:
                results = self._emit(node.op, inputs, self._place(node.op))
                new.update(zip(node.outputs, results, strict=True))
        return resolve(outputs)

    def _place(self, op: ExchangeOp) -> Step:
        """Give an exchange the next position in the function."""
        self.exchanges.append(op.exchange)
        self._ops.append(op)
        return Step(self.begin.program, len(self.exchanges) - 1)

    def _note(self, text: str) -> None:
        """Add a line to the printed schedule, indented by the depth of loops."""
        self.begin.lines.append("  " * self._depth + text)

    def _emit(self, op: ExchangeOp, inputs: list[Variable], step: Step) -> list[Variable]:
        """Apply an exchange to the current token, and return what replaces its old outputs."""
        arrays = inputs[: op.count]
        position = ps.constant(step.position, dtype="int64")
        node = op.changed(step=step).make_node(*inputs, self.token, position)
        *results, self.token = node.outputs
        types = ", ".join(f"{x.dtype} {x.type.shape}".replace("None", "?") for x in arrays)
        group = f" among ranks {list(op.exchange.ranks)}" if op.exchange.ranks else ""
        if step.phase == Phase.WAIT:
            self._note(f"wait for {op.exchange}")
        elif op.kind == Kind.BARRIER:
            self._note(f"{op.exchange}{group}")
        else:
            self._note(f"{op.exchange}{group}: {types}")
        if op.kind == Kind.BARRIER:
            return [after(x, self.token) for x in arrays]
        return [*arrays, *results] if op.passes_through else results

    def _opaque(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        """Put a whole node between two tokens, because the token cannot pass through its inside.

        An op such as ``minimize`` compiles a function of its own, which gets its own schedule.
        """
        self._note(f"the exchanges of {node.op}")
        inputs[0] = after(inputs[0], self.token)
        if isinstance(loop := getattr(node.op, "core_op", None), Scan):
            # PyTensor 3.0 rewrites a batched scan's own graph, which is the user's.
            copied = remake_scan(loop, *open_graph(loop), loop.info)
            results = Blockwise(copied, signature=node.op.signature).make_node(*inputs).outputs
        else:
            results = copy_node(node, inputs)
        self.token = after(self.token, results[0])
        return results

    def _loop(self, node: Apply, outer: list[Variable], used: set[Variable]) -> list[Variable]:
        """Carry the token through a scan as one more recurrent state.

        ``outer`` holds the node's new inputs, and ``used`` all variables that the function reads.
        """
        op, info = node.op, node.op.info
        inputs, outputs = open_graph(op)
        entering = self.token
        first = len(self._ops)
        self.token = TOKEN()
        inputs.insert(len(inputs) - info.n_non_seqs, self.token)
        self._note("each step of a scan:")
        self._depth += 1
        outputs = self.thread(outputs)
        self._depth -= 1
        # ``prepare_scan`` records every message for a backward pass. Records that nothing reads
        # become zeros, so that those messages may change their shape from step to step.
        records = zip(
            op.inner_nitsot_outs(range(len(outputs))),
            op.outer_nitsot_outs(node.outputs),
            strict=True,
        )
        for index, record in records:
            if record not in used:
                shape = [length or 0 for length in outputs[index].type.shape]
                outputs[index] = pt.zeros(shape, record.dtype)
        outputs.insert(len(outputs) - info.as_while, self.token)
        if op.mode is not None and isinstance(get_mode(op.mode).linker, JITLinker):
            # Each linker has its own kind of token, so the loop must follow the function's.
            op = copy.copy(op)
            op.mode = None
        loop = remake_scan(
            op, inputs, outputs, replace(info, n_untraced_sit_sot=info.n_untraced_sit_sot + 1)
        )
        outer.insert(op.nit_sot_arg_offset, entering)
        *results, self.token = loop.make_node(*outer).outputs
        for check in _length_checks(self._ops[first:]):
            self._emit(check, [pt.zeros((0,), "int8")], self._place(check))
        return results


def _local(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Rebuild a local node. A scaffold ``Consume`` is dropped, as the token now does its job."""
    if isinstance(node.op, Consume) and node.op.scaffold:
        return [inputs[0]]
    return copy_node(node, inputs)


def _length_checks(ops: list[ExchangeOp]) -> list[ExchangeOp]:
    """Return the exchanges to run after a scan, which check that all ranks took as many steps.

    They are a barrier for each group that had a collective in the loop, and an empty copy of each
    ``sendrecv``. A rank that is still looping meets one of these with an exchange of its own, and
    both ranks raise an error instead of hanging.
    """
    end_of_scan: dict[str, Any] = {"purpose": Purpose.END_OF_SCAN, "label": "the end of a scan"}
    shifts: list[ExchangeOp] = []
    barriers: dict[tuple[int, ...], ExchangeOp] = {}
    for op in ops:
        old = op.exchange
        if isinstance(op, SendRecv):
            shifts.append(SendRecv.of(replace(old, name=None, **end_of_scan)))
        elif op.kind not in (Kind.MESSAGE, Kind.REPLICATE):
            exchange = Exchange(Kind.BARRIER, ranks=old.ranks, where=old.where, **end_of_scan)
            barriers.setdefault(members(old), Barrier.of(exchange))
    checks = [*barriers.values(), *shifts]
    return [op.changed(count=1, sequence=SequenceKey((), 0)) for op in checks]


class ScheduleError(PlatoonError, FatalRewriteError):
    """An error that stops the compilation, which must not go on with unordered exchanges."""


class ThreadTokens(GraphRewriter):
    """The rewrite that chains a function's exchanges. Any failure in it stops the compilation."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if not any(communicates(node.op) for node in fgraph.apply_nodes):
            return
        try:
            self._thread(fgraph)
        except PlatoonError as error:
            raise ScheduleError(*error.args) from None
        except Exception as error:
            raise ScheduleError(f"The exchanges could not be put in order: {error}") from error

    def _thread(self, fgraph: FunctionGraph) -> None:
        keep_original(fgraph, for_this_rank=_has_placeholder(nodes_within(fgraph)))
        # This tells apart functions that have the same exchanges but different local work.
        types = [str(x.type) for x in (*fgraph.inputs, *fgraph.outputs)]
        fingerprint = len(fgraph.apply_nodes), types
        threader = _Threader()
        outputs = threader.thread(list(fgraph.outputs))
        threader.begin.program.define(threader.exchanges, fingerprint)
        outputs[0] = after(outputs[0], threader.token)
        for index, output in enumerate(outputs):
            client = fgraph.get_output_client(index)
            output = fgraph.outputs[index].type.filter_variable(output)
            fgraph.change_node_input(*client, output, reason="platoon_thread_tokens")
