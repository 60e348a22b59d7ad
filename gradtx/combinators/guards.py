"""Skipping steps whose gradients are unusable."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.combinators.gate import advance_if, emit_if, zero_unless
from gradtx.core.hyper import Hyper, hyper
from gradtx.core.link import Node
from gradtx.core.module import data
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.numerics import increment
from gradtx.tree import PyTree, all_finite, global_norm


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

    @property
    def stateful(self) -> bool:
        return True

    @property
    def tree_wide(self) -> bool:
        return True

    def inner_count(self, own: Any, count: Array) -> Array:
        return own["applied"]

    def start(self, scope: Scope) -> Any:
        counts = dict.fromkeys(("applied", "notfinite_count", "total_notfinite"), scope.count)
        return counts | {"last_finite": jnp.asarray(True)}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        finite, applied = all_finite(grads), node.own["applied"]
        in_a_row = jnp.where(finite, 0, increment(node.own["notfinite_count"]))
        limit = scope.scalar(self.max_consecutive_errors, "max_consecutive_errors")
        go = finite | (in_a_row.astype(limit.dtype) > limit)
        total = node.own["total_notfinite"]
        own = {
            "applied": jnp.where(go, increment(applied), applied),
            "notfinite_count": in_a_row,
            "total_notfinite": jnp.where(finite, total, increment(total)),
            "last_finite": finite,
        }
        inner = advance_if(go, self.inner, grads, node.parts[0], scope.replace(count=applied))
        return Node(own, (inner,), (go, applied))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        go, applied = node.note
        # A schedule may close over traced values, whose derivatives a NaN here would reach.
        clean = zero_unless(go, grads)
        return emit_if(go, self.inner, clean, node.parts[0], scope.replace(count=applied))


def skip_not_finite(
    updates: PyTree, gradient_step: Array, params: PyTree
) -> tuple[Array, dict[str, Array]]:
    """For `MultiSteps`: leaves a gradient that holds a NaN or an infinity out of the window."""
    counts = (jnp.count_nonzero(~jnp.isfinite(g)) for g in jax.tree.leaves(updates))
    bad = jnp.asarray(sum(counts))
    return bad > 0, {"should_skip": bad > 0, "num_not_finite": bad}


def skip_large_updates(
    updates: PyTree, gradient_step: Array, params: PyTree, max_squared_norm: float
) -> tuple[Array, dict[str, Array]]:
    """For `MultiSteps`: leaves out a gradient unless its squared norm is below the bound.

    Bind the bound with `functools.partial`.
    """
    squared = global_norm(updates) ** 2
    skip = ~(squared < max_squared_norm)
    return skip, {"should_skip": skip, "norm_squared": squared}
