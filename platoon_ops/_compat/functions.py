"""The patches of compiled functions: how they are called, copied, pickled and debugged.

Each lasts for the life of the process.
"""

import copy
import copyreg
import functools
import gc
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pytensor.compile.debug import debugmode
from pytensor.compile.executor import Function
from pytensor.compile.io import Out
from pytensor.compile.maker import FunctionMaker
from pytensor.graph.basic import Variable, clone_get_equiv
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.link import utils as link_utils

#: Earlier releases rewrite a scan's inner graph in place. Later ones keep it frozen.
_INNER_GRAPHS_CHANGE = hasattr(HasInnerGraph, "fn")


def cloned(outputs: Sequence[Variable], inputs: dict[Variable, Variable]) -> list[Variable]:
    """Copy a graph onto other inputs, so that no rewrite of one can change the other."""
    options = {"clone_inner_graphs": True} if _INNER_GRAPHS_CHANGE else {}
    new = clone_get_equiv(inputs, outputs, copy_orphans=False, memo=dict(inputs), **options)
    return [new[x] for x in outputs]


def remade(maker: FunctionMaker, results: Sequence[Variable], with_updates: bool) -> FunctionMaker:
    """Compile ``results`` with a function's inputs and settings: its outputs, then its updates."""
    specs = [copy.copy(spec) for spec in maker.inputs]
    updated = [spec for spec in specs if spec.update is not None]
    count = len(results) - len(updated)
    for spec, update in zip(updated, results[count:], strict=True):
        spec.update = update if with_updates else None
        spec.mutable = spec.mutable and with_updates
    outputs = [Out(x, old.borrow) for x, old in zip(results[:count], maker.outputs, strict=False)]
    new = type(maker)(
        specs,
        outputs,
        mode=maker.mode,
        accept_inplace=maker.accept_inplace,
        function_class=maker.function_class,
        on_unused_input="ignore",
        name=maker.name,
        trust_input=maker.trust_input,
    )
    new.unpack_single, new.return_none = maker.unpack_single, maker.return_none
    return new


def checked_arguments(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The value of each input, converted or refused as a call of the function would."""
    try:
        function._validate_inputs(args, kwargs)
        return [cell[0] for cell in function._input_storage_data]
    finally:
        for cell in function._clear_input_storage_data:
            cell[0] = None


def references_from_generated_code() -> Counter[int]:
    """How often the globals of PyTensor's generated functions refer to each object, by its id.

    They keep the array that a shared variable had when the function was compiled, and never use it.
    This looks at every object of the process, which takes about a tenth of a second.
    """
    counts: Counter[int] = Counter()
    for item in gc.get_objects():
        if type(item) is dict and item.get("__name__") is link_utils.__name__:
            counts.update(map(id, item.values()))
    return counts


def patch_bad_arguments(notify: Callable[[Function, Exception], None]) -> None:
    """Call ``notify`` before a function raises the error for a bad or a missing argument."""
    plain = Function._validate_inputs

    def validate_inputs(function: Function, args: Any, kwargs: Any) -> None:
        try:
            plain(function, args, kwargs)
        except Exception as error:
            notify(function, error)
            raise

    Function._validate_inputs = validate_inputs


def patch_copy(wrapper: Callable[..., Function]) -> None:
    """Replace ``Function.copy``. ``wrapper`` gets the old one, the function, and all keywords."""
    plain = Function.copy

    @functools.wraps(plain)
    def method(function: Function, *args: Any, **options: Any) -> Function:
        named = inspect.signature(plain).bind(function, *args, **options).arguments
        return wrapper(plain, named.pop("self"), **named)

    Function.copy = method


def patch_pickle(
    applies: Callable[[FunctionMaker], bool], adapt: Callable[[FunctionMaker], FunctionMaker]
) -> None:
    """Unpickle a function with ``adapt(maker)`` in place of its maker, where that ``applies``."""
    plain: Any = copyreg.dispatch_table[Function]

    def reduce(function: Function) -> Any:
        construct, arguments = plain(function)
        if not applies(function.maker):
            return construct, arguments
        return _construct_adapted, (construct, adapt, *arguments)

    copyreg.pickle(Function, reduce)


def _construct_adapted(
    construct: Callable[..., Function],
    adapt: Callable[[FunctionMaker], FunctionMaker],
    maker: FunctionMaker,
    *rest: Any,
) -> Function:
    return construct(adapt(maker), *rest)


def protect_scalar_inputs(fgraph: FunctionGraph) -> None:
    """Let no op overwrite a 0-d input. DebugMode fails on that, by a method that NumPy 2 lacks."""
    fgraph._supervisor.protected += [x for x in fgraph.inputs if getattr(x, "ndim", None) == 0]


def patch_debug_mode(prepare: Callable[[FunctionGraph], None], run_once: type[Op]) -> None:
    """Let ``prepare`` change a graph before DebugMode starts to record its versions.

    DebugMode also runs nodes again on output arrays of its own. It then spares the ops of the class
    ``run_once``.
    """
    create, check = debugmode._Maker.create_fgraph, debugmode._check_preallocated_output

    def create_fgraph(*args: Any, **options: Any) -> Any:
        fgraph, updates = create(*args, **options)
        prepare(fgraph)
        return fgraph, updates

    def check_preallocated_output(**arguments: Any) -> None:
        if not isinstance(arguments["node"].op, run_once):
            check(**arguments)

    debugmode._Maker.create_fgraph = staticmethod(create_fgraph)
    debugmode._check_preallocated_output = check_preallocated_output
