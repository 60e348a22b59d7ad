"""Optimizers that set their step size from the distance travelled, or from the loss."""

from typing import Any

from gradtx.optimizers.recipe import Links, pair, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.distance import scale_by_cocob, scale_by_dog, scale_by_dowg
from gradtx.rules.momo import momo_adam_step, momo_step
from gradtx.rules.scaling import scale_by_learning_rate
from gradtx.typing import ScalarOrSchedule


@recipe(**{"init_step[0]": "scale_by_dog.first_is", "init_step[1]": "scale_by_dog.first"})
def dog(
    learning_rate: ScalarOrSchedule = 1.0,
    init_step: tuple[str, ScalarOrSchedule] = ("heuristic", 1e-6),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
) -> Links:
    """DoG, or distance over gradients: gradient descent that needs no tuned learning rate.

        r ← max(r, ‖p − p₀‖),   G ← G + ‖g‖²
        update = −learning_rate·r·g / √(G + eps)

    The norms cover all leaves together.

    Args:
        learning_rate: A factor on the step, which is best left at 1.
        init_step: How to start. `("heuristic", c)` starts r at c·(1 + ‖p₀‖), `("distance", r)` at
            r, and `("learning_rate", lr)` makes a first step of −lr·g.
        weight_decay: The L2 penalty, which is added to the gradient first.

    References:
        Ivgi et al., 2023, https://arxiv.org/abs/2302.12022
    """
    return [
        None if weight_decay is None else NonNegativeDecay(weight_decay, mask),
        scale_by_dog(*pair(init_step, "init_step"), eps),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def dowg(
    learning_rate: ScalarOrSchedule = 1.0,
    init_estim_sq_dist: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = 1e-4,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
) -> Links:
    """DoWG, or distance over weighted gradients: `dog`, with more weight on later gradients.

        r² ← max(r², ‖p − p₀‖²),   v ← v + r²·‖g‖²
        update = −learning_rate·r²·g / (√v + eps)

    Args:
        learning_rate: A factor on the step, which is best left at 1.
        init_estim_sq_dist: The first r². The default is `eps`.
        weight_decay: The L2 penalty, which is added to the gradient first.

    References:
        Khaled et al., 2023, https://arxiv.org/abs/2305.16284
    """
    return [
        None if weight_decay is None else NonNegativeDecay(weight_decay, mask),
        scale_by_dowg(init_estim_sq_dist, eps),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def cocob(
    learning_rate: ScalarOrSchedule = 1.0,
    alpha: ScalarOrSchedule = 100.0,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> Links:
    """COCOB, or continuous coin betting, which needs no learning rate.

        p = p₀ − Σg·(L + R) / (L·max(Σ|g| + L, alpha·L))

    For each element, L is the largest |g| so far, and R the reward of `scale_by_cocob`.

    Args:
        learning_rate: A factor on the gradient. A constant one has almost no effect.
        alpha: It limits the first steps to about 1/alpha.
        eps: The first value of L.
        weight_decay: The L2 penalty, which is added to the gradient first.

    References:
        Orabona and Tommasi, 2017, https://arxiv.org/abs/1705.07795
    """
    return [
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_cocob(alpha, eps),
    ]


@recipe(beta="momo_step.b1")
def momo(
    learning_rate: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    lower_bound: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    adapt_lower_bound: bool = False,
) -> Links:
    """MoMo: SGD with momentum, whose step stops where a model of the loss reaches its lower bound.

        τ = min(learning_rate, max(f − γ + ⟨m, p⟩ − lower_bound, 0) / ‖m‖²)
        p ← (p − τ·m) / (1 + learning_rate·weight_decay)

    m, f and γ are the moving averages of g, the loss and ⟨g, p⟩. With weight decay,
    f − γ − lower_bound is multiplied by that same divisor. It needs `update(..., value=loss)`.

    Args:
        learning_rate: The largest step size.
        beta: The decay rate of the moving averages.

    References:
        Schaipp et al., 2024, https://arxiv.org/abs/2305.07583
    """
    return [momo_step(learning_rate, beta, lower_bound, weight_decay, adapt_lower_bound)]


@recipe()
def momo_adam(
    learning_rate: ScalarOrSchedule = 0.01,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    lower_bound: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    adapt_lower_bound: bool = False,
) -> Links:
    """MoMo-Adam: `momo` along Adam's direction d = m / (√v̂ + eps).

        τ = min(learning_rate / w, max(f − γ + ⟨m, p⟩ − w·lower_bound, 0) / ⟨m, d⟩),   w = 1 − b1ᵗ
        p ← (p − τ·d) / (1 + learning_rate·weight_decay)

    It needs `update(..., value=loss)`.

    Args:
        learning_rate: The largest step size.

    References:
        Schaipp et al., 2024, https://arxiv.org/abs/2305.07583
    """
    return [
        momo_adam_step(learning_rate, b1, lower_bound, weight_decay, adapt_lower_bound, b2, eps)
    ]
