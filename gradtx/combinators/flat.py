"""All leaves as one vector."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.context import Context
from gradtx.core.functions import explain_missing_gradients
from gradtx.core.plan import Plan
from gradtx.core.protocol import Node
from gradtx.core.storage.vectors import UNKNOWN_ORDER
from gradtx.core.transformation import Wrapper
from gradtx.core.trees.layout import Layout, Leaves
from gradtx.numerics import gathered, sharded_like, widen


class flatten(Wrapper):
    """Shows `inner` the whole tree as one vector, so that a leaf's norm is the tree's.

    The leaves follow each other in the order of their paths. That costs copies, and loses their
    sharding. Every leaf needs a gradient at every step.
    """

    supports_sparse = False
    couples_leaves = True
    stateful = None

    def route(self, plan: Plan) -> list[frozenset[int]]:
        return [frozenset([0] if plan.leaves else [])]

    def inner_layout(self, plan: Plan) -> Layout:
        size = sum(
            math.prod(getattr(plan.layout.leaves[i], "shape", None) or ()) for i in plan.leaves
        )
        return Layout(jax.ShapeDtypeStruct((size,), np.float32))

    def frozen_leaves(self, plan: Plan) -> frozenset[int]:
        return frozenset()

    def frozen_now(self, node: Node, plan: Plan) -> list[Any]:
        return []

    def inner_context(self, ctx: Context, inner: Context) -> Context:
        params = None if ctx.params is None else _joined(ctx.select(ctx.params), ctx.plan)
        inputs = dict.fromkeys(inner.plan.leaves, inner.plan.layout.tree)
        return Context(inner.plan, params, ctx.count, ctx.extra, inputs, bits=ctx.bits)

    def init_state(self, ctx: Context) -> Any:
        """Which leaves the vector holds, unless it is all of them in the tree's own order."""
        is_plain = _in_order(ctx.plan) == sorted(ctx.params or ())
        has_state = any(plan.key for plan in ctx.plan.children[0].walk())
        return None if is_plain or not has_state else {_digest(ctx.plan): jnp.ones((), bool)}

    def update_state(self, grads: Leaves, node: Node, ctx: Context) -> Node:
        if ctx.shards:
            ctx.shards.refuse(ctx.plan, grads)
        with explain_missing_gradients(grads, ctx):
            inner = ctx.child().select(_joined(grads, ctx.plan))
            new = super().update_state(inner, node, ctx)._replace(state=node.state)
            if node.state is not None and list(node.state) != [_digest(ctx.plan)]:
                raise ctx.plan.error(
                    "the state inside flatten is for other leaves. Freeze and mask the same ones "
                    "as at init, or start a new state."
                )
        has_arrays = jax.tree.leaves(node.children)
        if node.state is None and has_arrays and _in_order(ctx.plan) != sorted(ctx.inputs):
            raise ctx.plan.error(f"the state inside flatten {UNKNOWN_ORDER}")
        return new

    def compute_updates(self, grads: Leaves, node: Node, ctx: Context) -> Leaves:
        if not grads:
            return grads
        joined, order = _joined(grads, ctx.plan), _in_order(ctx.plan, grads)
        updates = super().compute_updates(joined, node, ctx)
        vector = updates[0] if updates else jnp.zeros_like(joined[0])
        pieces = jnp.split(vector, np.cumsum([grads[i].size for i in order])[:-1])
        return {
            i: sharded_like(
                (x if jnp.iscomplexobj(grads[i]) else x.real).reshape(grads[i].shape), grads[i]
            )
            for i, x in zip(order, pieces, strict=True)
        }


def _in_order(plan: Plan, leaves: Any = None) -> list[int]:
    return [i for i in plan.layout.order if i in (plan.leaves if leaves is None else leaves)]


def _digest(plan: Plan) -> str:
    paths = [plan.layout.paths[i] for i in _in_order(plan)]
    return "leaves_" + hashlib.sha256(repr(paths).encode()).hexdigest()[:8]


def _joined(leaves: Leaves, plan: Plan) -> Leaves:
    pieces = [gathered(widen(leaves[i])).ravel() for i in _in_order(plan, leaves)]
    return {0: jnp.concatenate(pieces)} if pieces else {}
