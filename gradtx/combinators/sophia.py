"""Steps that are scaled by an estimate of the Hessian's diagonal."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gradtx import tree as trees
from gradtx.core import random
from gradtx.core.hyper import Hyper, decay_rate, hyper, whole
from gradtx.core.leaf import Leaf, Slot
from gradtx.core.leaves import as_dtype
from gradtx.core.link import Node
from gradtx.core.module import data, static
from gradtx.core.random import RandomRule
from gradtx.core.rule import Rule
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation
from gradtx.numerics import (
    increment,
    limit,
    safe_divide,
    widen,
)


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
        signs = {
            i: jax.random.rademacher(node.note.handed[i]["own_key"], p.shape, "float32").astype(
                p.dtype
            )
            for i, p in point.items()
        }
        gradient = jax.grad(lambda point: scope.extra["obj_fn"](scope.params_with(point)))
        product = jax.jvp(gradient, (point,), (signs,))[1]
        return node._replace(note=trees.mul(signs, product))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return node.note


class scale_by_sophia(Rule):
    """m̂/max(γ·h, ε), clipped. h is the average of the estimates from before this step."""

    b1: Hyper = decay_rate()
    b2: Hyper = decay_rate()
    eps: Hyper = hyper(at_least=0)
    gamma: Hyper = hyper(at_least=0)
    update_interval: int = whole()
    estimator: GradientTransformation = data()
    """Outputs an estimate at the steps when one is due."""
    clip_threshold: Hyper = hyper(None, at_least=0, infinite=True)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)
    print_win_rate_every_n_steps: int = whole(0, at_least=0)

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        mu, due = self.b1.average(leaf.mu, g), (leaf.step - 1) % self.update_interval == 0
        ratio = safe_divide(self.b1.debias(mu), jnp.maximum(self.gamma * leaf.nu, self.eps))
        nu = jnp.where(due, self.b2.average(leaf.nu, leaf.estimator.real), leaf.nu)
        return {"mu": mu, "nu": nu, "ratio": ratio}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return leaf.ratio if self.clip_threshold is None else limit(leaf.ratio, self.clip_threshold)

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        node = super().advance(grads, node, scope)
        if (interval := self.print_win_rate_every_n_steps) and self.clip_threshold is not None:
            bound = scope.scalar(self.clip_threshold, "clip_threshold")
            wins = [abs(handed["ratio"]) < bound for handed in node.note.handed.values()]

            def report() -> None:
                jax.debug.print(
                    "sophia: {} of the elements are unclipped", trees.sum(wins) / trees.size(wins)
                )

            lax.cond(increment(scope.count) % interval == 0, report, lambda: None)
        return node
