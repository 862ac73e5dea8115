"""Communication between processes as ordinary, differentiable PyTensor Ops."""

from platoon_ops import link as _link  # noqa: F401 (registers the back ends)
from platoon_ops._checks.warning import ReplicaWarning
from platoon_ops._gradient import grad, value_and_grad
from platoon_ops._verify import verify_grad
from platoon_ops.ops.consume import Consume, consume
from platoon_ops.ops.gather_scatter import (
    AllGather,
    AllToAll,
    Gather,
    ReduceScatter,
    Scatter,
    all_gather,
    all_to_all,
    gather,
    reduce_scatter,
    scatter,
)
from platoon_ops.ops.markers import Barrier, Replicate, barrier, replicate
from platoon_ops.ops.messages import Recv, Send, SendRecv, recv, send, sendrecv
from platoon_ops.ops.nonblocking import (
    start_all_gather,
    start_all_reduce,
    start_all_to_all,
    start_barrier,
    start_broadcast,
    start_gather,
    start_reduce,
    start_reduce_scatter,
    start_scatter,
    wait,
)
from platoon_ops.ops.prefix import Prefix, prefix, start_prefix
from platoon_ops.ops.reductions import (
    AllReduce,
    AllReduceMax,
    AllReduceMin,
    AllReduceProd,
    AllReduceSum,
    Broadcast,
    Reduce,
    all_reduce,
    broadcast,
    reduce,
)
from platoon_ops.schedule.printing import print_schedule

__all__ = [
    "AllGather", "AllReduce", "AllReduceMax", "AllReduceMin", "AllReduceProd", "AllReduceSum",
    "AllToAll", "Barrier", "Broadcast", "Consume", "Gather", "Prefix", "Recv", "Reduce",
    "ReduceScatter", "ReplicaWarning", "Replicate", "Scatter", "Send", "SendRecv",
    "all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "consume", "gather", "grad",
    "prefix", "print_schedule", "recv", "reduce", "reduce_scatter", "replicate", "scatter", "send",
    "sendrecv", "start_all_gather", "start_all_reduce", "start_all_to_all", "start_barrier",
    "start_broadcast", "start_gather", "start_prefix", "start_reduce", "start_reduce_scatter",
    "start_scatter", "value_and_grad", "verify_grad", "wait",
]  # fmt: skip
