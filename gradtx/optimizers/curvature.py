"""Optimizers that look at the loss's curvature."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.combinators.sophia import (
    hutchinson_estimator_diag_hessian,
    periodic_average,
    scale_by_sophia,
)
from gradtx.combinators.zoom import scale_by_zoom_linesearch
from gradtx.core.module.hyper import Hyper
from gradtx.core.transformation import GradientTransformation
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.clipping import normalize_by_update_norm
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.lbfgs import scale_by_lbfgs
from gradtx.rules.momentum import ema
from gradtx.rules.scaling import descend, scale_by_learning_rate

_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")
_HUTCHINSON = hutchinson_estimator_diag_hessian()


@recipe()
def lbfgs(
    learning_rate: Hyper = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: Any = _ZOOM,
) -> Links:
    """L-BFGS (Liu and Nocedal, 1989), for a loss that is the same at every step.

    Unless `linesearch` is `None`, `update` needs `value`, `grad` and `value_fn`.

    >>> def loss(x):
    ...     return jnp.sum(jnp.array([1.0, 10.0]) * (x - 3) ** 2)
    >>> tx, x = gradtx.lbfgs(), jnp.zeros(2)
    >>> state = tx.init(x)
    >>> for _ in range(8):
    ...     value, grad = gradtx.value_and_grad_from_state(loss)(x, state=state)
    ...     step, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
    ...     x = gradtx.apply_updates(x, step)
    >>> bool(jnp.allclose(x, 3))
    True
    """
    rate = descend() if learning_rate is None else scale_by_learning_rate(learning_rate)
    return [scale_by_lbfgs(memory_size, scale_init_precond), rate, linesearch]


@recipe(
    b2="ema.decay",
    weight_decay_mask="add_decayed_weights.mask",
    hessian_diagonal_fn="periodic_average.estimator",
)
def sophia(
    learning_rate: Hyper,
    b1: Hyper = 0.965,
    b2: Hyper = 0.99,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 1e-4,
    weight_decay_mask: Any = None,
    gamma: Hyper = 0.01,
    clip_threshold: Hyper = 1.0,
    update_interval: int = 10,
    hessian_diagonal_fn: Any = _HUTCHINSON,
    mu_dtype: DTypeLike | None = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: int = 0,
) -> Links:
    """Sophia (Liu et al., 2024): the direction is m̂/max(γ·h, ε), clipped to `clip_threshold`.

    h is the moving average of `hessian_diagonal_fn`'s output, which is computed every
    `update_interval` steps. The default needs `update(..., obj_fn=loss_of_params)`. With `verbose`
    it prints the share of unclipped elements, every `print_win_rate_every_n_steps`.
    """
    curvature = periodic_average(hessian_diagonal_fn, ema(b2, debias=False), update_interval)
    printing = print_win_rate_every_n_steps if verbose else 0
    scaling = scale_by_sophia(b1, eps, gamma, curvature, clip_threshold, mu_dtype, printing)
    return [
        scaling,
        NonNegativeDecay(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    ]


def normalize() -> GradientTransformation:
    """g/‖g‖, with the norm of all leaves together, and 0 at 0. It is `sam`'s usual first link."""
    return normalize_by_update_norm(1.0, 0.0)
