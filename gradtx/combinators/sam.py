"""Steps from a gradient that is taken uphill of the params."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax

from gradtx.combinators.counts import as_counted
from gradtx.combinators.gate import advance_if, emit_if, restart_if
from gradtx.core.fields import whole
from gradtx.core.leaves import fill_like
from gradtx.core.link import Node
from gradtx.core.module import data, static
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation
from gradtx.numerics import widen, working_dtype


class sam(GradientTransformation):
    """Sharpness-aware minimization (Foret et al., 2021).

    `adv_optimizer` climbs for `sync_period − 1` steps. `optimizer` then steps from where the climb
    began, with the gradient at its top. The usual adversary is `chain(normalize(), sgd(ρ))`.

    Args:
        optimizer: Makes the real steps.
        adv_optimizer: Its steps are negated.
        sync_period: The number of gradients for each real step.
        reset_state: Whether the adversary starts each climb with a new state.
        opaque_mode: Without it each call is one step, so the params are only worth evaluating after
            a multiple of `sync_period` calls. With it each call is a whole round, and `update`
            needs `grad_fn(params, index_in_the_climb)`.
        batch_axis_name: An axis to average `grad_fn`'s results over.
    """

    optimizer: GradientTransformation = data(convert=as_counted)
    adv_optimizer: GradientTransformation = data(convert=as_counted)
    sync_period: int = whole(2)
    reset_state: bool = static(True)
    opaque_mode: bool = static(False)
    batch_axis_name: str | None = static(None)

    exact_params: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        period = max(self.sync_period - 1, 1) if self.reset_state else None
        vars(self)["adv_optimizer"] = self.adv_optimizer._with(period=period)

    @property
    def stateful(self) -> bool:
        return not self.opaque_mode

    def part_names(self) -> Sequence[str | None]:
        return "optimizer", "adversary"

    def takes(self, keyword: str) -> bool:
        return keyword == "grad_fn"

    def start(self, scope: Scope) -> Any:
        if self.opaque_mode:
            return None
        params = scope.require_params(self.name)
        cache = {i: fill_like(p, 0, working_dtype(p.dtype)) for i, p in params.items()}
        # A leaf that has no gradient at the end of a round stays away until the next one's.
        away = dict.fromkeys(params, jnp.asarray(False))
        return {"cache": scope.layout.build(cache), "away": scope.layout.build(away)}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        params, (outer, climber) = scope.require_params(self.name), node.parts
        phase = 0 if self.opaque_mode else scope.count % self.sync_period
        if self.reset_state:
            climber = restart_if(jnp.asarray(phase == 0), self.adv_optimizer, climber, scope)
        if self.opaque_mode:
            grads, climber = self._climb(grads, climber, scope)
            return Node(None, (self.optimizer.advance(grads, outer, scope), climber), grads)
        view, last = scope.stored(node.own["cache"]), jnp.asarray(phase == self.sync_period - 1)
        away = scope.stored(node.own["away"])
        cache = {i: jnp.where(away[i], view[i], widen(params[i])) for i in grads}
        outer = advance_if(last, self.optimizer, grads, outer, scope.replace(params=params | cache))
        climber = advance_if(~last, self.adv_optimizer, grads, climber, scope)
        own = {"cache": view.replace(cache), "away": away.replace(dict.fromkeys(grads, ~last))}
        return Node(own, (outer, climber), last)

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        if self.opaque_mode:
            return self.optimizer.emit(node.note, node.parts[0], scope)
        params, last = scope.require_params(self.name), node.note
        cache = scope.leaves(node.own["cache"], grads, "the state")
        down = emit_if(
            last, self.optimizer, grads, node.parts[0], scope.replace(params=params | cache)
        )
        up = emit_if(~last, self.adv_optimizer, grads, node.parts[1], scope)
        return {i: jnp.where(last, cache[i] - widen(params[i]) + down[i], -up[i]) for i in down}

    def _climb(self, grads: Leaves, node: Node, scope: Scope) -> tuple[Leaves, Node]:
        if scope.extra.get("grad_fn") is None:
            raise TypeError(f"{scope.name}: opaque_mode needs update(..., grad_fn=...).")
        params = scope.require_params(self.name)
        for index in range(self.sync_period - 1):
            here = scope.replace(params=params)
            node = self.adv_optimizer.advance(grads, node, here)
            steps = self.adv_optimizer.emit(grads, node, here)
            params = params | {i: widen(params[i]) - step for i, step in steps.items()}
            tree = scope.extra["grad_fn"](scope.params_with(params), index)
            grads = scope.leaves(tree, grads, "the result of grad_fn")
            if self.batch_axis_name is not None:
                grads = lax.pmean(grads, self.batch_axis_name)
        return grads, node
