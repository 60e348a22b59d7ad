"""A step count for each leaf."""

from typing import Any

import jax.numpy as jnp

from gradtx.core.link import Node
from gradtx.core.module import data
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.core.vectors import among, spread, vector_length
from gradtx.numerics import increment


class count_per_leaf(GradientTransformation):
    """Gives each leaf its own step number t, which stands still while its gradient is `None`.

    Bias correction then suits a leaf that joins late, as in torch. Schedules still read the
    number of updates of the whole tree.
    """

    inner: GradientTransformation = data(convert=as_transformation)

    @property
    def stateful(self) -> bool:
        return True

    def start(self, scope: Scope) -> Any:
        return {"steps": jnp.zeros(vector_length(scope.layout), jnp.int32)}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        steps = node.own["steps"]
        active = among(grads, steps, scope.layout, scope.name)
        node = node._replace(own={"steps": jnp.where(active, increment(steps), steps)})
        inner = self.inner.advance(grads, node.parts[0], _counted(node, scope))
        return node._replace(parts=(inner,))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return self.inner.emit(grads, node.parts[0], _counted(node, scope))


def _counted(node: Node, scope: Scope) -> Scope:
    # A count is still 0 only in a step that an enclosing link discards.
    return scope.replace(leaf_steps=spread(jnp.maximum(node.own["steps"], 1), scope.members))
