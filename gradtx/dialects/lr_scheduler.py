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

from gradtx.core.module.base import FieldError, data, required, static
from gradtx.core.module.fields import as_number, choice, integer, number
from gradtx.core.module.hyper import Schedule, as_schedule
from gradtx.core.transformation import GradientTransformation
from gradtx.dialects._scheduler import Scheduler
from gradtx.numerics import safe_power
from gradtx.rules.plateau import reduce_on_plateau
from gradtx.schedules.basic import cosine, line
from gradtx.schedules.joined import join_schedules
from gradtx.typing import Number, Scalar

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
    lr: Number = required(number())

    def levels(self) -> tuple[ArrayLike, ...]:
        return (self.lr,)


class step_lr(_FromBaseRate):
    """`StepLR`: lr·gamma^⌊t/step_size⌋.

    Args:
        step_size: The number of steps between two falls.
    """

    step_size: Number = required(number(at_least=1))
    gamma: Number = number(0.1, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        return self.lr * safe_power(self.gamma, lax.stop_gradient(step // self.step_size))


def _as_milestones(milestones: Any) -> tuple[Any, ...]:
    try:
        return tuple(map(as_number, milestones))
    except TypeError:
        raise ValueError(f"must be a list of steps, got {milestones!r}.") from None


class multi_step_lr(_FromBaseRate):
    """`MultiStepLR`: lr, multiplied by gamma at each milestone.

    Args:
        milestones: The steps at which it falls.
    """

    milestones: Sequence[Any] = required(data(convert=_as_milestones))
    gamma: Number = number(0.1, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        passed = sum((step >= milestone for milestone in self.milestones), jnp.zeros_like(step))
        return self.lr * safe_power(self.gamma, passed)


class exponential_lr(_FromBaseRate):
    """`ExponentialLR`: lr·gammaᵗ."""

    gamma: Number = required(number(at_least=0))

    def at(self, step: Array) -> ArrayLike:
        return self.lr * safe_power(self.gamma, step)


class constant_lr(_FromBaseRate):
    """`ConstantLR`: lr·factor at first, and then lr.

    Args:
        factor: The factor on the first steps.
    """

    factor: Number = number(1 / 3, at_least=0)
    total_iters: Number = number(5, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        factor = jnp.where(step < self.total_iters, self.factor, 1)
        return self.lr * _unless_empty(factor, self.factor, self.total_iters)


class linear_lr(_FromBaseRate):
    """`LinearLR`: a straight line from lr·start_factor to lr·end_factor.

    Args:
        start_factor: The first factor on lr.
        end_factor: The last one.
    """

    start_factor: Number = number(1 / 3, at_least=0)
    end_factor: Number = number(1.0, at_least=0)
    total_iters: Number = number(5, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        factor = line(step, self.start_factor, self.end_factor, self.total_iters)
        return self.lr * _unless_empty(factor, self.start_factor, self.total_iters)


class polynomial_lr(_FromBaseRate):
    """`PolynomialLR`: lr·(1 − t/total_iters)^power.

    Args:
        power: The exponent.
    """

    total_iters: Number = number(5, at_least=0)
    power: Number = number(1.0, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        factor = safe_power(line(step, 1.0, 0.0, self.total_iters), self.power)
        return self.lr * _unless_empty(factor, 1.0, self.total_iters)


def _unless_empty(factor: Array, first: Any, total_iters: Any) -> Array:
    """With no `total_iters`, torch never leaves the first value."""
    return jnp.where(total_iters == 0, first, factor)


def sequential_lr(schedulers: Sequence[Schedule], milestones: Sequence[Any]) -> Schedule:
    """`SequentialLR`: runs schedules one after another.

    Args:
        schedulers: The schedules.
        milestones: The steps at which the second and the later ones start.
    """
    return join_schedules(schedulers, milestones)


class cosine_annealing_lr(_FromBaseRate):
    """`CosineAnnealingLR`: eta_min + (lr − eta_min)·(1 + cos(π·t/T_max))/2.

    Args:
        T_max: The number of steps to the lowest value. After that it rises again.
    """

    T_max: Number = required(number(at_least=1))
    eta_min: Number = number(0.0)

    def at(self, step: Array) -> ArrayLike:
        folded = self.T_max - abs(step % (2 * self.T_max) - self.T_max)
        return cosine(folded, self.lr, self.eta_min, self.T_max, 1.0)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.lr, self.eta_min


class cosine_annealing_warm_restarts(_FromBaseRate):
    """`CosineAnnealingWarmRestarts`: half a cosine wave from lr to `eta_min`, again and again.

    Args:
        T_0: The number of steps in the first wave.
        T_mult: Each wave is this many times as long as the one before.

    References:
        Loshchilov and Hutter, 2017, https://arxiv.org/abs/1608.03983
    """

    T_0: Number = required(number(at_least=1))
    T_mult: int = integer(1)
    eta_min: Number = number(0.0)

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
    """`CyclicLR`: triangles from `base_lr` up to `max_lr`.

    Args:
        base_lr: The lowest value.
        step_size_up: The number of steps on the way up.
        step_size_down: The number on the way down. The default is the same.
        mode: The height is constant for `"triangular"`, halves with each cycle for `"triangular2"`,
            and is multiplied by gammaᵗ for `"exp_range"`.
        gamma: The decay of that last mode.
    """

    base_lr: Number = required(number())
    max_lr: Number = required(number())
    step_size_up: Number = number(2000, at_least=1)
    step_size_down: Number = number(None, at_least=0)
    mode: str = choice("triangular", "triangular2", "exp_range")
    gamma: Number = number(1.0, at_least=0)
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

    def momentum(self, base_momentum: Scalar = 0.8, max_momentum: Scalar = 0.9) -> Self:
        """The schedule that torch's `cycle_momentum` gives the momentum, or `betas[0]`."""
        return self._checked_with(base_lr=max_momentum, max_lr=base_momentum)


class one_cycle_lr(Scheduler):
    """`OneCycleLR`, whose phases end one step before those of `cosine_onecycle_schedule`.

    Args:
        total_steps: Its length. After that it stays at its last value.
        epochs: With `steps_per_epoch`, another way to give the length.
        pct_start: The share of the steps in which it rises.
        anneal_strategy: `"cos"` or `"linear"`.
        div_factor: The first value is `max_lr` over this.
        final_div_factor: The last value is the first one over this.
        three_phase: Whether it returns to the first value before the last fall.

    Examples:
        >>> rate = gradtx.dialects.torch.lr_scheduler.one_cycle_lr(0.1, total_steps=100)
        >>> tx = gradtx.dialects.torch.sgd(rate, momentum=rate.momentum())

    References:
        Smith and Topin, 2019, https://arxiv.org/abs/1708.07120
    """

    max_lr: Number = required(number())
    total_steps: Number = number(None, at_least=1)
    _: dataclasses.KW_ONLY
    epochs: Number = number(None, at_least=1)
    steps_per_epoch: Number = number(None, at_least=1)
    pct_start: Number = number(0.3, at_least=0, at_most=1)
    anneal_strategy: str = choice("cos", "linear")
    cycle_momentum: bool = static(False, convert=_as_cycle_momentum)
    div_factor: Number = number(25.0, at_least=_LEAST_DIVISOR)
    final_div_factor: Number = number(1e4, at_least=_LEAST_DIVISOR)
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

    def _phase(self, step: Array, start: tuple[Any, Any], stop: tuple[Any, Any]) -> Array:
        (begin, old), (end, new) = start, stop
        if self.anneal_strategy == "linear":
            return line(step - begin, old, new, end - begin)
        return cosine(step - begin, old, new, end - begin, 1.0)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.max_lr, self.max_lr / self.div_factor

    def momentum(self, base_momentum: Scalar = 0.85, max_momentum: Scalar = 0.95) -> Self:
        """The schedule that torch's `cycle_momentum` gives the momentum, or `betas[0]`."""
        ratio = base_momentum / max_momentum
        return self._checked_with(max_lr=base_momentum, div_factor=ratio, final_div_factor=1)


class _TorchPlateau(reduce_on_plateau):
    @property
    def name(self) -> str:
        return "reduce_on_plateau"

    def size_of(self, best: Array) -> Array:
        # So in torch, a constant negative loss counts as improving.
        return best


def reduce_lr_on_plateau(
    factor: Scalar = 0.1,
    patience: int = 10,
    threshold: Scalar = 1e-4,
    threshold_mode: str = "rel",
    cooldown: int = 0,
    min_scale: Scalar = 0.0,
    *,
    mode: str = "min",
) -> GradientTransformation:
    """`ReduceLROnPlateau`, as a link to follow the optimizer. It needs `update(..., value=loss)`.

    Args:
        factor: What `state.scale` is multiplied by.
        patience: How many losses in a row may fail to improve before the next such one cuts the
            scale.
        threshold: The least change that counts as an improvement.
        threshold_mode: Whether that is relative, `"rel"`, or absolute, `"abs"`.
        cooldown: How many losses to ignore after a cut.
        min_scale: torch's `min_lr`, over the base learning rate.
        mode: It must be `"min"`. To maximize a value, pass its negative.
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
    """Reads a schedule at the number of whole epochs, as if torch stepped it once an epoch.

    Args:
        schedule: The schedule.
    """

    schedule: Schedule = required(data(convert=as_schedule))
    steps_per_epoch: int = required(integer())

    def __call__(self, count: ArrayLike) -> Array:
        return self.schedule(jnp.asarray(count) // self.steps_per_epoch)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.schedule.levels()
