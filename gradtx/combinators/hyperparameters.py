"""Reading and replacing hyperparameters by name."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.combinators.chain import Chain
from gradtx.combinators.inject import InjectHyperparams
from gradtx.core.module.base import FieldError
from gradtx.core.module.hyper import hyper_fields, with_arrays
from gradtx.core.plan import Plan, make_plan
from gradtx.core.protocol import Transformation
from gradtx.core.state import State, as_state, counts, unpack
from gradtx.core.trees.layout import Path
from gradtx.typing import OptState, ScalarOrSchedule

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


def hyperparameters(tx: Transformation, state: OptState | None = None) -> dict[str, Any]:
    """Lists all hyperparameters of an optimizer.

    Args:
        tx: The optimizer.
        state: If given, each value is the one that the next update will use.

    Returns:
        A dict from the names that `get_hyperparameter` takes to the values.

    Examples:
        >>> gradtx.hyperparameters(gradtx.sgd(0.1, momentum=0.9))
        {'momentum': 0.9, 'learning_rate': 0.1}
    """
    _check_optimizer(tx, "hyperparameters")
    places, state = _places(tx), _checked_state(state, "hyperparameters")
    return {_short_name(place, places): _read(place, state) for place in places}


def get_hyperparameter(tx: Transformation, name: str, state: OptState | None = None) -> Any:
    """Reads one hyperparameter of an optimizer, or of a gradient with respect to one.

    Args:
        tx: The optimizer.
        name: The argument's name. If several links have it, put a group's, an optimizer's or a
            link's name before it, as in `"head/learning_rate"`.
        state: If given, a schedule gives its value at the next update, and an adapted or injected
            hyperparameter its present value.

    Returns:
        The value. Without a state it is whatever `tx` holds, which may be a schedule.

    Examples:
        >>> tx = gradtx.adam(gradtx.linear_schedule(1.0, 0.0, 4))
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> float(gradtx.get_hyperparameter(tx, "learning_rate", state))
        0.75
    """
    places = _find(tx, name, "get_hyperparameter")
    values = [_read(place, _checked_state(state, "get_hyperparameter")) for place in places]
    return functools.reduce(functools.partial(_common_value, places), values)


def set_hyperparameter(tx: T, name: str, value: ScalarOrSchedule) -> T:
    """Replaces one hyperparameter of an optimizer.

    A jitted function that closes over the optimizer must be traced again to see the change. To
    change a value under Flax or inside a loop, use `inject_hyperparams`.

    Args:
        tx: The optimizer.
        name: As for `get_hyperparameter`.
        value: The new number or schedule.

    Returns:
        A new optimizer. Every state of `tx` is a valid state of it.

    Examples:
        >>> tx = gradtx.set_hyperparameter(gradtx.adam(0.1), "learning_rate", 0.01)
        >>> tx == gradtx.adam(0.01)
        True
    """
    for n in range(len(_find(tx, name, "set_hyperparameter"))):
        try:
            tx = _replaced(_find(tx, name, "set_hyperparameter")[n], value)
        except FieldError as error:
            raise FieldError(tx.name, name, error.problem) from None
    return tx


def _replaced(place: _Place, value: Any) -> Any:
    if isinstance(place.plan.tx, InjectHyperparams):
        raise ValueError(
            f"set_hyperparameter: inject_hyperparams keeps {place.field} in the state, so write "
            f"state.hyperparams[{place.field!r}] = value."
        )
    fields = place.plan.tx._checked_with(**{place.field: value}).__getstate__()
    return place.plan.ancestors()[0].rebuild(lambda plan: fields if plan is place.plan else {})


def _check_optimizer(tx: Any, caller: str) -> None:
    if not isinstance(tx, Transformation):
        advice = (
            "Pass its .tx."
            if isinstance(getattr(tx, "tx", None), Transformation)
            else "It is the optimizer that holds them, and other libraries' optimizers hide them."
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
    if any(isinstance(outer.tx, InjectHyperparams) for outer in plan.ancestors()[:-1]):
        return []  # Its factory makes these links anew at each step.
    is_injected = isinstance(plan.tx, InjectHyperparams)
    owners, aliases, group = list[str](), dict[str, str](), 0
    for outer in plan.ancestors():
        owners += outer.group[group:]
        owners += [outer.tx.name] * (outer.tx.name not in ("chain", "named_chain"))
        aliases |= outer.tx.aliases if isinstance(outer.tx, Chain) else ()
        group = len(outer.group)
    return [
        _Place(tuple(owners), aliases.get(f"{plan.tx.name}.{field}", field), field, plan)
        for field in (plan.tx.hyperparams if is_injected else hyper_fields(plan.tx))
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


def _find(tx: Transformation, name: str, caller: str) -> list[_Place]:
    _check_optimizer(tx, caller)
    if not isinstance(name, str):
        raise TypeError(
            f"{caller}: the second argument must be a name such as 'learning_rate', got a "
            f"{type(name).__name__}."
        )
    places = _places(tx)
    found = _matching(name, places)
    if len(found) != 1 and not _is_one_argument(found):
        problem = "names several hyperparameters" if found else "is not a hyperparameter here"
        choices = [_short_name(place, places) for place in found or places]
        raise ValueError(f"{tx.name}: {name!r} {problem}. Choose from {choices}.")
    return found


def _is_one_argument(places: list[_Place]) -> bool:
    """Whether one optimizer gave one of its arguments to all these links."""
    if len({place.name for place in places}) != 1:
        return False
    outer = set.intersection(*(set(place.plan.ancestors()) for place in places))
    return any(isinstance(plan.tx, Chain) and places[0].name in plan.tx.shared for plan in outer)


def _common_value(places: list[_Place], one: Any, other: Any) -> Any:
    """The value that two links share. Where traced values turn out to differ, it is NaN."""
    differ = ValueError(
        f"{list(map(str, places))} have different values, so ask for each by that name. In a "
        f"meta-gradient, the derivative with respect to {places[0].name} is their sum."
    )

    def common(x: Any, y: Any) -> Any:
        if isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer):
            return jnp.where(x == y, x, jnp.nan)
        if not np.array_equal(x, y):
            raise differ
        return x

    if jax.tree.structure(one) != jax.tree.structure(other):  # type: ignore[operator]
        raise differ
    return jax.tree.map(common, one, other)


def _read(place: _Place, state: State | None) -> Any:
    plan, root = place.plan, place.plan.ancestors()[0]
    if state is None:
        held = plan.tx.hyperparams if isinstance(plan.tx, InjectHyperparams) else vars(plan.tx)
        value = held[place.field]
        return value if callable(value) else with_arrays(value)
    entry = root.entries(unpack(root, state.links))[plan]
    return plan.tx.current_value(place.field, entry, counts(root, state)[plan])
