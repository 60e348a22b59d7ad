"""`torch.optim.lr_scheduler`, as schedules. Each takes the base rate in the optimizer's place.

A schedule counts updates. For one that torch steps once an epoch, use `per_epoch`.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gradtx.core.module.base import FieldError, data, static
from gradtx.core.module.fields import as_number, choice, integer, number
from gradtx.core.module.hyper import Hyper, Schedule, as_schedule
from gradtx.core.transformation import GradientTransformation
from gradtx.dialects._scheduler import Scheduler
from gradtx.numerics import safe_power
from gradtx.rules.plateau import reduce_on_plateau
from gradtx.schedules import join_schedules
from gradtx.schedules.basic import cosine, line

__all__ = [
    "constant_lr",
    "cosine_annealing_lr",
    "cosine_annealing_warm_restarts",
    "cyclic_lr",
    "exponential_lr",
    "linear_lr",
    "multi_step_lr",
    "one_cycle_lr",
    "per_epoch",
    "polynomial_lr",
    "reduce_lr_on_plateau",
    "sequential_lr",
    "step_lr",
]

_LEAST_DIVISOR = 1e-30


class _FromBaseRate(Scheduler):
    lr: Hyper = number()

    def levels(self) -> tuple[ArrayLike, ...]:
        return (self.lr,)


class step_lr(_FromBaseRate):
    """`StepLR`: lr·γ^⌊t/step_size⌋."""

    step_size: Hyper = number(at_least=1)
    gamma: Hyper = number(0.1, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        return self.lr * safe_power(self.gamma, lax.stop_gradient(step // self.step_size))


def _as_milestones(milestones: Any) -> tuple[Hyper, ...]:
    try:
        return tuple(map(as_number, milestones))
    except TypeError:
        raise ValueError(f"must be a list of steps, got {milestones!r}.") from None


class multi_step_lr(_FromBaseRate):
    """`MultiStepLR`: lr, multiplied by γ at each milestone."""

    milestones: Sequence[Hyper] = data(convert=_as_milestones)
    gamma: Hyper = number(0.1, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        passed = sum((step >= milestone for milestone in self.milestones), jnp.zeros_like(step))
        return self.lr * safe_power(self.gamma, passed)


class exponential_lr(_FromBaseRate):
    """`ExponentialLR`: lr·γᵗ."""

    gamma: Hyper = number(at_least=0)

    def at(self, step: Array) -> ArrayLike:
        return self.lr * safe_power(self.gamma, step)


class constant_lr(_FromBaseRate):
    """`ConstantLR`: lr·factor for `total_iters` steps, and then lr."""

    factor: Hyper = number(1 / 3, at_least=0)
    total_iters: Hyper = number(5, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        factor = jnp.where(step < self.total_iters, self.factor, 1)
        return self.lr * _unless_empty(factor, self.factor, self.total_iters)


class linear_lr(_FromBaseRate):
    """`LinearLR`: a straight line from lr·start_factor to lr·end_factor."""

    start_factor: Hyper = number(1 / 3, at_least=0)
    end_factor: Hyper = number(1.0, at_least=0)
    total_iters: Hyper = number(5, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        factor = line(step, self.start_factor, self.end_factor, self.total_iters)
        return self.lr * _unless_empty(factor, self.start_factor, self.total_iters)


class polynomial_lr(_FromBaseRate):
    """`PolynomialLR`: lr·(1 − t/total_iters)^power."""

    total_iters: Hyper = number(5, at_least=0)
    power: Hyper = number(1.0, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        factor = safe_power(line(step, 1.0, 0.0, self.total_iters), self.power)
        return self.lr * _unless_empty(factor, 1.0, self.total_iters)


def _unless_empty(factor: Array, first: Hyper, total_iters: Hyper) -> Array:
    """With no `total_iters`, torch never leaves the first value."""
    return jnp.where(total_iters == 0, first, factor)


def sequential_lr(schedulers: Sequence[Schedule], milestones: Sequence[Hyper]) -> Schedule:
    """`SequentialLR`: at each milestone the next schedule starts."""
    return join_schedules(schedulers, milestones)


class cosine_annealing_lr(_FromBaseRate):
    """`CosineAnnealingLR`: a cosine from lr to `eta_min`, which rises again after `T_max`."""

    T_max: Hyper = number(at_least=1)
    eta_min: Hyper = number(0.0)

    def at(self, step: Array) -> ArrayLike:
        folded = self.T_max - abs(step % (2 * self.T_max) - self.T_max)
        return cosine(folded, self.lr, self.eta_min, self.T_max, 1.0)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.lr, self.eta_min


class cosine_annealing_warm_restarts(_FromBaseRate):
    """`CosineAnnealingWarmRestarts`: cosines of `T_0` steps, growing by the factor `T_mult`."""

    T_0: Hyper = number(at_least=1)
    T_mult: int = integer(1)
    eta_min: Hyper = number(0.0)

    def at(self, step: Array) -> ArrayLike:
        if self.T_mult == 1:
            return cosine(step % self.T_0, self.lr, self.eta_min, self.T_0, 1.0)
        # A logarithm could round to the wrong cycle at a restart.
        growth = jnp.asarray([self.T_mult**n for n in range(32) if self.T_mult**n < 2**40], float)
        starts = self.T_0 * (growth - 1) / (self.T_mult - 1)
        cycle = jnp.searchsorted(starts, step, side="right", method="compare_all") - 1
        return cosine(step - starts[cycle], self.lr, self.eta_min, self.T_0 * growth[cycle], 1.0)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.lr, self.eta_min


def _as_cycle_momentum(wanted: bool) -> bool:
    if wanted:
        raise ValueError(
            "must be False, since a schedule cannot change the optimizer. Pass "
            "schedule.momentum() to the optimizer, as its momentum or as betas[0]."
        )
    return False


class cyclic_lr(Scheduler):
    """`CyclicLR`: triangles from `base_lr` to `max_lr`. See `momentum` for torch's cycle of that.

    Their height halves with each cycle in the mode "triangular2", and is γᵗ in "exp_range".
    """

    base_lr: Hyper = number()
    max_lr: Hyper = number()
    step_size_up: Hyper = number(2000, at_least=1)
    step_size_down: Hyper = number(None, at_least=0)
    mode: str = choice("triangular", "triangular2", "exp_range")
    gamma: Hyper = number(1.0, at_least=0)
    _: dataclasses.KW_ONLY
    cycle_momentum: bool = static(False, convert=_as_cycle_momentum)

    def at(self, step: Array) -> ArrayLike:
        up = self.step_size_up
        down = up if self.step_size_down is None else self.step_size_down
        cycle, within = jnp.divmod(step, up + down)
        height = jnp.where(within < up, line(within, 0, 1, up), line(within - up, 1, 0, down))
        fading = {"triangular2": 0.5**cycle, "exp_range": safe_power(self.gamma, step)}
        return self.base_lr + (self.max_lr - self.base_lr) * height * fading.get(self.mode, 1)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.base_lr, self.max_lr

    def momentum(self, base_momentum: Hyper = 0.8, max_momentum: Hyper = 0.9) -> Self:
        """The schedule that torch's `cycle_momentum` gives the momentum, or `betas[0]`."""
        return dataclasses.replace(self, base_lr=max_momentum, max_lr=base_momentum)


class one_cycle_lr(Scheduler):
    """`OneCycleLR`, whose phases end one step before those of `cosine_onecycle_schedule`.

    It lasts `total_steps`, or else `epochs`·`steps_per_epoch`, and then stays at its last value.
    See `momentum` for torch's cycle of that.

    >>> rate = gradtx.dialects.torch.lr_scheduler.one_cycle_lr(0.1, epochs=5, steps_per_epoch=20)
    >>> tx = gradtx.dialects.torch.sgd(rate, momentum=rate.momentum())
    """

    max_lr: Hyper = number()
    total_steps: Hyper = number(None, at_least=1)
    _: dataclasses.KW_ONLY
    epochs: Hyper = number(None, at_least=1)
    steps_per_epoch: Hyper = number(None, at_least=1)
    pct_start: Hyper = number(0.3, at_least=0, at_most=1)
    anneal_strategy: str = choice("cos", "linear")
    cycle_momentum: bool = static(False, convert=_as_cycle_momentum)
    div_factor: Hyper = number(25.0, at_least=_LEAST_DIVISOR)
    final_div_factor: Hyper = number(1e4, at_least=_LEAST_DIVISOR)
    three_phase: bool = static(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.total_steps is None and (self.epochs is None or self.steps_per_epoch is None):
            raise FieldError(self.name, "total_steps", "is needed, or epochs and steps_per_epoch.")

    def at(self, step: Array) -> ArrayLike:
        total = self.epochs * self.steps_per_epoch if self.total_steps is None else self.total_steps
        top, end = self.pct_start * total - 1, total - 1
        first = self.max_lr / self.div_factor
        back = [(2 * top, first)] if self.three_phase else []
        knots = [(0, first), (top, self.max_lr), *back, (end, first / self.final_div_factor)]
        step = jnp.where(step > end, end, step)
        # Knots may lie before 0 or past the end. The first phase that is not over then holds.
        value = self._phase(step, *knots[-2:])
        for start, stop in reversed(list(itertools.pairwise(knots[:-1]))):
            value = jnp.where(step <= stop[0], self._phase(step, start, stop), value)
        return value

    def _phase(self, step: Array, start: tuple[Hyper, Hyper], stop: tuple[Hyper, Hyper]) -> Array:
        (begin, old), (end, new) = start, stop
        if self.anneal_strategy == "linear":
            return line(step - begin, old, new, end - begin)
        return cosine(step - begin, old, new, end - begin, 1.0)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.max_lr, self.max_lr / self.div_factor

    def momentum(self, base_momentum: Hyper = 0.85, max_momentum: Hyper = 0.95) -> Self:
        """The schedule that torch's `cycle_momentum` gives the momentum, or `betas[0]`."""
        ratio = base_momentum / max_momentum
        return dataclasses.replace(self, max_lr=base_momentum, div_factor=ratio, final_div_factor=1)


class _TorchPlateau(reduce_on_plateau):
    @property
    def name(self) -> str:
        return "reduce_on_plateau"

    def size_of(self, best: Array) -> Array:
        # So in torch, a constant negative loss counts as improving.
        return best


def reduce_lr_on_plateau(
    factor: Hyper = 0.1,
    patience: int = 10,
    threshold: Hyper = 1e-4,
    threshold_mode: str = "rel",
    cooldown: int = 0,
    min_scale: Hyper = 0.0,
    *,
    mode: str = "min",
) -> GradientTransformation:
    """`ReduceLROnPlateau` in the mode "min", as a link to follow the optimizer in a chain.

    `min_scale` is torch's `min_lr` over the base rate. See `reduce_on_plateau`.
    """
    if mode != "min":
        raise ValueError(
            f"reduce_lr_on_plateau: mode must be 'min', got {mode!r}. For a score that should "
            "rise, pass an error such as 1 - accuracy as the value."
        )
    if threshold_mode not in ("rel", "abs"):
        raise ValueError(
            f"reduce_lr_on_plateau: threshold_mode must be rel or abs, got {threshold_mode!r}."
        )
    rtol, atol = (threshold, 0.0) if threshold_mode == "rel" else (0.0, threshold)
    # torch acts once the bad values outnumber its patience.
    return _TorchPlateau(factor, patience + 1, rtol, atol, cooldown, min_scale=min_scale)


class per_epoch(Schedule):
    """`schedule`, read at the number of whole epochs."""

    schedule: Schedule = data(convert=as_schedule)
    steps_per_epoch: int = integer()

    def __call__(self, count: ArrayLike) -> Array:
        return self.schedule(jnp.asarray(count) // self.steps_per_epoch)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.schedule.levels()
