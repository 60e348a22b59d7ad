"""The numbers that a training run logs."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.combinators.rates import rate_factors
from gradtx.core.apply import applied_after
from gradtx.core.context import Context
from gradtx.core.functions import call_on_leaves
from gradtx.core.module.base import static
from gradtx.core.module.hyper import for_leaves
from gradtx.core.plan import Plan
from gradtx.core.protocol import Node, init_node
from gradtx.core.state import find
from gradtx.core.transformation import Wrapper
from gradtx.core.trees.labels import as_labels
from gradtx.core.trees.layout import Leaves
from gradtx.numerics import cast, safe_divide
from gradtx.pytrees import global_norm
from gradtx.typing import OptState


class _Link(NamedTuple):
    """A transformation as this step ran it."""

    tx: Any
    old_state: Any
    node: Node
    steps: Array


class with_metrics(Wrapper):
    """Records the numbers of each step that a training run logs. `gradtx.metrics` reads them.

    They are `grad_norm`, `update_norm`, `param_norm` and `update_ratio`, which is the second over
    the third. Where `inner` has them, there are also `learning_rate`, `clip_factor`,
    `skipped_steps` and `loss_scale`. Where leaves have different learning rates, it is the largest.

    Args:
        groups: Labels for the leaves, such as `by_path`. The norms, the ratio and the learning rate
            are then also given for each label, as in `grad_norm/head`.

    Examples:
        >>> tx = gradtx.with_metrics(gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5)))
        >>> _, state = tx.update(4.0, tx.init(2.0), 2.0)
        >>> logs = gradtx.metrics(state)
        >>> logs["grad_norm"], logs["clip_factor"], logs["update_ratio"]
        (4.0, 0.25, 0.25)
    """

    groups: Any = static(None, convert=lambda x: None if x is None else as_labels(x))

    stateful = True

    def map_slots(self, function: Any, state: Any, plan: Plan) -> Any:
        return state

    def init_state(self, ctx: Context) -> Any:
        def measured() -> dict[str, Array]:
            node, params = init_node(self.inner, ctx.child()), ctx.require_params()
            return self._measured(params, params, node, node, ctx.replace(shards=None))

        return {"metrics": {k: jnp.zeros((), x.dtype) for k, x in jax.eval_shape(measured).items()}}

    def update_state(self, grads: Leaves, node: Node, ctx: Context) -> Node:
        new, old = super().update_state(grads, node, ctx), node.state["metrics"]
        updates = super().compute_updates(grads, new, ctx)
        found = self._measured(grads, updates, node.children[0], new.children[0], ctx)
        # A group that has no gradient at this step keeps its last values.
        metrics = {name: cast(found.get(name, x), x.dtype) for name, x in old.items()}
        return new._replace(state={"metrics": jax.lax.stop_gradient(metrics)})

    def compute_updates(self, grads: Leaves, node: Node, ctx: Context) -> Leaves:
        norms = [node.state["metrics"][k] for k in ("param_norm", "update_norm")]
        return applied_after(super().compute_updates(grads, node, ctx), norms)

    def _measured(
        self, grads: Leaves, updates: Leaves, old: Node, new: Node, ctx: Context
    ) -> dict[str, Array]:
        grads, updates, params = jax.lax.stop_gradient((grads, updates, ctx.require_params()))
        inner = ctx.plan.children[0]
        links = dict(_links(inner, self.inner, old, new, ctx.count))
        scale = math.prod(x.old_state["loss_scale"] for x in links.values() if x.tx.scales_loss)
        rates, found = _largest_rates(inner, links, sorted(grads)), dict[str, Any]()
        groups = self._groups(grads, ctx.plan)

        def norms(tree: Leaves, by_groups: bool) -> dict[str, Array]:
            def norm(members: Any) -> Array:
                chosen = {i: tree[i] for i in members & tree.keys()}
                return cast(call_on_leaves(global_norm, ctx, chosen), "f4")

            parts = {suffix: norm(members) for suffix, members in groups.items()}
            return {"": global_norm(parts) if parts and by_groups else norm(set(grads))} | parts

        # Clipping has taken the whole gradient's norm already, and XLA shares it.
        measured = norms(grads, False), norms(updates, True), norms(params, True)
        for suffix, members in ({"": set(grads)} | groups).items():
            grad, update, param = (x[suffix] for x in measured)
            own = {"grad_norm": grad / scale, "update_norm": update, "param_norm": param}
            own["update_ratio"] = safe_divide(update, param)
            if distinct := {id(rates[i]): rates[i] for i in members if i in rates}:
                own["learning_rate"] = functools.reduce(jnp.maximum, distinct.values())
            found |= {name + suffix: x for name, x in own.items()}
        for link in links.values():
            for name, x in link.tx.metrics(link.node, link.steps).items():
                found[name] = _COMBINE[name](found[name], x) if name in found else x
        return found

    def _groups(self, grads: Leaves, plan: Plan) -> dict[str, set[int]]:
        """The leaves of each group, by the ending of their metrics' names."""
        members: dict[str, set[int]] = {}
        for i, label in plan.labels.get("groups", {}).items():
            if i in grads:
                members.setdefault(f"/{label}", set()).add(i)
        return members


_COMBINE: dict[str, Any] = {"skipped_steps": jnp.add, "clip_factor": jnp.minimum}


def _links(plan: Plan, tx: Any, old: Node, new: Node, count: Array) -> Iterator[tuple[Plan, _Link]]:
    count = tx.inner_count(old.state, count)
    yield plan, _Link(tx, old.state, new, count)
    children = plan.children, tx.children_at(new.state), old.children, new.children
    for child, inner, before, after in zip(*children, strict=True):
        yield from _links(child, inner, before, after, count)


def _largest_rates(root: Plan, links: dict[Plan, _Link], leaves: list[int]) -> dict[int, Array]:
    """Each leaf's learning rate at this step. Leaves that have the same factors share one array."""

    @functools.cache
    def values(plan: Plan, field: str) -> dict[int, Any]:
        tx, state, _, count = links[plan]
        return for_leaves(tx.current_value(field, state, count), plan.layout, plan.leaves, field)

    rates, distinct = {}, {}
    for i in leaves:
        if factors := rate_factors(root, i, lambda plan, field, j: values(plan, field)[j]):
            if (key := tuple(map(id, factors))) not in distinct:
                product = functools.reduce(jnp.multiply, (cast(x, "f4") for x in factors))
                distinct[key] = abs(product).max()
            rates[i] = distinct[key]
    return rates


def metrics(state: OptState) -> dict[str, Any]:
    """Reads what `with_metrics` recorded at the last step.

    Args:
        state: The optimizer's state.

    Returns:
        A flat dict for any logger. Its values are Python numbers, or under `jit` arrays.
    """
    found = find(state, "metrics")
    if len(found) != 1:
        raise ValueError(
            f"metrics: the state has {len(found)} sets of metrics. Wrap the optimizer in "
            "with_metrics once, and pass its state."
        )
    # Flax NNX boxes each array.
    values = jax.device_get({name: jax.tree.leaves(x)[0] for name, x in found[0].items()})
    return {k: x if isinstance(x, jax.core.Tracer) else x.item() for k, x in values.items()}
