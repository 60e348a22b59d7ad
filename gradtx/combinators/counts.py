"""Step counts of their own, for each leaf or for an inner transformation."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.link import Node
from gradtx.core.module import data, static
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

    takes_rows = True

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


class Counted(GradientTransformation):
    """Gives `inner` the number of its own updates, where an outer link may skip or restart it."""

    inner: GradientTransformation = data(convert=as_transformation)
    period: int | None = static(None)
    """The number of updates after which it is restarted."""

    takes_rows = True

    @property
    def stateful(self) -> bool:
        return True

    def own_count(self, own: Any, count: Array) -> Array:
        return own["applied"]

    def start(self, scope: Scope) -> Any:
        return {"applied": jnp.zeros((), jnp.int32)}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        count = node.own["applied"]
        inner = self.inner.advance(grads, node.parts[0], scope.replace(count=count))
        applied = increment(count) if self.period is None else increment(count) % self.period
        return Node({"applied": applied}, (inner,), count)

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return self.inner.emit(grads, node.parts[0], scope.replace(count=node.note))

    def __repr__(self) -> str:
        return repr(self.inner)


def as_counted(tx: Any) -> Counted:
    return tx if isinstance(tx, Counted) else Counted(as_transformation(tx))
