"""The backtracking line search."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.combinators.linesearch import Line, LineSearch, excess
from gradtx.core.module.base import static
from gradtx.core.module.fields import hyper, integer
from gradtx.core.module.hyper import Hyper
from gradtx.numerics import safe_power, straight_through


class scale_by_backtracking_linesearch(LineSearch):
    """Shrinks the rate until the loss falls enough (Armijo, 1966).

    It needs `update(..., value=, grad=, value_fn=)`: the loss, `jax.grad`'s result, and the loss
    as a function of the params. Further keyword arguments go to `value_fn`.

    Args:
        max_backtracking_steps: How often the rate may shrink. Then the last one is taken, or 0 if
            its loss is not finite.
        slope_rtol: The condition is f(rate) ≤ (1 + rtol)·f(0) + slope_rtol·rate·f'(0) + atol.
        decrease_factor: What a failed rate is multiplied by.
        increase_factor: The first trial is the previous step's rate times this.
        max_learning_rate: The largest first trial.
        atol: See `slope_rtol`.
        rtol: See `slope_rtol`.
        store_grad: Whether to keep the new point's gradient, for `value_and_grad_from_state`.
        verbose: Whether to print failures.
    """

    max_backtracking_steps: int = integer(at_least=0)
    slope_rtol: Hyper = hyper(1e-4, at_least=0)
    decrease_factor: Hyper = hyper(0.8, at_least=0, at_most=1)
    increase_factor: Hyper = hyper(1.5, at_least=0, infinite=True)
    max_learning_rate: Hyper = hyper(1.0, at_least=0, infinite=True)
    atol: Hyper = hyper(0.0, at_least=0)
    rtol: Hyper = hyper(0.0, at_least=0)
    store_grad: bool = static(False)
    verbose: bool = static(False)

    @property
    def keeps_gradient(self) -> bool:
        return self.store_grad

    def search(self, line: Line, last_rate: Array) -> dict[str, Any]:
        # A failed search leaves a rate of 0, from which no factor would lead back.
        grown = self.increase_factor * jnp.where(last_rate == 0, 1, last_rate)
        first, slope = jnp.minimum(grown, self.max_learning_rate), line.slope(line.grad)

        def rate_of(trial: Array) -> Array:
            return first * safe_power(self.decrease_factor, trial.astype(line.dtype))

        def attempt(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rate = rate_of(loop[0])
            value = line.loss(line.point(rate))
            error = excess(value - (1 + self.rtol) * line.value - self.slope_rtol * rate * slope)
            # The number of trials has no derivative, and the rest follows from it.
            return lax.stop_gradient((loop[0] + 1, value, error))

        def unfinished(loop: tuple[Array, Array, Array]) -> Array:
            return (loop[2] > self.atol) & (loop[0] <= self.max_backtracking_steps)

        untried = lax.stop_gradient(line.value)
        begin = jnp.zeros_like(untried, jnp.int32), untried, jnp.full_like(untried, jnp.inf)
        trials, value, error = lax.while_loop(unfinished, attempt, begin)
        stuck = jnp.isinf(error)
        rate = jnp.where(stuck, 0, rate_of(trials - 1))
        state = {"learning_rate": rate, "num_linesearch_steps": trials, "decrease_error": error}
        if self.store_grad:
            value, state["grad"] = jax.value_and_grad(line.loss)(line.point(rate))
        else:
            value = straight_through(jnp.where(stuck, untried, value), line.loss(line.point(rate)))
        if self.verbose:
            self.report(error > self.atol, line, state)
        return state | {"value": value}
