"""The base class of all Ops that communicate, with their shapes, derivatives and batching.

An *exchange* is a collective or a point-to-point message. Its Op goes through three stages:

1. The user makes it, as in ``AllReduce("sum")``. It has only its ``exchange``, which describes the
communication.
2. Applying it to tensors makes a copy with a ``sequence`` key, which says where in the program the
exchange stands. See :mod:`platoon_ops.ops.sequence`.
3. Compiling makes another copy with a ``step``, which is its position in the compiled function. See
:mod:`platoon_ops.schedule.tokens`.
"""

import copy
import inspect
import traceback
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor import config
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import Assert
from pytensor.tensor.type import DenseTensorType

from channel.extend import (
    CallSite,
    Exchange,
    Kind,
    Phase,
    Program,
    is_list,
    rank_and_size,
    renamed_attributes,
    result_shape,
    run_collective,
    source_line,
)
from platoon_ops._compat.pytensor import register_vectorize
from platoon_ops.ops.consume import connected, tie
from platoon_ops.ops.perform_op import PerformOp, is_float
from platoon_ops.ops.sequence import SequenceKey, derived, new_sequence_key, sequence_scope, tick
from platoon_ops.ops.shape_arithmetic import Symbols, static_result_shape
from platoon_ops.ops.shapes import GroupInfo

TOKEN = ps.int64

#: For each op with a sequence key, the node in which it was first applied. ``scan`` copies the
#: nodes that its step function refers to, and this is how the user's own node is found again.
ORIGINALS: "weakref.WeakValueDictionary[Any, Apply]" = weakref.WeakValueDictionary()

#: The Op class for each kind of exchange. Derivatives look up their adjoint's class here.
_CLASSES: dict[Kind, type["ExchangeOp"]] = {}

#: The packages whose graphs hold the blocks of the rank that builds them.
_PLANNERS = ("platoon_ops.parallel", "platoon_ops.pymc", "platoon_ops.sharding")


def _is_being_planned() -> bool:
    """Whether one of those is building the exchange, with no code of the user's in between."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_PLANNERS):
            return True
        if not module.startswith(("platoon_ops.", "pytensor.")):
            break
    return False


@dataclass(frozen=True)
class Step:
    """An exchange's position in a compiled function, and which phase of it a node performs."""

    program: Program
    position: int
    phase: Phase = Phase.WHOLE

    @property
    def site(self) -> CallSite:
        return self.program.sites[self.position]


class ExchangeOp(PerformOp):
    """An Op that exchanges a list of arrays with other ranks.

    A node has these inputs and outputs. Those in brackets are added during compilation::

        inputs:   array_1 ... array_count, aux inputs ..., [token, position]
        outputs:  result_1 ... result_count, extra outputs ..., [token]

    *Aux inputs* are integer tensors that say how the arrays travel. A collective with uneven blocks
    has one for each array, with the number of rows in each rank's block. The derivative of a
    message has the route that the message took.

    To add a linear collective, write a subclass that lists its ``kinds`` and sets ``exchange`` in
    its constructor. Its shapes, derivatives and back ends then follow from the table of
    collectives.
    """

    __props__: tuple[str, ...]
    __props__ = ("exchange", "replicated", "inplace", "count", "sequence", "step", "destroys")

    kinds: ClassVar[tuple[Kind, ...]]  #: The rows of the table of collectives that it serves.
    can_destroy: ClassVar[bool] = False  #: Whether it can write a result over its input.
    passes_through: ClassVar[bool] = False  #: Whether its results are its inputs, unchanged.

    exchange: Exchange
    replicated = False  #: Whether the result is one value that counts once in the objective.
    inplace = False  #: The user's hint. Only ``destroys`` decides what is overwritten.
    count = 0  #: The number of arrays. It is 0 until the op is applied.
    sequence: SequenceKey | None = None  #: Set when the op is applied.
    step: Step | None = None  #: Set when a function is compiled.
    destroys: tuple[int, ...] = ()  #: The indices of the arrays that their results overwrite.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _CLASSES.update(dict.fromkeys(vars(cls).get("kinds", ()), cls))

    @property
    def kind(self) -> Kind:
        return self.exchange.kind

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(renamed_attributes(state, stamp="sequence"))

    @classmethod
    def of(cls, exchange: Exchange, **props: Any) -> Self:
        """Make an op from a finished description, without the constructor and its checks."""
        op = cls.__new__(cls)
        op.__dict__.update(props, exchange=exchange)
        return op

    def changed(self, **props: Any) -> Self:
        """Return a copy of this op with some attributes replaced."""
        op = copy.copy(self)
        op.__dict__.update(props)
        return op

    def __str__(self) -> str:
        notes = [self.exchange.label] if self.exchange.label else self.exchange.arguments
        if self.exchange.derivative_order % 2:
            notes.append("backward")
        if self.replicated:
            notes.append("replicated")
        if self.step is not None and self.step.phase != Phase.WHOLE:
            notes.append(self.step.phase.name.lower())
        if self.destroys:
            notes.append("inplace")
        return type(self).__name__ + (f"{{{', '.join(notes)}}}" if notes else "")

    __repr__ = __str__

    # Building

    @property
    def result_count(self) -> int:
        """How many arrays a node returns.

        In a compiled function, the start of a non-blocking exchange returns none. Nor does an op
        that passes its inputs through, because the schedule connects their users to the inputs
        directly.
        """
        if self.step is not None and (self.passes_through or self.step.phase == Phase.START):
            return 0
        return self.count

    @property
    def view_map(self) -> dict[int, list[int]]:
        return {i: [i] for i in range(self.result_count)} if self.passes_through else {}

    @property
    def destroy_map(self) -> dict[int, list[int]]:
        return {index: [index] for index in self.destroys}

    def split_inputs(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Split a node's inputs into arrays and aux inputs, without the token and position."""
        if self.step is not None:
            inputs = inputs[:-2]
        return list(inputs[: self.count]), list(inputs[self.count :])

    def make_node(self, *inputs: Any) -> Apply:
        op = self
        if op.sequence is None:
            op = op._with_sequence_key(len(inputs))
        arrays, aux_inputs = op.split_inputs(inputs)
        arrays = [pt.as_tensor_variable(x) for x in arrays]
        if not all(isinstance(x.type, DenseTensorType) for x in arrays):
            raise TypeError(f"{op.exchange}: only dense tensors can travel.")
        arrays = [x.astype(op.exchange.result_dtype(x.dtype)) for x in arrays]
        op.exchange.check_rows(x.ndim for x in arrays)
        outputs = [
            pt.tensor(dtype=x.dtype, shape=op.static_shape(x.type.shape, bool(aux_inputs)))
            for x in arrays[: op.result_count]
        ]
        outputs += op.extra_outputs()
        if op.step is not None:
            outputs.append(TOKEN())
        token_and_position = inputs[len(arrays) + len(aux_inputs) :]
        node = Apply(op, [*arrays, *aux_inputs, *token_and_position], outputs)
        if op is not self:
            ORIGINALS[op] = node
        return node

    def _with_sequence_key(self, input_count: int) -> Self:
        """Copy this op for one application, since each application is an exchange of its own."""
        sequence = new_sequence_key()
        if sequence.where:  # It is non-blocking, and errors name the line of its start.
            where = sequence.where
        elif self.count:  # It comes from ``apply``, and its exchange has the right line already.
            where = self.exchange.where
        else:  # The user calls an Op that may have been constructed on another line.
            where = source_line()
        started = sequence.span is not None and self.kind != Kind.REPLICATE
        exchange = replace(self.exchange, started=started, where=where)
        if not exchange.derivative_order and _is_being_planned():  # A derivative inherits it.
            exchange = replace(exchange, planned_for=rank_and_size())
        return self.changed(exchange=exchange, count=self.count or input_count, sequence=sequence)

    def extra_outputs(self) -> list[Variable]:
        """Return new variables for the outputs that follow the arrays, such as a route."""
        return []

    def apply(self, arrays: Sequence[Any], aux_inputs: Sequence[Variable] = ()) -> list[Variable]:
        """Apply this op to a list of arrays and their aux inputs, and return their results."""
        if not arrays:
            return []
        node = self.changed(count=len(arrays)).make_node(*arrays, *aux_inputs)
        return node.outputs[: len(arrays)]

    def build(self, x: Any) -> Any:
        """Apply this op to a tensor or a list of tensors, and return a result of the same form."""
        return like(x, self.apply(as_list(x)))

    # Shapes

    def size(self) -> Variable:
        """The number of ranks in the group, as a symbolic scalar."""
        return GroupInfo(self.exchange.ranks, "size")()

    def rank(self) -> Variable:
        """This rank's position in the group, as a symbolic scalar."""
        return GroupInfo(self.exchange.ranks, "rank")()

    def static_shape(self, shape: tuple[int | None, ...], uneven: bool) -> tuple[int | None, ...]:
        """The static shape of a result, from that of its input. ``uneven`` means with sizes."""
        return static_result_shape(self.kind, shape, uneven)

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        if self is not node.op:  # The user's op stands for the copy that ``make_node`` made.
            return node.op.output_shapes(node, shapes)
        sizes = self.split_inputs(node.inputs)[1] or [None] * self.count
        results = [
            result_shape(self.kind, shapes[index], sizes[index], Symbols(self.exchange))
            for index in range(self.result_count)
        ]
        return results + [out.type.shape for out in node.outputs[len(results) :]]

    # Running

    def site(self) -> CallSite:
        """The call site, which holds the runtime's state for this exchange.

        An op without a schedule, as when a test calls ``perform``, acts as a blocking eager call.
        """
        return self.step.site if self.step else CallSite(replace(self.exchange, started=False))

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        op = node.op
        arrays, aux_inputs = op.split_inputs(inputs)
        results = op.run([np.asarray(x) for x in arrays], aux_inputs)
        extra_outputs = results[op.count :]
        outputs = [*results[: op.result_count], *extra_outputs]
        if op.step is not None:
            outputs.append(np.int64(0))  # The token. In Python its value does not matter.
        for cell, output in zip(storage, outputs, strict=False):
            cell[0] = output

    def run(self, arrays: list[np.ndarray], aux_inputs: list[np.ndarray]) -> list[Any]:
        """Communicate, and return a result for each array, followed by any extra outputs."""
        out = None
        if self.destroys:
            out = [
                x if i in self.destroys and x.flags.carray else np.empty(x.shape, x.dtype)
                for i, x in enumerate(arrays)
            ]
        phase = self.step.phase if self.step else Phase.WHOLE
        return run_collective(self.site(), arrays, aux_inputs or None, out, phase)

    # Derivatives

    def related(
        self, kind: Kind, *, order: int = 1, replicated: bool = False, **fields: Any
    ) -> "ExchangeOp":
        """Make an op of another ``kind`` for use in this op's derivative.

        It has the same group, name and source line. ``order`` is added to the exchange's
        ``derivative_order``: 1 for a pullback, and 2 for a pushforward. ``fields`` replace other
        fields of the exchange.
        """
        exchange = replace(
            self.exchange,
            kind=kind,
            derivative_order=self.exchange.derivative_order + order,
            **fields,
        )
        return _CLASSES[kind].of(exchange, replicated=replicated)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Connect each array to its own result, and each float array to all float results.

        Another rank may use a different array of the list than this rank does. All ranks must still
        run the one backward exchange of the whole list.
        """
        count = node.op.count

        def is_connected(i: int, o: int) -> bool:
            if i >= count or o >= count:  # Aux inputs, routes and tokens have no derivatives.
                return False
            return i == o or (is_float(node.inputs[i]) and is_float(node.outputs[o]))

        return [
            [is_connected(i, o) for o in range(len(node.outputs))] for i in range(len(node.inputs))
        ]

    def _float_operands(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        derivatives: Sequence[Variable],
        shaped_like: Sequence[Variable],
    ) -> tuple[list[int], "Operands"]:
        """Select the float arrays of a node, and return their indices and their operands.

        A disconnected derivative becomes zeros with the shape of its entry in ``shaped_like``,
        because every rank must bring the whole list to the exchange.
        """
        arrays, aux_inputs = self.split_inputs(inputs)
        picked = [index for index, x in enumerate(arrays) if is_float(x)]
        given = [
            derivatives[i] if connected(derivatives[i]) else pt.zeros_like(shaped_like[i])
            for i in picked
        ]
        if given and self.exchange.derivative_order == 0:
            # A function that computes only the derivative must run the forward exchange too,
            # because other ranks may need its result.
            given[0] = tie(given[0], outputs[-1])
        operands = Operands(
            inputs=[arrays[i] for i in picked],
            outputs=[outputs[i] for i in picked],
            derivatives=given,
            aux_inputs=self.derivative_aux_inputs(picked, aux_inputs, outputs),
        )
        return picked, operands

    def derivative_aux_inputs(
        self, picked: list[int], aux_inputs: list[Variable], outputs: Sequence[Variable]
    ) -> list[Variable]:
        """The aux inputs for a derivative's exchange of the arrays at the indices ``picked``."""
        return [aux_inputs[index] for index in picked] if aux_inputs else []

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """Build the backward exchange. Subclasses override :meth:`backward` instead of this."""
        op = outputs[0].owner.op if self.sequence is None else self
        assert op.sequence is not None
        gradients = [disconnected_type() for _ in inputs]
        for index, x in enumerate(inputs[: op.count]):
            if not is_float(x) and connected(cotangents[index]):
                gradients[index] = pt.zeros_like(x, dtype=config.floatX)
        picked, operands = op._float_operands(inputs, outputs, cotangents, outputs)
        if any(connected(cotangents[index]) for index in picked):
            with sequence_scope(derived(op.sequence, reverse=True)):
                for index, gradient in zip(picked, op.backward(operands), strict=True):
                    static_shape = inputs[index].type.shape
                    if static_shape:
                        gradient = pt.specify_shape(gradient, static_shape)
                    gradients[index] = gradient
        return gradients

    def grad(self, inputs: Sequence[Variable], output_grads: Sequence[Variable]) -> list[Variable]:
        node = self.make_node(*inputs)
        missing = [disconnected_type() for _ in node.outputs[len(output_grads) :]]
        return node.op.pullback(node.inputs, node.outputs, [*output_grads, *missing])

    def pushforward(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Sequence[Variable]
    ) -> list[Variable]:
        """Build the exchange of tangents. Subclasses override :meth:`forward` instead of this."""
        op = outputs[0].owner.op if self.sequence is None else self
        assert op.sequence is not None
        results = [pt.zeros_like(out) for out in outputs]
        picked, operands = op._float_operands(inputs, outputs, tangents, inputs)
        with sequence_scope(derived(op.sequence, reverse=False)):
            if picked:
                for index, tangent in zip(picked, op.forward(operands), strict=True):
                    results[index] = tangent
        return results

    def backward(self, operands: "Operands") -> list[Variable]:
        """Return the cotangents of the float inputs. By default, apply the adjoint collective."""
        return self.related(self.exchange.collective.adjoint).apply(
            operands.derivatives, operands.aux_inputs
        )

    def forward(self, operands: "Operands") -> list[Variable]:
        """Return the tangents of the float results. A linear exchange is its own derivative."""
        op = self.changed(
            sequence=None,
            exchange=replace(self.exchange, derivative_order=self.exchange.derivative_order + 2),
        )
        return op.apply(operands.derivatives, operands.aux_inputs)


@dataclass
class Operands:
    """The float arrays of a node that is being differentiated."""

    inputs: list[Variable]
    outputs: list[Variable]
    derivatives: list[Variable]  #: Cotangents of the outputs, or tangents of the inputs.
    aux_inputs: list[Variable]


def as_list(x: Any) -> list[Variable]:
    """Convert a tensor, or a list or tuple of them, to a list of tensor variables."""
    return [pt.as_tensor_variable(item) for item in (x if is_list(x) else [x])]


def like(x: Any, results: list[Variable]) -> Any:
    """Undo :func:`as_list`: return the list if ``x`` was one, and else its only item."""
    return results if is_list(x) else results[0]


def _unbatched(aux: Variable) -> Variable:
    """Reduce a batch of aux inputs to one vector, checking at run time that all are equal."""
    first = aux[(0,) * (aux.ndim - 1)]
    return Assert("sizes must be the same over a batch")(first, pt.eq(aux, first).all())


@register_vectorize(ExchangeOp)
def _vectorize_exchange(op: ExchangeOp, node: Apply, *inputs: Variable) -> list[Variable]:
    """Batch an exchange, so that the whole batch travels in one exchange.

    PyTensor puts batch axes first. A collective that splits or joins works on the first axis, so
    the batch axes move to the end for the exchange: a scatter of shape ``(batch, ranks, n)`` runs
    on ``(ranks, n, batch)``.
    """
    assert op.sequence is not None
    if list(inputs) == list(node.inputs):
        return list(node.outputs)
    arrays, aux_inputs = op.split_inputs(inputs)
    aux_inputs = [_unbatched(aux) if aux.ndim > 1 else aux for aux in aux_inputs]
    batches = [new.ndim - old.ndim for new, old in zip(arrays, node.inputs, strict=False)]
    collective = op.exchange.collective
    if not (collective.splits or collective.joins or op.kind == Kind.REDISTRIBUTE):
        batches = [0] * op.count
    arrays = [pt.moveaxis(x, range(n), range(-n, 0)) for x, n in zip(arrays, batches, strict=True)]
    # The batched exchange may stand beside the original, so it needs a key of its own.
    moment = tick()
    sequence = op.sequence.mapped(lambda key: (*key, moment))
    outputs = op.changed(sequence=sequence).make_node(*arrays, *aux_inputs).outputs
    results = [
        pt.moveaxis(y, range(-n, 0), range(n)) for y, n in zip(outputs, batches, strict=False)
    ]
    return results + outputs[op.count :]
