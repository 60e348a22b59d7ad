"""`torch.optim`, which higher's differentiable optimizers follow too.

A `None` gradient skips its leaf, whose own step count stands still. A complex leaf is two
independent reals. `momentum` defaults to `None`, which gives the numbers of torch's 0 and keeps no
buffer. `foreach`, `fused`, `capturable` and `differentiable` are accepted, and change nothing.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradtx.combinators.chain import chain
from gradtx.combinators.complex import split_real_and_imaginary
from gradtx.combinators.counts import count_per_leaf
from gradtx.core.module.base import FieldError
from gradtx.dialects import lr_scheduler
from gradtx.dialects._torch_arguments import torch_recipe
from gradtx.dialects._torch_family import (
    BETAS,
    LR,
    adam_direction,
    elementwise,
    momentum_direction,
    step,
)
from gradtx.optimizers.recipe import Links, pair
from gradtx.rules.adam import scale_by_nadam, scale_by_radam
from gradtx.rules.adam_variants import scale_by_adamax
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.moments import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.rules.momentum import trace
from gradtx.rules.parameters import averaged_sgd_step
from gradtx.rules.scaling import ScaleByLearningRate, descend, negate, scale_by_inverse_time
from gradtx.rules.signs import scale_by_rprop
from gradtx.typing import ScalarOrSchedule

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "lr_scheduler",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sparse_adam",
]


@torch_recipe(lr=LR, momentum="trace.decay")
def sgd(
    lr: ScalarOrSchedule = 1e-3,
    momentum: ScalarOrSchedule | None = None,
    dampening: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.SGD`: b = g at first, then momentum·b + (1 − dampening)·g; update = −lr·b."""
    lacks_momentum = momentum is None or not _known_values(momentum).all()
    if nesterov and (lacks_momentum or _known_values(dampening).any()):
        raise FieldError("sgd", "nesterov", "needs a momentum above 0, and no dampening.")
    return step(momentum_direction(momentum, dampening, nesterov), lr, weight_decay, maximize)


@torch_recipe(lr=LR)
def adagrad(
    lr: ScalarOrSchedule = 1e-2,
    lr_decay: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    initial_accumulator_value: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-10,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adagrad`: s ← s + g², and update = −lr/(1 + (t − 1)·lr_decay)·g / (√s + eps).

    Args:
        lr_decay: How fast the learning rate falls.
        initial_accumulator_value: The first value of s.

    References:
        Duchi et al., 2011, https://jmlr.org/papers/v12/duchi11a.html
    """
    scaling = scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=False)
    return step(elementwise(scaling, scale_by_inverse_time(lr_decay)), lr, weight_decay, maximize)


@torch_recipe(lr=LR, momentum="trace.decay", alpha="scale_by_rms.decay scale_by_stddev.decay")
def rmsprop(
    lr: ScalarOrSchedule = 1e-2,
    alpha: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum: ScalarOrSchedule | None = None,
    centered: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.RMSprop`: b ← momentum·b + g/(√v + eps), and update = −lr·b.

    Args:
        alpha: The decay rate of v, the moving average of g².
        centered: Whether v is the moving variance instead.

    References:
        Tieleman and Hinton, 2012, "Neural Networks for Machine Learning", lecture 6
    """
    scaling = (scale_by_stddev if centered else scale_by_rms)(alpha, eps, eps_in_sqrt=False)
    direction = scaling if momentum is None else chain(scaling, trace(momentum))
    return step(split_real_and_imaginary(direction), lr, weight_decay, maximize)


@torch_recipe(lr=LR, **BETAS)
def adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adam`: update = −lr·m̂ / (√v̂ + eps).

    References:
        Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980
    """
    direction = adam_direction(betas, eps, amsgrad)
    return step(direction, lr, weight_decay, maximize, decoupled_weight_decay)


@torch_recipe(lr=LR, **BETAS)
def adamw(
    lr: ScalarOrSchedule = 1e-3,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.AdamW`: update = −lr·(m̂ / (√v̂ + eps) + weight_decay·p).

    Args:
        weight_decay: The decoupled weight decay.

    References:
        Loshchilov and Hutter, 2019, https://arxiv.org/abs/1711.05101
    """
    return step(adam_direction(betas, eps, amsgrad), lr, weight_decay, maximize, decoupled=True)


@torch_recipe(lr=LR, **BETAS)
def sparse_adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    maximize: bool = False,
) -> Links:
    """`torch.optim.SparseAdam`: Adam on the rows that a sparse gradient names.

    It adds `eps` to √v before the bias correction.

    References:
        Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980
    """
    direction = adam_direction(betas, eps, False, eps_before_debias=True)
    return [negate() if maximize else None, direction, ScaleByLearningRate(lr)]


@torch_recipe(lr=LR)
def adadelta(
    lr: ScalarOrSchedule = 1.0,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adadelta`: update = −lr·g·√(a + eps) / √(v + eps).

    Args:
        rho: The decay rate of v and a, the moving averages of the squared gradients and steps.

    References:
        Zeiler, 2012, https://arxiv.org/abs/1212.5701
    """
    return step(split_real_and_imaginary(scale_by_adadelta(rho, eps)), lr, weight_decay, maximize)


@torch_recipe(lr=LR, **BETAS)
def adamax(
    lr: ScalarOrSchedule = 2e-3,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adamax`: u ← max(betas[1]·u, |g| + eps), and update = −lr·m̂/u.

    References:
        Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980
    """
    return step(
        elementwise(scale_by_adamax(*pair(betas, "betas"), eps)), lr, weight_decay, maximize
    )


@torch_recipe(lr=LR, **BETAS)
def nadam(
    lr: ScalarOrSchedule = 2e-3,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum_decay: ScalarOrSchedule = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.NAdam`: Adam with Nesterov's momentum, whose decay rate follows a schedule.

    Args:
        momentum_decay: The decay rate at step t is betas[0]·(1 − 0.96^(t·momentum_decay)/2).

    References:
        Dozat, 2016, https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ
    """
    scaling = scale_by_nadam(*pair(betas, "betas"), eps, momentum_decay=momentum_decay)
    return step(elementwise(scaling), lr, weight_decay, maximize, decoupled_weight_decay)


@torch_recipe(lr=LR, **BETAS)
def radam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.RAdam`: `gradtx.radam`, with `eps` added to √v before the bias correction.

    References:
        Liu et al., 2020, https://arxiv.org/abs/1908.03265
    """
    scaling = scale_by_radam(*pair(betas, "betas"), eps, eps_before_debias=True)
    return step(elementwise(scaling), lr, weight_decay, maximize, decoupled_weight_decay)


_RPROP_FIELDS = {
    "lr": "learning_rate",
    "etas[0]": "eta_minus",
    "etas[1]": "eta_plus",
    "step_sizes[0]": "min_step_size",
    "step_sizes[1]": "max_step_size",
}


@torch_recipe(**{name: f"scale_by_rprop.{field}" for name, field in _RPROP_FIELDS.items()})
def rprop(
    lr: ScalarOrSchedule = 1e-2,
    etas: Sequence[ScalarOrSchedule] = (0.5, 1.2),
    step_sizes: Sequence[ScalarOrSchedule] = (1e-6, 50),
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Rprop`: update = −size·sign(g), with a step size for each element.

    Args:
        lr: The first step size. It is read only at a leaf's first gradient.
        etas: The factors on a size when the gradient's sign changes, and when it stays.
        step_sizes: The smallest and the largest size.

    References:
        Riedmiller and Braun, 1993, https://ieeexplore.ieee.org/document/298623
    """
    steps = scale_by_rprop(lr, *pair(etas, "etas"), *pair(step_sizes, "step_sizes"))
    return [negate() if maximize else None, elementwise(steps), descend()]


@torch_recipe()
def asgd(
    lr: ScalarOrSchedule = 1e-2,
    lambd: ScalarOrSchedule = 1e-4,
    alpha: ScalarOrSchedule = 0.75,
    t0: ScalarOrSchedule = 1e6,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.ASGD`: update = −η·(g + lambd·p), with η = lr/(1 + lambd·lr·t)^alpha.

    Args:
        lambd: The decay of the params and of η.
        alpha: The power in η.
        t0: `state.ax` is the mean of the params since this step.

    References:
        Polyak and Juditsky, 1992, https://doi.org/10.1137/0330046
    """
    steps = count_per_leaf(averaged_sgd_step(lr, lambd, alpha, t0))
    return [negate() if maximize else None, NonNegativeDecay(weight_decay), steps]


def _known_values(value: Any) -> np.ndarray:
    """The values of an untraced number or array. A schedule, a tree or a tracer shows none."""
    is_known = isinstance(value, int | float | np.generic | jax.Array)
    return np.ravel(value if is_known and not isinstance(value, jax.core.Tracer) else [])
