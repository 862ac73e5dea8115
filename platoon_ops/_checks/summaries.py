"""A few numbers that tell whether two ranks' arrays are the same, to rounding."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from channel.extend import digest

_PIECE = 1 << 14


@functools.cache
def _weights() -> np.ndarray:
    """None is near zero, which would hide its entry."""
    rng = np.random.default_rng(0)
    return rng.uniform(0.5, 1.5, _PIECE) * rng.choice([-1, 1], _PIECE)


class Summary(NamedTuple):
    """The ``projection`` is on a fixed random vector.

    So the projections of two arrays differ by about the norm of their difference, wherever in them
    that lies.
    """

    shape: int  #: A hash.
    projection: float
    norm: float
    epsilon: float

    @classmethod
    def of(cls, value: Any) -> "Summary":
        array, weights = np.asarray(value), _weights()
        projection = squares = 0.0
        with np.errstate(all="ignore"):
            for number, start in enumerate(range(0, array.size, _PIECE)):
                piece = array.flat[start : start + _PIECE].astype(np.float64)
                piece[~np.isfinite(piece)] = 0  # A mask of -inf must not hide the other entries.
                projection += weights[number % _PIECE] * (piece * weights[: len(piece)]).sum()
                squares += (piece * piece).sum()

        epsilon = float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0.0
        return cls(digest(array.shape), float(projection), math.sqrt(squares), epsilon)

    def differs(self, other: "Summary", scale: float = 0.0) -> bool:
        """``scale`` is the size of a part that a long computation gave, with more rounding."""
        rounding = 8 * self.epsilon * self.norm + self.epsilon**0.6 * scale
        return self.shape != other.shape or abs(self.projection - other.projection) > rounding
