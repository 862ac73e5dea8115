"""Noticing random draws that all ranks may make alike, each for its own block."""

import warnings
from collections.abc import Iterable

from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.random.op import RandomVariable

from platoon_ops.parallel._serial_graph import is_elementwise
from platoon_ops.sharding._annotations import REPLICATED, mark_of
from platoon_ops.sharding._layout import Layout


def _is_draw(x: Variable) -> bool:
    return x.owner is not None and isinstance(x.owner.op, RandomVariable)


def _may_be_seeded_alike(draw: Apply) -> bool:
    """Whether a draw's generator is a shared variable that is not marked as each rank's own."""
    generator = draw.inputs[0]
    while _is_draw(generator):  # It is the state that an earlier draw has left.
        generator = generator.owner.inputs[0]
    return isinstance(generator, SharedVariable) and mark_of(generator).kind == REPLICATED


def warn_of_repeated_draws(block: Variable, model: Variable, layout: Layout) -> None:
    """Warn if ``block`` is computed elementwise from a draw that spans an axis which is split.

    The search stops at the block ``model``, which has been through it already. The seeds are not
    compared, since building a graph sends nothing.
    """

    def operands(x: Variable) -> Iterable[Variable]:
        goes_on = x is not model and x.owner is not None and is_elementwise(x.owner)
        return x.owner.inputs if goes_on else ()

    if layout.partition.rank != 0:
        return
    for x in walk([block], operands):
        if x is model or not (_is_draw(x) and _may_be_seeded_alike(x.owner)):
            continue
        spanned = {k for k, n in enumerate(x.type.shape, block.ndim - x.ndim) if n != 1}
        if spanned.intersection(layout.sharding.split_axes):
            warnings.warn(
                "Each rank makes this random draw for its own block, so ranks with one seed get "
                "the same numbers. Draw with size=d.shape and use the result on the whole tensor, "
                "as in d * mask. If the seeds differ already, mark the generator with "
                "training.per_rank.",
                RuntimeWarning,
                stacklevel=3,
            )
            return
