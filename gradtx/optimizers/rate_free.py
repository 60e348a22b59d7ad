"""Optimizers that need no tuned rate, or no schedule."""

from collections.abc import Sequence
from typing import Any

from jax.typing import DTypeLike

from gradtx.combinators.chain import chain
from gradtx.combinators.schedule_free import schedule_free
from gradtx.optimizers.recipe import Links, beta_aliases, pair, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.dual_averaging import scale_by_madgrad
from gradtx.rules.moments import scale_by_rms
from gradtx.rules.rate_free import dadapt_step, prodigy_step, scale_by_polyak
from gradtx.rules.scaling import scale_by_learning_rate
from gradtx.schedules import warmup_constant_schedule
from gradtx.typing import Scalar, ScalarOrSchedule


@recipe(scaling="scale_by_learning_rate.learning_rate")
def polyak_sgd(
    max_learning_rate: ScalarOrSchedule = 1.0,
    scaling: ScalarOrSchedule = 1.0,
    f_min: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 0.0,
    variant: str = "sps",
) -> Links:
    """SGD with Polyak's step size. It needs `update(..., value=loss)`.

        update = −scaling·min((loss − f_min) / (‖g‖² + eps), max_learning_rate)·g

    Args:
        scaling: A factor on the step, which may be a schedule.

    References:
        Loizou et al., 2021, https://arxiv.org/abs/2002.10542
    """
    return [
        scale_by_polyak(f_min, max_learning_rate, eps, variant),
        scale_by_learning_rate(scaling),
    ]


@recipe(**beta_aliases("dadapt_step"))
def dadapt_adamw(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    estim_lr0: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
) -> Links:
    """AdamW with D-adaptation, which estimates the learning rate.

        update ≈ −d·learning_rate·(m̂ / (√v̂ + eps) + weight_decay·p)

    d is a lower bound on the distance to the solution. It only grows, and is `state.estim_lr`.

    Args:
        learning_rate: A factor on d: 1, or a schedule that peaks at 1.

    References:
        Defazio and Mishchenko, 2023, https://arxiv.org/abs/2301.07733
    """
    return [
        dadapt_step(
            learning_rate, *pair(betas, "betas"), eps, estim_lr0, weight_decay, weight_decay_mask
        )
    ]


@recipe(**beta_aliases("prodigy_step"))
def prodigy(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    beta3: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = 1e-8,
    estim_lr0: ScalarOrSchedule = 1e-6,
    estim_lr_coef: ScalarOrSchedule = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Any = None,
) -> Links:
    """Prodigy: `dadapt_adamw` with an estimate d that grows faster.

        m and v are the moving averages of d·g and |d·g|²
        update ≈ −d·learning_rate·(m̂ / (√v̂ + d·eps) + weight_decay·p)

    d is `state.estim_lr`.

    Args:
        learning_rate: A factor on d: 1, or a schedule that peaks at 1.
        beta3: The decay rate of the sums that d is estimated from. The default is √betas[1].
        estim_lr_coef: A factor on each new estimate.
        safeguard_warmup: Whether to keep a warm-up from inflating d.

    References:
        Mishchenko and Defazio, 2024, https://arxiv.org/abs/2306.06101
    """
    shared = learning_rate, *pair(betas, "betas"), eps, estim_lr0, weight_decay, weight_decay_mask
    return [prodigy_step(*shared, beta3, estim_lr_coef, safeguard_warmup)]


@recipe()
def madgrad(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-6,
) -> Links:
    """MADGRAD: dual averaging with momentum and a cube-root divisor.

        s ← s + λ·g,   v ← v + λ·|g|²,   λ = (learning_rate + eps)·√t
        p ← momentum·p + (1 − momentum)·(p₀ − s / (∛v + eps))

    Args:
        weight_decay: The L2 penalty, which is added to the gradient first.

    References:
        Defazio and Jelassi, 2022, https://arxiv.org/abs/2101.11075
    """
    return [NonNegativeDecay(weight_decay), scale_by_madgrad(learning_rate, momentum, eps)]


def _warmed_up(learning_rate: Any, warmup_steps: Any) -> Any:
    if warmup_steps is None:
        return learning_rate
    return warmup_constant_schedule(0, learning_rate, warmup_steps)


@recipe("learning_rate")
def schedule_free_sgd(
    learning_rate: ScalarOrSchedule = 1.0,
    warmup_steps: Scalar | None = None,
    b1: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule | None = None,
    weight_lr_power: ScalarOrSchedule = 2.0,
    state_dtype: DTypeLike | None = None,
) -> Links:
    """Schedule-free SGD, which averages its iterates and needs no decaying learning rate.

        z ← z − learning_rate·(g + weight_decay·p),   x is the weighted average of z
        p = b1·x + (1 − b1)·z

    Evaluate the model at `schedule_free_eval_params(state, params)`, which is x.

    Args:
        b1: The weight of x in the params, which acts like momentum.

    References:
        Defazio et al., 2024, https://arxiv.org/abs/2405.15682
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    decay = [] if weight_decay is None else [NonNegativeDecay(weight_decay)]
    return [
        schedule_free(
            chain(*decay, scale_by_learning_rate(rate)), rate, b1, weight_lr_power, state_dtype
        )
    ]


@recipe("learning_rate", b2="scale_by_rms.decay")
def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: Scalar | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_lr_power: ScalarOrSchedule = 2.0,
    state_dtype: DTypeLike | None = None,
) -> Links:
    """Schedule-free AdamW, which averages its iterates and needs no decaying learning rate.

        z ← z − learning_rate·(g / (√v̂ + eps) + weight_decay·p),   x is the weighted average of z
        p = b1·x + (1 − b1)·z

    Evaluate the model at `schedule_free_eval_params(state, params)`, which is x.

    Args:
        b1: The weight of x in the params, which acts like momentum.

    References:
        Defazio et al., 2024, https://arxiv.org/abs/2405.15682
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    scaling = scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True)
    base = chain(scaling, NonNegativeDecay(weight_decay), scale_by_learning_rate(rate))
    return [schedule_free(base, rate, b1, weight_lr_power, state_dtype)]
