"""Observing the gradients that PyTensor builds, and the first calls of its functions.

It has hooks for neither. These patches are below ``pytensor.grad`` and ``pytensor.function``, so
they also serve a module that imported those by name beforehand. They change no graph.
"""

import contextlib
import copyreg
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import pytensor.gradient
from pytensor.compile.executor import Function
from pytensor.compile.maker import FunctionMaker
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable

#: For each input of a node and each output, whether a gradient can pass between them.
connection_pattern = pytensor.gradient._node_to_pattern


class GradCall(NamedTuple):
    roots: list[Variable]  #: The cost, and the keys of ``known_grads``.
    wrt: Sequence[Variable]
    gradients: Sequence[Variable]
    nodes: Collection[Apply]  #: Those that were differentiated.


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the calls of ``grad`` within, such as those by which an Op differentiates itself."""
    _nesting.depth += 1
    try:
        yield
    finally:
        _nesting.depth -= 1


def _users(uses: dict[Variable, dict[Apply, list[int]]]) -> set[Apply]:
    return {node for nodes in uses.values() for node in nodes}


def differentiated_nodes(
    roots: Sequence[Variable], wrt: Sequence[Variable], constants: Sequence[Variable] = ()
) -> set[Apply]:
    """The nodes on the paths that ``grad`` follows."""
    return _users(pytensor.gradient._populate_var_to_app_to_idx(roots, wrt, constants))


def observe_gradients(observer: Callable[[GradCall], None]) -> None:
    plain = pytensor.gradient._populate_grad_dict

    @functools.wraps(plain)
    def populate(uses: Any, known: dict[Variable, Variable], wrt: Any, *rest: Any) -> Any:
        roots = [x for x, g in known.items() if not isinstance(g.type, DisconnectedType)]
        with unobserved():
            gradients = plain(uses, known, wrt, *rest)
        if not _nesting.depth:
            observer(GradCall(roots, wrt, gradients, _users(uses)))
        return gradients

    pytensor.gradient._populate_grad_dict = populate


class CallObserver(Protocol):
    def before_call(self, values: dict[Variable, Any]) -> None:
        """``values`` has those of all inputs, the shared variables among them."""

    def after_call(self, values: dict[Variable, Any], results: list[Any]) -> bool:
        """Return whether to observe the next call too."""


#: Gets a function's inputs, outputs and updates before they are rewritten.
Planner = Callable[[list[Variable], list[Variable], dict[Variable, Variable]], CallObserver | None]

_observers: "weakref.WeakKeyDictionary[FunctionMaker, CallObserver]" = weakref.WeakKeyDictionary()


def _input_values(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[Variable, Any]:
    specs = function.maker.inputs
    values = {
        spec.variable: kwargs.get(spec.name, container.storage[0])
        for spec, container in zip(specs, function.input_storage, strict=True)
    }
    return values | {spec.variable: arg for spec, arg in zip(specs, args, strict=False)}


class _ObservedFunction(Function):
    """A function is of this class while it is observed. Its later calls run none of this code."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        observer = _observers.get(self.maker)
        if observer is None:  # The caller has kept this bound method.
            return Function.__call__(self, *args, **kwargs)
        observer.before_call(_input_values(self, args, kwargs))
        returned = Function.__call__(self, *args, **kwargs)
        results = [returned] if self.unpack_single else returned or []
        goes_on = False
        try:
            goes_on = observer.after_call(_input_values(self, args, kwargs), results)
        finally:  # A warning may be raised as an error.
            if not goes_on:
                self.__class__ = Function
                del _observers[self.maker]
        return returned

    def __reduce__(self) -> Any:
        return copyreg.dispatch_table[Function](self)


def observe_functions(planner: Planner) -> None:
    plain_init, plain_create = FunctionMaker.__init__, FunctionMaker.create

    @functools.wraps(plain_init)
    def init(maker: FunctionMaker, inputs: Any, outputs: Any, *args: Any, **options: Any) -> None:
        # A finished graph is a copy's or a loop's, and the function that it came from is observed.
        if options.get("fgraph") is None and isinstance(inputs, list | tuple):
            specs = list(map(maker.wrap_in, inputs))
            listed = outputs if isinstance(outputs, list | tuple) else [outputs]
            observer = planner(
                [spec.variable for spec in specs],
                [maker.wrap_out(out).variable for out in listed if out is not None],
                {spec.variable: spec.update for spec in specs if spec.update is not None},
            )
            if observer is not None:
                _observers[maker] = observer
        plain_init(maker, inputs, outputs, *args, **options)

    @functools.wraps(plain_create)
    def create(maker: FunctionMaker, *args: Any, **options: Any) -> Function:
        function = plain_create(maker, *args, **options)
        if maker in _observers and type(function) is Function:
            function.__class__ = _ObservedFunction
        return function

    FunctionMaker.__init__, FunctionMaker.create = init, create
