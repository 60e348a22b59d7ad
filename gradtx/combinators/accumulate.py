"""Gradient accumulation."""

from collections.abc import Callable
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gradtx.combinators.gate import advance_if, emit_if, zero_unless
from gradtx.combinators.records import in_stored_form
from gradtx.core.fields import hyper
from gradtx.core.hyper import Hyper
from gradtx.core.leaves import as_dtype, fill_like, storage_dtype
from gradtx.core.link import Node
from gradtx.core.module import data, static
from gradtx.core.scope import Leaves, Scope
from gradtx.core.state import State
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.core.vectors import among, leaf_indices, pick, vector_length
from gradtx.numerics import cast, increment, widen, working_dtype
from gradtx.numerics.batches import call_each


class MultiSteps(GradientTransformation):
    """Gathers k gradients, then makes one update of `opt`. The updates in between are zeros.

    A gradient of `None` adds nothing. A leaf that has none at a window's last call sits that update
    out, and what it had gathered goes into its next one.

    Args:
        opt: The transformation. Its schedules count its own updates.
        every_k_schedule: k, or a function from the number of `opt`'s updates to k.
        use_grad_mean: Whether `opt` sees the window's mean or its sum.
        should_skip_update_fn: A function `(grads, gradient_step, params) -> (skip, info)`, such as
            `skip_not_finite`. A skipped gradient is not counted. `info` is kept as `skip_state`.
        accumulator_dtype: The type of the running total. The default is each leaf's own, and at
            least 32 bits.

    >>> tx = gradtx.MultiSteps(gradtx.sgd(1.0), 2)
    >>> first, state = tx.update(1.0, tx.init(0.0))
    >>> second, state = tx.update(3.0, state)
    >>> float(first), float(second), bool(tx.has_updated(state))
    (0.0, -2.0, True)
    """

    opt: GradientTransformation = data(convert=as_transformation)
    every_k_schedule: Hyper = hyper(at_least=1, whole=True)
    use_grad_mean: bool = static(True)
    should_skip_update_fn: Callable[..., tuple[Array, Any]] | None = static(None)
    accumulator_dtype: DTypeLike | None = static(None, convert=as_dtype)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(link.per_example for link in self.opt.walk()):
            raise ValueError(
                "MultiSteps cannot gather each example's gradient. Aggregate them first, as in "
                "chain(differentially_private_aggregate(...), MultiSteps(sgd(...), k))."
            )

    def has_updated(self, state: State) -> Array:
        """Whether the last call completed a window."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> Self:
        """This same object. optax needs the call, and gradtx does not."""
        return self

    @property
    def inner_opt(self) -> GradientTransformation:
        return self.opt

    @property
    def name(self) -> str:
        return "MultiSteps"

    @property
    def stateful(self) -> bool:
        return True

    @property
    def tree_wide(self) -> bool:
        return self.should_skip_update_fn is not None

    def own_count(self, own: Any, count: Array) -> Array:
        return own["gradient_step"]

    def start(self, scope: Scope) -> Any:
        zeros = {
            i: fill_like(p, 0, storage_dtype(working_dtype(p.dtype), self.accumulator_dtype))
            for i, p in scope.require_params(self.name).items()
        }
        _, skip_state = self._should_skip(zeros, scope)
        return {
            "mini_step": scope.count,
            "gradient_step": scope.count,
            "length": scope.count,
            "acc_grads": scope.layout.build(zeros),
            "spent": jnp.ones(vector_length(scope.layout), bool),
            "skip_state": skip_state,
        }

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        seen, made = node.own["mini_step"], node.own["gradient_step"]
        scope = scope.replace(count=made)
        skip, skip_state = self._should_skip(grads, scope)
        k = scope.scalar(self.every_k_schedule, "every_k_schedule")
        # A window keeps the length that it began with, so that its total is a true mean.
        length = jnp.where(seen == 0, jnp.ceil(k).clip(1).astype(jnp.int32), node.own["length"])
        go = ~skip & (seen + 1 >= length)

        view = scope.stored(node.own["acc_grads"])
        weight = 1 / length.astype(float) if self.use_grad_mean else jnp.ones(())
        present = among(grads, node.own["spent"], scope.layout, scope.name)
        stored = {i: scope.check_stored(view[i], g, i) for i, g in grads.items()}
        stored, restart = _clear_spent(stored, node.own["spent"], present)
        calls = {i: (stored[i], g, restart, weight, skip) for i, g in grads.items()}
        own = {
            "mini_step": jnp.where(go, 0, jnp.where(skip, seen, seen + 1)),
            "gradient_step": jnp.where(go, increment(made), made),
            "length": length,
            "acc_grads": view.replace(call_each(_gather, calls)),
            "spent": jnp.where(present & ~skip, go, node.own["spent"]),
            "skip_state": in_stored_form(
                skip_state, node.own["skip_state"], "should_skip_update_fn's info", grads, scope
            ),
        }
        inner = advance_if(go, self.opt, self._totals(grads, own, scope), node.parts[0], scope)
        return Node(own, (inner,), (go, made))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        go, made = node.note
        totals = self._totals(grads, node.own, scope)
        return emit_if(go, self.opt, totals, node.parts[0], scope.replace(count=made))

    def _totals(self, grads: Leaves, own: Any, scope: Scope) -> Leaves:
        view = scope.stored(own["acc_grads"])
        return {i: cast(view[i], working_dtype(g.dtype)) for i, g in grads.items()}

    def _should_skip(self, grads: Leaves, scope: Scope) -> tuple[Array, Any]:
        if self.should_skip_update_fn is None:
            return jnp.asarray(False), None
        ask = self.should_skip_update_fn
        skip, info = scope.on_trees(self.name, lambda g, p: ask(g, scope.count, p), grads)
        message = "MultiSteps: should_skip_update_fn must return one bool first."
        chex.assert_rank(skip, 0, custom_message=message, exception_type=ValueError)
        return jnp.asarray(skip, bool), info


def _clear_spent(totals: Leaves, spent: Array, present: np.ndarray) -> tuple[Leaves, Array]:
    """Zeroes the totals that have been used, unless all have: then it says to overwrite them.

    Only `None` gradients set leaves apart, so the usual step needs no flag for each leaf.
    """
    restart = jnp.all(spent, where=present)
    kept, indices = ~spent, leaf_indices(totals)

    def cleared() -> Leaves:
        return {i: zero_unless(pick(kept, indices[i]), total) for i, total in totals.items()}

    mixed = jnp.any(spent, where=present) & ~restart
    return jax.lax.cond(mixed, cleared, lambda: totals), restart


@jax.jit
def _gather(stored: Array, g: Array, restart: Array, weight: Array, skip: Array) -> Array:
    g = widen(g)
    # A total that has been used is overwritten, so nothing from it survives, NaN included.
    total = jnp.where(restart, 0, stored.astype(g.dtype)) + weight.astype(g.dtype) * g
    return jnp.where(skip, stored, total.astype(stored.dtype))
