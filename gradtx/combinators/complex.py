"""Complex leaves as pairs of reals."""

import jax.numpy as jnp
from jax import lax

from gradtx.core.link import Node
from gradtx.core.module import data
from gradtx.core.parts import NeedsDense
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation


class split_real_and_imaginary(GradientTransformation):
    """Shows `inner` each complex leaf as a real one, with its two parts along a new first axis.

    The parts then have moments of their own, as in torch. Real leaves are not touched.
    """

    inner: GradientTransformation = data(convert=as_transformation)

    takes_rows = True

    def scopes(self, scope: Scope) -> list[Scope]:
        return [scope if scope.params is None else scope.replace(params=_split(scope.params))]

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        if sparse := [i for i in scope.rows if i in grads and jnp.iscomplexobj(grads[i])]:
            raise NeedsDense(sparse)
        return Node(None, (self.inner.advance(_split(grads), node.parts[0], *self.scopes(scope)),))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        updates = self.inner.emit(_split(grads), node.parts[0], *self.scopes(scope))
        return {
            i: lax.complex(u[0], u[1]) if jnp.iscomplexobj(grads[i]) else u
            for i, u in updates.items()
        }


def _split(leaves: Leaves) -> Leaves:
    return {i: jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x for i, x in leaves.items()}
