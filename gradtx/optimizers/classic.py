"""SGD, Adagrad, RMSprop and Adadelta."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.moments import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.rules.momentum import trace
from gradtx.rules.scaling import scale_by_learning_rate
from gradtx.typing import ScalarOrSchedule


@recipe(momentum="trace.decay")
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> Links:
    """Stochastic gradient descent, with or without momentum.

        b ← momentum·b + g
        update = −learning_rate·b,   or with `nesterov` −learning_rate·(g + momentum·b)

    Args:
        momentum: The decay rate of the momentum b. With `None`, b is g and there is no state.

    Examples:
        >>> tx = gradtx.sgd(1.0, momentum=0.5)
        >>> first, state = tx.update(1.0, tx.init(0.0))
        >>> float(first), float(tx.update(1.0, state)[0])
        (-1.0, -1.5)

    References:
        Sutskever et al., 2013, https://proceedings.mlr.press/v28/sutskever13.pdf
    """
    return [
        None if momentum is None else trace(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: ScalarOrSchedule = 0.1,
    eps: ScalarOrSchedule = 1e-7,
) -> Links:
    """Adagrad: each element's step shrinks with the sum of its squared gradients.

        s ← s + |g|²
        update = −learning_rate·g / √(s + eps)

    References:
        Duchi et al., 2011, https://jmlr.org/papers/v12/duchi11a.html
    """
    return [scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate)]


@recipe(momentum="trace.decay")
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: ScalarOrSchedule = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Links:
    """RMSprop: each element is divided by its typical gradient size.

        v ← decay·v + (1 − decay)·|g|²
        update = −learning_rate·g / √(v + eps)

    Args:
        decay: The decay rate of v.
        centered: Whether v is the gradient's moving variance, and not its mean square.
        momentum: If given, the decay rate of a momentum over the updates, learning rate included.

    References:
        Tieleman and Hinton, 2012, "Neural Networks for Machine Learning", lecture 6
    """
    scaling = scale_by_stddev if centered else scale_by_rms
    return [
        scaling(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        None if momentum is None else trace(momentum, nesterov),
    ]


@recipe(weight_decay_mask="add_decayed_weights.mask")
def adadelta(
    learning_rate: ScalarOrSchedule | None = None,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
) -> Links:
    """Adadelta: RMSprop whose step has the typical size of earlier steps.

        v ← rho·v + (1 − rho)·|g|²,   d = g·√(a + eps) / √(v + eps),   a ← rho·a + (1 − rho)·|d|²
        update = −learning_rate·d

    Args:
        learning_rate: The step size, which is 1 in the paper. With `None` the output is +d, as in
            optax, and a later link has to turn it into a step.
        weight_decay: The L2 penalty, which is added to the gradient first.

    References:
        Zeiler, 2012, https://arxiv.org/abs/1212.5701
    """
    return [
        NonNegativeDecay(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(learning_rate),
    ]
