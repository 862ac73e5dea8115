"""The patch of PyTensor's JAX linker. Importing this imports JAX."""

from collections.abc import Callable
from typing import Any

from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.linker import JAXLinker

Function = Callable[..., Any]


def patch_jit(wrap: Callable[[FunctionGraph, Function], Function]) -> None:
    """Pass each function that the linker jits through ``wrap``, for the life of the process."""
    plain = JAXLinker.jit_compile

    def jit_compile(linker: JAXLinker, function: Function) -> Function:
        jitted = plain(linker, function)
        wrapped: Any = wrap(linker.fgraph, jitted)
        if wrapped is not jitted:
            wrapped._fun = function  # As JAX's own has. nutpie differentiates it.
        return wrapped

    JAXLinker.jit_compile = jit_compile
