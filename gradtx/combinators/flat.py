"""All leaves as one vector."""

import jax.numpy as jnp
import numpy as np

from gradtx.core.layout import Layout
from gradtx.core.link import Node
from gradtx.core.module import data
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.numerics import gathered, sharded_like, widen


class flatten(GradientTransformation):
    """Shows `inner` the whole tree as one vector, so that a leaf's norm is the tree's.

    That costs copies, and loses the leaves' sharding. Every leaf needs a gradient at every step.
    """

    inner: GradientTransformation = data(convert=as_transformation)

    @property
    def tree_wide(self) -> bool:
        return True

    def scopes(self, scope: Scope) -> list[Scope]:
        params = None if scope.params is None else _joined(scope.select(scope.params))
        members = frozenset([0] if scope.members else [])
        layout = Layout(params[0] if params else 0.0)
        return [
            Scope(
                scope.name, layout, members, params, scope.count, extra=scope.extra, bits=scope.bits
            )
        ]

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        scope.refuse_shards(self.name, grads)
        (flat,) = self.scopes(scope)
        with scope.blaming_absent(self.name, grads):
            return Node(None, (self.inner.advance(_joined(grads), node.parts[0], flat),))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        if not grads:
            return grads
        vector = self.inner.emit(_joined(grads), node.parts[0], *self.scopes(scope))[0]
        order = sorted(grads)
        pieces = jnp.split(vector, np.cumsum([grads[i].size for i in order])[:-1])
        return {
            i: sharded_like(
                (x if jnp.iscomplexobj(grads[i]) else x.real).reshape(grads[i].shape), grads[i]
            )
            for i, x in zip(order, pieces, strict=True)
        }


def _joined(leaves: Leaves) -> Leaves:
    pieces = [gathered(widen(leaves[i])).ravel() for i in sorted(leaves)]
    return {0: jnp.concatenate(pieces)} if pieces else {}
