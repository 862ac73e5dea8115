"""The function as the process that has the ranks sees it."""

import _thread
import contextlib
import itertools
import math
import pickle
import warnings
import weakref
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode

from channel.extend import PeerEnded, WarmSession
from platoon_ops._compat.functions import checked_arguments, references_from_generated_code
from platoon_ops.sharding._function import BaseFunction
from platoon_ops.sharding._lines import name_of
from platoon_ops.sharding._request import Request
from platoon_ops.sharding._serial import Serial
from platoon_ops.sharding._warm import rank
from platoon_ops.sharding._warm.interrupts import DeferredInterrupt
from platoon_ops.sharding._warm.memory import Buffer
from platoon_ops.sharding._warm.program import Program
from platoon_ops.sharding._warm.values import (
    LOCK,
    Argument,
    GeneratorHandle,
    Handle,
    is_array,
    resident,
    value_of,
)

_numbers = itertools.count()


def _drop(session: WarmSession, number: int) -> None:
    # Ranks that fail in this have let go of the function too.
    with session, contextlib.suppress(Exception):
        if session.is_open:
            session.request(rank.drop, number)


def _drop_soon(session: WarmSession, number: int) -> None:
    # From another thread, since the collector may strike while this one talks to the ranks. It may
    # also strike while this one holds a lock of the threading module.
    _thread.start_new_thread(_drop, (session, number))


def _raise_refusal(answers: list[Any]) -> None:
    errors = [pickle.loads(each.pickled) for each in answers if isinstance(each, rank.Refusal)]
    if errors:  # A rank that only missed another has less to say.
        raise min(errors, key=lambda error: isinstance(error, PeerEnded))


class WarmFunction(BaseFunction):
    """A sharded function that runs on warm ranks, and is used as a serial one is."""

    def __init__(self, serial: Serial, request: Request, options: dict[str, Any]) -> None:
        super().__init__(serial, request, options)
        if request.local:
            raise ValueError(
                "local is for a script that a launcher runs, whose ranks have blocks of their own. "
                "With ranks= in plain Python, pass and get whole arrays."
            )
        self.name = options.get("name")
        shared = self.get_shared()
        self._residents = [(resident(x), x in serial.updates) for x in shared]
        self._program = Program.pack(serial, request, options, shared)
        # It computes nothing, and is there to check the arguments.
        self._checker = pytensor.function(
            serial.specs, [], mode=Mode("py", None), on_unused_input="ignore", profile=False
        )
        self._number = next(_numbers)
        self._session = WarmSession(math.prod(request.grid.shape))
        weakref.finalize(self, _drop_soon, self._session, self._number).atexit = False
        with self._session, LOCK:
            caught = self._load()
        for warning in caught:
            warnings.warn(warning, stacklevel=3)

    def _load(self) -> list[Warning]:
        """Have the ranks compile the program, for the first time or since they are new."""
        self._arguments = [Argument() for _ in self._serial.inputs]
        self._outputs = [Buffer() for _ in self._serial.outputs]
        for buffer in self._outputs:
            buffer.resize((0,), np.dtype(np.uint8))
        unused = references_from_generated_code() if self._residents else {}
        for each, _ in self._residents:
            each.move_in(unused)
        handles = [each.current(is_updated) for each, is_updated in self._residents]
        #: The handles that the ranks have.
        self._sent: list[Handle | None] = [*handles]
        self._sent += [None] * (len(self._arguments) + len(self._outputs))
        self._is_loaded = False
        answers = self._session.open(rank.load, self._number, self._program, handles)
        _raise_refusal(answers)
        self._is_loaded = True
        return answers[0]

    def _make_ready(self) -> None:
        if not (self._is_loaded and self._session.is_open):
            self._load()

    def __getattr__(self, name: str) -> Any:
        hint = " Its ranks have that." if name in ("maker", "profile") else ""
        raise AttributeError(f"A function with ranks= has no attribute {name!r}.{hint}")

    def _ask(self, question: Any, *args: Any) -> str:
        with self._session, LOCK:
            self._make_ready()
            return self._session.request(question, self._number, *args)[0]

    def _plan_text(self) -> str:
        return self._ask(rank.plan_text)

    def dprint(self, file: Any = None, **options: Any) -> Any:
        """Print the compiled graph of rank 0, as PyTensor's ``Function.dprint`` does."""
        text = self._ask(rank.graph_text, options)
        if file == "str":
            return text
        print(text, end="", file=file)
        return file

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._session, LOCK:
            values = checked_arguments(self._checker, args, kwargs)
            self._make_ready()
            handles = [each.current(is_updated) for each, is_updated in self._residents]
            handles += [each.handle(values, k) for k, each in enumerate(self._arguments)]
            handles += [buffer.place for buffer in self._outputs]
            changes = {k: new for k, new in enumerate(handles) if new is not self._sent[k]}
            with DeferredInterrupt():
                answers = self._request_call(changes)
                self._sent[:] = handles
                _raise_refusal(answers)
                outputs, new_values = answers[0]
                self._set_values(new_values)
            return self._serial.results_like(list(map(_result, self._outputs, outputs)))

    def _request_call(self, changes: dict[int, Handle]) -> list[Any]:
        try:
            return self._session.request(rank.call, self._number, changes)
        except BaseException as error:
            if names := ", ".join(map(name_of, self._serial.updates)):
                error.add_note(f"The call was cut short, and may have updated {names} in part.")
            raise

    def _set_values(self, new_values: dict[int, Any]) -> None:
        for number, new in new_values.items():
            cell = self._residents[number][0].cell
            cell[0] = value_of(new, cell[0]) if isinstance(new, GeneratorHandle) else new


def _result(buffer: Buffer, output: tuple[tuple[int, ...], str] | list[Any]) -> Any:
    """An output's value, in memory of its own. The buffer grows to hold the next of that size."""
    if isinstance(output, list):
        (value,) = output
        if is_array(value):
            buffer.resize(value.shape, value.dtype)
        return value
    return buffer.read(*output)
