"""Skipping steps whose gradients are unusable."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.combinators.gate import advance_if, emit_if
from gradtx.core.fields import hyper
from gradtx.core.hyper import Hyper
from gradtx.core.link import Node
from gradtx.core.module import data
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.numerics import increment
from gradtx.numerics.shards import spanned_axes
from gradtx.tree import PyTree, all_finite, global_norm
from gradtx.tree.reductions import add_leaves


class apply_if_finite(GradientTransformation):
    """Skips a step whose gradient holds a NaN or an infinity: zero updates, and `inner` unchanged.

    After `max_consecutive_errors` skips in a row it lets the bad gradient through, so that a run
    which has diverged shows it. The state has `notfinite_count` (in a row), `total_notfinite` and
    `last_finite`.

    >>> tx = gradtx.apply_if_finite(gradtx.adam(0.1), max_consecutive_errors=3)
    >>> update, state = tx.update(jnp.nan, tx.init(0.0))
    >>> float(update), int(state.total_notfinite)
    (0.0, 1)
    """

    inner: GradientTransformation = data(convert=as_transformation)
    max_consecutive_errors: Hyper = hyper(at_least=0, infinite=True)

    takes_rows = True

    @property
    def stateful(self) -> bool:
        return True

    @property
    def tree_wide(self) -> bool:
        return True

    def own_count(self, own: Any, count: Array) -> Array:
        return own["applied"]

    def start(self, scope: Scope) -> Any:
        counts = dict.fromkeys(("applied", "notfinite_count", "total_notfinite"), scope.count)
        return counts | {"last_finite": jnp.asarray(True)}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        finite, applied = scope.on_whole_leaves(self.name, all_finite, grads), node.own["applied"]
        in_a_row = jnp.where(finite, 0, increment(node.own["notfinite_count"]))
        scope = scope.replace(count=applied)
        limit = scope.scalar(self.max_consecutive_errors, "max_consecutive_errors")
        go = finite | (in_a_row.astype(limit.dtype) > limit)
        total = node.own["total_notfinite"]
        own = {
            "applied": jnp.where(go, increment(applied), applied),
            "notfinite_count": in_a_row,
            "total_notfinite": jnp.where(finite, total, increment(total)),
            "last_finite": finite,
        }
        inner = advance_if(go, self.inner, grads, node.parts[0], scope)
        return Node(own, (inner,), (go, applied))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        go, applied = node.note
        return emit_if(go, self.inner, grads, node.parts[0], scope.replace(count=applied))


def skip_not_finite(
    updates: PyTree, gradient_step: Array, params: PyTree
) -> tuple[Array, dict[str, Array]]:
    """For `MultiSteps`: leaves a gradient that holds a NaN or an infinity out of the window."""
    leaves, skip = jax.tree.leaves(updates), ~all_finite(updates)
    axes = spanned_axes(leaves)

    def count() -> Array:
        return add_leaves(list(map(_count_not_finite, leaves)), axes).astype(jnp.int32)

    bad = jax.lax.cond(skip, count, lambda: jnp.zeros_like(skip, jnp.int32))
    return skip, {"should_skip": skip, "num_not_finite": bad}


@jax.jit
def _count_not_finite(x: Array) -> Array:
    # XLA fuses a reduction with two results, so this one stores no flags.
    flags = jnp.isnan(x).astype(jnp.int32), jnp.isinf(x).astype(jnp.int32)
    zeros = np.int32(0), np.int32(0)
    nans, infs = jax.lax.reduce(
        flags, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), range(x.ndim)
    )
    return nans + infs


def skip_large_updates(
    updates: PyTree, gradient_step: Array, params: PyTree, max_squared_norm: float
) -> tuple[Array, dict[str, Array]]:
    """For `MultiSteps`: leaves out a gradient unless its squared norm is below the bound.

    Bind the bound with `functools.partial`.
    """
    squared = global_norm(updates) ** 2
    skip = ~(squared < max_squared_norm)
    return skip, {"should_skip": skip, "norm_squared": squared}
