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
    """Caffe2's `LearningRateAdaption` operator. To train with it, use `gradtx.adapt_learning_rate`.

    Args:
        lr: The learning rate, which may have either sign.
        grad: The gradient.
        effgrad: The previous step's direction.
        lr_alpha: How fast the rate adapts.
        normalized_lr_adaption: Whether to use the cosine. Norms below 1e-12 count as 1e-12.

    Returns:
        lr·(1 − lr_alpha·cos(grad, effgrad)), or without the cosine lr − lr_alpha·⟨grad, effgrad⟩.

    Examples:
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
