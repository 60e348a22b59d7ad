"""A step count for each leaf."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.core.link import Node
from gradtx.core.module import data
from gradtx.core.scope import LeafSteps, Leaves, Scope, pick
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.numerics import increment, reread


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
        return {"steps": jnp.zeros(_length(scope), jnp.int32)}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        steps = node.own["steps"]
        if len(steps) != _length(scope):
            raise scope.error(
                f"the state counts steps for {len(steps)} leaves, but the tree has "
                f"{len(scope.layout.leaves)}. If None stands for a subtree, pass the params too."
            )
        active = np.isin(np.arange(len(steps)), list(grads))
        node = node._replace(own={"steps": jnp.where(active, increment(steps), steps)})
        inner = self.inner.advance(grads, node.parts[0], _counted(node, scope))
        return node._replace(parts=(inner,))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return self.inner.emit(grads, node.parts[0], _counted(node, scope))


def _length(scope: Scope) -> int:
    # Orbax refuses an array with no elements.
    return max(len(scope.layout.leaves), 1)


def _counted(node: Node, scope: Scope) -> Scope:
    # An index that XLA cannot see lets leaves of one shape share their compiled kernels.
    indices = {i: reread(np.uint32(i)) for i in scope.members}
    # A count is still 0 only in a step that an enclosing link discards.
    steps = jnp.maximum(node.own["steps"], 1)
    each = {i: pick(steps, index) for i, index in indices.items()}
    return scope.replace(leaf_steps=LeafSteps(steps, indices, each))
