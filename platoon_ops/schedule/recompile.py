"""Compiling a function again from its original graph, where its compiled graph will not do.

PyTensor copies and pickles a function's compiled graph. That goes wrong in three cases:

- ``copy(delete_updates=True)``. The token ties all exchanges to the first output, so the copy would
  keep those that only the updates need.
- ``copy(swap=...)``. The copy would share the call sites, and so skip the first call's checks.
- A function that is unpickled on another rank or in another world, if its compiled graph holds the
  rank or the size as a constant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytensor.compile.executor import Function
from pytensor.compile.maker import FunctionMaker
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from channel.extend import rank_and_size
from platoon_ops._compat.functions import cloned, patch_copy, patch_pickle, remade


@dataclass
class Original:
    """A function's graph before any rewrite. Its inputs are stand-ins, which hold no data."""

    inputs: list[Variable]
    results: list[Variable]  #: The outputs, and then the updates.
    #: The rank and the world's size, if the compiled graph suits no others.
    compiled_for: tuple[int, int] | None = None


def keep_original(fgraph: FunctionGraph, *, for_this_rank: bool) -> None:
    """Record a graph that is about to be rewritten, unless an earlier rewrite has done so."""
    if not hasattr(fgraph, "platoon_original"):
        inputs = {x: x.type() for x in fgraph.inputs}
        fgraph.platoon_original = Original(list(inputs.values()), cloned(fgraph.outputs, inputs))
    if for_this_rank:
        fgraph.platoon_original.compiled_for = rank_and_size()


def _original(maker: FunctionMaker) -> Original | None:
    return getattr(maker.fgraph, "platoon_original", None)


def _recompiled(maker: FunctionMaker, original: Original, with_updates: bool) -> FunctionMaker:
    variables = [spec.variable for spec in maker.inputs]
    results = cloned(original.results, dict(zip(original.inputs, variables, strict=True)))
    return remade(maker, results, with_updates)


def _copy(plain: Callable[..., Function], function: Function, **options: Any) -> Function:
    original = _original(function.maker)
    if original is None:
        return plain(function, **options)
    delete_updates = options.get("delete_updates", False)
    if delete_updates or options.get("swap"):
        maker = _recompiled(function.maker, original, with_updates=not delete_updates)
        fresh = maker.create()
        fresh.trust_input, fresh.unpack_single = function.trust_input, function.unpack_single
        function = fresh
    copied = plain(function, **options)
    if (original := _original(function.maker)) is not None:
        copied.maker.fgraph.platoon_original = original
    return copied


def _is_for_one_rank(maker: FunctionMaker) -> bool:
    original = _original(maker)
    return original is not None and original.compiled_for is not None


def _for_this_rank(maker: FunctionMaker) -> FunctionMaker:
    original = _original(maker)
    if original is None or original.compiled_for == rank_and_size():
        return maker
    return _recompiled(maker, original, with_updates=True)


def install() -> None:
    """Patch how PyTensor copies and pickles functions. Those without exchanges are not affected."""
    patch_copy(_copy)
    patch_pickle(_is_for_one_rank, _for_this_rank)
