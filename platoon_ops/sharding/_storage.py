"""Shared variables of which each rank stores one block.

The block lives in a shared variable of its own, which all sharded functions use. The user's
variable holds a ``_Elsewhere`` in place of its array, so that any other way of reading it raises.
If the user puts an array there, by ``set_value`` or through a serial function, it is split before
the next use.
"""

from typing import Any, NoReturn

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from channel import PlatoonError, Worker
from platoon_ops.sharding._annotations import block_in, record_spread, spread_of
from platoon_ops.sharding._layout import Axis, Layout
from platoon_ops.sharding._lines import name_of
from platoon_ops.sharding._partition import Partition
from platoon_ops.sharding._replicas import assert_same_on_all_ranks
from platoon_ops.sharding._spec import Grid, Shard, Sharding


class _Elsewhere:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, stored in blocks: use sharding.get_value>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PlatoonError(
            f"Each rank stores only its block of {self._name}. Read it with sharding.get_value, on "
            "all ranks, or in a function made by sharding.function."
        )

    __getattr__ = __array__ = __deepcopy__ = __copy__ = __reduce_ex__ = _refuse
    __getitem__ = __setitem__ = __len__ = __iter__ = __bool__ = __float__ = _refuse


class Storage:
    def __init__(self, variable: SharedVariable, grid: Grid, sharding: Sharding) -> None:
        self.grid, self.sharding = grid, sharding
        self._variable, self._cell = variable, variable.container.storage
        self._elsewhere = _Elsewhere(name_of(variable))
        open_shape = (None,) * variable.ndim
        self.block = pytensor.shared(
            np.zeros((0,) * variable.ndim, variable.dtype), variable.name, shape=open_shape
        )
        self.shape: tuple[int, ...] = ()
        self.refresh()
        record_spread(variable, self)

    def refresh(self) -> None:
        """Split the array that the user's variable has been given, if it has been given one."""
        if self._cell[0] is not self._elsewhere:
            self.store(self._cell[0])

    def store(self, whole: np.ndarray) -> None:
        assert_same_on_all_ranks([(name_of(self._variable), whole)])
        axes = [
            Axis.even(length, self.grid.count(self.sharding.where(Shard(k))))
            for k, length in enumerate(whole.shape)
        ]
        layout = Layout.regrouped(Partition(self.grid.shape, self.grid.ranks), self.sharding, axes)
        self.block.set_value(np.array(whole[block_in(layout).slices], order="C"), borrow=True)
        record_spread(self.block, layout)
        self.shape, self._cell[0] = whole.shape, self._elsewhere

    def gathered(self) -> np.ndarray:
        self.refresh()
        value = np.asarray(self.block.get_value(borrow=True))
        for axis, mesh_axes in self.sharding.split_axes.items():
            value = Worker().all_gather(
                value, axis=axis, group=self.grid.group(mesh_axes), name="get_value"
            )
        return np.ascontiguousarray(value)


def storage_of(x: Variable) -> Storage | None:
    record = spread_of(x)
    return record if isinstance(record, Storage) else None


def stored_part(item: Any) -> Any:
    """The variable that holds this rank's part of a shared variable. Anything else is returned."""
    if storage := storage_of(item):
        storage.refresh()
        return storage.block
    return item


def _shared(variable: Any, caller: str) -> SharedVariable:
    if not isinstance(variable, SharedVariable):
        raise TypeError(f"sharding.{caller} takes a shared variable, not {variable!r}.")
    return variable


def get_value(variable: SharedVariable) -> Any:
    """Return a shared variable's whole value, however it is stored. All ranks call it together.

    Examples
    --------
    >>> from platoon_ops import sharding
    >>> w = pytensor.shared(np.arange(4.0), "w")
    >>> double = sharding.function([], updates={w: 2 * w}, shard={w: 0})
    >>> _ = double()
    >>> sharding.get_value(w)
    array([0., 2., 4., 6.])
    """
    storage = storage_of(_shared(variable, "get_value"))
    return storage.gathered() if storage else variable.get_value()


def set_value(variable: SharedVariable, value: Any) -> None:
    """Set a shared variable's whole value. All ranks pass the same, and each keeps its block.

    Examples
    --------
    >>> from platoon_ops import sharding
    >>> w = pytensor.shared(np.zeros(4), "w")
    >>> total = sharding.function([], w.sum(), shard={w: 0})
    >>> sharding.set_value(w, [1, 2, 3, 4])
    >>> total()
    array(10.)
    """
    if storage := storage_of(_shared(variable, "set_value")):
        storage.store(variable.type.filter(value))
    else:
        variable.set_value(value)
