"""The Numba form of every exchange.

An exchange's function is generated from its types alone. It fills a frame on the stack and calls
the transports. The token is the address of the program's call sites, so sequence keys, names, roots
and ranks stay out of the code and out of its cache key. For an all-reduce of one vector it is::

    def all_reduce(x0, token, position):
        site = token + position * 128
        record = as_site(site)
        frame = new_frame()
        s0 = contiguous(x0)
        y0 = fresh((x0.shape[0], ), np.float64, 8)
        write(frame + 0, (1, 3, -1, -1, 0, 0, data(s0), data(y0), ...))
        run(site, frame, 0)
        keep(s0)
        return y0, token
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import (
    generate_fallback_impl,
    register_funcify_and_cache_key,
)

from channel.extend import (
    NOBODY,
    SITE_BYTES,
    WORD,
    Exchange,
    Frame,
    Kind,
    Operand,
    Phase,
    Route,
    dimension_offsets,
    field_offset,
    frame_words,
    result_shape,
)
from platoon_ops.link.numba.source import Linked, fresh_source, link_source, tuple_source
from platoon_ops.ops.base import ExchangeOp
from platoon_ops.ops.messages import MessageOp
from platoon_ops.ops.redistribute import Redistribute
from platoon_ops.ops.shape_arithmetic import Source, SourceText
from platoon_ops.schedule.tokens import Begin

_WORDS_A_LINE = 24  #: Numba is slow to compile long tuples.


class _Body:
    """The lines of one exchange's function, and the room that its frame needs."""

    def __init__(self, exchange: Exchange) -> None:
        self.lines: list[str] = []
        self.frame_bytes = WORD
        self._exchange = exchange

    def add(self, *lines: str) -> None:
        self.lines += lines

    def call(self, operands: Sequence[Operand], route: Route, phase: Phase) -> None:
        """Fill the frame and call the transports."""
        words = frame_words(self._exchange, operands, route)
        self.frame_bytes = max(self.frame_bytes, len(words) * WORD)
        for at in range(0, len(words), _WORDS_A_LINE):
            self.add(f"write(frame + {at * WORD}, {tuple_source(words[at : at + _WORDS_A_LINE])})")
        self.add(f"run(site, frame, {phase.value})")


def _shape(name: str, ndim: int) -> list[Source]:
    return [Source(f"{name}.shape[{axis}]") for axis in range(ndim)]


def _field(name: str) -> str:
    return f"load(frame + {field_offset(Frame, name)})"


def _collective(op: ExchangeOp, node: Apply, phase: Phase) -> _Body:
    """Array i is ``xi``, its contiguous form ``si``, its sizes ``ni``, and its result ``yi``."""
    arrays, aux_inputs = op.split_inputs(node.inputs)
    if op.kind == Kind.BARRIER:
        arrays = []
    box_axes = op.ndim if isinstance(op, Redistribute) else 0
    body, operands, in_use = _Body(op.exchange), [], []
    for i, x in enumerate(arrays):
        shape, sizes = _shape(f"x{i}", x.ndim), None
        operand = Operand(np.dtype(x.dtype), shape, src=f"data(s{i})")
        in_use.append(f"s{i}")
        if aux_inputs:
            sizes = Source(f"n{i}")
            body.add(f"{sizes} = contiguous(aux{i})")
            operand = operand._replace(
                sizes=f"data({sizes})", n_sizes=f"len({sizes})", box_axes=box_axes
            )
            in_use.append(str(sizes))
        if i in op.destroys:
            body.add(f"y{i} = s{i} = writable(x{i})")
        else:
            body.add(f"s{i} = x{i}" if phase == Phase.WAIT else f"s{i} = contiguous(x{i})")
            if op.result_count:
                result = result_shape(op.kind, shape, sizes, SourceText(), box_axes)
                body.add(f"y{i} = {fresh_source(result, x.dtype)}")
        operands.append(operand._replace(dst=f"data(y{i})") if op.result_count else operand)
    body.call(operands, Route(), phase)
    body.add(*(f"keep({name})" for name in in_use))
    if op.kind == Kind.REPLICATE:
        body.lines = ["if not record.compared:", *(f"    {line}" for line in body.lines)]
    return body


def _message(op: MessageOp, node: Apply) -> _Body:
    """The names are those of ``_collective``. The last result is the route taken."""
    arrays, aux_inputs = op.split_inputs(node.inputs)
    given = Route(op.exchange.dest, op.exchange.source)
    if aux_inputs:  # A derivative follows the route of its message.
        given = Route(*(f"aux0[{index}]" for index in range(len(given))))
        if op.exchange.derivative_order % 2:
            given = given.reversed()
    route = Route("dest", "source", "sent", "received")
    read_back = f"source, sent = {_field('source')}, {_field('sent')}"

    body, operands = _Body(op.exchange), []
    body.add(f"{tuple_source(route)} = {tuple_source(given)}")
    for i, x in enumerate(arrays):
        body.add(f"s{i} = x{i}" if op.exchange.dest == NOBODY else f"s{i} = contiguous(x{i})")
        operands.append(Operand(np.dtype(x.dtype), _shape(f"x{i}", x.ndim), src=f"data(s{i})"))
    shapes = [operand.shape for operand in operands]
    if op.dynamic:  # The probe does the sending, and leaves the incoming shapes in the frame.
        body.call(operands, route, Phase.PROBE)
        body.add(read_back)
        offsets = dimension_offsets([x.ndim for x in arrays])
        shapes = [[f"load(frame + {at})" for at in each] for each in offsets]
        route = route._replace(dest=NOBODY)
    if op.receives:
        for i, x in enumerate(arrays):
            result = f"writable(x{i})" if i in op.destroys else fresh_source(shapes[i], x.dtype)
            body.add(f"y{i} = {result}")
            operands[i] = operands[i]._replace(shape=_shape(f"y{i}", x.ndim), dst=f"data(y{i})")
    body.call(operands, route, Phase.WHOLE)
    body.add(*(f"keep(s{i})" for i in range(op.count)))
    body.add(
        read_back,
        f"route = np.empty({len(route)}, np.int64)",
        f"write(data(route), (dest, source, sent, {_field('received')}))",
    )
    return body


@register_funcify_and_cache_key(ExchangeOp)
def _link_exchange(op: ExchangeOp, node: Apply, **kwargs: Any) -> Linked:
    if op.step is None:  # A mode whose only rewriter is the user's own has no schedule.
        return generate_fallback_impl(op, node), None
    arrays, aux_inputs = op.split_inputs(node.inputs)
    if any(x.dtype == "float16" for x in arrays):
        raise TypeError(
            f"{op.exchange}: Numba has no float16. Cast to float32, or use the Python linker."
        )
    results = [f"y{i}" for i in range(op.result_count)]
    if isinstance(op, MessageOp):
        body = _message(op, node)
        results.append("route")
    else:
        body = _collective(op, node, op.step.phase)
    names = [f"x{i}" for i in range(op.count)] + [f"aux{i}" for i in range(len(aux_inputs))]
    lines = (
        f"site = token + position * {SITE_BYTES}",
        "record = as_site(site)",
        "frame = new_frame()",
        *body.lines,
        f"return {', '.join([*results, 'token'])}",
    )
    arguments = ", ".join([*names, "token", "position"])
    return link_source(op.kind.name.lower(), arguments, lines, body.frame_bytes)


@register_funcify_and_cache_key(Begin)
def _link_begin(op: Begin, node: Apply, **kwargs: Any) -> Linked:
    return link_source("begin_exchanges", "", (f"return enter({op.program.identity})",))
