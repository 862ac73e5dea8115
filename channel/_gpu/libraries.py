"""The CUDA driver and NCCL, as shared libraries."""

import ctypes
import functools
import sys
from pathlib import Path

_NCCL = "libnccl.so.2"


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def nccl() -> ctypes.CDLL | None:
    """The NCCL of NVIDIA's wheel, which JAX uses too; else the system's; else None."""
    wheels = [Path(folder, "nvidia", "nccl", "lib", _NCCL) for folder in sys.path]
    try:
        return ctypes.CDLL(str(next(filter(Path.exists, wheels), _NCCL)))
    except OSError:
        return None


def describe_failure(function: str, code: int) -> str:
    """Say that a function has failed, with its library's words for the code."""
    reason = ctypes.c_char_p()
    if function.startswith("cu"):
        driver().cuGetErrorString(code, ctypes.byref(reason))
    elif function.startswith("nccl") and (library := nccl()):
        library.ncclGetErrorString.restype = ctypes.c_char_p
        reason.value = library.ncclGetErrorString(code)
    return f"{function} gave error {code}" + (f" ({reason.value.decode()})" if reason.value else "")


def current_context() -> ctypes.c_void_p:
    """This thread's CUDA context. Another thread needs it in order to use the same GPU."""
    context = ctypes.c_void_p()
    driver().cuCtxGetCurrent(ctypes.byref(context))
    return context


def bus_id() -> str:
    """The PCI address of this thread's GPU."""
    device, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    driver().cuCtxGetDevice(ctypes.byref(device))
    driver().cuDeviceGetPCIBusId(text, len(text), device)
    return text.value.decode()
