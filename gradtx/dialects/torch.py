"""`torch.optim`, which higher's differentiable optimizers follow too.

A `None` gradient skips its leaf, whose own step count stands still. A complex leaf is two
independent reals. `momentum` defaults to `None`, which gives the numbers of torch's 0 and keeps no
buffer. `foreach`, `fused`, `capturable` and `differentiable` are accepted, and change nothing.
"""

from collections.abc import Sequence

import jax
import numpy as np

from gradtx.combinators.chain import chain
from gradtx.combinators.complex import split_real_and_imaginary
from gradtx.combinators.counts import count_per_leaf
from gradtx.core.module.base import FieldError
from gradtx.core.module.hyper import Hyper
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
    lr: Hyper = 1e-3,
    momentum: Hyper = None,
    dampening: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.SGD`: b = g at first, then μ·b + (1 − dampening)·g, and the step is −lr·b."""
    lacks_momentum = momentum is None or not _known_values(momentum).all()
    if nesterov and (lacks_momentum or _known_values(dampening).any()):
        raise FieldError("sgd", "nesterov", "needs a momentum above 0, and no dampening.")
    return step(momentum_direction(momentum, dampening, nesterov), lr, weight_decay, maximize)


@torch_recipe(lr=LR)
def adagrad(
    lr: Hyper = 1e-2,
    lr_decay: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    initial_accumulator_value: Hyper = 0.0,
    eps: Hyper = 1e-10,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adagrad`: s ← s + g², and the step is −lr/(1 + (t − 1)·lr_decay)·g/(√s + ε)."""
    scaling = scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=False)
    return step(elementwise(scaling, scale_by_inverse_time(lr_decay)), lr, weight_decay, maximize)


@torch_recipe(lr=LR, momentum="trace.decay", alpha="scale_by_rms.decay scale_by_stddev.decay")
def rmsprop(
    lr: Hyper = 1e-2,
    alpha: Hyper = 0.99,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    momentum: Hyper = None,
    centered: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.RMSprop`: b ← μ·b + g/(√v + ε), and the step is −lr·b."""
    scaling = (scale_by_stddev if centered else scale_by_rms)(alpha, eps, eps_in_sqrt=False)
    direction = scaling if momentum is None else chain(scaling, trace(momentum))
    return step(split_real_and_imaginary(direction), lr, weight_decay, maximize)


@torch_recipe(lr=LR, **BETAS)
def adam(
    lr: Hyper = 1e-3,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adam`. Its AMSGrad keeps the largest uncorrected v."""
    direction = adam_direction(betas, eps, amsgrad)
    return step(direction, lr, weight_decay, maximize, decoupled_weight_decay)


@torch_recipe(lr=LR, **BETAS)
def adamw(
    lr: Hyper = 1e-3,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.AdamW`: Adam's step, and −lr·weight_decay·p."""
    return step(adam_direction(betas, eps, amsgrad), lr, weight_decay, maximize, decoupled=True)


@torch_recipe(lr=LR, **BETAS)
def sparse_adam(
    lr: Hyper = 1e-3,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    maximize: bool = False,
) -> Links:
    """`torch.optim.SparseAdam`, which adds ε to √v before the bias correction."""
    direction = adam_direction(betas, eps, False, eps_before_debias=True)
    return [negate() if maximize else None, direction, ScaleByLearningRate(lr)]


@torch_recipe(lr=LR)
def adadelta(
    lr: Hyper = 1.0,
    rho: Hyper = 0.9,
    eps: Hyper = 1e-6,
    weight_decay: Hyper = 0.0,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adadelta`: the step is −lr·g·√(a + ε)/√(v + ε)."""
    return step(split_real_and_imaginary(scale_by_adadelta(rho, eps)), lr, weight_decay, maximize)


@torch_recipe(lr=LR, **BETAS)
def adamax(
    lr: Hyper = 2e-3,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Adamax`: u ← max(β₂·u, |g| + ε), and the step is −lr·m̂/u."""
    return step(
        elementwise(scale_by_adamax(*pair(betas, "betas"), eps)), lr, weight_decay, maximize
    )


@torch_recipe(lr=LR, **BETAS)
def nadam(
    lr: Hyper = 2e-3,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    momentum_decay: Hyper = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.NAdam`, whose momentum rises as β₁·(1 − 0.96^(t·momentum_decay)/2)."""
    scaling = scale_by_nadam(*pair(betas, "betas"), eps, momentum_decay=momentum_decay)
    return step(elementwise(scaling), lr, weight_decay, maximize, decoupled_weight_decay)


@torch_recipe(lr=LR, **BETAS)
def radam(
    lr: Hyper = 1e-3,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.RAdam`, which adds ε to √v before the bias correction."""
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
    lr: Hyper = 1e-2,
    etas: Sequence[Hyper] = (0.5, 1.2),
    step_sizes: Sequence[Hyper] = (1e-6, 50),
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.Rprop`. It reads the rate only at a leaf's first gradient."""
    steps = scale_by_rprop(lr, *pair(etas, "etas"), *pair(step_sizes, "step_sizes"))
    return [negate() if maximize else None, elementwise(steps), descend()]


@torch_recipe()
def asgd(
    lr: Hyper = 1e-2,
    lambd: Hyper = 1e-4,
    alpha: Hyper = 0.75,
    t0: Hyper = 1e6,
    weight_decay: Hyper = 0.0,
    *,
    maximize: bool = False,
    **execution: bool | None,
) -> Links:
    """`torch.optim.ASGD`. `state.ax` is the mean of the params since step `t0`."""
    steps = count_per_leaf(averaged_sgd_step(lr, lambd, alpha, t0))
    return [negate() if maximize else None, NonNegativeDecay(weight_decay), steps]


def _known_values(value: Hyper) -> np.ndarray:
    """The values of an untraced number or array. A schedule, a tree or a tracer shows none."""
    is_known = isinstance(value, int | float | np.generic | jax.Array)
    return np.ravel(value if is_known and not isinstance(value, jax.core.Tracer) else [])
