"""Training on several ranks: averaging and compressing gradients, batches, checkpoints."""

from platoon_ops.nn.conv import conv
from platoon_ops.nn.pool import average_pool, max_pool
from platoon_ops.sharding._annotations import per_rank, split
from platoon_ops.training._averaging import Accumulator, average_gradients
from platoon_ops.training._checkpoint.api import Checkpoint
from platoon_ops.training._clipping import clip_by_global_norm
from platoon_ops.training._compression.compressors import (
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
from platoon_ops.training._loop import (
    Batches,
    PiecewiseLinear,
    average_metrics,
    broadcast_parameters,
    in_step,
)
from platoon_ops.training._random import rank_generator, rank_seed

__all__ = [
    "QSGD", "Accumulator", "AdaptiveThreshold", "Batches", "Checkpoint", "Compressor", "Float16",
    "PiecewiseLinear", "PowerSGD", "RandomK", "TernGrad", "Threshold", "TopK",
    "average_gradients", "average_metrics", "average_pool", "broadcast_parameters",
    "clip_by_global_norm", "conv", "in_step", "max_pool", "per_rank", "rank_generator", "rank_seed",
    "split",
]  # fmt: skip
