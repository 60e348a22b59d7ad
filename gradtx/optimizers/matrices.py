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
from gradtx.core.module.hyper import Hyper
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

_GRAFTING = scale_by_rms(0.999, 1e-8, eps_in_sqrt=False, bias_correction=True)


@dataclasses.dataclass(frozen=True)
class _MatrixOrNot(Labels):
    axes: Labels

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        return {
            i: "matrices" if x else "others"
            for i, x in self.axes.resolve(layout, positions, what).items()
        }


@recipe()
def muon(
    learning_rate: Hyper,
    ns_coeffs: Any = STANDARD_COEFFICIENTS,
    ns_steps: int = 5,
    beta: Hyper = 0.95,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Hyper = 0.9,
    adam_b2: Hyper = 0.999,
    adam_eps_root: Hyper = 0.0,
    adam_weight_decay: Hyper = 0.0,
    adam_learning_rate: Hyper = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Hyper = None,
    stacked: Any = None,
    ns_dtype: DTypeLike | None = None,
) -> Links:
    """Muon (Jordan et al., 2024) for matrices, and AdamW for the other leaves. See `scale_by_muon`.

    By default, embeddings, biases and scales go to AdamW, as does a leaf of more than two axes that
    is not named `kernel` or `weight`. `stacked` selects the leaves that begin with an axis of
    layers or experts, and `muon_weight_dimension_numbers` gives any leaf's axes outright. With
    `consistent_rms=0.2`, a rate that was tuned for AdamW suits the matrices too.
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
    return [partition({"matrices": matrices, "others": others}, _MatrixOrNot(axes))]


@recipe(b1="ema.decay", grafting="graft.magnitude", grafting_eps="scale_by_rms.eps")
def shampoo(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-16,
    weight_decay: Hyper = 0.0,
    mask: Any = None,
    *,
    grafting: Any = _GRAFTING,
    relative_eps: Hyper = 1e-6,
    update_every: int = 10,
    block_size: int = 512,
    weight_dimension_numbers: Any = None,
    stacked: Any = None,
) -> Links:
    """Shampoo (Gupta et al., 2018), with the blocks and the grafting of Anil et al. (2020).

    The direction of `scale_by_shampoo` gets the length of `grafting`'s, by default Adam's without
    momentum, so that a rate that was tuned for Adam carries over. Momentum with the decay b1
    follows. With `None` for `b1`, `b2` and `grafting`, and `update_every=1`, it is the original.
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
    learning_rate: Hyper,
    b1: Hyper = 0.95,
    b2: Hyper = 0.95,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    mask: Any = None,
    *,
    relative_eps: Hyper = 1e-6,
    update_every: int = 10,
    block_size: int = 512,
    weight_dimension_numbers: Any = None,
    stacked: Any = None,
) -> Links:
    """SOAP (Vyas et al., 2024): AdamW in Shampoo's eigenbases. See `scale_by_soap`."""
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
    learning_rate: Hyper,
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: Hyper = 1.0,
    base_optimizer: Any = None,
    weight_decay: Hyper = 0.0,
    mask: Any = None,
    weight_dimension_numbers: Any = None,
    *,
    stacked: Any = None,
) -> Links:
    """GaLore (Zhao et al., 2024): AdamW with low-rank moments. See `scale_by_galore`."""
    direction = scale_by_galore(
        rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers, stacked=stacked
    )
    return [direction, NonNegativeDecay(weight_decay, mask), scale_by_learning_rate(learning_rate)]
