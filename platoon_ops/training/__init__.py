"""Training on several ranks: averaging and compressing gradients, batches, checkpoints."""

from platoon_ops._marks import per_rank, split
from platoon_ops.ops.windows import average_pool, conv, max_pool
from platoon_ops.training._averaging import Accumulator, average_gradients
from platoon_ops.training._checkpoint import Checkpoint
from platoon_ops.training._compressors import (
    QSGD,
    AdaptiveThreshold,
    Compressor,
    Float16,
    PowerSGD,
    RandomK,
    TernGrad,
    Threshold,
    TopK,
)
from platoon_ops.training._data import (
    Batches,
    PiecewiseLinear,
    average_metrics,
    broadcast_parameters,
    in_step,
)

__all__ = [
    "QSGD", "Accumulator", "AdaptiveThreshold", "Batches", "Checkpoint", "Compressor", "Float16",
    "PiecewiseLinear", "PowerSGD", "RandomK", "TernGrad", "Threshold", "TopK",
    "average_gradients", "average_metrics", "average_pool", "broadcast_parameters", "conv",
    "in_step", "max_pool", "per_rank", "split",
]  # fmt: skip
