"""What reaches a leaf on its way through an optimizer, and whether its decays are on."""

from collections.abc import Hashable, Iterator

import jax
import numpy as np

from gradtx.combinators.chain import Chain
from gradtx.combinators.counts import Counted
from gradtx.combinators.partition import Partition, freeze, masked
from gradtx.core.effects import Answer
from gradtx.core.module.hyper import Schedule, is_setting
from gradtx.core.plan import Plan
from gradtx.core.trees.layout import Layout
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
    settings = Layout(getattr(plan.tx, plan.tx.decays), is_setting)
    setting = (
        settings.tree if settings.paths == [()] else plan.layout.spread(settings, [i], plan.name)[i]
    )
    if isinstance(setting, constant_schedule):
        setting = setting.value
    if isinstance(setting, jax.core.Tracer):
        return Answer.UNKNOWN
    return Answer.YES if isinstance(setting, Schedule) or np.asarray(setting).any() else Answer.NO
