"""The optimizers of libtorch's early C++ front end.

Adagrad and RMSprop are today's torch's. SGD and Adam differ from it.
"""

from collections.abc import Sequence

from gradtx.dialects._torch_arguments import torch_recipe
from gradtx.dialects._torch_family import BETAS, LR, adam_direction, momentum_direction, step
from gradtx.dialects.torch import adagrad, rmsprop
from gradtx.optimizers.recipe import Links
from gradtx.typing import ScalarOrSchedule

__all__ = ["adagrad", "adam", "rmsprop", "sgd"]


@torch_recipe(lr=LR, momentum="trace.decay")
def sgd(
    lr: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    dampening: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Links:
    """Early libtorch's SGD: torch's, which here also allows Nesterov's momentum with dampening."""
    return step(momentum_direction(momentum, dampening, nesterov), lr, weight_decay, maximize)


@torch_recipe(lr=LR, **BETAS)
def adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Sequence[ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Links:
    """Early libtorch's Adam, and higher 0.2.1's, which add `eps` before the bias correction.

        update = −lr·√(1 − betas[1]ᵗ)/(1 − betas[0]ᵗ)·m / (√v + eps)

    References:
        Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980
    """
    direction = adam_direction(betas, eps, amsgrad, eps_before_debias=True)
    return step(direction, lr, weight_decay, maximize)
