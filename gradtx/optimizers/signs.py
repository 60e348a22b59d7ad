"""Optimizers that use only the gradient's sign."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.momentum import ema
from gradtx.rules.scaling import descend, scale_by_learning_rate
from gradtx.rules.signs import scale_by_lion, scale_by_rprop, scale_by_sign


@recipe()
def sign_sgd(learning_rate: Hyper) -> Links:
    """The step is −lr·sign(g) (Bernstein et al., 2018)."""
    return [scale_by_sign(), scale_by_learning_rate(learning_rate)]


@recipe(beta="ema.decay")
def signum(
    learning_rate: Hyper, beta: Hyper = 0.9, accumulator_dtype: DTypeLike | None = None
) -> Links:
    """The step is −lr·sign(m), with m the gradient's moving average (Bernstein et al., 2018)."""
    return [
        ema(beta, False, accumulator_dtype),
        scale_by_sign(),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def lion(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyper = 1e-3,
    mask: Any = None,
) -> Links:
    """Lion (Chen et al., 2023). Use a rate 3 to 10 times below AdamW's. See `scale_by_lion`."""
    return [
        scale_by_lion(b1, b2, mu_dtype),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def rprop(
    learning_rate: Hyper,
    eta_minus: Hyper = 0.5,
    eta_plus: Hyper = 1.2,
    min_step_size: Hyper = 1e-6,
    max_step_size: Hyper = 50.0,
) -> Links:
    """Rprop (Riedmiller and Braun, 1993), for full batches. See `scale_by_rprop`."""
    return [
        scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size),
        descend(),
    ]
