"""Bounds on the gradient's size."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.leaf import Leaf
from gradtx.core.module.base import static
from gradtx.core.module.fields import hyper
from gradtx.core.module.hyper import Hyper
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.numerics import (
    limit,
    norm,
    root_mean_square,
    safe_divide,
    shard_count,
    shrinkage,
    zero_where,
)
from gradtx.numerics.reductions import has_nan
from gradtx.tree import ScaledNorm, scaled_norm


class clip(Rule):
    """Limits each element to ±`max_delta`. A complex element keeps its phase."""

    max_delta: Hyper = hyper(at_least=0, infinite=True)

    returns = "gradient"
    supports_sparse = True

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return limit(g, self.max_delta)


class clip_by_global_norm(Rule):
    """Shrinks all leaves by one factor, so that their joint norm is at most `max_norm`.

    It holds for every finite gradient, even where the squares overflow (Pascanu et al., 2013).

    >>> tx = gradtx.clip_by_global_norm(1.0)
    >>> grads = jnp.array([3e30, 4e30])
    >>> print(tx.update(grads, tx.init(grads))[0].round(3))
    [0.6 0.8]
    """

    max_norm: Hyper = hyper(at_least=0, infinite=True)

    returns = "gradient"
    supports_sparse = True

    def summarize(self, grads: list[Array]) -> ScaledNorm:
        return scaled_norm(grads)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        norm, scale = leaf.summary
        # Written so that a NaN norm counts as over the limit, and shows in every leaf.
        over = ~(norm < self.max_norm * scale) & (self.max_norm < jnp.inf)
        return shrinkage(norm, self.max_norm, over) * (jnp.where(over, scale, 1) * g)


class clip_by_block_rms(Rule):
    """Shrinks each leaf so that its root mean square is at most `threshold`."""

    threshold: Hyper = hyper(at_least=0, infinite=True)

    returns = "gradient"
    supports_sparse = False

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        size = root_mean_square(g)
        return {"factor": shrinkage(size, self.threshold, ~(size <= self.threshold))}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return leaf.factor * g


def _as_axes(axis: Any) -> tuple[int, ...] | None:
    return None if axis is None else tuple(np.ravel(axis).tolist())


class adaptive_grad_clip(Rule):
    """Limits each unit's gradient norm to `clipping` times its weights' (Brock et al., 2021).

    A weight norm counts as at least `eps`. By default a vector is one unit, and the norm is taken
    over the first of two or three axes, and over all but the last of more. `axis` overrides that.
    """

    clipping: Hyper = hyper(at_least=0)
    eps: Hyper = hyper(1e-3, at_least=0)
    axis: Any = static(None, convert=_as_axes)

    returns = "gradient"
    supports_sparse = False
    decays = False
    needs_params = True

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        axis = self.axis
        # An axis of one element may be a shard of a longer one.
        if axis is None and sum(size * shard_count(g) != 1 for size in g.shape) > 1:
            axis = tuple(range(1 if g.ndim < 4 else g.ndim - 1))
        size, weight = (norm(x, axis, keepdims=True) for x in (g, leaf.param))
        bound = self.clipping * jnp.maximum(weight, self.eps)
        return {"factor": shrinkage(jnp.maximum(size, 1e-6), bound, ~(size < bound))}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return leaf.factor * g


class normalize_by_update_norm(Rule):
    """g·scale_factor/(‖g‖ + ε), with the norm of all leaves together."""

    scale_factor: Hyper = hyper(1.0)
    eps: Hyper = hyper(1e-6, at_least=0)

    returns = "gradient"
    supports_sparse = True

    def summarize(self, grads: list[Array]) -> ScaledNorm:
        return scaled_norm(grads)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        size, scale = leaf.summary
        return (g * scale) * safe_divide(self.scale_factor, size + self.eps * scale)


class zero_nans(Rule):
    """Replaces each NaN by 0. `state.found_nan` says which leaves had one at the last step."""

    returns = "gradient"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"found_nan": Slot(False, dtype=bool, like=jnp.sum)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"found_nan": has_nan(g)}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return zero_where(jnp.isnan(g), g)
