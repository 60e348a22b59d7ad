"""Schedules of several pieces, warm-ups among them."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradtx.core.module.base import FieldError, data, required, static
from gradtx.core.module.fields import as_number, choice, number
from gradtx.core.module.hyper import Schedule, as_schedule, has_functions
from gradtx.numerics import safe_sqrt
from gradtx.schedules.basic import cosine, exponential_decay, line
from gradtx.typing import Number


@jax.tree_util.register_static
class _FixedStep(int):
    """A boundary that is no pytree leaf, and so stays an integer."""


class join_schedules(Schedule):
    """Runs schedules one after another. Each starts from its own step 0.

    If one is a plain function and the boundaries are integers, it gets an integer count, and the
    boundaries are then not differentiable.

    Args:
        schedules: The pieces.
        boundaries: The steps at which the second and the later pieces start.

    Examples:
        >>> fall = gradtx.linear_schedule(1.0, 0.0, 2)
        >>> gradtx.join_schedules([fall, fall], [3])(jnp.arange(5))
        Array([1. , 0.5, 0. , 1. , 0.5], dtype=float32)
    """

    schedules: Sequence[Callable[[Any], Any]] = required(
        data(convert=lambda s: tuple(map(as_schedule, s)))
    )
    boundaries: Sequence[Any] = required(data(convert=tuple))

    def __post_init__(self) -> None:
        super().__post_init__()
        fixed = has_functions(self.schedules) and all(map(_is_integer, self.boundaries))
        vars(self)["boundaries"] = tuple(map(_FixedStep if fixed else as_number, self.boundaries))
        if len(self.schedules) != len(self.boundaries) + 1:
            raise ValueError(
                f"{self.name}: there must be one more schedule than boundaries, "
                f"got {len(self.schedules)} and {len(self.boundaries)}."
            )
        known = [b for b in self.boundaries if not isinstance(b, jax.core.Tracer)]
        if not all(float(a) <= float(b) for a, b in itertools.pairwise(known)):
            raise ValueError(f"{self.name}: boundaries must not decrease, got {known}.")

    def __call__(self, count: ArrayLike) -> Array:
        value = self.schedules[0](count)
        for boundary, schedule in zip(self.boundaries, self.schedules[1:], strict=True):
            step = jnp.asarray(count, None if isinstance(boundary, _FixedStep) else float)
            # A piece may be undefined before its start, and would then spoil the derivative.
            elapsed = jnp.where(step < boundary, 1, step - boundary)
            value = jnp.where(step < boundary, value, schedule(elapsed))
        return value

    def levels(self) -> tuple[ArrayLike, ...]:
        return tuple(x for s in self.schedules for x in as_schedule(s).levels())


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer)


class warmup_constant_schedule(Schedule):
    """A straight line from `init_value` to `peak_value`, where it stays."""

    init_value: Number = required(number())
    peak_value: Number = required(number())
    warmup_steps: Number = required(number(at_least=0))

    def after_warmup(self, step: Array) -> ArrayLike:
        return self.peak_value

    def at(self, step: Array) -> ArrayLike:
        ramp = line(step, self.init_value, self.peak_value, self.warmup_steps)
        rest = self.after_warmup(step - self.warmup_steps)
        return jnp.where(step < self.warmup_steps, ramp, rest)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.init_value, self.peak_value


class warmup_cosine_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, and then half a cosine wave from `peak_value` down to `end_value`.

    Args:
        decay_steps: The total number of steps, the warm-up included.

    Examples:
        >>> schedule = gradtx.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=2, decay_steps=4)
        >>> print(schedule(jnp.arange(5)).round(3))
        [0.  0.5 1.  0.5 0. ]

    References:
        Loshchilov and Hutter, 2017, https://arxiv.org/abs/1608.03983
    """

    decay_steps: Number = required(number(at_least=0))
    end_value: Number = number(0.0)
    exponent: Number = number(1.0, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        warmup, total = self.warmup_steps, self.decay_steps
        is_known = not any(isinstance(x, jax.core.Tracer) for x in (warmup, total))
        if is_known and np.any(total < warmup):
            raise FieldError(
                self.name,
                "decay_steps",
                f"must be at least warmup_steps, which it includes. Got {total} and {warmup}.",
            )

    def after_warmup(self, step: Array) -> ArrayLike:
        length = jnp.maximum(self.decay_steps - self.warmup_steps, 0)
        return cosine(step, self.peak_value, self.end_value, length, self.exponent)

    def levels(self) -> tuple[ArrayLike, ...]:
        return *super().levels(), self.end_value


class warmup_exponential_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, and then `exponential_decay` from `peak_value`.

    Args:
        transition_begin: The number of steps at the peak before the decay starts.
        end_value: If given, the decay stops there.
    """

    transition_steps: Number = required(number())
    decay_rate: Number = required(number(at_least=0))
    transition_begin: Number = number(0)
    staircase: bool = static(False)
    end_value: Number = number(None, infinite=True)

    def after_warmup(self, step: Array) -> ArrayLike:
        return exponential_decay(
            self.peak_value,
            self.transition_steps,
            self.decay_rate,
            self.transition_begin,
            self.staircase,
            self.end_value,
        ).at(step)


class warmup_stable_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, a plateau at `peak_value`, and a decay to `end_value`.

    Args:
        stable_steps: The number of steps at the peak.
        decay_steps: The number of steps of the decay alone.
        decay_type: Its shape: `"linear"`, half a `"cosine"` wave, or 1 − `"sqrt"` of its progress.

    Examples:
        >>> gradtx.warmup_stable_decay_schedule(0, 1, 2, 1, 2)(jnp.arange(6))
        Array([0. , 0.5, 1. , 1. , 0.5, 0. ], dtype=float32)

    References:
        Hägele et al., 2024, https://arxiv.org/abs/2405.18392
    """

    stable_steps: Number = required(number(at_least=0))
    decay_steps: Number = required(number(at_least=0))
    end_value: Number = number(0.0)
    decay_type: str = choice("linear", "cosine", "sqrt")

    def after_warmup(self, step: Array) -> ArrayLike:
        step, ends = step - self.stable_steps, (self.peak_value, self.end_value)
        if self.decay_type == "cosine":
            return cosine(step, *ends, self.decay_steps, 1.0)
        if self.decay_type == "sqrt":
            return line(safe_sqrt(line(step, 0.0, 1.0, self.decay_steps)), *ends, 1.0)
        return line(step, *ends, self.decay_steps)

    def levels(self) -> tuple[ArrayLike, ...]:
        return *super().levels(), self.end_value


class warmup_inverse_sqrt_schedule(warmup_constant_schedule):
    """A linear warm-up, and then a fall as the inverse square root of time.

        value = peak_value·√(timescale / (timescale + t − warmup_steps))

    Args:
        timescale: How slowly it falls. The default is `warmup_steps`, and at least 1.

    References:
        Vaswani et al., 2017, https://arxiv.org/abs/1706.03762
    """

    timescale: Number = number(None, at_least=1)

    def after_warmup(self, step: Array) -> ArrayLike:
        scale = jnp.maximum(self.warmup_steps, 1) if self.timescale is None else self.timescale
        return self.peak_value * jnp.sqrt(scale / (scale + jnp.maximum(step, 0)))


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Cosine decay with warm restarts.

    Args:
        cosine_kwargs: For each cycle, a dict of the arguments of `warmup_cosine_decay_schedule`.

    References:
        Loshchilov and Hutter, 2017, https://arxiv.org/abs/1608.03983
    """
    cycles = [warmup_cosine_decay_schedule(**arguments) for arguments in cosine_kwargs]
    return join_schedules(cycles, list(itertools.accumulate(c.decay_steps for c in cycles[:-1])))
