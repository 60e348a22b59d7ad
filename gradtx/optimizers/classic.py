"""SGD, Adagrad, RMSprop and Adadelta."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.moments import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.rules.momentum import trace
from gradtx.rules.scaling import scale_by_learning_rate


@recipe(momentum="trace.decay")
def sgd(
    learning_rate: Hyper,
    momentum: Hyper = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> Links:
    """Gradient descent. With `momentum` μ: b ← μ·b + g, and the step is −lr·b.

    With `nesterov` the step is −lr·(g + μ·b) (Sutskever et al., 2013).
    """
    return [
        None if momentum is None else trace(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def adagrad(
    learning_rate: Hyper, initial_accumulator_value: Hyper = 0.1, eps: Hyper = 1e-7
) -> Links:
    """Adagrad (Duchi et al., 2011): s ← s + |g|², and the step is −lr·g/√(s + ε)."""
    return [scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate)]


@recipe(momentum="trace.decay")
def rmsprop(
    learning_rate: Hyper,
    decay: Hyper = 0.9,
    eps: Hyper = 1e-8,
    initial_scale: Hyper = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Hyper = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Links:
    """RMSprop (Tieleman and Hinton, 2012): the step is −lr·g/√(v + ε).

    v is the moving average of |g|², or with `centered` the moving variance. `momentum` gathers
    the steps, with the rate inside.
    """
    scaling = scale_by_stddev if centered else scale_by_rms
    return [
        scaling(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        None if momentum is None else trace(momentum, nesterov),
    ]


@recipe(weight_decay_mask="add_decayed_weights.mask")
def adadelta(
    learning_rate: Hyper = None,
    rho: Hyper = 0.9,
    eps: Hyper = 1e-6,
    weight_decay: Hyper = 0.0,
    weight_decay_mask: Any = None,
) -> Links:
    """Adadelta (Zeiler, 2012): the step is −lr·d, with d from `scale_by_adadelta`.

    Weight decay is added to the gradient first. With no rate the output is +d, as in optax, for a
    later link to turn into a step.
    """
    return [
        NonNegativeDecay(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(learning_rate),
    ]
