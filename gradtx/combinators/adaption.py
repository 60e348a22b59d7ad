"""A learning rate that tunes itself during the run."""

import functools
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core.fields import hyper
from gradtx.core.hyper import Hyper, Schedule, is_setting, value_at
from gradtx.core.layout import Layout
from gradtx.core.leaves import fill_like
from gradtx.core.link import Node, Role
from gradtx.core.module import data, static
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.numerics import cast, safe_divide, widen, widest_real_dtype, working_dtype
from gradtx.rules.adaption import adapted_rate
from gradtx.rules.scaling import ASCENT_HINT


class adapt_learning_rate(GradientTransformation):
    """Steps along `direction` at a rate that rises while gradients agree and falls when they clash.

    Before each step, rate ← rate·(1 + α·cos(g, d)), where d is the previous step's direction.
    Without `normalized`, rate ← rate + α·⟨g, d⟩, which is hypergradient descent (Baydin et al.,
    2018). A change that would take the rate to 0 or below halves it instead.

    Args:
        direction: A transformation with no rate of its own, such as `scale_by_adam()`.
        learning_rate: The starting rate. Replacing it restarts the adaption from the new value. A
            schedule multiplies the adapted rate by its own change from step to step.
        lr_alpha: α.
        normalized: Whether to use the cosine, which does not depend on the gradient's scale.
        per_leaf: Whether each leaf has a rate of its own.

    >>> tx = gradtx.adapt_learning_rate(gradtx.identity(), 1.0, lr_alpha=0.5)
    >>> _, state = tx.update(2.0, tx.init(0.0))
    >>> _, state = tx.update(2.0, state)
    >>> float(gradtx.get_hyperparameter(tx, "learning_rate", state))
    1.5
    """

    direction: GradientTransformation = data(convert=as_transformation)
    learning_rate: Hyper = hyper(at_least=0, hint=ASCENT_HINT)
    lr_alpha: Hyper = hyper(0.01, at_least=0)
    _: KW_ONLY
    normalized: bool = static(True)
    per_leaf: bool = static(False)

    role: ClassVar[Role] = Role.RATE

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(link.role is Role.RATE for link in self.direction.walk()):
            raise ValueError(
                f"{self.name}: {self.direction.name} has a learning rate of its own, so its steps "
                "would be turned uphill. Pass a direction, such as scale_by_adam() or trace(0.9)."
            )

    @property
    def stateful(self) -> bool:
        return True

    @property
    def tree_wide(self) -> bool:
        return not self.per_leaf

    @property
    def flips_sign(self) -> bool | None:
        return True

    def current(self, field: str, own: Any, count: Array) -> Hyper:
        if field != "learning_rate":
            return super().current(field, own, count)
        rates, bases = Layout(own["rate"]), Layout(own["base"]).leaves
        kept = [i for i, rate in enumerate(rates.leaves) if rate is not None]
        settings = rates.spread(Layout(self.learning_rate, is_setting), kept, field)
        return rates.build(
            {i: _rebased(rates.leaves[i], bases[i], settings[i], count) for i in kept}
        )

    def start(self, scope: Scope) -> Any:
        params = scope.require_params(self.name)
        zeros = {i: fill_like(p, 0, working_dtype(p.dtype)) for i, p in params.items()}
        rates = {}
        for key, group in self._groups(zeros).items():
            dtype = widest_real_dtype(group.values())
            rates[key] = cast(
                scope.scalar(self._setting("learning_rate", key, scope), "learning_rate"), dtype
            )
        rate = scope.layout.build(rates) if self.per_leaf else rates[0]
        # No rate has a base of 0, so the first step reads `learning_rate` and carries its gradient.
        base = jax.tree.map(jnp.zeros_like, rate)
        return {"rate": rate, "base": base, "previous": scope.layout.build(zeros)}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        inner = self.direction.advance(grads, node.parts[0], scope)
        directions = self.direction.emit(grads, inner, scope)
        previous, rates, bases = self._views(node, scope)
        new_previous: Leaves = {}
        new_rates, new_bases = {}, {}
        for key, group in self._groups({i: grads[i] for i in directions}).items():
            old = {i: scope.check_stored(previous[i], g, i) for i, g in group.items()}
            setting = self._setting("learning_rate", key, scope)
            new_bases[key] = cast(scope.scalar(setting, "learning_rate"), rates[key].dtype)
            rate = _rebased(rates[key], bases[key], setting, scope.count)
            alpha = scope.scalar(self._setting("lr_alpha", key, scope), "lr_alpha")
            # The step went along −d. The sign is put on α, which spares a pass over d.
            adapt = functools.partial(_adapt, rate, alpha=-alpha, normalized=self.normalized)
            new_rates[key] = rate = scope.on_whole_leaves(self.name, adapt, group, old)
            # Reading the new rate makes XLA finish with the old direction before overwriting it.
            new_previous |= {
                i: jnp.where(rate < 0, 0, directions[i]).astype(previous[i].dtype) for i in group
            }
        own = {
            "rate": rates.replace(new_rates),
            "base": bases.replace(new_bases),
            "previous": previous.replace(new_previous),
        }
        return Node(own, (inner,))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        _, rates, _ = self._views(node, scope)
        directions = self.direction.emit(grads, node.parts[0], scope)
        return {i: _step(rates[i if self.per_leaf else 0], d) for i, d in directions.items()}

    def _groups(self, leaves: Leaves) -> dict[int, Leaves]:
        """The leaves that share each rate, by the rate's position in its tree."""
        return {i: {i: leaf} for i, leaf in leaves.items()} if self.per_leaf else {0: leaves}

    def _setting(self, field: str, key: int, scope: Scope) -> Hyper:
        value = Layout(getattr(self, field), is_setting)
        if not self.per_leaf or value.paths == [()]:
            return value.tree
        return scope.layout.spread(value, [key], f"{scope.name}: {field}")[key]

    def _views(self, node: Node, scope: Scope) -> tuple[Any, Any, Any]:
        of_rates = scope if self.per_leaf else scope.replace(layout=Layout(0.0))
        rates, bases = (of_rates.stored(node.own[name]) for name in ("rate", "base"))
        return scope.stored(node.own["previous"]), rates, bases


def _rebased(rate: Array, base: Array, setting: Hyper, count: Array) -> Array:
    """The adapted rate, now that `learning_rate` has gone from `base` to its present value."""
    now = jnp.asarray(value_at(setting, count), rate.dtype)
    if isinstance(setting, Schedule):
        return jnp.where(base == 0, now, safe_divide(rate, base) * now)
    return jnp.where((base == 0) | (base != now), now, rate)


@jax.jit(static_argnames="normalized")
def _adapt(rate: Array, grads: Leaves, old: Leaves, alpha: Array, normalized: bool) -> Array:
    new = adapted_rate(rate, grads, old, alpha, normalized).astype(rate.dtype)
    halved = jnp.where(rate / 2 > jnp.finfo(rate.dtype).tiny, rate / 2, rate)
    return jnp.where((new <= 0) | (rate == 0), halved, new)


@jax.jit
def _step(rate: Array, direction: Array) -> Array:
    return -rate.astype(working_dtype(direction.dtype)) * widen(direction)
