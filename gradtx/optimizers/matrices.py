"""Optimizers that treat a weight as a matrix."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

from jax.typing import DTypeLike

from gradtx.combinators.chain import chain
from gradtx.combinators.galore import scale_by_galore
from gradtx.combinators.grafting import graft
from gradtx.combinators.partition import partition
from gradtx.core.module.base import FieldError
from gradtx.core.trees.labels import Labels
from gradtx.core.trees.layout import Layout
from gradtx.optimizers.adam import adamw
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.moments import scale_by_rms
from gradtx.rules.momentum import ema
from gradtx.rules.muon import STANDARD_COEFFICIENTS, as_muon_axes, scale_by_muon, scale_by_shape
from gradtx.rules.scaling import scale_by_learning_rate
from gradtx.rules.shampoo import scale_by_shampoo, scale_by_soap
from gradtx.typing import ScalarOrSchedule

_GRAFTING = scale_by_rms(0.999, 1e-8, eps_in_sqrt=False, bias_correction=True)


@dataclasses.dataclass(frozen=True)
class _MatrixOrNot(Labels):
    axes: Labels

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        return {
            i: "matrices" if x else "others"
            for i, x in self.axes.resolve(layout, positions, what).items()
        }


@recipe("learning_rate", "eps")
def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = STANDARD_COEFFICIENTS,
    ns_steps: int = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_eps_root: ScalarOrSchedule = 0.0,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: ScalarOrSchedule | None = None,
    stacked: Any = None,
    ns_dtype: DTypeLike | None = None,
) -> Links:
    """Muon for the matrices, and AdamW for the other leaves.

        update = −learning_rate·(s·orthogonalize(momentum) + weight_decay·p)

    Newton–Schulz steps bring the momentum's singular values close to 1, and s is √max(1,
    outputs/inputs). Embeddings, biases and scales go to AdamW. So does a leaf of more than two axes
    that is not named `kernel` or `weight`. `summary` shows how each leaf is read.

    Args:
        beta: The decay rate of the matrices' momentum.
        eps: It keeps the matrices' norms, and AdamW's divisor, above 0.
        weight_decay: The weight decay of the matrices.
        adam_b1: AdamW's `b1`.
        adam_b2: AdamW's `b2`.
        adam_eps_root: AdamW's `eps_root`.
        adam_weight_decay: The weight decay of the other leaves.
        adam_learning_rate: The learning rate of the other leaves. The default is `learning_rate`.
        muon_weight_dimension_numbers: The `DimensionNumbers` of each leaf, as a tree, a function or
            `by_path`. `False` sends a leaf to AdamW. The default reads the leaves' names.
        consistent_rms: If given, s is this times √max(inputs, outputs). At 0.2, a learning rate
            that was tuned for AdamW suits the matrices too.

    Examples:
        >>> params = {"kernel": jnp.ones((4, 8)), "bias": jnp.ones(8)}
        >>> state = gradtx.muon(0.02).init(params)
        >>> list(state["matrices"]), list(state["others"])
        (['scale_by_muon'], ['scale_by_adam'])

    References:
        Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/
    """
    given = as_muon_axes(muon_weight_dimension_numbers)
    direction = scale_by_muon(
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        ns_dtype=ns_dtype,
        weight_dimension_numbers=dataclasses.replace(
            given, keyword="muon_weight_dimension_numbers"
        ),
        stacked=stacked,
    )
    axes = direction.weight_dimension_numbers
    matrices = chain(
        direction,
        scale_by_shape(axes, consistent_rms),
        NonNegativeDecay(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    try:
        others = adamw(
            rate,
            adam_b1,
            adam_b2,
            eps,
            adam_eps_root,
            mu_dtype,
            adam_weight_decay,
            nesterov=nesterov,
        )
    except FieldError as error:
        raise FieldError("muon", f"adam_{error.field}", error.problem) from None
    own = {"add_decayed_weights.weight_decay": "adam_weight_decay"}
    if adam_learning_rate is not None:
        own["scale_by_learning_rate.learning_rate"] = "adam_learning_rate"
    others = others._with(aliases=tuple(own.items()))
    return [partition({"matrices": matrices, "others": others}, _MatrixOrNot(axes))]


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
        b1,
        b2,
        eps,
        relative_eps,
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
