"""Optimizers for games, which extrapolate from the last two gradients."""

from jax.typing import DTypeLike

from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.adam import scale_by_adam
from gradtx.rules.momentum import scale_by_optimistic_gradient
from gradtx.rules.scaling import descend, scale_by_learning_rate
from gradtx.typing import ScalarOrSchedule


@recipe()
def optimistic_gradient_descent(
    learning_rate: ScalarOrSchedule, alpha: ScalarOrSchedule = 1.0, beta: ScalarOrSchedule = 1.0
) -> Links:
    """Optimistic gradient descent, which damps the cycles of two-player games.

        update = −learning_rate·(alpha·g + beta·(g − the previous g))

    Args:
        alpha: The weight of the gradient.
        beta: The weight of its change.

    References:
        Mokhtari et al., 2020, https://arxiv.org/abs/1901.08511
    """
    return [scale_by_optimistic_gradient(alpha, beta), scale_by_learning_rate(learning_rate)]


@recipe()
def optimistic_adam_v2(
    learning_rate: ScalarOrSchedule,
    *,
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 1.0,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = True,
) -> Links:
    """`optimistic_gradient_descent` on Adam's direction d.

        update = −learning_rate·(alpha·d + beta·(d − the previous d))

    Args:
        alpha: The weight of the direction.
        beta: The weight of its change.

    References:
        Daskalakis et al., 2018, https://arxiv.org/abs/1711.00141
    """
    return [
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(alpha, beta),
        scale_by_learning_rate(learning_rate),
    ]


@recipe(
    learning_rate="scale_by_optimistic_gradient.alpha", optimism="scale_by_optimistic_gradient.beta"
)
def optimistic_adam(
    learning_rate: ScalarOrSchedule,
    optimism: ScalarOrSchedule | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
) -> Links:
    """The older form of `optimistic_adam_v2`, with Adam's direction d.

        update = −learning_rate·d − optimism·(d − the previous d)

    Args:
        optimism: The weight of the change. The default is `learning_rate`.

    References:
        Daskalakis et al., 2018, https://arxiv.org/abs/1711.00141
    """
    return [
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(
            learning_rate, learning_rate if optimism is None else optimism
        ),
        descend(),
    ]
