"""The arguments of ``pytensor.function``, as one serial graph with nothing left implicit."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pytensor import config
from pytensor.basic import as_symbolic
from pytensor.compile.io import In, Out
from pytensor.compile.rebuild import UnusedInputError
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from platoon_ops.sharding._lines import name_of
from platoon_ops.sharding._prepare import constrained


def _pairs(options: dict[str, Any], name: str) -> list[tuple[Variable, Variable]]:
    """Take ``givens`` or ``updates`` out of the options, each new value in its variable's type."""
    given = options.pop(name, None)
    pairs = []
    for pair in given.items() if isinstance(given, Mapping) else given or ():
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Variable)
        ):
            raise TypeError(f"{name} needs pairs of a variable and its value, not {pair!r}.")
        old, new = pair
        try:
            pairs.append((old, old.type.filter_variable(new)))
        except TypeError as error:
            raise TypeError(
                f"The value of {name_of(old)} in {name} does not fit: {error}"
            ) from None
    return pairs


class Serial:
    """Takes the options that shape the graph out of ``options``."""

    def __init__(self, inputs: Sequence[Any], outputs: Any, options: dict[str, Any]) -> None:
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"The inputs must be a list of variables, not {inputs!r}.")
        downcast = options.pop("allow_input_downcast", None)
        self.specs = [x if isinstance(x, In) else In(x, allow_downcast=downcast) for x in inputs]
        self.inputs = [spec.variable for spec in self.specs]
        for spec in self.specs:
            if isinstance(spec.variable, SharedVariable | Constant) or not isinstance(
                spec.variable, Variable
            ):
                raise TypeError(f"{spec.variable!r} cannot be an input of a function.")
            if spec.update is not None:
                raise TypeError(
                    f"The input {name_of(spec.variable)} has an update. Use a shared variable."
                )
        if isinstance(outputs, Mapping):
            raise TypeError("The outputs must be a variable or a list of variables, not a dict.")
        self._form = outputs
        is_list = isinstance(outputs, list | tuple)
        self._wrappers = list(outputs) if is_list else [] if outputs is None else [outputs]
        self.outputs = [
            x.variable if isinstance(x, Out) else as_symbolic(x) for x in self._wrappers
        ]
        self.givens = dict(_pairs(options, "givens"))
        self.updates: dict[SharedVariable, Variable] = {}
        for shared, new in _pairs(options, "updates"):
            if not isinstance(shared, SharedVariable):
                raise TypeError(f"Only a shared variable can be updated, not {shared!r}.")
            if shared in self.updates:
                raise ValueError(f"{name_of(shared)} has two updates.")
            self.updates[shared] = new
        left_out = options.pop("no_default_updates", None)
        #: All variables that the function reads, with the givens in their places.
        self.reached = self._follow_default_updates(left_out)
        #: The inputs, shared variables and constants among them.
        self.leaves = [x for x in self.reached if x.owner is None]
        if left_out:  # The others are in ``updates`` now. PyTensor warns of this option.
            options["no_default_updates"] = True
        self._check_inputs(options.pop("on_unused_input", None) or config.on_unused_input)

    @property
    def results(self) -> list[Variable]:
        return [*self.outputs, *self.updates.values()]

    def copy(self, swap: Mapping[Variable, Variable], delete_updates: bool) -> "Serial":
        """The same program with some shared variables replaced, and maybe without its updates."""
        other = copy.copy(self)
        # Each given may use those before it. Going by stand-ins lets two variables trade places.
        stand_ins = {old: old.type() for old in swap}
        other.givens = {stand_ins[old]: new for old, new in swap.items()} | stand_ins
        other.givens |= {x: value for x, value in self.givens.items() if x not in swap}
        other.updates = {swap.get(x, x): new for x, new in self.updates.items()}
        if delete_updates:
            other.updates = {}
        other.reached = other._follow_default_updates(left_out=True)
        other.leaves = [x for x in other.reached if x.owner is None]
        return other

    def constants(self) -> list[Constant]:
        """Those of inner graphs too, such as a scan's step."""
        found, graphs = [], [list(self.reached)]
        while graphs:
            variables = graphs.pop()
            found += [x for x in variables if isinstance(x, Constant)]
            for node in dict.fromkeys(x.owner for x in variables if x.owner):
                if hasattr(node.op, "inner_outputs"):
                    graphs.append(list(ancestors(node.op.inner_outputs)))
        return found

    def _follow_default_updates(self, left_out: Any) -> dict[Variable, None]:
        """Add the default updates to ``updates``, and return the variables that all results read.

        A default update may read further shared variables, which may have their own.
        """
        replacements = {x: x for x in self.inputs}
        for x, value in self.givens.items():  # Each may use those before it.
            (replacements[x],) = constrained([value], {}, replacements)
        reached: dict[Variable, None] = {}
        pending = self.results
        while pending:
            if self.givens:
                pending = constrained(pending, {}, replacements)
            found = dict.fromkeys(ancestors(pending, blockers=[*self.inputs, *reached]))
            reached.update(found)
            defaults = {
                x: x.default_update
                for x in found
                if isinstance(x, SharedVariable) and x.default_update is not None
                if x not in self.updates and left_out is not True and x not in (left_out or ())
            }
            self.updates.update(defaults)
            pending = list(defaults.values())
        return reached

    def _check_inputs(self, on_unused: str) -> None:
        if on_unused not in ("raise", "warn", "ignore"):
            raise ValueError(
                f'on_unused_input must be "raise", "warn" or "ignore", not {on_unused!r}.'
            )
        for index, x in enumerate(self.inputs):
            if x in self.inputs[:index]:
                raise UnusedInputError(f"The input {name_of(x)} is listed twice.")
            if x in self.givens:
                raise ValueError(f"{name_of(x)} is an input, so givens cannot replace it.")
            text = f"The input {name_of(x)} is not used. on_unused_input='ignore' allows that."
            if x not in self.reached and on_unused == "raise":
                raise UnusedInputError(text)
            if x not in self.reached and on_unused == "warn":
                warnings.warn(text, stacklevel=4)

    def spec_for(self, index: int, variable: Variable) -> In:
        spec = copy.copy(self.specs[index])
        spec.variable = variable
        return spec

    def outputs_like(self, blocks: Sequence[Variable]) -> Any:
        """These outputs in the form in which the user gave theirs."""
        pairs = zip(self._wrappers, blocks, strict=True)
        outputs = [Out(x, borrow=old.borrow) if isinstance(old, Out) else x for old, x in pairs]
        return self.results_like(outputs)

    def results_like(self, values: list[Any]) -> Any:
        """One item for each output, as a list, alone or as None, just as the outputs were given."""
        if isinstance(self._form, list | tuple):
            return values
        return values[0] if values else None
