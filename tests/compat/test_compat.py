"""The reliance on other libraries' internals stays in one place, and fails loudly."""

import ast
import inspect
from pathlib import Path

import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pushforward

import platoon_ops as po
from channel import PlatoonError
from platoon_ops._compat import call_stack

pytestmark = pytest.mark.core

PACKAGE = Path(po.__file__).parent
LIBRARIES = ("pytensor", "numba", "jax", "pymc")
#: Private names that are not ours, and that come from no such library.
STANDARD = {"_replace", "_fields", "_asdict"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def names_we_define(trees):
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) == "self" else [])
    return names


def foreign_private_names(tree, ours):
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] in LIBRARIES:
            words = [*node.module.split("."), *(alias.name for alias in node.names)]
            found.update(word for word in words if is_private(word) or word == "unsafe")
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            found.update({node.attr} - ours - STANDARD)
    return found


def test_private_names_of_other_libraries_are_used_in_compat_alone():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    ours = names_we_define(trees.values())
    found = {path: foreign_private_names(tree, ours) for path, tree in trees.items()}
    assert {"_vectorize_node", "_features"} <= found[PACKAGE / "_compat" / "pytensor.py"]
    assert {path: n for path, n in found.items() if n and path.parent.name != "_compat"} == {}


def take_gradient(x):
    return pytensor.grad(po.all_reduce(x), x)


def push_forward(x):
    return pushforward(po.all_reduce(x), x, x, use_op_pushforward=True)


def loop(x):
    return pytensor.scan(po.all_reduce, None, [x], n_steps=2, return_updates=False)


@pytest.mark.parametrize(
    ("function", "word", "build"),
    [
        (pytensor.grad, "grad", take_gradient),
        (pytensor.gradient._pushforward_direct, "pushforward", push_forward),
        (pytensor.scan, "scan", loop),
    ],
)
def test_a_renamed_function_of_pytensor_is_an_error(monkeypatch, function, word, build):
    function = inspect.unwrap(function)  # Importing ``parallel`` wraps two of them.
    call_stack.check_call_stack.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(function, "__code__", function.__code__.replace(co_name="renamed"))
        with pytest.raises(PlatoonError, match=f"cannot recognise calls of {word} in PyTensor"):
            build(pt.dscalar())
    assert build(pt.dscalar()).dtype == "float64"
