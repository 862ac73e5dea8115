"""Turning generated source into a function that PyTensor can keep in Numba's disk cache."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit

from channel.extend import WORD, numba_entry_points
from platoon_ops._compat.numba import guard_cache

#: What a registered function returns: the node's function, and its key in the cache.
Linked = tuple[Callable[..., Any], str | None]


def tuple_source(items: Iterable[Any]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def fresh_source(shape: Sequence[Any], dtype: str) -> str:
    kind = "bool_" if dtype == "bool" else dtype
    return f"fresh({tuple_source(shape)}, np.{kind}, {np.dtype(dtype).itemsize})"


@functools.cache
def entry_points() -> ModuleType:
    guard_cache()
    return numba_entry_points()


@functools.cache
def link_source(
    name: str, arguments: str, body: tuple[str, ...], frame_bytes: int = WORD
) -> Linked:
    """A function with these lines as its body.

    They may use NumPy, the runtime's entry points, and ``new_frame()``, which reserves
    ``frame_bytes`` on the stack.
    """
    runtime = entry_points()
    source = "\n    ".join([f"def {name}({arguments}):", *body])
    scope = {key: getattr(runtime, key) for key in runtime.__all__}
    scope.update(np=np, new_frame=runtime.stack(frame_bytes))
    key = hashlib.sha256(f"{runtime.DIGEST} {frame_bytes} {source}".encode()).hexdigest()
    return numba_njit(compile_numba_function_src(source, name, scope)), key
