"""The base class of the package's Ops, which lets the C linker call their ``perform``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.c.type import Generic
from pytensor.tensor.type import TensorType

from platoon_ops._compat.pytensor import PortableCOp


def is_float(variable: Variable) -> bool:
    """Whether a variable has a real floating-point dtype. Only those carry gradients here."""
    return str(getattr(variable.type, "dtype", "")).startswith("float")


class _Performer:
    """A callable through which C code runs a node's ``perform``, and gets a tuple of outputs."""

    def __init__(self, node: Apply) -> None:
        self.node = node

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        storage: list[list[Any]] = [[None] for _ in self.node.outputs]
        self.node.op.perform(self.node, inputs, storage)
        return tuple(
            np.asarray(value) if isinstance(out.type, TensorType) else int(value)
            for out, (value,) in zip(self.node.outputs, storage, strict=True)
        )


class PerformOp(PortableCOp):
    """An Op whose ``perform`` serves both the Python and the C linkers.

    It is never constant-folded: its result may depend on the rank, and compiling must not
    communicate. The linker that makes one C function of a whole graph needs C code for every node,
    so :meth:`c_code` gives it a call back into Python.
    """

    params_type = Generic()

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def make_thunk(self, *args: Any, **kwargs: Any) -> Any:
        # Skip COp's version, which would compile C code only to call ``perform`` from it.
        return Op.make_thunk(self, *args, **kwargs)

    def debug_perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        """What DebugMode runs. It then leaves the C code alone, which only calls ``perform``."""
        self.perform(node, inputs, storage)

    def get_params(self, node: Apply) -> _Performer:
        if not hasattr(node.tag, "performer") or node.tag.performer.node is not node:
            node.tag.performer = _Performer(node)
        return node.tag.performer

    def c_code_cache_version(self) -> tuple[int, ...]:
        return ()  # Do not cache: the key would hold this process's sequence keys.

    def c_code(
        self, node: Apply, name: str, inputs: list[str], outputs: list[str], sub: dict[str, str]
    ) -> str:
        codes = ""  # The format for PyObject_CallFunction: O for an array, and L for a token.
        arguments = ""
        stores = ""  # The statements that move the results into the output variables.
        for variable, value in zip(node.inputs, inputs, strict=True):
            tensor = isinstance(variable.type, TensorType)
            codes += "O" if tensor else "L"
            arguments += f", ({'PyObject*' if tensor else 'long long'}) {value}"
        for index, (variable, value) in enumerate(zip(node.outputs, outputs, strict=True)):
            item = f"PyTuple_GET_ITEM(results, {index})"
            if isinstance(variable.type, TensorType):
                stores += f"Py_XDECREF({value}); {value} = (PyArrayObject*) Py_NewRef({item});\n"
            else:
                stores += f"{value} = PyLong_AsLongLong({item});\n"
        return f"""{{
            PyObject* results = PyObject_CallFunction({sub["params"]}, "({codes})"{arguments});
            if (!results) {sub["fail"]}
            {stores}
            Py_DECREF(results);
        }}"""
