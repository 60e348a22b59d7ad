"""Optimizers that scale each leaf by its norms, and those with little state."""

from typing import Any

from jax.typing import DTypeLike

from gradtx.combinators.partition import masked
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
from gradtx.typing import ScalarOrSchedule


@recipe(
    momentum="trace.decay",
    weight_decay_mask="add_decayed_weights.mask",
    trust_ratio_mask="masked.mask",
)
def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: ScalarOrSchedule = 0.001,
    eps: ScalarOrSchedule = 0.0,
    trust_ratio_mask: Any = True,
    momentum: ScalarOrSchedule = 0.9,
    nesterov: bool = False,
) -> Links:
    """LARS: momentum on steps that are a fixed share of each leaf's norm, for large batches.

        d = g + weight_decay·p
        b ← momentum·b − learning_rate·trust_coefficient·‖p‖·d / (‖d‖ + eps)
        update = b

    Args:
        trust_ratio_mask: A mask of the leaves that are scaled by the ratio. The others take d as it
            is.

    References:
        You et al., 2017, https://arxiv.org/abs/1708.03888
    """
    return [
        NonNegativeDecay(weight_decay, weight_decay_mask),
        masked(scale_by_trust_ratio(0.0, trust_coefficient, eps), trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        trace(momentum, nesterov),
    ]


@recipe(trust_eps="scale_by_trust_ratio.eps")
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> Links:
    """LAMB: AdamW with each leaf's step scaled to that leaf's norm, for large batches.

        d = m̂ / (√(v̂ + eps_root) + eps) + weight_decay·p
        update = −learning_rate·‖p‖·d / ‖d‖

    References:
        You et al., 2020, https://arxiv.org/abs/1904.00962
    """
    return [
        scale_by_adam(b1, b2, eps, eps_root),
        NonNegativeDecay(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    ]


@recipe()
def fromage(learning_rate: ScalarOrSchedule, min_norm: ScalarOrSchedule = 1e-6) -> Links:
    """Fromage: each leaf changes by a fixed share of its norm.

        p ← (p − learning_rate·g·‖p‖/‖g‖) / √(1 + learning_rate²)

    A leaf of zeros takes a plain gradient step.

    References:
        Bernstein et al., 2020, https://arxiv.org/abs/2002.03432
    """
    return [scale_by_trust_ratio(min_norm, keep_zero_norms=True), fromage_step(learning_rate)]


@recipe()
def novograd(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.25,
    eps: ScalarOrSchedule = 1e-6,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
) -> Links:
    """NovoGrad: momentum on gradients that are normalized leaf by leaf.

        v ← b2·v + (1 − b2)·‖g‖²,   m ← b1·m + g / (√(v + eps_root) + eps) + weight_decay·p
        update = −learning_rate·m

    Args:
        b1: The decay rate of m.
        b2: The decay rate of v, which is one number for each leaf.

    References:
        Ginsburg et al., 2019, https://arxiv.org/abs/1905.11286
    """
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
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: ScalarOrSchedule = 0.8,
    decay_offset: ScalarOrSchedule = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: ScalarOrSchedule = 1.0,
    momentum: ScalarOrSchedule | None = None,
    dtype_momentum: DTypeLike | None = None,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> Links:
    """Adafactor: an adaptive optimizer whose state for a matrix is just two vectors.

        v ← β·v + (1 − β)·(|g|² + eps),   β = 1 − t^−decay_rate
        d = g / √v,   d ← d / max(1, rms(d) / clipping_threshold)
        update = −learning_rate·max(rms(p), 0.001)·d − weight_decay_rate·p

    For a matrix, v is rebuilt from its row and column means.

    Args:
        learning_rate: The step size. `None` acts as 1.
        decay_rate: The exponent in β.
        decay_offset: The step at which β's schedule starts, as for fine-tuning.
        multiply_by_parameter_scale: Whether to multiply by the parameter's root mean square.
        clipping_threshold: The largest root mean square of d, or `None` for no limit.
        momentum: If given, the decay rate of a moving average of the steps.
        dtype_momentum: The type to store that in. The default has at least 32 bits.
        weight_decay_rate: The weight decay. The learning rate does not scale it.
        eps: It is added to each squared gradient.

    References:
        Shazeer and Stern, 2018, https://arxiv.org/abs/1804.04235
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
def sm3(
    learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9, eps: ScalarOrSchedule = 1e-8
) -> Links:
    """SM3: Adagrad with one accumulator for each row and column, and not for each element.

        s = |g|² + the least of the element's accumulators, each of which becomes its largest s
        m ← momentum·m + (1 − momentum)·g / √(s + eps)
        update = −learning_rate·m

    References:
        Anil et al., 2019, https://arxiv.org/abs/1901.11150
    """
    return [scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate)]
