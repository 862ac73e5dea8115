"""``sharding.function``, which compiles a serial program for all ranks, and ``explain``."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable

from channel import Mesh
from channel.extend import integer, rank_and_size
from platoon_ops.sharding._function import BaseFunction, ShardedFunction
from platoon_ops.sharding._request import Request, Spec
from platoon_ops.sharding._serial import Serial
from platoon_ops.sharding._spec import Grid
from platoon_ops.sharding._storage import storage_of
from platoon_ops.sharding._warm.caller import WarmFunction


def _grid(mesh: Mesh | Mapping[str, int] | None, size: int) -> Grid:
    """The mesh for ``size`` ranks, which need not be running."""
    if mesh is None:
        return Grid(("ranks",), (size,))
    if isinstance(mesh, Mesh):
        grid = Grid.of(mesh)
    elif isinstance(mesh, Mapping) and all(isinstance(name, str) for name in mesh):
        grid = Grid(tuple(mesh), tuple(integer(n, "A mesh's length") for n in mesh.values()))
    else:
        raise TypeError(
            f"mesh must come from Worker().mesh(), or be like {{'data': 2, 'model': 2}}, "
            f"not {mesh!r}."
        )
    if not grid.shape or min(grid.shape) < 1 or math.prod(grid.shape) != size:
        raise ValueError(
            f"The mesh ({grid}) does not fit {size} rank(s). The launcher sets their number, and "
            "in plain Python ranks= does."
        )
    return grid


def _default_shard(serial: Serial) -> dict[Variable, Spec]:
    """The first axis of the array that has the most axes, which is the data more often than not.

    Among equals an input comes first, and then the largest. What is updated is no data.
    """

    def promise(x: Variable) -> tuple[int, float]:
        if isinstance(x, SharedVariable):
            return x.type.ndim, x.get_value(borrow=True).shape[0]
        return x.type.ndim, x.data.shape[0] if isinstance(x, Constant) else math.inf

    arrays = [
        x
        for x in dict.fromkeys([*serial.inputs, *serial.leaves])
        if getattr(x.type, "ndim", 0) and x.type.shape[0] != 1
        if x not in serial.updates and not storage_of(x)
    ]
    return {max(arrays, key=promise): 0} if arrays else {}


def function(
    inputs: Sequence[Any],
    outputs: Any = None,
    *,
    shard: Mapping[Variable, Spec] | None = None,
    mesh: Mesh | Mapping[str, int] | None = None,
    local: Iterable[Variable] = (),
    random: str = "serial",
    ranks: int | None = None,
    **options: Any,
) -> BaseFunction:
    """Compile a serial program to run on all ranks, with the results of ``pytensor.function``.

    All ranks make the function together, and call it together with the same whole arrays. Each
    reads only its blocks, and all get the whole results. Or one process passes ``ranks``, and uses
    the function just as it would a serial one.

    Parameters
    ----------
    inputs, outputs, **options
        As for ``pytensor.function``, with ``updates``, ``givens``, ``mode`` and the others.
    shard : dict
        How to split any variables of the graph. Give the number of the axis to split over all
        ranks, or a tuple that has, for each axis, None, the name of a mesh axis or several names.
        The rest is inferred. A shared variable that is split is from then on stored in blocks, and
        :func:`get_value` reads it.
    mesh : Mesh or dict, optional
        From ``Worker().mesh``, or the axes' names and lengths, as in ``{"data": 2, "model": 2}``.
        By default, that of the variables that are stored in blocks already.
    local : list of variables
        The inputs and outputs that pass as this rank's block, which may have any length.
    random : {"serial", "independent"}
        By default every rank makes all random draws, so that they are the serial program's. With
        ``"independent"`` each block has a stream of its own, and costs only its own draws.
    ranks : int, optional
        Run on this many processes of this host, which stay warm between calls. Shared variables
        then stay whole and readable in this process. Under a launcher, the job's ranks are used
        instead. Without ``shard``, it splits the first axis of the array that has the most axes.

    Examples
    --------
    >>> from platoon_ops import sharding
    >>> x, w = pt.dmatrix("x"), pytensor.shared(np.ones(2), "w")
    >>> cost = ((x @ w) ** 2).mean()
    >>> updates = {w: w - 0.01 * pytensor.grad(cost, w)}
    >>> step = sharding.function([x], cost, updates=updates, shard={x: 0})
    >>> step([[1, 0], [0, 2], [2, 2]])
    array(7.)
    >>> w.get_value()
    array([0.94, 0.92])
    """
    serial = Serial(inputs, outputs, options)
    if ranks is not None and integer(ranks, "ranks") < 1:
        raise ValueError(f"ranks must be 1 or more, not {ranks}.")
    if ranks is not None and shard is None:
        shard = _default_shard(serial)
    _, running = rank_and_size()
    size = int(ranks) if ranks is not None and running == 1 else running
    storages = [storage for x in serial.leaves if (storage := storage_of(x))]
    grid = storages[0].grid if storages and mesh is None else _grid(mesh, size)
    request = Request.checked(shard, grid, local, random)
    everything = [*serial.results, *serial.updates, *serial.givens.values()]
    request.check_graph(serial.inputs, serial.outputs, everything)
    kind = ShardedFunction if size == running else WarmFunction
    return kind(serial, request, options)


def explain(f: BaseFunction) -> None:
    """Print a function's plan on rank 0: what is split, what travels, and what all ranks repeat.

    The sizes are those on one rank, with ``?`` for a length that is known only at run time.

    Examples
    --------
    >>> from platoon_ops import sharding
    >>> x = pt.tensor("x", shape=(None, 3))
    >>> sharding.explain(sharding.function([x], x.sum(0), shard={x: 0}))
    Mesh: ranks=2
    Variables:
      x: axis 0 split over ranks
    Exchanges:
      all_reduce over ranks: float64 (3), 24 bytes; from ...
    Repeated on every rank:
      none
    """
    if not isinstance(f, BaseFunction):
        raise TypeError(f"explain takes a function made by sharding.function, not {f!r}.")
    if rank_and_size()[0] == 0:
        print(f._plan_text())
