"""Optimizers that need no tuned rate, or no schedule."""

from collections.abc import Sequence
from typing import Any

from jax.typing import DTypeLike

from gradtx.combinators.chain import chain
from gradtx.combinators.schedule_free import schedule_free
from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, beta_aliases, pair, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.dual_averaging import scale_by_madgrad
from gradtx.rules.moments import scale_by_rms
from gradtx.rules.rate_free import dadapt_step, prodigy_step, scale_by_polyak
from gradtx.rules.scaling import scale_by_learning_rate
from gradtx.schedules import warmup_constant_schedule


@recipe(scaling="scale_by_learning_rate.learning_rate")
def polyak_sgd(
    max_learning_rate: Hyper = 1.0,
    scaling: Hyper = 1.0,
    f_min: Hyper = 0.0,
    eps: Hyper = 0.0,
    variant: str = "sps",
) -> Links:
    """SGD at `scaling` times the rate of `scale_by_polyak`. It needs `update(..., value=loss)`."""
    return [
        scale_by_polyak(f_min, max_learning_rate, eps, variant),
        scale_by_learning_rate(scaling),
    ]


@recipe(**beta_aliases("dadapt_step"))
def dadapt_adamw(
    learning_rate: Hyper = 1.0,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    estim_lr0: Hyper = 1e-6,
    weight_decay: Hyper = 0.0,
    weight_decay_mask: Any = None,
) -> Links:
    """AdamW with D-adaptation (Defazio and Mishchenko, 2023).

    Its rate is `learning_rate`, usually 1 or a schedule that peaks there, times `state.estim_lr`:
    a lower bound on the distance to the solution, which grows from `estim_lr0`.
    """
    return [
        dadapt_step(
            learning_rate, *pair(betas, "betas"), eps, estim_lr0, weight_decay, weight_decay_mask
        )
    ]


@recipe(**beta_aliases("prodigy_step"))
def prodigy(
    learning_rate: Hyper = 1.0,
    betas: Sequence[Hyper] = (0.9, 0.999),
    beta3: Hyper = None,
    eps: Hyper = 1e-8,
    estim_lr0: Hyper = 1e-6,
    estim_lr_coef: Hyper = 1.0,
    weight_decay: Hyper = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Any = None,
) -> Links:
    """Prodigy (Mishchenko and Defazio, 2024): like `dadapt_adamw`, with a bound that grows faster.

    `beta3`, by default √betas[1], is the bound's memory, and `estim_lr_coef` multiplies it.
    `safeguard_warmup` keeps a warm-up from inflating it.
    """
    shared = learning_rate, *pair(betas, "betas"), eps, estim_lr0, weight_decay, weight_decay_mask
    return [prodigy_step(*shared, beta3, estim_lr_coef, safeguard_warmup)]


@recipe()
def madgrad(
    learning_rate: Hyper, momentum: Hyper = 0.9, weight_decay: Hyper = 0.0, eps: Hyper = 1e-6
) -> Links:
    """MADGRAD (Defazio and Jelassi, 2022). See `scale_by_madgrad`."""
    return [NonNegativeDecay(weight_decay), scale_by_madgrad(learning_rate, momentum, eps)]


def _warmed_up(learning_rate: Hyper, warmup_steps: Hyper) -> Hyper:
    if warmup_steps is None:
        return learning_rate
    return warmup_constant_schedule(0, learning_rate, warmup_steps)


@recipe()
def schedule_free_sgd(
    learning_rate: Hyper = 1.0,
    warmup_steps: Hyper = None,
    b1: Hyper = 0.9,
    weight_decay: Hyper = None,
    weight_lr_power: Hyper = 2.0,
    state_dtype: DTypeLike | None = None,
) -> Links:
    """`schedule_free` around gradient descent. Evaluate at `schedule_free_eval_params`."""
    rate = _warmed_up(learning_rate, warmup_steps)
    decay = [] if weight_decay is None else [NonNegativeDecay(weight_decay)]
    return [
        schedule_free(
            chain(*decay, scale_by_learning_rate(rate)), rate, b1, weight_lr_power, state_dtype
        )
    ]


@recipe(b2="scale_by_rms.decay")
def schedule_free_adamw(
    learning_rate: Hyper = 0.0025,
    warmup_steps: Hyper = None,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    weight_lr_power: Hyper = 2.0,
    state_dtype: DTypeLike | None = None,
) -> Links:
    """`schedule_free` around AdamW without momentum. Evaluate at `schedule_free_eval_params`."""
    rate = _warmed_up(learning_rate, warmup_steps)
    scaling = scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True)
    base = chain(scaling, NonNegativeDecay(weight_decay), scale_by_learning_rate(rate))
    return [schedule_free(base, rate, b1, weight_lr_power, state_dtype)]
