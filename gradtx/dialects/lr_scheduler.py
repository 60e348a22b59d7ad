"""`torch.optim.lr_scheduler`, as schedules. Each takes the base rate in the optimizer's place.

A schedule counts updates. For one that torch steps once an epoch, use `per_epoch`.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.core.hyper import Hyper, Schedule, as_schedule, choice, number, whole
from gradtx.core.module import data
from gradtx.core.transformation import GradientTransformation
from gradtx.numerics import safe_power
from gradtx.rules.plateau import reduce_on_plateau
from gradtx.schedules import (
    exponential_decay,
    join_schedules,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
)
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


def step_lr(lr: Hyper, step_size: Hyper, gamma: Hyper = 0.1) -> Schedule:
    """`StepLR`: lr·γ^⌊t/step_size⌋."""
    return exponential_decay(lr, step_size, gamma, staircase=True)


def multi_step_lr(lr: Hyper, milestones: Sequence[Hyper], gamma: Hyper = 0.1) -> Schedule:
    """`MultiStepLR`: lr, multiplied by γ at each milestone."""
    return piecewise_constant_schedule(lr, [(milestone, gamma) for milestone in milestones])


def exponential_lr(lr: Hyper, gamma: Hyper) -> Schedule:
    """`ExponentialLR`: lr·γᵗ."""
    return exponential_decay(lr, 1, gamma)


def constant_lr(lr: Hyper, factor: Hyper = 1 / 3, total_iters: Hyper = 5) -> Schedule:
    """`ConstantLR`: lr·factor for `total_iters` steps, and then lr."""
    return linear_schedule(lr * factor, lr, 0, total_iters)


def linear_lr(
    lr: Hyper, start_factor: Hyper = 1 / 3, end_factor: Hyper = 1.0, total_iters: Hyper = 5
) -> Schedule:
    """`LinearLR`: a straight line from lr·start_factor to lr·end_factor."""
    return linear_schedule(lr * start_factor, lr * end_factor, total_iters)


def polynomial_lr(lr: Hyper, total_iters: Hyper = 5, power: Hyper = 1.0) -> Schedule:
    """`PolynomialLR`: lr·(1 − t/total_iters)^power."""
    return polynomial_schedule(lr, 0, power, total_iters)


def sequential_lr(schedulers: Sequence[Schedule], milestones: Sequence[Hyper]) -> Schedule:
    """`SequentialLR`: at each milestone the next schedule starts."""
    return join_schedules(schedulers, milestones)


class cosine_annealing_lr(Schedule):
    """`CosineAnnealingLR`: a cosine from lr to `eta_min`, which rises again after `T_max`."""

    lr: Hyper = number()
    T_max: Hyper = number(at_least=1)
    eta_min: Hyper = number(0.0)

    def at(self, step: Array) -> ArrayLike:
        folded = self.T_max - abs(step % (2 * self.T_max) - self.T_max)
        return cosine(folded, self.lr, self.eta_min, self.T_max, 1.0)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.lr, self.eta_min


class cosine_annealing_warm_restarts(Schedule):
    """`CosineAnnealingWarmRestarts`: cosines of `T_0` steps, growing by the factor `T_mult`."""

    lr: Hyper = number()
    T_0: Hyper = number(at_least=1)
    T_mult: int = whole(1)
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


class cyclic_lr(Schedule):
    """`CyclicLR`: triangles from `base_lr` to `max_lr`. It does not cycle the momentum.

    Their height halves with each cycle in the mode "triangular2", and is γᵗ in "exp_range". For
    torch's `cycle_momentum`, pass `cyclic_lr(0.9, 0.8, ...)` as the momentum too.
    """

    base_lr: Hyper = number()
    max_lr: Hyper = number()
    step_size_up: Hyper = number(2000, at_least=1)
    step_size_down: Hyper = number(None, at_least=0)
    mode: str = choice("triangular", "triangular2", "exp_range")
    gamma: Hyper = number(1.0, at_least=0)

    def at(self, step: Array) -> ArrayLike:
        up = self.step_size_up
        down = up if self.step_size_down is None else self.step_size_down
        cycle, within = jnp.divmod(step, up + down)
        height = jnp.where(within < up, line(within, 0, 1, up), line(within - up, 1, 0, down))
        fading = {"triangular2": 0.5**cycle, "exp_range": safe_power(self.gamma, step)}
        return self.base_lr + (self.max_lr - self.base_lr) * height * fading.get(self.mode, 1)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.base_lr, self.max_lr


def one_cycle_lr(
    max_lr: Hyper,
    total_steps: Hyper,
    *,
    pct_start: Hyper = 0.3,
    anneal_strategy: str = "cos",
    div_factor: Hyper = 25.0,
    final_div_factor: Hyper = 1e4,
    three_phase: bool = False,
) -> Schedule:
    """`OneCycleLR`, whose phases end one step before those of `cosine_onecycle_schedule`.

    It does not cycle the momentum. For torch's default, pass as the momentum or as `betas[0]`
    `one_cycle_lr(0.85, total_steps, div_factor=0.85 / 0.95, final_div_factor=1)`, with the
    rate's own `pct_start`, `anneal_strategy` and `three_phase`.
    """
    top, end = pct_start * total_steps - 1, total_steps - 1
    back = [(2 * top, 1 / div_factor), (end, 1 / final_div_factor)]
    falling = back if three_phase else [(end, 1 / (div_factor * final_div_factor))]
    kind = "cosine" if anneal_strategy == "cos" else anneal_strategy
    return piecewise_interpolate_schedule(kind, max_lr / div_factor, [(top, div_factor), *falling])


def reduce_lr_on_plateau(
    factor: Hyper = 0.1,
    patience: int = 10,
    threshold: Hyper = 1e-4,
    threshold_mode: str = "rel",
    cooldown: int = 0,
    min_scale: Hyper = 0.0,
) -> GradientTransformation:
    """`ReduceLROnPlateau` in the mode "min", as a link to follow the optimizer in a chain.

    `min_scale` is torch's `min_lr` over the base rate. See `reduce_on_plateau`.
    """
    if threshold_mode not in ("rel", "abs"):
        raise ValueError(
            f"reduce_lr_on_plateau: threshold_mode must be rel or abs, got {threshold_mode!r}."
        )
    rtol, atol = (threshold, 0.0) if threshold_mode == "rel" else (0.0, threshold)
    # torch acts once the bad values outnumber its patience.
    return reduce_on_plateau(factor, patience + 1, rtol, atol, cooldown, min_scale=min_scale)


class per_epoch(Schedule):
    """`schedule`, read at the number of whole epochs."""

    schedule: Schedule = data(convert=as_schedule)
    steps_per_epoch: int = whole()

    def __call__(self, count: ArrayLike) -> Array:
        return self.schedule(jnp.asarray(count) // self.steps_per_epoch)

    def levels(self) -> tuple[ArrayLike, ...]:
        return self.schedule.levels()
