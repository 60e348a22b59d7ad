"""Optimizers that precondition or project each matrix."""

from typing import Any

from gradtx.combinators.galore import scale_by_galore
from gradtx.combinators.grafting import graft
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.kron import scale_by_kron
from gradtx.rules.moments import scale_by_rms
from gradtx.rules.momentum import ema
from gradtx.rules.scaling import scale_by_learning_rate
from gradtx.rules.shampoo import scale_by_shampoo, scale_by_soap
from gradtx.typing import ScalarOrSchedule

_GRAFTING = scale_by_rms(0.999, 1e-8, eps_in_sqrt=False, bias_correction=True)


@recipe()
def psgd_kron(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.8,
    b2: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    precond_lr: ScalarOrSchedule = 0.1,
    relative_eps: ScalarOrSchedule = 1e-7,
    update_every: int = 10,
    initial_steps: int = 500,
    block_size: int = 512,
    weight_dimension_numbers: Any = None,
    stacked: Any = None,
) -> Links:
    """PSGD Kron: whitens each matrix's momentum, with two triangular factors that it learns.

        update = −learning_rate·(LᵀL·m̂·RᵀR + weight_decay·p)

    `scale_by_kron` has the rule for L and R. The direction's root mean square is about 1, so the
    best learning rate is at or somewhat below AdamW's.

    Args:
        b2: For the leaves that are not matrices: the decay rate of the moving average of m̂².
        eps: The size of the noise that is taken to lie on m̂, which bounds L and R.
        relative_eps: More such noise, with this share of m̂'s mean square.
        update_every: The number of steps between two updates of L and R.

    References:
        Li, 2018, https://arxiv.org/abs/1512.04202
    """
    direction = scale_by_kron(
        *(b1, b2, eps, precond_lr, relative_eps),
        update_every=update_every,
        initial_steps=initial_steps,
        block_size=block_size,
        weight_dimension_numbers=weight_dimension_numbers,
        stacked=stacked,
    )
    return [direction, NonNegativeDecay(weight_decay, mask), scale_by_learning_rate(learning_rate)]


@recipe(b1="ema.decay", grafting="graft.magnitude", grafting_eps="scale_by_rms.eps")
def shampoo(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-16,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    grafting: Any = _GRAFTING,
    relative_eps: ScalarOrSchedule = 1e-6,
    update_every: int = 10,
    block_size: int = 512,
    weight_dimension_numbers: Any = None,
    stacked: Any = None,
) -> Links:
    """Shampoo: preconditions both sides of each matrix, in blocks and with grafting.

        L and R are the moving averages of G·Gᵀ and Gᵀ·G
        d = L^(−1/4)·G·R^(−1/4), scaled to the length of `grafting`'s output
        update = −learning_rate·(the moving average of d + weight_decay·p)

    With `None` for `b1`, `b2` and `grafting`, and `update_every=1`, it is the original algorithm.

    Args:
        b1: The decay rate of the moving average of d.
        b2: The decay rate of L and R.
        eps: It is added to their diagonals.
        grafting: The direction whose length each leaf takes. The default is Adam's without
            momentum, so that a learning rate that was tuned for Adam carries over.

    References:
        Gupta et al., 2018, https://arxiv.org/abs/1802.09568
        Anil et al., 2020, https://arxiv.org/abs/2002.09018
    """
    direction = scale_by_shampoo(
        b2,
        eps,
        relative_eps,
        update_every=update_every,
        block_size=block_size,
        weight_dimension_numbers=weight_dimension_numbers,
        stacked=stacked,
    )
    return [
        direction if grafting is None else graft(direction, grafting, flip=False),
        None if b1 is None else ema(b1),
        NonNegativeDecay(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    kl: bool = False,
    relative_eps: ScalarOrSchedule = 1e-6,
    update_every: int = 10,
    block_size: int = 512,
    weight_dimension_numbers: Any = None,
    stacked: Any = None,
) -> Links:
    """SOAP: AdamW in the eigenbases of Shampoo's two statistics.

        U and V are the eigenvectors of L and R, the moving averages of G·Gᵀ and Gᵀ·G
        update = −learning_rate·(U·adam(Uᵀ·G·V)·Vᵀ + weight_decay·p)

    A leaf that is not a matrix gets plain AdamW.

    Args:
        b2: The decay rate of L, R and Adam's second moment.

    References:
        Vyas et al., 2024, https://arxiv.org/abs/2409.11321
    """
    direction = scale_by_soap(
        *(b1, b2, eps, relative_eps),
        kl=kl,
        update_every=update_every,
        block_size=block_size,
        weight_dimension_numbers=weight_dimension_numbers,
        stacked=stacked,
    )
    return [direction, NonNegativeDecay(weight_decay, mask), scale_by_learning_rate(learning_rate)]


@recipe()
def galore(
    learning_rate: ScalarOrSchedule,
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: ScalarOrSchedule = 1.0,
    base_optimizer: Any = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    weight_dimension_numbers: Any = None,
    *,
    stacked: Any = None,
) -> Links:
    """GaLore: AdamW on a low-rank projection of each matrix's gradient, to save memory.

        update = −learning_rate·(scale·P·adam(Pᵀ·G) + weight_decay·p)

    P holds the leading singular vectors of a recent gradient G.

    Args:
        scale: A factor on the projected leaves' directions.
        base_optimizer: A direction that needs no params. The default is `scale_by_adam()`.
        weight_dimension_numbers: The `DimensionNumbers` of each leaf. By default, the leaves of two
            axes are projected.

    References:
        Zhao et al., 2024, https://arxiv.org/abs/2403.03507
    """
    direction = scale_by_galore(
        rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers, stacked=stacked
    )
    return [direction, NonNegativeDecay(weight_decay, mask), scale_by_learning_rate(learning_rate)]
