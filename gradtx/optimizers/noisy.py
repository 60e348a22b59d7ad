"""Gradient descent with noise."""

from typing import Any

from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.momentum import trace
from gradtx.rules.noise import add_noise, differentially_private_aggregate
from gradtx.rules.scaling import scale_by_learning_rate


@recipe()
def noisy_sgd(
    learning_rate: Hyper,
    eta: Hyper = 0.01,
    gamma: Hyper = 0.55,
    key: Any = None,
    *,
    seed: Any = None,
) -> Links:
    """Gradient descent with noise of variance η/t^γ (Neelakantan et al., 2015)."""
    return [add_noise(eta, gamma, key, seed=seed), scale_by_learning_rate(learning_rate)]


@recipe(momentum="trace.decay")
def dpsgd(
    learning_rate: Hyper,
    l2_norm_clip: Hyper,
    noise_multiplier: Hyper,
    key: Any = None,
    momentum: Hyper = None,
    nesterov: bool = False,
    *,
    seed: Any = None,
) -> Links:
    """Differentially private SGD (Abadi et al., 2016). See `differentially_private_aggregate`.

    `update` takes each example's gradient, as `jax.vmap(jax.grad(loss), (None, 0))` gives them.
    """
    return [
        differentially_private_aggregate(l2_norm_clip, noise_multiplier, key, seed=seed),
        None if momentum is None else trace(momentum, nesterov),
        scale_by_learning_rate(learning_rate),
    ]
