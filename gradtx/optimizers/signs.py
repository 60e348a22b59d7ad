"""Optimizers that use only the gradient's sign."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.momentum import ema
from gradtx.rules.scaling import descend, scale_by_learning_rate
from gradtx.rules.signs import scale_by_lion, scale_by_rprop, scale_by_sign
from gradtx.typing import ScalarOrSchedule


@recipe()
def sign_sgd(learning_rate: ScalarOrSchedule) -> Links:
    """SignSGD: update = −learning_rate·sign(g).

    References:
        Bernstein et al., 2018, https://arxiv.org/abs/1802.04434
    """
    return [scale_by_sign(), scale_by_learning_rate(learning_rate)]


@recipe(beta="ema.decay")
def signum(
    learning_rate: ScalarOrSchedule,
    beta: ScalarOrSchedule = 0.9,
    accumulator_dtype: DTypeLike | None = None,
) -> Links:
    """Signum: the sign of the momentum.

        m ← beta·m + (1 − beta)·g
        update = −learning_rate·sign(m)

    Args:
        beta: The decay rate of m.

    References:
        Bernstein et al., 2018, https://arxiv.org/abs/1802.04434
    """
    return [
        ema(beta, False, accumulator_dtype),
        scale_by_sign(),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
) -> Links:
    """Lion: the sign of a mix of the momentum and the gradient, with half of Adam's state.

        update = −learning_rate·(sign(b1·m + (1 − b1)·g) + weight_decay·p)
        and then m ← b2·m + (1 − b2)·g

    Use a learning rate 3 to 10 times below AdamW's, and a weight decay as many times above.

    Args:
        b1: The weight of the momentum m in the mix.
        b2: The decay rate of m. It is at least 0.001.

    References:
        Chen et al., 2023, https://arxiv.org/abs/2302.06675
    """
    return [
        scale_by_lion(b1, b2, mu_dtype),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def rprop(
    learning_rate: ScalarOrSchedule,
    eta_minus: ScalarOrSchedule = 0.5,
    eta_plus: ScalarOrSchedule = 1.2,
    min_step_size: ScalarOrSchedule = 1e-6,
    max_step_size: ScalarOrSchedule = 50.0,
) -> Links:
    """Rprop: each element has a step size that grows while its gradient keeps its sign.

        update = −size·sign(g),   or 0 for an element whose sign has just changed

    It suits full batches only.

    Args:
        learning_rate: The first step size.

    References:
        Riedmiller and Braun, 1993, https://ieeexplore.ieee.org/document/298623
    """
    return [
        scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size),
        descend(),
    ]
