"""``pytensor.grad`` and ``pytensor.scan`` on distributed tensors.

Importing this module wraps both. A call with no distributed tensor passes through unchanged.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.scan.utils import until

from platoon_ops._compat.pytensor import parts_of_step, patch_function
from platoon_ops.parallel._movements import all_sum_reduce
from platoon_ops.parallel._serial_graph import map_nested
from platoon_ops.parallel._tensor import (
    DistributedTensor,
    assemble,
    from_block,
    from_stack,
    reshard,
    stack_of,
)
from platoon_ops.sharding._layout import Axis, Layout, lengths_of


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _has_distributed(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_distributed, value))
    return isinstance(value, DistributedTensor)


def _local(x: Any) -> Any:
    return x.local if isinstance(x, DistributedTensor) else x


def _grad(plain: Callable[..., Any], cost: Any, wrt: Any, *args: Any, **options: Any) -> Any:
    """The gradient for a distributed tensor is a distributed tensor that is split like it."""
    if not _has_distributed(wrt):
        return plain(cost, wrt, *args, **options)
    tensors = _as_list(wrt)
    gradients = plain(cost, list(map(_local, tensors)), *args, **options)
    for k, (d, block) in enumerate(zip(tensors, gradients, strict=True)):
        # On request, PyTensor gives None or a marker for a gradient that does not exist.
        if isinstance(d, DistributedTensor) and hasattr(block, "dtype"):
            # Where several ranks hold a block, each has one term of its gradient.
            gradients[k] = all_sum_reduce(d.like(block), d._layout.replicated_axes)
    return type(wrt)(gradients) if isinstance(wrt, list | tuple) else gradients[0]


def _scan(plain: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Scan over this rank's blocks, and give the step and the caller distributed tensors."""
    if not _has_distributed([args, options]):
        return plain(*args, **options)
    options = dict(inspect.signature(plain).bind(*args, **options).arguments)
    step = _Step(options["fn"])
    options["fn"] = step
    options["sequences"] = list(map(step.add_sequence, _as_list(options.get("sequences"))))
    options["outputs_info"] = list(map(step.add_state, _as_list(options.get("outputs_info"))))
    fixed = _as_list(options.get("non_sequences"))
    options["non_sequences"] = list(map(step.add_non_sequence, fixed))
    result = plain(**options)
    if isinstance(result, tuple):  # The outputs and the updates.
        return step.stacked(result[0]), result[1]
    return step.stacked(result)


def _by_steps(d: DistributedTensor) -> tuple[Variable, Layout | None]:
    """Return this rank's blocks of all of ``d[0]``, ``d[1]``, …, and the layout of one of them."""
    if d.ndim == 1:
        return assemble(d), None
    others = range(1, d.ndim)
    if d._layout.count(0) > 1:  # Every rank takes all steps.
        layout = d._layout.rearranged([Axis.even(d._layout.lengths[0]), *others])
        d = DistributedTensor(reshard(d, layout, "scan"), layout)
    return stack_of(d), d._layout.rearranged(others)


class _Step:
    """A scan's step on blocks. In its lists of layouts, None stands for an ordinary tensor."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._arguments: list[Layout | None] = []
        #: By the number of the output, for those that the next step reads.
        self._states: dict[int, Layout | None] = {}
        self._outputs: list[Layout | None] = []

    def add_sequence(self, given: Any) -> Any:
        spec = given if isinstance(given, dict) else {"input": given}
        layout = None
        if isinstance(spec["input"], DistributedTensor):
            blocks, layout = _by_steps(spec["input"])
            given = {**spec, "input": blocks}
        self._arguments += [layout] * len(_as_list(spec.get("taps")) or [0])
        return given

    def add_state(self, given: Any) -> Any:
        spec = given if isinstance(given, dict) else {"initial": given}
        initial, taps = spec.get("initial"), _as_list(spec.get("taps")) or [-1]
        layout = None
        if isinstance(initial, DistributedTensor):
            blocks, layout = (
                (initial.local, initial._layout) if taps == [-1] else _by_steps(initial)
            )
            given = {**spec, "initial": blocks}
        if initial is not None:
            self._arguments += [layout] * len(taps)
            self._states[len(self._outputs)] = layout
        self._outputs.append(layout)
        return given

    def add_non_sequence(self, given: Any) -> Any:
        self._arguments.append(given._layout if isinstance(given, DistributedTensor) else None)
        return _local(given)

    def __call__(self, *blocks: Variable) -> Any:
        pairs = zip(blocks, self._arguments, strict=True)
        result = self._function(*(DistributedTensor(x, at) if at else x for x, at in pairs))

        # PyTensor tells the outputs from the updates and the condition, but knows only variables.
        distributed: dict[Variable, DistributedTensor] = {}

        def stand_in(x: Any) -> Any:
            if not isinstance(x, DistributedTensor):
                return x
            placeholder = x.local.type()
            distributed[placeholder] = x
            return placeholder

        condition, outputs, updates = parts_of_step(map_nested(stand_in, result))
        self._outputs = []
        outputs = [self._output(k, distributed.get(x, x)) for k, x in enumerate(outputs)]
        return (outputs, updates) if condition is None else (outputs, updates, until(condition))

    def _output(self, number: int, x: Any) -> Variable:
        """Return this rank's block of an output. A state leaves the step as it came in."""
        if number in self._states:
            layout = self._states[number]
            self._outputs.append(layout)
            if layout:
                return reshard(x, layout, "scan")
            return assemble(x) if isinstance(x, DistributedTensor) else x
        if isinstance(x, DistributedTensor):
            x = x._first_copy()
        self._outputs.append(getattr(x, "_layout", None))
        return _local(x)

    def stacked(self, outputs: Any) -> Any:
        """Return the scan's outputs, with a distributed tensor where the step gave one."""
        results: Sequence[Any] = [
            self._stacked(number, x) for number, x in enumerate(_as_list(outputs))
        ]
        return outputs if outputs is None else results if isinstance(outputs, list) else results[0]

    def _stacked(self, number: int, blocks: Variable) -> Any:
        layout = self._outputs[number]
        if layout is None:
            return blocks
        if number in self._states or all(axis.is_static for axis in layout.axes):
            return from_stack(blocks, layout, lengths_of(blocks)[0])
        # The extents may have been computed within the step, so the ranks measure their blocks.
        return from_block(blocks, layout.partition.grid((1, *layout.partition.shape)))


patch_function("grad", _grad)
patch_function("scan", _scan)
