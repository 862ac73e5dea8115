"""Repeating an eager call without Python. ``channel._replay`` records the calls, and says why.

A call's *key* holds the place from which it is made, the dtype, the layout and the shape of each
NumPy array among its arguments or in their lists, and the identity of everything else.
"""

from channel._core.abi import WORD, Delivery, Frame, Interpreter, Phase, RecordedCall
from channel._native.entry import run
from channel._native.support.buffers import buffer_of, frame_bytes
from channel._native.support.intrinsics import (
    address,
    as_frame,
    as_site,
    copy,
    external,
    free,
    helper,
    load,
    malloc,
    routine,
    size_of,
    stack,
    store,
    view,
)
from channel._native.support.progress import new_word


class _Array:
    """NumPy's ``PyArrayObject``, after the head that all objects have."""

    data: int
    ndim: int  #: An int, which fills only the lower half of the word.
    dimensions: int
    strides: int
    base: int
    dtype: int
    flags: int  #: An int too.


class _Key:
    """A key that is being written, and the arrays that it has met."""

    capacity: int  #: Of each of the two tables.
    words: int  #: -> word[capacity]
    n_words: int  #: It goes on counting past the capacity.
    arrays: int  #: -> PyObject*[capacity]
    n_arrays: int


_USUAL_CAPACITY = 48
_LOWER_HALF = 0xFFFFFFFF
_LAYOUT_FLAGS = 0x501  #: NPY_ARRAY_C_CONTIGUOUS, NPY_ARRAY_ALIGNED and NPY_ARRAY_WRITEABLE
_AN_ARRAY, _A_LIST = 1, 2  #: These begin such a part of a key. No object has such an address.

_as_array = view(_Array)
_as_key = view(_Key)
_as_interpreter = view(Interpreter)
_as_recorded_call = view(RecordedCall)
_new_key = stack(size_of(_Key))

_incref = external("Py_IncRef", 1)
_decref = external("Py_DecRef", 1)
_type_of = external("PyObject_Type", 1)
_call = external("PyObject_Call", 3)
_as_integer = external("PyLong_AsLongLong", 1)
_new_bytes = external("PyBytes_FromStringAndSize", 2)
_tuple_size = external("PyTuple_Size", 1)
_tuple_item = external("PyTuple_GetItem", 2)
_new_list = external("PyList_New", 1)
_list_size = external("PyList_Size", 1)
_list_item = external("PyList_GetItem", 2)
_set_list_item = external("PyList_SetItem", 3)
_no_memory = external("PyErr_NoMemory", 0)
_dict_item = external("PyDict_GetItem", 2)
_dict_next = external("PyDict_Next", 4, returns_int=True)
_current_frame = external("PyEval_GetFrame", 0)
_calling_frame = external("PyFrame_GetBack", 1)
_frame_code = external("PyFrame_GetCode", 1)
_frame_instruction = external("PyFrame_GetLasti", 1, returns_int=True)


@helper
def _append(key: _Key, word: int) -> None:
    if key.n_words < key.capacity:
        store(key.words + key.n_words * WORD, word)
    key.n_words += 1


@helper
def _has_type(value: int, wanted: int) -> bool:
    its_type = _type_of(value)
    _decref(its_type)
    return its_type == wanted


@helper
def _append_value(python: Interpreter, key: _Key, value: int) -> None:
    if not _has_type(value, python.array_type):
        _append(key, value)
        return
    if key.n_arrays < key.capacity:
        store(key.arrays + key.n_arrays * WORD, value)
    key.n_arrays += 1
    array = _as_array(value + python.head_bytes)
    _append(key, _AN_ARRAY)
    _append(key, array.dtype)
    _append(key, array.flags & _LAYOUT_FLAGS)
    _append(key, array.ndim & _LOWER_HALF)
    for axis in range(array.ndim & _LOWER_HALF):
        _append(key, load(array.dimensions + axis * WORD))


@helper
def _append_argument(python: Interpreter, key: _Key, argument: int) -> None:
    if not _has_type(argument, python.list_type):
        _append_value(python, key, argument)
        return
    _append(key, _A_LIST)
    _append(key, _list_size(argument))
    for index in range(_list_size(argument)):
        _append_value(python, key, _list_item(argument, index))


@routine
def write_key(python: Interpreter, key: _Key, caller: int, arguments: int, keywords: int) -> int:
    """Allocate the key's tables and fill them. Returns False if there is no memory."""
    key.words = malloc(2 * key.capacity * WORD)
    if not key.words:
        return False
    key.arrays = key.words + key.capacity * WORD
    key.n_words = key.n_arrays = 0
    code = _frame_code(caller)
    _decref(code)  # The frame holds it.
    _append(key, code)
    _append(key, _frame_instruction(caller))
    _append(key, _tuple_size(arguments))
    for index in range(_tuple_size(arguments)):
        _append_argument(python, key, _tuple_item(arguments, index))
    position, name, value = new_word(), new_word(), new_word()
    store(position, 0)
    while _dict_next(keywords, position, name, value):
        _append(key, load(name))
        _append_argument(python, key, load(value))
    return True


@helper
def _data(python: Interpreter, array: int) -> int:
    return _as_array(array + python.head_bytes).data


@helper
def _array_at(key: _Key, index: int) -> int:
    return load(key.arrays + index * WORD)


@helper
def _may_overlap(python: Interpreter, key: _Key, recorded: Frame) -> bool:
    """Whether writing straight to ``dest`` could spoil an input or another result."""
    for index in range(recorded.n_buffers):
        buffer = buffer_of(recorded, index)
        src = _data(python, _array_at(key, index))
        dst = _data(python, _array_at(key, recorded.n_buffers + index))
        if recorded.n_buffers == 1:
            return 0 < abs(src - dst) < buffer.bytes
        # Python has judged only these very places. Sorting the new ones is left to it too.
        if src != buffer.src or dst != buffer.dst:
            return True
    return False


@helper
def _prepare(python: Interpreter, key: _Key, call: RecordedCall, frame: Frame, first: int) -> int:
    """Fill in a frame's addresses. Returns what the call will return, or 0 with an exception set.

    ``first`` is the call's first argument.
    """
    if call.delivery == Delivery.NEW_LIST:
        returned = _new_list(frame.n_buffers)
    elif call.delivery == Delivery.NEW_ARRAY:
        returned = _call(python.empty, _tuple_item(call.result_types, 0), 0)
    else:
        returned = first if call.delivery == Delivery.ARGUMENT else python.none
        _incref(returned)
    for index in range(frame.n_buffers if returned else 0):
        buffer = buffer_of(frame, index)
        buffer.src = _data(python, _array_at(key, index))
        if call.delivery == Delivery.INTO_DEST:
            buffer.dst = _data(python, _array_at(key, frame.n_buffers + index))
        elif call.delivery == Delivery.NEW_ARRAY:
            buffer.dst = _data(python, returned)
        elif call.delivery == Delivery.NEW_LIST:
            result = _call(python.empty, _tuple_item(call.result_types, index), 0)
            if not result:
                _decref(returned)
                return 0
            _set_list_item(returned, index, result)
            buffer.dst = _data(python, result)
    return returned


@helper
def _repeat(python: Interpreter, key: _Key, call: RecordedCall, arguments: int) -> int:
    """Run a recorded call on the key's arrays. Returns its result, or 0 with an exception set."""
    size = frame_bytes(as_frame(call.frame))
    frame = as_frame(malloc(size))
    if not address(frame):
        return _no_memory()
    copy(frame, call.frame, size)
    for index in range(key.n_arrays):  # Python runs during a long wait, and may change a list.
        _incref(_array_at(key, index))
    first = _tuple_item(arguments, 1) if frame.n_buffers else 0
    returned = _prepare(python, key, call, frame, first)
    if returned and run(as_site(call.site), frame, Phase.WHOLE.value):
        _decref(returned)
        returned = 0
    for index in range(key.n_arrays):
        _decref(_array_at(key, index))
    free(frame)
    return returned


@routine
def replay(interpreter: int, parameters: int, count: int) -> int:
    """The Python function ``replay(recorded, arguments, keywords)``, by ``METH_FASTCALL``.

    It serves the method that calls it, whose ``self`` is the first of ``arguments``. ``recorded``
    maps keys to tuples that begin with the address of a RecordedCall. If that call can be repeated,
    its result is returned. If not, the key is returned as bytes, which are empty if Python code did
    not call the method. ``interpreter`` is the address of an Interpreter, as a Python int.
    """
    python = _as_interpreter(_as_integer(interpreter))
    recorded, arguments = load(parameters), load(parameters + WORD)
    keywords = load(parameters + 2 * WORD)
    caller = _calling_frame(_current_frame())
    if not caller:
        return _new_bytes(0, 0)
    key = _as_key(_new_key())
    key.capacity = _USUAL_CAPACITY
    while write_key(python, key, caller, arguments, keywords) and key.n_words > key.capacity:
        free(key.words)
        key.capacity = key.n_words
    _decref(caller)
    if not key.words:
        return _no_memory()
    outcome = _new_bytes(key.words, key.n_words * WORD)
    entry = _dict_item(recorded, outcome) if outcome else 0
    if entry:
        call = _as_recorded_call(_as_integer(_tuple_item(entry, 0)))
        writes = call.delivery == Delivery.INTO_DEST
        if not (writes and _may_overlap(python, key, as_frame(call.frame))):
            _decref(outcome)
            _incref(entry)  # Python may drop it during a long wait.
            outcome = _repeat(python, key, call, arguments)
            _decref(entry)
    free(key.words)
    return outcome
