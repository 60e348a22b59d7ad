"""The compositions that torch and early libtorch share."""

from collections.abc import Sequence
from typing import Any

from gradtx.combinators.chain import chain
from gradtx.combinators.complex import split_real_and_imaginary
from gradtx.combinators.counts import count_per_leaf
from gradtx.core.transformation import GradientTransformation
from gradtx.optimizers.recipe import Links, beta_aliases, pair
from gradtx.rules.adam import scale_by_adam, scale_by_amsgrad
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.momentum import trace
from gradtx.rules.scaling import ScaleByLearningRate, negate
from gradtx.typing import ScalarOrSchedule

# Aliases, by which errors and `get_hyperparameter` use torch's names.
LR = "scale_by_learning_rate.learning_rate"
BETAS = beta_aliases(
    "scale_by_adam", "scale_by_amsgrad", "scale_by_adamax", "scale_by_nadam", "scale_by_radam"
)


def step(
    direction: GradientTransformation | None,
    lr: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    maximize: bool,
    decoupled: bool = False,
) -> Links:
    """What surrounds every direction: the sign, the weight decay and the rate."""
    decay = NonNegativeDecay(weight_decay)
    middle = [direction, decay] if decoupled else [decay, direction]
    return [negate() if maximize else None, *middle, ScaleByLearningRate(lr)]


def elementwise(*links: GradientTransformation) -> GradientTransformation:
    """Links that see complex leaves as two reals, and each leaf's own step count."""
    return count_per_leaf(split_real_and_imaginary(chain(*links)))


def momentum_direction(
    momentum: ScalarOrSchedule | None, dampening: ScalarOrSchedule | None, nesterov: bool
) -> GradientTransformation | None:
    if momentum is None:
        return None
    return count_per_leaf(trace(momentum, nesterov, dampening=dampening))


def adam_direction(
    betas: Sequence[ScalarOrSchedule], eps: ScalarOrSchedule, amsgrad: bool, **placement: Any
) -> GradientTransformation:
    b1, b2 = pair(betas, "betas")
    if amsgrad:
        return elementwise(scale_by_amsgrad(b1, b2, eps, max_before_debias=True, **placement))
    return elementwise(scale_by_adam(b1, b2, eps, **placement))
