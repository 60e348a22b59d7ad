"""Optimizers for games, which extrapolate from the last two gradients."""

from jax.typing import DTypeLike

from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.adam import scale_by_adam
from gradtx.rules.momentum import scale_by_optimistic_gradient
from gradtx.rules.scaling import descend, scale_by_learning_rate


@recipe()
def optimistic_gradient_descent(
    learning_rate: Hyper, alpha: Hyper = 1.0, beta: Hyper = 1.0
) -> Links:
    """The step is −lr·(α·g + β·(g − the previous g)) (Mokhtari et al., 2020)."""
    return [scale_by_optimistic_gradient(alpha, beta), scale_by_learning_rate(learning_rate)]


@recipe()
def optimistic_adam_v2(
    learning_rate: Hyper,
    *,
    alpha: Hyper = 1.0,
    beta: Hyper = 1.0,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = True,
) -> Links:
    """`optimistic_gradient_descent` on Adam's direction (Daskalakis et al., 2018)."""
    return [
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(alpha, beta),
        scale_by_learning_rate(learning_rate),
    ]


@recipe(
    learning_rate="scale_by_optimistic_gradient.alpha", optimism="scale_by_optimistic_gradient.beta"
)
def optimistic_adam(
    learning_rate: Hyper,
    optimism: Hyper = None,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
) -> Links:
    """`optimistic_adam_v2` with a rate of 1, α = `learning_rate`, and β = `optimism` or else α."""
    return [
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(
            learning_rate, learning_rate if optimism is None else optimism
        ),
        descend(),
    ]
