"""Watching and stopping nutpie's chains, with the private names that this takes.

nutpie samples on a thread of its own, and its ``abort`` ends that after whichever draw is under
way. That would be a different one on each rank, and the rank that is ahead would wait for ever in
an exchange. So the supervisor is asked from the sampler's thread, by way of the compiled function
that nutpie calls once for each draw to work out the variables that it stores.
"""

import ctypes
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import pymc as pm
import xarray as xr
from nutpie.compile_pymc import CompiledPyMCModel, address_as_void_pointer
from nutpie.sample import sample as start_sampler
from pymc.backends.arviz import patch_nutpie_idata
from pytensor.link.numba.cache import compile_numba_function_src

from platoon_ops._compat.supervisor import POLL_SECONDS, ChainProgress, Supervisor

_PROGRESS_MILLISECONDS = 200


def bind_data(
    inner: Any, arrays: dict[str, np.ndarray], keys: list[str], record_dtype: np.dtype
) -> Any:
    """Take the place of ``make_extraction_fn``: return ``inner`` with the shared arrays passed.

    nutpie looks them up in each call, so that they can be exchanged later, and that code takes
    about as long to compile for three arrays as all the rest. Here they never are, so their
    addresses go into the code. The compiled model keeps the arrays alive.
    """
    scope = {"inner": inner, "carray": numba.carray, "pointer": address_as_void_pointer}
    arguments = ["point"]
    for index, key in enumerate(keys):
        array = arrays[key]
        scope[f"dtype{index}"] = array.dtype
        arguments.append(f"carray(pointer({array.ctypes.data}), {array.shape}, dtype{index})")
    source = f"def with_data(point, unused):\n    return inner({', '.join(arguments)})"
    return numba.njit(inline="always")(compile_numba_function_src(source, "with_data", scope))


class _Gate:
    """Counts draws down on the sampler's thread, and holds the thread once the chain must stop.

    Attributes
    ----------
    compiled : nutpie's compiled model
        The model whose draws pass through the gate.
    granted : int
        All the draws that the supervisor has allowed the current chain.
    error : BaseException or None
        What the supervisor raised on the sampler's thread.
    """

    def __init__(self, compiled: Any, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._left = ctypes.c_int64()
        self.granted = 0
        self.holding = threading.Event()
        self.released = threading.Event()
        self.error: BaseException | None = None
        if isinstance(compiled, CompiledPyMCModel):
            self.compiled = self._in_numba(compiled)
        else:
            self.compiled = self._in_python(compiled)

    def open(self) -> bool:
        """Get ready for a chain, and return whether it may start."""
        self.granted = self._left.value = self._supervisor.draws_allowed()
        return self.granted > 0

    def _ask(self) -> int:
        try:
            allowed = self._supervisor.draws_allowed()
        except BaseException as error:  # It cannot pass through nutpie.
            self.error, allowed = error, 0
        self.granted += allowed
        if not allowed:
            self.holding.set()
            self.released.wait()
        return allowed

    def _in_numba(self, compiled: CompiledPyMCModel) -> CompiledPyMCModel:
        """Count in native code: to enter Python from this thread can take as long as a draw."""
        # The new function has only the addresses of these two, so they are kept alive here.
        self._original = compiled.compiled_expand_func
        self._callback = ask = ctypes.CFUNCTYPE(ctypes.c_int64)(self._ask)
        expand, address = self._original.ctypes, ctypes.addressof(self._left)

        @numba.cfunc(self._original._sig)
        def counted(dim: int, expanded: int, point: Any, out: Any, data: Any) -> int:
            left = numba.carray(address_as_void_pointer(address), 1, np.int64)
            left[0] -= 1
            if left[0] == 0:
                left[0] = ask()
            return expand(dim, expanded, point, out, data)

        return dataclasses.replace(compiled, compiled_expand_func=counted)

    def _in_python(self, compiled: Any) -> Any:
        """With the JAX back end, nutpie calls Python for each draw in any case."""

        def make_counted(*seeds: int) -> Callable[..., Any]:
            expand = compiled._make_expand_func(*seeds)

            def counted(point: np.ndarray, /, **data: Any) -> Any:
                self._left.value = self._left.value - 1 or self._ask()
                return expand(point, **data)

            return counted

        return dataclasses.replace(compiled, _make_expand_func=make_counted)


class _Chain:
    """One chain, which starts at once on nutpie's thread."""

    def __init__(self, gate: _Gate, options: dict[str, Any]) -> None:
        self._gate = gate
        self._reports: deque[list[Any]] = deque(maxlen=1)
        self._tables: list[Any] = []  #: In the end, the Arrow tables of the draws and statistics.
        self._sampler = start_sampler(
            gate.compiled,
            **options,
            blocking=False,
            progress_callback=self._reports.append,
            progress_rate=_PROGRESS_MILLISECONDS,
        )
        self._native = self._sampler._sampler
        self._tune = self._sampler._settings.as_dict()["settings"]["num_tune"]
        self._total = self._tune + options["draws"]

    def progress(self) -> ChainProgress:
        progress = ChainProgress(self._total, self._tune)
        if self._reports and (report := self._reports[0][0]).finished_draws:
            progress.done = self._tables[0].num_rows if self._tables else report.finished_draws
            progress.divergences = sum(draw >= self._tune for draw in report.divergent_draws)
            progress.gradients = report.total_num_steps
            progress.step_size = report.step_size
        return progress

    def _has_finished(self) -> bool:
        try:
            self._native.wait(POLL_SECONDS)
        except TimeoutError:
            return False
        return True

    def run(self, supervisor: Supervisor) -> None:
        """Wait until the chain has finished or the gate has stopped it."""
        gate, length = self._gate, self._total
        try:
            while not self._has_finished():
                if gate.holding.is_set():
                    self._native.pause()  # The thread finds this order before its next draw.
                    gate.released.set()
                    self._native.abort()
                    length = gate.granted - 1  # Some ranks may have stored the draw that was held.
                    break
                supervisor.poll(self.progress(), self.draws_from)
        except BaseException:
            gate.released.set()
            self._native.abort()
            raise
        if gate.error is not None:
            raise gate.error
        tables = self._native.take_results().get_arrow_trace()
        self._tables = [table.slice(0, length) for (table,) in tables]
        supervisor.end(self.progress(), self.draws_from)

    def _as_tree(self, tables: list[Any]) -> xr.DataTree:
        results = SimpleNamespace(
            is_zarr=lambda: False,
            is_arrow=lambda: True,
            get_arrow_trace=lambda: [[table] for table in tables],
        )
        return self._sampler._extract(results)

    def draws_from(self, first: int) -> xr.DataTree | None:
        tables = self._tables or [table for (table,) in self._native.inspect().get_arrow_trace()]
        start = self._tune + first
        count = tables[0].num_rows - start
        if count <= 0:
            return None
        return self._as_tree([table.slice(start, count) for table in tables])

    def result(self) -> xr.DataTree | None:
        length = self._tables[0].num_rows
        if length <= self._tune and length < self._total:
            return None
        return self._as_tree(self._tables)


def run_chains(
    model: pm.Model,
    supervisor: Supervisor,
    compiled: Any,
    *,
    chains: int,
    seed: int,
    progress_callback: Any,
    **options: Any,
) -> list[xr.DataTree | None]:
    """Take the place of ``nutpie.sample``, and return each chain apart.

    Each chain gets a sampler of its own. One that is aborted starts its waiting chains all the
    same, on two threads at once.
    """
    gate = _Gate(compiled, supervisor)
    trees: list[xr.DataTree | None] = [None] * chains
    for index, own_seed in enumerate(np.random.default_rng(seed).integers(2**63, size=chains)):
        supervisor.begin(index)
        if not gate.open():
            break
        started = time.monotonic()
        chain = _Chain(gate, options | {"chains": 1, "seed": int(own_seed)})
        chain.run(supervisor)
        seconds = time.monotonic() - started
        trees[index] = tree = chain.result()
        if tree is not None:
            patch_nutpie_idata(tree, model, sampling_time=seconds)
    return trees
