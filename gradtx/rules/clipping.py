"""Bounds on the gradient's size."""

import jax.numpy as jnp
from jax import Array

from gradtx.core.hyper import Hyper, hyper
from gradtx.core.rule import Leaf, Rule
from gradtx.numerics import safe_divide
from gradtx.tree import ScaledNorm, scaled_norm


def _shrinkage(size: Array, limit: Array, over: Array) -> Array:
    """limit/size where `over`, and 1 elsewhere. An infinite limit spoils no derivative."""
    return safe_divide(jnp.where(over, limit, 1), jnp.where(over, size, 1))


class clip(Rule):
    """Limits each element to ±`max_delta`. A complex element keeps its phase."""

    max_delta: Hyper = hyper(at_least=0, infinite=True)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        if jnp.iscomplexobj(g):
            return g * _shrinkage(abs(g), self.max_delta, abs(g) > self.max_delta)
        return jnp.clip(g, -self.max_delta, self.max_delta)


class clip_by_global_norm(Rule):
    """Shrinks all leaves by one factor, so that their joint norm is at most `max_norm`.

    It holds for every finite gradient, even where the squares overflow (Pascanu et al., 2013).

    >>> tx = gradtx.clip_by_global_norm(1.0)
    >>> grads = jnp.array([3e30, 4e30])
    >>> print(tx.update(grads, tx.init(grads))[0].round(3))
    [0.6 0.8]
    """

    max_norm: Hyper = hyper(at_least=0, infinite=True)

    def summarize(self, grads: list[Array]) -> ScaledNorm:
        return scaled_norm(grads)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        norm, scale = leaf.summary
        # Written so that a NaN norm counts as over the limit, and shows in every leaf.
        over = ~(norm < self.max_norm * scale) & (self.max_norm < jnp.inf)
        return (g * jnp.where(over, scale, 1)) * _shrinkage(norm, self.max_norm, over)
