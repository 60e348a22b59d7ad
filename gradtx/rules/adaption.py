"""Caffe2's learning-rate adaption, as a function."""

import jax.numpy as jnp
from jax import Array

from gradtx.pytrees import PyTree, global_norm, vdot

_SMALLEST_NORM = 1e-12


def adapted_rate(
    rate: Array, grad: PyTree, effgrad: PyTree, alpha: Array, normalized: bool
) -> Array:
    """rate·(1 − α·cos(grad, effgrad)) if `normalized`, and else rate − α·⟨grad, effgrad⟩."""
    agreement = vdot(grad, effgrad)
    if not normalized:
        return rate - alpha * agreement
    for tree in (grad, effgrad):
        agreement /= jnp.maximum(global_norm(tree), _SMALLEST_NORM)
    return rate * (1 - alpha * agreement)
