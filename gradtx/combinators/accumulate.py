"""Gradient accumulation."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gradtx.combinators.gate import update_state_if, updates_if
from gradtx.combinators.records import in_stored_form
from gradtx.core.context import Context
from gradtx.core.functions import call_on_trees
from gradtx.core.module.base import data, required, static
from gradtx.core.module.fields import as_dtype, hyper
from gradtx.core.plan import Plan
from gradtx.core.protocol import Node
from gradtx.core.state import State
from gradtx.core.storage.stochastic import rounded_slot
from gradtx.core.storage.vectors import PerLeaf, elements, new_vector
from gradtx.core.transformation import GradientTransformation, Inner, as_transformation
from gradtx.core.trees.layout import Leaves
from gradtx.core.trees.leaves import fill_like, storage_dtype
from gradtx.numerics import cast, increment, is_narrow, widen, working_dtype, zero_where
from gradtx.typing import Hyper


class MultiSteps(GradientTransformation):
    """Gradient accumulation: gathers k gradients, and then makes one update of `opt`.

    The updates in between are zeros. A gradient of `None` adds nothing. A leaf that has none at a
    window's last call is not updated, and what it had gathered goes into its next update.

    Args:
        opt: The transformation. Its schedules count its own updates.
        every_k_schedule: k, or a function from the number of `opt`'s updates to k.
        use_grad_mean: Whether `opt` sees the mean of the k gradients, and not their sum.
        should_skip_update_fn: A function `(grads, gradient_step, params) -> (skip, info)`, such as
            `skip_not_finite`. A skipped gradient is not counted. `info` is kept as
            `state.skip_state`.
        accumulator_dtype: The type of the running total. The default has at least 32 bits.

    Examples:
        >>> tx = gradtx.MultiSteps(gradtx.sgd(1.0), 2)
        >>> first, state = tx.update(1.0, tx.init(0.0))
        >>> second, state = tx.update(3.0, state)
        >>> float(first), float(second), bool(tx.has_updated(state))
        (0.0, -2.0, True)
    """

    opt: Inner = required(data(convert=as_transformation))
    every_k_schedule: Hyper = required(hyper(at_least=1, whole=True))
    use_grad_mean: bool = static(True)
    should_skip_update_fn: Callable[..., tuple[Array, Any]] | None = static(None)
    accumulator_dtype: DTypeLike | None = static(None, convert=as_dtype)

    stateful = skips_steps = usually_skips = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.opt.has("per_example"):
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
    def couples_leaves(self) -> bool:
        return self.should_skip_update_fn is not None

    def inner_count(self, state: Any, count: Array) -> Array:
        return state["gradient_step"]

    def init_state(self, ctx: Context) -> Any:
        zeros = {
            i: fill_like(p, 0, storage_dtype(working_dtype(p.dtype), self.accumulator_dtype))
            for i, p in ctx.require_params().items()
        }
        _, skip_state = self._should_skip(zeros, ctx)
        return {
            "mini_step": ctx.count,
            "gradient_step": ctx.count,
            "length": ctx.count,
            "acc_grads": ctx.plan.layout.build(zeros),
            **new_vector("spent", True, ctx.plan.layout),
            "skip_state": skip_state,
        }

    def update_state(self, grads: Leaves, node: Node, ctx: Context) -> Node:
        seen, made = node.state["mini_step"], node.state["gradient_step"]
        ctx = ctx.replace(count=made)
        skip, skip_state = self._should_skip(grads, ctx)
        k = ctx.scalar(self.every_k_schedule, "every_k_schedule")
        # A window keeps the length that it began with, so that its total is a true mean.
        length = jnp.where(seen == 0, jnp.ceil(k).clip(1).astype(jnp.int32), node.state["length"])
        go = ~skip & (seen + 1 >= length)

        view = ctx.stored(node.state["acc_grads"])
        weight = 1 / length.astype(float) if self.use_grad_mean else jnp.ones(())
        indices = elements(grads, node.state, "spent", ctx.plan)
        present = np.isin(np.arange(len(node.state["spent"])), list(indices.values()))
        stored = {i: ctx.check_stored(view[i], g, i) for i, g in grads.items()}
        # Only `None` gradients set the leaves' flags apart.
        spent, keys = PerLeaf(node.state["spent"], indices).each, ctx.rounding_keys(grads)
        totals = {
            i: _gather(stored[i], g, spent[i], weight, skip, keys.get(i)) for i, g in grads.items()
        }
        state = node.state | {
            "mini_step": jnp.where(go, 0, jnp.where(skip, seen, seen + 1)),
            "gradient_step": jnp.where(go, increment(made), made),
            "length": length,
            "acc_grads": view.replace(totals),
            "spent": jnp.where(present & ~skip, go, node.state["spent"]),
            "skip_state": in_stored_form(
                skip_state, node.state["skip_state"], "should_skip_update_fn's info", grads, ctx
            ),
        }
        inner = update_state_if(
            go, self.opt, self._totals(grads, state, ctx), node.children[0], ctx.child()
        )
        return Node(state, (inner,), (go, made))

    def compute_updates(self, grads: Leaves, node: Node, ctx: Context) -> Leaves:
        go, made = node.aux
        totals = self._totals(grads, node.state, ctx)
        return updates_if(go, self.opt, totals, node.children[0], ctx.child().replace(count=made))

    def is_idle(self, node: Node, plan: Plan) -> Any:
        return ~node.aux[0]

    def _totals(self, grads: Leaves, state: Any, ctx: Context) -> Leaves:
        view = ctx.stored(state["acc_grads"])
        return {i: cast(view[i], working_dtype(g.dtype)) for i, g in grads.items()}

    def _should_skip(self, grads: Leaves, ctx: Context) -> tuple[Array, Any]:
        if self.should_skip_update_fn is None:
            return jnp.asarray(False), None
        ask = self.should_skip_update_fn
        skip, info = call_on_trees(lambda g, p: ask(g, ctx.count, p), grads, ctx)
        if jnp.ndim(skip):
            raise ValueError("MultiSteps: should_skip_update_fn must return one bool first.")
        return jnp.asarray(skip, bool), info


@jax.jit
def _gather(stored: Array, g: Array, restart: Array, weight: Array, skip: Array, key: Any) -> Array:
    g = widen(g)
    # A total that has been used is overwritten, so nothing from it survives, NaN included.
    total = zero_where(restart, stored.astype(g.dtype)) + weight.astype(g.dtype) * g
    if key is not None and is_narrow(stored.dtype):
        total = rounded_slot(total, stored.dtype, key, "acc_grads")
    return jnp.where(skip, stored, total.astype(stored.dtype))
