"""Making a repeated eager call as quick as an exchange in a compiled graph.

Checking a call's arguments and building its frame takes Python far longer than a small exchange
takes. But all of that depends only on the line of the call, on its arrays' dtypes and shapes, and
on its other arguments. So the first such call is watched. If it turns out to be one exchange
straight on the caller's arrays, it is recorded, and ``channel._native.replay`` repeats it from then
on. The ranks compare their headers in every call, as always.
"""

import array
import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np

from channel._core.abi import Delivery, Interpreter, Phase, RecordedCall
from channel._core.frames import Operand, frame_words
from channel._core.group import Group
from channel._core.util import is_users
from channel._diagnostics.labels import FIRST_RUN_IS_OVER, LabelsDifferHarmlessly
from channel._runtime.dispatch import WATCHED_CALLS, NativeCall
from channel._runtime.loader import load_engine

Method = TypeVar("Method", bound=Callable[..., Any])

_MOST_RECORDED = 256  #: For each method. Past this, it begins again with none.
#: A key has only the identity of an argument that is no array, so its value must never change.
_IMMUTABLE = (type(None), bool, int, str, Group)
_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    """Python's ``PyMethodDef``."""

    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    ]


_DEFINITION = _MethodDefinition(b"replay", None, _METH_FASTCALL)
_INTERPRETER = Interpreter(object.__basicsize__, id(np.ndarray), id(list), id(np.empty), id(None))


def _load_and_replay(*_: object) -> Any:
    """Put the native function in this one's place, which cannot be done at import."""
    global _replay
    _DEFINITION.function = load_engine().replay
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    _replay = new_function(ctypes.addressof(_DEFINITION), ctypes.addressof(_INTERPRETER), None)
    return b""


_replay: Callable[..., Any] = _load_and_replay


def replayed(method: Method) -> Method:
    """Decorate an eager exchange, whose first argument after ``self`` is what it exchanges."""
    recorded: dict[bytes, tuple[object, ...]] = {}
    # The others return that argument itself, so a number must stay a number.
    converts_numbers = method.__name__ not in ("send", "barrier")

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            outcome = _replay(recorded, arguments, keywords)
            if type(outcome) is not bytes:
                return outcome
            if converts_numbers and len(arguments) > 1 and _is_number(arguments[1]):
                arguments = (arguments[0], np.asarray(arguments[1]), *arguments[2:])
                outcome = _replay(recorded, arguments, keywords)
                if type(outcome) is not bytes:
                    return outcome
        except LabelsDifferHarmlessly:
            outcome = None
        if outcome is None:  # Another rank has passed a pandas object.
            return _call_with(FIRST_RUN_IS_OVER, True, method, arguments, keywords)
        if not outcome or not is_users(caller := sys._getframe(1)):
            return method(*arguments, **keywords)

        native_calls: list[NativeCall] = []
        result = _call_with(WATCHED_CALLS, native_calls, method, arguments, keywords)
        if len(native_calls) == 1 and (
            entry := _record(native_calls[0], arguments[1:], keywords, result)
        ):
            if len(recorded) >= _MOST_RECORDED:
                recorded.clear()
            recorded[outcome] = (*entry, caller.f_code, arguments[0])
        return result

    return cast(Method, call)


def _is_number(x: object) -> bool:
    return type(x) in (bool, int, float, complex) or isinstance(x, np.number | np.bool_)


def _call_with(
    variable: ContextVar[Any],
    value: object,
    method: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> Any:
    token = variable.set(value)
    try:
        return method(*arguments, **keywords)
    finally:
        variable.reset(token)


def _items(value: object) -> list[Any]:
    return value if type(value) is list else [value]


def _addresses(arrays: Sequence[np.ndarray]) -> list[int]:
    return [x.ctypes.data for x in arrays]


def _record(
    native: NativeCall, arguments: Sequence[Any], keywords: dict[str, Any], result: Any
) -> tuple[object, ...]:
    """The address of a RecordedCall and all that it needs; or nothing if it cannot be repeated."""
    site, operands, route, phase = native
    values = [x for value in (*arguments, *keywords.values()) for x in _items(value)]
    arrays = [x for x in values if type(x) is np.ndarray]
    others = [x for x in values if type(x) is not np.ndarray]
    if phase != Phase.WHOLE or any(type(x) not in _IMMUTABLE for x in others):
        return ()
    inputs = _items(arguments[0]) if arguments else []
    if any(type(x) is not np.ndarray for x in inputs) or any(x.sizes for x in operands):
        return ()
    if [x.src for x in operands] != _addresses(inputs):  # They were copied or converted.
        return ()
    delivery = _delivery(operands, arguments, arrays[len(inputs) :], result)
    if delivery is None:
        return ()
    frame = array.array("q", frame_words(site.exchange, operands, route))
    is_new = delivery in (Delivery.NEW_ARRAY, Delivery.NEW_LIST)
    result_types = tuple((x.shape, x.dtype) for x in _items(result)) if is_new else ()
    record = RecordedCall(site.address, frame.buffer_info()[0], delivery, id(result_types))
    # While these are alive, no other object can get an address that the key holds.
    keyed = others, list(keywords), [x.dtype for x in arrays]
    return ctypes.addressof(record), record, site, frame, result_types, keyed


def _delivery(
    operands: Sequence[Operand], arguments: Sequence[Any], dests: list[np.ndarray], result: Any
) -> Delivery | None:
    """What became of a call's results; None if Python had more to do with them."""
    written = [x.dst for x in operands]
    if result is None and written == _addresses(dests):
        return Delivery.INTO_DEST if dests else Delivery.NOTHING
    if dests or not operands:
        return None
    if result is arguments[0] and not any(written):
        return Delivery.ARGUMENT
    results = _items(result)
    are_own = all(type(x) is np.ndarray and x.base is None for x in results)
    if are_own and written == _addresses(results):
        return Delivery.NEW_LIST if type(result) is list else Delivery.NEW_ARRAY
    return None
