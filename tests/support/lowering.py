"""What XLA is given for a PyTensor function that was compiled with ``mode="JAX"``."""

import re


def lowered_text(function, *arguments, platform=None):
    """The StableHLO of ``function(*arguments)``, without running it.

    ``platform="cuda"`` gives the text for a GPU on any machine, where JAX refuses a callback.
    """
    import jax

    explicit = zip(function.maker.fgraph.inputs, arguments, strict=False)
    values = [variable.type.filter(x, allow_downcast=True) for variable, x in explicit]
    values += [cell.storage[0] for cell in function.input_storage[len(values) :]]
    traced = jax.jit(function.vm.jit_fn).trace(*values)
    return traced.lower(lowering_platforms=platform and (platform,)).as_text()


def python_callbacks(text):
    """The targets of the custom calls in a lowered text that call back into Python."""
    targets = re.findall(r"custom_call @([\w.$]+)", text)
    return [target for target in targets if re.search("callback|python", target)]


def assert_no_python_callback(function, *arguments, platform=None):
    """Check the lowered text of ``function(*arguments)``, and return it."""
    text = lowered_text(function, *arguments, platform=platform)
    callbacks = python_callbacks(text)
    assert not callbacks, f"The lowered function calls Python: {callbacks}"
    return text
