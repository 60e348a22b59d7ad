"""Running a transformation on some steps only, without leaving its buffers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from gradtx.core.layout import Layout
from gradtx.core.link import Link, Node, first_node
from gradtx.core.scope import Leaves, Scope
from gradtx.numerics import sharded_like
from gradtx.numerics.batches import call_each


def advance_if(go: Array, inner: Link, grads: Leaves, node: Node, scope: Scope) -> Node:
    """`inner`'s next node if `go`, and else its old state with zeros for notes."""
    # Jitted so that asking for the notes' shapes does not trace the step a second time.
    advance = jax.jit(lambda: inner.advance(grads, node, scope))
    shapes = advance.eval_shape()
    return lax.cond(go, advance, lambda: _with_blank_notes(node, shapes))


def emit_if(go: Array, inner: Link, grads: Leaves, node: Node, scope: Scope) -> Leaves:
    """`inner`'s updates if `go`, and else zeros."""
    inner, grads, node, params = _derivative_if(go, (inner, grads, node, scope.params))
    updates = inner.emit(grads, node, scope.replace(params=params))
    return call_each(zero_unless, {i: (go, update) for i, update in updates.items()})


def restart_if(go: Array, inner: Link, node: Node, scope: Scope) -> Node:
    """`inner`'s first state if `go`, and else its present one."""

    def pick(first: Array, now: Array) -> Array:
        return jnp.where(go, sharded_like(first, now), now)

    def choose(first: Node, now: Node) -> Node:
        layout = Layout(now.own)
        fresh = layout.view(first.own, f"{scope.name}: a new state")
        own = {
            i: x if x is None or fresh[i] is None else jax.tree.map(pick, fresh[i], x)
            for i, x in enumerate(layout.leaves)
        }
        return Node(layout.build(own), tuple(map(choose, first.parts, now.parts)))

    return choose(first_node(inner, scope.replace(count=jnp.zeros_like(scope.count))), node)


@jax.jit
def zero_unless(go: Array, update: Array) -> Array:
    return jnp.where(go, update, 0)


def _with_blank_notes(node: Node, shapes: Node) -> Node:
    parts = tuple(map(_with_blank_notes, node.parts, shapes.parts))
    return Node(node.own, parts, jax.tree.map(jnp.zeros_like, shapes.note))


@jax.custom_jvp
def _derivative_if(go: Array, tree: Any) -> Any:
    """`tree`, with no derivative unless `go`: a discarded update may be NaN, and so is 0·NaN."""
    return tree


def _derivative_if_jvp(primals: tuple[Array, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    go, tree = primals

    def gated(tangent: Any) -> Any:
        is_zero = isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0
        return tangent if is_zero else jnp.where(go, tangent, 0)

    held = jax.tree.map(lambda x: lax.select(go, x, lax.stop_gradient(x)), tree)
    return held, jax.tree.map(gated, tangents[1])


_derivative_if.defjvp(_derivative_if_jvp, symbolic_zeros=True)
