"""Schedules that pass through given points, the one-cycle policies among them."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.core.module.base import data, required
from gradtx.core.module.fields import Range, as_number, choice, number
from gradtx.core.module.hyper import Schedule
from gradtx.schedules.basic import cosine, line
from gradtx.typing import Number, Scalar

_POSITIVE = Range(at_least=math.ulp(0))


def _as_knots(knots: Any) -> tuple[tuple[Any, Any], ...]:
    """Traced boundaries cannot key a dict, so pairs are taken too. They must then be in order."""
    items = knots.items() if isinstance(knots, Mapping) else knots or ()
    try:
        pairs = [(as_number(boundary), as_number(scale)) for boundary, scale in items]
    except TypeError:
        raise ValueError(
            f"must map steps to scales, as {{100: 0.1}} does, got {knots!r}."
        ) from None
    for boundary, scale in pairs:
        Range().check(boundary)
        Range(at_least=0).check(scale)
    traced = any(isinstance(boundary, jax.core.Tracer) for boundary, _ in pairs)
    return tuple(pairs if traced else sorted(pairs, key=lambda pair: pair[0]))


class piecewise_constant_schedule(Schedule):
    """A value that is multiplied by a factor at each of some steps.

    Args:
        boundaries_and_scales: A dict from steps to factors, or a list of such pairs.

    Examples:
        >>> gradtx.piecewise_constant_schedule(1.0, {2: 0.5, 3: 0.5})(jnp.arange(5))
        Array([1.  , 1.  , 0.5 , 0.25, 0.25], dtype=float32)
    """

    init_value: Number = required(number())
    boundaries_and_scales: Any = data(None, convert=_as_knots)

    def at(self, step: Array) -> ArrayLike:
        scales = (jnp.where(step < start, 1, scale) for start, scale in self.boundaries_and_scales)
        return math.prod(scales, start=self.init_value * jnp.ones_like(step))

    def levels(self) -> tuple[ArrayLike, ...]:
        return (self.init_value,)


class piecewise_interpolate_schedule(Schedule):
    """The values of `piecewise_constant_schedule` at its boundaries, joined smoothly.

    Args:
        interpolate_type: `"linear"` or `"cosine"`.
        boundaries_and_scales: A dict from steps to factors, or a list of such pairs.
    """

    interpolate_type: str = required(choice("linear", "cosine"))
    init_value: Number = required(number())
    boundaries_and_scales: Any = data(None, convert=_as_knots)

    def at(self, step: Array) -> ArrayLike:
        value = level = self.init_value * jnp.ones_like(step)
        start: Any = 0.0
        for stop, scale in self.boundaries_and_scales:
            if self.interpolate_type == "linear":
                piece = line(step - start, level, level * scale, stop - start)
            else:
                piece = cosine(step - start, level, level * scale, stop - start, 1.0)
            value, level, start = jnp.where(step < start, value, piece), level * scale, stop
        return value

    def levels(self) -> tuple[ArrayLike, ...]:
        return (self.init_value,)


def _floor(x: Any) -> Any:
    # On the host where possible, since 0.3·10 in float32 may fall on the other side of 3.
    return jnp.floor(x) if isinstance(x, jax.core.Tracer) else math.floor(x)


def _check_cycle(name: str, **values: Any) -> None:
    for field, value in values.items():
        is_share = field.startswith("pct")
        allowed, wanted = (Range(0, 1), "from 0 to 1") if is_share else (_POSITIVE, "positive")
        try:
            allowed.check(value)
        except ValueError:
            raise ValueError(f"{name}: {field} must be {wanted}, got {value}.") from None


def linear_onecycle_schedule(
    transition_steps: Scalar,
    peak_value: Scalar,
    pct_start: Scalar = 0.3,
    pct_final: Scalar = 0.85,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """The one-cycle policy in three straight lines: up to the peak, back, and down to nearly 0.

    Args:
        transition_steps: The total number of steps.
        pct_final: The share of the steps after which it is back at its first value.

    References:
        Smith and Topin, 2019, https://arxiv.org/abs/1708.07120
    """
    _check_cycle(
        "linear_onecycle_schedule",
        transition_steps=transition_steps,
        pct_start=pct_start,
        pct_final=pct_final,
        div_factor=div_factor,
        final_div_factor=final_div_factor,
    )
    if not isinstance(gap := pct_final - pct_start, jax.core.Tracer) and gap < 0:
        raise ValueError(
            "linear_onecycle_schedule: pct_start must not exceed pct_final, "
            f"got {pct_start} and {pct_final}."
        )
    knots = [
        (_floor(pct_start * transition_steps), div_factor),
        (_floor(pct_final * transition_steps), 1 / div_factor),
        (transition_steps, 1 / final_div_factor),
    ]
    return piecewise_interpolate_schedule("linear", peak_value / div_factor, knots)


def cosine_onecycle_schedule(
    transition_steps: Scalar,
    peak_value: Scalar,
    pct_start: Scalar = 0.3,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """The one-cycle policy in two cosines: up to the peak, and down to nearly 0.

    Args:
        transition_steps: The total number of steps.

    References:
        Smith and Topin, 2019, https://arxiv.org/abs/1708.07120
    """
    _check_cycle(
        "cosine_onecycle_schedule",
        transition_steps=transition_steps,
        pct_start=pct_start,
        div_factor=div_factor,
        final_div_factor=final_div_factor,
    )
    knots = [
        (_floor(pct_start * transition_steps), div_factor),
        (transition_steps, 1 / (div_factor * final_div_factor)),
    ]
    return piecewise_interpolate_schedule("cosine", peak_value / div_factor, knots)
