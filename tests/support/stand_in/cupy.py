"""As much of CuPy as the exchanges use, on host memory and the stand-in's streams.

Its arrays are not NumPy's and refuse to become so in silence, as CuPy's do. Each operation first
waits for the current stream and then runs at once, which keeps the stream's order.
"""

import ctypes
import operator
import threading
from types import SimpleNamespace

import numpy as np

from stand_in import library

_driver = ctypes.CDLL(str(library()))
_thread = threading.local()
_context = ctypes.c_void_p()
_driver.cuCtxGetCurrent(ctypes.byref(_context))


class Stream:
    def __init__(self, non_blocking=False):
        handle = ctypes.c_void_p()
        assert _driver.cuStreamCreateWithPriority(ctypes.byref(handle), int(non_blocking), 0) == 0
        self.ptr = handle.value

    @classmethod
    def from_external(cls, other):
        stream = cls.__new__(cls)
        stream.ptr = other.__cuda_stream__()[1]
        return stream

    def synchronize(self):
        _driver.cuCtxSetCurrent(_context)  # As a call of CUDA's runtime does.
        assert _driver.cuStreamSynchronize(ctypes.c_void_p(self.ptr)) == 0

    def __enter__(self):
        self._outer, _thread.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _thread.stream = self._outer


_NULL_STREAM = Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, 0)))


def get_current_stream():
    return getattr(_thread, "stream", _NULL_STREAM)


cuda = SimpleNamespace(Stream=Stream, get_current_stream=get_current_stream)


def _unwrap(x):
    if isinstance(x, list | tuple):
        return type(x)(map(_unwrap, x))
    if isinstance(x, np.ndarray):
        raise TypeError("A NumPy array cannot be an operand on the GPU.")
    return x._host if isinstance(x, ndarray) else x


def _on_device(function):
    def call(*arguments, **options):
        get_current_stream().synchronize()
        result = function(*_unwrap(arguments), **options)
        return None if result is None else ndarray(np.asarray(result))

    return call


class ndarray:
    __module__ = "cupy"

    def __init__(self, host):
        self._host = host
        self.shape, self.dtype, self.ndim = host.shape, host.dtype, host.ndim
        self.size, self.nbytes, self.flags = host.size, host.nbytes, host.flags
        self.data = SimpleNamespace(ptr=host.ctypes.data if host.size else 0)
        self.device = SimpleNamespace(id=0)

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__ | {"version": 2}

    @property
    def T(self):
        return ndarray(self._host.T)

    def get(self, out=None):
        get_current_stream().synchronize()
        if out is None:
            return self._host.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._host
        return out

    def astype(self, dtype, copy=True):
        if dtype == self.dtype and not copy:
            return self
        return _on_device(np.ndarray.astype)(self, dtype)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    def __array_function__(self, function, types, arguments, options):
        return _on_device(function)(*arguments, **options)

    def __len__(self):
        return len(self._host)

    def __bool__(self):
        return bool(self.get())


for _name in ("reshape", "view", "copy", "all"):
    setattr(ndarray, _name, _on_device(getattr(np.ndarray, _name)))
for _name in ("getitem", "setitem", "add", "iadd", "mul", "truediv", "eq"):
    setattr(ndarray, f"__{_name}__", _on_device(getattr(operator, _name)))


def asarray(x, order=None):
    if isinstance(x, ndarray):
        if order == "C" and not x.flags.c_contiguous:
            return x.copy()
        return x
    if isinstance(x, np.ndarray | np.generic | list):
        host = np.array(x, order="C")
        if host.ndim == 0 and host == 0:  # CuPy clears the memory, even for a negative zero.
            host[...] = 0
        return ndarray(host)
    if isinstance(x, SimpleNamespace):
        x = SimpleNamespace(__array_interface__=x.__cuda_array_interface__ | {"version": 3})
    return ndarray(np.asarray(x))  # A view. On the CPU, XLA's buffers have only NumPy's interface.


def asnumpy(x):
    return x.get()


def empty(shape, dtype):
    """New memory holds NaN or -1, so that a part that is never written shows."""
    host = np.empty(shape, dtype)
    host.reshape(-1).view(np.uint8)[:] = 255
    return ndarray(host)


def __getattr__(name):
    if name in ("zeros", "full", "where", "isnan", "concatenate"):
        return _on_device(getattr(np, name))
    if name in ("add", "multiply", "maximum", "minimum"):
        return _on_device(getattr(np, name))
    raise AttributeError(name)
