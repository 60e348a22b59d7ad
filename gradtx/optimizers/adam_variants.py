"""Adam's more distant kin."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.adam_variants import (
    fourth_root,
    scale_by_acprop,
    scale_by_adamax,
    scale_by_adan,
    scale_by_ademamix,
    scale_by_adopt,
    scale_by_belief,
    scale_by_simplified_ademamix,
    scale_by_yogi,
)
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.scaling import scale_by_learning_rate
from gradtx.typing import ScalarOrSchedule


@recipe()
def adamax(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
) -> Links:
    """Adamax: Adam with a decaying maximum of |g| in the place of √v̂.

        u ← max(b2·u, |g| + eps)
        update = −learning_rate·m̂ / u

    Args:
        b2: The decay rate of the maximum u.

    References:
        Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980
    """
    return [scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate)]


@recipe()
def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
) -> Links:
    """Adamax with decoupled weight decay.

        u ← max(b2·u, |g| + eps)
        update = −learning_rate·(m̂ / u + weight_decay·p)

    Args:
        b2: The decay rate of the maximum u.

    References:
        Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980
        Loshchilov and Hutter, 2019, https://arxiv.org/abs/1711.05101
    """
    return [
        scale_by_adamax(b1, b2, eps),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe(weight_decay_mask="add_decayed_weights.mask")
def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-16,
    eps_root: ScalarOrSchedule = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
    *,
    nesterov: bool = False,
) -> Links:
    """AdaBelief: Adam that divides by the gradient's spread around its mean.

        s ← b2·s + (1 − b2)·|g − m|² + eps_root
        update = −learning_rate·(m̂ / (√ŝ + eps) + weight_decay·p)

    Args:
        b2: The decay rate of s. ŝ is s/(1 − b2ᵗ).

    References:
        Zhuang et al., 2020, https://arxiv.org/abs/2010.07468
    """
    return [
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov),
        None if weight_decay is None else NonNegativeDecay(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def acprop(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-16,
    eps_root: ScalarOrSchedule = 1e-16,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> Links:
    """ACProp: AdaBelief without momentum, whose divisor lags one step behind the gradient.

        update = −learning_rate·(g / (√ŝ + eps) + weight_decay·p)

    ŝ is the debiased moving average of |g − m|² up to the step before, and m is that of g.

    References:
        Zhuang et al., 2021, https://arxiv.org/abs/2110.05454
    """
    return [
        scale_by_acprop(b1, b2, eps, eps_root),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def yogi(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-3,
) -> Links:
    """Yogi: Adam with a second moment that changes additively, and so forgets more slowly.

        v ← v − (1 − b2)·sign(v − |g|²)·|g|²
        update = −learning_rate·m̂ / (√v̂ + eps)

    References:
        Zaheer et al., 2018, "Adaptive Methods for Nonconvex Optimization"
    """
    return [scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate)]


@recipe()
def adan(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.98,
    b2: ScalarOrSchedule = 0.92,
    b3: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> Links:
    """Adan: Adam with momentum in the gradient's change d too.

        m, v and n are the moving averages of g, d and |g + b2·d|²
        update = −learning_rate·((m̂ + b2·v̂) / (√(n̂ + eps_root) + eps) + weight_decay·p)

    The decay rates are those of the authors' code, which are 1 minus the paper's.

    Args:
        b2: The decay rate of v.
        b3: The decay rate of n.

    References:
        Xie et al., 2022, https://arxiv.org/abs/2208.06677
    """
    return [
        scale_by_adan(b1, b2, b3, eps, eps_root),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> Links:
    """AdEMAMix: AdamW with a second, very slow momentum.

        m₂ ← b3·m₂ + (1 − b3)·g
        update = −learning_rate·((m̂ + alpha·m₂) / (√(v̂ + eps_root) + eps) + weight_decay·p)

    Args:
        b3: The decay rate of the slow momentum m₂. It is often given a warm-up schedule.
        alpha: The weight of m₂, which is often warmed up too.

    References:
        Pagliardini et al., 2024, https://arxiv.org/abs/2409.03137
    """
    return [
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def simplified_ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.99,
    b2: ScalarOrSchedule = 0.95,
    alpha: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> Links:
    """Simplified AdEMAMix: AdEMAMix's results with one momentum in the place of two.

        m ← b1·m + g
        update = −learning_rate·((m + alpha·g) / (√(v̂ + eps_root) + eps) + weight_decay·p)

    m is a sum and not an average, so use about 1 − b1 times Adam's learning rate.

    Args:
        alpha: The weight of the current gradient.

    References:
        Morwani et al., 2025, https://arxiv.org/abs/2502.02431
    """
    return [
        scale_by_simplified_ademamix(b1, b2, alpha, eps, eps_root),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def adopt(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.9999,
    eps: ScalarOrSchedule = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Array], Array] = fourth_root,
) -> Links:
    """ADOPT: Adam that normalizes by earlier gradients first, and averages afterwards.

        m ← b1·m + (1 − b1)·clip(g / max(√v, eps)),   and then v ← b2·v + (1 − b2)·|g|²
        update = −learning_rate·m

    The first step only measures v, and its update is 0.

    Args:
        b1: The decay rate of m.
        b2: The decay rate of v.

    References:
        Taniguchi et al., 2024, https://arxiv.org/abs/2411.02853
    """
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
