"""What reaches a leaf on its way through an optimizer, and whether its decays are on."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.combinators.chain import Chain
from gradtx.combinators.counts import Counted
from gradtx.combinators.inject import InjectHyperparams
from gradtx.combinators.partition import Partition, freeze, masked
from gradtx.combinators.rates import rate_factors
from gradtx.core.effects import Answer
from gradtx.core.module.hyper import Schedule, for_leaves, map_settings, with_arrays
from gradtx.core.plan import Plan
from gradtx.rules.matrices import DimensionNumbers
from gradtx.schedules.basic import constant_schedule

_UNLISTED = Chain, Partition, masked, freeze, Counted


def _reaching(plan: Plan, i: int) -> Iterator[tuple[Plan, int]]:
    """The plans that work on a leaf, each with that leaf's position in its own tree."""
    if i in plan.leaves:
        yield plan, i
        for child in plan.children:
            yield from _reaching(child, i if child.layout is plan.layout else 0)


def rules_of(root: Plan, i: int) -> tuple[str, ...]:
    """The names of the links that act on a leaf, in order."""
    plans = list(_reaching(root, i))
    links = [plan.tx for plan, j in plans if j in plan.acts_on]
    names = [tx.name for tx in links if not isinstance(tx, _UNLISTED) and tx.name[0] != "_"]
    is_held = i in root.frozen or any(
        j in child.frozen for plan, j in plans for child in plan.children
    )
    return (*names, "freeze") if is_held else tuple(names)


def labels_of(root: Plan, i: int) -> tuple[Hashable, ...]:
    """A leaf's label in each `partition` that it passes."""
    plans = [(plan, j) for plan, j in _reaching(root, i) if isinstance(plan.tx, Partition)]
    return tuple(plan.labels["param_labels"][j] for plan, j in plans)


def axes_of(root: Plan, i: int) -> DimensionNumbers | None:
    """The axes along which the first link that works on matrices reads a leaf."""
    found = (
        plan.labels.get("weight_dimension_numbers", {}).get(j) for plan, j in _reaching(root, i)
    )
    return next((axes for axes in found if isinstance(axes, DimensionNumbers)), None)


def is_decay_on(plan: Plan, i: int) -> Answer:
    """Whether the hyperparameter that a rule declares as its decay is nonzero for a leaf."""
    setting = for_leaves(getattr(plan.tx, plan.tx.decays), plan.layout, [i], plan.name)[i]
    if isinstance(setting, constant_schedule):
        setting = setting.value
    if isinstance(setting, jax.core.Tracer):
        return Answer.UNKNOWN
    return Answer.YES if isinstance(setting, Schedule) or np.asarray(setting).any() else Answer.NO


def learning_rates(root: Plan, step: int | None) -> dict[int, float | tuple[float, float]]:
    """The known learning rates, with schedules at `step` or at their peaks."""

    def number(x: Any) -> Any:
        if not isinstance(x, Schedule):
            return with_arrays(x)
        if step is not None:
            return x(step)
        levels = [with_arrays(level) for level in x.levels()] or [math.nan]
        return functools.reduce(jnp.maximum, map(abs, levels)) if len(levels) > 1 else levels[0]

    @functools.cache
    def link(plan: Plan) -> Any:
        if plan.parent is None:
            return plan.tx
        outer = link(plan.parent)
        if isinstance(outer, InjectHyperparams):
            values = {k: math.nan if x is None else number(x) for k, x in outer.hyperparams.items()}
            is_known = all(np.isfinite(x).all() for x in values.values())
            return outer.children_at({"hyperparams": values})[0] if is_known else None
        return outer and outer.children[plan.parent.children.index(plan)]

    @functools.cache
    def values(plan: Plan, field: str) -> dict[int, Any]:
        value = map_settings(number, getattr(link(plan), field, math.nan))
        return for_leaves(value, plan.layout, plan.leaves, f"{plan.name}: {field}")

    rates: dict[int, float | tuple[float, float]] = {}
    for i in root.leaves - root.frozen:
        factors = rate_factors(root, i, lambda plan, field, j: values(plan, field)[j])
        if factors and not any(isinstance(x, jax.core.Tracer) for x in factors):
            rate = np.abs(math.prod(np.asarray(x, float) for x in factors))
            # Seven digits, since a schedule's value is float32.
            low, high = (float(f"{x:.7g}") for x in (np.min(rate), np.max(rate)))
            rates |= {} if math.isnan(low) else {i: low if low == high else (low, high)}
    return rates
