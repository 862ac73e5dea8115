"""The patches of PyTensor, and the private or changing parts of it that platoon-ops relies on."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.link.c.op import COp
from pytensor.scan.basic import get_updates_and_outputs
from pytensor.tensor import _as_tensor_variable

#: Decorators that take a class: the way to give an Op a batching rule, or a type a conversion.
register_vectorize = _vectorize_node.register
register_as_tensor = _as_tensor_variable.register

#: Sorts what a scan's step returns into its condition, its outputs and its updates.
parts_of_step = get_updates_and_outputs

#: PyTensor logs any other exception of a rewrite, and goes on without that rewrite.
FatalRewriteError = AssertionError


class PortableCOp(COp):
    """A COp that gives its shapes in the same way under every supported PyTensor."""

    _f16_ok = True  # Its C code does no arithmetic, so PyTensor may use it on float16.

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        """The shapes of a node's outputs, from those of its inputs."""
        raise NotImplementedError

    def infer_shape(self, *args: Any) -> list[Any]:
        # PyTensor 3.0 passes a graph before the node and the shapes, and 3.4 does not.
        return self.output_shapes(*args[-2:])


def patch_call(
    cls: type[Op], applies: Callable[[Op], bool], rebuild: Callable[[Apply], list[Variable]]
) -> None:
    """Make calls of an Op class return ``rebuild(node)``, for the instances where that ``applies``.

    The patch lasts for the life of the process. ``make_node`` is not affected.
    """
    plain = cls.__call__

    @functools.wraps(plain)
    def call(op: Op, *inputs: Any, **options: Any) -> Any:
        result = plain(op, *inputs, **options)
        if not applies(op):
            return result
        if isinstance(result, Variable):
            return rebuild(result.owner)[result.index]
        return rebuild(result[0].owner) if result else result

    cls.__call__ = call


def patch_function(name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function of ``pytensor``. ``wrapper`` gets the old one as its first argument.

    A module that has imported the function by name already keeps the old one.
    """
    plain = getattr(pytensor, name)

    @functools.wraps(plain)
    def function(*args: Any, **options: Any) -> Any:
        return wrapper(plain, *args, **options)

    # Pickle finds a function by the module that defines it, so that must have the new one too.
    for module in (pytensor, pt, sys.modules[plain.__module__]):
        if getattr(module, name, None) is plain:
            setattr(module, name, function)


def patch_operators(cls: type) -> None:
    """Make ``tensor / x``, ``tensor < x`` and the like go to the reflected method of ``x``.

    That is for the instances of a class. PyTensor does so by itself only for ``+ - * **``.
    """

    def deferring(plain: Callable[[Variable, Any], Any]) -> Callable[[Variable, Any], Any]:
        @functools.wraps(plain)
        def method(left: Variable, right: Any) -> Any:
            return NotImplemented if isinstance(right, cls) else plain(left, right)

        return method

    names = "matmul", "truediv", "floordiv", "mod", "and", "or", "xor", "lt", "le", "gt", "ge"
    for name in names:
        special = f"__{name}__"
        setattr(pt.TensorVariable, special, deferring(getattr(pt.TensorVariable, special)))


def patch_vectorize(cls: type[Op], rule: Callable[..., Any]) -> None:
    """Replace the batching rule of an Op class. ``rule`` gets the old one as its first argument."""
    register_vectorize(cls)(functools.partial(rule, _vectorize_node.dispatch(cls)))


def editable_inner_graph(op: Op) -> FunctionGraph:
    """A copy of an op's inner graph. Later releases keep that graph frozen."""
    return op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph.clone()


def derivative_overrides(op: OpFromGraph) -> dict[str, Any]:
    """The keywords with which the user gave an OpFromGraph derivatives of their own."""
    return {
        "pullback": op.pullback_overrides,
        "pushforward": op.pushforward_overrides,
        "connection_pattern": op._connection_pattern,
    }


def protected_variables(fgraph: FunctionGraph) -> set[Variable]:
    """The variables that no op may overwrite: the outputs, and the inputs that are not mutable."""
    protected = set(fgraph.outputs)
    for feature in fgraph._features:
        protected.update(getattr(feature, "protected", ()))
    return protected


@functools.cache
def if_else_class() -> type[Op]:
    """Releases keep it in different modules, so it is taken from a node."""
    return type(pytensor.ifelse(pt.iscalar(), pt.dscalar(), pt.dscalar()).owner.op)


def is_lazy(op: Op) -> bool:
    """Whether a linker may leave some of the op's inputs uncomputed."""
    return isinstance(op, if_else_class())


def changeable_flags() -> dict[str, Any]:
    """The values of the flags that ``change_flags`` takes.

    It leaves out those that have not been read, whose defaults can take a compiler to find.
    """
    flags = pytensor.config._config_var_dict
    return {name: flag.val for name, flag in flags.items() if flag.mutable and hasattr(flag, "val")}


def using_flags(flags: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """A context with another process's `changeable_flags`. It can be entered again and again."""
    own = changeable_flags()
    differing = {name: x for name, x in flags.items() if name not in own or own[name] != x}
    return pytensor.config.change_flags(**differing) if differing else contextlib.nullcontext()


def with_present_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, to be called in another process with the flags that this one has now."""
    return functools.partial(_call_with_flags, changeable_flags(), function)


def _call_with_flags(flags: dict[str, Any], function: Callable[..., Any], *args: Any) -> Any:
    with using_flags(flags):
        return function(*args)
