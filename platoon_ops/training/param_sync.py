"""Rules for asynchronous training, for :meth:`channel.Worker.init_shared_params`.

Below, w is a worker's local value and c the central one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

__all__ = ["ASGD", "EASGD", "ParamSyncRule"]

_Update = Callable[[Sequence[np.ndarray]], None]


class ParamSyncRule:
    """The base of rules. Override one of its three methods."""

    def update_params(
        self, local_params: Sequence[np.ndarray], master_params: Sequence[np.ndarray]
    ) -> None:
        """Change the two lists of arrays in place."""
        raise NotImplementedError(
            f"{type(self).__name__} must override update_params, theano_update or "
            "make_update_function."
        )

    def theano_update(self, local_params: Sequence[Any]) -> Callable[..., Any]:
        """Return a function that updates the shared variables, from central values to new ones."""
        raise NotImplementedError

    def make_update_function(self, local_params: Sequence[Any]) -> _Update:
        """Return a function that updates the shared variables, and a list of central arrays."""
        try:
            function = self.theano_update(local_params)
        except NotImplementedError:
            return lambda central: self._update_arrays(local_params, central)

        def update(central: Sequence[np.ndarray]) -> None:
            results = function(*(value.copy() for value in central))  # It may keep its inputs.
            results = results if isinstance(results, list | tuple) else [results]
            for value, result in zip(central, results, strict=True):
                value[...] = result

        return update

    def _update_arrays(self, params: Sequence[Any], central: Sequence[np.ndarray]) -> None:
        local, offered = [np.array(param.get_value(borrow=True)) for param in params], list(central)
        self.update_params(local, offered)
        for param, value, view, result in zip(params, local, central, offered, strict=True):
            param.set_value(np.asarray(value, view.dtype), borrow=True)
            if result is not view:  # The rule put a new array into the list.
                view[...] = result


class EASGD(ParamSyncRule):
    """Elastic averaging: with d = alpha (w - c), w loses d and c gains it."""

    def __init__(self, alpha: float) -> None:
        self.set_alpha(alpha)

    def get_alpha(self) -> float:
        return self.alpha

    def set_alpha(self, alpha: float) -> None:
        """It holds from the next synchronisation on."""
        self.alpha = float(alpha)

    def update_params(
        self, local_params: Sequence[np.ndarray], master_params: Sequence[np.ndarray]
    ) -> None:
        for local, central in zip(local_params, master_params, strict=True):
            pull = self.alpha * (local - central)
            local -= pull
            central += pull


class ASGD(ParamSyncRule):
    """Asynchronous SGD: c gains what w has gained since the last time, and w becomes c."""

    def make_update_function(self, local_params: Sequence[Any]) -> _Update:
        previous = [np.array(param.get_value()) for param in local_params]

        def update(central: Sequence[np.ndarray]) -> None:
            for param, before, value in zip(local_params, previous, central, strict=True):
                value += np.asarray(param.get_value(borrow=True)) - before
                before[...] = value
                param.set_value(before.copy(), borrow=True)

        def restart() -> None:
            for param, before in zip(local_params, previous, strict=True):
                before[...] = param.get_value(borrow=True)

        # After a copy either way, what w had gained is in c already, or given up.
        update.after_copy = restart  # type: ignore[attr-defined]
        return update
