"""Adam's more distant kin."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.adam_variants import (
    fourth_root,
    scale_by_adamax,
    scale_by_adan,
    scale_by_ademamix,
    scale_by_adopt,
    scale_by_belief,
    scale_by_yogi,
)
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.scaling import scale_by_learning_rate


@recipe()
def adamax(learning_rate: Hyper, b1: Hyper = 0.9, b2: Hyper = 0.999, eps: Hyper = 1e-8) -> Links:
    """Adamax (Kingma and Ba, 2015): Adam with a decaying maximum of |g| in the place of √v̂."""
    return [scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate)]


@recipe()
def adamaxw(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 1e-4,
    mask: Any = None,
) -> Links:
    """Adamax with decoupled weight decay."""
    return [
        scale_by_adamax(b1, b2, eps),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe(weight_decay_mask="add_decayed_weights.mask")
def adabelief(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-16,
    eps_root: Hyper = 1e-16,
    weight_decay: Hyper = None,
    weight_decay_mask: Any = None,
    *,
    nesterov: bool = False,
) -> Links:
    """AdaBelief (Zhuang et al., 2020): Adam, dividing by the gradient's spread about its mean."""
    return [
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov),
        None if weight_decay is None else NonNegativeDecay(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def yogi(learning_rate: Hyper, b1: Hyper = 0.9, b2: Hyper = 0.999, eps: Hyper = 1e-3) -> Links:
    """Yogi (Zaheer et al., 2018): Adam, with a second moment that changes additively."""
    return [scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate)]


@recipe()
def adan(
    learning_rate: Hyper,
    b1: Hyper = 0.98,
    b2: Hyper = 0.92,
    b3: Hyper = 0.99,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    mask: Any = None,
) -> Links:
    """Adan (Xie et al., 2022): Adam with momentum in the gradient's change too."""
    return [
        scale_by_adan(b1, b2, b3, eps, eps_root),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def ademamix(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    b3: Hyper = 0.9999,
    alpha: Hyper = 5.0,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyper = 0.0,
    mask: Any = None,
) -> Links:
    """AdEMAMix (Pagliardini et al., 2024): AdamW with a second, very slow momentum."""
    return [
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def adopt(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.9999,
    eps: Hyper = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Array], Array] = fourth_root,
) -> Links:
    """ADOPT (Taniguchi et al., 2024): normalizes by earlier gradients, and then averages."""
    scaling = scale_by_adopt(
        b1,
        b2,
        eps,
        mu_dtype,
        nesterov=nesterov,
        use_clipping=use_clipping,
        clip_value_fn=clip_value_fn,
    )
    return [scaling, scale_by_learning_rate(learning_rate)]
