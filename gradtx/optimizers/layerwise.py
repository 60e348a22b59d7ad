"""Optimizers that scale each leaf by its norms, and those with little state."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.combinators.partition import masked
from gradtx.core.module.hyper import Hyper
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.adam import scale_by_adam
from gradtx.rules.clipping import clip_by_block_rms
from gradtx.rules.decay import NonNegativeDecay
from gradtx.rules.factored import scale_by_factored_rms, scale_by_sm3
from gradtx.rules.layerwise import (
    fromage_step,
    scale_by_novograd,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from gradtx.rules.momentum import ema, trace
from gradtx.rules.scaling import descend, scale_by_learning_rate


@recipe(
    momentum="trace.decay",
    weight_decay_mask="add_decayed_weights.mask",
    trust_ratio_mask="masked.mask",
)
def lars(
    learning_rate: Hyper,
    weight_decay: Hyper = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: Hyper = 0.001,
    eps: Hyper = 0.0,
    trust_ratio_mask: Any = True,
    momentum: Hyper = 0.9,
    nesterov: bool = False,
) -> Links:
    """LARS (You et al., 2017): momentum on steps that are a set share of each leaf's norm."""
    return [
        NonNegativeDecay(weight_decay, weight_decay_mask),
        masked(scale_by_trust_ratio(0.0, trust_coefficient, eps), trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        trace(momentum, nesterov),
    ]


@recipe(trust_eps="scale_by_trust_ratio.eps")
def lamb(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.999,
    eps: Hyper = 1e-6,
    eps_root: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    mask: Any = None,
) -> Links:
    """LAMB (You et al., 2020): AdamW's direction, with each leaf's step at lr times its norm."""
    return [
        scale_by_adam(b1, b2, eps, eps_root),
        NonNegativeDecay(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def fromage(learning_rate: Hyper, min_norm: Hyper = 1e-6) -> Links:
    """Fromage (Bernstein et al., 2020): p ← (p − lr·g·‖p‖/‖g‖)/√(1 + lr²), for each leaf.

    A leaf of zeros takes the plain gradient. Other norms count as at least `min_norm`.
    """
    return [scale_by_trust_ratio(min_norm, keep_zero_norms=True), fromage_step(learning_rate)]


@recipe()
def novograd(
    learning_rate: Hyper,
    b1: Hyper = 0.9,
    b2: Hyper = 0.25,
    eps: Hyper = 1e-6,
    eps_root: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
) -> Links:
    """NovoGrad (Ginsburg et al., 2019): momentum on gradients that are normalized leaf by leaf."""
    return [
        scale_by_novograd(b1, b2, eps, eps_root, weight_decay),
        scale_by_learning_rate(learning_rate),
    ]


@recipe(
    decay_offset="scale_by_factored_rms.step_offset",
    eps="scale_by_factored_rms.epsilon",
    clipping_threshold="clip_by_block_rms.threshold",
    momentum="ema.decay",
    weight_decay_rate="add_decayed_weights.weight_decay",
)
def adafactor(
    learning_rate: Hyper = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Hyper = 0.8,
    decay_offset: Hyper = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Hyper = 1.0,
    momentum: Hyper = None,
    dtype_momentum: DTypeLike | None = None,
    weight_decay_rate: Hyper = None,
    eps: Hyper = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> Links:
    """Adafactor (Shazeer and Stern, 2018), whose state for a matrix is two vectors.

    The direction of `scale_by_factored_rms` is clipped, and multiplied by the rate and by each
    leaf's root mean square. Momentum and weight decay come last, so the rate does not scale them.
    """
    decays = weight_decay_rate is not None
    return [
        scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps),
        None if clipping_threshold is None else clip_by_block_rms(clipping_threshold),
        None if learning_rate is None else scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_param_block_rms() if multiply_by_parameter_scale else None,
        None if momentum is None else ema(momentum, False, dtype_momentum),
        NonNegativeDecay(weight_decay_rate, weight_decay_mask) if decays else None,
        descend(),
    ]


@recipe(momentum="scale_by_sm3.b1")
def sm3(learning_rate: Hyper, momentum: Hyper = 0.9, eps: Hyper = 1e-8) -> Links:
    """SM3 (Anil et al., 2019): Adagrad with one accumulator for each row and column."""
    return [scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate)]
