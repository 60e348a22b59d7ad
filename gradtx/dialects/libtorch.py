"""The optimizers of libtorch's early C++ front end.

Adagrad and RMSprop are today's torch's. SGD and Adam differ from it.
"""

from collections.abc import Sequence

from gradtx.core.module.hyper import Hyper
from gradtx.dialects._torch_arguments import torch_recipe
from gradtx.dialects._torch_family import BETAS, LR, adam_direction, momentum_direction, step
from gradtx.dialects.torch import adagrad, rmsprop
from gradtx.optimizers.recipe import Links

__all__ = ["adagrad", "adam", "rmsprop", "sgd"]


@torch_recipe(lr=LR, momentum="trace.decay")
def sgd(
    lr: Hyper,
    momentum: Hyper = None,
    dampening: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Links:
    """torch's SGD, which here also allows Nesterov momentum with dampening."""
    return step(momentum_direction(momentum, dampening, nesterov), lr, weight_decay, maximize)


@torch_recipe(lr=LR, **BETAS)
def adam(
    lr: Hyper = 1e-3,
    betas: Sequence[Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Links:
    """Adam with ε added before the bias correction: −lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ)·m/(√v + ε).

    higher 0.2.1's Adam is this one.
    """
    direction = adam_direction(betas, eps, amsgrad, eps_before_debias=True)
    return step(direction, lr, weight_decay, maximize)
