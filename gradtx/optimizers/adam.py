"""Adam and its close kin."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.adam import scale_by_adam, scale_by_amsgrad, scale_by_radam
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.scaling import scale_by_learning_rate


@recipe()
def adam(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> Links:
    """Adam (Kingma and Ba, 2015): the step is −lr·m̂/(√(v̂ + eps_root) + ε). See `scale_by_adam`.

    >>> tx = gradtx.adam(0.1)
    >>> print(tx.update(jnp.array([5.0, -0.01]), tx.init(jnp.zeros(2)))[0].round(3))
    [-0.1  0.1]
    """
    return [
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def adamw(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyper = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> Links:
    """AdamW (Loshchilov and Hutter, 2019): Adam's step, and −lr·weight_decay·p within `mask`."""
    return [
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def amsgrad(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Links:
    """AMSGrad (Reddi et al., 2018): Adam, dividing by the largest v̂ so far."""
    return [
        scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def nadam(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
) -> Links:
    """Adam with Nesterov's momentum (Dozat, 2016)."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov).children


@recipe()
def nadamw(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyper = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = True,
) -> Links:
    """AdamW with Nesterov's momentum."""
    options = b1, b2, eps, eps_root, mu_dtype, weight_decay, mask
    return adamw(learning_rate, *options, nesterov=nesterov).children


@recipe()
def radam(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-8,
    eps_root: Hyper = 0.0,
    threshold: Hyper = 5.0,
    *,
    nesterov: bool = False,
) -> Links:
    """Rectified Adam (Liu et al., 2020), which warms itself up. See `scale_by_radam`."""
    return [
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    ]
