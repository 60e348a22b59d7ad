"""What is known of a leaf's update, from what the transformations on its way declare."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from gradtx.core.plan import Plan
from gradtx.core.protocol import Transformation

T = TypeVar("T", bound=Transformation)


class Answer(enum.IntEnum):
    """In this order, so that `max` means "or" and `min` means "and"."""

    NO = 0
    UNKNOWN = 1
    YES = 2


class Effect(NamedTuple):
    """One leaf's update, at some point of a chain."""

    kind: str = "gradient"
    undeclared: Any = None
    """What may have made a step of it, and does not say."""
    moves: Answer = Answer.YES
    decays: Answer = Answer.NO

    def after(self, returns: str | None, source: Any) -> Self:
        """The update after a link that returns this.

        A bare multiplication is a `"factor"`, or a `"positive factor"`. The first makes a step of a
        direction. The second keeps a gradient as it is, as when a loss scale is undone.
        """
        if (
            returns == "step"
            or self.kind == "step"
            or (self.kind, returns) == ("direction", "factor")
        ):
            return self._replace(kind="step", undeclared=None)
        if returns in (None, "factor") or (self.kind, returns) == ("direction", "positive factor"):
            return self._replace(undeclared=source)
        return self._replace(kind="direction") if returns == "direction" else self


def as_returns(value: Any) -> Any:
    """Checks a declaration of `returns`."""
    if value not in (None, "gradient", "direction", "step"):
        raise ValueError(f"must be 'gradient', 'direction' or 'step', got {value!r}.")
    return value


def ask_for_returns(tx: Transformation) -> str:
    """The part of an error that says how to declare what `tx` returns."""
    choices = '"step", "direction" or "gradient"'
    if "init_fn" in tx._static_fields:
        how = f"Write gradtx.GradientTransformation(init, update, returns=...), with {choices}."
    elif "returns" in tx._static_fields:
        how = f"Pass it returns={choices}."
    else:
        how = f"In its class, set returns = {choices}."
    return f"{tx.name} does not declare whether it returns a step. {how}"


def check_is_direction(tx: T) -> T:
    """Refuses a transformation that applies a learning rate, or may."""
    effect = Effect()
    for link in tx.walk():
        for returns in link.stages:
            effect = effect if returns == "positive factor" else effect.after(returns, link)
    if effect.kind == "step":
        raise ValueError(
            f"must be a direction such as scale_by_adam(), but {tx.name} has a learning rate of "
            "its own, so the sign of its steps would be flipped twice."
        )
    if effect.undeclared is not None:
        raise ValueError(f"must be a direction, and {ask_for_returns(effect.undeclared)}")
    return tx


def effect_on(
    plan: Plan,
    i: int,
    is_on: Callable[[Plan, int], Answer] = lambda plan, i: Answer.YES,
    given: Effect = Effect(),  # noqa: B008
) -> Effect:
    """A leaf's update after `plan`. `is_on` says whether a declared decay is nonzero for it."""
    tx, inner = plan.tx, list[Effect]()
    if i in plan.frozen:
        return Effect(moves=Answer.NO)
    for child in plan.children:
        j = i if child.layout is plan.layout else 0
        if j in child.leaves or j in child.frozen:
            inner.append(
                effect_on(child, j, is_on, inner[-1] if tx.sequential and inner else given)
            )
    effect = tx.combine_effects(given, inner)
    if i not in plan.acts_on:
        return effect
    for returns in tx.stages:
        effect = effect.after(returns, plan)
    if tx.zeroes:
        return effect._replace(moves=Answer.NO, decays=Answer.NO)
    decays = Answer.UNKNOWN if tx.decays is None else Answer.NO
    if tx.decays and i in plan.decayed:
        decays = is_on(plan, i)
    source = {True: Answer.NO, None: Answer.UNKNOWN, False: Answer.YES}[tx.preserves_zero]
    moves = Answer.UNKNOWN if tx.zeroes is None else max(effect.moves, decays, source)
    return effect._replace(moves=moves, decays=max(effect.decays, decays))
