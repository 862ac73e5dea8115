"""Running a serial PyTensor program on many ranks. The user names what is split, and no more."""

from platoon_ops.sharding._api import explain, function
from platoon_ops.sharding._partitioner import partition
from platoon_ops.sharding._signature import register_rule
from platoon_ops.sharding._storage import get_value, set_value

__all__ = ["explain", "function", "get_value", "partition", "register_rule", "set_value"]
