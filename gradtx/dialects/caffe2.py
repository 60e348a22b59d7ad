"""Caffe2's `LearningRateAdaption` operator."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.rules.adaption import adapted_rate

__all__ = ["learning_rate_adaption"]

_adapted_rate = jax.jit(adapted_rate, static_argnums=4)


def learning_rate_adaption(
    lr: ArrayLike,
    grad: ArrayLike,
    effgrad: ArrayLike,
    lr_alpha: ArrayLike = 0.01,
    normalized_lr_adaption: bool = True,
) -> Array:
    """The next rate: lr·(1 − α·cos(grad, effgrad)), or unnormalized lr − α·⟨grad, effgrad⟩.

    Norms below 1e-12 count as 1e-12. The rate may have either sign. To train with it, use
    `gradtx.adapt_learning_rate`.

    >>> float(gradtx.dialects.caffe2.learning_rate_adaption(1.0, [2.0], [-3.0], lr_alpha=0.5))
    1.5
    """
    g, e = jnp.ravel(jnp.asarray(grad)), jnp.ravel(jnp.asarray(effgrad))
    if g.size != e.size:
        raise ValueError(
            f"learning_rate_adaption: grad has size {g.size}, but effgrad has size {e.size}."
        )
    dtype = jnp.result_type(g, e, float)
    g, e = jnp.asarray(g, dtype), jnp.asarray(e, dtype)
    return _adapted_rate(jnp.asarray(lr), g, e, lr_alpha, normalized_lr_adaption)
