"""Steps that are scaled by an estimate of the Hessian's diagonal."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gradtx import tree as trees
from gradtx.combinators.counts import as_counted
from gradtx.combinators.gate import zero_unless
from gradtx.core import random
from gradtx.core.fields import decay_rate, hyper, whole
from gradtx.core.hyper import Hyper
from gradtx.core.leaf import Leaf, Slot
from gradtx.core.leaves import as_dtype
from gradtx.core.link import Node
from gradtx.core.module import data, static
from gradtx.core.random import RandomRule
from gradtx.core.rule import Rule
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation
from gradtx.numerics import increment, limit, safe_divide, widen


class hutchinson_estimator_diag_hessian(RandomRule):
    """Outputs r·(H·r) for random signs r, whose mean is the diagonal of the Hessian H.

    It ignores its input, and needs `update(..., obj_fn=...)` with the loss of the params.
    """

    random_seed: Any = random.seed()

    extra_args: ClassVar[tuple[str, ...]] = ("obj_fn",)

    @property
    def tree_wide(self) -> bool:
        return True

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        params = scope.require_params(self.name)
        node = super().advance(grads, node, scope)
        point = {i: widen(params[i]) for i in grads}
        keys = {i: node.note.handed[i]["own_key"] for i in point}
        signs = {
            i: jax.random.rademacher(keys[i], p.shape, "float32").astype(p.dtype)
            for i, p in point.items()
        }
        gradient = jax.grad(lambda point: scope.extra["obj_fn"](scope.params_with(point)))
        product = jax.jvp(gradient, (point,), (signs,))[1]
        return node._replace(note=trees.mul(signs, product))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return node.note


class periodic_average(GradientTransformation):
    """Feeds `estimator`'s output to `average` at an interval. Outputs the average from before."""

    estimator: GradientTransformation = data(convert=as_counted)
    average: GradientTransformation = data()
    update_interval: int = whole()

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        def refreshed() -> tuple[Node, ...]:
            estimator = self.estimator.advance(grads, node.parts[0], scope)
            estimates = self.estimator.emit(grads, estimator, scope)
            average = self.average.advance(estimates, node.parts[1], scope)
            return _without_notes(estimator), _without_notes(average)

        parts = lax.cond(scope.count % self.update_interval == 0, refreshed, lambda: node.parts)
        # Reading the new count makes XLA finish with the params before it overwrites them.
        counted = parts[0].own["applied"] >= 0
        before = self.average.emit(grads, node.parts[1], scope)
        return Node(None, parts, {i: zero_unless(counted, x) for i, x in before.items()})

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return node.note


def _without_notes(node: Node) -> Node:
    return Node(node.own, tuple(map(_without_notes, node.parts)))


class scale_by_sophia(Rule):
    """m̂/max(γ·h, ε), clipped, with h the output of `curvature`."""

    b1: Hyper = decay_rate()
    eps: Hyper = hyper(at_least=0)
    gamma: Hyper = hyper(at_least=0)
    curvature: GradientTransformation = data()
    clip_threshold: Hyper = hyper(None, at_least=0, infinite=True)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)
    print_win_rate_every_n_steps: int = whole(0, at_least=0)

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def ratio(self, mu: Array, leaf: Leaf) -> Array:
        return safe_divide(
            self.b1.debias(mu), jnp.maximum(self.gamma * leaf.curvature.real, self.eps)
        )

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        mu = self.b1.average(leaf.mu, g)
        if not self.print_win_rate_every_n_steps or self.clip_threshold is None:
            return {"mu": mu}
        return {"mu": mu, "wins": jnp.sum(abs(self.ratio(mu, leaf)) < self.clip_threshold)}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        ratio = self.ratio(leaf.mu, leaf)
        return ratio if self.clip_threshold is None else limit(ratio, self.clip_threshold)

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        node = super().advance(grads, node, scope)
        if wins := jax.tree.leaves(node.note.handed):
            share = trees.sum(wins) / trees.size(grads)
            lax.cond(
                increment(scope.count) % self.print_win_rate_every_n_steps == 0,
                lambda: jax.debug.print("sophia: {} of the elements are unclipped", share),
                lambda: None,
            )
        return node
