"""Optimizers that look at the loss's curvature."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.combinators.sophia import (
    hutchinson_estimator_diag_hessian,
    periodic_average,
    scale_by_sophia,
)
from gradtx.combinators.zoom import scale_by_zoom_linesearch
from gradtx.core.transformation import GradientTransformation
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.clipping import normalize_by_update_norm
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.lbfgs import scale_by_lbfgs
from gradtx.rules.momentum import ema
from gradtx.rules.scaling import descend, scale_by_learning_rate
from gradtx.typing import ScalarOrSchedule

_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")
_HUTCHINSON = hutchinson_estimator_diag_hessian()


@recipe()
def lbfgs(
    learning_rate: ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: Any = _ZOOM,
) -> Links:
    """L-BFGS: a quasi-Newton method for a loss that is the same at every step.

        update = −α·H·g

    H estimates the inverse Hessian from the last steps, and the line search finds α. Unless
    `linesearch` is `None`, `update` needs `value`, `grad` and `value_fn`.

    Args:
        learning_rate: A factor on the direction, before the line search.
        linesearch: A line search such as `scale_by_backtracking_linesearch(20)`, or `None`.

    Examples:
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

    References:
        Liu and Nocedal, 1989, https://doi.org/10.1007/BF01589116
    """
    rate = descend() if learning_rate is None else scale_by_learning_rate(learning_rate)
    return [scale_by_lbfgs(memory_size, scale_init_precond), rate, linesearch]


@recipe(
    b2="ema.decay",
    weight_decay_mask="add_decayed_weights.mask",
    hessian_diagonal_fn="periodic_average.estimator",
)
def sophia(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.965,
    b2: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    weight_decay_mask: Any = None,
    gamma: ScalarOrSchedule = 0.01,
    clip_threshold: ScalarOrSchedule = 1.0,
    update_interval: int = 10,
    hessian_diagonal_fn: Any = _HUTCHINSON,
    mu_dtype: DTypeLike | None = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: int = 0,
) -> Links:
    """Sophia: momentum, divided by an estimate of the Hessian's diagonal and then clipped.

        update = −learning_rate·(clip(m̂ / max(gamma·h, eps)) + weight_decay·p)

    With the default estimator, `update` needs `obj_fn=`, the loss as a function of the params.

    Args:
        b2: The decay rate of h, the moving average of the diagonal's estimates.
        gamma: A factor on h. A larger one means that fewer elements are clipped.
        clip_threshold: The bound on each element of the direction.
        update_interval: The number of steps between two estimates.
        hessian_diagonal_fn: A transformation whose output estimates the diagonal.
        verbose: Whether to print the share of the elements that are not clipped.
        print_win_rate_every_n_steps: How often to print it.

    References:
        Liu et al., 2024, https://arxiv.org/abs/2305.14342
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
    """Scales the gradient to a global norm of 1: g/‖g‖, and 0 at 0.

    It is the usual first link of `sam`'s adversary.
    """
    return normalize_by_update_norm(1.0, 0.0)
