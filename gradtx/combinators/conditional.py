"""Transformations that act on some steps only."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from gradtx.combinators.counts import as_counted
from gradtx.combinators.gate import advance_if, emit_if
from gradtx.core.link import Node
from gradtx.core.module import data, static
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation


class conditionally_mask(GradientTransformation):
    """Applies `inner` when `should_transform_fn(step)` holds, and else outputs zeros.

    `step` counts all calls, from 0; `inner` counts its own. With `forward_extra_args` the function
    gets the keyword arguments of `update` too.

    >>> tx = gradtx.conditionally_mask(gradtx.sgd(1.0), lambda step: step % 2 == 1)
    >>> first, state = tx.update(1.0, tx.init(0.0))
    >>> float(first), float(tx.update(1.0, state)[0])
    (0.0, -1.0)
    """

    inner: GradientTransformation = data(convert=as_counted)
    should_transform_fn: Callable[..., Array] = static()
    forward_extra_args: bool = static(False)

    takes_rows = True

    def takes(self, keyword: str) -> bool:
        return self.forward_extra_args

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        extra = scope.extra if self.forward_extra_args else {}
        go = jnp.asarray(self.should_transform_fn(scope.count, **extra), bool)
        if go.shape:
            raise scope.error(f"should_transform_fn must return one bool, got shape {go.shape}.")
        return Node(None, (advance_if(go, self.inner, grads, node.parts[0], scope),), go)

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return emit_if(node.note, self.inner, grads, node.parts[0], scope)


class conditionally_transform(conditionally_mask):
    """Like `conditionally_mask`, but on the other steps its input passes unchanged."""

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        updates = super().emit(grads, node, scope)
        return {i: jnp.where(node.note, u, grads[i].astype(u.dtype)) for i, u in updates.items()}
