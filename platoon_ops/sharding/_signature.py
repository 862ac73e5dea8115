"""What a rule says about a node, and the registry of rules.

A rule labels the axes of a node's inputs and outputs, as ``einsum`` does. A matrix product is
``ij,jk->ik``. The planner gives each mesh axis one label or none, and all axes with that label are
split alike. If the label is in no output, as ``j`` is, each rank computes one term of the result.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from platoon_ops.sharding._cuts import Cut
from platoon_ops.sharding._lengths import Length
from platoon_ops.sharding._spec import MeshAxes

if TYPE_CHECKING:
    from platoon_ops.sharding._analysis import Analysis
    from platoon_ops.sharding._lowering import Lowering

#: Any hashable value. Most rules use the numbers of the axes, and index with them.
Label: TypeAlias = Any
#: A label for each axis. None is for one that broadcasts, or that stays whole and has no partner.
Labels = Sequence[Label | None]
#: Gives the cut on these mesh axes that costs least, and whether any other would cost as little.
Resize = Callable[["Lowering", MeshAxes], tuple[Cut, bool]]


@dataclass
class Signature:
    #: None is for an input of which at most the shape, or a length that it gives, is used.
    inputs: Sequence[Labels | None]
    outputs: Sequence[Labels]
    #: The labels that cannot be split, though the axes that share one are equally long.
    whole: set[Label] = field(default_factory=set)
    #: The labels whose axes differ in length, as in a slice, each with what gives the node's cut.
    #: ``lower`` then says which part of each input it needs.
    resized: dict[Label, Resize] = field(default_factory=dict)
    #: An input of which only the shape is used, and its labels. The node is split like it.
    like: tuple[int, Labels] | None = None
    #: The lengths of the outputs' axes, by label, where the inputs do not give them.
    lengths: dict[Label, Length] = field(default_factory=dict)
    #: How the ranks' terms combine when a label is split that is in no output. With None,
    #: ``lower`` combines them itself.
    reduction: str | None = "sum"
    #: The inputs that are added to that result, and so must count once.
    addends: tuple[int, ...] = ()
    #: The node is linear in these inputs together, so it can work on the terms of partial sums.
    summands: tuple[int, ...] = ()
    #: It is linear in each of these inputs by itself, as a product is.
    factors: tuple[int, ...] = ()
    #: The result is a view, so computing all of it on every rank costs nothing.
    is_view: bool = False
    #: The node keeps the cuts that it first gets, and is not built again for a reader with others.
    is_built_once: bool = False
    #: Builds this rank's results. By default, the op is applied to this rank's blocks.
    lower: Callable[["Lowering"], Sequence[Variable]] | None = None
    #: Why every rank has to repeat the node, where that is not for the lack of a split label.
    reason: str = ""

    def labels(self) -> list[Label]:
        """The labels that can be split, in the order of their appearance."""
        tensors = [*self.outputs, *filter(None, self.inputs)]
        found = dict.fromkeys(label for labels in tensors for label in labels)
        return [label for label in found if label is not None and label not in self.whole]

    def is_reduced(self, label: Label) -> bool:
        return not any(label in labels for labels in self.outputs)


def ndim_of(x: Variable) -> int:
    """Random generators and other values that are no tensors count as having no axes."""
    return int(getattr(x.type, "ndim", 0))


def unlabelled(x: Variable) -> list[Label | None]:
    return [None] * ndim_of(x)


def broadcast_labels(x: Variable, labels: Labels) -> list[Label | None]:
    """The labels of an operand that broadcasts against axes with these labels, from the right."""
    own = labels[len(labels) - ndim_of(x) :]
    return [None if x.type.shape[axis] == 1 else label for axis, label in enumerate(own)]


def no_split(node: Apply, reason: str) -> Signature:
    """The signature that is right for any node: gather the inputs, and repeat it on every rank."""
    inputs, outputs = ([unlabelled(x) for x in side] for side in (node.inputs, node.outputs))
    return Signature(inputs, outputs, reason=reason)


@functools.singledispatch
def rule(op: Op, node: Apply, graph: "Analysis") -> Signature:
    """A node's signature. ``graph`` knows the shapes and the integer values of its inputs."""
    return no_split(node, "it has no sharding rule")


def _parse(text: str, node: Apply) -> Signature:
    if not (isinstance(text, str) and re.fullmatch(r"[a-zA-Z_, ]*->[a-zA-Z_, ]*", text)):
        raise ValueError(f"The rule for {node.op} gives {text!r}, which is not like 'ij,jk->ik'.")
    sides = []
    for side, variables in zip(
        text.replace(" ", "").split("->"), (node.inputs, node.outputs), strict=True
    ):
        words = side.split(",")
        if list(map(len, words)) != list(map(ndim_of, variables)):
            raise ValueError(
                f"The rule for {node.op} gives {text!r}, where {side!r} stands for variables with "
                f"{list(map(ndim_of, variables))} axes."
            )
        labels = [[None if letter == "_" else letter for letter in word] for word in words]
        sides.append(list(map(broadcast_labels, variables, labels)))
    inputs, outputs = sides
    given = {label for labels in inputs for label in labels}
    # The op could not know its block of a label that no input has, nor of a diagonal.
    whole = {x for labels in outputs for x in labels if x not in given}
    whole |= {x for labels in (*inputs, *outputs) for x in labels if labels.count(x) > 1}
    return Signature(inputs, outputs, whole=whole)


UserRule = Callable[[Any, Apply], str | None]


def register_rule(op_class: type[Op]) -> Callable[[UserRule], UserRule]:
    """Say how an Op of your own can work on blocks. Use it as a decorator.

    The function gets the op and a node. It returns the axes of the inputs and the outputs as
    ``einsum`` writes them, or None if this node cannot be split. Each rank then applies the op to
    its blocks.

    - Axes with the same letter are split alike.
    - If a letter is missing from an output, that output is a sum over it, so the ranks' results
      are added.
    - ``_`` stands for an axis that the op needs whole.

    An Op with a ``gufunc_signature``, under ``Blockwise``, needs no rule for its batch axes.

    Examples
    --------
    >>> from pytensor.graph import Apply, Op
    >>> from platoon_ops import sharding
    >>> class RowMedian(Op):
    ...     def make_node(self, x):
    ...         return Apply(self, [x], [pt.dvector()])
    ...     def perform(self, node, inputs, outputs):
    ...         outputs[0][0] = np.median(inputs[0], axis=1)
    >>> @sharding.register_rule(RowMedian)
    ... def _(op, node):
    ...     return "i_->i"
    >>> x = pt.dmatrix("x")
    >>> sharding.function([x], RowMedian()(x), shard={x: 0})([[1, 2, 9], [4, 5, 6]])
    array([2., 5.])
    """
    if not (isinstance(op_class, type) and issubclass(op_class, Op)):
        raise TypeError(f"register_rule takes a subclass of Op, not {op_class!r}.")

    def decorate(function: UserRule) -> UserRule:
        @rule.register(op_class)
        def users_rule(op: Op, node: Apply, graph: "Analysis") -> Signature:
            text = function(op, node)
            return no_split(node, "its rule declines it") if text is None else _parse(text, node)

        return function

    return decorate
