"""The samplers of NumPyro and BlackJAX, each as a function that makes one draw.

Their own loops are compiled whole, and could be neither watched nor stopped. The options, their
defaults and the names of the statistics are PyMC's. A *position* is a list of the value variables.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

Position = list[jax.Array]
Logp = Callable[[Position], jax.Array]


class Kernel(Protocol):
    """JAX traces both methods. The first ``tune`` steps adapt."""

    def start(self, key: jax.Array, position: Position) -> Any:
        """Return a chain's first state."""

    def step(self, state: Any) -> tuple[Any, Position, dict[str, jax.Array]]:
        """Return the next state, its position and its statistics."""


class NumPyroKernel:
    def __init__(self, logp: Logp, tune: int, target_accept: float, **options: Any) -> None:
        from numpyro.infer import NUTS

        self._tune = tune
        self._nuts = NUTS(
            potential_fn=lambda position: -logp(position),
            target_accept_prob=target_accept,
            **options,
        )

    def start(self, key: jax.Array, position: Position) -> Any:
        return self._nuts.init(key, self._tune, position, (), {})

    def step(self, state: Any) -> tuple[Any, Position, dict[str, jax.Array]]:
        state = self._nuts.sample(state, (), {})
        stats = {
            "diverging": state.diverging,
            "energy": state.energy,
            "tree_depth": 32 - lax.clz(state.num_steps.astype(jnp.int32)),
            "n_steps": state.num_steps,
            "acceptance_rate": state.accept_prob,
            "lp": -state.potential_energy,
            "step_size": state.adapt_state.step_size,
        }
        return state, state.z, stats


class BlackJAXKernel:
    """``blackjax.window_adaptation``, a step at a time, and then the kernel that it has tuned."""

    def __init__(
        self,
        logp: Logp,
        tune: int,
        target_accept: float,
        *,
        algorithm: str = "nuts",
        is_mass_matrix_diagonal: bool = True,
        initial_step_size: float = 1.0,
        **options: Any,
    ) -> None:
        import blackjax
        from blackjax.adaptation.mass_matrix import mass_matrix_adaptation
        from blackjax.adaptation.step_size import dual_averaging_adaptation
        from blackjax.adaptation.window_adaptation import build_schedule

        if algorithm not in ("nuts", "hmc"):
            raise ValueError(f"BlackJAX's algorithm must be 'nuts' or 'hmc', not {algorithm!r}.")
        self._algorithm = getattr(blackjax, algorithm)
        self._logp, self._tune, self._options = logp, tune, options
        self._initial_step_size = initial_step_size
        #: For each step of tuning: whether it is in a window that learns the mass, and ends one.
        self._schedule = build_schedule(max(tune, 1))
        self._new_mass, self._update_mass, self._end_mass = mass_matrix_adaptation(
            is_mass_matrix_diagonal
        )
        self._new_size, self._update_size, self._end_size = dual_averaging_adaptation(target_accept)

    def start(self, key: jax.Array, position: Position) -> Any:
        point = self._algorithm.init(position, self._logp)
        mass = self._new_mass(ravel_pytree(position)[0].size)
        return 0, key, point, self._new_size(self._initial_step_size), mass

    def step(self, state: Any) -> tuple[Any, Position, dict[str, jax.Array]]:
        count, key, point, size, mass = state
        key, own_key = jax.random.split(key)
        is_tuning = count < self._tune
        has_tuned = (self._tune > 0) & ~is_tuning
        step_size = jnp.where(has_tuned, self._end_size(size), jnp.exp(size.log_step_size))
        kernel = self._algorithm(self._logp, step_size, mass.inverse_mass_matrix, **self._options)
        point, info = kernel.step(own_key, point)

        def adapted(size: Any, mass: Any) -> tuple[Any, Any]:
            is_in_window, ends_window = self._schedule[count].astype(bool)
            size = self._update_size(size, info.acceptance_rate)
            mass = _if(is_in_window, lambda m: self._update_mass(m, point.position), mass)
            size = _if(ends_window, lambda s: self._new_size(self._end_size(s)), size)
            return size, _if(ends_window, self._end_mass, mass)

        size, mass = _if(is_tuning, lambda both: adapted(*both), (size, mass))
        stats = {
            "diverging": info.is_divergent,
            "energy": info.energy,
            "n_steps": info.num_integration_steps,
            "acceptance_rate": info.acceptance_rate,
            "lp": point.logdensity,
            "step_size": step_size,
        }
        if hasattr(info, "num_trajectory_expansions"):
            stats["tree_depth"] = info.num_trajectory_expansions
        return (count + 1, key, point, size, mass), point.position, stats


def _if(condition: Any, change: Callable[[Any], Any], value: Any) -> Any:
    return lax.cond(condition, change, lambda same: same, value)


KERNELS: dict[str, Callable[..., Kernel]] = {"numpyro": NumPyroKernel, "blackjax": BlackJAXKernel}
