"""Schedules of one piece."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gradtx.core.module.base import required, static
from gradtx.core.module.fields import number
from gradtx.core.module.hyper import Schedule
from gradtx.numerics import safe_divide, safe_power
from gradtx.typing import Number


def _progress(step: Array, length: Array) -> tuple[Array, Array]:
    """The fractions of `length` that are done and left, each accurate when it is small."""
    done = jnp.where(step >= 0, jnp.minimum(step, length), 0)
    over = (length == 0) & (step >= 0)
    done_part, left_part = safe_divide(done, length), safe_divide(length - done, length)
    return jnp.where(over, 1, done_part), jnp.where((length == 0) & ~over, 1, left_part)


def _since(step: Array, begin: Array) -> Array:
    return step - jnp.where(begin < 0, 0, begin)


def line(step: Array, start: Any, end: Any, length: Any) -> Array:
    """A straight line from `start` to `end`."""
    done, left = _progress(step, length)
    # From the nearer end, so that a small end keeps its digits and a flat line stays flat.
    return jnp.where(done < 0.5, start + (end - start) * done, end - (end - start) * left)


def cosine(step: Array, start: Any, end: Any, length: Any, exponent: Any) -> Array:
    """Half a cosine wave from `start` to `end`."""
    _, left = _progress(step, length)
    weight = safe_power(jnp.sin(jnp.pi / 2 * left), 2 * exponent)
    return start * weight + end * (1 - weight)


class constant_schedule(Schedule):
    """A schedule that never changes.

    Args:
        value: Its value.
    """

    value: Number = required(number(infinite=True))

    def at(self, step: Array) -> ArrayLike:
        return self.value

    def levels(self) -> tuple[ArrayLike, ...]:
        return (self.value,)


class linear_schedule(Schedule):
    """A straight line from `init_value` to `end_value`, where it stays.

    With a `transition_steps` of 0 it jumps to the end. A negative number holds `init_value` for
    ever.

    Examples:
        >>> gradtx.linear_schedule(0.0, 1.0, 4)(jnp.arange(6))
        Array([0.  , 0.25, 0.5 , 0.75, 1.  , 1.  ], dtype=float32)
    """

    init_value: Number = required(number())
    end_value: Number = required(number())
    transition_steps: Number = required(number())
    transition_begin: Number = number(0)

    def at(self, step: Array) -> ArrayLike:
        elapsed = _since(step, self.transition_begin)
        value = line(elapsed, self.init_value, self.end_value, self.transition_steps)
        return jnp.where(self.transition_steps < 0, self.init_value, value)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.init_value, self.end_value


class polynomial_schedule(Schedule):
    """A power curve from `init_value` to `end_value`, with the edge cases of `linear_schedule`.

        progress = (t − transition_begin) / transition_steps
        value = end_value + (init_value − end_value)·(1 − progress)^power

    Args:
        power: The exponent. 1 gives a straight line.
    """

    init_value: Number = required(number())
    end_value: Number = required(number())
    power: Number = required(number(at_least=0))
    transition_steps: Number = required(number())
    transition_begin: Number = number(0)

    def at(self, step: Array) -> ArrayLike:
        done, left = _progress(_since(step, self.transition_begin), self.transition_steps)
        rise = self.end_value - self.init_value
        # From the nearer end, as in `line`.
        gone = -jnp.expm1(self.power * jnp.log1p(-jnp.minimum(done, 0.5)))
        late = self.end_value - rise * safe_power(left, self.power)
        value = jnp.where(done < 0.5, self.init_value + rise * gone, late)
        return jnp.where(self.transition_steps < 0, self.init_value, value)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.init_value, self.end_value


class cosine_decay_schedule(Schedule):
    """Half a cosine wave down from `init_value`.

        value = init_value·((1 − alpha)·((1 + cos(π·t/decay_steps))/2)^exponent + alpha)

    Args:
        decay_steps: The number of steps until the last value, where it stays.
        alpha: The last value, as a share of the first.

    References:
        Loshchilov and Hutter, 2017, https://arxiv.org/abs/1608.03983
    """

    init_value: Number = required(number())
    decay_steps: Number = required(number(at_least=0))
    alpha: Number = number(0.0)
    exponent: Number = number(1.0, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        end = self.init_value * self.alpha
        return cosine(step, self.init_value, end, self.decay_steps, self.exponent)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.init_value, self.init_value * self.alpha


class exponential_decay(Schedule):
    """A value that falls by a constant factor.

        value = init_value·decay_rate^((t − transition_begin)/transition_steps)

    A `decay_rate` or a `transition_steps` of 0 turns the decay off.

    Args:
        end_value: If given, the value stops there.
    """

    init_value: Number = required(number())
    transition_steps: Number = required(number())
    decay_rate: Number = required(number(at_least=0))
    transition_begin: Number = number(0)
    staircase: bool = static(False)
    end_value: Number = number(None, infinite=True)

    def at(self, step: Array) -> ArrayLike:
        off = (self.transition_steps <= 0) | (self.decay_rate == 0)
        elapsed = _since(step, self.transition_begin)
        elapsed = jnp.where(off | (elapsed < 0), 0, elapsed)
        length = jnp.where(off, 1, self.transition_steps)
        # XLA may divide by way of a reciprocal, whose floor could fall a step short.
        periods = lax.stop_gradient(elapsed // length) if self.staircase else elapsed / length
        unbounded = self.init_value * safe_power(self.decay_rate, periods)
        if self.end_value is None:
            return unbounded
        past = jnp.where(
            self.decay_rate < 1, unbounded < self.end_value, unbounded > self.end_value
        )
        # Past the bound the power may overflow, and its derivative would then be NaN.
        value = self.init_value * safe_power(self.decay_rate, jnp.where(past, 0, periods))
        return jnp.where(past & jnp.logical_not(off), self.end_value, value)

    def levels(self) -> tuple[ArrayLike, ...]:
        return (self.init_value,)
