"""Reading and replacing hyperparameters by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from gradtx.combinators.chain import Chain
from gradtx.core.module.base import FieldError
from gradtx.core.module.hyper import Hyper, hyper_fields
from gradtx.core.plan import Plan, make_plan
from gradtx.core.protocol import Transformation
from gradtx.core.state import State, as_state, counts, unpack
from gradtx.core.trees.layout import Path

T = TypeVar("T", bound=Transformation)


class _Place(NamedTuple):
    """Where a hyperparameter is."""

    owners: Path
    """The names of the groups, optimizers and link around it."""
    name: str
    """What its optimizer calls it."""
    field: str
    """What its link calls it."""
    plan: Plan

    def __str__(self) -> str:
        return "/".join((*self.owners, self.name))


def hyperparameters(tx: Transformation, state: State | None = None) -> dict[str, Hyper]:
    """All hyperparameters of `tx`, each under a name that `get_hyperparameter` takes.

    >>> gradtx.hyperparameters(gradtx.sgd(0.1, momentum=0.9))
    {'momentum': 0.9, 'learning_rate': 0.1}
    """
    _check_optimizer(tx, "hyperparameters")
    places, state = _places(tx), _checked_state(state, "hyperparameters")
    return {_short_name(place, places): _read(place, state) for place in places}


def get_hyperparameter(tx: Transformation, name: str, state: State | None = None) -> Hyper:
    """The value of a hyperparameter.

    With a state, a schedule gives its value at the next update, and an adapted rate its present
    value. Without one, the result is what `tx` holds, which is also how to read a meta-gradient.
    If several links have the name, put a group's, optimizer's or link's name before it, as in
    `"head/learning_rate"`.

    >>> tx = gradtx.adam(gradtx.linear_schedule(1.0, 0.0, 4))
    >>> _, state = tx.update(1.0, tx.init(0.0))
    >>> float(gradtx.get_hyperparameter(tx, "learning_rate", state))
    0.75
    """
    place = _find(tx, name, "get_hyperparameter")
    return _read(place, _checked_state(state, "get_hyperparameter"))


def set_hyperparameter(tx: T, name: str, value: Hyper) -> T:
    """`tx` with one hyperparameter replaced. Every state of `tx` is a valid state of the result.

    >>> tx = gradtx.set_hyperparameter(gradtx.adam(0.1), "learning_rate", 0.01)
    >>> tx == gradtx.adam(0.01)
    True
    """
    place = _find(tx, name, "set_hyperparameter")

    try:
        changed = dataclasses.replace(place.plan.tx, **{place.field: value})
        fields = changed.__getstate__()
        return place.plan.ancestors()[0].rebuild(lambda plan: fields if plan is place.plan else {})
    except FieldError as error:
        raise FieldError(tx.name, name, error.problem) from None


def _check_optimizer(tx: Any, caller: str) -> None:
    if not isinstance(tx, Transformation):
        advice = (
            "Pass its .tx."
            if isinstance(getattr(tx, "tx", None), Transformation)
            else "Hyperparameters are not in the state, and other libraries' optimizers hide them."
        )
        raise TypeError(
            f"{caller}: tx must be gradtx's optimizer, got a {type(tx).__name__}. {advice}"
        )


def _checked_state(state: Any, caller: str) -> State | None:
    try:
        return None if state is None else as_state(state, caller)
    except TypeError:
        if hasattr(state, "opt_state"):
            advice = "Pass its .opt_state."
        elif isinstance(state, Mapping) and "opt_state" in state:
            advice = "Pass its ['opt_state']."
        else:
            advice = "Pass what tx.init or tx.update returned, or convert optax's with from_optax."
        raise TypeError(
            f"{caller}: state must be the state of tx, got a {type(state).__name__}. {advice}"
        ) from None


def _places(tx: Transformation) -> list[_Place]:
    places: list[_Place] = []
    for place in (p for plan in make_plan(tx).walk() for p in _own_places(plan)):
        # Links of one kind in one chain are numbered, as they are in the state.
        *outer, link = place.owners
        rank = 1
        while any(str(other) == str(place) for other in places):
            rank += 1
            place = place._replace(owners=(*outer, f"{link}_{rank}"))
        places.append(place)
    return places


def _own_places(plan: Plan) -> list[_Place]:
    owners, aliases, group = list[str](), dict[str, str](), 0
    for outer in plan.ancestors():
        owners += outer.group[group:]
        owners += [outer.tx.name] * (outer.tx.name not in ("chain", "named_chain"))
        aliases |= outer.tx.aliases if isinstance(outer.tx, Chain) else ()
        group = len(outer.group)
    return [
        _Place(tuple(owners), aliases.get(f"{plan.tx.name}.{field}", field), field, plan)
        for field in hyper_fields(plan.tx)
    ]


def _matching(name: str, places: list[_Place]) -> list[_Place]:
    *owners, last = name.split("/")

    def is_inside(place: _Place) -> bool:
        remaining = iter(place.owners)
        return all(owner in remaining for owner in owners)

    inside = list(filter(is_inside, places))
    return (
        [place for place in places if str(place) == name]
        or [place for place in inside if place.name == last]
        or [place for place in inside if place.field == last]
    )


def _short_name(place: _Place, places: list[_Place]) -> str:
    names = [place.name, *(f"{owner}/{place.name}" for owner in place.owners)]
    return next((name for name in names if _matching(name, places) == [place]), str(place))


def _find(tx: Transformation, name: str, caller: str) -> _Place:
    _check_optimizer(tx, caller)
    if not isinstance(name, str):
        raise TypeError(
            f"{caller}: the second argument must be a name such as 'learning_rate', got a "
            f"{type(name).__name__}."
        )
    places = _places(tx)
    found = _matching(name, places)
    if len(found) != 1:
        problem = "names several hyperparameters" if found else "is no hyperparameter here"
        choices = [_short_name(place, places) for place in found or places]
        raise ValueError(f"{tx.name}: {name!r} {problem}. Choose from {choices}.")
    return found[0]


def _read(place: _Place, state: State | None) -> Hyper:
    plan, root = place.plan, place.plan.ancestors()[0]
    if state is None:
        return getattr(plan.tx, place.field)
    entry = root.entries(unpack(root, state.links))[plan]
    return plan.tx.current_value(place.field, entry, counts(root, state)[plan])
